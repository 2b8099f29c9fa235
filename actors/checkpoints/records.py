"""The data in a checkpoint store. A path is `bytes`, relative to the workspace root."""

import os
import stat
from collections.abc import Container, Iterable, Iterator

import msgspec

from travis.text import escape_unprintable


class FileVersion(msgspec.Struct, frozen=True, array_like=True):
    object_id: str
    mode: int  # `st_mode`: the file type and the permission bits

    @property
    def git_mode(self) -> int:
        """The part of `mode` that git records: the file type and the owner's execute bit."""
        if stat.S_ISLNK(self.mode):
            return stat.S_IFLNK
        return 0o100755 if self.mode & stat.S_IXUSR else 0o100644


class FileChange(msgspec.Struct, frozen=True, array_like=True):
    """One path before and after a turn. A version is `None` if the file did not exist."""

    path: bytes
    before: FileVersion | None
    after: FileVersion | None
    is_attributed: bool = True  # false if reverting it may discard work from outside the turn

    @property
    def status(self) -> str:
        if self.before is None:
            return "added"
        return "deleted" if self.after is None else "modified"


class Snapshot(msgspec.Struct, frozen=True):
    """The state of a whole workspace."""

    commit_id: str
    permissions: dict[bytes, int]  # only of the files whose permissions are not the default
    ignored_paths: set[bytes]  # files and directories
    # Files that are too large or unreadable, each with its (size, modification time).
    skipped_files: dict[bytes, tuple[int, int]]

    def excludes_path(self, path: bytes) -> bool:
        """Return whether `commit_id` would lack `path` even if the file existed."""
        return path in self.skipped_files or is_within(path, self.ignored_paths)


class PendingCheckpoint(msgspec.Struct, frozen=True):
    """A turn that is running, or whose process exited before the turn ended."""

    id: str
    start_time_ns: int
    snapshot: Snapshot


class Checkpoint(msgspec.Struct, frozen=True):
    """The changes of a finished turn, and whether the workspace currently has them."""

    id: str
    changes: list[FileChange]
    skipped_paths: list[bytes]  # changed by the turn, but not stored
    created_directories: list[bytes]
    deleted_directories: list[bytes]
    undo_time_ns: int | None = None  # `None` while the changes are applied
    is_restoring: bool = False  # true on disk only during a restore, or after an interrupted one
    has_conflicts: bool = False  # of the last restore

    @property
    def is_undone(self) -> bool:
        return self.undo_time_ns is not None


def is_same_version(first: FileVersion | None, second: FileVersion | None) -> bool:
    """Return whether both are absent, or have equal content, file type and execute bit."""
    if first is None or second is None:
        return first is second
    return (first.object_id, first.git_mode) == (second.object_id, second.git_mode)


def merge_changes(checkpoints: Iterable[Checkpoint]) -> list[FileChange]:
    """Return the net change of each path over `checkpoints`, which are oldest first."""
    changes: dict[bytes, FileChange] = {}
    for checkpoint in checkpoints:
        for change in checkpoint.changes:
            first_change = changes.get(change.path, change)
            changes[change.path] = FileChange(change.path, first_change.before, change.after)
    return [
        change
        for _, change in sorted(changes.items())
        if not is_same_version(change.before, change.after)
    ]


def iter_parents(path: bytes) -> Iterator[bytes]:
    """Yield the parent directories of `path`, innermost first, without the workspace root."""
    while path := path.rpartition(b"/")[0]:
        yield path


def is_within(path: bytes, candidates: Container[bytes]) -> bool:
    """Return whether `candidates` contains `path` or one of its parent directories."""
    return path in candidates or any(parent in candidates for parent in iter_parents(path))


def format_path(path: bytes) -> str:
    """Return `path` as one printable line."""
    return escape_unprintable(os.fsdecode(path).replace("\n", "\\n"))
