import os
import signal
import time

import psutil
import pytest
import trio
import trio.testing

from support import save_settings, wait_until
from support.handoffs import (
    FIX_CALL,
    REPORT_CALL,
    make_blocking_call,
    make_calc_project,
    start_test_run,
    wait_for_task_views,
    wait_until_blocked,
)
from support.record_builders import TaskBuilder, add_run
from travis.errors import TravisError
from travis.mailbox import store as store_module
from travis.mailbox.records import Budget, BudgetUsage, LimitReached, Task, Worker
from travis.mailbox.store import Store
from travis.ui.demo.mock_model_server import reply_in_order
from travis.workers.runners.budget_tracker import BudgetTracker


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "BUSY_TIMEOUT_SECONDS", 0.01)
    return Store(tmp_path)


def make_tracker(store, run=None, **limits):
    return BudgetTracker(store, TaskBuilder(store, "task", run, budget=Budget(**limits)).id)


async def test_reaching_a_limit_cancels_the_turn_without_the_store(store):
    tracker = make_tracker(store, tokens=100)
    store.close()
    scope = tracker.open_turn_scope()
    tracker.charge_usage(BudgetUsage(tokens=99))
    assert not scope.cancel_called
    tracker.charge_usage(BudgetUsage(tokens=1))
    assert (scope.cancel_called, tracker.limit_reached) == (
        True,
        LimitReached("task", "tokens", 100),
    )


async def test_usage_is_written_exactly_once_after_a_failed_flush(store):
    tracker = make_tracker(store)
    tracker.charge_usage(BudgetUsage(tokens=7))
    with Store(store.directory).write_transaction(), pytest.raises(TravisError):
        tracker.flush()
    tracker.charge_usage(BudgetUsage(tokens=3))
    assert tracker.get_accounts()[0].usage.tokens == 10
    tracker.flush()
    tracker.flush()
    assert store.find_last(Task).spend.tokens == tracker.get_accounts()[0].usage.tokens == 10


async def test_usage_of_another_task_counts_against_the_run_budget(store):
    run = add_run(store, budget=Budget(tokens=100))
    first, second = make_tracker(store, run), make_tracker(store, run)
    for tracker in (first, second):
        tracker.charge_usage(BudgetUsage(tokens=50))
    await first.synchronize()
    assert not first.is_turn_cancelled
    await second.synchronize()
    await first.synchronize()
    assert first.limit_reached == second.limit_reached == LimitReached("run", "tokens", 100)


async def test_time_limit_excludes_the_time_that_the_clock_is_paused(store, autojump_clock):
    tracker = make_tracker(store, seconds=10)
    with tracker.open_turn_scope():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(tracker.count_working_time)
            with tracker.pause_clock():
                await trio.sleep(100.1)
    assert tracker.limit_reached == LimitReached("task", "seconds", 10)
    assert trio.current_time() == pytest.approx(110, abs=0.5)


async def test_suspension_of_an_hour_costs_at_most_one_second(store, mock_clock):
    tracker = make_tracker(store, seconds=10)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(tracker.count_working_time)
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(3600)
        await trio.testing.wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
    assert not tracker.is_turn_cancelled
    assert 0 < tracker.get_accounts()[0].usage.seconds <= 1


def test_worker_stopped_by_sigstop_is_not_charged_for_that_time(model, tmp_path):
    stopped_seconds = 4
    save_settings(orchestration={"host": "process"})  # tmux sends SIGCONT to a stopped pane
    model.script = reply_in_order([FIX_CALL, make_blocking_call(tmp_path / "go")], REPORT_CALL)
    store, run = start_test_run(make_calc_project(tmp_path))
    start_time = time.monotonic()
    wait_until_blocked(tmp_path / "go")
    pid = store.find_last(Worker).pid
    os.kill(pid, signal.SIGSTOP)
    time.sleep(stopped_seconds)
    assert psutil.Process(pid).status() == psutil.STATUS_STOPPED
    os.kill(pid, signal.SIGCONT)
    (tmp_path / "go").touch()
    wait_until(lambda: not store.find_last(Worker).in_turn)
    running_seconds = time.monotonic() - start_time - stopped_seconds
    (task,) = wait_for_task_views(store, run)
    assert task.verdict == "verified"
    assert 0 < task.usage.seconds <= running_seconds + 1
