"""The sandbox of a workspace: wraps commands and checks file access against one policy."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.supervisor.sandbox import bubblewrap, diagnosis, sockets
from travis.supervisor.sandbox.policy import (
    SandboxPolicy,
    build_mount_table,
    get_host_path,
    get_sandbox_path,
    is_within,
    resolve_symlinks,
)

SandboxLevel = Literal["guarded", "strict"]


class WorkspaceSandbox(msgspec.Struct, frozen=True):
    level: SandboxLevel
    policy: SandboxPolicy
    # Listening sockets at or under these paths are not masked.
    allowed_socket_paths: tuple[str, ...] = ()

    def _get_current_policy(self) -> SandboxPolicy:
        """Return `policy`, adjusted to the sockets and directories that exist at this moment."""
        writable_paths = [source for source, _ in self.policy.writable_mounts]
        masked_sockets = [
            sockets.get_path_to_mask(path, writable_paths)
            for path in map(os.path.realpath, sockets.list_listening_sockets())
            if not sockets.is_allowed_socket(path)
            and not any(is_within(path, allowed) for allowed in self.allowed_socket_paths)
        ]
        return self.policy._replace(
            hidden_paths=(*self.policy.hidden_paths, *masked_sockets),
            writable_mounts=tuple(
                mount for mount in self.policy.writable_mounts if os.path.exists(mount[0])
            ),
        )

    def add_overlay_mounts(self, mounts: Iterable[tuple[str, str]]) -> WorkspaceSandbox:
        """Return this sandbox with `mounts` added to `policy.overlay_mounts`."""
        policy = self.policy._replace(overlay_mounts=(*self.policy.overlay_mounts, *mounts))
        return msgspec.structs.replace(self, policy=policy)

    def wrap_command(self, argv: Sequence[str], cwd: Path | str) -> list[str]:
        """Return the command that runs `argv` in the sandbox. `cwd` is a host path."""
        policy = self._get_current_policy()
        return bubblewrap.build_sandbox_argv(policy, argv, get_sandbox_path(policy, str(cwd)))

    def check_access(self, path: Path, writing: bool) -> Path:
        """Return the host path of the file that a sandboxed command would find at `path`.

        Raise `sandboxed` if that command could not read it or, with `writing`, write it.
        """
        table = build_mount_table(self._get_current_policy())
        resolved_path = resolve_symlinks(table, get_sandbox_path(self.policy, str(path.absolute())))
        if message := diagnosis.describe_blocked_access(table, resolved_path, writing):
            raise TravisError(ErrorCode.SANDBOXED, message)
        host_path = get_host_path(table, resolved_path)
        assert host_path is not None
        # A file in the private /tmp may take the name of a hidden one.
        is_creatable = writing and os.path.isdir(os.path.dirname(host_path))
        if not is_creatable and (message := diagnosis.describe_hidden_path(table, resolved_path)):
            raise TravisError(ErrorCode.SANDBOXED, message)
        return Path(host_path)

    def filter_visible_paths(self, directory: Path, relative_paths: Iterable[str]) -> Iterator[str]:
        """Yield those of `relative_paths`, under the host's `directory`, that are not hidden."""
        table = build_mount_table(self._get_current_policy())
        for relative_path in relative_paths:
            host_path = str(directory / relative_path)
            visible_path = get_host_path(table, get_sandbox_path(self.policy, host_path))
            if visible_path and os.path.lexists(visible_path):
                yield relative_path

    def explain_failure(self, command: str, output: str, cwd: Path | str) -> str:
        """Return a line for each path that the sandbox blocked for `command`, or ""."""
        if not diagnosis.mentions_access_error(output):
            return ""
        table = build_mount_table(self._get_current_policy())
        return diagnosis.explain_failure(table, command, output, str(cwd), os.path.expanduser("~"))


def wrap_command(
    sandbox: WorkspaceSandbox | None, argv: Sequence[str], cwd: Path | str
) -> Sequence[str]:
    """Return the command that runs `argv` in `sandbox`, or `argv` if there is none."""
    return sandbox.wrap_command(argv, cwd) if sandbox else argv


def append_explanation(
    sandbox: WorkspaceSandbox | None, command: str, output: str, cwd: Path | str
) -> str:
    """Return the `output` of `command`, followed by what `sandbox` blocked, if anything."""
    explanation = sandbox.explain_failure(command, output, cwd) if sandbox else ""
    return f"{output.rstrip()}\n{explanation}" if explanation else output


def require_sandbox() -> None:
    """Raise `sandbox_unavailable` if bubblewrap cannot start."""
    if reason := bubblewrap.get_unavailable_reason():
        raise TravisError(ErrorCode.SANDBOX_UNAVAILABLE, f"Cannot create a sandbox: {reason}.")
