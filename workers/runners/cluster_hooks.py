"""What a worker's process does differently on a cluster machine: it waits at barriers.

A barrier is a file that the worker creates. Its slot removes the file once the coordinator has
everything that the worker did before, or once it is safe to continue without the coordinator.
"""

import os

import trio

from travis.files import is_locked
from travis.mailbox.async_store import AsyncStore
from travis.workers.paths import get_barrier_directory, get_slot_lock_path
from travis.workers.runners.context import WorkerContext
from travis.workers.tasks import budgets
lazy from travis.actors.hooks import ToolUse

_POLL_SECONDS = 0.5


async def wait_for_slot_loss(context: WorkerContext, exit_event: trio.Event) -> None:
    """Set `exit_event` once the Dask worker that hosts this worker has died."""
    while is_locked(get_slot_lock_path(context.store, context.worker.id)):
        await trio.sleep(_POLL_SECONDS)
    exit_event.set()


async def checkpoint_before_tool_call(context: WorkerContext, tool_use: ToolUse) -> ToolUse:
    """Checkpoint a call that can act outside the worktree, so that no other machine repeats it."""
    if {"execute", "network"}.intersection(tool_use.tool.effects):
        await _wait_at_barrier(context)
    return tool_use


async def refresh_shared_budget(context: WorkerContext) -> None:
    """Learn what workers on other machines have used of a budget that they share with this one."""
    if await AsyncStore(context.store).run(budgets.get_shared_accounts, context.worker.task_id):
        await _wait_at_barrier(context)
        await context.budget_tracker.synchronize()


async def _wait_at_barrier(context: WorkerContext) -> None:
    store, worker_id = context.store, context.worker.id
    path = get_barrier_directory(store, worker_id) / os.urandom(8).hex()
    with store.subscribe(worker_id) as subscription, context.budget_tracker.pause_clock():
        path.touch()
        store.notify_subscribers(worker_id)
        while path.exists():
            await subscription.wait_async(_POLL_SECONDS)
