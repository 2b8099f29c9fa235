"""Format tasks and their messages as text for a coordinating model."""

from collections.abc import Sequence

from travis.mailbox.records import Message, Task
from travis.mailbox.store import Store
from travis.text import truncate_to_line
from travis.workers.paths import shorten_id
from travis.workers.tasks.evidence_text import describe_evidence, describe_forge_links
from travis.workers.tasks.views import TaskView, build_task_view


def format_task_title(name: str, task_id: str) -> str:
    return f"{name} (id {shorten_id(task_id)})"


def format_notification(store: Store, message: Message) -> str:
    task = store.get(Task, message.task_id)
    task_id = task.parent_id or task.id
    title = f"[Handoff {format_task_title(task.name, task_id)}. This is not from the user.]"
    if message.kind == "verdict":
        return f"{title}\n{format_task_status(build_task_view(store, task))}"
    text, choices = message.payload["text"], ", ".join(message.payload["choices"])
    text += f" Choices: {choices}." if choices else ""
    if message.kind == "question":
        return f"{title}\nThe worker asks: {text}\nAnswer with `workers` reply, or ask the user."
    if message.kind == "approval":
        next_step = f"Ask the user to run: travis234 reply {shorten_id(task_id)} CHOICE"
        return f"{title}\nThe worker needs the user's approval: {text}\n{next_step}"
    return f"{title}\n{text}"


def format_task_status(view: TaskView) -> str:
    failures = [
        f"$ {check.command}\n{check.output[-1500:]}" for check in view.checks if not check.passed
    ]
    sections = describe_evidence(view) | describe_forge_links(view)
    lines = [
        f"{'Verdict' if view.verdict else 'State'}: {view.state}. {view.reason or ''}",
        *(f"{label}: {'\n'.join(lines)}" for label, lines in sections.items()),
        f"It asks: {view.question.text}" if view.question else None,
        view.summary and f"The worker's summary (unverified): {view.summary}",
        *(f"- {item}" for item in view.evidence),
        view.worktree and f"Branch {view.branch}, commit {view.commit}, in {view.worktree}",
        view.diffstat,
        *failures,
        f"Prompts used: {view.prompt_count} of {view.prompt_limit}. Nothing has been merged.",
    ]
    return "\n".join(filter(None, lines))[:20_000]


def format_task_list(tasks: Sequence[TaskView], include_landed: bool = False) -> str:
    lines = [
        f"- {format_task_title(task.name, task.task_id)}: {task.state}"
        + (f", on {task.branch}" if task.branch else "")
        + (f". It asks: {truncate_to_line(task.question.text, 2000)}" if task.question else "")
        for task in tasks
        if include_landed or not task.landed
    ]
    return "\n".join(["Your handoffs:", *lines[-100:]]) if lines else ""
