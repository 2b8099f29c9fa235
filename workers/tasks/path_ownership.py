"""Validate owned paths, and find the paths that a task may not change."""

import posixpath
from collections.abc import Iterable
from itertools import product

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.records import JsonObject


def normalize_owned_path(raw_path: str, forbidden_characters: str = "*?\\") -> str:
    path = posixpath.normpath(raw_path)
    if raw_path.startswith("/") or ".." in raw_path.split("/") or not raw_path.strip():
        problem = "must be relative and inside the repository"
    elif set(raw_path) & set(f"{forbidden_characters}\0\r\n"):
        problem = "must name a file or a directory, with / and no wildcard"
    else:
        return path
    raise TravisError(ErrorCode.INVALID_REQUEST, f"The path {raw_path!r} {problem}.")


def is_path_prefix(prefix: str, path: str) -> bool:
    return prefix in (".", "*", path) or path.startswith(prefix + "/")


def find_overlapping_path(first_paths: Iterable[str], second_paths: Iterable[str]) -> str | None:
    """Return a path that both `first_paths` and `second_paths` cover, or None."""
    for first, second in product(first_paths, second_paths):
        if is_path_prefix(first, second):
            return second
        if is_path_prefix(second, first):
            return first
    return None


def find_unowned_paths(ownership: JsonObject, paths: Iterable[str]) -> list[str]:
    owned_paths, forbidden_paths = (
        [posixpath.normpath(path) for path in ownership.get(key, ())]
        for key in ("ownedPaths", "forbiddenPaths")
    )
    return [
        path
        for path in paths
        if any(is_path_prefix(prefix, path) for prefix in forbidden_paths)
        or not any(is_path_prefix(prefix, path) for prefix in owned_paths)
    ]


def format_ownership(ownership: JsonObject) -> str:
    owned_paths, forbidden_paths = ownership["ownedPaths"], ownership.get("forbiddenPaths")
    if not owned_paths:
        return "Change no file."
    allowed_text = "" if "." in owned_paths else f"Change only: {', '.join(owned_paths)}."
    return (
        f"{allowed_text} Do not change: {', '.join(forbidden_paths)}.".strip()
        if forbidden_paths
        else allowed_text
    )
