"""`recheck`, and the diffs of a run and since a review."""

import subprocess

import pytest

from support import commit_files, run_git, write_files
from support.finished_tasks import add_finished_task, reopen_task
from support.handoffs import CHECK_COMMAND, FIXED_SOURCE, run_travis, run_travis_json
from support.record_builders import TaskBuilder
from travis.errors import TravisError
from travis.ui.servers.orchestration_tools import Diff, OrchestrationTools
from travis.workers import api


def call_diff_tool(repo, **arguments):
    return OrchestrationTools(api.RunOptions(working_directory=repo)).get_diff(Diff(**arguments))


def test_recheck_judges_the_users_commits_without_a_model(store, orchestrator, repo):
    task = add_finished_task(
        store, repo, "calc", {"notes": "worker\n"}, checks=[CHECK_COMMAND], status="rejected"
    )
    orchestrator.accept_task(task.task_id)
    orchestrator.wait_for_run(task.run_id)
    assert orchestrator.get_diff_since_review(task.task_id) is None
    write_files(task.worktree, {"calc.py": "still wrong\n"})
    with pytest.raises(TravisError, match="has uncommitted changes"):
        orchestrator.recheck_task(task.task_id)
    commit_files(task.worktree, {})
    rejected_task = orchestrator.recheck_task(task.task_id)
    assert (rejected_task.verdict, rejected_task.is_accepted) == ("rejected", False)

    new_base = commit_files(repo, {"teammate": "1\n"})
    run_git(task.worktree, "rebase", "--quiet", "main")
    commit = commit_files(task.worktree, {"calc.py": FIXED_SOURCE})
    result = run_travis_json(repo, "recheck")
    assert (result["verdict"], result["base"], result["commit"]) == ("verified", new_base, commit)
    patch = run_travis(repo, "diff", "--since-review").stdout
    assert [line for line in patch.split("\n") if line.startswith(("diff", "-s"))] == [
        "diff --git a/calc.py b/calc.py",
        "-still wrong",
    ]
    assert call_diff_tool(repo, id=task.task_id, since_review=True)["diff"] == patch
    assert api.audit_run(store, task.run_id).problems == []
    assert orchestrator.land_tasks(orchestrator.get_task(task.task_id)).commit == commit


def test_recheck_records_nothing_for_an_unfinished_task(store, orchestrator, repo):
    with pytest.raises(TravisError, match="no verdict yet"):
        orchestrator.recheck_task(TaskBuilder(store, "working").work().id)
    task = add_finished_task(store, repo, "calc", {"a": ""}, checks=["false"])
    record = orchestrator.get_task(task.task_id)
    with pytest.raises(TravisError, match="Nothing was recorded"):
        orchestrator.recheck_task(task.task_id, lambda _: reopen_task(store, record))


def test_diff_of_a_run_is_one_patch(store, orchestrator, repo):
    commit_files(repo, {"text": "1\n\n2\n"})
    first = add_finished_task(store, repo, "a", {"text": "a\n\n2\n"})
    add_finished_task(store, repo, "b", {"text": "1\n\nb\n"}, run=first.run_id)
    add_finished_task(store, repo, "c", {"text": "c\n\n2\n"}, run=first.run_id, after=[first])
    run = orchestrator.get_run(first.run_id)
    assert b"1 file changed, 2 insertions" in orchestrator.get_combined_diff(run, stat=True)
    patch = call_diff_tool(repo, id=run.id)["diff"]
    subprocess.run(["git", "apply"], cwd=repo, input=patch.encode())
    assert (repo / "text").read_text() == "c\n\nb\n"
    add_finished_task(store, repo, "d", {"text": "1\n\nd\n"}, run=first.run_id)
    completed_process = run_travis(repo, "diff")
    assert "conflicts with another task in text" in completed_process.stderr
    assert completed_process.stdout.count("diff --git") == 4
    assert "conflicts with another task" in call_diff_tool(repo, id=run.id)["warnings"][0]
