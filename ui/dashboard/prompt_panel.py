"""The panel at the bottom of the screen: a form, a confirmation or an error message."""

from collections.abc import Callable, Mapping, Sequence

import urwid

from travis.text import escape_unprintable
from travis.ui.dashboard.urwid_canvas import build_canvas
from travis.ui.terminal.styled_text import BOLD, Row, fit_row, join_fitting_rows, wrap_text

_MAX_FIELD_HEIGHT = 6


def render_key_hints(key_hints: Sequence[tuple[str, str]], width: int) -> Row:
    """Render as many (key, description) pairs as fit in `width`."""
    parts = [
        (("accent" + BOLD, key), ("muted", f" {description}")) for key, description in key_hints
    ]
    return (("text", " "), *join_fitting_rows(parts, width - 1, ("text", "  ")))


class PromptPanel:
    """A form if it has `fields`, a confirmation if it has only `submit`, and otherwise a notice."""

    def __init__(
        self,
        title: str,
        body: str = "",
        submit: Callable[[list[str]], object] | None = None,
        fields: Mapping[str, str] | None = None,  # caption -> placeholder
        choices: Sequence[str] = (),
        submit_label: str = "send",
        allows_empty: bool = False,
    ) -> None:
        self._title, self._body, self._submit, self._choices = title, body, submit, choices
        self._submit_label, self._allows_empty = submit_label, allows_empty
        self._captions = [f" {caption} " for caption in fields or ()]
        self.edit_widgets = [
            urwid.Edit(multiline=True, placeholder=("dim", placeholder))
            for placeholder in (fields or {}).values()
        ]
        self.error_message = ""
        self._focus_index = 0

    def paste(self, text: str) -> None:
        if self.edit_widgets:
            self.edit_widgets[self._focus_index].insert_text(escape_unprintable(text))

    def handle_key(self, key: str, width: int) -> bool:
        """Handle `key`, and return whether the panel should close."""
        if not self.edit_widgets:
            if key in ("y", "Y") and self._submit:
                self._submit([])
            return key in ("y", "Y", "n", "N", "esc", "enter", "q")
        edit = self.edit_widgets[self._focus_index]
        can_submit = self._allows_empty or self.edit_widgets[0].edit_text.strip()
        if key == "enter" and can_submit and self._submit:
            self._submit([edit.edit_text.strip() for edit in self.edit_widgets])
            return True
        if key == "tab" and self._choices:
            choices = [escape_unprintable(choice) for choice in self._choices]
            next_index = choices.index(edit.edit_text) + 1 if edit.edit_text in choices else 0
            edit.set_edit_text(choices[next_index % len(choices)])
            edit.set_edit_pos(len(edit.edit_text))
        elif key in ("tab", "shift tab"):
            self._focus_index = (self._focus_index + 1) % len(self.edit_widgets)
        elif key == "meta enter":
            edit.insert_text("\n")
        elif key != "enter":
            edit.keypress((width - len(self._captions[self._focus_index]),), key)
        return key == "esc"

    def render(self, width: int, max_height: int) -> urwid.Canvas:
        max_field_height = max(
            1, min(_MAX_FIELD_HEIGHT, (max_height - 3) // max(1, len(self.edit_widgets)))
        )
        fields = [
            self._render_field(index, width, max_field_height)
            for index in range(len(self.edit_widgets))
        ]
        margin = (("text", " "),)
        choices = f"Choices: {', '.join(self._choices)}" if self._choices else ""
        paragraphs = ((self.error_message, "error"), (self._body, "text"), (choices, "muted"))
        body = [
            row
            for text, style in paragraphs
            if text
            for row in wrap_text(text, style, width - 1, margin)
        ]
        available_height = max(0, max_height - 2 - sum(field.rows() for field in fields))
        if len(body) > available_height:
            body = [*body[: available_height - 1], (("dim", " …"),)][:available_height]
        border_style = "borderAccent" if self._submit else "error"
        title = ((border_style, "─ "), ("text" + BOLD, self._title), (border_style, " "))
        header_canvas = build_canvas(
            [fit_row(title, width, False, (border_style, "─")), *body], width
        )
        parts = [
            header_canvas,
            *fields,
            build_canvas([render_key_hints(self._get_key_hints(), width)], width),
        ]
        return urwid.CanvasCombine([(part, None, part.cursor is not None) for part in parts])

    def _render_field(self, index: int, width: int, max_field_height: int) -> urwid.Canvas:
        caption, edit, has_focus = (
            self._captions[index],
            self.edit_widgets[index],
            index == self._focus_index,
        )
        available_width = width - len(caption)
        edit_canvas = urwid.Filler(edit, "top").render(
            (available_width, min(edit.rows((available_width,)), max_field_height)), has_focus
        )
        label_canvas = build_canvas([(("accent", caption),)], len(caption))
        return urwid.CanvasJoin(
            [
                (label_canvas, None, False, len(caption)),
                (edit_canvas, None, has_focus, available_width),
            ]
        )

    def _get_key_hints(self) -> list[tuple[str, str]]:
        if not self.edit_widgets:
            return [("y", "yes"), ("n", "no")] if self._submit else [("Esc", "close")]
        tab_action = "choose" if self._choices else "next" if len(self.edit_widgets) > 1 else ""
        tab_hints = [("Tab", tab_action)] if tab_action else []
        return [
            ("Enter", self._submit_label),
            ("Esc", "cancel"),
            *tab_hints,
            ("Alt-Enter", "new line"),
        ]
