"""The state machines of tasks, workers and dispatches, as transition tables.

A dispatch is one assignment. It ends with the worker's claim, succeeded or failed, and the task's
state follows it. The gate's verdict on that claim is a separate field, because reported work is not
yet accepted. A worker's state describes its process, so a worker can be lost and restarted while
its dispatch keeps its state.
"""

from collections.abc import Mapping
from typing import Literal

from travis.error_codes import ErrorCode
from travis.errors import TravisError

TaskState = Literal[
    "pending", "active", "awaiting_coordinator", "succeeded", "failed", "cancelled", "abandoned"
]
WorkerState = Literal["starting", "ready", "busy", "idle", "retained", "stopped", "lost"]
DispatchState = Literal[
    "queued",
    "accepted",
    "running",
    "awaiting_coordinator",
    "abandoned",
    "outcome_unknown",
    "succeeded",
    "failed",
    "cancelled",
]
# From best to worst.
VerdictState = Literal[
    "verified",
    "unproven",
    "unchecked",
    "needs_review",
    "rejected",
    "no_change",
    "failed",
    "cancelled",
]

LIVE_WORKER_STATES: tuple[WorkerState, ...] = ("starting", "ready", "busy", "idle", "retained")
RUNNING_WORKER_STATES: tuple[WorkerState, ...] = ("ready", "busy", "idle", "retained")
WORKING_DISPATCH_STATES: tuple[DispatchState, ...] = ("accepted", "running")
OPEN_DISPATCH_STATES: tuple[DispatchState, ...] = (
    "queued",
    *WORKING_DISPATCH_STATES,
    "awaiting_coordinator",
    "outcome_unknown",
)
TERMINAL_DISPATCH_STATES: tuple[DispatchState, ...] = ("succeeded", "failed", "cancelled")
PASSING_VERDICTS: tuple[VerdictState, ...] = ("verified", "unproven", "unchecked")
# The verdicts with which work can be accepted, by the gate or by the user.
ACCEPTABLE_VERDICTS: tuple[VerdictState, ...] = (*PASSING_VERDICTS, "needs_review")
# Unless such a task is accepted, it waits for the user's decision.
REVIEWABLE_VERDICTS: tuple[VerdictState, ...] = ("needs_review", "unproven")

# event: (source states, next state)
type TransitionTable[S: str] = Mapping[str, tuple[tuple[S, ...], S]]

_ACTIVE_TASK_STATES: tuple[TaskState, ...] = ("active", "awaiting_coordinator")
TASK_TRANSITIONS: TransitionTable[TaskState] = {
    "dispatch": (("pending", "succeeded", "failed"), "active"),
    "ask": (("active",), "awaiting_coordinator"),
    "reply": (("awaiting_coordinator",), "active"),
    "succeed": (("pending", *_ACTIVE_TASK_STATES), "succeeded"),
    "fail": (("pending", *_ACTIVE_TASK_STATES), "failed"),
    "cancel": (("pending", *_ACTIVE_TASK_STATES, "succeeded", "failed", "abandoned"), "cancelled"),
    "abandon": (_ACTIVE_TASK_STATES, "abandoned"),
    "reopen": (("succeeded", "failed", "cancelled"), "pending"),
}

DISPATCH_TRANSITIONS: TransitionTable[DispatchState] = {
    "accept": (("queued",), "accepted"),
    "ask": (WORKING_DISPATCH_STATES, "awaiting_coordinator"),
    "reply": (("awaiting_coordinator",), "running"),
    "succeed": ((*WORKING_DISPATCH_STATES, "awaiting_coordinator"), "succeeded"),
    "fail": (OPEN_DISPATCH_STATES, "failed"),
    "cancel": ((*OPEN_DISPATCH_STATES, "abandoned"), "cancelled"),
    "abandon": (OPEN_DISPATCH_STATES, "abandoned"),
    "lose_track": (WORKING_DISPATCH_STATES, "outcome_unknown"),
    "retry": (("outcome_unknown",), "running"),
}

WORKER_TRANSITIONS: TransitionTable[WorkerState] = {
    "start": (("stopped", "lost"), "starting"),
    "ready": (("starting",), "ready"),
    "work": (RUNNING_WORKER_STATES, "busy"),
    "rest": (RUNNING_WORKER_STATES, "idle"),
    "retain": (RUNNING_WORKER_STATES, "retained"),
    "stop": ((*LIVE_WORKER_STATES, "lost"), "stopped"),
    "lose": (LIVE_WORKER_STATES, "lost"),
}


def get_next_state[S: str](table: TransitionTable[S], state: S, event: str) -> S:
    source_states, next_state = table[event]
    if state not in source_states:
        raise TravisError(
            ErrorCode.INVALID_STATE, f"The event {event} is not allowed in state {state}."
        )
    return next_state
