"""Print the status of a task or a run, and the commands to run next."""

import sys
from collections.abc import Sequence

from travis.mailbox.records import CheckResult
from travis.mailbox.states import REVIEWABLE_VERDICTS
from travis.text import escape_unprintable, format_count, truncate_to_line
from travis.ui.cli.formatting import format_age, format_cost, format_duration, format_usage
from travis.ui.terminal.columns import format_table
from travis.ui.terminal.themes import Style, get_basic_theme, get_state_role
from travis.workers.api import RunView, TaskView, shorten_id
lazy from travis.workers.api import LandResult, describe_evidence, describe_forge_links

Suggestion = tuple[str, str]  # (arguments of `travis234`, description)
_MAX_FAILURE_LINES = 15


def format_state(view: TaskView) -> str:
    labels = [view.state]
    if view.is_accepted_by_user:
        labels.append("accepted")
    if view.landed:
        labels.append("landed")
    if view.discarded:
        labels.append("discarded")
    if view.pull_request and (view.pull_request.number or view.accepted):
        labels.append(view.pull_request.format_label())
    return ", ".join(labels)


def format_check(check: CheckResult) -> str:
    details = [
        check.problem,
        check.tests_passed and f"{format_count(check.tests_passed, 'test')} passed",
        format_duration(check.seconds),
        check.passed_on_base and "it passed on the base too",
    ]
    detail_text = ", ".join(str(detail) for detail in details if detail)
    return f"{'pass' if check.passed else 'FAIL'}  {check.command}  ({detail_text})"


def format_upstream_warning(result: LandResult) -> str:
    if not result.behind:
        return ""
    return (
        f"{result.branch} is {format_count(result.behind, 'commit')} behind {result.upstream}, as "
        "of the last fetch. The checks did not run with those changes; pull before you push."
    )


def format_machines(view: TaskView) -> str | None:
    if view.machine and view.check_machine:
        return f"{view.machine}, checked on {view.check_machine}"
    return view.machine


def format_worker(view: TaskView) -> str:
    prompts = f"{view.prompt_count} of {format_count(view.prompt_limit, 'prompt')}"
    names = [view.agent if view.agent != "travis" else None, view.model]
    return ", ".join([*filter(None, names), prompts, view.sandbox or "no sandbox"])


def suggest_commands(view: TaskView) -> list[Suggestion]:
    """Return the commands that apply to the task in its current state, each with the task's id."""
    short_id = shorten_id(view.task_id)
    if view.question:
        return [(f'reply {short_id} "..."', "answer the question")]
    if view.state == "lost":
        return [(f"resume {short_id}", "restart its worker")]
    if view.state in ("blocked", "reported") or view.discarded:
        return []
    if view.state == "waiting":
        return [
            (f"resume {short_id}", "try now"),
            (f"resume {short_id} --model MODEL", "continue with another model, or --agent"),
            (f"cancel {short_id}", "stop it"),
        ]
    if view.verdict is None:
        return [(f"logs {short_id} --follow", "watch it"), (f"cancel {short_id}", "stop it")]
    if view.landed:
        return [(f"clean {short_id}", "remove its worktree and branch")] if view.worktree else []
    suggestions = [(f"diff {short_id}", "read the change")] if view.diffstat else []
    if view.accepted:
        suggestions += [_suggest_delivery(view)] if view.diffstat else []
    elif view.verdict in ("failed", "cancelled"):
        suggestions.append((f"resume {short_id}", "try again"))
    else:
        if view.verdict in REVIEWABLE_VERDICTS:
            suggestions.append((f"accept {short_id}", "accept it unchanged"))
        suggestions.append((f'reply {short_id} "..."', "send it back with instructions"))
    return suggestions


def _suggest_delivery(view: TaskView) -> Suggestion:
    """Return the next command for the accepted task `view`, which has changes."""
    short_id, pull_request = shorten_id(view.task_id), view.pull_request
    if view.is_watched:
        return f"cancel {short_id}", "stop watching its pull request"
    if pull_request and pull_request.state == "stopped":
        return f"land {short_id} --pr", "push it, and watch its pull request"
    if view.commits:
        return f"land {short_id}", "merge it into your branch"
    return f"diff {short_id} | git apply", "apply it to your checkout"


def format_suggestions(suggestions: Sequence[Suggestion]) -> list[str]:
    return format_table(
        (f"travis234 {command}", f" # {description}") for command, description in suggestions
    )


def print_suggestions(view: TaskView) -> None:
    status_suggestion = (f"status {shorten_id(view.task_id)}", "see it in full")
    print("\n".join(["", *format_suggestions([status_suggestion, *suggest_commands(view)])]))


def _format_checks(checks: Sequence[CheckResult]) -> list[str]:
    """Return a line for each of `checks`, then the tail of the first failure's output."""
    failure_output = next((check.output for check in checks if not check.passed), "")
    failure_lines = failure_output.strip().splitlines()[-_MAX_FAILURE_LINES:]
    return [*map(format_check, checks), *(f"  {line}" for line in failure_lines)]


def _build_task_fields(view: TaskView) -> dict[str, Sequence[str | None]]:
    """Return the values to print under each label. Empty values are skipped."""
    summary = view.summary if view.summary and view.summary not in (view.reason or "") else None
    question_lines = [view.question.text] if view.question else []
    if view.question and view.question.choices:
        question_lines.append(f"Choices: {', '.join(view.question.choices)}")
    commit_suffix = f" at {view.commit[:10]}" if view.commit else ""
    return {
        "Reason": [view.reason],
        "Question": question_lines,
        "Last reply" if view.inferred else "Report": [
            summary,
            *(f"- {item}" for item in view.evidence),
        ],
        "Checks": _format_checks(view.checks),
        "Hidden": _format_checks(view.hidden_checks),
        **describe_evidence(view),
        "Changes": [line.strip() for line in view.diffstat.split("\n")],
        "Attempts": [
            f"{attempt.name}: {attempt.state} ({attempt.model or attempt.agent or 'not started'})"
            for attempt in view.attempts
        ],
        "Branch": [view.branch and view.branch + commit_suffix],
        **describe_forge_links(view),
        "Worktree": [view.worktree],
        "Machine": [format_machines(view)],
        "Worker": [view.worker_id and format_worker(view)],
        "Unprotected": view.unprotected,
        "Cost": [format_usage(view.usage)],
        "Next": format_suggestions(suggest_commands(view)),
    }


def print_task(view: TaskView) -> None:
    theme = get_basic_theme(sys.stdout)
    title = theme.apply_style(f"{view.name} ({shorten_id(view.task_id)})", Style(bold=True))
    print(f"{theme.apply_style(format_state(view), get_state_role(view.state))}: {title}")
    for label, values in _build_task_fields(view).items():
        lines = [line for value in values if value for line in value.split("\n")]
        for index, line in enumerate(lines):
            label_cell = theme.apply_style((label if index == 0 else "").ljust(10), "dim")
            print(f"  {label_cell} {escape_unprintable(line)}".rstrip())


def print_task_table(tasks: Sequence[TaskView]) -> None:
    header = [("dim", title) for title in ("ID", "STATE", "TASK", "AGE", "COST", "")]
    records: list[Sequence[str | tuple[str, str]]] = [
        (
            shorten_id(task.task_id),
            (get_state_role(task.state), format_state(task)),
            truncate_to_line(task.name, 32),
            format_age(task.created_at),
            format_cost(task.usage),
            ("dim", _summarize_task(task)),
        )
        for task in tasks
    ]
    print("\n".join(format_table([header, *records], get_basic_theme(sys.stdout))))


def _summarize_task(view: TaskView) -> str:
    if view.question:
        return truncate_to_line(view.question.text, 70)
    text = view.diffstat.rpartition("\n")[2] if view.accepted else view.reason
    if view.pull_request:
        text = view.pull_request.problem or view.pull_request.format_progress() or text
    return truncate_to_line(text or "", 70)


def print_run(run: RunView) -> None:
    if len(run.tasks) == 1:
        print_task(run.tasks[0])
        return
    print_task_table(run.tasks)
    short_id, suggestions = shorten_id(run.run_id), list[Suggestion]()
    if waiting_task := next((task for task in run.tasks if task.needs_user_action), None):
        command = f"status {shorten_id(waiting_task.task_id)}"
        suggestions.append((command, f"see what {waiting_task.name} needs"))
    if run.active:
        suggestions.append((f"logs {short_id} --follow", "watch it"))
    if any(task.accepted and not (task.landed or task.pull_request) for task in run.tasks):
        suggestions.append((f"land {short_id}", "merge the accepted tasks into your branch"))
    print("\n".join([f"Cost: {format_usage(run.usage)}", *format_suggestions(suggestions)]))
