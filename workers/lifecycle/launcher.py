"""Start a worker: record it, create its worktree, start its process and send it the environment."""

import os
import shutil
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.files import LockBusyError, acquire_file_lock
from travis.json_lines import JsonLineReader, encode_json_line
from travis.mailbox import transitions
from travis.mailbox.branch_index import record_branch
from travis.mailbox.records import LaunchConfig, Message, Task, Worker, generate_id
from travis.mailbox.states import LIVE_WORKER_STATES
from travis.mailbox.store import Store
from travis.settings import load_project
from travis.workers.config import get_orchestration_settings
from travis.workers.git import worktrees
from travis.workers.git.private_repository import prepare_workspace
from travis.workers.lifecycle import hosts, liveness
from travis.workers.lifecycle.fork_server import (
    START_TIMEOUT_SECONDS,
    connect_to_new_process,
    send_start_request,
)
from travis.workers.lifecycle.ports import find_free_port_range
from travis.workers.paths import get_worker_file_path
from travis.workers.tasks.agent_types import get_worker_type

_ALLOCATION_TIMEOUT_SECONDS = 60


class Handshake(msgspec.Struct, frozen=True):
    """The launcher's first message to a new worker process.

    The worker sends its pid and waits for a line, which says that its workspace exists. It then
    sends an error message, or null once it is ready.
    """

    generation: int
    worker_type: str
    use_tmux: bool
    database_path: str


def count_local_workers(live_workers: Iterable[Worker]) -> int:
    """Return how many of `live_workers` count against this machine's worker limit."""
    return sum(not worker.launch.scheduler for worker in live_workers)


def _require_free_slot(store: Store, worker_limit: int) -> None:
    live_count = count_local_workers(store.find(Worker, status=LIVE_WORKER_STATES))
    message = (
        f"{live_count} workers are live, and the limit is {worker_limit}. Release one, or wait."
    )
    require(live_count < worker_limit, ErrorCode.WORKER_LIMIT, message)


def build_worker_record(store: Store, task: Task, launch: LaunchConfig) -> Worker:
    workspace = worktrees.get_workspace_path(store, launch)
    return Worker(
        id=generate_id("worker"),
        run_id=task.run_id,
        task_id=task.id,
        launch=launch,
        workspace=str(workspace),
    )


@contextmanager
def acquire_allocation_lock(store: Store) -> Iterator[None]:
    """Exclude other launchers between checking a worker's resources and recording the worker.

    The checks run git and probe ports, so they must not hold the store's write lock.
    """
    path = store.directory / "allocation.lock"
    try:
        with acquire_file_lock(path, _ALLOCATION_TIMEOUT_SECONDS):
            yield
    except LockBusyError:
        raise TravisError(
            ErrorCode.STORE_UNAVAILABLE,
            f"Another process has held {path} for {_ALLOCATION_TIMEOUT_SECONDS} s. Retry later.",
        ) from None


def allocate_resources(store: Store, worker: Worker, worker_limit: int) -> Worker:
    """Return `worker` with a port range, or raise if its slot, branch or workspace is not free.

    The caller holds the allocation lock until it has called `register_worker`.
    """
    if worker.launch.scheduler:  # its machine allocates them
        return worker
    _require_free_slot(store, worker_limit)
    worktrees.require_free_workspace(store, worker.launch, Path(worker.workspace))
    return msgspec.structs.replace(worker, first_port=find_free_port_range(store))


def register_worker(store: Store, worker: Worker) -> Worker:
    """Record a `worker` from `allocate_resources`. The caller holds its lease."""
    if worker.launch.branch:
        record_branch(store.directory, worker.launch.repository, worker.launch.branch)
    return store.add(worker)


def restart_worker(
    store: Store, worker_id: str, worker_limit: int, before_start: Callable[[], object] = ignore
) -> Worker:
    """Restart a worker in its session and worktree, unless it is running.

    `before_start` runs in the transaction that records the restart.
    """
    with liveness.acquire_lease(store, worker_id):
        liveness.reconcile_workers(store)
        liveness.wait_for_exit(store, worker_id)
        with acquire_allocation_lock(store):
            first_port = find_free_port_range(store)
            with store.write_transaction():
                worker = store.get(Worker, worker_id)
                # This process holds the lease, so a `starting` worker has lost its launcher.
                if worker.status == "starting" and not liveness.is_lock_held(store, worker_id):
                    worker = transitions.apply_event(store, worker, "lose")
                if worker.status in LIVE_WORKER_STATES:
                    return worker
                if worker.launch.scheduler:
                    first_port = None
                else:
                    _require_free_slot(store, worker_limit)
                before_start()
                worker = store.get(Worker, worker_id)
                worker = transitions.apply_event(
                    store, worker, "start", generation=worker.generation + 1, first_port=first_port
                )
        return launch_process(store, worker)


def launch_process(store: Store, worker: Worker) -> Worker:
    """Make a `starting` worker `ready`, or stop it and raise. The caller holds its lease.

    A worker for a cluster stays `starting`, until the conductor's relay has placed it.
    """
    if worker.launch.scheduler:
        return worker
    pid = None
    try:
        settings = get_orchestration_settings(
            load_project(Path(worker.launch.repository), worker.launch.approve)
        )
        handshake = Handshake(
            worker.generation,
            get_worker_type(worker.launch.agent, settings),
            use_tmux=settings.host == "auto" and not worker.slot and bool(shutil.which("tmux")),
            database_path=str(store.database_path),
        )
        with connect_to_new_process(store, "worker") as connection:
            send_start_request(connection, "worker", worker.id, liveness.build_daemon_environment())
            connection.sendall(encode_json_line(handshake))
            # Create the worktree while the worker's process and pane start.
            packet = store.find_last(Message, task_id=worker.task_id, kind=transitions.PACKET_KINDS)
            prepare_workspace(store, worker, packet.payload["commit"] if packet else None)
            with suppress(BrokenPipeError):  # the worker may have sent an error and exited
                connection.sendall(encode_json_line(None))
            reader = JsonLineReader(connection.recv)
            pid = reader.read(int)
            if (error_message := reader.read(str | None)) is not None:
                raise TravisError(
                    ErrorCode.WORKER_START_FAILED, f"The worker cannot start. {error_message}"
                )
    except (TravisError, OSError, EOFError) as error:
        if isinstance(error, TimeoutError) and pid:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            hosts.remove_pane_pipe(store, worker)
        raise _handle_start_failure(store, worker, error) from None
    return store.get(Worker, worker.id)


def _handle_start_failure(store: Store, worker: Worker, error: Exception) -> TravisError:
    if isinstance(error, ConnectionError | EOFError):
        # It was killed or it crashed. The next `reconcile_workers` marks it as lost.
        log_path = get_worker_file_path(store, worker.id, "log")
        return TravisError(
            ErrorCode.WORKER_DIED, f"The worker died during start-up. See {log_path}."
        )
    transitions.stop_worker(store, worker.id)
    if isinstance(error, TimeoutError):
        return TravisError(
            ErrorCode.WORKER_START_TIMEOUT,
            f"The worker was not ready in {START_TIMEOUT_SECONDS} s.",
        )
    if isinstance(error, TravisError):
        return error
    return TravisError(ErrorCode.WORKER_START_FAILED, f"The worker cannot start: {error}.")
