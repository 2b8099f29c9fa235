"""The messages that the session actor accepts. They are the only way to change its state.

A request whose response type is a `Future` starts a turn or an operation. The actor responds at
once, and resolves the future when the work ends. An operation excludes turns and other
operations, can be aborted, and raises `busy_session` while the session is busy.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal

from travis.actors.providers.types import Route
from travis.actors.sessions.entries import Entry
from travis.actors.sessions.log import SessionLog
from travis.actors.types.events import SideRequest
from travis.actors.types.messages import AssistantMessage, Message
from travis.mailbox.actor_mailbox import Future, Request

IfBusy = Literal["refuse", "steer", "follow_up"]


class Prompt(Request[Future[AssistantMessage]], frozen=True):
    """Start a turn, or join the running one. The future resolves to that turn's last reply."""

    messages: Sequence[Message]
    if_busy: IfBusy = "refuse"


class Steer(Request[bool], frozen=True):
    """Queue `message` if the session is busy, and respond with whether it was queued.

    Unlike `Prompt`, this never starts a turn. The model receives the message after the running
    tool calls or, with `is_follow_up`, when it would otherwise stop.
    """

    message: Message
    is_follow_up: bool = False


class Withdraw(Request[list[Message]], frozen=True):
    """Remove `messages` from the queues, and respond with those that were still queued."""

    messages: Sequence[Message]


class Abort(Request[bool], frozen=True):
    """Abort the running turn or operation, and respond with whether there was one."""


class AppendMessage(Request[None], frozen=True):
    """Add `message` to the history without requesting a reply."""

    message: Message


class AppendEntry(Request[Entry], frozen=True):
    """Append a log entry that is not part of the model's context. Allowed during a turn."""

    entry_type: str
    fields: Mapping[str, Any]
    sync: bool = False  # respond only once the entry is on disk


class Rename(Request[None], frozen=True):
    """Set the session's name, or remove it if `name` is empty. Allowed during a turn."""

    name: str


class RecordSideRequest(Request[None], frozen=True):
    """Emit `event` and add its cost to the session's total."""

    event: SideRequest


class RefreshCredentials(Request[None], frozen=True):
    """Resolve the current model's credentials again, after a login or logout."""


class SetModel(Request[None], frozen=True):
    """Select the model of `route`. A running turn keeps the model that it started with."""

    route: Route
    cycled: bool = False


class SetThinking(Request[None], frozen=True):
    """Select the thinking level of later turns."""

    level: str


class SetParams(Request[None], frozen=True):
    """Replace the session's overrides of generation parameters."""

    overrides: Mapping[str, Any]


ModelChange = SetModel | SetThinking | SetParams


class Reconfigure(Request[Future[None]], frozen=True):
    """Apply `change` as an operation, and sync the log."""

    change: ModelChange


class Compact(Request[Future[Any]], frozen=True):
    """Compact the history as an operation. The future resolves to a `CompactionResult`."""

    focus: str | None = None
    deep: bool = False


class SwitchSession(Request[Future[None]], frozen=True):
    """Replace the log as an operation. If that fails, the current session continues unchanged.

    `open_log` is called only after the `session_change` hook has accepted the switch, so a
    cancelled switch creates no file.
    """

    reason: Literal["new", "resume", "fork"]
    target: str | None
    open_log: Callable[[], SessionLog]
    position: str = "before"


class NavigateTree(Request[Future[str]], frozen=True):
    """Move the leaf to the entry `target` as an operation.

    If `target` is a prompt, the leaf moves to its parent and the future resolves to its text.
    """

    target: str
    summarise: bool = False
    focus: str | None = None


class RunExclusive(Request[Future[Any]], frozen=True):
    """Run `operation`, which has no write access to the session, while no turn runs.

    This is for work on things that a turn also uses, such as settings or workspace files.
    """

    operation: Callable[[], Awaitable[Any]]


OperationRequest = Reconfigure | Compact | SwitchSession | NavigateTree | RunExclusive
SessionRequest = (
    Prompt
    | Steer
    | Withdraw
    | Abort
    | AppendMessage
    | AppendEntry
    | Rename
    | RecordSideRequest
    | RefreshCredentials
    | ModelChange
    | OperationRequest
)
