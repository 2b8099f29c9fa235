"""List, validate and diff the changes that a task made."""

from collections.abc import Mapping
from pathlib import Path

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.git import ChangeKind, RepositoryLike, find_commit, list_changes, try_run_git
from travis.mailbox.records import Task
from travis.text import format_name_list
from travis.workers.git.commits import get_commit_diff, is_ancestor
from travis.workers.paths import get_checkpoint_ref
from travis.workers.tasks.path_ownership import find_unowned_paths, format_ownership
from travis.workers.tasks.views import TaskView
lazy from travis.workers.git.worktrees import write_worktree_tree

# Otherwise an `ignore` setting in .gitmodules would hide a submodule's new commit.
_ALL_SUBMODULES_OPTION = "--ignore-submodules=none"


def list_task_changes(repository: RepositoryLike, task: Task, commit: str) -> dict[str, ChangeKind]:
    """Return the paths that `commit` changed, excluding edits made before `task` started."""
    changes = list_changes(repository, task.base or commit, commit, _ALL_SUBMODULES_OPTION)
    if task.start is None:
        return changes
    return {
        path: change
        for path, change in list_changes(
            repository, task.start, commit, _ALL_SUBMODULES_OPTION
        ).items()
        if path in changes
    }


def validate_commit(
    repository: RepositoryLike, task: Task, commit: str
) -> Mapping[str, ChangeKind]:
    """Return the paths that `commit` changed for `task`.

    Raise `invalid_commit` if it is missing or does not descend from `task.base`, and
    `ownership_violation` if it changes a path that the task does not own.
    """
    if try_run_git(repository, "cat-file", "-t", commit) != "commit":
        raise TravisError(ErrorCode.INVALID_COMMIT, f"The repository has no commit {commit}.")
    if not is_ancestor(repository, task.base or commit, commit):
        raise TravisError(
            ErrorCode.INVALID_COMMIT,
            f"The work does not descend from {task.base}. Rebase it onto that.",
        )
    changes, ownership = list_task_changes(repository, task, commit), task.definition.ownership
    if unowned_paths := find_unowned_paths(ownership, changes):
        raise TravisError(
            ErrorCode.OWNERSHIP_VIOLATION,
            f"The task does not own {format_name_list(unowned_paths)}. "
            f"{format_ownership(ownership)} Undo those changes.",
        )
    return changes


def find_task_revision(view: TaskView) -> str | None:
    """Return the commit of the task's verdict, or else a tree of the files in its worktree."""
    if view.verdict and view.commit:
        return view.commit
    if view.worktree and view.base:
        return write_worktree_tree(str(view.repository), Path(view.worktree))
    if view.machine:
        return find_commit(str(view.repository), get_checkpoint_ref(str(view.worker_id)))
    return None


def get_task_diff(view: TaskView, stat: bool = False) -> bytes:
    """Return a patch for `git apply`: of the verdict's commit, or else of the worktree."""
    if not (view.base and view.repository and (revision := find_task_revision(view))):
        return b""
    return get_commit_diff(view.repository, view.base, revision, "--stat" if stat else "--binary")
