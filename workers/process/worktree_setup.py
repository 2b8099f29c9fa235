"""Prepare a worker's worktree before its first turn: dependencies, copied files and `setup`."""

import re
import threading
from pathlib import Path

import trio

from travis.files import write_atomically
from travis.mailbox.records import Task
from travis.workers.dependencies.config import InstallConfig
from travis.workers.git.checkout_setup import SetupError, set_up_checkout
from travis.workers.git.workspace import IsolatedWorktree
from travis.workers.paths import shorten_id
from travis.workers.runners.context import WorkerContext
from travis.workers.tasks import prompts
lazy from travis.workers.dependencies.checkout import provide_dependencies, run_prepare_commands
lazy from travis.workers.dependencies.delivery import stage_copy
lazy from travis.workers.gate.preflight import find_missing_first_program

# A request that matches this may be to repair the install.
_INSTALL_TOPIC_PATTERN = re.compile(
    r"(?i)\b(install|dependenc|lock ?file|requirements)|package\.json|\.(toml|lock)\b|go\.mod"
)


async def set_up_worktree(context: WorkerContext) -> None:
    """Prepare the worktree, unless that is done. Raise `SetupError` if the checks cannot work."""
    workspace = context.git_workspace
    if not isinstance(workspace, IsolatedWorktree) or workspace.is_set_up():
        return
    if context.settings.setup:
        context.log_activity("status", f"Setting up: {context.settings.setup}")
    has_command = bool(context.settings.setup or context.install_config)
    if has_command:
        await trio.to_thread.run_sync(workspace.begin_setup)
    await set_up_checkout(
        context.worker.launch.repository,
        workspace.repository.cwd,
        context.settings,
        context.tool_env,
        context.sandbox,
        context.withheld_names,
    )
    if context.install_config:
        notice = await _install_dependencies(context, context.install_config, workspace)
        content = notice.encode(errors="replace")
        await trio.to_thread.run_sync(write_atomically, _get_notice_path(workspace), content)
    await trio.to_thread.run_sync(workspace.record_setup, has_command)


def read_setup_notice(context: WorkerContext) -> str:
    """Return what the worker's brief says about the set-up of its worktree."""
    workspace = context.git_workspace
    if not isinstance(workspace, IsolatedWorktree):
        return ""
    if context.settings.setup:
        return f"The worktree was set up with `{context.settings.setup}`."
    path = _get_notice_path(workspace)
    return path.read_text() if path.exists() else ""


def _get_notice_path(workspace: IsolatedWorktree) -> Path:
    assert workspace.setup_marker
    return workspace.setup_marker.with_suffix(".notice")


async def _install_dependencies(
    context: WorkerContext, config: InstallConfig, workspace: IsolatedWorktree
) -> str:
    """Install the dependencies of the worktree's commit, and return the notice for the brief."""
    task, directory, env = context.reporter.task, workspace.repository.cwd, context.tool_env
    is_repair = task.definition.merges or _INSTALL_TOPIC_PATTERN.search(task.definition.objective)
    config = config._replace(checks=[] if is_repair else task.definition.checks)
    commit = await trio.to_thread.run_sync(workspace.get_head)
    try:
        dependencies = await provide_dependencies(config, commit, directory, env, can_mount=False)
    except SetupError as error:
        raise SetupError(
            f"The dependencies cannot be installed. {error.message}\nFix that, or set "
            f"`orchestration.setup` to your own install command. Then {_format_resume_advice(task)}"
        ) from None
    await run_prepare_commands(config, dependencies, directory, env, context.sandbox)
    for entry_directory in dependencies.entry_directories:
        # The turn does not wait for this, and an interrupted copy is never used.
        threading.Thread(target=stage_copy, args=(entry_directory,), daemon=True).start()
    for message in dependencies.errors:
        context.log_activity("error", message)
    for check in config.checks:
        program = await trio.to_thread.run_sync(find_missing_first_program, check, directory, env)
        if program and program not in task.definition.objective:
            raise SetupError(
                f"The check `{check}` cannot start: {program} is neither a dependency of the "
                f"project nor on PATH. Install it. Then {_format_resume_advice(task)}"
            )
    return prompts.format_install_notice(dependencies.installed_commands, dependencies.errors)


def _format_resume_advice(task: Task) -> str:
    return f"run `travis234 resume {shorten_id(task.parent_id or task.id)}`."
