"""Decide the conductor's next step for each task of a run. This module does no I/O."""

from collections.abc import Mapping, Sequence
from typing import Literal, get_args

import msgspec

from travis.mailbox.records import Dispatch, Task, Worker
from travis.mailbox.states import LIVE_WORKER_STATES, OPEN_DISPATCH_STATES, VerdictState

# `wait` keeps the conductor running for a live worker or a provider. `rest` needs no conductor:
# the task has ended, or is blocked on another task or on the user.
SchedulerStep = Literal[
    "start", "restart", "give_up", "judge", "pick_winner", "release", "wait", "rest"
]


class TaskSnapshot(msgspec.Struct, frozen=True):
    task: Task
    dispatch: Dispatch | None = None  # the task's latest dispatch
    worker: Worker | None = None  # the worker of that dispatch


def get_next_step(
    snapshot: TaskSnapshot, tasks: Mapping[str, Task], attempts: Sequence[Task], max_restarts: int
) -> SchedulerStep:
    """Return the step that is due for `snapshot.task`.

    `tasks` are the tasks of its run, by id. `attempts` are its child tasks, if it is a race.
    """
    task, dispatch, worker = snapshot.task, snapshot.dispatch, snapshot.worker
    if worker and worker.slot and worker.status not in LIVE_WORKER_STATES:
        return "wait"  # for the last report from its machine
    if task.verdict:
        should_release = (
            task.launch and worker and (worker.pid or worker.slot) and not worker.retained
        )
        return "release" if should_release else "rest"
    if attempts:
        is_decided = any(map(_ends_race, attempts)) or all(attempt.verdict for attempt in attempts)
        return "pick_winner" if is_decided else "rest"
    if task.status == "abandoned" or not (task.launch or task.definition.checks):
        return "rest"
    if dispatch is None or worker is None:
        is_ready = all(tasks[id].is_accepted for id in task.definition.dependencies)
        return "start" if task.launch and is_ready else "rest"
    if dispatch.status in OPEN_DISPATCH_STATES:
        return _get_open_dispatch_step(task, dispatch, worker, max_restarts)
    return "wait" if worker.in_turn and worker.status in LIVE_WORKER_STATES else "judge"


def _ends_race(attempt: Task) -> bool:
    """Return whether `attempt` wins at once. An `unproven` one waits for a `verified` one."""
    return attempt.is_accepted and attempt.verdict != "unproven"


def _get_open_dispatch_step(
    task: Task, dispatch: Dispatch, worker: Worker, max_restarts: int
) -> SchedulerStep:
    if worker.status in LIVE_WORKER_STATES:
        return "wait"
    if task.launch is None:
        return "rest"  # until `worker-resume`
    is_restart_limit_reached = worker.status == "lost" and worker.restarts >= max_restarts
    return (
        "give_up" if is_restart_limit_reached or dispatch.status == "outcome_unknown" else "restart"
    )


def apply_provider_waits(
    next_steps: Sequence[tuple[SchedulerStep, TaskSnapshot]],
    now: float,
    fallback_after_seconds: float,
) -> list[tuple[SchedulerStep, TaskSnapshot]]:
    """Return `next_steps` with `wait` for each start that a wait for a provider postpones.

    The queue holds for a waiting task with the same agent and model options. `now` is a Unix time.
    """
    open_tasks = [snapshot.task for _, snapshot in next_steps if _has_open_dispatch(snapshot)]
    waiting_tasks = [task for task in open_tasks if task.wait]
    if not waiting_tasks:
        return list(next_steps)
    adjusted_steps: list[tuple[SchedulerStep, TaskSnapshot]] = []
    for step, snapshot in next_steps:
        task = snapshot.task
        if step == "restart" and task.wait and now < task.wait.wake_at:
            step = "wait"
        elif step == "start" and any(
            _is_held_by(task, other, fallback_after_seconds) for other in waiting_tasks
        ):
            if _is_outage_in_doubt([other for other in open_tasks if _has_same_model(task, other)]):
                open_tasks.append(task)
            else:
                step = "wait"
        adjusted_steps.append((step, snapshot))
    return adjusted_steps


def _is_held_by(task: Task, waiting_task: Task, fallback_after_seconds: float) -> bool:
    """Return whether the queued `task` would have to wait as `waiting_task` does."""
    wait = waiting_task.wait
    assert wait and task.launch
    would_fall_back = task.launch.fallbacks and wait.retry_at - wait.since > fallback_after_seconds
    return _has_same_model(task, waiting_task) and not would_fall_back


def _has_open_dispatch(snapshot: TaskSnapshot) -> bool:
    return snapshot.dispatch is not None and snapshot.dispatch.status in OPEN_DISPATCH_STATES


def _has_same_model(task: Task, other: Task) -> bool:
    first, second = task.launch, other.launch
    return bool(first and second and (first.agent, first.choice) == (second.agent, second.choice))


def _is_outage_in_doubt(open_tasks: Sequence[Task]) -> bool:
    """Return whether only one task has seen the outage, which its own request may have caused."""
    return [task.wait and task.wait.kind for task in open_tasks] == ["outage"]


def select_best_attempt(attempts: Sequence[Task]) -> Task:
    """Return the best attempt: accepted first, then by verdict, then the earliest to end."""
    verdict_ranking = (*get_args(VerdictState), None)
    return min(
        attempts,
        key=lambda task: (
            not task.is_accepted,
            verdict_ranking.index(task.verdict),
            task.updated_at,
        ),
    )
