"""Install a package of extensions, skills, prompts, themes or roles.

A package can run any code, with your permissions. Another version of it is replaced.

  travis234 install ./review-tools
  travis234 install --local git+https://example.com/team/review-tools.git@v2
  travis234 install review-tools==2.0
"""

import argparse

from travis.actors.packages.manager import PackageManager
from travis.ui.cli.package_options import add_package_options, run_source_action


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a directory, git+URL or requirement")
    add_package_options(parser)


def run_command(args: argparse.Namespace) -> int:
    return run_source_action(args, PackageManager.install)
