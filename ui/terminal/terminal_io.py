"""Terminal modes, and output to the normal buffer: scrollback above a redrawn live region.

This module is imported before slow ones, so that keys typed during startup are buffered and not
echoed.
"""

import os
import select
import termios
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

# Bracketed paste, and the xterm and kitty protocols that report Shift+Enter. Kitty's flag 4 adds
# each key's position in the US layout.
_MODES_ON, _MODES_OFF = "\x1b[?2004h\x1b[>4;1m\x1b[>5u", "\x1b[<u\x1b[>4m\x1b[?2004l"
_MOUSE_ON, _MOUSE_OFF = "\x1b[?1000h\x1b[?1006h", "\x1b[?1006l\x1b[?1000l"
_PUSH_TITLE, _POP_TITLE = "\x1b[22;2t", "\x1b[23;2t"
_SHOW_CURSOR = "\x1b[?25h"
# Synchronized output: the terminal displays each frame atomically.
_BEGIN_FRAME, _END_FRAME = "\x1b[?2026h\x1b[?25l", "\x1b[?2026l"
# Erase from the second column: tmux copies a fully cleared screen to its scrollback.
_ERASE_DOWN = "\r\x1b[2K\x1b[C\x1b[J\r"


class RenderedLine(NamedTuple):
    text: str  # including escape sequences
    width: int


def get_size() -> os.terminal_size:
    with suppress(OSError):
        if all(terminal_size := os.get_terminal_size(1)):
            return terminal_size
    return os.terminal_size((80, 24))


def write_output(text: str) -> None:
    data = memoryview(text.encode(errors="replace"))
    with suppress(OSError):  # the input loop detects the hangup too
        while data:
            select.select([], [1], [])
            data = data[os.write(1, data) :]


class LiveRegion:
    """The redrawn rows below the scrollback. Each method returns the text to write."""

    def __init__(self, reflows: bool = True) -> None:
        self._reflows = reflows
        self._lines: Sequence[RenderedLine] = ()
        self._cursor: tuple[int, int] | None = None
        self._row = self._column = self._width = 0

    def render_frame(
        self,
        finished_lines: Sequence[str],
        lines: Sequence[RenderedLine],
        cursor: tuple[int, int] | None,
        width: int,
    ) -> str:
        chunks = []
        if finished_lines or width != self._width:
            chunks += [self.erase(width), *(f"{line}\r\n" for line in finished_lines)]
        elif (lines, cursor) == (self._lines, self._cursor):
            return ""
        # With autowrap off, a character that is wider than measured cannot add a row.
        chunks.append("\x1b[?7l")
        previous_lines = self._lines
        for row, line in enumerate(lines):
            if row >= len(previous_lines) or line != previous_lines[row]:
                chunks += [self._move_to_row(row), "\x1b[2K", line.text]
        if len(lines) < len(previous_lines):
            chunks += [self._move_to_row(len(lines)), _ERASE_DOWN]
        row, self._column = cursor or (0, 0)
        chunks += [
            self._move_to_row(row),
            f"\x1b[{self._column + 1}G\x1b[?7h",
            _SHOW_CURSOR if cursor else "",
        ]
        self._lines, self._cursor = lines, cursor
        return "".join([_BEGIN_FRAME, *chunks, _END_FRAME])

    def erase(self, width: int) -> str:
        if self._reflows and width < self._width:
            rows_above = sum(max(1, -(-line.width // width)) for line in self._lines[: self._row])
            self._row = rows_above + self._column // width
        self._lines, self._cursor, self._width, self._column = (), None, width, 0
        return self._move_to_row(0) + _ERASE_DOWN

    def clear(self, width: int, height: int) -> str:
        """Scroll the finished lines into the scrollback, and move the cursor to the top."""
        return self.erase(width) + "\n" * (height - 1) + "\x1b[H"

    def _move_to_row(self, row: int) -> str:
        row_delta, self._row = row - self._row, row
        return "\r" + (f"\x1b[{-row_delta}A" if row_delta < 0 else "\n" * row_delta)


class Terminal:
    def __init__(self) -> None:
        # xterm and the Linux console truncate lines when narrowed. Other terminals reflow them.
        truncates_lines = "XTERM_VERSION" in os.environ and "TMUX" not in os.environ
        self.region = LiveRegion(not truncates_lines and os.environ.get("TERM") != "linux")
        self._mouse_enabled = os.environ.get("TRAVIS234_TUI_MOUSE") == "1"
        self._original_attributes = termios.tcgetattr(0)
        self._has_custom_title = self.is_suspended = False

    def enter_raw_mode(self) -> None:
        tty.setraw(0, termios.TCSANOW)
        attributes = termios.tcgetattr(0)
        attributes[tty.OFLAG] = self._original_attributes[tty.OFLAG]  # keep newline translation
        termios.tcsetattr(0, termios.TCSANOW, attributes)
        write_output(_MODES_ON + (_MOUSE_ON if self._mouse_enabled else ""))

    def restore_mode(self) -> None:
        reset_sequence = _MODES_OFF
        if self._mouse_enabled:
            reset_sequence += _MOUSE_OFF
        if self._has_custom_title:
            reset_sequence += _POP_TITLE
        write_output(self.region.erase(get_size().columns) + reset_sequence + _SHOW_CURSOR)
        self._has_custom_title = False
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSANOW, self._original_attributes)

    @contextmanager
    def use_raw_mode(self) -> Iterator[None]:
        try:
            self.enter_raw_mode()
            yield
        finally:
            self.restore_mode()

    @contextmanager
    def suspend_raw_mode(self) -> Iterator[None]:
        self.restore_mode()
        self.is_suspended = True
        try:
            yield
        finally:
            self.is_suspended = False
            self.enter_raw_mode()

    def set_title(self, title: str) -> None:
        if not self._has_custom_title:
            write_output(_PUSH_TITLE)
        write_output(f"\x1b]2;{title}\x07")
        self._has_custom_title = True
