"""Find and kill every process that an owner started, even after the owner was killed.

An owner tag is an environment variable, so it is inherited through forks, new sessions and daemons.
Each owner has its own variable, so tags nest. A process can clear its environment; in a sandbox the
tags are therefore also in the path of a marker mount, which it cannot remove.
"""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
lazy import shutil
lazy import sys

lazy import psutil

MARKER_MOUNT_POINT = "/dev/.travis234-owners"
_TAG_VARIABLE_PREFIX = "TRAVIS234_OWNER_"
# A process can fork between the listing and the signal, so passes repeat until none is found.
_MAX_REAP_PASSES = 50
_MAX_SCANNED_PIDS = 200
_KERNEL_PARENT_PIDS = (0, 2)  # the parents of kernel threads, which have no command line


def generate_owner_tag() -> str:
    return os.urandom(12).hex()


def add_owner_tag(env: Mapping[str, str], owner_tag: str) -> dict[str, str]:
    return {**env, _TAG_VARIABLE_PREFIX + owner_tag: "1"}


def remove_owner_tags(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` for a process that must outlive the process that starts it."""
    return {name: value for name, value in env.items() if not name.startswith(_TAG_VARIABLE_PREFIX)}


def tag_marker_mount(argv: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """Return `argv` with the owner tags of `env` in the path of its marker mount, if it has one."""
    tagged_argv = list(argv)
    if MARKER_MOUNT_POINT in tagged_argv:
        names = [name for name in env if name.startswith(_TAG_VARIABLE_PREFIX)]
        tagged_argv[tagged_argv.index(MARKER_MOUNT_POINT)] = "/".join(
            [MARKER_MOUNT_POINT, *names, "end"]
        )
    return tagged_argv


class _MarkerMountFinder:
    """Reads the mount table once for each mount namespace other than this process's."""

    def __init__(self, owner_tag: str) -> None:
        self._marker = f"/{_TAG_VARIABLE_PREFIX}{owner_tag}/".encode()
        self._results_by_namespace: dict[str, bool] = {}
        with suppress(OSError):
            self._results_by_namespace[os.readlink("/proc/self/ns/mnt")] = False

    def has_marker(self, pid: int) -> bool:
        try:
            namespace = os.readlink(f"/proc/{pid}/ns/mnt")
            if namespace in self._results_by_namespace:
                return self._results_by_namespace[namespace]
            is_marked = self._marker in Path(f"/proc/{pid}/mountinfo").read_bytes()
        except OSError:
            return False
        self._results_by_namespace[namespace] = is_marked
        return is_marked


def may_have_escaped_group(leader_pid: int, owner_tag: str) -> bool:
    """Return whether a short command may have left a process outside its process group.

    Linux allocates process ids in order, so only those after `leader_pid` are examined.
    """
    last_scanned_pid = leader_pid
    try:
        # An examined process may fork and exit first, so repeat until no new id appears.
        while (
            newest_pid := int(Path("/proc/sys/kernel/ns_last_pid").read_bytes())
        ) != last_scanned_pid:
            if not last_scanned_pid < newest_pid < leader_pid + _MAX_SCANNED_PIDS:
                return True
            if any(
                _has_escaped_group(pid, leader_pid, owner_tag)
                for pid in range(last_scanned_pid + 1, newest_pid + 1)
            ):
                return True
            last_scanned_pid = newest_pid
    except OSError:
        return True
    return False


def _has_escaped_group(pid: int, leader_pid: int, owner_tag: str) -> bool:
    try:
        if os.getpgid(pid) in (leader_pid, os.getpgrp()):
            return False
        environment = Path(f"/proc/{pid}/environ").read_bytes()
    except OSError:
        return False
    if not environment or owner_tag.encode() in environment:  # it is empty during an exec
        return True
    return _MarkerMountFinder(owner_tag).has_marker(pid)


def reap_tagged_processes(owner_tag: str) -> None:
    """Kill every process that has `owner_tag` in its environment or in its marker mount."""
    for _ in range(_MAX_REAP_PASSES):
        owned_processes, has_pending_exec = _find_owned_processes(owner_tag)
        needs_another_pass = has_pending_exec
        for process in owned_processes:
            with suppress(psutil.Error):
                process.kill()
                needs_another_pass = True
        if not needs_another_pass:
            return
        time.sleep(0.001)


def _find_owned_processes(owner_tag: str) -> tuple[list[psutil.Process], bool]:
    """Return (the processes of `owner_tag`, whether an exec in progress may hide another).

    macOS reports an empty environment for system programs, such as `sleep`. A process with an
    empty environment is therefore owned if its parent or the leader of its session is.
    """
    variable, marker_finder = _TAG_VARIABLE_PREFIX + owner_tag, _MarkerMountFinder(owner_tag)
    owned: dict[int, psutil.Process] = {}
    related_pids: dict[psutil.Process, set[int]] = {}
    has_pending_exec = False
    for pid in set(psutil.pids()) - {os.getpid()}:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            environment = process.environ()
            if variable in environment or marker_finder.has_marker(pid):
                owned[pid] = process
            elif not environment and (parent_pid := process.ppid()) not in _KERNEL_PARENT_PIDS:
                if process.cmdline():
                    related_pids[process] = {parent_pid, os.getsid(pid)}
                else:
                    has_pending_exec = True
    while members := [p for p, pids in related_pids.items() if not pids.isdisjoint(owned)]:
        for process in members:
            owned[process.pid] = process
            del related_pids[process]
    return list(owned.values()), has_pending_exec


if __name__ == "__main__":  # run by the watchdog, with an owner tag and directories to remove
    reap_tagged_processes(sys.argv[1])
    for scratch_directory in sys.argv[2:]:
        shutil.rmtree(scratch_directory, ignore_errors=True)
