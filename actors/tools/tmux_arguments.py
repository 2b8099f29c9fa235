"""Argument schema of the `tmux` tool, importable without its implementation."""

from typing import Annotated, Literal

import msgspec

from travis.actors.tools.base import ToolArguments


class TmuxArguments(ToolArguments, frozen=True):
    """Keep a server, watcher or REPL running in tmux, also after you exit. `start` takes `name`
    and `command`, `send` types `input`, and `capture` returns the last `lines`. Stop what you no
    longer need."""

    action: Literal["start", "send", "capture", "list", "stop"]
    name: str = ""
    command: str = ""
    cwd: str = "."
    input: str = ""
    enter: bool = True
    lines: Annotated[int, msgspec.Meta(ge=1, le=2000)] = 200
