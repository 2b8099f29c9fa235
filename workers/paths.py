"""Paths and names of orchestration files, sockets and tmux sessions."""

import os
from contextlib import suppress
from pathlib import Path
lazy import hashlib

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.records import Worker
from travis.mailbox.store import Store
from travis.paths import ensure_private_directory, get_agent_directory
from travis.workers.env_variables import is_inside_worker


def get_conductor_lock_path(store: Store, run_id: str) -> Path:
    return store.directory / "conductors" / f"{run_id}.lock"


def open_store() -> Store:
    if is_inside_worker():
        raise TravisError(
            ErrorCode.NESTED_WORKER, "A worker cannot start or control other workers."
        )
    return Store(get_agent_directory() / "orchestration")


def get_worker_file_path(store: Store, worker_id: str, suffix: str) -> Path:
    return store.directory / "workers" / f"{worker_id}.{suffix}"


def get_slot_lock_path(store: Store, worker_id: str) -> Path:
    """Return the lock that a Dask worker holds while it hosts the worker `worker_id`."""
    return get_worker_file_path(store, worker_id, "slot")


def get_barrier_directory(store: Store, worker_id: str) -> Path:
    """Return the directory in which a worker on a cluster creates a file for each barrier."""
    return get_worker_file_path(store, worker_id, "barriers")


def get_checkpoint_ref(worker_id: str) -> str:
    """Return the ref of the last commit of a remote worker's uncommitted files."""
    return f"refs/travis234/{worker_id}-checkpoint"


def get_scratch_path(store: Store, name: str) -> Path:
    return store.directory.resolve() / "scratch" / name


def get_cache_path(store: Store, name: str) -> Path:
    """Return the directory of the cache `name`, which all runs on this machine share."""
    return store.directory.resolve() / name


def ensure_parent_directory(path: Path) -> Path:
    """Create the parent directory of `path` with mode 0o700, and return `path`."""
    ensure_private_directory(path.parent)
    return path


def get_worker_socket_path(store: Store, worker_id: str) -> Path:
    return store.socket_directory / f"{worker_id[-24:]}.sock"


def get_owner_tag(worker: Worker) -> str:
    return f"{worker.id}_{worker.generation}"


def hash_text(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def get_tmux_session_name(worker_id: str) -> str:
    return f"travis234-orch-{hash_text(worker_id)[:16]}"


def shorten_id(record_id: str) -> str:
    """Return the eight-digit prefix of `record_id` that the commands print and accept."""
    return record_id.partition("_")[2][:8]


def redirect_stderr_to_file(path: Path) -> None:
    """Append stderr to `path`, so that a process without a terminal leaves its traceback."""
    with suppress(OSError), ensure_parent_directory(path).open("ab") as log_file:
        os.dup2(log_file.fileno(), 2)
