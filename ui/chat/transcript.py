"""Convert agent events to rows: finished rows for the scrollback, and pending rows to redraw."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import msgspec
import trio

from travis.actors.types import events, messages
from travis.actors.types.messages import (
    AssistantMessage,
    Message,
    ToolCall,
    ToolResultMessage,
    extract_text,
)
from travis.actors.types.ui_interface import Renderer
from travis.supervisor.process import OutputSink, TailBuffer
from travis.text import format_count, truncate_to_line
from travis.time_format import format_countdown
from travis.ui.chat import message_rendering
from travis.ui.chat.message_rendering import RenderStyle
from travis.ui.terminal.styled_text import BLANK_ROW, Row, render_extension_content, wrap_text
lazy from travis.ui.chat.handoffs import load_handoff_notifications, render_handoff_notifications
lazy from travis.ui.terminal.markdown.renderer import MarkdownRenderer

BlockRenderer = Callable[[RenderStyle], list[Row]]
_MAX_REPLAYED_MESSAGES = 200
_HANDOFF_NOTIFICATION_TYPE = "travis234.news"
# Marks the position of a notification that is being read from the store. Compared by identity.
_PLACEHOLDER_ROW: Row = (("dim", "Loading a notification…"),)


class _PendingCall(msgspec.Struct):
    call: ToolCall
    state: str = "waiting"
    output: str = ""


class Transcript:
    def __init__(self, cwd: Path, width: int, on_change: Callable[[], None]) -> None:
        self.cwd, self.width, self._on_change = cwd, width, on_change
        self.renderers: dict[str, Renderer] = {}
        self.thinking_label: str | None = None
        self.should_echo_prompts = True  # false if the terminal has already echoed the input
        self.pending_calls: dict[str, _PendingCall] = {}
        self._shell_commands: dict[TailBuffer, str] = {}  # output buffer -> running input line
        self.in_turn = self._is_compacting = False
        self._stage = "Thinking"
        self._wait_reason, self._retry_time = "", 0.0  # of a wait for the provider
        self._finished_rows: list[Row] = []
        self._unloaded_notifications: deque[messages.CustomMessage] = deque()
        self._notification_added = trio.Event()
        self._notification_lock = trio.Lock()
        self._deferred_rows: list[Row] = []  # appended during a reply, and shown after it
        self._reply_renderer: MarkdownRenderer | None = None
        self._has_streamed = self._has_reply_rows = False
        self._thinking_chunks: list[str] = []
        self._thinking_tail, self._thinking_start_time = "", 0.0
        self._truncated_blocks: deque[BlockRenderer] = deque(maxlen=50)
        self._ends_with_blank, self._is_last_block_compact = True, False

    @property
    def activity_label(self) -> str:
        """What the model is doing, or "" if it is idle."""
        if (wait_seconds := self._retry_time - time.time()) > 0:
            return f"{self._wait_reason}: next try in {format_countdown(wait_seconds)}"
        if self._is_compacting:
            return "Compacting"
        return self._stage if self.in_turn else ""

    def drain_finished_rows(self) -> list[Row]:
        """Remove and return the finished rows that precede the first unloaded notification."""
        end = _find_placeholder(self._finished_rows) if self._unloaded_notifications else None
        finished_rows = self._finished_rows[:end]
        del self._finished_rows[:end]
        return finished_rows

    def render_pending(self) -> list[Row]:
        render_style = RenderStyle(self.width)
        rows = self._reply_renderer.render_pending(self.width) if self._reply_renderer else []
        rows = [BLANK_ROW, *rows] if rows and not self._has_reply_rows else list(rows)
        if (thinking_text := self._thinking_tail.strip()) and not self.thinking_label:
            rows += [BLANK_ROW, *wrap_text(thinking_text, "thinkingText italic", self.width)[-4:]]
        rows += self._deferred_rows
        if self.pending_calls:
            rows.append(BLANK_ROW)
        for pending_call in self.pending_calls.values():
            rows += message_rendering.render_call_title(
                pending_call.call.name,
                pending_call.call.arguments,
                pending_call.state,
                render_style,
            )
            rows += message_rendering.render_output_tail(pending_call.output, render_style.width)
        for output, line in self._shell_commands.items():
            if output.total_bytes:
                title = (
                    "bashMode",
                    truncate_to_line(line, render_style.width),
                )
                rows += [
                    BLANK_ROW,
                    (title,),
                    *message_rendering.render_output_tail(
                        output.get_redacted_text(is_complete=False), render_style.width
                    ),
                ]
        return rows

    @contextmanager
    def stream_command_output(self, line: str) -> Iterator[OutputSink]:
        """Yield a sink for the output of `line`, and show its tail while the context is open."""

        def append_output(data: bytes) -> None:
            output(data)
            self._on_change()

        self._shell_commands[output := TailBuffer(4096)] = line
        try:
            yield append_output
        finally:
            del self._shell_commands[output]

    def append_rows(self, rows: Sequence[Row], is_compact: bool = False) -> None:
        """Append `rows` after a blank row. Consecutive compact blocks have no blank row."""
        if rows:
            target_rows = self._deferred_rows if self._reply_renderer else self._finished_rows
            if not (self._ends_with_blank or (is_compact and self._is_last_block_compact)):
                target_rows.append(BLANK_ROW)
            target_rows.extend(rows)
            self._ends_with_blank, self._is_last_block_compact = False, is_compact
            self._on_change()

    def append_notice(self, text: str, level: str = "info") -> None:
        self.append_rows(message_rendering.render_notice(text, level, self.width))

    def append_block(self, block: BlockRenderer, is_tool_call: bool = False) -> None:
        rows = block(RenderStyle(self.width))
        is_compact = is_tool_call and len(rows) == 1
        self.append_rows(rows, is_compact)
        self._register_if_truncated(block, rows, is_compact)

    async def load_notifications_continuously(self) -> None:
        while True:
            await self._notification_added.wait()
            self._notification_added = trio.Event()
            await self.load_notifications()

    async def load_notifications(self) -> None:
        """Read each pending notification from the store, and replace its placeholder row."""
        async with self._notification_lock:
            while self._unloaded_notifications:
                message = self._unloaded_notifications[0]
                loaded = await trio.to_thread.run_sync(load_handoff_notifications, message.details)
                block: BlockRenderer = partial(self._render_custom_message, message)
                if loaded and message.custom_type not in self.renderers:
                    block = partial(render_handoff_notifications, loaded)
                rows = block(RenderStyle(self.width))
                for target_rows in (self._finished_rows, self._deferred_rows):
                    if (index := _find_placeholder(target_rows)) is not None:
                        target_rows[index : index + 1] = rows
                        break
                self._unloaded_notifications.popleft()
                self._register_if_truncated(block, rows, is_compact=False)
                self._on_change()

    def _register_if_truncated(
        self, block: BlockRenderer, rows: list[Row], is_compact: bool
    ) -> None:
        if is_compact or any(text.endswith(("(Ctrl-O)", "…")) for row in rows for _, text in row):
            self._truncated_blocks.append(block)

    def expand_last_truncated(self) -> bool:
        """Append the latest unexpanded block in full. Return False if there is none."""
        if not self._truncated_blocks:
            return False
        self.append_rows(self._truncated_blocks.pop()(RenderStyle(self.width, expanded=True)))
        return True

    def replay(self, history: Sequence[Message]) -> None:
        if (hidden_count := len(history) - _MAX_REPLAYED_MESSAGES) > 0:
            self.append_notice(
                f"{format_count(hidden_count, 'earlier message')} not shown. /export has them all."
            )
        previous_echo_setting, self.should_echo_prompts = self.should_echo_prompts, True
        for message in history[-_MAX_REPLAYED_MESSAGES:]:
            self._append_message(message)
        self.should_echo_prompts = previous_echo_setting
        self.pending_calls.clear()

    def on_event(self, event: events.Event) -> None:
        match event:
            case events.MessageUpdate():
                self._handle_message_update(event)
            case events.MessageEnd() if not isinstance(event.message, messages.BashExecution):
                self._append_message(event.message)  # the controller renders `!` commands
            case events.ToolStart() | events.ToolUpdate() | events.ToolEnd():
                self._update_tool_call(event)
            case events.AgentStart() | events.AgentSettled() | events.ActorCrashed(actor="session"):
                self._finish_reply()
                self.in_turn, self.pending_calls = isinstance(event, events.AgentStart), {}
            case events.RetryStart():
                self._finish_reply()
                self._stage = "Retrying"
            case events.ProviderWait():
                self._finish_reply()
                self._stage = "Retrying"
                self._wait_reason = event.reason.replace("_", " ")
                self._retry_time = time.time() + event.delay_ms / 1000
            case events.CompactionStart():
                self._is_compacting = True
            case events.CompactionEnd():
                self._is_compacting, self._retry_time = False, 0.0
                if event.result and event.reason != "manual":
                    self.append_notice("The older history was summarised to free context space.")
        if warning := events.format_warning(event):
            self.append_notice(warning, "warning")
        self._on_change()

    def _update_tool_call(
        self, event: events.ToolStart | events.ToolUpdate | events.ToolEnd
    ) -> None:
        if not (pending_call := self.pending_calls.get(event.tool_call_id)):
            return
        if isinstance(event, events.ToolEnd):
            pending_call.state, pending_call.output = "failed" if event.is_error else "done", ""
        elif isinstance(event, events.ToolUpdate):
            pending_call.output = extract_text(event.partial_result.content)[-4096:]
        else:
            pending_call.state = "running"

    def _handle_message_update(self, update: events.MessageUpdate) -> None:
        if not update.delta:
            return
        self._has_streamed |= update.block != "toolcall"
        self._stage = "Writing a tool call" if update.block == "toolcall" else "Thinking"
        if update.block == "text":
            self._feed_reply_text(update.delta)
        elif update.block == "toolcall":
            self._finish_thinking()
        else:
            self._thinking_start_time = (
                self._thinking_start_time if self._thinking_chunks else time.monotonic()
            )
            self._thinking_chunks.append(update.delta)
            self._thinking_tail = (self._thinking_tail + update.delta)[-2000:]
            # Trim in large steps, or the text would rewrap on every delta.
            if len(self._thinking_tail) == 2000:
                self._thinking_tail = self._thinking_tail[1000:]

    def _feed_reply_text(self, text: str) -> None:
        if self._reply_renderer is None:
            self._finish_thinking()
            self._reply_renderer, self._has_reply_rows = MarkdownRenderer(), False
        self._append_reply_rows(self._reply_renderer.feed(text, self.width))

    def _append_reply_rows(self, rows: list[Row]) -> None:
        if rows:
            if not (self._has_reply_rows or self._ends_with_blank):
                self._finished_rows.append(BLANK_ROW)
            self._finished_rows += rows
            self._has_reply_rows = True
            self._ends_with_blank = self._is_last_block_compact = False

    def _finish_reply(self) -> None:
        if self._reply_renderer:
            self._append_reply_rows(self._reply_renderer.close(self.width))
        self._finished_rows += self._deferred_rows
        self._reply_renderer, self._deferred_rows = None, []
        self._has_streamed, self._stage, self._retry_time = False, "Thinking", 0.0
        self._finish_thinking()

    def _finish_thinking(self) -> None:
        if text := "".join(self._thinking_chunks).strip():
            seconds = max(1, round(time.monotonic() - self._thinking_start_time))
            self.append_block(
                partial(_render_thinking, self.thinking_label or f"Thought for {seconds} s", text)
            )
        self._thinking_chunks, self._thinking_tail = [], ""

    def _append_message(self, message: Message) -> None:
        match message:
            case AssistantMessage():
                self._append_assistant_message(message)
            case messages.UserMessage() if self.should_echo_prompts:
                self.append_block(
                    partial(
                        message_rendering.render_prompt,
                        message_rendering.reconstruct_prompt_text(message, self.cwd),
                    )
                )
            case ToolResultMessage():
                pending_call = self.pending_calls.pop(message.tool_call_id, None)
                args = pending_call.call.arguments if pending_call else {}
                self.append_block(
                    partial(message_rendering.render_tool_result, args, message), is_tool_call=True
                )
            case messages.BashExecution():
                self.append_block(partial(message_rendering.render_shell_execution, message))
            case messages.CustomMessage(custom_type, display=True) if (
                custom_type == _HANDOFF_NOTIFICATION_TYPE
            ):
                self._unloaded_notifications.append(message)
                self.append_rows([_PLACEHOLDER_ROW])
                self._notification_added.set()
            case messages.CustomMessage(display=True):
                self.append_block(partial(self._render_custom_message, message))
            case messages.CompactionSummary() | messages.BranchSummary():
                self.append_block(
                    partial(
                        message_rendering.render_titled_block,
                        "Summary",
                        message.summary,
                        max_lines=3,
                    )
                )

    def _append_assistant_message(self, message: AssistantMessage) -> None:
        if not self._has_streamed and (text := extract_text(message.content)):
            self._feed_reply_text(text)
        self._finish_reply()
        if message.stop_reason == "aborted":
            self.append_notice("Stopped.", "warning")
        elif message.failed:
            self.append_notice(message_rendering.format_failure(message), "error")
        else:
            self.pending_calls = {call.id: _PendingCall(call) for call in message.calls}
        if message.stop_reason == "length":
            self.append_notice("The reply was cut off at the model's output limit.", "warning")

    def _render_custom_message(
        self, message: messages.CustomMessage, render_style: RenderStyle
    ) -> list[Row]:
        if renderer := self.renderers.get(message.custom_type):
            try:
                if (content := renderer(message)) is not None:
                    return render_extension_content(content, render_style.width)
            except Exception as error:
                self.append_notice(
                    f"The renderer of {message.custom_type} failed: {error!r}", "warning"
                )
        title = message.custom_type.removeprefix("travis234.")
        return message_rendering.render_titled_block(
            title, extract_text(message.content), render_style, max_lines=20
        )


def _find_placeholder(rows: Sequence[Row]) -> int | None:
    return next((index for index, row in enumerate(rows) if row is _PLACEHOLDER_ROW), None)


def _render_thinking(label: str, text: str, render_style: RenderStyle) -> list[Row]:
    if render_style.expanded:
        return wrap_text(text, "thinkingText italic", render_style.width)
    return wrap_text(f"{label} (Ctrl-O)", "dim italic", render_style.width)
