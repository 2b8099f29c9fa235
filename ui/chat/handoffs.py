"""Render the notifications and footer counts for the tasks that this session handed off."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

import trio

from travis.errors import TravisError
from travis.mailbox.records import BudgetUsage, Message
from travis.text import truncate_to_line
from travis.ui.chat.message_rendering import GUTTER, RenderStyle, render_excerpt
from travis.ui.cli import formatting, task_report
from travis.ui.dashboard.task_table import get_state_style, render_state_cell
from travis.ui.terminal.styled_text import (
    BLANK_ROW,
    Row,
    join_fitting_rows,
    wrap_spans,
    wrap_with_gutter,
)
from travis.workers.api import (
    ACTIVE_VIEW_STATES,
    Orchestrator,
    TaskView,
    describe_evidence,
    shorten_id,
)

_MESSAGE_KIND_LABELS = {"question": "asks", "approval": "needs your approval", "status": "says"}
_get_orchestrator = cache(Orchestrator)


def load_handoff_notifications(message_ids: Sequence[str]) -> list[tuple[Message, TaskView]]:
    """Return the notifications among `message_ids`, each with its task. Call it in a thread.

    The list is empty if the store lacks the messages, as for an imported session.
    """
    with suppress(TravisError):
        orchestrator = _get_orchestrator()
        return [
            (message, orchestrator.get_task_view(message.task_id))
            for message in map(orchestrator.get_message, message_ids or ())
            if message.kind == "verdict" or message.kind in _MESSAGE_KIND_LABELS
        ]
    return []


def render_handoff_notifications(
    notifications: Sequence[tuple[Message, TaskView]], render_style: RenderStyle
) -> list[Row]:
    return [
        row
        for message, view in notifications
        for row in (BLANK_ROW, *_render_notification(message, view, render_style))
    ][1:]


def _render_notification(message: Message, view: TaskView, render_style: RenderStyle) -> list[Row]:
    payload, width = message.payload, render_style.width
    if message.kind == "verdict":
        state_span = (f"{get_state_style(payload['status'])} bold", payload["status"])
        body = (
            wrap_with_gutter(GUTTER, payload["reason"], "text", width)
            if payload.get("reason")
            else []
        )
        # The task may have a newer verdict by now.
        body += _render_findings(view, render_style) if view.verdict == payload["status"] else []
    else:
        state_span = ("warning bold", _MESSAGE_KIND_LABELS[message.kind])
        choices = f"\nChoices: {', '.join(payload['choices'])}" if payload["choices"] else ""
        body = wrap_with_gutter(GUTTER, payload["text"] + choices, "text", width)
    title = [("text bold", f"{view.name} "), state_span, ("dim", f" {shorten_id(view.task_id)}")]
    next_commands = task_report.suggest_commands(view) if view.question or view.verdict else []
    for command, description in next_commands:
        parts = [(*GUTTER, ("mdCode", f"!travis234 {command}")), (("dim", description),)]
        body.append(join_fitting_rows(parts, width, ("text", "  ")))
    return wrap_spans(title, width, (("customMessageLabel", "◆ "),)) + body


def _render_findings(view: TaskView, render_style: RenderStyle) -> list[Row]:
    rows: list[Row] = []
    for check in view.checks:
        style = "success" if check.passed else "error"
        rows += wrap_with_gutter(GUTTER, task_report.format_check(check), style, render_style.width)
        rows += [] if check.passed else render_excerpt(check.output, render_style, 6, from_end=True)
    for check in view.hidden_checks:
        style, text = "success" if check.passed else "error", task_report.format_check(check)
        rows += wrap_with_gutter(GUTTER, f"Hidden: {text}", style, render_style.width)
    for label, lines in describe_evidence(view).items():
        rows += wrap_with_gutter(GUTTER, f"{label}: {'\n'.join(lines)}", "text", render_style.width)
    if view.summary and view.summary not in (view.reason or ""):
        summary = view.summary if render_style.expanded else truncate_to_line(view.summary, 400)
        rows += wrap_with_gutter(
            GUTTER, f"Worker's summary (unverified): {summary}", "muted", render_style.width
        )
    statistics = [*view.diffstat.strip().splitlines()[-1:], formatting.format_cost(view.usage)]
    return rows + wrap_with_gutter(
        GUTTER, " · ".join(map(str.strip, statistics)), "muted", render_style.width
    )


async def watch_handoffs(session_id: str, on_update: Callable[[list[Row]], None]) -> None:
    orchestrator = _get_orchestrator()
    with orchestrator.subscribe() as subscription:
        while True:
            with suppress(TravisError):  # retry if the store is busy
                views = await trio.to_thread.run_sync(
                    orchestrator.list_session_task_views, session_id
                )
                on_update(_render_task_counts(views))
            await trio.sleep(0.25)
            await subscription.wait_async(10)  # a worker's death sends no notification


def _render_task_counts(views: Sequence[TaskView]) -> list[Row]:
    """Return a count per state, most urgent first, because a narrow footer drops the last."""
    sorted_views = sorted(
        views, key=lambda view: (not view.needs_user_action, view.state not in ACTIVE_VIEW_STATES)
    )
    state_counts = Counter(render_state_cell(view)[0] for view in sorted_views if not view.landed)
    parts: list[Row] = [
        ((style, text.replace(" ", f" {task_count} ", 1)),)
        for (style, text), task_count in state_counts.items()
    ]
    total_spend = sum((view.usage for view in views), BudgetUsage())
    if total_spend.usd:
        parts.append((("muted", f"workers {formatting.format_cost(total_spend)}"),))
    return parts
