"""Remove an installed package.

With --local, it removes a package of the project.

  travis234 remove review-tools
"""

import argparse

from travis.actors.packages.manager import PackageManager
from travis.ui.cli.package_options import add_package_options, run_source_action


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="its source or its name")
    add_package_options(parser)


def run_command(args: argparse.Namespace) -> int:
    return run_source_action(args, PackageManager.remove)
