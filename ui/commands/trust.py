"""Trust this directory, or stop trusting it.

Until a directory is trusted, Travis ignores its .env and .travis234/, which could run code or send
your requests elsewhere. The decision also covers the directories inside it.

  travis234 trust
  travis234 trust --revoke ~/src/someone-elses
"""

import argparse
from pathlib import Path

from travis import trust
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.ui.cli.output import print_stdout
from travis.unconfirmed_files import confirm_paths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", nargs="?", default=".", type=Path)
    parser.add_argument("--revoke", action="store_true")


def run_command(args: argparse.Namespace) -> int:
    directory = args.directory.resolve()
    if not directory.is_dir():
        raise TravisError(ErrorCode.NOT_FOUND, f"{directory} is not a directory.")
    trust.save_decision(directory, not args.revoke)
    print_stdout(f"{directory} is {'not trusted' if args.revoke else 'trusted'}.")
    if not args.revoke:
        for path in confirm_paths(directory):
            print_stdout(f"Confirmed {path}, which changed during a sandboxed session.")
    return 0
