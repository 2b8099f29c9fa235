"""Append to and tail a task's activity log. It is for display only: no decision depends on it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from travis.mailbox.records import get_timestamp
from travis.mailbox.store import Store
from travis.text import replace_surrogates
from travis.workers.paths import ensure_parent_directory
lazy from travis.redact import redact_registered_secrets

ActivityKind = Literal["prompt", "text", "tool", "output", "status", "error"]
_MAX_TEXT_LENGTH = 8000


class ActivityEntry(msgspec.Struct, frozen=True):
    at: str
    tone: ActivityKind
    text: str


def get_activity_path(store: Store, task_id: str) -> Path:
    return store.directory / "activity" / f"{task_id}.jsonl"


def append_entry(store: Store, task_id: str, kind: ActivityKind, text: str) -> ActivityEntry:
    entry = ActivityEntry(
        get_timestamp(),
        kind,
        replace_surrogates(redact_registered_secrets(text))[:_MAX_TEXT_LENGTH].rstrip(),
    )
    write_entries(store, task_id, [entry])
    return entry


def write_entries(store: Store, task_id: str, entries: list[ActivityEntry]) -> None:
    with (
        suppress(OSError),
        ensure_parent_directory(get_activity_path(store, task_id)).open("ab", buffering=0) as file,
    ):
        file.write(msgspec.json.Encoder().encode_lines(entries))


class ActivityReader:
    """Read each entry of a task's log once, starting `tail_bytes` before its end if given."""

    def __init__(self, store: Store, task_id: str, tail_bytes: int | None = None) -> None:
        self._path = get_activity_path(store, task_id)
        self._offset = 0 if tail_bytes is None else max(0, self._get_file_size() - tail_bytes)
        self.is_truncated = self._offset > 0

    def read_new_entries(self) -> list[ActivityEntry]:
        if self._get_file_size() <= self._offset:
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            complete_lines = file.read().split(b"\n")[:-1]
        entries = []
        for line in complete_lines:
            self._offset += len(line) + 1
            with suppress(msgspec.DecodeError):  # a partial line, from a tail or a crash
                entries.append(msgspec.json.decode(line, type=ActivityEntry))
        return entries

    def _get_file_size(self) -> int:
        try:
            return os.path.getsize(self._path)
        except FileNotFoundError:
            return 0
