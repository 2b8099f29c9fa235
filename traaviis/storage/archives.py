"""Write packages as ZIP or `.tar.zst` archives, and read ZIP and tar archives with size limits."""

import bz2
import gzip
import lzma
import os
import shutil
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import zstandard

from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage.file_hashing import CHUNK_BYTES
from travis.traaviis.storage.file_trees import write_file
from travis.traaviis.storage.safe_paths import MAX_READ_BYTES, normalize_safe_path
from travis.traaviis.storage.temp_directories import (
    create_temporary_directory,
)

MAX_ARCHIVE_ENTRIES = 500_000
MAX_EXTRACTED_BYTES = 8 * 2**30
_MAX_HEADER_BYTES = 2**16
_MAX_PATH_DEPTH = 200
_MAX_ZSTD_WINDOW_BYTES = 2**27
_CODECS = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ": lzma}
_ARCHIVE_READ_ERRORS = (
    *(tarfile.TarError, zipfile.BadZipFile, zstandard.ZstdError, zlib.error, lzma.LZMAError),
    *(EOFError, OSError, ValueError, RuntimeError, struct.error),
)


class _ArchiveEntry(NamedTuple):
    name: str
    size: int
    mode: int  # includes the file type bits, if the archive records them
    data: IO[bytes] | None


def write_directory_zip(directory: Path, modes: Mapping[str, int], archive: IO[bytes]) -> None:
    with zipfile.ZipFile(archive, "w") as output:
        for path, mode in modes.items():
            info = zipfile.ZipInfo(path)
            info.compress_type, info.external_attr = zipfile.ZIP_DEFLATED, mode << 16
            info.file_size = (directory / path).stat().st_size
            with open(directory / path, "rb") as source, output.open(info, "w") as target:
                shutil.copyfileobj(source, target)


def write_directory_tar(directory: Path, modes: Mapping[str, int], archive: IO[bytes]) -> None:
    write_tar(
        ((path, mode, (directory / path).open("rb")) for path, mode in modes.items()), archive
    )


def write_tar(files: Iterable[tuple[str, int, IO[bytes]]], archive: IO[bytes]) -> None:
    """Write `files`, which are (path, mode, stream), as a `.tar.zst`. Close each stream."""
    with (
        zstandard.ZstdCompressor().stream_writer(archive, closefd=False) as compressed_stream,
        tarfile.TarFile(fileobj=compressed_stream, mode="w") as output,
    ):
        for path, mode, source in files:
            with source:
                info = tarfile.TarInfo(path)
                info.mode, info.size = mode, source.seek(0, os.SEEK_END)
                source.seek(0)
                output.addfile(info, source)


@contextmanager
def extract_to_temporary_directory(archive: Path) -> Iterator[Path]:
    with create_temporary_directory("archive") as scratch_directory:
        extract_archive(archive, scratch_directory)
        # The zip and tar commands also store the directory that they are given.
        top_level_paths = list(scratch_directory.iterdir())
        yield (
            top_level_paths[0]
            if len(top_level_paths) == 1 and top_level_paths[0].is_dir()
            else scratch_directory
        )


def extract_archive(archive: Path, output_directory: Path) -> None:
    """Extract `archive` into `output_directory`, which the caller must discard on an error."""
    output_directory.mkdir(exist_ok=True)
    remaining_bytes = min(MAX_EXTRACTED_BYTES, shutil.disk_usage(output_directory).free)
    _visit_entries(archive, remaining_bytes, lambda entry: _write_entry(entry, output_directory))


def read_archive_members(archive: Path, names: Container[str]) -> dict[str, bytes]:
    """Return the content of each member of `archive` whose name is in `names`."""
    contents = {}

    def read_entry(entry: _ArchiveEntry) -> None:
        if entry.data and entry.name in names:
            contents[entry.name] = entry.data.read(MAX_READ_BYTES)

    _visit_entries(archive, MAX_EXTRACTED_BYTES, read_entry)
    return contents


def _visit_entries(
    archive: Path, remaining_bytes: int, handle_entry: Callable[[_ArchiveEntry], None]
) -> None:
    with open(archive, "rb") as file:
        try:
            is_zip = os.pread(file.fileno(), 4, 0) in (b"PK\3\4", b"PK\5\6")
            for entry_index, entry in enumerate(
                (_iter_zip_entries if is_zip else _iter_tar_entries)(file)
            ):
                remaining_bytes -= max(entry.size, 0)
                if remaining_bytes < 0 or entry_index >= MAX_ARCHIVE_ENTRIES:
                    message = "The archive exceeds 8 GiB, 500,000 entries, or the free disk space."
                    raise Refusal(RefusalCode.BUNDLE_ARCHIVE_TOO_LARGE, message)
                if not stat.S_ISDIR(entry.mode):
                    handle_entry(entry)
        except _ARCHIVE_READ_ERRORS as error:
            message = f"{archive} is not a readable ZIP or tar archive: {error}"
            raise Refusal(RefusalCode.BUNDLE_ARCHIVE_UNREADABLE, message) from None


def _write_entry(entry: _ArchiveEntry, output_directory: Path) -> None:
    name, _, mode, data = entry
    is_regular_file = stat.S_IFMT(mode) in (0, stat.S_IFREG)
    if (
        data is None
        or not is_regular_file
        or normalize_safe_path(name) != name
        or name.count("/") > _MAX_PATH_DEPTH
    ):
        raise Refusal(
            RefusalCode.BUNDLE_ARCHIVE_UNSAFE,
            f"{name[:200]!r} is not a regular file with a safe path.",
        )
    try:
        stream = iter(lambda: data.read(CHUNK_BYTES), b"")
        write_file(output_directory / name, stream, "0755" if mode & 0o111 else "0644")
    except FileExistsError, NotADirectoryError:
        raise Refusal(
            RefusalCode.BUNDLE_ARCHIVE_UNSAFE, f"{name!r} conflicts with another archive entry."
        ) from None


def _iter_zip_entries(file: IO[bytes]) -> Iterator[_ArchiveEntry]:
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            mode = stat.S_IFDIR if info.filename.endswith("/") else info.external_attr >> 16
            # zipfile decompresses the other methods without a memory limit.
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("only the deflate method is supported")
            with archive.open(info) as data:
                yield _ArchiveEntry(info.filename, info.file_size, mode, data)


class _BoundedReader:
    """Limits reads, because tarfile loads a long name or extended header of any declared size."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.seek, self.tell = stream, stream.seek, stream.tell
        self.remaining_bytes = _MAX_HEADER_BYTES

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.remaining_bytes:
            raise ValueError("a header is too large")
        self.remaining_bytes -= size
        return self._stream.read(size)


class _ZstdReader:
    """Decompresses a tar stream. zstandard reports truncated input only as a short read."""

    def __init__(self, file: IO[bytes]) -> None:
        decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_ZSTD_WINDOW_BYTES)
        self._stream = decompressor.stream_reader(file, read_across_frames=True, closefd=False)
        self.seek, self.tell = self._stream.seek, self._stream.tell

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        if len(data) < size:
            raise EOFError("the compressed data is truncated")
        return data


def _open_decompressed(file: IO[bytes]) -> Any:
    header = os.pread(file.fileno(), 8, 0)
    if header.startswith(zstandard.FRAME_HEADER):
        return _ZstdReader(file)
    codec = next((codec for magic, codec in _CODECS.items() if header.startswith(magic)), None)
    return codec.open(file) if codec else file


def _iter_tar_entries(file: IO[bytes]) -> Iterator[_ArchiveEntry]:
    source: Any = _BoundedReader(_open_decompressed(file))
    with tarfile.TarFile(fileobj=source, stream=True) as archive:
        for tar_info in archive:
            mode = stat.S_IFDIR if tar_info.isdir() else tar_info.mode & 0o777
            data = archive.extractfile(tar_info) if tar_info.isreg() else None
            source.remaining_bytes = tar_info.size
            yield _ArchiveEntry(tar_info.name.removeprefix("./"), tar_info.size, mode, data)
            source.remaining_bytes, archive.pax_headers = _MAX_HEADER_BYTES, {}
