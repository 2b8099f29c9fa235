"""The line cursor of the Diff page, and the user's comments until they are sent."""

from collections import defaultdict
from collections.abc import Mapping

from travis.ui.dashboard.diff_page import DiffLine, DiffRows
from travis.ui.terminal.styled_text import Row, wrap_text


class DiffComments:
    def __init__(self) -> None:
        self.by_task_id: dict[str, dict[DiffLine, str]] = defaultdict(dict)
        self._cursor_index = 0  # in `DiffRows.lines`
        self._should_reveal_cursor = False

    @property
    def unsent_count(self) -> int:
        return sum(map(len, self.by_task_id.values()))

    def set_comment(self, task_id: str, line: DiffLine, text: str) -> None:
        """Add or replace the comment on `line`. An empty `text` removes it."""
        if text:
            self.by_task_id[task_id][line] = text
        else:
            self.by_task_id[task_id].pop(line, None)

    def get_cursor_line(self, diff: DiffRows) -> DiffLine:
        return diff.lines[min(self._cursor_index, len(diff.lines) - 1)][0]

    def move_cursor(self, diff: DiffRows, offset: int) -> bool:
        """Move the cursor by `offset` lines. Return False if it stopped at the first or last."""
        target_index = self._cursor_index + offset
        self._cursor_index = max(0, min(target_index, len(diff.lines) - 1))
        self._should_reveal_cursor = self._cursor_index == target_index
        return self._should_reveal_cursor

    def insert_comments(
        self, task_id: str, diff: DiffRows, width: int
    ) -> tuple[list[Row], list[range]]:
        """Return (`diff` with each comment under its line, the rows of each line and comment)."""
        comments = self.by_task_id.get(task_id, {})
        rows, line_ranges, shift = list(diff), [], 0
        for line, row_range in diff.lines:
            start_index = row_range.start + shift
            if text := comments.get(line):
                comment_rows = wrap_text(text, "warning", width, (("warning", " └ "),))
                rows[row_range.stop + shift : row_range.stop + shift] = comment_rows
                shift += len(comment_rows)
            line_ranges.append(range(start_index, row_range.stop + shift))
        return rows, line_ranges

    def locate_cursor(self, line_ranges: list[range], viewport: range) -> tuple[range, int]:
        """Return (the cursor's rows, the index of the first row to show).

        If the cursor has moved, `viewport` follows it. Otherwise the cursor follows `viewport`.
        """
        first_index, index = viewport.start, min(self._cursor_index, len(line_ranges) - 1)
        if self._should_reveal_cursor:
            first_index = max(first_index, line_ranges[index].stop - len(viewport))
            first_index = min(first_index, line_ranges[index].start)
        elif visible := [i for i, rows in enumerate(line_ranges) if rows.start in viewport]:
            index = max(visible[0], min(index, visible[-1]))
        self._cursor_index, self._should_reveal_cursor = index, False
        return line_ranges[index], first_index


def format_location(line: DiffLine) -> str:
    return f"{line.path}:{line.number}{' (removed line)' if line.text.startswith('-') else ''}"


def format_correction(text: str, comments: Mapping[DiffLine, str]) -> str:
    """Return one message for the worker with `text` and every comment."""
    paragraphs = [
        f"{format_location(line)}\n> {line.text}\n{comment}"
        for line, comment in sorted(comments.items())
    ]
    heading = "Address each of these comments on your diff." if comments else ""
    return "\n\n".join(filter(None, [text, heading, *paragraphs]))
