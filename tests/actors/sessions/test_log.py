import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import get_fixture_path
from support.agents import read_jsonl
from travis.actors.sessions.entries import (
    History,
    build_history,
    collect_labels,
    get_session_name,
    parse_entry_message,
)
from travis.actors.sessions.export import export_session
from travis.actors.sessions.index import find_latest_session, find_session, list_sessions
from travis.actors.sessions.log import (
    SessionLog,
    generate_session_path,
    open_session_log,
    read_session_log,
)
from travis.actors.sessions.tree_rows import build_tree_rows
from travis.actors.types.messages import (
    AssistantMessage,
    CustomMessage,
    ToolCall,
    ToolResultMessage,
    extract_text,
    make_user_message,
    to_model_messages,
)
from travis.errors import TravisError


def save_session(cwd, *prompts, path=None):
    with open_session_log(path or generate_session_path(cwd), cwd) as log:
        for prompt in prompts:
            log.append_message(make_user_message(prompt))
    return read_session_log(log.path)


def get_history_texts(log):
    return [
        extract_text(message.content) for message in build_history(log.get_active_branch()).messages
    ]


def test_travis234_branched_and_compacted_session_opens():
    log = read_session_log(get_fixture_path("travis/session-branch-compaction.jsonl"))
    branch, ids = log.get_active_branch(), build_history(log.get_active_branch()).entry_ids
    assert (log.id, get_session_name(branch)) == (
        "33d5ce7759cf4a518a06fd00b3742fb3",
        "Greeting work",
    )
    assert (len(log.entries), log.leaf_id, len(branch)) == (29, "9410105a", 25)
    assert (len(ids), ids[:2], ids[-2:]) == (11, ["189b2945", "87815ff8"], ["07720fe8", "9410105a"])
    rows = build_tree_rows(log)
    assert [row.id for row in rows if row.parent_id == "7125c82b"] == ["de71005f", "05a9e2d7"]
    assert sum(not row.in_active_branch for row in rows) == 4


def test_travis234_shell_commands_are_in_context_unless_excluded():
    log = read_session_log(get_fixture_path("travis/session-shell-params.jsonl"))
    assert (len(log.entries), log.leaf_id, get_session_name(log.get_active_branch())) == (
        11,
        "30d3a54c",
        None,
    )
    retained = ["30d3a54c", "4dbc7a2e", "e6ecda31", "1dce0a8e", "34aa511e"]
    assert build_history(log.get_active_branch()).entry_ids == retained
    sent = str(to_model_messages(build_history(log.get_branch_to("34aa511e")).messages))
    assert ("echo shown" in sent, "hidden" in sent) == (True, False)


@pytest.mark.parametrize(
    ("first", "retained"), [(None, ["a", "b"]), ("", []), ("unknown", []), ("second", ["b"])]
)
def test_history_starts_at_first_kept_entry(tmp_path, first, retained):
    log = save_session(tmp_path, "a", "b")
    log.append(
        "compaction", summary="S", firstKeptEntryId=log.leaf_id if first == "second" else first
    )
    log.append("compaction", summary="", firstKeptEntryId="")
    log.append("from_the_future", anything=1)
    log.append_message(make_user_message("c"))
    assert get_history_texts(log)[1:] == [*retained, "c"]


def test_snake_case_nulls_and_surrogates_are_accepted(tmp_path):
    log = save_session(tmp_path, "a")
    call = {"type": "toolCall", "id": "c", "name": "t", "arguments": {"a_b": None}}
    message = {
        "role": "assistant",
        "content": [{"type": "text", "text": "x\ud800"}, call],
        "stop_reason": "length",
        "usage": {"cache_read": 7, "cost": None},
        "diagnostics": float("nan"),
    }
    with log.path.open("a") as file:
        print(json.dumps({"type": "message", "id": "z", "message": message}), file=file)
    reply = parse_entry_message(read_session_log(log.path).entries["z"])
    assert (reply.stop_reason, reply.usage.cache_read) == ("length", 7)
    assert (reply.content[0].text, reply.calls[0].arguments) == ("x?", {"a_b": None})


@settings(max_examples=40)
@given(cut=st.integers(0, 170))
def test_complete_records_survive_truncated_tail_and_two_resumes(tmp_path_factory, cut):
    directory = tmp_path_factory.mktemp("torn")
    path = save_session(directory, "one", "twö", path=directory / "s.jsonl").path
    torn = path.read_bytes()[: -cut or None]
    path.write_bytes(torn)
    complete = ["one", "twö"] if cut <= 1 else ["one"]
    with open_session_log(path, directory) as log:
        assert get_history_texts(log) == complete
    assert path.read_bytes() == torn
    save_session(directory, "three", path=path)
    assert get_history_texts(save_session(directory, "four", path=path)) == [
        *complete,
        "three",
        "four",
    ]
    assert len(read_jsonl(path)) == len(complete) + 3
    backup = [file.read_bytes() for file in directory.glob("s.jsonl.truncated-*.partial")]
    assert backup == ([torn.rpartition(b"\n")[2]] if cut > 1 else [])


@pytest.mark.parametrize("line", [b"{broken", b"[1]", b'{"type":"x","id":[]}', b"\xff\xfe"])
def test_invalid_line_is_rejected_with_its_number(tmp_path, line):
    path = save_session(tmp_path, "a", "b").path
    lines = path.read_bytes().splitlines()
    path.write_bytes(b"\n".join([*lines[:2], line, *lines[2:], b""]))
    with pytest.raises(TravisError, match="line 3"):
        open_session_log(path, tmp_path)


def test_removing_a_line_loses_only_that_entry(tmp_path):
    path = save_session(tmp_path, "a", "b", "c").path
    header, first, _, last = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(header + first + last)
    assert get_history_texts(save_session(tmp_path, "d", path=path)) == ["a", "c", "d"]


def test_file_with_bom_and_crlf_opens(tmp_path):
    path = save_session(tmp_path, "a\u2028b").path
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert get_history_texts(save_session(tmp_path, "c", path=path)) == ["a\u2028b", "c"]


@given(st.lists(st.sampled_from(["user", "call a", "call b", "result a", "result b"])))
def test_calls_are_paired_with_results_in_corrupt_history(steps):
    history = History()
    for step in steps:
        kind, _, id = step.partition(" ")
        call, result = AssistantMessage([ToolCall(id, "t", {})]), ToolResultMessage(id, "t", [])
        history.messages.append({"call": call, "result": result}.get(kind, make_user_message("u")))
        sent = history.get_model_messages()
        assert [m.content for m in sent] == [m.content for m in to_model_messages(history.messages)]
        calls = {n + 1: m.calls[0].id for n, m in enumerate(sent) if hasattr(m, "calls")}
        assert calls == {n: m.tool_call_id for n, m in enumerate(sent) if hasattr(m, "tool_name")}


def test_session_lock_covers_every_path_to_file(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "s.jsonl")
    with (
        open_session_log(tmp_path / "s.jsonl", tmp_path),
        pytest.raises(TravisError, match="in use"),
    ):
        open_session_log(tmp_path / "link", tmp_path)
    assert get_history_texts(save_session(tmp_path, "free", path=tmp_path / "link")) == ["free"]


def test_copied_branch_keeps_ids_labels_and_context(tmp_path):
    log = save_session(tmp_path, "a")
    first = log.leaf_id
    label = log.append("label", targetId=first, label="start")
    log.append_message(CustomMessage("mail", "b", details={"n": 1}))
    log.append("compaction", summary="S", firstKeptEntryId=label["id"])
    copy = SessionLog(log.header, log.copy_branch(log.leaf_id))
    assert get_history_texts(copy) == get_history_texts(log)
    assert (collect_labels(copy.entries.values()), len(copy.leaf_id)) == ({first: "start"}, 32)


def test_sessions_are_found_by_workspace_and_id_except_empty_ones(tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    mine, other_session, _ = (
        save_session(here, "mine"),
        save_session(there, "theirs"),
        save_session(here),
    )
    (mine.path.parent / "x.jsonl.artifacts.jsonl").write_text('{"type":"artifact","id":"a"}\n')
    assert find_latest_session(here) == mine.path
    assert find_session(other_session.id[:8], here) == other_session.path
    assert [one.opening for one in list_sessions(here)] == ["mine"]
    with open_session_log(mine.path, here) as log:
        log.append("session_info", name="Named")
    assert {one.name for one in list_sessions()} == {"Named", None}
    mine.path.unlink()
    assert list_sessions(here) == []


def test_exported_page_escapes_html_and_redacts_secrets(tmp_path):
    log = save_session(tmp_path, "<script>alert(1)</script> sk-abcdefGHIJKL0123456789")
    hostile = "<img src=x onerror=y> [a](javascript:b) ![c](http://127.0.0.1/d) **bold**"
    reply = {"role": "assistant", "content": [{"type": "text", "text": hostile}]}
    log.append("message", message=reply)
    log.append("session_info", name="</title><script>")
    page = export_session(log, tmp_path).read_text()
    assert "<strong>bold</strong>" in page
    assert not [bad for bad in ("<script", "<img", 'href="java', "sk-abc") if bad in page]


def test_export_overwrites_only_exported_page(tmp_path):
    log = save_session(tmp_path, "a")
    assert export_session(log, tmp_path, "p.html") == export_session(log, tmp_path, "p.html")
    with pytest.raises(TravisError, match="exists"):
        export_session(log, tmp_path, str(log.path))
    assert get_history_texts(read_session_log(export_session(log, tmp_path, "b.jsonl"))) == ["a"]
