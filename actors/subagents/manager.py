"""Runs an agent's subagents as temporary children of a supervisor that starts on demand."""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import trio

from travis.actors.agent import Agent
from travis.actors.guards.pending_work import register_pending_work_reminder
from travis.actors.subagents.base import Subagent
from travis.actors.subagents.codex import CodexSubagent
from travis.actors.subagents.in_process import InProcessSubagent
from travis.actors.subagents.records import SubagentRecord, SubagentRequest, SubagentStatus
from travis.actors.subagents.roles import find_role
from travis.actors.types import events
from travis.actors.types.messages import AssistantMessage, now_ms
from travis.error_codes import ErrorCode
from travis.errors import TravisError, unwrap_exception_group
from travis.files import write_atomically
from travis.paths import ensure_private_directory
from travis.redact import redact_all_secrets
from travis.supervisor.restart_policy import RestartPolicy
from travis.supervisor.tree import ChildContext, ChildSpec, Supervisor
from travis.text import replace_surrogates

MAX_CONCURRENT_SUBAGENTS = 3
_MAX_UNFINISHED_SUBAGENTS = 32
_BACKENDS: dict[str, type[Subagent]] = {"internal": InProcessSubagent, "codex": CodexSubagent}


class _RunningSubagent:
    def __init__(self, subagent: Subagent) -> None:
        self.subagent, self.cancel_scope, self.finished = subagent, trio.CancelScope(), trio.Event()

    def cancel(self, reason: str) -> None:
        if not self.cancel_scope.cancel_called:
            if reason:
                self.subagent.record.errors.append(replace_surrogates(reason))
            self.cancel_scope.cancel()


class SubagentManager:
    def __init__(self, agent: Agent) -> None:
        self.unread_task_ids: set[str] = set()  # spawned by the model; result not yet read
        self.turn_spawn_count = 0  # subagents that the model has spawned in this turn
        self._agent = agent
        self._running: dict[str, _RunningSubagent] = {}
        self._concurrency_limiter, self._start_lock = (
            trio.CapacityLimiter(MAX_CONCURRENT_SUBAGENTS),
            trio.Lock(),
        )
        self._supervisor = Supervisor("subagents", policy=RestartPolicy("simple_one_for_one"))
        self._load_session_records()
        agent.subscribe(self._handle_event)
        register_pending_work_reminder(
            agent,
            self._get_unread_summaries,
            "Use wait_subagent. It is cancelled when you end.",
            unattended=agent.config.unattended,
            has_ui=agent.config.screen.has_ui,
        )

    def _get_unread_summaries(self) -> dict[str, str]:
        return {task_id: self.records[task_id].format_summary() for task_id in self.unread_task_ids}

    def _load_session_records(self) -> None:
        log = self._agent.session_state.log
        # The id comes from a file, so it is sanitized to prevent path traversal.
        directory_name = "".join(filter(str.isalnum, log.id))
        self._records_directory = log.path and log.path.parent / "subagents" / directory_name
        saved_records = []
        for path in (
            self._records_directory.glob("subagent-*.json") if self._records_directory else ()
        ):
            with suppress(OSError, msgspec.DecodeError):
                saved_records.append(msgspec.json.decode(path.read_bytes(), type=SubagentRecord))
        self.records = {r.task_id: r for r in sorted(saved_records, key=lambda r: r.started_at_ms)}
        for record in saved_records:
            if not record.is_finished and record.task_id not in self._running:
                record.status, record.ended_at_ms = "failed", record.started_at_ms
                record.errors.append("Travis was killed while it ran. Its outcome is unknown.")

    def _handle_event(self, event: events.Event) -> None:
        match event:
            case events.AgentStart():
                self.turn_spawn_count = 0
            case events.MessageEnd(AssistantMessage(stop_reason="aborted")):
                self._cancel_unread("The turn was aborted.")
            case events.AgentEnd() if self._agent.session_state.unattended:
                self._cancel_unread("The worker's turn ended.")  # it must not edit reported work
            case events.SessionSwitched(reason) if reason != "tree":
                for running in self._running.values():
                    running.cancel("The agent switched to another session.")
                self.unread_task_ids.clear()
                self._load_session_records()

    def _cancel_unread(self, reason: str) -> None:
        for task_id in self.unread_task_ids & self._running.keys():
            self._running[task_id].cancel(reason)
        self.unread_task_ids.clear()

    def find(self, prefix: str) -> SubagentRecord:
        id_prefix = f"subagent-{prefix.removeprefix('subagent-')}"
        matches = [
            record for task_id, record in self.records.items() if task_id.startswith(id_prefix)
        ]
        if len(matches) != 1:
            message = "Several subagent ids start with" if matches else "There is no subagent"
            raise TravisError(ErrorCode.NOT_FOUND, f"{message} {prefix[:40]!r}.")
        return matches[0]

    async def start(
        self,
        request: SubagentRequest,
        on_finish: Callable[[SubagentRecord], Awaitable[object]] | None = None,
    ) -> SubagentRecord:
        """Start a subagent. `on_finish` is called when it ends, unless the session changed."""
        subagent, agent = self._create_subagent(request), self._agent
        record, running = subagent.record, _RunningSubagent(subagent)
        records_directory = self._records_directory

        async def run(child_context: ChildContext) -> None:
            self.records[record.task_id], self._running[record.task_id] = record, running
            child_context.mark_ready()
            await self._run_subagent(running, records_directory)
            if on_finish and self.records.get(record.task_id) is record:
                await on_finish(record)

        if records_directory:
            record.raw_log_path = replace_surrogates(
                str(ensure_private_directory(records_directory) / f"{record.task_id}.log")
            )
        try:
            async with self._start_lock:
                if self._supervisor.name not in agent.tree:
                    await agent.tree.add(self._supervisor.as_child())
            await self._supervisor.add(ChildSpec(record.task_id, run, "temporary"))
        except BaseException:
            running.cancel("The subagent was interrupted during startup.")
            raise
        return record

    def _create_subagent(self, request: SubagentRequest) -> Subagent:
        agent, session_state = self._agent, self._agent.session_state
        if not request.goal.strip():
            raise TravisError(ErrorCode.INVALID_REQUEST, "A subagent needs a goal.")
        if request.backend not in _BACKENDS:
            raise TravisError(
                ErrorCode.INVALID_REQUEST,
                f"Unknown backend {request.backend!r}. The backends are {', '.join(_BACKENDS)}.",
            )
        if len(self._running) >= _MAX_UNFINISHED_SUBAGENTS:
            raise TravisError(
                ErrorCode.SUBAGENT_LIMIT,
                f"{_MAX_UNFINISHED_SUBAGENTS} subagents are unfinished, which is the limit. "
                "Wait for one, or cancel it.",
            )
        role = find_role(agent.config.project, request.role)
        skill = agent.resources.skills.get(role.definition.name)
        # These are enabled on demand wherever `bash` is, so they count as the parent's tools.
        deferred_tool_names: tuple[str, ...] = ()
        if "bash" in session_state.active_tools:
            deferred_tool_names = ("process",) if session_state.unattended else ("process", "tmux")
        parent_tools = [
            tool
            for name, tool in agent.tools.registered.items()
            if name in (*session_state.active_tools, *deferred_tool_names)
        ]
        tools = role.filter_tools(parent_tools, skill.allowed_tools if skill else ())
        record = SubagentRecord(
            f"subagent-{os.urandom(6).hex()}", role.definition.name, request.backend
        )
        return _BACKENDS[request.backend](agent, request, role, tools, record)

    async def _run_subagent(
        self, running: _RunningSubagent, records_directory: Path | None
    ) -> None:
        subagent, record = running.subagent, running.subagent.record
        max_seconds = subagent.role.definition.default_timeout_seconds
        timeout_seconds = min(subagent.request.timeout or max_seconds, max_seconds)
        status: SubagentStatus = "cancelled"
        try:
            _save_record(record, records_directory)
            with running.cancel_scope:
                async with self._concurrency_limiter:
                    record.status = "running"
                    with trio.move_on_after(timeout_seconds) as timeout_scope:
                        await subagent.run_task()
                    status = "timeout" if timeout_scope.cancelled_caught else "completed"
                    if timeout_scope.cancelled_caught:
                        record.errors.append(f"It timed out after {timeout_seconds:g} s.")
        except Exception as exception:
            error, status = unwrap_exception_group(exception), "failed"
            is_expected = isinstance(error, TravisError | OSError)
            record.errors.append(
                redact_all_secrets(replace_surrogates(str(error) if is_expected else repr(error)))
            )
            if not is_expected:
                raise
        finally:
            record.status, record.ended_at_ms = status, now_ms()
            record.duration_ms = record.ended_at_ms - record.started_at_ms
            del self._running[record.task_id]
            running.finished.set()
            _save_record(record, records_directory)

    async def wait(self, task_id: str) -> None:
        if running := self._running.get(task_id):
            await running.finished.wait()

    async def wait_or_cancel(self, task_id: str) -> None:
        try:
            await self.wait(task_id)
        finally:
            if running := self._running.get(task_id):
                running.cancel("The caller that waited for it was cancelled.")

    async def cancel(self, prefix: str, reason: str) -> SubagentRecord:
        record = self.find(prefix)
        if running := self._running.get(record.task_id):
            running.cancel(reason)
            await running.finished.wait()
        return record

    def steer(self, prefix: str, text: str) -> SubagentRecord:
        record = self.find(prefix)
        if (running := self._running.get(record.task_id)) is None:
            raise TravisError(
                ErrorCode.INVALID_REQUEST,
                f"Cannot steer a subagent that has ended: {record.format_summary()}",
            )
        running.subagent.steer(text)
        return record


def _save_record(record: SubagentRecord, records_directory: Path | None) -> None:
    if records_directory:
        with suppress(OSError):  # the record is still available in memory
            write_atomically(
                records_directory / f"{record.task_id}.json", msgspec.json.encode(record)
            )
