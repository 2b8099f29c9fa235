"""Poll the pull requests of a run when they are due. Only a run that has one loads this module."""

import os
import time
from contextlib import suppress

import trio

from travis.errors import TravisError
from travis.mailbox.async_store import AsyncStore
from travis.mailbox.pull_requests import PullRequest
from travis.mailbox.records import Run, Task
from travis.mailbox.store import Store
from travis.redact import register_project_secrets
from travis.supervisor.process_tags import add_owner_tag
from travis.supervisor.tree import ChildContext
from travis.workers.conductor import notifications
from travis.workers.config import OrchestrationSettings
from travis.workers.forge.watch import WatchConfig, poll_pull_request
from travis.workers.operations.control import send_back_task
from travis.workers.tasks.pull_requests import find_next_poll

# The monotonic clock stops while the machine sleeps, and a notification can be missed.
_MAX_WAIT_SECONDS = 15
_STORE_RETRY_SECONDS = 1


async def watch_pull_requests(
    store: Store, run: Run, settings: OrchestrationSettings, child_context: ChildContext
) -> None:
    """Run until cancelled. Requests are sent one at a time, as GitHub asks of its clients."""
    async_store = AsyncStore(store)
    # With the tag, the next conductor kills a gh or git that this one left running.
    env = add_owner_tag(os.environ, run.id)
    config = WatchConfig(env, settings.pull_request_poll_seconds, send_back_task)
    with store.subscribe(run.id) as subscription:
        child_context.mark_ready()
        while True:
            wait_seconds: float = _STORE_RETRY_SECONDS
            with suppress(TravisError):  # the store is full or locked
                record, due_time = await async_store.run(find_next_poll, run.id)
                if record and due_time <= time.time():
                    # The end of the last watch ends the conductor, which must notify first.
                    with trio.CancelScope(shield=True):
                        if text := await async_store.run(_run_poll, run, record, config):
                            task = await async_store.get(Task, record.task_id)
                            await notifications.notify_pull_request(run, settings, task, text)
                    continue
                wait_seconds = min(due_time - time.time(), _MAX_WAIT_SECONDS)
            await subscription.wait_async(max(wait_seconds, 0))


def _run_poll(store: Store, run: Run, record: PullRequest, config: WatchConfig) -> str | None:
    register_project_secrets(run.repository or "/")
    return poll_pull_request(store, record, config)
