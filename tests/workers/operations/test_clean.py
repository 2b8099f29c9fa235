"""`clean`, its agreement with `status` about what has landed, and the retention of old runs."""

import os
from pathlib import Path

import pytest

from support import commit_files, make_repo, run_git, save_settings, write_files
from support.finished_tasks import add_finished_task
from support.handoffs import run_travis, run_travis_json
from support.record_builders import TaskBuilder, add_run
from travis.errors import TravisError
from travis.mailbox.records import Run, Task, Worker
from travis.workers import api
from travis.workers.tasks.activity_log import get_activity_path

SOURCE = "".join(f"line {number}\n" for number in range(12))
OLD_TIMESTAMP = "2020-01-01T00:00:00.000Z"


@pytest.fixture
def task(store, repo):
    commit_files(repo, {"text": SOURCE})
    edits = [{"text": SOURCE.replace("line 5", "five")}, {"logo": b"\0\1"}]
    return add_finished_task(store, repo, "calc", *edits)


def land_task(store, view, **options):
    target = store.get(Task, view.task_id)
    assert api.land_tasks(store, target, options=api.LandOptions(**options)).landed


SQUASH = "git merge -q --squash $task; git commit -qm Squash"
EDIT = "perl -pi -e 's/{}/{}/' text; git commit -qam Edit"
PUSH = "git update-ref refs/remotes/origin/{} {}"


@pytest.mark.parametrize(
    ("script", "is_landed"),
    [
        ("git merge -q $task", True),
        (f"{EDIT.format('line 3', 'near')}; {SQUASH}; {EDIT.format('five', 'later')}", True),
        (f"{EDIT.format('line 0', 'a')}; git cherry-pick $task~ $task", True),
        ("git merge -q --squash $task; echo 1 >> text; git commit -qam 'With more'", True),
        (f"{SQUASH}; git branch up; git reset -q --hard HEAD~; git branch -qu up", True),
        (f"{SQUASH}; {PUSH.format('HEAD', 'HEAD')}; git reset -q --hard HEAD~", True),
        (f"{EDIT.format('line 0', 'a')}; git cherry-pick $task~", False),
        ("git merge -q --squash $task; echo other > logo; git commit -qam Other", False),
        (f"git merge -q --squash $task; {EDIT.format('five', ' five')}", False),
        (f"{PUSH.format('$task', '$task')}; {PUSH.format('review', '$task')}", False),
    ],
    ids=[
        "merge",
        "squash",
        "rebase",
        "superset",
        "upstream",
        "default",
        "partial",
        "binary",
        "whitespace",
        "pushed",
    ],
)
def test_status_and_clean_agree(orchestrator, repo, task, script, is_landed):
    run_git(repo, "-c", f"alias.run=!set -e; task={task.branch}; {script}", "run")
    orchestrator.refresh_landed_state([orchestrator.get_run(task.run_id)])
    assert orchestrator.get_task_view(task.task_id).landed == is_landed
    (result,) = orchestrator.clean_repository(str(repo))
    assert result.reason == (None if is_landed else "it has not landed")


def test_change_that_was_reverted_before_the_task_has_not_landed(store, orchestrator, repo):
    commit_files(repo, {"a": "1"})
    run_git(repo, "revert", "--no-edit", "HEAD")
    add_finished_task(store, repo, "again", {"a": "1"})
    assert not orchestrator.clean_repository(str(repo))[0].removed


def test_same_hunk_at_another_position_has_not_landed(store, orchestrator, repo):
    template = "".join(f"def {name}():\n    connect(\n        {{}},\n    )\n\n" for name in "ab")
    commit_files(repo, {"client": template.format(5, 5)})
    task = add_finished_task(store, repo, "timeout", {"client": template.format(9, 5)})
    commit_files(repo, {"client": template.format(5, 9)})
    assert not orchestrator.clean_repository(str(repo))[0].removed
    land_task(store, task)
    assert (repo / "client").read_text() == template.format(9, 9)


def test_undone_landing_is_no_longer_landed(store, repo, task):
    land_task(store, task, squash=True)
    run_git(repo, "reset", "--quiet", "--hard", "HEAD~")
    assert not run_travis_json(repo, "status", task.task_id)["landed"]
    assert "/calc: it has not landed" in run_travis(repo, "clean").stdout


def test_clean_keeps_what_a_commit_lacks(store, orchestrator, repo, task):
    land_task(store, task, squash=True)
    for path in ("notes", ".env", "service/.env", "nested"):
        if path == "nested":
            make_repo(Path(task.worktree, path), {"file": ""})
        else:
            write_files(task.worktree, {path: "PASSWORD=only-copy"})
        (result,) = orchestrator.clean_repository(str(repo))
        assert (result.removed, Path(task.worktree, path).exists()) == (False, True)
        assert ("uncommitted changes" if path == "notes" else path) in result.reason
        run_git(task.worktree, "clean", "-qffd")
    assert [result["removed"] for result in run_travis_json(repo, "clean")] == [True]
    assert (run_git(repo, "branch"), Path(task.worktree).exists()) == ("* main", False)
    assert run_git(repo, "for-each-ref", "--contains", task.commit)  # for `audit --rerun`


def test_discard_requires_an_id_and_removes_unlanded_work(store, repo, task):
    assert run_travis(repo, "clean", "--discard").returncode == 2
    assert run_travis_json(repo, "clean", task.task_id, "--discard")[0]["removed"]
    assert run_git(repo, "branch") == "* main"
    with pytest.raises(TravisError, match="Only accepted work lands"):
        land_task(store, task)
    assert "discarded" in run_travis(repo, "status").stdout


def test_an_interrupted_clean_is_finished_by_the_next(store, orchestrator, repo, task):
    land_task(store, task)
    worktree = Path(task.worktree)
    trash_directory = worktree.rename(worktree.with_name(f".{worktree.name}.removed"))
    (trash_directory / "calc.py").unlink()
    assert orchestrator.clean_repository(str(repo))[0].removed
    assert (run_git(repo, "branch"), list(worktree.parent.iterdir())) == ("* main", [])
    assert len(run_git(repo, "worktree", "list").splitlines()) == 1


def test_only_old_runs_without_unlanded_work_are_deleted(store, orchestrator, repo, tmp_path):
    expired, recent, dirty, unlanded = (
        add_finished_task(store, repo, name, {name: ""}) for name in "abcd"
    )
    for view in (expired, recent, dirty):
        land_task(store, view, squash=True)
    write_files(dirty.worktree, {"notes": ""})
    run_git(repo, "worktree", "remove", unlanded.worktree)
    run_git(repo, "branch", "-D", unlanded.branch)
    working = TaskBuilder(store, "working", add_run(store, repository=str(repo))).work()
    orchestrator.clean_repository(str(repo))
    session_path = write_files(tmp_path / "sessions", {"log": "", "log.lock": ""}) / "log"
    os.utime(session_path, (0, 0))
    store.update(store.get(Worker, expired.worker_id), session_path=str(session_path))
    for record in (*store.find(Run), *store.find(Task)):
        if record.id != recent.task_id:
            store.update(record, updated_at=OLD_TIMESTAMP)
    status_cache = orchestrator.create_status_cache(None)
    status_cache.refresh()

    save_settings(orchestration={"retentionDays": 36_500})
    assert orchestrator.delete_expired_runs() == []
    save_settings()
    assert orchestrator.delete_expired_runs() == [expired.run_id]
    assert not (get_activity_path(store, expired.task_id).exists() or session_path.parent.exists())
    assert not list(store.directory.glob(f"workers/{expired.worker_id}*"))
    assert not run_git(repo, "for-each-ref", "--contains", expired.commit)
    assert (store.check_integrity(), api.audit_run(store, recent.run_id).problems) == ([], [])
    assert "1 old run" in run_travis(repo, "clean", "--older-than", "0").stderr
    expected_ids = {dirty.run_id, unlanded.run_id, working.run.id}
    assert {run.id for run in store.find(Run)} == expected_ids
    assert {group.run.id for group in status_cache.refresh().groups} == expected_ids
