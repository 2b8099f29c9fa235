"""The `write` and `edit` tools."""

import os
import re
import sys
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice, pairwise
from pathlib import Path
from stat import S_ISGID
from typing import Annotated, Any
lazy import difflib
lazy import hashlib

import msgspec

from travis.actors.tools.base import ToolArguments, ToolError, Workspace, define_tool, text_result
from travis.actors.tools.read import require_file
from travis.actors.types.tool_result import ToolResult
from travis.files import write_atomically
from travis.json_depth import check_json_depth
from travis.redact import REDACTED_PLACEHOLDER, process_redactor, redact_registered_secrets
from travis.text import format_count, replace_surrogates

_PLACEHOLDER_HINT = (
    f"{REDACTED_PLACEHOLDER} stands for a secret that is hidden from you; it is not the real text. "
    "Use edit on the text before or after it, or copy the line with bash."
)
MAX_EDIT_BYTES = 32 * 2**20
_BOM = "\ufeff"
_CONTEXT_LINES, _MAX_DIFF_LINE_LENGTH = 3, 2000
ReplacementSpan = tuple[int, int, str]  # (start, end, replacement text)
LineNormalizer = Callable[[str], str]


class WriteArguments(ToolArguments, frozen=True):
    """Create or overwrite a file, creating its parent directories."""

    path: str
    content: str


class Replacement(msgspec.Struct, frozen=True, rename="camel"):
    old_text: Annotated[str, msgspec.Meta(min_length=1)]
    new_text: str


class EditArguments(ToolArguments, frozen=True):
    """Replace exact text in a file. Each `oldText` must occur once in the file as it is now, and
    must not overlap another. All are applied, or none."""

    path: str
    edits: Annotated[list[Replacement], msgspec.Meta(min_length=1)]

    @classmethod
    def normalize_arguments(cls, raw_arguments: dict[str, Any]) -> dict[str, Any]:
        edits = raw_arguments.get("edits", [])
        edits = msgspec.json.decode(check_json_depth(edits)) if isinstance(edits, str) else edits
        edits = edits if isinstance(edits, list) else [edits]
        return raw_arguments | {
            "edits": [*edits, raw_arguments] if "oldText" in raw_arguments else edits
        }


def _save_file(path: Path, data: bytes) -> dict[str, Any]:
    path = path.resolve()
    if path.exists():
        require_file(path)
        if not os.access(path, os.W_OK):
            raise ToolError(f"{path} is read-only.")
        overwrite_file(path, data)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return {
        "path": str(path),
        "total_bytes": len(data),
        "content_sha256": hashlib.sha256(data).hexdigest(),
        "line_count": len(data.splitlines()),
        "final_newline": data.endswith(b"\n"),
    }


def overwrite_file(path: Path, data: bytes) -> None:
    stat = path.stat()
    has_default_owner = (stat.st_uid, stat.st_gid) == (
        os.geteuid(),
        _get_default_group_id(path.parent),
    )
    if stat.st_nlink == 1 and has_default_owner and os.access(path.parent, os.W_OK):
        write_atomically(path, data, stat.st_mode & 0o7777)
    else:  # a rename would change the owner or break the hard links
        with path.open("r+b") as file:
            file.write(data)
            file.truncate()


def _get_default_group_id(directory: Path) -> int:
    stat = directory.stat()
    return stat.st_gid if sys.platform == "darwin" or stat.st_mode & S_ISGID else os.getegid()


def _reject_placeholder(path_text: str, original_text: str, new_text: str) -> None:
    """Raise `ToolError` if `new_text` has the placeholder where a secret belongs."""
    if process_redactor.would_write_placeholder(original_text, new_text):
        raise ToolError(f"{path_text} was not changed. {_PLACEHOLDER_HINT}")


async def _run_write(args: WriteArguments, workspace: Workspace) -> ToolResult:
    path, data = workspace.resolve_path(args.path, writing=True), args.content.encode()
    if REDACTED_PLACEHOLDER in args.content:
        original_text = path.read_text(errors="replace") if path.is_file() else ""
        _reject_placeholder(args.path, original_text, args.content)
    details = _save_file(path, data) | {"bytes_written": len(data)}
    return text_result(f"Wrote {format_count(len(data), 'byte')} to {args.path}.", details=details)


async def _run_edit(args: EditArguments, workspace: Workspace) -> ToolResult:
    path = workspace.resolve_path(args.path, writing=True)
    require_file(path)
    if path.stat().st_size > MAX_EDIT_BYTES:
        raise ToolError(f"{path} is over the limit for edits, 32 MiB. Change it with bash.")
    # Bytes that are not UTF-8 pass through untouched.
    original_text = path.read_bytes().decode(errors="surrogateescape")
    if REDACTED_PLACEHOLDER not in original_text and any(
        REDACTED_PLACEHOLDER in edit.old_text for edit in args.edits
    ):
        raise ToolError(f"{args.path} was not changed. {_PLACEHOLDER_HINT}")
    spans = locate_edits(original_text, args.edits)
    edited_text = apply_spans(original_text, spans)
    _reject_placeholder(args.path, original_text, edited_text)
    if edited_text == original_text:
        raise ToolError("The edits change nothing.")
    details = _save_file(path, edited_text.encode(errors="surrogateescape"))
    patch = build_patch(args.path, original_text, spans)
    details |= {"patch": patch, "diff": patch}
    return text_result(
        f"Made {format_count(len(args.edits), 'edit')} in {args.path}.", details=details
    )


def build_patch(name: str, text: str, spans: Sequence[ReplacementSpan]) -> str:
    """Return a unified diff. Only lines near `spans` are compared, because difflib is slow."""
    patch, line_delta = [f"--- {name}", f"+++ {name}"], 0
    for start, end, hunk_spans in _group_into_hunks(text, spans):
        versions = text[start:end], apply_spans(text, hunk_spans, start, end)
        old_lines, new_lines = (
            replace_surrogates(redact_registered_secrets(version)).splitlines()
            for version in versions
        )
        line_offset = text.count("\n", 0, start)
        for line in islice(
            difflib.unified_diff(old_lines, new_lines, n=_CONTEXT_LINES, lineterm=""), 2, None
        ):
            if header_match := re.fullmatch(r"@@ -(\d+)(\S*) \+(\d+)(.*)", line):
                old_start = int(header_match[1]) + line_offset
                new_start = int(header_match[3]) + line_offset + line_delta
                line = f"@@ -{old_start}{header_match[2]} +{new_start}{header_match[4]}"
            patch.append(
                line
                if len(line) <= _MAX_DIFF_LINE_LENGTH
                else f"{line[:_MAX_DIFF_LINE_LENGTH]} [cut]"
            )
        line_delta += len(new_lines) - len(old_lines)
    return "\n".join(patch) + "\n"


def _group_into_hunks(
    text: str, spans: Sequence[ReplacementSpan]
) -> list[tuple[int, int, list[ReplacementSpan]]]:
    """Return (start, end, spans) for each range of complete lines around `spans`."""
    hunks: list[tuple[int, int, list[ReplacementSpan]]] = []
    for span in spans:
        start, end, hunk_spans = span[0] + 1, span[1], [span]
        for _ in range(_CONTEXT_LINES + 1):
            start = text.rfind("\n", 0, max(start - 1, 0)) + 1
            end = text.find("\n", end) + 1 or len(text)
        if hunks and start <= hunks[-1][1]:
            start, _, previous_spans = hunks.pop()
            hunk_spans = [*previous_spans, span]
        hunks.append((start, end, hunk_spans))
    return hunks


def apply_spans(
    text: str, spans: Sequence[ReplacementSpan], start: int = 0, end: int | None = None
) -> str:
    chunks = []
    for span_start, span_end, new_text in spans:
        chunks += [text[start:span_start], new_text]
        start = span_end
    return "".join([*chunks, text[start:end]])


def locate_edits(text: str, edits: Sequence[Replacement]) -> list[ReplacementSpan]:
    """Return the span of `text` that each of `edits` replaces, sorted by position."""
    bom_length = len(_BOM) if text.startswith(_BOM) else 0
    lines = text.removeprefix(_BOM).split("\n")
    get_normalized_text = cache(lambda normalize: "\n".join(map(normalize, lines)) + "\n")
    spans = []
    for edit_number, edit in enumerate(edits, 1):
        start, end = _locate_text(
            lines, get_normalized_text, edit.old_text.removeprefix(_BOM), edit_number
        )
        start, end = start + bom_length, end + bom_length
        # Use the edited line's ending, or the previous line's if this is the last line.
        newline_index = (
            next_newline if (next_newline := text.find("\n", start)) >= 0 else text.rfind("\n")
        )
        line_ending = "\r\n" if newline_index > 0 and text[newline_index - 1] == "\r" else "\n"
        spans.append(
            (
                start,
                end,
                line_ending.join(
                    map(_strip_carriage_return, edit.new_text.lstrip(_BOM).split("\n"))
                ),
            )
        )
    spans.sort()
    if any(earlier[1] > later[0] for earlier, later in pairwise(spans)):
        raise ToolError("Two edits overlap. Join them into one.")
    return spans


def _strip_carriage_return(line: str) -> str:
    return line.removesuffix("\r")


def _normalize_unicode(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def _normalize_line(line: str) -> str:
    return _normalize_unicode(line).rstrip()


def _locate_text(
    lines: list[str],
    get_normalized_text: Callable[[LineNormalizer], str],
    old_text: str,
    edit_number: int,
) -> tuple[int, int]:
    *complete_lines, last_line = old_text.split("\n")
    # Trailing spaces of `old_text` matter in mid-line, as an indent or a word boundary.
    for normalize, tail, suffix in (
        (_strip_carriage_return, _strip_carriage_return(last_line), ""),
        (_normalize_line, _normalize_unicode(last_line), ""),
        (_normalize_line, _normalize_line(last_line), "\n"),
    ):
        text, search_text = (
            get_normalized_text(normalize),
            "\n".join([*map(normalize, complete_lines), tail]),
        )
        end = len(text) - 1 + len(suffix)
        if not search_text or (match_index := text.find(search_text + suffix, 0, end)) < 0:
            continue
        if text.find(search_text + suffix, match_index + 1, end) >= 0:
            raise ToolError(
                f"oldText {edit_number} occurs more than once. Add the lines around it."
            )
        return _to_original_offset(lines, text, match_index, normalize), _to_original_offset(
            lines, text, match_index + len(search_text), normalize
        )
    raise ToolError(
        f"oldText {edit_number} is not in the file. Read the file, and copy it exactly."
    )


def _to_original_offset(
    lines: list[str], normalized_text: str, offset: int, normalize: LineNormalizer
) -> int:
    """Return the offset in the original text that corresponds to `offset` in `normalized_text`."""
    row, column = (
        normalized_text.count("\n", 0, offset),
        offset - normalized_text.rfind("\n", 0, offset) - 1,
    )
    line = lines[row]
    if normalize is _normalize_line:
        # Take the longest matching prefix, so that a combining mark stays with its letter.
        prefix_count = bisect_right(
            range(len(line) + 1), column, key=lambda n: len(_normalize_unicode(line[:n]))
        )
        column = prefix_count - 1
    return sum(map(len, lines[:row])) + row + column


WRITE_TOOL = define_tool("write", WriteArguments, _run_write, ("write",), is_sequential=True)
EDIT_TOOL = define_tool("edit", EditArguments, _run_edit, ("write",), is_sequential=True)
