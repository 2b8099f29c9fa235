"""The Diff page: the rows of a patch, and which of them show each line of a file."""

import re
from typing import NamedTuple

from travis.text import format_count
from travis.ui.dashboard.list_model import ListEntry
from travis.ui.terminal.styled_text import BLANK_ROW, BOLD, Row, wrap_text
from travis.workers.api import Orchestrator, get_task_diff, shorten_id

_MAX_DIFF_ROWS, _MAX_LINE_BYTES = 5000, 1000
_DIFF_STYLES = {"+": "toolDiffAdded", "-": "toolDiffRemoved", "@": "accent"}
_HUNK_HEADER_PATTERN = re.compile(r"@@ -(\d+)\S* \+(\d+)")
_METADATA_PREFIXES = ("new ", "old ", "deleted ", "rename ", "copy ", "GIT binary")


class DiffLine(NamedTuple):
    path: str
    number: int  # in the new file, or for a removed line, in the old one
    text: str  # with its leading `+`, `-` or space


class DiffRows(list[Row]):
    """`lines` has each line of a file that the rows show, with the indices of its rows."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[tuple[DiffLine, range]] = []


def load_diff_page(orchestrator: Orchestrator, entry: ListEntry, width: int) -> list[Row]:
    if entry.task_row is None:
        patch = orchestrator.get_combined_diff(orchestrator.get_run(entry.key))
    elif (view := entry.task_row.view).attempts and not view.worker_id:
        return wrap_text("Choose one of its attempts.", "dim", width)
    else:
        patch = get_task_diff(view)
    return render_patch(patch, entry.key, width) or wrap_text("Nothing has changed.", "dim", width)


def render_patch(patch: bytes, record_id: str, width: int) -> DiffRows:
    raw_lines, rows = patch.split(b"\n")[:-1], DiffRows()
    path, is_in_hunk, old_number, new_number = "", False, 0, 0
    for index, raw_line in enumerate(raw_lines):
        line = raw_line[:_MAX_LINE_BYTES].decode(errors="replace").removesuffix("\r")
        if len(raw_line) > _MAX_LINE_BYTES:
            line += "…"
        if len(rows) >= _MAX_DIFF_ROWS:
            count_text = format_count(len(raw_lines) - index, "more line")
            hint = f"{count_text}: travis234 diff {shorten_id(record_id)}"
            rows += wrap_text(hint, "warning", width)
            break
        if line.startswith("diff --git "):
            path, is_in_hunk = _parse_file_name(raw_line), False
            rows += [BLANK_ROW] if rows else []
            rows += wrap_text(path, "text" + BOLD, width)
        elif is_in_hunk := is_in_hunk or line.startswith("@@"):
            sign, start_index = line[:1] or " ", len(rows)
            style = _DIFF_STYLES.get(sign, "toolDiffContext")
            rows += wrap_text(line[1:], style, width, ((style, sign),), False)
            if header := _HUNK_HEADER_PATTERN.match(line):
                old_number, new_number = map(int, header.groups())
            elif sign in "+- ":
                diff_line = DiffLine(path, old_number if sign == "-" else new_number, line)
                rows.lines.append((diff_line, range(start_index, len(rows))))
                old_number, new_number = old_number + (sign != "+"), new_number + (sign != "-")
        elif line.startswith(_METADATA_PREFIXES):
            if line.startswith(("rename to ", "copy to ")):
                path = _unescape_path(raw_line).split(" ", 2)[2].strip('"')
            rows += wrap_text(line.replace("GIT binary patch", "binary"), "dim", width)
    return rows


def _unescape_path(line: bytes) -> str:
    """Return `line` as text. Git quotes non-ASCII names with octal escapes."""
    unescaped_line = re.sub(rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), line)
    return unescaped_line.decode(errors="replace")


def _parse_file_name(header: bytes) -> str:
    """Return the name in `diff --git a/x b/x`, or both names if they differ."""
    paths_text = _unescape_path(header).removeprefix("diff --git ")
    old_path, new_path = (
        half.strip(' "')[2:]
        for half in (paths_text[: len(paths_text) // 2], paths_text[len(paths_text) // 2 :])
    )
    return new_path if old_path == new_path else paths_text
