"""Record the files of a checkout as a tree, leaving its index and refs unchanged."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from travis.git import (
    NO_GIT_TRANSPORT_ENV,
    Repository,
    RepositoryLike,
    join_nul_paths,
    list_changes,
    run_git,
    split_nul_paths,
    try_run_git,
)
from travis.workers.git.commits import restore_paths
from travis.workers.git.generated_paths import (
    FIXTURE_PATTERNS,
    GENERATED_PATTERNS,
    GeneratedPaths,
    find_generated_paths,
    is_under,
)

_DOTENV_NAME = ".env"
# What a snapshot leaves out unless it is staged, in the syntax of .gitignore.
EXCLUDED_PATTERNS = (*GENERATED_PATTERNS, *(f"!{p}" for p in FIXTURE_PATTERNS), _DOTENV_NAME)
# An `--exclude` that negates would override the project's ignore rules, so `find_generated_paths`
# decides on `node_modules`.
_EXCLUDE_ARGS = tuple(f"--exclude={p}" for p in GENERATED_PATTERNS if p != "node_modules")
_MAX_LOOSE_OBJECTS = 100
# Git streams each "big" file into one pack, which is much faster than creating a file for each.
_SINGLE_PACK_ARGS = ("-c", "core.bigFileThreshold=1")
_READ_ONLY_ENV = {"GIT_OPTIONAL_LOCKS": "0"}


class Snapshot(NamedTuple):
    tree: str
    omitted_paths: GeneratedPaths


def partition_untracked_paths(repository: RepositoryLike) -> tuple[list[str], GeneratedPaths]:
    """Return (the untracked paths that are neither ignored nor generated, the generated ones).

    A nested repository is one entry that ends in `/`.
    """
    git_args = ("ls-files", "-z", "--others", "--exclude-standard", *_EXCLUDE_ARGS)
    paths = split_nul_paths(run_git(repository, *git_args))
    certain, probable = find_generated_paths(repository, "HEAD", paths)
    paths = [path for path in paths if not is_under(path, certain)]
    source_paths = [path for path in paths if not is_under(path, probable)]
    if probable and (staged_paths := run_git(repository, "ls-files", "-z", "--", *probable)):
        # A directory with a staged file holds source, so each of its other files is named.
        staged_roots = {root for root in probable if f"\0{root}/" in f"\0{staged_paths}"}
        probable = (probable - staged_roots).union(p for p in paths if is_under(p, staged_roots))
    return source_paths, GeneratedPaths(certain, probable)


def is_committable(untracked_path: str) -> bool:
    """Return False for a dotenv file, which holds secrets, and for a nested repository."""
    return not untracked_path.endswith("/") and _DOTENV_NAME not in untracked_path.split("/")


def list_new_paths(repository: RepositoryLike) -> list[str]:
    """Return the untracked paths that a snapshot includes."""
    return list(filter(is_committable, partition_untracked_paths(repository)[0]))


def list_edited_paths(repository: RepositoryLike) -> list[str]:
    """Return the tracked paths that differ from HEAD."""
    git_args = ("status", "--porcelain", "-z", "--no-renames", "-uno", "--ignore-submodules=none")
    entries = split_nul_paths(run_git(repository, *git_args, env=_READ_ONLY_ENV))
    return [entry[3:] for entry in entries]


def list_uncommitted_paths(repository: RepositoryLike) -> list[str]:
    """Return the paths that differ from HEAD."""
    return list_edited_paths(repository) + list_new_paths(repository)


def list_paths_changed_since(repository: RepositoryLike, commit: str) -> list[str]:
    """Return the paths whose file differs from `commit`."""
    git_args = ("diff", "--name-only", "--no-renames", "--no-ext-diff", "-z", commit)
    changed_paths = split_nul_paths(run_git(repository, *git_args, env=_READ_ONLY_ENV))
    return changed_paths + list_new_paths(repository)


def get_marker_path(repository: Repository, name: str) -> Path:
    """Return the path of a file that records a finished step, and is removed with the worktree."""
    assert repository.git_directory
    return repository.git_directory / f"travis234-{name}"


def write_working_tree(repository: Repository, setup_marker: Path | None = None) -> str:
    """Return the id of the tree that `write_snapshot` writes."""
    return write_snapshot(repository, setup_marker).tree


def write_snapshot(
    repository: Repository,
    setup_marker: Path | None = None,
    should_include: Callable[[str], bool] = is_committable,
) -> Snapshot:
    """Write the tracked files of `repository`, and untracked ones by `should_include`, as a tree.

    `setup_marker` holds the trees before and after the set-up command. What that command changed
    is left out, unless it has been changed again since.
    """
    untracked_paths, omitted_paths = partition_untracked_paths(repository)
    with copy_index(repository) as env:
        # Without --sparse, an edit outside the sparse-checkout patterns would be dropped.
        run_git(repository, "add", "--update", "--sparse", env=env)
        if new_paths := list(filter(should_include, untracked_paths)):
            config_args = _SINGLE_PACK_ARGS if _is_bulk_addition(repository, new_paths) else ()
            add_args = (*config_args, "update-index", "--add", "-z", "--stdin")
            run_git(repository, *add_args, stdin=join_nul_paths(new_paths), env=env)
        tree = run_git(repository, "write-tree", env=env)
        if not (setup_trees := _read_setup_trees(setup_marker)):
            return Snapshot(tree, omitted_paths)
        tree_before_setup, tree_after_setup = setup_trees
        setup_paths = list_changes(repository, tree_before_setup, tree_after_setup).keys()
        setup_only_paths = setup_paths - list_changes(repository, tree_after_setup, tree)
        restore_paths(repository, tree_before_setup, setup_only_paths, "--staged", env=env)
        return Snapshot(run_git(repository, "write-tree", env=env), omitted_paths)


def _is_bulk_addition(repository: Repository, paths: list[str]) -> bool:
    """Return whether `paths` are many and, judged by one of them, are not yet stored.

    For a pack, git compresses a file before it finds that an earlier snapshot has stored it.
    """
    if len(paths) <= _MAX_LOOSE_OBJECTS:
        return False
    object_id = try_run_git(repository, "hash-object", "--", paths[len(paths) // 2])
    return (
        try_run_git(repository, "cat-file", "-e", str(object_id), env=NO_GIT_TRANSPORT_ENV) is None
    )


def reset_index(repository: Repository, commit: str, env: Mapping[str, str] | None = None) -> None:
    """Make the index match `commit`. Unlike `git reset`, this reads no file and runs no filter."""
    run_git(repository, "read-tree", "--reset", "-i", "--no-sparse-checkout", commit, env=env)


def copy_sparse_flags(source: Repository, target: Repository) -> None:
    """Set `skip-worktree` in `target` on the absent files that have it in `source`.

    The two share their files, and `target` would otherwise show these as deleted.
    """
    if absent_paths := split_nul_paths(run_git(target, "ls-files", "-z", "--deleted")):
        entries = set(split_nul_paths(run_git(source, "ls-files", "-z", "-t")))
        paths = join_nul_paths([path for path in absent_paths if f"S {path}" in entries])
        run_git(target, "update-index", "--skip-worktree", "-z", "--stdin", stdin=paths)


@contextmanager
def copy_index(repository: Repository) -> Iterator[dict[str, str]]:
    """Yield the environment variables that make git use a temporary copy of the index.

    The copy is in the git directory, where a sandboxed git finds it. A worker can create symbolic
    links there, so neither file is opened through one.
    """
    assert repository.git_directory
    copy_path = repository.git_directory / f"travis234-index-{os.urandom(6).hex()}"
    try:
        with suppress(FileNotFoundError):
            descriptor = os.open(repository.git_directory / "index", os.O_RDONLY | os.O_NOFOLLOW)
            with open(descriptor, "rb") as index, copy_path.open("xb") as copy:
                shutil.copyfileobj(index, copy)
                copy.flush()
                # Git compares this time with each file's, to detect a change in the same instant.
                modified_ns = os.fstat(descriptor).st_mtime_ns
                os.utime(copy.fileno(), ns=(modified_ns, modified_ns))
        yield {"GIT_INDEX_FILE": str(copy_path)}
    finally:
        copy_path.unlink(missing_ok=True)


def _read_setup_trees(setup_marker: Path | None) -> list[str]:
    if setup_marker is None or not setup_marker.exists():
        return []
    return re.findall(r"[0-9a-f]{40,}", setup_marker.read_text())
