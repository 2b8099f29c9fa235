"""The protocol's commands, with real workers."""

import json
import os
import queue
import re
import shlex
import subprocess
import sys

import pytest

from support import (
    REPOSITORY_ROOT,
    allow_sandbox_writes,
    get_fixture_path,
    is_running,
    make_repo,
    run_git,
    wait_until,
    write_files,
)
from support.handoffs import (
    CHECK_COMMAND,
    FIX_CALL,
    REPORT_CALL,
    kill_worker,
    make_blocking_call,
    make_calc_project,
    wait_until_blocked,
)
from support.protocol import (
    PACKET_BODY,
    ProtocolSession,
    call_protocol,
    expect_protocol_error,
    make_shell_command_step,
)
from travis.errors import TravisError
from travis.mailbox import transitions
from travis.mailbox.records import Dispatch, Worker
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order
from travis.workers import api
from travis.workers.lifecycle import launcher, liveness
from travis.workers.operations import polling


@pytest.fixture
def repo(tmp_path):
    return make_calc_project(tmp_path)


def get_tool_outputs(model):
    return [
        message["content"]
        for message in model.requests[-1]["messages"]
        if message["role"] == "tool"
    ]


class TranscriptComparator:
    """Maps the recorded ids, times, commits and paths to the actual ones, and compares the rest."""

    VARIABLE_VALUE_PATTERN = re.compile(
        r"^([a-z]+_[0-9a-f]{24}|[0-9a-f]{32}|[0-9a-f]{40}|travis234-orch-.*|.*\.sock)$"
    )

    def __init__(self, home):
        self.home, self.actual_by_recorded = str(home), {}

    def translate(self, value):
        text = json.dumps(value).replace("/home/dev", self.home)
        for recorded, actual in self.actual_by_recorded.items():
            text = text.replace(recorded.replace("/home/dev", self.home), actual)
        return json.loads(text)

    def compare(self, recorded, actual, json_path="$"):
        if isinstance(recorded, dict):
            assert recorded.keys() == actual.keys(), json_path
            for key in recorded.keys() - {"nextActions"}:
                self.compare(recorded[key], actual[key], f"{json_path}.{key}")
        elif isinstance(recorded, list):
            for pair in zip(recorded, actual, strict=True):
                self.compare(*pair, json_path)
        elif isinstance(recorded, str) and self.VARIABLE_VALUE_PATTERN.match(recorded):
            assert self.actual_by_recorded.setdefault(recorded, actual) == actual, json_path
        elif json_path.endswith("At") and recorded:
            assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", actual), json_path
        elif recorded != "<text>":
            assert self.translate(recorded) == actual, json_path


def test_travis234_handoff_transcript_replays(model, tmp_path):
    guide, *lines = map(
        json.loads, get_fixture_path("travis/orchestration-handoff.jsonl").read_text().splitlines()
    )
    assert call_protocol("guide")["commands"] == guide["response"]["result"]["commands"]
    home = tmp_path.resolve()
    allow_sandbox_writes(home)
    repo = make_repo(
        write_files(home, {"model.env": ""}) / "project", {".gitignore": ".worktrees/"}
    )
    comparator, steps, worktree = (
        TranscriptComparator(home),
        queue.Queue(),
        repo / ".worktrees/greeting",
    )
    model.script = lambda exchange: steps.get(timeout=100)
    for index, line in enumerate(lines):
        if commit := (line["request"] or {}).get("commit"):
            write_files(worktree, {"greeting.txt": str(index)})
            run_git(worktree, "add", "-A")
            run_git(worktree, "commit", "-m", "greet")
            comparator.actual_by_recorded[commit] = run_git(worktree, "rev-parse", "HEAD")
        if line["request"]:
            write_files(home, {"request.json": json.dumps(comparator.translate(line["request"]))})
            (home / "request.json").chmod(0o600)
        arguments = shlex.join(comparator.translate(line["argv"]))
        script = f"cd {home}; python3 {REPOSITORY_ROOT}/scripts/orchestrate.py {arguments}"
        script += " >stdout 2>stderr; echo $? >s; mv s status"
        if line["actor"] == "worker":
            steps.put(MockToolCall("bash", command=script))
            steps.put("Sent.")
        else:
            subprocess.run(
                script,
                shell=True,
                env=os.environ | {"TRAVIS234_ORCHESTRATION_PYTHON": sys.executable},
            )
        wait_until((home / "status").exists)
        assert int((home / "status").read_text()) == line["exitCode"], (home / "stderr").read_text()
        comparator.compare(
            line["response"], json.loads((home / line["stream"]).read_text()), line["argv"][0]
        )
        assert not (home / "request.json").exists()
        (home / "status").unlink()
    assert "Use French." in str(model.requests[-1])


def test_dispatch_wait_returns_the_packet_instead_of_an_earlier_question(model, repo):
    model.script = reply_in_order(MockToolCall("ask", question="Plus?"), FIX_CALL, REPORT_CALL)
    session = ProtocolSession(repo)
    dispatch, question = session.dispatch(prompt="Mind the @property."), session.receive_message()
    assert not call_protocol("dispatch-wait", dispatch=dispatch)["terminal"]
    call_protocol("message-reply", {"prompt": "Yes."}, message=question["messageId"])
    assert call_protocol("dispatch-wait", dispatch=dispatch, wait=60)["packet"]["changedFiles"] == [
        "calc.py"
    ]
    assert call_protocol("dispatch-show", dispatch=dispatch)["message"]["kind"] == "handoff"
    assert "Mind the @property." in model.requests[0]["messages"][1]["content"]


def test_worker_inherits_the_umask_and_can_create_symlinks(model, repo):
    model.script = reply_in_order(
        MockToolCall("bash", command="umask; ln -s /usr link; git status -s"), "Bye."
    )
    session = ProtocolSession(repo)
    session.dispatch()
    session.receive_message()
    assert get_tool_outputs(model) == [subprocess.getoutput("bash -c umask") + "\n?? link\n"]
    assert call_protocol("run-list")["runs"]


def test_turn_without_a_report_gets_an_inferred_failure(model, repo):
    session = ProtocolSession(repo)
    session.dispatch()
    message = session.receive_message()
    assert (message["kind"], message["inferred"], session.get_worker_status()) == (
        "failure",
        True,
        "idle",
    )


def test_packet_is_held_until_the_turn_ends_or_the_worker_dies(model, repo, tmp_path):
    model.script = reply_in_order(
        make_shell_command_step("worker-complete", PACKET_BODY), make_blocking_call(tmp_path / "go")
    )
    session = ProtocolSession(repo)
    dispatch = session.dispatch()
    (shell,) = wait_until_blocked(tmp_path / "go")
    assert call_protocol("message-check", run=session.run)["messages"] == []
    kill_worker(api.open_store())
    assert call_protocol("dispatch-wait", dispatch=dispatch, wait=60)["packet"] == PACKET_BODY
    assert (session.get_worker_status(), is_running(shell)) == ("lost", False)


def test_lost_worker_finishes_after_worker_resume(model, repo, tmp_path):
    model.script = reply_in_order([FIX_CALL, make_blocking_call(tmp_path / "go")], REPORT_CALL)
    session = ProtocolSession(repo)
    dispatch = session.dispatch()
    wait_until_blocked(tmp_path / "go")
    kill_worker(store := api.open_store())
    wait_until(lambda: not liveness.is_lock_held(store, session.worker))
    (observation,) = call_protocol("recover", run=session.run)["workers"]
    assert (observation["previousStatus"], observation["recovery"]) == ("busy", "lost")
    assert "died" in session.receive_message()["payload"]["text"]
    resumed = call_protocol("worker-resume", worker=session.worker)
    assert resumed["worker"]["travisSessionId"] == session.started_worker["travisSessionId"]
    assert (
        call_protocol("dispatch-wait", dispatch=dispatch, wait=60)["packet"]["outcome"]
        == "succeeded"
    )


def test_repeating_an_interrupted_worker_start_completes_it(model, repo, monkeypatch):
    def raise_interrupt(store, worker):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(launcher, "launch_process", raise_interrupt)
        ProtocolSession(repo)
    interrupted_worker = api.open_store().find_last(Worker)
    body = {
        "repository": str(repo),
        "workspaceMode": "worktree",
        "worktreeName": "w",
        "branch": "w",
        "base": "main",
    }
    repeated = call_protocol("worker-start", body, "start", task=interrupted_worker.task_id)
    assert (repeated["effect"], repeated["worker"]["workerId"], repeated["worker"]["status"]) == (
        "reused",
        interrupted_worker.id,
        "ready",
    )


def test_retained_worker_accepts_corrections_and_new_tasks(model, repo):
    model.script = reply_in_order(REPORT_CALL, FIX_CALL, REPORT_CALL)
    session = ProtocolSession(repo, {"mode": "full_handoff"})
    session.dispatch()
    packet = session.receive_message()
    assert session.get_worker_status() == "retained"
    session.dispatch(parentMessageId=packet["messageId"])
    assert session.receive_message()["payload"]["changedFiles"] == ["calc.py"]
    second = session.dispatch(session.create_task())
    assert session.receive_message()["payload"]["changedFiles"] == []
    assert expect_protocol_error("dispatch-cancel", dispatch=second).code == "terminal_conflict"
    assert session.get_worker_status() == "retained"


def test_cancel_stops_the_worker_but_abandon_allows_a_late_report(model, repo, tmp_path):
    model.script = reply_in_order(make_blocking_call(tmp_path / "go"), REPORT_CALL)
    sessions = [ProtocolSession(repo, name=name) for name in "ab"]
    cancelled, abandoned = (session.dispatch() for session in sessions)
    wait_until_blocked(tmp_path / "go", 2)
    assert (
        expect_protocol_error(
            "worker-start", sessions[0].body | {"branch": "c"}, task=sessions[0].task
        ).code
        == "worker_limit"
    )
    assert (
        expect_protocol_error("worker-release", worker=sessions[0].worker).code == "worker_not_idle"
    )
    assert call_protocol("dispatch-cancel", dispatch=cancelled)["worker"]["status"] == "stopped"
    assert call_protocol("dispatch-cancel", dispatch=cancelled)["effect"] == "reused"
    assert call_protocol("dispatch-abandon", dispatch=abandoned)["worker"]["retained"]
    (tmp_path / "go").touch()
    assert sessions[1].receive_message()["stale"]
    assert call_protocol("task-show", task=sessions[1].task)["task"]["status"] == "abandoned"


def test_packet_that_contradicts_git_is_rejected_and_escalated(model, repo):
    model.script = reply_in_order(
        make_shell_command_step("worker-complete", PACKET_BODY | {"commit": "1" * 40}),
        FIX_CALL,
        make_shell_command_step("worker-complete", PACKET_BODY),
        MockToolCall("bash", command="touch stray; git add -A; git commit -qm work"),
        make_shell_command_step("worker-complete", PACKET_BODY | {"commit": "@HEAD"}),
        MockToolCall("bash", command="git rm -q stray; git commit -qm undo"),
        *[make_shell_command_step("worker-complete", PACKET_BODY | {"commit": "@HEAD"})] * 2,
        "Sent.",
    )
    session = ProtocolSession(repo)
    assert call_protocol("dispatch-wait", dispatch=session.dispatch(), wait=60)["packet"]["commit"]
    codes = re.findall(r'"(?:code|effect)":"(\w+)"', "".join(get_tool_outputs(model)))
    assert codes == ["invalid_commit", "commit_policy", "ownership_violation", "created", "reused"]
    notice_texts = [
        message["payload"].get("text")
        for message in call_protocol("message-check", run=session.run)["messages"]
    ]
    assert "does not own stray" in notice_texts[2]


def test_report_without_the_current_capability_is_rejected(model, repo, tmp_path, monkeypatch):
    print_capability = MockToolCall(
        "bash", command=f"echo $TRAVIS234_ORCHESTRATION_CAPABILITY | tee {tmp_path}/cap"
    )
    model.script = reply_in_order(print_capability, make_blocking_call(tmp_path / "go"))
    session = ProtocolSession(repo)
    dispatch = session.dispatch()
    wait_until_blocked(tmp_path / "go")
    assert get_tool_outputs(model) == ["[redacted]\n"]
    assert (
        expect_protocol_error("worker-complete", PACKET_BODY, dispatch=dispatch).code
        == "capability_rejected"
    )
    assert "was rejected" in session.receive_message()["payload"]["text"]
    capability = (tmp_path / "cap").read_text().strip()
    assert (
        expect_protocol_error("run-create", {"objective": capability}).code == "secret_like_input"
    )
    kill_worker(api.open_store())
    session.receive_message()
    call_protocol("worker-resume", worker=session.worker)
    wait_until_blocked(tmp_path / "go", 2)
    monkeypatch.setenv("TRAVIS234_ORCHESTRATION_CAPABILITY", capability)
    assert (
        expect_protocol_error("worker-complete", PACKET_BODY, dispatch=dispatch).code
        == "capability_rejected"
    )
    assert transitions.find_packet(api.open_store(), dispatch) is None


def test_dependent_task_waits_for_the_verdict_of_its_dependency(model, repo):
    model.script = reply_in_order(
        MockToolCall("write", path="calc.py", content="no"), REPORT_CALL, FIX_CALL, REPORT_CALL
    )
    session = ProtocolSession(repo, {"checks": [CHECK_COMMAND]})
    dependent_task = session.create_task(dependencies=[session.task])
    with pytest.raises(TravisError, match=session.task) as error_info:
        session.dispatch(dependent_task)
    assert error_info.value.code == "dependency_unmet"
    session.dispatch()
    messages = [session.receive_message() for _ in range(3)]
    assert [message["kind"] for message in messages] == ["handoff", "handoff", "verdict"]
    assert call_protocol("task-show", task=session.task)["task"]["verdict"] == "verified"
    assert session.dispatch(dependent_task)


def test_worker_in_the_users_checkout_preserves_the_index_and_branch(model, repo):
    write_files(repo, {"staged": "", "test_calc.py": "edited by the user"})
    run_git(repo, "add", "staged")
    model.script = reply_in_order(FIX_CALL, "Done.")
    session = ProtocolSession(repo, worker={"workspaceMode": "current"})
    assert (session.started_worker["dirty"], session.started_worker["branch"]) == (True, "main")
    session.dispatch()
    assert session.receive_message()["payload"]["changedFiles"] == ["calc.py"]
    assert run_git(repo, "rev-list", "--count", "HEAD") == "1"
    assert run_git(repo, "diff", "--cached", "--name-only") == "staged"


def test_repeated_handoff_reuses_its_run(model, repo):
    model.script = reply_in_order(FIX_CALL, REPORT_CALL)
    body = {"repository": str(repo), "objective": "Fix add.", "checks": [CHECK_COMMAND]}
    first, repeated = (call_protocol("handoff", body, "same", wait=60) for _ in range(2))
    assert (first["task"]["verdict"], repeated["effect"], repeated["runId"]) == (
        "verified",
        "reused",
        first["runId"],
    )
    assert len(api.open_store().find(Dispatch)) == 1


def test_answer_posted_before_the_asking_turn_ends_is_delivered(model, repo, tmp_path):
    question = {"kind": "question", "payload": {"text": "Plus?"}, "parentMessageId": None}
    asking_steps = [
        make_shell_command_step("message-send", question),
        make_blocking_call(tmp_path / "go"),
    ]
    model.script = reply_in_order(*asking_steps, FIX_CALL, REPORT_CALL)
    session = ProtocolSession(repo)
    dispatch = session.dispatch()
    wait_until_blocked(tmp_path / "go")
    assert api.reply_to_task(api.open_store(), session.task, "Yes.") == "answered"
    (tmp_path / "go").touch()
    assert (
        call_protocol("dispatch-wait", dispatch=dispatch, wait=60)["packet"]["summary"] == "Done."
    )


def test_report_posted_before_dispatch_start_returns_is_kept(model, repo, monkeypatch):
    model.script = reply_in_order(FIX_CALL, REPORT_CALL)
    session, original_wait_until = ProtocolSession(repo), polling.wait_until

    def wait_until_after_report(store, *args):
        wait_until(lambda: store.find_last(Dispatch).status == "succeeded")
        return original_wait_until(store, *args)

    monkeypatch.setattr("travis.workers.operations.polling.wait_until", wait_until_after_report)
    dispatch = session.dispatch(key="once")
    assert session.dispatch(key="once") == dispatch
    assert call_protocol("dispatch-show", dispatch=dispatch)["dispatch"]["status"] == "succeeded"
    assert session.receive_message()["kind"] == "handoff"
