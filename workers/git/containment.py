"""Find the commit by which a change entered a history: by a merge, a squash or a rebase.

A squashed or rebased commit has another id, so changes are compared by their hunks. A hunk is a run
of changed lines with one line of context on each side, which a merge without conflicts preserves.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from travis.git import RepositoryLike, run_git_bytes
from travis.workers.git.commits import is_ancestor
from travis.workers.git.history import filter_existing_commits, list_commit_parents

_MAX_SEARCHED_COMMITS = 2000
_DIFF_OPTIONS = ("-r", "--no-commit-id", "--no-renames", "--ignore-submodules=none")
_PATCH_OPTIONS = ("--patch", "--unified=1", "--full-index", "--no-ext-diff", "--no-textconv")

type Hunks = Counter[tuple[bytes, ...]]


class Change(NamedTuple):
    """The difference between two commits, which are given by their full ids."""

    base: str
    commit: str


def find_containing_commits(
    repository: RepositoryLike, changes: Collection[Change], tips: Collection[str], since: int
) -> dict[Change, str]:
    """Return, for each of `changes` that the history of `tips` has, the commit that completes it.

    A squashed or rebased copy must have been committed after the Unix time `since`.
    """
    if not (changes and tips):
        return {}
    existing = filter_existing_commits(repository, {*change for change in changes})
    changes = [change for change in changes if existing.issuperset(change)]
    unmerged = list_commit_parents(repository, (change.commit for change in changes), tips)
    merged = {change: change.commit for change in changes if change.commit not in unmerged}
    steps = {change: _list_steps(change, unmerged) for change in changes if change not in merged}
    if not steps:
        return merged
    copies = _find_copies(repository, {*steps, *[*each for each in steps.values()]}, tips, since)

    def find_copy(part: Change, base: str) -> str | None:
        # An older copy was reverted before `base`, or the change would not apply to `base`.
        return next((c for c in copies.get(part, ()) if not is_ancestor(repository, c, base)), None)

    for change, change_steps in steps.items():
        if squashed_commit := find_copy(change, change.base):
            merged[change] = squashed_commit
        elif change_steps and all(step in copies for step in change_steps):
            rebased_commits = [find_copy(step, change.base) for step in change_steps]
            if all(rebased_commits):
                merged[change] = str(rebased_commits[0])
    return merged


def _list_steps(change: Change, unmerged: Mapping[str, list[str]]) -> list[Change]:
    """Return the unmerged commits of `change`, newest first, or [] if one of them is a merge."""
    steps, commit = [], change.commit
    while commit != change.base and commit in unmerged:
        if len(unmerged[commit]) != 1:
            return []
        steps.append(Change(unmerged[commit][0], commit))
        commit = steps[-1].base
    return steps


def _find_copies(
    repository: RepositoryLike, changes: set[Change], tips: Collection[str], since: int
) -> dict[Change, list[str]]:
    """Return the recent commits of `tips` that have every hunk of a change, for those with any."""
    limits = ("--no-merges", f"--max-age={since}", f"--max-count={_MAX_SEARCHED_COMMITS}")
    recent_changes = [
        Change(parents[0], commit)
        for commit, parents in list_commit_parents(repository, tips, (), *limits).items()
        if parents
    ]
    paths = {
        change: {line.partition(b"\t")[2] for line in output.splitlines()}
        for change, output in _iter_diffs(repository, {*changes, *recent_changes}, "--raw")
    }
    pairs = [
        (change, recent)
        for change in changes
        for recent in recent_changes
        if paths[change] and paths[change] <= paths[recent]
    ]
    hunks = _read_hunks(repository, {*pair for pair in pairs})
    matches = [
        (change, recent.commit)
        for change, recent in pairs
        if hunks[change] and hunks[change] <= hunks[recent]
    ]
    # A hunk has no position, so a match may be the same edit to similar lines elsewhere in the
    # file. The diff from such a commit to the change's own commit still has the hunk.
    remaining_hunks = _read_hunks(
        repository, {Change(commit, change.commit) for change, commit in matches}
    )
    copies: dict[Change, list[str]] = {}
    for change, commit in matches:
        if not hunks[change] & remaining_hunks[Change(commit, change.commit)]:
            copies.setdefault(change, []).append(commit)
    return copies


def _read_hunks(repository: RepositoryLike, changes: Iterable[Change]) -> dict[Change, Hunks]:
    patches = _iter_diffs(repository, changes, *_PATCH_OPTIONS)
    return {change: parse_hunks(patch) for change, patch in patches}


def _iter_diffs(
    repository: RepositoryLike, changes: Iterable[Change], *options: str
) -> Iterator[tuple[Change, bytes]]:
    """Yield the output of `git diff-tree *options` for each of `changes`, from one process."""
    if changes := list(changes):
        # Git echoes a line that is not an object id, and no line of a diff starts with `#`.
        stdin = "".join(f"{change.commit} {change.base}\n#\n" for change in changes).encode()
        git_args = ("diff-tree", "--stdin", *_DIFF_OPTIONS, *options)
        outputs = re.split(rb"(?m)^#\n", run_git_bytes(repository, *git_args, stdin=stdin))
        yield from zip(changes, outputs[:-1], strict=True)


def parse_hunks(patch: bytes) -> Hunks:
    """Return the hunks of `patch`, without line numbers. A mode or a binary file counts as one."""
    hunks: Hunks = Counter()
    for file_patch in re.split(rb"(?m)^diff --git ", patch)[1:]:
        header, *sections = re.split(rb"(?m)^@@ .*\n", file_patch)
        names, *metadata = header.splitlines()
        ignored_prefixes = (b"index ", b"--- ", b"+++ ") if sections else ()
        hunks.update((names, line) for line in metadata if not line.startswith(ignored_prefixes))
        for section in sections:
            lines = [b" ", *section.split(b"\n")[:-1], b" "]  # context lines at both ends
            runs = [list(run) for _, run in groupby(lines, lambda line: line[:1] in b" ")]
            for index in range(1, len(runs), 2):
                hunks[names, runs[index - 1][-1], *runs[index], runs[index + 1][0]] += 1
    return hunks
