"""Apply a patch exactly as TRAAVIIS does, with the quirks of `traaviis.patch-impl.v1`."""

import re
from collections import deque

from travis.traaviis.storage.file_hashing import split_lines
from travis.traaviis.storage.safe_paths import normalize_safe_path
from travis.traaviis.verification.shell_parser import FileReader

_HUNK_HEADER = re.compile(rb"@@[^ ]* -(\d{1,18})(?:,(\d{1,18}))? \+\d+(?:,(\d{1,18}))?(?: |$)")


class _PatchRejectedError(Exception):
    pass


def apply_classic_patch(patch: bytes, read_file: FileReader) -> dict[str, bytes | None] | None:
    """Return the new content by path (None if deleted), or None if `patch` does not apply."""
    lines = deque(patch.split(b"\n"))
    patched_files: dict[str, bytes | None] = {}
    try:
        while lines:
            if (header := lines.popleft()).startswith(b"--- "):
                path, patched_content = _apply_file_diff(header, lines, read_file)
                _require_condition(path not in patched_files)
                patched_files[path] = patched_content
    except _PatchRejectedError:
        return None
    return patched_files


def _require_condition(condition: object) -> None:
    if not condition:
        raise _PatchRejectedError


def _parse_header_path(header: bytes, path_prefix: bytes) -> str | None:
    name = header[4:]
    if name == b"/dev/null":
        return None
    path = normalize_safe_path(name[2:].decode(errors="replace"))
    _require_condition(
        path and name.startswith(path_prefix) and name == name.strip() and b"\t" not in name
    )
    return path


def _apply_file_diff(
    header: bytes, lines: deque[bytes], read_file: FileReader
) -> tuple[str, bytes | None]:
    _require_condition(lines and lines[0].startswith(b"+++ "))
    old_path, new_path = (
        _parse_header_path(header, b"a/"),
        _parse_header_path(lines.popleft(), b"b/"),
    )
    path = old_path or new_path or ""
    _require_condition(path and path == (new_path or path))
    original_content = read_file(path)
    _require_condition(
        (original_content is None) == (old_path is None) and lines and lines[0].startswith(b"@@")
    )
    source_lines = [] if original_content is None else split_lines(original_content)
    has_final_newline = original_content is None or original_content.endswith(b"\n")
    result_lines: list[bytes] = []
    position = 0
    while lines and lines[0].startswith(b"@@"):
        if not (hunk := _HUNK_HEADER.match(lines.popleft())):
            raise _PatchRejectedError
        start = int(hunk[1]) - 1 if old_path else 0
        _require_condition(position <= start)
        old_lines, new_lines, drops_final_newline = _parse_hunk_body(
            lines, int(hunk[2] or 1), int(hunk[3] or 1)
        )
        _require_condition(source_lines[start : start + len(old_lines)] == old_lines)
        result_lines += source_lines[position:start] + new_lines
        position = start + len(old_lines)
        has_final_newline &= not drops_final_newline
    _require_condition(not lines or not lines[0] or lines[0].startswith(b"--- "))
    result_lines += source_lines[position:]
    if new_path is None:
        _require_condition(not result_lines and position == len(source_lines))
        return path, None
    return path, b"\n".join(result_lines) + (b"\n" if result_lines and has_final_newline else b"")


def _parse_hunk_body(
    lines: deque[bytes], old_line_count: int, new_line_count: int
) -> tuple[list[bytes], list[bytes], bool]:
    """Consume a hunk from `lines`. Return (old lines, new lines, drops the final newline)."""
    old_lines: list[bytes] = []
    new_lines: list[bytes] = []
    previous_prefix, drops_final_newline = b"", False
    while lines and (line_prefix := lines[0][:1]) in (b" ", b"-", b"+", b"\\"):
        if line_prefix == b"\\":
            drops_final_newline |= previous_prefix != b"-"
        elif len(old_lines) >= old_line_count and len(new_lines) >= new_line_count:
            break
        text, previous_prefix = lines.popleft()[1:], line_prefix
        if line_prefix in b" -":
            old_lines.append(text)
        if line_prefix in b" +":
            new_lines.append(text)
    _require_condition((len(old_lines), len(new_lines)) == (old_line_count, new_line_count))
    return old_lines, new_lines, drops_final_newline
