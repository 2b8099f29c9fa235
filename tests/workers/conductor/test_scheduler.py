from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from travis.mailbox.records import Dispatch, LaunchConfig, Prompt, Task, TaskDefinition, Worker
from travis.mailbox.states import (
    LIVE_WORKER_STATES,
    OPEN_DISPATCH_STATES,
    TERMINAL_DISPATCH_STATES,
    DispatchState,
    VerdictState,
    WorkerState,
)
from travis.workers.conductor.scheduler import TaskSnapshot, get_next_step, select_best_attempt

LAUNCH = LaunchConfig(repository="/repo")
MAX_RESTARTS = 2
TIMESTAMP = "2026-01-01T00:00:00.000Z"


def make_task(id="task", dependencies=(), checks=(), launch=LAUNCH, **fields):
    definition = TaskDefinition(objective="x", dependencies=list(dependencies), checks=list(checks))
    return Task(id=id, run_id="run", name=id, definition=definition, launch=launch, **fields)


def get_step(task, dispatch_status=None, *, dependencies=(), attempts=(), **worker_fields):
    snapshot = TaskSnapshot(task)
    if dispatch_status:
        ids = {"run_id": "run", "task_id": task.id}
        dispatch = Dispatch(
            id="d", worker_id="w", round=1, prompt=Prompt(prompt=""), status=dispatch_status, **ids
        )
        worker = Worker(id="w", launch=LAUNCH, workspace="/repo", **ids, **worker_fields)
        snapshot = TaskSnapshot(task, dispatch, worker)
    tasks = {member.id: member for member in (task, *dependencies, *attempts)}
    return get_next_step(snapshot, tasks, attempts, MAX_RESTARTS)


def test_task_without_dependencies_starts():
    assert get_step(make_task()) == "start"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"verdict": "verified"}, "start"),
        ({"verdict": "unchecked"}, "start"),
        ({"verdict": "needs_review", "approved_at": TIMESTAMP}, "start"),
        ({"status": "succeeded"}, "rest"),
        ({"verdict": "needs_review"}, "rest"),
        ({"verdict": "rejected"}, "rest"),
        ({"verdict": "verified", "discarded_at": TIMESTAMP}, "rest"),
    ],
)
def test_task_starts_only_when_every_dependency_is_accepted(fields, expected):
    dependencies = [make_task("a", verdict="verified"), make_task("b", **fields)]
    assert get_step(make_task(dependencies=["a", "b"]), dependencies=dependencies) == expected


@pytest.mark.parametrize("dispatch_status", OPEN_DISPATCH_STATES)
@pytest.mark.parametrize("status", LIVE_WORKER_STATES)
def test_open_dispatch_with_a_live_worker_waits(dispatch_status, status):
    assert get_step(make_task(), dispatch_status, status=status) == "wait"


@pytest.mark.parametrize(
    ("status", "restarts", "expected"),
    [
        ("lost", MAX_RESTARTS - 1, "restart"),
        ("lost", MAX_RESTARTS, "give_up"),
        ("stopped", MAX_RESTARTS, "restart"),
    ],
)
def test_restart_limit_applies_only_to_a_lost_worker(status, restarts, expected):
    assert get_step(make_task(), "running", status=status, restarts=restarts) == expected


def test_dispatch_with_an_unknown_outcome_is_not_restarted():
    assert get_step(make_task(), "outcome_unknown", status="lost") == "give_up"


@pytest.mark.parametrize("dispatch_status", TERMINAL_DISPATCH_STATES)
@pytest.mark.parametrize(
    ("status", "in_turn", "expected"),
    [("idle", True, "wait"), ("idle", False, "judge"), ("lost", True, "judge")],
)
def test_ended_dispatch_is_judged_after_the_turn(dispatch_status, status, in_turn, expected):
    assert get_step(make_task(), dispatch_status, status=status, in_turn=in_turn) == expected


def test_abandoned_task_needs_no_step():
    assert get_step(make_task(status="abandoned"), "abandoned", status="retained") == "rest"


@pytest.mark.parametrize(("checks", "expected"), [(["true"], "judge"), ([], "rest")])
def test_protocol_task_is_judged_only_if_it_has_checks(checks, expected):
    assert get_step(make_task(launch=None, checks=checks), "succeeded", status="idle") == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({"pid": 7}, "release"), ({"pid": 7, "retained": True}, "rest"), ({"pid": None}, "rest")],
)
def test_running_worker_is_released_after_the_verdict_unless_retained(fields, expected):
    assert get_step(make_task(verdict="verified"), "succeeded", status="idle", **fields) == expected


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        ([None, None], "rest"),
        (["rejected", None], "rest"),
        (["verified", None], "pick_winner"),
        (["rejected", "failed"], "pick_winner"),
    ],
)
def test_race_is_decided_when_one_attempt_is_accepted_or_all_have_ended(verdicts, expected):
    attempts = [make_task(str(index), verdict=verdict) for index, verdict in enumerate(verdicts)]
    assert get_step(make_task(), attempts=attempts) == expected


@given(
    verdict=st.none() | st.sampled_from(get_args(VerdictState)),
    dispatch_status=st.none() | st.sampled_from(get_args(DispatchState)),
    status=st.sampled_from(get_args(WorkerState)),
    pid=st.sampled_from([None, 7]),
)
def test_conductor_never_manages_a_worker_of_the_protocol(verdict, dispatch_status, status, pid):
    task = make_task(launch=None, checks=["true"], verdict=verdict)
    assert get_step(task, dispatch_status, status=status, pid=pid) in ("wait", "judge", "rest")


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        ({"verdict": "verified"}, {"verdict": "unchecked"}),
        ({"verdict": "needs_review"}, {"verdict": "rejected"}),
        ({"verdict": "cancelled"}, {"verdict": None}),
        ({"verdict": "rejected", "approved_at": TIMESTAMP}, {"verdict": "needs_review"}),
        ({"verdict": "unchecked"}, {"verdict": "verified", "discarded_at": TIMESTAMP}),
        ({"verdict": "verified", "updated_at": TIMESTAMP}, {"verdict": "verified"}),
    ],
)
def test_attempts_are_ranked_by_acceptance_then_verdict_then_time(better, worse):
    attempts = [make_task("worse", **worse), make_task("better", **better)]
    assert select_best_attempt(attempts).id == select_best_attempt(attempts[::-1]).id == "better"
