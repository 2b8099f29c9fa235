"""Hand one task to a worker, and follow it to its verdict.

The worker gets its own branch and worktree. When it reports, each check runs on a clean checkout
of its commit, and failures are sent back to it. It is `verified` if a test or check fails without
the change, and otherwise `unproven`. Ctrl-C stops the output, but not the worker.
Exits 0 if the work is accepted, 1 if it is not, and 2 if it could not start.

  travis234 handoff "Fix the off-by-one in the pager" --check "pytest -q"
  travis234 handoff --issue 412 --pr
"""

import argparse
import os
import sys
from pathlib import Path

from travis.error_codes import ErrorCode
from travis.errors import require
from travis.gitignore_walk import find_checkout_root
from travis.mailbox.records import MAX_ROUNDS, Budget
from travis.ui.cli import follow, task_options
from travis.ui.cli.output import print_stderr
from travis.workers.api import MAX_WORKERS, HandoffRequest, Orchestrator

_MAX_STDIN_LENGTH = 2**18


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("request", nargs="*", metavar="REQUEST", help="what to do, or - to read it from stdin")
    add("--issue", metavar="NUMBER_OR_URL", help="take the request from this GitHub issue")
    add_check_option = parser.add_mutually_exclusive_group().add_argument
    help_text = "a command that must pass; repeatable; default: the project's tests"
    add_check_option("--check", action="append", metavar="CMD", help=help_text)
    add_check_option("--no-check", action="store_true", help="accept the work with no check")
    help_text = "a command that must pass, and that the worker never sees; repeatable"
    add("--hidden-check", action="append", metavar="CMD", help=help_text)
    add("--review", metavar="MODEL_OR_AGENT", help="have an independent reviewer test the change")
    add(
        "--check-timeout",
        type=task_options.parse_seconds,
        metavar="TIME",
        help="timeout of each check; default 15m",
    )
    add("--owns", action="append", metavar="PATH", help="a path it may change; default: all")
    add("--no-commit", action="store_true", help="leave the changes uncommitted in the worktree")
    help_text = "start from your files as they are now, which stay untouched"
    add("--include-uncommitted", action="store_true", help=help_text)
    add("--name", help="the name of the task and its branch")
    add("--agent", metavar="NAME", help="the agent to run; a comma list starts a race")
    parse_attempts = task_options.make_int_parser(1, MAX_WORKERS)
    add("--attempts", type=parse_attempts, metavar="N", help="race N workers")
    parse_rounds = task_options.make_int_parser(1, MAX_ROUNDS)
    add("--rounds", type=parse_rounds, metavar="N", help="maximum prompts; default 4")
    task_options.add_start_options(parser)


def run_command(args: argparse.Namespace) -> int:
    require(
        args.request or args.issue is not None,
        ErrorCode.USAGE,
        'Give a request or an issue, as in `travis234 handoff "Fix the pager"` or `--issue 412`.',
    )
    root = find_checkout_root(Path.cwd()) or Path.cwd()
    request = HandoffRequest(
        task=sys.stdin.read(_MAX_STDIN_LENGTH) if args.request == ["-"] else " ".join(args.request),
        name=args.name,
        issue=args.issue,
        checks=[] if args.no_check else args.check,
        hidden_checks=args.hidden_check,
        review=args.review,
        require_proof=args.require_proof,
        check_seconds=args.check_timeout,
        owns=args.owns and [os.path.relpath(path or "/", root) for path in args.owns],
        agent=args.agent or None,
        model=args.model or None,
        attempts=args.attempts,
        rounds=args.rounds,
        commit=not args.no_commit,
        budget=task_options.parse_budget(args),
        base=args.base,
    )
    args.model = None  # it may be a list, so it belongs to the task and not to the run
    run_options = task_options.parse_run_options(
        args,
        Path.cwd(),
        strict=args.sandbox,
        pass_env=args.pass_env,
        budget=Budget(),
        pull_request=args.pr,
        include_uncommitted=args.include_uncommitted,
    )
    orchestrator = Orchestrator()
    run = orchestrator.hand_off(request, run_options, print_stderr)
    return follow.stream_and_report(orchestrator, orchestrator.get_single_task(run), args)
