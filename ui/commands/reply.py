"""Answer a worker's question, steer it, or send its work back.

A task with an open question gets the text as the answer. A running worker reads it between two
steps. A finished task restarts in the same session, and is checked again.

  travis234 reply 3f2a "Use French."
"""

import argparse
import re

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.ui.cli import task_options
from travis.ui.cli.output import print_json, print_stdout
from travis.workers.api import shorten_id


def add_arguments(parser: argparse.ArgumentParser) -> None:
    task_options.add_target_argument(parser)
    parser.add_argument("text", metavar="TEXT")


def run_command(args: argparse.Namespace) -> int:
    if args.id is None and re.fullmatch(r"((task|run)_)?[0-9a-f]{8,24}", args.text):
        raise TravisError(
            ErrorCode.USAGE, f'TEXT is missing. Use: travis234 reply {args.text} "..."'
        )
    orchestrator, target = task_options.resolve_target(args)
    task = orchestrator.get_single_task(target, orchestrator.list_open_questions)
    effect = orchestrator.reply_to_task(task.id, args.text)
    if args.json:
        print_json({"taskId": task.id, "effect": effect})
    else:
        command = f"travis234 logs {shorten_id(task.id)} --follow"
        print_stdout(f"{task.name}: {effect}. Follow it with `{command}`.")
    return 0
