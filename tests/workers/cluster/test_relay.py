"""Runs on a real Dask cluster on loopback. `scripts/cluster_chaos.py` adds a network partition."""

import json
import os
import random
import re
import threading
from contextlib import closing

import pytest

from support import commit_files, is_running, make_repo, run_git, wait_until, write_files
from support.cluster import start_dask_cluster
from support.handoffs import REPORT_CALL, run_travis, run_travis_json, start_test_run
from support.processes import list_test_processes
from travis.mailbox.records import Budget, Message, Task, Worker
from travis.mailbox.store import Store
from travis.ui.demo.mock_model_server import (
    MockToolCall,
    reply_by_topic,
    reply_in_order,
    serve_mock_model,
)
from travis.workers import api
from travis.workers.operations import control
from travis.workers.tasks.activity_log import ActivityReader

pytest.importorskip("distributed")

REPOSITORY_BYTES = 2**19


class BlockedStep:
    """A step of the model that waits until the test releases it."""

    def __init__(self, step):
        self.step, self.reached_event, self.release_event = (
            step,
            threading.Event(),
            threading.Event(),
        )

    def __call__(self, handler):
        self.reached_event.set()
        self.release_event.wait(120)
        return self.step


def write_call(name):
    return MockToolCall("write", path=f"{name}.txt", content=f"{name}\n")


def make_task(name, **fields):
    return {
        "name": name,
        "prompt": f"Make {name}.",
        "checks": [f"grep -q {name} {name}.txt"],
    } | fields


def read_activity(store, task):
    return "\n".join(entry.text for entry in ActivityReader(store, task.id).read_new_entries())


def list_transfer_sizes(store, task):
    sizes = re.findall(r"Sending ([\d,]+) bytes", read_activity(store, task))
    return [int(size.replace(",", "")) for size in sizes]


def kill_conductor(home):
    (conductor,) = [p for p in list_test_processes(home) if p.name() == "travis-conduct"]
    conductor.kill()
    wait_until(lambda: not is_running(conductor.pid))


def find_replica_packet(machine_home, worker):
    directory = machine_home / ".travis234/agent/cluster"
    with closing(Store(directory, f"{worker.id}.sqlite3")) as replica:
        return replica.find_last(Message, kind="handoff")


def test_plan_lands_after_losing_a_machine_and_the_coordinator(tmp_path, home, shared_fork_server):
    repo = make_repo(
        tmp_path / "my project", {"data.bin": random.Random(1).randbytes(REPOSITORY_BYTES)}
    )
    (effects_directory := tmp_path / "effects").mkdir()
    settings = {"orchestration": {"writable": [str(effects_directory)]}}
    write_files(
        repo, {".travis234/settings.json": json.dumps(settings), ".git/info/exclude": ".travis234"}
    )
    hook_path = repo / ".git/hooks/commit-msg"
    write_files(repo, {hook_path: 'printf "\\nHooked: yes\\n" >> "$1"'})
    hook_path.chmod(0o700)
    effect_call = MockToolCall(
        "bash", command=f"echo started >> {effects_directory}/log; sleep 200"
    )
    late_report, cancelled_step = BlockedStep(REPORT_CALL), BlockedStep(REPORT_CALL)

    def fail_without_credit(handler):
        if handler.body["model"] == "spare":
            return cancelled_step
        return handler.send_body(b'{"error": {"type": "insufficient_quota"}}', 429)

    script = reply_by_topic(
        {
            # A prompt quotes earlier commits, so the latest task comes first.
            "Make third": reply_in_order(write_call("third"), fail_without_credit),
            "Make second": reply_in_order(write_call("second"), REPORT_CALL),
            "Make first": reply_in_order(
                write_call("first"),
                effect_call,
                MockToolCall("ask", question="Which colour?"),
                late_report,
                write_call("steered"),
                REPORT_CALL,
            ),
        }
    )
    with serve_mock_model(script) as model, start_dask_cluster(tmp_path / "dask") as cluster:
        # The coordinator has no model, and neither has `keyless`.
        keys = {
            "TRAVIS234_WORKER_LLM_BASE_URL": model.url,
            "TRAVIS234_WORKER_LLM_MODEL": "scripted",
        }
        options = {"scheduler": cluster.address, "approve": True}
        unfit_machines = cluster.add_machines(keyless={}, outdated={"FAKE_TRAVIS_VERSION": "0.0.1"})
        tasks = [make_task("first"), make_task("second", after=["first"])]
        store, run = start_test_run(repo, *tasks, budget=Budget(tokens=10**6), **options)
        first, second = store.find(Task, run_id=run.id)
        view = api.wait_for_run(store, run.id, 100).tasks[0]
        assert view.verdict == "failed"
        assert "outdated has Travis 0.0.1" in view.reason and "keyless: " in view.reason
        unfit_machines["outdated"].kill()

        alpha = cluster.add_machines(alpha=keys)["alpha"]
        control.resume_and_retry(store, run, Budget())
        wait_until((effects_directory / "log").exists)
        assert "+first" in run_travis(repo, "diff", "first").stdout
        unfit_machines["keyless"].kill()
        cluster.add_machines(beta=keys)
        alpha.kill()
        wait_until(lambda: not cluster.list_processes("alpha"))

        view = api.wait_for_run(store, run.id, 100).tasks[0]
        assert (view.question.text, view.machine) == ("Which colour?", "beta")
        resumed_conversation = json.dumps(model.requests[-1]["messages"])
        assert "last checkpoint" in resumed_conversation and "unknown" in resumed_conversation
        control.reply_to_task(store, first.id, "Blue.")
        assert late_report.reached_event.wait(60)
        assert "Blue." in json.dumps(model.requests[-1])

        kill_conductor(home)
        late_report.release_event.set()
        worker = store.find_last(Worker, task_id=first.id)
        packet = wait_until(lambda: find_replica_packet(cluster.directory / "beta", worker))
        assert not store.find(Message, id=packet.id)
        # The user's store still shows a working task, so this is steering that comes too late.
        assert control.reply_to_task(store, first.id, "Add steered.txt.") == "steered"
        views = api.wait_for_run(store, run.id, 100).tasks
        assert [(v.verdict, v.machine, v.check_machine) for v in views] == [
            ("verified", "beta", "beta")
        ] * 2
        assert store.get(Message, packet.id) == packet
        assert all(view.usage.tokens for view in views)
        assert read_activity(store, second).count("write second.txt") == 1
        audit = run_travis_json(repo, "audit")
        assert (audit["problems"], audit["machines"]["second"]) == ([], "beta")
        landing = run_travis(repo, "land")
        assert (landing.returncode, "They ran on beta." in landing.stderr) == (0, True)
        assert "Hooked: yes" in run_git(repo, "log")
        assert {"first.txt", "second.txt", "steered.txt"} <= set(os.listdir(repo))
        assert (effects_directory / "log").read_text() == "started\n"

        commit_files(repo, {"README": "A new commit.\n"})
        _, next_run = start_test_run(repo, make_task("third"), fallback=["spare"], **options)
        third = store.find_last(Task, run_id=next_run.id)
        assert cancelled_step.reached_event.wait(60)
        assert [c.end_reason is not None for c in store.get(Task, third.id).contributions] == [True]
        control.cancel_tasks(store, [third.id])
        assert api.wait_for_run(store, next_run.id, 100).tasks[0].verdict == "cancelled"
        cancelled_step.release_event.set()
        assert list_transfer_sizes(store, first)[-1] > REPOSITORY_BYTES
        assert 0 < sum(list_transfer_sizes(store, third)) < REPOSITORY_BYTES / 100
        beta_home = cluster.directory / "beta"
        wait_until(lambda: len(cluster.list_processes("beta")) == 1)  # the Dask worker
        assert not list(beta_home.rglob("*.sqlite3")) and not list(beta_home.rglob("third.txt"))
