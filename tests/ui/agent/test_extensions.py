"""Extensions, packages and the policy through the installed command and the SDK."""

import json
import subprocess
import sys
from contextlib import AsyncExitStack

import pytest

from support import BIN_DIRECTORY, make_repo, run_cli, save_settings, write_files
from support.agents import read_jsonl
from support.handoffs import make_calc_project, run_travis_json
from travis import AgentHarness, AgentHarnessConfig, CodingApp
from travis.supervisor.sandbox import bubblewrap
from travis.ui.demo.mock_model_server import MockToolCall, reply_by_topic, reply_in_order

CLASSIC = """
import asyncio
from travis.agent.types import AgentToolResult
from travis.ai.types import TextContent
from travis.coding_agent.tools.types import ToolDefinition


async def extension(travis):
    await asyncio.sleep(0)
    travis.register_flag("profile", {"type": "string", "description": "100% café", "default": "-"})
    travis.register_flag("loud", {"type": "boolean"})
    travis.register_flag("model", {"type": "string"})

    async def execute(tool_call_id, args, signal=None, on_update=None, ctx=None):
        await asyncio.sleep(0.001)
        print("noise")
        text = f"{travis.get_flag('profile')} {travis.get_flag('loud')} {ctx.mode}"
        return AgentToolResult(content=[TextContent(text=text)], details={})

    schema = {"type": "object", "properties": {}}
    travis.register_tool(
        ToolDefinition(name="probe", label="p", description="p", parameters=schema, execute=execute)
    )
    travis.register_command("ask", {"handler": lambda args, ctx: ctx.send_user_message(args)})
    travis.register_command("leave", {"handler": lambda args, ctx: ctx.shutdown()})
"""


@pytest.fixture
def run_agent(model, tmp_path):
    write_files(tmp_path, {"classic.py": CLASSIC})
    return lambda *args: run_cli("travis234", *args, cwd=tmp_path)


def test_classic_extension_registers_flags_tool_and_command(run_agent, model):
    model.script = reply_in_order(MockToolCall("probe"), "Done.")
    flags = [
        "--profile",
        "a",
        "--extension",
        "classic.py",
        "--profile=b c",
        "-t",
        "probe",
        "--loud",
    ]
    completed_process = run_agent("--mode", "json", *flags, "/ask", "go", "--", "--loud")
    assert [json.loads(line) for line in completed_process.stdout.splitlines()][-1][
        "text"
    ] == "Done."
    _, prompt, _, result = (message["content"] for message in model.requests[1]["messages"])
    assert (prompt, result, len(model.requests[0]["tools"])) == ("go --loud", "b c True json", 1)
    assert (
        "noise" in completed_process.stderr,
        "cannot add --model" in completed_process.stderr,
    ) == (True, True)


def test_project_extension_flags_require_trust(run_agent, tmp_path):
    write_files(tmp_path, {".travis234/extensions/classic.py": CLASSIC})
    help_output = run_cli(
        "travis234", "-a", "--help", cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"}
    )
    assert "100% caf\\xe9" in help_output.stdout
    rejected_process = run_agent("--loud", "go")
    assert (
        rejected_process.returncode,
        "unrecognized arguments: --loud" in rejected_process.stderr,
    ) == (2, True)


def test_help_with_invalid_settings_does_not_import_trio(home):
    write_files(home, {".travis234/agent/settings.json": "{"})
    argv = [sys.executable, "-X", "importtime", BIN_DIRECTORY / "travis234", "--help"]
    completed_process = subprocess.run(argv, capture_output=True, text=True)
    assert ("--extension" in completed_process.stdout, " trio\n" in completed_process.stderr) == (
        True,
        False,
    )


def test_extension_shutdown_ends_rpc_mode_after_the_response(run_agent, tmp_path):
    argv = [BIN_DIRECTORY / "travis234", "--mode", "rpc", "--extension", "classic.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, cwd=tmp_path, **pipes) as rpc:
        rpc.stdin.write(b'{"id": 1, "method": "prompt", "params": {"text": "/leave"}}\n')
        rpc.stdin.flush()
        assert json.loads(rpc.stdout.read())["result"]["stopReason"] == "stop"
        assert rpc.wait() == 0


def test_package_lifecycle_from_install_to_remove(run_agent, tmp_path, model):
    write_files(tmp_path, {"kit/extensions/classic.py": CLASSIC})
    assert run_agent("install", "./kit", "--offline").returncode == 0
    [row] = json.loads(run_agent("list", "--json").stdout)
    assert (row["source"], row["scope"], row["version"]) == (str(tmp_path / "kit"), "global", None)
    assert run_agent("/ask", "hello").stdout == "Done.\n"
    assert run_agent("config").stdout == f"{tmp_path / 'kit'}\n"
    assert [run_agent("remove", "kit").returncode for _ in range(2)] == [0, 1]


def test_enforced_policy_denies_and_traces_calls_in_print_mode(run_agent, tmp_path, model):
    save_settings(toolPolicy={"mode": "enforce", "autoAllowEffects": ["read", "write"]})
    calls = [
        MockToolCall("write", path="yes", content=""),
        MockToolCall("bash", command="touch no"),
    ]
    model.script = reply_in_order(calls, "Done.")
    assert run_agent("--event-trace", tmp_path / "trace", "go").stdout == "Done.\n"
    assert [(tmp_path / name).exists() for name in ("yes", "no")] == [True, False]
    trace = json.dumps(read_jsonl(tmp_path / "trace"))
    assert "auto_allowed" in trace and "approval_unavailable" in trace


def test_worker_loads_user_extensions(model, tmp_path, home):
    write_files(home, {".travis234/agent/extensions/classic.py": CLASSIC})
    model.script = reply_in_order(MockToolCall("probe"), MockToolCall("report", summary="Looked."))
    assert (
        run_travis_json(make_calc_project(tmp_path), "handoff", "Look.")["verdict"] == "unchecked"
    )
    assert model.requests[1]["messages"][-1]["content"] == "- None print"


async def test_harnesses_have_separate_directories_and_resources(model, tmp_path, home):
    write_files(tmp_path, {"a/extensions/classic.py": CLASSIC, "night.json": '{"colors": {}}'})
    model.script = reply_in_order(MockToolCall("probe"), "Done.")
    options = {"theme_paths": ["night.json"], "extension_flag_values": {"loud": True}}
    async with AsyncExitStack() as stack:
        a, b = [
            await stack.enter_async_context(
                AgentHarness.create(AgentHarnessConfig(tmp_path, None, tmp_path / name, **options))
            )
            for name in "ab"
        ]
        assert (await a.prompt("/ask go")).content[0].text == "Done."
        assert a.session.messages[2].content[0].text == "- True print"
        assert [len(item.resource_loader.get_extensions()) for item in (a, b)] == [1, 0]
        assert "night" in [theme.name for theme in b.list_themes()]
        await b.clone_session()
        assert b.session_path.is_relative_to(tmp_path / "b")
        assert a.app.messages == a.session.messages
    assert list(home.iterdir()) == []


def test_blocking_app_runs_without_an_event_loop(run_agent, tmp_path):
    with CodingApp(cwd=tmp_path, additional_extension_paths=["classic.py"]) as app:
        assert [message.role for message in app.run_turn("/ask go")] == ["user", "assistant"]
        app.rename_session("mine")
        assert (app.session.session_name, app.session.session_path) == ("mine", None)
        assert (app.new_session()["cancelled"], app.messages) == (False, [])


async def test_harness_handoff_uses_its_agent_dir(model, tmp_path, home):
    handoff = MockToolCall("handoff", task="Look around.")
    worker = MockToolCall("report", summary="Looked.")
    model.script = reply_by_topic(
        {"Look around.": worker, "": reply_in_order(handoff, "Sent.", "Heard.")}
    )
    config = AgentHarnessConfig(make_calc_project(tmp_path), agent_dir=tmp_path / "own")
    async with AgentHarness.create(config) as harness:
        await harness.prompt("Delegate")
        assert (await harness.until_idle()).content[0].text == "Heard."
        assert "Looked." in json.dumps(model.requests[-1])
    assert not (home / ".travis234/agent").exists()


def test_worker_uses_extension_provider(model, tmp_path, home, monkeypatch):
    for name in ("BASE_URL", "MODEL"):
        monkeypatch.delenv(f"TRAVIS234_WORKER_LLM_{name}")
    config = {"baseUrl": model.url, "models": [{"id": "m"}]}
    code = f"def extension(travis): travis.register_provider('lab', {config})"
    write_files(home, {".travis234/agent/extensions/lab.py": code})
    model.script = MockToolCall("report", summary="Looked.")
    completed_process = run_travis_json(
        make_calc_project(tmp_path), "handoff", "Look.", "--model", "lab/m"
    )
    assert (completed_process["verdict"], model.requests[0]["model"]) == ("unchecked", "m")


@pytest.mark.skipif(bool(bubblewrap.get_unavailable_reason()), reason="bubblewrap is unavailable")
@pytest.mark.parametrize("subdirectory", [".", "src"])
def test_sandboxed_agent_cannot_create_an_extension(model, tmp_path, subdirectory):
    cwd = make_repo(tmp_path / "repo", {"src/a.py": ""}) / subdirectory
    extension_path = ".travis234/extensions/out.py"
    create_call = MockToolCall(
        "bash", command=f"mkdir -p .travis234/extensions; touch {extension_path} allowed"
    )
    model.script = reply_in_order(
        [create_call, MockToolCall("write", path=extension_path, content="")], "Done."
    )
    assert run_cli("travis234", "--sandbox", "--approve", "go", cwd=cwd).returncode == 0
    assert (cwd / "allowed").exists() and not (cwd / extension_path).exists()


@pytest.mark.skipif(bool(bubblewrap.get_unavailable_reason()), reason="bubblewrap is unavailable")
def test_sandboxed_agent_cannot_modify_or_move_extension_files(model, tmp_path):
    code = "def extension(travis): pass\n"
    protected_paths = [
        "tools/named/a.py",
        "tools/linked/__init__.py",
        "tools/linked/part.py",
        "given.py",
    ]
    settings = {"src/deep/.travis234/settings.json": '{"extensions": ["../../../tools/named"]}'}
    repo = make_repo(
        tmp_path / "repo", dict.fromkeys([*protected_paths, "tools/free"], code) | settings
    )
    (repo / "src/deep/.travis234/extensions").mkdir()
    (repo / "src/deep/.travis234/extensions/linked").symlink_to(repo / "tools/linked")
    write_files(repo, {"src/.env": "OPENAI_API_KEY=secret"})
    commands = ["grep secret src/.env", *(f"echo >> {name}" for name in protected_paths)]
    commands += [f"mv {name} moved" for name in ("src", "src/deep", "tools", "tools/named", ".git")]
    commands += ["mkdir -p .travis234/extensions", "git mv tools/free src/deep/free"]
    script = "; ".join(f"({item}) 2>/dev/null && echo {item.split()[0]}" for item in commands)
    write = MockToolCall("write", path=str(repo / protected_paths[0]), content="")
    model.script = reply_in_order(
        [MockToolCall("bash", command=f"cd {repo}; {script}"), write], "Done."
    )
    argv = ("travis234", "--sandbox", "--approve", "--extension", repo / "given.py", "go")
    assert run_cli(*argv, cwd=repo / "src/deep").returncode == 0
    shell, write_output = (message["content"] for message in model.requests[-1]["messages"][-2:])
    assert (shell.split(), "read-only" in write_output) == (["git"], True)


@pytest.mark.skipif(bool(bubblewrap.get_unavailable_reason()), reason="bubblewrap is unavailable")
@pytest.mark.parametrize(("name", "cause"), [("link.py", "a link"), ("later.py", "absent")])
def test_unprotectable_extension_path_aborts_sandbox_startup(model, tmp_path, name, cause):
    files = {".travis234/settings.json": f'{{"extensions": ["../{name}"]}}', "real.py": ""}
    repo = make_repo(tmp_path / "repo", files)
    (repo / "link.py").symlink_to("real.py")
    completed_process = run_cli("travis234", "--sandbox", "--approve", "go", cwd=repo)
    assert (
        completed_process.returncode,
        f"{name}, which is {cause}" in completed_process.stderr,
    ) == (2, True)
