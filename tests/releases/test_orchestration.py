"""The tasks, signatures and worktrees that a release stored remain usable."""

import fcntl
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from releases.harness import assert_subset, make_tool_call

# Prose may be reworded, and a worktree may be moved if it keeps its content.
UNSTABLE_KEYS = ("reason", "problem", "worktree")
REPORT_CALL = make_tool_call("report", summary="RESUMED-SUMMARY")


@pytest.fixture(autouse=True)
def serialize_tests(installation):
    """Travis finds processes by worker and run id, and all copies of the data share those ids."""
    with open(f"/tmp/travis-release-tests-{os.getuid()}.lock", "w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield
        installation.kill_processes()


@pytest.fixture
def tasks(manifest):
    return manifest["tasks"]


def list_tasks(installation):
    runs = installation.run_travis_json("status", "--all")["runs"]
    return {task["name"]: task for run in runs for task in run["tasks"]}


def list_branches(installation, repository=None):
    output = installation.run_git("branch", "--format=%(refname:short)", cwd=repository)
    return set(output.split())


def assert_resumed(installation, original, resumed, model, name):
    """Assert that task `name` was verified in its original session, with its earlier work."""
    assert (resumed["taskId"], resumed["verdict"]) == (original["taskId"], "verified")
    assert (resumed["sessionId"], resumed["branch"]) == (original["sessionId"], original["branch"])
    assert resumed["summary"] == "RESUMED-SUMMARY"
    messages = model.requests[0]["messages"]
    assert any(f"{name}.txt" in str(message.get("tool_calls")) for message in messages)
    assert installation.run_git("show", f"{resumed['commit']}:{name}.txt") == "correct"
    assert installation.run_travis_json("audit", original["runId"])["ok"]


def test_status_reports_the_stored_tasks(installation, manifest, tasks):
    actual_tasks = list_tasks(installation)
    assert_subset(tasks, actual_tasks, UNSTABLE_KEYS)
    for name in tasks:
        content = Path(actual_tasks[name]["worktree"], f"{name}.txt").read_text()
        assert content == ("wrong\n" if name == "rejected" else "correct\n")
    assert_subset(manifest["interrupted_task"], actual_tasks["interrupted"], UNSTABLE_KEYS)
    assert (actual_tasks["interrupted"]["state"], actual_tasks["interrupted"]["verdict"]) == (
        "lost",
        None,
    )
    table = installation.run_travis("status")
    for name in ("verified", "rejected", "first", "second", "task-budget", "interrupted"):
        assert actual_tasks[name]["taskId"].removeprefix("task_")[:8] in table


def test_logs_return_the_stored_lines(installation, manifest, tasks):
    task_id = tasks["verified"]["taskId"]
    assert_subset(manifest["logs"], installation.run_travis_json("logs", task_id))
    assert "SUMMARY-verified" in installation.run_travis("logs", task_id)


def test_diff_shows_committed_and_uncommitted_changes(installation, manifest, tasks):
    stored_tasks = tasks | {"interrupted": manifest["interrupted_task"]}
    for name in ("verified", "uncommitted", "interrupted"):
        (result,) = installation.run_travis_json("diff", stored_tasks[name]["taskId"])
        assert f"+++ b/{name}.txt\n@@ -0,0 +1 @@\n+correct\n" in result["diff"]
        assert "landed.txt" not in result["diff"]


def test_audit_accepts_the_stored_signatures(installation, manifest):
    for run_id, expected in manifest["audits"].items():
        assert expected["ok"]
        assert_subset(expected, installation.run_travis_json("audit", run_id))


def test_audit_rerun_reaches_the_stored_verdicts(installation, tasks):
    for name, rerun_count in {"second": 2, "rejected": 1, "uncommitted": 1}.items():
        audit = installation.run_travis_json("audit", tasks[name]["runId"], "--rerun")
        assert (audit["ok"], audit["reruns"]) == (True, rerun_count)


def test_audit_rejects_a_modified_verdict(installation, tasks):
    store_path = installation.agent_directory / "orchestration/travis.sqlite3"
    with closing(sqlite3.connect(store_path)) as store, store:
        store.execute("UPDATE verdicts SET findings = json_set(findings, '$.diffstat', 'modified')")
    audit = installation.run_travis_json("audit", tasks["verified"]["runId"], exit_code=1)
    assert (audit["ok"], len(audit["problems"])) == (False, 1)


def test_land_merges_accepted_tasks_and_clean_removes_only_those(installation, tasks):
    original_branches = list_branches(installation)
    for target, names in [
        (tasks["verified"]["taskId"], ["verified"]),
        (tasks["second"]["runId"], ["first", "second"]),
    ]:
        result = installation.run_travis_json("land", target)
        assert (result["landed"], len(result["tasks"])) == (True, len(names))
        assert result["commit"] == installation.run_git("rev-parse", "main")
        for name in names:
            assert (installation.project / f"{name}.txt").read_text() == "correct\n"
            installation.run_git("merge-base", "--is-ancestor", tasks[name]["commit"], "main")

    results = installation.run_travis_json("clean")
    landed_tasks = [tasks[name] for name in ("landed", "verified", "first", "second")]
    removed_ids = {result["taskId"] for result in results if result["removed"]}
    assert removed_ids == {task["taskId"] for task in landed_tasks}
    assert list_branches(installation) == original_branches - {t["branch"] for t in landed_tasks}
    for task in landed_tasks:
        assert not Path(task["worktree"]).exists()
        assert Path(task["worktree"]).name not in installation.run_git("worktree", "list")
    actual_tasks = list_tasks(installation)
    for name in ("rejected", "uncommitted", "task-budget", "run-budget", "interrupted"):
        assert Path(actual_tasks[name]["worktree"], f"{name}.txt").is_file()
    installation.run_git("fsck", "--strict")


def test_clean_removes_a_worktree_inside_the_repository_once_it_is_unmodified(installation, tasks):
    task, repository = tasks["nested"], installation.root / "nested"
    assert installation.run_travis_json("land", task["taskId"], cwd=repository)["landed"]
    assert (repository / "nested.txt").read_text() == "correct\n"
    worktree = Path(installation.run_travis_json("status", task["taskId"])["worktree"])
    (worktree / "unsaved.txt").write_text("unsaved\n")
    (result,) = installation.run_travis_json("clean", cwd=repository)
    assert not result["removed"]
    (worktree / "unsaved.txt").unlink()
    (result,) = installation.run_travis_json("clean", cwd=repository)
    assert result["removed"]
    assert not worktree.exists()
    assert list_branches(installation, repository) == {"main"}


def test_rejected_task_cannot_land_and_can_be_discarded(installation, tasks):
    task, original_head = tasks["rejected"], installation.run_git("rev-parse", "main")
    installation.run_travis("land", task["taskId"], exit_code=2)
    assert installation.run_git("rev-parse", "main") == original_head
    (result,) = installation.run_travis_json("clean", task["taskId"], "--discard")
    assert result["removed"]
    assert not Path(task["worktree"]).exists()
    assert task["branch"] not in list_branches(installation)


def test_resume_retries_a_rejected_task_whose_commit_then_lands(installation, tasks):
    task = tasks["rejected"]
    write_call = make_tool_call("write", path="rejected.txt", content="correct\n")
    with installation.serve_model(write_call, REPORT_CALL) as model:
        resumed = installation.run_travis_json("resume", task["taskId"])
    assert_resumed(installation, task, resumed, model, "rejected")
    assert installation.run_travis_json("land", task["taskId"])["landed"]
    assert (installation.project / "rejected.txt").read_text() == "correct\n"


@pytest.mark.parametrize(("name", "id_key"), [("task-budget", "taskId"), ("run-budget", "runId")])
def test_resume_requires_a_higher_token_limit(installation, tasks, name, id_key):
    """The stored usage is below the limit, so only the signed verdict shows why the task ended."""
    task = tasks[name]
    with installation.serve_model(REPORT_CALL) as model:
        installation.run_travis("resume", task[id_key], exit_code=2)
        assert model.requests == []
        installation.run_travis("resume", task[id_key], "--token-limit", 200_000)
    resumed = installation.run_travis_json("status", task["taskId"])
    assert_resumed(installation, task, resumed, model, name)
    assert resumed["promptCount"] == task["promptCount"] + 1
    assert resumed["usage"]["tokens"] > task["usage"]["tokens"]


def test_resume_finishes_an_interrupted_task_without_repeating_its_call(installation, manifest):
    with installation.serve_model(REPORT_CALL) as model:
        (run,) = installation.run_travis_json("resume")["runs"]
    (resumed,) = run["tasks"]
    assert_resumed(installation, manifest["interrupted_task"], resumed, model, "interrupted")
    assert installation.run_git("show", f"{resumed['commit']}:side-effect.txt") == "once"
    messages = model.requests[0]["messages"]
    call_ids = [call["id"] for message in messages for call in message.get("tool_calls", [])]
    assert len(call_ids) == 2
    assert [m["tool_call_id"] for m in messages if m["role"] == "tool"] == call_ids
    assert sum("PROMPT-interrupted" in str(m["content"]) for m in messages[1:]) == 1
