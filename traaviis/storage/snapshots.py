"""Build and verify repository snapshots, in TRAAVIIS's format and in the byte-exact format.

A byte-exact snapshot may have symlinks. Each is stored as a regular file that contains its target,
so no package, archive or episode contains a real symlink.
"""

import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage.canonical_json import Document, get_field, get_string_list
from travis.traaviis.storage.content_ids import add_content_id
from travis.traaviis.storage.file_hashing import (
    LineEndingNormalizer,
    hash_chunks,
    normalize_line_endings,
    read_chunks,
)
from travis.traaviis.storage.file_trees import (
    FileTree,
    PackageMember,
    get_exact_mode,
    get_portable_mode,
)
from travis.traaviis.storage.safe_paths import (
    matches_any_glob,
    normalize_safe_path,
    read_member,
    try_read_member,
)

CLASSIC_SNAPSHOT_VERSION = "residency.snapshot.v1"
EXACT_SNAPSHOT_VERSION = "travis.snapshot.v2"
SYMLINK_MODE = "link"
_MAX_SYMLINK_HOPS = 40


class VerifiedFiles(NamedTuple):
    """Files verified against their listing: a subject, or a task's hidden tests."""

    root: Path
    digests: dict[str, str]
    modes: dict[str, str]
    unnormalized_paths: frozenset[str] = frozenset()  # text files stored with CR line endings

    def stream(self, path: str) -> Iterable[bytes]:
        chunks = read_chunks(f"{self.root}/{path}")
        return map(LineEndingNormalizer(), chunks) if path in self.unnormalized_paths else chunks

    def read(self, path: str) -> bytes | None:
        """Return the content of `path`, or None if it is missing or exceeds `MAX_READ_BYTES`."""
        data = try_read_member(self.root, path) if path in self.digests else None
        return normalize_line_endings(data) if data and path in self.unnormalized_paths else data

    def get_stored_mode(self, path: str) -> str:
        return "0644" if self.modes[path] == SYMLINK_MODE else self.modes[path]


def build_classic_snapshot(tree: FileTree, root: str, definition: Document, code: str) -> Document:
    """Return the snapshot of `root`. `definition` is a snapshot definition or a snapshot."""
    exclusions = sorted(get_string_list(definition, "exclusions", code))
    binary_paths = set(get_string_list(definition, "binary_paths", code))
    files, modes = {}, {}
    for path, stat_result in tree.list_entries(root).items():
        if stat.S_ISREG(stat_result.st_mode) and not matches_any_glob(path, exclusions):
            hashes = tree.get_hashes(path, root)
            files[path] = "sha256:" + (hashes.raw if path in binary_paths else hashes.normalized)
            modes[path] = get_exact_mode(stat_result)
    snapshot = {
        "snapshot_version": CLASSIC_SNAPSHOT_VERSION,
        "files": files,
        "exclusions": exclusions,
        "binary_paths": sorted(binary_paths),
        "file_modes": modes,
        "base_revision": definition.get("base_revision"),
        "visible_config": get_field(definition, "visible_config", dict, code),
    }
    return add_content_id("snap", snapshot)


def require_portable_modes(snapshot: Document, code: str) -> None:
    invalid_modes = {
        path: {"observed": mode, "required": "0755" if set(str(mode)) & set("1357") else "0644"}
        for path, mode in get_field(snapshot, "file_modes", dict, code).items()
        if mode not in ("0644", "0755")
    }
    if invalid_modes:
        message = "Subject files must have mode 0644 or 0755. Change these with chmod."
        raise Refusal(RefusalCode.SUBJECT_MODE_NONCANONICAL, message, paths=invalid_modes)


def require_utf8_files(tree: FileTree, root: str, snapshot: Document, code: str) -> None:
    binary_paths = set(snapshot["binary_paths"])
    text_paths = (path for path in snapshot["files"] if path not in binary_paths)
    if non_utf8_paths := [path for path in text_paths if not tree.get_hashes(path, root).is_utf8]:
        raise Refusal(
            code, 'Files that are not UTF-8 must be in "binary_paths".', paths=non_utf8_paths
        )


def build_exact_listing(
    directory: Path, entries: Mapping[str, os.stat_result]
) -> tuple[Document, dict[str, PackageMember]]:
    """Return the `files` and `file_modes` listing of `entries`, and their package members."""
    files, modes, members, links = {}, {}, {}, {}
    for path, stat_result in entries.items():
        _require_portable_path(path, RefusalCode.SUBJECT_PATH)
        if stat.S_ISLNK(stat_result.st_mode):
            links[path] = os.readlink(f"{directory}/{path}")
            member, modes[path] = PackageMember(os.fsencode(links[path])), SYMLINK_MODE
        elif stat.S_ISREG(stat_result.st_mode):
            member = PackageMember(f"{directory}/{path}", get_portable_mode(stat_result))
            modes[path] = member.mode
        else:
            raise Refusal(RefusalCode.SUBJECT_MISSING, f"{path} is neither a file nor a link.")
        members[path] = member._replace(sha256=hash_chunks(member.stream()).raw)
        files[path] = f"sha256:{members[path].sha256}"
    require_internal_symlinks(links, RefusalCode.SUBJECT_SYMLINK)
    return {"files": files, "file_modes": modes}, members


def is_portable_path(path: str) -> bool:
    """Return whether both git and a package can store a file at `path`."""
    is_valid_unicode = path.isascii() or path.encode(errors="ignore").decode() == path
    return (
        is_valid_unicode
        and normalize_safe_path(path) == path
        and ".git" not in path.lower().split("/")
    )


def _require_portable_path(path: str, code: str) -> None:
    if not is_portable_path(path):
        raise Refusal(code, f"A subject cannot contain a file named {path}. Rename or exclude it.")


def require_internal_symlinks(links: Mapping[str, str], code: str) -> None:
    if escaping_paths := [path for path in links if is_escaping_symlink(path, links)]:
        raise Refusal(code, "Symlink targets must be inside the tree.", paths=escaping_paths)


def is_escaping_symlink(path: str, links: Mapping[str, str]) -> bool:
    """Return whether resolving `path` leaves the tree. `links` maps each symlink to its target."""
    resolved_parts: list[str] = []
    remaining_parts, hop_count = path.split("/")[::-1], 0
    while remaining_parts:
        part = remaining_parts.pop()
        if part == "..":
            if not resolved_parts:
                return True
            resolved_parts.pop()
        elif (target := links.get("/".join([*resolved_parts, part]))) is not None:
            hop_count += 1
            if not target or "\0" in target or target[0] == "/" or hop_count > _MAX_SYMLINK_HOPS:
                return True
            remaining_parts += target.split("/")[::-1]
        elif part not in ("", "."):
            resolved_parts.append(part)
    return False


def verify_snapshot(tree: FileTree, root: str, snapshot: Document, code: str) -> VerifiedFiles:
    """Return the files under `root`. Raise `Refusal` with `code` if they differ from `snapshot`."""
    version = snapshot.get("snapshot_version")
    if version == EXACT_SNAPSHOT_VERSION:
        return verify_exact_snapshot(tree, root, snapshot, code)
    if version != CLASSIC_SNAPSHOT_VERSION:
        raise Refusal(code, f"The snapshot version {version!r} is not known.")
    _require_regular_files(tree, root, code)
    rebuilt_snapshot = build_classic_snapshot(tree, root, snapshot, code)
    require_matching_listing(rebuilt_snapshot, snapshot, code)
    require_utf8_files(tree, root, rebuilt_snapshot, code)
    files = rebuilt_snapshot["files"]
    unnormalized_paths = (
        p
        for p, normalized_digest in files.items()
        if normalized_digest[7:] != tree.get_hashes(p, root).raw
    )
    return VerifiedFiles(
        tree.root / root, files, rebuilt_snapshot["file_modes"], frozenset(unnormalized_paths)
    )


def verify_exact_snapshot(tree: FileTree, root: str, listing: Document, code: str) -> VerifiedFiles:
    _require_regular_files(tree, root, code)
    declared_modes = get_field(listing, "file_modes", dict, code)
    files, modes, links = {}, {}, {}
    for path, stat_result in tree.list_entries(root).items():
        _require_portable_path(path, code)
        files[path] = "sha256:" + tree.get_hashes(path, root).raw
        modes[path] = (
            SYMLINK_MODE
            if declared_modes.get(path) == SYMLINK_MODE
            else get_portable_mode(stat_result)
        )
        if modes[path] == SYMLINK_MODE:
            links[path] = os.fsdecode(read_member(tree.root, f"{root}/{path}", code))
    require_matching_listing({"files": files, "file_modes": modes}, listing, code)
    require_internal_symlinks(links, code)
    return VerifiedFiles(tree.root / root, files, modes)


def _require_regular_files(tree: FileTree, root: str, code: str) -> None:
    if irregular_paths := [
        p
        for p, stat_result in tree.list_entries(root).items()
        if not stat.S_ISREG(stat_result.st_mode)
    ]:
        raise Refusal(code, f"{root} contains symlinks or special files.", paths=irregular_paths)


def require_matching_listing(
    actual_listing: Document, expected_listing: Document, code: str
) -> None:
    mismatched_paths: set[str] = set()
    for key in ("files", "file_modes"):
        actual, expected = actual_listing[key], get_field(expected_listing, key, dict, code)
        if actual != expected:
            mismatched_paths |= {
                p for p in {*actual, *expected} if p not in actual or actual[p] != expected.get(p)
            }
    if mismatched_paths:
        raise Refusal(
            code, "The files differ from the packed listing.", paths=sorted(mismatched_paths)
        )
