"""Choose the full-screen or line-mode chat, and start it."""

import argparse
import os
import signal
from pathlib import Path

from travis.ui.terminal.terminal_io import Terminal
lazy from travis.ui.chat.fullscreen import FullScreen
lazy from travis.ui.chat.line_mode import LineModeScreen
lazy from travis.ui.chat.startup import open_chat


def run_chat(args: argparse.Namespace, cwd: Path, session_path: Path | None) -> int:
    use_line_mode = args.plain or os.environ.get("TERM", "dumb") in ("dumb", "")
    if use_line_mode or not (os.isatty(0) and os.isatty(1)):
        return open_chat(LineModeScreen(cwd), args, cwd, session_path)
    tty = Terminal()

    def exit_on_signal(signal_number: int, frame: object) -> None:
        """Exit while no agent is running. Raising here could hang trio's event loop."""
        tty.restore_mode()
        os._exit(128 + signal_number)

    for signal_number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(signal_number, exit_on_signal)
    with tty.use_raw_mode():
        return open_chat(FullScreen(cwd, tty), args, cwd, session_path)
