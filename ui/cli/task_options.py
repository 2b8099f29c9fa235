"""Command-line options that the orchestration commands share."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from travis.mailbox.records import Budget, Run, Task
from travis.ui.cli.model_options import (
    add_max_wait_option,
    add_model_options,
    add_trust_options,
    parse_model_choice,
)
from travis.workers.api import Orchestrator
lazy from travis.workers.api import RunOptions, parse_duration


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def add_target_argument(parser: argparse.ArgumentParser, with_json: bool = True) -> None:
    parser.add_argument("id", nargs="?", help="a run or task; default: this repository's last run")
    if with_json:
        add_json_option(parser)


def add_detach_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--detach", action="store_true", help="start the work and return")


def add_pull_request_option(parser: argparse.ArgumentParser) -> None:
    help_text = "push accepted work to its own branch, open a pull request, and watch it"
    parser.add_argument("--pr", action="store_true", help=help_text)


def add_start_options(parser: argparse.ArgumentParser) -> None:
    """Add the options of the commands that start a run and follow it."""
    add = parser.add_argument
    add("--base", default="HEAD", metavar="REV", help="the commit to start from")
    help_text = "let workers and checks see and write only their own checkout"
    add("--sandbox", action="store_true", help=help_text)
    help_text = "give workers and checks this credential variable; repeatable"
    add("--pass-env", action="append", default=[], metavar="NAME", help=help_text)
    add("--require-proof", action="store_true", help="do not accept the verdict `unproven`")
    help_text = "run the workers and checks on this Dask cluster; `none` runs them here"
    add("--scheduler", metavar="ADDRESS", help=help_text)
    add_pull_request_option(parser)
    add_detach_option(parser)
    add_json_option(parser)
    add_run_options(parser)


def add_run_options(parser: argparse.ArgumentParser) -> None:
    add_budget_options(parser)
    add_waiting_options(parser)
    add_trust_options(parser)
    add_model_options(parser)


def parse_run_options(
    args: argparse.Namespace, project_directory: Path, **overrides: Any
) -> RunOptions:
    choice = msgspec.to_builtins(parse_model_choice(args))
    fields = {
        "choice": choice,
        "approve": args.approve,
        "budget": parse_budget(args),
        "fallback": args.fallback,
        "max_wait_seconds": args.max_wait,
    } | overrides
    scheduler = getattr(args, "scheduler", None)  # only the commands that start workers have it
    return RunOptions(working_directory=project_directory, scheduler=scheduler, **fields)


def add_waiting_options(parser: argparse.ArgumentParser) -> None:
    add_max_wait_option(parser)
    help_text = "models or agents to continue with, if one is out of credit or would wait long"
    parser.add_argument("--fallback", type=_parse_name_list, metavar="A,B", help=help_text)


def _parse_name_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def add_budget_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--budget", type=parse_usd, metavar="USD", help="stop at this cost")
    add(
        "--token-limit",
        type=make_int_parser(1, 10**12),
        metavar="N",
        help="stop at this many tokens",
    )
    add(
        "--time-limit",
        type=parse_seconds,
        metavar="TIME",
        help="stop after this much work, such as 30m",
    )


def parse_budget(args: argparse.Namespace) -> Budget:
    return Budget(usd=args.budget, tokens=args.token_limit, seconds=args.time_limit)


def parse_usd(text: str) -> float:
    if not 0 < (amount := float(text.removeprefix("$"))) < math.inf:
        raise argparse.ArgumentTypeError(f"expected an amount greater than 0, got {text!r}")
    return amount


def parse_seconds(text: str) -> float:
    if not (duration_seconds := parse_duration(text)):
        raise argparse.ArgumentTypeError(f"expected a time such as 90s, 30m or 2h, got {text!r}")
    return duration_seconds


def make_int_parser(minimum: int, maximum: int) -> Callable[[str], int]:
    def parse_int(text: str) -> int:
        if not (re.fullmatch(r"[0-9]{1,15}", text) and minimum <= int(text) <= maximum):
            raise argparse.ArgumentTypeError(
                f"expected an integer from {minimum} to {maximum:,}, got {text!r}"
            )
        return int(text)

    return parse_int


def resolve_target(args: argparse.Namespace) -> tuple[Orchestrator, Run | Task]:
    """Open the store, and return it with the run or task that `args.id` names, reconciled."""
    orchestrator = Orchestrator()
    target = orchestrator.resolve_target(args.id, Path.cwd())
    orchestrator.reconcile_run(orchestrator.get_run(target).id)
    return orchestrator, target
