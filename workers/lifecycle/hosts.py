"""Show a worker's activity in a pane of a private tmux server.

The pane runs `cat` on a named pipe that the worker writes to. It closes when the worker exits, and
the worker continues if it is closed first.
"""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

lazy import psutil
lazy from libtmux import Server
lazy from libtmux.exc import LibTmuxException

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.records import Worker
from travis.mailbox.store import Store
from travis.workers.lifecycle.fork_server import get_startup_environment
from travis.workers.paths import get_tmux_session_name


class Pane(NamedTuple):
    descriptor: int  # non-blocking, so that a stopped or closed pane cannot stall the worker
    server: psutil.Process | None  # None if tmux was killed at once


def get_tmux_socket_path(store: Store) -> Path:
    return store.socket_directory / "tmux"


@contextmanager
def open_pane(store: Store, worker: Worker) -> Iterator[Pane]:
    path = _get_pipe_path(store, worker)
    path.unlink(missing_ok=True)
    os.mkfifo(path, 0o600)
    descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
    try:
        server_pid, server = _create_session(store, worker.id, ["cat", str(path)]), None
        with suppress(psutil.Error):
            server = psutil.Process(server_pid)
        yield Pane(descriptor, server)
    finally:
        remove_pane_pipe(store, worker)
        os.close(descriptor)


def remove_pane_pipe(store: Store, worker: Worker) -> None:
    """Remove the pipe of a worker that has exited, and wake a `cat` that still waits to open it."""
    path = _get_pipe_path(store, worker)
    with suppress(FileNotFoundError), path.open("r+b", buffering=0):
        path.unlink()


def _get_pipe_path(store: Store, worker: Worker) -> Path:
    return store.socket_directory / f"{worker.id}.{worker.generation}.pane"


def _create_session(store: Store, worker_id: str, argv: list[str]) -> int:
    """Run `argv` in the session of `worker_id`, and return the pid of the tmux server."""
    # This does not use libtmux, for two reasons. It would pass this process's whole environment,
    # with the provider keys, to the server that it starts. And importing it would add about 90 ms
    # to the start-up of every worker.
    tmux_argv = ["tmux", "-u", "-f", os.devnull, "-S", str(get_tmux_socket_path(store))]
    new_session_args = [
        "new-session",
        "-d",
        "-P",
        "-F",
        "#{pid}",
        "-s",
        get_tmux_session_name(worker_id),
    ]
    for retry_delay in (0.02, 0.1, 0.5, 2):
        result = subprocess.run(
            [*tmux_argv, *new_session_args, "-x", "160", "-y", "50", "--", *argv],
            cwd="/",
            env=get_startup_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            start_new_session=True,
        )
        if result.stdout.strip().isdigit():
            return int(result.stdout)
        # The server may be exiting, or may still have the pane of the previous generation.
        if "duplicate session" in result.stderr:
            with suppress(LibTmuxException):  # the session has ended meanwhile
                _get_tmux_server(store).kill_session(f"={get_tmux_session_name(worker_id)}")
        time.sleep(retry_delay)
    raise TravisError(
        ErrorCode.WORKER_START_FAILED,
        f"tmux cannot create a session: {result.stderr.strip()}. "
        'Set `orchestration.host` to "process" to run workers without tmux.',
    )


def _get_tmux_server(store: Store) -> Server:
    return Server(socket_path=get_tmux_socket_path(store))


def restore_tmux_socket(store: Store, pane: Pane) -> None:
    """Make the tmux server of `pane` recreate its socket, if that was removed."""
    # No command can reach a server without a socket, so tmux defines a signal for this.
    if pane.server and not get_tmux_socket_path(store).exists():
        with suppress(psutil.Error):
            pane.server.send_signal(signal.SIGUSR1)


def has_pane(store: Store, worker_id: str) -> bool:
    return bool(shutil.which("tmux")) and _get_tmux_server(store).has_session(
        get_tmux_session_name(worker_id)
    )


def build_attach_command(store: Store, worker_id: str) -> list[str]:
    """Return the argv that attaches read-only, so that no key press reaches the worker."""
    # An argv, because libtmux captures tmux's output and the client needs the user's terminal.
    # This server is not the user's own, so it is safe to attach from inside their tmux.
    tmux_argv = ["env", "-u", "TMUX", "tmux", "-S", str(get_tmux_socket_path(store))]
    return [*tmux_argv, "attach", "-r", "-t", f"={get_tmux_session_name(worker_id)}"]
