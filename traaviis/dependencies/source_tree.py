"""The files of a commit, as detection reads them, and the result of detection."""

import json
import os
import posixpath
import re
import shlex
import tomllib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import MAX_CONFIG_BYTES
from travis.git import run_git, run_git_bytes, split_nul_paths
from travis.json_depth import check_json_depth
from travis.traaviis.dependencies.managers import Language, PackageManager
from travis.traaviis.verification.shell_parser import FileReader


class SourceTree(NamedTuple):
    """The files under `directory`, a path from the repository's root that is "" for the root."""

    content_ids: Mapping[str, str]  # by path from `directory`
    read_file: FileReader  # takes a path from the repository's root
    directory: str = ""

    def get_subtree(self, directory: str) -> SourceTree:
        prefix = posixpath.join(directory, "")
        content_ids = {
            path.removeprefix(prefix): content_id
            for path, content_id in self.content_ids.items()
            if path.startswith(prefix)
        }
        return SourceTree(content_ids, self.read_file, directory)

    def find_paths(self, pattern: str) -> list[str]:
        return list(filter(re.compile(pattern).fullmatch, self.content_ids))

    def read_text(self, path: str) -> str:
        """Return the text of `path` with LF line endings, or "" if there is no such file."""
        content = self.read_file(posixpath.join(self.directory, path)) or b""
        return re.sub(r"\r\n?", "\n", content.decode("utf-8-sig", errors="replace"))

    def parse_manifest[T](self, path: str, manifest_type: type[T]) -> T:
        """Return the JSON or TOML file `path` as `manifest_type`, or raise `invalid_file`."""
        text, full_path = self.read_text(path), posixpath.join(self.directory, path)
        try:
            if len(text) > MAX_CONFIG_BYTES:
                raise ValueError("it exceeds the limit of 4 MiB")
            is_json = path.endswith(".json")
            document: Any = json.loads(check_json_depth(text)) if is_json else tomllib.loads(text)
            return msgspec.convert(document, manifest_type)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            message = f"{full_path} is not a valid manifest in UTF-8: {error}."
            raise TravisError(ErrorCode.INVALID_FILE, message) from None

    def find_manager(self, managers: Sequence[PackageManager]) -> PackageManager | None:
        """Return the first of `managers` whose lockfile is in this directory."""
        return next(filter(self.has_lockfile, managers), None)

    def has_lockfile(self, manager: PackageManager) -> bool:
        return any(name in self.content_ids for name in manager.lockfiles)

    def list_install_commands(self, manager: PackageManager) -> list[str]:
        locked_commands = [manager.locked_install] if self.has_lockfile(manager) else []
        return [*locked_commands, manager.unlocked_install]


def read_commit_tree(repository: Path | str, commit: str) -> SourceTree:
    """Return the tree of `commit`. A file outside the user's sparse checkout is not readable."""
    entries = split_nul_paths(run_git(repository, "ls-tree", "-r", "-z", "--full-tree", commit))
    # Each value is "MODE TYPE ID".
    content_ids = {path: metadata for metadata, _, path in (e.partition("\t") for e in entries)}

    @cache
    def list_sparse_paths() -> set[str]:
        entries = split_nul_paths(run_git(repository, "ls-files", "-t", "-z"))
        return {entry[2:] for entry in entries if entry.startswith("S")}

    @cache
    def read_file(path: str) -> bytes | None:
        if " blob " not in (metadata := content_ids.get(path, "")):
            return None
        if not os.path.lexists(Path(repository, path)) and path in list_sparse_paths():
            return None
        content = run_git_bytes(repository, "cat-file", "blob", metadata.split()[2])
        if not metadata.startswith("120000"):
            return content
        link_target = posixpath.join(posixpath.dirname(path), content.decode(errors="replace"))
        target_path = posixpath.normpath(link_target)
        return (
            None
            if content_ids.get(target_path, "").startswith("120000")
            else read_file(target_path)
        )

    return SourceTree(content_ids, read_file)


class DetectedProject(msgspec.Struct, frozen=True, kw_only=True):
    """A package or workspace. Its commands run in `directory`, which is "" for the root."""

    directory: str
    manager: PackageManager
    # Alternatives, of which the first that succeeds counts. Empty if there is nothing to install.
    install_commands: Sequence[str] = ()
    download_command: str = ""  # fetches the packages, and runs none of their code
    prepare_command: str = ""  # the project's own install scripts
    test_command: str = ""
    local_dependency_paths: Sequence[str] = ()  # from `directory`; an install copies these
    has_members: bool = True  # whether it covers the nested manifests that have no lockfile
    problem: str = ""  # why a manifest cannot be read

    @property
    def language(self) -> Language:
        return self.manager.language

    def format_command(self, command: str) -> str:
        """Return `command` in the form to run from the repository's root."""
        if not self.directory:
            return command
        path = f"./{self.directory}" if self.directory.startswith("-") else self.directory
        return f"cd {shlex.quote(path)} && {command}"
