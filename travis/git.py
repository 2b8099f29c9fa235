"""Run git on an explicitly named repository, without running its hooks.

Git's own search for a repository moves up the directory tree, so a command aimed at a removed
worktree would change the enclosing checkout. Only `discover_repository` uses that search.
"""

import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import IO, Literal, NamedTuple

from travis.error_codes import ErrorCode
from travis.errors import TravisError

SAFE_GIT_CONFIG = ("core.hooksPath=/dev/null", "core.fsmonitor=false")
SAFE_GIT_OPTIONS = tuple(arg for setting in SAFE_GIT_CONFIG for arg in ("-c", setting))
# For scratch repositories, whose results must not depend on the user's configuration.
NO_GIT_CONFIG_ENV = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
# For reading a repository whose configuration is untrusted: it could name a command as the
# transport from which a missing object is fetched.
NO_GIT_TRANSPORT_ENV = {"GIT_ALLOW_PROTOCOL": "", "GIT_NO_LAZY_FETCH": "1"}
# Set inside hooks and aliases, where they would redirect git to another repository.
GIT_LOCATION_VARIABLES = frozenset(
    f"GIT_{name}"
    for name in ("DIR", "WORK_TREE", "INDEX_FILE", "COMMON_DIR", "OBJECT_DIRECTORY", "PREFIX")
)
_FIXED_ENV = {"GIT_NO_REPLACE_OBJECTS": "1", "GIT_LITERAL_PATHSPECS": "1", "LC_ALL": "C"}

ChangeKind = Literal["added", "modified", "deleted"]
_CHANGE_KIND_BY_STATUS: dict[str, ChangeKind] = {"A": "added", "D": "deleted"}


# Takes (argv, additional environment variables, stdin).
type CommandRunner = Callable[
    [Sequence[str], Mapping[str, str], bytes], subprocess.CompletedProcess[bytes]
]


class GitError(TravisError):
    def __init__(self, message: str) -> None:
        super().__init__(ErrorCode.GIT_INSPECTION_FAILED, message)


class Repository(NamedTuple):
    """Where and how git runs."""

    cwd: Path
    git_directory: Path | None  # None only to discover or clone a repository
    work_tree: Path | None
    env: Mapping[str, str] | None = None  # replaces `os.environ`
    wrap_command: Callable[[Sequence[str]], Sequence[str]] | None = None  # adds a sandbox
    run_command: CommandRunner | None = None  # runs a command in a sandbox that is already open


class RepositoryFormat(NamedTuple):
    common_directory: Path
    object_format: str


# A path is the root directory of a checkout.
type RepositoryLike = Repository | Path | str


def as_repository(repository: RepositoryLike) -> Repository:
    if isinstance(repository, Repository):
        return repository
    root = Path(repository).absolute()
    return Repository(root, root / ".git", root)


def discover_repository(directory: Path) -> Repository:
    """Return the repository that contains `directory`, a path that the user chose."""
    directory = directory.resolve()
    search = Repository(directory, None, None)
    git_args = ("rev-parse", "--is-inside-work-tree", "--show-toplevel", "--absolute-git-dir")
    try:
        is_inside_work_tree, *paths = run_git(search, *git_args).split("\n/")
    except GitError as error:
        if "work tree" not in str(error):
            raise
        return Repository(directory, Path(run_git(search, "rev-parse", git_args[-1])), None)
    work_tree, git_directory = (Path("/", path) for path in paths)
    return Repository(
        directory, git_directory, work_tree if is_inside_work_tree == "true" else None
    )


def build_git_environment(repository: Repository) -> dict[str, str]:
    """Return the variables that a git command in `repository` needs beside the inherited ones."""
    locations = {"GIT_DIR": repository.git_directory, "GIT_WORK_TREE": repository.work_tree}
    return _FIXED_ENV | {name: str(path) for name, path in locations.items() if path}


def get_inherited_environment(repository: Repository) -> dict[str, str]:
    """Return the environment of `repository`, without the variables that would redirect git."""
    env = os.environ if repository.env is None else repository.env
    return {name: value for name, value in env.items() if name not in GIT_LOCATION_VARIABLES}


def run_git_bytes(
    repository: RepositoryLike,
    *args: str,
    stdin: bytes | IO[bytes] = b"",
    env: Mapping[str, str] | None = None,
    output_file: IO[bytes] | None = None,
) -> bytes:
    """Run `git *args` with the extra variables `env`. Return its stdout, or raise `GitError`.

    For data that may not fit in memory, `stdin` can be a file, and `output_file` takes stdout.
    """
    repository = as_repository(repository)
    variables = {**build_git_environment(repository), **(env or {})}
    argv = ["git", "-C", str(repository.cwd), *SAFE_GIT_OPTIONS, *args]
    if repository.run_command and isinstance(stdin, bytes) and output_file is None:
        completed_process = repository.run_command(argv, variables, stdin)
    else:
        try:
            completed_process = subprocess.run(
                repository.wrap_command(argv) if repository.wrap_command else argv,
                input=stdin if isinstance(stdin, bytes) else None,
                stdin=None if isinstance(stdin, bytes) else stdin,
                stdout=output_file or subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=get_inherited_environment(repository) | variables,
            )
        except FileNotFoundError:
            raise TravisError(
                ErrorCode.GIT_UNAVAILABLE, "git is not installed, or not on PATH."
            ) from None
    if completed_process.returncode:
        subcommand = next(arg for arg in args if arg != "-c" and "=" not in arg)
        stderr = completed_process.stderr.decode(errors="replace").strip()
        raise GitError(f"git {subcommand} failed: {stderr}")
    return completed_process.stdout or b""


def run_git(
    repository: RepositoryLike, *args: str, stdin: bytes = b"", env: Mapping[str, str] | None = None
) -> str:
    """Like `run_git_bytes`, but return text without the final newline."""
    return os.fsdecode(run_git_bytes(repository, *args, stdin=stdin, env=env)).removesuffix("\n")


def try_run_git(
    repository: RepositoryLike, *args: str, stdin: bytes = b"", env: Mapping[str, str] | None = None
) -> str | None:
    """Like `run_git`, but return None if git fails, as a query does to answer "no"."""
    try:
        return run_git(repository, *args, stdin=stdin, env=env)
    except GitError:
        return None


def split_nul_paths(output: str) -> list[str]:
    """Return the fields in the `output` of a command that was given `-z`."""
    return output.split("\0")[:-1]


def join_nul_paths(paths: Sequence[str]) -> bytes:
    """Return `paths` as the stdin of a command that is given `-z`."""
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


def get_repository_format(repository: RepositoryLike) -> RepositoryFormat:
    """Return what is fixed when `repository` is created. Git is asked once in each process."""
    repository = as_repository(repository)
    if repository.git_directory and repository.git_directory.is_dir():
        inode = repository.git_directory.stat().st_ino
        return _query_format_once(repository.git_directory, inode)
    return _query_format(repository)  # a `.git` file may be rewritten at any time


@lru_cache(maxsize=64)
def _query_format_once(git_directory: Path, _inode: int) -> RepositoryFormat:
    return _query_format(Repository(git_directory, git_directory, None))


def _query_format(repository: Repository) -> RepositoryFormat:
    git_args = ("rev-parse", "--show-object-format", "--path-format=absolute", "--git-common-dir")
    object_format, _, common_directory = run_git(repository, *git_args).partition("\n")
    return RepositoryFormat(Path(common_directory), object_format)


def get_git_common_directory(repository: RepositoryLike) -> Path:
    return get_repository_format(repository).common_directory


def list_checkout_paths(repository: RepositoryLike) -> list[str]:
    lines = run_git(repository, "worktree", "list", "--porcelain").split("\n")
    return [line.removeprefix("worktree ") for line in lines if line.startswith("worktree ")]


def find_commit(repository: RepositoryLike, revision: str) -> str | None:
    """Return the id of the commit that `revision` names, or None."""
    git_args = ("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    return try_run_git(repository, *git_args)


def list_changes(
    repository: RepositoryLike, old_revision: str, new_revision: str, *diff_options: str
) -> dict[str, ChangeKind]:
    """Return each path that differs between the two revisions, with the kind of change."""
    git_args = ("diff-tree", "-r", "-z", "--name-status", "--no-renames", *diff_options)
    fields = split_nul_paths(run_git(repository, *git_args, old_revision, new_revision))
    return {
        path: _CHANGE_KIND_BY_STATUS.get(status, "modified")
        for status, path in zip(fields[::2], fields[1::2], strict=True)
    }
