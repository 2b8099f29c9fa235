import os
import shutil
import signal
import subprocess

import pytest

from support import BIN_DIRECTORY, commit_files, run_git, write_files
from support.finished_tasks import add_finished_task, reopen_task
from support.handoffs import (
    CHECK_COMMAND,
    FIXED_SOURCE,
    REPORT_CALL,
    run_travis,
    run_travis_json,
    start_test_run,
    wait_for_task_views,
)
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.records import Run, Task
from travis.ui.demo.mock_model_server import MockToolCall, reply_by_topic, reply_in_order
from travis.workers import api

CONFLICTING_FILES = {"calc.py": "def add(a, b):\n    return 0\n"}


@pytest.fixture
def task(store, repo):
    """A verified task that has not landed."""
    files = {"calc.py": FIXED_SOURCE, "new.txt": "theirs"}
    checks = [CHECK_COMMAND, "test ! -e poison", "test $TRAVIS234_FIRST_PORT"]
    return add_finished_task(
        store, repo, "calc", files, checks=checks, title="Fix add", body="Why."
    )


def land_task(store, view, **options):
    return api.land_tasks(store, store.get(Run, view.run_id), options=api.LandOptions(**options))


def read_checkout_state(repo):
    return (
        run_git(repo, "rev-parse", "HEAD"),
        run_git(repo, "status", "--porcelain"),
        run_git(repo, "diff"),
    )


def list_subjects(repo, *args):
    return run_git(repo, "log", "--format=%s", *args).split("\n")


def test_landing_merges_and_keeps_other_edits(store, repo, task):
    run_git(repo, "branch", "upstream", commit_files(repo, {"other": ""}))
    run_git(repo, "branch", "--quiet", "--set-upstream-to", "upstream")
    run_git(repo, "branch", "--force", "upstream", commit_files(repo, {"teammate": ""}))
    run_git(repo, "reset", "--quiet", "--hard", "HEAD^")
    write_files(repo, {"test_calc.py": "my edit"})
    completed_process = run_travis(repo, "land")
    assert "main now has 1 task" in completed_process.stdout
    assert f"calc ({api.shorten_id(task.task_id)})" in completed_process.stdout
    assert "main is 1 commit behind upstream" in completed_process.stderr
    assert (repo / "calc.py").read_text() == FIXED_SOURCE
    assert run_git(repo, "status", "--porcelain") == "M test_calc.py"
    assert run_git(repo, "rev-parse", "HEAD^2") == task.commit
    assert "main already has" in run_travis(repo, "land").stdout


def test_a_failed_landing_changes_nothing(store, repo, task):
    obstacles = [
        (commit_files, CONFLICTING_FILES, "conflicts in calc.py"),
        (commit_files, {"poison": ""}, "After the merge, `test ! -e poison` exited 1"),
        (write_files, {"calc.py": "mine"}, "overwrite your uncommitted changes to calc.py"),
        (write_files, {"new.txt": "mine"}, "overwrite your uncommitted changes to new.txt"),
    ]
    base = run_git(repo, "rev-parse", "HEAD")
    for apply_files, files, reason in obstacles:
        apply_files(repo, files)
        expected_state = read_checkout_state(repo)
        landing = land_task(store, task)
        assert not landing.landed and reason in landing.reason
        assert read_checkout_state(repo) == expected_state
        run_git(repo, "reset", "--hard", base)
    assert not store.get(Task, task.task_id).landed_at
    commit_files(task.worktree, {"fixup": ""})
    assert (
        "has changed since it was checked. Run `travis234 recheck" in land_task(store, task).reason
    )


@pytest.mark.parametrize(
    ("path", "check", "task_text", "user_text", "resolved_text"),
    [
        ("calc.py", CHECK_COMMAND, FIXED_SOURCE, CONFLICTING_FILES["calc.py"], FIXED_SOURCE),
        ("check.sh", "sh check.sh", "true # theirs\n", "true # ours\n", "true # both\n"),
    ],
    ids=["product", "test"],
)
def test_resolve_hands_a_conflict_to_a_worker_and_no_marker_enters_history(
    model, store, repo, path, check, task_text, user_text, resolved_text
):
    commit_files(repo, {"check.sh": "true\n"})
    task = add_finished_task(store, repo, "calc", {path: task_text}, checks=[check])
    user_commit = commit_files(repo, {path: user_text})
    reason = api.land_tasks(store, store.get(Task, task.task_id)).reason
    assert f"`travis234 land {api.shorten_id(task.task_id)} --resolve`" in reason
    resolve_call = MockToolCall("write", path=path, content=resolved_text)
    inspect_call = MockToolCall("bash", command="git status --short; git diff")
    script = reply_in_order(inspect_call, [resolve_call, REPORT_CALL])
    model.script = reply_by_topic({f"conflicts in {path}": script})
    assert run_travis_json(repo, "land", task.task_id, "--resolve")["landed"]
    output = next(m["content"] for m in model.requests[-1]["messages"] if m["role"] == "tool")
    assert f"UU {path}" in output and "++<<<<<<<" in output
    assert run_git(repo, "rev-parse", "HEAD^@").split() == [user_commit, task.commit]
    assert (repo / path).read_text() == resolved_text
    assert "<<<<<<<" not in run_git(repo, "log", "-p", "-m")
    results = api.Orchestrator(store).clean_repository(str(repo))
    assert [result.removed for result in results] == [True, True]


def test_work_that_started_on_another_branch_lands_without_that_branchs_commits(store, repo):
    run_git(repo, "checkout", "-qb", "wip")
    commit_files(repo, {"unfinished": ""}, "Do not merge")
    task = add_finished_task(store, repo, "calc", {"calc.py": FIXED_SOURCE}, title="Fix add")
    run_git(repo, "checkout", "-q", "main")
    assert [land_task(store, task).landed for _ in range(2)] == [True, True]
    assert list_subjects(repo) == ["Fix add", "start"]
    assert ((repo / "calc.py").read_text(), (repo / "unfinished").exists()) == (FIXED_SOURCE, False)
    assert api.clean_worktrees(store, [store.get(Run, task.run_id)])[0].removed


def test_merge_follows_attributes_but_runs_no_merge_driver(store, repo, tmp_path):
    attributes = {"docs/.gitattributes": "NEWS merge=union\n", ".gitattributes": "*.txt merge=mine"}
    commit_files(repo, attributes | {"docs/NEWS": "", "a.txt": "1\n\n\n2\n"})
    run_git(repo, "config", "merge.mine.driver", f"touch {tmp_path}/ran")
    task = add_finished_task(store, repo, "news", {"docs/NEWS": "b\n", "a.txt": "1\n\n\nb\n"})
    commit_files(repo, {"docs/NEWS": "a\n", "a.txt": "a\n\n\n2\n"})
    assert land_task(store, task).landed
    assert [(repo / path).read_text() for path in ("docs/NEWS", "a.txt")] == [
        "a\nb\n",
        "a\n\n\nb\n",
    ]
    assert not (tmp_path / "ran").exists()


def test_squash_and_message_select_the_commits(store, repo):
    first = add_finished_task(store, repo, "a", {"a": "1"}, {"a": "2"}, title="Add a", body="Why.")
    add_finished_task(store, repo, "b", {"a": "3"}, run=first.run_id, after=[first], title="Edit a")
    for options, expected_subjects, expected_parent_count in [
        ({"squash": True}, ["Edit a", "Add a", "start"], 1),
        ({"squash": True, "message": "All"}, ["All", "start"], 1),
        ({"message": "Merge all"}, ["Merge all", "b 1", "a 2", "a 1", "start"], 2),
    ]:
        run_git(repo, "reset", "--quiet", "--hard", first.base)
        landing = land_task(store, first, **options)
        assert list_subjects(repo, "--topo-order") == expected_subjects
        assert len(run_git(repo, "rev-parse", "HEAD^@").split()) == expected_parent_count
        assert (repo / "a").read_text() == "3"
        assert land_task(store, first, **options).commit == landing.commit
        if options == {"squash": True}:
            assert run_git(repo, "log", "-1", "--format=%B", "HEAD^") == "Add a\n\nWhy."


def test_only_a_follow_up_lands_after_a_squash(store, orchestrator, repo):
    task = add_finished_task(store, repo, "a", {"calc.py": "1\n"}, title="First")
    land_task(store, task, squash=True)
    commit_files(task.worktree, {"calc.py": "2\n"}, "Second")
    orchestrator.recheck_task(task.task_id)
    assert land_task(store, task).landed
    assert list_subjects(repo) == ["Second", "First", "start"]


def test_into_lands_without_touching_the_checkout(store, repo, task, tmp_path):
    for branch in ("release", "elsewhere"):
        run_git(repo, "branch", branch)
    run_git(repo, "symbolic-ref", "refs/heads/alias", "refs/heads/elsewhere")
    run_git(repo, "branch", "poisoned", commit_files(repo, {"poison": ""}))
    run_git(repo, "worktree", "add", "--quiet", str(tmp_path / "elsewhere"), "elsewhere")
    run_git(repo, "checkout", "--quiet", "--detach")
    write_files(repo, {"calc.py": "mine"})
    expected_state = read_checkout_state(repo)
    assert run_travis_json(repo, "land", "--into", "release", "--squash", "-m", "Ship")["landed"]
    assert list_subjects(repo, "release") == ["Ship", "start"]
    assert "`test ! -e poison` exited 1" in land_task(store, task, into="poisoned").reason
    assert land_task(store, task, into="elsewhere").landed
    assert read_checkout_state(tmp_path / "elsewhere") == (task.commit, "", "")
    assert read_checkout_state(repo) == expected_state
    for options, expected_code in [
        ({}, ErrorCode.DETACHED_HEAD),
        ({"into": "rel*"}, ErrorCode.INVALID_BASE),
        ({"into": "alias"}, ErrorCode.INVALID_BASE),
        ({"into": task.branch}, ErrorCode.INVALID_BASE),
        ({"into": "release", "message": " "}, ErrorCode.INVALID_REQUEST),
    ]:
        with pytest.raises(TravisError) as error_info:
            land_task(store, task, **options)
        assert error_info.value.code == expected_code


def test_into_leaves_a_branch_that_came_into_use_during_the_checks(store, repo, task):
    run_git(repo, "branch", "release")
    options = api.LandOptions(into="release")
    landing = api.land_tasks(
        store,
        store.get(Run, task.run_id),
        lambda _: run_git(repo, "checkout", "--quiet", "release"),
        options=options,
    )
    assert "moved or checked out" in landing.reason
    assert run_git(repo, "rev-parse", "release") == task.base


def test_task_that_is_sent_back_during_the_checks_does_not_land(store, repo, task):
    record = store.get(Task, task.task_id)
    landing = api.land_tasks(store, record, lambda _: reopen_task(store, record))
    assert "sent back or judged again" in landing.reason
    assert (run_git(repo, "rev-parse", "HEAD"), store.get(Task, record.id).landed_as) == (
        task.base,
        None,
    )


@pytest.mark.parametrize("is_ref_moved", [False, True])
def test_killed_landing_into_a_branch_is_not_repeated(store, repo, tmp_path, is_ref_moved):
    task = add_finished_task(store, repo, "a", {"a": ""}, title="Add a")
    run_git(repo, "branch", "release")
    last_step = '$git "$@"' if is_ref_moved else f": > '{repo}/.git/refs/heads/release.lock'"
    script = (
        f"#!/bin/sh\ngit={shutil.which('git')}\n"
        f'case "$*" in *update-ref*release*) {last_step}; kill -KILL 0;; esac\nexec $git "$@"'
    )
    (write_files(tmp_path / "bin", {"git": script}) / "git").chmod(0o755)
    argv = [BIN_DIRECTORY / "travis234", "land", "--squash", "--into", "release"]
    env = os.environ | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    assert subprocess.run(argv, cwd=repo, env=env, process_group=0).returncode == -signal.SIGKILL
    assert land_task(store, task, squash=True, into="release").landed
    assert list_subjects(repo, "release") == ["Add a", "start"]
    assert store.get(Task, task.task_id).landed_at


def test_the_next_land_finishes_one_that_was_killed(store, repo):
    commit_files(repo, {".gitattributes": "*.slow filter=slow"})
    task = add_finished_task(store, repo, "calc", {"calc.py": FIXED_SOURCE, "z.slow": "new"})
    run_git(repo, "config", "filter.slow.smudge", "kill -KILL 0")
    argv = [BIN_DIRECTORY / "travis234", "land"]
    assert subprocess.run(argv, cwd=repo, process_group=0).returncode == -signal.SIGKILL
    assert ((repo / "calc.py").read_text(), (repo / "z.slow").exists()) == (FIXED_SOURCE, False)
    run_git(repo, "config", "--unset", "filter.slow.smudge")
    assert land_task(store, task).landed
    assert read_checkout_state(repo) == (task.commit, "", "")
    assert store.get(Task, task.task_id).landed_at


def test_work_from_uncommitted_changes_lands_without_them_and_can_be_continued(model, repo):
    write_files(repo, {"calc.py": "# staged\n"})
    run_git(repo, "add", "calc.py")
    write_files(repo, {"calc.py": "# mine\n", "draft": "1\n", ".env.example": ""})
    write_files(repo, dict.fromkeys((".env", ".envrc", "web/.env.production"), "TOKEN=secret"))
    expected_state = read_checkout_state(repo)
    model.script = [
        MockToolCall("bash", command="cat calc.py draft > copy"),
        MockToolCall("report", summary="Copied.", title="Add a copy", body="It is needed."),
    ]
    store, run = start_test_run(repo, {"checks": "cat draft copy"}, include_uncommitted=True)
    (task,) = wait_for_task_views(store, run)
    assert (task.verdict, read_checkout_state(repo)) == ("verified", expected_state)
    snapshot_paths = run_git(repo, "diff", "--name-only", "HEAD", task.base).split()
    assert snapshot_paths == [".env.example", "calc.py", "draft"]
    assert "> start\n" in str(model.requests[0]["messages"][-1]["content"]).replace("\\n", "\n")
    assert "started from your uncommitted changes" in land_task(store, task).reason
    commit_files(repo, {}, "Mine")
    assert land_task(store, task).landed and api.clean_worktrees(store, [run])[0].removed
    assert run_git(repo, "log", "--format=%B") == "Add a copy\n\nIt is needed.\n\nMine\n\nstart"
    assert (repo / "copy").read_text() == "# mine\n1\n"

    no_model_env = {"TRAVIS234_WORKER_LLM_BASE_URL": ""}
    assert run_travis(repo, "reply", "More.", env=no_model_env).returncode == 2
    assert store.get(Task, task.task_id).verdict == "verified"
    model.script = [
        MockToolCall("write", path="more", content=""),
        MockToolCall("report", summary="Both.", follow_up_title="Add more"),
    ]
    api.reply_to_task(store, task.task_id, "Add more.")
    (resumed_task,) = wait_for_task_views(store, run)
    assert (resumed_task.verdict, resumed_task.landed) == ("verified", False)
    assert "the task's whole change" in str(model.requests[-1]["messages"][-1]["content"])
    assert (resumed_task.title, resumed_task.body) == ("Add a copy", "It is needed.")
    assert list_subjects(repo, "-2", resumed_task.commit) == ["Add more", "Add a copy"]
