"""List the installed packages.

With --local, it lists the packages of the project.

  travis234 list
  travis234 list --local --json
"""

import argparse
import json

from travis.actors.packages.manager import PackageManager
from travis.ui.cli.package_options import add_package_options, run_package_action


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON array")
    add_package_options(parser)


def run_command(args: argparse.Namespace) -> int:
    return run_package_action(
        args,
        (lambda manager: json.dumps(manager.list_installed()))
        if args.json
        else PackageManager.format_table,
    )
