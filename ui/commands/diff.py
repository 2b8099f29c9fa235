"""Show a task's changes, as a patch.

For a task that is still running, this is the current content of its worktree. For a run, it is
the changes of all its tasks, combined.

  travis234 diff 3f2a
  travis234 diff 3f2a --since-review
  travis234 diff 3f2a | git apply
"""

import argparse
import sys

from travis.ui.cli import task_options
from travis.ui.cli.output import print_json, print_stderr
from travis.ui.terminal.themes import Style, get_basic_theme

_STYLES_BY_LINE_PREFIX = {
    "+": Style("toolDiffAdded"),
    "-": Style("toolDiffRemoved"),
    "@": Style("accent"),
    "d": Style(bold=True),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    task_options.add_target_argument(parser)
    parser.add_argument("--stat", action="store_true", help="only the files and their sizes")
    help_text = "only what changed since the work was last sent back or rechecked"
    parser.add_argument("--since-review", action="store_true", help=help_text)


def run_command(args: argparse.Namespace) -> int:
    orchestrator, target = task_options.resolve_target(args)
    if args.json:
        patches = orchestrator.get_task_diffs(target, args.stat, args.since_review, print_stderr)
        print_json(
            [
                {"taskId": task_id, "diff": patch.decode(errors="replace")}
                for task_id, patch in patches.items()
            ]
        )
    elif not (patch := orchestrator.get_diff(target, args.stat, args.since_review, print_stderr)):
        print_stderr("Nothing has changed.")
    elif sys.stdout.isatty():
        theme = get_basic_theme(sys.stdout)
        for line in patch.decode(errors="replace").removesuffix("\n").split("\n"):
            print(theme.apply_style(line, _STYLES_BY_LINE_PREFIX.get(line[:1], "text")))
    else:
        sys.stdout.buffer.write(patch)
    return 0
