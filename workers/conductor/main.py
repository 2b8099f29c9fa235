"""The conductor: a detached process that schedules one run until it ends.

All its durable state is in the store. On each wake-up it reads the tasks that changed, gets each
task's next step from `scheduler`, and runs the steps as supervised children.
"""

import os
import time
import traceback
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import trio

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.async_store import AsyncStore
from travis.mailbox.records import Dispatch, GateFindings, Message, Run, Task, Worker
from travis.mailbox.states import LIVE_WORKER_STATES
from travis.mailbox.store import NOT_NULL, Store
from travis.mailbox.transitions import PACKET_KINDS
from travis.supervisor.process_tags import reap_tagged_processes
from travis.supervisor.restart_policy import RestartPolicy
from travis.supervisor.tree import ChildContext, ChildSpec, Supervisor, run_supervisor
from travis.text import format_name_list
from travis.workers.conductor import notifications, steps
from travis.workers.conductor.scheduler import (
    SchedulerStep,
    TaskSnapshot,
    apply_provider_waits,
    get_next_step,
)
from travis.workers.config import load_run_settings
from travis.workers.lifecycle import conductor_launcher, launcher, liveness
from travis.workers.paths import (
    get_conductor_lock_path,
    open_store,
    redirect_stderr_to_file,
    shorten_id,
)
from travis.workers.tasks import activity_log, pull_requests, verdicts
from travis.workers.tasks.views import get_disk_warning
lazy from travis.workers.cluster.relay import ClusterRelay
lazy from travis.workers.conductor import baseline_step, judge_step, watch_step

_POLL_SECONDS = 0.25
_WATCH_POLL_SECONDS = 5  # while the run has no work but its pull requests
_MAX_STEP_FAILURES = 3
# A step that fails with one of these is retried at the next poll, and the failure is not counted.
_TRANSIENT_ERROR_CODES = (
    ErrorCode.WORKER_LIMIT,
    ErrorCode.WORKER_DIED,
    ErrorCode.STALE_DISPATCH,
    ErrorCode.STORE_UNAVAILABLE,
)
_STEPS_THAT_START_A_WORKER = ("start", "restart")
_BLOCKING_STEPS = {
    "start": steps.start_task,
    "restart": steps.restart_worker,
    "give_up": steps.fail_task,
    "pick_winner": steps.select_winner,
    "release": steps.release_worker,
}


def run_conductor(run_id: str, lock_fd: int) -> None:
    store = open_store()
    redirect_stderr_to_file(get_conductor_lock_path(store, run_id).with_suffix(".log"))
    reap_tagged_processes(run_id)  # the checks that a killed conductor left running
    trio.run(Conductor(store, store.get(Run, run_id)).run)
    os.close(lock_fd)
    # A command may have reopened the run while this process still held the lock.
    conductor_launcher.ensure_conductor(store, store.get(Run, run_id))


class _RunningStep(NamedTuple):
    step: SchedulerStep
    dispatch_id: str | None
    cancel_scope: trio.CancelScope


class Conductor:
    """The synchronous methods query the store, and run in a thread."""

    def __init__(self, store: Store, run: Run) -> None:
        self._store = store
        self._async_store = AsyncStore(store)
        self._run = run
        self._tasks: dict[str, Task] = {}  # by id, as of `_revision`
        self._revision = 0
        self._running_steps: dict[str, _RunningStep] = {}
        self._baseline_scopes: dict[str, trio.CancelScope] = {}  # by task id
        self._failure_counts: Counter[str] = Counter()
        self._queued_task_ids: set[str] = set()
        self._step_supervisor = Supervisor("steps", policy=RestartPolicy("simple_one_for_one"))
        self._finished_event = trio.Event()
        self._has_pull_requests = self._is_watch_running = self._is_only_watching = False
        self._settings = load_run_settings(store, run)
        self._worker_limit = steps.get_worker_limit(run, self._settings)
        launch = task.launch if (task := store.find_last(Task, run_id=run.id)) else None
        self._relay = ClusterRelay(store, run, launch) if launch and launch.scheduler else None

    async def run(self) -> None:
        children = [
            *([ChildSpec("relay", self._relay.run)] if self._relay else []),
            self._step_supervisor.as_child(),
            ChildSpec("scheduler", self._run_scheduler, "transient"),
        ]
        policy = RestartPolicy("one_for_all", intensity=5, period=60)
        supervisor = Supervisor(
            "conductor", children, policy, lambda crash: traceback.print_exception(crash.error)
        )
        async with run_supervisor(supervisor):
            await self._finished_event.wait()

    async def _run_scheduler(self, child_context: ChildContext) -> None:
        child_context.mark_ready()
        with self._store.subscribe(self._run.id) as subscription:
            while not self._finished_event.is_set():
                if conductor_launcher.is_being_replaced(self._store, self._run.id):
                    self._finished_event.set()  # the next conductor repeats the interrupted steps
                    return
                with suppress(TravisError):  # the store is full or locked; retry
                    await self._schedule_steps()
                if self._relay:
                    await self._relay.limit_poll_rate()
                poll_seconds = _WATCH_POLL_SECONDS if self._is_only_watching else _POLL_SECONDS
                await subscription.wait_async(0 if self._finished_event.is_set() else poll_seconds)

    async def _schedule_steps(self) -> None:
        running_steps, self._is_only_watching = dict(self._running_steps), False
        next_steps, free_slots = await trio.to_thread.run_sync(self._poll_state)
        await notifications.notify_questions(self._async_store, self._run, self._settings)
        if self._has_pull_requests and not self._is_watch_running:
            await self._step_supervisor.add(ChildSpec("watch", self._run_watch, "temporary"))
        # A running start step has a slot before its worker appears in the store.
        free_slots -= sum(
            step in _STEPS_THAT_START_A_WORKER and snapshot.task.id in running_steps
            for step, snapshot in next_steps
        )
        for step, snapshot in next_steps:
            task_id = snapshot.task.id
            dispatch_id = snapshot.dispatch.id if snapshot.dispatch else None
            await self._schedule_baseline(step, snapshot)
            if running := running_steps.get(task_id):
                is_obsolete = (step, dispatch_id) != (running.step, running.dispatch_id)
                if running.step == "judge" and is_obsolete:
                    running.cancel_scope.cancel()
            elif step in _STEPS_THAT_START_A_WORKER and free_slots <= 0:
                if task_id not in self._queued_task_ids:
                    self._queued_task_ids.add(task_id)
                    await trio.to_thread.run_sync(self._log_queued, task_id)
            elif step not in ("wait", "rest"):
                if step in _STEPS_THAT_START_A_WORKER:
                    free_slots -= 1
                self._running_steps[task_id] = _RunningStep(step, dispatch_id, trio.CancelScope())
                execute_step = partial(self._execute_step, step, snapshot)
                await self._step_supervisor.add(
                    ChildSpec(os.urandom(8).hex(), execute_step, "temporary")
                )
        is_idle = not running_steps and all(step == "rest" for step, _ in next_steps)
        if is_idle and await self._finish_run():
            self._finished_event.set()

    async def _run_watch(self, child_context: ChildContext) -> None:
        self._is_watch_running = True
        try:
            await watch_step.watch_pull_requests(
                self._store, self._run, self._settings, child_context
            )
        finally:
            self._is_watch_running = False

    async def _schedule_baseline(self, step: SchedulerStep, snapshot: TaskSnapshot) -> None:
        """Run the checks on the base once, beside the task's steps, until it has a verdict."""
        task, worker = snapshot.task, snapshot.worker
        if self._relay:  # the worker's machine runs it
            return
        if cancel_scope := self._baseline_scopes.get(task.id):
            if task.verdict:
                cancel_scope.cancel()
        elif step == "wait" and worker and task.base and task.definition.checks:
            cancel_scope = self._baseline_scopes[task.id] = trio.CancelScope()

            async def run_baseline(child_context: ChildContext) -> None:
                child_context.mark_ready()
                # The gate repeats a baseline that did not complete, and reports its errors.
                with cancel_scope, suppress(TravisError, OSError):
                    await baseline_step.check_base(self._store, task, worker)

            await self._step_supervisor.add(
                ChildSpec(os.urandom(8).hex(), run_baseline, "temporary")
            )

    def _poll_state(self) -> tuple[list[tuple[SchedulerStep, TaskSnapshot]], int]:
        """Return the next step of each active task, and the number of workers that may start."""
        liveness.reconcile_workers(self._store)
        liveness.report_stalled_workers(self._store, self._run.id, self._settings.stall_seconds)
        with self._store.read_transaction():
            live_workers = self._store.find(Worker, status=LIVE_WORKER_STATES)
            run_worker_count = sum(worker.run_id == self._run.id for worker in live_workers)
            return self._compute_next_steps(), min(
                self._relay.count_free_slots(live_workers)
                if self._relay
                else self._worker_limit - launcher.count_local_workers(live_workers),
                (self._run.jobs or self._worker_limit) - run_worker_count,
            )

    def _compute_next_steps(self) -> list[tuple[SchedulerStep, TaskSnapshot]]:
        store, tasks = self._store, self._tasks
        changed_tasks, self._revision = store.find_changed_tasks(self._run.id, self._revision)
        tasks.update((task.id, task) for task in changed_tasks)
        running_workers = [*store.find(Worker, pid=NOT_NULL), *store.find(Worker, slot=NOT_NULL)]
        running_task_ids = {worker.task_id for worker in running_workers}
        self._has_pull_requests |= any(task.pull_request_id for task in changed_tasks)
        attempts_by_parent = defaultdict(list)
        for task in tasks.values():
            attempts_by_parent[task.parent_id].append(task)
        next_steps = []
        for task in tasks.values():
            snapshot = TaskSnapshot(task)
            if task.prompt_count and (not task.verdict or task.id in running_task_ids):
                (dispatch,) = store.find(Dispatch, task_id=task.id, newest_first=True, limit=1)
                snapshot = TaskSnapshot(task, dispatch, store.get(Worker, dispatch.worker_id))
            attempts = attempts_by_parent.get(task.id, ())
            step = get_next_step(snapshot, tasks, attempts, self._settings.max_restarts)
            if step != "rest" or task.id in self._running_steps or task.id in self._baseline_scopes:
                next_steps.append((step, snapshot))
        return apply_provider_waits(next_steps, time.time(), self._settings.fallback_after_seconds)

    def _log_queued(self, task_id: str) -> None:
        if self._relay:
            activity_log.append_entry(self._store, task_id, "status", "Queued for the cluster.")
            return
        text = f"Queued: at most {self._run.jobs or self._worker_limit} workers run at once."
        other_workers = [
            f"{shorten_id(worker.task_id)} ({worker.status})"
            for worker in self._store.find(Worker, status=LIVE_WORKER_STATES)
            if worker.run_id != self._run.id and not worker.launch.scheduler
        ]
        if other_workers:
            names = format_name_list(other_workers)
            text += f" Other runs have {names}: see `travis234 status --all`."
        activity_log.append_entry(self._store, task_id, "status", text)

    async def _execute_step(
        self, step: SchedulerStep, snapshot: TaskSnapshot, child_context: ChildContext
    ) -> None:
        child_context.mark_ready()
        task_id = snapshot.task.id
        try:
            with self._running_steps[task_id].cancel_scope:
                if step == "judge":
                    run_remote_gate = self._relay.run_gate if self._relay else None
                    await judge_step.verify_task(self._store, snapshot, run_remote_gate)
                else:
                    await trio.to_thread.run_sync(
                        _BLOCKING_STEPS[step], self._store, snapshot, self._worker_limit
                    )
        except Exception as error:
            await trio.to_thread.run_sync(self._handle_step_failure, step, snapshot.task, error)
            await trio.sleep(_POLL_SECONDS)
        finally:
            del self._running_steps[task_id]
            self._store.notify_subscribers(self._run.id)

    def _handle_step_failure(self, step: SchedulerStep, task: Task, error: Exception) -> None:
        is_expected = isinstance(error, TravisError | OSError)
        if getattr(error, "code", None) in _TRANSIENT_ERROR_CODES or get_disk_warning(self._store):
            return
        if not is_expected:
            traceback.print_exception(error)
        self._failure_counts[task.id] += 1
        # Judging is retried after any error, because the worker's result is already paid for.
        is_retryable = step == "judge" or not is_expected
        if is_retryable and self._failure_counts[task.id] < _MAX_STEP_FAILURES:
            return
        packet = self._store.find_last(Message, task_id=task.id, kind=PACKET_KINDS)
        reason = (
            str(error) if is_expected else f"The conductor's {step} step keeps crashing: {error!r}"
        )
        findings = GateFindings(
            status="failed", reason=reason, base=task.base, commit=packet.commit if packet else None
        )
        verdicts.finalize_task(self._store, task.id, findings)
        steps.remove_unused_worktree(self._store, task.id)

    async def _finish_run(self) -> bool:
        """Mark the run as completed if it has no work. Return whether the conductor can exit."""
        if not (change := await trio.to_thread.run_sync(self._complete_run)):
            return False
        previous_run, run = change
        self._is_only_watching = run.conducting
        if previous_run.is_working:
            await notifications.notify_run_finished(self._async_store, self._run, self._settings)
        return not run.conducting

    def _complete_run(self) -> tuple[Run, Run] | None:
        """Return the run before and after its completion, or None if it still has work."""
        store = self._store
        with store.write_transaction():
            if any(step != "rest" for step, _ in self._compute_next_steps()):
                return None
            watched_records = []
            if self._has_pull_requests:
                watched_records = pull_requests.list_watched_pull_requests(store, self._run.id)
            if any(pull_requests.is_publishing(store, record) for record in watched_records):
                return None
            run = store.get(Run, self._run.id)
            if watched_records and run.conducting and not run.is_working:
                return run, run  # a write would wake this conductor again
            status = "completed" if run.jobs else "active"
            return run, store.update(run, conducting=bool(watched_records), status=status)
