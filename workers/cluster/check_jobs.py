"""The Dask tasks that run checks outside the worker: the gate, and the checks of a landing."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import msgspec
import trio
from msgspec.structs import replace

from travis.callbacks import ignore
from travis.errors import TravisError, unwrap_exception_group
from travis.files import LockBusyError, remove_tree
from travis.mailbox.async_store import AsyncStore
from travis.mailbox.budget import get_usage_difference
from travis.mailbox.records import Task, Worker
from travis.mailbox.store import Store
from travis.workers.cluster import mirrors, replica
from travis.workers.cluster.messages import CheckJob, CheckJobResult
from travis.workers.cluster.requirements import require_capabilities
from travis.workers.conductor import judge_step
from travis.workers.gate.check_runner import run_checks
from travis.workers.gate.config import build_gate_config
from travis.workers.gate.variants import clear_snapshot_cache
from travis.workers.tasks.activity_log import ActivityReader
from travis.workers.transport.machine import DaskTask


def run_check_job(data: bytes) -> bytes:
    dask_task, job = DaskTask(), msgspec.msgpack.decode(data, type=CheckJob)
    seed = job.seed
    revisions = [mirrors.get_run_ref(seed.run.id), *job.commits]
    if missing_revisions := mirrors.find_missing_revisions(seed.mirror_name, revisions):
        return dask_task.encode_missing_ids(missing_revisions)
    with ExitStack() as stack:
        stack.callback(clear_snapshot_cache)
        try:
            store = stack.enter_context(replica.open_replica(f"{seed.worker.id}-checks", seed))
            task, worker = store.get(Task, seed.task.id), store.get(Worker, seed.worker.id)
            require_capabilities(store, task, worker.launch, for_gate=True)
        except (TravisError, OSError, LockBusyError) as error:
            return dask_task.encode_result(CheckJobResult(problem=str(error)))
        for verdict in job.verdicts:
            store.add(verdict)
        activity_reader = ActivityReader(store, task.id, tail_bytes=0)
        result = _run_to_result(dask_task, partial(_run_checks, store, job, task, worker))
        usage = get_usage_difference(store.get(Task, task.id).spend, task.spend)
        activity = activity_reader.read_new_entries()
        return dask_task.encode_result(replace(result, activity=activity, usage=usage))


def _run_to_result(
    dask_task: DaskTask, function: Callable[[], Awaitable[CheckJobResult]]
) -> CheckJobResult:
    try:
        result = dask_task.run_until_cancelled(function)
    except* (TravisError, OSError) as error_group:
        result = CheckJobResult(problem=str(unwrap_exception_group(error_group)))
    return result or dask_task.reschedule()


async def _run_checks(store: Store, job: CheckJob, task: Task, worker: Worker) -> CheckJobResult:
    if job.packet:
        if not Path(worker.workspace).exists():  # the worker ran on another machine
            worker = replace(worker, workspace=worker.launch.repository)
        return CheckJobResult(findings=await judge_step.run_gate(store, task, worker, job.packet))
    gate_config = await AsyncStore(store).run(
        build_gate_config, [task], worker.launch, f"{task.id}-land", task.run_id, ignore
    )
    try:
        return CheckJobResult(check_runs=await run_checks(gate_config, job.commit))
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(remove_tree, gate_config.scratch_directory)
