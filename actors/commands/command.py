"""The types of a slash command and its result, and argument parsing helpers."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import msgspec

from travis.actors.agent import Agent
from travis.actors.types.messages import AssistantMessage, UserMessage


class Choice(msgspec.Struct, frozen=True):
    label: str
    command: str  # the command line to run if this choice is selected


class CommandResult(msgspec.Struct, frozen=True):
    """`text` is untrusted: pass it through `escape_unprintable` before printing it."""

    text: str = ""
    data: Any = None
    choices: Sequence[Choice] = ()  # for a picker
    draft: str = ""  # for the editor
    prompt: UserMessage | None = None  # for the caller to send
    exit: bool = False
    reply: AssistantMessage | None = None  # the last reply of a turn that the command ran itself

    def format_text(self) -> str:
        """Return `text` and the choice labels, for a caller that has no picker."""
        return "\n".join(filter(None, [self.text, *(choice.label for choice in self.choices)]))


class Command(msgspec.Struct, frozen=True):
    name: str
    usage: str  # the argument syntax
    summary: str
    run: Callable[[Agent, str], Awaitable[CommandResult]]
    # Returns completions for an argument prefix. It may block, so call it in a thread.
    complete: Callable[[Agent, str], Iterable[str]] = lambda agent, prefix: ()
    aliases: Sequence[str] = ()
    allowed_in_prompts: bool = False  # also recognized in prompts from RPC and the SDK
    expands_to_prompt: bool = False  # it only builds a prompt, so the `input` hook runs first


def split_first_token(text: str) -> tuple[str, str]:
    token, rest, *_ = *text.split(maxsplit=1), "", ""
    return token, rest.strip()


def unquote_path(path: str) -> str:
    """Return `path` without the quotes or escaped spaces that a terminal adds to a dropped file."""
    is_quoted = len(path) > 1 and path[0] == path[-1] and path[0] in "'\""
    return path[1:-1] if is_quoted else path.replace("\\ ", " ")
