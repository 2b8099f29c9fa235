"""Batches on a real Dask cluster, pinned to loopback."""

import json
import socket
import subprocess

import pytest
import trio
from msgspec.structs import replace

from support import BIN_DIRECTORY, is_running, wait_until
from support.batches import (
    FIX_EVEN_TASKS_SCRIPT,
    FIX_SCRIPT,
    REPORT_USAGE_SCRIPT,
    make_multi_task_package,
    make_shell_candidate,
    run_test_batch,
    strip_report_spend,
)
from support.cluster import start_dask_cluster
from support.evals import EPISODE_OPTIONS, get_refusal_code
from travis.mailbox.records import Budget, BudgetUsage
from travis.traaviis.batches.spec import Candidate
from travis.traaviis.tasks import open_package
from travis.workers.batches.episode_runner import PreparedAgent, run_candidate_episode
from travis.workers.batches.executors import dask_client, dask_worker
from travis.workers.transport import client

pytest.importorskip("distributed")


def test_cluster_matches_local_results_after_worker_loss_and_shares_a_budget(tmp_path, monkeypatch):
    package, output_directory, start_log = (
        make_multi_task_package(tmp_path / "e", 3),
        tmp_path / "out",
        tmp_path / "starts",
    )
    # The machine with the killed key hangs in its first episode, and is killed there.
    hang_script = f'[ "$MY_KEY" != killed ] || {{ echo $$ > {tmp_path}/pid; sleep 200; }}'
    (tmp_path / "agent.sh").write_text(
        f'echo "$MY_KEY $0" >> {start_log}; {hang_script}; {FIX_EVEN_TASKS_SCRIPT}\n'
    )
    argv = ("sh", str(tmp_path / "agent.sh"))
    monkeypatch.setenv("MY_KEY", "local")
    agent = Candidate(candidate_key="agent", argv=argv, env=("MY_KEY",))
    local_result = run_test_batch(package, tmp_path / "alone", agent, kind="eval")
    start_log.unlink()
    with start_dask_cluster(tmp_path / "dask") as cluster:
        machines = cluster.add_machines(
            machine0={"MY_KEY": "killed"}, machine1={"MY_KEY": "remote"}
        )
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "dask/guard"))
        options = [
            "--no-sandbox",
            "--env=MY_KEY",
            "--output",
            output_directory,
            "--scheduler",
            cluster.address,
        ]
        with subprocess.Popen(
            [BIN_DIRECTORY / "trvs", "eval", package, *options, "--", *argv]
        ) as child:
            try:
                pid = wait_until(lambda: (f := tmp_path / "pid").exists() and f.read_text(), 120)
                machines["machine0"].kill()
                machines["machine0"].wait()
                assert child.wait(200) == 0
            finally:
                child.kill()
        wait_until(lambda: not is_running(pid))

        # After a cheap first episode, two machines run one each. Neither alone uses what is left.
        cluster.add_machines(machine2={})
        expensive_script = f"{REPORT_USAGE_SCRIPT}; {REPORT_USAGE_SCRIPT}; sleep 200"
        script = f"{REPORT_USAGE_SCRIPT}; mkdir {tmp_path}/1 || {{ {expensive_script}; }}"
        statistics = run_test_batch(
            package,
            tmp_path / "budgeted",
            make_shell_candidate("a", script),
            scheduler=cluster.address,
            budget=Budget(usd=1.6),
        ).statistics
        assert (statistics.spend.usd, statistics.get_candidate("a").not_run) == (1.75, 2)
    report = json.loads((output_directory / "evaluation.json").read_bytes())
    assert strip_report_spend(report) == strip_report_spend(local_result.report)
    start_records = sorted(line.split() for line in start_log.read_text().splitlines())
    assert [key for key, _ in start_records] == ["killed", *["remote"] * 3]
    assert all("/dask/machine" in script for _, script in start_records)
    assert len(list((tmp_path / "dask/machine1").rglob("trvs-shelf/snap/*"))) == 1


def test_remote_result_is_recomputed_from_evidence(tmp_path):
    task, other_task = open_package(make_multi_task_package(tmp_path / "e", 2)).tasks.values()
    wrong_agent = PreparedAgent("wrong", ["sh", "-c", "echo 5 > limit.cfg"], EPISODE_OPTIONS)
    outcome = trio.run(run_candidate_episode, task, [wrong_agent])
    inflated_outcome = replace(outcome, result=replace(outcome.result, reward=1.0, solved=True))
    assert dask_client.verify_remote_outcome(inflated_outcome, task) == outcome
    for invalid_outcome, verified_task in [
        (replace(inflated_outcome, archive=None), task),
        (replace(inflated_outcome, archive=outcome.archive[:300]), task),
        (outcome, other_task),
    ]:
        result = dask_client.verify_remote_outcome(invalid_outcome, verified_task).result
        assert (result.status, result.blame, result.reward) == ("error", "machine", None)


def test_unreachable_scheduler_stops_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "CONNECT_TIMEOUT_SECONDS", 0.2)
    package = make_multi_task_package(tmp_path / "e", 1)
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        code = get_refusal_code(
            lambda: run_test_batch(
                package, tmp_path / "o", make_shell_candidate("a", FIX_SCRIPT), scheduler=address
            )
        )
    assert code == "CLUSTER_UNREACHABLE"


def test_episode_that_is_cut_off_keeps_to_its_share_of_the_budget(monkeypatch):
    batch_usage = dask_worker.BatchUsage(BudgetUsage(tokens=200), running_count=4)
    meter = dask_worker.EpisodeMeter(Budget(tokens=1000), batch_usage)
    assert not meter.update_and_check_budget(BudgetUsage(tokens=800))
    monkeypatch.setattr(dask_worker, "_MAX_UPDATE_AGE_SECONDS", -1)
    assert not meter.update_and_check_budget(BudgetUsage(tokens=200))
    assert meter.update_and_check_budget(BudgetUsage(tokens=201))
