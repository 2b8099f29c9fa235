"""`travis234 mcp`, driven by the official client."""

import json
import os

import pytest
import trio
from mcp import Client, StdioServerParameters

from support import BIN_DIRECTORY, fake_external_agents, save_settings
from support.handoffs import CHECK_COMMAND, FIX_CALL, FIXED_SOURCE, REPORT_CALL, make_calc_project
from travis.mailbox.records import Run
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order
from travis.ui.servers.orchestration_mcp import create_orchestration_server
from travis.workers import api
from travis.workers.operations.handoff import build_run_records, save_run

PLAN = '[[task]]\nname = "a"\nprompt = "Go."\n'


async def call_tool(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content
    assert json.loads(result.content[0].text) == result.structured_content
    return result.structured_content


async def get_tool_error(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error, result.content
    return result.content[0].text


async def test_a_client_takes_a_task_from_handoff_to_landing(model, tmp_path):
    model.script = reply_in_order(MockToolCall("ask", question="Plus?"), FIX_CALL, REPORT_CALL)
    repo = make_calc_project(tmp_path)
    argv = ["mcp", "--cwd", str(repo), "--time-limit", "10m"]
    server = StdioServerParameters(
        command=str(BIN_DIRECTORY / "travis234"), args=argv, env=dict(os.environ)
    )
    async with Client(server) as client:
        run = await call_tool(
            client, "handoff", task="Fix add.", checks=[CHECK_COMMAND], name="calc"
        )
        question_status = await call_tool(client, "wait", seconds=200)
        assert (
            question_status["tasks"][0]["question"]["text"] == "Plus?"
            and not question_status["timedOut"]
        )
        assert "Only accepted work lands" in await get_tool_error(client, "land", id="calc")
        assert (await call_tool(client, "reply", id="calc", text="Yes."))["effect"] == "answered"
        task = await call_tool(client, "wait", id="calc", seconds=200)
        assert task["verdict"] == "verified" and task["checks"][0]["passed"]
        assert task["proof"] == [CHECK_COMMAND]
        assert "+    return a + b" in (await call_tool(client, "diff", id="calc"))["diff"]
        assert (await call_tool(client, "land", id=run["runId"]))["landed"]
        assert (await call_tool(client, "status"))["runs"][0]["tasks"][0]["landed"]
    assert (repo / "calc.py").read_text() == FIXED_SOURCE
    assert api.open_store().find_last(Run).budget.seconds == 600


async def test_model_cannot_answer_an_approval_request(tmp_path, monkeypatch):
    initial_steps = [
        *fake_external_agents.make_acp_handshake_steps(),
        fake_external_agents.ACP_EXPECT_PROMPT_STEP,
        ("run", "seq 9000 > long"),
    ]
    fake_external_agents.install_fake_agent(
        monkeypatch,
        "opencode",
        [
            *initial_steps,
            *fake_external_agents.ACP_PERMISSION_REQUEST_STEPS,
            *[fake_external_agents.ACP_EXPECT_RESPONSE_STEP] * 2,
        ],
    )
    plan = f'{PLAN}agent = "opencode-acp"\n[[task]]\nname = "b"\nprompt = "Go."\nafter = "a"\n'
    plan += 'agent = "opencode-acp"\nattempts = 9\n'
    async with Client(
        create_orchestration_server(api.RunOptions(working_directory=make_calc_project(tmp_path)))
    ) as client:
        run = await call_tool(client, "run_plan", plan=plan)
        assert api.open_store().find_last(Run).jobs == 2
        assert (
            "travis234 reply" in (await call_tool(client, "wait", id="a", seconds=200))["needsUser"]
        )
        assert "Only the user" in await get_tool_error(client, "reply", id="a", text="allow")
        assert (await call_tool(client, "wait", id="b", seconds=0.01))["timedOut"]
        with trio.move_on_after(0.2):
            await call_tool(client, "wait", id="b", seconds=600)
        first = await call_tool(client, "diff", id="a")
        rest = await call_tool(client, "diff", id="a", offset=first["length"] - 6)
        assert len(first["diff"]) == first["nextOffset"] and rest["diff"] == "+9000\n"
        assert len((await call_tool(client, "cancel", id=run["runId"]))["cancelled"]) == 2


async def test_tool_list_has_simple_schemas_and_no_accept_tool(tmp_path):
    save_settings(orchestration={"agents": {"mine": {"command": ["mine"]}}})
    async with Client(
        create_orchestration_server(api.RunOptions(working_directory=tmp_path))
    ) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    assert " ".join(tools) == "handoff run_plan status wait reply cancel diff land"
    assert {"codex", "mine"} < set(tools["handoff"].input_schema["properties"]["agent"]["enum"])
    for tool in tools.values():
        assert tool.description and "anyOf" not in json.dumps(tool.input_schema)


@pytest.mark.parametrize(
    ("tool", "arguments", "cause"),
    [
        ("accept", {"id": "a"}, "The tools are handoff"),
        ("handoff", {"task": "Go.", "max_workers": 4}, "<= 3"),
        ("handoff", {"task": "Go.", "check": "true"}, "unknown field `check`"),
        ("handoff", {"task": " "}, "some text"),
        ("handoff", {"task": "Go.", "agent": "eval"}, "`agent` must be one of travis"),
        ("run_plan", {}, "Give `plan` or `path`"),
        ("run_plan", {"path": "."}, "is not a file"),
        ("run_plan", {"path": "no\0.toml"}, "NUL"),
        ("run_plan", {"plan": PLAN + 'after = "a"'}, "line 1: dependency cycle"),
        ("run_plan", {"plan": PLAN + "budget = 9"}, "raises its budget"),
        ("wait", {"seconds": 1e9}, "<= 600"),
        ("cancel", {"id": "nothing"}, "No run or task"),
    ],
)
async def test_invalid_call_starts_no_run(tmp_path, tool, arguments, cause):
    save_settings(orchestration={"budget": {"usd": 1}})
    async with Client(
        create_orchestration_server(api.RunOptions(working_directory=make_calc_project(tmp_path)))
    ) as client:
        assert cause in await get_tool_error(client, tool, **arguments)
    assert not api.open_store().find(Run)


async def test_run_of_another_project_is_not_found(model, tmp_path):
    task_spec = api.parse_task_spec({"name": "a", "prompt": "Go."})
    records = build_run_records(
        [task_spec], api.RunOptions(working_directory=make_calc_project(tmp_path / "other"))
    )
    run = save_run(api.open_store(), *records)
    async with Client(
        create_orchestration_server(api.RunOptions(working_directory=tmp_path))
    ) as client:
        assert "another project" in await get_tool_error(client, "cancel", id=run.id)
