"""Validation of arguments and request bodies, idempotency keys and pagination."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import (
    run_cli,
    write_files,
)
from support.handoffs import (
    make_calc_project,
)
from support.protocol import (
    TASK_BODY,
    ProtocolSession,
    call_protocol,
    expect_protocol_error,
)
from travis.errors import TravisError
from travis.workers.protocol import requests
from travis.workers.protocol.router import COMMANDS


@pytest.fixture
def repo(tmp_path):
    return make_calc_project(tmp_path)


def test_idempotency_key_is_scoped_to_its_body_and_project(tmp_path, monkeypatch):
    ids = set()
    for name in "ab":
        monkeypatch.chdir(make_calc_project(tmp_path / name))
        ids |= {
            call_protocol("run-create", {"objective": "x"}, "k")["run"]["runId"] for _ in range(2)
        }
    assert len(ids) == 2
    assert (
        expect_protocol_error("run-create", {"objective": "y"}, "k").code == "idempotency_conflict"
    )


def test_lists_are_paginated():
    run_ids = [call_protocol("run-create", {"objective": "x"})["run"]["runId"] for _ in range(5)]
    first = call_protocol("run-list", limit=3)
    second = call_protocol("run-list", limit=3, after=first["nextAfter"])
    assert ([r["runId"] for r in first["runs"] + second["runs"]], "nextAfter" in second) == (
        run_ids,
        False,
    )


@pytest.mark.parametrize(
    ("change", "code", "field_name"),
    [
        ({"maxRounds": 13}, "invalid_request", "maxRounds"),
        ({"objective": " "}, "invalid_request", "objective"),
        ({"colour": 1}, "invalid_request", "colour"),
        ({"ownership": {}}, "invalid_request", "ownedPaths"),
        ({"ownership": {"ownedPaths": ["../x"]}}, "invalid_request", "../x"),
        ({"ownership": {"ownedPaths": ["a/b"], "forbiddenPaths": ["a"]}}, "invalid_request", "a/b"),
        ({"ownership": {"ownedPaths": [], "Api-Key": 1}}, "secret_like_input", "ownership"),
        (
            {"acceptanceCriteria": ["use sk-abcdefghijklmnop"]},
            "secret_like_input",
            "acceptanceCriteria[0]",
        ),
        ({"dependencies": ["task_0"]}, "invalid_request", "task_0"),
    ],
)
def test_validation_error_names_the_field(change, code, field_name):
    run = call_protocol("run-create", {"objective": "x"})["run"]["runId"]
    error = expect_protocol_error("task-create", TASK_BODY | change, run=run)
    assert (error.code, field_name in error.message) == (code, True)


def test_forbidden_directory_inside_an_owned_one_is_accepted():
    run = call_protocol("run-create", {"objective": "Set npm_config_registry."})["run"]["runId"]
    ownership = {"ownedPaths": ["src"], "forbiddenPaths": ["src/gen"], "note": "kept"}
    assert (
        call_protocol("task-create", TASK_BODY | {"ownership": ownership}, run=run)["task"][
            "ownership"
        ]
        == ownership
    )


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"base": "nope"}, "invalid_base"),
        ({"branch": "main"}, "workspace_conflict"),
        ({"branch": "a..b"}, "invalid_workspace"),
        ({"branch": None}, "invalid_request"),
        ({"repository": "/"}, "not_repository"),
        ({"dotenvPath": "/"}, "invalid_request"),
        ({}, "trust_required"),
    ],
)
def test_rejected_worker_start_leaves_no_record(repo, change, code):
    write_files(repo, {} if change else {".mcp.json": "{}"})
    body = {"workspaceMode": "worktree", "worktreeName": "w", "branch": "w", "base": "main"}
    with pytest.raises(TravisError) as error_info:
        ProtocolSession(repo, worker=body | change)
    assert (error_info.value.code, call_protocol("worker-list")["workers"]) == (code, [])


@pytest.mark.parametrize(
    ("argv", "content", "mode", "code"),
    [
        ("fly", None, 0, "invalid_arguments"),
        ("run-show", None, 0, "invalid_arguments"),
        ("run-list --limit 51", None, 0, "invalid_arguments"),
        ("run-show --run-id task_0", None, 0, "invalid_id"),
        (f"run-show --run-id run_{'0' * 24}", None, 0, "not_found"),
        ("run-create", None, 0, "request_file_missing"),
        ("run-create", b"{}", 0o644, "unsafe_request_file"),
        ("run-create", b" " * 300_000, 0o600, "request_too_large"),
        ("run-create", b'{"a": 1, "a": 1}', 0o600, "invalid_json"),
        ("run-create", b"[" * 100_000, 0o600, "invalid_json"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_error_is_one_json_line_on_stderr(tmp_path, argv, content, mode, code):
    if content:
        (write_files(tmp_path, {"r": content}) / "r").chmod(mode)
    argv = argv.split()
    if argv == ["run-create"]:
        argv += ["--request-file", "r", "--idempotency-key", "k"]
    completed = run_cli("travis234", "orchestrate", *argv, cwd=tmp_path)
    envelope = json.loads(completed.stderr)
    assert (
        completed.returncode,
        completed.stdout,
        envelope["command"],
        envelope["error"]["code"],
    ) == (
        2,
        "",
        argv[0],
        code,
    )


_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters(exclude_categories=())),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from([*TASK_BODY, "ownedPaths"]), inner)
    ),
    max_leaves=8,
)


@given(st.binary(max_size=30) | _JSON.map(lambda value: json.dumps(value).encode()))
def test_any_body_is_parsed_or_rejected_with_an_error_code(data):
    try:
        assert requests.convert_body(
            requests.parse_request(data), requests.TaskBody
        ).objective.strip()
    except TravisError as error:
        assert error.code in ("invalid_json", "invalid_request")


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"guide"}))
def test_command_has_an_importable_handler(name):
    assert COMMANDS[name].get_handler().__name__.startswith("handle_")
