"""The full-screen chat: reads keys, and draws a frame after each change."""

import math
import os
import select
import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import cast

import trio

from travis.actors.types.ui_interface import Completer, Component, Content, InputFilter, Unregister
from travis.callbacks import ignore
from travis.text import escape_unprintable, truncate_to_line
from travis.ui.chat.base_screen import PreviewRenderer, read_stdin_chunk
from travis.ui.chat.controller import ChatController, ControlledScreen
from travis.ui.chat.dialogs import (
    Dialog,
    ExtensionDialog,
    MenuOption,
    PickerDialog,
    RenderedView,
    TextInputDialog,
    render_heading,
)
from travis.ui.chat.input_area import RESERVED_KEYS, InputArea
from travis.ui.chat.spinner import ActivityIndicator
from travis.ui.terminal import terminal_io
from travis.ui.terminal.editor import Editor
from travis.ui.terminal.keys import Key, KeyDecoder, load_key_tables, normalize_key_name
from travis.ui.terminal.styled_text import (
    BLANK_ROW,
    Row,
    fit_row,
    join_rows,
    measure_row,
    render_extension_content,
)
from travis.ui.terminal.terminal_io import RenderedLine, Terminal

_FRAME_SECONDS = 1 / 60
_ESCAPE_TIMEOUT_SECONDS = 0.05
_DIALOG_DEBOUNCE_SECONDS = 0.8


class FullScreen(ControlledScreen):
    def __init__(self, cwd: Path, tty: Terminal) -> None:
        super().__init__(cwd)
        self.tty, self.draft_editor, self.activity = tty, Editor(), ActivityIndicator()
        self.completers: dict[object, Completer] = {}
        self._input_filters: dict[object, InputFilter] = {}
        self._decoder = KeyDecoder()
        self._input_area: InputArea | None = None
        self._dialog: Dialog | None = None
        self._widgets: dict[str, tuple[Content, bool]] = {}
        self._statuses: dict[str, str] = {}
        self._footer: Content = None
        self._last_edit_time = -math.inf

    async def attach_controller(self, chat: ChatController) -> None:
        self.chat = chat
        self._input_area = InputArea(chat, self.tty, self.draft_editor, self.completers)
        self.draw()
        load_key_tables()
        await self._input_area.run()

    async def _run_input_loop(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._watch_resize_signals)
            while True:
                data = b""
                with trio.move_on_after(
                    _ESCAPE_TIMEOUT_SECONDS if self._decoder.has_partial_key else math.inf
                ):
                    await trio.lowlevel.wait_readable(0)
                # Poll again: a slow frame may have used up the timeout.
                if select.select([0], [], [], 0)[0] and not (data := read_stdin_chunk()):
                    return self.request_exit(128 + signal.SIGHUP)
                for key in self._decoder.feed(data):
                    for filtered_key in self._apply_input_filters(key):
                        self._handle_key(filtered_key)
                self.request_redraw()
                if self._input_area and self._input_area.external_editor_requested:
                    await self._input_area.open_external_editor()

    async def _watch_resize_signals(self) -> None:
        with trio.open_signal_receiver(signal.SIGWINCH) as signals:
            async for _ in signals:
                self.request_redraw()

    def _apply_input_filters(self, key: Key) -> list[Key]:
        data = key.data
        for filter_id, listener in list(self._input_filters.items()):
            try:
                data = data and listener(data)
            except Exception as error:
                del self._input_filters[filter_id]
                self.warn(f"An extension's input listener failed and was removed: {error!r}")
        if data == key.data or key.name == "ctrl c":
            return [key]
        decoder = KeyDecoder()
        return [*decoder.feed(data.encode()), *decoder.feed(b"")]

    def _handle_key(self, key: Key) -> None:
        dialog = None if not self._dialog or self._dialog.closed.is_set() else self._dialog
        if key.name == "ctrl z":
            with self.tty.suspend_raw_mode():
                os.kill(0, signal.SIGTSTP)
        elif key.name == "long paste":
            self.warn("A paste can be up to 8 MiB. Save it, and mention the file with @.")
        elif key.name == "ctrl c" and not self._input_area:
            self.request_exit(128 + signal.SIGINT)
        elif key.name == "ctrl c" and self._input_area:
            self._input_area.handle_interrupt(dialog)
        elif dialog:
            dialog.handle_key(key)
        elif self._input_area:
            previous_text = self.draft_editor.text
            self._input_area.handle_key(key)
            was_edited = self.draft_editor.text not in ("", previous_text)
            self._last_edit_time = time.monotonic() if was_edited else -math.inf

    async def _run_render_loop(self) -> None:
        while True:
            self._redraw_requested = trio.Event()
            self.draw()
            draw_time = trio.current_time()
            with trio.move_on_after(self.activity.get_redraw_delay(self.motion_enabled)):
                await self._redraw_requested.wait()
            await trio.sleep_until(draw_time + _FRAME_SECONDS)

    def draw(self) -> None:
        if not self.tty.is_suspended:
            terminal_io.write_output(self.render_frame(*terminal_io.get_size()))

    def render_frame(self, width: int, height: int) -> str:
        self.transcript.width = width
        view = self._render_view(width, height)
        # Leave one row unused: on a resize, a terminal scrolls content that fills its height.
        clipped_row_count = max(0, len(view.rows) - max(1, height - 1))
        cursor = view.cursor and (max(0, view.cursor[0] - clipped_row_count), view.cursor[1])
        lines = [self._render_line(row, width) for row in view.rows[clipped_row_count:]]
        return self.tty.region.render_frame(self._drain_finished_lines(), lines, cursor, width)

    def flush(self) -> None:
        terminal_io.write_output(
            self.tty.region.render_frame(
                self._drain_finished_lines(), [], None, terminal_io.get_size().columns
            )
        )

    def _drain_finished_lines(self) -> list[str]:
        return [self.ansi_renderer.render(row) for row in self.transcript.drain_finished_rows()]

    def _render_line(self, row: Row, width: int) -> RenderedLine:
        if (row_width := measure_row(row)) > width:
            row, row_width = fit_row(row, width), width
        return RenderedLine(self.ansi_renderer.render(row), row_width)

    def _render_view(self, width: int, height: int) -> RenderedView:
        rows_above = [*self.transcript.render_pending(), BLANK_ROW]
        if self.chat and not self._dialog:
            rows_above += self.activity.render(self.chat, self.motion_enabled, width)
        else:
            self.activity.reset_timer()
        if self._dialog:
            return self._dialog.render(width, height - 1).prepend_rows(rows_above)
        if not self._input_area:
            return RenderedView([])
        rows_below = self._render_widgets(True, width, height)
        if self._footer is None:
            rows_below += self._input_area.footer.render(width)
        rows_below += render_extension_content(self._footer, width)[: height // 4]
        if self._statuses:
            rows_below.append(join_rows([(("muted", text),) for text in self._statuses.values()]))
        rows_above += self._render_widgets(False, width, height)
        return self._input_area.render(width, height, rows_below).prepend_rows(rows_above)

    def _render_widgets(self, below: bool, width: int, height: int) -> list[Row]:
        contents = (content for content, is_below in self._widgets.values() if is_below == below)
        return [row for content in contents for row in render_extension_content(content, width)][
            : height // 3
        ]

    async def _show_dialog(self, dialog: Dialog) -> object:
        async with self._dialog_lock:
            # Wait for a pause in typing, so that editor keys do not answer the dialog.
            while (
                delay_seconds := self._last_edit_time + _DIALOG_DEBOUNCE_SECONDS - time.monotonic()
            ) > 0:
                await trio.sleep(delay_seconds)
            width, height = terminal_io.get_size()
            if len(rows := render_heading(dialog.title, width)) > height // 2:
                self.transcript.append_rows(rows[1:])  # the scrollback can show all of it
                dialog.title = truncate_to_line(dialog.title.partition("\n")[0], 2 * width)
            self._dialog = dialog
            try:
                self.request_redraw()
                await dialog.closed.wait()
            finally:
                self._dialog = None
                self.request_redraw()
        return dialog.result

    async def pick_option(
        self,
        title: str,
        options: Sequence[MenuOption],
        initial_index: int = 0,
        preview: PreviewRenderer | None = None,
    ) -> int | None:
        return cast(
            int | None,
            await self._show_dialog(PickerDialog(title, options, initial_index, preview)),
        )

    async def ask(
        self, question: str, *, secret: bool = False, placeholder: str = ""
    ) -> str | None:
        return cast(
            str | None, await self._show_dialog(TextInputDialog(question, placeholder, secret))
        )

    async def editor(self, title: str, prefill: str = "") -> str | None:
        return cast(str | None, await self._show_dialog(TextInputDialog(title, prefill=prefill)))

    async def custom(self, factory: Callable[[Callable[[object], None]], Component]) -> object:
        result = await self._show_dialog(dialog := ExtensionDialog(factory))
        if dialog.error:
            raise dialog.error
        return result

    def set_status(self, key: str, text: str | None, working: bool = False) -> None:
        self._statuses[key] = truncate_to_line(text or "", 200)
        self._statuses = {
            name: status_text for name, status_text in self._statuses.items() if status_text
        }
        if text and working:
            self.activity.working_extensions.add(key)
        else:
            self.activity.working_extensions.discard(key)
        self.request_redraw()

    def set_working_message(self, message: str | None) -> None:
        self.activity.message = message
        self.request_redraw()

    def set_working_visible(self, visible: bool) -> None:
        self.activity.visible = visible
        self.request_redraw()

    def set_working_indicator(self, frames: Sequence[str] | None) -> None:
        self.activity.frames = frames
        self.request_redraw()

    def set_title(self, title: str) -> None:
        self.tty.set_title(escape_unprintable(truncate_to_line(title, 200)))

    def set_widget(self, key: str, content: Content, below: bool = False) -> None:
        self._widgets[key] = content, below
        self.request_redraw()

    def set_footer(self, content: Content) -> None:
        self._footer = content
        self.request_redraw()

    def get_editor_text(self) -> str:
        return self.draft_editor.expanded_text

    def set_editor_text(self, text: str) -> None:
        self.draft_editor.set_text(text)
        self.request_redraw()

    def paste_to_editor(self, text: str) -> None:
        self.draft_editor.paste(text)
        self.request_redraw()

    def add_autocomplete_provider(self, provider: Completer) -> Unregister:
        return self._register_entry(self.completers, object(), provider)

    def on_terminal_input(self, listener: InputFilter) -> Unregister:
        return self._register_entry(self._input_filters, object(), listener)

    def register_shortcut(
        self, key: str, handler: Callable[[], Awaitable[object]], description: str = ""
    ) -> Unregister:
        if (name := normalize_key_name(key)) in RESERVED_KEYS or len(name) < 2:
            self.warn(f"The editor uses {key}, so it cannot be a shortcut.")
            return ignore
        return self._register_entry(self.shortcuts, name, (handler, description))
