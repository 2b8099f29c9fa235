"""Delete the artifact objects that no session references. No other code deletes one."""

import os
from pathlib import Path

import msgspec

from travis.actors.artifacts.naming import MANIFEST_SUFFIX
from travis.actors.artifacts.store import (
    ArtifactReference,
    get_artifacts_directory,
    get_object_sizes,
    lock_store,
    read_references,
)
from travis.actors.sessions.log import get_sessions_directory
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.paths import get_agent_directory


class StorageStatistics(msgspec.Struct, frozen=True, rename="camel"):
    objects: int
    bytes: int
    unused_objects: int
    unused_bytes: int


def scan_objects(remove_unused: bool) -> StorageStatistics:
    """Return the store's statistics. An unreadable manifest raises before any deletion."""
    root = get_artifacts_directory()
    with lock_store(root):
        referenced_digests = {reference.digest for reference in _list_live_references(strict=True)}
        sizes = get_object_sizes(root)
        unused = {path: size for path, size in sizes.items() if path.stem not in referenced_digests}
        if remove_unused:
            for path in (*unused, root / "usage", root / "incoming"):
                path.unlink(missing_ok=True)
    return StorageStatistics(len(sizes), sum(sizes.values()), len(unused), sum(unused.values()))


def find_artifact(artifact_id: str) -> ArtifactReference:
    """Return the artifact of any session whose id starts with `artifact_id`."""
    id_prefix = f"artifact-{artifact_id.removeprefix('artifact-')}"
    matches = {
        reference.id: reference
        for reference in _list_live_references(strict=False)
        if reference.id.startswith(id_prefix)
    }
    if len(matches) != 1:
        message = "Several artifacts start with" if matches else "No saved session has"
        raise TravisError(ErrorCode.NOT_FOUND, f"{message} {id_prefix}.")
    return matches.popitem()[1]


def _list_live_references(strict: bool) -> list[ArtifactReference]:
    live_references = []
    for manifest in _find_manifests():
        session_exists = manifest.with_name(manifest.name.removesuffix(MANIFEST_SUFFIX)).exists()
        live_references += [
            reference
            for reference in read_references(manifest, strict)
            if session_exists or reference.retained
        ]
    return live_references


def _find_manifests() -> set[Path]:
    def raise_unless_missing(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    manifest_paths = {link.readlink() for link in get_artifacts_directory().glob("manifests/*")}
    for sessions_directory in {get_sessions_directory(), get_agent_directory() / "sessions"}:
        for directory, _, names in os.walk(sessions_directory, onerror=raise_unless_missing):
            manifest_paths |= {
                Path(directory, name) for name in names if name.endswith(MANIFEST_SUFFIX)
            }
    return manifest_paths
