"""Staging directories for atomic writes, and temporary directories cleaned up after a crash."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
lazy import ctypes
lazy import tempfile

from travis.files import remove_tree
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode

_STAGING_PREFIX = ".trvs-partial-"


def require_empty_directory(destination: Path) -> None:
    if not os.path.lexists(destination):
        return
    if not destination.is_dir():
        raise Refusal(RefusalCode.DEST_NOT_DIR, f"{destination} exists and is not a directory.")
    if any(destination.iterdir()):
        raise Refusal(
            RefusalCode.DEST_NOT_EMPTY, f"{destination} is not empty. Use a new or empty directory."
        )


@contextmanager
def create_scratch_directory(parent: Path, prefix: str = _STAGING_PREFIX) -> Iterator[Path]:
    """Yield a private temporary directory in `parent`, first removing any abandoned ones."""
    parent.mkdir(parents=True, exist_ok=True)
    for name in os.listdir(parent):
        if name.startswith(prefix):
            with _try_lock_directory(parent / name) as is_abandoned:
                if is_abandoned:
                    with suppress(OSError):
                        remove_tree(parent / name)
    while True:
        directory = parent / f"{prefix}{os.urandom(6).hex()}"
        directory.mkdir(mode=0o700)
        # Until it is locked, another process may remove it as abandoned.
        with _try_lock_directory(directory) as is_acquired:
            if is_acquired:
                try:
                    yield directory
                finally:
                    with suppress(OSError):  # the next call retries the removal
                        remove_tree(directory)
                return


def create_temporary_directory(purpose: str) -> AbstractContextManager[Path]:
    return create_scratch_directory(Path(tempfile.gettempdir()).resolve(), f"trvs-{purpose}-")


@contextmanager
def _try_lock_directory(directory: Path) -> Iterator[bool]:
    """Lock `directory` and yield True, or yield False if it is missing, inaccessible or locked."""
    with ExitStack() as stack:
        try:
            descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_acquired = directory.exists()
        except FileNotFoundError, NotADirectoryError, PermissionError, BlockingIOError:
            is_acquired = False
        yield is_acquired


@contextmanager
def stage_directory(destination: Path) -> Iterator[Path]:
    """Yield a directory that is renamed to `destination` if the block raises no exception."""
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    with create_scratch_directory(destination.parent) as scratch_directory:
        (staging_directory := scratch_directory / "stage").mkdir()
        yield staging_directory
        require_empty_directory(destination)
        if destination.is_dir() and destination.samefile("."):
            # Replacing it would leave the user's shell in a deleted directory.
            for entry in sorted(staging_directory.iterdir(), reverse=True):
                entry.rename(destination / entry.name)
        else:
            staging_directory.rename(destination)


def ensure_empty_directory(directory: Path) -> None:
    """Create `directory`, or empty it if it exists, which is faster than recreating it."""
    try:
        if not os.path.islink(directory):
            os.chmod(directory, 0o755)
            for name in os.listdir(directory):
                remove_tree(f"{directory}/{name}")
            return
    except OSError:
        pass
    remove_tree(directory)
    directory.mkdir(parents=True)


def sync_filesystem(directory: Path) -> None:
    """Flush `directory` to disk. One `syncfs` call is much faster than one `fsync` per file."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        syncfs = getattr(ctypes.CDLL(None), "syncfs", None)
        if syncfs is None or syncfs(descriptor):
            os.sync()
    finally:
        os.close(descriptor)
