"""The shared probe schedule, in a real store and on a virtual clock."""

import math
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from trio.testing import wait_all_tasks_blocked

from support import save_settings
from support.record_builders import TaskBuilder, add_run
from travis.actors.providers.limits import ProviderLimit
from travis.callbacks import ignore
from travis.mailbox import delivery, transitions
from travis.mailbox.records import (
    AccountState,
    AgentChoice,
    Dispatch,
    ModelLimit,
    Task,
    TaskWait,
    Worker,
)
from travis.settings import load_project
from travis.workers import api
from travis.workers.conductor.scheduler import TaskSnapshot, apply_provider_waits
from travis.workers.config import get_orchestration_settings
from travis.workers.protocol.serializers import serialize_task
from travis.workers.runners.budget_tracker import BudgetTracker
from travis.workers.runners.provider_waiter import ProviderWaiter
from travis.workers.tasks import wait_policy, waits

RATE_LIMIT = ProviderLimit("rate_limit")
POLICY = wait_policy.WaitPolicy(
    base_delay_seconds=2,
    max_wait_seconds=3600,
    release_after_seconds=60,
    fallback_after_seconds=300,
)


@pytest.fixture
def store():
    return api.open_store()


@pytest.fixture
def start_time():
    return math.ceil(time.time()) + 60  # after the tasks are created


def add_requesters(store, count, account="key", model="m"):
    run = add_run(store)
    tasks = [TaskBuilder(store, f"task {index}", run).work() for index in range(count)]
    return [waits.Requester(task.id, account, model) for task in tasks]


def record_failure(store, requester, now, limit=RATE_LIMIT, is_probe=False):
    failure = waits.LimitFailure(limit, "Slow down.")
    waits.record_failure(store, requester, failure, now, is_probe=is_probe, base_delay_seconds=2)


def simulate_requests(store, requesters, start_time, get_limit, max_seconds=math.inf):
    """Send requests until each of `requesters` is served. Return (time, requester, limit) of each.

    `get_limit(requester, elapsed_seconds)` is the provider.
    """
    requests, pending, now = [], list(requesters), start_time
    while pending and now - start_time < max_seconds:
        for requester in list(pending):
            permission = waits.request_permission(store, requester, now)
            if isinstance(permission, TaskWait):
                continue
            limit = get_limit(requester, now - start_time)
            requests.append((now - start_time, requester, limit))
            if limit:
                record_failure(store, requester, now, limit, permission == "probe")
            else:
                waits.record_response(store, requester, now, is_probe=permission == "probe")
                pending.remove(requester)
        pending_waits = [store.get(Task, requester.task_id).wait for requester in pending]
        now = max(now, min((wait.wake_at if wait else now for wait in pending_waits), default=now))
    return requests


@pytest.mark.parametrize("retry_after", [0, 1])
def test_twenty_tasks_make_fourteen_requests_in_ten_minutes(store, start_time, retry_after):
    limit = ProviderLimit("rate_limit", retry_after)
    requests = simulate_requests(
        store, add_requesters(store, 20), start_time, lambda _, elapsed: elapsed < 600 and limit
    )
    failure_times = [elapsed for elapsed, _, limit in requests if limit]
    assert failure_times == [0, 2, 6, 14, 30, *range(62, 600, 60)]
    assert [elapsed for elapsed, _, limit in requests if not limit] == [602] * 20


def test_no_request_is_sent_before_the_reset_time(store, start_time):
    window = ProviderLimit("usage_limit", 5 * 3600)
    requests = simulate_requests(
        store, add_requesters(store, 3), start_time, lambda _, elapsed: not elapsed and window
    )
    assert [elapsed for elapsed, _, _ in requests] == [0, *[5 * 3600] * 3]


def test_models_of_one_key_share_the_probes_but_recover_separately(store, start_time):
    requesters = [*add_requesters(store, 2, model="a"), *add_requesters(store, 2, model="b")]

    def get_limit(requester, elapsed):
        return elapsed < (100 if requester.model == "b" else 600) and RATE_LIMIT

    requests = simulate_requests(store, requesters, start_time, get_limit)
    assert [elapsed for elapsed, _, _ in requests if elapsed < 100] == [0, 0, 2, 6, 14, 30, 62]
    served_times = {requester.model: elapsed for elapsed, requester, limit in requests if not limit}
    assert served_times["b"] < 300 < 600 <= served_times["a"]


def test_request_that_always_fails_does_not_hold_up_other_tasks(store, start_time):
    broken, other = add_requesters(store, 2)
    requests = simulate_requests(
        store,
        [broken, other],
        start_time,
        lambda requester, _: requester is broken and ProviderLimit("outage"),
        max_seconds=10,
    )
    assert (2, other, False) in requests


def test_requests_in_flight_do_not_lengthen_the_backoff(store, start_time):
    requesters = add_requesters(store, 8)
    for requester in requesters:
        record_failure(store, requester, start_time)
    assert store.get(Task, requesters[0].task_id).wait.wake_at == start_time + 2
    (other_key,) = add_requesters(store, 1, account="other key")
    assert waits.request_permission(store, other_key, start_time) == "send"


def test_another_task_probes_if_the_selected_one_never_does(store, start_time):
    first, second = add_requesters(store, 2)
    for requester in (first, second):
        record_failure(store, requester, start_time)
    assert waits.request_permission(store, first, start_time + 2) == "probe"
    assert waits.request_permission(store, second, start_time + 61).wake_at == start_time + 62
    assert waits.request_permission(store, second, start_time + 62) == "probe"


def test_user_can_end_a_wait_by_resuming_or_with_another_key(store, start_time):
    first, second = add_requesters(store, 2)
    for requester in (first, second):
        record_failure(store, requester, start_time, ProviderLimit("usage_limit", 86_400))
    waits.probe_now(store, store.get(Task, first.task_id).wait, start_time + 5)
    assert waits.request_permission(store, first, start_time + 5) == "probe"
    new_key = waits.Requester(second.task_id, "new key", "m")
    assert waits.request_permission(store, new_key, start_time + 70) == "send"
    assert store.get(Task, second.task_id).wait is None


async def test_slow_probe_without_events_does_not_restart_the_wait(store, mock_clock):
    (requester,) = add_requesters(store, 1)
    save_settings(retry={"baseDelayMs": 1})
    project = load_project(Path.home(), False)
    context = SimpleNamespace(
        store=store,
        task_id=requester.task_id,
        worker=store.find_last(Worker),
        project=project,
        settings=get_orchestration_settings(project),
        budget_tracker=BudgetTracker(store, requester.task_id),
        can_report=True,
        log_activity=ignore,
    )
    task_waits = []

    async def attempt(report_progress):
        await wait_all_tasks_blocked()
        mock_clock.jump(120)  # the agent's own retries
        await wait_all_tasks_blocked(0.1)
        task_waits.append(store.get(Task, requester.task_id).wait)
        return waits.LimitFailure(RATE_LIMIT, "Slow down.") if len(task_waits) < 2 else None

    mock_clock.rate = 1
    await ProviderWaiter(context, is_observable=False).call("key", "m", attempt)
    assert [wait and wait.kind for wait in task_waits] == [None, "rate_limit"]


def test_new_handoff_tries_a_limit_that_nobody_waits_for(store):
    (old,) = add_requesters(store, 1)
    record_failure(store, old, time.time() - 5, ProviderLimit("usage_limit", 86_400))
    api.cancel_tasks(store, [old.task_id])
    (new,) = add_requesters(store, 1)
    assert waits.request_permission(store, new, time.time()) == "send"


def test_run_is_notified_once_and_the_view_shows_the_wait(store, start_time):
    requesters = add_requesters(store, 2)
    for requester in requesters * 2:
        record_failure(store, requester, start_time, ProviderLimit("usage_limit", 60))
        waits.notify_once(store, requester.task_id, "Waiting.", start_time)
    task = store.get(Task, requesters[0].task_id)
    assert len(delivery.list_unread_messages(store, task.run_id, delivery.NOTIFIER_CONSUMER)) == 1
    view = api.build_task_view(store, task)
    assert (view.state, view.wait.reason, view.needs_user_action) == (
        "waiting",
        "usage_limit",
        False,
    )
    assert view.reason.startswith("Waiting for m (usage limit). Next try at ")
    assert serialize_task(task)["wait"]["retryAt"] == view.wait.retry_at


@pytest.mark.parametrize(
    ("is_observable", "expected"), [(True, "accepted"), (False, "outcome_unknown")]
)
def test_external_agent_that_dies_while_probing(store, start_time, is_observable, expected):
    (requester,) = add_requesters(store, 1)
    record_failure(store, requester, start_time)
    assert waits.request_permission(store, requester, start_time + 2, is_observable) == "probe"
    worker = store.update(store.find_last(Worker), resumable=False)
    assert transitions.mark_worker_lost(store, worker).status == expected


@pytest.mark.parametrize(
    ("kind", "waiting_count", "expected_queue"),
    [
        ("rate_limit", 1, ["wait", "wait", "start"]),
        ("outage", 1, ["start", "wait", "start"]),
        ("outage", 2, ["wait", "wait", "start"]),
    ],
)
def test_queue_holds_for_the_same_model(store, start_time, kind, waiting_count, expected_queue):
    steps = []
    for requester in add_requesters(store, waiting_count):
        record_failure(store, requester, start_time, ProviderLimit(kind, 100))
        dispatch = store.find_last(Dispatch, task_id=requester.task_id)
        steps.append(("restart", TaskSnapshot(store.get(Task, requester.task_id), dispatch)))
    for agent in ("travis", "travis", "codex"):
        steps.append(("start", TaskSnapshot(TaskBuilder(store, "queued", agent=agent).task)))
    held_steps = [step for step, _ in apply_provider_waits(steps, start_time, 300)]
    assert held_steps == ["wait"] * waiting_count + expected_queue
    due_steps = [step for step, _ in apply_provider_waits(steps, start_time + 100, 300)]
    assert due_steps == ["restart", *held_steps[1:]]


@pytest.mark.parametrize(("wait_seconds", "expected_step"), [(300, "wait"), (301, "start")])
def test_queued_task_with_a_fallback_starts_in_a_long_wait(
    store, start_time, wait_seconds, expected_step
):
    (requester,) = add_requesters(store, 1)
    record_failure(store, requester, start_time, ProviderLimit("usage_limit", wait_seconds))
    waiting = TaskSnapshot(store.get(Task, requester.task_id), store.find_last(Dispatch))
    launch = replace(waiting.task.launch, fallbacks=[AgentChoice(agent="codex", choice={})])
    queued = TaskSnapshot(replace(TaskBuilder(store, "queued").task, launch=launch))
    steps = apply_provider_waits([("restart", waiting), ("start", queued)], start_time, 300)
    assert [step for step, _ in steps] == ["wait", expected_step]


@pytest.mark.parametrize(
    ("retry_at", "has_fallback", "can_release", "expected"),
    [
        (60, True, True, "sleep"),
        (61, True, True, "release"),
        (61, False, False, "sleep"),
        (301, True, True, "fall_back"),
        (3600, False, True, "release"),
        (3601, False, True, "fail"),
    ],
)
def test_action_depends_on_the_length_of_the_wait(retry_at, has_fallback, can_release, expected):
    wait = TaskWait(account="key", model="m", retry_at=retry_at, wake_at=retry_at)
    options = {"has_fallback": has_fallback, "can_release": can_release}
    assert wait_policy.select_wait_action(wait, POLICY, 0, **options) == expected


TIMES = st.integers(0, 1000)


@given(st.lists(st.tuples(st.sampled_from("abc"), TIMES), max_size=6), TIMES, TIMES, TIMES, TIMES)
def test_one_task_wakes_first_and_none_before_its_reset(
    tasks, probe_at, deadline, reset_a, reset_b
):
    resets = {"a": reset_a, "b": reset_b}
    limits = {
        model: ModelLimit(kind="outage", since=0, reset_at=at) for model, at in resets.items()
    }
    state = AccountState(limits=limits, probe_at=probe_at, probe_deadline=deadline)
    old_waits = {
        str(index): TaskWait(account="key", model=model, failed_at=failed_at)
        for index, (model, failed_at) in enumerate(tasks)
    }
    new_waits = wait_policy.schedule_waits(state, old_waits)
    assert [wait is None for wait in new_waits.values()] == [model == "c" for model, _ in tasks]
    scheduled = list(filter(None, new_waits.values()))
    assert all(wait.wake_at >= max(resets[wait.model], probe_at, deadline) for wait in scheduled)
    wake_times = [wait.wake_at for wait in scheduled if wait.wake_at > deadline]
    if scheduled and len(wake_times) == len(scheduled):
        assert wake_times.count(min(wake_times)) == 1
