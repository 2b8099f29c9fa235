"""The overview and plan pages, which are rendered from the status snapshot without I/O."""

from collections.abc import Sequence
from functools import lru_cache
from graphlib import TopologicalSorter
from pathlib import Path

from travis.paths import format_home_relative_path
from travis.text import format_count, format_name_list, truncate_to_line
from travis.ui.cli import activity_format, formatting, task_report
from travis.ui.dashboard import task_table
from travis.ui.dashboard.list_model import ListEntry
from travis.ui.terminal.styled_text import BLANK_ROW, BOLD, Row, fit_row, wrap_text
from travis.workers.api import (
    ActivityEntry,
    TaskRow,
    describe_evidence,
    describe_forge_links,
    shorten_id,
)

_STYLE_BY_LINE_KIND = {
    "prompt": "dim",
    "tool": "toolTitle",
    "output": "toolOutput",
    "status": "text" + BOLD,
    "error": "warning",
}
_MAX_FIELD_LENGTH = 8000
_MAX_RECENT_LINES = 5


@lru_cache(maxsize=8192)
def render_activity_line(line: ActivityEntry, width: int, prefix: Row = BLANK_ROW) -> list[Row]:
    style, formatted_line = (
        _STYLE_BY_LINE_KIND.get(line.tone, "text"),
        activity_format.format_activity_line(line, use_color=False),
    )
    marker_width = 0 if line.tone == "text" else 2
    text = "\n".join(row[marker_width:] for row in formatted_line.split("\n"))
    return wrap_text(text, style, width, (*prefix, (style, formatted_line[:marker_width])))


def _render_field(label: str, text: str | None, width: int, style: str = "text") -> list[Row]:
    if text and len(text) > _MAX_FIELD_LENGTH:
        text = f"{text[:_MAX_FIELD_LENGTH]}… ({len(text) - _MAX_FIELD_LENGTH:,} more characters)"
    return wrap_text(text, style, width, _render_label(label)) if text else []


def _render_label(label: str) -> Row:
    return (("dim", f"{label:<10}"),)


def render_overview(
    entry: ListEntry, dashboard_data: task_table.DashboardData, width: int
) -> list[Row]:
    if not entry.group:
        return [
            (
                *fit_row(task_table.render_state_cell(task_row.view), 15),
                ("text", task_row.view.name),
            )
            for task_row in entry.task_rows
        ]
    if entry.task_row:
        return _render_task_overview(entry.task_row, entry, dashboard_data, width)
    run = entry.group.run
    budget_text = f", of a budget of ${run.budget.usd:g}" if run.budget.usd else ""
    return [
        *_render_field("Objective", run.objective, width),
        *_render_field("Tasks", task_table.render_state_counts(entry.task_rows)[0][1], width),
        *_render_field("Cost", formatting.format_usage(entry.group.usage) + budget_text, width),
        *_render_field("Load", _format_load(entry, dashboard_data), width),
        *_render_field(
            "Directory",
            run.repository and format_home_relative_path(Path(run.repository)),
            width,
            "muted",
        ),
        *_render_field("Run", _format_id_and_age(run.id, run.created_at), width, "muted"),
    ]


def _render_task_overview(
    task_row: TaskRow, entry: ListEntry, dashboard_data: task_table.DashboardData, width: int
) -> list[Row]:
    assert entry.group
    view, rows = task_row.view, list[Row]()
    if view.question:
        rows += _render_field("Asks", view.question.text, width, "warning" + BOLD)
        rows += _render_field("Choices", ", ".join(view.question.choices), width)
        rows += _render_field("Evidence", "\n".join(view.question.evidence), width, "muted")
    rows += _render_field("Objective", truncate_to_line(view.objective, max(400, 3 * width)), width)
    if not (view.verdict or view.question):
        rows.append(
            _render_label("Now")
            + task_table.render_activity_cell(task_row, entry.group, dashboard_data)
        )
    verdict_text = f"{task_report.format_state(view)}: {view.reason}" if view.verdict else None
    rows += _render_field("Verdict", verdict_text, width, task_table.get_state_style(view.state))
    if view.summary and view.summary not in (view.reason or ""):
        claim = "\n".join([view.summary, *(f"- {item}" for item in view.evidence)])
        rows += _render_field("Last text" if view.inferred else "Report", claim, width)
    for label, checks in (("Checks", view.checks), ("Hidden", view.hidden_checks)):
        for index, check in enumerate(checks):
            style = "success" if check.passed else "error"
            rows += _render_field(
                "" if index else label, task_report.format_check(check), width, style
            )
    for label, lines in (describe_forge_links(view) | describe_evidence(view)).items():
        rows += _render_field(label, "\n".join(lines), width)
    attempts = [
        f"{attempt.name}: {attempt.state}, {attempt.model or attempt.agent or 'queued'}"
        for attempt in view.attempts
    ]
    commit_suffix = f" at {view.commit[:10]}" if view.commit else ""
    rows += [
        *_render_field(
            "Changes", "\n".join(map(str.strip, view.diffstat.split("\n")[-12:])), width
        ),
        *_render_field("Attempts", "\n".join(attempts), width),
        *_render_field("Cost", formatting.format_usage(view.usage), width),
        *_render_field("Worker", _format_worker(task_row), width),
        *_render_field("Machine", task_report.format_machines(view), width),
        *_render_field("Load", _format_load(entry, dashboard_data), width),
        *_render_field("Branch", view.branch and view.branch + commit_suffix, width, "muted"),
        *_render_field(
            "Worktree",
            view.worktree and format_home_relative_path(Path(view.worktree)),
            width,
            "muted",
        ),
        *_render_field("Task", _format_id_and_age(view.task_id, view.created_at), width, "muted"),
    ]
    recent_lines = [
        line
        for line in dashboard_data.get_recent_lines(task_row)
        if line.tone not in ("prompt", "output")
    ]
    for index, line in enumerate(recent_lines[-_MAX_RECENT_LINES:]):
        truncated_line = ActivityEntry(
            line.at, line.tone, truncate_to_line(line.text, max(2, width - 12))
        )
        if index == 0:
            rows.append(BLANK_ROW)
        rows += render_activity_line(
            truncated_line, width, _render_label("" if index else "Activity")
        )
    return rows


def _format_id_and_age(record_id: str, timestamp: str) -> str:
    return f"{shorten_id(record_id)}, started {formatting.format_age(timestamp)} ago"


def _format_worker(task_row: TaskRow) -> str | None:
    if not (worker := task_row.worker):
        return None
    labels = [shorten_id(worker.id), worker.status]
    if worker.retained and worker.status != "retained":
        labels.append("retained")
    if worker.restarts:
        labels.append(format_count(worker.restarts, "restart"))
    return ", ".join([*labels, task_report.format_worker(task_row.view)])


def _format_load(entry: ListEntry, dashboard_data: task_table.DashboardData) -> str | None:
    if not (load := dashboard_data.sum_load(entry.task_rows)).process_count:
        return None
    process_count_text = f"{load.process_count} process{'es' if load.process_count > 1 else ''}"
    return f"CPU {load.cpu_percent:.0f}%, {task_table.format_memory(load)}, {process_count_text}"


def render_plan(task_rows: Sequence[TaskRow], selected_id: str, width: int) -> list[Row]:
    """Render the tasks by stage. The tasks of a stage depend only on earlier stages."""
    views = {task_row.view.task_id: task_row.view for task_row in task_rows}
    dependencies = {
        task_id: [dependency_id for dependency_id in view.after if dependency_id in views]
        for task_id, view in views.items()
    }
    stage_by_id: dict[str, int] = {}
    for task_id in TopologicalSorter(dependencies).static_order():
        stage_by_id[task_id] = 1 + max(
            (stage_by_id[dependency_id] for dependency_id in dependencies[task_id]), default=0
        )
    name_width = min(max((len(view.name) for view in views.values()), default=0) + 2, 32)
    rows, stage = list[Row](), 0
    for task_id in sorted(views, key=stage_by_id.__getitem__):
        if stage_by_id[task_id] != stage:
            stage = stage_by_id[task_id]
            rows.append((("muted" + BOLD, f"Stage {stage}"),))
        name = (("accent" + BOLD if task_id == selected_id else "text", views[task_id].name),)
        row = (
            ("text", "  "),
            *fit_row(task_table.render_state_cell(views[task_id]), 15),
            *fit_row(name, name_width),
        )
        dependency_names = [
            views[required_id].name + (" ✓" if views[required_id].accepted else "")
            for required_id in dependencies[task_id]
        ]
        dependency_text = (
            f"after {format_name_list(dependency_names, 30)}" if dependency_names else ""
        )
        if width >= 17 + name_width + 24:
            rows += wrap_text(dependency_text, "muted", width, row)
        else:
            rows += [row[:-1] if row[-1][1].isspace() else row]
            rows += (
                wrap_text(dependency_text, "muted", width, (("text", "    "),))
                if dependency_text
                else []
            )
    return rows
