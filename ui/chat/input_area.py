"""The prompt editor with its completion menu, and the keys that control the conversation."""

import os
import shlex
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import trio

from travis.actors.core.session_requests import IfBusy
from travis.actors.providers.catalog.capabilities import get_thinking_levels
from travis.actors.types.ui_interface import Completer
from travis.text import truncate_to_line
from travis.ui.chat import prompt_history
from travis.ui.chat.completion import Completion, InputCompleter, get_last_token
from travis.ui.chat.controller import ChatController
from travis.ui.chat.dialogs import Dialog, MenuOption, RenderedView, render_menu
from travis.ui.chat.footer import Footer
from travis.ui.terminal import terminal_io
from travis.ui.terminal.editor import EDITOR_KEYS, Editor
from travis.ui.terminal.keys import Key
from travis.ui.terminal.styled_text import Row, render_horizontal_rule

RESERVED_KEYS = EDITOR_KEYS | {"enter", "tab", "esc", "ctrl c", "ctrl z"}
_MAX_VISIBLE_COMPLETIONS = 6
_REPEAT_INTERRUPT_SECONDS = 1


class InputArea:
    def __init__(
        self,
        chat: ChatController,
        tty: terminal_io.Terminal,
        editor: Editor,
        extension_completers: Mapping[object, Completer],
    ) -> None:
        self._screen, self._chat, self._tty, self._editor = chat.screen, chat, tty, editor
        self._extension_completers = extension_completers
        self._editor.history = prompt_history.load_prompts(chat.agent.config.cwd)
        self.footer = Footer(chat.agent, chat.screen.request_redraw)
        self.external_editor_requested = False
        self._completer = InputCompleter(chat.agent)
        self._completions: Sequence[Completion] = ()
        self._completed_prefix, self._selected_index, self._selection_moved = "", 0, False
        self._input_changed, self._completion_requested = trio.Event(), False
        self._hint, self._last_interrupt_time = "", 0.0

    async def run(self) -> None:
        self._chat.agent.subscribe(self.footer.on_event)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.footer.run_refresh_loop)
            while True:
                await self._input_changed.wait()
                self._input_changed = trio.Event()
                await self._update_completions()
                self._screen.request_redraw()

    @property
    def _text_before_cursor(self) -> str:
        return self._editor.text[: self._editor.cursor]

    async def _update_completions(self) -> None:
        text_before_cursor, is_explicit, self._completion_requested = (
            self._text_before_cursor,
            self._completion_requested,
            False,
        )
        completions, token = [], get_last_token(text_before_cursor)
        if is_explicit or text_before_cursor.startswith("/") or "@" in text_before_cursor:
            get_completions = self._completer.get_completions
            completions = await trio.to_thread.run_sync(
                get_completions, text_before_cursor, is_explicit, abandon_on_cancel=True
            )
        for provider in list(self._extension_completers.values()) if text_before_cursor else ():
            try:
                start = len(text_before_cursor) - len(token)
                completions += [
                    Completion(start, text, MenuOption(text))
                    for text in map(str, provider(text_before_cursor))
                ]
            except Exception as error:
                self._hint = f"An extension failed to provide completions: {error!r}"
        if text_before_cursor == self._text_before_cursor:
            self._completions, self._completed_prefix = completions, text_before_cursor
            self._selected_index, self._selection_moved = 0, False
            if is_explicit and len(completions) == 1:
                self._accept_completion()

    def _accept_completion(self) -> None:
        completion, self._completions = self._completions[self._selected_index], ()
        self._editor.replace_range(completion.start, self._editor.cursor, completion.text)
        if completion.submits_on_enter or completion.text.endswith("/"):
            self._input_changed.set()

    def handle_key(self, key: Key) -> None:
        self._hint = ""
        self._chat.reset_exit_warning()
        if shortcut := self._screen.shortcuts.get(key.name):
            self._chat.start_job(shortcut[0], f"running {key.name}")
        elif not (self._handle_completion_key(key.name) or self._handle_action_key(key.name)):
            previous_text = self._editor.text
            self._editor.handle_key(key)
            if self._editor.text != previous_text and not self._editor.is_browsing_history:
                self._input_changed.set()
            else:
                self._completions = ()

    def _handle_completion_key(self, key_name: str) -> bool:
        """Handle `key_name` if the completion menu is open and current. Return whether it was."""
        if not self._completions or self._completed_prefix != self._text_before_cursor:
            return False
        completion = self._completions[self._selected_index]
        if key_name in ("up", "down"):
            self._selected_index = (self._selected_index + (1 if key_name == "down" else -1)) % len(
                self._completions
            )
            self._selection_moved = True
        elif key_name == "esc":
            self._completions = ()
        elif key_name == "tab":
            self._accept_completion()
        elif key_name == "enter" and (
            self._selection_moved
            or completion.submits_on_enter
            or self._is_partial_mention(completion)
        ):
            self._accept_completion()
            return not self._editor.text.startswith("/") or completion.start > 0
        else:
            return False
        return True

    def _is_partial_mention(self, completion: Completion) -> bool:
        """Return whether the typed text is an incomplete `@` mention of `completion`.

        `@pag` for pager.py is; a complete file name and `@property` are not.
        """
        typed_text = self._text_before_cursor[completion.start :]
        is_partial_match = (
            typed_text[1:].lower() in completion.text.lower()
            and typed_text != completion.text.rstrip()
        )
        return (
            typed_text.startswith("@")
            and is_partial_match
            and not os.path.isfile(self._cwd / typed_text[1:])
        )

    @property
    def _cwd(self) -> Path:
        return self._chat.agent.config.cwd

    def _handle_action_key(self, key_name: str) -> bool:
        chat, editor = self._chat, self._editor
        match key_name:
            case "enter" if self._text_before_cursor.endswith("\\"):
                editor.replace_range(editor.cursor - 1, editor.cursor, "\n")
            case "enter":
                self._submit_draft("steer")
            case "tab":
                self._handle_tab()
            case "esc":
                chat.stop_work()
            case "ctrl d" if not editor.text:
                self._screen.request_exit()
            case "meta up":
                chat.restore_queued_prompts()
            case "shift tab":
                self._cycle_thinking_level()
            case "ctrl o":
                self._hint = (
                    ""
                    if self._screen.transcript.expand_last_truncated()
                    else "No truncated output to expand."
                )
            case "ctrl r":
                chat.start_job(self._search_history, "")
            case "ctrl g":
                self.external_editor_requested = True
            case "ctrl l":
                terminal_io.write_output(self._tty.region.clear(*terminal_io.get_size()))
            case _:
                return False
        return True

    def _handle_tab(self) -> None:
        is_completing = self._text_before_cursor.startswith(("/", "!")) or get_last_token(
            self._text_before_cursor
        ).startswith("@")
        if self._chat.agent.is_busy and not is_completing:
            self._submit_draft("follow_up")
        else:
            self._completion_requested = True
            self._input_changed.set()

    def _submit_draft(self, if_busy: IfBusy) -> None:
        self._completions = ()
        if (line := self._editor.commit_text()).strip():
            if self._chat.agent.config.session_path:
                prompt_history.append_prompt(self._cwd, line)
            self._chat.submit(line, if_busy)

    def handle_interrupt(self, dialog: Dialog | None) -> None:
        """Handle Ctrl-C. The first press in a dialog only closes it, unless a turn is running."""
        is_repeat = time.monotonic() - self._last_interrupt_time < _REPEAT_INTERRUPT_SECONDS
        self._completions, self._last_interrupt_time = (), time.monotonic()
        if dialog:
            dialog.close()
        if (is_repeat or not dialog or self._chat.agent.is_busy) and self._chat.handle_interrupt():
            self._hint = "Press Ctrl-C again to exit."
            self._editor.set_text(self._editor.text if self._chat.is_busy else "")

    def _cycle_thinking_level(self) -> None:
        route = self._chat.agent.session_state.route
        if len(levels := list(get_thinking_levels(route.model))) < 2:
            self._hint = "This model has no thinking levels."
        else:
            next_index = levels.index(route.thinking) + 1 if route.thinking in levels else 0
            self._chat.submit(f"/params thinking {levels[next_index % len(levels)]}", quiet=True)

    async def _search_history(self) -> None:
        lines = list(dict.fromkeys(reversed(self._editor.history)))
        options = [MenuOption(truncate_to_line(line, 300)) for line in lines]
        if (
            selected_index := await self._screen.pick_option("Earlier prompts", options)
        ) is not None:
            self._editor.set_text(lines[selected_index])

    async def open_external_editor(self) -> None:
        """Edit the draft in $VISUAL or $EDITOR. The caller must not read stdin meanwhile."""
        self.external_editor_requested = False
        program = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
        # Ctrl-C in the editor also sends SIGINT to this process.
        with (
            tempfile.TemporaryDirectory() as temp_directory,
            trio.open_signal_receiver(signal.SIGINT) as sigint_receiver,
        ):
            path = Path(temp_directory, "prompt.md")
            path.write_text(self._editor.expanded_text, errors="replace")
            with self._tty.suspend_raw_mode():
                command = f"{program} {shlex.quote(str(path))}"
                completed_process = await trio.run_process(
                    command, shell=True, stdin=None, check=False
                )
            with trio.move_on_after(0.01):
                async for _ in sigint_receiver:
                    pass
            if exit_status := completed_process.returncode:
                self._hint = f"{program} exited with status {exit_status}. The draft is unchanged."
            else:
                with suppress(OSError):
                    self._editor.set_text(path.read_text("utf-8-sig", "replace").rstrip("\n"))
        self._screen.request_redraw()

    def render(self, width: int, height: int, footer: list[Row]) -> RenderedView:
        chat, editor = self._chat, self._editor
        idle_placeholder = (
            "Ask anything · / commands · @ files · ! shell" if width >= 50 else "Ask, or /help"
        )
        busy_placeholder = "Enter steers · Tab queues" + (" a follow-up" if width >= 50 else "")
        rows, row, column = editor.render(
            width, max(1, height // 3), busy_placeholder if chat.agent.is_busy else idle_placeholder
        )
        level = chat.agent.session_state.route.thinking.replace("max", "xhigh")
        is_shell_command = editor.text.startswith("!")
        border = render_horizontal_rule(
            width, style="bashMode" if is_shell_command else f"thinking{level.title()}"
        )
        if self._completions:
            max_options = max(1, min(_MAX_VISIBLE_COMPLETIONS, height - len(rows) - 5))
            footer = render_menu(
                [completion.option for completion in self._completions],
                self._selected_index,
                width,
                max_options,
            )
        elif self._hint:
            footer = [*footer[:1], (("warning", self._hint),), *footer[2:]]
        return RenderedView([*rows, border, *footer], (row, column)).prepend_rows([border])
