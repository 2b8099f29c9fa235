"""Run a task's setup command once per subject, and share the cached result between episodes."""

import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import trio

from travis.files import LockBusyError, acquire_file_lock, remove_tree, write_atomically
from travis.paths import ensure_private_directory, get_agent_directory
from travis.redact import redact_all_secrets
from travis.supervisor.process import TailBuffer
from travis.traaviis.execution.command_runner import execute_command
from travis.traaviis.execution.working_copy import WorkingCopy
from travis.traaviis.profiles.strict.command_sandbox import CommandSandbox, is_sandboxed
from travis.traaviis.profiles.strict.task_config import SetupConfig, parse_task_config
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.sessions import EpisodeSession
from travis.traaviis.storage.content_ids import digest_json

# The variables that configure package mirrors.
_MIRROR_VARIABLES = (
    *("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "UV_INDEX_URL", "UV_DEFAULT_INDEX"),
    *("NPM_CONFIG_REGISTRY", "npm_config_registry", "GOPROXY"),
)


class SetupResult(NamedTuple):
    """The cache `directory` with the setup's tree and HOME, and the `paths` that it added."""

    directory: Path | None = None
    paths: tuple[str, ...] = ()


def create_command_sandbox(
    session: EpisodeSession, setup_result: SetupResult, home: Path | None = None
) -> CommandSandbox:
    """Return a sandbox for the session's working copy, with the files of `setup_result` mounted."""
    sandbox = CommandSandbox(session, session.directory, session.workspace.root)
    if setup_result.directory:
        # Stored format: existing caches use the directory names "work" and "room".
        for path in setup_result.paths:
            sandbox.mount_overlay(
                setup_result.directory / "work" / path, session.workspace.clear_path(path)
            )
        sandbox.mount_overlay(
            setup_result.directory / "room/home",
            sandbox.home_directory,
            force_copy=home is not None,
        )
    if home:
        copy_home(
            home, sandbox.home_directory, (str(session.task.origin), *session.options.hidden_paths)
        )
    return sandbox


def copy_home(source: Path, target: Path, hidden_paths: Iterable[str]) -> None:
    """Copy `source` to `target`, except `hidden_paths`, sockets, FIFOs and broken symlinks."""
    excluded_paths = set(map(os.path.realpath, hidden_paths))

    def list_ignored_names(directory: str, names: list[str]) -> list[str]:
        paths = {name: Path(directory, name).resolve() for name in names}
        return [
            n
            for n, p in paths.items()
            if str(p) in excluded_paths or not (p.is_file() or p.is_dir())
        ]

    shutil.copytree(source, target, ignore=list_ignored_names, dirs_exist_ok=True)


async def ensure_setup(session: EpisodeSession) -> SetupResult:
    task_config = parse_task_config(session.task.document)
    if task_config.setup is None:
        return SetupResult()
    sandboxed = is_sandboxed(task_config, session.options)
    # Installed files refer to the tools that installed them, so PATH is part of the key.
    fingerprint_inputs = [
        session.task.snapshot["snapshot_id"],
        task_config.setup.command,
        task_config.setup.network,
    ]
    cache_key = digest_json([*fingerprint_inputs, sandboxed, os.get_exec_path()]).removeprefix(
        "sha256:"
    )[:32]
    cache_directory = (
        ensure_private_directory(get_agent_directory() / "trvs-setups").resolve() / cache_key
    )
    marker_file = cache_directory / "installed.json"
    while not marker_file.exists():
        try:
            with acquire_file_lock(cache_directory.with_suffix(".lock")):
                if not marker_file.exists():
                    paths = await _run_setup_command(session, task_config.setup, cache_directory)
                    write_atomically(marker_file, json.dumps(paths).encode())
        except LockBusyError:
            await trio.sleep(0.1)
    return SetupResult(cache_directory, tuple(json.loads(marker_file.read_bytes())))


async def _run_setup_command(
    session: EpisodeSession, setup: SetupConfig, cache_directory: Path
) -> list[str]:
    session.options.report_progress(
        f"Running the setup command, once for all episodes: {setup.command}"
    )
    await trio.to_thread.run_sync(remove_tree, cache_directory)
    workspace = WorkingCopy(cache_directory / "work", session.task.subject, keep_modes=True)
    await trio.to_thread.run_sync(workspace.reset)
    sandbox = CommandSandbox(session, cache_directory / "room", workspace.root)
    command = sandbox.build_command(
        ["/bin/sh", "-c", setup.command],
        setup.network,
        setup.timeout_seconds,
        package_env={},
        variables={name: os.environ[name] for name in _MIRROR_VARIABLES if name in os.environ},
    )
    output = TailBuffer(4000)
    if (exit_code := await execute_command(command, output)) != 0:
        await trio.to_thread.run_sync(remove_tree, cache_directory)
        failure_reason = "timed out" if exit_code is None else f"exited with {exit_code}"
        # A mirror URL may contain a password.
        redacted_output = redact_all_secrets(output.get_text())
        raise Refusal(
            RefusalCode.SETUP_FAILED,
            f"The setup command {failure_reason}.",
            output=redacted_output,
        )
    files, new_directories = workspace.scan_files(scan_new_directories=False)
    added_paths = (*new_directories, *(files.keys() - workspace.content.digests.keys()))
    return sorted(
        path for path in added_paths if os.path.basename(path) not in (".git", "__pycache__")
    )
