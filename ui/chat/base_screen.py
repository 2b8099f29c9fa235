"""The base class of the full-screen and line-mode chats: transcript, themes and dialogs."""

import io
import os
import signal
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import trio

from travis.actors.types.ui_interface import Content, Renderer, Screen, Unregister
from travis.errors import TravisError
from travis.ui.agent.runner import STOP_SIGNALS
from travis.ui.agent.stdin import detach_stdin
from travis.ui.chat.dialogs import MenuOption
from travis.ui.chat.transcript import Transcript
from travis.ui.cli.login_prompts import TerminalPrompts
from travis.ui.terminal import terminal_io
from travis.ui.terminal.styled_text import AnsiRenderer, Row, render_extension_content
from travis.ui.terminal.themes import (
    BUILTIN_THEMES,
    DEFAULT_THEME_NAME,
    Theme,
    find_theme,
    supports_color,
)

PreviewRenderer = Callable[[int, int], list[Row]]


class ChatScreen(Screen, ABC):
    has_ui = True
    stop_signals: Sequence[int] = (*STOP_SIGNALS, signal.SIGQUIT)

    def __init__(self, cwd: Path) -> None:
        self.transcript = Transcript(cwd, terminal_io.get_size().columns, self.request_redraw)
        self.get_themes: Callable[[], dict[str, Theme]] = lambda: BUILTIN_THEMES
        self.use_color = supports_color(sys.stdout)
        self.motion_enabled = self.use_color and os.environ.get("TRAVIS234_MOTION") != "0"
        self.shortcuts: dict[str, tuple[Callable[[], Awaitable[object]], str]] = {}
        self._redraw_requested, self._dialog_lock = trio.Event(), trio.Lock()
        self._serve_scope, self._exit_status = trio.CancelScope(), 0
        self.apply_theme(BUILTIN_THEMES[DEFAULT_THEME_NAME])

    async def serve(self, operation: Callable[[], Awaitable[object]]) -> int:
        """Run the render and input loops until `operation` ends or an exit is requested.

        Return the exit status.
        """
        notice_writer = _NoticeWriter(self, trio.lowlevel.current_trio_token())
        self._exit_status = 0
        try:
            with redirect_stdout(notice_writer), redirect_stderr(notice_writer), detach_stdin():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._run_render_loop)
                    nursery.start_soon(self._run_input_loop)
                    with trio.CancelScope() as self._serve_scope:
                        await operation()
                    nursery.cancel_scope.cancel()
        finally:
            self.flush()
        return self._exit_status

    def request_exit(self, exit_status: int = 0) -> None:
        self._exit_status = exit_status
        self._serve_scope.cancel()

    def request_redraw(self) -> None:
        self._redraw_requested.set()

    @abstractmethod
    def flush(self) -> None:
        """Write the finished rows, and erase the live region."""

    @abstractmethod
    async def _run_render_loop(self) -> None: ...

    @abstractmethod
    async def _run_input_loop(self) -> None: ...

    @abstractmethod
    async def pick_option(
        self,
        title: str,
        options: Sequence[MenuOption],
        initial_index: int = 0,
        preview: PreviewRenderer | None = None,
    ) -> int | None: ...

    @abstractmethod
    async def ask(
        self, question: str, *, secret: bool = False, placeholder: str = ""
    ) -> str | None: ...

    def apply_theme(self, theme: Theme) -> None:
        self.ansi_renderer = AnsiRenderer(Theme(theme.name, theme.colors, self.use_color))

    def warn(self, message: str) -> None:
        self.notify(message.replace("Run `travis234 trust` there", "See /trust"), "warning")

    async def select(self, title: str, options: Sequence[str]) -> str | None:
        selected_index = (
            await self.pick_option(title, [MenuOption(str(option)) for option in options])
            if options
            else None
        )
        return None if selected_index is None else options[selected_index]

    async def confirm(self, title: str, message: str = "") -> bool:
        return await self.select(f"{title}\n{message}".strip(), ["Yes", "No"]) == "Yes"

    async def input(self, title: str, placeholder: str = "") -> str | None:
        return await self.ask(title, placeholder=placeholder)

    def notify(self, message: str, level: str = "info") -> None:
        self.transcript.append_notice(message, level)

    def set_header(self, content: Content) -> None:
        """Append `content`: an earlier header is in the scrollback, and cannot be replaced."""
        self.transcript.append_rows(render_extension_content(content, self.transcript.width))

    def set_hidden_thinking_label(self, label: str | None) -> None:
        self.transcript.thinking_label = label

    def set_theme(self, name: str) -> bool:
        with suppress(TravisError):
            self.apply_theme(find_theme(self.get_themes(), name))
            self.request_redraw()
            return True
        return False

    def register_message_renderer(self, custom_type: str, renderer: Renderer) -> Unregister:
        return self._register_entry(self.transcript.renderers, custom_type, renderer)

    def _register_entry[K, V](self, registry: dict[K, V], key: K, value: V) -> Unregister:
        def unregister() -> None:
            if registry.get(key) is value:
                del registry[key]

        registry[key] = value
        return unregister

    # With `ask`, these methods implement the login `Prompts` protocol.

    choose = select

    def show(self, text: str) -> None:
        """Append `text` unwrapped, so that a URL in it can be clicked or copied."""
        self.transcript.append_rows([(("text", line),) for line in text.split("\n")])

    def open_url(self, url: str) -> None:
        TerminalPrompts().open_url(url)


def read_stdin_chunk() -> bytes:
    """Return the available input, or b"" at end of file or after a hangup."""
    with suppress(OSError):
        return os.read(0, 2**16)
    return b""


class _NoticeWriter(io.TextIOBase):
    """Turns output from extensions, on any thread, into notices so it cannot corrupt the editor."""

    def __init__(self, screen: ChatScreen, token: trio.lowlevel.TrioToken) -> None:
        self._screen, self._token, self._partial_line = screen, token, ""

    def write(self, text: str) -> int:
        complete_lines, _, self._partial_line = (self._partial_line + text).rpartition("\n")
        if complete_lines.strip():
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._screen.notify, complete_lines)
        return len(text)
