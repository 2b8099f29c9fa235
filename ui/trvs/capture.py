"""Turn a verified handoff into an environment.

The subject is the commit that the worker started from, and the tests that it wrote become hidden
tests. The objective, the test command and the setup command default to the handoff's.

    trvs capture 3f2a
    trvs capture pager ../evals/pager
"""

import argparse
from pathlib import Path

from travis.paths import ensure_private_directory, get_agent_directory
from travis.ui.trvs.shared.task_options import add_task_options, apply_task_options, create_task
from travis.workers.api import Orchestrator, shorten_id


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("task", nargs="?", metavar="TASK", help="an id or a name; default: the last run's task")
    add("directory", nargs="?", type=Path, metavar="DIR", help="default: in ~/.travis234/agent")
    add_task_options(parser)


def run_command(args: argparse.Namespace) -> int:
    orchestrator = Orchestrator()
    target = orchestrator.resolve_target(args.task, Path.cwd())
    task = orchestrator.get_single_task(target, lambda task: task.verdict == "verified")
    request = apply_task_options(orchestrator.build_eval_request(task), args)
    # Not in the project, whose own test runner would collect the copies of its tests.
    output_directory = args.directory or ensure_private_directory(
        get_agent_directory() / "captured"
    ) / shorten_id(task.id)
    return create_task(request, output_directory, args)
