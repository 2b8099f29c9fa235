"""`--event-trace` and `--conversation-log`. In both, a turn is one prompt and all its steps."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import msgspec

from travis.actors.types import events
from travis.actors.types.messages import (
    AssistantMessage,
    CustomMessage,
    UserMessage,
    extract_text,
    now_ms,
)
from travis.callbacks import ignore
from travis.redact import redact_all_secrets

# A trace has no content, only these categories and counts.
_METADATA_FIELDS = (
    *("tool", "effects", "mode", "allow", "reason_code", "reason", "attempt", "delay_ms"),
    *("success", "aborted", "actor", "purpose", "provider", "model", "stop_reason", "usage"),
)
_TRACED_EVENTS = (
    events.ToolPolicyDecision
    | events.RetryStart
    | events.ProviderWait
    | events.RetryEnd
    | events.CompactionStart
    | events.CompactionEnd
    | events.SideRequest
    | events.ActorCrashed
)


class TraceRecorder:
    def __init__(
        self, trace_path: str | None, conversation_path: str | None, exit_stack: ExitStack
    ) -> None:
        self._write_trace, self._write_conversation = (
            _open_log_writer(trace_path, exit_stack),
            _open_log_writer(conversation_path, exit_stack),
        )
        self._run_id, self._turn_id, self._turn_start_ms = os.urandom(16).hex(), "", 0

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.AgentStart():
                self._turn_id, self._turn_start_ms = os.urandom(6).hex(), now_ms()
                self._trace_event("turn_start")
            case events.MessageEnd(message=AssistantMessage() as reply):
                self._trace_event("reply", **_extract_metadata(reply))
            case events.ToolEnd():
                status = "error" if event.is_error else "ok"
                call_fields = {"tool_call_id": event.tool_call_id, "tool": event.tool_name}
                self._trace_event("tool_end", **call_fields, status=status)
            case events.AgentEnd():
                self._end_turn(event)
            case _ if isinstance(event, _TRACED_EVENTS):
                self._trace_event(str(event.__struct_config__.tag), **_extract_metadata(event))

    def _trace_event(self, event_name: str, **fields: Any) -> None:
        common_fields = {
            "timestamp_ms": now_ms(),
            "run_id": self._run_id,
            "turn_id": self._turn_id or None,
        }
        self._write_trace({"event": event_name, **common_fields, **fields})

    def _end_turn(self, event: events.AgentEnd) -> None:
        prompt_messages = (
            candidate
            for candidate in event.messages
            if isinstance(candidate, UserMessage | CustomMessage)
        )
        reply = next(
            candidate
            for candidate in reversed(event.messages)
            if isinstance(candidate, AssistantMessage)
        )
        status = reply.stop_reason if reply.failed else "ok"
        self._trace_event("turn_end", status=status, duration_ms=now_ms() - self._turn_start_ms)
        prompt = redact_all_secrets(
            "\n\n".join(extract_text(message.content) for message in prompt_messages)
        )
        response = redact_all_secrets(extract_text(reply.content) or reply.error_message or "")
        self._write_conversation(
            {"turn_id": self._turn_id, "prompt": prompt, "response": response, "status": status}
        )
        self._turn_id = ""


def _extract_metadata(source: object) -> dict[str, Any]:
    return {name: getattr(source, name) for name in _METADATA_FIELDS if hasattr(source, name)}


def _open_log_writer(
    log_path: str | None, exit_stack: ExitStack
) -> Callable[[dict[str, Any]], object]:
    if not log_path:
        return ignore
    path = os.path.abspath(os.path.expanduser(log_path))
    os.makedirs(os.path.dirname(path), exist_ok=True)
    file_descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    exit_stack.callback(os.close, file_descriptor)
    return lambda record: os.write(file_descriptor, msgspec.json.encode(record) + b"\n")
