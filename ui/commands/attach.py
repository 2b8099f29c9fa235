"""Attach to a worker's tmux pane.

The pane is read-only. Detach with Ctrl-B, then d. If the worker has no pane, its activity is
streamed instead, as with `logs --follow`.

  travis234 attach 3f2a
"""

import argparse
import os
import sys

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.ui.cli import follow, task_options
from travis.workers.api import shorten_id


def add_arguments(parser: argparse.ArgumentParser) -> None:
    task_options.add_target_argument(parser, with_json=False)


def run_command(args: argparse.Namespace) -> int:
    orchestrator, target = task_options.resolve_target(args)
    task = orchestrator.get_single_task(target, orchestrator.list_live_workers)
    if not (workers := orchestrator.list_live_workers(task)):
        raise TravisError(
            ErrorCode.NO_WORKER,
            f"{task.name} has no live worker. See `travis234 logs {shorten_id(task.id)}`.",
        )
    if sys.stdin.isatty() and (command := orchestrator.get_attach_command(workers[0].id)):
        os.execvp(command[0], command)
    activity_stream = follow.ActivityStream(orchestrator, task, sys.stdout)
    follow.stream_activity(orchestrator, task, activity_stream)
    return 0
