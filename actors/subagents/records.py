"""A subagent's request, and the record of its status and result."""

from typing import Any, Literal

import msgspec

from travis.actors.types.messages import Usage, now_ms
from travis.text import truncate_to_line

Backend = Literal["internal", "codex"]
SubagentStatus = Literal["queued", "running", "completed", "failed", "cancelled", "timeout"]
MAX_SUMMARY_LENGTH = 1000
_MAX_TRACE_ENTRIES = 200


class SubagentRequest(msgspec.Struct, frozen=True):
    role: str
    goal: str
    backend: Backend = "internal"
    timeout: float | None = None
    context: str = ""


class SubagentUsage(msgspec.Struct, rename="camel"):
    total_tokens: int = 0
    cost: float = 0.0

    def add(self, usage: Usage) -> None:
        self.total_tokens += usage.total_tokens
        self.cost += usage.cost.total


class SubagentRecord(msgspec.Struct, rename="camel"):
    task_id: str
    role: str
    backend: Backend
    status: SubagentStatus = "queued"
    summary: str = ""
    final_response: str = ""
    files_changed: list[str] = []  # by `write` and `edit`; shell commands are not tracked
    artifacts: list[str] = []
    errors: list[str] = []
    usage: SubagentUsage = msgspec.field(default_factory=SubagentUsage)
    child_session_id: str | None = None
    raw_log_path: str | None = None
    started_at_ms: int = msgspec.field(default_factory=now_ms)
    ended_at_ms: int | None = None
    duration_ms: int | None = None
    tool_trace: list[str] = []  # the latest calls
    tool_trace_count: int = 0
    structured_output: Any = None
    validation_errors: list[str] = []

    @property
    def is_finished(self) -> bool:
        return self.status not in ("queued", "running")

    def append_trace(self, step: str) -> None:
        self.tool_trace = [*self.tool_trace[1 - _MAX_TRACE_ENTRIES :], step]
        self.tool_trace_count += 1

    def add_changed_file(self, path: str) -> None:
        if path not in self.files_changed:
            self.files_changed.append(path)

    def format_summary(self) -> str:
        """Return one line for a listing, without the goal, trace or paths."""
        elapsed_seconds = ((self.ended_at_ms or now_ms()) - self.started_at_ms) // 1000
        heading = f"{self.task_id} ({self.role}, {self.status}, {elapsed_seconds} s)"
        return f"{heading} {truncate_to_line(self.summary, 80)}".rstrip()

    def details(self) -> dict[str, Any]:
        """Return the fields to store in a tool result's `details`."""
        fields: dict[str, Any] = msgspec.to_builtins(self)
        del fields["finalResponse"]
        truncated_fields = {
            "summary": self.summary[:MAX_SUMMARY_LENGTH],
            "toolTrace": self.tool_trace[-20:],
        }
        return fields | truncated_fields
