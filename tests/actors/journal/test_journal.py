import json
import re

import pytest
import trio

from support import run_cli, save_settings, write_files
from support.agents import BLOCKING_BASH_CALL, record_events, submit_lines, wait_for_file_text
from support.tool_caller import get_last_request_tool_names, open_tool_caller
from travis.actors.journal.reader import read_operations
from travis.actors.types.events import Notice
from travis.actors.types.messages import make_user_message
from travis.errors import TravisError
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order

JOURNAL = ".travis234/agent/operations.jsonl"


@pytest.fixture
def session(model, tmp_path):
    def open_session(name="one", **options):
        return open_tool_caller(
            "bash", model, tmp_path, session_path=tmp_path / f"{name}.jsonl", **options
        )

    return open_session


def get_operation_states(agent):
    return [(one.kind, one.state) for one in read_operations(agent.session_state.log.id)]


def test_crashed_call_is_uncertain_and_journal_has_no_content(model, tmp_path, home):
    crash = MockToolCall("bash", command="echo PRIVATE >> ran; kill -9 $PPID")
    model.script = reply_in_order(["PRIVATE", MockToolCall("PRIVATE", PRIVATE=1)], crash, "Done.")
    assert run_cli("travis234", "PRIVATE", cwd=tmp_path).returncode == -9
    listed = run_cli("travis234", "-c", "/operations", cwd=tmp_path).stdout
    assert listed.startswith("4 operations, 2 succeeded, 1 failed, 1 uncertain.")
    id = re.search(r"(op_\w+) .* uncertain +tool bash", listed)[1]
    output = run_cli("travis234", "-c", f"/operations {id}", cwd=tmp_path).stdout
    assert "replay: never" in output and "effects: read, write, execute, network" in output
    assert (tmp_path / "ran").read_text() == "PRIVATE\n"
    journal_text = (home / JOURNAL).read_text()
    (saved,) = home.glob(".travis234/agent/sessions/*/*.jsonl")
    session_id = json.loads(saved.read_text().splitlines()[0])["id"]
    assert not any(token in journal_text for token in ("PRIVATE", session_id, str(tmp_path)))
    assert (home / JOURNAL).stat().st_mode & 0o777 == 0o600


async def test_operation_of_other_session_is_not_found(session):
    async with session() as bash:
        await bash(command="true")
        first, *_ = (await submit_lines(bash.agent, "/operations")).data["operations"]
        assert first.input > 0 and first.output > 0
    async with session("two") as bash:
        assert (await submit_lines(bash.agent, "/operations")).text == "0 operations."
        with pytest.raises(TravisError, match="has no operation"):
            await submit_lines(bash.agent, f"/operations {first.id}")


async def test_call_is_running_then_uncertain_after_abort(session, model, tmp_path):
    model.script = BLOCKING_BASH_CALL
    async with session() as bash:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(bash.agent.prompt, make_user_message("go"))
            await wait_for_file_text(tmp_path / "started")
            assert get_operation_states(bash.agent) == [
                ("request", "succeeded"),
                ("tool", "running"),
            ]
            await bash.agent.abort()
        assert get_operation_states(bash.agent)[1] == ("tool", "uncertain")


async def test_failed_request_records_retry_count(session, model):
    save_settings(retry={"maxRetries": 2, "baseDelayMs": 1})
    model.script = lambda exchange: exchange.send_body(b"{}", 503)
    async with session() as bash:
        await bash.agent.prompt(make_user_message("go"))
        (request,) = read_operations(bash.agent.session_state.log.id)
    assert (request.state, request.retries) == ("failed", 2)


async def test_request_of_crashed_turn_is_not_running(session):
    async def raise_error(context):
        raise TravisError("refused", "No.")

    async with session() as bash:
        bash.agent.hooks.context.append(raise_error)
        with pytest.raises(TravisError):
            await bash.agent.prompt(make_user_message("go"))
        assert get_operation_states(bash.agent) == [("request", "uncertain")]


async def test_compaction_is_recorded_with_usage(session, model):
    async with session() as bash:
        await bash(command="seq 2000")
        model.script = "## Goal\nCount."
        await bash.agent.compact(deep=True)
        last = read_operations(bash.agent.session_state.log.id)[-1]
    assert (last.kind, last.state) == ("compaction", "succeeded") and last.input > 0


async def test_truncated_line_does_not_corrupt_other_lines(session, home):
    async with session() as bash:
        await bash(command="true")
        (home / JOURNAL).write_bytes(b"\xff\0" + (home / JOURNAL).read_bytes()[:-9])
        await bash(command="true")
        assert [state for _, state in get_operation_states(bash.agent)].count("succeeded") == 5


@pytest.mark.parametrize("trouble", ["full", "unwritable"])
async def test_unwritable_journal_does_not_fail_turn(session, home, tmp_path, trouble):
    if trouble == "full":
        own = {"operations": {"maxBytes": 300, "mode": "disabled"}}
        write_files(tmp_path, {".travis234/settings.json": json.dumps(own)})
    else:
        (home / JOURNAL).mkdir(parents=True)
    async with session(approve=True) as bash:
        notices = record_events(bash.agent, Notice)
        assert await bash(command="echo fine") == "fine\n"
    assert ["journal is off" in notice.text for notice in notices] == [True]
    assert trouble != "full" or 0 < (home / JOURNAL).stat().st_size <= 300


async def test_unsaved_or_disabled_session_writes_no_journal(session, model, tmp_path, home):
    async with open_tool_caller("bash", model, tmp_path) as bash:
        await bash(command="true")
        assert "not saved" in (await submit_lines(bash.agent, "/operations")).text
    save_settings(operations={"mode": "disabled"})
    async with session() as bash:
        await bash(command="true")
        assert "disabled" in (await submit_lines(bash.agent, "/operations")).text
    assert not (home / JOURNAL).exists()


def test_unconfigured_services_add_no_import_or_tool(model, tmp_path):
    # The suite's PYTHONPATH loads `sqlite_guard`, which imports sqlite3 itself.
    env = {"PYTHONPROFILEIMPORTTIME": "1", "PYTHONPATH": ""}
    result = run_cli("travis234", "go", cwd=tmp_path, env=env)
    imported = re.findall(r"\| +([\w.]+)\n", result.stderr)
    heavy = (
        r"mcp|lsprotocol|sqlite3|sqlite_utils|libtmux|travis\.actors\."
        r"((mcp|lsp|memory)\.(?!feature$)\w+|checkpoints\.store|processes\.tool_servers)"
    )
    assert "trio" in imported and not [name for name in imported if re.fullmatch(heavy, name)]
    assert not {"mcp", "lsp", "memory"} & set(get_last_request_tool_names(model))
    assert not re.search(
        "browser|DuckDuckGo", system := model.requests[0]["messages"][0]["content"]
    )
    assert "- web-search (" in system
