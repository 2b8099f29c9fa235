"""The footer: model, context usage, cost, working directory and worker counts."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import trio

from travis.actors.agent import Agent
from travis.actors.commands.registry import CommandRegistry
from travis.actors.sessions.entries import get_session_name
from travis.actors.types import events
from travis.actors.types.messages import AssistantMessage
from travis.errors import TravisError
from travis.gitignore_walk import find_checkout_root
from travis.paths import format_home_relative_path
from travis.ui.terminal.styled_text import (
    BLANK_ROW,
    Row,
    join_fitting_rows,
    join_rows,
    justify_row,
    measure_row,
)
from travis.workers.api import HANDOFF_ENTRY_TYPE
lazy from travis.mailbox.records import BudgetUsage
lazy from travis.ui.chat.handoffs import watch_handoffs
lazy from travis.ui.cli.formatting import format_cost

_REFRESH_EVENTS = (events.SessionSwitched, events.ModelChanged, events.CompactionEnd)


class Footer:
    def __init__(self, agent: Agent, on_change: Callable[[], None]) -> None:
        self._agent, self._on_change = agent, on_change
        self._context_tokens = agent.compactor.estimate_context_tokens()
        self._context_window = self._compaction_threshold = 0
        self._cost_usd, self._is_cost_known = 0.0, True
        self._session_name = get_session_name(agent.session_state.log.get_active_branch())
        self._location = _format_location(agent.config.cwd)
        self._worker_counts: list[Row] = []
        self._watch_scope = trio.CancelScope()
        self._refresh_requested, self._handoff_started = trio.Event(), trio.Event()

    def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.MessageEnd):
            self._context_tokens = self._agent.compactor.estimate_context_tokens()
            if isinstance(event.message, AssistantMessage):
                self._cost_usd += event.message.usage.cost.total
        elif isinstance(event, events.SideRequest):
            self._cost_usd += event.usage.cost.total
        elif isinstance(event, events.SessionNamed):
            self._session_name = event.name
        elif isinstance(event, events.ToolStart) and event.tool_name == "handoff":
            self._handoff_started.set()
        elif isinstance(event, _REFRESH_EVENTS):
            self._refresh_requested.set()
            self._watch_scope.cancel()
        if isinstance(event, events.MessageEnd | events.AgentSettled):
            self._location = _format_location(self._agent.config.cwd)

    async def run_refresh_loop(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._watch_workers)
            while True:
                with suppress(TravisError):
                    await self._refresh_statistics()
                await self._refresh_requested.wait()
                self._refresh_requested = trio.Event()

    async def _refresh_statistics(self) -> None:
        agent, session_state = self._agent, self._agent.session_state
        if any(
            entry.get("customType") == HANDOFF_ENTRY_TYPE
            for entry in session_state.log.entries.values()
        ):
            self._handoff_started.set()
        statistics = (
            await agent.get_component(CommandRegistry).get_all()["session"].run(agent, "")
        ).data
        self._context_tokens, self._context_window = statistics["tokens"], statistics["window"]
        self._compaction_threshold = statistics["compactsAt"]
        self._cost_usd, self._session_name = statistics["cost"], statistics["name"]
        self._is_cost_known = statistics["costKnown"]
        self._on_change()

    async def _watch_workers(self) -> None:
        await self._handoff_started.wait()

        def update_worker_counts(parts: list[Row]) -> None:
            if parts != self._worker_counts:
                self._worker_counts = parts
                self._on_change()

        while True:
            with trio.CancelScope() as self._watch_scope:
                await watch_handoffs(self._agent.session_state.log.id, update_worker_counts)

    def render(self, width: int) -> list[Row]:
        route = self._agent.session_state.route
        metrics = join_rows([self._render_context_usage(width), self._render_cost()])
        level = (("muted", route.thinking),) if route.thinking != "off" else BLANK_ROW
        names = (route.model.label, route.model.id, route.model.id.rpartition("/")[2])
        models = [join_rows([(("accent", name),), level]) for name in names]
        available_width = width - measure_row(metrics) - 2
        model = next((row for row in models if measure_row(row) <= available_width), models[-1])
        location = join_rows(
            [
                (("dim", self._location),),
                (("muted", self._session_name),) if self._session_name else BLANK_ROW,
            ]
        )
        worker_counts = (
            join_fitting_rows(self._worker_counts, width * 3 // 4)
            if self._worker_counts
            else BLANK_ROW
        )
        gap = ("text", "  ")
        return [
            justify_row(model, (gap, *metrics), width),
            justify_row(location, (gap, *worker_counts), width) if worker_counts else location,
        ]

    def _render_context_usage(self, width: int) -> Row:
        if not self._context_window:
            return BLANK_ROW
        threshold_ratio = self._context_tokens / max(1, self._compaction_threshold)
        style = (
            "error"
            if threshold_ratio >= 0.95
            else "warning"
            if threshold_ratio >= 0.75
            else "muted"
        )
        percentage = f"{self._context_tokens / self._context_window:.0%}"
        full_text = f"context {percentage} of {_format_token_count(self._context_window)}"
        return ((style, full_text if width >= 60 else f"ctx {percentage}"),)

    def _render_cost(self) -> Row:
        if not self._cost_usd:
            return (("muted", "$0.00" if self._is_cost_known else "$?"),)
        return (
            ("muted", format_cost(BudgetUsage(usd=self._cost_usd, cost_known=self._is_cost_known))),
        )


def _format_token_count(token_count: int) -> str:
    return f"{token_count / 1e6:.2g}M" if token_count >= 999_500 else f"{token_count / 1000:.0f}k"


def _format_location(cwd: Path) -> str:
    branch = ""
    with suppress(OSError, ValueError):
        if root := find_checkout_root(cwd):
            git_directory = root / ".git"
            git_directory = (
                root / git_directory.read_text().removeprefix("gitdir:").strip()
                if git_directory.is_file()
                else git_directory
            )
            branch = (git_directory / "HEAD").read_text().strip().partition("refs/heads/")[2]
    location = format_home_relative_path(cwd)
    location = location if len(location) <= 30 else os.path.join("…", cwd.name)
    return f"{location} ({branch})" if branch else location
