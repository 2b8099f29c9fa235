"""The session actor's private state, and the read-only view that other code gets."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from travis.actors.core.model_gateway import ModelGateway
from travis.actors.core.model_selection import ModelLookup, ModelSelection
from travis.actors.core.tool_pool import ToolRequest
from travis.actors.core.tool_registry import ToolRegistry
from travis.actors.hooks import Hooks
from travis.actors.providers.types import ModelContext, Route, ToolSpec
from travis.actors.sessions.entries import History, build_history
from travis.actors.sessions.log import SessionLog, SessionTree
from travis.actors.tools.base import Tool
from travis.actors.types import events
from travis.actors.types.messages import (
    AssistantMessage,
    Message,
    extract_text,
    redact_input_message,
)
from travis.mailbox.actor_mailbox import Mailbox


class SessionState(msgspec.Struct, kw_only=True):
    """Changed only by the session actor: in a message handler, a turn or an operation."""

    log: SessionLog
    model_selection: ModelSelection
    history: History = msgspec.field(default_factory=History)
    steering: list[Message] = []  # delivered after the running tool calls
    follow_ups: list[Message] = []  # delivered when the model would stop
    pending_messages: list[Message] = []  # saved between steps; they start no turn

    # The actor's collaborators, which the agent owns.
    hooks: Hooks
    tools: ToolRegistry
    model: ModelGateway
    tool_mailbox: Mailbox[ToolRequest]
    get_system_prompt: Callable[[], str]
    emit: events.Listener

    @property
    def messages(self) -> list[Message]:
        return self.history.messages

    @property
    def route(self) -> Route:
        return self.model_selection.route

    @property
    def system_prompt(self) -> str:
        return self.get_system_prompt()

    @property
    def tool_specs(self) -> list[ToolSpec]:
        return [tool.spec for tool in self.tools.active.values()]

    def reload_history(self) -> None:
        self.history = load_history(self.log)

    async def record_message[M: Message](self, message: M, sync: bool = True) -> M:
        """Append `message` to the log and the history, then emit `MessageEnd`.

        With `sync`, the event is emitted only once the message is on disk. Return the message as
        it was saved, with secrets redacted.
        """
        message = redact_input_message(message)
        entry = self.log.append_message(message)
        self.history.messages.append(message)
        self.history.entry_ids.append(entry["id"])
        if sync:
            await self.log.sync_in_thread()
        self.emit(events.MessageEnd(message))
        return message

    async def save_pending_messages(self) -> None:
        while self.pending_messages:
            self.emit(events.MessageStart(self.pending_messages[0]))
            await self.record_message(self.pending_messages.pop(0))

    def drain_queue(self, queue: list[Message]) -> list[Message]:
        drained_messages = list(queue)
        queue.clear()
        if drained_messages:
            self.emit_queue_update()
        return drained_messages

    def drain_queues(self) -> list[Message]:
        return self.drain_queue(self.steering) + self.drain_queue(self.follow_ups)

    def defer_queued_messages(self) -> None:
        """Move queued messages that this turn will not answer to `pending_messages`."""
        self.pending_messages += self.drain_queues()

    def emit_queue_update(self) -> None:
        steering_texts = [extract_text(message.content) for message in self.steering]
        follow_up_texts = [extract_text(message.content) for message in self.follow_ups]
        self.emit(events.QueueUpdate(steering_texts, follow_up_texts))

    async def send_side_request(
        self, purpose: str, route: Route, system_prompt: str, text: str
    ) -> AssistantMessage:
        """Return the reply to `text`, which stays out of the history, and record its cost."""
        return await self.model.send_side_request(
            purpose, route, system_prompt, text, self.record_side_request
        )

    def record_side_request(self, request: events.SideRequest) -> None:
        self.emit(request)
        if cost := request.usage.cost.total:
            data = {"purpose": request.purpose, "cost": cost}
            self.log.append("custom", customType="side_request", data=data)


def load_history(log: SessionTree) -> History:
    """Return the history of the active branch of `log`."""
    history = build_history(log.get_active_branch())
    # The session may contain a secret that was unknown when it was saved.
    history.messages[:] = map(redact_input_message, history.messages)
    return history


class HistoryCompactor(Protocol):
    """What the session actor needs from `travis.actors.compaction`."""

    async def prepare_request(
        self, route: Route, system_prompt: str
    ) -> tuple[Route, ModelContext]: ...

    async def recover_from_overflow(self, route: Route, error: str) -> bool: ...

    async def compact(self, focus: str | None = None, deep: bool = False) -> Any: ...

    async def summarise_branch(self, messages: Sequence[Message], focus: str | None) -> str: ...


class SessionStateView:
    """Read-only access to a session's current state.

    To change the state, send a message from `session_requests`. Lists are returned as copies;
    `log` and `model_selection` have types without mutating methods.
    """

    __slots__ = ("_state", "_unattended")

    def __init__(self, state: SessionState, unattended: bool) -> None:
        self._state, self._unattended = state, unattended

    @property
    def log(self) -> SessionTree:
        return self._state.log

    @property
    def messages(self) -> list[Message]:
        return list(self._state.history.messages)

    @property
    def entry_ids(self) -> list[str]:
        """The id of the log entry of each item of `messages`."""
        return list(self._state.history.entry_ids)

    @property
    def steering(self) -> tuple[Message, ...]:
        return tuple(self._state.steering)

    @property
    def follow_ups(self) -> tuple[Message, ...]:
        return tuple(self._state.follow_ups)

    @property
    def model_selection(self) -> ModelLookup:
        return self._state.model_selection

    @property
    def route(self) -> Route:
        return self._state.route

    @property
    def system_prompt(self) -> str:
        return self._state.system_prompt

    @property
    def active_tools(self) -> Mapping[str, Tool]:
        return self._state.tools.active

    @property
    def unattended(self) -> bool:
        return self._unattended
