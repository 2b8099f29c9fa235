"""Run an agent on one task, and score it.

    trvs eval-one my-package --env ANTHROPIC_API_KEY --output episodes -- travis234 --mode print
    trvs eval-one my-package -- some-agent --message {prompt}

The task arrives on the agent's stdin, unless an argument is {prompt} or {prompt_file}.
Exits 0 once scored, whatever the reward; 1 if the episode is invalid; 2 on an error.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from travis.traaviis.bundles import open_package_directory
from travis.traaviis.episodes import save_episode
from travis.traaviis.kernel import Episode, run_episode
from travis.traaviis.storage.temp_directories import create_scratch_directory
from travis.traaviis.tasks import open_task, read_packaged_agent_command
from travis.ui.cli.output import print_stderr
from travis.ui.trvs.shared.agent_options import (
    add_agent_options,
    parse_agent_options,
    run_interruptibly,
)
from travis.ui.trvs.shared.output import add_json_option, print_result, summarize_value

_EXIT_STATUSES = {"ok": 0, "invalid": 1, "error": 2}
_OUTPUT_TAIL_LINES = 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("package", type=Path, help="a directory, or an archive")
    add("--agent", nargs="+", default=[], metavar="ARG", help="its command; or pass it after --")
    add("--task", help="a file name or id, where the package has several tasks")
    add("--output", type=Path, metavar="DIR", help="save the episode in this directory")
    add_agent_options(parser)
    add_json_option(parser)


def run_command(args: argparse.Namespace) -> int:
    with open_package_directory(args.package) as package_path:
        return _evaluate_task(args, package_path)


def _evaluate_task(args: argparse.Namespace, package: Path) -> int:
    options = parse_agent_options(args)
    task = open_task(package, args.task)
    if args.output:
        # Check that the directory is writable before the agent incurs any cost.
        with create_scratch_directory(args.output):
            pass
    episode = run_interruptibly(
        run_episode, task, args.agent or read_packaged_agent_command(package), options
    )
    print_result(args, episode.receipt, _build_rows(episode))
    _print_failure_output(episode)
    if args.output and episode.submission:
        print_stderr(f"Saved in {save_episode(episode, args.output)}")
    return _EXIT_STATUSES[episode.receipt["status"]]


def _build_rows(episode: Episode) -> Iterator[tuple[str, object]]:
    receipt = episode.receipt
    yield "episode", receipt["episode_id"]
    yield "subject", receipt["subject"]["snapshot_id"]
    yield "task", receipt["task_id"]
    yield "reward id", receipt["reward_id"]
    yield from ((key, receipt[key]) for key in ("status", "validity"))
    yield "reward", "none" if receipt["reward"] is None else f"{receipt['reward']:g}"
    if episode.submission is None:
        yield from ((name, "has no verifier") for name in receipt["verification"])
        return
    yield (
        "sandbox",
        ", ".join(f"{key} {value}" for key, value in receipt["execution_facts"]["sandbox"].items()),
    )
    if episode.submission.violations:
        yield "not writable", summarize_value(list(episode.submission.violations))
    for name, evidence in episode.evidence.items():
        detail = evidence["detail"]
        causes = [summarize_value(detail[key]) for key in ("reason", "tests") if key in detail]
        yield name, ": ".join([evidence["state"], *causes])
        if detail.get("undone"):
            yield "set aside", summarize_value(detail["undone"])


def _print_failure_output(episode: Episode) -> None:
    """Print the last lines of the agent's or the tests' output, if either failed."""
    submission, test_evidence = episode.submission, episode.evidence.get("tests", {})
    if submission and submission.exit_code != 0:
        exit_description = (
            "was stopped" if submission.exit_code is None else f"exited with {submission.exit_code}"
        )
        title, output = f"The agent {exit_description}.", submission.stderr or submission.stdout
    elif (
        episode.logs
        and test_evidence.get("state") != "pass"
        and test_evidence["detail"].get("reason") != "no patched tree"
    ):
        title, output = (
            "The tests ended with:",
            episode.logs.get("patched", episode.logs.get("baseline", b"")),
        )
    else:
        return
    lines = output[-4000:].decode(errors="replace").splitlines()[-_OUTPUT_TAIL_LINES:]
    print_stderr("\n  ".join([title, *lines]))
