"""The protocol that every executor implements."""

from collections.abc import Callable
from typing import Protocol

import trio

from travis.traaviis.tasks import Task
from travis.workers.batches.budget import EpisodeUsage
from travis.workers.batches.episode_runner import EpisodeOutcome

LogCallback = Callable[[str], object]


class Executor(Protocol):
    capacity_limiter: trio.CapacityLimiter  # one token for each episode that can run at once

    def validate_task(self, task: Task) -> None:
        """Raise, before the batch starts, if `task` cannot run with the batch's settings."""

    async def run_episode(
        self, candidate_key: str, task: Task, usage: EpisodeUsage
    ) -> EpisodeOutcome: ...
