"""Read and write a session file, which is an append-only tree of entries."""

import codecs
import os
import re
from collections.abc import Iterable
from contextlib import ExitStack
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, Self
lazy import json

import msgspec
lazy import trio

from travis.actors.sessions.entries import Entry, collect_labels, to_entry_fields
from travis.actors.types.messages import Message
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import LockBusyError, acquire_file_lock, write_atomically
from travis.json_depth import check_json_depth
from travis.paths import ensure_private_directory, expand_user_path, get_agent_directory
from travis.redact import redact_value
from travis.text import replace_surrogates

SESSION_FORMAT_VERSION = 3
SESSION_DIRECTORY_VARIABLE = "TRAVIS234_CODING_AGENT_SESSION_DIR"
_MAX_JSON_DEPTH = 200  # the limit for a tool's values, plus the entry that contains them
_decode = msgspec.json.Decoder().decode


class SessionTree:
    """Read-only access to the entries of a session."""

    def __init__(self, header: Entry, entries: Iterable[Entry] = (), path: Path | None = None):
        self.header = header
        self.id: str = header["id"]
        self.path = path
        self.entries: dict[str, Entry] = {}
        self.leaf_id: str | None = None
        for entry in entries:
            self.entries[entry["id"]], self.leaf_id = entry, entry["id"]

    def generate_entry_id(self) -> str:
        """Return a random id that no entry has."""
        while (entry_id := os.urandom(4).hex()) in self.entries:
            pass
        return entry_id

    def get_active_branch(self) -> list[Entry]:
        return self.get_branch_to(self.leaf_id)

    def get_branch_to(self, id: str | None) -> list[Entry]:
        chain: dict[str, Entry] = {}
        while id is not None and id in self.entries and id not in chain:
            entry = chain[id] = self.entries[id]
            id = entry.get("parentId")
        return list(reversed(chain.values()))

    def find_entry(self, prefix: str) -> Entry:
        matches = [e for id, e in self.entries.items() if prefix and id.startswith(prefix)]
        if prefix not in self.entries and len(matches) != 1:
            error_message = "Several entries start with" if matches else "There is no entry"
            raise TravisError(ErrorCode.NOT_FOUND, f"{error_message} {prefix!r}. /tree lists them.")
        return self.entries.get(prefix, matches[0])

    def copy_branch(self, leaf_id: str | None) -> list[Entry]:
        """Return the branch to `leaf_id` as a linear chain with the same ids, then its labels."""
        branch, labels = self.get_branch_to(leaf_id), collect_labels(self.entries.values())
        # `firstKeptEntryId` may name a label entry, which is omitted; use its successor.
        successor_ids, next_id = {}, ""
        for entry in reversed(branch):
            next_id = next_id if entry["type"] == "label" else entry["id"]
            successor_ids[entry["id"]] = next_id
        copied_entries = [dict(entry) for entry in branch if entry["type"] != "label"]
        for entry in copied_entries:
            if (first_kept_id := str(entry.get("firstKeptEntryId"))) in successor_ids:
                entry["firstKeptEntryId"] = successor_ids[first_kept_id]
        copied_entries += [
            {"type": "label", "targetId": id, "label": labels[id]}
            | {"id": os.urandom(16).hex(), "timestamp": _format_current_time()}
            for id in [entry["id"] for entry in copied_entries]
            if id in labels
        ]
        for parent, entry in zip([None, *copied_entries], copied_entries, strict=False):
            entry["parentId"] = parent and parent["id"]
        return copied_entries


class SessionLog(SessionTree):
    """A session that can be appended to. One from `open_session_log` also writes to its file."""

    def __init__(self, header: Entry, entries: Iterable[Entry] = (), path: Path | None = None):
        super().__init__(header, entries, path)
        self._file: BinaryIO | None = None
        self._exit_stack = ExitStack()
        self._partial_record = b""  # a truncated record at the end of the file
        self._lacks_final_newline = False  # the last record is complete except for its newline

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._exit_stack.close()

    def append(self, entry_type: str, **fields: Any) -> Entry:
        """Append an entry below the leaf. `fields` may set its `id` and `parentId`."""
        id = fields.pop("id", None) or self.generate_entry_id()
        entry = {
            "type": entry_type,
            **redact_value(fields),
            "id": id,
            "timestamp": _format_current_time(),
        }
        entry.setdefault("parentId", self.leaf_id)
        if self._file:
            self._write_line(self._file, msgspec.json.encode(entry) + b"\n")
        self.entries[id], self.leaf_id = entry, id
        return entry

    def append_message(self, message: Message) -> Entry:
        entry_type, fields = to_entry_fields(message)
        return self.append(entry_type, **fields)

    async def sync_in_thread(self) -> None:
        """Wait until every appended entry is on disk, without blocking the trio loop.

        This cannot be cancelled, so the caller always learns whether the entries are durable.
        """
        if self._file:
            # The thread gets its own descriptor, because the log may be closed meanwhile.
            descriptor = os.dup(self._file.fileno())
            try:
                await _fsync_in_thread(descriptor)
            finally:
                os.close(descriptor)

    def _write_line(self, file: BinaryIO, line: bytes) -> None:
        end_offset = file.seek(0, os.SEEK_END)
        if self._partial_record:
            backup_path = Path(f"{self.path}.truncated-{os.urandom(16).hex()}.partial")
            write_atomically(backup_path, self._partial_record)
            end_offset = file.seek(file.truncate(end_offset - len(self._partial_record)))
            self._partial_record = b""
        if self._lacks_final_newline:
            line = b"\n" + line
        try:
            while line:
                line = line[file.write(line) :]
        except OSError:
            file.truncate(end_offset)  # a partial line would corrupt the next entry too
            raise
        self._lacks_final_newline = False


async def _fsync_in_thread(descriptor: int) -> None:
    # This runs before every tool call. `trio.to_thread.run_sync` would cost about twice the CPU
    # time, for a thread limiter and cancellation support that are not needed here.
    task, token = trio.lowlevel.current_task(), trio.lowlevel.current_trio_token()
    trio.lowlevel.start_thread_soon(
        lambda: os.fsync(descriptor),
        lambda result: token.run_sync_soon(trio.lowlevel.reschedule, task, result),
    )
    await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)


def _format_current_time() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def get_sessions_directory() -> Path:
    return expand_user_path(
        os.environ.get(SESSION_DIRECTORY_VARIABLE) or get_agent_directory() / "sessions"
    ).absolute()


def generate_session_path(cwd: Path) -> Path:
    encoded_cwd = re.sub(r"[/\\:]", "-", str(cwd.resolve())[1:])
    encoded_cwd = os.fsencode(encoded_cwd)[-250:].decode(errors="ignore")
    session_directory = get_sessions_directory() / (
        "" if os.environ.get(SESSION_DIRECTORY_VARIABLE) else f"--{encoded_cwd}--"
    )
    return (
        session_directory
        / f"{re.sub('[:.]', '-', _format_current_time())}_{os.urandom(16).hex()}.jsonl"
    )


def parse_session_id(path: Path) -> str:
    """Return the session id in a `path` from `generate_session_path`."""
    return path.stem.rpartition("_")[2]


def encode_jsonl(records: Iterable[Entry]) -> bytes:
    return msgspec.json.Encoder().encode_lines(records)


def open_session_log(
    path: Path | None, cwd: Path, entries: Iterable[Entry] = (), parent: Path | None = None
) -> SessionLog:
    """Lock and open the session at `path`, or create it with `entries`.

    If `path` is `None`, the session exists only in memory.
    """
    id_match = path and re.fullmatch("[0-9a-f]{32}", parse_session_id(path))
    id = id_match[0] if id_match else os.urandom(16).hex()
    header = {
        "type": "session",
        "version": SESSION_FORMAT_VERSION,
        "id": id,
        "timestamp": _format_current_time(),
    }
    header["cwd"] = replace_surrogates(str(cwd))
    if parent:
        header["parentSession"] = replace_surrogates(str(parent))
    if path is None:
        return SessionLog(header, entries)
    path = path.resolve()  # two names for one file must share one lock
    with ExitStack() as exit_stack:
        try:
            exit_stack.enter_context(
                acquire_file_lock(ensure_private_directory(path.parent) / f"{path.name}.lock")
            )
        except LockBusyError:
            hint = "Close it there, or work on a copy: travis234 '/import PATH'."
            raise TravisError(ErrorCode.SESSION_BUSY, f"{path} is in use. {hint}") from None
        if not path.exists() or not path.stat().st_size:
            write_atomically(path, encode_jsonl([header, *entries]))
        log = read_session_log(path)
        log._file = exit_stack.enter_context(path.open("r+b", buffering=0))
        log._exit_stack = exit_stack.pop_all()
    return log


def read_session_log(path: Path) -> SessionLog:
    """Read the session at `path` without locking or modifying it."""
    if not path.is_file():
        raise TravisError(ErrorCode.INVALID_SESSION, f"There is no session file {path}.")
    records: list[Entry] = []
    partial_record = line = b""
    with path.open("rb") as file:
        header = read_header(file)
        if header is None:
            raise TravisError(
                ErrorCode.INVALID_SESSION, f"{path} is not a session file of version 3."
            )
        for line_number, line in enumerate(file, 2):
            if record := _parse_entry(line):
                records.append(record)
            elif not line.endswith(b"\n"):
                partial_record = line
            elif line.strip():
                error_message = (
                    f"{path}, line {line_number}: not a session entry. Fix or remove that line."
                )
                raise TravisError(ErrorCode.INVALID_SESSION, error_message)
        file.seek(-1, os.SEEK_CUR)
        lacks_final_newline = not partial_record and file.read(1) != b"\n"
    log = SessionLog(header, records, path)
    # If the user has removed an invalid line, reconnect its child to the preceding entry.
    for previous_record, record in pairwise(records):
        if record.get("parentId") and record["parentId"] not in log.entries:
            record["parentId"] = previous_record["id"]
    log._partial_record, log._lacks_final_newline = partial_record, lacks_final_newline
    return log


def read_header(file: BinaryIO) -> Entry | None:
    header = _parse_entry(file.readline(2**16).removeprefix(codecs.BOM_UTF8))
    is_supported = (
        header and header["type"] == "session" and header.get("version") == SESSION_FORMAT_VERSION
    )
    return header if header and is_supported and isinstance(header.get("cwd"), str) else None


def _parse_entry(line: bytes) -> Entry | None:
    try:
        try:
            record = _decode(check_json_depth(line, _MAX_JSON_DEPTH))
        except msgspec.DecodeError:
            # Python's `json` module writes NaN and lone surrogates, which are not valid JSON.
            lenient_value = json.loads(line, parse_constant=lambda name: None)
            record = _decode(replace_surrogates(json.dumps(lenient_value, ensure_ascii=False)))
    except ValueError, RecursionError:
        return None
    match record:
        case {"type": str(), "id": str()} if isinstance(record.get("parentId"), str | None):
            entry: Entry = record
            return entry
    return None
