"""Find the processes of a test, and share one fork server among tests to save its imports."""

import os
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from support import wait_until
from support.commands import GUARD_DIRECTORY
from travis.paths import ensure_socket_directory
from travis.workers.lifecycle import fork_server

# The first child of each shared server. It waits for a request, which keeps its parent running.
_idle_children = []


@contextmanager
def run_shared_fork_server():
    """Yield the address of a fork server whose children belong to the current test."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        address = Path(directory, "shared.fork")
        with patch.dict(os.environ, HOME=directory, PYTHONPATH=GUARD_DIRECTORY):
            connection = fork_server.start_server(address, "worker")
        with connection:
            yield address


def use_fork_server(home, shared_address):
    """Make the store in `home` start its conductors and workers at `shared_address`."""
    if not _idle_children:
        _idle_children.append(wait_until(lambda: _find_first_child(shared_address)))
    fork_server.get_server_address(get_socket_directory(home)).symlink_to(shared_address)


def _find_first_child(address):
    processes = psutil.process_iter(["cmdline", "ppid"])
    matches = {p.pid: p for p in processes if str(address) in (p.info["cmdline"] or ())}
    children = [p for p in matches.values() if p.info["ppid"] in matches]
    return next(
        (p for p in children if p.info["cmdline"][0] != "/bin/sh" and _leads_session(p)), None
    )


def _leads_session(process):
    with suppress(ProcessLookupError):
        return os.getsid(process.pid) == process.pid
    return False


def get_socket_directory(home):
    return ensure_socket_directory(home / ".travis234/agent/orchestration")


def list_test_processes(home):
    """Return the processes that were started with `home`, or forked by the shared server."""
    server_pids, processes = {child.ppid() for child in _idle_children}, []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid == os.getpid() or process in _idle_children:
                continue
            if process.ppid() in server_pids or process.environ().get("HOME") == str(home):
                processes.append(process)
    return processes
