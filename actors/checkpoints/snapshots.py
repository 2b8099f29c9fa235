"""Record the state of a workspace as a commit in its private repository, and compare two states.

The private index caches each file's `lstat`, so a snapshot is one `git status` plus the cost of
the files that changed since the previous snapshot.
"""

import os
import stat
import zlib
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import batched

import msgspec

from travis.actors.checkpoints.ignore_rules import IgnoreRules
from travis.actors.checkpoints.records import FileChange, FileVersion, Snapshot, is_within
from travis.actors.checkpoints.repository import PrivateRepository
from travis.actors.checkpoints.settings import CheckpointSettings
from travis.actors.checkpoints.worktree import WorkTree
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.git import GitError

SCAN_TIMEOUT_SECONDS = 15
# Above this count, blobs go into one pack, which is much faster than a file for each.
_MAX_LOOSE_OBJECTS = 100
# git takes quadratic time in the number of blobs that one command streams into a pack.
_UPDATE_BATCH_SIZE = 4000
_PLACEHOLDER_NAME = b".travis234-placeholder"
_DISK_BLOCK_BYTES = 4096


class IndexMetadata(msgspec.Struct):
    """What the private index cannot hold. It is stored beside the index."""

    permissions: dict[bytes, int] = {}
    tracked_lookup_key: int = 0  # a hash of the inputs of the last `find_tracked_files` call
    have_ignore_rules_changed: bool = False
    estimated_object_bytes: int = 0  # the last measured size, plus an estimate of later writes


class _Status(msgspec.Struct):
    """The parsed output of `git status`."""

    head_id: str | None = None
    has_staged_changes: bool = False
    modified_paths: set[bytes] = set()  # including deleted ones
    untracked_paths: set[bytes] = set()
    ignored_paths: set[bytes] = set()
    nested_repositories: set[bytes] = set()


class SnapshotWriter:
    """Every method blocks, and requires the repository's lock."""

    def __init__(self, repository: PrivateRepository, excluded_paths: Collection[bytes]) -> None:
        """`excluded_paths` are never stored, whatever the ignore rules are."""
        self._repository = repository
        self._excluded_paths = excluded_paths
        self._ignore_rules = IgnoreRules(repository)
        self._metadata_path = repository.git_directory / "index-metadata"

    def take_snapshot(self, settings: CheckpointSettings, is_turn_start: bool) -> Snapshot:
        """Store the workspace's files, and return the snapshot.

        If the new files exceed a limit, raise `over_limit` at the start of a turn. At the end of
        a turn skip them instead, so that the turn's other changes can still be undone.
        """
        try:
            return self._take_snapshot(settings, is_turn_start)
        except GitError:  # a file changed while git read it, or the index is corrupt
            self.reset_index()
            return self._take_snapshot(settings, is_turn_start)

    def reset_index(self) -> None:
        """Make the next snapshot read every file again."""
        git_directory = self._repository.git_directory
        (git_directory / "index").unlink(missing_ok=True)
        (git_directory / "HEAD").write_text("ref: refs/heads/unborn\n")
        object_bytes = self.load_metadata().estimated_object_bytes
        self.save_metadata(IndexMetadata(estimated_object_bytes=object_bytes))

    def load_metadata(self) -> IndexMetadata:
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.msgpack.decode(self._metadata_path.read_bytes(), type=IndexMetadata)
        return IndexMetadata()

    def save_metadata(self, metadata: IndexMetadata) -> None:
        temp_path = self._metadata_path.with_suffix(".tmp")
        temp_path.write_bytes(msgspec.msgpack.encode(metadata))
        temp_path.replace(self._metadata_path)

    def compare_snapshots(self, before: Snapshot, after: Snapshot) -> list[FileChange]:
        """Return the changes to the files that both snapshots cover.

        A file that only became ignored or stopped being ignored was not deleted or added.
        """
        if before.commit_id == after.commit_id:
            return []
        output = self._repository.run_git(
            "diff-tree", "-r", "-z", "--no-renames", before.commit_id, after.commit_id
        )
        changes = []
        for header, path in batched(output.split(b"\0")[:-1], 2, strict=True):
            old_mode, new_mode, old_id, new_id, _ = header.decode().removeprefix(":").split()
            old_version = self._make_version(old_id, int(old_mode, 8), before.permissions.get(path))
            new_version = self._make_version(new_id, int(new_mode, 8), after.permissions.get(path))
            if (old_version or not before.excludes_path(path)) and (
                new_version or not after.excludes_path(path)
            ):
                changes.append(FileChange(path, old_version, new_version))
        return changes

    def _make_version(
        self, object_id: str, git_mode: int, permissions: int | None
    ) -> FileVersion | None:
        if not git_mode:
            return None
        if permissions is None:
            permissions = _get_default_permissions(git_mode, self._get_umask())
        return FileVersion(object_id, stat.S_IFMT(git_mode) | permissions)

    def _get_umask(self) -> int:
        """Return the umask at the store's creation. `os.umask` is not thread-safe."""
        return ~(self._repository.git_directory / "info").stat().st_mode & 0o777

    def _take_snapshot(self, settings: CheckpointSettings, is_turn_start: bool) -> Snapshot:
        metadata, work_tree = self.load_metadata(), WorkTree(self._repository.work_tree)
        previous_metadata = msgspec.msgpack.encode(metadata)
        if self._ignore_rules.update_exclude_file():
            metadata.have_ignore_rules_changed = True
        # Not at the end of a turn: its changes to a file that it also made ignored must be seen.
        if is_turn_start and metadata.have_ignore_rules_changed:
            self._remove_ignored_entries()
            metadata.have_ignore_rules_changed = False
        status = self._scan_work_tree(work_tree, refresh_index=is_turn_start)
        # A file that the user's repository tracks is covered even if an ignore rule matches it.
        lookup_key = self._ignore_rules.get_user_index_time_ns() ^ zlib.crc32(
            _join_with_nul(sorted(status.ignored_paths))
        )
        if status.ignored_paths and lookup_key != metadata.tracked_lookup_key:
            status.untracked_paths |= self._ignore_rules.find_tracked_files(status.ignored_paths)
            metadata.tracked_lookup_key = lookup_key
        if len(status.untracked_paths) > 2 * settings.max_files and is_turn_start:
            self._check_limits(settings, len(status.untracked_paths), 0)  # before any `lstat`

        updated_files, skipped_files = self._stat_changed_files(work_tree, status, settings)
        removed_paths = status.modified_paths - updated_files.keys()
        new_paths = status.untracked_paths & updated_files.keys()
        try:
            self._check_limits(
                settings,
                self._count_index_entries() + len(new_paths) - len(removed_paths),
                sum(stat_result.st_size for stat_result in updated_files.values()),
            )
        except TravisError:
            if is_turn_start:
                raise
            for path in new_paths:
                stat_result = updated_files.pop(path)
                skipped_files[path] = (stat_result.st_size, stat_result.st_mtime_ns)

        self._update_metadata(metadata, updated_files, removed_paths)
        if msgspec.msgpack.encode(metadata) != previous_metadata:
            self.save_metadata(metadata)
        commit_id = status.head_id
        if updated_files or removed_paths or status.has_staged_changes or commit_id is None:
            self._update_index(work_tree, updated_files, removed_paths)
            commit_id = self._commit_index()
        return Snapshot(commit_id, metadata.permissions, status.ignored_paths, skipped_files)

    def _stat_changed_files(
        self, work_tree: WorkTree, status: _Status, settings: CheckpointSettings
    ) -> tuple[dict[bytes, os.stat_result], dict[bytes, tuple[int, int]]]:
        """Return (the files to store, `Snapshot.skipped_files`)."""
        updated_files: dict[bytes, os.stat_result] = {}
        skipped_files: dict[bytes, tuple[int, int]] = {}
        for path in status.modified_paths | status.untracked_paths:
            if self._excluded_paths and is_within(path, self._excluded_paths):
                continue
            try:
                stat_result = work_tree.stat_path(path)
            except PermissionError:
                skipped_files[path] = (0, 0)
                continue
            if stat_result and work_tree.is_storable(path, stat_result, settings.max_file_bytes):
                updated_files[path] = stat_result
            elif stat_result and not stat.S_ISDIR(stat_result.st_mode):
                skipped_files[path] = (stat_result.st_size, stat_result.st_mtime_ns)
        return updated_files, skipped_files

    def _check_limits(self, settings: CheckpointSettings, file_count: int, size: int) -> None:
        if file_count > settings.max_files:
            cause = f"{file_count:,} files, and checkpoints.maxFiles is {settings.max_files:,}"
        elif size > settings.max_store_bytes:
            cause = f"{size:,} bytes, and checkpoints.maxStoreBytes is {settings.max_store_bytes:,}"
        else:
            return
        raise TravisError(
            ErrorCode.OVER_LIMIT,
            f"{self._repository.work_tree} has {cause}. "
            "Add paths to .gitignore or raise the limit.",
        )

    def _count_index_entries(self) -> int:
        with suppress(FileNotFoundError), open(self._repository.git_directory / "index", "rb") as f:
            return int.from_bytes(f.read(12)[8:])  # after the signature and the version
        return 0

    def _scan_work_tree(self, work_tree: WorkTree, refresh_index: bool) -> _Status:
        """Return the status of the workspace, including the files in nested repositories.

        git enters a nested repository only if the index has an entry below it, so add a
        placeholder entry and scan again. The placeholder is then removed as a deleted file.
        """
        entered_directories: set[bytes] = set()
        while True:
            status = self._read_status(refresh_index)
            directories = status.nested_repositories | {
                path
                for path in status.modified_paths  # a repository may have replaced a file
                if os.path.lexists(work_tree.get_absolute_path(path + b"/.git"))
                and work_tree.is_directory(path)
            }
            if not (directories := directories - entered_directories):
                return status
            entered_directories |= directories
            blob_id = self._repository.write_blob(b"").encode()
            entries = (b"100644 %s\t%s/%s" % (blob_id, d, _PLACEHOLDER_NAME) for d in directories)
            self._repository.run_git(
                "update-index", "-z", "--replace", "--index-info", stdin=_join_with_nul(entries)
            )

    def _read_status(self, refresh_index: bool) -> _Status:
        try:
            output = self._repository.run_git(
                *("status", "--porcelain=v2", "-z", "--branch", "--no-renames"),
                *("--untracked-files=all", "--ignored=matching", "--ignore-submodules=all"),
                env={"GIT_OPTIONAL_LOCKS": "1" if refresh_index else "0"},
                timeout_seconds=SCAN_TIMEOUT_SECONDS,
            )
        except TimeoutError:
            raise TravisError(
                ErrorCode.OVER_LIMIT,
                f"Listing the files of {self._repository.work_tree} took more than "
                f"{SCAN_TIMEOUT_SECONDS} s. Add paths to .gitignore or start in a subdirectory.",
            ) from None
        status = _Status()
        for record in output.split(b"\0"):
            kind, _, fields = record.partition(b" ")
            if kind == b"?" and fields.endswith(b"/"):
                status.nested_repositories.add(fields[:-1])
            elif kind == b"?":
                status.untracked_paths.add(fields)
            elif kind == b"!":
                status.ignored_paths.add(fields.removesuffix(b"/"))
            elif kind == b"1":
                status.has_staged_changes |= fields[0:1] != b"."
                if fields[1:2] != b".":
                    status.modified_paths.add(fields.split(b" ", 7)[7])
            elif fields.startswith(b"branch.oid ") and not fields.endswith(b"(initial)"):
                status.head_id = fields.split()[1].decode()
        return status

    def _remove_ignored_entries(self) -> None:
        output = self._repository.run_git("ls-files", "-z", "-c", "-i", "--exclude-standard")
        if ignored_paths := set(output.split(b"\0")[:-1]):
            self._remove_entries(
                ignored_paths - self._ignore_rules.find_tracked_files(ignored_paths)
            )

    def _remove_entries(self, paths: Collection[bytes]) -> None:
        if paths:
            self._repository.run_git(
                "update-index", "-z", "--force-remove", "--stdin", stdin=_join_with_nul(paths)
            )

    def _update_metadata(
        self,
        metadata: IndexMetadata,
        updated_files: dict[bytes, os.stat_result],
        removed_paths: set[bytes],
    ) -> None:
        umask = self._get_umask()
        for path in (*removed_paths, *updated_files):
            metadata.permissions.pop(path, None)
            if path.rpartition(b"/")[2] == b".gitignore":
                metadata.have_ignore_rules_changed = True
        for path, stat_result in updated_files.items():
            metadata.estimated_object_bytes += stat_result.st_size + _DISK_BLOCK_BYTES
            mode = stat_result.st_mode
            if stat.S_ISREG(mode) and stat.S_IMODE(mode) != _get_default_permissions(mode, umask):
                metadata.permissions[path] = stat.S_IMODE(mode)

    def _update_index(
        self, work_tree: WorkTree, updated_paths: Collection[bytes], removed_paths: set[bytes]
    ) -> None:
        # `--remove` saves a git call, but rejects a path that exists or is below a symbolic link.
        missing_paths = {
            path
            for path in removed_paths
            if not os.path.lexists(work_tree.get_absolute_path(path))
            and work_tree.is_directory(path.rpartition(b"/")[0])
        }
        if len(updated_paths) > _MAX_LOOSE_OBJECTS:
            self._remove_entries(removed_paths)
            updated_paths, missing_paths = self._add_from_user_objects(updated_paths), set()
        else:
            self._remove_entries(removed_paths - missing_paths)
        config = {"core.bigFileThreshold": "1"} if len(updated_paths) > _MAX_LOOSE_OBJECTS else {}
        paths = [*missing_paths, *sorted(updated_paths)]
        for batch in batched(paths, _UPDATE_BATCH_SIZE, strict=False):
            self._repository.run_git(
                *("update-index", "-z", "--add", "--remove", "--replace", "--stdin"),
                stdin=_join_with_nul(batch),
                config=config,
            )

    def _add_from_user_objects(self, paths: Collection[bytes]) -> Collection[bytes]:
        """Add those of `paths` whose content the user's repository has, and return the others.

        Hashing a file and copying its blob is several times faster than compressing it. The user's
        index is not used, because a filter can make its blobs differ from the files.
        """
        object_directory = self._ignore_rules.find_user_common_directory() / "objects"
        if not object_directory.is_dir():
            return paths
        self._repository.run_git(
            *("update-index", "-z", "--add", "--remove", "--replace", "--info-only", "--stdin"),
            stdin=_join_with_nul(sorted(paths)),
        )
        entries = self._repository.run_git("ls-files", "-z", "--stage").split(b"\0")[:-1]
        ids_by_path = {
            path: header.split()[1]
            for header, path in (entry.split(b"\t", 1) for entry in entries)
            if path in paths
        }
        copied_ids = self._repository.copy_blobs(set(ids_by_path.values()), object_directory)
        remaining_paths = [path for path in paths if ids_by_path.get(path) not in copied_ids]
        self._remove_entries(remaining_paths)  # or git would take them as already stored
        return remaining_paths

    def _commit_index(self) -> str:
        tree_id = self._repository.run_git("write-tree").decode().strip()
        commit_id = self._repository.run_git("commit-tree", tree_id).decode().strip()
        self._repository.run_git("update-ref", "--no-deref", "HEAD", commit_id)
        return commit_id


def _get_default_permissions(mode: int, umask: int) -> int:
    return (0o777 if mode & stat.S_IXUSR else 0o666) & ~umask


def _join_with_nul(items: Iterable[bytes]) -> bytes:
    return b"".join(item + b"\0" for item in items)
