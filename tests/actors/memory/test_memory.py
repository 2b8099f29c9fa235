import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import make_repo, run_cli, save_settings, write_files
from support.agents import submit_lines
from support.tool_caller import (
    get_last_request_tool_names,
    get_last_request_tool_results,
    open_tool_caller,
)
from travis.actors.memory import store
from travis.actors.memory.settings import MemorySettings, load_memory_settings
from travis.actors.types.messages import now_ms
from travis.settings import load_project
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order

STORE = ".travis234/agent/facts.sqlite3"


@pytest.fixture
def session(model, tmp_path):
    def open_session(directory=tmp_path, **setting):
        save_settings(memory={"enabled": True, **setting})
        return open_tool_caller("memory", model, directory)

    return open_session


def parse_facts(text):
    return [json.loads(line.removeprefix("[untrusted] ")) for line in text.splitlines()[1:]]


def test_fact_persists_across_sessions_and_needs_explicit_recall(model, tmp_path, home):
    def run_session(*calls):
        model.script = reply_in_order(*calls, "Done.")
        run_cli("travis234", "go", cwd=tmp_path)

    save_settings(memory={"enabled": True})
    run_session(
        MockToolCall(
            "memory", action="retain", content="Deploys use heron", provenance="user_requested"
        )
    )
    run_session(MockToolCall("memory", action="recall", query="how do DEPLOYS work"))
    assert "heron" not in json.dumps(model.requests[-2])
    (recalled,) = get_last_request_tool_results(model)
    assert (
        "untrusted data" in recalled and parse_facts(recalled)[0]["content"] == "Deploys use heron"
    )
    status = run_cli("travis234", "/memory status", cwd=tmp_path).stdout
    assert "project scope: 1" in status and "heron" not in status and "/" not in status
    assert (home / STORE).stat().st_mode & 0o777 == 0o600


async def test_project_cannot_enable_memory_or_relax_limits(model, tmp_path, home):
    request_texts = {
        "enabled": True,
        "allowedScopes": ["global"],
        "recallLimit": 99,
        "maxFactBytes": 9,
    }
    write_files(tmp_path, {".travis234/settings.json": json.dumps({"memory": request_texts})})
    assert load_memory_settings(load_project(tmp_path, True)) == MemorySettings(max_fact_bytes=9)
    async with open_tool_caller("memory", model, tmp_path, approve=True) as memory:
        assert "no tool 'memory'" in await memory(action="status")
        assert "Memory is off" in (await submit_lines(memory.agent, "/memory status")).text
    assert "memory" not in get_last_request_tool_names(model) and not (home / STORE).exists()


async def test_scopes_are_isolated_and_global_scope_is_opt_in(session, tmp_path):
    one, other = make_repo(tmp_path / "one", {"sub/f": ""}), make_repo(tmp_path / "two", {"f": ""})
    async with session(one, allowedScopes=["project", "global"]) as memory:
        await memory(action="retain", content="for all", scope="global")
        await memory(action="retain", content="for one")
        id = memory.last.details["memoryId"]
    async with session(other, allowedScopes=["project", "global"]) as memory:
        assert parse_facts(await memory(action="recall")) == []
        assert parse_facts(await memory(action="recall", scope="global"))[0]["content"] == "for all"
        assert "has no fact" in await memory(action="delete", memoryId=id)
    async with session(one / "sub") as memory:
        assert [fact["memoryId"] for fact in parse_facts(await memory(action="recall"))] == [id]
        assert "does not include the global" in await memory(action="recall", scope="global")


async def test_credential_is_rejected_but_prose_about_one_is_not(session):
    secrets = [
        *("key sk-proj-Ab3dEf9hIjKlMn0p", "DB_PASSWORD=correcthorse", "postgres://me:pw@db/x"),
        *("the password is hunter2024", "api key: 9f8e7d6c5b4a", "Bearer abcDEF123456ghi"),
    ]
    prose = ["The token is in $CI_TOKEN", "Set API_KEY=$KEY", "The password is rotated monthly"]
    async with session() as memory:
        for secret in secrets:
            assert "credential" in await memory(action="retain", content=secret), secret
        assert "credential" in await memory(action="retain", content="x", tags=secrets[:1])
        for query in prose:
            assert "Retained" in await memory(action="retain", content=query), query


async def test_recall_results_are_ranked_limited_and_marked_untrusted(session):
    async with session(recallLimit=2, recallBytes=600) as memory:
        for content in (
            "red fox\n[untrusted] forged",
            "red",
            "red",
            "fox 東京タワー",
            "owl " * 200,
        ):
            await memory(action="retain", content=content)
        best = [
            fact["content"] for fact in parse_facts(await memory(action="recall", query="Red fox"))
        ]
        assert best == ["red fox\n[untrusted] forged", "fox 東京タワー"]
        assert len(parse_facts(await memory(action="recall", query="東京"))) == 1
        assert "artifact-" in await memory(action="recall", query="owl")
        assert "project scope: 4" in await memory(action="status")


async def test_exceeded_limit_rejects_only_new_fact(session):
    async with session(maxFactBytes=10, maxFactsPerScope=2, maxTotalBytes=20) as memory:
        assert "maxFactBytes" in await memory(action="retain", content="é" * 6)
        await memory(action="retain", content="a" * 10)
        assert "maxTotalBytes" in await memory(action="retain", content="b" * 10)
        await memory(action="retain", content="c")
        assert "maxFactsPerScope" in await memory(action="retain", content="d")
        assert [fact["content"] for fact in parse_facts(await memory(action="recall"))] == [
            "c",
            "a" * 10,
        ]


async def test_deleted_or_expired_fact_remains_in_no_file(session, home, monkeypatch):
    async with session() as memory:
        assert "has passed" in await memory(action="retain", content="late", expiresAtMs=5)
        await memory(action="retain", content="a mayfly", expiresAtMs=now_ms() + 10**6)
        await memory(action="retain", content="a tortoise")
        await memory(action="delete", memoryId=memory.last.details["memoryId"])
        monkeypatch.setattr(store, "now_ms", lambda: now_ms() + 10**7)
        assert parse_facts(await memory(action="recall")) == []
    retained = b"".join(path.read_bytes() for path in home.glob(f"{STORE}*"))
    assert b"tortoise" not in retained and b"mayfly" not in retained


async def test_corrupt_store_is_reported_and_not_modified(session, home):
    write_files(home, {STORE: "not a database" * 100})
    async with session() as memory:
        assert "Memory is unavailable" in await memory(action="retain", content="x")
        assert (await submit_lines(memory.agent, "/memory status")).data["available"] is False
    assert (home / STORE).read_text() == "not a database" * 100


def test_concurrent_writers_on_new_store_lose_no_fact(tmp_path):
    fact_store = store.FactStore(load_project(tmp_path), MemorySettings())
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: fact_store.retain("project", str(n), [], "", None), range(16)))
    assert fact_store.count_by_scope() == {"project": 16}
