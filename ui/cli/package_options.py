"""Options and error handling that the package commands share."""

import argparse
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

lazy import trio

from travis.actors.packages.manager import PackageManager
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.settings import load_project
from travis.ui.cli.model_options import add_trust_options
from travis.ui.cli.output import (
    convert_expected_error,
    print_json_error,
    print_stderr,
    print_stdout,
)


def add_package_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cwd", metavar="DIR", default=".", help="the project")
    parser.add_argument("--local", action="store_true", help="the project's packages; needs trust")
    parser.add_argument("--offline", action="store_true", help="fail if the network is needed")
    add_trust_options(parser)


def run_package_action(args: argparse.Namespace, action: Callable[[PackageManager], str]) -> int:
    """Print the result of `action` and return 0, or print its error and return 1."""
    try:
        if not (cwd := Path(os.path.expanduser(args.cwd)).resolve()).is_dir():
            raise TravisError(ErrorCode.NOT_FOUND, f"The workspace {cwd} is not a directory.")
        print_stdout(
            action(PackageManager(load_project(cwd, args.approve), cwd, args.local, args.offline))
        )
    except Exception as exception:
        if (error := convert_expected_error(exception)) is None:
            raise
        print_stderr(f"travis234: {error}")
        if getattr(args, "json", False):
            print_json_error(error)
        return 1
    return 0


def run_source_action(
    args: argparse.Namespace, action: Callable[[PackageManager, str], Awaitable[str]]
) -> int:
    return run_package_action(args, lambda manager: trio.run(action, manager, args.source))
