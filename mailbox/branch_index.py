"""A list of workers' branches kept outside the database, so that it outlasts a damaged store."""

from collections import defaultdict
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

import msgspec

from travis.errors import TravisError
from travis.files import write_atomically
lazy from travis.git import run_git

_INDEX_FILE_NAME = "branches.jsonl"
_TASK_BRANCH_PREFIX = "travis234/"


def record_branch(store_directory: Path, repository: str, branch: str) -> None:
    """Append `branch` to the index. A failure is ignored, since only an error message reads it."""
    with suppress(OSError), (store_directory / _INDEX_FILE_NAME).open("ab") as index_file:
        index_file.write(msgspec.json.encode([repository, branch]) + b"\n")


def remove_branches(store_directory: Path, entries: Container[tuple[str, str | None]]) -> None:
    """Remove the (repository, branch) `entries`. No `record_branch` may run at the same time."""
    lines = [
        msgspec.json.encode([repository, branch]) + b"\n"
        for repository, branches in _read_index(store_directory).items()
        for branch in branches
        if (repository, branch) not in entries
    ]
    write_atomically(store_directory / _INDEX_FILE_NAME, b"".join(lines))


def list_existing_branches(store_directory: Path) -> dict[str, list[str]]:
    """Return the workers' branches that still exist, by repository, newest commit first.

    The current repository is searched too, for branches that are older than the index.
    """
    recorded_branches = _read_index(store_directory)
    with suppress(TravisError, OSError):
        recorded_branches.setdefault(run_git(Path.cwd(), "rev-parse", "--show-toplevel"), set())
    existing_branches = {}
    for repository, recorded in recorded_branches.items():
        branches = [
            branch
            for branch in _list_branches(repository)
            if branch in recorded or branch.startswith(_TASK_BRANCH_PREFIX)
        ]
        if branches:
            existing_branches[repository] = branches
    return existing_branches


def _read_index(store_directory: Path) -> dict[str, set[str]]:
    branches_by_repository = defaultdict(set)
    with suppress(OSError):
        for line in (store_directory / _INDEX_FILE_NAME).read_bytes().splitlines():
            with suppress(ValueError):  # a partial line, from a crash or a full disk
                repository, branch = msgspec.json.decode(line, type=tuple[str, str])
                branches_by_repository[repository].add(branch)
    return branches_by_repository


def _list_branches(repository: str) -> list[str]:
    options = ("--sort=-committerdate", "--format=%(refname:lstrip=2)")
    try:
        return run_git(repository, "for-each-ref", *options, "refs/heads").split("\n")
    except TravisError, OSError:  # the repository was moved or deleted
        return []
