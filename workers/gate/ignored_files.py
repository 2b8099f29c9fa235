"""Detect checks that fail only because a clean checkout lacks files that git ignores."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import trio
from msgspec.structs import replace

from travis.mailbox.records import CheckResult
from travis.text import format_name_list, replace_surrogates
from travis.workers.dependencies.config import DEPENDENCY_DIRECTORIES
from travis.workers.gate.check_runner import run_checks
from travis.workers.gate.config import GateConfig
from travis.workers.git.checkout_setup import list_ignored_paths
from travis.workers.git.scratch_clone import ScratchClone

_MISSING_FILE_PATTERN = re.compile(
    r"not found|No such file|No module named|Cannot find (module|package)"
)


async def diagnose_missing_files(
    gate_config: GateConfig, commit: str, worktree: str, results: Sequence[CheckResult]
) -> str | None:
    """Return advice on the settings if the checks pass with links to the user's ignored files."""
    output = _join_failure_output(results)
    if not _MISSING_FILE_PATTERN.search(output):
        return None
    candidate_paths = await trio.to_thread.run_sync(
        _find_candidate_paths, gate_config.repository, worktree, output
    )
    if not candidate_paths:
        return None
    linked_paths: list[str] = []

    def link_ignored_paths(clone: ScratchClone) -> None:
        for name, source in candidate_paths.items():
            link = clone.directory / name
            if (
                link.parent.is_dir()
                and link.parent.resolve() == link.parent
                and not os.path.lexists(link)
            ):
                link.symlink_to(source)
                linked_paths.append(replace_surrogates(name))

    retry_config = replace(gate_config, readable_paths=list(map(str, candidate_paths.values())))
    check_runs = await run_checks(retry_config, commit, link_ignored_paths)
    if not (linked_paths and all(check_run.result.passed for check_run in check_runs)):
        return None
    return (
        f"The checks fail only because a clean checkout has no {format_name_list(linked_paths)}. "
        'In settings.json, create it with {"orchestration": {"setup": "..."}}, or list it in '
        '"copy". Then resume. A project\'s own settings.json is ignored until `travis234 trust`.'
    )


def is_ignored_file_named(worktree: str, results: Sequence[CheckResult]) -> bool:
    """Return whether a failure in `results` names a file of `worktree` that git ignores."""
    output = _join_failure_output(results)
    if not (_MISSING_FILE_PATTERN.search(output) and os.path.isdir(worktree)):
        return False
    return any(
        path.name in DEPENDENCY_DIRECTORIES or path.stem in output
        for path in map(Path, list_ignored_paths(worktree))
    )


def _join_failure_output(results: Sequence[CheckResult]) -> str:
    return " ".join(result.output for result in results if not result.passed)


def _find_candidate_paths(repository: str, worktree: str, output: str) -> dict[str, Path]:
    """Return the ignored dependency directories, and the user's ignored files that `output` names.

    The worker must commit any other file that only `worktree` has.
    """
    candidate_paths = {}
    for checkout_directory in (repository, worktree):
        for path in map(
            Path,
            list_ignored_paths(checkout_directory) if os.path.isdir(checkout_directory) else (),
        ):
            if path.name in DEPENDENCY_DIRECTORIES or (
                checkout_directory == repository and path.stem in output
            ):
                candidate_paths[str(path)] = checkout_directory / path
    return candidate_paths
