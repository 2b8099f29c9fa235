"""Translate keys into navigation and background jobs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import trio
import urwid

from travis.errors import TravisError
from travis.mailbox.records import TextPayload
from travis.text import format_count, format_name_list
from travis.ui.dashboard import actions
from travis.ui.dashboard.actions import ACTIONS, COMMENT_SENDING_KEYS, Action
from travis.ui.dashboard.data_loader import DataLoader
from travis.ui.dashboard.diff_comments import format_correction, format_location
from travis.ui.dashboard.list_model import COLLAPSED_ENTRY_KEY, ListEntry
from travis.ui.dashboard.prompt_panel import PromptPanel
from travis.ui.dashboard.screen import DashboardScreen
from travis.ui.terminal.styled_text import BLANK_ROW
from travis.workers.api import HandoffRequest, Orchestrator, RunOptions, TaskRow, TaskView

_NOTICE_SECONDS = 8
_ACTIONS_WITH_PREPOSITION = ("reply", "attach")
_PASTED_KEY_CHARACTERS = {"enter": "\n", "tab": "\t"}


class DashboardController:
    def __init__(
        self,
        screen: DashboardScreen,
        data_loader: DataLoader,
        orchestrator: Orchestrator,
        run_options: RunOptions,
        loop: urwid.MainLoop,
        nursery: trio.Nursery,
    ) -> None:
        self._screen, self._data_loader = screen, data_loader
        self._orchestrator, self._run_options = orchestrator, run_options
        self._loop, self._nursery = loop, nursery
        self._job_titles: list[str] = []
        self._paste_buffer: list[str] | None = None

    def filter_input(self, keys: Sequence[Any]) -> list[Any]:
        """Handle `keys`, and return those left for urwid. Pasted text never acts as keys."""
        screen = self._screen
        for key in (key for key in keys if isinstance(key, str) and key != "window resize"):
            if key == "begin paste":
                self._paste_buffer = []
            elif self._paste_buffer is None:
                self.handle_key(key)
            elif key != "end paste":
                self._paste_buffer.append(
                    _PASTED_KEY_CHARACTERS.get(key, key if len(key) == 1 else "")
                )
            else:
                text, self._paste_buffer = "".join(self._paste_buffer), None
                if screen.panels:
                    screen.panels[0].paste(text)
                elif screen.is_editing_filter:
                    screen.set_filter(screen.filter_text + " ".join(text.split()))
        screen.redraw()
        return [key for key in keys if key in ("window resize", "ctrl l")]

    def handle_key(self, key: str) -> None:
        screen, entry = self._screen, self._screen.selected_entry
        if not self._job_titles:
            screen.notice = BLANK_ROW
        if screen.panels:
            if (panel := screen.panels[0]).handle_key(key, screen.width):
                screen.panels.remove(panel)
        elif screen.is_editing_filter:
            screen.handle_filter_key(key)
        elif key == "enter" and entry and entry.kind == "more" and not screen.is_help_visible:
            self._show_more(entry)
        elif not screen.handle_navigation_key(key):
            self._handle_command_key(key)

    def handle_interrupt(self) -> None:
        """Handle Ctrl-C: discard the text being typed, or if there is none, quit."""
        self._paste_buffer = None
        if self._screen.panels or self._screen.is_editing_filter:
            self.filter_input(["esc"])
        else:
            self.filter_input(["q", "q"] if self._screen.is_help_visible else ["q"])

    def _show_more(self, entry: ListEntry) -> None:
        if entry.key == COLLAPSED_ENTRY_KEY:
            self._screen.is_expanded = True
            self._screen.set_data(self._screen.data)
        else:
            self._screen.move_selection(-1)
            self._data_loader.load_older_runs()

    def _handle_command_key(self, key: str) -> None:
        screen, entry = self._screen, self._screen.selected_entry
        if key == "q" and (losses := self._list_losses_on_quit()):
            message = f"{' '.join(losses)} Workers keep running."
            screen.panels.append(PromptPanel("Quit now?", message, lambda _: self._quit()))
        elif key == "m":
            self._open_comment_form()
        elif key == "q":
            self._quit()
        elif key == "n":
            self._open_handoff_form()
        elif action := next((action for action in ACTIONS if action.key == key), None):
            if entry and (task_rows := action.get_applicable_rows(entry)):
                screen.is_help_visible = False
                self._begin_action(action, entry, task_rows)
            else:
                self.show_notice(
                    f"{action.name.capitalize()} is for {action.requirement}.", "muted"
                )

    def _list_losses_on_quit(self) -> list[str]:
        losses = (
            [f"Not finished: {format_name_list(self._job_titles)}."] if self._job_titles else []
        )
        if comment_count := self._screen.diff_comments.unsent_count:
            losses.append(f"Not sent: {format_count(comment_count, 'comment')}.")
        return losses

    def _open_comment_form(self) -> None:
        screen, task_id = self._screen, self._screen.selected_key
        if not (diff := screen.open_diff):
            screen.handle_navigation_key("3")
            screen.is_page_maximized = bool(screen.selected_entry)
            self.show_notice("Choose a line of a task's diff, then press m.", "muted")
            return
        comments = screen.diff_comments
        line = comments.get_cursor_line(diff)
        comments.move_cursor(diff, 0)  # so that the panel does not cover the line
        panel = PromptPanel(
            f"Comment on {format_location(line)}",
            submit=lambda field_values: comments.set_comment(task_id, line, field_values[0]),
            fields={">": "leave it empty for no comment"},
            submit_label="save",
            allows_empty=True,
        )
        panel.paste(comments.by_task_id[task_id].get(line, ""))
        screen.panels.append(panel)

    def _quit(self) -> None:
        self._nursery.cancel_scope.cancel()

    def show_notice(self, text: str, style: str) -> None:
        async def clear_after_timeout() -> None:
            await trio.sleep(_NOTICE_SECONDS)
            if self._screen.notice is notice and not self._job_titles:
                self._screen.notice = BLANK_ROW
                self._screen.redraw()

        self._screen.notice = notice = ((style, text),)
        self._screen.redraw()
        self._nursery.start_soon(clear_after_timeout)

    def _begin_action(self, action: Action, entry: ListEntry, task_rows: list[TaskRow]) -> None:
        names = format_name_list([task_row.view.name for task_row in task_rows], 3)
        preposition = " to" if action.name in _ACTIONS_WITH_PREPOSITION else ""
        title = f"{action.name.capitalize()}{preposition} {names}"

        unsent_comments = self._screen.diff_comments.by_task_id[entry.key]
        comments = dict(unsent_comments) if action.key in COMMENT_SENDING_KEYS else {}

        async def run_action(job: Callable[[], str], form: PromptPanel | None) -> None:
            for line in comments:  # first, so that a second request cannot send them again
                unsent_comments.pop(line, None)
            if not await self._run_job(title, job, form):
                unsent_comments.update(comments | unsent_comments)

        def submit(field_values: list[str], form: PromptPanel | None = None) -> None:
            if action.handler:
                text = format_correction("".join(field_values), comments)
                request = actions.ActionRequest(
                    self._orchestrator, entry, task_rows, text, self._report_progress
                )
                self._nursery.start_soon(run_action, partial(action.handler, request), form)
            else:
                self._nursery.start_soon(self._attach_to_worker, task_rows[0])

        if action.requires_text:
            description = f"{action.description}."
            if comments:
                count_text = format_count(len(comments), "comment")
                description = f"Sends your {count_text} on the diff, with any text that you add."
            self._open_reply_form(title, description, task_rows[0].view, submit, bool(comments))
        elif action.confirmation_text or len(task_rows) > 1:
            self._screen.panels.append(
                PromptPanel(f"{title}?", action.confirmation_text or "", submit)
            )
        else:
            if task_rows[0].is_dismissable and action.name == "acknowledge":
                self._screen.move_selection(1)  # to the next task that needs attention
            submit([])

    def _open_reply_form(
        self,
        title: str,
        description: str,
        last_view: TaskView,
        send: Callable[[list[str], PromptPanel], object],
        allows_empty: bool,
    ) -> None:
        def submit(field_values: list[str]) -> None:
            nonlocal last_view
            all_views = (
                member.view
                for task_row in self._screen.data.snapshot.rows
                for member in task_row.rows_with_attempts
            )
            view = next(view for view in all_views if view.task_id == last_view.task_id)
            previous_view, last_view = last_view, view
            # If the task's state changed, the text could answer a different question or reopen
            # finished work.
            if (effect := actions.describe_reply_effect(view)) == actions.describe_reply_effect(
                previous_view
            ):
                send(field_values, panel)
            else:
                panel.error_message = f"Not sent: the task's state changed. Enter now {effect}"
                self._screen.panels.append(panel)

        question = last_view.question or TextPayload(text=description)
        panel = PromptPanel(
            title, question.text, submit, {">": ""}, question.choices, allows_empty=allows_empty
        )
        self._screen.panels.append(panel)

    def _open_handoff_form(self) -> None:
        def create_handoff(field_values: list[str]) -> str:
            warnings: list[str] = []
            checks = [field_values[1]] if field_values[1] else None
            request = HandoffRequest(task=field_values[0], checks=checks)
            run = self._orchestrator.hand_off(request, self._run_options, warnings.append)
            trio.from_thread.run_sync(self._data_loader.select_run_when_loaded, run.id)
            return " ".join(["Handed off.", *warnings])

        def submit(field_values: list[str]) -> None:
            self._nursery.start_soon(
                self._run_job, "Hand off", partial(create_handoff, field_values), panel
            )

        fields = {"Task ": "what to do, in plain language", "Check": "a command that must pass"}
        panel = PromptPanel(
            f"New handoff in {self._run_options.working_directory.name}", "", submit, fields
        )
        self._screen.is_help_visible = False
        self._screen.panels.append(panel)

    def _report_progress(self, text: str) -> None:
        """Show `text` as a notice. Call this from a job's thread."""
        trio.from_thread.run_sync(self.show_notice, text, "accent")

    async def _run_job(self, title: str, job: Callable[[], str], form: PromptPanel | None) -> bool:
        """Run `job` in a thread. On an error, reopen `form` with its input, and return False."""
        self._job_titles.append(title)
        self.show_notice(f"{title}…", "accent")
        try:
            result_message = await trio.to_thread.run_sync(job, abandon_on_cancel=True)
            self.show_notice(result_message, "success")
        except (TravisError, OSError) as error:
            panel = form or PromptPanel(title)
            panel.error_message, self._screen.notice = str(error), BLANK_ROW
            self._screen.panels.append(panel)
            return False
        finally:
            self._job_titles.remove(title)
            self._data_loader.request_refresh()
        return True

    async def _attach_to_worker(self, task_row: TaskRow) -> None:
        worker_id, screen = task_row.view.worker_id or "", self._screen
        command = await trio.to_thread.run_sync(self._orchestrator.get_attach_command, worker_id)
        if command is None:
            screen.handle_navigation_key("2")
            screen.is_page_maximized = True
            self.show_notice("Its worker has no tmux pane. This is its transcript.", "muted")
            return
        with self._loop.paused():
            completed_process = await trio.run_process(
                command,
                stdin=None,
                capture_stderr=True,
                check=False,
            )
        if completed_process.returncode:
            self.show_notice(
                f"tmux: {completed_process.stderr.decode(errors='replace').strip()}", "error"
            )
        screen.redraw()
