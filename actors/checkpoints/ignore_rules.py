"""Read the user's ignore rules and tracked paths, without loading the repository's settings."""

import os
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from travis.actors.checkpoints.repository import PrivateRepository
from travis.actors.checkpoints.worktree import TEMP_FILE_NAME
from travis.git import GitError

_DEFAULT_PATTERNS = b"node_modules/\n.venv/\n__pycache__/\n" + TEMP_FILE_NAME


class IgnoreRules:
    """The rules that apply in addition to the workspace's `.gitignore` files."""

    def __init__(self, repository: PrivateRepository) -> None:
        self._repository = repository

    def update_exclude_file(self) -> bool:
        """Copy the rules to the private repository. Return whether they have changed."""
        patterns = b"\n".join(
            [
                _DEFAULT_PATTERNS,
                _read_file(self._global_exclude_path) if self._global_exclude_path else b"",
                _read_file(self.find_user_common_directory() / "info" / "exclude"),
            ]
        )
        exclude_path = self._repository.git_directory / "info" / "exclude"
        if _read_file(exclude_path) == patterns:
            return False
        exclude_path.write_bytes(patterns)
        return True

    def find_user_common_directory(self) -> Path:
        """Return the directory with the user's objects, which all their worktrees share."""
        user_git_directory = self._find_user_git_directory()
        return user_git_directory / _read_path(user_git_directory / "commondir")

    def get_user_index_time_ns(self) -> int:
        """Return the modification time of the user's index, or 0 if there is none."""
        with suppress(OSError):
            return (self._find_user_git_directory() / "index").stat().st_mtime_ns
        return 0

    def find_tracked_files(self, paths: Iterable[bytes]) -> set[bytes]:
        """Return the files in the user's index that equal one of `paths` or are below one."""
        index_path = self._find_user_git_directory() / "index"
        if not index_path.is_file():
            return set()
        try:
            output = self._repository.run_git(
                "ls-files", "-z", "--sparse", env={"GIT_INDEX_FILE": str(index_path)}
            )
        except GitError:  # a split or SHA-256 index is readable only with its own repository
            return set()
        tracked_paths, matches = output.split(b"\0")[:-1], set()
        for path in paths:
            for lower, upper in ((path, path + b"\0"), (path + b"/", path + b"0")):
                start = bisect_left(tracked_paths, lower)
                matches.update(tracked_paths[start : bisect_left(tracked_paths, upper)])
        return {path for path in matches if not path.endswith(b"/")}

    @cached_property
    def _global_exclude_path(self) -> Path | None:
        """`core.excludesFile` of the user's global configuration. git reads the default itself."""
        config_home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        config_paths = [Path.home() / ".gitconfig", config_home / "git" / "config"]
        if override_path := os.environ.get("GIT_CONFIG_GLOBAL"):
            config_paths = [Path(override_path)]
        for config_path in filter(os.path.isfile, config_paths):
            with suppress(GitError):  # git exits with 1 if the key is not set
                output = self._repository.run_git(
                    "config", f"--file={config_path}", "--includes", "--path", "core.excludesFile"
                )
                return self._repository.work_tree / os.fsdecode(output.removesuffix(b"\n"))
        return None

    def _find_user_git_directory(self) -> Path:
        """In a linked worktree or a submodule, `.git` is a file that names the directory."""
        work_tree = self._repository.work_tree
        return work_tree / (_read_path(work_tree / ".git").removeprefix("gitdir: ") or ".git")


def _read_file(path: Path) -> bytes:
    """Return the content of `path`, or nothing if it is not a readable regular file."""
    with suppress(OSError):
        if path.is_file():
            return path.read_bytes()
    return b""


def _read_path(path: Path) -> str:
    return os.fsdecode(_read_file(path)).strip().replace("\0", "")
