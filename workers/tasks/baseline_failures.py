"""Store the checks that fail on a worker's base, in a file that the worker's agent can read."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from travis.files import write_atomically
from travis.mailbox.records import BaseFailure
from travis.mailbox.store import Store
from travis.text import format_name_list
from travis.workers.paths import ensure_parent_directory, get_worker_file_path


def get_failures_directory(store: Store, worker_id: str) -> Path:
    """Return the directory that the worker's sandbox mounts, before any baseline completes."""
    return get_worker_file_path(store, worker_id, "baseline").resolve()


def get_failures_path(store: Store, worker_id: str, task_id: str) -> Path:
    return get_failures_directory(store, worker_id) / f"{task_id}.json"


def save_failures(
    store: Store, worker_id: str, task_id: str, failures: Sequence[BaseFailure]
) -> None:
    path = ensure_parent_directory(get_failures_path(store, worker_id, task_id))
    write_atomically(path, msgspec.json.encode(failures))


def load_failures(store: Store, worker_id: str, task_id: str) -> list[BaseFailure]:
    """Return the saved failures, or an empty list if the baseline has not completed."""
    try:
        content = get_failures_path(store, worker_id, task_id).read_bytes()
        return msgspec.json.decode(content, type=list[BaseFailure])
    except OSError, msgspec.DecodeError:
        return []


def format_base_failure(failure: BaseFailure) -> str:
    test_suffix = f" ({format_name_list(failure.tests)})" if failure.tests else ""
    return f"`{failure.command}` {failure.problem}{test_suffix}"
