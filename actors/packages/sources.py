"""Parse a package source: a local directory, a git URL or a Python requirement."""

import hashlib
import os
import re
from pathlib import Path
from typing import Literal

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import TravisError

_ARCHIVE_SUFFIXES = (".whl", ".tar.gz", ".zip")
_REQUIREMENT_PATTERN = r"([A-Za-z0-9][\w.-]*)\s*(\[[\w.,\s-]*\])?\s*([<>=!~;@(].*)?"


class PackageSource(msgspec.Struct, frozen=True):
    raw: str  # as written in the settings
    kind: Literal["local", "git", "python"]
    location: str
    revision: str | None = None

    @property
    def name(self) -> str:
        name = re.split("[/:]", self.location.rstrip("/"))[-1].removesuffix(".git")
        if self.kind == "python":
            is_archive = os.path.isabs(self.location)
            name = (
                re.split(r"-\d", name)[0] if is_archive else re.split(r"[^\w.-]", self.location)[0]
            )
            name = re.sub(r"[-_.]+", "-", name).lower()
        return re.sub(r"[^\w.-]+", "-", name).strip(".-")[:60] or "package"

    @property
    def identity(self) -> str:
        """A key that is equal for all versions of one package."""
        return self.name if self.kind == "python" else self.location.removesuffix(".git")

    @property
    def directory_name(self) -> str:
        return f"{self.name}-{hash_source(self.raw)}"

    @property
    def is_remote(self) -> bool:
        return not (os.path.isabs(self.location) or self.location.startswith("file://"))


def hash_source(source_text: str) -> str:
    return hashlib.sha256(os.fsencode(source_text)).hexdigest()[:10]


def parse_source(text: str, cwd: Path) -> PackageSource:
    source_text = text.strip()
    if not source_text or not source_text.isprintable():
        raise TravisError(
            ErrorCode.INVALID_PACKAGE,
            f"The source {text[:200]!r} is not one line of printable text.",
        )
    if re.search(r"https?://[^/\s]*@", source_text):
        hint = "Remove them, and use git's credential helper or pip's configuration."
        raise TravisError(
            ErrorCode.INVALID_PACKAGE, f"Credentials in the URL would be saved. {hint}"
        )
    if git_match := re.fullmatch(r"git\+([^-\s].*?)(?:(?<=\.git)/?@([^-\s]\S*))?", source_text):
        is_local_path = ":" not in git_match[1]
        return PackageSource(
            source_text,
            "git",
            _resolve_path(git_match[1], cwd) if is_local_path else git_match[1],
            git_match[2],
        )
    if os.path.isdir(path := _resolve_path(source_text, cwd)):
        return PackageSource(source_text, "local", path)
    if os.path.isfile(path) and source_text.endswith(_ARCHIVE_SUFFIXES):
        return PackageSource(source_text, "python", path)
    requirement_match = re.fullmatch(_REQUIREMENT_PATTERN, source_text)
    if (
        requirement_match
        and not source_text.startswith("git@")
        and not requirement_match[1].endswith(_ARCHIVE_SUFFIXES)
    ):
        return PackageSource(source_text, "python", source_text)
    supported_forms = "an existing directory or wheel, git+URL[@REVISION], or a Python requirement"
    raise TravisError(ErrorCode.INVALID_PACKAGE, f"{source_text[:200]} is not {supported_forms}.")


def _resolve_path(name: str, cwd: Path) -> str:
    return os.path.realpath(cwd / os.path.expanduser(name))
