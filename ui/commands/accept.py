"""Accept work that the gate did not, after you have reviewed it.

Accepted work can be landed, and starts the tasks that depend on it. Its verdict does not change.

  travis234 accept 3f2a
"""

import argparse

from travis.mailbox.states import REVIEWABLE_VERDICTS
from travis.ui.cli import follow, task_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    task_options.add_target_argument(parser)


def run_command(args: argparse.Namespace) -> int:
    orchestrator, target = task_options.resolve_target(args)
    task = orchestrator.get_single_task(
        target, lambda task: task.verdict in REVIEWABLE_VERDICTS and not task.is_accepted
    )
    follow.print_status(orchestrator, orchestrator.accept_task(task.id), args.json)
    return 0
