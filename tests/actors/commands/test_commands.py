import json
import os
import shutil

import pytest
import trio

from support import REPOSITORY_ROOT, get_fixture_path, is_running, save_settings, write_files
from support.agents import (
    BLOCKING_BASH_CALL,
    PNG_BYTES,
    get_message_texts,
    open_test_agent,
    read_jsonl,
    record_events,
    submit_lines,
    wait_for_file_text,
)
from travis.actors.commands.command import Command, CommandResult
from travis.actors.commands.input_parser import interpret_input
from travis.actors.commands.registry import BUILT_IN_COMMANDS, CommandRegistry
from travis.actors.providers.catalog.selection import ModelChoice
from travis.actors.sessions.log import generate_session_path, open_session_log
from travis.actors.types import events
from travis.actors.types.messages import make_user_message
from travis.errors import TravisError
from travis.ui.demo.mock_model_server import reply_in_order


@pytest.fixture
def path(tmp_path):
    return generate_session_path(tmp_path)


@pytest.fixture
def model_catalog(model, home, monkeypatch):
    """Define three models on the mock server: one with reasoning and one with vision."""
    monkeypatch.delenv("TRAVIS234_WORKER_LLM_BASE_URL")
    monkeypatch.delenv("TRAVIS234_WORKER_LLM_MODEL")
    listed = [
        {"id": "plain"},
        {"id": "thinker", "reasoning": True},
        {"id": "seer", "input": ["text", "image"]},
    ]
    lab = {"baseUrl": model.url, "apiKey": "none", "api": "openai-completions", "models": listed}
    write_files(home, {".travis234/agent/models.json": json.dumps({"providers": {"lab": lab}})})


def install_fake_program(directory, name, script, monkeypatch):
    write_files(directory, {f"bin/{name}": f"#!/bin/sh\n{script}\n"})
    (directory / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory / 'bin'}{os.pathsep}{os.environ['PATH']}")


def find_entry_id(agent, text):
    return agent.session_state.entry_ids[get_message_texts(agent).index(text)]


async def test_tree_navigation_persists_and_keeps_other_branches(model, tmp_path, path):
    async with open_test_agent(tmp_path, session_path=path) as agent:
        await submit_lines(agent, "one", "two")
        old_leaf = agent.session_state.log.leaf_id
        assert (await submit_lines(agent, f"/tree {find_entry_id(agent, 'two')}")).draft == "two"
    async with open_test_agent(tmp_path, session_path=path) as agent:
        assert get_message_texts(agent) == ["one", "Done."]
        output = (
            await submit_lines(agent, "three", f"/label {old_leaf} first try", "/tree")
        ).format_text()
        assert f"  {old_leaf}    [first try] assistant" in output
        await submit_lines(agent, f"/tree {old_leaf} summarize")
        assert get_message_texts(agent)[:4] == ["one", "Done.", "two", "Done."]
        assert "<summary>" in get_message_texts(agent)[4]
    assert "three" in model.requests[-1]["messages"][1]["content"]


async def test_session_switch_moves_file_lock(model, tmp_path, path):
    async with open_test_agent(tmp_path, session_path=path) as agent:
        await submit_lines(agent, "/name First", "one", "two", "/clone")
        clone = agent.session_state.log.path
        assert read_jsonl(clone)[0]["parentSession"] == str(path)
        assert read_jsonl(clone)[1:] == read_jsonl(path)[1:]
        picked = (await submit_lines(agent, "/fork")).choices[-1].command
        assert ((await submit_lines(agent, picked)).draft, get_message_texts(agent)) == (
            "two",
            ["one", "Done."],
        )
        assert ((await submit_lines(agent, "/new", "/name")).data, get_message_texts(agent)) == (
            None,
            [],
        )
        assert len((await submit_lines(agent, "/resume")).choices) == 3
        with open_session_log(clone, tmp_path), pytest.raises(TravisError, match="in use"):
            await submit_lines(agent, f"/resume {clone}")
        output = (
            await submit_lines(agent, f"/resume {read_jsonl(path)[0]['id']}", "/session")
        ).data
        assert (output["name"], output["messages"]) == ("First", 4)


async def test_import_copies_session_with_its_parameters(model, tmp_path, path):
    source = tmp_path / "my session.jsonl"
    shutil.copy(get_fixture_path("travis/session-shell-params.jsonl"), source)
    before = source.read_bytes()
    async with open_test_agent(tmp_path, session_path=path) as agent:
        notices = record_events(agent, events.Notice)
        await submit_lines(agent, '/import "my session.jsonl"', "go")
    request = model.requests[-1]
    assert (request["temperature"], agent.session_state.route.params.stop) == (0.2, ("END", "STOP"))
    assert (len(request["messages"]), source.read_bytes()) == (7, before)
    assert "openrouter/example/model-1" in notices[0].text


async def test_parameters_are_saved_shown_with_their_source_and_reset(
    model, tmp_path, path, monkeypatch
):
    monkeypatch.setenv("TRAVIS234_WORKER_LLM_TEMPERATURE", "1")
    async with open_test_agent(tmp_path, session_path=path) as agent:
        await submit_lines(agent, "/params temperature 0.2", "/params provider_sort=price")
        for wrong in ("temperature 3", "temperature none", "colour red", "thinking lots"):
            with pytest.raises(TravisError):
                await submit_lines(agent, f"/params {wrong}")
    async with open_test_agent(tmp_path, session_path=path) as agent:
        output = (await submit_lines(agent, "go", "/params")).text
        assert ("0.2 (session)" in output, '"price" (session, dropped)' in output) == (True, True)
        assert "1.0 (environment)" in (await submit_lines(agent, "/params reset temperature")).text
        await submit_lines(agent, "go")
    assert [request["temperature"] for request in model.requests] == [0.2, 1]


async def test_only_read_commands_and_shell_run_during_turn(model, tmp_path):
    model.script = reply_in_order(BLOCKING_BASH_CALL, "Done.")
    async with open_test_agent(tmp_path) as agent:
        reply = await agent.send([make_user_message("go")])
        await wait_for_file_text(tmp_path / "started")
        assert "scripted" in (await submit_lines(agent, "/params")).text
        for line in ("/params seed 1", "/new", "/model custom/other"):
            with pytest.raises(TravisError, match="turn is running"):
                await submit_lines(agent, line)
        await submit_lines(agent, "!!echo hidden", "!echo shown", "!touch go")
        await reply.wait()
    roles = [message["role"] for message in model.requests[-1]["messages"]]
    assert roles[:5] == ["system", "user", "assistant", "tool", "user"]
    sent = json.dumps(model.requests[-1])
    assert ("shown" in sent, "echo hidden" in sent) == (True, False)


async def test_cancelled_shell_command_is_killed_and_recorded(model, tmp_path):
    async with open_test_agent(tmp_path) as agent:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(submit_lines, agent, "!echo $$ > pid; sleep 600")
            pid = await wait_for_file_text(tmp_path / "pid")
            nursery.cancel_scope.cancel()
        assert (agent.session_state.messages[0].cancelled, is_running(pid)) == (True, False)


async def test_resumed_session_keeps_model_unless_flag_overrides_it(
    model_catalog, model, tmp_path, path
):
    async with open_test_agent(tmp_path, session_path=path) as agent:
        assert len((await submit_lines(agent, "/model")).choices) == 3
        await submit_lines(agent, "a", "/model think", "/params thinking high")
    async with open_test_agent(tmp_path, session_path=path) as agent:
        assert (await submit_lines(agent, "b", "/params")).data["thinking"] == "high"
    ring = ModelChoice(models=("seer", "plain"))
    async with open_test_agent(tmp_path, session_path=path, choice=ring) as agent:
        await submit_lines(agent, "c", "/model next", "d")
    assert [request["model"] for request in model.requests] == ["plain", "thinker", "seer", "plain"]


async def test_image_is_routed_to_vision_role_or_rejected(model_catalog, model, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG_BYTES)
    async with open_test_agent(tmp_path) as agent:
        with pytest.raises(TravisError, match="does not accept images"):
            await submit_lines(agent, "What is @a.png?")
        assert model.requests == get_message_texts(agent) == []
    save_settings(modelRoles={"vision": "lab/seer"})
    async with open_test_agent(tmp_path) as agent:
        await submit_lines(agent, "What is @a.png?", "Thanks.")
    assert [request["model"] for request in model.requests] == ["seer", "plain"]
    assert "data:image/png;base64," in json.dumps(model.requests[0])


async def test_login_and_logout_update_credentials_immediately(model_catalog, model, tmp_path):
    class Person:
        async def ask(self, question, secret=False):
            return "typed-key"

    def record_api_key(exchange):
        keys.append(exchange.headers["authorization"])
        return "Done."

    model.script, keys = record_api_key, []
    async with open_test_agent(tmp_path) as agent:
        with pytest.raises(TravisError, match="travis234 login"):
            await submit_lines(agent, "/login lab")
        agent.login_prompts = Person()
        await submit_lines(agent, "/login lab", "a", "/logout lab", "b")
    assert keys == ["Bearer typed-key", "Bearer none"]


async def test_copy_and_share_pass_text_to_system_commands(model, tmp_path, monkeypatch):
    install_fake_program(tmp_path, "pbcopy", f"cat > {tmp_path}/copied", monkeypatch)
    install_fake_program(
        tmp_path, "gh", f"cat > {tmp_path}/shared; echo https://gist.invalid/1", monkeypatch
    )
    async with open_test_agent(tmp_path) as agent:
        shared = await submit_lines(agent, "!!echo private", "hello", "/copy", "/share")
    page = (tmp_path / "shared").read_text()
    assert ((tmp_path / "copied").read_text(), shared.data) == ("Done.", "https://gist.invalid/1")
    assert ("hello" in page, "private" in page) == (True, False)
    async with open_test_agent(tmp_path, choice=ModelChoice(offline=True)) as agent:
        with pytest.raises(TravisError, match="offline"):
            await submit_lines(agent, "/share")


async def test_added_command_is_run_listed_and_completed(model, tmp_path):
    async def handle_hello(agent, name):
        return CommandResult(f"Hello, {name}.")

    async with open_test_agent(tmp_path) as agent:
        row = Command(
            "greet", "WHO", "Say hello", handle_hello, lambda agent, typed: ["world", "you"]
        )
        remove = agent.get_component(CommandRegistry).add(row)
        assert (await submit_lines(agent, "/greet you")).text == "Hello, you."
        assert (await submit_lines(agent, "/help")).data["/greet WHO"] == "Say hello"
        assert agent.get_component(CommandRegistry).complete("/gr") == ["/greet"]
        assert agent.get_component(CommandRegistry).complete("/greet w") == ["/greet world"]
        remove()
        assert (await interpret_input(agent, "/greet you")).prompt


@pytest.mark.parametrize("line", ["!touch ran", "/export ran", "/etc/hosts is odd"])
async def test_program_input_runs_no_shell_or_builtin_command(model, tmp_path, line):
    async with open_test_agent(tmp_path) as agent:
        assert (await interpret_input(agent, line, "program")).prompt.content[0].text == line
    assert not (tmp_path / "ran").exists()


def test_every_command_is_documented():
    manual = (REPOSITORY_ROOT / "docs/agent.md").read_text()
    assert [row.name for row in BUILT_IN_COMMANDS if f"`/{row.name}" not in manual] == []


async def test_corrupt_cost_entry_is_skipped(model, tmp_path):
    async with open_test_agent(tmp_path) as agent:
        for data in ({"cost": 0.25}, {"cost": "much"}, {}, None, [1]):
            await agent.append_entry("custom", customType="side_request", data=data)
        assert (await submit_lines(agent, "/session")).data["cost"] == 0.25
