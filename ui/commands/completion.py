"""Print a script that completes travis234 or trvs in your shell.

Save it, and add `eval "$(cat FILE)"` to ~/.bashrc, or to ~/.zshrc after compinit.

  travis234 completion bash > ~/.travis234.bash
  travis234 completion zsh --program trvs > ~/.trvs.zsh
"""

import argparse
from pathlib import Path
from types import ModuleType

import shtab

from travis.ui import commands, trvs
from travis.ui.agent.flags import build_agent_parser
from travis.ui.cli import subcommands

_COMPLETERS_BY_METAVAR = {"FILE": shtab.FILE, "PATH": shtab.FILE, "DIR": shtab.DIRECTORY}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh", "fish"], help="bash, zsh or fish")
    parser.add_argument(
        "--program", choices=["travis234", "trvs"], default="travis234", help="default: travis234"
    )


def run_command(args: argparse.Namespace) -> int:
    package: ModuleType = trvs if args.program == "trvs" else commands
    root_parser = subcommands.create_parser(args.program, None)
    if package is commands:
        options = [action for action in build_agent_parser()._actions if action.option_strings]
        _copy_arguments(options, root_parser)
    subparsers = root_parser.add_subparsers()
    for name in subcommands.find_subcommands(package):
        parser, _ = subcommands.load_subcommand(args.program, package, name)
        summary = str(parser.description).partition("\n")[0]
        _copy_arguments(parser._actions, subparsers.add_parser(name, help=summary))
    print(shtab.complete(root_parser, args.shell))
    return 0


def _copy_arguments(actions: list[argparse.Action], parser: argparse.ArgumentParser) -> None:
    for action in (action for action in actions if action.dest != "help"):
        metavar = "PATH" if action.type is Path else str(action.metavar)
        if completer := _COMPLETERS_BY_METAVAR.get(metavar):
            action.complete = completer  # type: ignore[attr-defined]
        parser._add_action(action)
