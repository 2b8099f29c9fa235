"""Revert or reapply the changes of one checkpoint.

Each file is replaced atomically, and only if its current version is in the store. A restore can
therefore be interrupted at any point without data loss, and repeating it completes it.
"""

import os
import stat

import msgspec

from travis.actors.checkpoints.records import Checkpoint, FileChange, FileVersion, is_same_version
from travis.actors.checkpoints.repository import PrivateRepository
from travis.actors.checkpoints.worktree import WorkTree


class Conflict(msgspec.Struct, frozen=True):
    path: bytes
    reason: str
    can_force: bool = False


class RestoreResult(msgspec.Struct):
    changes: list[FileChange] = []  # in the direction in which they were applied
    conflicts: list[Conflict] = []


def restore_files(
    repository: PrivateRepository, checkpoint: Checkpoint, is_undo: bool, force: bool
) -> RestoreResult:
    """Revert `checkpoint` if `is_undo`, and otherwise reapply it.

    `force` also reverts the changes that are not attributed to the turn. A file that was modified
    after the checkpoint is never overwritten.
    """
    work_tree, result = WorkTree(repository.work_tree), RestoreResult()
    changes = [
        FileChange(change.path, change.after, change.before, change.is_attributed or force)
        if is_undo
        else FileChange(change.path, change.before, change.after)
        for change in checkpoint.changes
    ]

    def apply_change(change: FileChange, content: bytes = b"") -> None:
        try:
            conflict = _apply_change(work_tree, change, content)
        except FileExistsError, IsADirectoryError, NotADirectoryError:
            conflict = Conflict(change.path, "another file or directory occupies the path")
        except OSError as error:
            conflict = Conflict(change.path, error.strerror or str(error))
        if conflict:
            result.conflicts.append(conflict)
        else:
            result.changes.append(change)

    # Deletions come first, because a file may replace a directory and the reverse.
    for change in changes:
        if change.after is None:
            apply_change(change)
    directories = checkpoint.created_directories if is_undo else checkpoint.deleted_directories
    for directory in sorted(directories, reverse=True):
        work_tree.remove_empty_directory(directory)
    contents = repository.read_blobs(change.after.object_id for change in changes if change.after)
    for change in changes:
        if change.after:
            apply_change(change, next(contents))
    result.changes.sort(key=lambda change: change.path)
    return result


def _apply_change(work_tree: WorkTree, change: FileChange, content: bytes) -> Conflict | None:
    current_version = work_tree.read_version(change.path)
    if is_same_version(current_version, change.after):
        return None
    if not is_same_version(current_version, change.before):
        return Conflict(change.path, "changed after the turn")
    if not change.is_attributed:
        return Conflict(change.path, "possibly not the work of this turn", True)
    if change.after is None:
        os.unlink(work_tree.get_absolute_path(change.path))
    else:
        work_tree.replace_file(change.path, content, _select_mode(change.after, current_version))
    return None


def _select_mode(target: FileVersion, current: FileVersion | None) -> int:
    """Return the mode of `target`, without giving the group or others access that they lack now.

    A snapshot does not see a `chmod 600` on its own, so the stored mode can be out of date.
    """
    mode = target.mode
    if current and stat.S_ISREG(current.mode) and stat.S_ISREG(mode):
        for permission_bits in (stat.S_IRWXG, stat.S_IRWXO):
            if not current.mode & permission_bits:
                mode &= ~permission_bits
    return mode
