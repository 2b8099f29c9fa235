"""Hooks: handler chains that can change or reject a step of the agent. Events only report one.

Each handler receives the value that the previous handler returned. To reject the step, a handler
raises `TravisError`.
"""

from collections.abc import Awaitable, Callable
from typing import Literal

import msgspec

from travis.actors.providers.types import ModelContext, RequestHooks
from travis.actors.tools.base import Tool
from travis.actors.types.messages import BashExecution, Image, Message, ToolCall
from travis.actors.types.tool_result import ToolResult


class Hook[T](list[Callable[[T], Awaitable[T]]]):
    async def __call__(self, value: T) -> T:
        for handler in tuple(self):
            value = await handler(value)
        return value


class UserInput(msgspec.Struct, frozen=True):
    """A prompt before expansion. A handler that consumes it returns it with empty `text`."""

    text: str
    images: list[Image]
    source: Literal["interactive", "rpc", "extension"]


class ShellCommand(msgspec.Struct, frozen=True):
    """The user's `!command`. A handler that runs it itself sets `result`."""

    command: str
    exclude_from_context: bool
    argv: list[str]
    result: BashExecution | None = None


class TurnSetup(msgspec.Struct, frozen=True):
    """The inputs of a turn. `system_prompt` and `tool_overrides` apply to that turn only."""

    messages: list[Message]
    system_prompt: str
    tool_overrides: dict[str, bool] = {}  # registered tools to enable or disable


class ToolUse(msgspec.Struct, frozen=True):
    tool: Tool
    call: ToolCall


class SessionChange(msgspec.Struct, frozen=True):
    """A pending change. If a handler sets `summary`, the model is not asked for one."""

    kind: Literal["new", "resume", "fork", "tree", "compact"]
    target: str | None = None  # a session path or an entry id
    summary: str | None = None
    focus: str | None = None  # instructions for the summary
    summarise: bool = False  # only for kind="tree"
    position: str = "before"  # only for kind="fork"


class Hooks:
    def __init__(self) -> None:
        self.input: Hook[UserInput] = Hook()
        self.shell: Hook[ShellCommand] = Hook()
        self.turn_setup: Hook[TurnSetup] = Hook()
        self.context: Hook[ModelContext] = Hook()  # before each request
        self.provider = RequestHooks()  # the request's body and headers, and the response
        self.message: Hook[Message] = Hook()  # before it is saved
        self.tool_call: Hook[ToolUse] = Hook()
        self.tool_result: Hook[tuple[ToolUse, ToolResult]] = Hook()
        self.session_change: Hook[SessionChange] = Hook()
        self.reload: Hook[None] = Hook()  # after the settings are reloaded
        self.settle: Hook[None] = Hook()  # a turn or an operation is about to end
        self.abort: list[Callable[[], object]] = []  # signals running handlers to stop
