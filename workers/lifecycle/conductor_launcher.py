"""Start or restart the conductor process of a run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
lazy import socket

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import LockBusyError, acquire_file_lock, is_locked
from travis.mailbox.records import Run
from travis.mailbox.store import Store
from travis.workers.lifecycle.liveness import build_daemon_environment
from travis.workers.paths import ensure_parent_directory, get_conductor_lock_path, shorten_id
from travis.workers.tasks.queries import has_conductor
lazy from travis.workers.lifecycle.fork_server import connect_to_new_process, send_start_request

_EXIT_TIMEOUT_SECONDS = 300  # a conductor finishes the worker starts that it has begun


def get_run_path_variable(run: Run) -> dict[str, str]:
    """Return the PATH of the shell that started `run`, as an environment mapping."""
    return {"PATH": run.search_path} if run.search_path else {}


def ensure_conductor(store: Store, run: Run, idle_connection: socket.socket | None = None) -> None:
    """Start the run's conductor if it needs one and has none.

    `idle_connection` is from an earlier `connect_to_new_process`.
    """
    if not run.conducting or has_conductor(store, run.id) or is_being_replaced(store, run.id):
        return
    lock_path = ensure_parent_directory(get_conductor_lock_path(store, run.id))
    with suppress(LockBusyError), acquire_file_lock(lock_path, timeout_seconds=0.05) as lock_fd:
        _start_conductor(store, run, lock_fd, idle_connection)


def is_being_replaced(store: Store, run_id: str) -> bool:
    """Return whether the run's conductor must exit, and leave the next start to another process."""
    return is_locked(_get_replacement_lock_path(store, run_id))


@contextmanager
def replace_conductor(store: Store, run_id: str) -> Iterator[None]:
    """Stop the run's conductor, run the block, and start one with this process's environment.

    Workers inherit their provider keys from the conductor, and keys are never stored.
    """
    lock_path = ensure_parent_directory(get_conductor_lock_path(store, run_id))
    with ExitStack() as stack:
        try:
            replacement_lock_path = _get_replacement_lock_path(store, run_id)
            stack.enter_context(acquire_file_lock(replacement_lock_path, _EXIT_TIMEOUT_SECONDS))
            store.notify_subscribers(run_id)
            lock_fd = stack.enter_context(acquire_file_lock(lock_path, _EXIT_TIMEOUT_SECONDS))
        except LockBusyError:
            raise TravisError(
                ErrorCode.WORKER_STOP_FAILED,
                f"The conductor of run {shorten_id(run_id)} has not stopped within "
                f"{_EXIT_TIMEOUT_SECONDS} s. Nothing was changed. Retry later.",
            ) from None
        try:
            yield
        finally:
            if (run := store.get(Run, run_id)).conducting:
                _start_conductor(store, run, lock_fd)


def _get_replacement_lock_path(store: Store, run_id: str) -> Path:
    return get_conductor_lock_path(store, run_id).with_suffix(".replacement")


def _start_conductor(
    store: Store, run: Run, lock_fd: int, idle_connection: socket.socket | None = None
) -> None:
    """Start a conductor that inherits `lock_fd`, so that a second conductor can never start."""
    env = build_daemon_environment() | get_run_path_variable(run)
    if idle_connection:
        with suppress(ConnectionError):  # its process was killed while it waited
            send_start_request(idle_connection, "conductor", run.id, env, [lock_fd])
            return
    with connect_to_new_process(store, "conductor") as connection:
        send_start_request(connection, "conductor", run.id, env, [lock_fd])
