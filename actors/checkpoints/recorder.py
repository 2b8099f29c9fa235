"""Take a checkpoint around each turn of an agent that may change files."""

import os
from contextlib import suppress

import trio

from travis.actors.agent import Agent
from travis.actors.hooks import ToolUse, TurnSetup
from travis.actors.tools.base import Tool
from travis.actors.types.events import Event, Notice, ToolEnd
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.supervisor.tree import ChildContext, ChildSpec
lazy from travis.actors.checkpoints.history import CHECKPOINT_ENTRY_TYPE
lazy from travis.actors.checkpoints.settings import load_checkpoint_settings
lazy from travis.actors.checkpoints.store import ActiveTurn, CheckpointStore, open_checkpoint_store

_FILE_TOOL_NAMES = ("write", "edit")
_PERMANENT_ERROR_CODES = (ErrorCode.OVER_LIMIT, ErrorCode.GIT_UNAVAILABLE, ErrorCode.INVALID_FILE)


def attach_checkpoint_recorder(agent: Agent) -> ChildSpec | None:
    """Record checkpoints, except in a worker's own worktree or an eval episode."""
    config = agent.config
    if config.cwd.resolve() != config.project.directory or "TRVS_EPISODE" in os.environ:
        return None
    return ChildSpec("checkpoints", _CheckpointRecorder(agent).run)


def _may_change_files(tool: Tool) -> bool:
    """A tool that declares no effects may have any. `memory` writes only to its own database."""
    return tool.spec.name != "memory" and (
        not tool.effects or "write" in tool.effects or "execute" in tool.effects
    )


class _CheckpointRecorder:
    """A failure produces a notice, and never prevents a tool call."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._lock = trio.Lock()  # parallel tool calls share one checkpoint
        self._store: CheckpointStore | None = None
        self._turn: ActiveTurn | None = None
        self._has_attempted_turn = False
        self._is_disabled = False  # until /reload
        self._reported_notices: set[str] = set()
        self._running_call_ids: set[str] = set()
        self._is_interval_open = False
        self._may_have_background_work = False
        agent.hooks.turn_setup.append(self._on_turn_setup)
        agent.hooks.tool_call.append(self._on_tool_call)
        agent.hooks.settle.append(self._finish_turn)
        agent.hooks.reload.append(self._on_reload)
        agent.subscribe(self._on_event, include_deltas=False)

    async def run(self, child_context: ChildContext) -> None:
        """If the agent stops during a turn, release it for the store's next user to finish."""
        child_context.mark_ready()
        try:
            await trio.sleep_forever()
        finally:
            if turn := self._take_turn():
                turn.activity_log.close()

    async def _on_turn_setup(self, turn_setup: TurnSetup) -> TurnSetup:
        await self._finish_turn(None)  # a turn that crashed did not settle
        return turn_setup

    async def _on_reload(self, _: None) -> None:
        self._store, self._is_disabled = None, False
        self._reported_notices.clear()

    async def _on_tool_call(self, tool_use: ToolUse) -> ToolUse:
        if self._is_disabled or not _may_change_files(tool_use.tool):
            return tool_use
        async with self._lock:
            try:
                if not self._has_attempted_turn:
                    self._has_attempted_turn = True
                    await self._begin_turn()
                if self._store and self._turn:
                    await self._record_tool_start(self._store, self._turn, tool_use)
            except (TravisError, OSError) as error:
                if isinstance(error, TravisError) and error.code in _PERMANENT_ERROR_CODES:
                    self._is_disabled = True
                    self._report_notice(f"Checkpoints are off, so /undo will not work. {error}")
                else:
                    self._report_notice(f"The checkpoint of this turn failed: {error}")
        return tool_use

    async def _begin_turn(self) -> None:
        config = self._agent.config
        if self._store is None:
            settings = load_checkpoint_settings(config.project)
            if not settings.enabled:
                self._is_disabled = True
                return
            self._store = await trio.to_thread.run_sync(open_checkpoint_store, config.cwd, settings)
        self._turn = await trio.to_thread.run_sync(
            self._store.begin_turn, trio.from_thread.check_cancelled
        )
        # On disk before the tool runs, so that /undo finds the checkpoint after a crash.
        await self._agent.append_entry(
            "custom",
            sync=True,
            customType=CHECKPOINT_ENTRY_TYPE,
            data={"id": self._turn.checkpoint.id},
        )

    async def _record_tool_start(
        self, store: CheckpointStore, turn: ActiveTurn, tool_use: ToolUse
    ) -> None:
        tool_name, path_argument = tool_use.tool.spec.name, tool_use.call.arguments.get("path")
        if tool_name in _FILE_TOOL_NAMES and isinstance(path_argument, str):
            with suppress(TravisError, UnicodeError):  # the tool reports an invalid path itself
                path = self._agent.workspace.resolve_path(path_argument, writing=True)
                await trio.to_thread.run_sync(store.record_write, turn, path)
        elif tool_name not in (*_FILE_TOOL_NAMES, "bash", "process"):
            # A subagent, a tmux session or an MCP server can write after its call has returned.
            self._may_have_background_work = True
        self._running_call_ids.add(tool_use.call.id)
        if not self._is_interval_open:
            self._is_interval_open = True
            turn.activity_log.record_start()

    def _on_event(self, event: Event) -> None:
        if not (isinstance(event, ToolEnd) and self._turn and self._is_interval_open):
            return
        self._running_call_ids.discard(event.tool_call_id)
        background_jobs = self._agent.workspace.processes.background_jobs.values()
        if not (
            self._running_call_ids
            or self._may_have_background_work
            or any(job.is_running for job in background_jobs)
        ):
            self._is_interval_open = False
            with suppress(OSError):  # the interval then lasts until the turn ends
                self._turn.activity_log.record_stop()

    def _take_turn(self) -> ActiveTurn | None:
        """Return the active turn, and reset the state for the next one."""
        turn, self._turn = self._turn, None
        self._has_attempted_turn = self._is_interval_open = self._may_have_background_work = False
        self._running_call_ids.clear()
        return turn

    async def _finish_turn(self, _: None) -> None:
        if not self._has_attempted_turn:
            return
        with trio.CancelScope(shield=True):
            async with self._lock:
                if (turn := self._take_turn()) and (store := self._store):
                    try:
                        await trio.to_thread.run_sync(store.finish_turn, turn)
                    except (TravisError, OSError) as error:
                        self._report_notice(f"The checkpoint after this turn failed: {error}")

    def _report_notice(self, text: str) -> None:
        if text not in self._reported_notices:
            self._reported_notices.add(text)
            self._agent.emit(Notice(text))
