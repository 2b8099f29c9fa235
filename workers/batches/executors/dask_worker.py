"""The code that runs on a Dask worker. It receives content ids, and requests missing entries."""

import os
import time
from functools import cache, partial
from pathlib import Path

import msgspec

from travis.errors import TravisError, unwrap_exception_group
from travis.files import LockBusyError
from travis.mailbox.budget import estimate_unseen_usage, is_over_budget
from travis.mailbox.records import Budget, BudgetUsage
from travis.paths import ensure_private_directory, get_agent_directory
from travis.traaviis.batches.spec import Candidate, EpisodeSettings
from travis.traaviis.batches.task_store import TaskStore
from travis.traaviis.sessions import EpisodeOptions
from travis.traaviis.storage.archives import extract_archive
from travis.traaviis.storage.temp_directories import create_temporary_directory
from travis.traaviis.tasks import Task
from travis.workers.batches.episode_runner import (
    EpisodeOutcome,
    PreparedAgent,
    make_error_result,
    prepare_candidate_agents,
    run_candidate_episode,
)
from travis.workers.transport.machine import DaskTask, get_upload_path

# After this long without an update, an episode keeps to its share of the remaining budget.
_MAX_UPDATE_AGE_SECONDS = 5


class BatchUsage(msgspec.Struct, frozen=True):
    """What the rest of a batch has used, from the point of view of one episode."""

    other_usage: BudgetUsage
    running_count: int


class DaskJob(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    candidate: Candidate
    settings: EpisodeSettings
    budget: Budget
    batch_usage: BatchUsage
    task_id: str
    snapshot_id: str
    files: dict[str, str]  # file id by the command argument that names the file


class EpisodeMeter:
    """Compares a running episode's usage, plus the rest of the batch's, with the budget."""

    def __init__(self, budget: Budget, batch_usage: BatchUsage) -> None:
        self.spend = BudgetUsage()
        self._budget = budget
        self.update_batch_usage(batch_usage)

    def update_batch_usage(self, batch_usage: BatchUsage) -> None:
        self._last_update = (time.monotonic(), batch_usage, self.spend)

    def update_and_check_budget(self, spend: BudgetUsage) -> bool:
        self.spend = spend
        update_time, batch_usage, reported_spend = self._last_update
        total_usage = spend + batch_usage.other_usage
        if time.monotonic() - update_time > _MAX_UPDATE_AGE_SECONDS:
            total_usage += estimate_unseen_usage(spend, reported_spend, batch_usage.running_count)
        return is_over_budget(self._budget, total_usage)


_meters_by_job_id: dict[str, EpisodeMeter] = {}


def exchange_usage(data: bytes) -> bytes:
    """Take a `BatchUsage` for each job id, and return the usage of those that run here."""
    spends = {}
    for job_id, batch_usage in msgspec.msgpack.decode(data, type=dict[str, BatchUsage]).items():
        if meter := _meters_by_job_id.get(job_id):
            meter.update_batch_usage(batch_usage)
            spends[job_id] = meter.spend
    return msgspec.msgpack.encode(spends)


@cache
def _open_task_store(directory: Path) -> TaskStore:
    return TaskStore(ensure_private_directory(directory))


def get_local_task_store() -> TaskStore:
    return _open_task_store(get_agent_directory() / "trvs-shelf")


def install_entry(entry_id: str, upload_id: str) -> None:
    upload_path = get_upload_path(upload_id)
    try:
        get_local_task_store().add_entry(entry_id, partial(extract_archive, upload_path))
    finally:
        upload_path.unlink(missing_ok=True)


def run_job(data: bytes) -> bytes:
    dask_task, job = DaskTask(), msgspec.msgpack.decode(data, type=DaskJob)
    try:
        if missing_ids := [
            entry_id
            for entry_id in (job.snapshot_id, job.task_id, *job.files.values())
            if not get_local_task_store().get_entry_path(entry_id).exists()
        ]:
            return dask_task.encode_missing_ids(missing_ids)
        outcome = dask_task.run_until_cancelled(partial(_run_job_episode, job))
    except* (TravisError, OSError, LockBusyError) as error_group:
        outcome = EpisodeOutcome(make_error_result(unwrap_exception_group(error_group)))
    if outcome is None:
        dask_task.reschedule()
    return dask_task.encode_result(outcome)


async def _run_job_episode(job: DaskJob) -> EpisodeOutcome:
    task = get_local_task_store().load_task(job.task_id)
    with create_temporary_directory("homes") as homes_directory:
        prepared_agents = prepare_candidate_agents(
            job.candidate, job.settings, EpisodeOptions(), homes_directory
        )
        prepared_agents = [
            _remap_file_arguments(prepared_agent, job, task) for prepared_agent in prepared_agents
        ]
        meter = _meters_by_job_id[job.id] = EpisodeMeter(job.budget, job.batch_usage)
        try:
            return await run_candidate_episode(task, prepared_agents, meter.update_and_check_budget)
        finally:
            _meters_by_job_id.pop(job.id, None)


def _remap_file_arguments(prepared_agent: PreparedAgent, job: DaskJob, task: Task) -> PreparedAgent:
    local_paths = {
        arg: str(get_local_task_store().get_entry_path(entry_id) / os.path.basename(arg))
        for arg, entry_id in job.files.items()
    }
    program, *args = prepared_agent.argv
    # As in a local run, an argument that names a file of the subject refers to that file.
    args = [
        arg if os.path.normpath(arg) in task.subject.digests else local_paths.get(arg, arg)
        for arg in args
    ]
    return prepared_agent._replace(argv=[local_paths.get(program, program), *args])
