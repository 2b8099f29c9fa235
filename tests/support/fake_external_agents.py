"""Fakes of other vendors' agents, and the lines that each of the real ones prints."""

import json
import os
import shlex
import sys
from pathlib import Path

from support import allow_sandbox_writes, write_files
from support.handoffs import FIXED_SOURCE

READ_STDIN_STEP = ("read", None)
FIX_STEP = ("run", f"printf '{FIXED_SOURCE}' > calc.py")
WRONG_FIX_STEP = ("run", "echo '# soon' >> calc.py")


def install_fake_agent(monkeypatch, program, *steps_per_start):
    """Put `program` on PATH. Return a function that lists its log records of one type."""
    bin_directory = Path.home() / "fake bin"
    script = bin_directory / f"{program}.json"
    argv = [sys.executable, "-S", str(Path(__file__).with_name("fake_agent.py")), str(script)]
    launcher = f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n'
    write_files(bin_directory, {script.name: json.dumps(steps_per_start), program: launcher})
    (bin_directory / program).chmod(0o755)
    allow_sandbox_writes(bin_directory)  # for its log
    monkeypatch.setenv("PATH", f"{bin_directory}{os.pathsep}{os.environ['PATH']}")

    def read_log_values(key):
        log = script.with_suffix(".log")
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [entry[key] for entry in map(json.loads, lines) if key in entry]

    return read_log_values


def make_print_steps(events):
    return [("print", event) for event in events]


# Each returns a turn that runs `ls`, replies "All done." and uses 220 tokens, or else fails.


def make_claude_events(error=None, turn=1):
    usage = {"input_tokens": 60, "cache_read_input_tokens": 40, "output_tokens": 1}

    def build_reply_event(number, block):
        message = {"id": f"m{turn}{number}", "content": [block], "usage": usage}
        return {"type": "assistant", "message": message | {"model": "claude-sonnet-4-5"}}

    written = {"type": "message_delta", "usage": {"output_tokens": 10}}

    output = {"type": "tool_result", "content": [{"type": "text", "text": "calc.py"}]}
    total = {"inputTokens": 120 * turn, "cacheReadInputTokens": 80 * turn}
    total["outputTokens"] = 20 * turn
    return [
        {"type": "system", "subtype": "init", "session_id": "s-1"},
        build_reply_event(1, {"type": "thinking", "thinking": "Hm."}),
        build_reply_event(1, {"type": "tool_use", "name": "Bash", "input": {"command": "ls"}}),
        {"type": "stream_event", "event": written},
        {"type": "user", "message": {"content": [output]}},
        build_reply_event(2, {"type": "text", "text": "All done."}),
        {"type": "stream_event", "event": written},
        {"type": "result", "subtype": "success", "is_error": bool(error)}
        | {"result": error or "All done.", "total_cost_usd": 0.25 * turn}
        | {"modelUsage": {"sonnet": total}},
    ]


def make_codex_events(error=None, turn=1):
    command = {"type": "command_execution", "command": "ls", "aggregated_output": "calc.py\n"}
    usage = {"input_tokens": 200 * turn, "cached_input_tokens": 80, "output_tokens": 20 * turn}
    failed = {"type": "turn.failed", "error": {"message": error}}
    return [
        {"type": "thread.started", "thread_id": "s-1"},
        {"type": "item.started", "item": command},
        {"type": "item.completed", "item": command},
        {"type": "item.completed", "item": {"type": "agent_message", "text": "All done."}},
        failed if error else {"type": "turn.completed", "usage": usage},
    ]


def make_gemini_events(error=None, turn=1):
    chunk = {"type": "message", "role": "assistant", "delta": True}
    result_fields = (
        {"status": "error", "error": {"message": error}} if error else {"status": "success"}
    )
    return [
        {"type": "init", "session_id": "s-1"},
        {"type": "message", "role": "user", "content": "Fix add."},
        {"type": "tool_use", "tool_name": "run_shell_command", "parameters": {"command": "ls"}},
        {"type": "tool_result", "status": "success", "output": "calc.py"},
        chunk | {"content": "All "},
        chunk | {"content": "done."},
        {"type": "result", "stats": {"total_tokens": 220}} | result_fields,
    ]


def make_opencode_events(error=None, turn=1):
    tokens = {"input": 60, "output": 6, "reasoning": 4, "cache": {"read": 40, "write": 0}}
    finish = {"type": "step_finish", "part": {"tokens": tokens, "cost": 0.125}}
    state = {"status": "completed", "input": {"command": "ls"}, "output": "calc.py\n"}
    failed = {"type": "error", "error": {"name": "APIError", "data": {"message": error}}}
    return [
        {"type": "step_start", "sessionID": "s-1"},
        {"type": "tool_use", "part": {"tool": "bash", "state": state}},
        finish,
        {"type": "text", "part": {"text": "All done."}},
        failed if error else finish,
    ]


def make_pi_events(error=None, turn=1, cost=0.125):
    def build_reply_event(block, stop):
        message = {"role": "assistant", "content": [block], "stopReason": stop}
        usage = {"totalTokens": 110, "cost": {"total": cost}}
        return {"type": "message_end", "message": message | {"usage": usage, "errorMessage": error}}

    output = {"content": [{"type": "text", "text": "calc.py\n"}]}
    return [
        {"type": "session", "id": "s-1"},
        build_reply_event({"type": "toolCall", "name": "bash"}, "toolUse"),
        {"type": "tool_execution_start", "toolName": "bash", "args": {"command": "ls"}},
        {"type": "tool_execution_end", "result": output},
        build_reply_event({"type": "text", "text": "All done."}, "error" if error else "stop"),
    ]


def make_acp_handshake_steps(method="session/new", capabilities=None, **session):
    return [
        ("expect", "initialize"),
        ("result", {"protocolVersion": 1, "agentCapabilities": capabilities or {}}),
        ("expect", method),
        ("result", {"sessionId": "s-1", **session}),
    ]


def make_acp_update_step(kind, **fields):
    params = {"sessionId": "s-1", "update": {"sessionUpdate": kind, **fields}}
    return ("print", {"jsonrpc": "2.0", "method": "session/update", "params": params})


def make_acp_request_step(method, **params):
    return ("print", {"jsonrpc": "2.0", "id": "r", "method": method, "params": params})


ACP_EXPECT_PROMPT_STEP = ("expect", "session/prompt")
ACP_EXPECT_RESPONSE_STEP = ("expect", None)
ACP_END_TURN_STEP = ("result", {"stopReason": "end_turn"})
ACP_PERMISSION_REQUEST_STEPS = [
    make_acp_update_step(
        "tool_call", toolCallId="t", title="Clean up", rawInput={"command": "rm -r build"}
    ),
    make_acp_request_step(
        "session/request_permission",
        sessionId="s-1",
        toolCall={"toolCallId": "t"},
        options=[
            {"optionId": "yes", "name": "Go on", "kind": "allow_once"},
            {"optionId": "no", "name": "Stop", "kind": "reject_once"},
        ],
    ),
]
