"""The line-mode chat, for a pipe or a terminal without cursor movement."""

import os
import re
import signal
import termios
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import trio

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.ui.chat.base_screen import PreviewRenderer, read_stdin_chunk
from travis.ui.chat.controller import ChatController, ControlledScreen
from travis.ui.chat.dialogs import MenuOption
from travis.ui.terminal import terminal_io
from travis.ui.terminal.keys import MAX_PASTE_BYTES

_PROMPT = "travis> "
_MAX_VISIBLE_OPTIONS = 40
_LINE_PATTERN = re.compile(rb".*?(?<!\\)(?<!\\\r)\n", re.DOTALL)


class LineModeScreen(ControlledScreen):
    stop_signals = (signal.SIGTERM, signal.SIGHUP)

    def __init__(self, cwd: Path) -> None:
        super().__init__(cwd)
        self.has_ui = os.isatty(0)
        self.transcript.should_echo_prompts = not self.has_ui
        self.motion_enabled = False
        self._input_buffer = bytearray()
        self._answer_sender: trio.MemorySendChannel[str | None] | None = None
        self._is_prompt_visible = False

    async def attach_controller(self, chat: ChatController) -> None:
        self.chat = chat
        self.request_redraw()

    def flush(self) -> None:
        if rows := self.transcript.drain_finished_rows():
            lines = (self.ansi_renderer.render(row).rstrip() + "\n" for row in rows)
            prompt_terminator = "\n" if self._is_prompt_visible else ""
            terminal_io.write_output(prompt_terminator + "".join(lines))
            self._is_prompt_visible = False

    async def _run_render_loop(self) -> None:
        while True:
            self._redraw_requested = trio.Event()
            self.transcript.width = terminal_io.get_size().columns
            self.flush()
            if (
                self.has_ui
                and not self._is_prompt_visible
                and (self._answer_sender or self._is_idle())
            ):
                terminal_io.write_output("> " if self._answer_sender else "\n" + _PROMPT)
                self._is_prompt_visible = True
            await self._redraw_requested.wait()

    def _is_idle(self) -> bool:
        return self.chat is not None and not self.chat.is_busy

    async def _run_input_loop(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._watch_interrupts)
            while True:
                # Piped lines wait until the agent is idle. Typed lines steer the turn.
                while not (self._answer_sender or (self.chat and self.has_ui) or self._is_idle()):
                    await trio.sleep(0.02)
                line, self._is_prompt_visible = await self._read_line(), False
                if answer_sender := self._answer_sender:
                    self._answer_sender = None
                    answer_sender.send_nowait(line)
                elif line is None:
                    terminal_io.write_output("\n" if self.has_ui else "")
                    return self.request_exit()
                elif self.chat and line.strip():
                    self.chat.reset_exit_warning()
                    self.chat.submit(line)
                self.request_redraw()

    async def _read_line(self) -> str | None:
        """Return the next line, or None at end of file. A trailing backslash continues it."""
        while not (match := _LINE_PATTERN.match(self._input_buffer)):
            with suppress(PermissionError):  # epoll rejects regular files, which never block
                await trio.lowlevel.wait_readable(0)
            if len(self._input_buffer) > MAX_PASTE_BYTES:
                raise TravisError(ErrorCode.TOO_LARGE, "An input line exceeds the 8 MiB limit.")
            if not (data := read_stdin_chunk()) and not self._input_buffer:
                return None
            self._input_buffer += data or b" \n"
        line = match[0].decode("utf-8-sig", "replace")
        del self._input_buffer[: match.end()]
        return line.replace("\r\n", "\n").replace("\\\n", "\n").rstrip()

    async def _watch_interrupts(self) -> None:
        with trio.open_signal_receiver(signal.SIGINT) as signals:
            async for _ in signals:
                self._is_prompt_visible = True  # the terminal has echoed ^C
                if not (self.chat and self.has_ui):
                    self.request_exit(128 + signal.SIGINT)
                elif self.chat.handle_interrupt():
                    self.warn("Press Ctrl-C again to exit.")

    async def ask(
        self, question: str, *, secret: bool = False, placeholder: str = ""
    ) -> str | None:
        async with self._dialog_lock:
            return await self._read_answer(
                f"{question} ({placeholder})" if placeholder else question, secret
            )

    async def _read_answer(self, question: str, secret: bool = False) -> str | None:
        if not self.has_ui:
            return None
        self.show(question)
        self._answer_sender, answer_receiver = trio.open_memory_channel[str | None](1)
        try:
            with _disable_echo() if secret else nullcontext():
                return await answer_receiver.receive()
        finally:
            self._answer_sender = None

    async def pick_option(
        self,
        title: str,
        options: Sequence[MenuOption],
        initial_index: int = 0,
        preview: PreviewRenderer | None = None,
    ) -> int | None:
        texts = ["  ".join(option).rstrip() for option in options]
        matching_indices = list(range(len(options)))
        async with self._dialog_lock:
            while True:
                lines = [
                    f"{index + 1:>3}  {texts[index]}"
                    for index in matching_indices[:_MAX_VISIBLE_OPTIONS]
                ]
                if hidden_count := len(matching_indices) - len(lines):
                    lines.append(f"and {hidden_count:,} more")
                instructions = (
                    "Enter a number or name, part of a name to search, or nothing to cancel."
                )
                if not (
                    answer := await self._read_answer("\n".join([title, *lines, instructions]))
                ):
                    return None
                answer = answer.strip().lower()
                for index, option in enumerate(options):
                    if answer in (str(index + 1), option.label.strip("* ").lower()):
                        return index
                matching_indices = [
                    index for index, text in enumerate(texts) if answer in text.lower()
                ]

    async def editor(self, title: str, prefill: str = "") -> str | None:
        answer = await self.ask(f"{title}\n{prefill}\nEnter new text, or nothing to keep it.")
        return prefill if answer == "" else answer

    def set_editor_text(self, text: str) -> None:
        if text:
            self.notify(f"Not sent: {text}")


@contextmanager
def _disable_echo() -> Iterator[None]:
    original_attributes = termios.tcgetattr(0)
    no_echo_attributes = [
        *original_attributes[:3],
        original_attributes[3] & ~termios.ECHO | termios.ECHONL,
        *original_attributes[4:],
    ]
    termios.tcsetattr(0, termios.TCSANOW, no_echo_attributes)
    try:
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSANOW, original_attributes)
