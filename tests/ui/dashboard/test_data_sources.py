"""The status cache, audit records and usage sampler that the dashboard reads."""

import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import wait_until
from support.record_builders import TaskBuilder, add_run
from travis.mailbox import delivery, transitions
from travis.mailbox.records import BudgetUsage, Prompt, Task, Verdict, get_timestamp
from travis.mailbox.store import Store
from travis.workers import api
from travis.workers.lifecycle import process_inspection
from travis.workers.operations import audit, status_cache
from travis.workers.operations.status_cache import RunStatusCache


@pytest.fixture
def store():
    return api.open_store()


def get_rows_by_name(cache):
    return {
        task_row.view.name: task_row for group in cache.refresh().groups for task_row in group.rows
    }


TRANSITIONS_BY_STATE = {
    "queued": [TaskBuilder.work],
    "working": [
        TaskBuilder.report,
        lambda task: task.ask("Which?"),
        lambda task: task.ask("May I?", "approval", ["yes"]),
        lambda task: task.store.update(task.task, spend=BudgetUsage(tokens=7, usd=0.5)),
    ],
    "question": [lambda task: transitions.answer_question(task.store, task.message.id, YES)],
    "checking": [TaskBuilder.end, lambda task: task.end("rejected")],
    "verified": [lambda task: task.store.update(task.task, landed_at=get_timestamp())],
    "rejected": [lambda task: task.store.update(task.task, approved_at=get_timestamp())],
}
YES = Prompt(prompt="yes")


@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(0, 3), st.booleans()), min_size=10, max_size=20
    )
)
def test_cache_equals_fresh_view_after_any_changes(tmp_path_factory, steps):
    store = Store(tmp_path_factory.mktemp("s"))
    cache, run = RunStatusCache(store, None), add_run(store)
    first = TaskBuilder(store, "a", run, prompt_limit=12)
    tasks = [
        first,
        TaskBuilder(store, "b", run, [first]),
        TaskBuilder(store, "c", run, prompt_limit=12),
    ]
    for selector, transition_index, should_compare in [*steps, (0, 0, True)]:
        state = api.build_run_view(store, run).tasks[selector].state
        if selector != 1 and (state_transitions := TRANSITIONS_BY_STATE.get(state)):
            state_transitions[transition_index % len(state_transitions)](tasks[selector])
        if should_compare:
            (group,), fresh = cache.refresh().groups, api.build_run_view(store, run)
            assert ([task_row.view for task_row in group.rows], group.usage) == (
                fresh.tasks,
                fresh.usage,
            )


def test_change_delayed_by_write_lock_is_detected(store):
    task, cache = TaskBuilder(store, "late").end(), RunStatusCache(store, None)
    get_rows_by_name(cache)
    timestamp = (datetime.now(UTC) - timedelta(seconds=25)).isoformat(timespec="milliseconds")
    store.update(task.task, landed_at=get_timestamp(), updated_at=timestamp)
    assert get_rows_by_name(cache)["late"].view.landed


def test_paged_history_always_includes_open_work(store):
    with store.write_transaction():
        TaskBuilder(store, "asks").work().ask("Which?")
        TaskBuilder(store, "doubtful").end("needs_review")
        status_cache.acknowledge_task_result(
            store, TaskBuilder(store, "seen").end("needs_review").id
        )
        TaskBuilder(store, "elsewhere", add_run(store, repository="/other")).work()
        for number in range(60):
            TaskBuilder(store, f"new-{number}")
    cache = RunStatusCache(store, "/repo")
    assert set(get_rows_by_name(cache)) == {
        "asks",
        "doubtful",
        *(f"new-{n}" for n in range(10, 60)),
    }
    assert cache.refresh().has_older_runs
    cache.requested_page_count += 1
    assert len(get_rows_by_name(cache)) == 63
    assert not cache.refresh().has_older_runs


def test_only_changed_tasks_are_reloaded(store, monkeypatch):
    run = add_run(store)
    tasks = [TaskBuilder(store, f"t{number}", run) for number in range(20)]
    cache = RunStatusCache(store, None)
    wait_until(lambda: get_rows_by_name(cache)["t19"] is get_rows_by_name(cache)["t19"])
    before = get_rows_by_name(cache)
    assert not cache.has_new_messages()
    tasks[3].work().ask("Which?")
    assert cache.has_new_messages()
    assert [
        name for name, task_row in get_rows_by_name(cache).items() if task_row is not before[name]
    ] == ["t3"]


@pytest.mark.parametrize(
    ("session", "unread_kinds"), [(None, []), ("an-agent", ["handoff", "verdict"])]
)
def test_acknowledging_preserves_coordinator_agent_messages(store, session, unread_kinds):
    task = TaskBuilder(store, "bad", add_run(store, coordinator_session_id=session)).end("failed")
    cache = RunStatusCache(store, None)
    assert get_rows_by_name(cache)["bad"].needs_attention
    for _ in range(2):
        status_cache.acknowledge_task_result(store, task.id)
    assert not get_rows_by_name(cache)["bad"].needs_attention
    assert [
        message.kind for message in delivery.list_unread_messages(store, task.run.id)
    ] == unread_kinds


def test_ungated_failure_needs_attention_until_acknowledged(store):
    task, cache = TaskBuilder(store, "own"), RunStatusCache(store, None)
    task.work().report(outcome="failed")
    store.update(task.task, launch=None)
    assert get_rows_by_name(cache)["own"].is_dismissable
    status_cache.acknowledge_task_result(store, task.id)
    assert not get_rows_by_name(cache)["own"].needs_attention


def test_second_failure_needs_attention_again(store):
    task, cache = TaskBuilder(store, "bad").end("failed"), RunStatusCache(store, None)
    status_cache.acknowledge_task_result(store, task.id)
    store.update(task.task, verdict=None)
    task.work().report().end("rejected")
    assert get_rows_by_name(cache)["bad"].needs_attention


@pytest.mark.parametrize("altered", ["nothing", "packet", "verdict"])
def test_signature_status_identifies_the_altered_record(store, altered):
    task = TaskBuilder(store, "sealed").work().report()
    delivery.notify_coordinator(store, task.id, "A notice.")
    task.end()
    if altered == "packet":
        store.update(task.message, payload=task.message.payload | {"summary": "Forged."})
    elif altered == "verdict":
        store.update(store.find_last(Verdict), approved=True)
        store.update(store.get(Task, task.id), approved_at=get_timestamp())
    records, problems = audit.list_audited_records(store, [task.id])
    packet, verdict = (
        "broken" if altered == selector else "signed" for selector in ("packet", "verdict")
    )
    assert [record.signature_status for record in records] == [packet, "unsigned", verdict]
    assert bool(problems) == (altered != "nothing")


def test_usage_sampler_counts_live_descendants():
    sampler, pid = process_inspection.ProcessUsageSampler(), os.getpid()
    baseline = sampler.sample([pid])[pid]
    allocation_script = "import sys; held = b'x' * 2**26; print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", allocation_script], **pipes) as child:
        child.stdout.readline()
        loads = sampler.sample([pid])
    assert loads[pid].process_count == baseline.process_count + 1
    assert loads[pid].memory_bytes > baseline.memory_bytes + 2**25
    assert loads[pid].cpu_percent > 0
    assert sampler.sample([child.pid]) == {}
