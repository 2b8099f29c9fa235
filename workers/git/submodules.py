"""Populate the submodules of a checkout, and keep git out of the ones that a worker controls.

`git status` runs inside each nested repository that the index lists, with that repository's
configuration, and such configuration can name a program to run.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from travis.git import (
    Repository,
    RepositoryLike,
    as_repository,
    join_nul_paths,
    run_git,
    run_git_bytes,
    split_nul_paths,
    try_run_git,
)

_GITLINK_ENTRY = re.compile(rb"(?:^|\0)160000 \w+ \d\t([^\0]+)")
# Commits other than those it was cloned with.
_LOCAL_COMMIT_ARGS = ("rev-list", "-1", "--all", "--not", "--remotes", "--tags")


def add_submodules(source_directory: Path, checkout: RepositoryLike) -> None:
    """Clone the submodules that `source_directory` has populated from there, with no network."""
    checkout_directory = as_repository(checkout).cwd
    if not (checkout_directory / ".gitmodules").is_file():
        return
    git_args = ("config", "-z", "--file", ".gitmodules", "--get-regexp", r"^submodule\..*\.path$")
    for setting in split_nul_paths(try_run_git(checkout, *git_args) or ""):
        path_key, _, path = setting.partition("\n")
        source = source_directory / path
        if (source / ".git").exists() and source.resolve().is_relative_to(source_directory):
            url_setting = f"{path_key.removesuffix('path')}url={source}"
            config_args = ("-c", "protocol.file.allow=always", "-c", url_setting)
            update_args = ("submodule", "--quiet", "update", "--checkout", "--", path)
            run_git(checkout, *config_args, *update_args)
            add_submodules(source, checkout_directory / path)


def list_gitlinks(repository: Repository) -> list[str]:
    """Return the paths that the index lists as submodules."""
    entries = run_git_bytes(repository, "ls-files", "--stage", "-z")
    return list(map(os.fsdecode, _GITLINK_ENTRY.findall(entries)))


def iter_trusted_submodules(repository: Repository) -> Iterator[Repository]:
    """Yield, recursively, the submodules that are stored in the git directory of `repository`."""
    assert repository.git_directory
    if not (repository.git_directory / "modules").is_dir():
        return
    for path in list_gitlinks(repository):
        directory = repository.cwd / path
        git_directory = read_gitfile(directory)
        if git_directory and git_directory.is_relative_to(repository.git_directory / "modules"):
            submodule = Repository(directory, git_directory, directory)
            yield submodule
            yield from iter_trusted_submodules(submodule)


def read_gitfile(directory: Path) -> Path | None:
    """Return the git directory that the `.git` file in `directory` points to."""
    gitfile = directory / ".git"
    if gitfile.is_symlink() or not gitfile.is_file():
        return None
    match = re.fullmatch(rb"gitdir: ([^\0]+?)\n?", gitfile.read_bytes())
    return (directory / os.fsdecode(match[1])).resolve() if match else None


def ignore_untrusted_gitlinks(repository: Repository, trusted: list[Repository]) -> None:
    """Set `assume-unchanged` on each submodule of `repository` that is not in `trusted`."""
    trusted_directories = {submodule.cwd for submodule in trusted}
    paths = [p for p in list_gitlinks(repository) if repository.cwd / p not in trusted_directories]
    if paths:
        git_args = ("update-index", "--assume-unchanged", "-z", "--stdin")
        run_git(repository, *git_args, stdin=join_nul_paths(paths))


def describe_unsaved_submodule_work(worktree: Repository) -> str | None:
    """Return what would be lost from the submodules of `worktree` if it were removed."""
    trusted = list(iter_trusted_submodules(worktree))
    trusted_directories = {submodule.cwd for submodule in trusted}
    for parent in (worktree, *trusted):
        for path in list_gitlinks(parent):
            directory = parent.cwd / path
            if directory not in trusted_directories and os.path.lexists(directory / ".git"):
                return f"it has a nested repository, {path}"
    for submodule in trusted:
        if run_git(submodule, "status", "--porcelain"):
            return "a submodule has uncommitted changes"
        cloned_commit = run_git(submodule, "rev-list", "--walk-reflogs", "HEAD").split()[-1:]
        if run_git(submodule, *_LOCAL_COMMIT_ARGS, *cloned_commit):
            return "a submodule has commits that exist nowhere else"
    return None
