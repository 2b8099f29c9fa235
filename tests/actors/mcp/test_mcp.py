import base64
import json
import os
import re
import signal
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
import trio

from support import fake_mcp_server, is_running, run_cli, save_settings, wait_until, write_files
from support.agents import PNG_BYTES, submit_lines
from support.tool_caller import (
    get_last_request_tool_names,
    get_last_request_tool_results,
    open_tool_caller,
)
from travis.actors.mcp.config import expand_server_variables, load_servers
from travis.actors.types.messages import Image
from travis.errors import TravisError
from travis.settings import load_project
from travis.supervisor.sandbox import bubblewrap
from travis.supervisor.sandbox.workspace import WorkspaceSandbox
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order

SERVER_CONFIG = {"command": sys.executable, "args": ["-IS", fake_mcp_server.__file__]}
USER_CONFIG_FILE = ".travis234/agent/mcp.json"
TOKEN = "s3rvice-T0KEN-0123456789"


def write_mcp_config(directory=None, file=USER_CONFIG_FILE, **servers):
    write_files(directory or Path.home(), {file: json.dumps({"mcpServers": servers})})


@pytest.fixture
def open_session(model, tmp_path):
    write_mcp_config(peer=SERVER_CONFIG)
    return lambda **options: open_tool_caller(
        "mcp", model, tmp_path, flags={"mcp": True}, **options
    )


async def test_pagination_stops_at_repeated_cursor(open_session):
    async with open_session() as mcp:
        names = [line.split(":")[0] for line in (await mcp(server="peer")).splitlines()]
    assert names == [name for page, _ in fake_mcp_server.TOOL_PAGES.values() for name in page]


async def test_tool_with_dotted_or_long_name_is_callable(open_session, model):
    async with open_session() as mcp:
        for name in ("docs.create", fake_mcp_server.LONG_TOOL_NAME):
            assert await mcp(server="peer", tool=name, args='{"a": 1}') == name + ' {"a": 1}'
    assert all(re.fullmatch(r"[\w-]{1,64}", name) for name in get_last_request_tool_names(model))


async def test_tools_resources_and_prompts_are_listed_and_used(open_session):
    async with open_session() as mcp:
        assert (await mcp(server="peer", search="create docs")).startswith("docs.create: Does")
        assert "5 weaker" in await mcp(server="peer", operation="tools.search", query="filler")
        tool_schema = json.loads(await mcp(server="peer", describe="echo"))
        assert tool_schema["inputSchema"]["required"] == ["word"]
        resource_id, _ = (await mcp(server="peer", operation="resources.list")).split()
        assert re.fullmatch("mcp-resource-[0-9a-f]{32}", resource_id)
        read = await mcp(server="peer", operation="resources.read", resource=resource_id)
        assert read == "read note://one"
        assert await mcp(server="peer", operation="prompts.list") == "greet(who?)"
        prompt_arguments = {"operation": "prompts.get", "prompt": "greet", "arguments": {"who": 7}}
        assert await mcp(server="peer", **prompt_arguments) == "[user]\nGreet 7"


async def test_result_types_are_converted_within_output_limit(open_session):
    image_block = {
        "type": "image",
        "data": base64.b64encode(PNG_BYTES).decode(),
        "mimeType": "image/png",
    }
    async with open_session() as mcp:

        async def call_with_result(**result):
            return await mcp(server="peer", tool="result", args=result)

        assert await call_with_result(content=[], structuredContent={"n": 1}) == '{"n":1}'
        assert (
            await call_with_result(**fake_mcp_server.make_text_result("no"), isError=True)
            == "ERROR no"
        )
        assert "cannot be read" in await call_with_result(content=3)
        assert "cannot be shown" in await call_with_result(
            content=[image_block | {"mimeType": "image/tiff"}]
        )
        await call_with_result(content=[image_block])
        assert mcp.last.content[1] == Image(image_block["data"], "image/png")
        assert await mcp(server="peer", tool="lone_surrogate") == "half ?"
        long = await mcp(server="peer", tool="long")
        assert "line 1999\n" in long and "line 2000" not in long and "artifact-" in long


async def test_error_response_keeps_connection_in_both_protocol_generations(open_session):
    write_mcp_config(
        **{
            generation: SERVER_CONFIG | {"args": [*SERVER_CONFIG["args"], f"--{generation}"]}
            for generation in ("old", "new")
        }
    )
    async with open_session() as mcp:
        for generation in ("old", "new"):
            assert (
                await mcp(server=generation, tool="raise_error")
                == f"ERROR {generation} returned an error: Request rejected"
            )
            assert await mcp(server=generation, tool="echo") == "echo {}"


async def test_invalid_call_names_missing_argument(open_session):
    async with open_session() as mcp:
        assert "`server` is required" in await mcp(tool="echo")
        assert "no usable server other" in await mcp(server="other")
        assert "`operation` is required" in await mcp(server="peer", name="echo")
        assert "only one of" in await mcp(server="peer", tool="echo", describe="echo")
        assert await mcp() == "peer (stdio): not connected"
        assert "needs `name`" in await mcp(server="peer", operation="tools.call")


async def test_server_gets_no_provider_key_and_stops_with_session(open_session, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "provider-KEY-0123456789")
    monkeypatch.setenv("SERVICE_TOKEN", TOKEN)
    needs_key = SERVER_CONFIG | {"env": {"KEY": "${OPENAI_API_KEY}"}}
    write_mcp_config(
        peer=SERVER_CONFIG | {"env": {"A_TOKEN": "$env:SERVICE_TOKEN"}}, needs_key=needs_key
    )
    async with open_session() as mcp:
        first = json.loads(await mcp(server="peer", tool="process"))
        assert "OPENAI_API_KEY" not in first["env"] and first["env"]["A_TOKEN"] == "[redacted]"
        assert "OPENAI_API_KEY, a credential that is withheld" in await mcp(server="needs_key")
        await submit_lines(mcp.agent, "/new")
        await trio.to_thread.run_sync(wait_until, lambda: not any(map(is_running, first["pids"])))
        second = json.loads(await mcp(server="peer", tool="process"))
    assert not any(map(is_running, second["pids"]))


async def test_lost_call_is_not_retried_and_requires_reconnect(open_session, tmp_path):
    write_mcp_config(
        peer=SERVER_CONFIG, automatic_server=SERVER_CONFIG | {"reconnect": {"automatic": True}}
    )
    async with open_session() as mcp:
        lost = await mcp(server="peer", tool="die")
        assert "outcome is unknown" in lost and "fatal error" in lost
        assert "`reconnect`" in await mcp(server="peer", tool="echo")
        assert await mcp(server="peer", operation="reconnect") == "Connected to peer."
        assert await mcp(server="peer", tool="echo") == "echo {}"
        await mcp(server="automatic_server", tool="die")
        assert await mcp(server="automatic_server", tool="echo") == "echo {}"
    assert (tmp_path / "calls").read_text() == "die\ndie\n"


async def test_an_aborted_call_leaves_the_server_usable(open_session, tmp_path):
    async with open_session() as mcp:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: mcp(server="peer", tool="hang"))
            await trio.to_thread.run_sync(wait_until, (tmp_path / "calls").exists)
            await mcp.agent.abort()
        assert await mcp(server="peer", tool="echo") == "echo {}"


async def test_start_failure_reports_cause_after_all_attempts(open_session, tmp_path):
    failing = {"command": "sh", "args": ["-c", "echo x >> starts; echo boom >&2; exit 3"]}
    write_mcp_config(
        failing=failing | {"reconnect": {"maxAttempts": 2}},
        silent={"command": "sleep", "args": ["600"], "requestTimeoutMs": 50},
        absent={"command": "no-such-program"},
    )
    async with open_session() as mcp:
        assert "exited with code 3. boom" in await mcp(server="failing")
        assert "timed out after 0.05 s" in await mcp(server="silent")
        assert "Cannot start no-such-program" in await mcp(server="absent")
    assert (tmp_path / "starts").read_text() == "x\nx\n"


def test_claude_code_fields_are_accepted(home, tmp_path):
    write_mcp_config(
        slow={"command": "x", "timeout": 600_000, "alwaysLoad": True},
        below_minimum={"command": "x", "timeout": 30},
        invalid={"command": "x", "timeout": "soon"},
    )
    servers, errors = load_servers(load_project(tmp_path))
    timeouts = {name: server.request_timeout_ms for name, server in servers.items()}
    assert timeouts == {"slow": 600_000, "below_minimum": 60_000}
    assert len(errors) == 1 and "`timeout` must be a number" in errors[0]


async def test_http_transport_sends_headers_and_reports_status(open_session, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", TOKEN)
    with ThreadingHTTPServer(("127.0.0.1", 0), fake_mcp_server.Handler) as server:
        server.token, url = TOKEN, f"http://127.0.0.1:{server.server_port}/mcp"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        headers = {"Authorization": "Bearer ${SERVICE_TOKEN}"}
        write_mcp_config(
            web={"type": "http", "url": url, "headers": headers}, no_token={"url": url}
        )
        async with open_session() as mcp:
            assert await mcp(server="web", tool="echo", args={"a": 1}) == 'echo {"a": 1}'
            assert "HTTP 401" in await mcp(server="no_token")
        server.shutdown()


async def test_a_server_is_inside_the_tools_sandbox(open_session, tmp_path, home):
    if bubblewrap.get_unavailable_reason():
        pytest.skip("bubblewrap does not work here")
    write_mcp_config(peer=SERVER_CONFIG, web={"url": "http://127.0.0.1:1/"})
    readable = ("/", sys.prefix, fake_mcp_server.__file__, str(home))
    policy = bubblewrap.SandboxPolicy(readable, writable_mounts=((str(tmp_path), str(tmp_path)),))
    async with open_session(sandbox=WorkspaceSandbox("strict", policy)) as mcp:
        assert "ERROR" not in await mcp(server="peer", tool="write", args={"path": "inside"})
        outside = await mcp(server="peer", tool="write", args={"path": str(home / "outside")})
        assert outside == "ERROR Read-only file system"
        assert "no network" in await mcp(server="web")


async def test_an_approval_shows_the_server_and_operation_but_no_argument(open_session):
    save_settings(toolPolicy={"mode": "enforce"})
    questions = []

    async def deny_approval(question, choices):
        questions.append(question)

    async with open_session(approver=deny_approval) as mcp:
        assert "Not run" in await mcp(server="peer", tool="echo", args={"word": "private"})
    assert questions[0].splitlines()[1:] == ["server: peer", "operation: tools.call echo"]


def test_later_file_replaces_definition_and_project_requires_trust(tmp_path):
    write_mcp_config(
        file=".config/mcp/mcp.json", a={"command": "1", "args": ["x"]}, b={"command": "1"}
    )
    write_mcp_config(a={"command": "2"})
    write_mcp_config(tmp_path, ".mcp.json", b={"command": "3"}, c={"command": "3"})
    write_mcp_config(tmp_path, ".travis234/mcp.json", c={"command": "4"})

    def load_commands(approve):
        servers, _ = load_servers(load_project(tmp_path, approve))
        return {name: [server.command, *server.args] for name, server in servers.items()}

    assert load_commands(None) == {"a": ["2"], "b": ["1"]}
    assert load_commands(True) == {"a": ["2"], "b": ["3"], "c": ["4"]}


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({}, "either `command` or `url`"),
        ({"command": "x", "headers": {"a": "b"}}, "`headers` with `url`"),
        ({"command": "x", "timeuot": 1}, "unknown field `timeuot`"),
        ({"command": "x", "lifecycle": "automatic_server"}, "`lifecycle`"),
        ({"url": "u", "headers": {"A": "Bearer\xa0${T}"}}, "not printable ASCII"),
        ({"url": "u", "type": "sse"}, "`type`"),
        ({"command": "x", "env": {"GITHUB_TOKEN": "literal"}}, "GITHUB_TOKEN in a variable"),
        ({"command": "x", "env": {"PGPASSWORD": "literal"}}, "PGPASSWORD in a variable"),
        ({"url": "u", "headers": {"cookie": "literal"}}, "cookie in a variable"),
    ],
)
def test_invalid_definition_is_skipped_with_cause(tmp_path, entry, cause):
    write_mcp_config(good={"command": "x", "env": {"MAX_TOKENS": "5"}, "cwd": None}, wrong=entry)
    servers, (error,) = load_servers(load_project(tmp_path))
    assert list(servers) == ["good"] and cause in error and "literal" not in error


def test_variable_references_are_expanded_once(tmp_path):
    write_mcp_config(
        one={"command": "x", "args": ["-${A}-", "$env:A", "${B:-else}", "$A", "a $env:A"]}
    )
    server = load_servers(load_project(tmp_path))[0]["one"]
    assert expand_server_variables(server, {"A": "${B}"}).args == [
        "-${B}-",
        "${B}",
        "else",
        "$A",
        "a $env:A",
    ]
    with pytest.raises(TravisError, match="variable A, which is not set"):
        expand_server_variables(server, {})


def test_a_killed_agent_leaves_no_server(model, tmp_path):
    def kill_agent(exchange):
        os.kill(agent.pid, signal.SIGKILL)

    write_mcp_config(peer=SERVER_CONFIG)
    model.script = reply_in_order(MockToolCall("mcp", server="peer", tool="process"), kill_agent)
    agent = subprocess.Popen(["travis234", "--mcp", "go"], cwd=tmp_path, stdin=subprocess.DEVNULL)
    assert agent.wait() == -signal.SIGKILL
    wait_until(
        lambda: (
            not any(map(is_running, json.loads(get_last_request_tool_results(model)[0])["pids"]))
        )
    )


def test_the_flag_adds_the_tool_to_the_installed_command(model, tmp_path):
    write_mcp_config(tmp_path, ".mcp.json", peer=SERVER_CONFIG, wrong={})
    model.script = reply_in_order(MockToolCall("mcp", server="peer", tool="echo"), "Done.")
    completed_process = run_cli("travis234", "-a", "--no-tools", "--mcp", "go", cwd=tmp_path)
    assert get_last_request_tool_names(model) == ["mcp"] and get_last_request_tool_results(
        model
    ) == ["echo {}"]
    assert (
        completed_process.stderr.count("\n") == 1
        and "server wrong was skipped" in completed_process.stderr
    )
    completed_process = run_cli("travis234", "--tools", "mcp", "/mcp", cwd=tmp_path)
    assert "No MCP server" in completed_process.stdout and "not trusted" in completed_process.stderr


async def test_reload_applies_project_trust_to_servers(open_session, tmp_path, model):
    write_mcp_config(tmp_path, ".mcp.json", project_server=SERVER_CONFIG)
    async with open_session() as mcp:
        await submit_lines(mcp.agent, "/trust yes", "/reload")
        assert "echo" in await mcp(server="project_server")
        assert "Servers: peer, project_server" in json.dumps(model.requests[-1]["tools"])
        await submit_lines(mcp.agent, "/trust no", "/reload")
        assert "no usable server project_server" in await mcp(server="project_server")
