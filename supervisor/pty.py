"""A pseudo-terminal for one command."""

import os
import re
import sys
import termios
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import trio

from travis.error_codes import ErrorCode
from travis.errors import TravisError

# In canonical mode the kernel silently discards the rest of a longer line.
_MAX_CANONICAL_LINE_BYTES = 4095 if sys.platform == "linux" else 1023


class PseudoTerminal:
    def __init__(self, master: int, slave: int) -> None:
        self.master, self._slave = master, slave

    def wrap_command(self, argv: Sequence[str]) -> list[str]:
        """Return a command that opens this terminal as its controlling one, then runs `argv`."""
        return ["/bin/sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(self._slave), *argv]

    def resize(self, rows: int, columns: int) -> None:
        termios.tcsetwinsize(self.master, (rows, columns))

    def get_foreground_group(self) -> int | None:
        """Return the id of the foreground process group, or None if there is none."""
        with suppress(OSError):
            return os.tcgetpgrp(self.master)
        return None

    def validate_input(self, data: bytes) -> None:
        is_canonical_mode = termios.tcgetattr(self.master)[3] & termios.ICANON
        if (
            is_canonical_mode
            and max(map(len, re.split(rb"[\r\n]", data))) > _MAX_CANONICAL_LINE_BYTES
        ):
            limit = f"{_MAX_CANONICAL_LINE_BYTES:,} bytes"
            error_message = f"Nothing was sent: a terminal takes lines of up to {limit}."
            raise TravisError(ErrorCode.INPUT_REFUSED, error_message)


@contextmanager
def open_pseudo_terminal(rows: int, columns: int) -> Iterator[PseudoTerminal]:
    master, slave = os.openpty()
    try:
        os.set_blocking(master, False)
        terminal = PseudoTerminal(master, slave)
        terminal.resize(rows, columns)
        yield terminal
    finally:
        trio.lowlevel.notify_closing(master)
        os.close(master)
        os.close(slave)
