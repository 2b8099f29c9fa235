"""Convert a verified handoff to an eval task, from its request, base commit and checks."""

import re
import shlex
from pathlib import Path

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.records import Dispatch, Message, Run, Task, Verdict
from travis.mailbox.store import Store
from travis.traaviis.from_repo import TaskRequest
from travis.workers.config import load_run_settings
from travis.workers.dependencies.config import is_install_configured
from travis.workers.tasks import prompts
from travis.workers.tasks.views import build_task_view, get_effective_task


def build_eval_request(store: Store, task: Task) -> TaskRequest:
    view = build_task_view(store, task)
    if view.verdict != "verified":
        message = f"{task.name} is {view.state}. Only verified work can become a task."
        raise TravisError(ErrorCode.NOT_VERIFIED, message)
    assert view.repository and view.base and view.commit
    settings = load_run_settings(store, store.get(Run, task.run_id))
    setup = None if is_install_configured(settings) else settings.setup or ""
    checks = [*task.definition.checks, *(task.definition.hidden_checks or ())]
    return TaskRequest(
        Path(view.repository),
        " && ".join(map(_wrap_in_gate_shell, checks)),
        "\n\n".join(
            [view.objective, *_format_criteria(task), *_collect_follow_up_prompts(store, task)]
        ),
        fix=view.commit,
        setup=setup and _wrap_in_gate_shell(setup),
        test_seconds=task.definition.check_seconds * len(checks),
        base=view.base,
        name=task.name,
    )


def _wrap_in_gate_shell(check: str) -> str:
    """Return `check` as a command for an episode's `sh` that behaves as in the gate's bash."""
    if re.fullmatch(r"(?!(cd|source|export|exec|exit|\.) )[\w./:=@%+, -]+", check):
        return check
    return f"bash -o pipefail -c {shlex.quote(check)}"


def _format_criteria(task: Task) -> list[str]:
    return [f"It must hold that: {line}" for line in task.definition.acceptance_criteria]


def _collect_follow_up_prompts(store: Store, task: Task) -> list[str]:
    """Return the replies and steering that the worker received, which the task may need."""
    effective_task, texts = get_effective_task(store, task), []
    verdicts = store.find(Verdict, task_id=effective_task.id)
    for dispatch in store.find(Dispatch, task_id=effective_task.id):
        text = dispatch.prompt.prompt
        if not any(prompts.is_generated_prompt(text, verdict.findings) for verdict in verdicts):
            texts.append(text)
        for message in store.find(Message, dispatch_id=dispatch.id, kind=("reply", "steer")):
            if message.kind == "steer":
                texts.append(message.payload["text"])
            elif message.parent_id:
                question = store.get(Message, message.parent_id).payload["text"]
                texts.append(f"Question: {question}\nAnswer: {message.payload['prompt']}")
    return [text for text in texts if text.strip() and text != task.definition.objective]
