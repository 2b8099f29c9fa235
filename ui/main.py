"""The `travis234` command."""

import argparse
import io
import sys

from travis.ui import commands
from travis.ui.cli import subcommands
from travis.ui.cli.output import run_and_exit
lazy from travis.ui.agent.flags import build_agent_parser
lazy from travis.ui.agent_command import run_agent_command
lazy from travis.ui.cli import docker_launcher
lazy from travis.ui.commands import orchestrate

PROGRAM = "travis234"


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a character
    run_and_exit(PROGRAM, lambda: _dispatch_command(sys.argv[1:]))


def _dispatch_command(argv: list[str]) -> int:
    if argv[:1] == ["orchestrate"]:
        # The protocol has its own grammar, and reports even a usage error as JSON.
        return orchestrate.run_command(argparse.Namespace(argv=argv[1:]))
    if argv and argv[0] in subcommands.find_subcommands(commands):
        return subcommands.run_subcommand(PROGRAM, commands, argv)
    if (container_argv := _get_container_argv(argv)) is not None:
        docker_launcher.exec_in_container(container_argv)
    parser = build_agent_parser()
    args, unknown_args = parser.parse_known_intermixed_args(argv)  # extensions parse the rest
    return run_agent_command(parser, argv, args, unknown_args)


def _get_container_argv(argv: list[str]) -> list[str] | None:
    """Return `argv` without `--sandbox docker`, or None if it does not contain that option."""
    flags = argv[: argv.index("--")] if "--" in argv else argv
    for index, arg in enumerate(flags):
        if arg == "--sandbox=docker":
            return argv[:index] + argv[index + 1 :]
        if flags[index : index + 2] == ["--sandbox", "docker"]:
            return argv[:index] + argv[index + 2 :]
    return None


if __name__ == "__main__":
    main()
