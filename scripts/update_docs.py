"""Rewrite the generated parts of docs/, which lie between `<!-- name -->` and `<!-- /name -->`."""

import argparse
import inspect
import re
from pathlib import Path
from textwrap import dedent
from types import ModuleType

from travis.mailbox import states
from travis.ui import commands, trvs
from travis.ui.cli import subcommands
from travis.ui.cli.model_options import add_model_options, add_trust_options
from travis.workers.protocol.router import COMMANDS

DOCS_DIRECTORY = Path(__file__).resolve().parents[1] / "docs"


def render_state_tables() -> str:
    tables = {
        "Dispatch": states.DISPATCH_TRANSITIONS,
        "Task": states.TASK_TRANSITIONS,
        "Worker": states.WORKER_TRANSITIONS,
    }
    return "\n\n".join(
        f"### {name}\n\n| Event | From | To |\n|---|---|---|\n"
        + "\n".join(
            f"| {event} | {', '.join(from_states)} | {to_state} |"
            for event, (from_states, to_state) in table.items()
        )
        for name, table in tables.items()
    )


def render_protocol_usage() -> str:
    return "\n".join(
        ["```text", *(f"{n} {usage}".strip() for n, (_, usage) in COMMANDS.items()), "```"]
    )


def render_command_help(program: str, package: ModuleType) -> str:
    sections = []
    for name in subcommands.find_subcommands(package):
        parser, _ = subcommands.load_subcommand(program, package, name)
        summary, *paragraphs = inspect.cleandoc(f"\n{parser.description}").split("\n\n")
        text = [
            f"```sh\n{dedent(p)}\n```" if p.lstrip().startswith(f"{program} ") else p
            for p in paragraphs
        ]
        rows = [
            _render_argument_row(action)
            for action in parser._actions
            if action.dest not in _SHARED_DESTINATIONS
        ]
        table = ["\n".join(["| Argument | Meaning |", "|---|---|", *rows])] if rows else []
        sections += [f"### {program} {name}", summary, *text, *table]
    return "\n\n".join(sections)


def _render_argument_row(action: argparse.Action) -> str:
    value = action.metavar or (action.dest.upper() if action.nargs != 0 else "")
    usage = f"{', '.join(action.option_strings)} {value}".strip()
    return f"| `{usage}` | {(action.help or '').replace('|', '&#124;')} |"


def _get_shared_destinations() -> set[str]:
    parser = argparse.ArgumentParser()
    add_model_options(parser)
    add_trust_options(parser)
    return {action.dest for action in parser._actions}


_SHARED_DESTINATIONS = _get_shared_destinations()
SECTION_RENDERERS = {
    "states": render_state_tables,
    "protocol": render_protocol_usage,
    "travis234": lambda: render_command_help("travis234", commands),
    "trvs": lambda: render_command_help("trvs", trvs),
}


def regenerate_sections(text: str) -> str:
    def render_section(section_match: re.Match[str]) -> str:
        if (name := section_match[1]) not in SECTION_RENDERERS:
            return section_match[0]
        return f"<!-- {name} -->\n{SECTION_RENDERERS[name]()}\n<!-- /{name} -->"

    return re.sub(r"(?s)<!-- (\w+) -->.*?<!-- /\1 -->", render_section, text)


if __name__ == "__main__":
    for page in DOCS_DIRECTORY.glob("*.md"):
        page.write_text(regenerate_sections(page.read_text()))
