"""Reconcile the store with the processes that are alive. Every function is idempotent.

A process is alive exactly while it holds its lock file. Until a new worker holds that lock, its
launcher holds a lease, which is a second lock file.
"""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import LockBusyError, acquire_file_lock, is_locked
from travis.mailbox import delivery, transitions
from travis.mailbox.records import Dispatch, Task, Worker
from travis.mailbox.states import LIVE_WORKER_STATES, WORKING_DISPATCH_STATES
from travis.mailbox.store import NOT_NULL, Store
from travis.paths import get_agent_directory
from travis.supervisor.process_tags import reap_tagged_processes, remove_owner_tags
from travis.workers.paths import (
    ensure_parent_directory,
    get_owner_tag,
    get_worker_file_path,
    get_worker_socket_path,
)
from travis.workers.tasks import activity_log
lazy from travis.workers.git.private_repository import restore_user_view
lazy from travis.workers.lifecycle.hosts import remove_pane_pipe

STOP_TIMEOUT_SECONDS = 10
_LEASE_TIMEOUT_SECONDS = 300


@contextmanager
def acquire_lease(store: Store, worker_id: str) -> Iterator[None]:
    try:
        with acquire_file_lock(
            ensure_parent_directory(get_worker_file_path(store, worker_id, "lease")),
            timeout_seconds=_LEASE_TIMEOUT_SECONDS,
        ):
            yield
    except LockBusyError:
        raise TravisError(
            ErrorCode.WORKER_CONFLICT,
            f"Another command has been starting worker {worker_id} for {_LEASE_TIMEOUT_SECONDS} s.",
        ) from None


def is_lock_held(store: Store, worker_id: str) -> bool:
    return is_locked(get_worker_file_path(store, worker_id, "lock"))


def is_alive(store: Store, worker: Worker) -> bool:
    if worker.launch.scheduler:  # only the conductor's relay can observe its death
        return worker.status in LIVE_WORKER_STATES
    # Test the lease first: a launcher releases it only after its worker holds the lock.
    is_starting = worker.status == "starting" and is_locked(
        get_worker_file_path(store, worker.id, "lease")
    )
    return is_starting or is_lock_held(store, worker.id)


def reconcile_workers(store: Store) -> None:
    """Mark each dead worker as lost, and kill the processes that it left running."""
    with store.read_transaction():
        workers = [*store.find(Worker, status="starting"), *store.find(Worker, pid=NOT_NULL)]
    for worker in workers:
        if not is_alive(store, worker):
            _mark_worker_lost(store, worker)
        elif (
            worker.status not in LIVE_WORKER_STATES
            and worker.pid
            and _get_age_seconds(worker.updated_at) > STOP_TIMEOUT_SECONDS
        ):
            with suppress(ProcessLookupError):
                os.kill(worker.pid, signal.SIGKILL)


def _mark_worker_lost(store: Store, observed_worker: Worker) -> None:
    reap_tagged_processes(get_owner_tag(observed_worker))
    remove_pane_pipe(store, observed_worker)
    if observed_worker.launch.branch and not is_alive(store, store.get(Worker, observed_worker.id)):
        with suppress(TravisError, OSError):
            restore_user_view(store, observed_worker)
    with store.write_transaction():
        worker = store.get(Worker, observed_worker.id)
        if worker.generation != observed_worker.generation or is_alive(store, worker):
            return
        get_worker_socket_path(store, worker.id).unlink(missing_ok=True)
        if dispatch := transitions.mark_worker_lost(store, store.update(worker, pid=None)):
            report_problem(store, dispatch.task_id, "The worker died before its dispatch ended.")


def report_problem(store: Store, task_id: str, text: str) -> None:
    """Send `text` to the coordinator, and append it to the task's activity log."""
    delivery.notify_coordinator(store, task_id, text)
    activity_log.append_entry(store, task_id, "error", text)


def report_stalled_workers(store: Store, run_id: str, stall_seconds: float) -> None:
    """Report each worker with no activity for `stall_seconds`. The report counts as activity."""
    for worker in store.find(Worker, status=LIVE_WORKER_STATES, run_id=run_id, in_turn=True):
        dispatch = store.find_last(Dispatch, worker_id=worker.id, status=WORKING_DISPATCH_STATES)
        if dispatch and not store.get(Task, dispatch.task_id).wait:
            with suppress(FileNotFoundError):
                idle_seconds = (
                    time.time()
                    - activity_log.get_activity_path(store, dispatch.task_id).stat().st_mtime
                )
                if min(idle_seconds, _get_age_seconds(worker.updated_at)) > stall_seconds:
                    text = f"The worker has shown no sign of progress for {idle_seconds:,.0f} s."
                    report_problem(store, dispatch.task_id, text)


def wait_for_exit(store: Store, worker_id: str) -> Worker:
    """Return the worker, after waiting for its processes to exit if it is stopped or lost."""
    deadline = time.monotonic() + 3 * STOP_TIMEOUT_SECONDS
    while (worker := store.get(Worker, worker_id)).pid and worker.status not in LIVE_WORKER_STATES:
        if time.monotonic() > deadline:
            raise TravisError(
                ErrorCode.WORKER_STOP_FAILED,
                f"Process {worker.pid} of worker {worker_id} has not exited, even after SIGKILL.",
            )
        time.sleep(0.01)
        reconcile_workers(store)
    return worker


def _get_age_seconds(timestamp: str) -> float:
    return time.time() - datetime.fromisoformat(timestamp).timestamp()


def build_daemon_environment() -> dict[str, str]:
    """Return this process's environment for a detached process in another working directory."""
    return remove_owner_tags(os.environ) | {
        "TRAVIS234_CODING_AGENT_DIR": str(get_agent_directory())
    }
