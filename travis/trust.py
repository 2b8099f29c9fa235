"""Store which directories the user trusts to run code and to configure providers."""

import os
from pathlib import Path

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import acquire_file_lock, read_json_config, write_atomically
from travis.paths import PROJECT_CONFIG_DIRECTORY, ensure_private_directory, get_agent_directory

_TRUST_GATED_NAMES = (
    *("settings.json", "mcp.json", "SYSTEM.md", "APPEND_SYSTEM.md"),
    *("extensions", "skills", "prompts", "themes", "roles", "packages"),
)


def _load_decisions() -> dict[str, bool | None]:
    path = get_agent_directory() / "trust.json"
    decisions = read_json_config(path)
    for directory, value in decisions.items():
        if not isinstance(value, bool | None):
            raise TravisError(
                ErrorCode.INVALID_TRUST_STORE, f'{path}: "{directory}" must be true or false.'
            )
    # Users edit this file, and may write `~/src/` for the key `/home/me/src`.
    return {os.path.normpath(os.path.expanduser(key)): value for key, value in decisions.items()}


def get_saved_decision(directory: Path) -> bool | None:
    """Return the decision for `directory` or its nearest ancestor that has one, or None."""
    decisions = _load_decisions()
    ancestor_decisions = (
        decisions.get(str(ancestor)) for ancestor in (directory, *directory.parents)
    )
    return next((decision for decision in ancestor_decisions if decision is not None), None)


def save_decision(directory: Path, trusted: bool | None) -> None:
    with acquire_file_lock(
        ensure_private_directory(get_agent_directory()) / "trust.lock", timeout_seconds=10
    ):
        document = msgspec.json.encode(_load_decisions() | {str(directory): trusted})
        write_atomically(
            get_agent_directory() / "trust.json", msgspec.json.format(document) + b"\n"
        )


def find_trust_gated_paths(directory: Path) -> list[Path]:
    """Return the existing paths of `directory` that are used only if it is trusted."""
    home = Path.home().resolve()
    candidate_paths = [
        directory / PROJECT_CONFIG_DIRECTORY / name for name in _TRUST_GATED_NAMES
    ] + [directory / ".mcp.json"]
    candidate_paths += [
        ancestor / ".agents/skills"
        for ancestor in (directory, *directory.parents)
        if ancestor != home
    ]
    return [path for path in candidate_paths if path.exists()]
