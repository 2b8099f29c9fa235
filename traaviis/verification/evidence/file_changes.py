"""The changed files of a commit, each with its role."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from travis.git import ChangeKind
from travis.traaviis.verification.shell_parser import FileReader

# "product" is source code, or data that it reads. "test_support" is a helper, a fixture or an
# expected output. "other" is configuration, a check script, or a file of unknown purpose.
FileRole = Literal["product", "test", "test_support", "dependencies", "documentation", "other"]

# How an experiment's files differ from the reported commit's. None selects the base's version of
# a path, with its mode, or its absence.
type Tree = Mapping[str, bytes | None]


@dataclass(frozen=True)
class Snapshot:
    """Read access to the files of one commit."""

    paths: Collection[str]
    read_file: FileReader
    search: Callable[[str], list[str]]  # returns the paths of the text files that contain a string


@dataclass(frozen=True)
class FileChange:
    path: str
    kind: ChangeKind
    role: FileRole
    old: bytes  # empty if `kind` is "added"
    new: bytes  # empty if `kind` is "deleted"
