"""Argument schemas of the `handoff` and `workers` tools."""

from typing import Annotated, Literal

import msgspec

from travis.actors.tools.base import ToolArguments

# The type of the session entry that makes a resumed session open its coordinator inbox.
HANDOFF_ENTRY_TYPE = "travis234.handed_off"


class HandoffArguments(ToolArguments, frozen=True):
    """Give a task to another Travis, in its own git worktree. It sees only `task`. The `checks`
    (shell commands) are rerun on its result. Its questions and verdict come to you as messages;
    with `full`, it owns the task and you hear nothing. `plan` runs a plan file instead."""

    task: str = ""
    checks: list[str] | None = None
    owns: list[str] | None = None
    base: str = "HEAD"
    commit: bool = True
    require_proof: bool = False
    full: bool = False
    agent: str | None = None
    plan: str | None = None
    max_workers: Annotated[int, msgspec.Meta(ge=1, le=3)] | None = None


class WorkersArguments(ToolArguments, frozen=True):
    """Act on tasks that you handed off. `wait` blocks until a message arrives. `reply` answers or
    steers task `id`, and `correct` sends its finished work back, both with `text`."""

    action: Literal["status", "wait", "reply", "correct", "retain", "release", "cancel"]
    id: str | None = None
    text: str = ""
