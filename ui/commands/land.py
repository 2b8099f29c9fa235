"""Merge accepted work into your branch, if the result passes every check.

The checks run on a clean checkout. On a merge conflict, a failed check or uncommitted
changes to the same files, it changes nothing and exits 1. It pushes only with --pr, which opens a
pull request for each task instead, against --into or the upstream of your branch.

  travis234 land
  travis234 land 3f2a --resolve
  travis234 land 3f2a --squash --into release
  travis234 land 3f2a --pr
"""

import argparse
from collections.abc import Iterable
from functools import partial

from travis.error_codes import ErrorCode
from travis.errors import require
from travis.text import format_count
from travis.ui.cli import follow, task_options, task_report
from travis.ui.cli.output import print_json, print_stderr, print_stdout
from travis.workers.api import LandOptions, Orchestrator, shorten_id


def add_arguments(parser: argparse.ArgumentParser) -> None:
    task_options.add_target_argument(parser)
    parser.add_argument("--resolve", action="store_true", help="hand a conflict to a worker")
    parser.add_argument("--squash", action="store_true", help="make one commit for each task")
    help_text = "land as one merge commit with this message; with --squash, as one commit"
    parser.add_argument("-m", "--message", metavar="TEXT", help=help_text)
    help_text = "the branch to land on, which need not be checked out"
    parser.add_argument("--into", metavar="BRANCH", help=help_text)
    task_options.add_pull_request_option(parser)


def run_command(args: argparse.Namespace) -> int:
    if args.pr:
        return _open_pull_requests(args)
    orchestrator, target = task_options.resolve_target(args)
    wait_for_resolver = partial(follow.stream_activity, orchestrator) if args.resolve else None
    options = LandOptions(squash=args.squash, message=args.message, into=args.into)
    result = orchestrator.land_tasks(target, print_stderr, wait_for_resolver, options)
    if warning := task_report.format_upstream_warning(result):
        print_stderr(warning)
    if args.json:
        print_json(result)
        return 0 if result.landed else 1
    for check in (*result.checks, *result.hidden_checks):
        print_stdout(task_report.format_check(check))
        if not check.passed:
            print_stdout(check.output.strip())
    task_labels = _format_task_labels(orchestrator, result.tasks)
    if not result.landed:
        print_stdout(f"Did not land {task_labels}.\nNothing was changed. {result.reason}")
        return 1
    verb = "already has" if result.commit == result.before else "now has"
    count_text, short_commit = format_count(len(result.tasks), "task"), str(result.commit)[:10]
    print_stdout(f"{result.branch} {verb} {count_text}, at {short_commit}: {task_labels}.")
    if result.unproven:
        unproven_labels = _format_task_labels(orchestrator, result.unproven)
        print_stdout(f"Landed as unproven, with no test that needs the change: {unproven_labels}.")
    if result.skipped:
        print_stdout(f"Skipped, not accepted: {_format_task_labels(orchestrator, result.skipped)}.")
    print_stdout(f"travis234 clean {shorten_id(target.id)}   # remove the worktrees and branches")
    return 0


def _open_pull_requests(args: argparse.Namespace) -> int:
    require(
        not (args.resolve or args.squash or args.message is not None),
        ErrorCode.USAGE,
        "--pr merges nothing, so it cannot be combined with --resolve, --squash or --message.",
    )
    orchestrator, target = task_options.resolve_target(args)
    views = orchestrator.open_pull_requests(target, args.into)
    skipped_ids = [task.id for task in orchestrator.list_tasks(target) if not task.is_accepted]
    if args.json:
        print_json({"tasks": views, "skipped": skipped_ids})
    else:
        for view in views:
            assert view.pull_request
            label = _format_task_labels(orchestrator, [view.task_id])
            print_stdout(f"{label}: PR {'\n  '.join(view.pull_request.format_lines())}")
        if skipped_ids:
            print_stdout(
                f"Skipped, not accepted: {_format_task_labels(orchestrator, skipped_ids)}."
            )
    return 0 if all(view.is_delivered for view in views) else 1


def _format_task_labels(orchestrator: Orchestrator, task_ids: Iterable[str]) -> str:
    tasks = map(orchestrator.get_task, task_ids)
    return ", ".join(f"{task.name} ({shorten_id(task.id)})" for task in tasks)
