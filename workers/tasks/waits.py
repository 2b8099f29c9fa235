"""Store the waits of tasks for their providers. `wait_policy` makes the decisions."""

from datetime import datetime
from typing import Literal

import msgspec
from msgspec.structs import replace

from travis.actors.providers.limits import ProviderLimit
from travis.mailbox import delivery
from travis.mailbox.records import AccountState, ProviderAccount, Task, TaskWait, TextPayload
from travis.mailbox.store import NOT_NULL, Store
from travis.workers.tasks import wait_policy


class Requester(msgspec.Struct, frozen=True):
    """A task that sends requests to a model."""

    task_id: str
    account: str  # a digest of the provider and the key
    model: str


class LimitFailure(msgspec.Struct, frozen=True):
    limit: ProviderLimit
    message: str  # redacted


def request_permission(
    store: Store, requester: Requester, now: float, is_observable: bool = True
) -> Literal["send", "probe"] | TaskWait:
    """Return how `requester` may send a request now, or else its wait.

    Unless `is_observable`, the caller cannot tell whether a probe has started to work.
    """
    with store.read_transaction():
        state, task = _load_state(store, requester.account, now), store.get(Task, requester.task_id)
    if not task.wait and requester.model not in state.limits:
        return "send"
    if task.wait and _is_own_wait(task.wait, requester) and now < task.wait.wake_at:
        return task.wait
    with store.write_transaction():
        state, task = _load_state(store, requester.account, now), store.get(Task, task.id)
        if task.wait and not _is_own_wait(task.wait, requester):  # the key or the model changed
            task = leave_wait(store, task, now)
        limit = state.limits.get(requester.model)
        waiting_tasks = _list_waiting_tasks(store, requester.account)
        # The user may have raised the limit before handing off a new task.
        if limit and not waiting_tasks and limit.failed_at < _parse_time(task.created_at):
            state, limit = wait_policy.remove_limit(state, requester.model), None
        if limit and not task.wait:
            store.update(task, wait=TaskWait(account=requester.account, model=requester.model))
        _save_state(store, requester.account, state)
        if (wait := store.get(Task, task.id).wait) is None:
            return "send"
        if now < wait.wake_at:
            return wait
        store.update(task, wait=replace(wait, may_be_working=not is_observable))
        probe_deadline = now + wait_policy.PROBE_TIMEOUT_SECONDS
        _save_state(store, requester.account, replace(state, probe_deadline=probe_deadline))
        return "probe"


def record_failure(
    store: Store,
    requester: Requester,
    failure: LimitFailure,
    now: float,
    *,
    is_probe: bool,
    base_delay_seconds: float,
) -> None:
    """Make the task of `requester` wait, and schedule the next probe of its account."""
    with store.write_transaction():
        state = wait_policy.add_failure(
            _load_state(store, requester.account, now),
            requester.model,
            failure.limit,
            failure.message,
            now,
            is_probe=is_probe,
            base_delay_seconds=base_delay_seconds,
        )
        wait = TaskWait(account=requester.account, model=requester.model, failed_at=now)
        store.update(store.get(Task, requester.task_id), wait=wait)
        _save_state(store, requester.account, replace(state, reached_at=now))


def record_response(store: Store, requester: Requester, now: float, *, is_probe: bool) -> None:
    """Record that the provider served a request. A probe ends every wait for its model."""
    with store.write_transaction():
        state = replace(_load_state(store, requester.account, now), reached_at=now)
        if is_probe:
            state = wait_policy.remove_limit(state, requester.model)
        _save_state(store, requester.account, state)


def was_reached_since(store: Store, account: str, timestamp: str) -> bool:
    """Return whether the provider of `account` has been reached at or after `timestamp`."""
    record = store.find_last(ProviderAccount, id=account)
    return bool(record and record.state.reached_at >= _parse_time(timestamp))


def leave_wait(store: Store, task: Task, now: float) -> Task:
    """End the wait of `task` alone, and return the task. Another task becomes the next to probe."""
    if task.wait is None:
        return task
    with store.write_transaction():
        updated_task = store.update(task, wait=None)
        _save_state(store, task.wait.account, _load_state(store, task.wait.account, now))
    return updated_task


def probe_now(store: Store, wait: TaskWait, now: float) -> None:
    """Discard the reset time and the backoff of `wait`, so that one task tries again at once."""
    with store.write_transaction():
        state = _load_state(store, wait.account, now)
        if limit := state.limits.get(wait.model):
            limits = state.limits | {wait.model: replace(limit, since=now, reset_at=0)}
            state = AccountState(limits=limits, probe_at=now, reached_at=state.reached_at)
        _save_state(store, wait.account, state)


def notify_once(store: Store, task_id: str, text: str, now: float) -> None:
    """Queue `text` for the user's `notifyCommand`, unless this run was told about this limit."""
    with store.write_transaction():
        task = store.get(Task, task_id)
        if not (wait := task.wait):
            return
        state = _load_state(store, wait.account, now)
        if not (limit := state.limits.get(wait.model)) or task.run_id in limit.notified_run_ids:
            return
        limit = replace(limit, notified_run_ids=[*limit.notified_run_ids, task.run_id])
        _save_state(store, wait.account, replace(state, limits=state.limits | {wait.model: limit}))
        message = delivery.build_message(task, None, "conductor", "status", TextPayload(text=text))
        delivery.post_message(store, message, [delivery.NOTIFIER_CONSUMER])


def _is_own_wait(wait: TaskWait, requester: Requester) -> bool:
    return (wait.account, wait.model) == (requester.account, requester.model)


def _parse_time(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def _load_state(store: Store, account: str, now: float) -> AccountState:
    record = store.find_last(ProviderAccount, id=account)
    return wait_policy.remove_expired_limits(record.state, now) if record else AccountState()


def _list_waiting_tasks(store: Store, account: str) -> list[Task]:
    tasks = store.find(Task, wait=NOT_NULL, verdict=None)
    return [task for task in tasks if task.wait and task.wait.account == account]


def _save_state(store: Store, account: str, state: AccountState) -> None:
    """Store `state`, and the schedule that follows from it on each task that waits."""
    if (record := store.find_last(ProviderAccount, id=account)) is None:
        store.add(ProviderAccount(id=account, state=state))
    elif record.state != state:
        store.update(record, state=state)
    tasks = _list_waiting_tasks(store, account)
    waits = wait_policy.schedule_waits(state, {task.id: task.wait for task in tasks if task.wait})
    for task in tasks:
        if waits[task.id] != task.wait:
            store.update(task, wait=waits[task.id])
