"""Provide a checkout with the dependencies of its commit."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import trio

from travis.supervisor.sandbox import bubblewrap
from travis.supervisor.sandbox.workspace import WorkspaceSandbox
from travis.traaviis.dependencies.projects import build_project_variables, is_needed_by_checks
from travis.traaviis.dependencies.source_tree import DetectedProject
from travis.workers.dependencies.config import InstallConfig
from travis.workers.dependencies.delivery import deliver_install
from travis.workers.dependencies.installer import (
    Revision,
    ensure_install,
    read_revision,
)
from travis.workers.dependencies.preflight import describe_install_problem
from travis.workers.dependencies.registry_access import list_referenced_variables
from travis.workers.git.checkout_setup import SetupError, run_setup_command

# A mount point cannot be removed.
_REMOVAL_PATTERN = re.compile(
    r"\b(rm|rimraf|clean|clear)\b.*(node_modules|venv)|\bgit clean|uv venv"
)


class CheckoutDependencies(NamedTuple):
    variables: Mapping[str, str] = {}  # for the commands that run in the checkout
    overlay_mounts: Sequence[tuple[str, str]] = ()  # for their sandbox
    prepare_commands: Sequence[str] = ()  # for `run_prepare_commands`
    installed_commands: Sequence[str] = ()
    entry_directories: Sequence[Path] = ()  # for `stage_copy`
    errors: Sequence[str] = ()  # of the installs that no check needs


def build_dependency_variables(
    config: InstallConfig, revision: Revision, checkout_directory: Path, env: Mapping[str, str]
) -> dict[str, str]:
    """Return the variables to add to `env`, so that commands use the checkout's dependencies."""
    names = {*list_referenced_variables(revision.tree, project) for project in revision.projects}
    # Yarn fails if its settings name a variable that is not set.
    placeholders = dict.fromkeys(names.intersection(config.withheld_names), "")
    return placeholders | build_project_variables(revision.projects, checkout_directory, env)


async def provide_dependencies(
    config: InstallConfig,
    commit: str,
    checkout_directory: Path,
    env: Mapping[str, str],
    *,
    can_mount: bool,
) -> CheckoutDependencies:
    """Put the dependencies of `commit` in `checkout_directory`, replacing any that are there.

    With `can_mount`, they may be overlay mounts, whose writes last for one command. Raise
    `SetupError` if an install fails that one of `config.checks` needs, or that `commit` broke.
    """
    run_in_thread = trio.to_thread.run_sync
    user_revision = revision = await run_in_thread(read_revision, config.repository, commit)
    projects = [p for p in revision.projects if p.install_commands or p.problem]
    if not projects:
        return CheckoutDependencies()
    if commit != config.user_commit:
        user_revision = await run_in_thread(read_revision, config.repository, config.user_commit)
    is_mounted = (
        can_mount
        and config.sandbox_level
        and not any(map(_REMOVAL_PATTERN.search, config.checks))
        and await run_in_thread(bubblewrap.has_overlays)
    )
    mounts: list[tuple[str, str]] = []
    prepare_commands, installed_commands, entries, errors = [], [], [], []
    for project in projects:
        is_required = await run_in_thread(
            is_needed_by_checks, revision.tree, project, config.checks
        )
        try:
            if problem := describe_install_problem(project, config.env.get("PATH")):
                raise SetupError(problem)
            entry, record = await ensure_install(
                config, user_revision, revision, project, is_required
            )
            if record.error:
                raise SetupError(record.error)
            if record.lockfile_error and await _is_installable(config, user_revision, project):
                raise SetupError(
                    "The lockfile does not match the manifest. Update it with "
                    f"`{record.command}`. {record.lockfile_error}"
                )
        except SetupError as error:
            is_changed = config.checks and revision is not user_revision
            if is_required or (
                is_changed and await _is_installable(config, user_revision, project)
            ):
                raise
            errors.append(error.message)
            continue
        mounted_directory = project.directory if is_mounted else None
        mounts += await run_in_thread(
            deliver_install, entry, record, checkout_directory, mounted_directory
        )
        installed_commands.append(record.command)
        entries.append(entry)
        if record.has_generated_files and project.prepare_command:
            prepare_commands.append(project.format_command(project.prepare_command))
    variables = await run_in_thread(
        build_dependency_variables, config, revision, checkout_directory, env
    )
    return CheckoutDependencies(
        variables, mounts, prepare_commands, installed_commands, entries, errors
    )


async def _is_installable(
    config: InstallConfig, user_revision: Revision, project: DetectedProject
) -> bool:
    """Return whether the user's commit has `project`, and it installs from its lockfile."""
    user_project = user_revision.find_project(project)
    if not (user_project and user_project.install_commands):
        return False
    if describe_install_problem(user_project, config.env.get("PATH")):
        return False
    _, record = await ensure_install(config, user_revision, user_revision, user_project, False)
    return not (record.lockfile_error or record.error)


async def run_prepare_commands(
    config: InstallConfig,
    dependencies: CheckoutDependencies,
    checkout_directory: Path,
    env: Mapping[str, str],
    sandbox: WorkspaceSandbox | None,
) -> None:
    """Run the projects' own install scripts, whose output depends on the checkout's sources."""
    for command in dependencies.prepare_commands:
        with suppress(SetupError):  # a check that needs the output fails, and shows the cause
            timeout_seconds = config.settings.check_seconds
            await run_setup_command(
                command, command, checkout_directory, env, sandbox, timeout_seconds, ()
            )
