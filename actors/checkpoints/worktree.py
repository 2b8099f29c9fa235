"""Read and replace single files of a workspace, without following symbolic links."""

import hashlib
import os
import stat
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import batched
from pathlib import Path

from travis.actors.checkpoints.records import FileVersion, iter_parents

TEMP_FILE_NAME = b".travis234-restore.tmp"
_STAT_BATCH_SIZE = 200


class WorkTree:
    """Create one for each operation: it caches which directories exist."""

    def __init__(self, root: Path) -> None:
        self._root = os.fsencode(root)
        self._directories: set[bytes] = set()

    def get_absolute_path(self, path: bytes) -> bytes:
        return self._root + b"/" + path

    def is_directory(self, path: bytes) -> bool:
        """Return whether `path` is a directory that is reached through no symbolic link."""
        if path and path not in self._directories:
            stat_result = self.stat_path(path)
            if stat_result is None or not stat.S_ISDIR(stat_result.st_mode):
                return False
            self._directories.add(path)
        return True

    def stat_path(self, path: bytes) -> os.stat_result | None:
        """Return the `lstat` of `path`, or `None` if it is missing or below a symbolic link."""
        if self.is_directory(path.rpartition(b"/")[0]):
            with suppress(FileNotFoundError, NotADirectoryError):
                return os.lstat(self.get_absolute_path(path))
        return None

    def is_storable(self, path: bytes, stat_result: os.stat_result, max_bytes: int) -> bool:
        """Return whether `path` is a symbolic link, or a readable file of at most `max_bytes`."""
        return stat.S_ISLNK(stat_result.st_mode) or (
            stat.S_ISREG(stat_result.st_mode)
            and stat_result.st_size <= max_bytes
            and os.access(self.get_absolute_path(path), os.R_OK)
        )

    def read_content(self, path: bytes, mode: int) -> bytes:
        """Return the bytes of the file `path`, or its target if `mode` is that of a link."""
        if stat.S_ISLNK(mode):
            return os.readlink(self.get_absolute_path(path))
        with open(self.get_absolute_path(path), "rb") as file:
            return file.read()

    def read_version(self, path: bytes) -> FileVersion | None:
        """Return the current version of `path`, or `None` if it is missing or a directory."""
        stat_result = self.stat_path(path)
        if stat_result is None or stat.S_ISDIR(stat_result.st_mode):
            return None
        digest = hashlib.sha1(b"blob %d\0" % stat_result.st_size, usedforsecurity=False)
        if stat.S_ISLNK(stat_result.st_mode):
            digest.update(self.read_content(path, stat_result.st_mode))
        elif stat.S_ISREG(stat_result.st_mode):
            with open(self.get_absolute_path(path), "rb") as file:
                hashlib.file_digest(file, lambda: digest)
        else:
            return FileVersion("", stat_result.st_mode)  # a special file equals no stored version
        return FileVersion(digest.hexdigest(), stat_result.st_mode)

    def get_change_time_ns(self, path: bytes) -> int:
        """Return the ctime of `path`, or of its closest existing parent."""
        for candidate in (path, *iter_parents(path)):
            if stat_result := self.stat_path(candidate):
                return stat_result.st_ctime_ns
        return os.stat(self._root).st_ctime_ns

    def get_birth_times_ns(self, paths: Iterable[bytes]) -> dict[bytes, int]:
        """Return the creation time of each of `paths` for which the file system reports one."""
        birth_times: dict[bytes, int] = {}
        for batch in batched(paths, _STAT_BATCH_SIZE, strict=False):
            with suppress(OSError, ValueError):
                absolute_paths = [self.get_absolute_path(path) for path in batch]
                if sys.platform == "darwin":
                    seconds = [os.lstat(path).st_birthtime for path in absolute_paths]
                else:  # `os.stat` has no birth time on Linux, and not every build has `os.statx`
                    argv = [b"stat", b"--format=%.9W", *absolute_paths]
                    env = os.environ | {"LC_ALL": "C"}
                    output = subprocess.run(argv, capture_output=True, env=env).stdout
                    seconds = list(map(float, output.split()))
                birth_times |= {p: int(s * 1e9) for p, s in zip(batch, seconds, strict=True) if s}
        return birth_times

    def remove_empty_directory(self, path: bytes) -> None:
        """Remove `path` if it is an empty directory."""
        if self.is_directory(path):
            with suppress(OSError):
                os.rmdir(self.get_absolute_path(path))
                self._directories.discard(path)

    def replace_file(self, path: bytes, content: bytes, mode: int) -> None:
        """Atomically write `content` to `path`, creating its parent directories.

        Raise `OSError` if a parent is not a directory, or `path` is a non-empty directory.
        """
        for parent in reversed(list(iter_parents(path))):
            if not self.is_directory(parent):
                os.mkdir(self.get_absolute_path(parent))
        absolute_path = self.get_absolute_path(path)
        # The name is fixed so that the next restore removes the file of an interrupted one.
        temp_path = os.path.join(os.path.dirname(absolute_path), TEMP_FILE_NAME)
        with suppress(FileNotFoundError):
            os.unlink(temp_path)
        try:
            if stat.S_ISLNK(mode):
                os.symlink(content, temp_path)
            else:
                descriptor = os.open(temp_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                with open(descriptor, "wb") as file:
                    file.write(content)
                    os.fchmod(descriptor, stat.S_IMODE(mode))
            self.remove_empty_directory(path)
            os.replace(temp_path, absolute_path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temp_path)
