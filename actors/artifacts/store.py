"""Store objects by their SHA-256, and the manifests that give sessions access to them.

objects/ab/<sha256>.zst   an object; without the suffix, an uncompressed one from Travis234
manifests/<hash>          a symbolic link to each session's manifest
usage                     the count and size of the compressed objects, cached for the quotas
lock                      held while an object and its reference change together
"""

import hashlib
import io
import os
import re
import shutil
import tempfile
from collections.abc import Buffer, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

import msgspec
import zstandard

from travis.actors.artifacts.naming import ARTIFACT_ID_PATTERN, get_manifest_path
from travis.actors.sessions.entries import Entry
from travis.actors.types.messages import now_ms
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import LockBusyError, acquire_file_lock, write_atomically
from travis.paths import ensure_private_directory, get_agent_directory
from travis.redact import process_redactor

_LOCK_TIMEOUT_SECONDS = 30
_COLLECT_HINT = "Delete old sessions, then run `travis234 artifacts collect`."
_Limit = Annotated[int, msgspec.Meta(ge=1)]


class ArtifactLimits(msgspec.Struct, frozen=True, rename="camel"):
    max_object_bytes: _Limit = 64 * 2**20
    max_session_logical_bytes: _Limit = 512 * 2**20
    max_session_objects: _Limit = 10_000
    max_physical_bytes: _Limit = 2 * 2**30
    max_physical_objects: _Limit = 100_000
    min_free_bytes: _Limit = 128 * 2**20


class Producer(msgspec.Struct, frozen=True, rename="camel"):
    session_entry_id: str | None = None
    tool_call_id: str | None = None


class ArtifactReference(msgspec.Struct, frozen=True, rename="camel"):
    type: Literal["artifact"]
    id: str
    digest: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]
    byte_size: int
    kind: str = ""
    created_at_ms: int = 0
    retained: bool = False
    producer: Producer | None = None


_decode = msgspec.json.Decoder(ArtifactReference).decode


def get_artifacts_directory() -> Path:
    return get_agent_directory() / "artifacts"


def read_references(manifest: Path, strict: bool = False) -> list[ArtifactReference]:
    """Return the references in `manifest`. A corrupt line is skipped, or raises if `strict`."""
    parsed_references = []
    for line_number, line in enumerate(_read_bytes_or_empty(manifest).splitlines(), 1):
        try:
            parsed_references += [_decode(line)] if line.strip() else []
        except msgspec.DecodeError, UnicodeDecodeError:
            if strict:
                message = (
                    f"{manifest}, line {line_number}: not an artifact. Fix or remove that line."
                )
                raise TravisError(ErrorCode.INVALID_FILE, message) from None
    return parsed_references


def _read_bytes_or_empty(path: Path) -> bytes:
    with suppress(FileNotFoundError):
        return path.read_bytes()
    return b""


@contextmanager
def lock_store(root: Path) -> Iterator[None]:
    try:
        with acquire_file_lock(ensure_private_directory(root) / "lock", _LOCK_TIMEOUT_SECONDS):
            yield
    except LockBusyError:
        raise TravisError(ErrorCode.ARTIFACT_UNAVAILABLE, "The artifact store is busy.") from None


def get_object_sizes(root: Path) -> dict[Path, int]:
    return {path: path.stat().st_size for path in root.glob("objects/??/*.zst")}


def get_object_path(root: Path, digest: str) -> Path:
    return root / "objects" / digest[:2] / f"{digest}.zst"


class _DecompressingReader(io.RawIOBase):
    """Raises `EOFError` on a truncated object, which zstandard reports as a normal end of file."""

    def __init__(self, file: BinaryIO, expected_size: int) -> None:
        self._reader = zstandard.ZstdDecompressor().stream_reader(file, closefd=False)
        self._expected_size = expected_size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._reader.seek(offset, whence)

    def readinto(self, buffer: Buffer) -> int:
        byte_count: int = self._reader.readinto(buffer)
        if not byte_count and self._reader.tell() < self._expected_size:
            raise EOFError
        return byte_count


@contextmanager
def open_object(root: Path, reference: ArtifactReference) -> Iterator[BinaryIO]:
    """Open the uncompressed content of `reference`. The file can only seek forward."""
    compressed_path = get_object_path(root, reference.digest)
    try:
        path = compressed_path if compressed_path.exists() else compressed_path.with_suffix("")
        with path.open("rb") as file:
            if path is compressed_path:
                yield io.BufferedReader(_DecompressingReader(file, reference.byte_size))
            else:
                yield file
    except FileNotFoundError, EOFError, zstandard.ZstdError:
        message = f"The bytes of {reference.id} are missing or damaged."
        raise TravisError(ErrorCode.ARTIFACT_UNAVAILABLE, message) from None


class ArtifactStore(msgspec.Struct, frozen=True):
    """The artifacts of one session. Every method blocks."""

    root: Path
    manifest: Path
    get_limits: Callable[[], ArtifactLimits] = ArtifactLimits
    leaf_entry_id: str | None = None  # the session's latest entry

    @contextmanager
    def open(self, artifact_id: str) -> Iterator[BinaryIO]:
        reference = next(
            (
                candidate
                for candidate in read_references(self.manifest)
                if candidate.id == artifact_id
            ),
            None,
        )
        if reference is None:
            raise TravisError(ErrorCode.NOT_FOUND, f"This session has no {artifact_id}.")
        with open_object(self.root, reference) as file:
            yield file

    def put(self, chunks: Iterable[bytes], kind: str, call_id: str | None) -> str:
        limits = self.get_limits()
        free_bytes = shutil.disk_usage(ensure_private_directory(self.root)).free
        _check_limit(limits.min_free_bytes, free_bytes, "minFreeBytes", "Free some disk space.")
        with tempfile.TemporaryFile(dir=self.root) as compressed_file:
            digest, size = _compress_chunks(chunks, compressed_file, limits.max_object_bytes)
            _check_limit(limits.min_free_bytes + compressed_file.tell(), free_bytes, "minFreeBytes")
            artifact_id, producer = (
                f"artifact-{os.urandom(16).hex()}",
                Producer(self.leaf_entry_id, call_id),
            )
            with lock_store(self.root):
                existing_references = read_references(self.manifest)
                _check_limit(
                    len(existing_references) + 1, limits.max_session_objects, "maxSessionObjects"
                )
                logical_bytes = size + sum(reference.byte_size for reference in existing_references)
                _check_limit(
                    logical_bytes, limits.max_session_logical_bytes, "maxSessionLogicalBytes"
                )
                self._write_object(compressed_file, get_object_path(self.root, digest), limits)
                self.add_references(
                    [
                        ArtifactReference(
                            "artifact", artifact_id, digest, size, kind, now_ms(), False, producer
                        )
                    ]
                )
        return artifact_id

    def _write_object(self, compressed_file: BinaryIO, path: Path, limits: ArtifactLimits) -> None:
        if path.exists():
            return
        size = compressed_file.tell()
        object_count, total_bytes = self._get_usage(size, limits)
        _check_limit(
            object_count + 1, limits.max_physical_objects, "maxPhysicalObjects", _COLLECT_HINT
        )
        _check_limit(
            total_bytes + size, limits.max_physical_bytes, "maxPhysicalBytes", _COLLECT_HINT
        )
        (self.root / "usage").write_text(f"{object_count + 1} {total_bytes + size}\n")
        ensure_private_directory(path.parent)
        compressed_file.seek(0)
        # The lock makes a fixed name safe, and a crash leaves at most one such file.
        temp_path = self.root / "incoming"
        with open(os.open(temp_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            shutil.copyfileobj(compressed_file, file)
            file.flush()
            os.fsync(file.fileno())
        temp_path.replace(path)

    def _get_usage(self, added_bytes: int, limits: ArtifactLimits) -> tuple[int, int]:
        """Return (object count, bytes), recounting if the cached values would exceed `limits`."""
        with suppress(ValueError):
            object_count, total_bytes = map(int, _read_bytes_or_empty(self.root / "usage").split())
            if (
                object_count < limits.max_physical_objects
                and total_bytes + added_bytes <= limits.max_physical_bytes
            ):
                return object_count, total_bytes
        sizes = get_object_sizes(self.root)
        return len(sizes), sum(sizes.values())

    def add_references(self, new_references: Iterable[ArtifactReference]) -> None:
        """Append `new_references` to the manifest. The caller holds the store's lock."""
        name = hashlib.sha256(os.fsencode(self.manifest)).hexdigest()
        with suppress(FileExistsError):
            (ensure_private_directory(self.root / "manifests") / name).symlink_to(self.manifest)
        lines = [
            *_read_bytes_or_empty(self.manifest).splitlines(),
            *map(msgspec.json.encode, new_references),
        ]
        write_atomically(self.manifest, b"\n".join(lines) + b"\n")


def _check_limit(amount: int, limit: int, setting_name: str, hint: str = "") -> None:
    if amount > limit:
        message = f"The artifact would exceed the limit artifacts.{setting_name}. {hint}"
        raise TravisError(ErrorCode.ARTIFACT_UNAVAILABLE, message.strip())


def _compress_chunks(chunks: Iterable[bytes], file: BinaryIO, max_bytes: int) -> tuple[str, int]:
    digest, size = hashlib.sha256(), 0
    compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
    with compressor.stream_writer(file, closefd=False) as writer:
        for chunk in process_redactor.redact_chunks(chunks):
            _check_limit(size := size + len(chunk), max_bytes, "maxObjectBytes")
            digest.update(chunk)
            writer.write(chunk)
    return digest.hexdigest(), size


def inherit_artifacts(source_path: Path, session_path: Path, entries: Iterable[Entry]) -> None:
    """Give `session_path` access to the artifacts of `source_path` that `entries` mention."""
    mentioned_ids = {
        artifact_id
        for entry in entries
        for artifact_id in re.findall(ARTIFACT_ID_PATTERN, msgspec.json.encode(entry).decode())
    }
    with lock_store(get_artifacts_directory()):
        if inherited_references := [
            reference
            for reference in read_references(get_manifest_path(source_path))
            if reference.id in mentioned_ids
        ]:
            ArtifactStore(
                get_artifacts_directory(), get_manifest_path(session_path)
            ).add_references(inherited_references)
