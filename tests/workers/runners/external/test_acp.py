import pytest

from support import (
    allow_sandbox_writes,
    fake_external_agents,
    is_running,
    save_settings,
    wait_until,
)
from support.fake_external_agents import (
    ACP_END_TURN_STEP,
    ACP_EXPECT_PROMPT_STEP,
    ACP_EXPECT_RESPONSE_STEP,
    ACP_PERMISSION_REQUEST_STEPS,
    FIX_STEP,
    WRONG_FIX_STEP,
    make_acp_handshake_steps,
    make_acp_request_step,
    make_acp_update_step,
)
from support.handoffs import CHECK_COMMAND, make_calc_project, start_test_run, wait_for_task_views
from travis.errors import TravisError
from travis.workers import api
from travis.workers.tasks.activity_log import get_activity_path

MODEL_CONFIG_OPTIONS = [
    {"id": "llm", "category": "model", "options": [{"options": [{"value": "big"}]}]}
]


def install_acp_agent(monkeypatch, *starts):
    save_settings(orchestration={"agents": {"mine": {"type": "acp", "command": ["mine"]}}})
    return fake_external_agents.install_fake_agent(monkeypatch, "mine", *starts)


def make_message_step(text):
    return make_acp_update_step("agent_message_chunk", content={"type": "text", "text": text})


def make_cost_step(usd):
    return make_acp_update_step(
        "usage_update", used=1, size=9, cost={"amount": usd, "currency": "USD"}
    )


def test_user_answers_permission_request_and_correction_reuses_session(tmp_path, monkeypatch):
    select_model_steps = [("expect", "session/set_config_option"), ("result", {})]
    steps = [
        ("print", "A line of its log."),
        *(
            *make_acp_handshake_steps(configOptions=MODEL_CONFIG_OPTIONS),
            *select_model_steps,
            ACP_EXPECT_PROMPT_STEP,
        ),
        *(make_acp_request_step("fs/read_text_file", path="calc.py"), ACP_EXPECT_RESPONSE_STEP),
        *(
            *ACP_PERMISSION_REQUEST_STEPS,
            ACP_EXPECT_RESPONSE_STEP,
            WRONG_FIX_STEP,
            make_cost_step(0.25),
            ACP_END_TURN_STEP,
        ),
        *(
            ACP_EXPECT_PROMPT_STEP,
            FIX_STEP,
            make_message_step("All "),
            make_message_step("done."),
            make_cost_step(0.75),
            ACP_END_TURN_STEP,
        ),
    ]
    read_log = install_acp_agent(monkeypatch, steps)
    store, run = start_test_run(make_calc_project(tmp_path), {"agent": "mine", "model": "big"})
    (task,) = wait_for_task_views(store, run)
    assert task.question.choices == ["allow", "deny"]
    assert 'mine wants to: Clean up\n{"command": "rm -r build"}' in task.question.text
    with pytest.raises(TravisError, match="Only the user"):
        api.reply_to_task(store, task.task_id, "allow", is_from_user=False)
    api.reply_to_task(store, task.task_id, "deny")
    (task,) = wait_for_task_views(store, run)

    assert (task.verdict, task.summary, task.prompt_count) == ("verified", "All done.", 2)
    assert (task.usage.usd, task.usage.cost_known) == (0.75, True)
    _, new_session, model, task_prompt, unsupported_response, permission_response, correction = (
        read_log("received")
    )
    assert new_session["params"] == {"cwd": task.worktree, "mcpServers": []}
    assert model["params"] == {"sessionId": "s-1", "configId": "llm", "value": "big"}
    assert unsupported_response["error"]["code"] == -32601
    assert permission_response["result"] == {"outcome": {"outcome": "selected", "optionId": "no"}}
    assert correction["params"]["sessionId"] == "s-1"
    assert ["Fix add." in str(prompt) for prompt in (task_prompt, correction)] == [True, False]


def test_new_process_loads_session_or_receives_full_prompt(tmp_path, monkeypatch):
    allow_sandbox_writes(tmp_path)
    *load_steps, load_result_step = make_acp_handshake_steps("session/load", {"loadSession": True})
    wrong_fix_steps = [
        ACP_EXPECT_PROMPT_STEP,
        ("run", f"echo $PPID > {tmp_path}/pid"),
        WRONG_FIX_STEP,
        make_cost_step(0.25),
        ACP_END_TURN_STEP,
    ]
    read_log = install_acp_agent(
        monkeypatch,
        [*make_acp_handshake_steps(), *wrong_fix_steps],
        [*load_steps, make_message_step("History. "), load_result_step, *wrong_fix_steps],
        [*make_acp_handshake_steps(), ACP_EXPECT_PROMPT_STEP, FIX_STEP, ACP_END_TURN_STEP],
    )
    check_after_exit = f"while kill -0 $(cat {tmp_path}/pid); do sleep 0.02; done; {CHECK_COMMAND}"
    store, run = start_test_run(
        make_calc_project(tmp_path), {"agent": "mine", "checks": [check_after_exit]}
    )
    (task,) = wait_for_task_views(store, run)

    assert (task.verdict, task.usage.cost_known) == ("verified", False)
    prompts = [str(m) for m in read_log("received") if m["method"] == "session/prompt"]
    assert ["Fix add." in prompt for prompt in prompts] == [True, False, True]
    assert "History" not in get_activity_path(store, task.task_id).read_text()


def test_cancel_notifies_agent_and_cancels_permission_request(tmp_path, monkeypatch):
    cancel_steps = [
        ("expect", "session/cancel"),
        ACP_EXPECT_RESPONSE_STEP,
        ("result", {"stopReason": "cancelled"}),
    ]
    read_log = install_acp_agent(
        monkeypatch,
        [
            *make_acp_handshake_steps(),
            ACP_EXPECT_PROMPT_STEP,
            *ACP_PERMISSION_REQUEST_STEPS,
            *cancel_steps,
        ],
    )
    store, run = start_test_run(make_calc_project(tmp_path), {"agent": "mine"})
    (task,) = wait_for_task_views(store, run)
    api.cancel_tasks(store, [task.task_id])

    cancel, permission_response = read_log("received")[-2:]
    assert cancel == {"jsonrpc": "2.0", "method": "session/cancel", "params": {"sessionId": "s-1"}}
    assert permission_response["result"] == {"outcome": {"outcome": "cancelled"}}
    wait_until(lambda: not is_running(read_log("pid")[0]))


def test_failure_reason_names_cause(tmp_path, monkeypatch):
    auth_error_step = ("error", {"code": -32000, "message": "Authentication required"})
    unknown_model_steps = [
        ("expect", "session/set_config_option"),
        ("error", {"code": 1, "message": "No"}),
    ]
    failures = {
        "ACP version 2; expected 1": [("expect", "initialize"), ("result", {"protocolVersion": 2})],
        "Authentication required. Log in": [*make_acp_handshake_steps()[:-1], auth_error_step],
        "exited with 1. Out of memory": [
            *(
                *make_acp_handshake_steps(),
                ACP_EXPECT_PROMPT_STEP,
                *ACP_PERMISSION_REQUEST_STEPS,
                ("exit", "Out of memory"),
            )
        ],
        "refused to continue": [
            *make_acp_handshake_steps(),
            ACP_EXPECT_PROMPT_STEP,
            FIX_STEP,
            ("result", {"stopReason": "refusal"}),
        ],
        "model huge: No. Available models: big": [
            *make_acp_handshake_steps(configOptions=MODEL_CONFIG_OPTIONS),
            *unknown_model_steps,
        ],
    }
    names = [f"agent{number}" for number in range(len(failures))]
    for name, steps in zip(names, failures.values(), strict=True):
        fake_external_agents.install_fake_agent(monkeypatch, name, steps)
    save_settings(orchestration={"agents": {n: {"type": "acp", "command": [n]} for n in names}})
    tasks = [{"name": name, "agent": name} for name in names]
    tasks[-1]["model"] = "huge"
    store, run = start_test_run(make_calc_project(tmp_path), *tasks, jobs=5)
    wait_until(lambda: not api.wait_for_run(store, run.id, 1).active, 200)

    for task, cause in zip(wait_for_task_views(store, run), failures, strict=True):
        assert task.verdict == "failed" and cause in task.reason
