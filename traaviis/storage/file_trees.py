"""Walk, hash and write directory trees without following symlinks."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from travis.traaviis.storage.file_hashing import FileHashes, hash_chunks, read_chunks


def walk_files(root: Path | str) -> dict[str, os.stat_result]:
    """Return the `lstat` of each non-directory in `root`: files by name, then subdirectories."""
    entries = {}
    pending_prefixes = [""]
    while pending_prefixes:
        prefix = pending_prefixes.pop()
        subdirectories = []
        with os.scandir(f"{root}/{prefix}") as listing:
            for entry in sorted(listing, key=lambda entry: entry.name):
                if entry.is_dir(follow_symlinks=False):
                    subdirectories.append(f"{prefix}{entry.name}/")
                else:
                    entries[prefix + entry.name] = entry.stat(follow_symlinks=False)
        pending_prefixes += reversed(subdirectories)
    return entries


def get_exact_mode(stat_result: os.stat_result) -> str:
    return f"{stat.S_IMODE(stat_result.st_mode):04o}"


def get_portable_mode(stat_result: os.stat_result) -> str:
    return "0755" if stat_result.st_mode & 0o111 else "0644"


class FileTree:
    """A directory listing with a hash cache, so that several checks read each file only once."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.entries = walk_files(root)
        self._prefix = f"{root}/"
        self._hashes: dict[str, FileHashes] = {}

    def get_hashes(self, path: str, directory: str = "") -> FileHashes:
        path = f"{directory}/{path}" if directory else path
        if path not in self._hashes:
            self._hashes[path] = hash_chunks(read_chunks(self._prefix + path))
        return self._hashes[path]

    def list_entries(self, directory: str) -> dict[str, os.stat_result]:
        prefix = directory and directory + "/"
        return {p[len(prefix) :]: s for p, s in self.entries.items() if p.startswith(prefix)}


def write_file(path: Path | str, stream: Iterable[bytes], mode: str = "0644") -> None:
    """Create `path` and its parent directories, and set `mode` regardless of the umask."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        descriptor = os.open(path, flags)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path))
        descriptor = os.open(path, flags)
    try:
        os.fchmod(descriptor, int(mode, 8))
        for chunk in stream:
            while chunk:
                chunk = chunk[os.write(descriptor, chunk) :]
    finally:
        os.close(descriptor)


class PackageMember(NamedTuple):
    """A file to write into a package or an episode. `source` is its content or its path."""

    source: bytes | str
    mode: str = "0644"
    sha256: str | None = None  # set if already computed

    def stream(self) -> Iterable[bytes]:
        return [self.source] if isinstance(self.source, bytes) else read_chunks(self.source)
