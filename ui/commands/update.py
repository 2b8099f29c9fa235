"""Fetch packages again from their sources.

This also installs the packages that the settings list and that are missing.

  travis234 update
  travis234 update --local review-tools
"""

import argparse

from travis.actors.packages.manager import PackageManager
from travis.ui.cli.package_options import add_package_options, run_source_action


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", nargs="?", default="", help="default: all")
    add_package_options(parser)


def run_command(args: argparse.Namespace) -> int:
    return run_source_action(args, PackageManager.update)
