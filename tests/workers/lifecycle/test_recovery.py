"""Recovery from killed processes, reboots, provider failures and a full disk."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from support import REPOSITORY_ROOT, allow_sandbox_writes, is_running, save_settings, wait_until
from support.handoffs import (
    CHECK_COMMAND,
    FIX_CALL,
    REPORT_CALL,
    get_only_task_view,
    kill_worker,
    make_blocking_call,
    make_calc_project,
    run_travis,
    run_travis_json,
    start_test_run,
    wait_for_task_views,
    wait_until_blocked,
)
from travis.actors.types.messages import INTERRUPTED_CALL_TEXT
from travis.mailbox import delivery
from travis.mailbox.records import DispatchKey, Message, Worker
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order
from travis.workers import api
from travis.workers.lifecycle import hosts, liveness
from travis.workers.lifecycle.fork_server import PROCESS_NAMES
from travis.workers.lifecycle.rpc_client import ShowTree, call_worker
from travis.workers.paths import get_conductor_lock_path, shorten_id
from travis.workers.tasks import prompts, queries


@pytest.fixture
def repo(tmp_path):
    return make_calc_project(tmp_path)


def find_conductor_process(run):
    log_path = get_conductor_lock_path(api.open_store(), run.id).with_suffix(".log")
    for process in psutil.process_iter(["name"]):
        with suppress(psutil.Error):
            if process.info["name"] == PROCESS_NAMES["conductor"] and any(
                open_file.path == str(log_path) for open_file in process.open_files()
            ):
                return process
    return None


def list_notices(store, run):
    return [
        message.payload["text"]
        for message in delivery.list_unread_messages(store, run.id)
        if message.kind == "status"
    ]


def test_killed_worker_resumes_its_session_without_repeating_a_call(model, repo, tmp_path):
    leave_index_lock = MockToolCall(
        "bash", command='touch "$(git rev-parse --git-path index.lock)"'
    )
    model.script = reply_in_order(
        [FIX_CALL, leave_index_lock], make_blocking_call(tmp_path / "go"), REPORT_CALL
    )
    store, run = start_test_run(repo)
    (shell,) = wait_until_blocked(tmp_path / "go")
    tree = call_worker(store, store.find_last(Worker).id, ShowTree())
    assert {"processes", "tools", "model", "session"} <= {
        node["id"] for node in tree[0]["children"]
    }
    killed_worker = kill_worker(store)
    (task,) = wait_for_task_views(store, run)
    assert (task.verdict, task.prompt_count) == ("verified", 1)
    assert (task.session_id, task.worktree) == (killed_worker.session_id, killed_worker.workspace)
    assert (wait_until_blocked(tmp_path / "go"), is_running(shell)) == ([shell], False)
    assert [message["content"] for message in model.requests[-1]["messages"][-2:]] == [
        INTERRUPTED_CALL_TEXT,
        prompts.RESUME_PROMPT,
    ]
    assert [key.generation for key in store.find(DispatchKey)] == [1, 2]
    assert "died" in list_notices(store, run)[0]
    assert not api.audit_run(store, run.id).problems


def test_task_fails_when_its_worker_reaches_the_restart_limit(model, repo):
    def kill_current_worker(exchange):
        kill_worker(api.open_store())

    save_settings(orchestration={"maxRestarts": 1})
    model.script = kill_current_worker
    (task,) = wait_for_task_views(*start_test_run(repo))
    assert (task.verdict, task.reason) == ("failed", "The worker died 2 times.")


def test_worker_restarts_a_killed_conductor(model, repo, tmp_path):
    model.script = reply_in_order(FIX_CALL, REPORT_CALL)
    allow_sandbox_writes(tmp_path)
    release_file = tmp_path / "release_file"
    wait_for_release = f"until [ -e {release_file} ]; do sleep 0.02; done"
    check = f"{CHECK_COMMAND} || exit; echo $$ >> {release_file}.started; {wait_for_release}"
    store, run = start_test_run(repo, {"checks": check})
    (first_check_pid,) = wait_until_blocked(release_file)
    find_conductor_process(run).kill()
    wait_until_blocked(release_file, 2)  # only the worker is polling the store
    assert not is_running(first_check_pid)
    release_file.touch()
    assert wait_for_task_views(store, run)[0].verdict == "verified"
    assert len(store.find(Message, kind="verdict")) == 1


def test_resume_continues_every_run_after_a_reboot(model, tmp_path):
    model.script = reply_in_order([FIX_CALL, make_blocking_call(tmp_path / "go")], REPORT_CALL)
    runs = [start_test_run(make_calc_project(tmp_path / name)) for name in "ab"]
    wait_until_blocked(tmp_path / "go", 2)
    store = runs[0][0]
    server = subprocess.check_output(
        ["tmux", "-S", hosts.get_tmux_socket_path(store), "display", "-p", "#{pid}"]
    )
    pids = [
        *(find_conductor_process(run).pid for _, run in runs),
        *(worker.pid for worker in store.find(Worker)),
        int(server),
    ]
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, signal_number)
    wait_until(
        lambda: not any(liveness.is_lock_held(store, worker.id) for worker in store.find(Worker))
    )
    wait_until(lambda: not any(queries.has_conductor(store, run.id) for _, run in runs))
    no_model = {"TRAVIS234_WORKER_LLM_BASE_URL": ""}
    assert run_travis(tmp_path, "status", "--all", env=no_model).stdout.count(" lost ") == 2
    run_travis(tmp_path, "dashboard", env=no_model)
    assert not any(queries.has_conductor(store, run.id) for _, run in runs)
    resume_without_model = run_travis(tmp_path, "resume", env=no_model)
    assert resume_without_model.returncode == 1
    assert all(shorten_id(run.id) in resume_without_model.stderr for _, run in runs)
    resumed = run_travis_json(tmp_path, "resume")["runs"]
    assert [run["tasks"][0]["verdict"] for run in resumed] == ["verified"] * 2


def test_question_can_be_answered_after_its_worker_is_killed(model, repo):
    model.script = reply_in_order(MockToolCall("ask", question="Plus?"), FIX_CALL, REPORT_CALL)
    store, run = start_test_run(repo)
    assert wait_for_task_views(store, run)[0].question
    kill_worker(store)
    api.reply_to_task(store, get_only_task_view(store, run).task_id, "Yes.")
    assert wait_for_task_views(store, run)[0].verdict == "verified"
    assert [message["content"] for message in model.requests[-1]["messages"]].count("Yes.") == 1


def test_stalled_worker_is_reported(model, repo, tmp_path):
    save_settings(orchestration={"stallSeconds": 0.5})
    model.script = make_blocking_call(tmp_path / "never")
    store, run = start_test_run(repo)
    assert "no sign of progress" in wait_until(lambda: list_notices(store, run))[0]
    assert "no sign of progress" in run_travis(repo, "logs").stdout


def test_task_keeps_its_work_when_the_provider_fails(model, repo):
    save_settings(retry={"baseDelayMs": 300})
    model.script = reply_in_order(FIX_CALL, lambda exchange: exchange.send_body(b"Overloaded", 529))
    store, run = start_test_run(repo, max_wait_seconds=0.8)
    (task,) = wait_for_task_views(store, run)
    assert (task.verdict, "Overloaded" in task.reason) == ("failed", True)
    assert "would exceed --max-wait" in task.reason
    assert (len(model.requests), b"+    return a + b" in api.get_task_diff(task)) == (1 + 2, True)
    model.script = REPORT_CALL
    api.retry_task(store, task.task_id)
    assert wait_for_task_views(store, run)[0].verdict == "verified"


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a small file system needs root, on Linux")
    monkeypatch.setenv("TRAVIS234_CODING_AGENT_DIR", str(disk))
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_task_continues_after_a_full_disk_is_freed(model, repo, small_disk):
    fill = MockToolCall("bash", command="cat /dev/zero > filler.local; seq 9000")
    model.script = reply_in_order(FIX_CALL, fill, REPORT_CALL)
    store, run = start_test_run(repo)
    assert "is full" in wait_until(lambda: list_notices(store, run))[0]
    assert "is full" in run_travis(repo, "status").stderr
    next(small_disk.rglob("filler.local")).unlink()
    assert wait_for_task_views(store, run)[0].verdict == "verified"
    assert not store.check_integrity()


def test_short_chaos_run_passes():
    argv = [sys.executable, REPOSITORY_ROOT / "scripts/chaos.py", "--kills", "25", "--seed", "1"]
    completed = subprocess.run(argv, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr


def test_looping_model_is_stopped_with_its_work_committed(model, repo):
    model.script = reply_in_order(
        FIX_CALL, MockToolCall("bash", command="echo again", yield_time_ms=10**9)
    )
    (task,) = wait_for_task_views(*start_test_run(repo))
    assert (task.verdict, len(model.requests)) == ("failed", 12)
    assert "same call 10 times with the same result: bash {'command': 'echo again'" in task.reason
    assert task.commit not in (None, task.base)
    results = [
        message["content"]
        for message in model.requests[-1]["messages"]
        if message["role"] == "tool"
    ][1:]
    assert all(text.startswith("again") for text in results)
    assert ["You have repeated" in text for text in results] == [False] * 2 + [True] * 8


def test_worker_can_report_after_compaction(model, repo, monkeypatch):
    monkeypatch.setenv("TRAVIS234_WORKER_LLM_CONTEXT_WINDOW", "8000")
    steps = iter([FIX_CALL, *(MockToolCall("bash", command=f"seq {n} 900") for n in range(12))])
    model.script = lambda exchange: (
        next(steps, REPORT_CALL) if "tools" in exchange.body else "The gist."
    )
    (task,) = wait_for_task_views(*start_test_run(repo))
    last_request = str(model.requests[-1]["messages"])
    assert (task.verdict, task.prompt_count) == ("verified", 1)
    assert "The gist." in last_request and "seq 0 900" not in last_request
