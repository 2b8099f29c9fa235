"""The animated activity line, and the list of queued prompts below it."""

import math
import time
from collections.abc import Sequence

from travis.text import truncate_to_line
from travis.ui.chat.controller import ChatController
from travis.ui.terminal.styled_text import Row, join_fitting_rows, measure_text

_SPINNER_FRAMES = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_FRAME_SECONDS = 0.125
_MAX_QUEUED_ROWS = 4


class ActivityIndicator:
    def __init__(self) -> None:
        self.message: str | None = None
        self.visible = True
        self.frames: Sequence[str] | None = None
        self.working_extensions: set[str] = set()  # status keys in the "working" state
        self._start_time: float | None = None

    def reset_timer(self) -> None:
        self._start_time = None

    def get_redraw_delay(self, is_animated: bool) -> float:
        if self._start_time is None:
            return math.inf
        interval = _FRAME_SECONDS if is_animated else 1
        return interval - (time.monotonic() - self._start_time) % interval

    def render(self, chat: ChatController, is_animated: bool, width: int) -> list[Row]:
        queued_prompts = chat.list_queued_prompts()
        rows: list[Row] = [
            (("dim", f"{queue_name} ↳ "), ("muted", truncate_to_line(line, width)))
            for queue_name, line in queued_prompts[:_MAX_QUEUED_ROWS]
        ]
        if hidden_count := len(queued_prompts) - len(rows):
            rows.append((("dim", f"and {hidden_count} more"),))
        label, use_spinner = chat.get_activity()
        if not label and self.working_extensions:
            label, use_spinner = "Working", True
        if not (label and self.visible):
            self.reset_timer()
            return rows
        self._start_time = self._start_time or time.monotonic()
        elapsed = time.monotonic() - self._start_time
        label = truncate_to_line((chat.agent.is_busy and self.message) or label, max(8, width - 16))
        spinner = self._render_spinner(
            int(elapsed / _FRAME_SECONDS) if is_animated else None, use_spinner
        )
        minutes, seconds = divmod(int(elapsed), 60)
        elapsed_text = f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
        parts: list[Row] = [(("accent", label), *spinner, ("dim", f"  {elapsed_text}"))]
        if chat.is_busy:
            parts.append((("dim", "Esc to stop"),))
        return [join_fitting_rows(parts, width), *rows]

    def _render_spinner(self, tick: int | None, use_spinner: bool) -> Row:
        """Return the frame for `tick`. All frames have one width, so adjacent text stays put."""
        if tick is None:
            return (("accent", "..."),)
        if not use_spinner and self.frames is None:
            return tuple(("accent bold" if n == tick // 2 % 3 else "border", ".") for n in range(3))
        frames = (_SPINNER_FRAMES if self.frames is None else self.frames) or [""]
        frame = frames[tick % len(frames)]
        return (
            ("accent", f" {frame}" + " " * (max(map(measure_text, frames)) - measure_text(frame))),
        )
