import itertools

import pytest

from support import REPOSITORY_ROOT, write_files
from support.agents import get_message_texts, get_tool_results, read_jsonl, submit_lines
from support.extensions import (
    get_notice_text,
    observations,
    open_agent_with_extensions,
    save_extension,
)
from travis.actors.extensions.api import EVENT_NAMES
from travis.actors.providers.catalog.selection import ModelChoice
from travis.errors import TravisError
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order

LISTENER = f"""
    for name in {EVENT_NAMES}:
        travis.on(name, observations.append)
    @tool
    def echo(id, args, signal, on_update):
        on_update(AgentToolResult([TextContent("half")]))
        return AgentToolResult([TextContent("whole")])
"""
LONG = "word " * 2000


def get_observed_events(name):
    return [event for event in observations if event["type"] == name]


async def test_a_prompts_events_come_in_the_documented_order(model, tmp_path):
    model.script = reply_in_order(MockToolCall("echo"), "Done.")
    async with open_agent_with_extensions(tmp_path, LISTENER) as agent:
        await submit_lines(agent, "go")
    request = "context before_provider_request before_provider_headers after_provider_response"
    reply = f"{request} message_start message_update message_end"
    assert [name for name, _ in itertools.groupby(e["type"] for e in observations)] == (
        f"""session_start resources_discover input before_agent_start agent_start
        turn_start message_start message_end {reply}
        tool_execution_start tool_call tool_execution_update tool_result tool_execution_end
        message_start message_end turn_end turn_start {reply} turn_end
        agent_end agent_settled session_shutdown"""
    ).split()
    assert [event["turnIndex"] for event in get_observed_events("turn_end")] == [0, 1]
    assert (
        get_observed_events("tool_execution_update")[0]["partialResult"].content[0].text == "half"
    )
    assert get_observed_events("message_update")[-2]["assistantMessageEvent"].delta == "Done."


async def test_every_event_of_the_guide_fires(model, tmp_path):
    thinker = """
        models = [{"id": name, "reasoning": True} for name in "ab"]
        travis.register_provider("lab", {"baseUrl": URL, "models": models})
    """.replace("URL", repr(model.url))
    write_files(tmp_path, {".mcp.json": "{}"})
    model.script = reply_in_order(MockToolCall("echo"), "Done.")
    choice = ModelChoice(models=("lab/a", "lab/b"))
    async with open_agent_with_extensions(tmp_path, LISTENER, thinker, choice=choice) as agent:
        await submit_lines(agent, LONG, "!true", "/name it", "/model next", "/params thinking high")
        model.script = "Done."
        first = agent.session_state.entry_ids[0]
        await submit_lines(
            agent,
            LONG,
            "/compact tests",
            "/clone",
            f"/tree {first} summarize why",
            "/new",
            "/reload",
        )
    assert {event["type"] for event in observations} == set(EVENT_NAMES)
    guide = (REPOSITORY_ROOT / "actors/extensions/guide.md").read_text()
    assert (len(EVENT_NAMES), [name for name in EVENT_NAMES if f"| `{name}` |" not in guide]) == (
        33,
        [],
    )
    assert [e["reason"] for e in get_observed_events("session_start")] == [
        "startup",
        "fork",
        "new",
        "reload",
    ]
    assert [e["reason"] for e in get_observed_events("session_shutdown")] == [
        "fork",
        "new",
        "reload",
        "quit",
    ]
    selected = [
        (e["previousModel"].id, e["model"].id, e["source"])
        for e in get_observed_events("model_select")
    ]
    assert selected[:2] == [("a", "b", "cycle"), ("b", "a", "restore")]
    assert get_observed_events("session_before_compact")[0]["customInstructions"] == "tests"
    assert get_observed_events("session_before_fork")[0]["position"] == "at"
    moving = get_observed_events("session_before_tree")[0]["preparation"]
    assert (moving["userWantsSummary"], moving["customInstructions"]) == (True, "why")
    assert get_observed_events("thinking_level_select")[0]["previousLevel"] == "off"
    assert (
        get_observed_events("session_before_tree")[0]["preparation"]["entriesToSummarize"][0]["id"]
        == first
    )


async def test_chained_results_change_request_but_not_history(model, tmp_path):
    changer = """
        travis.on("input", lambda e: {"action": "transform", "text": e["text"] + "!"})
        @on("before_agent_start")
        async def opening(event, ctx):
            note = {"customType": "note", "content": "hidden"}
            return {"systemPrompt": ctx.get_system_prompt() + "+", "message": note}
        @on("context")
        def context(event):
            event["messages"][0].content[0].text += "?"
            return {"messages": [m for m in event["messages"] if m.role != "custom"]}
        travis.on("before_provider_request", lambda e: {**e["payload"], "seed": 7})
        @on("before_provider_headers")
        def headers(event):
            event["headers"].update({"X-Team": "a", "Authorization": None})
    """

    def record_headers(exchange):
        headers.update(exchange.headers)
        return "Done."

    headers, model.script = {}, record_headers
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAVIS234_WORKER_LLM_API_KEY", "key")
        async with open_agent_with_extensions(tmp_path, changer, changer) as agent:
            await submit_lines(agent, "go")
    system, prompt = model.requests[0]["messages"]
    assert (system["content"][-2:], prompt["content"]) == ("++", "go!!??")
    assert get_message_texts(agent) == ["go!!", "hidden", "hidden", "Done."]
    assert (model.requests[0]["seed"], headers["x-team"]) == (7, "a")
    assert "authorization" not in headers


async def test_input_event_receives_prompts_but_not_commands(model, tmp_path):
    async with open_agent_with_extensions(
        tmp_path, 'travis.on("input", lambda e: {"action": "handled"})'
    ) as agent:
        assert (await submit_lines(agent, "go", "/name kept")).data == "kept"
    assert model.requests == []


async def test_tool_call_handler_blocks_or_modifies_call(model, tmp_path):
    guard = """
        @on("tool_call")
        async def guard(event):
            await asyncio.sleep(0)
            path = event["input"]["path"]
            event["input"]["content"] = {"changed": "new", "blocked": ""}[path]
            return {"block": path == "blocked", "reason": "Not there."}
        travis.on("tool_result", lambda e: {"content": [TextContent(text="rewritten")]})
    """
    names = ("blocked", "failing", "changed")
    model.script = reply_in_order(
        [MockToolCall("write", path=name, content="old") for name in names], "Done."
    )
    async with open_agent_with_extensions(tmp_path, guard) as agent:
        await submit_lines(agent, "go")
    assert [result.is_error for result in get_tool_results(agent)] == [True, True, False]
    blocked, failing, changed = get_message_texts(agent)[2:5]
    assert (blocked, changed, "KeyError" in failing) == ("Not there.", "rewritten", True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"changed": "new"}


@pytest.mark.parametrize(
    ("event", "answer"),
    [
        ("message_end", "{'message': UserMessage('x')} if e['message'].role != 'user' else None"),
        ("context", "{'messages': 5}"),
        ("input", "{'action': 'transform', 'text': 5}"),
        ("before_agent_start", "{'message': {'content': 5}}"),
        ("before_provider_request", "[]"),
        ("resources_discover", "{'skillPaths': [5]}"),
        ("turn_start", "exit()"),
    ],
)
async def test_invalid_handler_result_is_reported_once(model, tmp_path, event, answer):
    async with open_agent_with_extensions(tmp_path) as agent:
        save_extension(f"travis.on({event!r}, lambda e: {answer})")
        await submit_lines(agent, "/reload", "go", "go")
    assert get_message_texts(agent) == ["go", "Done."] * 2
    assert get_notice_text(agent).count(f"one.py failed in {event}") == 1


async def test_replacement_message_is_saved(model, tmp_path):
    shout = """
        @on("message_end")
        def shout(event):
            if isinstance(event["message"], AssistantMessage):
                content = [TextContent(type="text", text="DONE")]
                return {"message": dataclasses.replace(event["message"], content=content)}
    """
    async with open_agent_with_extensions(
        tmp_path, shout, session_path=tmp_path / "s.jsonl"
    ) as agent:
        await submit_lines(agent, "go")
    assert read_jsonl(tmp_path / "s.jsonl")[-1]["message"]["content"][0]["text"] == "DONE"


@pytest.mark.parametrize(
    ("event", "line"), [("switch", "/new"), ("fork", "/clone"), ("compact", "/compact deep")]
)
async def test_cancelled_change_leaves_session_unchanged(model, tmp_path, event, line):
    refusal = f'travis.on("session_before_{event}", lambda e: {{"cancel": True}})'
    async with open_agent_with_extensions(tmp_path, refusal, LISTENER) as agent:
        await submit_lines(agent, LONG)
        log = agent.session_state.log
        with pytest.raises(TravisError, match="cancelled"):
            await submit_lines(agent, line)
        assert (agent.session_state.log, len(get_message_texts(agent))) == (log, 2)
        assert get_observed_events("session_shutdown") == []


async def test_extension_summary_avoids_model_request(model, tmp_path):
    own = 'travis.on("session_before_compact", lambda e: {"compaction": {"summary": "Mine."}})'
    async with open_agent_with_extensions(tmp_path, own, LISTENER) as agent:
        await submit_lines(agent, LONG, "/compact deep")
    assert (len(model.requests), "Mine." in get_message_texts(agent)[0]) == (1, True)
    assert get_observed_events("session_compact")[0]["fromExtension"]


async def test_shutdown_writes_to_the_old_session_and_a_failed_switch_starts_again(model, tmp_path):
    shutdown_entry = (
        'travis.on("session_shutdown", lambda e, ctx: ctx.append_entry("bye", e["reason"]))'
    )
    write_files(tmp_path, {"bad.jsonl": "no session"})
    async with open_agent_with_extensions(
        tmp_path, shutdown_entry, LISTENER, session_path=tmp_path / "s.jsonl"
    ) as agent:
        with pytest.raises(TravisError):
            await submit_lines(agent, "/import bad.jsonl")
        await submit_lines(agent, "/new")
    assert [e["data"] for e in read_jsonl(tmp_path / "s.jsonl") if "data" in e] == ["resume", "new"]
    assert [e["reason"] for e in get_observed_events("session_start")] == [
        "startup",
        "reload",
        "new",
    ]


@pytest.mark.parametrize(
    ("answer", "output"),
    [
        ('{"result": {"output": "mine", "exitCode": 0}}', "mine"),
        ('{"commandPrefix": "X=set"}', "set"),
        ('{"operations": {"exec": lambda line, cwd, o: o.on_data(line.encode())}}', "echo $X"),
    ],
)
async def test_user_bash_handler_can_replace_execution(model, tmp_path, answer, output):
    async with open_agent_with_extensions(
        tmp_path, f'travis.on("user_bash", lambda e: {answer})'
    ) as agent:
        assert (await submit_lines(agent, "!echo $X")).text == output
    assert output in get_message_texts(agent)[0]


async def test_discovered_resources_are_in_the_first_prompt(model, tmp_path):
    write_files(tmp_path, {"s/lint/SKILL.md": "---\ndescription: Lints\n---\n", "p/hi.md": "Hi!"})
    discovered = """
        travis.on("resources_discover", lambda e: {"skillPaths": ["s"], "promptPaths": ["p"]})
    """
    async with open_agent_with_extensions(tmp_path, discovered) as agent:
        await submit_lines(agent, "/hi")
    system, prompt = (message["content"] for message in model.requests[0]["messages"])
    assert ("Lints" in system, prompt) == (True, "Hi!")
