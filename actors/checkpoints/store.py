"""The checkpoints of one workspace, shared by all of its sessions.

AGENT_DIRECTORY/checkpoints/<hash of the workspace root>/
    lock            held during each operation; its modification time is the last use
    git/            file contents (repository.py)
    pending/<id>    the snapshot before a turn that has not been finished
    turns/<id>      the changes of a finished turn
    activity/<id>   when the turn's tools ran (activity.py)
"""

import hashlib
import os
import re
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
lazy import shutil

import msgspec

from travis.actors.checkpoints.activity import CLOCK_TICK_NS, Activity, ActivityLog, read_activity
from travis.actors.checkpoints.records import (
    Checkpoint,
    FileChange,
    FileVersion,
    PendingCheckpoint,
    Snapshot,
    is_same_version,
    is_within,
    iter_parents,
)
from travis.actors.checkpoints.repository import PrivateRepository
from travis.actors.checkpoints.restore import RestoreResult, restore_files
from travis.actors.checkpoints.settings import CheckpointSettings
from travis.actors.checkpoints.snapshots import SnapshotWriter
from travis.actors.checkpoints.worktree import WorkTree
from travis.actors.sessions.log import get_sessions_directory
from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import LockBusyError, acquire_file_lock, is_locked, write_atomically
from travis.git import GitError
from travis.gitignore_walk import find_checkout_root
from travis.paths import ensure_private_directory, get_agent_directory

_SECONDS_PER_DAY = 86_400
_ID_PATTERN = re.compile("[0-9a-f]{24}")  # the start time in nanoseconds, then random digits


class ActiveTurn(msgspec.Struct, frozen=True):
    checkpoint: PendingCheckpoint
    activity_log: ActivityLog
    written_paths: set[bytes] = set()


def open_checkpoint_store(cwd: Path, settings: CheckpointSettings) -> CheckpointStore:
    """Return the store of the checkout that contains `cwd`.

    The workspace root is `cwd` itself if there is no checkout, or the checkout ignores `cwd`.
    """
    cwd = cwd.resolve()
    root = find_checkout_root(cwd)
    if root and root != cwd and not _contains_home(root):
        store = CheckpointStore(root, settings)
        if not store.is_ignored(cwd):
            return store
    return CheckpointStore(cwd, settings)


def _contains_home(directory: Path) -> bool:
    return Path.home().resolve().is_relative_to(directory)


class CheckpointStore:
    """Every method blocks. Calls on one instance must not overlap."""

    def __init__(self, root: Path, settings: CheckpointSettings) -> None:
        self.root, self.settings = root, settings
        name = hashlib.sha256(os.fsencode(root)).hexdigest()[:32]
        self.directory = get_agent_directory() / "checkpoints" / name
        self._repository = PrivateRepository(self.directory, root)
        state_directories = (get_agent_directory().resolve(), get_sessions_directory().resolve())
        self._excluded_paths = {
            os.fsencode(directory.relative_to(root))
            for directory in state_directories
            if directory.is_relative_to(root)
        }
        self._snapshot_writer = SnapshotWriter(self._repository, self._excluded_paths)

    def is_ignored(self, directory: Path) -> bool:
        """Return whether a `.gitignore` file of the workspace matches `directory`."""
        path = os.fsencode(directory.relative_to(self.root))
        with self._repository.lock(), suppress(GitError):  # git exits with 1 for no match
            self._repository.run_git(
                "check-ignore", "--no-index", "-z", "--stdin", stdin=b"./%s\0" % path
            )
            return True
        return False

    def begin_turn(self, check_cancelled: Callable[[], object] = ignore) -> ActiveTurn:
        """Take the snapshot before a turn. Raise `over_limit` if the workspace is too large."""
        if _contains_home(self.root):
            raise TravisError(
                ErrorCode.OVER_LIMIT,
                f"The workspace {self.root} is or contains the home directory. "
                "Start in a project directory.",
            )
        with self._repository.lock(check_cancelled):
            for name in ("pending", "turns", "activity"):
                ensure_private_directory(self.directory / name)
            self._finish_abandoned_turns()
            snapshot = self._snapshot_writer.take_snapshot(self.settings, is_turn_start=True)
            start_time_ns = time.time_ns() - CLOCK_TICK_NS
            checkpoint_id = f"{start_time_ns:016x}{os.urandom(4).hex()}"
            checkpoint = PendingCheckpoint(checkpoint_id, start_time_ns, snapshot)
            self._save_record("pending", checkpoint)
            return ActiveTurn(checkpoint, ActivityLog(self.directory / "activity" / checkpoint_id))

    def record_write(self, turn: ActiveTurn, absolute_path: Path) -> None:
        """Record that a tool is about to write `absolute_path`, and store it if it is ignored."""
        resolved_path = Path(os.path.realpath(absolute_path))
        is_in_workspace = self.root in resolved_path.parents
        path = os.fsencode(
            resolved_path.relative_to(self.root) if is_in_workspace else resolved_path
        )
        if path in turn.written_paths:
            return
        turn.written_paths.add(path)
        if not is_in_workspace or is_within(path, self._excluded_paths) or _is_git_metadata(path):
            turn.activity_log.record_write(os.fsencode(resolved_path), None)
        elif not turn.checkpoint.snapshot.excludes_path(path):
            turn.activity_log.record_write(path, None)
        else:
            with self._repository.lock():  # no garbage collection until the log names the blob
                try:
                    turn.activity_log.record_write(path, self._store_file(path))
                except _UnstorableFileError:
                    turn.activity_log.record_write(os.fsencode(resolved_path), None)

    def finish_turn(self, turn: ActiveTurn) -> None:
        """Store the changes since `begin_turn`, and apply the retention limits."""
        try:
            with self._repository.lock():
                snapshot = self._snapshot_writer.take_snapshot(self.settings, is_turn_start=False)
                self._finish_checkpoint(turn.checkpoint, snapshot)
                self._apply_retention()
        finally:
            turn.activity_log.close()

    def load_checkpoints(self, checkpoint_ids: Iterable[str]) -> list[Checkpoint]:
        """Return those of `checkpoint_ids` that changed a file and have not expired, in order."""
        if not (self.directory / "turns").is_dir():
            return []
        with self._repository.lock():
            self._finish_abandoned_turns()
            stored_ids = set(self._list_ids("turns"))
            return self._load_records(
                "turns", Checkpoint, [id for id in checkpoint_ids if id in stored_ids]
            )

    def restore(self, checkpoint: Checkpoint, is_undo: bool, force: bool = False) -> RestoreResult:
        """Revert or reapply `checkpoint`. It counts as interrupted until `complete_restore`."""
        with self._repository.lock():
            self._save_record("turns", msgspec.structs.replace(checkpoint, is_restoring=True))
            return restore_files(self._repository, checkpoint, is_undo, force)

    def complete_restore(self, checkpoint: Checkpoint, is_undo: bool, has_conflicts: bool) -> None:
        with self._repository.lock():
            updated_checkpoint = msgspec.structs.replace(
                checkpoint,
                undo_time_ns=time.time_ns() if is_undo else None,
                is_restoring=False,
                has_conflicts=has_conflicts,
            )
            self._save_record("turns", updated_checkpoint)

    def build_patch(self, changes: list[FileChange]) -> bytes:
        with self._repository.lock():
            return self._repository.build_patch(changes)

    def _store_file(self, path: bytes) -> FileVersion | None:
        work_tree = WorkTree(self.root)
        try:
            stat_result = work_tree.stat_path(path)
            if stat_result is None or stat.S_ISDIR(stat_result.st_mode):
                return None
            if not work_tree.is_storable(path, stat_result, self.settings.max_file_bytes):
                raise _UnstorableFileError
            content = work_tree.read_content(path, stat_result.st_mode)
        except OSError:
            raise _UnstorableFileError from None
        metadata = self._snapshot_writer.load_metadata()
        metadata.estimated_object_bytes += len(content)
        self._snapshot_writer.save_metadata(metadata)
        return FileVersion(self._repository.write_blob(content), stat_result.st_mode)

    def _finish_abandoned_turns(self) -> None:
        """Finish each pending checkpoint whose process has exited."""
        abandoned_ids = [
            checkpoint_id
            for checkpoint_id in self._list_ids("pending")
            if not is_locked(self.directory / "activity" / checkpoint_id)
        ]
        if checkpoints := self._load_records("pending", PendingCheckpoint, abandoned_ids):
            snapshot = self._snapshot_writer.take_snapshot(self.settings, is_turn_start=False)
            for checkpoint in checkpoints:
                self._finish_checkpoint(checkpoint, snapshot)

    def _finish_checkpoint(self, pending: PendingCheckpoint, after: Snapshot) -> None:
        activity = read_activity(self.directory / "activity" / pending.id)
        changes, skipped_paths = self._collect_changes(pending.snapshot, after, activity)
        if changes or skipped_paths:
            work_tree = WorkTree(self.root)
            deleted_parents = {p for c in changes if not c.after for p in iter_parents(c.path)}
            checkpoint = Checkpoint(
                pending.id,
                self._attribute_changes(pending, activity, changes),
                sorted(skipped_paths),
                created_directories=_find_created_directories(work_tree, pending, changes),
                deleted_directories=[p for p in deleted_parents if not work_tree.is_directory(p)],
            )
            self._save_record("turns", checkpoint)
        (self.directory / "pending" / pending.id).unlink(missing_ok=True)

    def _collect_changes(
        self, before: Snapshot, after: Snapshot, activity: Activity
    ) -> tuple[list[FileChange], set[bytes]]:
        """Return (the stored changes, the paths that changed but are not stored)."""
        changes = {c.path: c for c in self._snapshot_writer.compare_snapshots(before, after)}
        skipped_paths = {
            path for path, _ in before.skipped_files.items() ^ after.skipped_files.items()
        }
        for path, old_version in activity.written_files.items():
            if path.startswith(b"/"):  # `record_write` could not store it
                skipped_paths.add(path)
            elif path in changes or path in skipped_paths:
                continue
            elif before.excludes_path(path) or after.excludes_path(path):
                try:
                    new_version = self._store_file(path)
                except _UnstorableFileError:
                    skipped_paths.add(path)
                    continue
                if not is_same_version(old_version, new_version):
                    changes[path] = FileChange(path, old_version, new_version)
        return [change for _, change in sorted(changes.items())], skipped_paths

    def _attribute_changes(
        self, pending: PendingCheckpoint, activity: Activity, changes: list[FileChange]
    ) -> list[FileChange]:
        """Set `is_attributed` by comparing each file's ctime with the times when tools ran."""
        work_tree = WorkTree(self.root)
        concurrent_activities = [
            read_activity(path)
            for path in (self.directory / "activity").iterdir()
            if path.name != pending.id
            and (
                path.stat().st_mtime_ns >= pending.start_time_ns
                or (self.directory / "pending" / path.name).exists()
            )
        ]

        moved_paths = _find_files_moved_in(work_tree, pending, changes)

        def is_attributed(change: FileChange) -> bool:
            if change.path in moved_paths:
                return False
            time_ns = work_tree.get_change_time_ns(change.path)
            if time_ns < pending.start_time_ns:  # a renamed directory's files keep their ctime
                return True
            # A deletion has only its directory's ctime, and reverting it overwrites nothing.
            if change.after and not activity.includes_time(time_ns):
                return False
            return change.path in activity.written_files or not any(
                other.includes_time(time_ns) for other in concurrent_activities
            )

        return [msgspec.structs.replace(c, is_attributed=is_attributed(c)) for c in changes]

    def _apply_retention(self) -> None:
        settings = self.settings
        min_time_ns = time.time_ns() - settings.max_age_days * _SECONDS_PER_DAY * 10**9
        checkpoint_ids = self._list_ids("turns")
        retained_ids = [
            id for id in checkpoint_ids[-settings.max_turns :] if int(id[:16], 16) >= min_time_ns
        ]
        self._delete_turns(set(checkpoint_ids) - set(retained_ids))
        if not (pending_ids := self._list_ids("pending")):  # only concurrent turns read these
            for checkpoint_id in self._list_ids("activity"):
                (self.directory / "activity" / checkpoint_id).unlink()

        marker_path = self.directory / "last-collection"
        if not marker_path.exists():
            marker_path.touch()
            self._delete_unused_stores(min_time_ns)
        is_due = time.time() - marker_path.stat().st_mtime > _SECONDS_PER_DAY
        metadata = self._snapshot_writer.load_metadata()
        if not is_due and metadata.estimated_object_bytes <= settings.max_store_bytes:
            return
        while (size := self._collect_garbage(retained_ids, pending_ids)) > settings.max_store_bytes:
            if not retained_ids:  # the workspace alone is too large, so `begin_turn` will reject it
                self._snapshot_writer.reset_index()
                size = self._collect_garbage(retained_ids, pending_ids)
                break
            expired_count = (len(retained_ids) + 1) // 2
            self._delete_turns(retained_ids[:expired_count])
            del retained_ids[:expired_count]
        metadata = self._snapshot_writer.load_metadata()
        metadata.estimated_object_bytes = size
        self._snapshot_writer.save_metadata(metadata)
        marker_path.touch()
        self._delete_unused_stores(min_time_ns)

    def _collect_garbage(self, checkpoint_ids: list[str], pending_ids: list[str]) -> int:
        """Delete the objects that these checkpoints do not need. Return the remaining bytes."""
        versions = [
            version
            for checkpoint in self._load_records("turns", Checkpoint, checkpoint_ids)
            for change in checkpoint.changes
            for version in (change.before, change.after)
        ]
        for checkpoint_id in pending_ids:
            activity = read_activity(self.directory / "activity" / checkpoint_id)
            versions += activity.written_files.values()
        pending_checkpoints = self._load_records("pending", PendingCheckpoint, pending_ids)
        self._repository.collect_garbage(
            [version.object_id for version in versions if version],
            [checkpoint.snapshot.commit_id for checkpoint in pending_checkpoints],
        )
        return self._repository.measure_object_bytes()

    def _delete_turns(self, checkpoint_ids: Iterable[str]) -> None:
        for checkpoint_id in checkpoint_ids:
            (self.directory / "turns" / checkpoint_id).unlink(missing_ok=True)

    def _delete_unused_stores(self, min_time_ns: int) -> None:
        """Delete the stores of other workspaces that were last used before `min_time_ns`."""
        for lock_path in self.directory.parent.glob("*/lock"):
            with suppress(LockBusyError, OSError):
                if lock_path.stat().st_mtime_ns < min_time_ns:
                    with acquire_file_lock(lock_path):
                        shutil.rmtree(lock_path.parent)

    def _list_ids(self, kind: str) -> list[str]:
        """Return the ids in the subdirectory `kind`, oldest first."""
        return sorted(filter(_ID_PATTERN.fullmatch, os.listdir(self.directory / kind)))

    def _save_record(self, kind: str, record: Checkpoint | PendingCheckpoint) -> None:
        write_atomically(self.directory / kind / record.id, msgspec.msgpack.encode(record))

    def _load_records[R](self, kind: str, record_type: type[R], ids: Iterable[str]) -> list[R]:
        """Return the records of `ids`. A corrupt record is treated as expired."""
        records = []
        for checkpoint_id in ids:
            path = self.directory / kind / checkpoint_id
            try:
                records.append(msgspec.msgpack.decode(path.read_bytes(), type=record_type))
            except msgspec.DecodeError:
                path.unlink()
        return records


class _UnstorableFileError(Exception):
    """A file is too large, is unreadable or is a special file."""


def _is_git_metadata(path: bytes) -> bool:
    return b".git" in path.split(b"/")


def _find_files_moved_in(
    work_tree: WorkTree, pending: PendingCheckpoint, changes: list[FileChange]
) -> set[bytes]:
    """Return the added files that existed before the turn, at a path that no snapshot covers.

    After `mv .env env.txt`, deleting `env.txt` would remove the only copy from the workspace.
    """
    restorable_ids = {change.before.object_id for change in changes if change.before}
    birth_times_ns = work_tree.get_birth_times_ns(
        change.path
        for change in changes
        if change.before is None
        and change.after
        and change.after.object_id not in restorable_ids
        and (stat_result := work_tree.stat_path(change.path))
        and stat_result.st_mtime_ns < pending.start_time_ns
    )
    return {path for path, time_ns in birth_times_ns.items() if time_ns < pending.start_time_ns}


def _find_created_directories(
    work_tree: WorkTree, pending: PendingCheckpoint, changes: list[FileChange]
) -> list[bytes]:
    """Return the parents of added files that did not exist before the turn.

    git does not record empty directories, so this uses birth times. A directory without one counts
    as created; `/undo` removes it only if it is empty.
    """
    added_paths = [change.path for change in changes if change.before is None]
    parents = {parent for path in added_paths for parent in iter_parents(path)}
    birth_times_ns = work_tree.get_birth_times_ns(parents)
    # A renamed directory keeps its birth time, and its files keep their ctime.
    renamed_directories = {
        parent
        for path in added_paths
        if work_tree.get_change_time_ns(path) < pending.start_time_ns
        for parent in iter_parents(path)
    }
    return [
        directory
        for directory in parents
        if directory in renamed_directories
        or birth_times_ns.get(directory, pending.start_time_ns) >= pending.start_time_ns
    ]
