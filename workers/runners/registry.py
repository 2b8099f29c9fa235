"""Map each worker type to the module that implements it."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from travis.callbacks import ignore
from travis.mailbox.records import Budget, LaunchConfig, Task
from travis.settings import Project, load_project
from travis.workers.config import get_orchestration_settings
from travis.workers.tasks.agent_types import get_worker_type
lazy from travis.workers.runners import builtin_agent, builtin_route, eval_job, pack_job
lazy from travis.workers.runners.base import Runner
lazy from travis.workers.runners.context import WorkerContext
lazy from travis.workers.runners.external import acp, cli

# Raises if a launch cannot work. It is called before anything is created.
type LaunchValidator = Callable[[LaunchConfig, Project, Budget, Callable[[str], object]], None]
# Returns a context manager for the runner of one worker process.
type RunnerOpener = Callable[[WorkerContext], AbstractContextManager[Runner]]


class _WorkerType(NamedTuple):
    """Getters, so that a process imports only the module that it calls."""

    get_validator: Callable[[], LaunchValidator]
    get_opener: Callable[[], RunnerOpener]


def _look_up_worker_type(name: str) -> _WorkerType:
    # In a function, because mypy cannot infer these types at the top level of this module.
    worker_types = {
        "travis": _WorkerType(
            lambda: builtin_route.validate_launch, lambda: builtin_agent.open_runner
        ),
        "acp": _WorkerType(lambda: acp.validate_launch, lambda: acp.open_runner),
        "command": _WorkerType(lambda: cli.validate_launch, lambda: cli.open_runner),
        "eval": _WorkerType(lambda: eval_job.validate_launch, lambda: eval_job.open_runner),
        "pack": _WorkerType(lambda: pack_job.validate_launch, lambda: pack_job.open_runner),
    }
    return worker_types[name]


def load_runner_opener(worker_type: str) -> RunnerOpener:
    return _look_up_worker_type(worker_type).get_opener()


def validate_launch(
    launch: LaunchConfig, project: Project, budget: Budget, warn: Callable[[str], object]
) -> None:
    if launch.scheduler:  # each machine has its own keys and agents, and checks them itself
        return
    worker_type = get_worker_type(launch.agent, get_orchestration_settings(project))
    _look_up_worker_type(worker_type).get_validator()(launch, project, budget, warn)


def validate_task_launches(tasks: Iterable[Task], budget: Budget | None = None) -> None:
    """Raise unless this process can start the workers of `tasks` and enforce `budget`.

    A missing key that is found here changes nothing. Found by a new worker, it fails the task.
    """
    for launch in {repr(task.launch): task.launch for task in tasks if task.launch}.values():
        project = load_project(Path(launch.repository), launch.approve)
        validate_launch(launch, project, budget or Budget(), ignore)
