"""Stream the activity of a task or a run until it ends. Interrupting this stops no worker."""

import argparse
import math
import os
import sys
from contextlib import suppress
from typing import TextIO
lazy import select
lazy import termios

from travis.errors import TravisError
from travis.mailbox.records import Message, Run, Task
from travis.ui.cli import task_report
from travis.ui.cli.output import print_json, print_stderr
from travis.ui.terminal.styled_text import measure_text
from travis.ui.terminal.themes import supports_color
from travis.workers.api import ActivityEntry, Orchestrator, shorten_id
lazy from travis.ui.cli.activity_format import format_activity_line

_POLL_INTERVAL_SECONDS = 0.1


class ActivityStream:
    """The activity log entries of a task or a run, in chronological order."""

    def __init__(
        self,
        orchestrator: Orchestrator,
        target: Run | Task,
        output_file: TextIO,
        hide_prompts: bool = False,
    ) -> None:
        tasks = orchestrator.list_tasks(target, include_attempts=True)
        self._readers = [(task, orchestrator.open_activity_log(task.id)) for task in tasks]
        self._name_width = max(measure_text(task.name) for task in tasks) if len(tasks) > 1 else 0
        self._output_file, self._hide_prompts = output_file, hide_prompts
        self._use_color = supports_color(output_file)

    def read_new_entries(self) -> list[tuple[Task, ActivityEntry]]:
        entries = [
            (task, entry) for task, reader in self._readers for entry in reader.read_new_entries()
        ]
        return sorted(entries, key=lambda pair: pair[1].at)

    def print_new_entries(self) -> None:
        for task, entry in self.read_new_entries():
            if not (self._hide_prompts and entry.tone == "prompt"):
                self.print_entry(entry, self._format_prefix(task))

    def print_entry(self, entry: ActivityEntry, prefix: str = "") -> None:
        text = format_activity_line(entry, self._use_color, prefix)
        print(text, file=self._output_file, flush=True)

    def _format_prefix(self, task: Task) -> str:
        if not self._name_width:
            return ""
        padding = " " * (self._name_width - measure_text(task.name))
        return f"{task.name}{padding} | "


def open_stream_at_end(orchestrator: Orchestrator, target: Run | Task) -> ActivityStream:
    """Return a stream to stderr that skips the entries logged so far."""
    activity_stream = ActivityStream(orchestrator, target, sys.stderr, hide_prompts=True)
    activity_stream.read_new_entries()
    return activity_stream


class _TargetPoller:
    """Print new activity and questions, and send a line typed at the terminal as the answer."""

    def __init__(
        self, orchestrator: Orchestrator, target: Run | Task, activity_stream: ActivityStream
    ) -> None:
        self._orchestrator, self._target = orchestrator, target
        self._activity_stream = activity_stream
        self._alerted_keys: set[str] = set()
        self._pending_question: Message | None = None

    def poll(self) -> bool:
        """Return whether the target has finished."""
        is_finished = self._orchestrator.is_finished(self._target)
        self._activity_stream.print_new_entries()
        if warning := self._orchestrator.get_disk_warning():
            self._alert_once("disk", warning)
        for question in self._orchestrator.list_open_questions(self._target):
            if question.id not in self._alerted_keys:
                self._print_question(question)
        if self._pending_question and (input_line := _read_line_if_ready()):
            self._send_answer(self._pending_question, input_line)
        return is_finished

    def _print_question(self, question: Message) -> None:
        if is_interactive := _is_foreground_process():
            termios.tcflush(sys.stdin, termios.TCIFLUSH)  # earlier input is not an answer
            self._pending_question = question
        task = self._orchestrator.get_task(question.task_id)
        text = f"{task.name} asks: {question.payload['text']}"
        if choices := question.payload["choices"]:
            text += f" ({', '.join(choices)})"
        instruction = "type it here, or run" if is_interactive else "run"
        text += f'\nTo answer, {instruction}: travis234 reply {shorten_id(task.id)} "..."'
        self._alert_once(question.id, text)

    def _send_answer(self, question: Message, text: str) -> None:
        try:
            self._orchestrator.answer_question(question.id, text)
            self._pending_question = None
        except TravisError as error:
            print_stderr(str(error))

    def _alert_once(self, key: str, text: str) -> None:
        if key not in self._alerted_keys:
            self._alerted_keys.add(key)
            _ring_terminal_bell()
            self._activity_stream.print_entry(ActivityEntry("", "error", text))


def _is_foreground_process() -> bool:
    """Return whether stdin can be read. A background job that reads its terminal gets SIGTTIN."""
    with suppress(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return False


def _read_line_if_ready() -> str:
    is_readable = _is_foreground_process() and select.select([sys.stdin], [], [], 0)[0]
    return sys.stdin.readline().strip() if is_readable else ""


def _ring_terminal_bell() -> None:
    if sys.stderr.isatty():
        print("\a", end="", file=sys.stderr, flush=True)


def stream_activity(
    orchestrator: Orchestrator, target: Run | Task, activity_stream: ActivityStream | None = None
) -> None:
    """Print the activity of `target` until it finishes. The default stream writes to stderr."""
    if activity_stream is None:
        activity_stream = ActivityStream(orchestrator, target, sys.stderr, hide_prompts=True)
    poller, run = _TargetPoller(orchestrator, target, activity_stream), orchestrator.get_run(target)
    try:
        orchestrator.wait_until(run.id, math.inf, poller.poll, _POLL_INTERVAL_SECONDS)
    except KeyboardInterrupt:
        short_id = shorten_id(target.id)
        print_stderr("\nStopped watching. The work continues in the background.")
        print_stderr(f"  travis234 logs {short_id} --follow   # watch it again")
        print_stderr(f"  travis234 cancel {short_id}          # stop it")
        raise
    _ring_terminal_bell()


def print_status(orchestrator: Orchestrator, target: Run | Task, as_json: bool) -> bool:
    """Print the status of `target`. Return whether each task's `is_delivered` is true."""
    run = orchestrator.get_run_view(target)
    if orchestrator.is_interrupted(run.run_id):
        print_stderr(
            f"The run waits for `travis234 resume {shorten_id(run.run_id)}`, "
            "in a shell that has its provider keys."
        )
    if isinstance(target, Run):
        (print_json if as_json else task_report.print_run)(run)
        return all(task.is_delivered for task in run.tasks)
    view = run.get_task(target.id)
    (print_json if as_json else task_report.print_task)(view)
    return view.is_delivered


def stream_and_report(
    orchestrator: Orchestrator,
    target: Run | Task,
    args: argparse.Namespace,
    activity_stream: ActivityStream | None = None,
) -> int:
    """Follow `target` to its verdict unless `args.detach` is set. Return the exit status."""
    if not args.detach:
        stream_activity(orchestrator, target, activity_stream)
        print_stderr()
    is_accepted = print_status(orchestrator, target, args.json)
    return 0 if is_accepted or args.detach else 1
