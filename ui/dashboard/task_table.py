"""Render the task list's rows and the totals line above them."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from travis.mailbox.records import BudgetUsage
from travis.text import format_count, format_name_list, truncate_to_line
from travis.ui.cli import formatting
from travis.ui.dashboard.list_model import ListEntry
from travis.ui.terminal.columns import join_cells
from travis.ui.terminal.styled_text import (
    BLANK_ROW,
    BOLD,
    Row,
    fit_row,
    join_fitting_rows,
    join_rows,
    justify_row,
    measure_row,
    measure_text,
)
from travis.ui.terminal.themes import get_state_role
from travis.workers.api import (
    ACTIVE_VIEW_STATES,
    WAITING_VIEW_STATES,
    ActivityEntry,
    ProcessUsage,
    RunGroup,
    StatusSnapshot,
    TaskRow,
    TaskView,
    shorten_id,
)

_ICON_BY_ROLE = {"success": "✓", "warning": "!", "error": "✗", "accent": "●", "muted": "○"}
_ICON_BY_STATE = {
    "question": "?",
    "unproven": "~",
    "unchecked": "~",
    "cancelled": "-",
    "blocked": "○",
    "waiting": "○",
}
# Column -> (width, minimum screen width at which it is shown). Width 0 means flexible.
_COLUMNS = {
    "STATE": (14, 0),
    "TASK": (0, 0),
    "IN": (12, 76),
    "OBJECTIVE": (0, 150),
    "NOW": (0, 64),
    "WORKER": (8, 140),
    "MODEL": (20, 116),
    "AGE": (7, 52),
    "COST": (7, 0),
    "CPU": (4, 96),
    "MEM": (6, 96),
}
_MARGIN = ("text", " ")
_NUMERIC_COLUMNS = ("AGE", "COST", "CPU", "MEM")
_PROGRESS_PATTERN = re.compile(r"(?<![\w/.,])(\d[\d,]{0,11}) ?(?:/|of) ?(\d[\d,]{0,11})(?![\w/])")


class DashboardData(msgspec.Struct, frozen=True):
    """The data that a frame is rendered from."""

    snapshot: StatusSnapshot = msgspec.field(default_factory=StatusSnapshot)
    loads: Mapping[int, ProcessUsage] = {}

    def sum_load(self, task_rows: Iterable[TaskRow]) -> ProcessUsage:
        pids = {member.view.pid for task_row in task_rows for member in task_row.rows_with_attempts}
        return sum((self.loads[pid] for pid in pids if pid and pid in self.loads), ProcessUsage())

    def get_recent_lines(self, task_row: TaskRow) -> list[ActivityEntry]:
        lines = (
            activity_line
            for member in task_row.rows_with_attempts
            for activity_line in self.snapshot.recent_activity.get(member.view.task_id, ())
        )
        return sorted(lines, key=lambda line: line.at)


def get_state_style(state: str) -> str:
    return get_state_role(state, "accent" if state in ACTIVE_VIEW_STATES else "muted")


def render_state_cell(view: TaskView) -> Row:
    """Render the task's state, with an icon that distinguishes it without colour."""
    style = get_state_style(view.state)
    return ((style, f"{_ICON_BY_STATE.get(view.state) or _ICON_BY_ROLE[style]} {view.state}"),)


def format_memory(load: ProcessUsage) -> str:
    size_mib = load.memory_bytes / 2**20
    return (
        f"{size_mib:.0f} MB"
        if size_mib < 999.5
        else f"{size_mib / 1024:.{int(size_mib < 10_000)}f} GB"
    )


def render_progress_bar(completed_count: int, total_count: int, width: int) -> Row:
    filled_width = width * completed_count // max(total_count, 1)
    return (("accent", "━" * filled_width), ("border", "─" * (width - filled_width)))


def render_batch_progress(view: TaskView, lines: Sequence[ActivityEntry]) -> Row:
    """Render a progress bar for a pack or eval worker from its last `3 of 8` or `3/8` status."""
    for line in reversed(lines if view.agent in ("pack", "eval") and not view.verdict else ()):
        if line.tone == "status" and (match := _PROGRESS_PATTERN.search(line.text)):
            completed_count, total_count = (
                int(number.replace(",", "")) for number in match.groups()
            )
            if completed_count <= total_count:
                return (
                    *render_progress_bar(completed_count, total_count, 8),
                    ("text", f" {truncate_to_line(line.text, 200)}"),
                )
    return BLANK_ROW


def render_state_counts(task_rows: Sequence[TaskRow]) -> Row:
    completed_count = sum(task_row.view.accepted for task_row in task_rows)
    state_counts = Counter(
        "for you" if task_row.needs_attention else task_row.view.state
        for task_row in task_rows
        if not task_row.view.accepted
    )
    labels = [
        f"{completed_count:,} of {len(task_rows):,} done",
        *(f"{task_count:,} {state}" for state, task_count in state_counts.items()),
    ]
    return (("muted", ", ".join(labels)),)


def render_activity_cell(task_row: TaskRow, group: RunGroup, dashboard_data: DashboardData) -> Row:
    """Render the task's question, current activity or result."""
    view = task_row.view
    if view.question:
        return (("warning", truncate_to_line(view.question.text, 200)),)
    if view.state in WAITING_VIEW_STATES:
        dependency_ids = set(view.after)
        unmet_dependencies = [
            dependency.view.name
            for dependency in group.rows
            if dependency.view.task_id in dependency_ids and not dependency.view.accepted
        ]
        return (
            (
                "dim",
                f"after {format_name_list(unmet_dependencies, 4)}"
                if unmet_dependencies
                else "waiting for a worker",
            ),
        )
    if view.discarded:
        return (("dim", "discarded"),)
    if view.accepted and (pull_request := view.pull_request):
        details = pull_request.problem or pull_request.format_progress()
        text = ", ".join(filter(None, (pull_request.format_label(), details)))
        return (("warning" if pull_request.problem else "dim", truncate_to_line(text, 200)),)
    if view.accepted:
        landing_label = (
            "landed" if view.landed else "ready to land" if view.diffstat else "no changes"
        )
        manual_labels = ["accepted"] if view.is_accepted_by_user else []
        status_spans = (
            ("success" if is_landable(view) else "dim", ", ".join([*manual_labels, landing_label])),
        )
        return join_rows([status_spans, _render_diffstat(view)])
    lines = [
        line
        for line in dashboard_data.get_recent_lines(task_row)
        if line.tone not in ("output", "prompt")
    ]
    if view.state == "lost" or not (lines and view.state in ACTIVE_VIEW_STATES):
        reason = "Its worker died." if view.state == "lost" else view.reason or view.summary
        return (
            ("text" if task_row.needs_attention else "dim", truncate_to_line(reason or "", 200)),
        )
    style = "warning" if lines[-1].tone == "error" else "muted"
    return render_batch_progress(view, lines) or ((style, truncate_to_line(lines[-1].text, 200)),)


def is_landable(view: TaskView) -> bool:
    return view.accepted and bool(view.diffstat) and not (view.landed or view.is_watched)


def _render_diffstat(view: TaskView) -> Row:
    matches = re.findall(r"(\d+) (file|insertion|deletion)", view.diffstat.rpartition("\n")[2])
    signs = {"insertion": "+", "deletion": "-"}
    labels = [
        signs[unit] + number if unit in signs else format_count(int(number), unit)
        for number, unit in matches
    ]
    return (("dim", " ".join(labels)),) if labels else BLANK_ROW


def _render_spend_cell(spend: BudgetUsage) -> Row:
    if not spend.tokens and not spend.usd:
        return BLANK_ROW
    # The long forms, `price unknown` and `over $1.20`, are in the overview.
    cost_text = (
        formatting.format_cost(spend).replace("over ", ">")
        if spend.usd or spend.cost_known
        else "?"
    )
    return (("text", cost_text),)


def _render_age_cell(timestamp: str) -> Row:
    age = formatting.format_age(timestamp)
    return (("dim", "new" if "." in age else age),)  # tenths of a second would only flicker


def _get_model_name(view: TaskView) -> str:
    return (view.model or view.agent or "").rpartition("/")[2]


def _render_cells(entry: ListEntry, dashboard_data: DashboardData) -> dict[str, Row]:
    assert entry.group
    load, run = dashboard_data.sum_load(entry.task_rows), entry.group.run
    cells: dict[str, Row] = {"IN": (("muted", os.path.basename(run.repository or "")),)}
    if load.process_count:
        cells |= {
            "CPU": (("muted", f"{load.cpu_percent:.0f}%"),),
            "MEM": (("muted", format_memory(load)),),
        }
    if not entry.task_row:
        completed_count = sum(task_row.view.accepted for task_row in entry.task_rows)
        return cells | {
            "STATE": render_progress_bar(completed_count, len(entry.task_rows), 12),
            "TASK": (("text" + BOLD, entry.title),),
            "NOW": render_state_counts(entry.task_rows),
            "AGE": _render_age_cell(run.created_at),
            "COST": _render_spend_cell(entry.group.usage),
        }
    view = entry.task_row.view
    return cells | {
        "STATE": render_state_cell(view),
        "TASK": (
            (
                "text" + BOLD if entry.task_row.needs_attention else "text",
                "  " * entry.depth + view.name,
            ),
        ),
        "OBJECTIVE": (("muted", truncate_to_line(view.objective, 200)),),
        "NOW": render_activity_cell(entry.task_row, entry.group, dashboard_data),
        "WORKER": (("dim", shorten_id(view.worker_id or "")),),
        "MODEL": (("dim", _get_model_name(view)),),
        "AGE": _render_age_cell(view.created_at),
        "COST": _render_spend_cell(view.usage),
    }


class TaskTable:
    """The column layout for one snapshot and width. Rows are rendered on demand and cached."""

    def __init__(
        self, width: int, entries: Sequence[ListEntry], dashboard_data: DashboardData
    ) -> None:
        self._width, self._gap, self._data = width, 1 if width < 96 else 2, dashboard_data
        self._row_cache: dict[str, Row] = {}
        column_widths = {
            name: column_width
            for name, (column_width, min_screen_width) in _COLUMNS.items()
            if width >= min_screen_width
        }
        if len({entry.group.run.repository for entry in entries if entry.group}) < 2:
            column_widths.pop("IN", None)
        if "MODEL" in column_widths:
            model_name_lengths = (
                measure_text(_get_model_name(entry.task_row.view))
                for entry in entries
                if entry.task_row
            )
            column_widths["MODEL"] = min(column_widths["MODEL"], max([8, *model_name_lengths]))
        remaining_width = (
            width - 2 - sum(column_widths.values()) - self._gap * (len(column_widths) - 1)
        )
        max_title_width = max(
            (
                measure_text(list_entry.title) + 2 * list_entry.depth
                for list_entry in entries
                if list_entry.task_row
            ),
            default=0,
        )
        column_widths["TASK"] = (
            min(max(max_title_width, 16), remaining_width * 2 // 5, 30)
            if "NOW" in column_widths
            else remaining_width
        )
        remaining_width -= column_widths["TASK"]
        flexible_widths = (
            {"OBJECTIVE": remaining_width * 2 // 5} if "OBJECTIVE" in column_widths else {}
        )
        flexible_widths["NOW"] = remaining_width - sum(flexible_widths.values())
        self._column_widths = {
            name: flexible_widths.get(name, column_width)
            for name, column_width in column_widths.items()
        }

    def render_header(self) -> Row:
        return self._join_cells({name: (("dim", name),) for name in self._column_widths})

    def render_row(self, entry: ListEntry) -> Row:
        if entry.kind == "heading":
            style = {"Needs you": "warning", "Running": "accent"}.get(entry.title, "muted")
            return (_MARGIN, (style + BOLD, entry.title))
        if entry.kind == "more":
            label_spans = (("muted", f"… {entry.title}"), ("dim", "  Enter shows them"))
            return fit_row((_MARGIN, *label_spans), self._width)
        if entry.key not in self._row_cache:
            self._row_cache[entry.key] = self._join_cells(_render_cells(entry, self._data))
        return self._row_cache[entry.key]

    def _join_cells(self, cells: Mapping[str, Row]) -> Row:
        names = list(self._column_widths)
        row = join_cells(
            [cells.get(name, BLANK_ROW) for name in names],
            self._column_widths.values(),
            right_aligned={index for index, name in enumerate(names) if name in _NUMERIC_COLUMNS},
            separator=("text", " " * self._gap),
        )
        return (_MARGIN, *row, _MARGIN)


def render_totals(scope_label: str, dashboard_data: DashboardData, width: int) -> list[Row]:
    """Render the task counts and the cost: in one row, or in two on a narrow screen."""
    groups, task_rows = dashboard_data.snapshot.groups, dashboard_data.snapshot.rows
    attention_count, busy_count = (
        sum(candidate.needs_attention for candidate in task_rows),
        sum(candidate.view.state in ACTIVE_VIEW_STATES for candidate in task_rows),
    )
    queued_count = sum(task_row.view.state == "queued" for task_row in task_rows)
    landable_count = sum(is_landable(task_row.view) for task_row in task_rows)
    spend, load = (
        sum((group.usage for group in groups), BudgetUsage()),
        dashboard_data.sum_load(task_rows),
    )
    attention_text = f"{attention_count:,} need{'s' if attention_count == 1 else ''} you"
    counts: list[Row] = [
        (
            ("warning" + BOLD, attention_text)
            if attention_count
            else ("muted", "nothing needs you"),
        ),
        (("accent" if busy_count else "muted", f"{busy_count:,} running"),),
    ]
    if waiting_count := sum(task_row.view.state == "waiting" for task_row in task_rows):
        counts.append((("warning", f"{waiting_count:,} waiting"),))
    if queued_count:
        counts.append((("muted", f"{queued_count:,} queued"),))
    if landable_count:
        counts.append((("success", f"{landable_count:,} to land"),))
    costs: list[Row] = [
        (
            ("text" + BOLD, formatting.format_cost(spend)),
            ("muted", f" in {format_count(len(groups), 'run')}"),
        ),
        (("muted", format_count(spend.tokens, "token")),),
    ]
    if load.process_count:
        costs.append((("muted", f"CPU {load.cpu_percent:.0f}%, {format_memory(load)}"),))
    name: Row = (("accent" + BOLD, f" {truncate_to_line(scope_label, max(8, width // 4))}  "),)
    if width < 72:
        cost = (*join_fitting_rows(costs, width - 2 - measure_row(name)), ("text", " "))
        return [
            justify_row(name, cost, width),
            (("text", " "), *join_fitting_rows(counts, width - 2)),
        ]
    left = name + join_fitting_rows(counts, width - measure_row(name + costs[0]) - 3)
    return [
        justify_row(
            left, (*join_fitting_rows(costs, width - measure_row(left) - 3), ("text", " ")), width
        )
    ]
