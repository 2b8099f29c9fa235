"""Build the bubblewrap command line for a sandbox policy, and probe whether bubblewrap works.

Start the result with `supervisor.process`, which gives it a session with no terminal and stops its
process group. `--die-with-parent` is not used: it watches the thread that started the process, and
trio retires that thread after ten idle seconds.
"""

import os
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from itertools import takewhile

from travis.supervisor.process_tags import MARKER_MOUNT_POINT
from travis.supervisor.sandbox.policy import (
    SYSTEM_PATHS,
    Mount,
    MountTable,
    SandboxPolicy,
    build_mount_table,
    iter_ancestors,
)

__all__ = [
    "SYSTEM_PATHS",
    "SandboxPolicy",
    "build_sandbox_argv",
    "get_unavailable_reason",
    "has_overlays",
]

# What root needs to manage its own files and to start a nested sandbox. None can undo a mount.
_ROOT_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "SETUID", "SETGID", "SETFCAP")


def build_sandbox_argv(policy: SandboxPolicy, argv: Sequence[str], cwd: str) -> list[str]:
    """Return the command that runs `argv` under `policy`. `cwd` is a path in the sandbox."""
    table = build_mount_table(policy)
    command = [shutil.which("bwrap") or "bwrap", *_build_namespace_args(policy)]
    pinned_directories = _group_intermediate_directories(table)
    for path, mount in table.items():
        if mount == Mount("write", path) and path in pinned_directories:
            command += _build_pinning_args(path, pinned_directories[path])
        command += [*_build_mount_args(mount, policy), path]
    if not policy.isolated:
        command += ["--tmpfs", MARKER_MOUNT_POINT]
        # Otherwise a write to a hidden directory would succeed, and vanish with the command.
        for path, mount in table.items():
            if mount.kind == "hidden" and os.path.isdir(mount.source):
                command += ["--remount-ro", path]
    for name, value in policy.variables:
        command += ["--setenv", name, value]
    return [*command, "--chdir", cwd, "--", *argv]


def _build_namespace_args(policy: SandboxPolicy) -> list[str]:
    if policy.isolated:
        network_args = ["--share-net"] if policy.network else []
        return ["--unshare-all", *network_args, "--cap-drop", "ALL"]
    # With a shared PID namespace, only the user namespace denies access to /proc/PID/root and
    # /proc/PID/environ of outside processes. bubblewrap does not create one for root by default.
    args = ["--unshare-user-try", "--cap-drop", "ALL"]
    if os.geteuid() == 0:
        for capability in _ROOT_CAPABILITIES:
            args += ["--cap-add", f"CAP_{capability}"]
    return args


def _build_mount_args(mount: Mount, policy: SandboxPolicy) -> list[str]:
    """Return bubblewrap's arguments for `mount`, without the final mount point."""
    match mount.kind:
        case "read":
            return ["--ro-bind-try", mount.source]
        case "copy":
            return ["--ro-bind", mount.source]
        case "write":
            return ["--bind", mount.source]
        case "device":
            return ["--dev-bind-try", mount.source]
        case "overlay":
            sources = (mount.source, *mount.upper_sources)
            return [*("--overlay-src", source) for source in sources] + ["--tmp-overlay"]
        case "hidden":
            return ["--tmpfs"] if os.path.isdir(mount.source) else ["--ro-bind", os.devnull]
        case "proc" if not policy.isolated:
            # `--proc` would cover parts of /proc, which stops a nested sandbox from mounting it.
            return ["--bind", "/proc"]
        case "proc" | "dev" | "tmpfs":
            return [f"--{mount.kind}"]


def _group_intermediate_directories(table: MountTable) -> dict[str, set[str]]:
    """Return the directories between each mount point and the mounts directly under it."""
    groups: dict[str, set[str]] = {}
    for path in table:
        directories = [*takewhile(lambda ancestor: ancestor not in table, iter_ancestors(path))]
        if directories:
            groups.setdefault(os.path.dirname(directories[-1]), set()).update(directories)
    return groups


def _build_pinning_args(mount_point: str, directories: set[str]) -> list[str]:
    """Return arguments that stop renames of `directories`, which are under `mount_point`.

    Linux never renames a mount point, so each directory gets a mount. These lie under the final
    mount of `mount_point`, because a file cannot be renamed across a visible mount.
    """
    pinning_args = [*("--tmpfs", directory) for directory in sorted(directories, reverse=True)]
    return ["--bind", mount_point, mount_point, *pinning_args]


def get_unavailable_reason() -> str | None:
    """Return why bubblewrap cannot be used on this machine, with the fix, or None if it can."""
    if (program := shutil.which("bwrap")) is None:
        return "bubblewrap is not installed (on Linux, install the package bubblewrap)"
    if probe_error := _probe_bubblewrap(program, SandboxPolicy()):
        return f"bubblewrap cannot start ({probe_error}); allow it to create user namespaces"
    return None


def has_overlays() -> bool:
    """Return whether bubblewrap can apply `SandboxPolicy.overlay_mounts` on this machine."""
    policy = SandboxPolicy(overlay_mounts=(("/usr/bin", "/probe"),))
    program = shutil.which("bwrap")
    return program is not None and not _probe_bubblewrap(program, policy)


@cache
def _probe_bubblewrap(program: str, policy: SandboxPolicy) -> str | None:
    """Run an empty command under `policy`. Return the error, or None if it succeeds."""
    argv = build_sandbox_argv(policy, ["/bin/sh", "-c", ":"], "/")
    result = subprocess.run(argv, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    if result.returncode == 0:
        return None
    return result.stderr.decode(errors="replace").strip() or f"{program} exited {result.returncode}"
