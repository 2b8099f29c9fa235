import json
import threading
from contextlib import ExitStack

import pytest

from support import make_repo
from support.terminal import TmuxPane, open_tmux_pane


class ChatPane(TmuxPane):
    def submit_line(self, line, *expected_texts):
        self.type(f"{line}\r")
        return self.wait_for(*expected_texts, history=True)

    def wait_until_idle(self):
        """Wait for an empty editor with nothing running, and return the scrollback."""
        self.wait_until(
            lambda s: (
                "\n\N{HEAVY RIGHT-POINTING ANGLE QUOTATION MARK ORNAMENT} Ask" in s
                and "Esc to stop" not in s
            )
        )
        return self.capture(history=True)

    def exit_chat(self):
        self.submit_line("/exit")
        assert self.wait_for_exit() == 0
        assert self.is_restored()
        history = self.capture(history=True)
        assert "Traceback" not in history
        return history


@pytest.fixture
def repo(tmp_path):
    files = {"README.md": "# Shelf\n", "src/pager.py": "def pages(n):\n    return n // 20\n"}
    return make_repo(tmp_path / "repo", files)


@pytest.fixture
def start_chat(repo):
    """Yield a function that starts the installed command in a tmux pane."""
    with ExitStack() as panes:

        def start_chat_pane(*args, ready="Ask", **options):
            pane = panes.enter_context(open_tmux_pane("travis234", *args, cwd=repo, **options))
            pane.__class__ = ChatPane
            pane.wait_for(ready)
            return pane

        yield start_chat_pane


@pytest.fixture
def stream_reply():
    """Yield a builder of mock replies that stream deltas and pause at each `threading.Event`."""
    events = []

    def build_step(*parts):
        events.extend(part for part in parts if isinstance(part, threading.Event))

        def send_response(exchange):
            exchange.send_response(200)
            exchange.send_header("content-type", "text/event-stream")
            exchange.send_header("connection", "close")
            exchange.end_headers()
            for part in (*parts, None):
                if isinstance(part, threading.Event):
                    part.wait()
                    continue
                delta = {"content": part} if isinstance(part, str) else part or {}
                choice = {"delta": delta, "finish_reason": None if part else "stop"}
                exchange.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
            exchange.wfile.write(b"data: [DONE]\n\n")

        return send_response

    yield build_step
    for event in events:
        event.set()
