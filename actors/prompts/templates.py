"""Prompt templates and the substitution of their arguments."""

import re
from collections.abc import Sequence
from pathlib import Path
lazy import shlex

import msgspec

from travis.actors.prompts.front_matter import read_front_matter
from travis.text import truncate_to_line

_PLACEHOLDER_PATTERN = (
    r"\$(?:(\d{1,9})|@|ARGUMENTS|\{(\d{1,9}):-([^}]*)\}|\{@:(\d{1,9})(?::(\d{1,9}))?\})"
)


class PromptTemplate(msgspec.Struct, frozen=True, rename="camel"):
    name: str
    description: str
    path: Path
    argument_hint: str = ""

    def render_prompt(self, arguments: str) -> str:
        return substitute_arguments(
            read_front_matter(self.path)[1].strip(), split_arguments(arguments)
        )


def load_template(path: Path) -> PromptTemplate:
    fields, body = read_front_matter(path)
    description = fields.get("description") or truncate_to_line(body.strip().partition("\n")[0], 60)
    hint = fields.get("argument-hint") or ""
    hint = f"[{', '.join(map(str, hint))}]" if isinstance(hint, list) else str(hint)
    return PromptTemplate("-".join(path.stem.split()), str(description).strip(), path, hint)


def split_arguments(text: str) -> list[str]:
    try:
        # An apostrophe inside a word, as in "don't", does not start a quoted string.
        return [token.replace("\0", "'") for token in shlex.split(re.sub(r"\b'\b", "\0", text))]
    except ValueError:
        return text.split()


def substitute_arguments(body: str, arguments: Sequence[str]) -> str:
    """Return `body` with placeholders replaced in one pass, so arguments are never expanded."""

    def get_replacement(placeholder: re.Match[str]) -> str:
        position, optional, default, start, length = placeholder.groups()
        if number := int(position or optional or 0):
            return "".join(arguments[number - 1 : number]) or default or ""
        if position or optional:
            return default or ""
        remaining_arguments = arguments[max(int(start or 1), 1) - 1 :]
        return " ".join(remaining_arguments[: int(length)] if length else remaining_arguments)

    return re.sub(_PLACEHOLDER_PATTERN, get_replacement, body)
