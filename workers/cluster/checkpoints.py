"""Save a worktree's uncommitted files as a commit, and restore them on another machine.

A checkpoint's first parent is the tip of the task's branch. Its second is the previous checkpoint,
so that a bundle holds only what changed between the two.
"""

from pathlib import Path

from travis.git import find_commit, list_changes
from travis.mailbox.records import Worker
from travis.workers.git import commits, worktrees
from travis.workers.paths import get_checkpoint_ref


def commit_checkpoint(root: Path, tree: str, branch_tip: str, previous: str | None) -> str:
    return commits.commit_tree(root, tree, filter(None, [branch_tip, previous]), "Checkpoint\n")


def find_checkpoint(worker: Worker, branch_tip: str) -> str | None:
    """Return the worker's checkpoint, unless the user has moved its branch since."""
    root = worker.launch.repository
    checkpoint = find_commit(root, get_checkpoint_ref(worker.id))
    return checkpoint if checkpoint and find_commit(root, f"{checkpoint}^") == branch_tip else None


def restore_checkpoint(worker: Worker, branch_tip: str, checkpoint: str) -> None:
    """Create the worktree of `worker`, with the files of `checkpoint` as uncommitted changes."""
    worktree = worktrees.ensure_worktree(worker, branch_tip)
    changed_paths = list_changes(worktree, branch_tip, checkpoint)
    commits.restore_paths(worktree, checkpoint, changed_paths, "--worktree", env={})
