"""The detail pages that read files, git, the store or a worker. Their loaders block."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from string import digits
from typing import NamedTuple

from msgspec.structs import replace

from travis.errors import TravisError
from travis.mailbox.records import Message, Verdict
from travis.mailbox.states import RUNNING_WORKER_STATES
from travis.supervisor.tree import SupervisorNode
from travis.text import format_count, truncate_to_line
from travis.ui.cli import task_report
from travis.ui.dashboard import overview, task_table
from travis.ui.dashboard.diff_page import load_diff_page
from travis.ui.dashboard.list_model import ListEntry
from travis.ui.terminal.styled_text import BLANK_ROW, BOLD, Row, fit_row, join_rows, wrap_text
from travis.workers.api import (
    ActivityEntry,
    ActivityReader,
    AuditedRecord,
    Orchestrator,
    shorten_id,
)

_MAX_TRANSCRIPT_LINES, _MAX_TRANSCRIPT_BYTES = 2000, 2**18
_MAX_PACKETS = 200
_SIGNATURE_STATUS_SPANS = {
    "signed": ("success", "✓ signed"),
    "broken": ("error" + BOLD, "✗ BROKEN"),
    "unsigned": ("dim", "unsigned"),
}


def _render_notice(text: str, width: int, style: str = "dim") -> list[Row]:
    return wrap_text(text, style, width)


def _append_section(rows: list[Row], section_rows: Sequence[Row]) -> None:
    """Extend `rows` with `section_rows`, after a blank row unless `rows` is empty."""
    if rows:
        rows.append(BLANK_ROW)
    rows += section_rows


def _format_local_time(timestamp: str) -> str:
    return f"{datetime.fromisoformat(timestamp).astimezone():%H:%M:%S}"


class TranscriptLoader:
    """Loads activity incrementally, keeping its read offsets until the selected entry changes."""

    def __init__(self) -> None:
        self._entry_key = ""
        self._readers: dict[str, ActivityReader] = {}
        self._lines: deque[tuple[ActivityEntry, str]] = deque(maxlen=_MAX_TRANSCRIPT_LINES)
        self._is_truncated = False
        self._rows: list[Row] = []
        self._width = 0

    def __call__(self, orchestrator: Orchestrator, entry: ListEntry, width: int) -> list[Row]:
        task_names = {task_row.view.task_id: task_row.view.name for task_row in entry.members}
        if entry.key != self._entry_key:
            self._entry_key, self._readers = entry.key, {}
            self._is_truncated, self._width = False, 0
            self._lines.clear()
        bytes_per_task = max(_MAX_TRANSCRIPT_BYTES // max(len(task_names), 1), 2048)
        for task_id in task_names.keys() - self._readers.keys():
            self._readers[task_id] = orchestrator.open_activity_log(task_id, bytes_per_task)
            self._is_truncated |= self._readers[task_id].is_truncated
        new_lines = [
            (line, task_id)
            for task_id, reader in self._readers.items()
            for line in reader.read_new_entries()
        ]
        if new_lines or width != self._width:
            self._lines.extend(sorted(new_lines, key=lambda pair: pair[0].at))
            self._rows, self._width = self._render(task_names, width), width
        return self._rows

    def _render(self, task_names: Mapping[str, str], width: int) -> list[Row]:
        name_width = (
            min(max(map(len, task_names.values())), width // 5) + 1 if len(task_names) > 1 else 0
        )
        rows = []
        if self._is_truncated or len(self._lines) == _MAX_TRANSCRIPT_LINES:
            rows += _render_notice(
                f"Earlier entries omitted: travis234 logs {shorten_id(self._entry_key)}", width
            )
        for line, task_id in self._lines:
            time_spans = (("dim", f"{_format_local_time(line.at)} "),) if width >= 70 else BLANK_ROW
            name_spans = (
                (*fit_row((("muted", task_names[task_id]),), name_width - 1), ("text", " "))
                if name_width
                else BLANK_ROW
            )
            rows += overview.render_activity_line(line, width, time_spans + name_spans)
        return rows or _render_notice("Nothing has happened yet.", width)


def _load_checks_page(orchestrator: Orchestrator, entry: ListEntry, width: int) -> list[Row]:
    assert entry.task_row
    view, rows = entry.task_row.view, list[Row]()
    commands = orchestrator.get_task(entry.key).definition.checks
    attempts = {attempt.task_id: attempt.name for attempt in view.attempts}
    verdicts = orchestrator.list_verdicts([entry.key, *attempts])
    if not commands:
        rows += _render_notice(
            "The task has no checks, so only its commit is validated.", width, "warning"
        )
    elif not view.verdict:
        rows += _render_notice(
            "Running now" if view.state == "checking" else "To be run", width, "muted" + BOLD
        )
        rows += [
            row
            for command in commands
            for row in wrap_text(command, "text", width, (("dim", "  $ "),))
        ]
    for verdict in reversed([verdict for verdict in verdicts if not verdict.approved]):
        _append_section(rows, _render_findings(verdict, attempts.get(verdict.task_id), width))
    return rows


def _render_findings(verdict: Verdict, attempt_name: str | None, width: int) -> list[Row]:
    findings = verdict.findings
    state = (task_table.get_state_style(findings.status) + BOLD, _format_verdict_status(verdict))
    details = [
        attempt_name,
        findings.commit and f"on {findings.commit[:10]}",
        _format_local_time(verdict.created_at),
    ]
    rows = [join_rows([(state,), *((("dim", part),) for part in details if part)])]
    rows += wrap_text(findings.reason, "text", width)
    for check in (*findings.checks, *(findings.hidden_checks or ())):
        rows += wrap_text(
            task_report.format_check(check), "success" if check.passed else "error", width
        )
        for line in check.output.strip("\n").split("\n") if check.output.strip() else ():
            rows += wrap_text(
                line.removesuffix("\r"), "toolOutput", width, (("border", "│ "),), False
            )
    return rows


def _load_packets_page(orchestrator: Orchestrator, entry: ListEntry, width: int) -> list[Row]:
    packets, problems = orchestrator.list_audited_records(
        [member.view.task_id for member in entry.members]
    )
    rows = [
        row
        for problem in problems
        for row in wrap_text(problem, "error", width, (("error" + BOLD, "FAULT "),))
    ]
    for packet in reversed(packets[-_MAX_PACKETS:]):
        rows += _render_packet(packet, width)
    if len(packets) > _MAX_PACKETS:
        rows += _render_notice(
            f"{format_count(len(packets) - _MAX_PACKETS, 'older packet')} omitted.", width
        )
    return rows or _render_notice("No packet has been sent yet.", width)


def _render_packet(packet: AuditedRecord, width: int) -> list[Row]:
    record, is_wide = packet.record, width >= 70
    kind, sender, labels = "verdict", "gate", list[object]()
    if isinstance(record, Message):
        kind, sender = record.kind, record.sender
        labels = [record.sequence and f"#{record.sequence}", record.inferred and "inferred"]
        summary = " ".join(
            str(record.payload.get(key, "")) for key in ("summary", "text", "prompt")
        )
    else:
        summary = f"{_format_verdict_status(record)}: {record.findings.reason}"
    labels += [is_wide and record.key and f"key {record.key[:8]}", packet.is_unread and "unread"]
    details = [
        f"from {sender}",
        _format_local_time(record.created_at),
        *map(str, filter(None, labels)),
    ]
    prefix = (_SIGNATURE_STATUS_SPANS[packet.signature_status], ("text" + BOLD, f"  {kind} "))
    indent = (("text", " " * (10 if is_wide else 2)),)
    header_rows: list[Row] = [] if is_wide else [prefix]
    header_rows += wrap_text(" · ".join(details), "dim", width, prefix if is_wide else indent)
    return header_rows + wrap_text(truncate_to_line(summary, 2000), "text", width, indent)


def _format_verdict_status(verdict: Verdict) -> str:
    if verdict.approved:
        return "accepted manually"
    return verdict.findings.status if verdict.final else "sent back"


def _load_tree_page(orchestrator: Orchestrator, entry: ListEntry, width: int) -> list[Row]:
    rows = list[Row]()
    for task_row in entry.members:
        if (worker := task_row.worker) and worker.slot and worker.placement:
            text = f"The worker runs on {worker.placement.machine}, which does not send its tree."
            _append_section(rows, wrap_text(text, "muted", width))
        elif worker and worker.status in RUNNING_WORKER_STATES:
            restart_text = format_count(worker.restarts, "restart")
            details = f" {shorten_id(worker.id)}, pid {worker.pid}, {restart_text}"
            _append_section(rows, [(("text" + BOLD, "worker"), ("dim", details))])
            try:
                rows += render_supervisor_tree(orchestrator.fetch_supervisor_tree(worker.id), width)
            except TravisError as error:
                rows += _render_notice(str(error), width, "warning")
    return rows or _render_notice("It has no live worker.", width)


def render_supervisor_tree(
    nodes: Sequence[SupervisorNode], width: int, prefix: str = ""
) -> list[Row]:
    rows = list[Row]()
    for node in (nodes := _collapse_pool_nodes(nodes)):
        is_last = node is nodes[-1]
        child_prefix = prefix + ("   " if is_last else "│  ")
        status_icon = ("success", "● ") if node.running else ("error", "✗ ")
        name = (("border", prefix + ("└─ " if is_last else "├─ ")), status_icon, ("text", node.id))
        details: list[Row] = []
        if node.restarts or width >= 56:  # a narrow screen omits "0 restarts"
            restart_text = format_count(node.restarts, "restart")
            details.append((("warning" if node.restarts else "dim", restart_text),))
        if node.mailbox_capacity:
            mailbox_text = f"mailbox {node.mailbox_depth}/{node.mailbox_capacity}"
            details.append((("warning" if node.mailbox_depth else "dim", mailbox_text),))
        rows.append((*fit_row(name, min(30, width - 14)), ("text", " "), *join_rows(details)))
        if node.last_error:
            rows += wrap_text(
                node.last_error[:1000], "error", width, (("border", child_prefix + "  "),)
            )
        rows += render_supervisor_tree(node.children, width, child_prefix)
    return rows


def _collapse_pool_nodes(nodes: Sequence[SupervisorNode]) -> list[SupervisorNode]:
    """Merge adjacent pool members in the same state, such as tool-1 to tool-8, into one node."""
    collapsed_nodes = []
    for _, identical_nodes in groupby(nodes, lambda node: replace(node, id=node.id.rstrip(digits))):
        first, *rest = identical_nodes
        collapsed_nodes.append(
            replace(first, id=f"{first.id}…{rest[-1].id.rpartition('-')[2]}") if rest else first
        )
    return collapsed_nodes


def _load_plan_page(orchestrator: Orchestrator, entry: ListEntry, width: int) -> list[Row]:
    assert entry.group
    return overview.render_plan(entry.group.rows, entry.key, width)


class Page(NamedTuple):
    name: str
    # None for the overview, which is rendered directly from the snapshot.
    load_rows: Callable[[Orchestrator, ListEntry, int], list[Row]] | None
    # The poll intervals while the task is busy and while its worker is idle. Otherwise the page is
    # reloaded when the store changes.
    busy_poll_seconds: float = math.inf
    idle_poll_seconds: float = math.inf
    supports_runs: bool = False
    follows_tail: bool = False  # scrolls to the end as rows are added


def create_pages() -> list[Page]:
    return [
        Page("Overview", None, supports_runs=True),
        Page("Transcript", TranscriptLoader(), 0.15, 4, supports_runs=True, follows_tail=True),
        Page("Diff", load_diff_page, 2, supports_runs=True),
        Page("Checks", _load_checks_page),
        Page("Packets", _load_packets_page),
        Page("Tree", _load_tree_page, 1, 4),
        Page("Plan", _load_plan_page, supports_runs=True),
    ]
