"""The executor that runs episodes on a Dask cluster. It shares no disk and sends no secret."""

import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import IO

import msgspec
import trio
from msgspec.structs import replace

from travis.error_codes import ErrorCode
from travis.errors import TravisError, unwrap_exception_group
from travis.mailbox.records import Budget, BudgetUsage
from travis.traaviis.batches.classification import build_episode_result
from travis.traaviis.batches.episode_archives import load_episode_archive
from travis.traaviis.batches.result_store import EpisodeResult
from travis.traaviis.batches.spec import BatchSpec
from travis.traaviis.batches.task_store import TaskStore
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage.archives import write_directory_tar
from travis.traaviis.storage.content_ids import digest_json
from travis.traaviis.storage.file_hashing import hash_file, read_chunks
from travis.traaviis.storage.file_trees import get_portable_mode, walk_files, write_file
from travis.traaviis.tasks import Task
from travis.workers.batches.budget import EpisodeUsage
from travis.workers.batches.episode_runner import EpisodeOutcome, make_error_result
from travis.workers.batches.executors import dask_worker
from travis.workers.batches.executors.base import LogCallback
from travis.workers.batches.executors.dask_worker import BatchUsage, DaskJob
from travis.workers.batches.fingerprint import iter_file_arguments
from travis.workers.transport.client import ClusterClient, MachineError, open_cluster_client
from travis.workers.transport.machine import Machine

_POLL_SECONDS = 0.25
_USAGE_TIMEOUT_SECONDS = 2
_FAILED_WORKER_COOLDOWN_SECONDS = 60
_REFUSAL_CODES: dict[str, RefusalCode] = {
    ErrorCode.CLUSTER_UNAVAILABLE: RefusalCode.CLUSTER_UNAVAILABLE,
    ErrorCode.CLUSTER_UNREACHABLE: RefusalCode.CLUSTER_UNREACHABLE,
}


class _RunningJob(msgspec.Struct):
    usage: EpisodeUsage
    spend_by_address: dict[str, BudgetUsage] = {}  # several, if a machine was lost


class _DaskExecutor:
    def __init__(
        self, client: ClusterClient, batch_spec: BatchSpec, task_store: TaskStore, log: LogCallback
    ) -> None:
        self._client = client
        self._batch_spec = batch_spec
        self._task_store = task_store
        self._log = log
        self._candidates = {
            candidate.candidate_key: candidate for candidate in batch_spec.candidates
        }
        self._file_ids_by_candidate = {
            key: {
                arg: self._store_file(arg)
                for agent_spec in candidate.agent_specs
                for arg in iter_file_arguments(agent_spec.argv)
            }
            for key, candidate in self._candidates.items()
        }
        self._running_jobs: dict[str, _RunningJob] = {}
        self._failure_times: dict[tuple[str, str], float] = {}  # by (candidate key, worker address)
        self.capacity_limiter = trio.CapacityLimiter(1)

    def _store_file(self, path: str) -> str:
        name, mode = os.path.basename(path), get_portable_mode(os.stat(path))
        file_id = digest_json([name, mode, hash_file(path)]).replace("sha256:", "file-")
        self._task_store.add_entry(
            file_id,
            lambda directory: write_file(
                directory / name, read_chunks(os.path.realpath(path)), mode
            ),
        )
        return file_id

    async def watch_cluster(self) -> None:
        """Update `capacity_limiter` to the cluster's thread count as workers join and leave."""
        client, logged_messages = self._client, set[str]()
        while True:
            problems = list(client.version_problems.values())
            if problems and len(problems) == len(client.thread_counts):
                raise Refusal(RefusalCode.CLUSTER_VERSION, " ".join(problems))
            messages = {f"Passed over a machine: {problem}" for problem in problems}
            if not client.thread_counts:
                messages.add(f"No worker is connected to {client.address}. Waiting for one.")
            for message in messages - logged_messages:
                self._log(message)
            logged_messages = messages
            thread_count = sum(client.thread_counts[address] for address in client.machines)
            self.capacity_limiter.total_tokens = max(
                min(thread_count, self._batch_spec.jobs or thread_count), 1
            )
            if self._batch_spec.budget != Budget():
                await self._exchange_usage()
            await trio.sleep(_POLL_SECONDS)

    async def _exchange_usage(self) -> None:
        """Collect each running episode's usage, and tell it that of the rest of the batch."""
        data = msgspec.msgpack.encode(
            {job_id: _get_batch_usage(job.usage) for job_id, job in self._running_jobs.items()}
        )

        async def exchange_with_machine(address: str) -> None:
            with trio.move_on_after(_USAGE_TIMEOUT_SECONDS), suppress(MachineError):
                reply = await self._client.call(address, dask_worker.exchange_usage, data)
                spends = msgspec.msgpack.decode(reply, type=dict[str, BudgetUsage])
                for job_id in spends.keys() & self._running_jobs:
                    job = self._running_jobs[job_id]
                    job.spend_by_address[address] = spends[job_id]
                    job.usage.spend = sum(job.spend_by_address.values(), BudgetUsage())

        async with trio.open_nursery() as nursery:
            for address in self._client.machines:
                nursery.start_soon(exchange_with_machine, address)

    def validate_task(self, task: Task) -> None:
        """Do nothing: only the machine that runs `task` can check its own sandbox."""

    async def run_episode(
        self, candidate_key: str, task: Task, usage: EpisodeUsage
    ) -> EpisodeOutcome:
        job = DaskJob(
            id=os.urandom(12).hex(),
            candidate=self._candidates[candidate_key],
            settings=self._batch_spec.settings,
            budget=self._batch_spec.budget,
            batch_usage=_get_batch_usage(usage),
            task_id=task.id,
            snapshot_id=task.snapshot["snapshot_id"],
            files=self._file_ids_by_candidate[candidate_key],
        )
        running_job = self._running_jobs[job.id] = _RunningJob(usage)
        select_addresses = partial(self._list_healthy_workers, candidate_key)
        try:
            reply = await self._client.run_job(
                dask_worker.run_job, job, select_addresses, self._send_entry
            )
            outcome = msgspec.msgpack.decode(reply.result, type=EpisodeOutcome)
        except (MachineError, msgspec.DecodeError) as error:
            outcome = EpisodeOutcome(make_error_result(error))
        else:
            running_job.spend_by_address.pop(reply.machine.address, None)
            outcome = await trio.to_thread.run_sync(verify_remote_outcome, outcome, task)
            if outcome.result.blame == "machine":
                self._failure_times[candidate_key, reply.machine.address] = trio.current_time()
        finally:
            del self._running_jobs[job.id]
        # What the episode used on a machine that was lost has been paid for too.
        spend = sum(running_job.spend_by_address.values(), outcome.result.spend)
        return replace(outcome, result=replace(outcome.result, spend=spend))

    def _list_healthy_workers(self, candidate_key: str) -> list[str]:
        """Return the workers with no recent failure for `candidate_key`, or else all of them.

        A misconfigured worker fails immediately and is always idle, so it would get every job.
        """
        cutoff_time = trio.current_time() - _FAILED_WORKER_COOLDOWN_SECONDS
        return [
            address
            for address in self._client.machines
            if self._failure_times.get((candidate_key, address), cutoff_time) <= cutoff_time
        ] or list(self._client.machines)

    async def _send_entry(self, machine: Machine, entry_id: str) -> None:
        with tempfile.TemporaryFile() as archive:
            await trio.to_thread.run_sync(self._write_entry_archive, entry_id, archive)
            upload_id = await self._client.upload_file(machine.address, archive)
        await self._client.call(machine.address, dask_worker.install_entry, entry_id, upload_id)

    def _write_entry_archive(self, entry_id: str, archive: IO[bytes]) -> None:
        entry_directory = self._task_store.get_entry_path(entry_id)
        modes = {
            path: int(get_portable_mode(stat_result), 8)
            for path, stat_result in walk_files(entry_directory).items()
        }
        write_directory_tar(entry_directory, modes, archive)
        archive.seek(0)


def _get_batch_usage(usage: EpisodeUsage) -> BatchUsage:
    return BatchUsage(usage.get_other_usage(), len(usage.batch_budget.running_episodes))


def verify_remote_outcome(outcome: EpisodeOutcome, task: Task) -> EpisodeOutcome:
    """Recompute the result from `outcome.archive`. Cost and duration are not verified."""
    reported_result = outcome.result
    try:
        if outcome.archive is None:
            if (
                reported_result.reward is not None
                or reported_result.solved
                or reported_result.saved
                or reported_result.status == "ok"
            ):
                message = f"The Dask worker scored {task.id} but sent no episode archive."
                raise Refusal(RefusalCode.EPISODE_UNAVAILABLE, message)
            return outcome
        episode = load_episode_archive(outcome.archive, task, str(reported_result.episode_id))
    except Refusal as error:
        reason = f"[{error.code}] The result from a Dask worker failed verification."
        return EpisodeOutcome(
            EpisodeResult(
                status="error", reason=reason, blame="machine", spend=reported_result.spend
            )
        )
    result = replace(
        build_episode_result(episode),
        spend=reported_result.spend,
        unmetered=reported_result.unmetered,
        winner=reported_result.winner,
    )
    return EpisodeOutcome(result, episode.receipt, outcome.archive)


@asynccontextmanager
async def open_dask_executor(
    batch_spec: BatchSpec, task_store: TaskStore, log: LogCallback
) -> AsyncIterator[_DaskExecutor]:
    try:
        async with (
            open_cluster_client(str(batch_spec.scheduler)) as client,
            trio.open_nursery() as nursery,
        ):
            executor = _DaskExecutor(client, batch_spec, task_store, log)
            nursery.start_soon(executor.watch_cluster)
            yield executor
            nursery.cancel_scope.cancel()
    except (TravisError, ExceptionGroup) as error:
        cause = unwrap_exception_group(error)
        if isinstance(cause, TravisError) and cause.code in _REFUSAL_CODES:
            raise Refusal(_REFUSAL_CODES[cause.code], cause.message) from None
        raise
