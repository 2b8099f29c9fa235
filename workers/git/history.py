"""Read-only queries about a repository's branches and history."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from travis.git import (
    RepositoryLike,
    get_git_common_directory,
    run_git,
    split_nul_paths,
    try_run_git,
)

TASK_BRANCH_PREFIX = "travis234/"
UNCOMMITTED_SNAPSHOT_SUBJECT = "Uncommitted changes at the time of the handoff"
_RECENT_SUBJECT_COUNT = 8


class Branch(NamedTuple):
    commit: str
    checkout_path: str  # "" if no worktree has it checked out
    upstream: str  # "" if it has none
    behind_count: int  # the commits of `upstream` that it lacks, as of the last fetch
    symbolic_target: str  # "" unless it is a symbolic ref, whose update would move this branch


def list_recent_subjects(repository: RepositoryLike, commit: str) -> list[str]:
    """Return the subjects of the latest commits up to `commit`, without merges."""
    log_args = ("log", f"-{_RECENT_SUBJECT_COUNT}", "--no-merges", "--no-show-signature")
    output = try_run_git(repository, *log_args, "--format=%s", commit, "--") or ""
    return [line for line in output.split("\n") if line not in ("", UNCOMMITTED_SNAPSHOT_SUBJECT)]


def list_commit_messages(repository: RepositoryLike, base: str, commit: str) -> list[str]:
    """Return the messages of the commits from `base` to `commit`, oldest first, without merges."""
    log_args = ("log", "-z", "--reverse", "--no-merges", "--no-show-signature", "--format=%B")
    return split_nul_paths(run_git(repository, *log_args, f"{base}..{commit}", "--"))


def is_uncommitted_snapshot(repository: RepositoryLike, commit: str) -> bool:
    """Return whether `commit` is the user's working state, from `--include-uncommitted`."""
    log_args = ("log", "-1", "--no-show-signature", "--format=%s", commit, "--")
    return try_run_git(repository, *log_args) == UNCOMMITTED_SNAPSHOT_SUBJECT


def find_branch(repository: RepositoryLike, name: str) -> Branch | None:
    """Return the local branch `name`, or None."""
    upstream_atoms = ("upstream:short", "upstream:track")
    atoms = ("refname", "objectname", "worktreepath", "symref:short", *upstream_atoms)
    ref, format_text = f"refs/heads/{name}", "%00".join(f"%({atom})" for atom in atoms)
    output = run_git(repository, "for-each-ref", "--count=1", f"--format={format_text}", ref)
    if not output.startswith(f"{ref}\0"):  # `ref` also matches as a prefix or a glob
        return None
    _, commit, checkout_path, symbolic_target, upstream, tracking = output.split("\0")
    behind_match = re.search(r"behind (\d+)", tracking)
    behind_count = int(behind_match[1]) if behind_match else 0
    return Branch(commit, checkout_path, upstream, behind_count, symbolic_target)


def is_being_rebased(repository: RepositoryLike, branch: str) -> bool:
    """Return whether a rebase of `branch` is unfinished in any worktree."""
    common_directory = get_git_common_directory(repository)
    return any(
        path.read_text(errors="surrogateescape").strip() == f"refs/heads/{branch}"
        for pattern in ("rebase-*/head-name", "worktrees/*/rebase-*/head-name")
        for path in common_directory.glob(pattern)
    )


def is_only_on_task_branches(repository: RepositoryLike, commit: str, branch: str | None) -> bool:
    """Return whether no local branch has `commit`, other than `branch` and those of tasks."""
    exclusions = (f"--exclude={branch}", f"--exclude={TASK_BRANCH_PREFIX}*", "--branches")
    return bool(run_git(repository, "rev-list", "-1", commit, "--not", *exclusions))


class BranchTips(NamedTuple):
    commits: dict[str, str]  # by full ref name, of local and remote-tracking branches
    upstreams: dict[str, str]  # the full ref name of each local branch's upstream, by branch name

    def get_tip(self, branch: str | None) -> str | None:
        return self.commits.get(f"refs/heads/{branch}") if branch else None


def list_branch_tips(root: Path | str) -> BranchTips:
    """Return the branches of `root`. There are none if it is not a repository."""
    format_arg = "--format=%(refname) %(objectname) %(upstream)"
    output = try_run_git(root, "for-each-ref", format_arg, "refs/heads", "refs/remotes") or ""
    rows = [line.split(" ") for line in output.split("\n") if line]
    return BranchTips(
        {ref: commit for ref, commit, _ in rows},
        {
            ref.removeprefix("refs/heads/"): upstream
            for ref, _, upstream in rows
            if ref.startswith("refs/heads/")
        },
    )


def filter_existing_commits(repository: RepositoryLike, commits: Iterable[str]) -> set[str]:
    """Return those of the full ids `commits` that `repository` has."""
    stdin = "".join(f"{commit}\n" for commit in commits).encode()
    rev_list_args = ("rev-list", "--ignore-missing", "--no-walk", "--stdin")
    return set(run_git(repository, *rev_list_args, stdin=stdin).split())


def list_commit_parents(
    repository: RepositoryLike, tips: Iterable[str], excluded_tips: Iterable[str], *options: str
) -> dict[str, list[str]]:
    """Return the parents of each commit that `tips` reach and `excluded_tips` do not."""
    revisions = [*tips, *(f"^{tip}" for tip in excluded_tips)]
    stdin = "".join(f"{revision}\n" for revision in revisions).encode()
    output = run_git(repository, "rev-list", "--parents", *options, "--stdin", stdin=stdin)
    return {commit: parents for commit, *parents in map(str.split, output.splitlines())}
