"""The private git repository that stores the file contents of one workspace."""

import os
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import batched
from pathlib import Path

from travis.actors.checkpoints.records import FileChange
from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import LockBusyError, acquire_file_lock, write_atomically
from travis.git import NO_GIT_CONFIG_ENV, SAFE_GIT_OPTIONS, GitError
from travis.paths import ensure_private_directory

_LOCK_TIMEOUT_SECONDS = 120
_GIT_TIMEOUT_SECONDS = 300
_POLL_INTERVAL_SECONDS = 0.1
_BLOB_BATCH_SIZE = 64
# `info/attributes` takes precedence over every `.gitattributes` in the workspace.
_ATTRIBUTES = b"* -text -eol -filter -ident -working-tree-encoding !diff\n"
_CONFIG = {
    "core.fileMode": "true",
    "core.symlinks": "true",
    "core.protectNTFS": "false",
    "core.protectHFS": "false",
    "core.quotePath": "false",
    "core.compression": "1",
    "core.logAllRefUpdates": "false",
    "index.version": "4",
    "index.skipHash": "true",
}
_FIXED_ENV = {
    **NO_GIT_CONFIG_ENV,
    "LC_ALL": "C",
    "GIT_AUTHOR_NAME": "travis",
    "GIT_AUTHOR_EMAIL": "travis@localhost",
    "GIT_COMMITTER_NAME": "travis",
    "GIT_COMMITTER_EMAIL": "travis@localhost",
}


class PrivateRepository:
    """A git directory outside `work_tree` that shares no object, ref or setting with the user's.

    Every method blocks. All methods except `lock` require the lock.
    """

    def __init__(self, directory: Path, work_tree: Path) -> None:
        self.directory = directory
        self.git_directory = directory / "git"
        self.work_tree = work_tree
        self._lock_descriptor = -1
        self._check_cancelled: Callable[[], object] = ignore

    @contextmanager
    def lock(self, check_cancelled: Callable[[], object] = ignore) -> Iterator[None]:
        """Hold the store's lock, and create the repository if it does not exist.

        `check_cancelled` is called while git runs. If it raises, git is killed.
        """
        ensure_private_directory(self.directory.parent)
        lock_path = ensure_private_directory(self.directory) / "lock"
        with ExitStack() as exit_stack:
            try:
                descriptor = exit_stack.enter_context(
                    acquire_file_lock(lock_path, _LOCK_TIMEOUT_SECONDS)
                )
            except LockBusyError:
                raise TravisError(
                    ErrorCode.BUSY,
                    f"Another process has locked {lock_path} for {_LOCK_TIMEOUT_SECONDS} s.",
                ) from None
            self._lock_descriptor, self._check_cancelled = descriptor, check_cancelled
            os.utime(descriptor)  # the time of last use, for retention
            # git inherits the lock, so no process that created one of these is still running.
            for name in ("index", "HEAD", "config", "patch-index", "refs/retained"):
                (self.git_directory / f"{name}.lock").unlink(missing_ok=True)
            attributes_path = self.git_directory / "info" / "attributes"
            if not attributes_path.exists():
                self.run_git("init", "--quiet", "--template=", "--object-format=sha1")
                attributes_path.parent.mkdir(exist_ok=True)
                write_atomically(attributes_path, _ATTRIBUTES)
            yield

    def run_git(
        self,
        *args: str,
        stdin: bytes = b"",
        config: dict[str, str] | None = None,
        env: dict[str, str] | None = None,
        timeout_seconds: float = _GIT_TIMEOUT_SECONDS,
    ) -> bytes:
        """Return the output of `git args`. Raise `GitError` on failure, or `TimeoutError`."""
        argv = ["git", f"--git-dir={self.git_directory}", f"--work-tree={self.work_tree}"]
        argv += SAFE_GIT_OPTIONS
        for name, value in (_CONFIG | (config or {})).items():
            argv += ["-c", f"{name}={value}"]
        inherited_env = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")}
        deadline = time.monotonic() + timeout_seconds
        try:
            process = subprocess.Popen(
                [*argv, *args],
                cwd=self.work_tree,
                env=inherited_env | _FIXED_ENV | (env or {}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[self._lock_descriptor],
                start_new_session=True,  # Ctrl-C must not interrupt the snapshot after a turn
            )
        except FileNotFoundError as error:
            if error.filename != "git":
                raise
            raise TravisError(ErrorCode.GIT_UNAVAILABLE, "git is not on PATH.") from None
        with process:
            try:
                stdout, stderr = self._communicate(process, stdin, deadline)
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            raise GitError(f"git {args[0]} failed: {stderr.decode(errors='replace').strip()}")
        return stdout

    def _communicate(
        self, process: subprocess.Popen[bytes], stdin: bytes | None, deadline: float
    ) -> tuple[bytes, bytes]:
        while time.monotonic() < deadline:
            self._check_cancelled()
            with suppress(subprocess.TimeoutExpired):
                return process.communicate(stdin, _POLL_INTERVAL_SECONDS)
            stdin = None  # `communicate` retains the unsent input
        raise TimeoutError(f"git timed out in {self.work_tree}")

    def write_blob(self, content: bytes) -> str:
        """Store `content`, and return its object id."""
        output = self.run_git("hash-object", "-w", "--no-filters", "--stdin", stdin=content)
        return output.decode().strip()

    def copy_blobs(self, object_ids: Iterable[bytes], source_directory: Path) -> set[bytes]:
        """Copy those of `object_ids` that the object directory `source_directory` has.

        Return their ids. Packed objects are copied without being compressed again.
        """
        env = {"GIT_ALTERNATE_OBJECT_DIRECTORIES": str(source_directory)}
        pack_prefix = str(self.git_directory / "objects" / "pack" / "pack")
        try:
            output = self.run_git(
                *("cat-file", "--batch-check=%(objectname)", "--buffer"),
                stdin=b"\n".join(object_ids),
                env=env,
            )
            available_ids = [line for line in output.splitlines() if not line.endswith(b"missing")]
            self.run_git(
                *("pack-objects", "--quiet", "--non-empty", "--window=0", pack_prefix),
                stdin=b"".join(object_id + b"\n" for object_id in available_ids),
                env=env,
            )
        except GitError:  # the source is corrupt, or is being repacked
            return set()
        return set(available_ids)

    def read_blobs(self, object_ids: Iterable[str]) -> Iterator[bytes]:
        """Yield the content of each of `object_ids`."""
        for batch in batched(object_ids, _BLOB_BATCH_SIZE, strict=False):
            output = self.run_git("cat-file", "--batch", stdin="\n".join([*batch, ""]).encode())
            offset = 0
            for object_id in batch:
                content_offset = output.index(b"\n", offset) + 1
                size_field = output[offset:content_offset].split()[-1]
                if not size_field.isdigit():
                    raise GitError(f"The object {object_id} is missing from {self.git_directory}.")
                offset = content_offset + int(size_field) + 1
                yield output[content_offset : offset - 1]

    def build_patch(self, changes: list[FileChange]) -> bytes:
        """Return `changes` as a unified diff."""
        index_path = self.git_directory / "patch-index"
        env, tree_ids = {"GIT_INDEX_FILE": str(index_path)}, []
        for versions in ({c.path: c.before for c in changes}, {c.path: c.after for c in changes}):
            index_path.unlink(missing_ok=True)
            entries = b"".join(
                b"%o %s\t%s\0" % (version.git_mode, version.object_id.encode(), path)
                for path, version in versions.items()
                if version
            )
            self.run_git("update-index", "-z", "--index-info", stdin=entries, env=env)
            tree_ids.append(self.run_git("write-tree", env=env).decode().strip())
        return self.run_git("diff-tree", "-p", "--no-ext-diff", "--no-textconv", *tree_ids, env=env)

    def collect_garbage(self, blob_ids: Iterable[str], commit_ids: Iterable[str]) -> None:
        """Delete each object not reachable from `blob_ids`, `commit_ids`, HEAD or the index."""
        entries = "".join(f"100644 blob {blob_id}\t{blob_id}\n" for blob_id in set(blob_ids))
        tree_id = self.run_git("mktree", stdin=entries.encode()).decode().strip()
        parent_args = [arg for commit_id in set(commit_ids) for arg in ("-p", commit_id)]
        commit_id = self.run_git("commit-tree", tree_id, *parent_args).decode().strip()
        self.run_git("update-ref", "refs/retained", commit_id)
        self.run_git("repack", "-a", "-d", "-q", "-n", "--window=0")
        self.run_git("prune", "--expire=now")

    def measure_object_bytes(self) -> int:
        """Return the disk space that the objects use."""
        lines = self.run_git("count-objects", "-v").decode().splitlines()
        return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("size"))
