"""Validate untrusted relative paths, and read the files that they name within a size limit."""

import fnmatch
import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode

# The size limit of a document, patch or patched file that is read into memory.
MAX_READ_BYTES = 64 * 2**20


def normalize_safe_path(path: object) -> str | None:
    """Return `path` normalized, or None if it is not a relative path inside its root."""
    if not isinstance(path, str) or "\0" in path:
        return None
    path = path.replace("\\", "/")
    parts = path.split("/")
    if "" in parts or "." in parts:
        parts = [part for part in parts if part not in ("", ".")]
    if not parts or path[0] == "/" or path[1:2] == ":" or ".." in parts:
        return None
    return "/".join(parts)


def matches_any_glob(path: str, globs: Iterable[str]) -> bool:
    return _compile_globs(*globs).match(path) is not None


@cache
def _compile_globs(*globs: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")


def resolve_path_in_root(root: Path, reference: object, code: str) -> Path:
    """Return `root / reference`. Raise `Refusal` if it leaves `root` or crosses a symlink."""
    relative_path = normalize_safe_path(reference)
    if relative_path is None:
        raise Refusal(
            code, f"{reference!r} must be a relative path that stays inside its directory."
        )
    path = root
    for part in relative_path.split("/"):
        if os.path.islink(path := path / part):
            raise Refusal(code, f"{relative_path} must not be a symlink or be inside one.")
    return path


def require_regular_file(root: Path, reference: object, code: str) -> Path:
    path = resolve_path_in_root(root, reference, code)
    if not os.path.isfile(path):
        raise Refusal(code, f"There is no file {reference} in {root}.")
    return path


def read_member(root: Path, reference: object, code: str) -> bytes:
    path = require_regular_file(root, reference, code)
    if path.stat().st_size > MAX_READ_BYTES:
        raise Refusal(code, f"{reference} is over the limit of 64 MiB.")
    return path.read_bytes()


def try_read_member(root: Path, reference: object) -> bytes | None:
    try:
        return read_member(root, reference, RefusalCode.SUBJECT_MISSING)
    except Refusal:
        return None
