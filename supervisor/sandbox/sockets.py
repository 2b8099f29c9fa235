"""Find the host's Unix sockets, which stay reachable under a read-only mount unless masked."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from travis.supervisor.sandbox.policy import is_within

# What stays visible in /run: name resolution, databases, and the programs of NixOS and Guix.
VISIBLE_RUNTIME_PATHS = (
    "/run/systemd/resolve",
    "/run/systemd/userdb",
    "/run/resolvconf",
    "/run/nscd",
    "/run/avahi-daemon",
    "/run/postgresql",
    "/run/mysqld",
    "/run/mariadb",
    "/run/mongodb",
    "/run/redis",
    "/run/valkey",
    "/run/memcached",
    "/run/current-system",
    "/run/opengl-driver",
    "/run/nvidia-persistenced",
)
_ALLOWED_SOCKET_PATTERN = re.compile(
    r".*/(?:\.s\.PGSQL\.\d+|(?:mysql|mariadb|mongodb|redis|valkey)[\w-]*\.sock)"
    r"|/nix/var/nix/daemon-socket/socket|/var/lib/sss/pipes/nss"
)
_LISTENING_FLAG = 0x10000


def list_listening_sockets() -> list[str]:
    """Return the absolute path of each listening Unix socket in this network namespace."""
    paths = set()
    with suppress(OSError):
        table = Path("/proc/net/unix").read_bytes()
        for flags, path in re.findall(rb"(?m)^\w+: \w+ \w+ (\w+) \w+ \w+ +\d+ (/.*)$", table):
            if int(flags, 16) & _LISTENING_FLAG:
                paths.add(os.fsdecode(path))
    return sorted(path for path in paths if Path(path).is_socket())


def is_allowed_socket(path: str) -> bool:
    """Return whether `path` is the socket of a database, a name service or the Nix store."""
    return bool(_ALLOWED_SOCKET_PATTERN.fullmatch(path))


def get_path_to_mask(socket_path: str, writable_paths: Iterable[str]) -> str:
    """Return the directory of `socket_path` if it holds only sockets to mask, else `socket_path`.

    bubblewrap fails if a path is removed just before it is masked, and the directory of a
    short-lived socket outlasts it. A directory in `writable_paths` is never masked.
    """
    directory = Path(socket_path).parent
    if any(is_within(str(directory), path) for path in writable_paths):
        return socket_path
    with suppress(OSError):
        if not any(
            is_allowed_socket(str(entry)) or (entry.exists() and not entry.is_socket())
            for entry in directory.iterdir()
        ):
            return str(directory)
    return socket_path
