import hashlib
import shutil
import subprocess
import tempfile

import pytest
import trio

from support import is_running
from support.agents import (
    get_request_tool_names,
    invoke_tool,
    invoke_tool_for_text,
    open_test_agent,
    wait_for_file_text,
)
from travis.actors import background_jobs
from travis.actors.types.messages import extract_text, make_user_message
from travis.supervisor.sandbox import bubblewrap
from travis.supervisor.sandbox.workspace import WorkspaceSandbox

pytestmark = pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is not installed")


@pytest.fixture(autouse=True)
def private_server(home, monkeypatch):
    """Put the default tmux socket in a temporary directory."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        monkeypatch.setenv("TMUX_TMPDIR", directory)
        yield
        subprocess.run(["tmux", "kill-server"], capture_output=True)


@pytest.fixture
async def agent(model, tmp_path):
    async with open_test_agent(tmp_path, features=[background_jobs]) as agent:
        yield agent


async def call_tmux(agent, action, name="", **arguments):
    return await invoke_tool_for_text(agent, "tmux", action=action, name=name, **arguments)


async def wait_for_output(agent, name, text):
    with trio.fail_after(60):
        while text not in (screen := await call_tmux(agent, "capture", name)):
            await trio.sleep(0.02)
    return screen


async def test_list_without_server_succeeds(agent):
    result = await invoke_tool(agent, "tmux", action="list")
    assert (result.is_error, "no tmux sessions" in extract_text(result.content)) == (False, True)


async def test_tool_is_enabled_once_prompt_mentions_tmux(agent, model):
    for prompt in ("hello", "Start it in tmux", "and now?"):
        await agent.prompt(make_user_message(prompt))
    assert ["tmux" in get_request_tool_names(request) for request in model.requests] == [
        False,
        True,
        True,
    ]


async def test_session_outlives_agent_and_receives_literal_input(model, tmp_path):
    directory = tmp_path / "my #{pid} project;"
    directory.mkdir()
    async with open_test_agent(directory, features=[background_jobs]) as agent:
        await invoke_tool(agent, "bash", command="true")
        await call_tmux(agent, "start", "repl", command="echo $$ > pid; cat > typed;")
        pid = await wait_for_file_text(directory / "pid")
    full_name = f"travis234-{hashlib.sha256(str(directory).encode()).hexdigest()[:12]}-repl"
    async with open_test_agent(directory, features=[background_jobs]) as agent:
        assert await call_tmux(agent, "list") == f"repl ({full_name}): running"
        for chunk in ("-t C-c é;", r"\;", ";"):
            await call_tmux(agent, "send", "repl", input=chunk, enter=False)
        await call_tmux(agent, "send", full_name, input="Enter")
        assert (await wait_for_file_text(directory / "typed"), is_running(pid)) == (
            "-t C-c é;\\;;Enter\n",
            True,
        )
        assert await call_tmux(agent, "stop", "repl") == "Stopped."


async def test_output_of_exited_command_is_retained(agent):
    await call_tmux(agent, "start", "quick", command="echo first; echo last; exit 4")
    assert (await wait_for_output(agent, "quick", "[Ended with exit code 4]")).startswith(
        "first\nlast\n"
    )
    assert "has ended" in await call_tmux(agent, "send", "quick", input="x")
    assert "exists" in await call_tmux(agent, "start", "quick", command="true")


async def test_name_does_not_match_longer_name(agent):
    await call_tmux(agent, "start", "w10", command="sleep 600")
    for action in ("send", "capture", "stop"):
        assert "no tmux session w1" in await call_tmux(agent, action, "w1")
    for name in ("", "api.v2", "=w10"):
        assert "`name` is" in await call_tmux(agent, "stop", name)
    assert (await call_tmux(agent, "list")).endswith("running")


async def test_command_gets_agent_environment_without_server_credentials(
    model, tmp_path, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "the user's")
    await trio.run_process(["tmux", "new-session", "-d", "-s", "theirs", "sleep 600"])
    monkeypatch.setenv("FRESH", "it's new")
    async with open_test_agent(tmp_path, features=[background_jobs]) as agent:
        await call_tmux(agent, "start", "env", command='echo "<$OPENAI_API_KEY|$FRESH>"')
        assert "<|it's new>" in await wait_for_output(agent, "env", ">")
        assert "theirs" not in await call_tmux(agent, "list")


async def test_tool_is_unavailable_in_sandbox(model, tmp_path):
    sandbox = WorkspaceSandbox("strict", bubblewrap.SandboxPolicy())
    async with open_test_agent(tmp_path, features=[background_jobs], sandbox=sandbox) as agent:
        await agent.prompt(make_user_message("use tmux"))
        assert "outside the sandbox" in await call_tmux(agent, "start", "out", command="touch out")
    assert "tmux" not in get_request_tool_names(model.requests[0])
