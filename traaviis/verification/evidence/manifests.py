"""Recognize a change to a project's dependencies that changes no tool's configuration."""

import json
import posixpath
import re
import tomllib
from typing import Any

from travis.json_depth import check_json_depth

_DEPENDENCY_FILE_PATTERN = re.compile(
    r".*\.lock|.*-lock\.(json|yaml)|npm-shrinkwrap\.json|pylock\..*toml|go\.(mod|sum)|Pipfile"
    r"|Gemfile|.*(requirements|constraints).*\.(txt|in)"
)
# For each manifest, the keys that declare dependencies and the package's entry points.
_DEPENDENCY_KEYS = {
    "pyproject.toml": (
        "project.dependencies",
        "project.optional-dependencies",
        "project.scripts",
        "project.version",
        "dependency-groups",
        "tool.poetry",
        "tool.uv",
    ),
    "package.json": (
        "dependencies",
        "devDependencies",
        "optionalDependencies",
        "peerDependencies",
        "bin",
        "exports",
        "imports",
        "files",
        "version",
    ),
    "Cargo.toml": (
        "dependencies",
        "dev-dependencies",
        "workspace.dependencies",
        "package.version",
    ),
}


def is_manifest(path: str) -> bool:
    return posixpath.basename(path) in _DEPENDENCY_KEYS


def is_dependency_change(path: str, old: bytes, new: bytes) -> bool:
    """Return whether `old` and `new` differ only in the dependencies that they declare."""
    name = posixpath.basename(path)
    if name not in _DEPENDENCY_KEYS:
        return bool(_DEPENDENCY_FILE_PATTERN.fullmatch(name))
    try:
        return _parse_without_dependencies(name, old) == _parse_without_dependencies(name, new)
    except ValueError, RecursionError:
        return False


def _parse_without_dependencies(name: str, content: bytes) -> object:
    text = content.decode("utf-8-sig")
    document = json.loads(check_json_depth(text)) if name.endswith(".json") else tomllib.loads(text)
    for dotted_key in _DEPENDENCY_KEYS[name]:
        _remove_key(document, dotted_key)
    return document


def _remove_key(table: Any, dotted_key: str) -> None:
    """Remove `dotted_key` from `table`, and each enclosing table that becomes empty."""
    key, _, nested_key = dotted_key.partition(".")
    if not isinstance(table, dict) or key not in table:
        return
    if nested_key:
        _remove_key(table[key], nested_key)
    if not nested_key or not table[key]:
        del table[key]
