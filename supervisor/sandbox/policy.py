"""A sandbox policy, and the mount table that it implies.

The bubblewrap command line, the file tools' access checks and the explanations of blocked commands
are all derived from the one table that `build_mount_table` returns, so they cannot disagree.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

SYSTEM_PATHS = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/sys"),
    *("/nix/store", "/run/current-system", "/gnu/store", "/snap"),
)
# Unix sockets stay reachable under a read-only mount, and root can read its own secrets.
_HIDDEN_WHEN_ISOLATED = (
    "/run",
    "/var/tmp",
    "/usr/src",
    "/etc/shadow",
    "/etc/gshadow",
    "/etc/ssl/private",
)
_MAX_SYMLINK_DEPTH = 40

PathPairs = tuple[tuple[str, str], ...]


class SandboxPolicy(NamedTuple):
    """What a process may access. Every other path is absent, and /tmp is new and empty.

    Where paths nest, the deeper one decides. `readable_paths=("/",)` shows the whole file system.
    Each mount is a pair (host path, path in the sandbox).
    """

    readable_paths: tuple[str, ...] = SYSTEM_PATHS
    writable_mounts: PathPairs = ()
    # Writes are discarded; needs `bubblewrap.has_overlays()`. Mounts at one path are stacked.
    overlay_mounts: PathPairs = ()
    hidden_paths: tuple[str, ...] = ()  # host paths, masked wherever they would be visible
    network: bool = False
    isolated: bool = True  # False shares the host's PID, IPC, UTS and network namespaces
    read_only_mounts: PathPairs = ()
    # Pairs (copy, host file): the copy appears, read-only, wherever the file would be visible.
    replaced_files: PathPairs = ()
    devices: tuple[str, ...] = ()  # host paths under /dev to pass through
    variables: tuple[tuple[str, str], ...] = ()  # pairs (name, value) to set in the sandbox


class Mount(NamedTuple):
    kind: Literal["read", "write", "overlay", "copy", "hidden", "tmpfs", "dev", "proc", "device"]
    source: str = ""  # the host path; for `hidden`, the one that is masked
    upper_sources: tuple[str, ...] = ()  # for `overlay`: the layers over `source`, lowest first


MountTable = Mapping[str, Mount]
_DIRECTORY_MOUNT_KINDS = ("read", "write", "overlay")
_KINDS_WITH_HOST_FILES = ("read", "write", "overlay", "copy", "device")


def build_mount_table(policy: SandboxPolicy) -> dict[str, Mount]:
    """Return the mounts for `policy` by path in the sandbox, parents before their children."""
    mounts = {"/dev": Mount("dev"), "/proc": Mount("proc"), "/tmp": Mount("tmpfs")}
    readable_paths, hidden_paths = list(policy.readable_paths), list(policy.hidden_paths)
    if policy.isolated:
        hidden_paths += _HIDDEN_WHEN_ISOLATED
    if policy.network:
        readable_paths.append(os.path.realpath("/etc/resolv.conf"))
    mounts |= {path: Mount("device", path) for path in policy.devices}
    mounts |= {path: Mount("read", path) for path in readable_paths if os.path.exists(path)}
    mounts |= {path: Mount("read", source) for source, path in policy.read_only_mounts}
    mounts |= {path: Mount("write", source) for source, path in policy.writable_mounts}
    for path in {path for _, path in policy.overlay_mounts}:
        source, *upper_sources = (
            source for source, point in policy.overlay_mounts if point == path
        )
        mounts[path] = Mount("overlay", source, tuple(upper_sources))
    covers = {
        os.path.realpath(path): Mount("copy", copy_path)
        for copy_path, path in policy.replaced_files
        if os.path.isfile(path)
    }
    for path in map(os.path.realpath, filter(os.path.exists, hidden_paths)):
        covers[path] = Mount("hidden", path)
    return _merge_mounts(mounts, covers)


def _merge_mounts(mounts: MountTable, covers: MountTable) -> dict[str, Mount]:
    """Return `mounts` with each of `covers`, keyed by host path, wherever that path is visible."""
    real_sources = {
        path: os.path.realpath(mount.source)
        for path, mount in mounts.items()
        if mount.kind in _DIRECTORY_MOUNT_KINDS
    }
    candidates = {
        (_rebase_path(host_path, source, path), path): cover
        for host_path, cover in covers.items()
        for path, source in real_sources.items()
        if is_within(host_path, source)
    }
    table: dict[str, Mount] = {}
    for path in sorted({*mounts, *(path for path, _ in candidates)}):
        parent = find_mount_point(table, path)
        if mount := mounts.get(path):
            # A path under a read-only bind is visible already, and may be a symlink there, which
            # cannot be a mount point.
            is_redundant = mount == Mount("read", path) and parent and table[parent].kind == "read"
            if not is_redundant:
                table[path], parent = mount, path
        is_parent_visible = parent and table[parent].kind in _DIRECTORY_MOUNT_KINDS
        if is_parent_visible and (cover := candidates.get((path, parent or ""))):
            table[path] = cover
    return table


def is_within(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or is under it. Both must be normalized."""
    return (path + "/").startswith(directory.rstrip("/") + "/")


def list_outermost_paths(paths: Iterable[str]) -> list[str]:
    """Return the distinct normalized `paths` that are not under another one of them."""
    distinct_paths = dict.fromkeys(paths)
    return [
        path for path in distinct_paths if distinct_paths.keys().isdisjoint(iter_ancestors(path))
    ]


def _rebase_path(path: str, old_root: str, new_root: str) -> str:
    suffix = path[len(old_root) :].lstrip("/")
    return os.path.join(new_root, suffix) if suffix else new_root


def iter_ancestors(path: str) -> Iterator[str]:
    """Yield the ancestors of the absolute, normalized `path`, from its parent to `/`."""
    while path != (path := path.rpartition("/")[0] or "/"):
        yield path


def find_mount_point(table: MountTable, path: str) -> str | None:
    """Return the deepest mount point in `table` that is `path` or an ancestor of it."""
    if path in table:
        return path
    return next((point for point in iter_ancestors(path) if point in table), None)


def get_host_path(table: MountTable, path: str) -> str | None:
    """Return the host path of `path` in the sandbox, or None if no host file is visible there."""
    point = find_mount_point(table, path)
    if point is None or table[point].kind not in _KINDS_WITH_HOST_FILES:
        return None
    return _rebase_path(path, point, table[point].source)


def get_sandbox_path(policy: SandboxPolicy, host_path: str) -> str:
    """Return the path in the sandbox of `host_path`, which differs in a private directory."""
    for source, point in policy.writable_mounts:
        if source != point and is_within(host_path, source):
            return _rebase_path(host_path, source, point)
    return host_path


def resolve_symlinks(table: MountTable, path: str) -> str:
    """Return the absolute `path` with its symlinks resolved as a sandboxed process would."""
    resolved_path, remaining_names, depth = "/", path.split("/")[::-1], 0
    while remaining_names:
        candidate = os.path.normpath(os.path.join(resolved_path, remaining_names.pop()))
        host_path = None if candidate in table else get_host_path(table, candidate)
        if not (host_path and os.path.islink(host_path)):
            resolved_path = candidate
            continue
        if (depth := depth + 1) > _MAX_SYMLINK_DEPTH:
            raise OSError(f"{path} has too many levels of symbolic links")
        target = os.readlink(host_path)
        remaining_names += target.split("/")[::-1]
        if target.startswith("/"):
            resolved_path = "/"
    return resolved_path
