"""The repository that a worker's own git commands use.

It reads the user's objects as an alternate and starts with copies of the user's refs. Whatever the
worker writes (objects, refs, stashes, hooks, settings) stays in it. Since the worker controls its
configuration, code outside the sandbox only reads its refs and objects.
"""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
lazy import hashlib

from travis.files import remove_tree, write_atomically
from travis.git import (
    NO_GIT_TRANSPORT_ENV,
    Repository,
    find_commit,
    get_git_common_directory,
    run_git,
    try_run_git,
)
from travis.mailbox.records import Worker
from travis.mailbox.store import Store
from travis.workers.git import commits, snapshots, submodules, worktrees
from travis.workers.git.config import ConfigEntry, format_private_config, read_config_entries
from travis.workers.git.scratch_clone import init_shared_repository, write_alternates
from travis.workers.paths import ensure_parent_directory, get_checkpoint_ref, get_worker_file_path

COPIED_REF_PREFIXES = ("refs/heads", "refs/tags", "refs/remotes")
_SHA256_NAME = re.compile(r"[0-9a-f]{64}")


class PrivateRepositoryPaths:
    """The files of one worker's private repository. The worker can write only `git_directory`."""

    def __init__(self, store: Store, worker: Worker) -> None:
        self.directory = get_worker_file_path(store, worker.id, "repository").resolve()
        self.git_directory = self.directory / "git"
        self.gitfile = self.directory / ".git"  # the sandbox mounts it over the worktree's
        self.synced_refs = self.directory / "synced-refs"  # the user's refs, as last copied
        self.concerns = self.directory / "concerns.json"  # those already sent to the worker

    def open_for_reading(self) -> Repository:
        """Return the repository for only reading refs and objects, outside the sandbox."""
        env = {"PATH": os.environ.get("PATH", os.defpath), **NO_GIT_TRANSPORT_ENV}
        return Repository(self.directory, self.git_directory, None, env)

    def read_synced_refs(self) -> dict[str, str]:
        return commits.parse_refs(os.fsdecode(self.synced_refs.read_bytes()))

    def write_synced_refs(self, refs: Mapping[str, str]) -> None:
        text = "".join(f"{name} {object_id}\n" for name, object_id in refs.items())
        write_atomically(self.synced_refs, os.fsencode(text))


def prepare_workspace(store: Store, worker: Worker, reported_commit: str | None = None) -> None:
    """Create or repair the worktree and the private repository of `worker`, before it starts.

    If its branch was deleted, it is created again at `reported_commit`.
    """
    launch, directory = worker.launch, Path(worker.workspace)
    if launch.branch is None or launch.base is None:
        return
    paths = PrivateRepositoryPaths(store, worker)
    start_commit = (reported_commit and find_commit(launch.repository, reported_commit)) or None
    if paths.synced_refs.exists():
        write_alternates(paths.git_directory, get_git_common_directory(launch.repository))
        # No process of the worker is running, so these belong to a git that was killed with it.
        for pattern in ("*.lock", "refs/**/*.lock"):
            for lock_path in paths.git_directory.glob(pattern):
                if lock_path.parent.resolve().is_relative_to(paths.git_directory):
                    lock_path.unlink(missing_ok=True)
        if submodules.read_gitfile(directory) is None:  # the worktree was removed
            _recover_branch(launch.repository, paths, f"refs/heads/{launch.branch}")
            save_private_commits(store, worker)
            paths.synced_refs.unlink()
    user_config = read_config_entries(launch.repository)
    worktree = worktrees.ensure_worktree(worker, start_commit or launch.base, user_config)
    if not paths.synced_refs.exists():
        _create_private_repository(
            paths, Path(launch.repository), worktree, launch.branch, user_config
        )


def _recover_branch(root: str, paths: PrivateRepositoryPaths, ref: str) -> None:
    """Move the user's `ref` to the worker's last commit, unless the user has moved it."""
    private_tip = find_commit(paths.open_for_reading(), ref)
    if private_tip and find_commit(root, ref) in (None, paths.read_synced_refs().get(ref)):
        import_commit(root, paths, private_tip)
        run_git(root, "update-ref", ref, private_tip)


def _create_private_repository(
    paths: PrivateRepositoryPaths,
    root: Path,
    worktree: Repository,
    branch: str,
    user_config: Sequence[ConfigEntry],
) -> None:
    assert worktree.git_directory
    remove_tree(paths.directory)
    ensure_parent_directory(paths.git_directory)
    refs = commits.list_refs(root, *COPIED_REF_PREFIXES)
    common_directory = init_shared_repository(
        root, Repository(worktree.cwd, paths.git_directory, worktree.cwd), refs, branch
    )
    private_config = paths.git_directory / "config"
    # The work tree is wherever the `.git` file is, which changes if the repository is moved.
    try_run_git(root, "config", "--file", str(private_config), "--unset", "core.worktree")
    with private_config.open("ab") as config_file:
        config_file.write(format_private_config(user_config))
    # The index has each file's timestamp, so git need not read the files again.
    for path in [
        *worktree.git_directory.glob("index"),
        *worktree.git_directory.glob("sharedindex.*"),
    ]:
        shutil.copy2(path, paths.git_directory)
    (paths.git_directory / "info").mkdir()
    for path in (
        common_directory / "info/exclude",
        common_directory / "info/attributes",
        worktree.git_directory / "info/sparse-checkout",
    ):
        if path.is_file():
            shutil.copyfile(path, paths.git_directory / "info" / path.name)
    with (paths.git_directory / "info/exclude").open("a") as exclude_file:
        exclude_file.write("\n".join(("", *snapshots.EXCLUDED_PATTERNS, "")))
    worktrees.write_gitfile(paths.directory, paths.git_directory)
    paths.write_synced_refs(refs)  # last, since it also marks the repository as complete


def import_commit(
    root: Path | str, paths: PrivateRepositoryPaths, commit: str, shared_commit: str | None = None
) -> None:
    """Copy `commit`, with the Git LFS files that the worker added, into the repository `root`.

    `shared_commit` is a nearby commit that `root` has, by default its HEAD.
    """
    shared_commit = shared_commit or worktrees.resolve_commit(root, "HEAD")
    commits.copy_commit(paths.open_for_reading(), root, commit, shared_commit)
    lfs_paths = [
        path
        for path in paths.git_directory.glob("lfs/objects/*/*/*")
        if _SHA256_NAME.fullmatch(path.name) and path.is_file()
    ]
    if not lfs_paths:
        return
    common_directory = get_git_common_directory(root)
    for source in lfs_paths:
        target = common_directory / source.relative_to(paths.git_directory)
        if not target.exists():
            _copy_verified_file(source, target)


def _copy_verified_file(source: Path, target: Path) -> None:
    """Copy `source` to `target` if the SHA-256 of its content is its name."""
    target.parent.mkdir(parents=True, exist_ok=True)
    temp_path = target.with_suffix(".tmp")
    shutil.copyfile(source, temp_path)
    with temp_path.open("rb") as file:
        is_intact = hashlib.file_digest(file, "sha256").hexdigest() == target.name
    if is_intact:
        temp_path.replace(target)
    else:
        temp_path.unlink()


def save_private_commits(store: Store, worker: Worker) -> None:
    """Copy the commits that only the private repository has to `refs/travis234/WORKER/`.

    These are stashes, side branches and commits that were never reported.
    """
    paths, root = PrivateRepositoryPaths(store, worker), worker.launch.repository
    if not paths.synced_refs.exists():
        return
    write_alternates(paths.git_directory, get_git_common_directory(root))
    private = paths.open_for_reading()
    tips = run_git(private, "rev-list", "--no-walk", "--ignore-missing", "--all")
    stashes = try_run_git(private, "rev-list", "-g", "refs/stash")
    synced_commits = paths.read_synced_refs().values()
    for commit in {*tips.split(), *(stashes or "").split()}.difference(synced_commits):
        if try_run_git(root, "rev-list", "-1", commit, "--not", "--all") != "":
            save_commit(worker, paths, commit)


def save_commit(worker: Worker, paths: PrivateRepositoryPaths, commit: str) -> None:
    """Copy `commit` of `worker` to `refs/travis234/WORKER/` in the user's repository."""
    import_commit(worker.launch.repository, paths, commit)
    commits.update_private_ref(worker.launch.repository, f"{worker.id}/{commit[:12]}", commit)


def get_setup_ref_name(worker: Worker) -> str:
    """Return the private ref that keeps the trees in the set-up marker from garbage collection."""
    return f"{worker.id}-set-up"


def restore_user_view(store: Store, worker: Worker) -> None:
    """Point the worktree's `.git` file back at the user's repository after a worker has died."""
    paths, directory = PrivateRepositoryPaths(store, worker), Path(worker.workspace)
    root = Path(worker.launch.repository)
    if submodules.read_gitfile(directory) == paths.git_directory and (root / ".git").exists():
        worktree = worktrees.find_worktree(get_git_common_directory(root), directory)
        if worktree and worktree.git_directory:
            worktrees.write_gitfile(directory, worktree.git_directory)


def remove_workspace(store: Store, worker: Worker, expected_tip: str) -> None:
    """Remove the private repository, the worktree and the branch of `worker`. Safe to repeat."""
    paths = PrivateRepositoryPaths(store, worker)
    paths.synced_refs.unlink(missing_ok=True)
    remove_tree(paths.directory)
    remove_tree(get_worker_file_path(store, worker.id, "private"))
    remove_tree(get_worker_file_path(store, worker.id, "baseline"))
    worktrees.remove_worktree(worker, expected_tip)
    setup_ref = commits.PRIVATE_REF_PREFIX + get_setup_ref_name(worker)
    run_git(worker.launch.repository, "update-ref", "-d", setup_ref)
    if worker.placement:
        run_git(worker.launch.repository, "update-ref", "-d", get_checkpoint_ref(worker.id))
