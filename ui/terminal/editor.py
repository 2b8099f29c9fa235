"""A multiline text editor with readline key bindings, undo and history."""

import re
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache

import wcwidth

from travis.text import escape_unprintable, format_count
from travis.ui.terminal.keys import Key
from travis.ui.terminal.styled_text import (
    PROMPT_PREFIX,
    Row,
    count_fitting_characters,
    iter_line_ranges,
    measure_text,
)

NEWLINE_KEYS = ("shift enter", "meta enter", "ctrl enter", "ctrl j")
# A paste that exceeds either limit is represented in the text by a short label.
_MAX_INLINE_PASTE_LINES, _MAX_INLINE_PASTE_CHARACTERS = 10, 1000
_PASTE_LABEL_PATTERN = re.compile(r"\[paste \d+: [\d,]+ \w+\]")


class Editor:
    def __init__(self, text: str = "", history: Sequence[str] = ()) -> None:
        self.text, self.cursor, self.history = text, len(text), list(history)
        self._wrap_width = 76
        self._goal_column: int | None = None  # preserved across Up and Down
        self._history_offset = 0  # entries back from the end; 0 when not browsing
        self._saved_draft = ""  # the text before history browsing started
        self._kill_buffer = ""
        self._undo_stack: deque[tuple[str, int]] = deque(maxlen=200)
        self._pastes: dict[str, str] = {}

    @property
    def expanded_text(self) -> str:
        return _PASTE_LABEL_PATTERN.sub(
            lambda label: self._pastes.get(label[0], label[0]), self.text
        )

    @property
    def is_browsing_history(self) -> bool:
        return self._history_offset > 0 and self.text == self.history[-self._history_offset]

    def set_text(self, text: str) -> None:
        self.replace_range(0, len(self.text), text)
        self._history_offset = 0

    def commit_text(self) -> str:
        """Clear the editor, add its text to the history, and return it with pastes expanded."""
        expanded_text = self.expanded_text
        if expanded_text.strip() and self.history[-1:] != [self.text]:
            self.history.append(self.text)
        self.set_text("")
        return expanded_text

    def replace_range(self, start: int, end: int, text: str, undoable: bool = True) -> None:
        if undoable and self.text[start:end] != text:
            self._undo_stack.append((self.text, self.cursor))
        self.text, self.cursor = self.text[:start] + text + self.text[end:], start + len(text)
        self._goal_column = None

    def paste(self, text: str) -> None:
        line_count = text.rstrip("\n").count("\n") + 1
        if line_count > _MAX_INLINE_PASTE_LINES or len(text) > _MAX_INLINE_PASTE_CHARACTERS:
            size_text = (
                format_count(line_count, "line")
                if line_count > 1
                else format_count(len(text), "character")
            )
            label = f"[paste {len(self._pastes) + 1}: {size_text}]"
            self._pastes[label], text = text, label
        self.replace_range(self.cursor, self.cursor, text)

    def handle_key(self, key: Key) -> None:
        name, cursor = key.name, self.cursor
        if len(name) == 1 or name in NEWLINE_KEYS:
            character = name if len(name) == 1 else "\n"
            self.replace_range(
                cursor, cursor, character, undoable=not cursor or character.isspace()
            )
        elif name == "paste":
            self.paste(key.data)
        elif name in _MOVE_BINDINGS:
            self.cursor, self._goal_column = _MOVE_BINDINGS[name](self), None
        elif name in _DELETE_BINDINGS:
            start, end = sorted((cursor, _DELETE_BINDINGS[name](self)))
            self._kill_buffer = (
                self.text[start:end] if " " in name and start < end else self._kill_buffer
            )
            self.replace_range(start, end, "")
        elif name in _VERTICAL_OFFSETS:
            self._move_vertically(_VERTICAL_OFFSETS[name])
        elif name == "ctrl y":
            self.replace_range(cursor, cursor, self._kill_buffer)
        elif name in _UNDO_KEYS and self._undo_stack:
            self.text, self.cursor = self._undo_stack.pop()

    def render(
        self, width: int, max_rows: int, placeholder: str = ""
    ) -> tuple[list[Row], int, int]:
        """Return up to `max_rows` rows around the cursor, and the cursor's row and column."""
        self._wrap_width = max(2, width - 4)
        row_ranges, row, column = self._locate_cursor()
        first_index = max(0, min(row - max_rows // 2, len(row_ranges) - max_rows))
        visible_ranges, rows = row_ranges[first_index : first_index + max_rows], list[Row]()
        for index, (start, end) in enumerate(visible_ranges, first_index):
            if index == first_index:
                scroll_indicator = "↑"
            elif index == first_index + max_rows - 1 < len(row_ranges) - 1:
                scroll_indicator = "↓"
            else:
                scroll_indicator = ""
            prefix = ("dim", f"{scroll_indicator:2}") if index else ("accent bold", PROMPT_PREFIX)
            text = _replace_unprintable(self.text[start:end])
            rows.append((prefix, ("text", text) if self.text else ("dim", placeholder)))
        return rows, row - first_index, column + 2

    def _locate_cursor(self) -> tuple[list[tuple[int, int]], int, int]:
        row_ranges = _compute_row_ranges(self.text, self._wrap_width)
        row = bisect_right(row_ranges, self.cursor, key=lambda row_range: row_range[0]) - 1
        return (
            row_ranges,
            row,
            measure_text(_replace_unprintable(self.text[row_ranges[row][0] : self.cursor])),
        )

    def _move_vertically(self, row_delta: int) -> None:
        row_ranges, row, column = self._locate_cursor()
        if 0 <= row + row_delta < len(row_ranges) and not (
            self.is_browsing_history and self.cursor == len(self.text)
        ):
            column = self._goal_column = column if self._goal_column is None else self._goal_column
            start, end = row_ranges[row + row_delta]
            if row_ranges[row + row_delta + 1 :][:1] and row_ranges[row + row_delta + 1][0] == end:
                # At a soft wrap, index `end` belongs to the next row.
                end = max(start, wcwidth.grapheme_boundary_before(self.text, end))
            self.cursor = start + count_fitting_characters(
                _replace_unprintable(self.text[start:end]), column
            )
            return
        history_offset = (self._history_offset if self.is_browsing_history else 0) - row_delta
        if 0 <= history_offset <= len(self.history):
            self._saved_draft = self._saved_draft if self.is_browsing_history else self.text
            self.set_text(self.history[-history_offset] if history_offset else self._saved_draft)
            self._history_offset = history_offset

    def find_previous_boundary(self) -> int:
        label = _PASTE_LABEL_PATTERN.match(self.text, max(0, self.text.rfind("[", 0, self.cursor)))
        if label and label.end() == self.cursor and label[0] in self._pastes:
            return label.start()
        return wcwidth.grapheme_boundary_before(self.text, self.cursor) if self.cursor else 0

    def find_next_boundary(self) -> int:
        label = _PASTE_LABEL_PATTERN.match(self.text, self.cursor)
        if label and label[0] in self._pastes:
            return label.end()
        return self.cursor + len(next(wcwidth.iter_graphemes(self.text[self.cursor :]), ""))

    def find_line_start(self) -> int:
        return self.text.rfind("\n", 0, self.cursor) + 1

    def find_line_end(self) -> int:
        return f"{self.text}\n".index("\n", self.cursor)

    def find_word_start(self, word_pattern: str = r"\W*\w*") -> int:
        return self.cursor - _get_match_length(word_pattern, self.text[: self.cursor][::-1])

    def find_word_end(self) -> int:
        return self.cursor + _get_match_length(r"\W*\w*", self.text[self.cursor :])


def _get_match_length(pattern: str, text: str) -> int:
    return match.end() if (match := re.match(pattern, text)) else 0


def _replace_unprintable(line: str) -> str:
    """Replace each unprintable character with one character, so that indices are preserved."""
    if line.isprintable():
        return line
    return "".join(
        "→"
        if character == "\t"
        else character
        if escape_unprintable(character) == character
        else "\ufffd"
        for character in line
    )


@lru_cache(maxsize=2)
def _compute_row_ranges(text: str, wrap_width: int) -> list[tuple[int, int]]:
    row_ranges, offset = [], 0
    for line in text.split("\n"):
        row_ranges += [
            (offset + start, offset + end) for start, end in _compute_line_ranges(line, wrap_width)
        ]
        offset += len(line) + 1
    return row_ranges


@lru_cache(maxsize=4096)
def _compute_line_ranges(line: str, wrap_width: int) -> list[tuple[int, int]]:
    return list(iter_line_ranges(_replace_unprintable(line), wrap_width))


_MOVE_BINDINGS: dict[str, Callable[[Editor], int]] = {
    **dict.fromkeys(("left", "ctrl b"), Editor.find_previous_boundary),
    **dict.fromkeys(("right", "ctrl f"), Editor.find_next_boundary),
    **dict.fromkeys(("home", "ctrl a"), Editor.find_line_start),
    **dict.fromkeys(("end", "ctrl e"), Editor.find_line_end),
    **dict.fromkeys(("ctrl left", "meta left", "meta b"), Editor.find_word_start),
    **dict.fromkeys(("ctrl right", "meta right", "meta f"), Editor.find_word_end),
    "page up": lambda editor: 0,
    "page down": lambda editor: len(editor.text),
}
_DELETE_BINDINGS: dict[str, Callable[[Editor], int]] = {
    **dict.fromkeys(("backspace", "shift backspace", "ctrl h"), Editor.find_previous_boundary),
    **dict.fromkeys(("delete", "ctrl d"), Editor.find_next_boundary),
    **dict.fromkeys(("meta backspace", "ctrl backspace"), Editor.find_word_start),
    "meta d": Editor.find_word_end,
    "ctrl w": lambda editor: editor.find_word_start(r"\s*\S*"),
    "ctrl u": lambda editor: min(editor.find_line_start(), editor.find_previous_boundary()),
    "ctrl k": lambda editor: max(editor.find_line_end(), editor.find_next_boundary()),
}
_VERTICAL_OFFSETS = {"up": -1, "ctrl p": -1, "down": 1, "ctrl n": 1}
_UNDO_KEYS = ("ctrl _", "ctrl -", "ctrl /")
EDITOR_KEYS = frozenset(
    [*_MOVE_BINDINGS, *_DELETE_BINDINGS, *_VERTICAL_OFFSETS, *_UNDO_KEYS, *NEWLINE_KEYS, "ctrl y"]
)
