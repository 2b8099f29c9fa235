"""The agent's `handoff` and `workers` tools, through the installed command."""

import json
import subprocess

import pytest

from support import BIN_DIRECTORY, run_git
from support.handoffs import (
    CHECK_COMMAND,
    FIX_CALL,
    REPORT_CALL,
    make_blocking_call,
    make_calc_project,
    run_travis,
    wait_for_task_views,
    wait_until_blocked,
)
from travis.mailbox import delivery
from travis.mailbox.records import Run, Task, Worker
from travis.ui.demo.mock_model_server import MockToolCall, reply_by_topic, reply_in_order
from travis.workers import api

REQUEST = "Start another Travis in a new worktree, have it fix add, and bring back the evidence."


@pytest.fixture
def repo(tmp_path):
    return make_calc_project(tmp_path)


def route_by_role(coordinator, worker):
    return reply_by_topic({"JOB": worker, "": coordinator})


def list_notifications(model):
    last_request = [r for r in model.requests if "JOB" not in r["messages"][1]["content"]][-1]
    return [
        m["content"] for m in last_request["messages"] if str(m["content"]).startswith("[Handoff")
    ]


def test_a_supervised_handoff_with_a_question_a_correction_and_a_restart(model, repo, tmp_path):
    def select_coordinator_step(exchange):
        last_message = str(exchange.body["messages"][-1]["content"])
        if last_message == REQUEST:
            return MockToolCall("handoff", task="JOB: fix add.", checks=[CHECK_COMMAND])
        if "Which sign?" in last_message:
            return MockToolCall("workers", action="reply", text="Plus.")
        if "First version" in last_message:
            return MockToolCall("workers", action="correct", text="Add a note too.")
        if "With the note" in last_message:
            return MockToolCall("workers", action="release")
        return "Evidence is in." if "is released" in last_message else "Waiting."

    worker = reply_in_order(
        make_blocking_call(tmp_path / "go"),
        MockToolCall("ask", question="Which sign?"),
        [FIX_CALL, MockToolCall("report", summary="First version.")],
        [
            MockToolCall("write", path="NOTE", content=""),
            MockToolCall("report", summary="With the note."),
        ],
    )
    model.script = route_by_role(select_coordinator_step, worker)
    with subprocess.Popen(
        [BIN_DIRECTORY / "travis234", REQUEST], cwd=repo, stdin=subprocess.DEVNULL
    ) as first:
        wait_until_blocked(tmp_path / "go")
        first.kill()
    (tmp_path / "go").touch()
    store = api.open_store()
    run = store.find_last(Run)
    assert wait_for_task_views(store, run)[0].question  # asked while no coordinator was running
    process_result = run_travis(repo, "--continue", "Any news?")
    assert (process_result.returncode, process_result.stdout) == (0, "Evidence is in.\n")
    assert [text.split("\n")[1][:20] for text in list_notifications(model)] == [
        "The worker asks: Whi",
        *["Verdict: verified. E"] * 2,
    ]
    (task,) = wait_for_task_views(store, run)
    assert run_git(repo, "diff", "--name-only", "main", task.branch).split() == ["NOTE", "calc.py"]
    assert (
        task.prompt_count,
        task.worker_status,
        delivery.list_unread_messages(store, run.id),
    ) == (
        3,
        "stopped",
        [],
    )


def test_full_handoff_outlives_the_agent(model, repo, tmp_path):
    coordinator = reply_in_order(
        MockToolCall("handoff", task="JOB: fix add.", checks=[CHECK_COMMAND], full=True),
        "It is theirs now.",
        MockToolCall("workers", action="status"),
        lambda exchange: exchange.body["messages"][-1]["content"],
    )
    model.script = route_by_role(
        coordinator, reply_in_order(make_blocking_call(tmp_path / "go"), FIX_CALL, REPORT_CALL)
    )
    assert run_travis(repo, REQUEST).stdout == "It is theirs now.\n"
    (tmp_path / "go").touch()
    store = api.open_store()
    assert wait_for_task_views(store, store.find_last(Run))[0].verdict == "verified"
    assert ": verified, on travis234/" in run_travis(repo, "--continue", "And?").stdout
    assert list_notifications(model) == []


def test_worker_can_be_retained_after_wait(model, repo):
    coordinator = reply_in_order(
        MockToolCall("handoff", task="JOB: inspect the parser.", owns=[]),
        MockToolCall("workers", action="wait"),
        MockToolCall("workers", action="retain"),
        "Kept.",
    )
    report_call = MockToolCall("report", summary="It subtracts.", evidence=["calc.py:2"])
    model.script = route_by_role(coordinator, report_call)
    frames = list(map(json.loads, run_travis(repo, "--mode", "json", REQUEST).stdout.splitlines()))
    (text,) = list_notifications(model)
    assert all(
        fragment in text for fragment in ("unchecked", "(unverified): It subtracts.", "calc.py:2")
    )
    assert (frames[-1]["text"], api.open_store().find_last(Worker).status) == ("Kept.", "retained")


def test_task_list_is_restored_after_compaction(model, repo):
    def select_coordinator_step(exchange):
        if "tools" not in exchange.body:
            return "A summary that forgets the handoff."
        first = exchange.body["messages"][-1]["content"] == REQUEST
        return MockToolCall("handoff", task="JOB: fix add.") if first else "Noted. " * 2000

    model.script = lambda e: (
        MockToolCall("ask", question="Which sign?")
        if "report" in str(e.body.get("tools"))
        else select_coordinator_step
    )
    run_travis(repo, REQUEST)
    calls = [("compact", {"deep": True}), ("prompt", {"text": "Where were we?"})]
    for method, params in calls:
        line = json.dumps({"id": 1, "method": method, "params": params})
        assert (
            '"error":{'
            not in run_travis(repo, "--continue", "--mode", "rpc", stdin=line + "\n").stdout
        )
    context = json.dumps(model.requests[-1]["messages"])
    assert (REQUEST in context, "It asks: Which sign?" in context) == (False, True)


def test_a_model_cannot_raise_the_worker_limit_past_three(model, repo):
    model.script = reply_in_order(MockToolCall("handoff", task="JOB", max_workers=4), "Refused.")
    run_travis(repo, REQUEST)
    assert "<= 3" in model.requests[-1]["messages"][-1]["content"]
    assert api.open_store().find(Task) == []
