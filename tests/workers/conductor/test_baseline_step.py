import json

import pytest

from support import commit_files, wait_until
from support.handoffs import (
    CHECK_COMMAND,
    FIX_CALL,
    REPORT_CALL,
    get_only_task_view,
    make_blocking_call,
    make_calc_project,
    run_travis,
    run_travis_json,
    start_test_run,
    wait_for_task_views,
)
from travis.mailbox.records import CheckResult
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order
from travis.workers.conductor.baseline_step import find_missing_program
from travis.workers.tasks.activity_log import get_activity_path


@pytest.mark.parametrize(
    ("exit_code", "output", "expected"),
    [
        (127, "> eslint .\nsh: 1: eslint: not found\n", "eslint"),
        (127, "bash: line 1: jest: command not found\n", "jest"),
        (127, "/usr/bin/env: 'deno': No such file or directory\n", "deno"),
        (1, "/usr/bin/python3: No module named pytest\n", "pytest"),
        (127, "bash: line 1: shelf: command not found\n", None),
        (127, "bash: line 1: ./check.sh: No such file or directory\n", None),
        (127, "sh: 1: ./check.sh: not found\n", None),
        (1, "/usr/bin/python3: No module named cli\n", None),
        (1, "AssertionError: user: not found\n", None),
    ],
)
def test_missing_program_is_found_unless_the_task_may_create_it(exit_code, output, expected):
    result = CheckResult(command="x", passed=False, exit_code=exit_code, seconds=0, output=output)
    assert find_missing_program(result, ["Add a `shelf` command."]) == expected


def test_user_and_worker_learn_what_fails_on_the_base_during_the_turn(model, tmp_path):
    repo, release_file = make_calc_project(tmp_path), tmp_path / "signals" / "release"
    release_file.parent.mkdir()
    model.script = reply_in_order(make_blocking_call(release_file), FIX_CALL, REPORT_CALL)
    store, run = start_test_run(repo)
    wait_until(lambda: get_only_task_view(store, run).base_failures)
    log_path = get_activity_path(store, get_only_task_view(store, run).task_id)
    wait_until(lambda: "already fail on the base" in log_path.read_text())
    assert f"On base    `{CHECK_COMMAND}` exited 1" in run_travis(repo, "status", "calc").stdout
    assert "Already fails on the base" in log_path.read_text()
    release_file.touch()
    (view,) = wait_for_task_views(store, run)
    assert (view.verdict, view.prompt_count, len(model.requests)) == ("verified", 1, 3)
    assert json.dumps(model.requests[-1]).count("already fail on the base") == 1


def test_check_that_cannot_start_stops_the_worker(model, tmp_path):
    repo = make_calc_project(tmp_path)
    commit_files(repo, {"check.sh": "absent-linter .\n"})
    model.script = MockToolCall("bash", command="sleep 600")
    result = run_travis_json(repo, "handoff", "Fix add", "--check", "sh check.sh", status=1)
    assert (result["verdict"], result["promptCount"]) == ("failed", 1)
    assert "absent-linter is not installed" in result["reason"]
