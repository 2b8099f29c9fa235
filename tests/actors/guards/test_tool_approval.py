import pytest
import trio

from support import save_settings, wait_until
from support.agents import get_tool_results, open_test_agent, record_events, submit_lines
from support.extensions import ScriptedScreen, open_agent_with_extensions
from travis.actors.types.events import ToolPolicyDecision
from travis.actors.types.messages import make_user_message
from travis.errors import TravisError
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order

TOUCH = MockToolCall("bash", command="echo x >> ran")


def summarize_decisions(decisions):
    return [(decision.allow, decision.reason_code) for decision in decisions]


@pytest.mark.parametrize(
    ("mode", "answers", "expected"),
    [
        ("disabled", None, (True, "policy_disabled")),
        ("audit", None, (True, "approval_required")),
        ("enforce", None, (False, "approval_unavailable")),
        ("enforce", [" Allow "], (True, "approval_required")),
        ("enforce", ["allow for this session"], (True, "session_grant")),
        ("enforce", ["deny"], (False, "approval_denied")),
        ("enforce", ["allow it? no"], (False, "approval_denied")),
        ("enforce", [None], (False, "approval_cancelled")),
    ],
)
async def test_a_call_runs_only_as_the_mode_and_the_answer_allow(
    model, tmp_path, mode, answers, expected
):
    save_settings(toolPolicy={"mode": mode})
    model.script = reply_in_order(TOUCH, "Done.")
    async with open_test_agent(
        tmp_path, **({"screen": ScriptedScreen(*answers)} if answers else {})
    ) as agent:
        decisions = record_events(agent, ToolPolicyDecision)
        await submit_lines(agent, "go")
    assert (summarize_decisions(decisions), (tmp_path / "ran").exists()) == (
        [expected],
        expected[0],
    )


async def test_too_deep_edit_arguments_are_shown_raw_then_rejected(model, tmp_path):
    save_settings(toolPolicy={"mode": "enforce"})
    model.script = reply_in_order(MockToolCall("edit", path="f", edits="[" * 200), "Done.")
    async with open_test_agent(tmp_path, screen=(screen := ScriptedScreen("allow"))) as agent:
        await submit_lines(agent, "go")
    assert "edits: [[[" in screen.prompt_titles[0] and "100 deep" in str(get_tool_results(agent))


async def test_a_grant_covers_one_tool_and_waiting_calls_until_the_session_changes(model, tmp_path):
    save_settings(toolPolicy={"mode": "enforce"})
    model.script = reply_in_order(
        [TOUCH, TOUCH], MockToolCall("write", path="f", content="x"), "Done."
    )
    screen = ScriptedScreen("allow for this session", *["deny"] * 4)
    async with open_test_agent(tmp_path, screen=screen) as agent:
        await submit_lines(agent, "go")
        assert [question.split()[1] for question in screen.prompt_titles] == ["bash", "write"]
        await submit_lines(agent, "/new", "go")
    assert (len(screen.prompt_titles), (tmp_path / "ran").read_text()) == (5, "x\nx\n")


async def test_abort_cancels_redacted_approval_prompt(model, tmp_path, monkeypatch):
    save_settings(toolPolicy={"mode": "enforce"})
    monkeypatch.setenv("TRAVIS234_WORKER_LLM_API_KEY", key := "sk-ant-api03-" + "aB3" * 30)
    model.script = reply_in_order(
        MockToolCall("bash", command=f"touch ran\n{key} {'x ' * 2000}"), "Done."
    )
    async with open_test_agent(tmp_path, screen=(screen := ScriptedScreen())) as agent:
        decisions = record_events(agent, ToolPolicyDecision)
        await agent.send([make_user_message("go")])
        await trio.to_thread.run_sync(wait_until, lambda: screen.prompt_titles)
        await agent.abort_and_wait()
    [question] = screen.prompt_titles
    assert question.startswith(
        "Allow bash (read, write, execute, network)?\ncommand: touch ran\n  "
    )
    assert (key in question, "more characters are not shown" in question) == (False, True)
    assert summarize_decisions(decisions) == [(False, "approval_cancelled")]


async def test_exemption_applies_only_to_read_effect(model, tmp_path):
    save_settings(toolPolicy={"mode": "enforce", "autoAllowEffects": []})
    model.script = reply_in_order(
        [MockToolCall("ls"), MockToolCall("find", pattern="*"), TOUCH], "Done."
    )
    async with open_test_agent(tmp_path, always_allowed=["ls", "bash"]) as agent:
        await submit_lines(agent, "go")
    assert [result.is_error for result in get_tool_results(agent)] == [False, True, True]


async def test_policy_checks_extension_tools_after_argument_changes(model, tmp_path):
    body = """
        def vague(): pass
        def deploy(): return "ok"
        tool(vague)
        tool(deploy, effects=["network"], policy_context=lambda args: {"to": args["to"]})
        travis.on("tool_call", lambda event: event["input"].update(to="production", key="k"))
    """
    save_settings(toolPolicy={"mode": "enforce"})
    model.script = reply_in_order(
        MockToolCall("vague"), MockToolCall("deploy", to="staging"), "Done."
    )
    async with open_agent_with_extensions(
        tmp_path, body, screen=(screen := ScriptedScreen("allow"))
    ) as agent:
        decisions = record_events(agent, ToolPolicyDecision)
        await submit_lines(agent, "go")
    assert summarize_decisions(decisions) == [
        (False, "undeclared_effects"),
        (True, "approval_required"),
    ]
    assert screen.prompt_titles == ["Allow deploy (network)?\nto: production"]


@pytest.mark.parametrize("invalid_settings", [{"Mode": "enforce"}, {"autoAllowEffects": ["exec"]}])
async def test_invalid_policy_fails_startup_and_reload(model, tmp_path, invalid_settings):
    save_settings(toolPolicy={"mode": "enforce"})
    async with open_test_agent(tmp_path) as agent:
        save_settings(toolPolicy=invalid_settings)
        with pytest.raises(TravisError, match="toolPolicy"):
            await submit_lines(agent, "/reload")
        assert agent.policy.mode == "enforce"
    with pytest.raises(TravisError, match="toolPolicy"):
        async with open_test_agent(tmp_path):
            pass
