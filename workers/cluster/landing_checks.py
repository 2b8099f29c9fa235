"""Run the checks of a landing on the cluster that ran its tasks."""

from pathlib import Path

import trio
from msgspec.structs import replace

from travis.error_codes import ErrorCode
from travis.errors import TravisError, require, unwrap_exception_group
from travis.mailbox.records import LaunchConfig, Task, Worker
from travis.mailbox.store import Store
from travis.traaviis.verification.decision.experiments import CheckRun
from travis.workers.cluster import mirrors, seeds
from travis.workers.cluster.machine_pool import MachinePool
from travis.workers.cluster.messages import CheckJob, MirrorSpec
from travis.workers.gate.config import GateConfig
from travis.workers.tasks.views import get_effective_task
from travis.workers.transport.client import open_cluster_client


def run_checks_on_cluster(
    store: Store, task: Task, gate_config: GateConfig, commit: str
) -> list[CheckRun] | None:
    """Run `gate_config.checks` on `commit`, with the settings of `task`, one of those that land.

    Return None if the cluster cannot, since it may have been shut down after the run.
    """
    worker = store.find_last(Worker, task_id=get_effective_task(store, task).id)
    launch = task.launch
    assert worker and launch
    mirror = mirrors.build_mirror_spec(store, task.run_id, launch)
    seed = seeds.read_seed(store, worker.id, mirror)
    definition = replace(
        seed.task.definition,
        checks=list(gate_config.checks),
        check_seconds=gate_config.timeout_seconds,
        reviewer=None,
    )
    seed = replace(seed, task=replace(seed.task, definition=definition))
    job = CheckJob(seed=seed, commits=seeds.list_task_commits(seed.task, commit), commit=commit)
    try:
        return trio.run(_run_job, store, launch, mirror, job, gate_config)
    except* TravisError as error_group:
        gate_config.report_progress(f"{unwrap_exception_group(error_group)} Running them here.")
    return None


async def _run_job(
    store: Store, launch: LaunchConfig, mirror: MirrorSpec, job: CheckJob, gate_config: GateConfig
) -> list[CheckRun]:
    async with open_cluster_client(str(launch.scheduler)) as client:
        message = f"No machine is connected to {client.address}."
        require(client.thread_counts, ErrorCode.MACHINE_FAILED, message)
        pool = MachinePool(store, client, Path(launch.repository), mirror)
        machine, result = await pool.run_check_job(job)
        gate_config.report_progress(f"They ran on {machine.name}.")
        return result.check_runs
