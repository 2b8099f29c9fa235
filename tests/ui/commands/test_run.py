"""Plans, races, budgets and notifications."""

import json
import os
import sys
from pathlib import Path

import pytest

from support import fake_mcp_server, is_running, run_git, save_settings, wait_until, write_files
from support.handoffs import (
    CHECK_COMMAND,
    FIX_CALL,
    FIXED_SOURCE,
    REPORT_CALL,
    make_blocking_call,
    make_calc_project,
    run_travis,
    run_travis_json,
    start_test_run,
    wait_for_task_views,
    wait_until_blocked,
)
from support.plans import format_plan
from travis.mailbox import delivery
from travis.mailbox.records import Budget, LimitReached, Verdict, Worker
from travis.ui.demo.mock_model_server import MockToolCall, reply_by_topic, reply_in_order
from travis.workers import api
from travis.workers.paths import open_store
from travis.workers.tasks.queries import has_conductor


@pytest.fixture
def repo(tmp_path):
    return make_calc_project(tmp_path)


def make_file_script(name, command=None):
    return [MockToolCall("bash", command=command or f"echo {name} > {name}"), REPORT_CALL]


def test_task_starts_only_from_accepted_dependencies(model, repo):
    scripts = {f"Make {name}.": make_file_script(name) for name in ("a", "b", "bad", "later")}
    model.script = reply_by_topic(
        scripts | {"Make both.": make_file_script("both", "cat a b > both")}
    )
    tasks = [
        {"name": "both", "after": ["a", "b"], "checks": "grep b both"},
        {"name": "a", "owns": "a", "checks": "test -f a"},
        {"name": "b", "owns": "b"},
        {"name": "bad", "checks": "false", "rounds": 1},
        {"name": "later", "after": "bad"},
    ]
    write_files(repo.parent, {"plan.toml": format_plan(*tasks)})
    result = run_travis_json(repo, "run", "../plan.toml", "--jobs", 3, status=1)
    states = {task["name"]: task["state"] for task in result["tasks"]}
    assert states == {
        "both": "verified",
        "a": "verified",
        "b": "unchecked",
        "bad": "rejected",
        "later": "blocked",
    }
    assert run_git(repo, "show", f"{result['tasks'][0]['commit']}:both") == "a\nb"
    # A conductor that had not yet exited would continue with its own keys.
    wait_until(lambda: not has_conductor(open_store(), result["runId"]))
    result_without_keys = run_travis(
        repo, "accept", "bad", env={"TRAVIS234_WORKER_LLM_BASE_URL": ""}
    )
    assert (
        result_without_keys.returncode,
        f"`travis234 resume {result['runId'][4:12]}`" in result_without_keys.stderr,
    ) == (0, True)
    assert run_travis_json(repo, "logs", "later", "--follow")["verdict"] == "unchecked"


def test_conflicting_dependencies_fail_the_dependent_task(model, repo):
    model.script = reply_by_topic(
        {name: make_file_script(name, f"echo {name} > same") for name in ("north", "south")}
    )
    tasks = [{"name": name, "prompt": name, "checks": []} for name in ("north", "south")]
    *_, last = wait_for_task_views(
        *start_test_run(repo, *tasks, {"name": "last", "after": ["north", "south"]})
    )
    assert (last.verdict, last.reason) == ("failed", "Merging south conflicts in same.")


def test_concurrent_workers_are_limited_with_distinct_ports(model, repo, tmp_path):
    ports = MockToolCall(
        "bash", command=f"echo $TRAVIS234_FIRST_PORT $TRAVIS234_LAST_PORT >> {tmp_path}/ports"
    )
    model.script = [FIX_CALL, ports, make_blocking_call(tmp_path / "go"), REPORT_CALL]
    store, run = start_test_run(repo, *({"name": name} for name in "abc"))
    wait_until_blocked(tmp_path / "go", 2)
    warning = wait_until(lambda: delivery.list_unread_messages(store, run.id))[0].payload["text"]
    assert warning in ("a and b have both changed calc.py.", "b and a have both changed calc.py.")
    assert [task.state for task in api.build_run_view(store, run).tasks] == [
        "working",
        "working",
        "queued",
    ]
    (a, a_end), (b, _) = sorted(
        tuple(map(int, line.split())) for line in (tmp_path / "ports").read_text().splitlines()
    )
    assert a < a_end < b
    (tmp_path / "go").touch()
    assert [task.verdict for task in wait_for_task_views(store, run)] == ["verified"] * 3


def test_first_verified_attempt_wins_the_race(model, repo, tmp_path):
    slow = [MockToolCall("write", path="draft", content=""), make_blocking_call(tmp_path / "never")]
    scripts = {
        "liar": REPORT_CALL,
        "slow": slow,
        "good": [make_blocking_call(tmp_path / "never.started"), FIX_CALL, REPORT_CALL],
    }
    model.script = lambda exchange: scripts[exchange.body["model"]]
    result = run_travis_json(
        repo,
        "handoff",
        "Fix add",
        "--check",
        CHECK_COMMAND,
        "--model",
        "liar,slow,good",
        "--rounds",
        1,
    )
    assert (result["verdict"], result["model"]) == ("verified", "custom/good")
    _, stopped, winner = result["attempts"]
    assert (stopped["verdict"], winner["commit"]) == ("cancelled", result["commit"])
    assert Path(stopped["worktree"], "draft").exists()
    assert not is_running(wait_until_blocked(tmp_path / "never")[0])
    assert result["usage"]["tokens"] == sum(a["usage"]["tokens"] for a in result["attempts"])
    assert run_travis_json(repo, "land")["landed"]
    assert run_travis_json(repo, "audit")["ok"]


def test_cost_limit_stops_the_worker_until_raised(model, repo, monkeypatch):
    provider_config = {"baseUrl": model.url, "api": "openai-completions", "apiKey": "none"}
    provider_config["models"] = [
        {"id": "m", "cost": {"input": 1000, "output": 0, "cacheRead": 0, "cacheWrite": 0}}
    ]
    write_files(
        Path.home(),
        {".travis234/agent/models.json": json.dumps({"providers": {"paid": provider_config}})},
    )
    model.script = MockToolCall("bash", command="echo step >> steps")
    result = run_travis_json(
        repo, "handoff", "Loop", "--model", "paid/m", "--budget", "$3", status=1
    )
    assert result["reason"] == "The task reached its limit of $3."
    steps = Path(result["worktree"], "steps").read_text().split()
    assert 1.5 < result["usage"]["usd"] <= 3
    assert len(steps) == len(model.requests)
    assert "higher limit" in run_travis(repo, "resume", result["taskId"]).stderr
    model.script = REPORT_CALL
    assert (
        run_travis_json(repo, "resume", result["taskId"], "--budget", 50)["verdict"] == "unchecked"
    )


def test_reply_truncated_at_the_token_limit_fails_the_task(model, repo):
    def send_truncated_reply(exchange):
        usage = {"prompt_tokens": 1000, "completion_tokens": exchange.body["max_tokens"]}
        choice = {"delta": {"content": "And then"}, "finish_reason": "length"}
        chunk = json.dumps({"choices": [choice], "usage": usage})
        exchange.send_body(f"data: {chunk}\n\ndata: [DONE]\n\n".encode())

    model.script = reply_in_order(FIX_CALL, send_truncated_reply)
    (task,) = wait_for_task_views(*start_test_run(repo, {"budget": {"tokens": 8000}, "checks": []}))
    assert (task.verdict, task.reason) == ("failed", "The task reached its limit of 8,000 tokens.")
    assert 7000 < task.usage.tokens <= 8000
    assert run_git(repo, "show", f"{task.commit}:calc.py") == FIXED_SOURCE.strip()


def test_worker_has_the_mcp_tool_only_when_enabled(model, repo):
    servers = {"peer": {"command": sys.executable, "args": [fake_mcp_server.__file__]}}
    write_files(Path.home(), {".travis234/agent/mcp.json": json.dumps({"mcpServers": servers})})
    model.script = reply_in_order(
        MockToolCall("mcp", server="peer", tool="echo", args={"say": "hi"}), REPORT_CALL
    )
    for is_enabled, expected in ((False, "There is no tool"), (True, 'echo {"say": "hi"}')):
        save_settings(orchestration={"mcp": is_enabled})
        wait_for_task_views(*start_test_run(repo, {"checks": []}))
        assert expected in model.requests[-1]["messages"][-1]["content"]


def test_time_limit_stops_a_blocked_command(model, repo, tmp_path):
    model.script = make_blocking_call(tmp_path / "never")
    (task,) = wait_for_task_views(*start_test_run(repo, {"budget": {"seconds": 1}}))
    assert (task.verdict, task.reason) == ("failed", "The task reached its limit of 1 s of work.")


def test_run_limit_prevents_later_tasks_from_starting(model, repo):
    model.script = MockToolCall("ls")
    store, run = start_test_run(
        repo, {"name": "a"}, {"name": "b"}, jobs=1, budget=Budget(tokens=3000)
    )
    assert {task.reason for task in wait_for_task_views(store, run)} == {
        "The run reached its limit of 3,000 tokens."
    }
    assert len(store.find(Worker)) == 1
    stored_limits = {verdict.findings.limit_reached for verdict in store.find(Verdict)}
    assert stored_limits == {LimitReached("run", "tokens", 3000)}
    assert api.audit_run(store, run.id).problems == []
    assert (
        f"travis234 resume {run.id[4:12]} --token-limit"
        in run_travis(repo, "resume", "a", "--token-limit", 10**6).stderr
    )


def test_notify_command_receives_events_as_text(model, repo, tmp_path):
    notification_file = tmp_path / "notifications"
    command = f'echo "$TRAVIS234_NOTIFY_EVENT $TRAVIS234_NOTIFY_TEXT" >> {notification_file}'
    save_settings(orchestration={"notifyCommand": command})
    model.script = reply_in_order(
        MockToolCall("ask", question="Run $(touch x)?"), FIX_CALL, REPORT_CALL
    )
    start_test_run(repo)
    wait_until(notification_file.exists)
    run_travis_json(repo, "reply", "No.")
    wait_until(lambda: "finished" in notification_file.read_text())
    assert notification_file.read_text().splitlines() == [
        "question calc asks: Run $(touch x)?",
        "finished Fix add.: 1 verified",
    ]


def test_trusted_project_settings_apply_to_the_task(model, tmp_path):
    settings = {"copy": ["*.local"], "setup": "cp a.local b.local", "checks": ["test -f b.local"]}
    repo = make_calc_project(
        tmp_path, **{".travis234/settings.json": json.dumps({"orchestration": settings})}
    )
    write_files(repo, {"a.local": "private"})
    model.script = make_file_script("seen", "wc -c < b.local > seen")
    result = run_travis_json(repo, "handoff", "Look", "--approve")
    assert (result["verdict"], run_git(repo, "show", f"{result['commit']}:seen").strip()) == (
        "unproven",
        "7",
    )
    assert ".local" not in result["diffstat"]


def test_plan_lands_with_one_merge_commit(model, repo, tmp_path):
    model.script = reply_by_topic({f"Make {name}.": make_file_script(name) for name in "abc"})
    tasks = [{"name": "a"}, {"name": "b"}, {"name": "c", "after": ["a", "b"], "checks": "own"}]
    write_files(repo, {"plan.toml": format_plan(*tasks), "notes": ""})
    write_files(tmp_path, {"bin/own": "#!/bin/sh\ntest -f c"})
    (tmp_path / "bin/own").chmod(0o755)
    process_result = run_travis(
        repo, "run", "plan.toml", env={"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    )
    assert "without your changes to notes.\n" in process_result.stderr
    assert run_travis_json(repo, "land")["landed"]  # from a shell that lacks the check's program
    assert run_git(repo, "log", "--merges", "--format=%s") == "Merge b"


def test_cancelled_tasks_can_be_reopened(model, repo, tmp_path):
    model.script = make_blocking_call(tmp_path / "never")
    store, run = start_test_run(
        repo, {"name": "race", "attempts": 2}, {"name": "later", "after": "race"}
    )
    wait_until_blocked(tmp_path / "never", 2)
    run_travis_json(repo, "cancel")
    model.script = [FIX_CALL, MockToolCall("bash", command="date +%N > stamp"), REPORT_CALL]
    assert run_travis_json(repo, "reply", "later", "Mind the gap.")["effect"] == "sent back"
    assert run_travis_json(repo, "resume", "race")["verdict"] == "verified"
    assert wait_for_task_views(store, run)[1].verdict == "unproven"  # its base has the fix
    assert "Mind the gap." in model.requests[-1]["messages"][1]["content"]
