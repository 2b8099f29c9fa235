"""Give an external agent its login, without letting it change how it runs outside the sandbox.

Each of the agent's state directories is replaced by a private one. That holds copies of the small
files, and read-only mounts of the directories that configure the agent. Only a login file is the
user's real file, because a refreshed token invalidates the one before it.
"""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from travis.paths import ensure_private_directory
from travis.supervisor.sandbox import toolchain
from travis.supervisor.sandbox.path_templates import expand_template
from travis.supervisor.sandbox.policy import is_within
from travis.supervisor.sandbox.workspace import WorkspaceSandbox

_MAX_COPIED_BYTES = 2**24
_HISTORY_FILE_PATTERN = re.compile(r".*\.(?:jsonl|log|lock|sqlite|db)(?:-\w+)?")


class StateDirectory(NamedTuple):
    """A directory in which an agent keeps its state. Paths are templates for `path_templates`."""

    path: str
    login_files: tuple[str, ...] = ()  # names of the real files that the agent may write
    config_directories: tuple[str, ...] = ()  # names of the directories that it may read
    # A variable that is set to `path`, and the files that the agent then expects in `path`.
    variable: str | None = None
    relocated_files: tuple[str, ...] = ()


def has_stored_login(state_directories: Sequence[StateDirectory], env: Mapping[str, str]) -> bool:
    return any(
        Path(expand_template(state.path, env)[0], name).is_file()
        for state in state_directories
        for name in state.login_files
    )


def add_agent_state(
    sandbox: WorkspaceSandbox,
    state_directories: Sequence[StateDirectory],
    program: str,
    env: Mapping[str, str],
    private_directory: Path,
) -> WorkspaceSandbox:
    """Return `sandbox` with access to `program` and to its `state_directories`.

    The agent's sessions and other writes go to `private_directory`.
    """
    policy = sandbox.policy
    writable_mounts, variables = list(policy.writable_mounts), list(policy.variables)
    readable_paths = list(policy.readable_paths)
    # Codex finds the host path of /tmp in /proc/self/mountinfo, and its own sandbox mounts on it.
    writable_mounts += [(source, source) for source, path in writable_mounts if path == "/tmp"]
    installation_paths = toolchain.find_program_paths(program, env)
    for index, state in enumerate(state_directories):
        configured_path = expand_template(state.path, env)[0]
        directory = Path(os.path.realpath(configured_path))
        if (str(directory), str(directory)) in writable_mounts:  # `orchestration.writable` has it
            continue
        private_path = private_directory / str(index)
        ensure_private_directory(directory)  # a mount point cannot be created under a read-only `/`
        if not private_path.exists():
            _copy_state_files(state, directory, ensure_private_directory(private_path), env)
        # Under `strict`, the home directory is private and has no symlink to `directory`.
        mount_point = configured_path if policy.isolated else str(directory)
        writable_mounts.append((str(private_path), mount_point))
        writable_mounts += [
            (os.path.realpath(directory / name), f"{mount_point}/{name}")
            for name in state.login_files
            if (directory / name).is_file()
        ]
        readable_paths += [f"{mount_point}/{name}" for name in state.config_directories]
        installation_paths.discard(str(directory))
        if state.variable:
            variables.append((state.variable, configured_path))
    readable_paths += [
        path
        for path in installation_paths
        if policy.isolated
        or any(path != hidden and is_within(path, hidden) for hidden in policy.hidden_paths)
    ]
    return replace(
        sandbox,
        policy=policy._replace(
            readable_paths=tuple(readable_paths),
            writable_mounts=tuple(writable_mounts),
            variables=tuple(variables),
        ),
    )


def _copy_state_files(
    state: StateDirectory, directory: Path, private_path: Path, env: Mapping[str, str]
) -> None:
    sources = list(directory.iterdir())
    if not (state.variable and env.get(state.variable)):
        sources += [Path(expand_template(template, env)[0]) for template in state.relocated_files]
    for source in sources:
        is_copied = source.name not in state.login_files and source.is_file()
        with suppress(OSError):
            if (
                is_copied
                and not _HISTORY_FILE_PATTERN.fullmatch(source.name)
                and source.stat().st_size <= _MAX_COPIED_BYTES
            ):
                source.copy(private_path / source.name)
                (private_path / source.name).chmod(source.stat().st_mode & 0o700 | 0o600)
