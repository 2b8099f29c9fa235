"""The options and output of the subcommands that create a task from a repository."""

import argparse
import shlex
from pathlib import Path

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.text import format_count
from travis.ui.trvs.shared.agent_options import (
    add_sandbox_options,
    parse_sandbox_options,
    run_interruptibly,
)
from travis.ui.trvs.shared.output import add_json_option, print_result, summarize_value
lazy from travis.traaviis.from_repo import TaskRequest, init_from_repo


def add_task_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--test", metavar="CMD", help="the shell command; {tests} is the fix's own test files")
    add("--objective", metavar="TEXT", help="what the agent is asked to do")
    add("--setup", metavar="CMD", help="installs the dependencies; default: detected; '' for none")
    add("--timeout", type=float, metavar="SECONDS", help="for the agent (1800)")
    add("--test-timeout", type=float, metavar="SECONDS", help="for the tests (600)")
    add("--test-network", action="store_true", help="let the tests use the network")
    add_sandbox_options(parser)
    add_json_option(parser)


def apply_task_options(request: TaskRequest, args: argparse.Namespace) -> TaskRequest:
    for flag, seconds in (("--timeout", args.timeout), ("--test-timeout", args.test_timeout)):
        if seconds is not None and not 0 < seconds <= 1e9:
            raise TravisError(
                ErrorCode.USAGE, f"{flag} is {seconds:g}; expected seconds above 0, up to 1e9."
            )
    overrides = {key: getattr(args, key) for key in ("test", "objective", "setup", "test_network")}
    overrides |= {"agent_seconds": args.timeout, "test_seconds": args.test_timeout}
    return request._replace(**{key: value for key, value in overrides.items() if value is not None})


def create_task(request: TaskRequest, directory: Path, args: argparse.Namespace) -> int:
    report = run_interruptibly(init_from_repo, request, directory, parse_sandbox_options(args))
    required_test_count = report["named_tests"]
    rows = [
        ("subject", format_count(report["subject_files"], "file")),
        ("hidden", summarize_value(report["hidden_files"]) or "none"),
        (
            "must pass",
            format_count(required_test_count, "test")
            if required_test_count
            else "the command (it wrote no JUnit report)",
        ),
        ("failing now", summarize_value(report["failing_tests"]) or "the command"),
        ("fix", "passes" if report["confirmed"] else "none given"),
    ]
    print_result(args, report, [*rows, suggest_pack_command(directory)])
    return 0


def suggest_pack_command(directory: Path) -> tuple[str, str]:
    return "next", f"trvs pack {shlex.quote(str(directory))} PACKAGE"
