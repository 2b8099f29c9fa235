"""Explain a failure that the sandbox caused: name the path, and the setting that opens it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from travis.supervisor.sandbox.policy import (
    MountTable,
    find_mount_point,
    get_host_path,
    resolve_symlinks,
)

_READ_ONLY_PATTERN = re.compile(r"(?i)read-?only (?:file ?system|database)|EROFS|resource busy")
_INACCESSIBLE_PATTERN = re.compile(
    r"(?i)permission denied|no such file|not found|not exist|ENOENT|EACCES|ECONNREFUSED"
    r"|(?:cannot|can't|could not|couldn't|failed to|unable to) |connection refused"
)
_AUTHENTICATION_PATTERN = re.compile(
    r"(?i)\bE40[13]\b|ENEEDAUTH|\b401\b.*unauthorized|authentication failed|could not read Username"
)
_PATH_PATTERN = re.compile(
    r"""['"`\u2018]([^'"`\u2019\n]*/[^'"`\u2019\n]*)['"`\u2019]"""
    r"""|((?:\$HOME|[\w.~-]*)/[^\s'"`\u2018\u2019:;,|&<>()\[\]]+)"""
)
_MAX_SCANNED_CHARACTERS = 20_000
_MAX_CANDIDATE_PATHS = 200
_MAX_EXPLANATIONS = 3


def describe_blocked_access(table: MountTable, path: str, writing: bool) -> str | None:
    """Return why the sandbox blocks access to the resolved `path`, or None if it does not."""
    point = find_mount_point(table, path)
    kind = table[point].kind if point else "hidden"
    if kind == "write" or (kind in ("read", "copy") and not writing):
        return None
    if kind in ("dev", "proc", "device"):
        return f"{path} is a kernel interface, which file tools cannot use in the sandbox."
    state = "read-only" if kind in ("read", "copy") else "hidden"
    return _format_explanation(path, state, "writable" if writing else "readable")


def _format_explanation(path: str, state: str, setting: str) -> str:
    existing_path = path
    while not os.path.exists(existing_path):
        existing_path = os.path.dirname(existing_path)
    subject = "it" if existing_path == path else f"it (once it exists) or {existing_path}"
    return (
        f"{path} is {state} in the sandbox. To allow access, the user can add {subject} to "
        f"`orchestration.{setting}` in settings.json."
    )


def mentions_access_error(output: str) -> bool:
    patterns = (_READ_ONLY_PATTERN, _INACCESSIBLE_PATTERN, _AUTHENTICATION_PATTERN)
    return any(pattern.search(output[-_MAX_SCANNED_CHARACTERS:]) for pattern in patterns)


def explain_failure(table: MountTable, command: str, output: str, cwd: str, home: str) -> str:
    """Return one line for each path that the sandbox blocked, judging by `command` and `output`.

    A path counts only if `table` confirms that it is read-only, or that it exists and is hidden.
    """
    lines = output[-_MAX_SCANNED_CHARACTERS:].splitlines()
    read_only_text = "\n".join(filter(_READ_ONLY_PATTERN.search, lines))
    inaccessible_text = "\n".join(filter(_INACCESSIBLE_PATTERN.search, lines))
    explanations: dict[str, str] = {}
    for path in _iter_paths(table, read_only_text, cwd, home):
        if explanation := describe_blocked_access(table, path, writing=True):
            explanations.setdefault(path, explanation)
    if not explanations and re.search(r"(?i)read-only file system|EROFS", read_only_text):
        explanations[""] = (
            "In the sandbox, only the workspace, /tmp and package caches are writable. To allow "
            "another path, the user can add it to `orchestration.writable` in settings.json."
        )
    if inaccessible_text:
        for path in _iter_paths(table, f"{inaccessible_text}\n{command}", cwd, home):
            if explanation := describe_hidden_path(table, path):
                explanations.setdefault(path, explanation)
    copied_paths = [path for path, mount in table.items() if mount.kind == "copy"]
    if copied_paths and any(map(_AUTHENTICATION_PATTERN.search, lines)):
        explanations[copied_paths[0]] = (
            f"The sandbox shows {', '.join(copied_paths)} without credentials. To allow them, the "
            "user can add the file to `orchestration.readable` in settings.json."
        )
    return "\n".join(f"[{text}]" for text in list(explanations.values())[:_MAX_EXPLANATIONS])


def describe_hidden_path(table: MountTable, path: str) -> str | None:
    """Return an explanation if the resolved `path` exists on the host but not in the sandbox."""
    point = find_mount_point(table, path)
    if not os.path.exists(path) or (point and table[point].kind in ("dev", "proc")):
        return None
    if (host_path := get_host_path(table, path)) and os.path.lexists(host_path):
        return None
    return _format_explanation(path, "hidden", "readable")


def _iter_paths(table: MountTable, text: str, cwd: str, home: str) -> Iterator[str]:
    """Yield each path that `text` mentions, resolved in the sandbox."""
    # In `/bin/sh: 1: cannot create FILE`, the first path is the program that reports the error.
    text = re.sub(r"(?m)^\S*/s?bin/\S+: (?=.*: )", "", text).replace("unix://", " ")
    mentions = (quoted or bare.rstrip(".") for quoted, bare in _PATH_PATTERN.findall(text))
    for mention in list(dict.fromkeys(mentions))[:_MAX_CANDIDATE_PATHS]:
        if mention.startswith("//"):  # the rest of a URL
            continue
        prefix, _, suffix = mention.partition("/")
        path = os.path.join(home, suffix) if prefix in ("~", "$HOME") else mention
        with suppress(OSError, ValueError):
            yield resolve_symlinks(table, os.path.join(cwd, path))
