"""Count a task's usage, and cancel the turn when it reaches a limit.

Usage is counted in memory, so the limit check never waits for SQLite. A thread writes it to the
store and reads back the usage of the other tasks that share a budget.
"""

import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import trio

from travis.errors import TravisError
from travis.mailbox.budget import format_limit_message
from travis.mailbox.records import BudgetUsage, LimitReached, Task
from travis.mailbox.store import Store
from travis.workers.runners.base import Suspension, TurnResult
from travis.workers.tasks import budgets

_FLUSH_INTERVAL_SECONDS = 2
_TICK_SECONDS = 0.5
# A longer gap between two ticks means that the process was suspended, which is not working time.
_MAX_SECONDS_PER_TICK = 1.0


class BudgetTracker:
    """The constructor and `flush` query the store. Call the other methods on the trio loop."""

    def __init__(self, store: Store, task_id: str) -> None:
        self._store = store
        self._task_id = task_id
        self._stored_accounts = budgets.get_accounts(store, task_id)
        self._unflushed_usage: list[BudgetUsage] = []
        self._usage_lock = threading.Lock()  # guards the two fields above; never held during I/O
        self._flush_lock = threading.Lock()
        self._flush_requested = trio.Event()
        self._turn_scope = trio.CancelScope()
        self._limit_reached: LimitReached | None = None
        self._suspension: Suspension | None = None
        self._pause_count = 0

    @property
    def is_turn_cancelled(self) -> bool:
        return self._turn_scope.cancel_called

    @property
    def limit_reached(self) -> LimitReached | None:
        """The limit that cancelled the latest turn."""
        return self._limit_reached

    def open_turn_scope(self) -> trio.CancelScope:
        """Return the cancel scope for a new turn. Reaching a limit cancels it."""
        self._turn_scope = trio.CancelScope()
        self._limit_reached = self._suspension = None
        return self._turn_scope

    async def run_turn(self, invoke_runner: Callable[[], Awaitable[TurnResult]]) -> TurnResult:
        """Return the result of `invoke_runner`, or an error result if it reaches a limit."""
        turn_result = TurnResult()
        try:
            with self.open_turn_scope():
                await self.synchronize()
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self.count_working_time)
                    nursery.start_soon(self.flush_continuously)
                    turn_result = await invoke_runner()
                    nursery.cancel_scope.cancel()
        finally:
            with trio.CancelScope(shield=True), suppress(TravisError):
                await trio.to_thread.run_sync(self.flush)
        if not self.is_turn_cancelled:
            return turn_result
        if self._suspension:
            return TurnResult(suspension=self._suspension)
        limit = self.limit_reached
        return TurnResult(error=format_limit_message(limit) if limit else None, limit_reached=limit)

    def cancel_turn(self, limit_reached: LimitReached | None) -> None:
        self._limit_reached = limit_reached
        self._turn_scope.cancel()

    def suspend_turn(self, suspension: Suspension) -> None:
        if not self.is_turn_cancelled:
            self._suspension = suspension
            self._turn_scope.cancel()

    def get_accounts(self) -> list[budgets.BudgetAccount]:
        """Return the accounts as of the last flush, plus the usage charged since."""
        with self._usage_lock:
            unflushed = sum(self._unflushed_usage, BudgetUsage())
            accounts = self._stored_accounts
        return [account._replace(usage=account.usage + unflushed) for account in accounts]

    def charge_usage(self, usage: BudgetUsage) -> None:
        """Count `usage`, cancel the turn if that reaches a limit, and request a flush."""
        self._add_usage(usage)
        self._enforce_limits()
        self._flush_requested.set()

    def flush(self) -> None:
        """Write the unflushed usage and reload the accounts. A failure loses no usage."""
        with self._flush_lock:
            with self._usage_lock:
                entries = self._unflushed_usage.copy()
            usage = sum(entries, BudgetUsage())
            if usage == BudgetUsage():
                accounts = budgets.get_accounts(self._store, self._task_id)
            else:
                with self._store.write_transaction():
                    task = self._store.get(Task, self._task_id)
                    self._store.update(task, spend=task.spend + usage)
                    accounts = budgets.get_accounts(self._store, self._task_id)
            with self._usage_lock:
                del self._unflushed_usage[: len(entries)]
                self._stored_accounts = accounts

    async def synchronize(self) -> None:
        """Flush in a thread, then cancel the turn if a limit is reached."""
        with suppress(TravisError):  # the store is unavailable; the next flush retries
            await trio.to_thread.run_sync(self.flush)
        self._enforce_limits()

    async def flush_continuously(self) -> None:
        """Flush after each `charge_usage` and at a fixed interval, until cancelled."""
        while True:
            with trio.move_on_after(_FLUSH_INTERVAL_SECONDS):
                await self._flush_requested.wait()
            self._flush_requested = trio.Event()
            await self.synchronize()

    async def count_working_time(self) -> None:
        """Charge the elapsed time until cancelled."""
        while True:
            start_time = trio.current_time()
            try:
                await trio.sleep(_TICK_SECONDS)
            finally:
                if not self._pause_count:
                    seconds = min(trio.current_time() - start_time, _MAX_SECONDS_PER_TICK)
                    self._add_usage(BudgetUsage(seconds=seconds))
            self._enforce_limits()

    @contextmanager
    def pause_clock(self) -> Iterator[None]:
        """Do not count the time spent in the block as working time."""
        self._pause_count += 1
        try:
            yield
        finally:
            self._pause_count -= 1

    def _add_usage(self, usage: BudgetUsage) -> None:
        with self._usage_lock:
            self._unflushed_usage.append(usage)

    def _enforce_limits(self) -> None:
        if self.is_turn_cancelled:
            return
        if limit_reached := budgets.check_accounts(self.get_accounts()):
            self.cancel_turn(limit_reached)
