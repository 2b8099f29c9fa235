import json

import msgspec
import pytest
import trio

from support import is_running, make_repo, save_settings, wait_until, write_files
from support.agents import (
    BLOCKING_BASH_CALL,
    get_message_texts,
    get_tool_results,
    open_test_agent,
    record_events,
    run_tool_calls,
    wait_for_file_text,
)
from travis.actors.agent import BUILT_IN_TOOLS
from travis.actors.providers.apis import openai_chat
from travis.actors.tools.base import ToolArguments, define_tool, text_result
from travis.actors.types import events
from travis.actors.types.messages import INTERRUPTED_CALL_TEXT, extract_text, make_user_message
from travis.errors import TravisError
from travis.mailbox.actor_mailbox import ActorDownError
from travis.supervisor.tree import ChildSpec
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order


def get_restart_counts(nodes):
    restart_counts = {node.id: node.restarts for node in nodes if node.restarts}
    for node in nodes:
        restart_counts |= get_restart_counts(node.children)
    return restart_counts


async def test_tool_round_emits_events_in_order(model, tmp_path):
    model.script, recorded_events = reply_in_order(MockToolCall("ls"), "Empty."), []
    async with open_test_agent(tmp_path) as agent:
        agent.subscribe(lambda event: recorded_events.append(type(event).__name__))
        reply = await agent.prompt(make_user_message("What is here?"))
    assert extract_text(reply.content) == "Empty."
    message = ["MessageStart", "MessageEnd"]
    expected = [
        *("AgentStart", "TurnStart", *message, *message, "ToolStart", "ToolEnd", *message),
        *("TurnEnd", "TurnStart", *message, "TurnEnd", "AgentEnd", "AgentSettled"),
    ]
    assert [name for name in recorded_events if name in expected] == expected


async def test_concurrent_tool_calls_return_results_in_call_order(model, tmp_path):
    results = await run_tool_calls(
        model,
        tmp_path,
        MockToolCall(
            "bash", command="until [ -e second ]; do sleep 0.01; done; echo first", timeout=60
        ),
        MockToolCall("bash", command="touch second; echo second"),
    )
    assert results == [("first\n", False), ("second\n", False)]


async def test_command_sees_only_earlier_writes(model, tmp_path):
    results = await run_tool_calls(
        model,
        tmp_path,
        MockToolCall("write", path="f", content="one"),
        MockToolCall("bash", command="sleep 0.05; cat f"),
        MockToolCall("write", path="f", content="two"),
    )
    assert (results[1][0], (tmp_path / "f").read_text()) == ("one", "two")


async def test_invalid_tool_calls_become_error_results(model, tmp_path):
    truncated_call = MockToolCall("bash")
    truncated_call.function["arguments"] = '{"command": "touch ran'
    results = await run_tool_calls(
        model, tmp_path, MockToolCall("fly"), MockToolCall("read"), truncated_call
    )
    assert [error for _, error in results] == [True] * 3
    assert "no tool 'fly'" in results[0][0]
    assert "`path`" in results[1][0]
    assert not (tmp_path / "ran").exists()


async def test_tool_actor_crash_does_not_affect_concurrent_call(model, tmp_path):
    async def raise_key_error(args, workspace):
        raise KeyError("bug")

    model.script = reply_in_order(
        [MockToolCall("buggy"), MockToolCall("bash", command="echo fine")], "Went on."
    )
    tools = [*BUILT_IN_TOOLS, define_tool("buggy", ToolArguments, raise_key_error, ("read",))]
    async with open_test_agent(tmp_path, tools=tools) as agent:
        reply = await agent.prompt(make_user_message("go"))
        assert list(get_restart_counts(agent.tree.snapshot()).values()) == [1]
    crash_text, sibling_text = (extract_text(result.content) for result in get_tool_results(agent))
    assert ("KeyError" in crash_text, sibling_text, extract_text(reply.content)) == (
        True,
        "fine\n",
        "Went on.",
    )


async def test_request_is_resent_after_model_actor_crash(model, tmp_path, monkeypatch):
    def crash_once(draft):
        monkeypatch.setattr(openai_chat, "create_event_handler", create_event_handler)
        raise KeyError("bug")

    create_event_handler, recorded_events = openai_chat.create_event_handler, []
    monkeypatch.setattr(openai_chat, "create_event_handler", crash_once)
    async with open_test_agent(tmp_path) as agent:
        agent.subscribe(recorded_events.append)
        assert extract_text((await agent.prompt(make_user_message("go"))).content) == "Done."
        assert get_restart_counts(agent.tree.snapshot()) == {"model": 1}
    assert events.ActorCrashed("model", "KeyError('bug')") in recorded_events


async def test_session_restart_repeats_no_tool_call(model, tmp_path):
    def crash_after_the_tool(event):
        if isinstance(event, events.ToolEnd):
            raise KeyError("bug")

    model.script = reply_in_order(MockToolCall("bash", command="echo ran >> count"), "Done.")
    async with open_test_agent(tmp_path) as agent:
        unsubscribe = agent.subscribe(crash_after_the_tool)
        with pytest.raises(ActorDownError):
            await agent.prompt(make_user_message("go"))
        unsubscribe()
        await agent.prompt(make_user_message("again"))
    assert (tmp_path / "count").read_text() == "ran\n"
    assert model.requests[-1]["messages"][-2]["content"] == INTERRUPTED_CALL_TEXT


async def test_abort_kills_command_and_leaves_session_usable(model, tmp_path):
    model.script = reply_in_order(MockToolCall("bash", command="echo $$ > pid; sleep 600"), "Back.")
    async with open_test_agent(tmp_path) as agent:
        reply = await agent.send([make_user_message("go")])
        pid = await wait_for_file_text(tmp_path / "pid")
        with pytest.raises(TravisError, match="turn is running"):
            await agent.send([make_user_message("more")])
        assert await agent.abort()
        assert (await reply.wait()).stop_reason == "aborted"
        await trio.to_thread.run_sync(wait_until, lambda: not is_running(pid))
        assert extract_text((await agent.prompt(make_user_message("again"))).content) == "Back."


async def test_steering_is_delivered_before_follow_ups(model, tmp_path):
    model.script = reply_in_order(BLOCKING_BASH_CALL, "First.", "Second.")
    async with open_test_agent(tmp_path) as agent:
        reply = await agent.send([make_user_message("start")])
        await wait_for_file_text(tmp_path / "started")
        await agent.send([make_user_message("later")], "follow_up")
        await agent.send([make_user_message("steer")], "steer")
        (tmp_path / "go").touch()
        await reply.wait()
    tail = [message["content"] for message in model.requests[-1]["messages"][-3:]]
    assert tail == ["steer", "First.", "later"]


async def test_the_session_is_saved_as_version_3_and_reopens(model, tmp_path):
    path = tmp_path / "sessions" / "s.jsonl"
    await run_tool_calls(model, tmp_path, MockToolCall("ls"), session_path=path)
    header, *entries = map(json.loads, path.read_text().splitlines())
    assert (header["type"], header["version"], header["cwd"]) == ("session", 3, str(tmp_path))
    assert [entry["parentId"] for entry in entries] == [None, *(e["id"] for e in entries[:-1])]
    assert path.stat().st_mode & 0o777 == 0o600
    async with open_test_agent(tmp_path, session_path=path) as agent:
        assert len(agent.session_state.messages) == 4


async def test_instruction_files_load_only_from_inside_repository(model, tmp_path):
    write_files(tmp_path, {"AGENTS.md": "outside", "private": "private key"})
    repo = make_repo(tmp_path / "repo", {"AGENTS.md": "root rule", "a/CLAUDE.md": "inner rule"})
    (repo / "a/b").mkdir()
    (repo / "a/b/AGENTS.md").symlink_to(tmp_path / "private")
    await run_tool_calls(model, repo / "a/b", MockToolCall("ls"))
    system = model.requests[0]["messages"][0]["content"]
    assert system.index("root rule") < system.index("inner rule")
    assert "outside" not in system
    assert "private key" not in system


@pytest.mark.parametrize("ending", ["aborted", "error"])
async def test_queued_messages_are_saved_when_turn_fails(model, tmp_path, ending):
    model.script = reply_in_order(
        BLOCKING_BASH_CALL, lambda exchange: exchange.send_body(b"{}", 400)
    )
    async with open_test_agent(tmp_path) as agent:
        saved = record_events(agent, events.MessageEnd)
        reply = await agent.send([make_user_message("start")])
        await wait_for_file_text(tmp_path / "started")
        await agent.send([make_user_message("later")], "follow_up")
        await agent.abort() if ending == "aborted" else (tmp_path / "go").touch()
        assert (await reply.wait()).stop_reason == ending
        assert get_message_texts(agent)[-1] == extract_text(saved[-1].message.content) == "later"


async def test_prompt_after_abort_starts_new_turn(model, tmp_path):
    model.script = reply_in_order(BLOCKING_BASH_CALL, "Answered.")
    async with open_test_agent(tmp_path) as agent:
        first = await agent.send([make_user_message("start")])
        await wait_for_file_text(tmp_path / "started")
        await agent.abort()
        second = await agent.prompt(make_user_message("instead"))
    assert ((await first.wait()).stop_reason, extract_text(second.content)) == (
        "aborted",
        "Answered.",
    )


async def test_message_queued_during_terminating_tool_gets_reply(model, tmp_path):
    async def report_result(args, workspace):
        await agent.send([make_user_message("one more thing")], "follow_up")
        return text_result("Reported.", terminate=True)

    model.script = reply_in_order(MockToolCall("finish"), "Noted.")
    async with open_test_agent(
        tmp_path, tools=[define_tool("finish", ToolArguments, report_result, ("read",))]
    ) as agent:
        assert extract_text((await agent.prompt(make_user_message("go"))).content) == "Noted."


async def test_wait_until_idle_includes_turn_started_by_attachment(model, tmp_path):
    def attach_child(agent):
        async def run_child(child_context):
            with agent.hold_activity():
                child_context.mark_ready()
                await first_ended.wait()
                await agent.send([make_user_message("report")], "follow_up")
            await trio.sleep_forever()

        return ChildSpec("reporter", run_child)

    model.script, first_ended = reply_in_order("First.", "Second."), trio.Event()
    async with open_test_agent(
        tmp_path, attachments=[attach_child], instructions="Be brief."
    ) as agent:
        await agent.prompt(make_user_message("go"))
        first_ended.set()
        assert extract_text((await agent.wait_until_idle()).content) == "Second."
    assert model.requests[0]["messages"][0]["content"].endswith("Be brief.")


async def test_operations_and_turns_exclude_each_other(model, tmp_path):
    model.script, operation_started, release = (
        reply_in_order(BLOCKING_BASH_CALL, "Done.", "Later."),
        trio.Event(),
        trio.Event(),
    )

    async def run_blocked_operation():
        operation_started.set()
        await release.wait()

    async with open_test_agent(tmp_path) as agent, trio.open_nursery() as nursery:
        reply = await agent.send([make_user_message("start")])
        with pytest.raises(TravisError, match="turn is running"):
            await agent.compact()
        (tmp_path / "go").touch()
        await reply.wait()
        nursery.start_soon(agent.run_operation, run_blocked_operation)
        await operation_started.wait()
        later = await agent.send([make_user_message("then")], "steer")
        release.set()
        assert extract_text((await later.wait()).content) == "Later."


async def test_hooks_modify_requests_calls_and_results(model, tmp_path):
    async def replace_system_prompt(context):
        return msgspec.structs.replace(context, system="SHOUT")

    async def reject_bash(tool_use):
        if tool_use.call.name == "bash":
            raise TravisError("blocked", "No shell.")
        return tool_use

    async def replace_result(pair):
        return pair[0], text_result("Rewritten.")

    model.script = reply_in_order(
        [MockToolCall("bash", command="touch ran"), MockToolCall("ls")], "Done."
    )
    async with open_test_agent(tmp_path) as agent:
        hooks = agent.hooks
        hooks.context.append(replace_system_prompt)
        hooks.tool_call.append(reject_bash)
        hooks.tool_result.append(replace_result)
        await agent.prompt(make_user_message("go"))
    assert get_message_texts(agent)[2:4] == ["No shell.", "Rewritten."]
    assert model.requests[0]["messages"][0]["content"] == "SHOUT"
    assert not (tmp_path / "ran").exists()


async def test_project_cannot_relax_enforced_policy(model, tmp_path):
    save_settings(toolPolicy={"mode": "enforce"})
    permissive_settings = {
        "toolPolicy": {"mode": "disabled", "autoAllowEffects": ["read", "write"]}
    }
    write_files(tmp_path, {".travis234/settings.json": json.dumps(permissive_settings)})
    calls = (MockToolCall("write", path="f", content="x"), MockToolCall("ls"))
    results = await run_tool_calls(model, tmp_path, *calls, approve=True)
    assert [error for _, error in results] == [True, False]
    assert not (tmp_path / "f").exists()
