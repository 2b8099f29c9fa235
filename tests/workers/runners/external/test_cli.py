from pathlib import Path

from support import (
    allow_sandbox_writes,
    fake_external_agents,
    is_running,
    save_settings,
    wait_until,
)
from support.fake_external_agents import FIX_STEP, READ_STDIN_STEP, WRONG_FIX_STEP, make_print_steps
from support.handoffs import (
    CHECK_COMMAND,
    get_only_task_view,
    kill_worker,
    make_calc_project,
    run_travis,
    run_travis_json,
    start_test_run,
    wait_for_task_views,
)
from travis.mailbox.records import Run
from travis.workers import api

START_DAEMON_STEP = (
    "run",
    'setsid sleep 600 >/dev/null 2>&1 & echo $! > "$HOME/fake bin/daemon.pid"',
)
HANG_STEP = ("run", "sleep 600")


def test_preset_is_corrected_in_its_session_with_the_remaining_budget(tmp_path, monkeypatch):
    read_log = fake_external_agents.install_fake_agent(
        monkeypatch,
        "claude",
        [
            READ_STDIN_STEP,
            WRONG_FIX_STEP,
            *make_print_steps(fake_external_agents.make_claude_events()),
        ],
        [
            READ_STDIN_STEP,
            FIX_STEP,
            *make_print_steps(fake_external_agents.make_claude_events(turn=2)),
        ],
    )
    monkeypatch.setenv("ANTHROPIC_API_KEY", "its own")
    monkeypatch.setenv("OPENAI_API_KEY", "another's")
    flags = ("--agent", "claude", "--model", "sonnet", "--budget", "2", "--check", CHECK_COMMAND)
    task = run_travis_json(make_calc_project(tmp_path), "handoff", "/clear $(touch x)", *flags)

    assert (task["verdict"], task["summary"], task["model"]) == ("verified", "All done.", "sonnet")
    usage = task["usage"]
    assert (usage["tokens"], round(usage["usd"], 9), usage["costKnown"]) == (440, 0.5, True)
    first, second = read_log("argv")
    assert first[-2:] == ["--model=sonnet", "--max-budget-usd=2.000000"]
    assert second[-2:] == ["--max-budget-usd=1.750000", "--resume=s-1"]
    first_prompt, correction = read_log("stdin")
    assert first_prompt.startswith("Instructions:\n\n/clear $(touch x)")
    assert "not accepted" in correction and "/clear" not in correction
    env = read_log("env")[0]
    assert env["ANTHROPIC_API_KEY"] == "its own" and "OPENAI_API_KEY" not in env
    assert env["PWD"] == task["worktree"]


def test_missing_program_is_rejected_before_a_run_is_created(tmp_path):
    save_settings(orchestration={"agents": {"mine": {"command": ["no-such-agent"]}}})
    result = run_travis(
        repo := make_calc_project(tmp_path), "handoff", "Fix add.", "--agent", "mine"
    )
    assert result.returncode == 2 and "needs the program no-such-agent" in result.stderr
    assert not api.open_store().find(Run)
    assert not (repo / ".git/worktrees").exists()


def test_agent_without_a_session_gets_all_earlier_prompts_again(tmp_path, monkeypatch, home):
    read_log = fake_external_agents.install_fake_agent(
        monkeypatch, "mine", [WRONG_FIX_STEP, START_DAEMON_STEP], [FIX_STEP, ("print", "Fixed.")]
    )
    command = ["mine", "--model={model}", "{prompt}"]
    save_settings(orchestration={"agents": {"mine": {"command": command}}})
    (task,) = wait_for_task_views(
        *start_test_run(make_calc_project(tmp_path), {"agent": "mine", "prompt": "--help me"})
    )

    assert (task.verdict, task.summary, task.usage.cost_known) == ("verified", "Fixed.", False)
    (first,), (second,) = read_log("argv")
    assert first.startswith("Instructions:\n\n--help me")
    assert second.startswith(first) and "not accepted" in second
    assert not is_running((home / "fake bin/daemon.pid").read_text())


def test_steering_waits_for_the_turn_to_end_and_costs_no_prompt(tmp_path, monkeypatch):
    allow_sandbox_writes(tmp_path)
    blocking_step = ("run", f"until [ -e {tmp_path}/go ]; do sleep 0.02; done")
    turn = make_print_steps(fake_external_agents.make_gemini_events())
    read_log = fake_external_agents.install_fake_agent(
        monkeypatch,
        "gemini",
        [READ_STDIN_STEP, blocking_step, *turn],
        [READ_STDIN_STEP, FIX_STEP, *turn],
    )
    store, run = start_test_run(make_calc_project(tmp_path), {"agent": "gemini"})
    wait_until(lambda: read_log("stdin"))
    assert (
        api.reply_to_task(store, get_only_task_view(store, run).task_id, "Use plus.") == "steered"
    )
    (tmp_path / "go").touch()
    (task,) = wait_for_task_views(store, run)
    assert (task.verdict, task.prompt_count) == ("verified", 1)
    # The notice of the failures on the base follows, if it came during the first turn.
    assert read_log("stdin")[1].split("\n\n")[:2] == ["Instructions:", "Use plus."]


def test_failure_reason_names_the_exit_code_or_the_limit(tmp_path, monkeypatch):
    key = "sk-the-Key-0123456789"
    monkeypatch.setenv("CODEX_API_KEY", key)
    fake_external_agents.install_fake_agent(
        monkeypatch, "codex", [FIX_STEP, ("exit", f"Bad key {key}")]
    )
    fake_external_agents.install_fake_agent(
        monkeypatch,
        "pi",
        [*make_print_steps(fake_external_agents.make_pi_events(cost=0)), HANG_STEP],
    )
    fake_external_agents.install_fake_agent(
        monkeypatch,
        "opencode",
        [*make_print_steps(fake_external_agents.make_opencode_events()), HANG_STEP],
    )
    tasks = [{"name": agent, "agent": agent} for agent in ("codex", "pi", "opencode")]
    tasks[1]["budget"] = tasks[2]["budget"] = 0.2
    crashed, unpriced, over_budget = wait_for_task_views(
        *start_test_run(make_calc_project(tmp_path), *tasks, jobs=3)
    )

    assert {crashed.verdict, unpriced.verdict, over_budget.verdict} == {"failed"}
    assert "codex: It exited with 1. Bad key [redacted]" in crashed.reason
    assert "the cost of a reply is unknown" in unpriced.reason
    assert "limit of $0.2" in over_budget.reason


def test_worker_crash_kills_the_agent_and_requires_a_resume(tmp_path, monkeypatch, home):
    read_log = fake_external_agents.install_fake_agent(
        monkeypatch,
        "codex",
        [
            READ_STDIN_STEP,
            WRONG_FIX_STEP,
            *make_print_steps(fake_external_agents.make_codex_events()),
        ],
        [READ_STDIN_STEP, START_DAEMON_STEP, HANG_STEP],
        [READ_STDIN_STEP, ("exit", "No such session.")],
        [READ_STDIN_STEP, FIX_STEP, *make_print_steps(fake_external_agents.make_codex_events())],
    )
    store, run = start_test_run(make_calc_project(tmp_path), {"agent": "codex"})
    daemon_pid = wait_until(
        lambda: (
            Path(home, "fake bin/daemon.pid").exists()
            and Path(home, "fake bin/daemon.pid").read_text()
        )
    )
    kill_worker(store)
    (task,) = wait_for_task_views(store, run)
    assert task.verdict == "failed" and "outcome is unknown" in task.reason
    assert not is_running(daemon_pid) and not any(map(is_running, read_log("pid")))
    assert len(read_log("argv")) == 2

    api.retry_task(store, task.task_id)
    (task,) = wait_for_task_views(store, run)
    assert (task.verdict, task.usage.tokens) == ("verified", 440)
    assert ["resume" in argv for argv in read_log("argv")] == [False, True, True, False]
    assert "Fix add." not in read_log("stdin")[2] and "Fix add." in read_log("stdin")[3]
