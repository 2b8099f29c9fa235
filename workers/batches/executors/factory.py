"""Open the local or the Dask executor, according to the batch's `scheduler`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from travis.traaviis.batches.spec import BatchSpec
from travis.traaviis.batches.task_store import TaskStore
from travis.traaviis.sessions import EpisodeOptions
from travis.traaviis.storage.temp_directories import create_temporary_directory
from travis.workers.batches.episode_runner import prepare_local_agents
from travis.workers.batches.executors.base import Executor, LogCallback
from travis.workers.batches.executors.local import LocalExecutor
lazy from travis.workers.batches.executors.dask_client import open_dask_executor


@asynccontextmanager
async def open_executor(
    batch_spec: BatchSpec, output_directory: Path, task_store: TaskStore, log: LogCallback
) -> AsyncIterator[Executor]:
    if batch_spec.scheduler:
        async with open_dask_executor(batch_spec, task_store, log) as dask_executor:
            yield dask_executor
        return
    with create_temporary_directory("homes") as homes_directory:
        agents_by_candidate = await trio.to_thread.run_sync(
            prepare_local_agents,
            batch_spec,
            output_directory,
            homes_directory,
            EpisodeOptions(report_progress=log),
        )
        async with trio.open_nursery() as nursery:
            yield LocalExecutor(batch_spec, output_directory, agents_by_candidate, nursery)
            nursery.cancel_scope.cancel()
