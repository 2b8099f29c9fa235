"""When a worker may pass a barrier."""

from types import SimpleNamespace

import pytest

from support import make_repo
from support.replicas import MACHINE, open_remote_worker
from travis.mailbox.records import Budget, BudgetUsage
from travis.workers.cluster import report_writer, slots, worker_host
from travis.workers.cluster.messages import Acknowledge
from travis.workers.paths import get_barrier_directory
from travis.workers.tasks import budgets


@pytest.fixture
def remote(tmp_path):
    """One of four workers that share 1,000 tokens. It waits at a barrier."""
    repo = make_repo(tmp_path / "project", {"file": ""})
    with (
        open_remote_worker(repo, task_count=4, budget=Budget(tokens=1000)) as state,
        slots.register_slot(state.task.run_id, state.worker.slot) as state.slot,
    ):
        state.is_member = True
        dask_task = SimpleNamespace(machine=MACHINE, is_cluster_member=lambda: state.is_member)
        state.host = worker_host.WorkerHost(state.replica, state.slot, dask_task, state.command)
        state.barrier = get_barrier_directory(state.replica, state.worker.id) / "barrier"
        state.barrier.parent.mkdir()
        state.barrier.touch()
        yield state


def test_barrier_opens_when_the_report_after_it_is_acknowledged(remote):
    for _ in range(2):
        remote.host.relay_once()
    assert (remote.slot.get_status().report.sequence, remote.barrier.exists()) == (1, True)
    (later_barrier := remote.barrier.with_name("later")).touch()
    limits = remote.command.seed.records.limits
    for _ in range(2):
        remote.slot.receive_command(Acknowledge(slot=remote.slot.key, sequence=1, limits=limits))
        remote.host.relay_once()
    assert (remote.barrier.exists(), later_barrier.exists()) == (False, True)


@pytest.mark.parametrize(
    ("is_member", "used_tokens", "is_open"),
    [(True, 249, True), (True, 250, False), (False, 0, False)],
)
def test_without_coordinator_only_a_cluster_member_continues_within_its_share(
    remote, monkeypatch, is_member, used_tokens, is_open
):
    monkeypatch.setattr(worker_host, "COORDINATOR_TIMEOUT_SECONDS", 0)
    remote.is_member = is_member
    report_writer.charge_usage(remote.replica, remote.task.id, BudgetUsage(tokens=used_tokens))
    remote.host.relay_once()
    assert remote.barrier.exists() != is_open
    # This worker has no session, like an external agent, so the end of its share ends its turn.
    limit = budgets.check_accounts(budgets.get_accounts(remote.replica, remote.task.id))
    assert bool(limit) == (used_tokens == 250)
