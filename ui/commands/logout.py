"""Remove a saved key or login.

This does not revoke it at the provider.

  travis234 logout anthropic
"""

import argparse

lazy import trio

from travis.ui.cli.output import print_stdout
lazy from travis.actors.providers.auth.login import logout
lazy from travis.ui.cli.login_prompts import TerminalPrompts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("provider", nargs="?")


def run_command(args: argparse.Namespace) -> int:
    print_stdout(trio.run(logout, TerminalPrompts(), args.provider))
    return 0
