"""Time orchestration, against a scripted model that responds immediately.

    .venv/bin/python scripts/bench_workers.py [--peer BIN_DIRECTORY HELPER] [PART ...]

`--peer` names Travis234's bin directory and its orchestrate.py, to compare the `handoff` part.
"""

import argparse
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from travis.git import run_git
from travis.mailbox import delivery
from travis.mailbox.records import (
    COORDINATOR_CONSUMER,
    Run,
    Task,
    TaskDefinition,
    TextPayload,
    generate_id,
)
from travis.ui.demo import mock_model_server
from travis.ui.demo.mock_model_server import MockRequestHandler, MockToolCall, ScriptStep
from travis.workers import api
from travis.workers.git import commits

BIN_DIRECTORY = Path(sys.executable).parent
HELPER_SCRIPT = Path(__file__).with_name("orchestrate.py")
QUESTION = {"kind": "question", "payload": {"text": "Which one?"}, "parentMessageId": None}
Metrics = dict[str, float]


@contextmanager
def create_isolated_repository(
    script: ScriptStep, bin_directory: Path = BIN_DIRECTORY
) -> Iterator[Path]:
    """Yield a repository in a temporary HOME with a mock model. Kill its processes on exit."""
    original_env = dict(os.environ)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        mock_model_server.serve_mock_model(script) as model,
    ):
        repo = Path(home, "repo")
        repo.mkdir()
        run_git(repo, "init", "--quiet", "--initial-branch=main")
        run_git(
            repo,
            "commit",
            "--quiet",
            "--allow-empty",
            "-mStart",
            env=commits.get_identity_variables(repo),
        )
        model_settings = {
            "PROVIDER": "openrouter",
            "BASE_URL": model.url,
            "API_KEY": "none",
            "MODEL": "bench/m",
        }
        Path(home, ".env").write_text(
            "".join(
                f"TRAVIS234_WORKER_LLM_{key}={value}\n" for key, value in model_settings.items()
            )
        )
        os.environ.clear()
        os.environ.update(
            HOME=home, TMUX_TMPDIR=home, PATH=f"{bin_directory}:/usr/bin:/bin", LANG="C.UTF-8"
        )
        try:
            yield repo
        finally:
            for process in list_benchmark_processes():
                with suppress(psutil.Error):
                    process.kill()
            os.environ.clear()
            os.environ.update(original_env)


def list_benchmark_processes() -> list[psutil.Process]:
    all_processes = psutil.process_iter(["environ", "cmdline"])
    return [p for p in all_processes if (p.info["environ"] or {}).get("HOME") == os.environ["HOME"]]


def run_timed(argv: list[Any], cwd: Path, env: dict[str, str] | None = None) -> tuple[Any, float]:
    """Run `argv`, and return (its JSON output, elapsed milliseconds)."""
    start_time = time.perf_counter()
    completed_process = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True)
    if completed_process.returncode:
        raise SystemExit(f"{argv}: {completed_process.stderr[-2000:]}")
    return json.loads(completed_process.stdout), (time.perf_counter() - start_time) * 1000


def ask_from_shell(exchange: MockRequestHandler) -> ScriptStep:
    """Return the step that asks a question through the helper, which both programs support."""
    if exchange.body["messages"][-1]["role"] == "tool":
        return "Sent."
    dispatch = re.findall(r"dispatch_[0-9a-f]{24}", str(exchange.body["messages"]))[-1]
    note = shlex.quote(json.dumps(QUESTION))
    flags = f'--dispatch-id {dispatch} --request-file "$note" --idempotency-key k'
    helper = f'python3 "$TRAVIS234_ORCHESTRATION_HELPER" message-send {flags}'
    # HOME is read-only in the worker's sandbox. mktemp sets the mode that the helper requires.
    return MockToolCall("bash", command=f'note=$(mktemp); echo {note} > "$note"; {helper}')


def measure_one_handoff(repo: Path, bin_directory: Path, helper: Path, name: str) -> Metrics:
    def call_helper(command: str, body: object = None) -> tuple[Any, float]:
        argv = [bin_directory / "python3", helper, *command.split()]
        if body:
            (request := repo.parent / "request").write_text(json.dumps(body))
            request.chmod(0o600)
            argv += ["--request-file", request, "--idempotency-key", name]
        response, elapsed_ms = run_timed(argv, repo)
        return response["result"], elapsed_ms

    run_flag = "--run-id " + call_helper("run-create", {"objective": "x"})[0]["run"]["runId"]
    task_request = {
        "objective": "x",
        "ownership": {"ownedPaths": ["a"]},
        "acceptanceCriteria": ["x"],
    }
    task_request |= {"mode": "supervised", "commitPolicy": "no_commit"}
    task_flag = (
        "--task-id " + call_helper(f"task-create {run_flag}", task_request)[0]["task"]["taskId"]
    )
    worker_request = {
        "repository": str(repo),
        "workspaceMode": "worktree",
        "base": "main",
        "branch": name,
    }
    worker_request |= {"worktreeName": name, "dotenvPath": str(repo.parent / ".env")}
    start_result, start_ms = call_helper(f"worker-start {task_flag}", worker_request)
    worker_flag = "--worker-id " + start_result["worker"]["workerId"]
    dispatch_ms = call_helper(f"dispatch-start {task_flag} {worker_flag}", {"prompt": "Go."})[1]
    check_result, check_ms = call_helper(f"message-check {run_flag} --wait-seconds 60")
    assert check_result["messages"][0]["kind"] == "question"
    return {
        "worker_start_ms": start_ms,
        "dispatch_to_question_ms": dispatch_ms + check_ms,
        "store_only_command_ms": call_helper(f"task-show {task_flag}")[1],
        "worker_pss_mb": sum(p.memory_full_info().pss for p in list_benchmark_processes()) / 2**20,
    }


def measure_handoff(args: argparse.Namespace) -> dict[str, Metrics]:
    variants = {"ours": (BIN_DIRECTORY, HELPER_SCRIPT)} | ({"peer": args.peer} if args.peer else {})
    samples: dict[str, list[Metrics]] = defaultdict(list)
    for _ in range(5):
        for label, (bin_directory, helper) in variants.items():
            with create_isolated_repository(ask_from_shell, bin_directory) as repo:
                samples[label].append(measure_one_handoff(repo, bin_directory, helper, "w"))
    result = {
        k: {name: statistics.median(row[name] for row in rows) for name in rows[0]}
        for k, rows in samples.items()
    }
    if args.peer:
        result["peer_over_ours"] = {
            name: result["peer"][name] / v for name, v in result["ours"].items()
        }
    return result


def create_task(repo: Path) -> Task:
    store = api.open_store()
    run = store.add(Run(id=generate_id("run"), objective="x", repository=str(repo.resolve())))
    return store.add(
        Task(
            id=generate_id("task"),
            run_id=run.id,
            name="x",
            definition=TaskDefinition(objective="x"),
        )
    )


def measure_wakeup(args: argparse.Namespace) -> Metrics:
    """Time from the start of a message's transaction until `message-check` has printed it."""
    with create_isolated_repository("") as repo:
        store, task, delays = api.open_store(), create_task(repo), []
        argv = [
            BIN_DIRECTORY / "travis234",
            "orchestrate",
            "message-check",
            "--run-id",
            task.run_id,
            "--wait-seconds",
            "60",
        ]
        for _ in range(21):
            with subprocess.Popen(argv, stdout=subprocess.PIPE) as reader:
                assert reader.stdout
                time.sleep(0.33)
                start_time, message = (
                    time.perf_counter(),
                    delivery.notify_coordinator(store, task.id, "x"),
                )
                reader.stdout.readline()
                delays.append((time.perf_counter() - start_time) * 1000)
            delivery.acknowledge_message(store, message.id)
    return {"commit_to_reader_ms": statistics.median(delays)}


@contextmanager
def prepare_store_commands(message_count: int) -> Iterator[dict[str, Callable[[], float]]]:
    """Yield a timing function by command, for a new store with `message_count` messages."""
    with create_isolated_repository("") as repo:
        store, task, env = api.open_store(), create_task(repo), dict(os.environ)
        with store.write_transaction():
            for _ in range(message_count):
                message = delivery.build_message(
                    task, None, "conductor", "status", TextPayload(text="x" * 200)
                )
                delivery.acknowledge_message(
                    store, delivery.post_message(store, message, [COORDINATOR_CONSUMER]).id
                )

        def time_command(*arguments: str) -> float:
            return run_timed([BIN_DIRECTORY / "travis234", *arguments], repo, env)[1]

        yield {
            "status": lambda: time_command("status", "--json"),
            "message_check": lambda: time_command(
                "orchestrate", "message-check", "--run-id", task.run_id
            ),
        }


def measure_large_store(args: argparse.Namespace) -> Metrics:
    """Time `status` and `message-check` on a run with no messages and on one with 100,000.

    The samples alternate between the stores, so a change in the machine's speed affects both.
    """
    metrics = {}
    with prepare_store_commands(0) as empty_store, prepare_store_commands(100_000) as full_store:
        for name in empty_store:
            samples = [(empty_store[name](), full_store[name]()) for _ in range(15)]
            empty_ms, full_ms = map(min, zip(*samples, strict=True))
            metrics |= {f"{name}_ms": empty_ms, f"{name}_full_over_empty": full_ms / empty_ms}
    return metrics


def write_plan(repo: Path, task_count: int, bin_directory: Path = BIN_DIRECTORY) -> list[Any]:
    """Write a plan of independent tasks, and return the command that runs it in `repo`."""
    tables = (
        f'[[task]]\nname = "t{n}"\nprompt = "x"\nchecks = "test -f made"\n'
        for n in range(task_count)
    )
    (repo.parent / "plan.toml").write_text("".join(tables))
    return [bin_directory / "travis234", "run", "../plan.toml", "--json"]


def run_plan(
    script: ScriptStep, task_count: int, jobs: int, bin_directory: Path = BIN_DIRECTORY
) -> Metrics:
    with create_isolated_repository(script, bin_directory) as repo:
        argv = [*write_plan(repo, task_count, bin_directory), "--jobs", str(jobs)]
        result, elapsed_ms = run_timed(argv, repo)
    verified_count = sum(task["verdict"] == "verified" for task in result["tasks"])
    return {
        "verified": verified_count,
        "seconds": elapsed_ms / 1000,
        "ms_per_task": elapsed_ms / task_count,
    }


WORKER_SCRIPT: ScriptStep = [
    MockToolCall("write", path="made", content=""),
    MockToolCall("report", summary="Done."),
]


def measure_concurrent_workers(args: argparse.Namespace) -> Metrics:
    """Time concurrent workers. The model responds only once all have sent a request."""
    worker_count = args.crowd_workers
    barrier = threading.Barrier(worker_count, timeout=200)
    return run_plan(lambda exchange: (barrier.wait(), WORKER_SCRIPT)[1], worker_count, worker_count)


def run_selected_parts(
    parser: argparse.ArgumentParser,
    benchmarks: Mapping[str, Callable[[argparse.Namespace], object]],
) -> None:
    """Run the `benchmarks` that the command line names, or all, and print a line for each."""
    parser.add_argument("parts", nargs="*", default=list(benchmarks), help=", ".join(benchmarks))
    args = parser.parse_args()
    if unknown_parts := [name for name in args.parts if name not in benchmarks]:
        parser.error(f"unknown part {unknown_parts[0]!r}; choose from {', '.join(benchmarks)}")
    for name in args.parts:
        metrics = json.dumps({name: benchmarks[name](args), "load": os.getloadavg()[0]})
        print(re.sub(r"(\.\d\d)\d+", r"\1", metrics), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--crowd-workers", type=int, default=64, metavar="N")
    parser.add_argument("--peer", nargs=2, type=Path, metavar=("BIN_DIRECTORY", "HELPER"))
    benchmarks = {
        "handoff": measure_handoff,
        "wake": measure_wakeup,
        "big_store": measure_large_store,
        "crowd": measure_concurrent_workers,
    }
    run_selected_parts(parser, benchmarks)


if __name__ == "__main__":
    main()
