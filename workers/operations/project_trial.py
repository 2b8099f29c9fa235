"""Show and try what a handoff in a repository would install and run."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import trio

from travis.callbacks import ignore
from travis.files import remove_tree
from travis.mailbox.records import CheckResult, generate_id
from travis.mailbox.store import Store
from travis.redact import register_project_secrets
from travis.settings import load_project
from travis.workers.config import get_orchestration_settings, get_sandbox_level
from travis.workers.credentials import build_unattended_environment
from travis.workers.dependencies.config import is_install_enabled
from travis.workers.dependencies.preflight import build_project_plan
from travis.workers.gate.check_runner import run_checks
from travis.workers.gate.config import GateConfig
from travis.workers.git import worktrees
from travis.workers.paths import get_scratch_path


class ProjectTrial(NamedTuple):
    install_commands: list[str]
    gate_config: GateConfig
    commit: str

    def run_checks(self) -> list[CheckResult]:
        """Install and check `commit` as the gate does. A failed install raises `setup_failed`."""
        try:
            return [run.result for run in trio.run(run_checks, self.gate_config, self.commit)]
        finally:
            remove_tree(self.gate_config.scratch_directory)


def plan_project_trial(
    store: Store,
    root: Path,
    approve: bool | None,
    report_progress: Callable[[str], object] = ignore,
) -> ProjectTrial:
    """Return the trial of HEAD in `root`. Raise any error that would reject a handoff."""
    project = load_project(root, approve)
    settings, commit = get_orchestration_settings(project), worktrees.resolve_commit(root, "HEAD")
    sandbox_level = get_sandbox_level(None, settings)
    plan = build_project_plan(root, commit, settings, bool(sandbox_level or project.trusted))
    checks = settings.checks or plan.require_test_commands()
    plan.validate_installs(checks, report_progress)
    register_project_secrets(root)
    env, withheld_names = build_unattended_environment(os.environ, [], settings)
    is_installed = is_install_enabled(settings, sandbox_level, project.trusted)
    gate_config = GateConfig(
        repository=str(root),
        scratch_directory=get_scratch_path(store, generate_id("trial")),
        settings=settings,
        checks=checks,
        timeout_seconds=settings.check_seconds,
        env=env,
        withheld_names=withheld_names,
        report_progress=report_progress,
        sandbox_level=sandbox_level,
        hidden_paths=[str(store.socket_directory)],
        user_commit=commit if is_installed else None,
    )
    install_commands = [settings.setup] if settings.setup else plan.list_install_commands()
    return ProjectTrial(install_commands, gate_config, commit)
