"""Read and hash files in chunks, and normalize line endings."""

import codecs
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

CHUNK_BYTES = 2**18


def read_chunks(path: Path | str) -> Iterator[bytes]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        while chunk := os.read(descriptor, CHUNK_BYTES):
            yield chunk
    finally:
        os.close(descriptor)


def normalize_line_endings(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def split_lines(data: bytes) -> list[bytes]:
    """Split `data` as TRAAVIIS does: an empty file has one empty line."""
    return data.removesuffix(b"\n").split(b"\n")


class LineEndingNormalizer:
    """Converts CR LF and CR to LF, also when a chunk boundary falls between CR and LF."""

    follows_carriage_return = False

    def __call__(self, chunk: bytes) -> bytes:
        rest = chunk.removeprefix(b"\n") if self.follows_carriage_return else chunk
        self.follows_carriage_return = chunk.endswith(b"\r")
        return normalize_line_endings(rest)


class FileHashes(NamedTuple):
    raw: str
    normalized: str  # the digest after conversion to LF line endings
    is_utf8: bool


def hash_chunks(stream: Iterable[bytes]) -> FileHashes:
    """Return the hashes of `stream` in one pass. Content without CR is hashed only once."""
    raw_hasher, normalized_hasher, normalizer = hashlib.sha256(), None, LineEndingNormalizer()
    undecoded, is_utf8 = b"", True
    for chunk in stream:
        if normalized_hasher is None and b"\r" in chunk:
            normalized_hasher = raw_hasher.copy()
        if normalized_hasher is not None:
            normalized_hasher.update(normalizer(chunk))
        raw_hasher.update(chunk)
        if is_utf8 and (undecoded or not chunk.isascii()):
            try:
                undecoded += chunk
                undecoded = undecoded[codecs.utf_8_decode(undecoded)[1] :]
            except UnicodeDecodeError:
                is_utf8 = False
    raw_digest = raw_hasher.hexdigest()
    return FileHashes(
        raw_digest,
        normalized_hasher.hexdigest() if normalized_hasher else raw_digest,
        is_utf8 and not undecoded,
    )


def hash_file(path: Path | str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
