"""Argument schemas of the subagent tools, and the name of the skill that enables them."""

from typing import Annotated, Literal

import msgspec

from travis.actors.tools.base import ToolArguments

DELEGATION_SKILL_NAME = "subagent-delegation"
_Seconds = Annotated[float, msgspec.Meta(ge=0)]


class SpawnArguments(ToolArguments, frozen=True, rename="camel"):
    """Give a task to a subagent in this workspace. It sees only `goal` and `contextPack`. `role`
    is reviewer, worker, or one from list_subagents. Calls in one reply run side by side, so give
    each its own files. At most three for one prompt."""

    role: str
    goal: str
    backend: Literal["internal", "codex"] = "internal"
    wait: bool = True
    timeout_seconds: _Seconds | None = None
    context_pack: str = ""


class WaitArguments(ToolArguments, frozen=True, rename="camel"):
    """Wait for a subagent's result."""

    task_id: str
    timeout_seconds: _Seconds | None = None


class GetResultArguments(ToolArguments, frozen=True, rename="camel"):
    """A subagent's state or result, at once."""

    task_id: str


class ExpandResultArguments(ToolArguments, frozen=True, rename="camel"):
    """More of a subagent's result. `offset` is in characters."""

    task_id: str
    section: Literal[
        "summary", "final_response", "tool_trace", "files", "errors", "findings", "all"
    ] = "final_response"
    budget: Literal["short", "medium", "long"] = "medium"
    offset: Annotated[int, msgspec.Meta(ge=0)] = 0


class ListArguments(ToolArguments, frozen=True):
    """List this session's subagents, and the user's roles."""


class CancelArguments(ToolArguments, frozen=True, rename="camel"):
    """End a subagent. Its changes stay."""

    task_id: str
    reason: str = ""
