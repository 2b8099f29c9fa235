"""The conductor's connection to a cluster. It places `starting` workers, and runs the gate.

Dask decides where a task runs and when a machine is lost. The relay follows the store: it submits
a slot for each worker that needs one, and forwards new dispatches and messages to it.
"""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import trio
from msgspec.structs import replace

from travis.errors import TravisError, unwrap_exception_group
from travis.mailbox.async_store import AsyncStore
from travis.mailbox.records import (
    Delivery,
    Dispatch,
    GateFindings,
    LaunchConfig,
    Message,
    Run,
    Task,
    Worker,
)
from travis.mailbox.states import LIVE_WORKER_STATES
from travis.mailbox.store import NOT_NULL, Store
from travis.supervisor.tree import ChildContext
from travis.workers.cluster import mirrors, report_writer, seeds
from travis.workers.cluster.machine_link import MachineLink
from travis.workers.cluster.machine_pool import MachinePool, get_requirements_key
from travis.workers.cluster.messages import (
    SlotRequest,
    StopWorker,
    UpdateRecords,
)
from travis.workers.cluster.worker_host import host_worker
from travis.workers.tasks import activity_log, verdicts
from travis.workers.transport.client import SchedulerError, open_cluster_client

_POLL_SECONDS = 0.5
_PAUSE_SECONDS_PER_WORKER = 0.005
_RECONNECT_SECONDS = 2
# More would fill the conductor's threads, and delay the exchanges until their slots time out.
_MAX_STARTING_WORKERS = 50
# A run can end without reaching its stopped workers once the scheduler has been away this long.
_STOP_TIMEOUT_SECONDS = 60


class _Submission(NamedTuple):
    """A slot that Dask has not placed yet. Dropping `future` cancels it."""

    future: Any
    addresses: frozenset[str]


class _RunState(NamedTuple):
    unplaced_tasks: dict[str, Task]  # by worker id
    placed_workers: list[Worker]
    input_ids: dict[str, set[str]]  # each worker's queued dispatches and unread messages


class ClusterRelay:
    """The synchronous methods that query the store run in a thread."""

    def __init__(self, store: Store, run: Run, launch: LaunchConfig) -> None:
        self._store = store
        self._async_store = AsyncStore(store)
        self._run = run
        self._launch = launch
        self._pool: MachinePool | None = None
        self._links: dict[str, MachineLink] = {}  # by address
        self._submissions: dict[str, _Submission] = {}  # by worker id
        self._forwarded_ids = defaultdict[str, set[str]](set)  # by slot
        self._logged_messages: set[str] = set()
        self._worker_count = 0

    def count_free_slots(self, live_workers: list[Worker]) -> int:
        """Return how many more workers may start. With no machine one does, to wait or to fail."""
        workers = [worker for worker in live_workers if worker.run_id == self._run.id]
        capacity = max(self._pool.capacity if self._pool else 0, 1)
        starting_count = sum(worker.status == "starting" for worker in workers)
        return min(capacity - len(workers), _MAX_STARTING_WORKERS - starting_count)

    async def limit_poll_rate(self) -> None:
        """Pause between two reads of the run. Their cost grows with it, and so does this pause."""
        await trio.sleep(_PAUSE_SECONDS_PER_WORKER * self._worker_count)

    async def run(self, child_context: ChildContext) -> None:
        child_context.mark_ready()
        disconnect_time = trio.current_time()
        while True:
            try:
                await self._serve_connection()
            except* (TravisError, OSError) as error_group:
                text = f"{unwrap_exception_group(error_group)} Retrying."
            if self._pool:
                self._pool, disconnect_time = None, trio.current_time()
            with suppress(TravisError):
                await self._log_once(text)
                if trio.current_time() > disconnect_time + _STOP_TIMEOUT_SECONDS:
                    await trio.to_thread.run_sync(self._release_stopped_workers)
            await trio.sleep(_RECONNECT_SECONDS)

    async def _serve_connection(self) -> None:
        root = Path(self._launch.repository)
        async with open_cluster_client(str(self._launch.scheduler)) as client:
            mirror = await self._async_store.run(
                mirrors.build_mirror_spec, self._run.id, self._launch
            )
            self._pool = pool = MachinePool(self._store, client, root, mirror)
            for state in (self._links, self._submissions, self._forwarded_ids):
                state.clear()
            self._logged_messages.clear()
            with self._store.subscribe(self._run.id) as subscription:
                async with trio.open_nursery() as nursery:
                    while True:
                        await self._update_links(pool, nursery)
                        await self._follow_store(pool)
                        await self.limit_poll_rate()
                        await subscription.wait_async(_POLL_SECONDS)

    async def _update_links(self, pool: MachinePool, nursery: trio.Nursery) -> None:
        client = pool.client
        for address in self._links.keys() - client.machines:
            self._links.pop(address).cancel_scope.cancel()
        for address in client.machines.keys() - self._links:
            link = MachineLink(self._store, pool, client.machines[address], self._claim_slot)
            self._links[address] = link
            nursery.start_soon(link.run)
        for problem in list(client.version_problems.values()):
            await self._log_once(f"Passed over a machine: {problem}")
        if not client.thread_counts:
            await self._log_once(f"No machine is connected to {client.address}. Waiting for one.")

    async def _log_once(self, text: str) -> None:
        """Add `text`, which concerns the whole run, to the log of its first unfinished task."""
        if text not in self._logged_messages:
            self._logged_messages.add(text)
            tasks = await self._async_store.find(Task, run_id=self._run.id, verdict=None, limit=1)
            for task in tasks:
                activity_log.append_entry(self._store, task.id, "error", text)

    def _read_state(self) -> _RunState:
        store, run_id = self._store, self._run.id
        input_ids = defaultdict[str, set[str]](set)
        with store.read_transaction():
            for dispatch in store.find(Dispatch, run_id=run_id, status="queued"):
                input_ids[dispatch.worker_id].add(dispatch.id)
            placed_workers = store.find(Worker, run_id=run_id, slot=NOT_NULL)
            consumers = tuple(worker.id for worker in placed_workers)
            for row in store.find(
                Delivery, run_id=run_id, consumer=consumers, acknowledged_at=None
            ):
                input_ids[row.consumer].add(row.message_id)
            unplaced_tasks = {
                worker.id: store.get(Task, worker.task_id)
                for worker in store.find(Worker, run_id=run_id, status="starting", slot=None)
            }
        return _RunState(unplaced_tasks, placed_workers, input_ids)

    async def _follow_store(self, pool: MachinePool) -> None:
        state = await trio.to_thread.run_sync(self._read_state)
        self._worker_count = len(state.placed_workers) + len(state.unplaced_tasks)
        for worker_id in self._submissions.keys() - state.unplaced_tasks:
            del self._submissions[worker_id]
        for worker_id, task in state.unplaced_tasks.items():
            await self._submit_slot(pool, worker_id, task)
        for worker in state.placed_workers:
            assert worker.placement and worker.slot
            if worker.placement.address not in pool.client.thread_counts:
                problem = f"The machine {worker.placement.machine} was lost."
                await self._async_store.run(report_writer.release_slot, worker, problem)
            elif link := self._links.get(worker.placement.address):
                await self._forward_changes(link, worker, state.input_ids[worker.id])

    async def _submit_slot(self, pool: MachinePool, worker_id: str, task: Task) -> None:
        try:
            addresses = pool.select_addresses(get_requirements_key(task, for_gate=False))
        except TravisError as error:
            findings = GateFindings(status="failed", reason=error.message, base=task.base)
            await self._async_store.run(verdicts.finalize_task, task.id, findings)
            return
        submission = self._submissions.get(worker_id)
        is_current = submission and submission.addresses == addresses
        if addresses and not (submission and is_current and not submission.future.done()):
            request = SlotRequest(self._run.id)
            future = pool.client.submit_task(host_worker, request, workers=sorted(addresses))
            self._submissions[worker_id] = _Submission(future, addresses)

    def _claim_slot(self, slot: str) -> str | None:
        """Return the worker for which `slot` was submitted, and keep the slot running."""
        for worker_id, submission in self._submissions.items():
            if self._pool and submission.future.key == slot:
                self._pool.client.detach_task(submission.future)
                return worker_id
        return None

    async def _forward_changes(
        self, link: MachineLink, worker: Worker, input_ids: set[str]
    ) -> None:
        slot = str(worker.slot)
        forwarded_ids = self._forwarded_ids[slot]
        if worker.status not in LIVE_WORKER_STATES:
            if worker.id not in forwarded_ids:
                forwarded_ids.add(worker.id)
                link.send_command(StopWorker(slot=slot))
        elif worker.status != "starting" and input_ids - forwarded_ids:
            records = await self._async_store.run(seeds.read_task_records, worker)
            forwarded_ids |= input_ids
            link.send_command(UpdateRecords(slot=slot, records=records))

    def _release_stopped_workers(self) -> None:
        for worker in self._store.find(
            Worker, run_id=self._run.id, status="stopped", slot=NOT_NULL
        ):
            report_writer.release_slot(self._store, worker, None)

    async def run_gate(
        self, store: Store, task: Task, worker: Worker, packet: Message
    ) -> GateFindings:
        """Run the gate as a Dask task, on any machine that has the task's programs."""
        activity_log.append_entry(store, task.id, "status", "Sent the checks to the cluster.")
        while True:
            with suppress(SchedulerError):  # the relay connects again
                if pool := self._pool:
                    job = await self._async_store.run(
                        seeds.build_gate_job, worker.id, packet, pool.mirror
                    )
                    machine, result = await pool.run_check_job(job)
                    assert result.findings
                    return replace(result.findings, machine=machine.name)
            await trio.sleep(_POLL_SECONDS)
