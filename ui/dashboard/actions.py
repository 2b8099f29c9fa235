"""The dashboard's actions on a task or run. Each one calls the orchestration API."""

from collections.abc import Callable
from typing import NamedTuple

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.states import LIVE_WORKER_STATES, REVIEWABLE_VERDICTS, RUNNING_WORKER_STATES
from travis.text import format_count, format_name_list
from travis.ui.cli import task_report
from travis.ui.dashboard.list_model import ListEntry
from travis.ui.dashboard.task_table import is_landable
from travis.workers.api import Orchestrator, TaskRow, TaskView

COMMENT_SENDING_KEYS = ("c", "s")  # the actions that include the comments on a task's diff


class ActionRequest(NamedTuple):
    orchestrator: Orchestrator
    entry: ListEntry
    task_rows: list[TaskRow]  # the entry's tasks that the action applies to
    text: str
    report_progress: Callable[[str], object]

    @property
    def task_names(self) -> str:
        return format_name_list([task_row.view.name for task_row in self.task_rows], 3)


class Action(NamedTuple):
    key: str
    name: str
    description: str
    is_applicable: Callable[[TaskRow], object]
    requirement: str  # shown if the action applies to no selected task
    handler: Callable[[ActionRequest], str] | None  # blocking; None if the controller handles it
    confirmation_text: str | None = None  # if set, the user must confirm
    requires_text: bool = False
    supports_runs: bool = False

    def get_applicable_rows(self, entry: ListEntry | None) -> list[TaskRow]:
        is_allowed = entry and (
            entry.task_row
            or (self.supports_runs and entry.group)
            or self.handler is _acknowledge_tasks
        )
        return (
            [task_row for task_row in entry.task_rows if self.is_applicable(task_row)]
            if entry and is_allowed
            else []
        )


def describe_reply_effect(view: TaskView) -> str:
    if view.question:
        return f"answers: {view.question.text}"
    return (
        "steers it."
        if view.state in ("starting", "working", "waiting", "lost")
        else "requests a correction."
    )


def _send_reply(request: ActionRequest) -> str:
    outcome = request.orchestrator.reply_to_task(request.entry.key, request.text)
    return f"{request.task_names}: {outcome}."


def _acknowledge_tasks(request: ActionRequest) -> str:
    request.orchestrator.acknowledge_results(row.view.task_id for row in request.task_rows)
    return f"Acknowledged {request.task_names}."


def _accept_task(request: ActionRequest) -> str:
    request.orchestrator.accept_task(request.entry.key)
    return f"Accepted {request.task_names}."


def _cancel_tasks(request: ActionRequest) -> str:
    cancelled_tasks = request.orchestrator.cancel_tasks(
        [task_row.view.task_id for task_row in request.task_rows]
    )
    names = format_name_list([task.name for task in cancelled_tasks], 3)
    return f"Cancelled {names}." if cancelled_tasks else "Already finished."


def _resume_tasks(request: ActionRequest) -> str:
    orchestrator = request.orchestrator
    for task_row in request.task_rows:
        orchestrator.resume_and_retry(orchestrator.get_task(task_row.view.task_id))
    return f"Resumed {request.task_names}."


def _retain_worker(request: ActionRequest) -> str:
    request.orchestrator.retain_worker(request.task_rows[0].view.worker_id or "")
    return f"The worker of {request.task_names} will keep running after its verdict."


def _release_worker(request: ActionRequest) -> str:
    request.orchestrator.release_worker(request.task_rows[0].view.worker_id or "")
    return f"Released the worker of {request.task_names}."


def _land_changes(request: ActionRequest) -> str:
    orchestrator, key = request.orchestrator, request.entry.key
    target = orchestrator.get_task(key) if request.entry.task_row else orchestrator.get_run(key)
    landing = orchestrator.land_tasks(target, request.report_progress)
    if not landing.landed:
        failed_checks = [check for check in landing.checks if not check.passed]
        failure_details = [
            f"{task_report.format_check(check)}\n{check.output.strip()[-600:]}"
            for check in failed_checks
        ]
        raise TravisError(
            ErrorCode.NOT_LANDED,
            "\n".join([f"Nothing was changed. {landing.reason}", *failure_details]),
        )
    task_count_text = format_count(len(landing.tasks), "task")
    text = f"Landed {task_count_text} on {landing.branch}, at {str(landing.commit)[:10]}."
    return f"{text} {task_report.format_upstream_warning(landing)}".strip()


def _is_finished(task_row: TaskRow) -> bool:
    return bool(task_row.view.verdict) or task_row.view.state in ("reported", "failed", "cancelled")


def _has_unaccepted_verdict(task_row: TaskRow) -> bool:
    return bool(task_row.view.verdict) and not task_row.view.accepted


def _is_in_progress(task_row: TaskRow) -> bool:
    return task_row.view.state in ("starting", "working", "question")


ACTIONS = [
    Action(
        *("r", "reply", "Answer its question"),
        lambda task_row: task_row.view.question,
        "a task that has a question",
        _send_reply,
        requires_text=True,
    ),
    Action(
        *("s", "steer", "Send its worker a message between steps"),
        lambda task_row: _is_in_progress(task_row) and not task_row.view.question,
        "a task that is working",
        _send_reply,
        requires_text=True,
    ),
    Action(
        *("L", "land", "Merge accepted work into your branch"),
        lambda task_row: is_landable(task_row.view),
        "accepted work that has not landed",
        _land_changes,
        "It is merged into the branch that you have checked out, along with its dependencies, "
        "if every check passes on the result. Nothing is pushed.",
        supports_runs=True,
    ),
    Action(
        *("A", "accept", "Accept work that the gate did not pass"),
        lambda task_row: _has_unaccepted_verdict(task_row) and task_row.view.diffstat,
        "changes that the gate did not pass",
        _accept_task,
        "The gate did not pass it. Once accepted it can be landed, and its dependent tasks start.",
    ),
    Action(
        *("c", "correct", "Request changes to finished work"),
        lambda task_row: _is_finished(task_row) or task_row.view.state == "checking",
        "a task that has finished",
        _send_reply,
        requires_text=True,
    ),
    Action(
        *("a", "acknowledge", "Mark its result as seen"),
        lambda task_row: task_row.is_dismissable or task_row.view.state == "reported",
        "a result that needs your attention",
        _acknowledge_tasks,
        supports_runs=True,
    ),
    Action(
        *("u", "resume", "Restart a lost worker, or retry a failure"),
        lambda task_row: (
            task_row.view.state in ("lost", "waiting")
            or (
                _has_unaccepted_verdict(task_row)
                and task_row.view.verdict not in REVIEWABLE_VERDICTS
            )
        ),
        "a task that is lost, waiting, failed or cancelled",
        _resume_tasks,
        "It continues in the same session and worktree, at additional cost.",
        supports_runs=True,
    ),
    Action(
        *("x", "cancel", "Stop it; its branch and worktree stay"),
        lambda task_row: not _is_finished(task_row) or task_row.view.is_watched,
        "a task that has not finished",
        _cancel_tasks,
        "The work stops. Branches and worktrees are kept.",
        supports_runs=True,
    ),
    Action(
        *("t", "attach", "View its worker's tmux pane"),
        lambda task_row: task_row.worker and task_row.worker.status in LIVE_WORKER_STATES,
        "a live worker",
        None,
        "The pane is read-only. To detach, press Ctrl-B and then d. Inside your own tmux, press "
        "Ctrl-B twice.",
    ),
    Action(
        *("p", "retain", "Keep its worker running after the verdict"),
        lambda task_row: (
            task_row.worker
            and task_row.worker.status in RUNNING_WORKER_STATES
            and not task_row.worker.retained
        ),
        "a live worker that is not yet retained",
        _retain_worker,
    ),
    Action(
        *("P", "release", "Stop an idle worker"),
        lambda task_row: (
            task_row.worker
            and task_row.worker.status in LIVE_WORKER_STATES
            and not _is_in_progress(task_row)
        ),
        "a live, idle worker",
        _release_worker,
        "Its worker stops. The branch, the worktree and the session are kept.",
    ),
]
