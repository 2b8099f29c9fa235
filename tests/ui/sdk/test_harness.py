import asyncio
import json
import os
import subprocess
import sys
import threading

import pytest
import trio

import travis
from support import is_running, wait_until, write_files
from support.agents import BLOCKING_BASH_CALL, read_jsonl, wait_for_file_text
from travis import AgentHarness, AgentHarnessConfig
from travis.actors.providers.types import Model
from travis.actors.types.messages import extract_text
from travis.errors import TravisError
from travis.ui.demo.mock_model_server import reply_in_order
from travis.ui.sdk import runtime


def create_harness(directory, **options):
    return AgentHarness.create(AgentHarnessConfig(cwd=directory, **options))


@pytest.mark.parametrize(
    "run", [trio.run, lambda main: asyncio.run(main())], ids=["trio", "asyncio"]
)
def test_listeners_receive_events_on_the_callers_loop(model, tmp_path, run, caplog):
    def mutate_and_raise(event):
        event.clear()
        raise KeyError("bug")

    async def main():
        custom_model = Model("m", provider="lab", base_url=model.url)
        async with create_harness(tmp_path, model=custom_model, trust_override=False) as harness:
            harness.subscribe(mutate_and_raise)
            harness.subscribe(
                lambda event: received_events.append((event["type"], threading.get_ident()))
            )
            reply = await harness.prompt("hello")
            assert received_events[-1] == ("agent_settled", threading.get_ident())
        with pytest.raises(TravisError, match="closed"):
            await harness.prompt("again")
        return extract_text(reply.content), harness.closed

    received_events = []
    assert run(main) == ("Done.", True)
    assert (model.requests[0]["model"], "A listener failed" in caplog.text) == ("m", True)


def test_cancelling_a_prompt_from_asyncio_terminates_its_command(model, tmp_path):
    async def main():
        async with create_harness(tmp_path) as harness:
            task = asyncio.create_task(harness.prompt("go"))
            pid = await asyncio.to_thread(
                wait_until, lambda: pid_path.exists() and pid_path.read_text()
            )
            task.cancel()
            await asyncio.to_thread(wait_until, lambda: not is_running(pid))
            await harness.until_idle()
            return extract_text((await harness.continue_agent()).content)

    model.script, pid_path = reply_in_order(BLOCKING_BASH_CALL, "Back."), tmp_path / "started"
    assert asyncio.run(main()) == "Back."


async def test_session_navigation_methods(model, tmp_path):
    other_workspace = write_files(tmp_path / "elsewhere", {"AGENTS.md": "Elsewhere's rule."})
    async with create_harness(other_workspace) as other:
        await other.prompt("there")
    async with create_harness(tmp_path) as harness:
        await harness.rename_session("Work")
        await harness.prompt("one")
        first = harness.session_path
        [prompt_id] = [row["id"] for row in harness.session_tree() if row["role"] == "user"]
        assert (await harness.clone_session())["sessionFile"] != str(first)
        assert (await harness.navigate_session_tree(prompt_id))["editorText"] == "one"
        await harness.switch_session(first)
        assert (await harness.fork_session(prompt_id))["editorText"] == "one"
        assert read_jsonl(harness.session_path)[-1]["name"] == "Work"
        assert (await harness.compact()).noop
        await harness.switch_session(other.session_path)
        await harness.prompt("back")
    system, *history = (message["content"] for message in model.requests[-1]["messages"])
    assert ("Elsewhere's rule." in system, history) == (True, ["there", "Done.", "back"])


async def test_agent_dir_holds_state_and_resources(model, tmp_path, home):
    agent_directory = write_files(tmp_path / "state", {"prompts/hi.md": "Say hi"})
    async with create_harness(tmp_path, agent_dir=agent_directory, allowed_tools=[]) as harness:
        assert [template.name for template in harness.list_prompt_templates()] == ["hi"]
        await harness.prompt("/hi")
        assert harness.session_path.is_relative_to(agent_directory)
    assert (model.requests[0].get("tools"), list(home.iterdir())) == (None, [])
    assert not os.environ.get("TRAVIS234_CODING_AGENT_DIR")


async def test_close_can_be_retried_after_timeout(model, tmp_path, monkeypatch):
    async def block_uncancellably(context):
        (tmp_path / "started").write_text("yes")
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(release.wait)
        return context

    release, harness = threading.Event(), create_harness(tmp_path)
    harness._runtime.thread.resource.hooks.context.append(block_uncancellably)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(harness.prompt, "go")
        await wait_for_file_text(tmp_path / "started")
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(runtime, "CLOSE_TIMEOUT_SECONDS", 0.05)
            await harness.close()
        assert not harness.closed
        release.set()
    await harness.close()
    assert harness.closed


def test_importing_the_package_imports_no_submodule():
    code = (
        "import sys, travis; print([m for m in sys.modules if m.startswith(('trio', 'travis.'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
    assert not hasattr(travis, "nothing")


def test_orchestration_api_is_exported():
    assert travis.orchestration.__name__ == "travis.workers.api"


async def test_registered_provider_does_not_leak_another_agent_dirs_models_file(
    model, tmp_path, monkeypatch
):
    for name in ("BASE_URL", "MODEL"):
        monkeypatch.delenv(f"TRAVIS234_WORKER_LLM_{name}")
    for name in ("first", "second"):
        provider = {"baseUrl": model.url, "apiKey": f"key-of-{name}", "models": [{"id": "m"}]}
        write_files(tmp_path / name, {"models.json": json.dumps({"providers": {"lab": provider}})})
    extension = "def extension(travis): travis.register_provider('lab', {'headers': {'x-a': '1'}})"
    write_files(tmp_path / "first", {"extensions/lab.py": extension})
    async with (
        create_harness(tmp_path, agent_dir=tmp_path / "first", model="lab/m"),
        create_harness(tmp_path, agent_dir=tmp_path / "second", model="lab/m") as harness,
    ):
        model.script = lambda request: received_headers.append(request.headers) or "Done."
        received_headers = []
        await harness.prompt("hello")
    [headers] = received_headers
    assert (headers["authorization"], headers["x-a"]) == ("Bearer key-of-second", "1")
