from support import is_running, wait_until
from support.agents import (
    get_tool_results,
    open_test_agent,
    record_events,
    run_tool_calls,
    wait_until_async,
)
from travis.actors.types.events import ToolUpdate
from travis.actors.types.messages import extract_text, make_user_message
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order


async def run_bash(model, directory, command, **options):
    (result,) = await run_tool_calls(
        model, directory, MockToolCall("bash", command=command, **options)
    )
    return result


async def test_failure_returns_output_and_exit_code(model, tmp_path):
    assert await run_bash(model, tmp_path, "printf oops >&2; exit 3") == (
        "oops\n[Exit code 3]",
        True,
    )


async def test_background_process_does_not_block_call_and_ends_with_agent(model, tmp_path):
    command = (
        "sleep 600 & echo $!; nohup sleep 600 &>/dev/null & echo $!; set -m; sleep 600 & echo $!"
    )
    model.script = reply_in_order(MockToolCall("bash", command=command), "Started.")
    async with open_test_agent(tmp_path) as agent:
        await agent.prompt(make_user_message("go"))
        pids = extract_text(get_tool_results(agent)[0].content).split()
        assert [is_running(pid) for pid in pids] == [True] * 3
    wait_until(lambda: not any(map(is_running, pids)))


async def test_timeout_returns_partial_output(model, tmp_path):
    text, is_error = await run_bash(model, tmp_path, "yes | cat", timeout=0.5)
    assert (is_error, "y\ny\n" in text, len(text) < 52_000) == (True, True, True)
    assert text.endswith("[Timed out after 0.5 s, and was ended.]")


async def test_endless_output_without_timeout_reaches_output_limit(model, tmp_path):
    assert "output limit of 64 MiB" in (await run_bash(model, tmp_path, "yes"))[0]


async def test_long_output_keeps_its_last_2000_lines(model, tmp_path):
    for last in (2001, 100_000):
        text, _ = await run_bash(model, tmp_path, f"seq {last}")
        assert text.split("\n")[1:-1] == [str(n) for n in range(last - 1999, last + 1)]
    assert (await run_bash(model, tmp_path, "seq 2000"))[0].startswith("1\n2\n")


async def test_output_is_shown_while_the_command_runs(model, tmp_path):
    model.script = reply_in_order(
        MockToolCall("bash", command="echo so far; until [ -e go ]; do sleep .02; done"), ""
    )
    async with open_test_agent(tmp_path) as agent:
        updates = record_events(agent, ToolUpdate)
        reply = await agent.send([make_user_message("go")])
        await wait_until_async(lambda: updates)
        (tmp_path / "go").touch()
        await reply.wait()
    assert [extract_text(update.partial_result.content) for update in updates] == ["so far\n"]


async def test_commands_get_no_provider_key_unless_allowed(model, tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "TRAVIS234_WORKER_LLM_API_KEY"):
        monkeypatch.setenv(name, "set")
    monkeypatch.setenv("TRAVIS234_TOOL_ENV_PASSTHROUGH", "ANTHROPIC_API_KEY")
    assert (await run_bash(model, tmp_path, "env | grep API_KEY="))[0] == "ANTHROPIC_API_KEY=set\n"
