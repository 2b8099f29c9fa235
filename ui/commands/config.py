"""Show or change the package sources in the settings.

Nothing is fetched or deleted. `travis234 update` installs what is missing.

  travis234 config
  travis234 config --local --add ./tools/review
"""

import argparse

from travis.actors.packages.manager import PackageManager
from travis.ui.cli.package_options import add_package_options, run_package_action


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--add", metavar="SOURCE")
    add("--remove", metavar="SOURCE")
    add_package_options(parser)


def run_command(args: argparse.Namespace) -> int:
    def configure_sources(manager: PackageManager) -> str:
        if (args.add, args.remove) != (None, None):
            manager.configure(args.add, args.remove)
        return "\n".join(manager.get_sources()) or manager.format_table()

    return run_package_action(args, configure_sources)
