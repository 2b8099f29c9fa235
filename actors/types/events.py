"""The events that the agent emits. The chat and the machine modes render them."""

import time
from collections.abc import Callable
from typing import Any, Literal

import msgspec

from travis.actors.types.messages import AssistantMessage, Message, ToolResultMessage, Usage
from travis.actors.types.tool_result import ToolResult
from travis.time_format import format_countdown, format_local_time


class Event(msgspec.Struct, frozen=True, rename="camel", tag_field="type"):
    pass


Listener = Callable[[Event], object]
CompactionReason = Literal["manual", "threshold", "overflow"]


class AgentStart(Event, frozen=True, tag="agent_start"):
    pass


class TurnStart(Event, frozen=True, tag="turn_start"):
    pass


class MessageStart(Event, frozen=True, tag="message_start"):
    message: Message


class MessageUpdate(Event, frozen=True, tag="message_update"):
    """One chunk of a reply. `partial` is a function, so the message is built only on demand."""

    block: Literal["text", "thinking", "toolcall"]
    phase: Literal["start", "delta", "end"]
    content_index: int
    delta: str
    partial: Callable[[], AssistantMessage]


class MessageEnd(Event, frozen=True, tag="message_end"):
    """Emitted once the message is saved."""

    message: Message


class ToolStart(Event, frozen=True, tag="tool_execution_start"):
    tool_call_id: str
    tool_name: str
    args: dict[str, Any]


class ToolPolicyDecision(Event, frozen=True, tag="tool_policy_decision"):
    tool: str
    effects: list[str]
    mode: str
    allow: bool
    reason_code: str


class ToolUpdate(Event, frozen=True, tag="tool_execution_update"):
    """The partial result of a tool call. It replaces the previous one."""

    tool_call_id: str
    tool_name: str
    args: dict[str, Any]
    partial_result: ToolResult


class ToolEnd(Event, frozen=True, tag="tool_execution_end"):
    tool_call_id: str
    tool_name: str
    args: dict[str, Any]
    result: ToolResultMessage
    is_error: bool


class TurnEnd(Event, frozen=True, tag="turn_end"):
    message: AssistantMessage
    tool_results: list[ToolResultMessage]


class AgentEnd(Event, frozen=True, tag="agent_end"):
    messages: list[Message]


class AgentSettled(Event, frozen=True, tag="agent_settled"):
    pass


class RetryStart(Event, frozen=True, tag="auto_retry_start"):
    """A request is retried, and its partial reply is discarded."""

    attempt: int
    max_attempts: int
    delay_ms: int
    error_message: str


class ProviderWait(Event, frozen=True, tag="provider_wait"):
    """A request is repeated after a rate limit or an outage, and its partial reply is discarded."""

    reason: str  # rate_limit, usage_limit or outage
    delay_ms: int
    error_message: str


class RetryEnd(Event, frozen=True, tag="auto_retry_end"):
    success: bool
    attempt: int
    final_error: str | None = None


class CompactionStart(Event, frozen=True, tag="compaction_start"):
    reason: CompactionReason


class CompactionEnd(Event, frozen=True, tag="compaction_end"):
    reason: CompactionReason
    result: dict[str, Any] | None = None  # the new entry, if one was made
    aborted: bool = False
    will_retry: bool = False
    error_message: str | None = None


class SideRequest(Event, frozen=True, tag="side_request"):
    """The usage of a request whose reply is not in the history, such as a summary."""

    purpose: str
    provider: str
    model: str
    usage: Usage


class QueueUpdate(Event, frozen=True, tag="queue_update"):
    steering: list[str]
    follow_up: list[str]


class SessionSwitched(Event, frozen=True, tag="session_switched"):
    """The agent has switched to another session or branch."""

    reason: Literal["new", "resume", "fork", "tree"]
    session_id: str


class SessionNamed(Event, frozen=True, tag="session_info_changed"):
    name: str | None


class ModelChanged(Event, frozen=True, tag="model_changed"):
    provider: str
    id: str
    cycled: bool = False


class ThinkingChanged(Event, frozen=True, tag="thinking_level_changed"):
    level: str


class Notice(Event, frozen=True, tag="notice"):
    """A warning for the user. The work continues."""

    text: str


class ActorCrashed(Event, frozen=True, tag="actor_crashed"):
    actor: str
    error: str


def format_warning(event: Event) -> str | None:
    """Return the warning to show for `event`, or None if it reports no problem."""
    match event:
        case RetryStart():
            retry_text = (
                f"Retry {event.attempt} of {event.max_attempts} in {event.delay_ms / 1000:g} s."
            )
            return f"{event.error_message} {retry_text}"
        case ProviderWait():
            seconds = event.delay_ms / 1000
            retry_time = format_local_time(time.time() + seconds)
            return f"{event.error_message} Waiting {format_countdown(seconds)}, until {retry_time}."
        case Notice():
            return event.text
        case CompactionEnd(reason="threshold" | "overflow", error_message=str(error_message)):
            return f"Could not compact the conversation: {error_message}"
        case ActorCrashed():
            return f"The {event.actor} actor crashed and is restarted: {event.error}"
    return None
