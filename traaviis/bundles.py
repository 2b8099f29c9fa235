"""Build and verify the bundle manifest, which lists the hash and mode of each package file."""

import os
import re
import stat
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from travis.traaviis.admission import ENVIRONMENT_FILE
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage.archives import (
    extract_archive,
    write_directory_tar,
    write_directory_zip,
)
from travis.traaviis.storage.canonical_json import Document, get_object_list, read_document
from travis.traaviis.storage.content_ids import add_content_id, has_valid_content_id
from travis.traaviis.storage.file_hashing import hash_chunks, hash_file
from travis.traaviis.storage.file_trees import FileTree, PackageMember, get_portable_mode
from travis.traaviis.storage.safe_paths import normalize_safe_path
from travis.traaviis.storage.temp_directories import create_scratch_directory
from travis.traaviis.substrates import get_substrate
lazy from travis.traaviis.storage.archives import extract_to_temporary_directory

BUNDLE_MANIFEST_FILE = "TRAAVIIS_BUNDLE.json"
_VERSION = "traaviis.bundle.v1"
_MALFORMED = RefusalCode.BUNDLE_MALFORMED


def build_manifest(env_id: str, members: Mapping[str, PackageMember]) -> Document:
    entries = [
        {"path": path, "sha256": m.sha256 or hash_chunks(m.stream()).raw, "mode": m.mode}
        for path, m in sorted(members.items())
    ]
    _check_entries(entries)
    return add_content_id(
        "bundle", {"bundle_version": _VERSION, "env_id": env_id, "members": entries}
    )


def open_package_directory(package: Path) -> AbstractContextManager[Path]:
    """Return a context manager for `package`, extracting it first if it is an archive."""
    if package.is_dir():
        return nullcontext(package)
    return extract_to_temporary_directory(package)


def read_manifest(package_directory: Path) -> Document:
    if not os.path.lexists(package_directory / BUNDLE_MANIFEST_FILE):
        raise Refusal(
            RefusalCode.BUNDLE_MISSING,
            f"There is no {BUNDLE_MANIFEST_FILE} in {package_directory}. Run trvs pack.",
        )
    manifest = read_document(package_directory, BUNDLE_MANIFEST_FILE, _MALFORMED)
    if unknown_keys := sorted(
        manifest.keys() - {"bundle_version", "env_id", "members", "bundle_id"}
    ):
        raise Refusal(_MALFORMED, "The manifest has unknown keys.", keys=unknown_keys)
    if manifest.get("bundle_version") != _VERSION:
        raise Refusal(RefusalCode.BUNDLE_VERSION, f'"bundle_version" must be "{_VERSION}".')
    if not str(manifest.get("env_id")).startswith("env-"):
        raise Refusal(RefusalCode.BUNDLE_ENV_ID, "The manifest has no valid env_id.")
    if not isinstance(manifest.get("members"), list):
        raise Refusal(_MALFORMED, 'The manifest needs a list of "members".')
    _check_entries(get_object_list(manifest, "members", _MALFORMED))
    if not has_valid_content_id("bundle", manifest):
        raise Refusal(RefusalCode.BUNDLE_ID_MISMATCH, "The manifest was changed after packing.")
    return manifest


def _check_entries(entries: list[Document]) -> None:
    paths: dict[str, None] = {}
    is_digest = re.compile("[0-9a-f]{64}").fullmatch
    for entry in entries:
        if entry.keys() != {"path", "sha256", "mode"} or not is_digest(str(entry["sha256"])):
            raise Refusal(_MALFORMED, "Each member needs a path, a SHA-256 and a mode.")
        path = entry["path"]
        if path is None or normalize_safe_path(path) != path:
            raise Refusal(RefusalCode.BUNDLE_PATH_UNSAFE, f"{path!r} is not a plain relative path.")
        if path == BUNDLE_MANIFEST_FILE:
            raise Refusal(RefusalCode.BUNDLE_SELF_MEMBER, "The manifest lists itself.")
        if path in paths:
            raise Refusal(RefusalCode.BUNDLE_DUPLICATE_MEMBER, f"{path} is listed twice.")
        if entry["mode"] not in ("0644", "0755"):
            raise Refusal(RefusalCode.BUNDLE_MODE, f"The mode of {path} must be 0644 or 0755.")
        paths[path] = None
    if list(paths) != sorted(paths):
        raise Refusal(RefusalCode.BUNDLE_NONCANONICAL, "The members are not sorted by path.")


def verify_bundle(package_directory: Path, package_only: bool = False) -> Document:
    """Verify the package against its manifest and, unless `package_only`, recompute its ids."""
    manifest = read_manifest(package_directory)
    tree = FileTree(package_directory)
    _check_members(tree, {entry["path"]: entry for entry in manifest["members"]})
    report = {
        **{key: manifest[key] for key in ("bundle_id", "bundle_version", "env_id")},
        "bundle_manifest": BUNDLE_MANIFEST_FILE,
        "members": len(manifest["members"]),
        "closed": True,
        "directory": str(package_directory.absolute()),
        "environment_verified": not package_only,
    }
    if package_only:
        return report
    if ENVIRONMENT_FILE not in tree.entries:
        raise Refusal(RefusalCode.BUNDLE_NO_ENVIRONMENT, f"The package has no {ENVIRONMENT_FILE}.")
    substrate = get_substrate(
        read_document(package_directory, ENVIRONMENT_FILE, RefusalCode.REOPEN_MANIFEST)
    )
    environment, tasks, rewards = substrate.reopen_package(tree)
    if environment["env_id"] != manifest["env_id"]:
        raise Refusal(
            RefusalCode.BUNDLE_ENV_MISMATCH, "The manifest's env_id differs from the package's."
        )
    return report | {
        "substrate_profile": substrate.profile,
        "subject": {substrate.id_field: environment["subject"][substrate.id_field]},
        "tasks": list(tasks),
        "rewards": list(rewards),
        "distribution": environment.get("distribution"),
    }


def _check_members(tree: FileTree, manifest_entries: Mapping[str, Document]) -> None:
    if irregular_paths := [
        path for path, stat_result in tree.entries.items() if not stat.S_ISREG(stat_result.st_mode)
    ]:
        raise Refusal(
            RefusalCode.BUNDLE_SYMLINK,
            "A package must not contain symlinks or special files.",
            paths=irregular_paths,
        )
    if missing_paths := sorted(manifest_entries.keys() - tree.entries.keys()):
        raise Refusal(
            RefusalCode.BUNDLE_MEMBER_MISSING,
            "Files in the manifest are missing.",
            missing=missing_paths,
        )
    if extra_paths := sorted(
        tree.entries.keys() - manifest_entries.keys() - {BUNDLE_MANIFEST_FILE}
    ):
        raise Refusal(
            RefusalCode.BUNDLE_MEMBER_EXTRA,
            "The package has files that are not in the manifest.",
            extra=extra_paths,
        )
    for path, entry in manifest_entries.items():
        if tree.get_hashes(path).raw != entry["sha256"]:
            raise Refusal(RefusalCode.BUNDLE_MEMBER_HASH, f"{path} was changed after packing.")
        if get_portable_mode(tree.entries[path]) != entry["mode"]:
            raise Refusal(
                RefusalCode.BUNDLE_MEMBER_MODE, f"{path} should have mode {entry['mode']}."
            )


def archive_bundle(package_directory: Path, archive: Path, package_only: bool = False) -> Document:
    """Write a deterministic archive, verify it by extraction, then rename it to `archive`."""
    if archive.name.endswith((".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.bz2")):
        raise Refusal(
            RefusalCode.BUNDLE_ARCHIVE_FORMAT, "Name the archive NAME.zip or NAME.tar.zst."
        )
    if archive.resolve().is_relative_to(package_directory.resolve()):
        raise Refusal(
            RefusalCode.BUNDLE_ARCHIVE_UNSAFE,
            "The archive path must be outside the package directory.",
        )
    bundle_id = verify_bundle(package_directory, package_only)["bundle_id"]
    member_modes = {
        entry["path"]: int(entry["mode"], 8)
        for entry in read_manifest(package_directory)["members"]
    }
    modes = dict(sorted({**member_modes, BUNDLE_MANIFEST_FILE: 0o644}.items()))
    with create_scratch_directory(archive.parent) as scratch_directory:
        temporary_archive = scratch_directory / "archive"
        write_archive = (
            write_directory_tar if archive.name.endswith(".zst") else write_directory_zip
        )
        with open(temporary_archive, "wb") as file:
            write_archive(package_directory, modes, file)
        extract_archive(temporary_archive, scratch_directory / "package")
        if verify_bundle(scratch_directory / "package", package_only)["bundle_id"] != bundle_id:
            raise Refusal(
                RefusalCode.BUNDLE_ARCHIVE_ROUNDTRIP,
                "The extracted archive has a different bundle_id.",
            )
        checksum = hash_file(temporary_archive)
        temporary_archive.replace(archive)
    return {
        "bundle_id": bundle_id,
        "archive": str(archive.absolute()),
        "archive_sha256": checksum,
        "entries": len(modes),
        "roundtrip_verified": True,
    }
