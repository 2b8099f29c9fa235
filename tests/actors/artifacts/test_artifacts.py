import hashlib
import json
import re
import tracemalloc

import pytest

from support import run_cli, save_settings, write_files
from support.agents import (
    get_tool_results,
    invoke_tool,
    invoke_tool_for_text,
    open_test_agent,
    read_jsonl,
    submit_lines,
)
from travis.actors import artifacts, background_jobs
from travis.actors.artifacts import naming
from travis.actors.artifacts.garbage_collection import scan_objects
from travis.actors.sessions.log import generate_session_path
from travis.actors.tools.base import truncate_to_artifact
from travis.actors.types.messages import extract_text
from travis.errors import TravisError
from travis.paths import get_agent_directory
from travis.redact import register_secret
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order

NUMBERS = "".join(f"{n}\n" for n in range(1, 100_001))


def open_saved_agent(directory, path=None, **options):
    path = path or generate_session_path(directory)
    return open_test_agent(directory, features=[background_jobs], session_path=path, **options)


def list_object_paths():
    return list(get_agent_directory().glob("artifacts/objects/*/*"))


def extract_artifact_id(text):
    return re.search(naming.ARTIFACT_ID_PATTERN, text)[0]


async def create_output_artifact(agent, script="seq 100000"):
    return (await invoke_tool(agent, "bash", command=script)).details


def test_long_output_is_read_after_a_resume_and_collected_with_its_session(model, tmp_path):
    def request_artifact_lines(exchange):
        return MockToolCall(
            "read", path=extract_artifact_id(str(exchange.body)), offset=50_000, limit=2
        )

    def run_travis(*args):
        return run_cli("travis234", *args, cwd=tmp_path).stdout

    model.script = reply_in_order(
        MockToolCall("bash", command="seq 100000"), "Ran.", request_artifact_lines, "Read."
    )
    assert (run_travis("count"), run_travis("-c", "look")) == ("Ran.\n", "Read.\n")
    assert model.requests[-1]["messages"][-1]["content"].startswith("50000\n50001\n[Cut")
    assert (
        run_travis("artifacts", "show", extract_artifact_id(str(model.requests[-1]))[:15])
        == NUMBERS
    )
    (packed,) = list_object_paths()
    assert packed.name == f"{hashlib.sha256(NUMBERS.encode()).hexdigest()}.zst"
    assert packed.stat().st_size < len(NUMBERS) / 2
    assert scan_objects(remove_unused=True).unused_objects == 0
    next(get_agent_directory().glob("sessions/*/*[0-9a-f].jsonl")).unlink()
    assert run_travis("artifacts", "collect").startswith("Removed 1 object")
    assert list_object_paths() == []


async def test_artifact_is_readable_in_pages_and_searchable(model, tmp_path):
    full_text = "€" * 50_000 + "\nthe end\n"
    async with open_saved_agent(tmp_path) as agent:
        pages = [await truncate_to_artifact(full_text, agent.workspace)]
        id = extract_artifact_id(pages[0])
        while more := re.search(r"byte_offset=(\d+)", pages[-1]):
            page = {"byte_offset": int(more[1]), "byte_limit": 50_000}
            pages.append(await invoke_tool_for_text(agent, "read", path=id, **page))
        assert "".join(page.partition("\n[")[0] for page in pages) == full_text
        assert (
            await invoke_tool_for_text(agent, "grep", path=id, pattern="E.D", ignoreCase=True)
            == "2:the end"
        )
        assert await invoke_tool_for_text(agent, "read", path=id, byte_offset=10**9) == ""


async def test_short_output_stores_nothing_and_equal_output_is_stored_once(model, tmp_path):
    async with open_saved_agent(tmp_path) as agent:
        await create_output_artifact(agent, "seq 2000")
        assert (await truncate_to_artifact("short", agent.workspace), list_object_paths()) == (
            "short",
            [],
        )
        assert await create_output_artifact(agent) != await create_output_artifact(agent)
    assert len(list_object_paths()) == 1


async def test_fork_inherits_only_artifacts_of_its_branch(model, tmp_path):
    model.script = reply_in_order(*[MockToolCall("bash", command="seq 5000"), "Ran."] * 2)
    async with open_saved_agent(tmp_path) as agent:
        await submit_lines(agent, "one", "two")
        ids = [result.details["artifactId"] for result in get_tool_results(agent)]

        async def is_readable():
            return [not (await invoke_tool(agent, "read", path=id)).is_error for id in ids]

        second = agent.session_state.entry_ids[4]
        await submit_lines(agent, "/clone")
        assert await is_readable() == [True, True]
        await submit_lines(agent, f"/fork {second}")
        assert await is_readable() == [True, False]
        await submit_lines(agent, "/new")
        assert await is_readable() == [False, False]


async def test_unsaved_session_leaves_no_artifact(model, tmp_path):
    async with open_test_agent(tmp_path, features=[background_jobs]) as agent:
        id = (await create_output_artifact(agent))["artifactId"]
        assert await invoke_tool_for_text(agent, "read", path=id, offset=100_000) == "100000\n"
    assert [path for path in get_agent_directory().rglob("*") if path.is_file()] == []


@pytest.mark.parametrize(
    "limit",
    [
        {"maxObjectBytes": 20_000},
        {"maxSessionLogicalBytes": 30_000},
        {"maxSessionObjects": 1},
        {"maxPhysicalBytes": 20_000},
        {"maxPhysicalObjects": 1},
    ],
)
async def test_command_succeeds_when_quota_is_exceeded(model, tmp_path, limit):
    save_settings(artifacts=limit)
    raised = json.dumps({"artifacts": dict.fromkeys(limit, 10**12)})
    write_files(tmp_path, {".travis234/settings.json": raised})
    async with open_saved_agent(tmp_path, approve=True) as agent:
        assert "artifactId" in await create_output_artifact(agent, "seq 2500")
        result = await invoke_tool(agent, "bash", command="seq 100000")
    assert next(iter(limit)) in result.details["artifactUnavailable"]
    assert (result.is_error, extract_text(result.content)[-7:], len(list_object_paths())) == (
        False,
        "100000\n",
        1,
    )
    assert str(get_agent_directory()) not in extract_text(result.content)


async def test_project_can_raise_min_free_bytes(model, tmp_path):
    write_files(
        tmp_path, {".travis234/settings.json": f'{{"artifacts": {{"minFreeBytes": {2**62}}}}}'}
    )
    async with open_saved_agent(tmp_path, approve=True) as agent:
        assert "minFreeBytes" in (await create_output_artifact(agent))["artifactUnavailable"]


async def test_secret_spanning_chunks_is_redacted(model, tmp_path):
    register_secret(key := "sk-Artifact0123456789")
    async with open_saved_agent(tmp_path) as agent:
        chunks = [b"x" * 20_000 + key[:9].encode(), key[9:].encode() + b"\xff"]
        id = await artifacts.save_artifact(agent.workspace, chunks, "output")
        with artifacts.get_store(agent.workspace).open(id) as file:
            assert file.read()[19_999:] == b"x[redacted]\xff"


async def test_uncompressed_travis234_objects_are_read_but_not_collected(model, tmp_path):
    digest, id = hashlib.sha256(NUMBERS.encode()).hexdigest(), "artifact-" + "a" * 32
    write_files(get_agent_directory(), {f"artifacts/objects/{digest[:2]}/{digest}": NUMBERS})
    line = {"type": "artifact", "id": id, "digest": digest, "byteSize": len(NUMBERS)}
    write_files(tmp_path, {"s.jsonl.artifacts.jsonl": json.dumps(line)})
    async with open_saved_agent(tmp_path, tmp_path / "s.jsonl") as agent:
        await create_output_artifact(agent, "seq 3000")
        assert await invoke_tool_for_text(agent, "read", path=id, offset=100_000) == "100000\n"
    assert len(read_jsonl(tmp_path / "s.jsonl.artifacts.jsonl")) == 2
    assert (scan_objects(remove_unused=True).unused_objects, len(list_object_paths())) == (0, 2)


async def test_corrupt_data_fails_collection_and_reading(model, tmp_path):
    async with open_saved_agent(tmp_path, tmp_path / "s.jsonl") as agent:
        id = (await create_output_artifact(agent))["artifactId"]
        list_object_paths()[0].write_bytes(b"not zstandard")
        assert "missing or damaged" in await invoke_tool_for_text(agent, "read", path=id)
    (tmp_path / "s.jsonl.artifacts.jsonl").write_text('{"type": "artif')
    with pytest.raises(TravisError, match="line 1"):
        scan_objects(remove_unused=True)
    assert len(list_object_paths()) == 1


async def test_truncated_object_is_an_error(model, tmp_path):
    async with open_saved_agent(tmp_path) as agent:
        artifact_id = (await create_output_artifact(agent))["artifactId"]
        [path] = list_object_paths()
        path.write_bytes(path.read_bytes()[:1000])
        assert (await invoke_tool(agent, "read", path=artifact_id)).is_error


async def test_memory_does_not_grow_with_output(model, tmp_path):
    async with open_saved_agent(tmp_path) as agent:
        await create_output_artifact(agent)
        tracemalloc.start()
        script = "head -c 100000000 /dev/zero; echo end"
        text = await invoke_tool_for_text(agent, "bash", command=script, timeout=200)
        await invoke_tool(agent, "read", path=extract_artifact_id(text), byte_offset=60_000_000)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert "the first 67,108,864 of 100,000,004 bytes" in text
    assert (text[-4:], peak < 8 * 2**20) == ("end\n", True)
