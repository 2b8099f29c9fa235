"""Candidate sets, the built-in agent, external agents, and races."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import write_files
from support.batches import (
    FIX_SCRIPT,
    load_batch_results,
    make_multi_task_package,
    make_shell_candidate,
    run_test_batch,
)
from support.evals import EPISODE_OPTIONS, get_refusal_code
from travis.errors import TravisError
from travis.traaviis.batches.spec import (
    AgentSpec,
    BatchSpec,
    Candidate,
    read_candidates,
    validate_batch_spec,
)
from travis.traaviis.storage.archives import read_archive_members
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order

VERSION = {"candidate_set_version": "traaviis.candidate-set.v1"}
VALID_CANDIDATE = {"candidate_key": "a", "argv": ["x"]}
SECRET = "sk-test-0123456789abcdefABCDEF"


def load_candidates(path):
    validate_batch_spec(BatchSpec(packages=["p"], candidates=read_candidates(path)))


@pytest.mark.parametrize(
    ("document", "code"),
    [
        (None, "CANDIDATE_SET_UNREADABLE"),
        ("{", "CANDIDATE_SET_MALFORMED"),
        ("[]", "CANDIDATE_SET_MALFORMED"),
        ("[" * 100_000, "CANDIDATE_SET_MALFORMED"),
        (json.dumps({"candidates": [VALID_CANDIDATE]}), "CANDIDATE_SET_VERSION"),
        (
            json.dumps({**VERSION, "candidates": [VALID_CANDIDATE], "more": 1}),
            "CANDIDATE_SET_MALFORMED",
        ),
        ([], "CANDIDATE_SET_EMPTY"),
        ([{**VALID_CANDIDATE, "cmd": 1}], "CANDIDATE_SET_MALFORMED"),
        ([{**VALID_CANDIDATE, "candidate_key": "a--b"}], "CANDIDATE_KEY_INVALID"),
        ([{**VALID_CANDIDATE, "candidate_key": "../a"}], "CANDIDATE_KEY_INVALID"),
        ([{"argv": ["x"]}], "CANDIDATE_KEY_INVALID"),
        ([VALID_CANDIDATE, {**VALID_CANDIDATE, "candidate_key": "A"}], "CANDIDATE_KEY_DUPLICATE"),
        ([{**VALID_CANDIDATE, "argv": []}], "CANDIDATE_ARGV_INVALID"),
        ([{**VALID_CANDIDATE, "argv": "x y"}], "CANDIDATE_ARGV_INVALID"),
        ([{**VALID_CANDIDATE, "argv": ["x", 1]}], "CANDIDATE_ARGV_INVALID"),
        ([{**VALID_CANDIDATE, "argv": ["x\0"]}], "CANDIDATE_ARGV_INVALID"),
        ([{**VALID_CANDIDATE, "model": "m"}], "CANDIDATE_ARGV_INVALID"),
        ([{**VALID_CANDIDATE, "race": [{"model": "m"}]}], "CANDIDATE_SET_MALFORMED"),
        ([{"candidate_key": "a", "race": [{"race": []}]}], "CANDIDATE_SET_MALFORMED"),
        (
            [VALID_CANDIDATE, {"candidate_key": "b", "race": [{"model": "m"}, {"argv": ["x"]}]}],
            None,
        ),
        ("\ufeff" + json.dumps({**VERSION, "candidates": [VALID_CANDIDATE]}), None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_candidate_set_has_specific_code(document, code, tmp_path):
    if isinstance(document, list):
        document = json.dumps({**VERSION, "candidates": document})
    if document is not None:
        (tmp_path / "c.json").write_text(document)
    assert get_refusal_code(load_candidates, tmp_path / "c.json") == code


_KEYS = st.sampled_from(["candidate_key", "argv", "race", "model", "agent", "env", "base_url"])
_VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=5,
)


@given(st.lists(st.dictionaries(_KEYS, _VALUES, max_size=3), max_size=2))
def test_arbitrary_candidate_set_is_parsed_or_rejected(tmp_path, candidates):
    (tmp_path / "c.json").write_text(json.dumps({**VERSION, "candidates": candidates}))
    assert (get_refusal_code(load_candidates, tmp_path / "c.json") or "CANDIDATE").startswith(
        "CANDIDATE"
    )


def test_inline_secret_variable_is_rejected_with_scheduler():
    batch_spec = BatchSpec(
        packages=["p"],
        candidates=[make_shell_candidate("a", "", env=(f"MY_KEY={SECRET}",))],
        scheduler="s",
    )
    with pytest.raises(TravisError, match="Export MY_KEY"):
        validate_batch_spec(batch_spec)


@pytest.mark.parametrize(
    "fields",
    [{"argv": ("a", "--api-key", "0123456789ab")}, {"argv": ("a",), "env": ("DB=x://me:pw@db",)}],
)
def test_secret_in_argv_or_url_is_rejected_with_scheduler(fields):
    candidate = Candidate(candidate_key="a", **fields)
    with pytest.raises(TravisError, match=r"With --scheduler.* must not contain a secret"):
        validate_batch_spec(BatchSpec(packages=["p"], candidates=[candidate], scheduler="s"))


def test_builtin_agent_receives_only_its_model_and_key(model, home, tmp_path, monkeypatch):
    model_entry = {"id": "m", "cost": {"input": 1000, "output": 1000}}
    provider = {
        "api": "openai-completions",
        "baseUrl": model.url,
        "apiKey": "$LAB",
        "models": [model_entry],
    }
    providers = {"lab": provider, "other": {**provider, "apiKey": "other-" + SECRET}}
    write_files(home, {".travis234/agent/models.json": json.dumps({"providers": providers})})
    for name in ("BASE_URL", "MODEL"):
        monkeypatch.delenv(f"TRAVIS234_WORKER_LLM_{name}")
    monkeypatch.setenv("LAB", SECRET)
    keys = []

    def handle_request(exchange):
        keys.append(exchange.headers["authorization"])
        return reply_in_order(
            MockToolCall("bash", command=f"! grep -rq sk-test ~ && {FIX_SCRIPT}"), f"Done {SECRET}"
        )

    model.script = handle_request
    agent = Candidate(candidate_key="ours", model="lab/m")
    run_test_batch(
        make_multi_task_package(tmp_path / "e", 1),
        tmp_path / "out",
        agent,
        sandbox=EPISODE_OPTIONS.sandbox,
    )
    (result,) = load_batch_results(tmp_path / "out")
    assert result.solved, result
    assert keys == [f"Bearer {SECRET}"] * 2
    assert result.spend.cost_known and result.spend.usd == pytest.approx(result.spend.tokens / 1000)
    (archive,) = (tmp_path / "out/episodes").iterdir()
    (agent_stdout,) = read_archive_members(archive, ["evidence/process/stdout.bin"]).values()
    assert b"Done" in agent_stdout and SECRET.encode() not in agent_stdout


def test_model_without_key_is_rejected_before_any_episode(tmp_path):
    agents = (
        make_shell_candidate("a", f"touch {tmp_path}/ran"),
        Candidate(candidate_key="b", model="openai/x"),
    )
    with pytest.raises(TravisError, match="OPENAI_API_KEY"):
        run_test_batch(make_multi_task_package(tmp_path / "e", 1), tmp_path / "out", *agents)
    assert not (tmp_path / "ran").exists()


def test_external_agent_receives_its_key_and_reports_cost(tmp_path, monkeypatch):
    result_event = {
        "type": "result",
        "total_cost_usd": 0.5,
        "modelUsage": {"m": {"inputTokens": 7}},
    }
    check_keys = '[ "$ANTHROPIC_API_KEY,$OPENAI_API_KEY" = a, ]'
    script = f"{check_keys} && {FIX_SCRIPT}; echo '{json.dumps(result_event)}'"
    write_files(tmp_path, {"bin/claude": f"#!/bin/sh\n{script}\n"})
    (tmp_path / "bin/claude").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin", prepend=":")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "a")
    monkeypatch.setenv("OPENAI_API_KEY", "o")
    run_test_batch(
        make_multi_task_package(tmp_path / "e", 1),
        tmp_path / "out",
        Candidate(candidate_key="c", agent="claude"),
    )
    (result,) = load_batch_results(tmp_path / "out")
    assert (result.solved, result.spend.usd, result.spend.tokens) == (True, 0.5, 7)


def run_race(tmp_path, *scripts):
    """Race `scripts`. The visible test accepts any number starting with 1, the hidden one 10."""
    package = make_multi_task_package(
        tmp_path / "e",
        1,
        files={"check.sh": "grep -q '^1.' limit.cfg\n"},
        command="sh check.sh",
        hidden={"check.sh": "grep -qx 10 limit.cfg\n"},
    )
    candidate = Candidate(
        candidate_key="t", race=tuple(AgentSpec(argv=("sh", "-c", s)) for s in scripts)
    )
    run_test_batch(package, tmp_path / "out", candidate, retries=0)
    return load_batch_results(tmp_path / "out")[0]


def test_race_selects_first_passing_agent_and_charges_all(tmp_path):
    usage_script = """echo '{"type": "usage", "usd": 1}'; touch %s/$$.paid""" % tmp_path  # noqa: UP031
    wait_script = f"until [ $(ls {tmp_path}/*.paid | wc -l) = 3 ]; do sleep .02; done"
    scripts = ("echo 5 > limit.cfg", "sleep 200", f"{wait_script}; {FIX_SCRIPT}")
    result = run_race(tmp_path, *(f"{usage_script}; {script}" for script in scripts))
    assert (result.solved, result.winner[:2], result.spend.usd) == (True, "3:", 3)


def test_race_winner_is_not_selected_by_hidden_tests(tmp_path):
    result = run_race(tmp_path, f"sleep 200; {FIX_SCRIPT}", "echo 11 > limit.cfg")
    assert (result.status, result.reward, result.winner[:2]) == ("ok", 0, "2:")


def test_race_without_winner_reports_provider_error(tmp_path):
    assert run_race(tmp_path, "echo 5 > limit.cfg", "exit 75").blame == "provider"
