"""Repositories that share the user's objects, but none of the user's hooks or settings."""

import marshal
import os
import shutil
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from travis.files import remove_tree, write_atomically
from travis.git import (
    NO_GIT_CONFIG_ENV,
    NO_GIT_TRANSPORT_ENV,
    GitError,
    Repository,
    RepositoryLike,
    as_repository,
    get_repository_format,
    run_git,
)
from travis.workers.git.blob_reader import BlobReader
from travis.workers.git.checkout_content import prepare_partial_checkout
from travis.workers.git.commits import list_refs
from travis.workers.git.config import read_config_entries
from travis.workers.git.directory_listings import (
    Listing,
    Listings,
    get_attribute_file_times,
    list_directories,
    remove_unlisted_entries,
)
lazy from travis.traaviis.verification.shell_parser import FileReader

# HEAD names this branch until the first checkout, so it resolves to none of the user's commits.
_UNBORN_BRANCH = "travis234-unborn"


def init_shared_repository(
    source: RepositoryLike, target: Repository, refs: Mapping[str, str], branch: str = "main"
) -> Path:
    """Create `target` with `refs`, reading the objects of `source` in place.

    Return the common git directory of `source`.
    """
    assert target.git_directory
    common_directory, object_format = get_repository_format(source)
    init_args = ("--quiet", "--template=", f"--object-format={object_format}")
    env = NO_GIT_CONFIG_ENV | {"GIT_DEFAULT_REF_FORMAT": "files"}
    run_git(target, "init", *init_args, f"--initial-branch={branch}", env=env)
    write_alternates(target.git_directory, common_directory)
    if (common_directory / "shallow").exists():
        shutil.copy(common_directory / "shallow", target.git_directory)
    # One file, where `git update-ref` would write one for each of thousands of tags.
    packed_refs = "".join(f"{object_id} {name}\n" for name, object_id in refs.items())
    (target.git_directory / "packed-refs").write_bytes(os.fsencode(packed_refs))
    return common_directory


def write_alternates(git_directory: Path, source_common_directory: Path) -> None:
    """Make the repository in `git_directory` read the objects of another."""
    info_directory = git_directory.resolve() / "objects" / "info"
    if info_directory.resolve() != info_directory:
        raise GitError(f"{info_directory} leads out of its repository through a symbolic link.")
    info_directory.mkdir(parents=True, exist_ok=True)
    alternates = bytes(source_common_directory / "objects") + b"\n"
    write_atomically(info_directory / "alternates", alternates)


def make_file_reader(repository: RepositoryLike, commit: str) -> FileReader:
    """Return a function that returns the content of a path in `commit`, or None."""
    return cache(BlobReader(repository, commit).read_file)


class ScratchClone:
    """A checkout of `repository` in `directory`, for checks and merges.

    Its git directory is always new. The files of an earlier `check_out_clean` in `directory` are
    reused, which in a large project is much faster than writing them all.
    """

    def __init__(self, repository: str, directory: Path) -> None:
        self.directory = directory
        self._source = repository
        self._attribute_directories = {""}
        self.user_config = read_config_entries(repository)
        remove_untracked_files(directory)
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A check may name a branch, and a build may take its version from `git describe`.
        refs = list_refs(repository, "refs/heads", "refs/remotes", "refs/tags")
        init_shared_repository(repository, as_repository(directory), refs, _UNBORN_BRANCH)

    def run_git(self, *args: str, stdin: bytes = b"", env: Mapping[str, str] | None = None) -> str:
        isolation_env = NO_GIT_CONFIG_ENV | NO_GIT_TRANSPORT_ENV
        return run_git(self.directory, *args, stdin=stdin, env={**isolation_env, **(env or {})})

    def check_out(self, commit: str) -> None:
        prepare_partial_checkout(self._source, self.user_config, self.directory, commit)
        self.run_git(
            "-c", "checkout.workers=0", "checkout", "--quiet", "--force", "--detach", commit
        )

    def check_out_clean(self, commit: str) -> None:
        """Leave exactly the files of `commit`, whatever an earlier use of the directory left.

        The saved index is from before any check ran, and is out of a sandboxed check's reach. It
        has each file's inode and ctime, which a check cannot restore, so git finds every edit.
        """
        index_path = self.directory / ".git" / "index"
        saved_index_path, listings_path = _get_saved_paths(self.directory)
        if old_listings := _load_listings(self.directory):
            listings_path.unlink()  # so that an interrupted checkout is not reused
            saved_index_path.replace(index_path)
        self.check_out(commit)
        listings = list_directories(self.directory, old_listings)
        if old_listings and get_attribute_file_times(old_listings) != get_attribute_file_times(
            listings
        ):
            # Git does not convert an unchanged file again when its attributes change.
            for path in self.directory.iterdir():
                remove_tree(index_path if path.name == ".git" else path)
            self.check_out(commit)
            listings = list_directories(self.directory, {})
        self._attribute_directories.update(get_attribute_file_times(listings))
        shutil.copy2(index_path, saved_index_path)
        listings_path.write_bytes(marshal.dumps({p: tuple(v) for p, v in listings.items()}))

    def has_filter_attributes(self) -> bool:
        """Return whether a .gitattributes file of the last `check_out_clean` names a filter."""
        paths = (self.directory / name / ".gitattributes" for name in self._attribute_directories)
        return any(p.is_file(follow_symlinks=False) and b"filter=" in p.read_bytes() for p in paths)

    def make_file_reader(self, commit: str) -> FileReader:
        # From the source, since a check may have changed this clone's configuration.
        return make_file_reader(self._source, commit)


def _get_saved_paths(directory: Path) -> tuple[Path, Path]:
    """Return the paths of the index and of the listings that `check_out_clean` saves."""
    return Path(f"{directory}.index"), Path(f"{directory}.listings")


def _load_listings(directory: Path) -> Listings:
    try:
        # Unlike msgspec, `marshal` accepts names that are not valid UTF-8.
        fields_by_path = marshal.loads(_get_saved_paths(directory)[1].read_bytes())
    except FileNotFoundError, EOFError:  # the second follows an interrupted write
        return {}
    return {path: Listing(*fields) for path, fields in fields_by_path.items()}


def remove_untracked_files(directory: Path) -> None:
    """Remove all from `directory` but the paths that its last `check_out_clean` wrote."""
    listings = _load_listings(directory)
    if listings and directory.is_dir() and not directory.is_symlink():
        remove_unlisted_entries(directory, listings)
    else:
        remove_tree(_get_saved_paths(directory)[1])
        remove_tree(directory)
