"""Dispatch each input line to the agent or a command, and track the running jobs."""

import difflib
import os
import re
import signal
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial

import trio

from travis.actors.agent import Agent
from travis.actors.commands.command import CommandResult, split_first_token
from travis.actors.commands.input_parser import interpret_input
from travis.actors.commands.registry import CommandRegistry
from travis.actors.core import session_requests
from travis.actors.core.session_requests import IfBusy
from travis.actors.types import events
from travis.actors.types.messages import BashExecution, UserMessage
from travis.error_codes import ErrorCode
from travis.errors import TravisError, unwrap_exception_group
from travis.redact import redact_all_secrets
from travis.supervisor.tree import run_supervisor
from travis.text import truncate_to_line
from travis.ui.chat import commands, message_rendering, pickers
from travis.ui.chat.base_screen import ChatScreen
from travis.ui.terminal.styled_text import render_horizontal_rule

# How long a line waits for the previous one, which may be a long-running command.
_PREVIOUS_LINE_TIMEOUT_SECONDS = 2
_EXIT_CONFIRMATION_SECONDS = 3
_JOB_LABEL_DELAY_SECONDS = 0.15  # shorter jobs are not shown in the activity line


class ControlledScreen(ChatScreen):
    """A screen that sends the user's input to a `ChatController`."""

    chat: ChatController | None = None

    @abstractmethod
    async def attach_controller(self, chat: ChatController) -> None:
        """Start sending input lines to `chat`."""


class ChatController:
    def __init__(self, agent: Agent, screen: ControlledScreen) -> None:
        self.agent, self.screen, self._transcript = agent, screen, screen.transcript
        self._jobs: dict[trio.CancelScope, tuple[str, float]] = {}
        # The input line of each unanswered message, by `id(message)`.
        self._input_by_message_id: dict[int, str] = {}
        self._last_line_finished = trio.Event()
        self._exit_warning_time: float | None = None
        self._is_stopping = False

    async def run(self, on_start: Callable[[ChatController], object]) -> None:
        agent, started_event = self.agent, self._last_line_finished
        agent.login_prompts = self.screen
        for command in commands.build_screen_commands(self.screen):
            agent.get_component(CommandRegistry).add(command)
        self._transcript.replay(agent.session_state.messages)
        agent.subscribe(self._on_event)
        async with trio.open_nursery() as self._nursery:
            on_start(self)
            self._nursery.start_soon(self._transcript.load_notifications_continuously)
            self._nursery.start_soon(self.screen.attach_controller, self)
            async with run_supervisor(agent.tree):
                started_event.set()
                try:
                    await trio.sleep_forever()
                finally:
                    await self._shut_down()

    async def _shut_down(self) -> None:
        """Abort the turn while the session actor still runs, so that it saves the partial reply."""
        with trio.move_on_after(15, shield=True):
            await self.agent.abort_and_wait()
            await self._transcript.load_notifications()
            while self._jobs:
                await trio.sleep(0.01)

    def _on_event(self, event: events.Event) -> None:
        self._transcript.on_event(event)
        if isinstance(event, events.SessionSwitched):
            self._transcript.append_rows(
                [render_horizontal_rule(self._transcript.width, f"session {event.session_id[:8]}")]
            )
            self._transcript.replay(self.agent.session_state.messages)
        elif isinstance(event, events.AgentStart | events.AgentSettled):
            self._is_stopping = False

    @property
    def is_busy(self) -> bool:
        return self.agent.is_busy or bool(self._jobs)

    def get_activity(self) -> tuple[str, bool]:
        """Return the activity label, and whether it includes work other than the model's."""
        start_cutoff = time.monotonic() - _JOB_LABEL_DELAY_SECONDS
        job_labels = [
            label
            for label, start_time in self._jobs.values()
            if label and start_time < start_cutoff
        ]
        running_tools = [
            pending_call.call.name
            for pending_call in self._transcript.pending_calls.values()
            if pending_call.state == "running"
        ]
        if running_tools:
            tools = running_tools[0] if len(running_tools) == 1 else f"{len(running_tools)} tools"
            job_labels.insert(0, f"running {tools}")
        model_label = "" if running_tools else self._transcript.activity_label
        label = (
            "stopping"
            if self._is_stopping and self.agent.is_busy
            else ", ".join(filter(None, [model_label, *job_labels]))
        )
        return label[:1].upper() + label[1:], label != model_label

    def list_queued_prompts(self) -> list[tuple[str, str]]:
        session_state = self.agent.session_state
        queues = {"steering": session_state.steering, "follow-up": session_state.follow_ups}
        queued_ids = (
            (queue_name, id(message)) for queue_name, queue in queues.items() for message in queue
        )
        return [
            (queue_name, self._input_by_message_id[message_id])
            for queue_name, message_id in queued_ids
            if message_id in self._input_by_message_id
        ]

    def restore_queued_prompts(self) -> None:
        """Move the queued prompts back into the editor."""
        session_state = self.agent.session_state
        messages = [
            message
            for message in (*session_state.steering, *session_state.follow_ups)
            if id(message) in self._input_by_message_id
        ]
        # Outside a running turn, the session has already scheduled a turn for them.
        if not messages or not self._transcript.in_turn or self._is_stopping:
            return
        line_by_message_id = dict(self._input_by_message_id)
        # Posted at once, so that it precedes an abort that follows.
        response = self.agent.post(session_requests.Withdraw(messages))

        async def restore_lines() -> None:
            if lines := [line_by_message_id[id(message)] for message in await response.wait()]:
                self._restore_draft("\n\n".join(lines))

        self._nursery.start_soon(self._run_reporting_errors, restore_lines)

    def _restore_draft(self, text: str) -> None:
        drafts = filter(None, [text, self.screen.get_editor_text()])
        self.screen.set_editor_text("\n\n".join(drafts))

    def stop_work(self) -> None:
        """Abort the running turn. If there is none or it is aborted, cancel the user's commands."""
        if self.agent.is_busy:
            self.restore_queued_prompts()
            self._nursery.start_soon(self._run_reporting_errors, self.agent.abort)
        # An aborted turn stays busy for a moment, while it saves its checkpoint.
        if not self.agent.is_busy or self._is_stopping:
            for scope in self._jobs:
                scope.cancel()
        self._is_stopping = self.is_busy

    def reset_exit_warning(self) -> None:
        self._exit_warning_time = None

    def handle_interrupt(self) -> bool:
        """Handle Ctrl-C: stop work, then warn, then exit. Return whether to show the warning."""
        if (
            self._exit_warning_time
            and time.monotonic() - self._exit_warning_time < _EXIT_CONFIRMATION_SECONDS
        ):
            self.screen.request_exit(128 + signal.SIGINT)
        elif (self.is_busy and not self._is_stopping) or self._has_uncancelled_job():
            self.stop_work()
        else:
            self._exit_warning_time = time.monotonic()
            return True
        return False

    def _has_uncancelled_job(self) -> bool:
        return any(not scope.cancel_called for scope in self._jobs)

    def start_job(self, job: Callable[[], Awaitable[object]], label: str) -> None:
        """Run `job` concurrently with the conversation. Esc cancels it."""
        scope = trio.CancelScope()
        self._jobs[scope] = label, time.monotonic()

        async def redraw_after_delay() -> None:
            await trio.sleep(_JOB_LABEL_DELAY_SECONDS * 1.1)
            self.screen.request_redraw()

        async def run_job() -> None:
            try:
                with scope:
                    await self._run_reporting_errors(job)
                if scope.cancelled_caught and label:
                    self.screen.warn(f"Stopped {label}")
            finally:
                del self._jobs[scope]
                self._is_stopping &= self._transcript.in_turn
                self.screen.request_redraw()

        self._nursery.start_soon(run_job)
        self._nursery.start_soon(redraw_after_delay)

    async def _run_reporting_errors(self, job: Callable[[], Awaitable[object]]) -> bool:
        """Run `job`, and return whether it succeeded.

        Any exception is shown as a notice, because extension code must not crash the chat.
        """
        try:
            await job()
        except Exception as exception:
            error = unwrap_exception_group(exception)
            error_text = str(error) if isinstance(error, TravisError | OSError) else repr(error)
            self.screen.notify(redact_all_secrets(error_text), "error")
            return False
        return True

    def submit(self, line: str, if_busy: IfBusy = "steer", quiet: bool = False) -> None:
        first_token = split_first_token(line)[0]
        if first_token.startswith("!"):
            label = f"running {truncate_to_line(line, 60)}"
        else:
            label = f"running {first_token}" if first_token.startswith("/") else ""
        self.enqueue_job(
            partial(self._process_line, line, if_busy, quiet),
            label,
            blocks_next=first_token[:1] != "!",
        )

    def enqueue_job(
        self, job: Callable[[], Awaitable[object]], label: str, blocks_next: bool
    ) -> None:
        """Start `job` after the previous input line has been processed."""
        previous_finished, finished_event = self._last_line_finished, trio.Event()
        self._last_line_finished = finished_event if blocks_next else previous_finished

        async def run_after_previous() -> None:
            try:
                with trio.move_on_after(_PREVIOUS_LINE_TIMEOUT_SECONDS):
                    await previous_finished.wait()
                await job()
            finally:
                finished_event.set()

        self.start_job(run_after_previous, label)

    async def _process_line(self, line: str, if_busy: IfBusy, quiet: bool) -> None:
        command_match = (
            self.agent.get_component(CommandRegistry).find(line.strip())
            if line.lstrip().startswith("/")
            else None
        )
        if (
            command_match
            and not (command_match[0].allowed_in_prompts or quiet)
            and self._transcript.should_echo_prompts
        ):
            display_text = (
                "/login" if command_match[0].name == "login" else redact_all_secrets(line.strip())
            )
            self._transcript.append_block(partial(message_rendering.render_prompt, display_text))
        try:
            with self._transcript.stream_command_output(line) as output_sink:
                outcome = await interpret_input(self.agent, line, on_output=output_sink)
            if outcome.prompt and not command_match:
                self._reject_unknown_command(line.strip())
        except TravisError:
            if not line.lstrip().startswith(("/", "!")):
                self._restore_draft(line)
            raise
        while outcome.choices and self.screen.has_ui:
            if not (selected_command := await pickers.pick_command(self.screen, line, outcome)):
                return
            outcome = await interpret_input(self.agent, selected_command)
        if not quiet:
            self._show_outcome(outcome)
        if outcome.prompt:
            await self._send_prompt(outcome.prompt, line, if_busy)

    def _reject_unknown_command(self, line: str) -> None:
        if re.fullmatch(r"/[\w:-]+", line) and not os.path.exists(line):
            close_matches = difflib.get_close_matches(
                line[1:], self.agent.get_component(CommandRegistry).get_all(), 1
            )
            suggestion = (
                f"Did you mean /{close_matches[0]}?"
                if close_matches
                else "/help lists the commands."
            )
            raise TravisError(ErrorCode.USAGE, f"Unknown command {line}. {suggestion}")

    def _show_outcome(self, outcome: CommandResult) -> None:
        if isinstance(outcome.data, BashExecution):
            self._transcript.append_block(
                partial(message_rendering.render_shell_execution, outcome.data)
            )
        elif text := outcome.format_text():
            self._transcript.append_rows(
                message_rendering.render_command_output(text, self._transcript.width)
            )
        if outcome.draft:
            self._restore_draft(outcome.draft)
        if outcome.exit:
            self.screen.request_exit()

    async def _send_prompt(self, message: UserMessage, line: str, if_busy: IfBusy) -> None:
        async def await_reply() -> None:
            try:
                if (
                    not await self._run_reporting_errors(reply.wait)
                    and message not in session_state.messages
                ):
                    self._restore_draft(line)
            finally:
                del self._input_by_message_id[id(message)]

        session_state, self._input_by_message_id[id(message)] = self.agent.session_state, line
        reply = await self.agent.send([message], if_busy)
        self._nursery.start_soon(await_reply)
