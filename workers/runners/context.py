"""The settings, environment variables and sandbox that a worker's runner works with."""

import os
import shlex
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Final, NamedTuple

from travis.actors.agent_sandbox import find_dotenvs_with_credentials
from travis.actors.providers.auth.environment import strip_credentials
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.records import (
    Dispatch,
    Task,
    TextPayload,
    Worker,
)
from travis.mailbox.store import Store
from travis.paths import ensure_private_directory
from travis.redact import register_project_secrets
from travis.settings import load_project
from travis.supervisor.sandbox.builder import build_workspace_sandbox
from travis.supervisor.sandbox.workspace import WorkspaceSandbox
from travis.traaviis.dependencies.manifest_paths import has_manifest
from travis.workers.config import get_orchestration_settings, get_sandbox_level
from travis.workers.credentials import build_unattended_environment
from travis.workers.dependencies.config import InstallConfig, get_user_commit, is_install_enabled
from travis.workers.env_variables import (
    CAPABILITY_VARIABLE,
    WORKER_VARIABLE,
    build_helper_variables,
)
from travis.workers.git.checkout_setup import build_workspace_environment
from travis.workers.git.config import block_pushes
from travis.workers.git.workspace import (
    GitMounts,
    GitWorkspace,
    IsolatedWorktree,
    open_git_workspace,
)
from travis.workers.lifecycle.ports import build_port_variables
from travis.workers.paths import get_worker_file_path, get_worker_socket_path
from travis.workers.runners.budget_tracker import BudgetTracker
from travis.workers.runners.inbox import WorkerInbox
from travis.workers.runners.reporter import Reporter, record_base_commit
from travis.workers.tasks import activity_log, baseline_failures
lazy from travis.workers.dependencies.checkout import build_dependency_variables
lazy from travis.workers.dependencies.installer import read_revision


class _ActiveDispatch(NamedTuple):
    reporter: Reporter
    budget_tracker: BudgetTracker


def _add_worker_variables(
    env: dict[str, str], store: Store, worker: Worker, git_workspace: GitWorkspace | None
) -> dict[str, str]:
    """Return `env` with the variables that the programs of `worker` need."""
    env = env | build_helper_variables() | build_port_variables(store, worker)
    env[WORKER_VARIABLE] = str(get_worker_socket_path(store, worker.id))
    if isinstance(git_workspace, IsolatedWorktree):
        env = build_workspace_environment(env, worker.launch.repository, Path(worker.workspace))
        env |= git_workspace.identity_env
    elif worker.launch.workspace_mode == "current":
        env = block_pushes(env, Path(worker.launch.repository))
    return env


class WorkerContext:
    """Lives as long as the worker's process. Each dispatch gets its own reporter and tracker."""

    can_report = True  # False for a reviewer, which has no dispatch

    def __init__(
        self,
        store: Store,
        worker: Worker,
        on_activity: Callable[[activity_log.ActivityEntry], None],
    ) -> None:
        self.store: Final = store
        self.worker: Final = worker
        self.project: Final = load_project(Path(worker.launch.repository), worker.launch.approve)
        self.settings: Final = get_orchestration_settings(self.project)
        register_project_secrets(worker.launch.repository)
        env, withheld_names = build_unattended_environment(
            os.environ, [worker.launch], self.settings
        )
        self._git_workspace = open_git_workspace(store, worker)
        self.env: Final = _add_worker_variables(env, store, worker, self._git_workspace)
        self.withheld_names: Final = withheld_names
        self.inbox: Final = WorkerInbox(store, worker)
        self._on_activity = on_activity
        self._active_dispatch: _ActiveDispatch | None = None
        self.install_config: InstallConfig | None = None  # None if there is nothing to install
        if isinstance(self._git_workspace, IsolatedWorktree):
            self._configure_dependencies(env)

    def _configure_dependencies(self, install_env: dict[str, str]) -> None:
        """Set `install_config`, and add the variables that select the workspace's dependencies."""
        launch, directory = self.worker.launch, Path(self.worker.workspace)
        if not has_manifest(directory):
            return
        level = get_sandbox_level(launch, self.settings)
        if not is_install_enabled(self.settings, level, self.project.trusted):
            return
        revision = read_revision(launch.repository, launch.base or "HEAD")
        if any(project.install_commands or project.problem for project in revision.projects):
            self.install_config = config = InstallConfig(
                launch.repository,
                get_user_commit(self.store.get(Task, self.worker.task_id), launch),
                self.settings,
                install_env,
                level,
                withheld_names=self.withheld_names,
                hidden_paths=self._list_hidden_paths(),
                report_progress=partial(self.log_activity, "status"),
            )
            self.env.update(build_dependency_variables(config, revision, directory, self.env))

    def _list_hidden_paths(self) -> list[str]:
        launch = self.worker.launch
        return [
            str(self.store.socket_directory),
            launch.choice.get("dotenv", ""),
            *(launch.hidden_paths or ()),
            *find_dotenvs_with_credentials(Path(launch.repository)),
        ]

    @cached_property
    def sandbox(self) -> WorkspaceSandbox | None:
        """The sandbox for the programs that the agent runs, or None if sandboxing is off."""
        launch, store = self.worker.launch, self.store
        if not (level := get_sandbox_level(launch, self.settings)):
            return None
        workspace = self._git_workspace
        git_mounts = workspace.get_sandbox_mounts() if workspace else GitMounts()
        baseline_directory = baseline_failures.get_failures_directory(store, self.worker.id)
        return build_workspace_sandbox(
            Path(self.worker.workspace),
            level,
            project=Path(launch.repository),
            private_directory=get_worker_file_path(store, self.worker.id, "private"),
            env=self.env,
            readable=[
                self.env[WORKER_VARIABLE],
                str(ensure_private_directory(baseline_directory)),
                *self.settings.readable,
                *git_mounts.readable,
            ],
            writable=[*self.settings.writable, *git_mounts.writable],
            mirrored=git_mounts.mirrored,
            hidden=self._list_hidden_paths(),
            commands=self._list_configured_commands(),
        )

    def _list_configured_commands(self) -> list[str]:
        """Return the set-up command, the task's checks and the agent's command, as shell text."""
        commands = [self.settings.setup or ""]
        if self.worker.task_id:
            commands += self.store.get(Task, self.worker.task_id).definition.checks
        if agent := self.settings.agents.get(self.worker.launch.agent):
            commands.append(shlex.join(agent.command))
        return commands

    @cached_property
    def git_workspace(self) -> GitWorkspace | None:
        """The git operations on the workspace, or None if it is a plain directory."""
        if isinstance(self._git_workspace, IsolatedWorktree):
            wrap_command = self.wrap_in_sandbox if self.sandbox else None
            self._git_workspace.restrict_commands(self.tool_env, wrap_command)
        return self._git_workspace

    def wrap_in_sandbox(self, argv: Sequence[str]) -> Sequence[str]:
        return self.sandbox.wrap_command(argv, self.worker.workspace) if self.sandbox else argv

    @property
    def tool_env(self) -> dict[str, str]:
        return strip_credentials(self.env)

    @property
    def active_dispatch_id(self) -> str | None:
        """The id of the dispatch that this process accepted last, or None before the first."""
        return self._active_dispatch.reporter.dispatch.id if self._active_dispatch else None

    @property
    def task_id(self) -> str:
        """The task of the active dispatch, or else the one that the worker was started for."""
        return self.reporter.task.id if self._active_dispatch else self.worker.task_id

    @property
    def reporter(self) -> Reporter:
        return self._require_active_dispatch().reporter

    @property
    def budget_tracker(self) -> BudgetTracker:
        return self._require_active_dispatch().budget_tracker

    def accept_dispatch(self, dispatch: Dispatch) -> None:
        """Make `dispatch` the active one. This runs git and SQLite, so call it in a thread."""
        store = self.store
        if self._active_dispatch:
            self.budget_tracker.flush()
        task = record_base_commit(store, self.git_workspace, store.get(Task, dispatch.task_id))
        hook_timeout_seconds = self.settings.check_seconds if self.settings.commit_hooks else None
        reporter = Reporter(
            store, self.worker, self.git_workspace, self.inbox, task, dispatch, hook_timeout_seconds
        )
        budget_tracker = BudgetTracker(store, task.id)
        reporter.register_key()
        self.env[CAPABILITY_VARIABLE] = reporter.capability
        self._active_dispatch = _ActiveDispatch(reporter, budget_tracker)

    def log_activity(self, kind: activity_log.ActivityKind, text: str) -> None:
        if text.strip():
            self._on_activity(activity_log.append_entry(self.store, self.task_id, kind, text))

    async def request_approval(self, request: TextPayload) -> str:
        """Return the choice of `request` that the user selects. The wait is not working time."""
        with self.budget_tracker.pause_clock():
            return await self.reporter.request_approval(request)

    def _require_active_dispatch(self) -> _ActiveDispatch:
        if self._active_dispatch is None:
            raise TravisError(
                ErrorCode.STALE_DISPATCH, f"Worker {self.worker.id} has not accepted a dispatch."
            )
        return self._active_dispatch
