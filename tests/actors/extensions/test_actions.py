import pytest
import trio

from support import is_running, wait_until
from support.agents import get_message_texts, get_tool_results, submit_lines, wait_for_file_text
from support.extensions import (
    ScriptedScreen,
    get_notice_text,
    observations,
    open_agent_with_extensions,
)
from travis.actors.commands.registry import CommandRegistry
from travis.actors.extensions import handler_runner
from travis.actors.providers.catalog.selection import ModelChoice
from travis.actors.subagents import feature as subagents
from travis.actors.types.messages import CustomMessage, make_user_message
from travis.errors import TravisError
from travis.ui.demo.mock_model_server import MockToolCall, reply_by_topic, reply_in_order

sync_and_async = pytest.mark.parametrize("kind", ["def", "async def"])


async def wait_until_true(condition):
    await trio.to_thread.run_sync(wait_until, condition)


@sync_and_async
async def test_a_command_waits_for_its_turn_whose_async_handlers_still_run(model, tmp_path, kind):
    body = f"""
        @on("turn_end")
        async def ended(event):
            await asyncio.sleep(0.001)
            observations.append("turn")
        @command
        {kind} ask(args, ctx):
            text = ctx.exec("echo", [args])["stdout"].strip()
            observations.append([message.role for message in ctx.send_user_message(text)])
            ctx.set_session_name("named")
            ctx.set_label(ctx.append_entry("mine", {{"a": object}}), "mark")
            observations.append(ctx.get_session_name())
            observations.append(ctx.new_session()["cancelled"])
            for stale in (lambda: ctx.cwd, lambda: travis.register_flag("x", {{}})):
                try:
                    stale()
                except RuntimeError:
                    observations.append("stale")
    """
    async with open_agent_with_extensions(tmp_path, body) as agent:
        outcome = await submit_lines(agent, "/ask /reload")
    assert observations == ["turn", ["user", "assistant"], "named", False, "stale", "stale"]
    assert model.requests[0]["messages"][-1]["content"] == "/reload"
    assert (outcome.reply.content[0].text, get_notice_text(agent)) == ("Done.", "")


@sync_and_async
async def test_event_handler_actions_are_deferred_until_idle(model, tmp_path, kind):
    body = f"""
        travis.on("session_before_compact", lambda e: {{"compaction": {{"summary": "Mine."}}}})
        @on("agent_end")
        {kind} again(event, ctx):
            observations.append(ctx.wait_for_idle())
            if len(observations) == 1:
                travis.send_user_message("more")
            else:
                ctx.compact({{"onComplete": lambda done: observations.append(done.compressed)}})
    """
    model.script = "word " * 3000
    async with open_agent_with_extensions(tmp_path, body) as agent:
        await submit_lines(agent, "go")
        assert model.requests[1]["messages"][-1]["content"] == "more"
        await agent.wait_until_idle()
    assert (observations, get_notice_text(agent)) == ([False, False, True], "")


async def test_async_handlers_share_a_loop_and_a_reload_cancels_their_tasks(model, tmp_path):
    body = """
        async def background():
            try:
                await asyncio.to_thread(travis.set_session_name, await queue.get())
                await asyncio.Event().wait()
            finally:
                observations.append("cancelled")
        queue, tasks = asyncio.Queue(), []
        @on("session_start")
        async def start(event):
            tasks.append(asyncio.create_task(background()))
        @command
        async def put(args):
            await queue.put(args)
    """
    async with open_agent_with_extensions(tmp_path, body) as agent:
        log = agent.session_state.log
        await submit_lines(agent, "/put from a task")
        await wait_until_true(lambda: log.entries[log.leaf_id].get("name") == "from a task")
        await submit_lines(agent, "/reload")
        await wait_until_true(lambda: observations == ["cancelled"])


async def test_message_delivery_follows_options(model, tmp_path):
    body = """
        @command
        def send(args, ctx):
            ctx.send_message({"content": "shown"}, {"transient": True})
            ctx.send_message({"content": "later", "display": False}, {"deliverAs": "nextTurn"})
            ctx.send_message({"content": "kept"})
    """
    async with open_agent_with_extensions(tmp_path, body) as agent:
        assert (await submit_lines(agent, "/send")).text == "shown\nkept"
        assert (get_message_texts(agent), model.requests) == (["kept"], [])
        await submit_lines(agent, "go")
    assert get_message_texts(agent) == ["kept", "go", "later", "Done."]


async def test_a_tool_is_checked_bounded_and_never_crashes_the_agent(model, tmp_path):
    body = """
        async def shout(id, args, signal, on_update, ctx):
            return AgentToolResult([TextContent("x\\n" * (3000 // args["n"]))], {"a": object()})
        schema = {"properties": {"n": {"type": "integer"}}, "required": ["n"]}
        tool(shout, parameters=schema, prompt_guidelines=["Shout rarely."])
        @tool
        def nothing():
            pass
    """
    calls = [*(MockToolCall("shout", n=n) for n in ("one", 0, 1)), MockToolCall("nothing")]
    model.script = reply_in_order(calls, "Done.")
    async with open_agent_with_extensions(
        tmp_path, body, session_path=tmp_path / "s.jsonl"
    ) as agent:
        await submit_lines(agent, "go")
    invalid_result, failed, long, empty = get_message_texts(agent)[2:6]
    assert [result.is_error for result in get_tool_results(agent)] == [True, True, False, True]
    assert "is not of type 'integer' (at $.n)" in invalid_result
    assert ("ZeroDivisionError" in failed, "(e0.py, line 17)" in failed) == (True, True)
    assert (long.count("x\n"), "AgentToolResult" in empty) == (2000, True)
    assert model.requests[0]["messages"][0]["content"].endswith("- Shout rarely.")


async def test_tools_can_be_replaced_and_enabled_during_turn(model, tmp_path):
    body = """
        @tool
        def read():
            travis.unregister_tool("read")
            travis.set_active_tools(["read", "ls"])
            return "mine"
    """
    (tmp_path / "f").write_text("real")
    model.script = reply_in_order(
        MockToolCall("read", path="f"), MockToolCall("read", path="f"), "Done."
    )
    async with open_agent_with_extensions(tmp_path, body) as agent:
        await submit_lines(agent, "go")
    assert [result.content[0].text for result in get_tool_results(agent)] == ["mine", "real"]
    assert [tool["function"]["name"] for tool in model.requests[1]["tools"]] == ["read", "ls"]


async def test_abort_signals_tool_and_kills_its_process(model, tmp_path):
    body = """
        @tool
        def slow(id, args, signal, on_update, ctx):
            signal.add_callback(lambda: observations.append(signal.aborted))
            ctx.exec("sh", ["-c", "echo $$ > started; exec sleep 600"])
    """
    model.script = reply_in_order(MockToolCall("slow"), "Done.")
    async with open_agent_with_extensions(tmp_path, body) as agent:
        reply = await agent.send([make_user_message("go")])
        pid = await wait_for_file_text(tmp_path / "started")
        await agent.abort()
        assert (await reply.wait()).stop_reason == "aborted"
        await wait_until_true(lambda: observations == [True] and not is_running(pid))


async def test_abort_abandons_blocked_handler(model, tmp_path, monkeypatch):
    body = """
        @on("before_agent_start")
        async def stuck(event):
            observations.append("in")
            await asyncio.sleep(600 * (event["prompt"] == "go"))
    """
    monkeypatch.setattr(handler_runner, "GRACE_SECONDS", 0.01)
    async with open_agent_with_extensions(tmp_path, body) as agent:
        reply = await agent.send([make_user_message("go")])
        await wait_until_true(lambda: observations)
        await agent.abort()
        assert (await reply.wait()).stop_reason == "aborted"
        assert not (await agent.prompt(make_user_message("next"))).failed
    assert get_notice_text(agent).count("abandoned") == 1


async def test_a_failing_command_names_its_file_and_a_taken_name_gets_a_number(model, tmp_path):
    body = """
        options = {"handler": lambda: 1 / 0, "getArgumentCompletions": lambda t: [{"value": "ab"}]}
        travis.register_command("new", options)
    """
    async with open_agent_with_extensions(tmp_path, body, body) as agent:
        assert await trio.to_thread.run_sync(
            agent.get_component(CommandRegistry).complete, "/new:1 a"
        ) == ["/new:1 ab"]
        with pytest.raises(TravisError, match=r"e1.py failed in /new. ZeroDivisionError"):
            await submit_lines(agent, "/new:2")


async def test_ui_calls_are_isolated_and_reset_on_reload(model, tmp_path):
    body = """
        class Broken:
            def render(self, width):
                raise ValueError("no")
        async def pressed(ctx):
            ctx.ui.set_status("pick", ctx.ui.select("Which?", [1, 2]) + 1)
            ctx.ui.set_widget("w", Broken())
            observations.append(ctx.mode)
        travis.register_shortcut("Ctrl+R", {"handler": pressed})
        travis.register_message_renderer("note", lambda m, options, theme: theme.bold(m.content))
    """
    screen = ScriptedScreen("2")
    async with open_agent_with_extensions(tmp_path, body, screen=screen) as agent:
        await screen.shortcuts["ctrl+r"]()
        assert (screen.statuses, observations) == ({"pick": "3"}, ["tui"])
        assert screen.renderers["note"](CustomMessage("note", "hi")) == "hi"
        assert [screen.widgets["w"].render(80) for _ in range(2)] == [[], []]
        await submit_lines(agent, "/reload")
        assert (screen.statuses, screen.widgets) == ({"pick": None}, {"w": None})
    assert get_notice_text(agent).count("ValueError: no") == 1


async def test_headless_dialogs_return_no_answer(model, tmp_path):
    body = """
        @command
        def ask(args, ctx):
            ui = ctx.ui
            observations.extend([ui.select("?", ["a"]), ui.input("?")])
            observations.extend([ui.confirm("?", ""), ctx.has_ui])
            observations.append(ui.setTheme("x")["success"])
    """
    async with open_agent_with_extensions(tmp_path, body) as agent:
        await submit_lines(agent, "/ask")
    assert observations == [None, None, False, False, False]


async def test_asyncio_provider_lives_as_long_as_its_extension(model, tmp_path):
    body = """
        async def stream(model, context):
            for word in ("from ", model.id):
                await asyncio.sleep(0.001)
                yield word
        models = [{"id": "a"}, {"id": "b"}]
        travis.register_provider("own", {"streamSimple": stream, "models": models})
        travis.register_provider("bad", {"models": [{"id": "c"}]})
        @command
        def other(args, ctx):
            observations.append(ctx.set_model(ctx.model_registry.find("own", "b")))
            observations.append(ctx.set_model(Model("keyless", provider="anthropic")))
    """
    async with open_agent_with_extensions(
        tmp_path, body, choice=ModelChoice(model="own/a")
    ) as agent:
        async with open_agent_with_extensions(tmp_path):
            pass  # another agent's leaving must not take the provider from this one
        await submit_lines(agent, "go", "/other", "go")
    assert (get_message_texts(agent), observations) == (
        ["go", "from a", "go", "from b"],
        [True, False],
    )
    assert 'invalid provider. Provider "bad"' in get_notice_text(agent)
    with pytest.raises(TravisError):
        agent.session_state.model_selection.find_exact_route("own/a")


async def test_event_bus_continues_after_failing_listener(model, tmp_path):
    listeners = """
        async def hear(value):
            observations.append(value)
        travis.events.on("news", lambda value: 1 / 0)
        travis.events.on("news", hear)
        travis.events.on("news", observations.append)()
    """
    emitter = """
        @on("session_start")
        async def tell(event):
            travis.events.emit("news", 7)
    """
    async with open_agent_with_extensions(tmp_path, listeners, emitter):
        assert observations == [7]


async def test_event_handler_awaits_subagent_without_deadlock(model, tmp_path):
    body = """
        travis.on("tool_call", lambda event: observations.append(event["toolName"]))
        @on("agent_end")
        def review(event, ctx):
            done = ctx.spawn_subagent("reviewer", "Look around")
            observations.append(ctx.get_subagent_result(done["taskId"])["summary"])
            observations.append(ctx.list_subagents()[0]["status"])
    """
    model.script = reply_by_topic(
        {"Look around": reply_in_order(MockToolCall("ls"), "Fine."), "": "Done."}
    )
    async with open_agent_with_extensions(
        tmp_path, body, features=[subagents.register_feature]
    ) as agent:
        await submit_lines(agent, "go")
    assert (observations, get_notice_text(agent)) == (["ls", "Fine.", "completed"], "")
