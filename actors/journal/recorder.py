"""Append one line to the journal before each operation starts, and one after it ends.

A line contains ids, times, counts and names of installed tools, and no text from a user, model
or tool. Each line is one `O_APPEND` write, so processes share the file without a lock.
"""

import hashlib
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec

from travis.actors.agent import Agent
from travis.actors.providers.types import ModelContext
from travis.actors.tools.base import PositiveInt
from travis.actors.types import events
from travis.actors.types.messages import (
    INTERRUPTED_CALL_TEXT,
    AssistantMessage,
    Text,
    Usage,
    now_ms,
)
from travis.paths import ensure_private_directory, get_agent_directory
from travis.process_token import get_process_token
from travis.settings import Project, merge_stricter_limits

_REQUEST_KEY, _COMPACTION_KEY = ("request",), ("compaction",)
_operation_counter = itertools.count(1)


def get_operation_id_prefix() -> str:
    """Return the id prefix of this process's operations."""
    return f"op_{get_process_token('journal')[:8]}"


class JournalSettings(msgspec.Struct, frozen=True, rename="camel"):
    mode: Literal["observe", "disabled"] = "observe"
    max_bytes: PositiveInt = 2**30


def load_journal_settings(project: Project) -> JournalSettings:
    return merge_stricter_limits(project, "operations", JournalSettings)


def get_journal_path() -> Path:
    return get_agent_directory() / "operations.jsonl"


def get_line_prefix(session_id: str) -> bytes:
    """Return the start of a session's lines. The leading newline ends any truncated line."""
    return b'\n{"session":"%b",' % hashlib.sha256(session_id.encode()).hexdigest()[:24].encode()


class JournalRecorder:
    def __init__(self, agent: Agent, max_bytes: int) -> None:
        self._agent, self._max_bytes, self._path = agent, max_bytes, get_journal_path()
        self._stopped = False
        self._open_operations: dict[object, str] = {}  # the ids of unfinished operations
        self._retry_count = 0
        self._handlers: dict[type, Callable[[Any], None]] = {
            events.ToolStart: self._on_tool_start,
            events.ToolEnd: self._on_tool_end,
            events.MessageEnd: self._on_message_end,
            events.RetryStart: self._on_retry_start,
            events.ProviderWait: self._on_retry_start,
            events.CompactionStart: lambda event: self._begin_operation(
                _COMPACTION_KEY, "compaction"
            ),
            events.CompactionEnd: self._on_compaction_end,
            events.SideRequest: self._on_side_request,
            events.AgentSettled: self._on_agent_settled,
        }

    def __call__(self, event: events.Event) -> None:
        if handler := self._handlers.get(type(event)):
            handler(event)

    async def record_request_start(self, context: ModelContext) -> ModelContext:
        self._retry_count = 0
        self._begin_operation(_REQUEST_KEY, "request")
        return context

    def _on_retry_start(self, event: events.RetryStart | events.ProviderWait) -> None:
        self._retry_count += 1

    def _on_message_end(self, event: events.MessageEnd) -> None:
        if isinstance(reply := event.message, AssistantMessage):
            state = {"error": "failed", "aborted": "cancelled"}.get(reply.stop_reason, "succeeded")
            self._end_operation(
                _REQUEST_KEY, state, retries=self._retry_count, **_get_usage_fields(reply.usage)
            )

    def _on_tool_start(self, event: events.ToolStart) -> None:
        # An unknown tool name is text from the model, so it is not recorded.
        tool = self._agent.session_state.active_tools.get(event.tool_name)
        tool_fields = {"name": tool.spec.name[:64], "effects": tool.effects} if tool else {}
        self._begin_operation(event.tool_call_id, "tool", **tool_fields)

    def _on_tool_end(self, event: events.ToolEnd) -> None:
        state = "failed" if event.is_error else "succeeded"
        was_interrupted = event.is_error and event.result.content == [Text(INTERRUPTED_CALL_TEXT)]
        self._end_operation(event.tool_call_id, "uncertain" if was_interrupted else state)

    def _on_compaction_end(self, event: events.CompactionEnd) -> None:
        state = "cancelled" if event.aborted else "failed" if event.error_message else "succeeded"
        self._end_operation(_COMPACTION_KEY, state)

    def _on_side_request(self, event: events.SideRequest) -> None:
        if id := self._open_operations.get(_COMPACTION_KEY):
            self._write_record(id=id, **_get_usage_fields(event.usage))

    def _on_agent_settled(self, event: events.AgentSettled) -> None:
        """Mark as `uncertain` the operations that an internal error left unfinished."""
        for key in list(self._open_operations):
            self._end_operation(key, "uncertain")

    def _begin_operation(self, key: object, kind: str, **fields: object) -> None:
        id = self._open_operations[key] = f"{get_operation_id_prefix()}_{next(_operation_counter)}"
        self._write_record(id=id, kind=kind, began=now_ms(), **fields)

    def _end_operation(self, key: object, state: str, **fields: object) -> None:
        if id := self._open_operations.pop(key, None):
            self._write_record(id=id, state=state, ended=now_ms(), **fields)

    def _write_record(self, **fields: object) -> None:
        log = self._agent.session_state.log
        if self._stopped or log.path is None:
            return
        line = get_line_prefix(log.id) + msgspec.json.encode(fields)[1:]
        try:
            _append_line(self._path, line, self._max_bytes)
        except OSError as error:
            self._stopped = True
            cause = error.strerror or error
            self._agent.emit(events.Notice(f"The operation journal is off: {self._path}: {cause}."))


def _get_usage_fields(usage: Usage) -> dict[str, float]:
    return {"input": usage.prompt_tokens, "output": usage.output, "cost": usage.cost.total}


def _append_line(path: Path, line: bytes, max_bytes: int) -> None:
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
    try:
        descriptor = os.open(path, flags, 0o600)
    except FileNotFoundError:
        descriptor = os.open(ensure_private_directory(path.parent) / path.name, flags, 0o600)
    try:
        if os.lseek(descriptor, 0, os.SEEK_END) + len(line) > max_bytes:
            raise OSError("it has reached operations.maxBytes. Delete it to start again")
        os.write(descriptor, line)
    finally:
        os.close(descriptor)


def attach_journal_recorder(agent: Agent) -> None:
    recorder = JournalRecorder(agent, load_journal_settings(agent.config.project).max_bytes)
    agent.subscribe(recorder, include_deltas=False)
    agent.hooks.context.append(recorder.record_request_start)
