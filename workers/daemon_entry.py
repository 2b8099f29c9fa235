"""The main function of the fork server and of its children, for `travis.ui.daemon`."""

import importlib
import socket
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from travis.workers.lifecycle.fork_server import ForkedProcess, receive_start_request, serve_forks
from travis.workers.tasks.activity_log import ActivityEntry
lazy from travis.workers.conductor.main import run_conductor
lazy from travis.workers.process.main import run_worker

# The modules that nearly every process of a role needs, including those that it imports lazily.
PRELOADED_MODULES = {
    "conductor": ["travis.workers.conductor.main", "psutil"],
    "worker": [
        "travis.workers.process.main",
        "travis.workers.runners.builtin_agent",
        "travis.actors.providers.transport",
        "travis.actors.providers.apis.openai_chat",
        "httpcore",
        "psutil",
    ],
    "gate": ["travis.workers.conductor.baseline_step", "travis.workers.conductor.judge_step"],
}
# The first conductor creates a worktree and imports the gate while the server imports the worker.
# The server imports the gate only once it has more to do than one handoff.
_MODULE_GROUPS_BY_FORK_COUNT = {1: ["worker"], 3: ["conductor", "gate"]}


def _preload_modules(groups: Iterable[str]) -> None:
    for name in [*PRELOADED_MODULES[group] for group in groups]:
        importlib.import_module(name)


def _run_server(
    listener: socket.socket, first_role: str, address: str, inode: str
) -> ForkedProcess | None:
    start_time = time.time()
    _preload_modules([first_role])
    return serve_forks(
        listener,
        Path(address),
        int(inode),
        start_time,
        lambda fork_count: _preload_modules(_MODULE_GROUPS_BY_FORK_COUNT.get(fork_count, ())),
    )


def run_daemon(args: list[str], format_activity: Callable[[ActivityEntry], str]) -> None:
    """Run the server with the `args` that its launcher gave it, then each child's role.

    If `args` has only a descriptor, it is the launcher's connection, and there is no server.
    """
    descriptor, *server_args = args
    inherited_socket = socket.socket(fileno=int(descriptor))
    process = (
        _run_server(inherited_socket, *server_args)
        if server_args
        else receive_start_request(inherited_socket)
    )
    if process and process.request.role == "worker":
        run_worker(process, format_activity)
    elif process:
        process.connection.close()
        run_conductor(process.request.record_id, *process.descriptors)
