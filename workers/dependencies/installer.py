"""Install the dependencies of one project into the cache, in a checkout of its own."""

import os
import posixpath
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import trio
from msgspec.structs import replace

from travis.files import remove_tree
from travis.git import run_git
from travis.redact import process_redactor
from travis.supervisor.file_locks import wait_for_lock
from travis.traaviis.dependencies.managers import NODE, PACKAGE_MANAGERS
from travis.traaviis.dependencies.projects import detect_projects, get_install_inputs
from travis.traaviis.dependencies.source_tree import DetectedProject, SourceTree, read_commit_tree
from travis.workers.dependencies import cache
from travis.workers.dependencies.cache import InstallRecord
from travis.workers.dependencies.config import InstallConfig
from travis.workers.dependencies.install_commands import InstallRunner
from travis.workers.dependencies.package_sources import select_downloadable_paths
from travis.workers.dependencies.registry_access import (
    find_registry_access,
    list_referenced_variables,
)
from travis.workers.git.checkout_setup import SetupError, SetupTimeoutError
from travis.workers.git.scratch_clone import ScratchClone
from travis.workers.git.submodules import add_submodules

# How long a failed install that no check needs is not tried again.
_RETRY_DELAY_SECONDS = 3600
_BY_PRODUCT_NAMES = frozenset({*m.lockfiles for m in PACKAGE_MANAGERS} | {".husky"})


class Revision(NamedTuple):
    commit: str
    tree: SourceTree
    projects: Sequence[DetectedProject]

    def find_project(self, project: DetectedProject) -> DetectedProject | None:
        """Return this revision's project that has the directory and the manager of `project`."""
        return next(
            (
                other
                for other in self.projects
                if other.directory == project.directory and other.manager is project.manager
            ),
            None,
        )


def read_revision(repository: str, commit: str) -> Revision:
    tree = read_commit_tree(repository, commit)
    return Revision(commit, tree, detect_projects(tree))


async def ensure_install(
    config: InstallConfig,
    user_revision: Revision,
    revision: Revision,
    project: DetectedProject,
    is_required: bool,
) -> tuple[Path, InstallRecord]:
    """Return (cache entry, record) for `project` in `revision`, installing it if necessary.

    If its inputs are those of `user_revision`, the install runs in that revision, so that the entry
    has nothing that a worker wrote. Otherwise the entry serves only this revision's tree.
    """

    def select_entry() -> tuple[Revision, Path]:
        inputs = get_install_inputs(revision.tree, project)
        user_project = user_revision.find_project(project)
        if (
            user_project
            and user_project.install_commands == project.install_commands
            and get_install_inputs(user_revision.tree, user_project) == inputs
        ):
            return user_revision, cache.get_entry_directory(config, project, inputs, None)
        tree_id = run_git(config.repository, "rev-parse", f"{revision.commit}^{{tree}}")
        return revision, cache.get_entry_directory(config, project, inputs, tree_id)

    source_revision, entry_directory = await trio.to_thread.run_sync(select_entry)
    command = project.format_command(project.install_commands[0])
    if await trio.to_thread.run_sync(cache.load_record, entry_directory) is None:
        config.report_progress(f"Installing dependencies: {command}")  # here or in another process
    async with wait_for_lock(entry_directory.with_suffix(".lock")):
        record = await trio.to_thread.run_sync(cache.load_record, entry_directory)
        if record and (record.error is None or not (is_required or _is_retry_due(entry_directory))):
            return entry_directory, record
        await trio.to_thread.run_sync(remove_tree, entry_directory)
        try:
            record = await _install_project(
                config, user_revision, source_revision, project, entry_directory
            )
        except SetupError as error:
            record = InstallRecord(command=command, error=error.message)
        finally:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(remove_tree, entry_directory / "work")
        await trio.to_thread.run_sync(cache.save_record, entry_directory, record)
    await trio.to_thread.run_sync(cache.remove_unused_entries)
    return entry_directory, record


def _is_retry_due(entry_directory: Path) -> bool:
    return time.time() - entry_directory.stat().st_mtime >= _RETRY_DELAY_SECONDS


async def _install_project(
    config: InstallConfig,
    user_revision: Revision,
    revision: Revision,
    project: DetectedProject,
    entry_directory: Path,
) -> InstallRecord:
    run_in_thread = trio.to_thread.run_sync
    directory = entry_directory / "work" / "checkout" / Path(config.repository).name
    is_trusted = revision is user_revision
    access = await run_in_thread(find_registry_access, config, user_revision.tree, project)
    names = await run_in_thread(list_referenced_variables, revision.tree, project)
    # Yarn fails if its settings name a variable that is not set.
    variables = {name: "" for name in names if name in config.withheld_names}
    private_directory = entry_directory / "work" / "private"
    runner = InstallRunner(config, project, access, directory, private_directory, variables)
    clone = await run_in_thread(ScratchClone, config.repository, directory)
    attempts = [(runner, command) for command in project.install_commands]
    if (
        not is_trusted
        and access.has_credentials
        and await _download_packages(runner, clone, user_revision, revision)
        and project.manager.offline_variables
    ):
        offline_runner = runner._replace(
            variables={**variables, **project.manager.offline_variables}
        )
        attempts[:0] = [(offline_runner, command) for command in project.install_commands]
    await run_in_thread(clone.check_out, revision.commit)
    await run_in_thread(add_submodules, Path(config.repository), directory)
    errors: list[SetupError] = []
    for attempt_runner, command in attempts:
        try:
            await attempt_runner.run_command(command, is_trusted=is_trusted)
            break
        except SetupTimeoutError:
            raise
        except SetupError as error:
            errors.append(error)
    else:
        raise errors[-1]
    if project.language.warm_up_command:
        with suppress(SetupError):
            await runner.run_command(project.language.warm_up_command, is_trusted=is_trusted)
    # Without the credentials, a worker cannot update the lockfile.
    is_lockfile_stale = errors and not access.has_credentials
    record = InstallRecord(
        command=project.format_command(command),
        lockfile_error=errors[0].message if is_lockfile_stale else None,
        install_directory=str(directory),
    )
    record = await run_in_thread(_store_outputs, record, revision.tree, project, entry_directory)
    if access.has_credentials:
        await run_in_thread(cache.redact_installed_files, entry_directory, process_redactor)
    return record


async def _download_packages(
    runner: InstallRunner, clone: ScratchClone, user_revision: Revision, revision: Revision
) -> bool:
    """Fetch the packages of a worker's manifests with credentials. Return whether that succeeded.

    Every other file is the user's, so no script, plugin or setting of the worker takes effect.
    """
    project = runner.project

    def check_out_manifests() -> bool:
        input_paths = list(get_install_inputs(revision.tree, project))
        paths = select_downloadable_paths(user_revision.tree, revision.tree, project, input_paths)
        if not (paths and user_revision.find_project(project)):
            return False
        clone.check_out(user_revision.commit)
        clone.run_git("checkout", "--quiet", revision.commit, "--", *paths)
        return True

    def remove_node_outputs() -> None:
        for path in list(_iter_untracked_paths(clone.directory, revision.tree, project)):
            if re.fullmatch(NODE.output_pattern, path):
                remove_tree(clone.directory / project.directory / path)

    if not await trio.to_thread.run_sync(check_out_manifests):
        return False
    runner = runner._replace(variables={**runner.variables, **project.manager.download_variables})
    try:
        await runner.run_command(project.download_command, is_trusted=True)
    except SetupError:
        return False
    finally:
        # Node's managers do not run the scripts of a package that is already installed.
        await trio.to_thread.run_sync(remove_node_outputs)
    return True


def _iter_untracked_paths(
    checkout_directory: Path, tree: SourceTree, project: DetectedProject
) -> Iterator[str]:
    """Yield the outermost untracked paths of `project`, relative to its directory.

    This does not run git, since an install script may have changed the clone's configuration.
    """
    root = checkout_directory / project.directory
    tracked_paths = tree.get_subtree(project.directory).content_ids.keys() | {".git"}
    tracked_directories = {*map(str, Path(path).parents) for path in tracked_paths}
    pending_directories = [""] if root.resolve() == root and root.is_dir() else []
    for directory in pending_directories:
        for entry in list(os.scandir(root / directory)):
            path = posixpath.join(directory, entry.name)
            if path in tracked_directories and entry.is_dir(follow_symlinks=False):
                pending_directories.append(path)
            elif path not in tracked_paths:
                yield path


def _store_outputs(
    record: InstallRecord, tree: SourceTree, project: DetectedProject, entry_directory: Path
) -> InstallRecord:
    """Move the installed files into `entry_directory`, and return `record` with their paths."""
    directory = Path(record.install_directory)
    files_directory = cache.get_files_directory(entry_directory)
    files_directory.mkdir()
    output_paths, has_generated_files = [], False
    for relative_path in _iter_untracked_paths(directory, tree, project):
        if re.fullmatch(project.language.output_pattern, relative_path):
            output_paths.append(path := posixpath.join(project.directory, relative_path))
            (files_directory / path).parent.mkdir(parents=True, exist_ok=True)
            (directory / path).rename(files_directory / path)
        elif _BY_PRODUCT_NAMES.isdisjoint(Path(relative_path).parts):
            has_generated_files = True
    return replace(
        record,
        output_paths=output_paths,
        relocated_paths=list(cache.find_relocated_paths(files_directory, directory)),
        has_generated_files=has_generated_files,
    )
