"""The `read` tool."""

import base64
import codecs
import io
import os
import re
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from typing import Annotated, BinaryIO, cast
lazy import unicodedata

import msgspec
import trio

from travis.actors import artifacts
from travis.actors.tools.base import (
    MAX_BYTES,
    MAX_LINES,
    PositiveInt,
    ToolArguments,
    ToolError,
    Workspace,
    define_tool,
    text_result,
)
from travis.actors.tools.image_resize import MAX_IMAGE_FILE_BYTES
from travis.actors.types.messages import Image, Text
from travis.actors.types.tool_result import ToolResult
from travis.redact import process_redactor, redact_excerpt
from travis.secret_sources import DOTENV_NAMES

_IMAGE_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG\r\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)",
    re.DOTALL,
)


class ReadArguments(ToolArguments, frozen=True):
    """Read a text file or an image. Returns at most 2000 lines or 50 KB; `offset` is the first
    line, from 1. For very long lines, use `byte_offset`."""

    path: str
    offset: Annotated[int, msgspec.Meta(ge=0)] = 1
    limit: PositiveInt = MAX_LINES
    byte_offset: Annotated[int, msgspec.Meta(ge=0, le=2**62)] | None = None
    byte_limit: Annotated[int, msgspec.Meta(ge=0)] | None = None

    @property
    def is_byte_range(self) -> bool:
        """Whether a byte range is requested. Some models send 0 for each unused argument."""
        from_start = self.offset <= 1 and self.limit == MAX_LINES
        return bool(self.byte_offset or (self.byte_limit and from_start))


def require_file(path: Path) -> None:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        raise ToolError(f"{path} does not exist.") from None
    except OSError as error:
        raise ToolError(f"{path} cannot be reached: {error.strerror}.") from None
    if not S_ISREG(mode):
        raise ToolError(f"{path} is {'a directory' if S_ISDIR(mode) else 'not a regular file'}.")


def read_file(path: Path, args: ReadArguments) -> ToolResult:
    require_file(path)
    if path.name in DOTENV_NAMES:  # it may be in a subdirectory, or in another project
        process_redactor.add_dotenv(path)
    with path.open("rb") as file:
        header = file.read(4096)
        file.seek(0)
        if not args.byte_offset and (image_match := _IMAGE_SIGNATURE.match(header)):
            if path.stat().st_size > MAX_IMAGE_FILE_BYTES:
                raise ToolError(f"{path} is over the limit for images, 32 MiB.")
            data, mime_type = (
                base64.b64encode(file.read()).decode(),
                f"image/{image_match.lastgroup}",
            )
            return ToolResult([Text(f"{path.name} ({mime_type})"), Image(data, mime_type)])
        if b"\0" in header and not args.is_byte_range:
            raise ToolError(f"{path} is not UTF-8 text. Look at it with bash: file, xxd or iconv.")
        return _read_page(file, args)


def _read_page(file: BinaryIO, args: ReadArguments) -> ToolResult:
    """Return the requested lines or bytes of `file`, which need not support seeking backward."""
    if not args.is_byte_range:
        lines = io.BufferedReader(cast(io.RawIOBase, file))
        return text_result(_read_line_page(lines, max(args.offset, 1), min(args.limit, MAX_LINES)))
    start, limit = args.byte_offset or 0, min(args.byte_limit or MAX_BYTES, MAX_BYTES)
    file.seek(start)
    return text_result(_format_byte_page(file.read(limit + 1), start, limit))


def _format_byte_page(data: bytes, start: int, limit: int) -> str:
    if len(data) <= limit:
        return redact_excerpt(data.decode(errors="replace"), cut_start=start > 0)
    # End at a character boundary, unless that would leave this page empty.
    text, decoded_bytes = codecs.utf_8_decode(data[:limit], "replace", limit < 4)
    text = redact_excerpt(text, cut_start=start > 0, cut_end=True)
    end = start + decoded_bytes
    return f"{text}\n[Cut after byte {end}. For more, use byte_offset={end}.]"


def _read_line_page(file: BinaryIO, first_line: int, limit: int) -> str:
    line_number, byte_offset = 1, 0
    while line_number < first_line and (chunk := file.readline(2**20)):
        line_number, byte_offset = line_number + chunk.endswith(b"\n"), byte_offset + len(chunk)
    data = file.read(MAX_BYTES + 1)
    if not data and first_line > 1:
        raise ToolError(f"The file ends before line {first_line}.")
    *complete_lines, remainder = data[:MAX_BYTES].split(b"\n", limit)
    if len(data) <= MAX_BYTES and (len(complete_lines) < limit or not remainder):
        return data.decode(errors="replace")
    if not complete_lines:
        return _format_byte_page(data, byte_offset, MAX_BYTES)
    next_line = first_line + len(complete_lines)
    text = b"\n".join(complete_lines).decode(errors="replace")
    return f"{text}\n[Cut after line {next_line - 1}. For more, use offset={next_line}.]"


async def _run_read(args: ReadArguments, workspace: Workspace) -> ToolResult:
    if artifacts.is_artifact_id(args.path):
        store = artifacts.get_store(workspace)

        def read_artifact() -> ToolResult:
            with store.open(args.path) as file:
                return _read_page(file, args)

        return await trio.to_thread.run_sync(read_artifact)
    path = workspace.resolve_path(args.path)

    def read_path() -> ToolResult:
        if equivalent_path := _find_equivalent_path(path):
            return read_file(workspace.resolve_path(str(equivalent_path)), args)
        return read_file(path, args)

    return await trio.to_thread.run_sync(read_path)


def _find_equivalent_path(path: Path) -> Path | None:
    """If `path` is missing, return the only existing path that differs in look-alike characters.

    A model types a space for the U+202F in a macOS screenshot's name, and composes accents.
    """
    if os.path.lexists(path):
        return None
    directory = _find_equivalent_path(path.parent) or path.parent
    try:
        names = os.listdir(directory)
    except OSError:
        return None
    folded_name = _fold_name(path.name)
    matches = [name for name in names if _fold_name(name) == folded_name]
    return directory / matches[0] if len(matches) == 1 else None


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).replace("\u2019", "'")


READ_TOOL = define_tool("read", ReadArguments, _run_read, ("read",))
