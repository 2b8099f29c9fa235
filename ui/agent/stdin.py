"""Read piped input for print mode and JSON mode.

Many programs start a command with a stdin pipe that they never write to or close, while a
pipeline's producer may take minutes to write its first byte. The difference is that a producer has
the pipe as its stdout.
"""

import io
import os
import select
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from travis.error_codes import ErrorCode
from travis.errors import TravisError

MAX_STDIN_BYTES = 8 * 2**20
# Without /proc the writer cannot be identified, so slow producers get a longer timeout.
_IDLE_TIMEOUT_SECONDS = 1 if sys.platform == "linux" else 5


def read_piped_text(is_required: bool, warn: Callable[[str], object]) -> str:
    """Return all of stdin. Unless `is_required`, skip an idle pipe or a partly read file."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    if not is_required:
        stat_result = os.fstat(0)
        if stat.S_ISREG(stat_result.st_mode) and os.lseek(0, 0, os.SEEK_CUR):
            return ""  # a shell `while read` loop is consuming the file
        if not (
            _has_data(0) or _has_producer(stat_result.st_ino) or _has_data(_IDLE_TIMEOUT_SECONDS)
        ):
            warn("No input on stdin; ignoring it. To wait for input, end the prompt with -.")
            return ""
    if not is_required and not _has_data(5):
        warn("Waiting for the command that writes to stdin. To skip it, add </dev/null.")
    data = bytearray()
    while _has_data(None) and (chunk := os.read(0, 2**20)):
        data += chunk
        if len(data) > MAX_STDIN_BYTES:
            raise TravisError(
                ErrorCode.TOO_LARGE, "stdin exceeds the 8 MiB limit. Use @FILE instead."
            )
    if b"\0" in data:
        raise TravisError(
            ErrorCode.INVALID_INPUT, "stdin is not UTF-8 text. For an image, use --image."
        )
    text = data.decode("utf-8-sig", "replace")
    return text.rstrip("\r\n") if text.strip() else ""


def _has_data(timeout_seconds: float | None) -> bool:
    """Return whether stdin has data or is at end of file within `timeout_seconds`."""
    return bool(select.select([0], [], [], timeout_seconds)[0])


def _has_producer(pipe_inode: int) -> bool:
    """Return whether a process has the pipe as stdout, or a sibling shell has it open to write.

    A parent that started this process through a library holds its end on another descriptor.
    """
    pipe_name = f"pipe:[{pipe_inode}]"
    for pid in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with suppress(OSError):
            if os.readlink(f"/proc/{pid}/fd/1") == pipe_name or _is_sibling_writer(
                pipe_name, int(pid)
            ):
                return True
    return False


def _is_sibling_writer(pipe_name: str, pid: int) -> bool:
    """Return whether `pid` is a sibling process that has the pipe open for writing.

    An example is the subshell of `{ make >log; cat log; } | travis234 …` while `make` runs.
    """
    if pid == os.getpid() or os.getpgid(pid) != os.getpgrp():
        return False
    with open(f"/proc/{pid}/stat", "rb") as file:
        if int(file.read().rpartition(b")")[2].split()[1]) != os.getppid():
            return False
    links = (
        f"/proc/{pid}/fd/{file_descriptor}" for file_descriptor in os.listdir(f"/proc/{pid}/fd")
    )
    return any(
        os.readlink(link) == pipe_name and os.lstat(link).st_mode & stat.S_IWUSR for link in links
    )


@contextmanager
def detach_stdin() -> Iterator[BinaryIO]:
    """Replace `sys.stdin` with an empty stream, and yield the original's buffer.

    Otherwise an extension's `input()` would consume key presses or RPC requests.
    """
    original_stdin, sys.stdin = sys.stdin, io.StringIO()
    try:
        yield original_stdin.buffer
    finally:
        sys.stdin = original_stdin
