"""The argument parser for `travis234 [PROMPT]`."""

import argparse
from collections.abc import Mapping
from typing import Any

from travis import __version__
from travis.text import escape_unprintable
from travis.ui import commands
from travis.ui.cli import subcommands
from travis.ui.cli.model_options import add_max_wait_option, add_model_options, add_trust_options

_DESCRIPTION = """A coding agent that hands work to durable workers and checks their claims.

  travis234 "Why does @pager.py skip a line?"
  git diff | travis234 "Review this"
  travis234 handoff "Fix the off-by-one in the pager" --check "pytest -q"
"""


def _split_names(text: str) -> list[str]:
    return text.replace(",", " ").split()


class _AgentArgumentParser(argparse.ArgumentParser):
    def format_help(self, *args: Any, **options: Any) -> str:
        """Add the command list here, because building it reads one file per command."""
        self.description = f"{_DESCRIPTION}\ncommands:\n{subcommands.format_summaries(commands)}"
        return super().format_help(*args, **options)


def build_agent_parser() -> argparse.ArgumentParser:
    parser = subcommands.create_parser("travis234", None, _AgentArgumentParser, add_help=False)
    parser.usage = "travis234 [options] [PROMPT ...]\n       travis234 COMMAND [--help]"
    add_argument = parser.add_argument
    add_argument(
        "prompt", nargs="*", metavar="PROMPT", help="a leading or trailing - waits for stdin"
    )
    add_argument(
        "-h", "--help", action="store_true", help="show this help, including extension flags"
    )
    add_argument("--version", action="version", version=f"travis234 {__version__}")
    add_argument("--cwd", metavar="DIR", help="the workspace directory")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--mode", choices=["interactive", "print", "json", "rpc"])
    modes.add_argument("--plain", action="store_true", help="chat line by line")
    add_argument("--image", action="append", default=[], metavar="PATH", help="attach an image")
    add_argument("--tui", action="store_true", help="in print mode, show each step on stderr")
    add_argument("--mcp", action="store_true", help="add the mcp tool")
    add_argument(
        "--sandbox", action="store_true", help="confine tools; `--sandbox docker` uses a container"
    )
    add_trust_options(parser)

    add_argument = parser.add_argument_group("session").add_mutually_exclusive_group().add_argument
    add_argument(
        "-c", "--continue", dest="latest", action="store_true", help="resume the latest session"
    )
    add_argument("-r", "--resume", action="store_true", help="select a session to resume")
    add_argument("--session", metavar="PATH_OR_ID")
    add_argument("--no-session", action="store_true", help="do not save the conversation")
    add_argument("--export", metavar="SESSION", help="export as HTML; an output path may follow")

    add_argument = parser.add_argument_group("tools and resources").add_argument
    add_argument(
        "-t", "--tools", action="extend", type=_split_names, metavar="A,B", help="enable only these"
    )
    add_argument(
        "-xt", "--exclude-tools", action="extend", type=_split_names, default=[], metavar="A,B"
    )
    add_argument("-nt", "--no-tools", action="store_true", help="disable tools not in --tools")
    add_argument("--extension", action="append", default=[], metavar="PATH")
    add_argument("--theme", action="append", default=[], metavar="PATH")
    add_argument("--skill", action="append", default=[], metavar="PATH")
    add_argument("--no-skills", action="store_true", help="load only the --skill paths")
    add_argument("--prompt-template", action="append", default=[], metavar="PATH")

    add_model_options(parser)
    add_max_wait_option(parser)
    add_argument = parser.add_argument_group("lists and logs").add_argument
    add_argument("--list-providers", action="store_true")
    add_argument(
        "--list-models", action="store_true", help="list models, filtered by PROMPT if given"
    )
    add_argument("--verbose-models", action="store_true", help="list models with their limits")
    add_argument("--event-trace", metavar="FILE", help="append event metadata, without content")
    add_argument("--conversation-log", metavar="FILE", help="append each prompt and its reply")
    return parser


def add_extension_flag(group: Any, name: str, options: Mapping[str, Any]) -> None:
    """Add `--name` to `group`, or raise `ArgumentError` if it exists.

    If the user omits the flag, the namespace has no attribute for it.
    """
    value_options = (
        {"metavar": "VALUE"} if options.get("type") == "string" else {"action": "store_true"}
    )
    help_text = escape_unprintable(str(options.get("description") or "")).replace("%", "%%")
    group.add_argument(
        f"--{name}", dest=f"--{name}", default=argparse.SUPPRESS, help=help_text, **value_options
    )
