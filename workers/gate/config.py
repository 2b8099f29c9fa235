"""The configuration for running the checks of one or more tasks."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec

from travis.callbacks import ignore
from travis.mailbox.records import LaunchConfig, Run, Task, Worker
from travis.mailbox.store import Store
from travis.redact import register_project_secrets
from travis.settings import load_project
from travis.supervisor.process_tags import add_owner_tag
from travis.supervisor.sandbox.workspace import SandboxLevel
from travis.workers.config import (
    OrchestrationSettings,
    get_orchestration_settings,
    get_sandbox_level,
)
from travis.workers.credentials import build_unattended_environment
from travis.workers.dependencies.config import InstallConfig, get_user_commit, is_install_enabled
from travis.workers.lifecycle.conductor_launcher import get_run_path_variable
from travis.workers.lifecycle.ports import build_port_variables
from travis.workers.paths import get_cache_path, get_scratch_path


def build_gate_config(
    store: Store,
    tasks: Sequence[Task],
    launch: LaunchConfig,
    scratch_name: str,
    owner_tag: str,
    report_progress: Callable[[str], object],
) -> GateConfig:
    """Return the configuration for the checks of `tasks`, in the directory `scratch_name`."""
    worker = store.find_last(Worker, task_id=tasks[0].id)
    project = load_project(Path(launch.repository), launch.approve)
    settings = get_orchestration_settings(project)
    sandbox_level = get_sandbox_level(launch, settings)
    is_installed = is_install_enabled(settings, sandbox_level, project.trusted)
    # `land` may run in a shell in which the project's environment is not active.
    env = os.environ | get_run_path_variable(store.get(Run, tasks[0].run_id))
    register_project_secrets(launch.repository)
    launches = [launch, *(task.launch for task in tasks)]
    env, withheld_names = build_unattended_environment(env, launches, settings)
    return GateConfig(
        repository=launch.repository,
        scratch_directory=get_scratch_path(store, scratch_name),
        cache_directory=get_cache_path(store, "baselines"),
        checkout_pool_directory=get_cache_path(store, "checkouts"),
        settings=settings,
        checks=list(dict.fromkeys(check for task in tasks for check in task.definition.checks)),
        timeout_seconds=max(task.definition.check_seconds for task in tasks),
        env=add_owner_tag(env, owner_tag) | build_port_variables(store, worker, for_gate=True),
        withheld_names=withheld_names,
        report_progress=report_progress,
        sandbox_level=sandbox_level,
        user_commit=get_user_commit(tasks[0], launch) if is_installed else None,
        hidden_paths=[
            str(store.socket_directory),
            launch.choice.get("dotenv", ""),
            *(launch.hidden_paths or ()),
        ],
    )


class GateConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The checks, and the directories, environment and sandbox in which they run."""

    repository: str
    scratch_directory: Path
    cache_directory: Path | None = None  # for baseline runs; None disables the cache
    checkout_pool_directory: Path | None = None  # None keeps checkouts in `scratch_directory`
    settings: OrchestrationSettings
    checks: Sequence[str]
    timeout_seconds: float
    env: Mapping[str, str]
    withheld_names: Sequence[str] = ()  # the credential variables that `env` lacks
    report_progress: Callable[[str], object] = ignore
    sandbox_level: SandboxLevel | None = None
    readable_paths: Sequence[str] = ()
    hidden_paths: Sequence[str] = ()
    user_commit: str | None = None  # see `InstallConfig`; None installs no dependencies
    can_mount_dependencies: bool = True  # False if another sandbox is to use the checkout

    def get_install_config(self) -> InstallConfig | None:
        if self.user_commit is None:
            return None
        return InstallConfig(
            self.repository,
            self.user_commit,
            self.settings,
            self.env,
            self.sandbox_level,
            self.checks,
            self.withheld_names,
            self.hidden_paths,
            self.report_progress,
        )
