"""Record when a turn's tools ran, to distinguish their changes from the user's.

Each turn appends to its own log, which it locks while it runs. A line is one of:

    start NANOSECONDS    a tool that may change files started, and no other was running
    stop NANOSECONDS     the last such tool finished
    write HEX_PATH [OBJECT_ID MODE]
                         `write` or `edit` named the path; the version is given for an ignored file
"""

import os
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from travis.actors.checkpoints.records import FileVersion
from travis.files import acquire_file_lock, is_locked

# File timestamps come from a clock that lags `time.time_ns` by up to one kernel tick.
CLOCK_TICK_NS = 10_000_000


class ActivityLog:
    """The writer of one turn's log."""

    def __init__(self, path: Path) -> None:
        with ExitStack() as exit_stack:
            self._descriptor = exit_stack.enter_context(acquire_file_lock(path, 1))
            # When this process exits, even by SIGKILL, the child reads EOF and appends a newline.
            # The log's modification time is then the time of the crash.
            exit_stack.enter_context(
                subprocess.Popen(
                    ["/bin/sh", "-c", "read line; echo"],
                    stdin=subprocess.PIPE,
                    stdout=self._descriptor,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    env={},
                    start_new_session=True,
                )
            )
            self._exit_stack = exit_stack.pop_all()

    def record_start(self) -> None:
        self._append_line(f"start {time.time_ns() - CLOCK_TICK_NS}")

    def record_stop(self) -> None:
        self._append_line(f"stop {time.time_ns()}")

    def record_write(self, path: bytes, version: FileVersion | None) -> None:
        version_fields = f" {version.object_id} {version.mode}" if version else ""
        self._append_line(f"write {path.hex()}{version_fields}")

    def close(self) -> None:
        self._exit_stack.close()

    def _append_line(self, line: str) -> None:
        os.write(self._descriptor, f"{line}\n".encode())


class Activity(msgspec.Struct):
    """The parsed log of one turn."""

    intervals: list[tuple[int, int]] = []
    written_files: dict[bytes, FileVersion | None] = {}

    def includes_time(self, time_ns: int) -> bool:
        return any(start <= time_ns <= stop for start, stop in self.intervals)


def read_activity(path: Path) -> Activity:
    """Parse the log at `path`. A line that a crash truncated is skipped."""
    activity = Activity()
    with suppress(FileNotFoundError):
        end_time_ns = time.time_ns() if is_locked(path) else path.stat().st_mtime_ns
        for line in path.read_text(errors="replace").split("\n")[:-1]:
            with suppress(ValueError):
                match line.split():
                    case ["start", time_ns]:
                        activity.intervals.append((int(time_ns), end_time_ns))
                    case ["stop", time_ns] if activity.intervals:
                        activity.intervals[-1] = (activity.intervals[-1][0], int(time_ns))
                    case ["write", hex_path]:
                        activity.written_files[bytes.fromhex(hex_path)] = None
                    case ["write", hex_path, object_id, mode]:
                        version = FileVersion(object_id, int(mode))
                        activity.written_files[bytes.fromhex(hex_path)] = version
    return activity
