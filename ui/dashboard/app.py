"""Run the dashboard in a terminal, or render it once as plain text."""

import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

import trio
import urwid

from travis.ui.dashboard import task_table, urwid_canvas
from travis.ui.dashboard.controller import DashboardController
from travis.ui.dashboard.data_loader import DataLoader
from travis.ui.dashboard.list_model import build_entries
from travis.ui.dashboard.screen import DashboardScreen
from travis.ui.terminal import styled_text
from travis.ui.terminal.themes import Theme
from travis.workers.api import (
    Orchestrator,
    ProcessUsageSampler,
    RunOptions,
    RunStatusCache,
    TaskRow,
)

_TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def render_as_text(status_cache: RunStatusCache, scope_label: str, width: int) -> str:
    status_cache.refresh()
    status_cache.reconcile_processes()
    status_cache.refresh_landed_state()
    snapshot = status_cache.refresh()
    dashboard_data = task_table.DashboardData(snapshot, ProcessUsageSampler().sample(snapshot.pids))
    entries = [
        entry
        for entry in build_entries(dashboard_data.snapshot, is_expanded=True)
        if entry.kind != "more"
    ]
    if not entries:
        return 'Nothing has been handed off here. Try: travis234 handoff "..." --check "..."'
    layout = task_table.TaskTable(width, entries, dashboard_data)
    lines = [*task_table.render_totals(scope_label, dashboard_data, width), layout.render_header()]
    return "\n".join(
        map(styled_text.strip_styles, lines + [layout.render_row(entry) for entry in entries])
    )


class _AttentionNotifier:
    """Puts the attention count in the window title, and rings the bell for each new item."""

    def __init__(self, terminal: urwid.display.raw.Screen) -> None:
        self._terminal = terminal
        self._previous_states: set[tuple[str, str]] | None = None

    def __call__(self, task_rows: list[TaskRow]) -> None:
        attention_states = {
            (task_row.view.task_id, task_row.view.state)
            for task_row in task_rows
            if task_row.needs_attention
        }
        if attention_states != self._previous_states:
            count_prefix = f"({len(attention_states)}) " if attention_states else ""
            self._terminal.set_title(f"{count_prefix}travis234 dashboard")
            if (
                self._previous_states is not None
                and attention_states - self._previous_states
                and self._terminal.started
            ):
                self._terminal.bell()
        self._previous_states = attention_states


async def run_dashboard(
    screen: DashboardScreen,
    status_cache: RunStatusCache,
    orchestrator: Orchestrator,
    run_options: RunOptions,
    theme: Theme,
    warnings: Sequence[str],
) -> int:
    urwid.set_encoding("utf-8")
    # With the default 5 ms interval, drawing waits that long after each system call for a thread
    # that is reading the store.
    sys.setswitchinterval(0.0005)
    terminal, event_loop = (
        urwid.display.raw.Screen(bracketed_paste_mode=True),
        urwid.TrioEventLoop(),
    )
    data_loader, exit_status = DataLoader(screen, status_cache, orchestrator), 0
    data_loader.on_snapshot = _AttentionNotifier(terminal)

    async def handle_signals() -> None:
        nonlocal exit_status
        async for signal_number in signals:
            if signal_number == signal.SIGINT:
                controller.handle_interrupt()
            else:
                exit_status = 128 + signal_number
                nursery.cancel_scope.cancel()

    with (
        trio.open_signal_receiver(signal.SIGINT, *_TERMINATION_SIGNALS) as signals,
        orchestrator.subscribe() as subscription,
    ):
        data_loader.publish_snapshot(await trio.to_thread.run_sync(status_cache.refresh))
        loop = urwid.MainLoop(
            screen,
            urwid_canvas.build_palette(theme),
            terminal,
            handle_mouse=False,
            input_filter=lambda keys, raw: controller.filter_input(keys),
            event_loop=event_loop,
        )
        with loop.start():
            async with trio.open_nursery() as nursery:
                # A separate connection, so that a write waiting for the lock blocks no read.
                controller = DashboardController(
                    screen, data_loader, Orchestrator(), run_options, loop, nursery
                )
                if warnings:
                    controller.show_notice(" ".join(warnings), "warning")
                nursery.start_soon(data_loader.run, subscription)
                nursery.start_soon(handle_signals)
                with suppress(urwid.display.InputClosedError):  # hangup
                    await event_loop.run_async()
                nursery.cancel_scope.cancel()
    return exit_status
