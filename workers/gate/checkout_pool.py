"""Lease the directories in which the gate's checkouts are kept between runs.

Each entry of a pool belongs to one repository, and has a lock file that its user holds.
"""

import itertools
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from travis.files import LockBusyError, acquire_file_lock, remove_tree
from travis.paths import ensure_private_directory
from travis.workers.paths import hash_text

MAX_IDLE_CHECKOUTS = 6
MAX_IDLE_SECONDS = 7 * 24 * 3600
_LOCK_NAME = "lock"
_LEASE_MARKER_NAME = "leased"
_POOL_LOCK_TIMEOUT_SECONDS = 60


@contextmanager
def lease_directory(pool_directory: Path, repository: str) -> Iterator[Path]:
    """Yield a directory for exclusive use. It may have what an earlier lease left in it."""
    with ExitStack() as stack:
        entry = _lock_free_entry(stack, pool_directory, repository)
        directory, marker_path = entry / "files", entry / _LEASE_MARKER_NAME
        if marker_path.exists():
            # The last user was killed, so its checks may still be running in `directory`.
            remove_tree(directory)
        marker_path.touch()
        try:
            yield ensure_private_directory(directory)
        finally:
            marker_path.unlink(missing_ok=True)  # this also records the time of last use
    remove_idle_checkouts(pool_directory, MAX_IDLE_CHECKOUTS)


def _lock_free_entry(stack: ExitStack, pool_directory: Path, repository: str) -> Path:
    with _lock_pool(pool_directory):
        for index in itertools.count():
            entry = pool_directory / f"{hash_text(repository)[:12]}-{index}"
            entry.mkdir(exist_ok=True)
            with suppress(LockBusyError):
                stack.enter_context(acquire_file_lock(entry / _LOCK_NAME))
                break
    return entry


@contextmanager
def _lock_pool(pool_directory: Path) -> Iterator[None]:
    """Exclude other processes while entries are chosen, created or renamed."""
    lock_path = ensure_private_directory(pool_directory) / _LOCK_NAME
    with acquire_file_lock(lock_path, _POOL_LOCK_TIMEOUT_SECONDS):
        yield


def remove_idle_checkouts(pool_directory: Path, max_count: int = 0) -> None:
    """Remove the expired idle entries, and all but the `max_count` most recently used ones."""
    with ExitStack() as stack:
        obsolete_entries, retained_count = [], 0
        with _lock_pool(pool_directory):
            for last_use_time, entry in sorted(_list_entries(pool_directory), reverse=True):
                with suppress(LockBusyError, FileNotFoundError), ExitStack() as entry_stack:
                    entry_stack.enter_context(acquire_file_lock(entry / _LOCK_NAME))
                    if (
                        retained_count < max_count
                        and time.time() - last_use_time < MAX_IDLE_SECONDS
                        and not entry.name.startswith("obsolete-")
                    ):
                        retained_count += 1
                        continue
                    # No lease chooses this name, so the removal needs no lock on the pool.
                    new_path = entry.rename(entry.with_name(f"obsolete-{os.urandom(6).hex()}"))
                    obsolete_entries.append(new_path)
                    stack.enter_context(entry_stack.pop_all())
        for entry in obsolete_entries:
            remove_tree(entry / "files")
            with _lock_pool(pool_directory):
                remove_tree(entry)


def _list_entries(pool_directory: Path) -> list[tuple[float, Path]]:
    """Return each entry with the time of its last use."""
    return [(path.stat().st_mtime, path) for path in pool_directory.iterdir() if path.is_dir()]
