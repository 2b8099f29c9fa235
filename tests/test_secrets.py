"""End-to-end tests that credentials reach no provider, session, log, store or report."""

import json
from compression import zstd
from pathlib import Path

import pytest
import trio

from support import fake_external_agents, run_git, save_settings, write_files
from support.evals import EPISODE_OPTIONS, make_classic_scaffold, pack_scaffold
from support.handoffs import (
    CHECK_COMMAND,
    FIX_CALL,
    FIXED_SOURCE,
    REPORT_CALL,
    make_calc_project,
    run_travis,
    run_travis_json,
)
from support.tool_caller import open_tool_caller
from travis.actors.commands.input_parser import interpret_input
from travis.redact import register_secret
from travis.supervisor.sandbox.bubblewrap import get_unavailable_reason
from travis.traaviis.kernel import run_episode
from travis.traaviis.tasks import open_task
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order

GITHUB_TOKEN = "Gh7xQ2mVb91LkPz40aRt"
NPM_TOKEN = 'Np4"wE8\\cYh63JdSu75Xn'
DATABASE_PASSWORD = "Db5tU1oFi28ZgHy96Kq"
PROXY_PASSWORD = "Px3rA6sWe07MvCj19Bl"
DOTENV_SECRET = "En9yT4nIq52OxDf81Gw"
SECRETS = (GITHUB_TOKEN, NPM_TOKEN, DATABASE_PASSWORD, PROXY_PASSWORD, DOTENV_SECRET)
# The last 51,200 bytes of its output start in the middle of the token.
CUT_TOKEN_COMMAND = "printf %s $GITHUB_TOKEN; head -c 51190 /dev/zero | tr '\\0' x"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


@pytest.fixture
def repo(tmp_path, monkeypatch):
    """A project with an ignored `.env`, in a shell that has credentials."""
    monkeypatch.setenv("GITHUB_TOKEN", GITHUB_TOKEN)
    monkeypatch.setenv("NPM_TOKEN", NPM_TOKEN)
    monkeypatch.setenv("DATABASE_URL", f"postgres://app:{DATABASE_PASSWORD}@db/app")
    monkeypatch.setenv("FTP_PROXY", f"http://me:{PROXY_PASSWORD}@127.0.0.1:9")
    monkeypatch.setenv("MAX_TOKENS", "4096")
    project_directory = make_calc_project(tmp_path, **{".gitignore": ".env\n"})
    return write_files(project_directory, {".env": f"DEBUG=1\nAPP_SECRET={DOTENV_SECRET}\n"})


def find_leaks(data):
    """Return each 8-character part of a secret that occurs in `data`."""
    parts = {secret[i : i + 8] for secret in SECRETS for i in range(len(secret) - 7)}
    return sorted(part for part in parts if part.lower().encode() in data.lower())


def assert_no_leak(model, *outputs):
    """Check the provider requests, `outputs` and every file in the state directory."""
    contents = {"requests": json.dumps(model.requests).encode(), "outputs": repr(outputs).encode()}
    for path in (Path.home() / ".travis234").rglob("*"):
        if path.is_file() and path.name != ".env":  # the setting `copy` puts one in the worktree
            data = path.read_bytes()
            contents[str(path)] = zstd.decompress(data) if data.startswith(ZSTD_MAGIC) else data
    assert {name: leaks for name, data in contents.items() if (leaks := find_leaks(data))} == {}


def get_tool_outputs(model):
    return [m["content"] for m in model.requests[-1]["messages"] if m["role"] == "tool"]


def make_bash_call(command):
    return MockToolCall("bash", command=command)


@pytest.mark.parametrize("flags", [(), ("--sandbox",)])
def test_worker_setup_and_checks_get_no_credentials(repo, model, flags):
    if flags and (reason := get_unavailable_reason()):
        pytest.skip(reason)
    is_unset = 'test -z "$GITHUB_TOKEN$NPM_TOKEN$DATABASE_URL"'
    save_settings(orchestration={"setup": is_unset})
    model.script = reply_in_order(make_bash_call("env"), FIX_CALL, REPORT_CALL)
    check = f"env; {is_unset} && {CHECK_COMMAND}"
    task = run_travis_json(repo, "handoff", "Fix add.", "--check", check, *flags)

    assert task["verdict"] == "verified"
    env_output = get_tool_outputs(model)[0]
    assert "GITHUB_TOKEN=" not in env_output
    assert "MAX_TOKENS=4096" in env_output
    assert "FTP_PROXY=http://me:[redacted]@127.0.0.1:9" in env_output
    assert "DATABASE_URL, GITHUB_TOKEN, NPM_TOKEN." in str(model.requests[0]["messages"])
    assert_no_leak(model, task)


def test_passed_variables_are_usable_and_redacted(repo, model):
    save_settings(orchestration={"passEnv": ["DATABASE_URL"], "copy": [".env"]})
    flags = ("--pass-env", "GITHUB_TOKEN", "--pass-env", "NPM_TOKEN")
    model.script = reply_in_order(
        make_bash_call("env; cat .env; echo length=${#GITHUB_TOKEN}"),
        make_bash_call("env; seq 20000; env"),
        FIX_CALL,
        MockToolCall("report", summary=f"Used {GITHUB_TOKEN}."),
    )
    check = f'env; cat .env; test "$NPM_TOKEN" && test "$DATABASE_URL" && {CHECK_COMMAND}'
    task = run_travis_json(repo, "handoff", f"Use {GITHUB_TOKEN}", "--check", check, *flags)

    assert task["verdict"] == "verified"
    assert f"length={len(GITHUB_TOKEN)}" in get_tool_outputs(model)[0]
    assert "APP_SECRET=[redacted]" in get_tool_outputs(model)[0]
    assert "artifact" in get_tool_outputs(model)[1]
    commit_message = run_git(repo, "log", "-1", "--format=%B", task["commit"])
    assert commit_message == "Use [redacted]\n\nUsed [redacted]."
    reports = [run_travis(repo, command).stdout for command in ("status", "logs")]
    assert run_travis(repo, "audit").returncode == 0
    assert_no_leak(model, task, reports)


def test_failed_check_names_the_withheld_variable(repo, model):
    model.script = reply_in_order(FIX_CALL, REPORT_CALL)
    check = "echo 'KeyError: NPM'_TOKEN; false"
    task = run_travis_json(repo, "handoff", "Fix.", "--check", check, "--rounds", "1", status=1)
    assert task["checks"][0]["withheld"] == ["NPM_TOKEN"]
    assert "--pass-env NPM_TOKEN" in task["reason"]


def test_unrelated_check_failure_names_no_variable(repo, model):
    model.script = reply_in_order(FIX_CALL, REPORT_CALL)
    check = "echo 'assert 1 == 2'; false"
    task = run_travis_json(repo, "handoff", "Fix.", "--check", check, "--rounds", "1", status=1)
    assert task["verdict"] == "rejected"
    assert "--pass-env" not in task["reason"]


def test_failed_setup_names_the_withheld_variables(repo, model):
    save_settings(orchestration={"setup": "echo npm error code E401; false"})
    task = run_travis_json(repo, "handoff", "Fix add.", status=1)
    assert "DATABASE_URL, GITHUB_TOKEN, NPM_TOKEN" in task["reason"]
    assert "orchestration.passEnv" in task["reason"]


def test_untrusted_project_cannot_pass_a_variable(repo, model):
    settings = json.dumps({"orchestration": {"passEnv": ["NPM_TOKEN"]}})
    dotenv = "TRAVIS234_TOOL_ENV_PASSTHROUGH=NPM_TOKEN\n"
    write_files(repo, {".travis234/settings.json": settings, ".env": dotenv})
    model.script = reply_in_order(
        make_bash_call("echo length=${#NPM_TOKEN}"), FIX_CALL, REPORT_CALL
    )
    run_travis_json(repo, "handoff", "Fix add.")
    assert get_tool_outputs(model)[0] == "length=0\n"


def test_eval_task_cannot_pass_a_variable(repo, model):
    batch_spec = {"packages": ["p"], "candidates": [], "output": "out"}
    prompt = json.dumps(batch_spec | {"settings": {"env": ["NPM_TOKEN"]}})
    task = run_travis_json(repo, "handoff", prompt, "--agent", "eval", status=1)
    assert "--pass-env NPM_TOKEN" in task["reason"]


@pytest.mark.parametrize(
    "flags", [("--pass-env", f"A={GITHUB_TOKEN}"), ("--check", f"A={GITHUB_TOKEN} true")]
)
def test_secret_in_a_stored_option_is_rejected(repo, model, flags):
    completed_process = run_travis(repo, "handoff", "Fix add.", *flags)
    assert completed_process.returncode == 2
    assert "--pass-env" in completed_process.stderr
    assert_no_leak(model, completed_process.stderr)


def test_external_agent_gets_only_its_own_key_and_passed_variables(repo, model, monkeypatch):
    script = (
        'echo "own=${#ANTHROPIC_API_KEY} withheld=${#NPM_TOKEN} passed=$GITHUB_TOKEN";'
        f"printf '{FIXED_SOURCE}' > calc.py"
    )
    fake_external_agents.install_fake_agent(monkeypatch, "claude", [("run", script)])
    monkeypatch.setenv("ANTHROPIC_API_KEY", "12345")
    monkeypatch.setenv("TRAVIS234_TOOL_ENV_PASSTHROUGH", "GITHUB_TOKEN")
    task = run_travis_json(repo, "handoff", "Fix add.", "--agent", "claude")
    assert task["summary"] == "own=5 withheld=0 passed=[redacted]"
    assert_no_leak(model, task)


def test_chat_inputs_and_tool_results_are_redacted(repo, model):
    write_files(repo, {"AGENTS.md": f"Deploy with {GITHUB_TOKEN}."})
    model.script = reply_in_order(
        make_bash_call("python3 -c 'import json, os; print(json.dumps(dict(os.environ)))'"),
        MockToolCall("grep", pattern="SECRET", path=".env"),
        "Done.",
    )
    prompt = f"Check @.env and {DATABASE_PASSWORD}"
    events = run_travis(repo, "--mode", "json", prompt, stdin=NPM_TOKEN).stdout
    assert '"NPM_TOKEN": "[redacted]"' in get_tool_outputs(model)[0]
    assert "APP_SECRET=[redacted]" in get_tool_outputs(model)[1]
    assert_no_leak(model, events)


def test_secret_cut_by_truncation_or_paging_is_redacted(repo, model):
    write_files(repo, {"long.txt": "x" * 490 + GITHUB_TOKEN + "y" * 600})
    model.script = reply_in_order(
        [
            make_bash_call(CUT_TOKEN_COMMAND),
            make_bash_call("printf %s ${GITHUB_TOKEN:0:10}; sleep 0.4; echo ${GITHUB_TOKEN:10}"),
            MockToolCall("read", path="long.txt", byte_limit=500),
            MockToolCall("read", path="long.txt", byte_offset=500),
            MockToolCall("grep", pattern="xxx", path="long.txt"),
        ],
        "Done.",
    )
    events = run_travis(repo, "--mode", "json", "Go.").stdout
    assert [output.count("[redacted]") for output in get_tool_outputs(model)] == [1] * 5
    assert_no_leak(model, events)


async def test_user_shell_output_is_redacted(repo, model):
    session_path = Path.home() / ".travis234/session.jsonl"
    async with open_tool_caller("ls", model, repo, session_path=session_path) as list_directory:
        for command in ("env; cat .env", CUT_TOKEN_COMMAND):
            await interpret_input(list_directory.agent, f"!{command}")
        await list_directory()
    for text in (session_path.read_text(), str(model.requests)):
        assert "GITHUB_TOKEN=[redacted]" in text
        assert "[redacted]xxx" in text
    assert_no_leak(model)


async def test_write_and_edit_do_not_store_the_placeholder(repo, model):
    async with open_tool_caller("read", model, repo) as read:
        redacted_text = await read(path=".env")
    async with open_tool_caller("write", model, repo) as write:
        assert "ERROR" in await write(path=".env", content=f"{redacted_text}MORE=1\n")
        assert "ERROR" in await write(path="copy.env", content=redacted_text)
        assert "ERROR" not in await write(path="notes.md", content="Logs show [redacted].\n")
    async with open_tool_caller("edit", model, repo) as edit:
        for old_text in ("APP_SECRET=[redacted]", "DEBUG=1"):
            edits = [{"oldText": old_text, "newText": "KEY=[redacted]"}]
            assert "stands for a secret" in await edit(path=".env", edits=edits)
        await edit(path=".env", edits=[{"oldText": "APP_SECRET=", "newText": "KEY="}])
    assert (repo / ".env").read_text() == f"DEBUG=1\nKEY={DOTENV_SECRET}\n"
    assert not (repo / "copy.env").exists()
    assert_no_leak(model)


def test_episode_patch_does_not_depend_on_what_the_process_saw(tmp_path):
    task = open_task(pack_scaffold(make_classic_scaffold(tmp_path / "env", {"a": "1\n"})))
    script = rf"printf -- '--- a/a\n+++ b/a\n@@ -1 +1 @@\n-1\n+{GITHUB_TOKEN}\n' > candidate.patch"

    def run_and_get_patch(*extra_args):
        argv = ["sh", "-c", script, "sh", *extra_args]
        return trio.run(run_episode, task, argv, EPISODE_OPTIONS).submission.patch

    assert b"+[redacted]" in run_and_get_patch("--api-key", GITHUB_TOKEN)
    register_secret(GITHUB_TOKEN)
    assert f"+{GITHUB_TOKEN}".encode() in run_and_get_patch()
