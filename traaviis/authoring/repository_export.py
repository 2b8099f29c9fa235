"""Export a repository's tracked files from its working tree or from a commit."""

import os
import shutil
import stat
from collections.abc import Callable
from pathlib import Path

from travis.git import (
    ChangeKind,
    GitError,
    Repository,
    discover_repository,
    find_commit,
    list_changes,
    run_git,
    split_nul_paths,
)
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage.file_trees import walk_files
from travis.traaviis.storage.snapshots import is_escaping_symlink, is_portable_path


def open_repository(directory: Path) -> Repository:
    """Return the repository that contains `directory`, or raise `REPOSITORY_MISSING`."""
    try:
        return discover_repository(directory)
    except GitError:
        message = f"{directory} is not in a git repository."
        raise Refusal(RefusalCode.REPOSITORY_MISSING, message) from None


def resolve_commit(repository: Path, revision: str) -> str | None:
    return find_commit(open_repository(repository), revision)


def copy_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target, follow_symlinks=False)


def export_tracked_files(
    repository: Path,
    commit: str | None,
    output_directory: Path,
    report_progress: Callable[[str], object],
) -> list[str]:
    """Copy `commit` (the working tree if None) to `output_directory`, and return the paths."""
    output_directory.mkdir()
    source = open_repository(repository)
    if commit is None:
        for path in set(split_nul_paths(run_git(source, "ls-files", "-z", "--recurse-submodules"))):
            if (repository / path).is_symlink() or (repository / path).is_file():
                copy_file(repository / path, output_directory / path)
    else:
        tree = run_git(source, "rev-parse", f"{commit}:./")
        index = output_directory.with_suffix(".index")
        export = Repository(output_directory, source.git_directory, output_directory)
        env = {"GIT_INDEX_FILE": str(index)}
        read_tree_args = ("read-tree", "--no-sparse-checkout", "--no-recurse-submodules", tree)
        run_git(export, *read_tree_args, env=env)
        run_git(export, "checkout-index", "--all", env=env)
        for entry in split_nul_paths(run_git(export, "ls-files", "--stage", "-z", env=env)):
            if entry.startswith("160000"):
                report_progress(f"Skipped the submodule {entry.partition('\t')[2]}.")
        index.unlink()
    entries = walk_files(output_directory)
    links = {
        p: os.readlink(output_directory / p) for p, s in entries.items() if stat.S_ISLNK(s.st_mode)
    }
    for path in list(entries):
        if not is_portable_path(path) or (path in links and is_escaping_symlink(path, links)):
            report_progress(
                f"Skipped {path}: its name is not portable, or it is a symlink out of the tree."
            )
            (output_directory / path).unlink()
            del entries[path]
    return list(entries)


def list_changed_files(
    repository: Repository, base_commit: str, commit: str
) -> dict[str, ChangeKind]:
    """Return the changes below `repository.cwd`, with paths relative to it."""
    return list_changes(repository, base_commit, commit, "--relative", "--ignore-submodules")
