"""Move commits between repositories on different machines, as git bundles."""

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import IO

from travis.git import GitError, run_git, run_git_bytes
from travis.workers.git.commits import PRIVATE_REF_PREFIX

# The sender drops its copy once the receiver has acknowledged it, so it must survive a power cut.
_FSYNC_OPTIONS = ("-c", "core.fsync=objects,reference")


def _join_lines(lines: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{line}\n" for line in lines))


def find_missing_objects(repository: Path, revisions: Iterable[str]) -> list[str]:
    """Return those of `revisions`, which are ids or refs, that `repository` cannot resolve."""
    output = run_git(repository, "cat-file", "--batch-check", stdin=_join_lines(revisions))
    return [line.split(" ")[0] for line in output.split("\n") if line.endswith(" missing")]


def update_refs(repository: Path, refs: Mapping[str, str]) -> None:
    if refs:
        commands = _join_lines(f"update {name} {object_id}" for name, object_id in refs.items())
        run_git(repository, *_FSYNC_OPTIONS, "update-ref", "--stdin", stdin=commands)


def delete_refs(repository: Path, names: Collection[str]) -> None:
    if names:
        commands = _join_lines(f"delete {name}" for name in names)
        run_git(repository, "update-ref", "--stdin", stdin=commands)


def write_bundle(
    repository: Path, object_ids: Collection[str], shared_commits: Iterable[str], file: IO[bytes]
) -> None:
    """Write the history of `object_ids`, without that of `shared_commits`, to `file`.

    Nothing is written if there is no such object. `repository` need not have `shared_commits`.
    """
    # A bundle can only be made of refs.
    prefix = f"{PRIVATE_REF_PREFIX}bundle-{os.urandom(6).hex()}-"
    refs = {prefix + object_id: object_id for object_id in object_ids}
    revisions = _join_lines([*refs, *(f"^{commit}" for commit in shared_commits)])
    revision_options = ("--ignore-missing", "--stdin")
    update_refs(repository, refs)
    try:
        bundle_args = ("bundle", "create", "--quiet", "-", *revision_options)
        run_git_bytes(repository, *bundle_args, stdin=revisions, output_file=file)
    except GitError:
        # Git also fails for an empty bundle.
        if run_git(repository, "rev-list", "-1", *revision_options, stdin=revisions):
            raise
        file.truncate(0)
    finally:
        delete_refs(repository, refs)
    file.seek(0)


def unpack_bundle(repository: Path, bundle: bytes) -> None:
    """Validate the objects of a worker's `bundle`, and add them to the user's `repository`.

    `git bundle unbundle` would validate nothing, and would leave a pack for each checkpoint.
    """
    _, _, pack = bundle.partition(b"\n\n")
    run_git(repository, *_FSYNC_OPTIONS, "unpack-objects", "-q", "--strict", stdin=pack)
