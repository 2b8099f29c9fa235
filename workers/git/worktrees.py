"""Create and remove the worktree that each worker gets in the user's repository.

Everything here uses the user's view of the worktree: an ordinary linked worktree, with the user's
configuration. The worker's own git commands use a private repository (`private_repository.py`).
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

lazy from git import Git, GitCommandError

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import LockBusyError, acquire_file_lock, remove_tree
from travis.git import (
    SAFE_GIT_CONFIG,
    GitError,
    Repository,
    RepositoryLike,
    build_git_environment,
    discover_repository,
    find_commit,
    get_git_common_directory,
    run_git,
    run_git_bytes,
    try_run_git,
)
from travis.mailbox.records import LaunchConfig, Worker
from travis.mailbox.states import LIVE_WORKER_STATES
from travis.mailbox.store import Store
from travis.text import format_name_list
from travis.workers.git import snapshots, submodules
from travis.workers.git.checkout_content import KEEP_LFS_POINTERS_ARGS
from travis.workers.git.config import ConfigEntry, disable_filters, read_config_entries
from travis.workers.git.generated_paths import is_install_file
from travis.workers.paths import hash_text

_LOCK_TIMEOUT_SECONDS = 120
_CHECKOUT_CONFIG_ARGS = ("-c", "checkout.workers=0", *KEEP_LFS_POINTERS_ARGS)
_CONFIG_OVERRIDE_NAME = "travis234.config"


class WorkspaceRemovedError(TravisError):
    def __init__(self, message: str) -> None:
        super().__init__(ErrorCode.INVALID_WORKSPACE, message)


def get_repository_root(directory: Path) -> Path:
    """Return the root of the checkout that contains `directory`. It must have a commit."""
    try:
        root = discover_repository(directory).work_tree
        advice = "Run the command in a working tree."
    except GitError as error:
        root = None
        is_absent = not any(
            (parent / ".git").exists() for parent in (directory, *directory.parents)
        )
        advice = "Run `git init` and commit first." if is_absent else str(error)
    if root is None:
        raise TravisError(
            ErrorCode.NOT_REPOSITORY, f"{directory} is not in a git checkout. {advice}"
        )
    if find_commit(root, "HEAD") is None:
        raise TravisError(
            ErrorCode.NOT_REPOSITORY, f"{root} has no commit yet. Make a first commit."
        )
    return root


def require_repository(root: Path | str, command: str) -> None:
    """Raise `WorkspaceRemovedError`, suggesting `command`, if `root` is no longer a repository."""
    if not Path(root, ".git").exists():
        raise WorkspaceRemovedError(
            f"The repository {root} was moved or removed. Run `{command}` in its new location.",
        )


def resolve_commit(root: RepositoryLike, revision: str) -> str:
    if commit := find_commit(root, revision):
        return commit
    raise TravisError(
        ErrorCode.INVALID_BASE, f"{revision} is not a branch, tag or commit of {root}."
    )


def get_branch_tip(root: RepositoryLike, branch: str | None) -> str | None:
    return find_commit(root, f"refs/heads/{branch}") if branch else None


def get_workspace_path(store: Store, launch: LaunchConfig) -> Path:
    root = Path(launch.repository)
    if launch.worktree_name is None:
        return root
    local_directory = root / ".worktrees"
    # Only the project's own ignore rules count, since a teammate's clone has only those.
    git_args = ("-c", f"core.excludesFile={os.devnull}", "check-ignore", ".worktrees/")
    is_ignored = try_run_git(root, *git_args, env={"GIT_LITERAL_PATHSPECS": "0"})
    if is_ignored and not local_directory.is_symlink():
        return local_directory / launch.worktree_name
    repository_key = hash_text(str(root))[:16]
    return store.directory.resolve() / "worktrees" / repository_key / launch.worktree_name


def require_free_workspace(store: Store, launch: LaunchConfig, workspace: Path) -> None:
    """Reject a branch or directory that is in use, so that a leftover is always safe to adopt."""
    root, branch = launch.repository, launch.branch
    if branch is None:
        return
    is_valid = try_run_git(root, "check-ref-format", f"refs/heads/{branch}") is not None
    if branch.startswith("-") or not is_valid:
        raise TravisError(ErrorCode.INVALID_WORKSPACE, f"{branch} is not a valid branch name.")
    is_claimed = any(
        worker.workspace == str(workspace)
        or (worker.launch.repository, worker.launch.branch) == (root, branch)
        for worker in store.find(Worker, status=LIVE_WORKER_STATES)
    )
    if is_claimed or get_branch_tip(root, branch) or os.path.lexists(workspace):
        raise TravisError(
            ErrorCode.WORKSPACE_CONFLICT,
            f"The branch {branch} or the directory {workspace} is already in use.",
        )


@contextmanager
def lock_worktrees(common_directory: Path) -> Iterator[None]:
    """Lock the repository's list of worktrees.

    Git's own commands fail on a worktree that another process has half created.
    """
    try:
        with acquire_file_lock(common_directory / "travis234.lock", _LOCK_TIMEOUT_SECONDS):
            yield
    except LockBusyError:
        raise TravisError(
            ErrorCode.WORKSPACE_CONFLICT,
            f"Another Travis process has held {common_directory / 'travis234.lock'} "
            f"for {_LOCK_TIMEOUT_SECONDS} s.",
        ) from None


@contextmanager
def _administer_worktrees(common_directory: Path) -> Iterator[Git]:
    """Lock the list of worktrees, and yield a GitPython client for moving or removing one.

    Creating a worktree does not use it, since importing GitPython would delay every handoff.
    """
    client = Git(common_directory)
    client.set_persistent_git_options(c=list(SAFE_GIT_CONFIG))
    client.update_environment(
        **build_git_environment(Repository(common_directory, common_directory, None))
    )
    try:
        with lock_worktrees(common_directory):
            yield client
    except GitCommandError as error:
        raise GitError(f"git failed in {common_directory}: {error.stderr.strip()}") from None


def find_worktree(common_directory: Path, directory: Path) -> Repository | None:
    """Return the worktree that is registered at `directory`, whether or not that exists.

    The `.git` file in `directory` is not consulted, since a worker may have rewritten it.
    """
    registry = common_directory / "worktrees"

    def iter_candidates() -> Iterator[Path]:
        yield registry / directory.name  # its usual name
        yield from registry.glob("*")

    for git_directory in iter_candidates():
        with suppress(OSError):
            gitfile = os.fsdecode((git_directory / "gitdir").read_bytes()).rstrip("\n")
            if (git_directory / gitfile).parent.resolve() == directory.resolve():
                return Repository(directory, git_directory.resolve(), directory)
    return None


def write_gitfile(directory: Path, git_directory: Path) -> None:
    """Make git commands in `directory` use `git_directory`."""
    if submodules.read_gitfile(directory) == git_directory:
        return
    # A worktree without the file counts as removed, so it is replaced atomically. The temporary
    # file is outside `directory`, where no commit can include it.
    gitfile, temp_path = directory / ".git", directory.with_name(f".{directory.name}.gitfile")
    temp_path.write_bytes(b"gitdir: %b\n" % bytes(git_directory))
    if gitfile.is_dir():
        remove_tree(gitfile)
    temp_path.replace(gitfile)


def ensure_worktree(
    worker: Worker, start_commit: str, user_config: Sequence[ConfigEntry] = ()
) -> Repository:
    """Create the worktree of `worker`, or repair one that is incomplete or was removed.

    A missing branch is created at `start_commit`. No process of `worker` may be running.
    """
    root, directory = Path(worker.launch.repository), Path(worker.workspace)
    branch, common_directory = str(worker.launch.branch), get_git_common_directory(root)
    with lock_worktrees(common_directory):
        # Left by a git command that was killed with the worker.
        with suppress(FileNotFoundError, NotADirectoryError):
            (common_directory / "refs/heads" / f"{branch}.lock").unlink()
        try:
            run_git(root, "update-ref", f"refs/heads/{branch}", start_commit, "")
        except GitError:
            if get_branch_tip(root, branch) is None:
                raise
        worktree = find_worktree(common_directory, directory)
        if worktree is None or find_commit(worktree._replace(cwd=root), "HEAD") is None:
            if worktree and worktree.git_directory:
                remove_tree(worktree.git_directory)
            worktree = _register_worktree(root, directory, branch)
        _pin_hooks_directory(root, worktree, user_config)
    _check_out_missing_files(root, worktree)
    return worktree


def _register_worktree(root: Path, directory: Path, branch: str) -> Repository:
    """Register `directory` as a worktree, keeping any files in it.

    `git worktree add` accepts only an empty directory, so it is given a staging directory, and
    `git worktree repair` then records the real one.
    """
    add_args = ("worktree", "add", "-ff", "--no-checkout")
    has_files = directory.is_dir() and any(directory.iterdir())
    if not has_files:
        run_git(root, *add_args, str(directory), branch)
    else:
        staging_directory = directory.with_name(f".{directory.name}.staging") / directory.name
        remove_tree(staging_directory.parent)
        run_git(root, *add_args, str(staging_directory), branch)
        git_directory = submodules.read_gitfile(staging_directory)
        assert git_directory
        write_gitfile(directory, git_directory)
        remove_tree(staging_directory.parent)
        run_git(root, "worktree", "repair", str(directory))
    worktree = find_worktree(get_git_common_directory(root), directory)
    assert worktree
    return worktree


def _pin_hooks_directory(
    root: Path, worktree: Repository, user_config: Sequence[ConfigEntry]
) -> None:
    """Resolve a relative `core.hooksPath` against the user's checkout, in this worktree only.

    Otherwise the user's `git commit` in the worktree would run hooks that the worker can edit.
    """
    assert worktree.git_directory
    entries = [entry for entry in user_config if entry.key == "core.hookspath"]
    if not entries or entries[-1].value.startswith(("/", "~")):
        return
    setting = ("core.hooksPath", str(root / entries[-1].value))
    if entries[-1].scope == "worktree":  # `git worktree add` copied it, and it outranks an include
        run_git(worktree._replace(cwd=root), "config", "--worktree", *setting)
    else:
        override_path = str(worktree.git_directory / _CONFIG_OVERRIDE_NAME)
        run_git(root, "config", "--file", override_path, *setting)
        include_key = f"{_get_include_section(worktree.git_directory)}.path"
        run_git(root, "config", include_key, override_path)


def _get_include_section(git_directory: Path) -> str:
    return f"includeIf.gitdir:**/worktrees/{git_directory.name}"


def _check_out_missing_files(root: Path, worktree: Repository) -> None:
    assert worktree.git_directory
    checkout_marker = snapshots.get_marker_path(worktree, "checked-out")
    for lock_path in worktree.git_directory.glob("*.lock"):
        lock_path.unlink(missing_ok=True)
    if submodules.read_gitfile(worktree.cwd) is None:  # the directory was removed
        for name in ("checked-out", "set-up", "set-up-started"):
            snapshots.get_marker_path(worktree, name).unlink(missing_ok=True)
        worktree.cwd.mkdir(parents=True, exist_ok=True)
    write_gitfile(worktree.cwd, worktree.git_directory)
    if checkout_marker.exists():
        return
    if os.listdir(worktree.cwd) == [".git"]:
        run_git(
            worktree,
            *_CHECKOUT_CONFIG_ARGS,
            "read-tree",
            "--reset",
            "-u",
            "--no-recurse-submodules",
            "HEAD",
        )
    else:
        _complete_checkout(worktree)
    submodules.add_submodules(root, worktree)
    checkout_marker.touch()


def _complete_checkout(worktree: Repository) -> None:
    """Write the files of HEAD that `worktree` lacks, and overwrite none."""
    run_git(worktree, "read-tree", "HEAD")
    try_run_git(worktree, "sparse-checkout", "reapply")  # fails unless the checkout is sparse
    checkout_args = (*_CHECKOUT_CONFIG_ARGS, "checkout-index", "--index")
    if try_run_git(worktree, *checkout_args, "--all") is None:  # it fails for each existing file
        missing_paths = run_git_bytes(worktree, "ls-files", "-z", "--deleted")
        run_git(worktree, *checkout_args, "-z", "--stdin", stdin=missing_paths)


def repair_moved_worktree(root: Path, old_directory: Path, new_directory: Path) -> None:
    """Restore the links between a worktree and its repository, after that was moved to `root`."""
    common_directory = get_git_common_directory(root)
    with _administer_worktrees(common_directory) as client:
        worktree = find_worktree(common_directory, old_directory)
        if worktree and worktree.git_directory and submodules.read_gitfile(new_directory):
            write_gitfile(new_directory, worktree.git_directory)
            client.worktree("repair", new_directory)
            _pin_hooks_directory(root, worktree, read_config_entries(root))


def write_worktree_tree(root: str, directory: Path, use_filters: bool = False) -> str | None:
    """Write the files of the workspace at `directory` as a tree. Return None if it was removed.

    With `use_filters`, the user's filters may run the worker's code outside the sandbox.
    """
    if directory == Path(root):
        return snapshots.write_working_tree(discover_repository(directory))
    worktree = find_worktree(get_git_common_directory(root), directory)
    if worktree is None or not directory.exists():
        return None
    if not use_filters:
        worktree = worktree._replace(env=disable_filters(os.environ, worktree))
    return snapshots.write_working_tree(worktree, snapshots.get_marker_path(worktree, "set-up"))


def has_uncommitted_changes(worker: Worker) -> bool:
    """Return whether the files in the worktree of `worker` differ from the tip of its branch."""
    root, branch = worker.launch.repository, worker.launch.branch
    tree = write_worktree_tree(root, Path(worker.workspace), use_filters=True)
    return tree not in (None, run_git(root, "rev-parse", f"refs/heads/{branch}^{{tree}}"))


def describe_unsaved_work(worker: Worker) -> str | None:
    """Return what would be lost if the worktree of `worker` were removed and its branch kept."""
    root, directory = worker.launch.repository, Path(worker.workspace)
    if not directory.exists():
        return None
    worktree = find_worktree(get_git_common_directory(root), directory)
    if worktree is None:
        return f"{directory} is no longer a worktree of {root}"
    if submodule_work := submodules.describe_unsaved_submodule_work(worktree):
        return submodule_work
    untracked_paths, generated = snapshots.partition_untracked_paths(worktree)
    excluded_paths = [path for path in untracked_paths if not snapshots.is_committable(path)]
    # Only its name suggests that such a directory is build output.
    excluded_paths += sorted(path for path in generated.probable if not is_install_file(path))
    if excluded_paths:
        return f"it has the untracked {format_name_list(excluded_paths)}"
    tree = write_worktree_tree(root, directory, use_filters=True)
    if tree != run_git(worktree, "rev-parse", "HEAD^{tree}"):
        return "it has uncommitted changes"
    if run_git(worktree, "rev-list", "-1", "HEAD", "--not", "--branches"):
        return "it has commits that are on no branch"
    return None


def remove_worktree(worker: Worker, expected_tip: str) -> None:
    """Remove the worktree of `worker`, and its branch if that is still at `expected_tip`.

    The directory is renamed first, so an interruption never leaves it half deleted. The branch is
    deleted last, so a repeated call finishes the removal.
    """
    directory, ref = Path(worker.workspace), f"refs/heads/{worker.launch.branch}"
    trash_directory = directory.with_name(f".{directory.name}.removed")
    common_directory = get_git_common_directory(worker.launch.repository)
    with _administer_worktrees(common_directory) as client:
        checkout_path = client.for_each_ref("--format=%(worktreepath)", ref)
        if checkout_path and Path(checkout_path).resolve() != directory.resolve():
            raise TravisError(
                ErrorCode.WORKSPACE_CONFLICT, f"its branch is checked out in {checkout_path}"
            )
        worktree = find_worktree(common_directory, directory)
        if directory.exists():
            remove_tree(trash_directory)
            directory.rename(trash_directory)
        remove_tree(trash_directory)
        if worktree and worktree.git_directory:
            if (worktree.git_directory / _CONFIG_OVERRIDE_NAME).exists():
                section = _get_include_section(worktree.git_directory)
                client.config("--remove-section", section, with_exceptions=False)
            client.worktree("remove", "--force", "--force", directory)
        client.update_ref("-d", ref, expected_tip)
