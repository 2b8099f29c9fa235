"""Convert LSP positions (zero-based lines, UTF-16 columns) and URIs to offsets and paths."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

from lsprotocol import types

from travis.actors.tools.base import ToolError
from travis.actors.tools.read import require_file

MAX_FILE_BYTES = 8 * 2**20
_BOM = "\ufeff"


def convert_uri_to_path(uri: str) -> Path:
    with suppress(ValueError):
        parts = urlsplit(uri)
        path = unquote(parts.path, errors="surrogateescape")
        if parts.scheme == "file" and b"\0" not in os.fsencode(path):
            return Path(path)
    raise ToolError(f"{uri} is not a file URI.")


def format_display_path(path: Path, cwd: Path) -> str:
    return os.path.relpath(path, cwd) if path.is_relative_to(cwd) else str(path)


class SourceFile:
    """A snapshot of a UTF-8 file's content."""

    def __init__(self, data: bytes) -> None:
        self.data, self.text = data, data.decode("utf-8-sig")
        self.has_bom = data.startswith(_BOM.encode())

    @classmethod
    def read(cls, path: Path) -> SourceFile:
        require_file(path)
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ToolError(f"{path} exceeds the limit of 8 MiB for language servers.")
        try:
            return cls(path.read_bytes())
        except UnicodeDecodeError:
            raise ToolError(f"{path} is not UTF-8.") from None

    @cached_property
    def _line_offsets(self) -> list[int]:
        # Not `splitlines`, which also breaks at form feeds and U+2028.
        return [0, *(match.end() for match in re.finditer(r"\r\n?|\n", self.text))]

    @property
    def line_count(self) -> int:
        return len(self._line_offsets)

    def get_line(self, line_index: int) -> str:
        start, end, *_ = (
            *self._line_offsets[line_index : line_index + 2],
            len(self.text),
            len(self.text),
        )
        return self.text[start:end].rstrip("\r\n")

    def get_offset(self, position: types.Position) -> int:
        """Return the index of `position` in `text`, clamped to the end of its line or file."""
        if position.line >= self.line_count:
            return len(self.text)
        utf16_prefix = self.get_line(position.line).encode("utf-16-le")[: 2 * position.character]
        return self._line_offsets[position.line] + len(utf16_prefix.decode("utf-16-le", "ignore"))

    def apply_edits(self, edits: Iterable[types.TextEdit]) -> bytes:
        """Return the edited content, preserving the byte-order mark and the line endings."""
        spans = [
            (self.get_offset(e.range.start), self.get_offset(e.range.end), e.new_text)
            for e in edits
        ]
        spans.sort(key=lambda span: span[:2])  # insertions at one offset keep their order
        if any(a > b for a, b in pairwise(offset for span in spans for offset in span[:2])):
            raise ToolError("The language server's edits overlap.")
        line_ending = "\r\n" if self.text[: self._line_offsets[:2][-1]].endswith("\r\n") else "\n"
        chunks, cursor = [_BOM if self.has_bom else ""], 0
        for start, end, new_text in spans:
            chunks += [self.text[cursor:start], re.sub(r"\r?\n", line_ending, new_text)]
            cursor = end
        return "".join([*chunks, self.text[cursor:]]).encode(errors="replace")
