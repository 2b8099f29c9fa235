"""The executor that runs episodes on this machine, in this process or in a process pool."""

import os
from pathlib import Path

import trio

from travis.mailbox.records import Budget
from travis.traaviis.batches.spec import BatchSpec
from travis.traaviis.kernel import get_profile
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.tasks import Task
from travis.workers.batches.budget import EpisodeUsage
from travis.workers.batches.episode_runner import (
    EpisodeOutcome,
    PreparedAgent,
    make_error_result,
    run_candidate_episode,
)
from travis.workers.batches.executors.process_pool import PoolJob, PoolProcess, run_pool_process

# Longer episodes mostly wait for their agent, so a process pool would only use more memory.
_SHORT_EPISODE_SECONDS = 2
MIN_EPISODES_FOR_PROCESS_POOL = 100


def get_cpu_count() -> int:
    return os.process_cpu_count() or 1


class LocalExecutor:
    def __init__(
        self,
        batch_spec: BatchSpec,
        output_directory: Path,
        agents_by_candidate: dict[str, list[PreparedAgent]],
        nursery: trio.Nursery,
    ) -> None:
        self.capacity_limiter = trio.CapacityLimiter(batch_spec.jobs or get_cpu_count())
        self._batch_spec = batch_spec
        self._output_directory = output_directory
        self._agents_by_candidate = agents_by_candidate
        self._nursery = nursery
        self._idle_processes: list[PoolProcess] = []
        self._episode_count = 0
        self._is_pool_started = False

    def validate_task(self, task: Task) -> None:
        self._episode_count += len(self._agents_by_candidate) * self._batch_spec.repeat
        for prepared_agent in [*agents for agents in self._agents_by_candidate.values()]:
            try:
                get_profile(task).validate_task(task, prepared_agent.options)
            except Refusal as error:
                # A malformed task gets an error result, and the other tasks still run.
                if error.code == RefusalCode.SANDBOX_UNAVAILABLE:
                    raise

    async def run_episode(
        self, candidate_key: str, task: Task, usage: EpisodeUsage
    ) -> EpisodeOutcome:
        if self._idle_processes:
            pool_process = self._idle_processes.pop()
            try:
                outcome = await pool_process.run_job(PoolJob(candidate_key, task.id))
            except trio.BrokenResourceError as error:
                message = f"The pool process that ran the episode failed: {error}."
                return EpisodeOutcome(make_error_result(OSError(message)))
            self._idle_processes.append(pool_process)
            return outcome
        # A budget needs each episode's usage as it accrues, which a pool process does not send.
        if self._batch_spec.budget != Budget():
            return await run_candidate_episode(
                task, self._agents_by_candidate[candidate_key], usage.update_and_check_budget
            )
        outcome = await run_candidate_episode(task, self._agents_by_candidate[candidate_key])
        is_short = outcome.result.spend.seconds < _SHORT_EPISODE_SECONDS
        if (
            is_short
            and self._episode_count >= MIN_EPISODES_FOR_PROCESS_POOL
            and not self._is_pool_started
        ):
            self._is_pool_started = True
            for _ in range(min(int(self.capacity_limiter.total_tokens), get_cpu_count()) - 1):
                self._nursery.start_soon(
                    run_pool_process, self._batch_spec, self._output_directory, self._idle_processes
                )
        return outcome
