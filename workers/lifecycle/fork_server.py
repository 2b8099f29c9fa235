"""Start conductors and workers by forking a process that has imported their modules.

A fork takes a few milliseconds and shares those modules' memory. The server starts with a minimal
environment and forks before it reads from a connection, so it never holds a provider key. It has
no state: it exits with its last child, and the next launcher replaces one that was killed.
On macOS there is no server, and each process is a new interpreter.
"""

import gc
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from travis.json_lines import JsonLineReader, encode_json_line
from travis.mailbox.store import Store
from travis.workers.paths import hash_text

type ProcessRole = Literal["conductor", "worker"]

START_TIMEOUT_SECONDS = 30
PROCESS_NAMES = {"conductor": "travis-conduct", "worker": "travis-worker"}  # at most 15 bytes
# A process reads these when it starts, so a fork cannot follow a change to them.
_INTERPRETER_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME")
# Enough to start Python or tmux.
_STARTUP_VARIABLES = ("HOME", "PATH", "LANG", "LC_ALL", "TERM", *_INTERPRETER_VARIABLES)
# On macOS, the proxy settings and the trust store are system APIs that are unsafe after a fork.
CAN_FORK = sys.platform != "darwin"


class StartRequest(msgspec.Struct, frozen=True):
    role: ProcessRole
    record_id: str  # of the conductor's run, or of the worker
    env: list[tuple[bytes, bytes]]


class ForkedProcess(msgspec.Struct, frozen=True):
    """What a new process has received from its launcher."""

    request: StartRequest
    descriptors: list[int]
    connection: socket.socket
    reader: JsonLineReader  # for the messages after `request`


def get_startup_environment() -> dict[str, str]:
    return {name: os.environ[name] for name in _STARTUP_VARIABLES if name in os.environ}


def get_server_address(socket_directory: Path) -> Path:
    """Return the socket of the server whose children inherit what a child of this process would."""
    inherited_state = (
        (sys.executable, __file__, os.stat(__file__).st_mtime_ns),
        [os.environ.get(name) for name in _INTERPRETER_VARIABLES],
        [resource.getrlimit(kind) for name, kind in vars(resource).items() if "RLIMIT_" in name],
        (_get_umask(socket_directory), os.getpriority(os.PRIO_PROCESS, 0), sorted(os.getgroups())),
    )
    return socket_directory / f"{hash_text(repr(inherited_state))[:24]}.fork"


def _get_umask(directory: Path) -> int:
    """Return the umask, from a temporary file in `directory`. `os.umask` is not thread-safe."""
    path = directory / f"{os.urandom(12).hex()}.umask"
    path.touch(0o777)
    try:
        return ~path.stat().st_mode & 0o777
    finally:
        path.unlink()


def connect_to_new_process(store: Store, role: ProcessRole) -> socket.socket:
    """Return a connection to a new process, without waiting for it to start.

    The process waits for `send_start_request`, and exits if the connection closes first.
    """
    if not CAN_FORK:
        connection, process_connection = socket.socketpair()
        connection.settimeout(START_TIMEOUT_SECONDS)
        with process_connection:
            _spawn_daemon(process_connection)
        return connection
    address = get_server_address(store.socket_directory)
    with suppress(FileNotFoundError, ConnectionRefusedError):
        return _connect(address)
    return start_server(address, role)


def start_server(address: Path, role: ProcessRole) -> socket.socket:
    """Start a server at `address`, and return a connection to its first child."""
    # Launchers that get here together each start a server, and later ones use the last.
    temporary_address = address.with_stem(os.urandom(12).hex())
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(temporary_address))
        listener.listen()
        connection = _connect(temporary_address)
        inode = temporary_address.stat().st_ino
        temporary_address.replace(address)
        _spawn_daemon(listener, role, str(address), str(inode))
    return connection


def _connect(address: Path) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(START_TIMEOUT_SECONDS)
        connection.connect(str(address))
        return connection.dup()


def _spawn_daemon(inherited_socket: socket.socket, *args: str) -> None:
    """Start `travis.ui.daemon` as an orphan, which the caller need not reap."""
    # -P keeps a repository's own `travis` directory off the import path.
    argv = [sys.executable, "-P", "-m", "travis.ui.daemon", str(inherited_socket.fileno()), *args]
    subprocess.run(
        ["/bin/sh", "-c", '"$@" >/dev/null 2>&1 &', "sh", *argv],
        cwd="/",
        env=get_startup_environment(),
        stdin=subprocess.DEVNULL,
        pass_fds=[inherited_socket.fileno()],
        start_new_session=True,
        check=True,
    )


def send_start_request(
    connection: socket.socket,
    role: ProcessRole,
    record_id: str,
    env: Mapping[str, str],
    descriptors: Sequence[int] = (),
) -> None:
    """Give the process its role and environment. It also inherits `descriptors`."""
    encoded_env = [(os.fsencode(name), os.fsencode(value)) for name, value in env.items()]
    socket.send_fds(connection, [b"\0"], descriptors)
    connection.sendall(encode_json_line(StartRequest(role, record_id, encoded_env)))


def serve_forks(
    listener: socket.socket,
    address: Path,
    inode: int,
    start_time: float,
    after_fork: Callable[[int], None],
) -> ForkedProcess | None:
    """Fork for each connection, and return in each child. Return None when a process must exit.

    The server calls `after_fork` with the number of forks so far. If a module has changed since
    `start_time`, it executes itself again, and keeps its listener and its children.
    """
    wakeup_reader, wakeup_writer = socket.socketpair()
    for server_socket in (listener, wakeup_writer):
        server_socket.setblocking(False)
    signal.set_wakeup_fd(wakeup_writer.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda number, frame: None)
    fork_count, is_closing = 0, False
    while True:
        # Not before the first fork, or a timestamp in the future would cause a loop.
        has_request = select.select([listener], [], [], 0)[0]
        if fork_count and has_request and _has_changed_module(start_time):
            os.execv(sys.executable, sys.orig_argv)
        try:
            connection, _ = listener.accept()
        except BlockingIOError:
            if _reap_children():
                if wakeup_reader in select.select([listener, wakeup_reader], [], [])[0]:
                    wakeup_reader.recv(4096)
            elif is_closing:
                return None
            else:
                is_closing = True  # accept once more, for a launcher that has just connected
                with suppress(FileNotFoundError):
                    if address.stat().st_ino == inode:
                        address.unlink()
            continue
        gc.freeze()  # a collection in a child would copy every page that holds an object
        if os.fork() == 0:
            signal.set_wakeup_fd(-1)
            for server_socket in (listener, wakeup_reader, wakeup_writer):
                server_socket.close()
            return receive_start_request(connection)
        connection.close()
        fork_count += 1
        after_fork(fork_count)


def _reap_children() -> bool:
    """Reap the children that have exited, and return whether any is still running."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _has_changed_module(start_time: float) -> bool:
    """Return whether the file of an imported module was changed or removed after `start_time`."""
    paths = [
        getattr(module, "__file__", None)
        for name, module in sys.modules.copy().items()
        if name.partition(".")[0] not in sys.stdlib_module_names
    ]
    try:
        # An installer can preserve the modification time, but not this one.
        return any(os.stat(path).st_ctime > start_time for path in paths if path)
    except OSError:
        return True


def receive_start_request(connection: socket.socket) -> ForkedProcess | None:
    """Detach this process, and apply its launcher's request. Return None if it sends none."""
    os.setsid()
    # `nohup` and a shell's background jobs ignore some of these, and commands would inherit that.
    for signal_number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        signal.signal(signal_number, signal.SIG_DFL)
    connection.set_inheritable(False)
    connection.setblocking(True)
    reader = JsonLineReader(connection.recv)
    try:
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
        request = reader.read(StartRequest)
    except EOFError, ConnectionError, msgspec.DecodeError:
        return None  # the launcher died, or did not need this process
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    os.environb.clear()
    os.environb.update(request.env)
    time.tzset()
    with suppress(OSError):  # on Linux, this is the name in `ps` and `top`
        Path("/proc/self/comm").write_text(PROCESS_NAMES[request.role])
    return ForkedProcess(request, descriptors, connection, reader)
