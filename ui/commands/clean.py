"""Remove the worktrees and branches of work that has landed.

Anything unlanded or uncommitted is kept, with the reason. With no id, it covers every run of this
repository, and also deletes the records and logs of runs that landed more than 90 days ago.

  travis234 clean
  travis234 clean 3f2a --discard
  travis234 clean --older-than 7
"""

import argparse
from pathlib import Path

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.text import format_count
from travis.ui.cli import task_options
from travis.ui.cli.output import print_json, print_stderr, print_stdout
from travis.workers.api import MAX_RETENTION_DAYS, Orchestrator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    task_options.add_target_argument(parser)
    parser.add_argument("--discard", action="store_true", help="also delete unlanded work")
    parser.add_argument(
        "--older-than",
        type=task_options.make_int_parser(0, MAX_RETENTION_DAYS),
        metavar="DAYS",
        help="delete the records of this repository's landed runs after DAYS days",
    )


def run_command(args: argparse.Namespace) -> int:
    orchestrator = Orchestrator()
    if args.id and args.older_than is not None:
        raise TravisError(ErrorCode.USAGE, "--older-than covers the repository, so it takes no id.")
    if args.id:
        target = orchestrator.resolve_target(args.id, Path.cwd())
        cleanup_results = orchestrator.clean_worktrees([target], args.discard)
    elif args.discard:
        raise TravisError(ErrorCode.USAGE, "--discard needs the id of the run or task to delete.")
    else:
        repository = orchestrator.find_repository(Path.cwd())
        cleanup_results = orchestrator.clean_repository(repository)
        scope = None if args.older_than is None else repository
        if run_ids := orchestrator.delete_expired_runs(args.older_than, scope):
            print_stderr(
                f"Deleted the records and logs of {format_count(len(run_ids), 'old run')}."
            )
    if args.json:
        print_json(cleanup_results)
    else:
        lines = [
            f"Removed {result.branch}"
            if result.removed
            else f"Kept {result.branch}: {result.reason}"
            for result in cleanup_results
        ]
        print_stdout("\n".join(lines) or "There is no worktree to remove.")
    return 0
