"""Merge commits without a checkout, and without the repository's settings or merge drivers."""

from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import remove_tree
from travis.git import NO_GIT_CONFIG_ENV, NO_GIT_TRANSPORT_ENV, as_repository, run_git, try_run_git
from travis.text import format_name_list
from travis.workers.git.commits import commit_tree, get_identity_variables
from travis.workers.git.scratch_clone import init_shared_repository


class MergeConflictError(TravisError):
    """`conflict_commit` is the merge, committed with its conflict markers."""

    def __init__(self, task_name: str, files: list[str], conflict_commit: str) -> None:
        location = format_name_list(files) or "a renamed directory"
        super().__init__(ErrorCode.MERGE_CONFLICT, f"Merging {task_name} conflicts in {location}.")
        self.files, self.conflict_commit = files, conflict_commit


class MergedTree(NamedTuple):
    tree: str
    conflicts: list[str] | None = None  # the paths with conflicts, or None for a clean merge


class TreeMerger:
    """Writes trees and commits to `repository`, and moves no ref. Use it as a context manager."""

    def __init__(self, repository: str, scratch_directory: Path) -> None:
        self._repository, self._scratch_directory = repository, scratch_directory
        self._scratch_env: dict[str, str] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        remove_tree(self._scratch_directory)

    @cached_property
    def _identity_env(self) -> dict[str, str]:
        return get_identity_variables(self._repository)

    def create_commit(self, tree: str, parents: list[str], message: str) -> str:
        return commit_tree(self._repository, tree, parents, message, self._identity_env)

    def merge(self, onto: str, commit: str, task_name: str, message: str) -> str:
        """Return the commit that merges `commit` into `onto`. Raise `MergeConflictError`."""
        merge_base = try_run_git(self._repository, "merge-base", onto, commit)
        if merge_base in (onto, commit):
            return commit if merge_base == onto else onto
        merged = self._merge_trees(onto, commit)
        return self._commit_merged_tree(merged, [onto, commit], task_name, message)

    def cherry_pick(self, onto: str, base: str, commit: str, task_name: str, message: str) -> str:
        """Return one commit on `onto` with the changes from `base` to `commit`.

        Return `onto` if it already has those changes. Raise `MergeConflictError`.
        """
        merged = self.apply_changes(onto, base, commit)
        if merged == MergedTree(run_git(self._repository, "rev-parse", f"{onto}^{{tree}}")):
            return onto
        return self._commit_merged_tree(merged, [onto], task_name, message)

    def apply_changes(self, onto: str, base: str, revision: str) -> MergedTree:
        """Apply the changes from the commit `base` to `revision` to `onto`, which may be trees."""
        if onto == base:
            return MergedTree(run_git(self._repository, "rev-parse", f"{revision}^{{tree}}"))
        # Their common parent selects the merge base, for which git 2.39 has no option.
        return self._merge_trees(
            self.create_commit(f"{onto}^{{tree}}", [base], "Target"),
            self.create_commit(f"{revision}^{{tree}}", [base], "Changes"),
        )

    def _commit_merged_tree(
        self, merged: MergedTree, parents: list[str], task_name: str, message: str
    ) -> str:
        commit = self.create_commit(merged.tree, parents, message)
        if merged.conflicts is not None:
            raise MergeConflictError(task_name, merged.conflicts, commit)
        return commit

    def _merge_trees(self, onto: str, commit: str) -> MergedTree:
        self._scratch_env = self._scratch_env or self._create_scratch_repository(onto)
        # With --stdin, a conflict is a status in the output, not an exit status.
        output = run_git(
            self._scratch_directory,
            *("merge-tree", "--stdin", "--name-only", "--no-messages"),
            stdin=f"{onto} {commit}\n".encode(),
            env=self._scratch_env,
        )
        status, tree, *paths = output.rstrip("\0").split("\0")
        return MergedTree(tree, None if status == "1" else paths)

    def _create_scratch_repository(self, onto: str) -> dict[str, str]:
        """Create a repository whose only files are the attributes of `onto`, such as merge=union.

        Return the variables with which it writes its objects to the user's repository.
        """
        directory = self._scratch_directory
        remove_tree(directory)
        directory.mkdir(mode=0o700, parents=True)
        common_directory = init_shared_repository(self._repository, as_repository(directory), {})
        env = NO_GIT_CONFIG_ENV | NO_GIT_TRANSPORT_ENV
        restore_args = ("restore", f"--source={onto}", "--", ":(glob)**/.gitattributes")
        try_run_git(directory, *restore_args, env=env | {"GIT_LITERAL_PATHSPECS": "0"})
        return env | {"GIT_OBJECT_DIRECTORY": str(common_directory / "objects")}


def merge_commit(
    repository: str, scratch_directory: Path, onto: str, task_name: str, commit: str
) -> str:
    """Return the commit that merges `commit` into `onto`. No branch moves."""
    with TreeMerger(repository, scratch_directory) as merger:
        return merger.merge(onto, commit, task_name, f"Merge {task_name}\n")
