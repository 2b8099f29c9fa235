"""Save a provider's key, or sign in to it.

The credential is saved in auth.json in the agent directory, readable only by you.

  travis234 login
  travis234 login openrouter --method browser
  pass show anthropic | travis234 login anthropic
"""

import argparse
import sys

lazy import trio

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.ui.cli.output import print_stdout
lazy from travis.actors.providers.auth.login import login
lazy from travis.ui.cli.login_prompts import TerminalPrompts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("provider", nargs="?")
    parser.add_argument("--method", help="key, browser or device")


def run_command(args: argparse.Namespace) -> int:
    if not (args.provider or sys.stdin.isatty()):
        raise TravisError(ErrorCode.USAGE, "Name the provider, as in `travis234 login anthropic`.")
    print_stdout(trio.run(login, TerminalPrompts(), args.provider, args.method))
    return 0
