"""Decide whether a worker's commit may be reported, and remove from it what is not the work."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from tempfile import TemporaryDirectory
from typing import NamedTuple

from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.git import (
    ChangeKind,
    find_commit,
    join_nul_paths,
    list_changes,
    run_git,
    split_nul_paths,
)
from travis.text import format_name_list
from travis.workers.git import commit_contents, commits, hooks, snapshots
from travis.workers.git.commit_contents import Concern
from travis.workers.git.generated_paths import find_generated_paths, is_under
from travis.workers.git.workspace import IsolatedWorktree

_MAX_LISTED_CONCERNS = 10


class PolicyResult(NamedTuple):
    commit: str  # without generated files, and with the hooks' edits
    summary: str  # what it holds, for the worker
    error: TravisError | None = None  # why it goes back to the worker


def apply_commit_policy(
    workspace: IsolatedWorktree, base: str, commit: str, hook_timeout_seconds: float | None
) -> PolicyResult:
    """Check the imported `commit`, the work since `base`. With no timeout, no hook runs."""
    root, omitted_paths = workspace.root, workspace.omitted_paths
    changes = list_changes(root, base, commit)
    new_paths = {path for path, kind in changes.items() if kind == "added"}
    revisions = _get_range(workspace, base, commit)
    if len(own_commits := commits.list_commits(root, revisions)) > 1:
        new_paths |= commit_contents.list_added_paths(root, own_commits)
    generated = find_generated_paths(root, base, new_paths)
    if removed_paths := {path for path in new_paths if is_under(path, generated.certain)}:
        commit = _remove_paths(workspace, base, commit, removed_paths)
        changes = list_changes(root, base, commit)
    summary = commit_contents.describe_contents(
        changes, {*generated.certain, *omitted_paths.certain, *omitted_paths.probable}
    )
    try:
        concerns = [
            *_check_submodules(workspace, changes),
            *_check_conflict_markers(workspace, base, commit),
            *commit_contents.find_output_concerns(
                generated.probable, omitted_paths.probable, changes
            ),
            *(commit_contents.find_size_concerns(root, base, commit) if new_paths else ()),
        ]
        _require_confirmation(workspace, concerns, summary)
        if changes and hook_timeout_seconds:
            commit = _run_hooks(workspace, base, commit, hook_timeout_seconds)
    except TravisError as error:
        if error.code not in (ErrorCode.INVALID_COMMIT, ErrorCode.HOOK_REFUSED):
            raise
        return PolicyResult(commit, summary, error)
    return PolicyResult(commit, summary)


def _get_range(workspace: IsolatedWorktree, base: str, commit: str) -> list[str]:
    """Return the revisions that select the worker's commits, without those that it merged in."""
    user_branch_args = ("--exclude=travis234/*", f"--exclude={workspace.branch}", "--branches")
    return [commit, "--not", base, "--exclude=*/travis234/*", "--remotes", *user_branch_args]


def _check_submodules(
    workspace: IsolatedWorktree, changes: Mapping[str, ChangeKind]
) -> Iterator[Concern]:
    """Raise `invalid_commit` for work in a submodule, which a commit of its parent cannot hold."""
    for submodule in workspace.list_submodules():
        path = str(submodule.cwd.relative_to(workspace.repository.cwd))
        advice = f"A change to it needs its own handoff, started in {workspace.root / path}."
        if edited_paths := snapshots.list_edited_paths(submodule):
            raise TravisError(
                ErrorCode.INVALID_COMMIT,
                f"{path} is a submodule, so the edits to {format_name_list(edited_paths)} in it "
                f"cannot be committed. Undo them, or report a failure. {advice}",
            )
        head = run_git(submodule, "rev-parse", "HEAD") if path in changes else None
        require(
            not head or find_commit(workspace.root / path, head),
            ErrorCode.INVALID_COMMIT,
            f"The submodule {path} is at {head}, a commit that the user's copy lacks. Check out "
            f"its previous commit, or report a failure. {advice}",
        )
        if new_paths := snapshots.list_new_paths(submodule):
            text = f"{path} is a submodule, so its new {format_name_list(new_paths)} is left out."
            yield Concern(commit_contents.get_output_key(path), text)


def _check_conflict_markers(workspace: IsolatedWorktree, base: str, commit: str) -> list[Concern]:
    """Raise `invalid_commit` for markers in a file that had a conflict. Others may be test data."""
    if not (paths := commit_contents.list_new_conflict_markers(workspace.root, base, commit)):
        return []
    entries = split_nul_paths(run_git(workspace.repository, "ls-files", "--resolve-undo", "-z"))
    conflicted_paths = sorted({entry.partition("\t")[2] for entry in entries}.intersection(paths))
    require(
        not conflicted_paths,
        ErrorCode.INVALID_COMMIT,
        f"Git left conflict markers in {format_name_list(conflicted_paths)}. Resolve them.",
    )
    return [Concern(f"markers:{path}", f"{path} has conflict markers.") for path in paths]


def _require_confirmation(
    workspace: IsolatedWorktree, concerns: Sequence[Concern], summary: str
) -> None:
    """Raise `invalid_commit` if the worker has not yet been told of each of `concerns`."""
    if new_keys := workspace.record_concerns(concern.key for concern in concerns):
        texts = [concern.text for concern in concerns if concern.key in new_keys]
        raise TravisError(
            ErrorCode.INVALID_COMMIT,
            f"Check what is being committed. {summary} {' '.join(texts[:_MAX_LISTED_CONCERNS])} "
            "Correct what is not intended, and report again. A repeated report confirms the rest.",
        )


def _remove_paths(
    workspace: IsolatedWorktree, base: str, commit: str, paths: Collection[str]
) -> str:
    """Return `commit`, with `paths` removed from it and from the worker's earlier commits."""
    root = workspace.root
    with TemporaryDirectory() as directory:
        env = {"GIT_INDEX_FILE": f"{directory}/index"}

        def remove_from_tree(_commit: str, fields: commits.CommitFields) -> commits.CommitFields:
            run_git(root, "read-tree", "--no-sparse-checkout", fields.tree, env=env)
            remove_args = ("update-index", "--force-remove", "-z", "--stdin")
            run_git(root, *remove_args, stdin=join_nul_paths(list(paths)), env=env)
            return fields._replace(tree=run_git(root, "write-tree", "--missing-ok", env=env))

        revisions = _get_range(workspace, base, commit)
        return commits.rewrite_history(root, revisions, remove_from_tree, workspace.identity_env)


def _run_hooks(workspace: IsolatedWorktree, base: str, commit: str, timeout_seconds: float) -> str:
    """Return `commit` with what the hooks stage, and with the messages as they leave them."""
    root, repository = workspace.root, workspace.repository
    user_hooks = hooks.find_hooks(root, workspace.hooks_directory, base, repository.cwd)
    if not user_hooks.programs:
        return commit
    revisions, messages = _get_range(workspace, base, commit), {}
    with snapshots.copy_index(repository) as index_env:
        runner = hooks.HookRunner(repository, user_hooks, index_env, timeout_seconds)
        with workspace.use_private_view(), hooks.stage_work(runner, root, base, commit):
            runner.run_pre_commit()
            for commit_id in commits.list_commits(root, revisions):
                message = commits.read_commit(root, commit_id).message
                messages[commit_id] = runner.run_commit_msg(message)
        _unstage_generated_paths(workspace, commit, index_env)
        tree = run_git(repository, "write-tree", env=index_env)
    if tree != commits.read_commit(root, commit).tree:
        workspace.import_commit(
            commits.commit_tree(repository, tree, [commit], "Hook edits", workspace.identity_env)
        )

    def apply_edits(commit_id: str, fields: commits.CommitFields) -> commits.CommitFields:
        new_tree = tree if commit_id == commit else fields.tree
        return fields._replace(tree=new_tree, message=messages.get(commit_id, fields.message))

    return commits.rewrite_history(root, revisions, apply_edits, workspace.identity_env)


def _unstage_generated_paths(
    workspace: IsolatedWorktree, commit: str, index_env: Mapping[str, str]
) -> None:
    """Remove the generated files that a hook has staged on `commit`, as `git add --all` does."""
    repository = workspace.repository
    diff_args = ("diff-index", "--cached", "-z", "--name-only", "--diff-filter=A", commit)
    added_paths = split_nul_paths(run_git(repository, *diff_args, env=index_env))
    roots = find_generated_paths(repository, commit, added_paths).certain
    roots |= workspace.omitted_paths.probable
    generated_paths = [path for path in added_paths if is_under(path, roots)]
    commits.restore_paths(repository, commit, generated_paths, "--staged", env=index_env)
