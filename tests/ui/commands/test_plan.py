import json

import pytest

from support import run_git
from support.handoffs import FIX_CALL, make_calc_project, run_travis
from travis.errors import TravisError
from travis.ui import commands
from travis.ui.cli import subcommands
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order
from travis.workers.operations import draft_plan
from travis.workers.tasks.spec import read_plan

PLAN = '# Sums.\n[[task]]\nname = "add"\nprompt = "Fix add."\nchecks = ["touch ran"]\n'
SUBMIT_CALL = MockToolCall("submit_plan", plan=PLAN)


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.chdir(directory := make_calc_project(tmp_path))
    return directory


def run_plan_command(*args):
    return subcommands.run_subcommand("travis234", commands, ["plan", *args])


def list_tool_results(model):
    return [m["content"] for m in model.requests[-1]["messages"] if m["role"] == "tool"]


def test_planning_model_has_only_read_tools(model, repo):
    tool_calls = [
        MockToolCall("read", path="calc.py"),
        FIX_CALL,
        MockToolCall("bash", command="touch ran"),
    ]
    model.script = reply_in_order(tool_calls, SUBMIT_CALL)
    process_result = run_travis(repo, "plan", "Fix", "the sums")

    assert (process_result.returncode, process_result.stdout) == (0, PLAN)
    assert "travis234 run plan.toml" in process_result.stderr
    assert [task_spec.name for task_spec in read_plan(repo / "plan.toml")] == ["add"]
    assert run_git(repo, "status", "--porcelain") == "?? plan.toml"
    tool_names = {tool["function"]["name"] for tool in model.requests[0]["tools"]}
    assert tool_names == {"read", "grep", "find", "ls", "submit_plan"}
    assert "a - b" in list_tool_results(model)[0] and len(model.requests) == 2


def test_validation_errors_are_returned_to_the_model(model, repo, capsys):
    invalid_plans = {
        "comes after sub, which is not a task": PLAN + 'after = "sub"',
        "no agent nobody": PLAN + 'agent = "nobody"',
        "no-such-runner is not installed": PLAN.replace("touch", "no-such-runner"),
        "control character": PLAN + "# \u202e",
    }
    model.script = reply_in_order(
        *(MockToolCall("submit_plan", plan=text) for text in invalid_plans.values()), SUBMIT_CALL
    )
    assert run_plan_command("Fix it", "--json", "-o", "-") == 0
    for cause, result in zip(invalid_plans, list_tool_results(model), strict=True):
        assert cause in result
    document = json.loads(capsys.readouterr().out)
    assert (document["path"], document["plan"]) == (None, PLAN)
    assert not list(repo.glob("*.toml"))


def test_existing_file_is_replaced_only_with_force(model, repo):
    model.script = SUBMIT_CALL
    (repo / "plan.toml").write_text("mine")
    (repo / "plan-2.toml").symlink_to("elsewhere")
    for output_path, cause in {
        "plan.toml": "--force",
        "no/p.toml": "not a writable",
        ".": "a directory",
    }.items():
        with pytest.raises(TravisError, match=cause):
            run_plan_command("Fix it", "-o", output_path)
    assert not model.requests
    assert run_plan_command("Fix it") == 0
    assert [(repo / name).read_text() for name in ("plan.toml", "plan-3.toml")] == ["mine", PLAN]
    assert run_plan_command("Fix it", "--force") == 0 and (repo / "plan.toml").read_text() == PLAN


@pytest.mark.parametrize(
    ("script", "requests", "cause"),
    [
        ("Which sums?", 2, "Its reply: Which sums?"),
        (MockToolCall("submit_plan", plan="[task]"), 5, "in double brackets"),
        (MockToolCall("ls"), 8, "still reading"),
        (lambda exchange: exchange.send_body(b'{"error": "No credit"}', 402), 1, "No credit"),
    ],
)
def test_model_without_a_plan_is_stopped(model, repo, capsys, monkeypatch, script, requests, cause):
    monkeypatch.setattr(draft_plan, "MAX_REPLIES", 7)
    model.script = script
    assert run_plan_command("Fix it") == 1
    assert cause in capsys.readouterr().err and not list(repo.glob("*.toml"))
    assert len(model.requests) in (requests, requests + 1)  # one may be under way as it is stopped
