import json
import signal
import subprocess
import threading

import pytest

from support import (
    BIN_DIRECTORY,
    fake_external_agents,
    is_running,
    run_cli,
    save_settings,
    wait_until,
    write_files,
)
from support.agents import (
    BLOCKING_BASH_CALL,
    get_message_texts,
    get_request_tool_names,
    get_tool_results,
    invoke_tool,
    invoke_tool_for_text,
    open_test_agent,
    record_events,
    submit_lines,
    wait_for_file_text,
    wait_until_async,
)
from travis.actors import background_jobs, subagents
from travis.actors.sessions.index import find_latest_session
from travis.actors.subagents import feature
from travis.actors.tools.edit import WRITE_TOOL
from travis.actors.tools.read import READ_TOOL
from travis.actors.types.events import SideRequest
from travis.actors.types.messages import extract_text, make_user_message
from travis.actors.types.ui_interface import Screen
from travis.errors import TravisError
from travis.paths import get_agent_directory
from travis.supervisor.sandbox import bubblewrap
from travis.supervisor.sandbox.workspace import WorkspaceSandbox
from travis.ui.demo.mock_model_server import MockToolCall, reply_by_topic, reply_in_order

SPAWN = MockToolCall("spawn_subagent", role="worker", goal="CHILD")
NOTE = MockToolCall("write", path="note.txt", content="hello")
VERDICT = {"type": "object", "required": ["ok"], "properties": {"ok": {"type": "boolean"}}}


def open_parent_agent(directory, **options):
    return open_test_agent(directory, features=[background_jobs, feature], **options)


@pytest.fixture
async def agent(model, tmp_path):
    async with open_parent_agent(tmp_path) as agent:
        yield agent


def save_role(**fields):
    write_files(
        get_agent_directory(), {"roles/checker.json": json.dumps({"name": "checker"} | fields)}
    )


def make_answer(output, **more):
    return json.dumps({"summary": "Checked.", "output": output} | more)


def test_delegate_command_runs_and_records_reviewer(model, tmp_path):
    spawn = MockToolCall(
        "spawn_subagent", role="reviewer", goal="CHILD", contextPack="mind the gap"
    )
    child = reply_in_order(NOTE, "Line 3 is wrong.")
    model.script = reply_by_topic({"CHILD": child, "": reply_in_order(spawn, "Passed on.")})
    done = run_cli("travis234", "Get an independent review.", cwd=tmp_path)
    first, child_request, _, last = model.requests
    assert (done.stdout, (tmp_path / "note.txt").read_text()) == ("Passed on.\n", "hello")
    assert "spawn_subagent" in get_request_tool_names(first)
    assert get_request_tool_names(child_request) == {
        "read",
        "grep",
        "find",
        "ls",
        "bash",
        "edit",
        "write",
    }
    assert "mind the gap" in str(child_request) and "Get an independent" not in str(child_request)
    assert last["messages"][-1]["content"].endswith("Files changed: note.txt\nLine 3 is wrong.")
    assert "Passed on." in find_latest_session(tmp_path).read_text()
    assert "(reviewer, completed" in run_cli("travis234", "-c", "/agents", cwd=tmp_path).stdout


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_subagents_command_ends_with_the_parent(model, tmp_path, number):
    model.script, start_marker_path = (
        reply_by_topic({"CHILD": BLOCKING_BASH_CALL, "": SPAWN}),
        tmp_path / "started",
    )
    argv = [BIN_DIRECTORY / "travis234", "use a subagent"]
    with subprocess.Popen(argv, cwd=tmp_path, stdin=subprocess.DEVNULL) as parent:
        pid = wait_until(lambda: start_marker_path.exists() and start_marker_path.read_text())
        parent.send_signal(number)
    wait_until(lambda: not is_running(pid))
    state = "failed" if number == signal.SIGKILL else "cancelled"
    assert f"(worker, {state}" in run_cli("travis234", "-c", "/agents", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("prompt", "wish"),
    [
        ("Fix the user agent header", None),
        ("Use a sub-agent for the docs", True),
        ("Delegate the tests. Do not touch the docs", True),
        ("Split the work among parallel workers", True),
        ("Don\u2019t use any subagents", False),
        ("I want an independent review, but without\nsubagents.", False),
        ("Do not delegate this", False),
        ('Fix <file name="/a.md">\nNever delegate.\n</file> with a subagent', True),
    ],
)
def test_delegation_intent_is_detected(prompt, wish):
    assert feature.detect_delegation_intent(prompt) is wish


async def test_tools_are_enabled_on_request_unless_opted_out(agent, model):
    lines = ["hi", "use subagents", "hi", "/subagents", "hi", "hi", "/subagents no subagents"]
    await submit_lines(agent, *lines)
    display_text = [
        "spawn_subagent" in get_request_tool_names(request) for request in model.requests
    ]
    assert display_text == [False, True, False, True, False, False]


async def test_reading_delegation_skill_enables_tools(agent, model):
    path = agent.resources.skills["subagent-delegation"].path
    model.script = reply_in_order(MockToolCall("read", path=str(path)), "Read.")
    await submit_lines(agent, "Lass das jemand anderen prüfen")
    assert ["spawn_subagent" in get_request_tool_names(request) for request in model.requests] == [
        False,
        True,
    ]


async def test_fourth_concurrent_subagent_is_queued(agent, model):
    gate = threading.Event()
    model.script = lambda exchange: gate.wait(200) and "Done."
    records = [await subagents.spawn(agent, "worker", "go", wait=False) for _ in range(4)]
    await wait_until_async(lambda: len(model.requests) == 3)
    assert [record.status for record in records] == ["running"] * 3 + ["queued"]
    gate.set()
    await wait_until_async(
        lambda: all(record.status == "completed" for record in subagents.list(agent))
    )


async def test_spawn_limit_and_usage_apply_to_parent_turn(agent, model):
    model.script = reply_by_topic(
        {"CHILD": reply_in_order(SPAWN, "Done."), "": reply_in_order([SPAWN] * 4, "Ok.")}
    )
    usage_events = record_events(agent, SideRequest)
    await submit_lines(agent, "use subagents")
    assert sorted(result.is_error for result in get_tool_results(agent)) == [False] * 3 + [True]
    tokens = sum(record.usage.total_tokens for record in subagents.list(agent))
    assert (len(usage_events), sum(event.usage.total_tokens for event in usage_events)) == (
        6,
        tokens,
    )
    assert sum("There is no tool 'spawn_subagent'" in str(r) for r in model.requests) == 3


@pytest.mark.parametrize("how", ["/agents cancel {}", "/cancel-agent {} enough", "/new", "abort"])
async def test_cancelling_subagent_kills_its_commands(agent, model, tmp_path, how):
    later = MockToolCall("spawn_subagent", role="worker", goal="CHILD", wait=how == "abort")
    model.script = reply_by_topic(
        {"CHILD": BLOCKING_BASH_CALL, "": reply_in_order(later, "Started.")}
    )
    own = await invoke_tool_for_text(agent, "bash", command="sleep 600 & echo $!")
    reply = await agent.send([make_user_message("use a subagent")])
    pid = await wait_for_file_text(tmp_path / "started")
    (record,) = subagents.list(agent)
    if how == "abort":
        await agent.abort()
    else:
        await reply.wait()
        assert "not had the result of:\nsubagent-" in get_message_texts(agent)[-2]
        await submit_lines(agent, how.format(record.task_id))
    await wait_until_async(lambda: record.status == "cancelled" and not is_running(pid))
    assert is_running(own)


async def test_a_background_delegation_is_steered_and_its_result_joins_the_conversation(
    model, tmp_path
):
    class Watched(Screen):
        has_ui = True

    model.script = reply_in_order(
        BLOCKING_BASH_CALL, lambda exchange: f"Heard {exchange.body['messages'][-1]}"
    )
    async with open_parent_agent(tmp_path, screen=Watched()) as agent:
        id = (await submit_lines(agent, "/delegate worker a private goal")).data["taskId"]
        await wait_for_file_text(tmp_path / "started")
        assert "private" not in (await submit_lines(agent, "/agents status")).format_text()
        await submit_lines(agent, f"/agents steer {id[:13]} use tabs")
        (tmp_path / "go").touch()
        await wait_until_async(lambda: "use tabs" in "".join(get_message_texts(agent)))
        assert "completed. 1 tool call" in (await submit_lines(agent, f"/agents inspect {id}")).text


async def test_a_timeout_and_a_provider_failure_are_results(agent, model):
    save_role(defaultTimeoutSeconds=1)
    model.script = BLOCKING_BASH_CALL
    timed_out_record = await subagents.spawn(agent, "checker", "go", timeout_seconds=3000)
    model.script = lambda exchange: exchange.send_body(b'{"error": {"message": "No credit"}}', 400)
    failed = await invoke_tool(agent, "spawn_subagent", role="worker", goal="go")
    assert (timed_out_record.status, timed_out_record.errors) == (
        "timeout",
        ["It timed out after 1 s."],
    )
    assert (failed.is_error, "No credit" in extract_text(failed.content)) == (True, True)


async def test_truncated_answer_can_be_expanded(agent, model):
    model.script = "x" * 7000 + "END"
    id = (await subagents.spawn(agent, "worker", "go")).task_id
    assert (await invoke_tool_for_text(agent, "get_subagent_result", taskId=id)).count("x") < 1010
    assert (
        await invoke_tool_for_text(agent, "expand_subagent_result", taskId=id, offset=6999)
        == "xEND"
    )


@pytest.mark.parametrize(
    ("fields", "left"),
    [
        ({"allowedTools": ["read", "bash", "spawn_subagent"], "canSpawn": True}, {"read"}),
        ({"allowedEffects": ["read"]}, {"read"}),
        ({"allowedTools": []}, set()),
        ({"allowedEffects": []}, set()),
        ({}, {"read", "write"}),
    ],
)
async def test_role_cannot_add_tools(model, tmp_path, fields, left):
    save_role(**fields)
    async with open_parent_agent(tmp_path, tools=[READ_TOOL, WRITE_TOOL]) as agent:
        await subagents.spawn(agent, "Checker", "go")
    assert get_request_tool_names(model.requests[0]) == left


async def test_disabled_bash_is_not_available_through_tmux_or_subagent(agent, model):
    agent.tools.set_active(["read"])
    save_role(allowedTools=["read", "bash", "tmux"])
    await submit_lines(agent, "use tmux")
    await subagents.spawn(agent, "checker", "use tmux")
    assert [get_request_tool_names(request) for request in model.requests] == [{"read"}] * 2


async def test_a_workers_subagent_does_not_outlast_its_turn(model, tmp_path):
    later = MockToolCall("spawn_subagent", role="worker", goal="CHILD", wait=False)
    model.script = reply_by_topic(
        {"CHILD": BLOCKING_BASH_CALL, "": reply_in_order(later, "Started.")}
    )
    async with open_parent_agent(tmp_path, unattended=True) as agent:
        await submit_lines(agent, "use a subagent")
        await wait_until_async(lambda: subagents.list(agent)[0].status == "cancelled")


async def test_skills_and_trusted_roles_restrict_tools(model, tmp_path):
    skill = "---\ndescription: Checks\nallowed-tools: Read, LS\n---\n"
    write_files(get_agent_directory(), {"skills/checker/SKILL.md": skill})
    role = {"name": "checker", "allowedTools": ["ls", "bash"], "context": ["rules.md"]}
    files = {"checker.json": json.dumps(role), "rules.md": "Be brief."}
    write_files(tmp_path / ".travis234/roles", files)
    for approve in (False, True):
        async with open_parent_agent(tmp_path, approve=approve) as agent:
            await subagents.spawn(agent, "checker", "go")
    recorded = [
        (get_request_tool_names(request), "Be brief." in str(request)) for request in model.requests
    ]
    assert recorded == [({"read", "ls"}, False), ({"ls"}, True)]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ('{"name": "checker", "allowedTools": [],}', "not valid JSON"),
        ("", "needs a `name`"),
        ('{"name": "checker", "allowed_tools": []}', "unknown field"),
        ('{"name": "checker", "context": ["../auth.json"]}', "outside the role's directory"),
        ('{"name": "checker", "resultSchema": {"type": "thing"}}', "not a JSON Schema"),
        ('{"name": "checker", "resultSchema": ' + '{"not":' * 40 + "{}" + "}" * 41, "32 deep"),
    ],
)
async def test_invalid_role_never_falls_back_to_untyped(agent, model, text, why):
    write_files(get_agent_directory(), {"roles/any name.json": text})
    with pytest.raises(TravisError, match=why):
        await subagents.spawn(agent, "checker", "go")
    assert model.requests == []


async def test_typed_answer_is_retried_once_and_saves_artifacts(agent, model):
    save_role(resultSchema=VERDICT, artifactPolicy="declared")
    good = make_answer(
        {"ok": True}, artifacts=["note.txt", str(get_agent_directory() / "roles/checker.json")]
    )
    model.script = reply_in_order(NOTE, "Looks fine.", f"Here:\n```json\n{good}\n```")
    record = await subagents.spawn(agent, "checker", "go")
    assert (record.status, record.structured_output) == ("completed", {"ok": True})
    assert [await invoke_tool_for_text(agent, "read", path=id) for id in record.artifacts] == [
        "hello"
    ]
    assert "outside the workspace" in record.errors[0]


async def test_invalid_answer_fails_without_fetching_schema(agent, model):
    model.script = make_answer({"ok": "yes"})
    for schema, why in ((VERDICT, "output.ok: 'yes' is not"), ({"$ref": model.url}, "not inside")):
        save_role(resultSchema=schema)
        record = await subagents.spawn(agent, "checker", "go")
        assert (record.status, record.structured_output) == ("failed", None)
        assert why in record.validation_errors[0]


async def test_a_subagent_asks_the_parents_approver(model, tmp_path):
    save_settings(toolPolicy={"mode": "enforce"})
    questions = []

    async def deny_request(question, choices):
        questions.append(question)
        return "deny"

    model.script = reply_in_order(NOTE, "Denied.")
    async with open_parent_agent(tmp_path, approver=deny_request) as agent:
        record = await subagents.spawn(agent, "worker", "go")
    assert (len(questions), record.files_changed, list(tmp_path.iterdir())) == (1, [], [])


async def test_subagent_uses_parent_sandbox(model, tmp_path):
    model.script = reply_in_order(NOTE, "Refused.")
    sandbox = WorkspaceSandbox("strict", bubblewrap.SandboxPolicy(readable_paths=(str(tmp_path),)))
    async with open_parent_agent(tmp_path, sandbox=sandbox) as agent:
        await subagents.spawn(agent, "worker", "go")
        with pytest.raises(TravisError, match="sandbox"):
            await subagents.spawn(agent, "worker", "go", backend="codex")
    assert "read-only in the sandbox" in str(model.requests[1])


async def test_codex_gets_only_its_key_and_no_more_than_the_role_allows(
    model, tmp_path, monkeypatch
):
    turns = (
        [
            fake_external_agents.READ_STDIN_STEP,
            *fake_external_agents.make_print_steps(fake_external_agents.make_codex_events(error)),
        ]
        for error in (None, "No quota")
    )
    logged = fake_external_agents.install_fake_agent(monkeypatch, "codex", *turns)
    monkeypatch.setenv("CODEX_API_KEY", "its own")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "another's")
    save_role(allowedTools=["read", "bash"])
    async with open_parent_agent(tmp_path) as agent:
        usage_events = record_events(agent, SideRequest)
        assert (await submit_lines(agent, "/delegate --codex worker list")).text.endswith(
            "All done."
        )
        failed = await subagents.spawn(agent, "checker", "go", backend="codex")
        save_role(allowedTools=["read"])
        with pytest.raises(TravisError, match="has no bash"):
            await subagents.spawn(agent, "checker", "go", backend="codex")
    assert [argv[-1] for argv in logged("argv")] == ["workspace-write", "read-only"]
    assert [name for name in logged("env")[0] if name.endswith("API_KEY")] == ["CODEX_API_KEY"]
    assert (failed.errors, usage_events[0].usage.total_tokens) == (["Codex: No quota"], 220)
