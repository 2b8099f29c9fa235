"""Read a reported commit from git, and run the checks on its variants."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path

from msgspec.structs import replace

from travis.git import (
    NO_GIT_CONFIG_ENV,
    ChangeKind,
    run_git,
    split_nul_paths,
)
from travis.mailbox.records import CheckResult
from travis.traaviis.verification.decision.experiments import (
    CheckRun,
    CheckRuns,
    Experiments,
    TreeRunner,
)
from travis.traaviis.verification.evidence.file_changes import FileChange, Snapshot, Tree
from travis.traaviis.verification.evidence.roles import assign_roles
from travis.traaviis.verification.runners.results import TestCase, TestSelector
from travis.workers.gate.check_runner import run_checks
from travis.workers.gate.config import GateConfig
from travis.workers.git.checkout_content import search_files
from travis.workers.git.checkout_setup import SetupError
from travis.workers.git.commits import restore_paths
from travis.workers.git.scratch_clone import ScratchClone, make_file_reader

_CONFLICT_MARKER_PATTERN = re.compile(rb"(?m)^<{7} ")
_MIN_VARIANT_TIMEOUT_SECONDS = 20
_COMMITTER_OPTIONS = ("-c", "user.name=gate", "-c", "user.email=gate@localhost")


def get_variant_timeout(gate_config: GateConfig, checks: Sequence[CheckRuns]) -> float:
    """Return the timeout for a variant, in which a test may never end for want of the fix."""
    durations = (
        run.result.seconds for c in checks for run in (c.base, c.head) if run.result.passed
    )
    return min(
        gate_config.timeout_seconds, round(10 * max(durations)) + _MIN_VARIANT_TIMEOUT_SECONDS
    )


async def run_variant(
    gate_config: GateConfig,
    base_commit: str,
    commit: str,
    tree: Tree,
    commands: Sequence[str],
    selection: Sequence[TestSelector] | None = None,
    is_isolated: bool = False,
) -> list[CheckRun]:
    """Run `commands` on `commit`, with the differences in `tree`."""
    gate_config = replace(gate_config, checks=commands)
    apply_tree = partial(_apply_tree, base_commit, tree)
    try:
        return await run_checks(gate_config, commit, apply_tree, selection, is_isolated)
    except SetupError as error:
        return [make_setup_failure(command, error) for command in commands]


def _apply_tree(base_commit: str, tree: Tree, clone: ScratchClone) -> None:
    reverted_paths = [path for path, content in tree.items() if content is None]
    locations = ("--staged", "--worktree")
    restore_paths(clone.directory, base_commit, reverted_paths, *locations, env=NO_GIT_CONFIG_ENV)
    for path, content in tree.items():
        if content is not None:
            overwrite_regular_file(clone.directory, path, content)
    # A check may require a clean working tree.
    commit_options = ("--quiet", "--all", "--amend", "--allow-empty", "--message=Experiment")
    clone.run_git(*_COMMITTER_OPTIONS, "-c", "maintenance.auto=false", "commit", *commit_options)


def overwrite_regular_file(checkout_directory: Path, path: str, content: bytes) -> bool:
    """Write `content` to `path` if that is a regular file, and return whether it is one."""
    target = checkout_directory / path
    # A symbolic link could lead the write out of the checkout.
    is_regular = target.is_file() and target.resolve() == checkout_directory.resolve() / path
    if is_regular:
        target.write_bytes(content)
    return is_regular


def make_setup_failure(command: str, error: SetupError) -> CheckRun:
    result = CheckResult(
        command=command,
        passed=False,
        exit_code=1,
        seconds=0,
        output=error.message,
        problem="did not run, because the setup command failed",
    )
    return CheckRun(result, {}, has_summary=False)


def prepare_experiments(
    gate_config: GateConfig,
    base_commit: str,
    commit: str,
    changes: Mapping[str, ChangeKind],
    checks: list[CheckRuns],
    run_tree: TreeRunner,
    is_merge: bool,
) -> Experiments:
    """Read and classify `changes`. `is_merge` is true for the resolution of a conflict."""
    base, head = (_read_snapshot(gate_config.repository, c) for c in (base_commit, commit))
    test_cases = [*run.test_cases.values() for c in checks for run in (c.base, c.head)]
    file_changes = classify_changes(gate_config, base_commit, commit, changes, test_cases)
    if is_merge:  # a test with conflict markers is no reference for its resolution
        file_changes = [
            change
            for change in file_changes
            if change.role == "product" or not _CONFLICT_MARKER_PATTERN.search(change.old)
        ]
    return Experiments(
        run_tree, base, head, file_changes, checks, len(file_changes) == len(changes)
    )


def classify_changes(
    gate_config: GateConfig,
    base_commit: str,
    commit: str,
    changes: Mapping[str, ChangeKind],
    test_cases: Iterable[TestCase],
) -> list[FileChange]:
    """Return `changes` with their roles, given the `test_cases` that the checks reported."""
    base, head = (_read_snapshot(gate_config.repository, c) for c in (base_commit, commit))
    collected_paths = {test_case.file for test_case in test_cases if test_case.file}
    return assign_roles(changes, gate_config.checks, base, head, collected_paths)


def clear_snapshot_cache() -> None:
    """End the git process that each cached snapshot holds, for a caller that outlives its run."""
    _read_snapshot.cache_clear()


@lru_cache(maxsize=4)
def _read_snapshot(repository: str, commit: str) -> Snapshot:
    search = cache(partial(search_files, repository, commit))
    paths = split_nul_paths(run_git(repository, "ls-tree", "-r", "-z", "--name-only", commit))
    return Snapshot(frozenset(paths), make_file_reader(repository, commit), search)
