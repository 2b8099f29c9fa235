"""JSON mode and RPC, compared with frames recorded from Travis234."""

import json
import subprocess
import threading

import pytest

from support import BIN_DIRECTORY, get_fixture_path, make_repo, run_cli, write_files
from support.agents import read_jsonl
from travis.ui.demo.mock_model_server import MockToolCall, reply_by_topic, reply_in_order

_VOLATILE_KEYS = {"timestamp", "sessionId", "responseId", "cwd", "toolCallId", "usage"}
README = {"README.md": "# Demo\nA small example project.\n"}


@pytest.fixture(autouse=True)
def use_recorded_model(model, monkeypatch):
    for name, value in {
        "PROVIDER": "openrouter",
        "MODEL": "example/model-1",
        "API_KEY": "k",
    }.items():
        monkeypatch.setenv(f"TRAVIS234_WORKER_LLM_{name}", value)


def get_shape(value):
    return (
        {key: get_shape(inner) for key, inner in value.items()} if isinstance(value, dict) else "*"
    )


def normalize_frame(frame):
    """Return `frame` with volatile values and partial messages reduced to their shape."""
    if isinstance(frame, list):
        return list(map(normalize_frame, frame))
    if not isinstance(frame, dict):
        return frame
    volatile_keys = {*_VOLATILE_KEYS}
    if frame.get("type") == "toolCall":
        volatile_keys.add("id")
    if "code" in frame:
        volatile_keys.add("message")
    if str(frame.get("type")).startswith(("text_", "toolcall_")):
        volatile_keys.add("partial")
    if frame.get("type") == "toolcall_delta":
        frame = frame | {"delta": json.loads(frame["delta"])}
    if frame.get("type") in ("message_start", "message_update") and "api" in frame["message"]:
        volatile_keys.add("message")
    return {
        key: (get_shape if key in volatile_keys else normalize_frame)(inner)
        for key, inner in frame.items()
    }


def run_rpc(directory, *requests):
    lines = (r if isinstance(r, str) else json.dumps(r) for r in requests)
    completed_process = run_cli("travis234", "--mode", "rpc", cwd=directory, stdin="\n".join(lines))
    assert completed_process.returncode == 0
    return list(map(json.loads, completed_process.stdout.splitlines()))


def test_json_mode_frames_match_travis234_recording(model, tmp_path):
    expected = read_jsonl(get_fixture_path("travis/json-mode.jsonl"))
    model.script = reply_in_order(
        MockToolCall("read", path="README.md"), "The project is called Demo."
    )
    completed_process = run_cli(
        "travis234", "--mode", "json", "Name it.", cwd=write_files(tmp_path, README)
    )
    assert normalize_frame(
        list(map(json.loads, completed_process.stdout.splitlines()))
    ) == normalize_frame(expected)


def test_rpc_frames_match_travis234_recording(model, tmp_path):
    exchange, released = (
        read_jsonl(get_fixture_path("travis/rpc-exchange.jsonl")),
        threading.Event(),
    )
    block_reply = lambda exchange: released.wait() and None  # noqa: E731
    model.script = reply_in_order(MockToolCall("read", path="README.md"), "Demo.", block_reply)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    argv = [BIN_DIRECTORY / "travis234", "--mode", "rpc"]
    with subprocess.Popen(argv, cwd=write_files(tmp_path, README), text=True, **pipes) as server:
        try:
            for line in exchange:
                if line["direction"] == "in":
                    print(
                        line.get("raw") or json.dumps(line["frame"]), file=server.stdin, flush=True
                    )
                else:
                    frame = json.loads(server.stdout.readline())
                    assert normalize_frame(frame) == normalize_frame(line["frame"])
        finally:
            released.set()
        assert (server.stdout.read(), server.wait()) == ("", 0)


def test_json_mode_reports_provider_failure_as_error_result(model, tmp_path):
    model.script = lambda exchange: exchange.send_body(b"{}", 400)
    completed_process = run_cli("travis234", "--mode", "json", "--no-session", "x", cwd=tmp_path)
    first, *_, last = map(json.loads, completed_process.stdout.splitlines())
    assert (completed_process.returncode, first["sessionId"], last["stopReason"]) == (
        1,
        None,
        "error",
    )


def test_rpc_preserves_argument_keys_and_finishes_turn_at_eof(model, tmp_path):
    model.script = reply_in_order(
        MockToolCall("read", path="x", byte_offset=1, api_key="hush"), "Done."
    )
    frames = run_rpc(tmp_path, {"id": "a", "method": "prompt", "params": {"text": "go"}})
    [start] = [f["event"] for f in frames[:-1] if f["event"]["type"] == "tool_execution_start"]
    assert (start["args"], "hush" in str(frames[-3])) == ({"path": "x", "byte_offset": 1}, False)
    assert frames[-1] == {"id": "a", "result": {"stopReason": "stop", "text": "Done."}}


def test_rpc_continues_after_each_invalid_request(tmp_path):
    cases = [
        ("[" * 100_000, "parse_error"),
        ("x" * (2**25 + 10), "parse_error"),
        ("[]", "invalid_request"),
        ({"method": "get_state"}, "invalid_request"),
        ({"id": 1, "method": "prompt"}, "invalid_params"),
        ({"id": 1, "method": "prompt", "params": {"text": " "}}, "invalid_params"),
        ({"id": 1, "method": "get_state", "params": []}, "invalid_params"),
        ({"id": 1, "method": "set_thinking", "params": {"level": "lots"}}, "invalid_params"),
        (
            {"id": 1, "method": "prompt", "params": {"text": "x", "images": ["no"]}},
            "invalid_params",
        ),
    ]
    frames = run_rpc(tmp_path, "", *(request for request, _ in cases))
    assert [frame["error"]["code"] for frame in frames] == [code for _, code in cases]


def test_requests_pipelined_after_compact_are_answered_in_order(tmp_path):
    compacted, changed, state, command_frame = run_rpc(
        tmp_path,
        {"id": 1, "method": "compact"},
        {"id": 2, "method": "set_model", "params": {"provider": "or", "model": "example/two"}},
        {"id": 3, "method": "get_state"},
        {"id": 4, "method": "command", "params": {"text": "!echo hi"}},
    )[:4]
    assert (len(compacted["result"]["compaction"]), compacted["result"]["compaction"]["noop"]) == (
        23,
        True,
    )
    assert (
        changed["result"]
        == state["result"]["model"]
        == {"provider": "openrouter", "id": "example/two"}
    )
    assert command_frame["event"]["message"]["output"] == "hi\n"


def test_closed_stdout_exits_without_error_output(model, tmp_path):
    reader_closed = threading.Event()
    model.script = lambda exchange: reader_closed.wait() and "Done."
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [BIN_DIRECTORY / "travis234", "--mode", "json", "x"], cwd=tmp_path, **pipes
    ) as run:
        run.stdout.readline()
        run.stdout.close()
        reader_closed.set()
        assert (run.stderr.read(), run.wait()) == (b"", 129)


def test_rpc_waits_for_handoff_report_with_null_request_id(model, tmp_path):
    worker_script = reply_in_order(
        MockToolCall("write", path="new.txt", content="x"),
        MockToolCall("report", summary="Added."),
        "Done.",
    )
    coordinator_script = reply_in_order(
        MockToolCall("handoff", task="Add the file"), "Handed off.", "It is back."
    )
    model.script = reply_by_topic({"Delegate": coordinator_script, "": worker_script})
    frames = run_rpc(
        make_repo(tmp_path, README), {"id": 1, "method": "prompt", "params": {"text": "Delegate"}}
    )
    result_index = frames.index({"id": 1, "result": {"stopReason": "stop", "text": "Handed off."}})
    assert {frame["id"] for frame in frames[result_index + 1 :]} == {None}
    assert "It is back." in str(frames[-2])
