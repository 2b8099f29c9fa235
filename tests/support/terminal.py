"""A real terminal for tests: a shell in one pane of a private tmux server.

with open_tmux_pane("travis234", "dashboard", cwd=repo, columns=80) as pane:
    pane.wait_for("Needs you")
    pane.press("Down", "Enter")
"""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from contextlib import contextmanager

import psutil

from support import BIN_DIRECTORY, wait_until


class TmuxPane:
    def __init__(self, socket_directory):
        self._tmux_argv = ["tmux", "-u", "-f", os.devnull, "-S", f"{socket_directory}/tmux"]
        self._run_count = 0

    def run_tmux(self, *args, **options):
        completed_process = subprocess.run(
            [*self._tmux_argv, *map(str, args)], capture_output=True, encoding="utf-8", **options
        )
        assert completed_process.returncode == 0, completed_process.stderr
        return completed_process.stdout

    def run(self, program, *args):
        """Run the installed `program` in the shell, and print its exit status afterwards."""
        command = shlex.join([str(BIN_DIRECTORY / program), *map(str, args)])
        self._run_count += 1
        self.type(f'clear; {command}; printf "\\n[exit {self._run_count}: %d]\\n" $?')
        self.press("Enter")

    def type(self, text):
        # Send hex bytes: tmux treats an argument's trailing semicolon as a command separator.
        self.run_tmux("send-keys", "-H", *(f"{byte:x}" for byte in text.encode()))

    def press(self, *keys):
        """Send `keys` by their tmux names: Enter, Escape, Up, PageDown, C-c, M-Enter, BTab."""
        self.run_tmux("send-keys", *keys)

    def paste(self, text):
        """Paste `text`, bracketed if the program has enabled bracketed paste."""
        self.run_tmux("load-buffer", "-", input=text)
        self.run_tmux("paste-buffer", "-p", "-d")

    def resize(self, columns, rows=None):
        self.run_tmux("resize-window", "-x", columns, *(["-y", rows] if rows else []))

    def capture(self, colors=False, history=False):
        """Return the screen's text, preceded by the scrollback if `history` is set."""
        color_flags = ["-e", "-N"] if colors else []
        history_flags = ["-S", "-"] if history else []
        return self.run_tmux("capture-pane", "-p", *color_flags, *history_flags)

    def wait_until(self, predicate, timeout_seconds=60, **options):
        """Wait until `predicate(screen)` is true, and return that screen."""
        try:
            return wait_until(
                lambda: predicate(s := self.capture(**options)) and s, timeout_seconds
            )
        except AssertionError:
            raise AssertionError(f"Timed out. The screen was:\n{self.capture(**options)}") from None

    def wait_for(self, *texts, **options):
        return self.wait_until(lambda screen: all(text in screen for text in texts), **options)

    def wait_until_absent(self, text):
        return self.wait_until(lambda screen: text not in screen)

    def wait_for_exit(self):
        """Wait for the command that `run` started, and return its exit status."""
        status = re.compile(rf"\[exit {self._run_count}: (\d+)\]")
        return int(status.search(self.wait_until(status.search))[1])

    def get_tmux_variable(self, name):
        """Return a tmux format variable, such as alternate_on, cursor_flag or pane_title."""
        return self.run_tmux("display-message", "-p", f"#{{{name}}}").strip()

    def get_program_process(self):
        """Return the shell's child process."""
        return wait_until(psutil.Process(int(self.get_tmux_variable("pane_pid"))).children)[0]

    def is_restored(self):
        """Return whether the screen, cursor, mouse and line discipline have their initial modes."""
        modes = [
            self.get_tmux_variable(name)
            for name in ("alternate_on", "cursor_flag", "mouse_any_flag")
        ]
        with open(os.open(self.get_tmux_variable("pane_tty"), os.O_RDONLY | os.O_NOCTTY)) as tty:
            settings = subprocess.check_output(["stty", "-a"], stdin=tty, text=True).split()
        return modes == ["0", "1", "0"] and {"echo", "icanon", "isig"} <= set(settings)


@contextmanager
def open_tmux_pane(*command, cwd=None, columns=80, rows=30, env=None):
    """Yield a pane with the current environment plus `env`, running `command` if given."""
    # pytest's temporary paths exceed the length limit of a Unix socket address.
    socket_directory = tempfile.mkdtemp(prefix="pane-", dir="/tmp")
    pane = TmuxPane(socket_directory)
    variables = {"PS1": "$ ", "TERM": "tmux-256color", "LC_ALL": "C.UTF-8", **(env or {})}
    # With no line editor, the shell leaves the terminal's modes as a program left them.
    shell = ["env", *(f"{k}={v}" for k, v in variables.items()), "bash", "--norc", "--noediting"]
    pane.run_tmux(
        *("new-session", "-d", "-x", columns, "-y", rows, "-c", cwd or os.getcwd(), "--", *shell),
        *(";", "set", "-g", "status", "off", ";", "set", "-s", "escape-time", "0"),
        *(";", "resize-window", "-x", columns, "-y", rows),
    )
    try:
        if command:
            pane.wait_for("$")
            pane.run(*command)
        yield pane
    finally:
        pane.run_tmux("kill-server")
        shutil.rmtree(socket_directory)
