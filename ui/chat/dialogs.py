"""Modal dialogs, which replace the editor until they are closed."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import trio

from travis.actors.types.ui_interface import Component
from travis.ui.terminal.editor import NEWLINE_KEYS, Editor
from travis.ui.terminal.keys import Key
from travis.ui.terminal.styled_text import (
    BLANK_ROW,
    Row,
    fit_row,
    highlight_row,
    justify_row,
    measure_text,
    render_extension_content,
    render_horizontal_rule,
    wrap_spans,
    wrap_text,
)

_MAX_VISIBLE_OPTIONS = 10
_STEP_OFFSETS = {"up": -1, "ctrl p": -1, "shift tab": -1, "down": 1, "ctrl n": 1, "tab": 1}
_DIFF_STYLES = {"+": "toolDiffAdded", "-": "toolDiffRemoved"}
_JUMP_OFFSETS = {
    "page up": -_MAX_VISIBLE_OPTIONS,
    "page down": _MAX_VISIBLE_OPTIONS,
    "home": -(2**31),
    "end": 2**31,
}


class MenuOption(NamedTuple):
    label: str
    description: str = ""


class RenderedView(NamedTuple):
    rows: list[Row]
    cursor: tuple[int, int] | None = None

    def prepend_rows(self, rows_above: Sequence[Row]) -> RenderedView:
        cursor = self.cursor and (self.cursor[0] + len(rows_above), self.cursor[1])
        return RenderedView([*rows_above, *self.rows], cursor)


def render_menu(
    options: Sequence[MenuOption], selected_index: int, width: int, max_options: int
) -> list[Row]:
    """Render up to `max_options` around `selected_index`. The selection may use two rows."""
    first_index = max(0, min(selected_index - max_options // 2, len(options) - max_options))
    visible_options, rows = options[first_index : first_index + max_options], list[Row]()
    max_label_width = max(
        (measure_text(option.label[:200]) for option in visible_options), default=0
    )
    for index, (label, description) in enumerate(visible_options, first_index):
        prefix: Row = (("accent bold", "→ " if index == selected_index else "  "),)
        description_width = measure_text(description) + 2 if description else 0
        label_width = min(max_label_width, width - 2 - min(description_width, width // 3))
        label_span = ("text bold" if index == selected_index else "text", label[: 4 * width])
        row = (
            *prefix,
            *fit_row((label_span,), label_width),
            (
                "muted" if index == selected_index else "dim",
                f"  {description}" if description else "",
            ),
        )
        lines = [row]
        if index == selected_index and measure_text(label_span[1]) > label_width:
            lines = wrap_spans([label_span, row[-1]], width, prefix)[:2]
        rows += [
            highlight_row(fit_row(line, width)) if index == selected_index else fit_row(line, width)
            for line in lines
        ]
    return rows


def render_heading(title: str, width: int) -> list[Row]:
    question, _, details = title.partition("\n")
    rows = [
        render_horizontal_rule(width, style="borderAccent"),
        *wrap_text(question, "accent bold", width),
    ]
    details, diff_separator, diff = details.partition("\ndiff: \n")
    rows += wrap_text(details, "text", width) if details else []
    for line in diff.split("\n") if diff_separator else ():
        rows += wrap_text(
            line[3:], _DIFF_STYLES.get(line[2:3], "text"), width, (("dim", line[:3]),), False
        )
    return rows


class Dialog(ABC):
    def __init__(self, title: str = "") -> None:
        self.title, self.closed = title, trio.Event()
        self.result: object = None

    def close(self, result: object = None) -> None:
        if not self.closed.is_set():
            self.result = result
            self.closed.set()

    @abstractmethod
    def handle_key(self, key: Key) -> None: ...

    @abstractmethod
    def render(self, width: int, height: int) -> RenderedView: ...


class PickerDialog(Dialog):
    """A searchable list whose result is an option's index. `preview` renders the selection."""

    def __init__(
        self,
        title: str,
        options: Sequence[MenuOption],
        initial_index: int = 0,
        preview: Callable[[int, int], list[Row]] | None = None,
    ) -> None:
        super().__init__(title)
        self._options, self._preview = options, preview
        self._matching_indices, self._selected_index = list(range(len(options))), initial_index
        self._search_editor = Editor()

    def handle_key(self, key: Key) -> None:
        if key.name == "esc":
            self.close()
        elif key.name in ("enter", "ctrl j"):
            if self._matching_indices:
                self.close(self._matching_indices[self._selected_index])
        elif key.name in _STEP_OFFSETS:
            self._selected_index = (self._selected_index + _STEP_OFFSETS[key.name]) % max(
                1, len(self._matching_indices)
            )
        elif key.name in _JUMP_OFFSETS:
            self._selected_index = max(
                0,
                min(
                    self._selected_index + _JUMP_OFFSETS[key.name], len(self._matching_indices) - 1
                ),
            )
        elif key.name not in NEWLINE_KEYS:
            previous_query = self._search_editor.text
            self._search_editor.handle_key(key)
            if self._search_editor.text != previous_query:
                self._filter_options(self._search_editor.expanded_text.casefold())

    def _filter_options(self, query: str) -> None:
        texts = [" ".join(option).casefold() for option in self._options]
        # Tokens of one or two letters must start a word, or `n` for "no" would match "Allow once".
        patterns = [
            re.compile(rf"\b{token}" if re.fullmatch("[a-z]{1,2}", token) else re.escape(token))
            for token in query.split()
        ]
        matching_indices = [
            index
            for index, text in enumerate(texts)
            if all(pattern.search(text) for pattern in patterns)
        ]
        self._matching_indices, self._selected_index = (
            sorted(matching_indices, key=lambda index: not texts[index].startswith(query)),
            0,
        )

    def render(self, width: int, height: int) -> RenderedView:
        heading_rows, matching_indices = render_heading(self.title, width), self._matching_indices
        preview_rows = (
            self._preview(matching_indices[self._selected_index], width)
            if self._preview and matching_indices
            else []
        )
        max_options = max(1, min(_MAX_VISIBLE_OPTIONS, height - len(heading_rows) - 5))
        options = [self._options[index] for index in matching_indices]
        body = render_menu(options, self._selected_index, width, max_options) or [
            (("warning", "  Nothing matches."),)
        ]
        body += preview_rows[: max(0, height - len(heading_rows) - len(body) - 4)]
        position_text = ""
        if len(matching_indices) > max_options:
            position_text = f" {self._selected_index + 1}/{len(matching_indices):,}"
        key_hints = "↑↓ move · Enter choose · Esc cancel"
        key_hints = key_hints if len(key_hints + position_text) <= width else "↑↓ · Enter · Esc"
        body += [BLANK_ROW, justify_row((("dim", key_hints),), (("dim", position_text),), width)]
        if len(self._options) <= max_options and not self._search_editor.text:
            return RenderedView([*heading_rows, BLANK_ROW, *body])
        search_rows, row, column = self._search_editor.render(width, 1, "Type to search")
        return RenderedView([*search_rows, *body], (row, column)).prepend_rows(heading_rows)


class TextInputDialog(Dialog):
    """A text field whose result is the entered text. It is multiline if `prefill` is given."""

    def __init__(
        self, title: str, placeholder: str = "", secret: bool = False, prefill: str | None = None
    ) -> None:
        super().__init__(title)
        self._placeholder, self._secret, self._multiline = placeholder, secret, prefill is not None
        self._editor = Editor(prefill or "")

    def handle_key(self, key: Key) -> None:
        if key.name == "esc":
            self.close()
        elif key.name == "enter" or (key.name in NEWLINE_KEYS and not self._multiline):
            self.close(self._editor.expanded_text)
        elif key.name == "paste" and not self._multiline:
            self._editor.paste(key.data.strip().replace("\n", " "))
        else:
            self._editor.handle_key(key)

    def render(self, width: int, height: int) -> RenderedView:
        heading_rows, editor = render_heading(self.title, width), self._editor
        if self._secret:
            editor = Editor("•" * min(len(editor.expanded_text), max(1, width - 4)))
        rows, row, column = editor.render(
            width, max(1, height - len(heading_rows) - 3), self._placeholder
        )
        newline_hint = "Alt-Enter new line · " if self._multiline else ""
        key_hints = f"Enter accept · {newline_hint}Esc cancel"
        return RenderedView(
            [*rows, BLANK_ROW, *wrap_text(key_hints, "dim", width)], (row, column)
        ).prepend_rows(heading_rows)


class ExtensionDialog(Dialog):
    """A dialog drawn by an extension's component. Ctrl-C always closes it."""

    def __init__(self, factory: Callable[[Callable[[object], None]], Component]) -> None:
        super().__init__()
        self._component = factory(self.close)
        self.error: Exception | None = None

    def handle_key(self, key: Key) -> None:
        if not (handler := getattr(self._component, "handle_input", None)):
            return self.close() if key.name in ("esc", "enter") else None
        try:
            handler("\x1b" if key.name == "esc" else key.data)
        except Exception as error:
            self.error = error
            self.close()
        return None

    def render(self, width: int, height: int) -> RenderedView:
        return RenderedView(
            [
                render_horizontal_rule(width, style="borderAccent"),
                *render_extension_content(self._component, width),
            ][:height]
        )
