"""Stop a task or a whole run.

Branches and worktrees are kept. A pull request stays open, but is no longer watched.

  travis234 cancel 3f2a
"""

import argparse

from travis.text import format_name_list
from travis.ui.cli import task_options
from travis.ui.cli.output import print_json, print_stdout
from travis.workers.api import shorten_id


def add_arguments(parser: argparse.ArgumentParser) -> None:
    task_options.add_target_argument(parser)


def run_command(args: argparse.Namespace) -> int:
    orchestrator, target = task_options.resolve_target(args)
    tasks = orchestrator.cancel_tasks(task.id for task in orchestrator.list_tasks(target))
    if args.json:
        print_json({"cancelled": [task.id for task in tasks]})
    elif tasks:
        names = format_name_list([task.name for task in tasks])
        print_stdout(f"Cancelled {names}. Branches and worktrees are kept.")
    else:
        print_stdout(f"Nothing to cancel: {shorten_id(target.id)} has already ended.")
    return 0
