"""Show a worker's activity log, or follow it live.

With --follow, it waits for the verdict and exits as `handoff` does.

  travis234 logs 3f2a
  travis234 logs --follow
"""

import argparse
import sys

from travis.ui.cli import follow, task_options
from travis.ui.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    task_options.add_target_argument(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="stream until the verdict")


def run_command(args: argparse.Namespace) -> int:
    orchestrator, target = task_options.resolve_target(args)
    activity_stream = follow.ActivityStream(
        orchestrator, target, sys.stderr if args.json else sys.stdout
    )
    if args.follow:
        args.detach = False
        return follow.stream_and_report(orchestrator, target, args, activity_stream)
    if args.json:
        print_json(
            [
                {"taskId": task.id, "at": entry.at, "tone": entry.tone, "text": entry.text}
                for task, entry in activity_stream.read_new_entries()
            ]
        )
    else:
        activity_stream.print_new_entries()
    return 0
