"""Cache the views of current and recent runs. A refresh rebuilds only the changed tasks."""

from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
from msgspec.structs import replace

from travis.errors import TravisError
from travis.mailbox import delivery
from travis.mailbox.records import (
    BudgetUsage,
    Delivery,
    Message,
    Run,
    Task,
    Worker,
    format_timestamp,
    get_timestamp,
)
from travis.mailbox.states import LIVE_WORKER_STATES, REVIEWABLE_VERDICTS
from travis.mailbox.store import BUSY_TIMEOUT_SECONDS, Store
from travis.mailbox.transitions import PACKET_KINDS
from travis.workers.lifecycle import liveness
from travis.workers.operations import landed, recovery
from travis.workers.tasks import activity_log, budgets, queries, views
from travis.workers.tasks.views import WAITING_VIEW_STATES, TaskView

USER_CONSUMER = "person"  # the stored consumer name of the user
_ACTION_REQUIRED_STATES = ("question", "lost")  # these cannot be dismissed
# A page of history ends at whichever of these comes first.
_MAX_PAGE_RUNS, _MAX_PAGE_TASKS = 50, 300
_MAX_RECENT_ENTRIES, _MAX_RECENT_BYTES = 40, 32_768


class TaskRow(msgspec.Struct, frozen=True):
    view: TaskView
    worker: Worker | None
    needs_attention: bool
    attempts: list[TaskRow]

    @property
    def rows_with_attempts(self) -> list[TaskRow]:
        return [self, *self.attempts]

    @property
    def is_dismissable(self) -> bool:
        return self.needs_attention and self.view.state not in _ACTION_REQUIRED_STATES


class RunGroup(msgspec.Struct, frozen=True):
    run: Run
    rows: list[TaskRow]
    usage: BudgetUsage


class StatusSnapshot(msgspec.Struct, frozen=True):
    groups: list[RunGroup] = []  # newest first
    recent_activity: dict[str, list[activity_log.ActivityEntry]] = {}  # by unfinished task id
    has_older_runs: bool = False
    warning: str | None = None

    @property
    def rows(self) -> list[TaskRow]:
        return [row for group in self.groups for row in group.rows]

    @property
    def pids(self) -> set[int]:
        return {
            member.view.pid
            for row in self.rows
            for member in row.rows_with_attempts
            if member.view.pid
        }


class RunStatusCache:
    """The runs of `repository`, or of all repositories, and always the run `pinned_run_id`.

    Call `refresh` and `has_new_messages` from one thread at a time.
    """

    def __init__(
        self, store: Store, repository: str | None, pinned_run_id: str | None = None
    ) -> None:
        self._store, self._pinned_run_id = store, pinned_run_id
        self._filters: dict[str, Any] = {"repository": repository} if repository else {}
        self.requested_page_count, self._loaded_page_count, self._paged_run_count = 1, 0, 0
        self._has_older_runs = False
        self._groups: dict[str, RunGroup] = {}
        self._tasks_by_run: dict[str, dict[str, Task]] = {}
        self._activity_readers: dict[str, activity_log.ActivityReader] = {}
        self._last_snapshot = StatusSnapshot()
        self._last_poll_time = datetime.now(UTC)
        self._processed_versions: set[tuple[str, ...]] = set()
        with store.read_transaction():
            self._newest_ids = {
                record_type: record.id
                for record_type in (Run, Message, Delivery)
                if (record := store.find_last(record_type))
            }

    def has_new_messages(self) -> bool:
        """Return whether a message was stored since the last refresh."""
        return bool(self._store.find(Message, after_id=self._newest_ids.get(Message), limit=1))

    def refresh(self) -> StatusSnapshot:
        with self._store.read_transaction():
            for run_id in self._groups.keys() - self._store.filter_existing_ids(Run, self._groups):
                del self._groups[run_id], self._tasks_by_run[run_id]  # `clean` has deleted it
            changed_task_ids = self._find_changed_tasks()
            for run in self._find_runs_to_add():
                if run.id not in self._groups and self._is_in_scope(run):
                    self._update_group(run, self._store.find(Task, run_id=run.id))
            for run_id, ids in changed_task_ids.items():
                tasks = [self._store.get(Task, id) for id in ids if id != run_id]
                self._update_group(self._store.get(Run, run_id), tasks)
            while self._loaded_page_count < self.requested_page_count:
                self._load_page()
        groups = sorted(self._groups.values(), key=lambda group: group.run.created_at, reverse=True)
        warning = views.get_disk_warning(self._store)
        self._last_snapshot = StatusSnapshot(
            groups, self._read_recent_activity(groups), self._has_older_runs, warning
        )
        return self._last_snapshot

    def reconcile_processes(self) -> None:
        """Record dead workers and restart dead conductors. Safe to call during `refresh`."""
        with suppress(TravisError, OSError):
            liveness.reconcile_workers(self._store)
            for group in self._last_snapshot.groups:
                recovery.restart_conductor(self._store, group.run)

    def refresh_landed_state(self) -> None:
        """Record what the user has merged without `land`. Safe to call during `refresh`."""
        task_views = [row.view for row in self._last_snapshot.rows if row.view.worktree]
        with suppress(TravisError):
            tasks = [self._store.get(Task, view.task_id) for view in task_views if view.verdict]
            landed.refresh_landed_state(self._store, tasks)

    def _is_in_scope(self, run: Run) -> bool:
        return run.id == self._pinned_run_id or self._filters.get("repository") in (
            None,
            run.repository,
        )

    def _find_runs_to_add(self) -> list[Run]:
        """Return new runs, and runs of any age that are unfinished or need review."""
        store = self._store
        runs = self._fetch_new_records(Run) + store.find(Run, conducting=True)
        run_ids = {worker.run_id for worker in store.find(Worker, status=LIVE_WORKER_STATES)}
        if not self._loaded_page_count:  # these read whole tables, so only at the start
            runs += queries.list_unfinished_runs(store) + store.find(
                Run, id=self._pinned_run_id or ""
            )
            unreviewed_tasks = store.find(
                Task, verdict=REVIEWABLE_VERDICTS, approved_at=None, parent_id=None
            )
            run_ids |= {
                task.run_id
                for task in unreviewed_tasks
                if not (task.is_accepted or _is_acknowledged(store, task.id))
            }
        return runs + [store.get(Run, id) for id in run_ids - self._groups.keys()]

    def _load_page(self) -> None:
        limit, task_count = self._paged_run_count + _MAX_PAGE_RUNS + 1, 0
        older_runs = self._store.find(Run, newest_first=True, limit=limit, **self._filters)[
            self._paged_run_count :
        ]
        for run in older_runs[:_MAX_PAGE_RUNS]:
            if task_count >= _MAX_PAGE_TASKS:
                break
            if run.id not in self._groups:
                self._update_group(run, self._store.find(Task, run_id=run.id))
            task_count += len(self._tasks_by_run[run.id])
            self._paged_run_count += 1
            older_runs.pop(0)
        self._loaded_page_count, self._has_older_runs = (
            self._loaded_page_count + 1,
            bool(older_runs),
        )

    def _find_changed_tasks(self) -> dict[str, dict[str, None]]:
        """Return the ids of the changed tasks of each cached run."""
        start_time = datetime.now(UTC)
        # `updated_at` is set before the writer gets the lock, so the commit can be this late.
        since = min(start_time, self._last_poll_time) - timedelta(seconds=2 * BUSY_TIMEOUT_SECONDS)
        versions = self._store.find_changed_since(list(self._groups), format_timestamp(since))
        run_task_ids = [row[:2] for row in versions if row not in self._processed_versions]
        # A second change within the same millisecond would leave `updated_at` unchanged.
        stable_before = format_timestamp(start_time - timedelta(milliseconds=20))
        self._last_poll_time, self._processed_versions = (
            start_time,
            {row for row in versions if row[-1] < stable_before},
        )
        run_task_ids += [
            (message.run_id, message.task_id) for message in self._fetch_new_records(Message)
        ]
        run_task_ids += [(row.run_id, row.task_id) for row in self._fetch_new_records(Delivery)]
        changed_task_ids: dict[str, dict[str, None]] = defaultdict(dict)
        for run_id, task_id in run_task_ids:
            if run_id in self._groups:
                changed_task_ids[run_id][task_id] = None
        return changed_task_ids

    def _fetch_new_records[T: (Run, Message, Delivery)](self, record_type: type[T]) -> list[T]:
        if records := self._store.find(record_type, after_id=self._newest_ids.get(record_type)):
            self._newest_ids[record_type] = records[-1].id
        return records

    def _update_group(self, run: Run, changed_tasks: list[Task]) -> None:
        tasks = self._tasks_by_run.setdefault(run.id, {})
        tasks.update((task.id, task) for task in changed_tasks)
        stale_ids = {task.parent_id or task.id for task in changed_tasks}
        blocked_ids = views.find_blocked_task_ids(list(tasks.values()))
        previous_group = self._groups.get(run.id)
        rows = {row.view.task_id: row for row in previous_group.rows} if previous_group else {}
        for task_id, task in tasks.items():
            if task.parent_id is None and (
                task_id in stale_ids
                or (task_id in blocked_ids) != (rows[task_id].view.state == "blocked")
            ):
                rows[task_id] = self._build_row(
                    views.build_task_view(self._store, task, task_id in blocked_ids)
                )
        self._groups[run.id] = RunGroup(run, list(rows.values()), budgets.sum_usage(tasks.values()))

    def _build_row(self, view: TaskView) -> TaskRow:
        return TaskRow(
            view,
            self._store.get(Worker, view.worker_id) if view.worker_id else None,
            view.needs_user_action
            and (
                view.state in _ACTION_REQUIRED_STATES
                or not _is_acknowledged(self._store, view.task_id)
            ),
            [replace(self._build_row(attempt), needs_attention=False) for attempt in view.attempts],
        )

    def _read_recent_activity(
        self, groups: list[RunGroup]
    ) -> dict[str, list[activity_log.ActivityEntry]]:
        unfinished_views = (
            member.view
            for group in groups
            for row in group.rows
            if not row.view.verdict
            for member in row.rows_with_attempts
        )
        self._activity_readers = {
            id: self._activity_readers.get(id)
            or activity_log.ActivityReader(self._store, id, _MAX_RECENT_BYTES)
            for id in (
                view.task_id for view in unfinished_views if view.state not in WAITING_VIEW_STATES
            )
        }
        return {
            id: [*self._last_snapshot.recent_activity.get(id, ()), *reader.read_new_entries()][
                -_MAX_RECENT_ENTRIES:
            ]
            for id, reader in self._activity_readers.items()
        }


def _find_result_message(store: Store, task_id: str) -> Message | None:
    return store.find_last(Message, task_id=task_id, kind=("verdict", *PACKET_KINDS))


def _is_acknowledged(store: Store, task_id: str) -> bool:
    result_message = _find_result_message(store, task_id)
    return bool(result_message and delivery.find_delivery(store, result_message.id, USER_CONSUMER))


def acknowledge_task_result(store: Store, task_id: str) -> None:
    """Record that the user saw the task's result.

    Its messages are acknowledged too, unless a coordinating agent has yet to read them.
    """
    with store.write_transaction():
        task = store.get(Task, task_id)
        if (result_message := _find_result_message(store, task_id)) and not _is_acknowledged(
            store, task_id
        ):
            store.add(
                Delivery(
                    id=f"{result_message.id}:{USER_CONSUMER}",
                    run_id=task.run_id,
                    task_id=task_id,
                    message_id=result_message.id,
                    consumer=USER_CONSUMER,
                    acknowledged_at=get_timestamp(),
                )
            )
        if store.get(Run, task.run_id).coordinator_session_id is None:
            task_ids = (task_id, *(attempt.id for attempt in store.find(Task, parent_id=task_id)))
            for message in delivery.list_unread_messages(
                store, task.run_id, task_id=task_ids, held_by=None
            ):
                delivery.acknowledge_message(store, message.id)
