"""The Dask task that hosts one worker: it starts the worker's process, and relays its state."""

import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import trio
from msgspec.structs import replace

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import LockBusyError, write_atomically
from travis.mailbox import transitions
from travis.mailbox.budget import estimate_unseen_usage
from travis.mailbox.records import AgentChoice, Dispatch, Task, Worker
from travis.mailbox.states import LIVE_WORKER_STATES, OPEN_DISPATCH_STATES
from travis.mailbox.store import Store
from travis.paths import ensure_private_directory
from travis.workers.cluster import bundles, checkpoints, replica
from travis.workers.cluster.messages import (
    Acknowledge,
    FallbackSwitch,
    SlotCommand,
    SlotReport,
    SlotRequest,
    StartWorker,
    StopWorker,
    UpdateRecords,
)
from travis.workers.cluster.report_builder import ReportBuilder
from travis.workers.cluster.requirements import require_capabilities
from travis.workers.cluster.slots import Slot, register_slot
from travis.workers.conductor import baseline_step
from travis.workers.lifecycle import launcher, liveness
from travis.workers.paths import get_barrier_directory, get_worker_file_path
from travis.workers.tasks import activity_log, budgets, verdicts
from travis.workers.transport.machine import DaskTask

_POLL_SECONDS = 0.5
# After this long without contact, a worker no longer waits for the coordinator at a barrier.
COORDINATOR_TIMEOUT_SECONDS = 10
# After this long without contact, a slot ends: one that was never started, and any other.
_UNSTARTED_SLOT_TIMEOUT_SECONDS = 20
_SLOT_TIMEOUT_SECONDS = 7 * 24 * 3600
_RESUME_NOTICE = (
    "This task now continues from its last checkpoint, in {workspace} on the machine {machine}. "
    "The files are restored, except those that git ignores, and no earlier process is running. "
    "Commands may have run after the checkpoint: before you repeat one that has an effect outside "
    "the workspace, check whether that effect has already happened."
)


def host_worker(data: bytes) -> None:
    dask_task, request = DaskTask(), msgspec.msgpack.decode(data, type=SlotRequest)
    with register_slot(request.run_id, dask_task.key) as slot:
        start_types = (StartWorker, StopWorker)
        command = wait_for_command(slot, dask_task, start_types, _UNSTARTED_SLOT_TIMEOUT_SECONDS)
        if isinstance(command, StartWorker) and (report := run_worker(slot, dask_task, command)):
            dask_task.release_thread()
            slot.send_report(report)
            wait_for_command(slot, dask_task, (Acknowledge, StopWorker), _SLOT_TIMEOUT_SECONDS)


def wait_for_command(
    slot: Slot, dask_task: DaskTask, types: tuple[type, ...], timeout_seconds: float
) -> SlotCommand | None:
    """Take the first command of one of `types`. Return None if the slot must end instead."""
    command_event = threading.Event()
    slot.on_command = command_event.set
    while not dask_task.is_cancelled and slot.seconds_since_contact < timeout_seconds:
        command_event.clear()
        for command in list(slot.commands):
            # A worker that has exited still sends its last report when it is told to stop.
            is_ignored = isinstance(command, StopWorker) and not command.is_superseded
            if isinstance(command, types) and not is_ignored:
                slot.commands.remove(command)
                return command
        command_event.wait(_POLL_SECONDS)
    return None


def run_worker(slot: Slot, dask_task: DaskTask, command: StartWorker) -> SlotReport | None:
    """Run the worker until it exits, and remove its files. Return its last report, if any."""
    with ExitStack() as stack:
        try:
            store = stack.enter_context(replica.open_replica(command.seed.worker.id, command.seed))
            host = WorkerHost(store, slot, dask_task, command)
            host.start_process()
        except (TravisError, OSError, LockBusyError) as error:
            has_died = isinstance(error, TravisError) and error.code == ErrorCode.WORKER_DIED
            problem = None if has_died else str(error)
            return SlotReport(sequence=1, machine_problem=problem)
        return dask_task.run_until_cancelled(host.relay_until_exit)


class WorkerHost:
    """The synchronous methods block, and run in a thread once trio has started."""

    def __init__(self, store: Store, slot: Slot, dask_task: DaskTask, command: StartWorker) -> None:
        self._store = store
        self._slot = slot
        self._dask_task = dask_task
        self._start_command = command
        self._worker = store.get(Worker, command.seed.worker.id)
        self._task = store.get(Task, command.seed.task.id)
        self._report_builder = ReportBuilder(store, command)
        self._limits = command.seed.records.limits
        self._acknowledged_usage = command.seed.task.spend
        self._barrier_directory = get_barrier_directory(store, self._worker.id)
        self._reported_barriers: list[Path] | None = None  # None if no report is pending
        self._is_superseded = False
        self._is_idle = False

    def start_process(self) -> None:
        store, command, worker = self._store, self._start_command, self._worker
        require_capabilities(store, self._task, worker.launch, for_gate=False)
        ensure_private_directory(self._barrier_directory)
        branch_ref = f"refs/heads/{worker.launch.branch}"
        bundles.update_refs(Path(worker.launch.repository), {branch_ref: command.branch_tip})
        if command.checkpoint:
            checkpoints.restore_checkpoint(worker, command.branch_tip, command.checkpoint)
        if command.session:
            worker = self._restore_session(Path(str(command.seed.worker.session_path)).name)
        text = f"Running on {self._dask_task.machine.name}, in {worker.workspace}"
        activity_log.append_entry(store, worker.task_id, "status", text)
        with liveness.acquire_lease(store, worker.id):
            launcher.launch_process(store, worker)

    def _restore_session(self, file_name: str) -> Worker:
        store, worker = self._store, self._worker
        directory = ensure_private_directory(get_worker_file_path(store, worker.id, "session"))
        write_atomically(directory / file_name, self._start_command.session)
        if dispatch := store.find_last(Dispatch, status=OPEN_DISPATCH_STATES):
            machine = self._dask_task.machine.name
            notice = _RESUME_NOTICE.format(workspace=worker.workspace, machine=machine)
            transitions.steer_dispatch(store, dispatch.id, notice)
        return store.update(worker, session_path=str(directory / file_name))

    async def relay_until_exit(self) -> SlotReport | None:
        """Return the worker's last report, or None if the coordinator will not accept it."""
        store, slot = self._store, self._slot
        slot.on_command = lambda: store.notify_subscribers(self._worker.id)
        with store.subscribe(self._worker.id) as subscription:
            async with trio.open_nursery() as nursery:
                if self._task.definition.checks:
                    nursery.start_soon(self._check_base)
                while await trio.to_thread.run_sync(self.relay_once):
                    if self._is_idle:  # so that its own checks can use the thread
                        self._dask_task.release_thread()
                    await subscription.wait_async(_POLL_SECONDS)
                nursery.cancel_scope.cancel()
        if self._is_superseded:
            return None
        return await trio.to_thread.run_sync(self._build_last_report)

    async def _check_base(self) -> None:
        with suppress(TravisError, OSError):  # the gate repeats it, and reports the error
            await baseline_step.check_base(self._store, self._task, self._worker)

    def relay_once(self) -> bool:
        """Apply the new commands and send the next report. Return whether to continue."""
        store = self._store
        while self._slot.commands:
            self._apply_command(self._slot.commands.popleft())
        if self._is_superseded or self._slot.seconds_since_contact > _SLOT_TIMEOUT_SECONDS:
            self._is_superseded = True
            return False
        liveness.reconcile_workers(store)
        worker = store.get(Worker, self._worker.id)
        has_exited = worker.status not in LIVE_WORKER_STATES and not worker.pid
        self._is_idle = has_exited or not (
            worker.in_turn or store.find_last(Dispatch, status="queued")
        )
        barriers = list(self._barrier_directory.iterdir())
        if self._reported_barriers is None:
            if has_exited:
                return False
            if report := self._report_builder.build_report(is_required=bool(barriers)):
                self._reported_barriers = barriers
                self._slot.send_report(report)
        if self._slot.seconds_since_contact > COORDINATOR_TIMEOUT_SECONDS:
            self._continue_without_coordinator(worker, barriers)
        return True

    def _apply_command(self, command: SlotCommand) -> None:
        match command:
            case UpdateRecords(records=records):
                replica.apply_records(self._store, self._worker, records)
            case Acknowledge(limits=limits):
                self._limits = limits
                replica.apply_limits(self._store, self._worker, limits)
                self._acknowledged_usage = self._report_builder.reported_usage
                self._release_barriers(self._reported_barriers or [])
                self._reported_barriers = None
            case StopWorker(is_superseded=is_superseded):
                self._is_superseded |= is_superseded
                transitions.stop_worker(self._store, self._worker.id)

    def _continue_without_coordinator(self, worker: Worker, barriers: list[Path]) -> None:
        """Let the worker continue within its share of each budget, if this machine is not lost."""
        store = self._store
        usage = store.get(Task, worker.task_id).spend
        unseen_usage = estimate_unseen_usage(
            usage, self._acknowledged_usage, self._limits.consumer_count
        )
        accounts = budgets.get_shared_accounts(store, worker.task_id)
        if not budgets.check_accounts(accounts, unseen_usage):
            if barriers and self._dask_task.is_cluster_member():
                self._release_barriers(barriers)
        elif worker.in_turn and worker.session_path is None:
            # An external agent has no barrier to wait at, so its limit has to end its turn.
            replica.charge_other_workers(store, self._limits, unseen_usage)

    def _release_barriers(self, barriers: list[Path]) -> None:
        for path in barriers:
            path.unlink(missing_ok=True)
        if barriers:
            self._store.notify_subscribers(self._worker.id)

    def _build_last_report(self) -> SlotReport:
        report = self._report_builder.build_report(is_required=True)
        assert report
        # Only the baseline gives a verdict here, when a check's program is not installed.
        verdict = verdicts.get_latest_verdict(self._store, self._task.id)
        problem = verdict.findings.reason if verdict else None
        return replace(report, machine_problem=problem, fallback_switch=self._find_switch())

    def _find_switch(self) -> FallbackSwitch | None:
        """Return the fallback to which the worker gave its task before it stopped, if any."""
        task = self._store.get(Task, self._task.id)
        if task.launch is None or task.launch == self._task.launch:
            return None
        reason = task.contributions[-1].end_reason if task.contributions else None
        agent_choice = AgentChoice(agent=task.launch.agent, choice=task.launch.choice)
        return FallbackSwitch(agent_choice, task.launch.fallbacks, reason or "")
