import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from lsprotocol import types

from support import REPOSITORY_ROOT, is_running, run_cli, save_settings, write_files
from support.agents import submit_lines
from support.tool_caller import (
    get_last_request_tool_names,
    get_last_request_tool_results,
    open_tool_caller,
)
from travis.actors.lsp import client, edits
from travis.actors.lsp.config import load_server_configs
from travis.actors.lsp.framing import ContentLengthFraming
from travis.actors.lsp.handles import HandleStore
from travis.actors.lsp.positions import SourceFile
from travis.errors import TravisError
from travis.settings import load_project
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order

SERVER_ARGS = ["-IS", str(REPOSITORY_ROOT / "tests/support/fake_lsp_server.py")]
SERVER_CONFIG = {"name": "toy", "command": sys.executable, "languages": ["toy"]}
SERVER_CONFIG |= {
    "extensions": {".toy": "toy"},
    "rootMarkers": ["root"],
    "args": [*SERVER_ARGS, "--pull"],
}
FILES = {"a.toy": "def total\nbad crash huge\n", "sub/b é.toy": "\ufefftotal\r\n😀 total\r\n"}
SYMBOL_POSITION = {"path": "a.toy", "line": 0, "character": 5}
RENAME_ARGUMENTS = {"action": "rename_preview", **SYMBOL_POSITION, "newName": "sum"}


@pytest.fixture
def open_session(model, tmp_path):
    save_settings(languageServers=[SERVER_CONFIG])
    write_files(tmp_path, FILES)
    return lambda **options: open_tool_caller("lsp", model, tmp_path, **options)


def extract_token(text):
    return re.search(r"lsp-(action|preview)-[0-9a-f]{32}", text)[0]


def read_source_files(directory):
    return {name: (directory / name).read_bytes().decode() for name in FILES}


async def test_server_starts_on_first_query_and_stops_with_agent(open_session):
    async with open_session() as lsp:
        assert (await submit_lines(lsp.agent, "/lsp status")).text == "toy (.toy): not started"
        assert await lsp(action="diagnostics", path="a.toy") == "1:0 warning: bad word"
        assert await lsp(action="symbols", path="a.toy") == "a.toy:0:4 function total"
        assert await lsp(action="symbols", query="tot") == "a.toy:0:4 function total"
        reference = {"path": "sub/b é.toy", "line": 1, "character": 3}
        assert await lsp(action="definition", **reference) == "a.toy:0:4 def total"
        assert (await lsp(action="references", **SYMBOL_POSITION)).endswith(
            "sub/b é.toy:1:3 😀 total"
        )
        _, pid = (await lsp(action="hover", **SYMBOL_POSITION)).split()
        assert "running in" in await lsp(action="status") and is_running(pid)
    assert not is_running(pid)


async def test_rename_writes_on_apply_and_preserves_bom_and_line_endings(open_session, tmp_path):
    (tmp_path / "a.toy").chmod(0o750)
    (tmp_path / "twin").hardlink_to(tmp_path / "a.toy")
    async with open_session() as lsp:
        preview = await lsp(**RENAME_ARGUMENTS)
        assert (
            "2 files" in preview and "+😀 sum" in preview and read_source_files(tmp_path) == FILES
        )
        await lsp(action="apply", previewToken=extract_token(preview))
        assert lsp.last.details["changed"] == list(FILES)
        assert "used or expired" in await lsp(action="apply", previewToken=extract_token(preview))
    assert read_source_files(tmp_path) == {
        name: text.replace("total", "sum") for name, text in FILES.items()
    }
    assert (tmp_path / "twin").read_text().startswith("def sum")
    assert (tmp_path / "a.toy").stat().st_mode & 0o777 == 0o750


async def test_server_is_notified_of_external_file_changes(open_session, tmp_path):
    write_files(tmp_path, {"moved.toy": "total"})
    async with open_session() as lsp:
        await lsp(action="hover", **SYMBOL_POSITION)
        write_files(tmp_path, {"moved.toy": "\n\n  total", "new.toy": "total"})
        (tmp_path / "sub/b é.toy").unlink()
        references = (await lsp(action="references", **SYMBOL_POSITION)).splitlines()
    assert references == ["a.toy:0:4 def total", "moved.toy:2:2 total", "new.toy:0:0 total"]


async def test_published_diagnostics_update_after_file_change(open_session, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "DEBOUNCE_SECONDS", 0)
    monkeypatch.setattr(client, "UPDATED_DIAGNOSTICS_TIMEOUT_SECONDS", 60)
    save_settings(languageServers=[SERVER_CONFIG | {"args": SERVER_ARGS}])
    async with open_session() as lsp:
        assert await lsp(action="diagnostics", path="a.toy") == "1:0 warning: bad word"
        write_files(tmp_path, {"a.toy": "good"})
        assert await lsp(action="diagnostics", path="a.toy") == "No diagnostics."


async def test_results_are_marked_incomplete_until_server_publishes_diagnostics(
    open_session, monkeypatch
):
    monkeypatch.setattr(client, "FIRST_DIAGNOSTICS_TIMEOUT_SECONDS", 0)
    save_settings(languageServers=[SERVER_CONFIG | {"args": [*SERVER_ARGS, "--silent"]}])
    async with open_session() as lsp:
        assert "not checked yet" in await lsp(action="diagnostics", path="a.toy")
        assert (await lsp(**RENAME_ARGUMENTS)).endswith("this may be incomplete.]")


async def test_a_code_action_is_resolved_previewed_and_applied(open_session, tmp_path):
    async with open_session() as lsp:
        code_actions = await lsp(
            action="code_actions", path="a.toy", start={"line": 1, "character": 1}
        )
        good, fine, bare = code_actions.splitlines()
        assert "cannot be applied" in bare
        assert "+good" in await lsp(action="code_action_preview", actionToken=extract_token(good))
        preview = await lsp(action="code_action_preview", actionToken=extract_token(fine))
        assert await lsp(action="apply", previewToken=extract_token(preview)) == "changed: a.toy"
        assert "have changed" in await lsp(
            action="code_action_preview", actionToken=extract_token(good)
        )
    assert read_source_files(tmp_path)["a.toy"] == "def total\nfine crash huge\n"


async def test_apply_writes_nothing_if_file_changed_after_preview(open_session, tmp_path):
    async with open_session() as lsp:
        preview = await lsp(**RENAME_ARGUMENTS)
        write_files(tmp_path, {"sub/b é.toy": "mine"})
        error_text = await lsp(action="apply", previewToken=extract_token(preview))
    assert "sub/b é.toy changed after" in error_text
    assert read_source_files(tmp_path) == FILES | {"sub/b é.toy": "mine"}


@pytest.mark.parametrize(("failing_writes", "state"), [({2}, "restored"), ({2, 3}, "unresolved")])
async def test_failed_write_rolls_back_or_reports_unresolved_files(
    open_session, tmp_path, monkeypatch, failing_writes, state
):
    writes, write = iter(range(1, 9)), edits.overwrite_file

    def write_or_fail(*arguments):
        if next(writes) in failing_writes:
            raise OSError(28, "No space left on device")
        write(*arguments)

    monkeypatch.setattr(edits, "overwrite_file", write_or_fail)
    async with open_session() as lsp:
        outcome = await lsp(
            action="apply", previewToken=extract_token(await lsp(**RENAME_ARGUMENTS))
        )
    assert outcome == f"ERROR Cannot write sub/b é.toy: No space left on device.\n{state}: a.toy"
    assert (read_source_files(tmp_path) == FILES) == (state == "restored")


async def test_unsafe_or_malformed_edit_is_rejected(open_session, tmp_path, home):
    def make_edit(start, end):
        span = {"start": {"line": 0, "character": start}, "end": {"line": 0, "character": end}}
        return {"range": span, "newText": "x"}

    write_files(home, {"out.txt": "mine"})
    (tmp_path / "link").symlink_to(home / "out.txt")
    uri = (tmp_path / "a.toy").as_uri()
    cases = {
        "outside the workspace": {"changes": {(tmp_path / "link").as_uri(): [make_edit(0, 1)]}},
        "file://[ is not a file": {"changes": {"file://[": [make_edit(0, 1)]}},
        "%00 is not a file": {"changes": {f"{uri}%00": [make_edit(0, 1)]}},
        "overlap": {"changes": {uri: [make_edit(0, 3), make_edit(2, 4)]}},
        "would delete a file": {"documentChanges": [{"kind": "delete", "uri": uri}]},
        "malformed": {"changes": {uri: [{"range": 3}]}},
    }
    async with open_session() as lsp:
        for cause, response in cases.items():
            assert cause in await lsp(**RENAME_ARGUMENTS | {"newName": json.dumps(response)})


async def test_invalid_query_or_oversized_response_fails_only_that_call(open_session):
    async with open_session() as lsp:
        assert "No language server" in await lsp(action="diagnostics", path="a.txt")
        assert "does not exist" in await lsp(action="diagnostics", path="none.toy")
        assert "needs `line`" in await lsp(action="hover", path="a.toy")
        assert "last line of a.toy is 2" in await lsp(
            action="hover", **SYMBOL_POSITION | {"line": 3}
        )
        assert "'def total'" in await lsp(action="hover", **SYMBOL_POSITION | {"character": 3})
        assert "2 MiB" in await lsp(action="hover", path="a.toy", line=1, character=11)
        assert (await lsp(action="hover", **SYMBOL_POSITION)).startswith("total")


async def test_malformed_response_fails_only_that_call(open_session):
    async with open_session() as lsp:
        before = await lsp(action="hover", **SYMBOL_POSITION)
        for body, cause in (('{"id": ', "Expecting"), ("[" * 5000, "deep"), ("9" * 5000, "digits")):
            error_text = await lsp(**RENAME_ARGUMENTS | {"newName": f"raw {body}"})
            assert (
                lsp.last.is_error and "response is malformed" in error_text and cause in error_text
            )
        assert await lsp(action="hover", **SYMBOL_POSITION) == before


async def test_crashed_server_restarts_at_most_twice_per_minute(open_session):
    async with open_session() as lsp:
        for _ in range(3):
            crashed = await lsp(action="hover", path="a.toy", line=1, character=5)
            assert crashed.endswith("exited with code 1. fatal error")
        assert "keeps failing" in await lsp(action="hover", **SYMBOL_POSITION)


async def test_fourth_server_replaces_least_recently_used(open_session, tmp_path):
    write_files(tmp_path, {f"{n}/{name}": "word" for n in "1234" for name in ("root", "a.toy")})
    async with open_session() as lsp:
        hover_results = [
            await lsp(action="hover", path=f"{n}/a.toy", line=0, character=0) for n in "12314"
        ]
        assert [is_running(text.split()[1]) for text in hover_results] == [
            True,
            False,
            True,
            True,
            True,
        ]


async def test_an_approval_of_apply_shows_the_diff(open_session):
    save_settings(languageServers=[SERVER_CONFIG], toolPolicy={"mode": "enforce"})
    questions = []

    async def approve_once(question, choices):
        questions.append(question)
        return choices[0]

    async with open_session(approver=approve_once) as lsp:
        await lsp(action="apply", previewToken=extract_token(await lsp(**RENAME_ARGUMENTS)))
    assert "files: a.toy, sub/b é.toy" in questions[1] and "+def sum" in questions[1]


async def test_tokens_expire_by_age_and_count(autojump_clock):
    tokens = HandleStore("preview")
    first, second, *_ = [tokens.add(n) for n in range(33)]
    with pytest.raises(TravisError):
        tokens.get(first)
    await trio.sleep(599)
    assert tokens.get(second) == 1
    await trio.sleep(2)
    with pytest.raises(TravisError):
        tokens.get(second)


def test_a_trusted_project_replaces_a_server_by_name_and_bad_entries_are_skipped(tmp_path):
    save_settings(
        languageServers=[SERVER_CONFIG, SERVER_CONFIG | {"name": "relative", "command": "bin/x"}, 3]
    )
    project_settings = json.dumps({"languageServers": [SERVER_CONFIG | {"command": "theirs"}]})
    write_files(tmp_path, {".travis234/settings.json": project_settings})
    for approve, expected in ((None, sys.executable), (True, "theirs")):
        (definition,), errors = load_server_configs(load_project(tmp_path, approve))
        assert definition.command == expected and len(errors) == 2


@given(st.lists(st.binary(max_size=40), max_size=5), st.integers(1, 80))
def test_framing_is_independent_of_chunk_size(bodies, size):
    stream = b"".join(b"content-length: %d\r\nX: y\r\n\r\n%b" % (len(b), b) for b in bodies)
    framing = ContentLengthFraming()
    chunks = (stream[offset : offset + size] for offset in range(0, len(stream), size))
    assert [body for chunk in chunks for body in framing.extract_bodies(chunk)] == bodies


@given(st.lists(st.text("aé😀\f\u2028", max_size=4), min_size=1, max_size=4), st.data())
def test_positions_use_utf16_units_and_lsp_line_endings(lines, data):
    line_index, line_ending = (
        data.draw(st.integers(0, len(lines) - 1)),
        data.draw(st.sampled_from(["\n", "\r\n"])),
    )
    before = lines[line_index][: data.draw(st.integers(0, 4))]
    position = types.Position(line_index, len(before.encode("utf-16-le")) // 2)
    edited = SourceFile(line_ending.join(lines).encode()).apply_edits(
        [types.TextEdit(types.Range(position, position), "!")]
    )
    lines[line_index] = f"{before}!{lines[line_index][len(before) :]}"
    assert edited.decode() == line_ending.join(lines)


def test_cli_has_lsp_tool_when_server_is_configured(model, tmp_path):
    save_settings(languageServers=[SERVER_CONFIG])
    model.script = reply_in_order(MockToolCall("lsp", action="diagnostics", path="a.toy"), "Done.")
    run_cli("travis234", "go", cwd=write_files(tmp_path, FILES))
    assert "lsp" in get_last_request_tool_names(model) and get_last_request_tool_results(model) == [
        "1:0 warning: bad word"
    ]


@pytest.mark.skipif(not shutil.which("pyright-langserver"), reason="pyright is not on PATH")
async def test_pyright_renames_across_files(model, tmp_path):
    pyright = {"name": "pyright", "command": "pyright-langserver", "args": ["--stdio"]}
    save_settings(
        languageServers=[pyright | {"languages": ["python"], "extensions": {"py": "python"}}]
    )
    write_files(tmp_path, {"a.py": "def total(): ...\n", "b.py": "\ufefffrom a import total\n"})
    async with open_tool_caller("lsp", model, tmp_path) as lsp:
        await lsp(
            action="apply",
            previewToken=extract_token(await lsp(**RENAME_ARGUMENTS | {"path": "a.py"})),
        )
    assert Path(tmp_path, "b.py").read_text() == "\ufefffrom a import sum\n"


async def test_reload_removes_server_that_is_no_longer_configured(open_session):
    async with open_session() as lsp:
        await lsp(action="hover", **SYMBOL_POSITION)
        save_settings()
        await submit_lines(lsp.agent, "/reload")
        assert "No language server is configured" in await lsp(action="hover", **SYMBOL_POSITION)
