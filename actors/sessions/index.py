"""Find and list saved sessions. The index file is only a cache of their metadata."""

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import msgspec

from travis.actors.sessions.entries import Entry, get_session_name, parse_entry_message
from travis.actors.sessions.log import get_sessions_directory, read_header, read_session_log
from travis.actors.types.messages import extract_text
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import write_atomically
from travis.paths import ensure_private_directory, get_agent_directory
from travis.text import format_count, truncate_to_line


class SessionInfo(msgspec.Struct, frozen=True, rename="camel"):
    path: str
    size: int
    modified_ns: int
    id: str
    cwd: str
    name: str | None = None
    opening: str = ""  # the first prompt; field names are keys of the index file and of RPC
    messages: int = 0
    damaged: bool = False

    def format_summary(self) -> str:
        modified_time = datetime.fromtimestamp(self.modified_ns // 10**9).isoformat(" ", "minutes")
        size_text = "damaged" if self.damaged else format_count(self.messages, "message")
        title = truncate_to_line(self.name or self.opening, 60)
        return f"{self.id[:8]}  {modified_time}  {size_text:>15}  {title}"


def list_sessions(cwd: Path | None = None) -> list[SessionInfo]:
    """Return the non-empty sessions of `cwd`, or of every workspace, newest first."""
    index_path = get_agent_directory() / "cache" / "sessions.json"
    index: dict[str, SessionInfo] = {}
    with suppress(OSError, msgspec.DecodeError):
        index = msgspec.json.decode(index_path.read_bytes(), type=dict[str, SessionInfo])
    requested_cwd, updated_index, sessions = str(cwd) if cwd else None, {}, []
    for path, stat in _list_session_files():
        session_info = index.get(path)
        if not session_info or (session_info.size, session_info.modified_ns) != (
            stat.st_size,
            stat.st_mtime_ns,
        ):
            session_info = _read_session_info(path, stat, requested_cwd)
        if session_info:
            updated_index[path] = session_info
            if requested_cwd in (None, session_info.cwd) and (
                session_info.messages or session_info.damaged
            ):
                sessions.append(session_info)
    if updated_index != index:
        with suppress(OSError, UnicodeError):
            write_atomically(
                ensure_private_directory(index_path.parent) / index_path.name,
                msgspec.json.encode(updated_index),
            )
    return sessions


def find_latest_session(cwd: Path) -> Path:
    for path, _ in _list_session_files():
        if _read_file_header(path).get("cwd") == str(cwd) and _has_messages(path):
            return Path(path)
    raise TravisError(ErrorCode.NOT_FOUND, f"There is no session to continue in {cwd}.")


def find_session(name: str, cwd: Path) -> Path:
    """Return the session whose path, id or unique id prefix is `name`, preferring `cwd`'s."""
    if os.path.isfile(candidate_path := cwd / os.path.expanduser(name)):
        return candidate_path
    matches = [
        (p, h)
        for p, _ in _list_session_files()
        if name and (h := _read_file_header(p)).get("id", "").startswith(name)
    ]
    matches = [(path, header) for path, header in matches if header["id"] == name] or matches
    matches = [(path, header) for path, header in matches if header["cwd"] == str(cwd)] or matches
    if not matches:
        raise TravisError(
            ErrorCode.NOT_FOUND, f"There is no session {name!r}. `travis234 -r` lists them."
        )
    if len(matches) > 1:
        path_list = "".join(f"\n  {path}" for path, _ in matches[:5])
        raise TravisError(
            ErrorCode.AMBIGUOUS, f"{len(matches)} sessions match {name!r}. Name one:{path_list}"
        )
    return Path(matches[0][0])


def read_session_cwd(path: Path) -> Path:
    if not (header := _read_file_header(str(path))):
        raise TravisError(ErrorCode.INVALID_SESSION, f"{path} is not a session file of version 3.")
    return Path(header["cwd"])


def _list_session_files() -> list[tuple[str, os.stat_result]]:
    def scan_directory(directory: str) -> Iterator[tuple[str, os.stat_result]]:
        with suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    yield from scan_directory(entry.path)
                elif entry.name.endswith(".jsonl") and entry.is_file():
                    yield entry.path, entry.stat()

    return sorted(
        scan_directory(str(get_sessions_directory())), key=lambda file: -file[1].st_mtime_ns
    )


def _read_file_header(path: str) -> Entry:
    with suppress(OSError), open(path, "rb") as file:
        return read_header(file) or {}
    return {}


def _has_messages(path: str) -> bool:
    with open(path, "rb") as file:
        return any(b'"message"' in line or b'"custom_message"' in line for line in file)


def _read_session_info(path: str, stat: os.stat_result, cwd: str | None) -> SessionInfo | None:
    header = _read_file_header(path)
    if not header or cwd not in (None, header["cwd"]):
        return None
    file_metadata = (path, stat.st_size, stat.st_mtime_ns, header["id"], header["cwd"])
    try:
        branch = read_session_log(Path(path)).get_active_branch()
        message_entries = [
            entry for entry in branch if entry["type"] in ("message", "custom_message")
        ]
        first_message = parse_entry_message(message_entries[0]) if message_entries else None
    except TravisError, OSError:
        return SessionInfo(*file_metadata, opening=path, damaged=True)
    first_prompt = (
        truncate_to_line(extract_text(first_message.content), 120) if first_message else ""
    )
    return SessionInfo(*file_metadata, get_session_name(branch), first_prompt, len(message_entries))
