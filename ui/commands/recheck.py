"""Run the gate again on a task's branch, after you have added commits of your own.

It calls no model, and the new verdict replaces the old one. Commit your edits in the task's
worktree first. Exits 0 if the work is accepted, and 1 if it is not.

  travis234 recheck 3f2a
"""

import argparse

from travis.ui.cli import follow, task_options
from travis.ui.cli.output import print_stderr


def add_arguments(parser: argparse.ArgumentParser) -> None:
    task_options.add_target_argument(parser)


def run_command(args: argparse.Namespace) -> int:
    orchestrator, target = task_options.resolve_target(args)
    task = orchestrator.recheck_task(orchestrator.get_single_task(target).id, print_stderr)
    return 0 if follow.print_status(orchestrator, task, args.json) else 1
