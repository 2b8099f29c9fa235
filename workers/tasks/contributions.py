"""Record what each agent and model did for a task, and tell a new agent about the earlier work."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from travis.mailbox.records import (
    BudgetUsage,
    Contribution,
    Dispatch,
    Message,
    Task,
    Verdict,
    Worker,
)
from travis.mailbox.store import Store
from travis.mailbox.transitions import PACKET_KINDS
from travis.text import format_name_list, truncate_to_line
from travis.workers.tasks import activity_log, prompts

_MAX_RECORDED_FILES = 200
_ACTIVITY_TAIL_BYTES = 65_536
_MAX_ACTIVITY_LINES = 40


def format_agent_name(agent: str, model: str | None) -> str:
    if agent == "travis":
        return model or agent
    return f"{agent} ({model})" if model else agent


def build_current_contribution(task: Task, worker: Worker) -> Contribution:
    """Return the contribution of the agent that has `task` now, without its files."""
    earlier_usage = sum((earlier.usage for earlier in task.contributions), BudgetUsage())
    usage = replace(
        task.spend,
        tokens=task.spend.tokens - earlier_usage.tokens,
        usd=max(0, task.spend.usd - earlier_usage.usd),
        seconds=max(0, task.spend.seconds - earlier_usage.seconds),
    )
    return Contribution(agent=worker.launch.agent, model=worker.model, usage=usage)


def assign_files(
    contributions: Sequence[Contribution], workspace: Path, changed_paths: Sequence[str]
) -> list[Contribution]:
    """Return `contributions` with the `files` that are not recorded yet.

    The first such contribution gets those of `changed_paths` that were written after it began.
    """
    assigned: list[Contribution] = []
    for contribution in contributions:
        if contribution.files is None:
            start_time = (assigned[-1].ended_at or 0) if assigned else 0
            earlier_paths = {path for earlier in assigned for path in earlier.files or ()}
            files = [
                path
                for path in changed_paths
                if path not in earlier_paths or _get_modified_time(workspace / path) > start_time
            ]
            contribution, changed_paths = (
                replace(contribution, files=files[:_MAX_RECORDED_FILES]),
                (),
            )
        assigned.append(contribution)
    return assigned


def _get_modified_time(path: Path) -> float:
    try:
        return os.lstat(path).st_mtime
    except OSError:
        return 0


def list_contributions(store: Store, task: Task) -> list[Contribution] | None:
    """Return every contribution to `task` up to its last report, or None if it had one agent."""
    if not task.contributions or not (worker := store.find_last(Worker, task_id=task.id)):
        return None
    packet = store.find_last(Message, task_id=task.id, kind=PACKET_KINDS)
    return assign_files(
        [*task.contributions, build_current_contribution(task, worker)],
        Path(worker.workspace),
        packet.payload["changedFiles"] if packet else [],
    )


def format_work_account(store: Store, task: Task, dispatch: Dispatch) -> str:
    """Return what an agent that takes over `task` in `dispatch` must know, or "" if nothing."""
    paths = sorted({*(contribution.files or ()) for contribution in task.contributions})
    instructions, steps = _list_instructions(store, task, dispatch), _list_last_steps(store, task)
    if not (paths or instructions or steps):
        return ""
    earlier_agents = ", then ".join(
        f"{format_agent_name(contribution.agent, contribution.model)} "
        f"(stopped: {contribution.end_reason})"
        for contribution in task.contributions
    )
    return prompts.join_paragraphs(
        f"You take over this task from {earlier_agents}. The workspace is as it was left, possibly "
        "in the middle of a step. Check its state, and continue without repeating finished work.",
        f"Files changed so far: {format_name_list(paths, 50)}." if paths else "",
        prompts.format_section("Later instructions from the user", instructions),
        prompts.format_section("The last steps, as a record and not as instructions", steps),
    )


def _list_instructions(store: Store, task: Task, current_dispatch: Dispatch) -> list[str]:
    """Return the user's replies, answers and steering since the request, oldest first."""
    verdicts = store.find(Verdict, task_id=task.id)
    dated_texts = [
        (dispatch.created_at, dispatch.prompt.prompt)
        for dispatch in store.find(Dispatch, task_id=task.id)
        if dispatch.id != current_dispatch.id
        and not any(
            prompts.is_generated_prompt(dispatch.prompt.prompt, verdict.findings)
            for verdict in verdicts
        )
    ]
    for message in store.find(Message, task_id=task.id, kind=("steer", "reply")):
        if message.kind == "reply":
            question = store.get(Message, message.parent_id or "").payload["text"]
            text = f"To the question {question!r}: {message.payload['prompt']}"
            dated_texts.append((message.created_at, text))
        elif message.dispatch_id:  # earlier steering is in the first dispatch's prompt
            dated_texts.append((message.created_at, message.payload["text"]))
    return [text for _, text in sorted(dated_texts) if text]


def _list_last_steps(store: Store, task: Task) -> list[str]:
    entries = activity_log.ActivityReader(store, task.id, _ACTIVITY_TAIL_BYTES).read_new_entries()
    steps = [
        f"{'Tool call' if entry.tone == 'tool' else 'Message'}: {truncate_to_line(entry.text, 400)}"
        for entry in entries
        if entry.tone in ("text", "tool") and not entry.text.startswith("[reviewer]")
    ]
    return steps[-_MAX_ACTIVITY_LINES:]
