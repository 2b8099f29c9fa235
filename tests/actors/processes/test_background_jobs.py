import os
import re
import signal
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import BIN_DIRECTORY, is_running, wait_until
from support.agents import (
    get_message_texts,
    get_request_tool_names,
    get_tool_results,
    invoke_tool,
    invoke_tool_for_text,
    open_test_agent,
    submit_lines,
    wait_for_file_text,
    wait_until_async,
)
from travis.actors import background_jobs
from travis.actors.processes import job as processes_job
from travis.actors.processes.job import JobOutput
from travis.actors.tools.base import ToolArguments, define_tool, text_result
from travis.actors.tools.bash import BASH_TOOL
from travis.actors.types.messages import extract_text, make_user_message
from travis.supervisor.sandbox import bubblewrap
from travis.supervisor.sandbox.workspace import WorkspaceSandbox
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order

BLOCKING_COMMAND = "until [ -e go ]; do sleep 0.02; done"


@pytest.fixture
async def agent(model, tmp_path):
    async with open_test_agent(tmp_path, features=[background_jobs]) as agent:
        yield agent


async def start_background_job(agent, command, **options):
    result = await invoke_tool(agent, "bash", command=command, yield_time_ms=0, **options)
    return agent.workspace.processes.background_jobs[result.details["sessionId"]]


async def wait_for_output(job, text):
    await wait_until_async(lambda: text in job.output.get_text())


async def test_background_command_enables_process_tool_and_needs_one_wait(agent, model, tmp_path):
    def request_process_wait(exchange):
        (tmp_path / "go").touch()
        id = re.search(r"proc_[0-9a-f]{32}", exchange.body["messages"][-1]["content"])[0]
        return MockToolCall("process", action="wait", session_id=id)

    start = MockToolCall(
        "bash", command=f"{BLOCKING_COMMAND}; echo 3 failed; exit 1", yield_time_ms=0
    )
    model.script = reply_in_order(start, request_process_wait, "Done.")
    await agent.prompt(make_user_message("go"))
    start_time, ended = get_tool_results(agent)
    assert (start_time.is_error, start_time.details["status"]) == (False, "running")
    assert (ended.is_error, extract_text(ended.content)) == (True, "3 failed\n\n[Exit code 1]")
    assert ["process" in get_request_tool_names(request) for request in model.requests] == [
        False,
        True,
        True,
    ]


async def test_expired_wait_keeps_command_running_and_returns_output_once(agent, tmp_path):
    job = await start_background_job(
        agent, f"read _; echo one; {BLOCKING_COMMAND}; echo two", stdin="open"
    )
    await job.write(b"\n", False)
    await wait_for_output(job, "one")
    assert (await invoke_tool_for_text(agent, "process", action="wait", waitTimeMs=1)).startswith(
        "one\n"
    )
    (tmp_path / "go").touch()
    assert await invoke_tool_for_text(agent, "process", action="wait") == "two\n\n[Exit code 0]"


async def test_poll_with_cursor_pages_through_truncated_output(agent):
    job = await start_background_job(agent, "yes é | head -30000; echo end; sleep 600")
    await wait_for_output(job, "end")
    cursor, pages = 0, []
    while cursor < job.output.total_bytes:
        page = await invoke_tool(agent, "process", action="poll", cursor=cursor, max_bytes=5999)
        cursor = page.details["nextCursor"]
        pages.append(extract_text(page.content).partition("\n[")[0])
    assert "".join(pages) == "é\n" * 30000 + "end\n"


async def test_write_reports_byte_count_and_eof_closes_pipe(agent):
    await start_background_job(agent, "sort", stdin="open")
    assert "took 2 bytes" in await invoke_tool_for_text(
        agent, "process", action="write", input="b", yield_time_ms=0
    )
    last = {"action": "write_raw", "input": "a\n", "eof": True, "yield_time_ms": 100_000}
    assert (await invoke_tool_for_text(agent, "process", **last)).endswith("a\nb\n\n[Exit code 0]")
    assert "It has ended" in await invoke_tool_for_text(agent, "process", action="write", input="c")


async def test_unread_input_reports_accepted_byte_count(agent, monkeypatch):
    monkeypatch.setattr(processes_job, "_WRITE_TIMEOUT_SECONDS", 0.05)
    await start_background_job(agent, "sleep 600", stdin="open")
    more = {"action": "write_raw", "input": "x" * 16384, "yield_time_ms": 0}
    while not (result := await invoke_tool(agent, "process", **more)).is_error:
        pass
    assert re.match(
        r"It took [\d,]+ of 16,384 bytes, and is not reading", extract_text(result.content)
    )


async def test_terminal_accepts_password_resize_and_ctrl_c(agent):
    script = (
        r"stty size; read -sp 'Word: ' w </dev/tty; printf '\033[1m%s\033[0m\n' $w; stty size;"
        " trap 'echo caught; exit 7' INT; echo ready; while :; do sleep 0.02; done"
    )
    job = await start_background_job(agent, script, tty=True, rows=30, cols=100)
    await wait_for_output(job, "Word:")
    await invoke_tool(agent, "process", action="resize", rows=40, cols=90, yield_time_ms=0)
    await invoke_tool(agent, "process", action="write", input="open", yield_time_ms=0)
    await wait_for_output(job, "ready")
    await invoke_tool(agent, "process", action="write_raw", input="\x03", yield_time_ms=0)
    text = await invoke_tool_for_text(agent, "process", action="wait", cursor=0)
    assert text == "30 100\nWord: open\n40 90\nready\n^Ccaught\n\n[Exit code 7]"


@pytest.mark.parametrize(
    ("started", "arguments", "why"),
    [
        ({}, {"action": "write", "input": "x"}, "input is closed"),
        ({}, {"action": "resize", "rows": 9, "cols": 99}, "no terminal"),
        ({}, {"action": "wait", "session_id": "proc_gone"}, "does not survive a restart"),
        ({}, {"action": "poll", "timeout": 5}, "unknown field `timeout`"),
        ({}, {"action": "poll", "max_bytes": 2000, "maxBytes": 3000}, "given twice"),
        ({"tty": True}, {"action": "write", "input": "x", "eof": True}, "has no `eof`"),
        ({"tty": True}, {"action": "write", "input": "x" * 5000}, "takes lines of up to"),
        ({"stdin": "open"}, {"action": "write", "input": "x" * 20_000}, "16 KiB"),
    ],
)
async def test_invalid_request_reports_cause_and_keeps_job_running(agent, started, arguments, why):
    job = await start_background_job(agent, "sleep 600", **started)
    result = await invoke_tool(agent, "process", **arguments)
    assert (result.is_error, why in extract_text(result.content)) == (True, True)
    assert (job.is_running, job.output.total_bytes) == (True, 0)


@pytest.mark.parametrize("is_sandboxed", [False, True])
async def test_command_can_handle_interrupt(model, tmp_path, is_sandboxed):
    if is_sandboxed and bubblewrap.get_unavailable_reason():
        pytest.skip(bubblewrap.get_unavailable_reason())
    policy = bubblewrap.SandboxPolicy(writable_mounts=((str(tmp_path), str(tmp_path)),))
    sandbox = WorkspaceSandbox("strict", policy) if is_sandboxed else None
    async with open_test_agent(tmp_path, features=[background_jobs], sandbox=sandbox) as agent:
        job = await start_background_job(
            agent, f"trap 'echo caught' INT; echo ready; {BLOCKING_COMMAND}", tty=True
        )
        await wait_for_output(job, "ready")
        await invoke_tool(agent, "process", action="interrupt", yield_time_ms=0)
        await wait_for_output(job, "caught")
        (tmp_path / "go").touch()
        assert (await invoke_tool(agent, "process", action="wait")).details["exitCode"] == 0


@pytest.mark.parametrize("action", ["terminate", "kill"])
async def test_stop_kills_descendants_outside_process_group(agent, tmp_path, action):
    await start_background_job(agent, "set -m; sleep 600 & echo $! > pid; trap '' TERM; sleep 600")
    pid = await wait_for_file_text(tmp_path / "pid")
    result = await invoke_tool(agent, "process", action=action)
    assert (result.is_error, result.details["status"]) == (False, "terminated")
    await wait_until_async(lambda: not is_running(pid))


async def test_processes_command_stops_job_and_notifies_model(agent):
    job = await start_background_job(agent, "echo up; sleep 600")
    await wait_for_output(job, "up")
    assert job.id in (await submit_lines(agent, "/processes")).format_text()
    assert (await submit_lines(agent, f"/processes show {job.id[:9]}")).text.endswith("\nup")
    await submit_lines(agent, f"/processes kill {job.id}")
    assert f"[{job.id} (terminated" in await invoke_tool_for_text(agent, "ls")
    assert job.id not in await invoke_tool_for_text(agent, "ls")


async def test_running_job_limit_is_enforced(agent):
    for _ in range(16):
        await start_background_job(agent, "exec sleep 600")
    assert "which is the limit" in await invoke_tool_for_text(agent, "bash", command="true")


async def test_steering_interrupts_wait(agent, model):
    job = await start_background_job(agent, "sleep 600")
    model.script = reply_in_order(MockToolCall("process", action="wait"), "Yes?")
    reply = await agent.send([make_user_message("go")])
    await wait_until_async(lambda: model.requests)
    await agent.send([make_user_message("one more thing")], "steer")
    await reply.wait()
    assert job.is_running


async def test_bash_waits_for_exit_without_process_tool(model, tmp_path):
    async with open_test_agent(tmp_path, tools=[BASH_TOOL]) as agent:
        assert (
            await invoke_tool_for_text(agent, "bash", command="sleep .1; echo a", yield_time_ms=0)
            == "a\n"
        )
        assert "disabled" in await invoke_tool_for_text(agent, "bash", command="cat", tty=True)


@pytest.mark.parametrize("ending", [MockToolCall("report"), "All tests pass."])
async def test_worker_is_reminded_once_of_running_command(model, tmp_path, ending):
    async def run_report_tool(args, workspace):
        return text_result("Reported.", terminate=True)

    model.script = reply_in_order(
        MockToolCall("bash", command="sleep 600", yield_time_ms=0), ending
    )
    tools = [BASH_TOOL, define_tool("report", ToolArguments, run_report_tool, ("read",))]
    async with open_test_agent(
        tmp_path, features=[background_jobs], tools=tools, unattended=True
    ) as agent:
        await agent.prompt(make_user_message("go"))
        assert (
            sum("not had the result of:\nproc_" in text for text in get_message_texts(agent)) == 1
        )
        assert get_message_texts(agent)[-1] in ("Reported.", "All tests pass.")
    assert len(model.requests) == 3
    assert "tmux" not in get_request_tool_names(model.requests[-1])


def test_no_process_survives_agent_sigkill(model, tmp_path, home):
    daemon = f"{sys.executable} -Sc 'import os, time; os.setsid(); time.sleep(600)'"
    daemon_call = MockToolCall(
        "bash", command=f"{daemon} & echo $! $$ > pids; sleep 600", timeout=600
    )
    model.script = reply_in_order(MockToolCall("bash", command="seq 9999"), daemon_call)
    with subprocess.Popen(
        [BIN_DIRECTORY / "travis234", "--no-session", "go"], cwd=tmp_path, stdin=subprocess.DEVNULL
    ) as run:
        daemon_call = tmp_path / "pids"
        wait_until(lambda: daemon_call.exists() and daemon_call.read_text())
        (scratch,) = home.glob(".travis234/agent/scratch/*")
        os.kill(run.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, daemon_call.read_text().split())))
    wait_until(lambda: not scratch.exists())


@settings(max_examples=40)
@given(st.lists(st.integers(0, 70_000), max_size=6), st.integers(0, 300_000))
def test_output_is_independent_of_chunk_boundaries(sizes, start):
    output, full_output = JobOutput(), b""
    for size in sizes:
        output(chunk := os.urandom(size))
        full_output += chunk
    assert b"".join(output.iter_chunks()) == full_output
    assert output.read(start, 999)[1] == full_output[start : start + 999]
    output.close()
