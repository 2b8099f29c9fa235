"""Prompts for provider login, on a plain terminal or a pipe."""

import getpass
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
lazy import webbrowser

import trio

from travis.ui.cli.output import print_stderr

_MAX_ANSWER_BYTES = 2**16


class TerminalPrompts:
    def show(self, text: str) -> None:
        print_stderr(text)

    def open_url(self, url: str) -> None:
        # With no desktop, webbrowser would start a text browser in this terminal.
        has_desktop = sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
        if has_desktop and sys.stdin.isatty():
            webbrowser.open(url)

    async def ask(self, question: str, *, secret: bool = False) -> str | None:
        if secret and sys.stdin.isatty():
            with suppress(EOFError):
                return getpass.getpass(f"{question} ")
            return None
        print_stderr(question)
        line = b""
        while not line.endswith(b"\n") and len(line) < _MAX_ANSWER_BYTES:
            with suppress(PermissionError):  # a regular file is always ready, and cannot be polled
                await trio.lowlevel.wait_readable(0)
            if not (byte := os.read(0, 1)):
                break
            line += byte
        return line.decode("utf-8-sig", "replace") if line else None

    async def choose(self, question: str, options: Sequence[str]) -> str | None:
        if not sys.stdin.isatty():
            # Piped input is an API key, and must not be echoed as an invalid choice.
            return "key" if "key" in options else None
        for number, option in enumerate(options, 1):
            print_stderr(f"{number:>3}  {option}")
        answer = (await self.ask(f"{question} Give a number or a name:") or "").strip()
        return {str(number): option for number, option in enumerate(options, 1)}.get(answer, answer)
