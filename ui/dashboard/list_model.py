"""Build the task list: tasks that need attention, then running work, then recent results."""

from typing import Literal

import msgspec

from travis.text import format_count, truncate_to_line
from travis.ui.cli.task_report import format_state
from travis.workers.api import ACTIVE_VIEW_STATES, RunGroup, StatusSnapshot, TaskRow

COLLAPSED_ENTRY_KEY, OLDER_RUNS_ENTRY_KEY = "fold", "older"
# Unacknowledged results accumulate, and must not push running tasks off the screen.
_MAX_VISIBLE_FINISHED_TASKS = 5
_PRIORITY_BY_STATE = {"question": 0, "lost": 1, "needs_review": 2}


class ListEntry(msgspec.Struct, frozen=True):
    kind: Literal["heading", "run", "task", "more"]
    key: str
    title: str
    task_rows: list[TaskRow] = []  # the targets of an action
    group: RunGroup | None = None
    depth: int = 0

    @property
    def task_row(self) -> TaskRow | None:
        return self.task_rows[0] if self.kind == "task" else None

    @property
    def members(self) -> list[TaskRow]:
        return [member for task_row in self.task_rows for member in task_row.rows_with_attempts]

    def contains_id(self, record_id: str) -> bool:
        """Return whether this entry represents `record_id`, a run or task with no own entry."""
        views = (member.view for member in self.members if self.kind != "run")
        return any(record_id in (view.task_id, view.run_id) for view in views)

    @property
    def is_busy(self) -> bool:
        return any(member.view.state in ACTIVE_VIEW_STATES for member in self.members)


def is_busy_or_queued(task_row: TaskRow) -> bool:
    return task_row.view.state in (*ACTIVE_VIEW_STATES, "waiting", "queued")


def build_entries(
    snapshot: StatusSnapshot, filter_text: str = "", is_expanded: bool = False
) -> list[ListEntry]:
    """Return the list's entries. A task is included if it matches every token of `filter_text`."""
    filter_tokens, attention_entries = filter_text.casefold().split(), list[ListEntry]()
    sections: dict[str, list[ListEntry]] = {"Running": [], "Recent": []}
    for group in snapshot.groups:
        task_rows = [
            task_row
            for task_row in group.rows
            if not filter_tokens or _matches_filter(group, task_row, filter_tokens)
        ]
        attention_entries += [
            _build_task_entry(group, task_row) for task_row in task_rows if task_row.needs_attention
        ]
        other_rows = [task_row for task_row in task_rows if not task_row.needs_attention]
        section = sections["Running" if any(map(is_busy_or_queued, other_rows)) else "Recent"]
        is_nested = len(group.rows) != 1
        if is_nested and (task_rows or not filter_tokens):
            title = truncate_to_line(group.run.objective, 200)
            section.append(ListEntry("run", group.run.id, title, group.rows, group))
        for task_row in sorted(
            other_rows,
            key=lambda candidate: (
                candidate.view.state not in ACTIVE_VIEW_STATES,
                bool(candidate.view.verdict),
            ),
        ):
            section += _expand_attempts(_build_task_entry(group, task_row, is_nested))
    entries = []
    for title, section in {
        "Needs you": _build_attention_section(
            attention_entries, is_expanded or bool(filter_tokens)
        ),
        **sections,
    }.items():
        entries += [ListEntry("heading", title, title), *section] if section else []
    if snapshot.has_older_runs:
        entries.append(ListEntry("more", OLDER_RUNS_ENTRY_KEY, "Older runs"))
    return entries


def _build_task_entry(group: RunGroup, task_row: TaskRow, depth: int = 0) -> ListEntry:
    return ListEntry("task", task_row.view.task_id, task_row.view.name, [task_row], group, depth)


def _expand_attempts(entry: ListEntry) -> list[ListEntry]:
    assert entry.task_row and entry.group
    active_attempts = [] if entry.task_row.view.verdict else entry.task_row.attempts
    return [
        entry,
        *(_build_task_entry(entry.group, attempt, entry.depth + 1) for attempt in active_attempts),
    ]


def _build_attention_section(entries: list[ListEntry], is_expanded: bool) -> list[ListEntry]:
    entries.sort(
        key=lambda entry: _PRIORITY_BY_STATE.get(
            entry.task_rows[0].view.state, len(_PRIORITY_BY_STATE)
        )
    )
    limit = (
        sum(not entry.task_rows[0].is_dismissable for entry in entries)
        + _MAX_VISIBLE_FINISHED_TASKS
    )
    hidden_entries = [] if is_expanded or len(entries) <= limit + 1 else entries[limit:]
    visible_entries = [
        visible_entry
        for entry in entries[: len(entries) - len(hidden_entries)]
        for visible_entry in _expand_attempts(entry)
    ]
    if hidden_entries:
        title = format_count(len(hidden_entries), "more task")
        hidden_rows = [entry.task_rows[0] for entry in hidden_entries]
        visible_entries.append(ListEntry("more", COLLAPSED_ENTRY_KEY, title, hidden_rows))
    return visible_entries


def _matches_filter(group: RunGroup, task_row: TaskRow, filter_tokens: list[str]) -> bool:
    view = task_row.view
    task_fields = (view.name, view.objective, view.model, view.agent, view.branch, view.task_id)
    context_fields = (view.worker_id, view.run_id, group.run.objective, group.run.repository)
    text = " ".join(filter(None, (format_state(view), *task_fields, *context_fields))).casefold()
    return all(token in text for token in filter_tokens)
