"""Fast-forward the user's checkout, so that an interruption loses and half-applies nothing.

`git merge --ff-only` that is killed leaves some files updated, with no record of why. Here a
journal is written first, and termination signals wait until the update is complete. After a
SIGKILL or a power failure, `finish_interrupted_update` completes the update from the journal.
"""

import os
import shutil
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import write_atomically
from travis.git import (
    GitError,
    Repository,
    discover_repository,
    get_git_common_directory,
    run_git,
    run_git_bytes,
    split_nul_paths,
    try_run_git,
)
from travis.text import format_name_list

_TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_INDEX_LOCK_TEXT = b"Held by `travis234 land`. If that was killed, run it again to finish.\n"
_ABSENT_MODE = "000000"
_GITLINK_MODE = "160000"


class BranchUpdate(msgspec.Struct, frozen=True):
    """The content of the journal."""

    branch: str
    old_commit: str
    new_commit: str


class _PathChange(NamedTuple):
    path: str
    old_mode: str
    new_mode: str
    old_id: str
    new_id: str


@contextmanager
def defer_termination_signals() -> Iterator[None]:
    """Deliver termination signals only after the block. Its subprocesses never receive them."""
    received_signals: list[int] = []
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        # The mask below covers only this thread, and another could receive the signal.
        previous_handlers = {
            number: signal.signal(number, lambda number, _: received_signals.append(number))
            for number in _TERMINATION_SIGNALS
        }
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _TERMINATION_SIGNALS)
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        for received_signal in received_signals:
            signal.raise_signal(received_signal)


def get_current_branch(root: Path | str) -> str | None:
    ref = try_run_git(root, "symbolic-ref", "--quiet", "HEAD")
    return ref and ref.removeprefix("refs/heads/")


def require_no_local_changes(root: Path, old_commit: str, new_commit: str) -> None:
    """Raise `uncommitted_changes` if the update would overwrite anything that is not committed."""
    changes = _list_path_changes(root, old_commit, new_commit)
    diff_args = ("diff", "--name-only", "--no-renames", "--ignore-submodules", "-z")
    dirty_paths = {
        *split_nul_paths(run_git(root, *diff_args, "HEAD", env={"GIT_OPTIONAL_LOCKS": "0"})),
        *split_nul_paths(run_git(root, *diff_args, "--cached", "HEAD")),
    }
    blocking_paths = [change.path for change in changes if change.path in dirty_paths]
    blocking_paths += _find_untracked_obstacles(root, changes)
    if blocking_paths:
        raise TravisError(
            ErrorCode.UNCOMMITTED_CHANGES,
            f"Landing would overwrite your uncommitted changes to "
            f"{format_name_list(blocking_paths)}. Commit, stash or move them.",
        )


def _find_untracked_obstacles(root: Path, changes: list[_PathChange]) -> list[str]:
    """Return the untracked files, ignored ones too, that are where `changes` add a file."""
    changed_tracked_paths = {root / c.path for c in changes if c.old_mode != _ABSENT_MODE}
    new_files = [
        root / change.path
        for change in changes
        if change.old_mode == _ABSENT_MODE and change.new_mode != _GITLINK_MODE
    ]
    parents = {parent for path in new_files for parent in path.parents if root in parent.parents}
    replaced_parents = parents & changed_tracked_paths  # files or links that become directories
    obstacles = [path for path in parents if _is_file_or_link(path)]
    for path in new_files:
        if not replaced_parents.isdisjoint(path.parents):
            continue
        if _is_file_or_link(path):
            obstacles.append(path)
        elif path.is_dir():
            obstacles += [top / name for top, _, names in path.walk() for name in names]
    return sorted(str(p.relative_to(root)) for p in set(obstacles) - changed_tracked_paths)


def _is_file_or_link(path: Path) -> bool:
    return path.is_symlink() or path.is_file()


def _list_path_changes(root: Path, old_commit: str, new_commit: str) -> list[_PathChange]:
    git_args = ("diff-tree", "-r", "-z", "--no-renames", "--ignore-submodules=none")
    fields = split_nul_paths(run_git(root, *git_args, old_commit, new_commit))
    return [
        _PathChange(path, *metadata.removeprefix(":").split()[:4])
        for metadata, path in zip(fields[::2], fields[1::2], strict=True)
    ]


class CheckoutUpdater:
    """Updates the checkout at `root`. Git runs with `env`, which identifies its processes."""

    def __init__(self, root: Path, env: Mapping[str, str]) -> None:
        self._root = root
        self._repository: Repository = discover_repository(root)._replace(env=env)
        assert self._repository.git_directory
        self._git_directory = self._repository.git_directory
        self._journal_path = self._git_directory / "travis234-landing.json"
        self._index_lock_path = self._git_directory / "index.lock"
        # Git works on a copy of the index, since this process holds the lock on the real one.
        self._temp_index_path = self._git_directory / "travis234-landing.index"

    def fast_forward(self, update: BranchUpdate) -> None:
        """Move the branch, the index and the files from the old commit to the new, or none of them.

        Call it inside `defer_termination_signals`.
        """
        self._lock_index()  # before the index is copied, or a concurrent `git add` would be lost
        try:
            self._prepare_update(update)
            write_atomically(self._journal_path, msgspec.json.encode(update))
        except TravisError, OSError:
            self._remove_journal()
            raise
        try:
            self._run_read_tree(update.old_commit, update.new_commit)
            self._commit_update(update)
        except GitError:  # such as a failing smudge filter, or a locked ref
            self._force_files(update.new_commit, update.old_commit)
            self._temp_index_path.replace(self._git_directory / "index")
            self._remove_journal()
            raise

    def move_branch(self, update: BranchUpdate) -> None:
        """Move a branch that no worktree has checked out. No file or index changes.

        Call it inside `defer_termination_signals`.
        """
        # The journal identifies the lock file of a git that is killed in the update.
        write_atomically(self._journal_path, msgspec.json.encode(update))
        try:
            self._update_branch_ref(update)
        finally:
            self._remove_journal()

    def _prepare_update(self, update: BranchUpdate) -> None:
        """Copy the index, and raise if `update` cannot be applied to the checkout."""
        if not self._is_at_old_commit(update):
            raise TravisError(
                ErrorCode.BRANCH_MOVED, f"{update.branch} was moved or switched during the checks."
            )
        require_no_local_changes(self._root, update.old_commit, update.new_commit)
        self._copy_index()
        try:
            self._run_on_temp_index("update-index", "-q", "--refresh")
            self._run_read_tree(update.old_commit, update.new_commit, "--dry-run")
        except GitError as error:
            raise TravisError(ErrorCode.UNCOMMITTED_CHANGES, error.message) from None

    def finish_interrupted_update(self) -> BranchUpdate | None:
        """Complete the update in the journal, and return it. Return None if there is none to do.

        No git process of the interrupted update may be running.
        """
        self._unlock_index()
        if not self._journal_path.exists():
            return None
        update = msgspec.json.decode(self._journal_path.read_bytes(), type=BranchUpdate)
        self._remove_stale_locks(update)
        if not self._is_at_old_commit(update):  # it was complete, or the user has moved on
            self._remove_journal()
            return None
        self._lock_index()
        try:
            self._force_files(update.old_commit, update.new_commit)
            self._commit_update(update)
        finally:
            self._unlock_index()
        return update

    def _is_at_old_commit(self, update: BranchUpdate) -> bool:
        head = run_git(self._repository, "rev-parse", "HEAD")
        return (get_current_branch(self._root), head) == (update.branch, update.old_commit)

    def _commit_update(self, update: BranchUpdate) -> None:
        self._temp_index_path.replace(self._git_directory / "index")
        run_git(self._repository, "update-ref", "ORIG_HEAD", update.old_commit)
        self._update_branch_ref(update)
        self._remove_journal()

    def _update_branch_ref(self, update: BranchUpdate) -> None:
        reason_args = ("-m", "travis234 land: fast-forward")
        ref_args = (f"refs/heads/{update.branch}", update.new_commit, update.old_commit)
        run_git(self._repository, "update-ref", *reason_args, *ref_args)

    def _force_files(self, from_commit: str, to_commit: str) -> None:
        """Give each path that differs between the commits its content in `to_commit`.

        Each file may be in either version, missing or partly written. Any other content is the
        user's later edit: that raises `uncommitted_changes`, and nothing is changed.
        """
        changes = _list_path_changes(self._root, from_commit, to_commit)
        files = [change for change in changes if self._is_present(change.path)]
        if edited_paths := self._find_edited_files(files):
            raise TravisError(
                ErrorCode.UNCOMMITTED_CHANGES,
                f"An interrupted landing cannot finish: you have since edited "
                f"{format_name_list(edited_paths)}. Move those files out of the checkout.",
            )
        self._copy_index()
        entries = "".join(f"{c.old_mode} {c.old_id}\t{c.path}\0" for c in changes)
        self._run_on_temp_index("update-index", "-z", "--index-info", stdin=os.fsencode(entries))
        for change in files:
            (self._root / change.path).unlink()
        self._run_read_tree(from_commit, to_commit)

    def _is_present(self, path: str) -> bool:
        """Return whether `path` is a file or link of the checkout itself, not one behind a link."""
        full_path = self._root / path
        return _is_file_or_link(full_path) and full_path.parent.resolve() == full_path.parent

    def _find_edited_files(self, files: list[_PathChange]) -> list[str]:
        regular_paths = [c.path for c in files if not (self._root / c.path).is_symlink()]
        stdin = "".join(f"{_quote_path(path)}\n" for path in regular_paths)
        output = run_git(self._repository, "hash-object", "--stdin-paths", stdin=stdin.encode())
        object_ids = dict(zip(regular_paths, output.split(), strict=True))
        return [
            change.path
            for change in files
            if object_ids.get(change.path) not in (change.old_id, change.new_id)
            and not self._is_written_by_git(change)
        ]

    def _is_written_by_git(self, change: _PathChange) -> bool:
        """Return whether the file is a prefix of one of its versions, as after a partial write."""
        path = self._root / change.path
        content = os.readlink(bytes(path)) if path.is_symlink() else path.read_bytes()
        for object_id in (change.new_id, change.old_id):
            with suppress(GitError):
                git_args = ("cat-file", "--filters", f"--path={change.path}", object_id)
                expected = run_git_bytes(self._repository, *git_args)
                # Git writes whole buffers, so any other length is a user's edit.
                is_partial = len(content) % 512 == 0 and expected.startswith(content)
                if content == expected or is_partial:
                    return True
        return False

    def _copy_index(self) -> None:
        self._temp_index_path.with_suffix(".index.lock").unlink(missing_ok=True)
        self._temp_index_path.unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            shutil.copy2(self._git_directory / "index", self._temp_index_path)

    def _run_on_temp_index(self, *args: str, stdin: bytes = b"") -> None:
        env = {"GIT_INDEX_FILE": str(self._temp_index_path)}
        run_git(self._repository, *args, stdin=stdin, env=env)

    def _run_read_tree(self, from_commit: str, to_commit: str, *options: str) -> None:
        merge_options = ("-m", "-u", "--no-recurse-submodules", *options)
        self._run_on_temp_index("read-tree", *merge_options, from_commit, to_commit)

    def _lock_index(self) -> None:
        try:
            with self._index_lock_path.open("xb") as lock_file:
                lock_file.write(_INDEX_LOCK_TEXT)
        except FileExistsError:
            raise TravisError(
                ErrorCode.LANDING_BUSY,
                f"Another git command holds {self._index_lock_path}. Wait for it to finish.",
            ) from None

    def _unlock_index(self) -> None:
        with suppress(FileNotFoundError):
            if self._index_lock_path.read_bytes() == _INDEX_LOCK_TEXT:
                self._index_lock_path.unlink()

    def _remove_stale_locks(self, update: BranchUpdate) -> None:
        """Remove the lock files whose content shows that the interrupted update created them."""
        ref_lock = get_git_common_directory(self._root) / f"refs/heads/{update.branch}.lock"
        head_locks = [self._git_directory / f"{name}.lock" for name in ("HEAD", "ORIG_HEAD")]
        for lock_path in (ref_lock, *head_locks):
            with suppress(OSError):
                content = lock_path.read_text().strip()
                if content in ("", update.old_commit, update.new_commit):
                    lock_path.unlink()

    def _remove_journal(self) -> None:
        self._unlock_index()
        self._temp_index_path.unlink(missing_ok=True)
        self._journal_path.unlink(missing_ok=True)


def _quote_path(path: str) -> str:
    """Return `path` in git's C-style quoting, for a command that reads one path a line."""
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(path)) + '"'
