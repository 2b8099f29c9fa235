"""The dashboard's root widget: layout, selection and scrolling. Nothing here blocks."""

import sys
from collections.abc import Callable
from typing import Any

import urwid

from travis.callbacks import ignore
from travis.text import format_count
from travis.ui.dashboard import overview, task_table
from travis.ui.dashboard.actions import ACTIONS, COMMENT_SENDING_KEYS
from travis.ui.dashboard.diff_comments import DiffComments
from travis.ui.dashboard.diff_page import DiffRows
from travis.ui.dashboard.list_model import COLLAPSED_ENTRY_KEY, ListEntry, build_entries
from travis.ui.dashboard.pages import Page, create_pages
from travis.ui.dashboard.prompt_panel import PromptPanel, render_key_hints
from travis.ui.dashboard.urwid_canvas import build_canvas
from travis.ui.terminal import styled_text
from travis.ui.terminal.styled_text import (
    BLANK_ROW,
    BOLD,
    Row,
    fit_row,
    justify_row,
    measure_row,
    wrap_text,
)

KEY_BINDING_HELP = {
    "↑ ↓ j k": "Choose a task, or scroll an open page",
    "g G": "Go to the first or the last",
    "← → Tab 1-7": "Change the page",
    "PgUp PgDn": "Move by a screenful",
    "K J": "Scroll the page under the list",
    "Enter": "Open the page on the whole screen",
    "Esc": "Go back, or clear the filter",
    "/": "Filter by name, state, model, objective or id",
    "n": "Hand off a new task, in plain language",
    "m": "Comment on a line of the diff. c or s sends all comments",
    **{action.key: f"{action.name.capitalize()}. {action.description}" for action in ACTIONS},
    "?": "Show these keys",
    "q": "Quit. Workers keep running",
}
_MAX_OFFSET = sys.maxsize
_STEP_OFFSETS = {
    "up": -1,
    "k": -1,
    "down": 1,
    "j": 1,
    "home": -_MAX_OFFSET,
    "g": -_MAX_OFFSET,
    "end": _MAX_OFFSET,
    "G": _MAX_OFFSET,
}
_PAGE_OFFSETS = {"left": -1, "shift tab": -1, "right": 1, "tab": 1}
_MIN_SPLIT_HEIGHT = 18  # rows; a shorter screen shows the list or a page, not both
_MARGIN: Row = (("text", " "),)
_RULE_FILL = ("border", "─")


class DashboardScreen(urwid.Widget):
    _sizing = frozenset([urwid.BOX])

    def __init__(self, scope_label: str, selected_key: str = "") -> None:
        super().__init__()
        self.data, self.pages = task_table.DashboardData(), create_pages()
        self.entries: list[ListEntry] = []
        self.selected_key, self.filter_text, self.is_expanded = selected_key, "", False
        self.page = self.pages[0]
        self.is_page_maximized = self.is_help_visible = self.is_editing_filter = False
        self.panels: list[PromptPanel] = []  # only the first is shown
        self.diff_comments = DiffComments()
        self.notice: Row = BLANK_ROW
        self.width = 80
        self.on_draw: Callable[[], object] = ignore
        self._scope_label, self._selected_index, self._first_visible_index = scope_label, 0, 0
        self._page_cache: dict[str, tuple[str, list[Row]]] = {}  # page name -> (entry key, rows)
        self._table = task_table.TaskTable(self.width, self.entries, self.data)
        self._scroll_offset: int | None = None  # None for the page's default position
        self._list_height = self._page_height = self._max_scroll_offset = 1

    @property
    def selected_entry(self) -> ListEntry | None:
        return self.entries[self._selected_index] if self.entries else None

    @property
    def page_width(self) -> int:
        return self.width - 3  # a margin on each side, and the scroll bar

    @property
    def can_load_page(self) -> bool:
        """Whether the current page applies to the selected entry."""
        entry = self.selected_entry
        return bool(entry and entry.group and (entry.task_row or self.page.supports_runs))

    @property
    def open_diff(self) -> DiffRows | None:
        """The selected task's diff, if it fills the screen and has lines to comment on."""
        key, content = self._page_cache.get(self.page.name, ("", []))
        entry = self.selected_entry
        is_open = self.is_page_maximized and not self.is_help_visible
        if is_open and entry and entry.task_row and key == entry.key:
            return content if isinstance(content, DiffRows) and content.lines else None
        return None

    def redraw(self) -> None:
        self._invalidate()

    def set_data(self, dashboard_data: task_table.DashboardData) -> None:
        """Replace the data. The selection follows its task if the list is reordered."""
        self.data, self.entries = (
            dashboard_data,
            build_entries(dashboard_data.snapshot, self.filter_text, self.is_expanded),
        )
        matching_indices = [
            index for index, entry in enumerate(self.entries) if entry.key == self.selected_key
        ]
        matching_indices = matching_indices or [
            index
            for index, entry in enumerate(self.entries)
            if entry.contains_id(self.selected_key)
        ]
        if (
            matching_indices
            and self.entries[matching_indices[0]].key == COLLAPSED_ENTRY_KEY != self.selected_key
        ):
            self.is_expanded = True
            self.set_data(dashboard_data)
        else:
            self._table = task_table.TaskTable(self.width, self.entries, self.data)
            self.select_index(matching_indices[0] if matching_indices else self._selected_index)

    def set_page_content(self, page: Page, entry_key: str, content: list[Row]) -> None:
        if self._page_cache.get(page.name) != (entry_key, content):
            self._page_cache[page.name] = (entry_key, content)
            self.redraw()

    def select_index(self, index: int, direction: int = 1) -> None:
        # Entry 0 is a heading, unless it is the only entry.
        index = min(max(1, index), len(self.entries) - 1)
        if self.entries:
            if self.entries[index].kind == "heading":
                index += 1 if direction > 0 else -1
            if self.entries[index].key != self.selected_key:
                self.selected_key, self._scroll_offset = self.entries[index].key, None
        self._selected_index = index
        self.redraw()

    def move_selection(self, offset: int) -> None:
        self.select_index(self._selected_index + offset, offset)

    def handle_navigation_key(self, key: str) -> bool:
        """Handle `key` if it is a navigation key, and return whether it was."""
        scrolls_page = self.is_page_maximized or self.is_help_visible
        page_size = max(1, (self._page_height if scrolls_page else self._list_height) - 1)
        if offset := {**_STEP_OFFSETS, "page up": -page_size, "page down": page_size}.get(key):
            if not ((diff := self.open_diff) and self.diff_comments.move_cursor(diff, offset)):
                (self._scroll_by if scrolls_page else self.move_selection)(offset)
        elif key in ("K", "J"):
            self._scroll_by(max(1, self._page_height // 2) * (1 if key == "J" else -1))
        elif key in _PAGE_OFFSETS or key in tuple("1234567"):
            index = (
                self.pages.index(self.page) + _PAGE_OFFSETS[key]
                if key in _PAGE_OFFSETS
                else int(key) - 1
            )
            self.page = self.pages[index % len(self.pages)]
            self._scroll_offset, self.is_help_visible = None, False
        elif key == "?" or (self.is_help_visible and key in ("esc", "enter", "q")):
            self.is_help_visible, self._scroll_offset = not self.is_help_visible, None
        elif key == "enter" or (key == "esc" and self.is_page_maximized):
            self.is_page_maximized = not self.is_page_maximized and bool(self.selected_entry)
        elif key in ("/", "esc"):
            self.is_editing_filter = key == "/"
            self.is_page_maximized = self.is_help_visible = False
            self.set_filter(self.filter_text if self.is_editing_filter else "")
        else:
            return False
        return True

    def set_filter(self, text: str) -> None:
        self.filter_text = text[:200]
        self.set_data(self.data)

    def handle_filter_key(self, key: str) -> None:
        self.is_editing_filter = key not in ("enter", "esc")
        if key in ("up", "down"):
            self.move_selection(_STEP_OFFSETS[key])
        filter_by_key = {"backspace": self.filter_text[:-1], "esc": "", "ctrl u": ""}
        self.set_filter(filter_by_key.get(key, self.filter_text + (key if len(key) == 1 else "")))

    def _scroll_by(self, offset: int) -> None:
        """Scroll by `offset` rows. Rendering clamps the result, once the page is measured."""
        self._scroll_offset = max(0, self._effective_scroll_offset + offset)

    @property
    def _should_follow_tail(self) -> bool:
        return self.page.follows_tail and not self.is_help_visible

    @property
    def _effective_scroll_offset(self) -> int:
        if self._scroll_offset is not None:
            return self._scroll_offset
        return self._max_scroll_offset if self._should_follow_tail else 0

    def render(self, size: Any, focus: bool = False) -> urwid.Canvas:
        width, height = size
        if width != self.width:
            self.width, self._table = width, task_table.TaskTable(width, self.entries, self.data)
        self.on_draw()
        if width < 20 or height < 8:
            return build_canvas([(("muted", "Too small"),), *[BLANK_ROW] * (height - 1)], width)
        header_rows = task_table.render_totals(self._scope_label, self.data, width)
        if warning := self.data.snapshot.warning:
            header_rows += wrap_text(warning, "error" + BOLD, width - 1, _MARGIN)[:2]
        footer_canvas = (
            self.panels[0].render(width, min(height - len(header_rows), max(8, height * 2 // 3)))
            if self.panels
            else build_canvas(self._render_footer(width), width)
        )
        available_height = height - len(header_rows) - footer_canvas.rows()
        footer_gap = 1 if height >= 30 else 0
        body = (
            self._render_body(width, available_height - footer_gap, height)
            + [BLANK_ROW] * available_height
        )[: max(0, available_height)]
        upper_canvas = build_canvas((header_rows + body)[: height - footer_canvas.rows()], width)
        return urwid.CanvasCombine([(upper_canvas, None, False), (footer_canvas, None, True)])

    def _render_body(self, width: int, available_height: int, height: int) -> list[Row]:
        if self.is_help_visible:
            keys = [
                (fit_row((("accent" + BOLD, key),), 13), text)
                for key, text in KEY_BINDING_HELP.items()
            ]
            content = [
                row for key, text in keys for row in wrap_text(text, "text", self.page_width, key)
            ]
            return self._render_viewport(
                self._render_title((("text" + BOLD, "Keys"),)), content, width, available_height
            )
        if not self.selected_entry:
            text = f"Nothing matches {self.filter_text}. Esc clears the filter."
            text = (
                text if self.filter_text else "Nothing has been handed off here. Press n to begin."
            )
            return [BLANK_ROW, *wrap_text(text, "muted", width - 1, _MARGIN)]
        if self.is_page_maximized:
            return self._render_detail(self.selected_entry, width, available_height)
        if height < _MIN_SPLIT_HEIGHT:
            return self._render_list(width, available_height)
        # Derived from the full height, so that opening a panel does not resize the list.
        list_height = (height - 2) * 11 // 20
        # Separate the sections with blank rows if there is enough height.
        use_spacing = len(self.entries) + 5 <= list_height
        padding = [BLANK_ROW] if use_spacing else []
        list_rows = [
            *padding,
            *self._render_list(width, min(list_height, available_height), use_spacing),
            *padding,
        ][:available_height]
        return list_rows + self._render_detail(
            self.selected_entry, width, available_height - len(list_rows)
        )

    def _render_list(
        self, width: int, available_height: int, use_spacing: bool = False
    ) -> list[Row]:
        self._list_height = height = max(1, available_height - 1)
        margin = min(1, (height - 1) // 2)
        first_index = min(
            max(self._first_visible_index, self._selected_index + margin - height + 1),
            self._selected_index - margin,
        )
        self._first_visible_index = first_index = max(
            0, min(first_index, len(self.entries) - height)
        )
        visible_rows = [self._table.render_header()]
        for index, entry in enumerate(
            self.entries[first_index : first_index + height], first_index
        ):
            row = self._table.render_row(entry)
            if use_spacing and index > 0 and entry.kind == "heading":
                visible_rows.append(BLANK_ROW)
            visible_rows.append(
                styled_text.highlight_row((("accent", "▌"), *row[1:]))
                if index == self._selected_index
                else row
            )
        return visible_rows

    def _render_title(self, name: Row) -> Row:
        return (("border", "─ "), *name, ("text", " "))

    def _render_detail(self, entry: ListEntry, width: int, available_height: int) -> list[Row]:
        hidden_count = len(self.entries) - self._first_visible_index - self._list_height
        overflow_hint = BLANK_ROW
        if hidden_count > 0 and not self.is_page_maximized:
            overflow_hint = (("dim", f" ↓ {hidden_count:,} more "), _RULE_FILL)
        name: Row = (("text" + BOLD, entry.title),)
        if entry.task_row and self.is_page_maximized:
            name += (("text", "  "), *task_table.render_state_cell(entry.task_row.view))
        title = justify_row(self._render_title(name), overflow_hint, width, _RULE_FILL)
        content = self._get_page_content(entry)
        if isinstance(content, DiffRows):
            content = self._render_diff(entry, content, max(1, available_height - 2))
        tabs = self._render_tabs(width)
        return [title, *self._render_viewport(tabs, content, width, available_height - 1)]

    def _render_diff(self, entry: ListEntry, diff: DiffRows, height: int) -> list[Row]:
        """Return `diff` with its comments and cursor, and scroll to a cursor that has moved."""
        rows, line_ranges = self.diff_comments.insert_comments(entry.key, diff, self.page_width)
        if self.open_diff:
            offset = min(self._effective_scroll_offset, max(0, len(rows) - height))
            cursor_range, self._scroll_offset = self.diff_comments.locate_cursor(
                line_ranges, range(offset, offset + height)
            )
            for index in cursor_range:
                rows[index] = styled_text.highlight_row(fit_row(rows[index], self.page_width))
        return rows

    def _render_tabs(self, width: int) -> Row:
        tabs: list[Row] = [
            styled_text.highlight_row((("accent" + BOLD, f" {number} {page.name} "),))
            if page is self.page
            else (("dim", f" {number} "), ("muted", f"{page.name} " if width >= 76 else ""))
            for number, page in enumerate(self.pages, 1)
        ]
        return tuple(span for tab in tabs for span in tab)

    def _get_page_content(self, entry: ListEntry) -> list[Row]:
        if self.page.load_rows is None:
            return overview.render_overview(entry, self.data, self.page_width)
        if not self.can_load_page:
            return [(("dim", "Choose one task to see this."),)]
        key, content = self._page_cache.get(self.page.name, ("", []))
        return content if key == entry.key else [(("dim", "…"),)]

    def _render_viewport(
        self, title: Row, content: list[Row], width: int, available_height: int
    ) -> list[Row]:
        self._page_height = height = max(1, available_height - 1)
        self._max_scroll_offset = max_offset = max(0, len(content) - height)
        offset = min(self._effective_scroll_offset, max_offset)
        self._scroll_offset = None if self._should_follow_tail and offset == max_offset else offset
        visible_rows = [_MARGIN + row for row in content[offset : offset + height]]
        if max_offset:  # a scroll bar
            thumb_size = max(1, height * height // len(content))
            thumb_start = (height - thumb_size) * offset // max_offset
            scrollbar_spans = [
                ("muted", "┃") if 0 <= index - thumb_start < thumb_size else ("border", "│")
                for index in range(height)
            ]
            visible_rows = [
                (*fit_row(row, width - 1), scrollbar_span)
                for row, scrollbar_span in zip(visible_rows, scrollbar_spans, strict=True)
            ]
        return [
            fit_row(title, width, False, _RULE_FILL) if self.is_help_visible else title,
            *visible_rows,
        ]

    def _render_footer(self, width: int) -> list[Row]:
        status_rows = [
            row for style, text in self.notice for row in wrap_text(text, style, width - 1, _MARGIN)
        ][:4]
        if self.filter_text or self.is_editing_filter:
            match_count = sum(entry.kind == "task" for entry in self.entries)
            filter_row = (
                ("accent" + BOLD, " / "),
                ("text", self.filter_text),
                ("accent", "▏" if self.is_editing_filter else ""),
            )
            status_rows.append(
                justify_row(filter_row, (("dim", f" {match_count:,} found "),), width)
            )
        if self.is_editing_filter:
            return [*status_rows, render_key_hints([("Enter", "keep"), ("Esc", "clear")], width)]
        if self.is_help_visible:
            return [*status_rows, render_key_hints([("Esc", "back")], width)]
        fixed_hints = render_key_hints([("?", "help"), ("q", "quit ")], width)
        key_hints = [
            (action.key, action.name)
            for action in ACTIONS
            if action.get_applicable_rows(self.selected_entry)
        ]
        if comments := self.diff_comments.by_task_id.get(self.selected_key):
            send_label = f"send {format_count(len(comments), 'comment')}"
            send_hints = [(key, send_label) for key, _ in key_hints if key in COMMENT_SENDING_KEYS]
            key_hints = send_hints + [h for h in key_hints if h[0] not in COMMENT_SENDING_KEYS]
        if self.open_diff:
            key_hints.insert(0, ("m", "comment"))
        if self.is_page_maximized:
            key_hints.insert(0, ("Esc", "back"))
        elif self.selected_entry:
            key_hints.append(("Enter", "open"))
        key_hints += [("n", "new"), ("/", "filter")]
        return [
            *status_rows,
            justify_row(
                render_key_hints(key_hints, width - measure_row(fixed_hints) - 1),
                fixed_hints,
                width,
            ),
        ]
