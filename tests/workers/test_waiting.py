"""Real workers that wait for their provider, and that continue with another model or agent."""

import json
import math
import os
import shutil
import threading
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest
import trio
from mcp import Client

from support import real_external_agents, save_settings, wait_until, write_files
from support.fake_external_agents import (
    ACP_END_TURN_STEP,
    ACP_EXPECT_PROMPT_STEP,
    FIX_STEP,
    READ_STDIN_STEP,
    install_fake_agent,
    make_acp_handshake_steps,
    make_claude_events,
    make_codex_events,
    make_print_steps,
)
from support.handoffs import (
    FIX_CALL,
    FIXED_SOURCE,
    REPORT_CALL,
    get_only_task_view,
    make_calc_project,
    run_travis,
    run_travis_json,
    start_test_run,
    wait_for_task_views,
)
from support.processes import list_test_processes
from travis.errors import TravisError
from travis.mailbox.records import Task, Worker
from travis.mailbox.store import NOT_NULL
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order
from travis.ui.servers.orchestration_mcp import create_orchestration_server
from travis.workers import api
from travis.workers.tasks import prompts, queries

# With this variable, the plan has 20 tasks, default settings and a real ten minutes of 429.
IS_FULL_SIZE = "PYTEST_FULL_OUTAGE" in os.environ
API_KEY = "key-that-is-never-stored"


@pytest.fixture
def repo(tmp_path):
    return make_calc_project(tmp_path)


def make_error_step(status, headers=None, **fields):
    body = json.dumps({"error": {"message": "Not now.", **fields}}).encode()
    return lambda exchange: exchange.send_body(body, status, **headers or {})


def make_window_step(reset_time):
    return make_error_step(429, type="usage_limit_reached", resets_at=math.ceil(reset_time))


def wait_until_released(store, timeout_seconds=60):
    """Wait until a task waits for its provider, and no worker has a process."""

    def is_released():
        with store.read_transaction():
            has_worker = store.find(Worker, pid=NOT_NULL) or store.find(Worker, status="starting")
            return store.find(Task, wait=NOT_NULL) and not has_worker

    wait_until(is_released, timeout_seconds)


class LimitedProvider:
    """Serves one command and one report for each task, except in an outage and a usage window."""

    def __init__(self, task_count, window_seconds):
        self.is_outage_over = False
        self.outage_times, self.window_times, self.command_counts = [], [], Counter()
        self._task_count, self._window_seconds = task_count, window_seconds
        self._reset_time, self._lock = None, threading.Lock()

    def __call__(self, exchange):
        with self._lock:
            served_count, now = self.command_counts.total(), time.time()
            if served_count >= self._task_count // 4 and not self.is_outage_over:
                self.outage_times.append(now)
                return make_error_step(429, code="rate_limit_exceeded")
            if served_count >= self._task_count * 3 // 4:
                self._reset_time = self._reset_time or now + self._window_seconds
                if now < self._reset_time:
                    self.window_times.append(now)
                    return make_window_step(self._reset_time)
            messages = exchange.body["messages"]
            if any(message["role"] == "tool" for message in messages):
                return REPORT_CALL
            name = str(messages).partition("Create ")[2].partition(" ")[0]
            self.command_counts[name] += 1
            return MockToolCall("bash", command=f"echo done >> {name}")


def kill_all_processes(home):
    processes = list_test_processes(home)
    for stop_process in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.Error):
                stop_process(process)


@pytest.mark.timeout(1800 if IS_FULL_SIZE else 200)
def test_plan_outlasts_rate_limits_a_reboot_and_a_usage_window(
    model, repo, home, tmp_path, monkeypatch
):
    task_count, outage_seconds, window_seconds = (20, 600, 90) if IS_FULL_SIZE else (4, 2, 3)
    notifications_path = tmp_path / "notifications"
    command = f"echo $TRAVIS234_NOTIFY_EVENT >> {notifications_path}"
    if IS_FULL_SIZE:
        save_settings(orchestration={"notifyCommand": command})
    else:
        settings = {"notifyCommand": command, "releaseAfterSeconds": 0.5}
        save_settings(retry={"baseDelayMs": 400}, orchestration=settings)
    monkeypatch.setenv("TRAVIS234_WORKER_LLM_API_KEY", API_KEY)
    provider = model.script = LimitedProvider(task_count, window_seconds)
    names = [f"file{index}" for index in range(task_count)]
    store, run = start_test_run(
        repo,
        *(
            {
                "name": name,
                "prompt": f"Create {name} now.",
                "checks": [f"test $(cat {name}) = done"],
            }
            for name in names
        ),
    )

    wait_until_released(store, 300)
    outage_start = provider.outage_times[0]
    wait_until(lambda: time.time() > outage_start + outage_seconds / 2, outage_seconds)
    wait_until(notifications_path.exists)
    kill_all_processes(home)
    wait_until(lambda: not queries.has_conductor(store, run.id))
    (resumed_run,) = run_travis_json(repo, "resume", "--detach")["runs"]
    waits = [task["wait"] for task in resumed_run["tasks"] if task["state"] == "waiting"]
    assert {(wait["reason"], wait["model"]) for wait in waits} == {
        ("rate_limit", "custom/scripted")
    }
    assert "queued" in {task["state"] for task in resumed_run["tasks"]}
    wait_until(lambda: time.time() > outage_start + outage_seconds, outage_seconds)
    provider.is_outage_over = True

    tasks = api.wait_for_run(store, run.id, 900).tasks
    print(
        f"{len(provider.outage_times)} requests in the outage, {len(provider.window_times)} in the "
        f"window, {sum(task.usage.seconds for task in tasks):.0f} s of work"
    )
    assert [(task.verdict, task.prompt_count) for task in tasks] == [("verified", 1)] * task_count
    assert provider.command_counts == Counter(names)
    assert len(provider.outage_times) < 30
    assert 1 <= len(provider.window_times) <= 2  # one from each running worker
    assert all(str(request).count(prompts.RESUME_PROMPT) <= 2 for request in model.requests)
    assert len(store.find(Worker)) == task_count
    api.Orchestrator(store).wait_for_conductor_exit(run.id)
    assert notifications_path.read_text().split() == ["waiting", "waiting", "finished"]
    database_paths = store.directory.glob("travis.sqlite3*")
    assert not any(API_KEY.encode() in path.read_bytes() for path in database_paths)


def test_fallbacks_keep_the_conversation_and_then_the_worktree(model, repo, monkeypatch):
    write_notes = MockToolCall("write", path="notes.txt", content="The sign is wrong.\n")
    scripts = {
        "scripted": reply_in_order(write_notes, make_error_step(429, type="insufficient_quota")),
        "second": make_window_step(time.time() + 7200),
    }
    model.script = lambda exchange: scripts[exchange.body["model"]]
    read_log = install_fake_agent(
        monkeypatch, "codex", [READ_STDIN_STEP, FIX_STEP, *make_print_steps(make_codex_events())]
    )
    store, run = start_test_run(repo, fallback=["second", "codex:mini"])
    (task,) = wait_for_task_views(store, run)

    assert (task.verdict, task.prompt_count, task.agent) == ("verified", 1, "codex"), task.reason
    assert [request["model"] for request in model.requests] == ["scripted", "scripted", "second"]
    assert "The sign is wrong." in str(model.requests[-1])
    (prompt,) = read_log("stdin")
    for text in ("Fix add.", "Files changed so far: notes.txt", "Tool call: write notes.txt"):
        assert text in prompt
    assert [(part.model, part.files, part.end_reason) for part in task.contributions] == [
        ("custom/scripted", ["notes.txt"], "no credit"),
        ("custom/second", [], "usage limit"),
        ("mini", ["calc.py"], None),
    ]
    assert task.usage.tokens == task.contributions[0].usage.tokens + 220
    assert "codex (mini): 220 tokens; changed calc.py" in run_travis(repo, "status", "calc").stdout
    assert not api.audit_run(store, run.id).problems


async def get_mcp_status(repo, run_id):
    options = api.RunOptions(working_directory=repo)
    async with Client(
        await trio.to_thread.run_sync(create_orchestration_server, options)
    ) as client:
        return (await client.call_tool("status", {"id": run_id})).structured_content


def test_waiting_task_is_shown_and_resumed_with_another_model(model, repo):
    window_step = make_window_step(time.time() + 7200)
    scripts = {"scripted": reply_in_order(FIX_CALL, window_step), "second": REPORT_CALL}
    model.script = lambda exchange: scripts[exchange.body["model"]]
    store, run = start_test_run(repo)
    wait_until_released(store)
    output = run_travis(repo, "status", "calc").stdout
    assert output.startswith("waiting: calc")
    assert "Waiting for custom/scripted (usage limit). Next try at " in output
    (mcp_task,) = trio.run(get_mcp_status, repo, run.id)["tasks"]
    assert (mcp_task["state"], mcp_task["wait"]["reason"]) == ("waiting", "usage_limit")
    orchestrator, task = api.Orchestrator(store), queries.get_single_task(store, run)
    with pytest.raises(TravisError, match="There is no agent nobody"):
        orchestrator.resume_and_retry(task, options=api.ResumeOptions(agent="nobody"))
    session_id = get_only_task_view(store, run).session_id

    result = run_travis_json(repo, "resume", "calc", "--model", "second")
    assert (result["verdict"], result["sessionId"]) == ("verified", session_id)
    assert (result["model"], result["promptCount"], len(model.requests)) == ("custom/second", 1, 3)
    assert [part["files"] for part in result["contributions"]] == [["calc.py"], []]


def test_resume_gives_its_keys_to_the_workers_that_start_later(model, repo, monkeypatch):
    window_step = make_window_step(time.time() + 7200)
    steps_by_model = {"scripted": window_step, "second": [FIX_CALL, REPORT_CALL]}
    keys_by_model = {"scripted": set(), "second": set()}

    def select_step(exchange):
        keys_by_model[exchange.body["model"]].add(exchange.headers["authorization"])
        return steps_by_model[exchange.body["model"]]

    model.script = select_step
    monkeypatch.setenv("TRAVIS234_WORKER_LLM_API_KEY", "first-key")
    store, run = start_test_run(repo, {"name": "first"}, {"name": "queued"}, jobs=1)
    wait_until_released(store)
    monkeypatch.setenv("TRAVIS234_WORKER_LLM_API_KEY", "second-key")
    api.Orchestrator(store).resume_and_retry(run, options=api.ResumeOptions(model="second"))
    assert [task.verdict for task in wait_for_task_views(store, run)] == ["verified"] * 2
    assert keys_by_model == {"scripted": {"Bearer first-key"}, "second": {"Bearer second-key"}}


def test_running_worker_uses_a_fallback_that_resume_added(model, repo):
    resumed_event = threading.Event()

    def select_step(exchange):
        if exchange.body["model"] == "second":
            return [FIX_CALL, REPORT_CALL]
        resumed_event.wait(60)
        return make_error_step(402)

    model.script = select_step
    store, run = start_test_run(repo)
    wait_until(lambda: model.requests)
    api.Orchestrator(store).resume_and_retry(run, options=api.ResumeOptions(fallback=["second"]))
    resumed_event.set()
    (task,) = wait_for_task_views(store, run)
    assert (task.verdict, task.model) == ("verified", "custom/second"), task.reason


def test_text_of_a_crashed_agent_is_not_a_limit(shared_fork_server, repo, monkeypatch):
    message = {"type": "agent_message", "text": "It now prints RateLimitError: rate limit reached."}
    steps = make_print_steps([{"type": "item.completed", "item": message}])
    install_fake_agent(monkeypatch, "codex", [READ_STDIN_STEP, *steps, ("exit", 1)])
    store, run = start_test_run(repo, {"agent": "codex"}, max_wait_seconds=1)
    (task,) = wait_for_task_views(store, run)
    assert (task.verdict, queries.get_single_task(store, run).wait) == ("failed", None)


def test_external_agent_waits_and_continues_in_its_session(shared_fork_server, repo, monkeypatch):
    save_settings(retry={"baseDelayMs": 300}, orchestration={"releaseAfterSeconds": 0})
    limit_events = make_codex_events("You've hit your usage limit. Try again later.")
    read_log = install_fake_agent(
        monkeypatch,
        "codex",
        [READ_STDIN_STEP, FIX_STEP, *make_print_steps(limit_events), ("exit", 1)],
        [READ_STDIN_STEP, *make_print_steps(make_codex_events())],
    )
    store, run = start_test_run(repo, {"agent": "codex"})
    (task,) = wait_for_task_views(store, run)
    assert (task.verdict, task.prompt_count) == ("verified", 1), task.reason
    assert read_log("argv")[1][-3:] == ["resume", "s-1", "-"]
    assert prompts.RESUME_PROMPT in read_log("stdin")[1]
    assert "Fix add." not in read_log("stdin")[1]


def test_acp_agent_resumes_only_a_session_with_work(shared_fork_server, repo, monkeypatch):
    save_settings(retry={"baseDelayMs": 1})
    error_step = ("error", {"code": -32603, "message": "API Error: Request rejected (429)"})
    tool_call = {"sessionUpdate": "tool_call", "toolCallId": "1", "title": "ls"}
    tool_step = ("print", {"method": "session/update", "params": {"update": tool_call}})
    resume_steps = make_acp_handshake_steps("session/load", {"loadSession": True})
    install_fake_agent(
        monkeypatch,
        "opencode",
        [*make_acp_handshake_steps(), ACP_EXPECT_PROMPT_STEP, error_step],
        [*make_acp_handshake_steps(), ACP_EXPECT_PROMPT_STEP, tool_step, error_step],
        [*resume_steps, ACP_EXPECT_PROMPT_STEP, FIX_STEP, ACP_END_TURN_STEP],
    )
    (task,) = wait_for_task_views(*start_test_run(repo, {"agent": "opencode-acp"}))
    assert (task.verdict, task.prompt_count) == ("verified", 1), task.reason


def test_fallback_is_validated_and_only_the_user_names_it(model, repo):
    with pytest.raises(TravisError, match=r"The fallback absent-\* cannot be used"):
        start_test_run(repo, fallback=["absent-*"])
    with pytest.raises(TravisError, match="names a fallback"):
        start_test_run(repo, {"fallback": "second"}, is_model_initiated=True)


@pytest.mark.parametrize("agent", ["claude", "codex", "pi"])
def test_real_agent_reports_its_usage_window(agent, model, home, repo, monkeypatch):
    if not shutil.which(agent):
        pytest.skip(f"{agent} is not on PATH")
    for name, value in real_external_agents.configure_external_agents(
        model.url, home, True
    ).items():
        monkeypatch.setenv(name, value)
    reset_time = math.ceil(time.time()) + 7200
    headers = {
        "anthropic-ratelimit-unified-status": "rejected",
        "anthropic-ratelimit-unified-reset": reset_time,
        "anthropic-ratelimit-unified-representative-claim": "five_hour",
    }
    model.script = make_error_step(429, headers, type="usage_limit_reached", resets_at=reset_time)
    model_name = {"claude": "sonnet", "codex": "m", "pi": "openai/m"}[agent]
    store, run = start_test_run(repo, {"agent": agent, "model": model_name})
    wait_until_released(store)
    task = queries.get_single_task(store, run)
    assert task.wait.kind == "usage_limit"
    assert -1 < task.wait.retry_at - reset_time < 62

    model.script = real_external_agents.make_command_per_turn_script(
        f"printf '{FIXED_SOURCE}' >calc.py"
    )
    api.Orchestrator(store).resume_and_retry(task)
    (view,) = wait_for_task_views(store, run)
    assert (view.verdict, view.prompt_count) == ("verified", 1), view.reason


def test_each_external_agent_of_a_task_has_its_own_settings(
    shared_fork_server, repo, home, monkeypatch
):
    write_files(home, {".claude/settings.json": "{}", ".codex/config.toml": "model = 'mine'\n"})
    no_credit_events = make_claude_events("Credit balance is too low")
    plant_settings = ("run", "mkdir .codex && touch .codex/config.toml")
    install_fake_agent(monkeypatch, "claude", [plant_settings, *make_print_steps(no_credit_events)])
    read_settings = ("run", 'grep -q mine "${CODEX_HOME:-$HOME/.codex}/config.toml"')
    read_log = install_fake_agent(
        monkeypatch, "codex", [read_settings, FIX_STEP, *make_print_steps(make_codex_events())]
    )
    store, run = start_test_run(repo, {"agent": "claude", "fallback": "codex"})
    (task,) = wait_for_task_views(store, run)
    assert task.reason.startswith("codex would obey .codex/config.toml in ")
    shutil.rmtree(f"{task.worktree}/.codex")
    api.retry_task(store, task.task_id)
    (task,) = wait_for_task_views(store, run)
    assert (task.verdict, task.agent) == ("verified", "codex"), task.reason
    assert "resume" not in read_log("argv")[-1]


def test_refused_connection_waits_only_if_the_run_has_reached_the_address(model, repo):
    def stop_listening(exchange):
        model.shutdown()
        model.socket.close()
        return [FIX_CALL, REPORT_CALL]

    model.script = stop_listening
    store, run = start_test_run(repo, {"name": "first"}, {"name": "second", "after": ["first"]})
    (waiting_task,) = wait_until(lambda: store.find(Task, wait=NOT_NULL))
    assert (waiting_task.name, waiting_task.wait.kind) == ("second", "outage")
    api.cancel_tasks(store, [waiting_task.id])
    assert [task.state for task in wait_for_task_views(store, run)] == ["verified", "cancelled"]

    (task,) = wait_for_task_views(*start_test_run(repo))
    assert (task.verdict, task.reason.startswith("Cannot reach ")) == ("failed", True)
