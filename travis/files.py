"""Atomic writes, tree removal, configuration file parsing and file locks."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
lazy import json
lazy import shutil
lazy import subprocess

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.json_depth import check_json_depth

MAX_CONFIG_BYTES = 4 * 2**20


def write_atomically(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Replace `path` with `data`. A reader, even after a crash, sees the old or the new content."""
    temp_path = path.with_name(f".{os.urandom(6).hex()}.tmp")
    try:
        with open(temp_path, "xb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


def remove_tree(path: Path | str) -> None:
    """Remove the file, symlink or directory tree at `path`, if there is one.

    Read-only and unreadable directories are removed too. Raise `OSError` if `path` remains.
    """
    if os.path.islink(path) or not os.path.isdir(path):
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)
        return
    try:
        shutil.rmtree(path)
    except OSError:
        # Unlike os.walk and shutil.rmtree, these commands handle any depth of nesting.
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, os.path.abspath(path)], capture_output=True, check=False)
        if os.path.lexists(path):
            raise


def read_config(path: Path) -> str:
    """Return the text of the UTF-8 file `path` with LF line endings, or raise `invalid_file`."""
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise TravisError(ErrorCode.INVALID_FILE, f"{path} exceeds the limit of 4 MiB.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise TravisError(
            ErrorCode.INVALID_FILE, f"{path} is not UTF-8. Save it as UTF-8."
        ) from None
    except OSError as error:
        raise TravisError(
            ErrorCode.INVALID_FILE, f"Cannot read {path}: {error.strerror}."
        ) from None


def read_json_config(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty dict if the file is missing or blank."""
    try:
        path.stat()  # `exists` would also return False for an inaccessible directory
    except FileNotFoundError, NotADirectoryError:
        return {}
    except OSError as error:
        raise TravisError(
            ErrorCode.INVALID_FILE, f"Cannot read {path}: {error.strerror}."
        ) from None
    return parse_json_config(read_config(path), path)


def parse_json_config(text: str, path: Path) -> dict[str, Any]:
    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if key in fields and fields[key] != value:
                raise TravisError(ErrorCode.INVALID_FILE, f'{path} sets "{key}" twice. Keep one.')
            fields[key] = value
        return fields

    try:
        document = json.loads(
            check_json_depth(text) if text.strip() else "{}",
            object_pairs_hook=reject_duplicate_keys,
        )
        json.dumps(document, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        escape = ascii(error.object[error.start])
        raise TravisError(
            ErrorCode.INVALID_FILE, f"{path}: {escape} is an unpaired surrogate."
        ) from None
    except json.JSONDecodeError as error:
        location = f"{path}, line {error.lineno}, column {error.colno}"
        raise TravisError(
            ErrorCode.INVALID_FILE, f"{location}: not valid JSON ({error.msg})."
        ) from None
    except RecursionError, ValueError:
        raise TravisError(
            ErrorCode.INVALID_FILE, f"{path} has a value that is nested too deeply or is too long."
        ) from None
    if not isinstance(document, dict):
        raise TravisError(ErrorCode.INVALID_FILE, f"{path} must hold one JSON object, in braces.")
    return document


class LockBusyError(Exception):
    """Another process or thread holds the lock."""


@contextmanager
def acquire_file_lock(path: Path, timeout_seconds: float = 0) -> Iterator[int]:
    """Lock `path` exclusively, or raise `LockBusyError` after `timeout_seconds`.

    Yield the file descriptor. The kernel releases the lock if this process dies.
    """
    deadline = time.monotonic() + timeout_seconds
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        while not _try_lock(descriptor, fcntl.LOCK_EX):
            if time.monotonic() >= deadline:
                raise LockBusyError(path)
            time.sleep(0.005)
        yield descriptor
    finally:
        os.close(descriptor)


def is_locked(path: Path) -> bool:
    """Return whether a process has locked `path`. This briefly blocks `acquire_file_lock`."""
    try:
        with open(path, "rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try_lock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
