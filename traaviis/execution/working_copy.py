"""A working copy of a subject, which is reset incrementally between uses."""

import os
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from travis.files import remove_tree
from travis.git import ChangeKind
from travis.traaviis.storage.content_ids import digest_bytes
from travis.traaviis.storage.file_hashing import hash_file
from travis.traaviis.storage.file_trees import write_file
from travis.traaviis.storage.safe_paths import MAX_READ_BYTES
from travis.traaviis.storage.snapshots import SYMLINK_MODE, VerifiedFiles

StatSignature = tuple[int, int, int, int]
_UNKNOWN_SIGNATURE = (0, 0, 0, 0)


def _get_stat_signature(stat_result: os.stat_result) -> StatSignature:
    # No process can set a ctime, so an unchanged signature means an unmodified file.
    return stat_result.st_ino, stat_result.st_ctime_ns, stat_result.st_size, stat_result.st_mode


def _get_file_mode(stat_result: os.stat_result) -> str:
    if stat.S_ISLNK(stat_result.st_mode):
        return SYMLINK_MODE
    return "0755" if stat_result.st_mode & 0o100 else "0644"


def _make_readable(file: str) -> None:
    if not (os.access(file, os.R_OK) or os.path.islink(file)):
        os.chmod(file, os.stat(file).st_mode | 0o400)


def iter_parent_directories(path: str) -> Iterator[str]:
    """Yield the parent directories of `path`, outermost first."""
    return (path[:index] for index, character in enumerate(path) if character == "/")


class WorkingCopy:
    """A copy of `content` in `root`. Without `keep_modes` no file is executable, as in TRAAVIIS."""

    def __init__(self, root: Path, content: VerifiedFiles, keep_modes: bool) -> None:
        self.root = root
        self.content = content
        self._keep_modes = keep_modes
        parents = {path[: path.rfind("/") + 1] for path in content.digests}
        self._directories = {
            directory for parent in parents for directory in iter_parent_directories(parent)
        }
        self._stat_signatures: dict[str, StatSignature] = {}

    def reset(self) -> None:
        """Restore `root` to exactly `content`, rewriting only the files that changed."""
        if self.root.is_symlink() or not self.root.is_dir():
            remove_tree(self.root)
            self.root.mkdir(parents=True)
        files, new_directories = self.scan_files(scan_new_directories=False)
        unchanged_paths = {
            path
            for path, stat_result in files.items()
            if _get_stat_signature(stat_result) == self._stat_signatures.get(path)
        }
        for path in (*new_directories, *(files.keys() - unchanged_paths)):
            remove_tree(f"{self.root}/{path}")
        for path in self.content.digests:
            if path not in unchanged_paths:
                self._write_file(path, self.content)
                self._stat_signatures[path] = _get_stat_signature(os.lstat(f"{self.root}/{path}"))
        # Timestamps are coarse: a file written in the current tick could change undetected.
        os.utime(self.root)
        now = self.root.stat().st_ctime_ns
        self._stat_signatures |= {
            path: _UNKNOWN_SIGNATURE
            for path, signature in self._stat_signatures.items()
            if signature[1] >= now
        }

    def scan_files(
        self, *, scan_new_directories: bool = True, skipped_names: Collection[str] = ()
    ) -> tuple[dict[str, os.stat_result], list[str]]:
        """Return (the `lstat` of each file by path, the directories that were not scanned).

        A new directory is not scanned if `scan_new_directories` is false or its name is in
        `skipped_names`. An unreadable directory is never scanned.
        """
        files, unscanned_directories = {}, []
        pending_prefixes = [] if self.root.is_symlink() else [""]
        while pending_prefixes:
            prefix = pending_prefixes.pop()
            try:
                os.chmod(f"{self.root}/{prefix}", 0o755)
                with os.scandir(f"{self.root}/{prefix}") as listing:
                    for entry in listing:
                        path = prefix + entry.name
                        if not entry.is_dir(follow_symlinks=False):
                            files[path] = entry.stat(follow_symlinks=False)
                        elif path in self._directories or (
                            scan_new_directories and entry.name not in skipped_names
                        ):
                            pending_prefixes.append(path + "/")
                        else:
                            unscanned_directories.append(path)
            except OSError:  # deleted, or nested beyond the maximum path length
                unscanned_directories += [prefix.removesuffix("/")] if prefix else []
        return files, unscanned_directories

    def find_dirty_paths(
        self, skipped_names: Collection[str] = ()
    ) -> dict[str, os.stat_result | None]:
        """Return the `lstat` (None if deleted) of each path that may differ from `content`."""
        files, _ = self.scan_files(skipped_names=skipped_names)
        dirty_files = {
            p: s for p, s in files.items() if _get_stat_signature(s) != self._stat_signatures.get(p)
        }
        return {**dict.fromkeys(self._stat_signatures.keys() - files.keys()), **dirty_files}

    def list_changes(self, skipped_names: Collection[str] = ()) -> dict[str, ChangeKind]:
        """Return the changes relative to `content`, after deleting any special files."""
        changes: dict[str, ChangeKind] = {}
        for path, stat_result in self.find_dirty_paths(skipped_names).items():
            original_digest = self.content.digests.get(path)
            if stat_result is None or stat.S_IFMT(stat_result.st_mode) not in (
                stat.S_IFREG,
                stat.S_IFLNK,
            ):
                if stat_result:
                    remove_tree(self.root / path)
                if original_digest:
                    changes[path] = "deleted"
            elif not original_digest:
                _make_readable(f"{self.root}/{path}")
                changes[path] = "added"
            elif self.compute_digest(path) != original_digest or _get_file_mode(
                stat_result
            ) != self._get_expected_mode(path, self.content):
                changes[path] = "modified"
        return changes

    def _get_expected_mode(self, path: str, content: VerifiedFiles) -> str:
        return content.modes[path] if self._keep_modes else "0644"

    def compute_digest(self, path: str) -> str:
        if os.path.islink(file := f"{self.root}/{path}"):
            return digest_bytes(os.fsencode(os.readlink(file)))
        _make_readable(file)
        return "sha256:" + hash_file(file)

    def read(self, path: str) -> bytes | None:
        """Return the content of `path`, or None unless it is a file in `root` of limited size."""
        with suppress(OSError, ValueError):
            file = Path(os.path.realpath(self.root / path, strict=True))
            is_inside_root = file.is_relative_to(self.root.resolve())
            if is_inside_root and file.is_file() and file.stat().st_size <= MAX_READ_BYTES:
                return file.read_bytes()
        return None

    def delete(self, path: str) -> None:
        """Remove `path`, unless one of its parent directories is a symlink."""
        if not any(
            os.path.islink(self.root / directory) for directory in iter_parent_directories(path)
        ):
            remove_tree(self.root / path)

    def clear_path(self, path: str) -> Path:
        """Remove `path`, make each parent a real directory, and return the absolute path."""
        for directory in map(self.root.joinpath, iter_parent_directories(path)):
            if directory.is_symlink() or not directory.is_dir():
                remove_tree(directory)
                directory.mkdir()
        remove_tree(self.root / path)
        return self.root / path

    def copy_file(self, path: str, content: VerifiedFiles) -> None:
        self.clear_path(path)
        self._write_file(path, content)

    def _write_file(self, path: str, content: VerifiedFiles) -> None:
        target, mode = f"{self.root}/{path}", self._get_expected_mode(path, content)
        if mode == SYMLINK_MODE:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.symlink(b"".join(content.stream(path)), target)
        else:
            write_file(target, content.stream(path), mode)
