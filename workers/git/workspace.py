"""The git operations of a running worker: snapshot its files, and publish its commits."""

import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from travis.files import write_atomically
from travis.git import (
    GitError,
    Repository,
    discover_repository,
    find_commit,
    get_git_common_directory,
    run_git,
    split_nul_paths,
    try_run_git,
)
from travis.mailbox.records import Task, Worker
from travis.mailbox.store import Store
from travis.text import format_name_list
from travis.workers.git import commits, hooks, snapshots, submodules, worktrees
from travis.workers.git.commit_contents import get_output_key
from travis.workers.git.config import read_config
from travis.workers.git.conflict_index import stage_conflicts
from travis.workers.git.generated_paths import GeneratedPaths
from travis.workers.git.private_repository import (
    COPIED_REF_PREFIXES,
    PrivateRepositoryPaths,
    get_setup_ref_name,
    import_commit,
    save_commit,
)
from travis.workers.git.shared_sandbox import share_sandbox
from travis.workers.paths import shorten_id

# While one of these exists in a git directory, that command has commits left to apply.
_COMMAND_BY_STATE_PATH = {
    "rebase-merge": "rebase",
    "rebase-apply/applying": "am",
    "rebase-apply": "rebase",
    "sequencer": "cherry-pick",
}


class GitMounts(NamedTuple):
    """What git needs of the sandbox."""

    readable: Sequence[str] = ()
    writable: Sequence[str] = ()
    mirrored: Sequence[tuple[str, str]] = ()  # host path, and read-only path in the sandbox


class GitWorkspace:
    """The workspace of a worker that was started in the user's own checkout."""

    def __init__(self, worker: Worker, repository: Repository) -> None:
        self.root = Path(worker.launch.repository)
        self._repository = repository
        self._thread_state = threading.local()
        self.setup_marker: Path | None = None
        self.omitted_paths = GeneratedPaths(frozenset(), frozenset())  # by the last snapshot
        self._worker = worker

    @cached_property
    def identity_env(self) -> dict[str, str]:
        """The variables that name the author and the committer of the worker's commits."""
        return commits.build_identity_variables(self._user_config)

    @cached_property
    def _user_config(self) -> dict[str, str]:
        return read_config(self.root)

    @property
    def repository(self) -> Repository:
        """The repository as the worker sees it."""
        return getattr(self._thread_state, "repository", self._repository)

    @contextmanager
    def share_sandbox(self) -> Iterator[None]:
        """Run the git commands of this thread in one sandbox, until the block ends."""
        self.require_intact()
        previous_state = vars(self._thread_state).copy()
        with share_sandbox(self.repository) as repository:
            self._thread_state.repository = repository
            try:
                yield
            finally:
                vars(self._thread_state).clear()
                vars(self._thread_state).update(previous_state)

    def require_intact(self) -> None:
        """Raise `WorkspaceRemovedError` if the repository or the workspace has been removed."""
        resume_command = f"travis234 resume {shorten_id(self._worker.task_id)}"
        worktrees.require_repository(self.root, resume_command)
        if self._is_worktree_removed():
            raise worktrees.WorkspaceRemovedError(
                f"The worktree {self._worker.workspace} was removed while the task ran. "
                f"`{resume_command}` creates it again from the task's branch.",
            )

    def _is_worktree_removed(self) -> bool:
        return False

    def get_sandbox_mounts(self) -> GitMounts:
        return GitMounts()

    def begin_turn(self) -> None:
        """Prepare the workspace for the agent's commands. Safe to repeat."""

    def end_turn(self) -> None:
        """Return the workspace to the user. Safe to repeat."""

    def publish_branch(self) -> None:
        """Show the commits that the worker made on its branch in the user's repository."""

    def describe_unfinished_operation(self) -> str | None:
        """Return why the files are only an intermediate state of a git command, or None."""
        return None

    def get_head(self) -> str:
        return self.import_commit(run_git(self.repository, "rev-parse", "HEAD"))

    def create_snapshot_commit(self, message: str) -> str:
        """Return a commit of the workspace's files, in the user's repository. No ref moves.

        It is HEAD if nothing differs from that.
        """
        with self.share_sandbox():
            tree, self.omitted_paths = snapshots.write_snapshot(self.repository, self.setup_marker)
            head, head_tree = run_git(self.repository, "rev-parse", "HEAD", "HEAD^{tree}").split()
            parents = [head, *self._list_other_parents(head)]
            if tree == head_tree and parents == [head]:
                return self.import_commit(head)
            return self.import_commit(
                commits.commit_tree(self.repository, tree, parents, message, self.identity_env)
            )

    def _list_other_parents(self, head: str) -> list[str]:
        assert self.repository.git_directory
        is_merging = (self.repository.git_directory / "MERGE_HEAD").exists()
        return [run_git(self.repository, "rev-parse", "MERGE_HEAD")] if is_merging else []

    def import_commit(self, commit: str) -> str:
        """Make the worker's `commit` available in the user's repository, and return it."""
        return commit

    def import_if_present(self, revision: str) -> None:
        """Import `revision`, if the worker's repository has it."""
        if commit := find_commit(self.repository, revision):
            self.import_commit(commit)

    def publish_commit(self, commit: str, task_id: str) -> None:
        """Record the imported `commit` as the result of a task that may commit."""
        commits.update_private_ref(self.root, task_id, commit)


class IsolatedWorktree(GitWorkspace):
    """A worktree with two views: the user's repository, and the worker's private one.

    In a sandbox, the private view is a mount over the worktree's `.git` file. Without one, that
    file points at the private repository during each turn.
    """

    def __init__(self, store: Store, worker: Worker) -> None:
        directory = Path(worker.workspace)
        self._store = store
        self._paths = PrivateRepositoryPaths(store, worker)
        super().__init__(worker, Repository(directory, self._paths.git_directory, directory))
        user_view = worktrees.find_worktree(get_git_common_directory(self.root), directory)
        if user_view is None or user_view.git_directory is None:
            raise GitError(f"{directory} is not a worktree of {self.root}.")
        self._user_view, self._user_git_directory = user_view, user_view.git_directory
        self.branch = str(worker.launch.branch)
        self._branch_ref = f"refs/heads/{self.branch}"
        self._is_sandboxed = False
        self.hooks_directory = hooks.get_hooks_directory(self.root, self._user_config)
        self._synced_refs = self._paths.read_synced_refs()  # only this process changes them now
        self.setup_marker = snapshots.get_marker_path(user_view, "set-up")
        self._setup_start_marker = snapshots.get_marker_path(user_view, "set-up-started")
        self._trusted_submodules = list(submodules.iter_trusted_submodules(user_view))
        for repository in (user_view, *self._trusted_submodules):
            submodules.ignore_untrusted_gitlinks(repository, self._trusted_submodules)

    def get_sandbox_mounts(self) -> GitMounts:
        checkouts = (self._user_view, *self._trusted_submodules)
        # The sandbox shows the user's checkout and git directory in any case.
        hook_paths = (
            []
            if self.hooks_directory.is_relative_to(self.root) or not self.hooks_directory.is_dir()
            else [str(self.hooks_directory)]
        )
        return GitMounts(
            readable=[str(checkout.cwd / ".git") for checkout in checkouts] + hook_paths,
            writable=[str(self._paths.git_directory)],
            mirrored=[(str(self._paths.gitfile), str(self._user_view.cwd / ".git"))],
        )

    def restrict_commands(
        self,
        env: Mapping[str, str],
        wrap_command: Callable[[Sequence[str]], Sequence[str]] | None,
    ) -> None:
        """Run git in the private repository with only the worker's own `env` and sandbox."""
        self._repository = self._repository._replace(env=env, wrap_command=wrap_command)
        self._is_sandboxed = wrap_command is not None

    @contextmanager
    def use_private_view(self) -> Iterator[None]:
        """Make git in the worktree use the private repository in the block, also after a turn."""
        directory = self._user_view.cwd
        if self._is_sandboxed or submodules.read_gitfile(directory) == self._paths.git_directory:
            yield
            return
        worktrees.write_gitfile(directory, self._paths.git_directory)
        try:
            yield
        finally:
            worktrees.write_gitfile(directory, self._user_git_directory)

    def list_submodules(self) -> list[Repository]:
        """Return the populated submodules, with their commands in the worker's sandbox."""
        return [
            self.repository._replace(cwd=cwd, git_directory=git_directory, work_tree=cwd)
            for cwd, git_directory, *_ in self._trusted_submodules
            if cwd.is_dir()
        ]

    def record_concerns(self, keys: Iterable[str]) -> set[str]:
        """Record that the worker has been told of the concerns `keys`. Return the new ones."""
        path = self._paths.concerns
        recorded_keys = json.loads(path.read_text()) if path.exists() else []
        if new_keys := set(keys).difference(recorded_keys):
            write_atomically(path, json.dumps([*recorded_keys, *new_keys]).encode())
        return new_keys

    def _is_worktree_removed(self) -> bool:
        git_directory = submodules.read_gitfile(self._user_view.cwd)
        return git_directory is None or not self._user_git_directory.exists()

    def begin_turn(self) -> None:
        self.require_intact()
        self._copy_user_refs()
        if not self._is_sandboxed:
            worktrees.write_gitfile(self._user_view.cwd, self._paths.git_directory)

    def _copy_user_refs(self) -> None:
        """Copy the refs that have changed in the user's repository since the last turn."""
        user_refs = commits.list_refs(self.root, *COPIED_REF_PREFIXES)
        changed_refs = {k: v for k, v in user_refs.items() if self._synced_refs.get(k) != v}
        if not changed_refs:
            return
        if branch_tip := changed_refs.pop(self._branch_ref, None):
            self._reset_private_branch(branch_tip)
        if changed_refs and (head_ref := self._get_head_ref()) in changed_refs:
            # Moving that ref without its files would make the next commit revert the user's work.
            del changed_refs[head_ref], user_refs[head_ref]
        if changed_refs:
            updates = "".join(f"update {ref} {commit}\n" for ref, commit in changed_refs.items())
            # This fails if a branch that the worker created has a conflicting name.
            stdin = updates.encode(errors="surrogateescape")
            try_run_git(self.repository, "update-ref", "--stdin", stdin=stdin)
        self._record_synced_refs(user_refs)

    def _record_synced_refs(self, refs: dict[str, str]) -> None:
        self._paths.write_synced_refs(refs)
        self._synced_refs = refs

    def _get_synced_tip(self) -> str | None:
        """Return the commit of the task's branch in the user's repository, as last seen."""
        return self._synced_refs.get(self._branch_ref)

    def end_turn(self) -> None:
        self.require_intact()
        worktrees.write_gitfile(self._user_view.cwd, self._user_git_directory)
        self.publish_branch()

    def publish_branch(self) -> None:
        synced_tip = self._get_synced_tip()
        private_tip = find_commit(self._paths.open_for_reading(), self._branch_ref)
        if private_tip and private_tip != synced_tip == find_commit(self.root, self._branch_ref):
            self._move_user_branch(self.import_commit(private_tip))

    def describe_unfinished_operation(self) -> str | None:
        for state_path, command in _COMMAND_BY_STATE_PATH.items():
            if (self._paths.git_directory / state_path).exists():
                return (
                    f"A `git {command}` is unfinished in the worktree. Complete it with "
                    f"`git {command} --continue`, or cancel it with `git {command} --abort`."
                )
        entries = split_nul_paths(run_git(self.repository, "ls-files", "--unmerged", "-z"))
        if unmerged_paths := {entry.partition("\t")[2] for entry in entries}:
            grep_args = ("grep", "--no-color", "-lzE", "^(<{7}|>{7}) ", "--", *unmerged_paths)
            if paths := split_nul_paths(try_run_git(self.repository, *grep_args) or ""):
                return f"Git left conflict markers in {format_name_list(paths)}. Resolve them."
        return None

    def _list_other_parents(self, head: str) -> list[str]:
        """Add what the user committed in the worktree during the turn, so that it is not lost."""
        parents = super()._list_other_parents(head)
        user_tip = find_commit(self.root, self._branch_ref)
        has_moved = user_tip != self._get_synced_tip()
        if user_tip and has_moved and not commits.is_ancestor(self.repository, user_tip, head):
            parents.append(user_tip)
        return parents

    def import_commit(self, commit: str) -> str:
        if commit != self._get_synced_tip():
            import_commit(self.root, self._paths, commit, self._get_synced_tip())
        return commit

    def publish_commit(self, commit: str, task_id: str) -> None:
        """Move the task's branch to `commit` in both views, without changing any file."""
        self._reset_private_branch(commit)
        self._move_user_branch(commit)

    def _get_head_ref(self) -> str:
        """Return the ref that the worker has checked out, or "" if its HEAD is detached."""
        return try_run_git(self.repository, "symbolic-ref", "--quiet", "HEAD") or ""

    def _reset_private_branch(self, commit: str) -> None:
        if self._get_head_ref() != self._branch_ref:
            old_tip = find_commit(self.repository, self._branch_ref)
            if old_tip and not commits.is_ancestor(self.repository, old_tip, commit):
                save_commit(self._worker, self._paths, old_tip)
            run_git(self.repository, "symbolic-ref", "HEAD", self._branch_ref)
        run_git(self.repository, "reset", "--quiet", "--mixed", commit)

    def _move_user_branch(self, commit: str) -> None:
        run_git(self._user_view, "update-ref", "-m", "travis234: report", self._branch_ref, commit)
        run_git(self._user_view, "symbolic-ref", "HEAD", self._branch_ref)
        snapshots.reset_index(self._user_view, commit)
        if "core.sparsecheckout" in self._user_config:
            snapshots.copy_sparse_flags(self.repository, self._user_view)
        submodules.ignore_untrusted_gitlinks(self._user_view, self._trusted_submodules)
        self._record_synced_refs(self._synced_refs | {self._branch_ref: commit})

    def is_set_up(self) -> bool:
        return self.setup_marker is not None and self.setup_marker.exists()

    def begin_setup(self) -> None:
        """Record the files before the set-up command, unless an interrupted attempt already has.

        They differ from HEAD if the worktree was repaired after the worker had edited it.
        """
        if not self._setup_start_marker.exists():
            commit = self.create_snapshot_commit("Files before the set-up command")
            write_atomically(self._setup_start_marker, commit.encode())

    def record_setup(self, has_command: bool) -> None:
        """Mark the set-up as done. If it `has_command`, record what that command changed."""
        assert self.setup_marker
        trees = ""
        if has_command:
            message = "Files after the set-up command"
            after_tree = f"{self.create_snapshot_commit(message)}^{{tree}}"
            self.record_concerns(map(get_output_key, self.omitted_paths.probable))
            head, before_commit = self.get_head(), self._setup_start_marker.read_text()
            if not commits.is_ancestor(self.root, head, before_commit):  # HEAD has moved since
                before_commit = head
            commit = commits.commit_tree(
                self.root, after_tree, [before_commit], message, self.identity_env
            )
            commits.update_private_ref(self.root, get_setup_ref_name(self._worker), commit)
            trees = run_git(self.root, "rev-parse", f"{before_commit}^{{tree}}", after_tree)
        self._stage_conflicts_to_resolve()
        write_atomically(self.setup_marker, trees.encode())
        self._setup_start_marker.unlink(missing_ok=True)

    def _stage_conflicts_to_resolve(self) -> None:
        task = self._store.get(Task, self._worker.task_id)
        if (parents := task.definition.merges) and task.base and self.get_head() == task.base:
            with self.share_sandbox():
                stage_conflicts(self.root, self.repository, parents[0], task.base)


def open_git_workspace(store: Store, worker: Worker) -> GitWorkspace | None:
    """Return the git operations for `worker`, or None if its workspace is a plain directory."""
    match worker.launch.workspace_mode:
        case "worktree":
            return IsolatedWorktree(store, worker)
        case "current":
            return GitWorkspace(worker, discover_repository(Path(worker.workspace)))
    return None
