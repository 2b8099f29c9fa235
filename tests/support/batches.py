"""Packages of many small tasks, and batches of them."""

import json
from pathlib import Path

import trio

from support.evals import make_classic_scaffold, make_strict_scaffold, pack_scaffold, set_json_value
from travis.callbacks import ignore
from travis.errors import TravisError, unwrap_exception_group
from travis.traaviis.batches.result_store import open_result_store
from travis.traaviis.batches.spec import BatchSpec, Candidate, EpisodeSettings
from travis.workers.batches.scheduler import run_batch

CHECK_COMMAND = "grep -qx 10 limit.cfg"
FIX_SCRIPT = "echo 10 > limit.cfg"
REPORT_USAGE_SCRIPT = """echo '{"type": "usage", "tokens": 100, "usd": 0.25}'"""
# Reads its task, "Task N: …", and fixes the file only if N is even.
FIX_EVEN_TASKS_SCRIPT = (
    f"read -r _ n _; [ $((${{n%:}} % 2)) = 0 ] && {FIX_SCRIPT} || echo 5 > limit.cfg"
)


def make_multi_task_package(directory, task_count, classic_check=None, files=(), **scaffold):
    """Return a package whose tasks differ only in their number. Each expects 10 in limit.cfg."""
    subject = {"limit.cfg": "1\n", **dict(files)}
    if classic_check:
        make_classic_scaffold(directory, subject)
        step = {"tool": "python3", "args": classic_check, "baseline": {"allowed_exit_codes": [1]}}
        set_json_value(directory / "task.json", ["test_plan", "commands"], [step])
    else:
        make_strict_scaffold(directory, subject, **{"command": CHECK_COMMAND, **scaffold})
    task, names = json.loads((directory / "task.json").read_bytes()), []
    for number in range(task_count):
        names.append(f"t{number}.json")
        task["instructions"] = {"objective": f"Task {number}: raise the limit to 10."}
        (directory / names[-1]).write_text(json.dumps(task).replace("{number}", str(number)))
    set_json_value(directory / "env.json", ["tasks"], names)
    set_json_value(directory / "env.json", ["splits"], {"all": names})
    return pack_scaffold(directory)


def make_shell_candidate(key, script, **fields):
    return Candidate(candidate_key=key, argv=("sh", "-c", script), **fields)


def write_candidate_set(path, **scripts):
    entries = [{"candidate_key": key, "argv": ["sh", "-c", s]} for key, s in scripts.items()]
    document = {"candidate_set_version": "traaviis.candidate-set.v1", "candidates": entries}
    path.write_text(json.dumps(document))
    return path


def run_test_batch(package, output_directory, *candidates, log=ignore, sandbox=False, **fields):
    packages = package if isinstance(package, list) else [package]
    batch_spec = BatchSpec(
        packages=list(map(str, packages)),
        output=output_directory and str(output_directory),
        candidates=list(candidates),
        **{"settings": EpisodeSettings(sandbox=sandbox), "jobs": 2, **fields},
    )
    try:
        return trio.run(run_batch, batch_spec, log)
    except ExceptionGroup as error_group:
        raise unwrap_exception_group(error_group) from None


def load_batch_results(directory):
    with open_result_store(Path(directory)) as results:
        return [results.get(episode_key) for episode_key in results.load_plan().iter_episode_keys()]


def count_finished_episodes(directory):
    """Return the number of final results in `directory`, whose batch may still be starting."""
    try:
        return sum(result.is_final for result in load_batch_results(directory))
    except TravisError:
        return 0


def strip_report_spend(report):
    """Return `report` without its usage, which differs between runs."""
    for candidate_statistics in report["statistics"]["standings"]:
        del candidate_statistics["spend"]
    return report
