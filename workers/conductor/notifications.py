"""Run the user's `notifyCommand` for a question, a long wait, a run's end or a pull request."""

import os
from collections import Counter
from contextlib import suppress

from travis.actors.providers.auth.environment import strip_credentials
from travis.callbacks import ignore
from travis.errors import TravisError
from travis.mailbox import delivery
from travis.mailbox.async_store import AsyncStore
from travis.mailbox.records import Run, Task
from travis.supervisor import process
from travis.supervisor.shell import SHELL
from travis.text import escape_unprintable, truncate_to_line
from travis.workers.config import OrchestrationSettings

_COMMAND_TIMEOUT_SECONDS = 10


async def notify_questions(store: AsyncStore, run: Run, settings: OrchestrationSettings) -> None:
    consumer = delivery.NOTIFIER_CONSUMER
    for message in await store.run(delivery.list_unread_messages, run.id, consumer, held_by=None):
        task = await store.get(Task, message.task_id)
        event, separator = ("waiting", ":") if message.kind == "status" else ("question", " asks:")
        text = f"{task.name}{separator} {message.payload['text']}"
        await _run_notify_command(run, settings, event, text)
        await store.run(delivery.acknowledge_message, message.id, consumer)


async def notify_run_finished(store: AsyncStore, run: Run, settings: OrchestrationSettings) -> None:
    if run.jobs and settings.notify_command:
        tasks = await store.find(Task, run_id=run.id, parent_id=None)
        verdict_counts = Counter(task.verdict or "blocked" for task in tasks)
        summary = ", ".join(f"{count} {verdict}" for verdict, count in verdict_counts.items())
        await _run_notify_command(
            run, settings, "finished", f"{truncate_to_line(run.objective, 80)}: {summary}"
        )


async def notify_pull_request(
    run: Run, settings: OrchestrationSettings, task: Task, text: str
) -> None:
    await _run_notify_command(run, settings, "pull_request", f"{task.name}: {text}")


async def _run_notify_command(
    run: Run, settings: OrchestrationSettings, event: str, text: str
) -> None:
    if not settings.notify_command:
        return
    # Passed as variables, so that a worker's text never becomes part of the command.
    variables = {
        "EVENT": event,
        "RUN": run.id,
        "TEXT": escape_unprintable(truncate_to_line(text, 500)),
    }
    env = strip_credentials(os.environ) | {
        f"TRAVIS234_NOTIFY_{name}": value for name, value in variables.items()
    }
    with suppress(TravisError):
        argv = [SHELL, "-c", settings.notify_command]
        await process.run_process(
            argv, cwd="/", env=env, stdout=ignore, timeout=_COMMAND_TIMEOUT_SECONDS
        )
