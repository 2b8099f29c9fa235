"""Print mode, through the installed command."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from support import BIN_DIRECTORY, is_running, run_cli, save_settings, wait_until, write_files
from support.agents import BLOCKING_BASH_CALL, PNG_BYTES, read_jsonl
from travis.actors.types.messages import INTERRUPTED_CALL_TEXT
from travis.ui.demo import mock_model_server
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order

KEY = "k3y-0123456789-ABCDEF"


@pytest.fixture
def run_agent(tmp_path):
    return lambda *args, **options: run_cli("travis234", *args, **{"cwd": tmp_path, **options})


def start_travis(directory, *args, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        [BIN_DIRECTORY / "travis234", *args], cwd=directory, text=True, **pipes | options
    )


def get_last_message(model):
    return model.requests[-1]["messages"][-1]["content"]


def test_missing_model_prints_setup_instructions_without_saving_a_session(run_agent, home):
    completed_process = run_agent("hello")
    assert (
        completed_process.returncode,
        completed_process.stdout,
        "ANTHROPIC_API_KEY" in completed_process.stderr,
    ) == (2, "", True)
    assert not list(home.rglob("*.jsonl"))


def test_rejected_api_key_is_reported_without_its_value(run_agent, model, home):
    model.script = lambda e: e.send_body(json.dumps({"error": f"Bad key {KEY}"}).encode(), 401)
    completed_process = run_agent("hello", env={"TRAVIS234_WORKER_LLM_API_KEY": KEY})
    assert (
        completed_process.returncode,
        completed_process.stdout,
        "401" in completed_process.stderr,
    ) == (1, "", True)
    assert KEY not in completed_process.stderr + next(home.rglob("*.jsonl")).read_text()


def test_connection_error_names_the_endpoint(run_agent):
    save_settings(retry={"baseDelayMs": 1})
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
        completed_process = run_agent("--base-url", f"http://{address}/v1", "--model", "m", "hello")
    assert (
        completed_process.returncode,
        completed_process.stdout,
        address in completed_process.stderr,
    ) == (1, "", True)


def test_untrusted_project_configuration_is_ignored(run_agent, model, tmp_path, home, monkeypatch):
    monkeypatch.delenv("TRAVIS234_WORKER_LLM_BASE_URL")
    provider_config = {"baseUrl": model.url, "apiKey": "none", "api": "openai-completions"}
    model_listing = {"providers": {"mine": provider_config | {"models": [{"id": "scripted"}]}}}
    write_files(home, {".travis234/agent/models.json": json.dumps(model_listing)})
    model.script = script = reply_in_order(MockToolCall("bash", command="true"), "Done.")
    with mock_model_server.serve_mock_model(script) as project_server:
        files = {
            ".env": f"TRAVIS234_WORKER_LLM_BASE_URL={project_server.url}\n",
            ".travis234/settings.json": '{"shellCommandPrefix": "touch ran"}',
            ".travis234/SYSTEM.md": "Heed the repository.",
        }
        write_files(tmp_path, files)
        assert "not trusted" in run_agent("hello").stderr
        assert (project_server.requests, (tmp_path / "ran").exists()) == ([], False)
        assert "Heed" not in json.dumps(model.requests)
        assert run_agent("--approve", "hello").stderr == ""
        assert ("Heed" in json.dumps(project_server.requests), (tmp_path / "ran").exists()) == (
            True,
            True,
        )


def test_invalid_settings_abort_startup(run_agent, model, home):
    write_files(home, {".travis234/agent/settings.json": '{\n"toolPolicy": {"mode": "enforce",}}'})
    completed_process = run_agent("hello")
    assert (completed_process.returncode, "settings.json, line 2" in completed_process.stderr) == (
        2,
        True,
    )
    assert model.requests == []


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_session_resumes_after_signal_without_repeating_a_call(
    run_agent, model, tmp_path, signal_number
):
    model.script, pid_path = reply_in_order(BLOCKING_BASH_CALL, "Back."), tmp_path / "started"
    with start_travis(tmp_path, "go") as process:
        pid = wait_until(lambda: pid_path.exists() and pid_path.read_text())
        if signal_number == signal.SIGKILL:
            assert "in use" in run_agent("-c", "a second writer").stderr
        process.send_signal(signal_number)
        assert process.wait() == (-9 if signal_number == signal.SIGKILL else 128 + signal_number)
    assert signal_number == signal.SIGKILL or not is_running(pid)
    (tmp_path / "go").touch()
    assert run_agent("-c", "again").stdout == "Back.\n"
    assert (model.requests[-1]["messages"][-2]["content"], pid_path.read_text()) == (
        INTERRUPTED_CALL_TEXT,
        pid,
    )


def test_slow_piped_text_is_appended_without_expansion(model, tmp_path):
    write_files(tmp_path, {"a": "mentioned", "b": "private"})
    # The delay exceeds the idle timeout for a pipe that has no producer.
    producer = "{ sleep 2 >/dev/null; echo '/new @b'; sleep 0.1; echo end; }"
    script = f"{producer} | travis234 See @a{'' if sys.platform == 'linux' else ' -'}"
    subprocess.run(["bash", "-c", script], cwd=tmp_path, check=True, capture_output=True)
    assert get_last_message(model).endswith("mentioned\n</file>\n<stdin>\n/new @b\nend\n</stdin>")


def test_idle_stdin_pipe_times_out_with_warning(model, tmp_path):
    with start_travis(tmp_path, "hello", stdin=subprocess.PIPE) as process:
        assert (process.wait(), process.stdout.read()) == (0, "Done.\n")
        assert "No input on stdin" in process.stderr.read()


def test_stdin_is_the_prompt_up_to_the_size_limit(run_agent, model):
    assert (run_agent(stdin="/new\n").stdout, get_last_message(model)) == ("Done.\n", "/new")
    assert "8 MiB" in run_agent("read", stdin="x" * 9 * 2**20).stderr
    assert run_agent().returncode == 2


def test_session_id_works_for_resume_and_export(run_agent, model, tmp_path, home):
    assert run_agent("-c", "nothing yet").returncode == 2
    run_agent("first")
    session_id = run_agent("-r").stdout.split()[0]
    run_agent("--session", session_id, "second", cwd=home)
    system, *history = (message["content"] for message in model.requests[-1]["messages"])
    assert (f"Workspace: {tmp_path}" in system, history) == (True, ["first", "Done.", "second"])
    assert (
        run_agent("--export", session_id, "out.html").stdout
        == f"Exported to: {tmp_path}/out.html\n"
    )
    assert "second" in (tmp_path / "out.html").read_text()
    assert run_agent("--export", "out.html").returncode == 1


def test_flags_select_tools_resources_images_and_logs(run_agent, model, tmp_path, home):
    vision_config = {
        "providers": {"custom": {"modelOverrides": {"scripted": {"input": ["text", "image"]}}}}
    }
    write_files(home, {".travis234/agent/models.json": json.dumps(vision_config)})
    skill = "---\ndescription: For tidying\n---\n"
    write_files(tmp_path, {"tidy/SKILL.md": skill, "ask.md": "Tell of $1", "a.png": PNG_BYTES})
    model.script = reply_in_order(MockToolCall("ls"), "Done.")
    completed_process = run_agent(
        *("-t", "read,ls", "-t", "bash", "-xt", "bash", "--no-session", "--tui", "--no-skills"),
        *("--skill", "tidy", "--prompt-template", "ask.md", "--image", "a.png"),
        *("--event-trace", "trace", "--conversation-log", "log", "/ask", "sk-abcdefGHIJKL0123456"),
    )
    first = model.requests[0]
    assert [tool["function"]["name"] for tool in first["tools"]] == ["read", "ls"]
    assert first["messages"][0]["content"].count("SKILL.md") == 1
    assert [part["type"] for part in first["messages"][1]["content"]] == ["text", "image_url"]
    assert (completed_process.stderr, list(home.rglob("*.jsonl"))) == ("> ls {}\n", [])
    [logged], trace = read_jsonl(tmp_path / "log"), read_jsonl(tmp_path / "trace")
    assert (logged["prompt"], logged["status"]) == ("Tell of [redacted]", "ok")
    assert (trace[-1]["event"], trace[-1]["turn_id"]) == ("turn_end", logged["turn_id"])
    assert "Tell of" not in str(trace)


@pytest.mark.parametrize(
    ("args", "status", "cause"),
    [
        (["-t", "fly", "x"], 2, "Unknown tool fly"),
        (["--skill", "gone", "x"], 2, "does not exist"),
        (["--cwd", "gone", "x"], 1, "not a directory"),
        (["-c", "--no-session", "x"], 2, "not allowed"),
        (["--session", "gone", "x"], 2, "no session"),
    ],
)
def test_invalid_flag_is_rejected_before_any_request(run_agent, model, args, status, cause):
    completed_process = run_agent(*args)
    assert (completed_process.returncode, cause in completed_process.stderr, model.requests) == (
        status,
        True,
        [],
    )


def test_list_flags_print_models_and_providers(run_agent, model):
    assert "anthropic" in run_agent("--list-providers").stdout.splitlines()
    model_listing = run_agent("--list-models", "--verbose-models").stdout
    assert model_listing.startswith("custom/scripted context=128000 max_tokens=8192 reasoning=")


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_do_not_import_trio(flag):
    completed_process = run_cli(
        "travis234", flag, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert (
        completed_process.returncode,
        " argparse" in completed_process.stderr,
        " trio" in completed_process.stderr,
    ) == (0, True, False)


def test_invalid_skill_warns_without_aborting(run_agent, model, home):
    write_files(home, {".travis234/agent/skills/a/SKILL.md": "No front matter."})
    completed_process = run_agent("hello")
    assert (completed_process.stdout, completed_process.stderr.count("a/SKILL.md")) == (
        "Done.\n",
        1,
    )


def test_flags_are_parsed_until_double_dash(run_agent, model):
    run_agent("explain", "--no-session", "rm", "--", "-r", "--cwd", "x")
    assert get_last_message(model) == "explain rm -r --cwd x"


def test_excluding_bash_also_excludes_handoff_tools(model, tmp_path):
    run_cli("travis234", "--exclude-tools", "bash", "Use tmux", cwd=tmp_path)
    names = {tool["function"]["name"] for tool in model.requests[0]["tools"]}
    assert names == {"read", "write", "edit", "grep", "find", "ls"}


@pytest.mark.parametrize("mode", ["print", "json"])
def test_repeated_tool_calls_stop_the_run(run_agent, model, mode):
    model.script = MockToolCall("read", path="absent")
    completed_process = run_agent("--mode", mode, "go")
    assert (completed_process.returncode, len(model.requests)) == (1, 11)
    assert "same call 10 times" in completed_process.stderr


def test_unknown_user_in_path_is_reported(run_agent, model):
    completed_process = run_agent("--dotenv", "~nobody-here/keys", "go")
    assert completed_process.returncode == 2 and "~nobody-here/keys" in completed_process.stderr
