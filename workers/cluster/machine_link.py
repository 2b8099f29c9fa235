"""The coordinator's exchange with one machine: commands go out, and reports come back."""

from collections.abc import Callable
from contextlib import suppress

import msgspec
import trio

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.async_store import AsyncStore
from travis.mailbox.records import GateFindings, Placement, Task, Worker
from travis.mailbox.states import LIVE_WORKER_STATES
from travis.mailbox.store import NOT_NULL, Store
from travis.workers.cluster import report_writer, seeds, slots
from travis.workers.cluster.machine_pool import MachinePool
from travis.workers.cluster.messages import (
    Acknowledge,
    SlotCommand,
    SlotReport,
    SlotStatus,
    StopWorker,
)
from travis.workers.tasks import verdicts
from travis.workers.tasks.views import get_disk_warning
from travis.workers.transport.client import MachineError, MachineUnreachableError
from travis.workers.transport.machine import Machine

_EXCHANGE_TIMEOUT_SECONDS = 2.0
_RETRY_SECONDS = 1


class MachineLink:
    """The synchronous methods query the store, and run in a thread.

    The link keeps nothing that a new conductor needs: a machine repeats its status and its reports
    until the store has them.
    """

    def __init__(
        self,
        store: Store,
        pool: MachinePool,
        machine: Machine,
        claim_slot: Callable[[str], str | None],
    ) -> None:
        """`claim_slot` returns the id of the worker for which a slot was submitted, if any."""
        self.cancel_scope = trio.CancelScope()
        self._store = store
        self._pool = pool
        self._machine = machine
        self._claim_slot = claim_slot
        self._run_id = pool.mirror.run_id
        self._outbox: list[SlotCommand] = []
        self._outbox_event = trio.Event()
        self._listed_slots: set[str] | None = None  # as of the previous exchange
        self._started_slots: set[str] = set()
        self._sent_commits: set[str] = set()
        self._rejected_slots: set[str] = set()  # for which this machine was passed over

    def send_command(self, command: SlotCommand) -> None:
        self._outbox.append(command)
        self._outbox_event.set()

    async def run(self) -> None:
        with self.cancel_scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._interrupt_exchanges)
                timeout_seconds = 0.0
                while True:
                    try:
                        await self._exchange_once(nursery, timeout_seconds)
                    except TravisError as error:  # the machine or the store may recover
                        if error.code == ErrorCode.CLUSTER_UNREACHABLE:
                            raise
                        await trio.sleep(_RETRY_SECONDS)
                    timeout_seconds = _EXCHANGE_TIMEOUT_SECONDS

    async def _interrupt_exchanges(self) -> None:
        client, address = self._pool.client, self._machine.address
        while True:
            await self._outbox_event.wait()
            self._outbox_event = trio.Event()
            with suppress(MachineError):
                await client.call(address, slots.interrupt_exchange, self._run_id)

    async def _exchange_once(self, nursery: trio.Nursery, timeout_seconds: float) -> None:
        commands = self._outbox.copy()
        reply = await self._pool.client.call(
            self._machine.address,
            slots.exchange_messages,
            self._run_id,
            msgspec.msgpack.encode(commands),
            timeout_seconds,
        )
        del self._outbox[: len(commands)]
        statuses = msgspec.msgpack.decode(reply, type=list[SlotStatus])
        claimed_slots = {
            status.slot: worker_id
            for status in statuses
            if not status.is_started and (worker_id := self._claim_slot(status.slot))
        }
        replies, unstarted_workers = await trio.to_thread.run_sync(
            self._handle_statuses, statuses, claimed_slots
        )
        self._outbox += replies
        for worker in unstarted_workers:
            if str(worker.slot) not in self._started_slots:
                self._started_slots.add(str(worker.slot))
                nursery.start_soon(self._start_worker, worker)

    def _handle_statuses(
        self, statuses: list[SlotStatus], claimed_slots: dict[str, str]
    ) -> tuple[list[SlotCommand], list[Worker]]:
        """Return the commands that answer `statuses`, and the workers whose slot awaits a start."""
        store, machine = self._store, self._machine
        for slot, worker_id in claimed_slots.items():
            self._assign_slot(worker_id, slot)
        listed_slots = {status.slot for status in statuses}
        workers = self._find_workers(listed_slots)
        commands, unstarted_workers, reported_workers = list[SlotCommand](), [], []
        for status in statuses:
            worker = workers.pop(status.slot, None)
            is_stopped = worker is not None and worker.status not in LIVE_WORKER_STATES
            if worker is None or (is_stopped and not status.is_started):
                commands.append(StopWorker(slot=status.slot, is_superseded=True))
                continue
            if not status.is_started:
                unstarted_workers.append(worker)
            elif is_stopped:
                commands.append(StopWorker(slot=status.slot))
            if status.report and self._store_report(worker, status.report):
                reported_workers.append((worker, status.report.sequence))
        for slot, worker in workers.items():  # these slots have ended
            report_writer.restore_uncommitted_work(store, worker)
            problem = f"The worker on {machine.name} has ended."
            report_writer.release_slot(
                store, worker, None if slot in self._rejected_slots else problem
            )
        self._listed_slots = listed_slots
        run_usage = seeds.RunUsage(store, self._run_id) if reported_workers else None
        for worker, sequence in reported_workers:
            assert run_usage
            limits = run_usage.get_limits(worker.task_id)
            commands.append(Acknowledge(slot=str(worker.slot), sequence=sequence, limits=limits))
        return commands, unstarted_workers

    def _find_workers(self, listed_slots: set[str]) -> dict[str, Worker]:
        """Return, by slot, the workers that the store places on this machine."""
        earlier_slots = self._listed_slots
        slot_filter = NOT_NULL if earlier_slots is None else tuple(listed_slots | earlier_slots)
        return {
            str(worker.slot): worker
            for worker in self._store.find(Worker, slot=slot_filter)
            if worker.run_id == self._run_id
            and worker.placement
            and worker.placement.address == self._machine.address
        }

    def _assign_slot(self, worker_id: str, slot: str) -> None:
        with self._store.write_transaction():
            worker = self._store.get(Worker, worker_id)
            if worker.status == "starting" and worker.slot is None:
                placement = Placement(machine=self._machine.name, address=self._machine.address)
                self._store.update(worker, slot=slot, placement=placement)

    def _store_report(self, worker: Worker, report: SlotReport) -> bool:
        """Return whether `report` is stored. An invalid report ends its slot."""
        store, name = self._store, self._machine.name
        try:
            report_writer.store_report(store, worker, report)
        except (TravisError, OSError) as error:
            is_store_busy = getattr(error, "code", None) == ErrorCode.STORE_UNAVAILABLE
            if not (is_store_busy or get_disk_warning(store)):
                problem = f"A report from {name} cannot be stored: {error}"
                report_writer.release_slot(store, worker, problem)
            return False
        if report.attributes:
            self._pool.mark_usable(self._machine)
        if report.machine_problem:
            self._exclude_machine(worker, report.machine_problem)
        return True

    def _exclude_machine(self, worker: Worker, problem: str) -> None:
        if worker.slot and worker.slot not in self._rejected_slots:
            self._rejected_slots.add(worker.slot)
            task = self._store.get(Task, worker.task_id)
            self._pool.exclude_machine(self._machine, task, problem, for_gate=False)

    async def _start_worker(self, worker: Worker) -> None:
        pool, machine, store = self._pool, self._machine, AsyncStore(self._store)
        try:
            command = await store.run(
                seeds.build_start_command, str(worker.slot), worker.id, pool.mirror
            )
            commits = await trio.to_thread.run_sync(seeds.list_start_commits, command)
            async with pool.client.get_upload_lock(machine):
                if not self._sent_commits.issuperset(commits):
                    await pool.send_commits(machine, worker.task_id, commits)
                    self._sent_commits.update(commits)
        except MachineUnreachableError:  # the next exchange starts it again
            self._started_slots.discard(str(worker.slot))
        except MachineError as error:
            await trio.to_thread.run_sync(self._exclude_machine, worker, error.message)
            self.send_command(StopWorker(slot=str(worker.slot), is_superseded=True))
        except (TravisError, OSError) as error:
            findings = GateFindings(status="failed", reason=str(error))
            await store.run(verdicts.finalize_task, worker.task_id, findings)
        else:
            self.send_command(command)
