"""Decide when a task that waits for its provider tries again. This module does no I/O.

Tasks with the same provider and key share one `AccountState`, and only one of them probes at a
time. Limits are kept by model, because providers meter each model separately. Times are Unix times.
"""

from collections.abc import Mapping
from typing import Literal

import msgspec
from msgspec.structs import replace

from travis.actors.providers.limits import ProviderLimit, get_backoff_seconds
from travis.mailbox.records import AccountState, ModelLimit, TaskWait

# A task probes instead of the selected one if that has not finished within this time.
PROBE_TIMEOUT_SECONDS = 60
# A limit whose probe is overdue by this much says nothing about the present.
_LIMIT_EXPIRY_SECONDS = 600
# A worker is not stopped if it would have to start again within this time.
_MIN_RELEASE_SECONDS = 5

WaitAction = Literal["sleep", "release", "fall_back", "fail"]


class WaitPolicy(msgspec.Struct, frozen=True, kw_only=True):
    base_delay_seconds: float
    max_wait_seconds: float
    release_after_seconds: float
    fallback_after_seconds: float


def remove_expired_limits(state: AccountState, now: float) -> AccountState:
    limits = {
        model: limit
        for model, limit in state.limits.items()
        if now < max(limit.reset_at, state.probe_at, state.probe_deadline) + _LIMIT_EXPIRY_SECONDS
    }
    return replace(state, limits=limits) if limits else AccountState(reached_at=state.reached_at)


def add_failure(
    state: AccountState,
    model: str,
    limit: ProviderLimit,
    message: str,
    now: float,
    *,
    is_probe: bool,
    base_delay_seconds: float,
) -> AccountState:
    """Return `state` after a request for `model` failed with `limit`."""
    previous = state.limits.get(model, ModelLimit(kind=limit.kind, since=now))
    model_limit = replace(
        previous,
        kind=limit.kind,
        message=message,
        failed_at=now,
        reset_at=max(previous.reset_at, now + limit.retry_after),
    )
    state = replace(state, limits=state.limits | {model: model_limit})
    if not is_probe and now < max(state.probe_at, state.probe_deadline):
        return state  # it was sent before the wait began, so the backoff does not grow
    failure_count = state.failure_count + 1
    probe_at = now + get_backoff_seconds(failure_count, base_delay_seconds)
    return replace(state, failure_count=failure_count, probe_at=probe_at, probe_deadline=0)


def remove_limit(state: AccountState, model: str) -> AccountState:
    """Return `state` without the limit of `model`. Other models may then probe at once."""
    limits = {name: limit for name, limit in state.limits.items() if name != model}
    return AccountState(limits=limits, reached_at=state.reached_at)


def schedule_waits(
    state: AccountState, waits: Mapping[str, TaskWait]
) -> dict[str, TaskWait | None]:
    """Return the new value of each of `waits`, by task id. None ends that task's wait.

    The task whose last failure is the oldest probes next. So a request that always fails does not
    hold up the other tasks.
    """
    scheduled = {
        task_id: replace(
            wait,
            kind=limit.kind,
            message=limit.message,
            since=limit.since,
            retry_at=max(state.probe_at, limit.reset_at),
        )
        for task_id, wait in waits.items()
        if (limit := state.limits.get(wait.model))
    }
    new_waits: dict[str, TaskWait | None] = dict.fromkeys(waits)
    earliest_time = state.probe_deadline
    ranking = sorted(scheduled.items(), key=lambda item: (item[1].retry_at, item[1].failed_at))
    for rank, (task_id, wait) in enumerate(ranking):
        new_waits[task_id] = replace(wait, wake_at=max(wait.retry_at, earliest_time))
        if rank == 0:
            earliest_time = max(earliest_time, wait.retry_at + PROBE_TIMEOUT_SECONDS)
    return new_waits


def is_long_wait(wait: TaskWait, policy: WaitPolicy) -> bool:
    return wait.retry_at - wait.since > policy.release_after_seconds


def select_wait_action(
    wait: TaskWait, policy: WaitPolicy, now: float, *, has_fallback: bool, can_release: bool
) -> WaitAction:
    """Return what a worker does about `wait`, whose `wake_at` is after `now`."""
    total_seconds = wait.retry_at - wait.since
    if has_fallback and total_seconds > min(policy.fallback_after_seconds, policy.max_wait_seconds):
        return "fall_back"
    if total_seconds > policy.max_wait_seconds:
        return "fail"
    min_release_seconds = min(_MIN_RELEASE_SECONDS, policy.release_after_seconds)
    if can_release and is_long_wait(wait, policy) and wait.wake_at - now > min_release_seconds:
        return "release"
    return "sleep"
