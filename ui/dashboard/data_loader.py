"""Load the dashboard's data. Blocking calls run in threads, so that input stays responsive."""

import math
import time
from collections.abc import Callable

import trio
from msgspec.structs import replace

from travis.callbacks import ignore
from travis.errors import TravisError
from travis.mailbox.change_notifier import ChangeSubscription
from travis.ui.dashboard.pages import Page
from travis.ui.dashboard.screen import DashboardScreen
from travis.ui.terminal.styled_text import wrap_text
from travis.workers.api import (
    ACTIVE_VIEW_STATES,
    Orchestrator,
    ProcessUsageSampler,
    RunStatusCache,
    StatusSnapshot,
    TaskRow,
)

# Usage and activity change constantly, so they are polled. New messages are loaded immediately.
_BUSY_POLL_SECONDS, _UNCHANGED_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.25, 1, 4
_LOAD_SAMPLE_SECONDS, _IDLE_LOAD_SAMPLE_SECONDS = 2, 16
_LANDED_POLL_SECONDS = 30  # each poll runs git


class DataLoader:
    def __init__(
        self, screen: DashboardScreen, status_cache: RunStatusCache, orchestrator: Orchestrator
    ) -> None:
        self._screen, self._status_cache, self._orchestrator = screen, status_cache, orchestrator
        self._wait_scope = trio.CancelScope()
        self._draw_event = trio.Event()
        self._run_id_to_select = ""
        self.on_snapshot: Callable[[list[TaskRow]], object] = ignore
        screen.on_draw = self._signal_draw

    async def run(self, subscription: ChangeSubscription) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._poll_store, subscription)
            nursery.start_soon(self._poll_processes)
            nursery.start_soon(self._poll_landed_state)
            for page in self._screen.pages:
                nursery.start_soon(self._poll_page, page)

    def request_refresh(self) -> None:
        self._wait_scope.cancel()

    def load_older_runs(self) -> None:
        self._status_cache.requested_page_count += 1
        self.request_refresh()

    def select_run_when_loaded(self, run_id: str) -> None:
        self._run_id_to_select = run_id

    def _is_busy(self) -> bool:
        return any(
            task_row.view.state in ACTIVE_VIEW_STATES
            for task_row in self._screen.data.snapshot.rows
        )

    def publish_snapshot(self, snapshot: StatusSnapshot) -> None:
        screen = self._screen
        if any(group.run.id == self._run_id_to_select for group in snapshot.groups):
            screen.selected_key, screen.filter_text = self._run_id_to_select, ""
            self._run_id_to_select = ""
        screen.set_data(replace(screen.data, snapshot=snapshot))
        self.on_snapshot(snapshot.rows)

    async def _poll_store(self, subscription: ChangeSubscription) -> None:
        while True:
            self._wait_scope = trio.CancelScope()
            try:
                previous_snapshot = self._screen.data.snapshot
                self.publish_snapshot(
                    snapshot := await trio.to_thread.run_sync(self._status_cache.refresh)
                )
                next_refresh_time = trio.current_time() + _BUSY_POLL_SECONDS
                # Activity log entries send no change notification.
                poll_interval = (
                    _UNCHANGED_POLL_SECONDS if snapshot == previous_snapshot else _BUSY_POLL_SECONDS
                )
                with self._wait_scope:
                    await subscription.wait_async(
                        poll_interval if self._is_busy() else _IDLE_POLL_SECONDS
                    )
                    while (
                        trio.current_time() < next_refresh_time
                        and not await trio.to_thread.run_sync(self._status_cache.has_new_messages)
                    ):
                        await subscription.wait_async(
                            max(0, next_refresh_time - trio.current_time())
                        )
            except (TravisError, OSError) as error:
                self.publish_snapshot(replace(self._screen.data.snapshot, warning=str(error)))
                await trio.sleep(_IDLE_POLL_SECONDS)

    async def _poll_processes(self) -> None:
        load_sampler, last_sample_time, pids = ProcessUsageSampler(), -math.inf, set[int]()
        while True:
            await trio.to_thread.run_sync(
                self._status_cache.reconcile_processes, abandon_on_cancel=True
            )
            previous_pids, pids = pids, self._screen.data.snapshot.pids
            should_sample = (
                self._is_busy() or time.monotonic() - last_sample_time > _IDLE_LOAD_SAMPLE_SECONDS
            )
            if pids != previous_pids or (pids and should_sample):
                loads, last_sample_time = (
                    await trio.to_thread.run_sync(load_sampler.sample, pids),
                    time.monotonic(),
                )
                self._screen.set_data(replace(self._screen.data, loads=loads))
            await trio.sleep(_LOAD_SAMPLE_SECONDS if self._is_busy() else _IDLE_POLL_SECONDS)

    async def _poll_landed_state(self) -> None:
        while True:
            await trio.to_thread.run_sync(
                self._status_cache.refresh_landed_state, abandon_on_cancel=True
            )
            await trio.sleep(_LANDED_POLL_SECONDS)

    def _signal_draw(self) -> None:
        self._draw_event.set()
        self._draw_event = trio.Event()

    def _get_page_request(self, page: Page) -> tuple[str, int] | None:
        screen = self._screen
        is_visible = screen.page is page and screen.can_load_page and not screen.is_help_visible
        return (screen.selected_key, screen.width) if is_visible else None

    async def _poll_page(self, page: Page) -> None:
        """Reload `page` while it is visible. One trio task per page isolates a slow diff."""
        screen = self._screen
        while page.load_rows:
            if not (
                (page_request := self._get_page_request(page)) and (entry := screen.selected_entry)
            ):
                await self._draw_event.wait()
                continue
            start_time, width = trio.current_time(), screen.page_width
            try:
                content = await trio.to_thread.run_sync(
                    page.load_rows, self._orchestrator, entry, width, abandon_on_cancel=True
                )
            except (TravisError, OSError) as error:
                content = wrap_text(str(error), "error", width)
            screen.set_page_content(page, entry.key, content)
            has_live_worker = any(member.view.pid for member in entry.members)
            poll_interval = (
                page.busy_poll_seconds
                if entry.is_busy
                else page.idle_poll_seconds
                if has_live_worker
                else math.inf
            )
            is_periodic = entry.is_busy and poll_interval < math.inf
            # Back off for a page that is slow to load.
            with trio.move_on_after(max(poll_interval, 4 * (trio.current_time() - start_time))):
                while self._get_page_request(page) == page_request and (
                    is_periodic
                    or (screen.selected_entry and screen.selected_entry.group is entry.group)
                ):
                    await self._draw_event.wait()
