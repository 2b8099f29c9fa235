"""The session actor's messages, its read-only view, and when its log is synced."""

import os
import threading

import msgspec
import pytest
import trio

from support.agents import (
    BLOCKING_BASH_CALL,
    get_message_texts,
    open_test_agent,
    read_jsonl,
    record_events,
    wait_for_file_text,
)
from travis.actors.core import session_requests
from travis.actors.tools.base import ToolArguments, define_tool, text_result
from travis.actors.types import events
from travis.actors.types.messages import extract_text, make_user_message
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order


class FsyncBlocker:
    """Blocks the first `os.fsync` after the session file contains `marker`, until released."""

    def __init__(self, monkeypatch, session_path, marker):
        self.entered, self.released = threading.Event(), threading.Event()
        real_fsync = os.fsync

        def blocking_fsync(descriptor):
            if session_path.exists() and marker in session_path.read_text():
                self.entered.set()
                assert self.released.wait(30), "the trio loop was blocked"
            real_fsync(descriptor)

        monkeypatch.setattr(os, "fsync", blocking_fsync)

    async def wait_until_entered(self):
        assert await trio.to_thread.run_sync(self.entered.wait, 30)


async def test_tool_waits_for_fsync_of_its_call_while_loop_runs(model, tmp_path, monkeypatch):
    async def run_probe(args, workspace):
        return text_result(f"synced={blocker.released.is_set()}")

    path = tmp_path / "session.jsonl"
    blocker = FsyncBlocker(monkeypatch, path, '"toolCall"')
    model.script = reply_in_order(MockToolCall("probe"), "Done.")
    tools = [define_tool("probe", ToolArguments, run_probe, ("read",))]
    async with open_test_agent(tmp_path, session_path=path, tools=tools) as agent:
        tool_starts = record_events(agent, events.ToolStart)
        reply = await agent.send([make_user_message("go")])
        await blocker.wait_until_entered()
        assert await agent.steer(make_user_message("during fsync"))
        assert tool_starts == []
        blocker.released.set()
        await reply.wait()
    assert get_message_texts(agent)[2:] == ["synced=True", "during fsync", "Done."]


async def test_prompt_during_final_save_starts_next_turn(model, tmp_path, monkeypatch):
    async def append_note_once(_):
        agent.hooks.settle.clear()
        await agent.append_message(make_user_message("late note"))

    path = tmp_path / "session.jsonl"
    blocker = FsyncBlocker(monkeypatch, path, "late note")
    model.script = reply_in_order("First.", "Second.")
    async with open_test_agent(tmp_path, session_path=path) as agent:
        agent.hooks.settle.append(append_note_once)
        await agent.send([make_user_message("go")])
        await blocker.wait_until_entered()
        reply = await agent.send([make_user_message("again")], "steer")
        blocker.released.set()
        assert extract_text((await reply.wait()).content) == "Second."
    assert get_message_texts(agent) == ["go", "First.", "late note", "again", "Second."]


async def test_fsync_error_fails_turn_before_tool_runs(model, tmp_path, monkeypatch):
    def fail_after_tool_call(descriptor):
        if '"toolCall"' in path.read_text():
            raise OSError(5, "Input/output error")

    path = tmp_path / "session.jsonl"
    model.script = reply_in_order(MockToolCall("write", path="output", content="x"))
    async with open_test_agent(tmp_path, session_path=path) as agent:
        monkeypatch.setattr(os, "fsync", fail_after_tool_call)
        with pytest.raises(TravisError) as raised:
            await agent.prompt(make_user_message("go"))
    assert raised.value.code == ErrorCode.CANNOT_SAVE
    assert not (tmp_path / "output").exists()


async def test_steer_starts_no_turn_when_idle(model, tmp_path):
    async with open_test_agent(tmp_path) as agent:
        assert not await agent.steer(make_user_message("ignored"))
        assert await agent.wait_until_idle() is None
    assert (agent.session_state.messages, agent.session_state.steering) == ([], ())


async def test_withdraw_removes_only_the_given_message_object(model, tmp_path):
    model.script = reply_in_order(BLOCKING_BASH_CALL, "Done.")
    retained_message = make_user_message("same text")
    withdrawn_message = msgspec.structs.replace(retained_message)
    async with open_test_agent(tmp_path) as agent:
        reply = await agent.send([make_user_message("go")])
        await wait_for_file_text(tmp_path / "started")
        await agent.send([retained_message, withdrawn_message], "steer")
        request = session_requests.Withdraw([withdrawn_message])
        assert await agent.post(request).wait() == [withdrawn_message]
        assert await agent.ask(request) == []
        (tmp_path / "go").touch()
        await reply.wait()
    assert get_message_texts(agent).count("same text") == 1


async def test_append_entry_is_allowed_during_turn_but_reconfigure_is_not(model, tmp_path):
    model.script, path = reply_in_order(BLOCKING_BASH_CALL), tmp_path / "session.jsonl"
    async with open_test_agent(tmp_path, session_path=path) as agent:
        await agent.send([make_user_message("go")])
        await wait_for_file_text(tmp_path / "started")
        entry = await agent.append_entry("custom", customType="note", sync=True)
        assert entry in read_jsonl(path)
        with pytest.raises(TravisError) as raised:
            await agent.reconfigure(session_requests.SetParams({"seed": 1}))
        await agent.abort_and_wait()
    assert raised.value.code == ErrorCode.BUSY_SESSION


async def test_view_cannot_change_history_or_queues(model, tmp_path):
    async with open_test_agent(tmp_path) as agent:
        await agent.prompt(make_user_message("go"))
        agent.session_state.messages.clear()
        with pytest.raises(AttributeError):
            agent.session_state.steering = [make_user_message("injected")]
        assert get_message_texts(agent) == ["go", "Done."]


async def test_first_model_middleware_is_outermost(model, tmp_path):
    def make_middleware(suffix):
        async def append_suffix(request, send_request):
            context = msgspec.structs.replace(
                request.context, system=request.context.system + suffix
            )
            return await send_request(msgspec.structs.replace(request, context=context))

        return append_suffix

    middleware = [make_middleware(" outer"), make_middleware(" inner")]
    async with open_test_agent(tmp_path, model_middleware=middleware) as agent:
        await agent.prompt(make_user_message("go"))
    assert model.requests[0]["messages"][0]["content"].endswith(" outer inner")
