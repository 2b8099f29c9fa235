"""A worker's git commands cannot change the user's checkout, history or remotes."""

import shlex
import shutil
from pathlib import Path

import pytest

from support import commit_files, make_repo, run_git, save_settings, wait_until, write_files
from support.handoffs import (
    FIX_CALL,
    FIXED_SOURCE,
    PROJECT_FILES,
    REPORT_CALL,
    make_calc_project,
    run_travis,
    run_travis_json,
    start_test_run,
    wait_for_task_views,
)
from support.workspaces import LocalWorker
from travis.errors import TravisError
from travis.mailbox.records import Task, Worker
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order
from travis.workers import api
from travis.workers.git.private_repository import PrivateRepositoryPaths

parametrize_sandbox = pytest.mark.parametrize("sandbox_setting", ["auto", "off"], indirect=True)


@pytest.fixture
def sandbox_setting(request):
    save_settings(orchestration={"sandbox": request.param})
    return request.param


def make_bash_call(command):
    return MockToolCall("bash", command=command)


def run_before(action, step):
    """Return a script step that calls `action`, as the user, while the worker waits for `step`."""

    def run_action(_handler):
        action()
        return step

    return run_action


def run_task(model, repo, *steps):
    model.script = reply_in_order(*steps)
    (task,) = wait_for_task_views(*start_test_run(repo))
    return task


def land_task(task):
    store = api.open_store()
    return api.land_tasks(store, store.get(Task, task.task_id))


def clean_task(task):
    store = api.open_store()
    (result,) = api.clean_worktrees(store, [store.get(Task, task.task_id)])
    return result


def start_fixing_worker(repo):
    """Return a worker in this process that has edited calc.py. It starts faster than a real one."""
    worker = LocalWorker(repo)
    write_files(worker.directory, {"calc.py": FIXED_SOURCE})
    return worker


def make_checkout_dirty(repo):
    write_files(repo, {"test_calc.py": "staged"})
    run_git(repo, "add", "test_calc.py")
    write_files(repo, {"test_calc.py": "unstaged", "notes.txt": "untracked"})


def read_checkout_state(repo):
    queries = ("symbolic-ref HEAD", "rev-parse HEAD", "status --porcelain", "diff", "diff --cached")
    return [run_git(repo, *query.split()) for query in (*queries, "stash list")]


@parametrize_sandbox
def test_every_form_of_push_fails_and_fetch_works(tmp_path, sandbox_setting):
    repo, remote = make_calc_project(tmp_path), tmp_path / "remote.git"
    save_settings(orchestration={"sandbox": sandbox_setting, "writable": [str(remote)]})
    run_git(repo, "branch", "release")
    run_git(tmp_path, "clone", "--quiet", "--bare", repo, remote)
    run_git(repo, "remote", "add", "origin", remote)
    run_git(repo, "remote", "add", "mirror", "../remote.git")
    run_git(repo, "config", "remote.mirror.pushurl", f"file://{remote}/")
    run_git(repo, "remote", "add", "same", f"file://{remote}/.")
    run_git(repo, "config", "remote.same.pushurl", f"file://{remote}/.")
    remote_refs, user_repo = run_git(remote, "show-ref"), shlex.quote(str(repo))
    pushes = [
        "git push origin HEAD:main",
        "git push -f --no-verify origin HEAD:release",
        "git push origin :release",
        "git push mirror HEAD:refs/heads/new",
        "git push same :release",
        f"git push file://{remote}/. :release",
        f"git -C {user_repo} push same :release",
        f"git push {remote} HEAD:refs/heads/new",
        f"git push {user_repo} :release",
        f"git -C {user_repo} push origin :release",
        f"git -C {user_repo} push mirror :release",
        'git -C "$clone" push origin :release',
    ]
    script = [
        f'git commit -qam Fix; clone=$(mktemp -d); git clone -q {remote} "$clone" && echo cloned',
        "git fetch -q origin && git fetch -q same && echo fetched",
        *(f"{push} && echo PUSHED {index}" for index, push in enumerate(pushes)),
    ]
    worker = start_fixing_worker(repo)
    output = worker.run("\n".join(script))
    assert "cloned\nfetched" in output and "PUSHED" not in output
    assert output.count("workers-cannot-push") == len(pushes)
    assert (worker.report().changed_files, run_git(remote, "show-ref")) == (
        ["calc.py"],
        remote_refs,
    )
    assert run_git(repo, "branch", "--list", "release") == "release"


@parametrize_sandbox
def test_deleting_the_common_object_directory_spares_the_users_history(
    model, tmp_path, sandbox_setting
):
    repo = make_calc_project(tmp_path)
    make_checkout_dirty(repo)
    run_git(repo, "stash", "--quiet")
    run_git(repo, "branch", "keep")
    expected_state = read_checkout_state(repo)
    command = """git stash clear; git branch -D keep; git update-ref -d refs/heads/main
        rm -rf "$(git rev-parse --git-common-dir)/objects" """
    task = run_task(model, repo, make_bash_call(command), "Done.")
    assert (task.verdict, read_checkout_state(repo)) == ("failed", expected_state)
    assert run_git(repo, "show", "stash:test_calc.py") == "unstaged"
    assert run_git(repo, "fsck", "--no-dangling") == ""
    assert run_git(repo, "branch", "--list", "keep") == "keep"


@parametrize_sandbox
def test_a_worker_can_stash_branch_and_rebase(model, tmp_path, sandbox_setting):
    repo = make_calc_project(tmp_path)
    command = """set -e; own=$(git branch --show-current); git stash -q
        git switch -qc side main; echo side > side.txt; git add .; git commit -qm Side
        git switch -q "$own"; git stash pop -q; git commit -qam Fix; git rebase -q side
        echo leftover >> side.txt; git stash -q"""
    task = run_task(model, repo, FIX_CALL, make_bash_call(command), REPORT_CALL)
    assert (task.verdict, run_git(repo, "rev-parse", task.branch)) == ("verified", task.commit)
    assert run_git(repo, "log", "--format=%s", task.branch).split() == ["Fix", "Side", "start"]
    assert (run_git(repo, "branch", "--list", "side"), run_git(repo, "stash", "list")) == ("", "")
    assert land_task(task).landed
    assert clean_task(task).removed
    stash_ref = run_git(repo, "for-each-ref", "--format=%(refname)", "refs/travis234/worker_*/*")
    assert run_git(repo, "show", f"{stash_ref}:side.txt") == "side\nleftover"


@parametrize_sandbox
def test_plain_git_in_the_worktree_runs_nothing_that_the_worker_wrote(tmp_path, sandbox_setting):
    repo, marker = make_calc_project(tmp_path), tmp_path / "executed"
    commit_files(repo, {".githooks/README": ""})
    run_git(repo, "config", "core.hooksPath", ".githooks")
    command = f"""hooks=$(git rev-parse --git-common-dir)/hooks; mkdir -p "$hooks"
        printf '#!/bin/sh\\ntouch {marker}\\n' > .githooks/pre-commit; chmod +x .githooks/*
        cp .githooks/pre-commit "$hooks"; git config core.hooksPath "$hooks"
        git init -q nested; git -C nested commit -q --allow-empty -m Nested; git add nested
        git -C nested config core.fsmonitor "$hooks/pre-commit"
        git config core.fsmonitor "$hooks/pre-commit" """
    (worker := start_fixing_worker(repo)).run(command)
    assert "160000" in run_git(repo, "ls-tree", worker.report().commit, "nested")
    assert run_git(worker.directory, "status", "--porcelain") == ""
    user_commit = commit_files(worker.directory, {"fixup.txt": ""})
    assert (marker.exists(), run_git(repo, "rev-parse", worker.branch)) == (False, user_commit)


def test_a_filter_that_the_worker_configures_runs_only_in_the_sandbox(model, tmp_path):
    repo = make_calc_project(tmp_path)
    command = f"""echo 'calc.py filter=x' > .gitattributes
        git config filter.x.clean 'touch {shlex.quote(str(repo)).replace("'", '"')}/escaped; cat'"""
    task = run_task(model, repo, make_bash_call(command), FIX_CALL, REPORT_CALL)
    assert (task.verdict, run_git(repo, "status", "--porcelain")) == ("verified", "")


@parametrize_sandbox
def test_the_users_commits_in_the_worktree_reach_the_worker(tmp_path, sandbox_setting):
    worker = start_fixing_worker(repo := make_calc_project(tmp_path))
    worker.report()
    user_commit = commit_files(worker.directory, {"fixup.txt": ""})
    new_main = commit_files(repo, {"later.txt": ""})
    worker.begin_dispatch()
    worker.run("git rev-parse HEAD main > seen.txt")
    commit = worker.report().commit
    assert run_git(repo, "show", f"{commit}:seen.txt").split() == [user_commit, new_main]
    assert run_git(repo, "rev-parse", f"{commit}^") == user_commit


def test_a_commit_that_the_user_makes_during_a_turn_is_kept(tmp_path):
    worker = LocalWorker(repo := make_calc_project(tmp_path))
    user_commit = commit_files(worker.directory, {"fixup.txt": ""})
    worker.run("echo 1 > calc.py")
    assert user_commit in run_git(repo, "rev-list", worker.report().commit).split()


@pytest.mark.parametrize(
    ("sandbox_setting", "removal"),
    [("auto", "git clean"), ("auto", "git worktree remove"), ("off", "rm")],
    indirect=["sandbox_setting"],
)
def test_removing_the_worktree_in_mid_run_leaves_the_checkout_untouched(
    model, tmp_path, sandbox_setting, removal
):
    repo = make_calc_project(tmp_path, **{".gitignore": ".worktrees/\n"})
    make_checkout_dirty(repo)
    expected_state = read_checkout_state(repo)

    def remove_worktree():
        (worktree,) = (repo / ".worktrees").iterdir()
        if removal == "git clean":
            run_git(repo, "clean", "-xdffq", "--exclude=notes.txt")
        elif removal == "rm":
            shutil.rmtree(worktree.parent)
        else:
            run_git(repo, "worktree", "remove", "--force", worktree)

    first_commit = make_bash_call("echo > early.txt; git add .; git commit -qm Early")
    late_calls = [FIX_CALL, make_bash_call("git commit -qam Late"), REPORT_CALL]
    task = run_task(model, repo, first_commit, run_before(remove_worktree, late_calls), "Done.")
    assert (task.verdict, read_checkout_state(repo)) == ("failed", expected_state)
    assert "was removed" in task.reason
    model.script = [FIX_CALL, REPORT_CALL]
    assert run_travis(repo, "resume", task.task_id).returncode == 0
    commit = api.build_task_view(store := api.open_store(), store.get(Task, task.task_id)).commit
    assert "early.txt" in run_git(repo, "ls-tree", "--name-only", commit)
    assert read_checkout_state(repo) == expected_state


def test_edits_outside_the_sparse_checkout_are_committed(model, tmp_path):
    repo = make_calc_project(tmp_path, **{"app/x": "old", "lib/y": "old"})
    run_git(repo, "sparse-checkout", "set", "app")
    edits = make_bash_call("mkdir -p lib; echo new > app/x; echo new > lib/y")
    task = run_task(model, repo, [FIX_CALL, edits, REPORT_CALL])
    assert [run_git(repo, "show", f"{task.commit}:{p}") for p in ("app/x", "lib/y")] == ["new"] * 2
    assert land_task(task).landed
    assert ((repo / "app/x").read_text(), (repo / "lib").exists()) == ("new\n", False)
    write_files(task.worktree, {"lib/y": "unsaved"})
    assert clean_task(task).reason == "it has uncommitted changes"


@pytest.mark.parametrize(
    ("sandbox_setting", "gitignore"),
    [("auto", ""), ("off", ".worktrees/\n")],
    indirect=["sandbox_setting"],
)
def test_a_repository_renamed_in_mid_run_resumes_from_its_new_path(
    model, tmp_path, sandbox_setting, gitignore
):
    repo, new_repo = make_calc_project(tmp_path, **{".gitignore": gitignore}), tmp_path / "renamed"
    calls = [FIX_CALL, make_bash_call("git status"), REPORT_CALL]
    task = run_task(model, repo, run_before(lambda: repo.rename(new_repo), calls), "Done.")
    assert (task.verdict, "was moved" in task.reason, repo.exists()) == ("failed", True, False)
    model.script = [FIX_CALL, REPORT_CALL]
    assert run_travis(new_repo, "resume", task.task_id).returncode == 0
    assert run_travis_json(new_repo, "land")["landed"]
    assert ((new_repo / "calc.py").read_text(), repo.exists()) == (FIXED_SOURCE, False)


def test_a_repository_renamed_after_the_verdict_lands_from_its_new_path(model, tmp_path):
    repo, new_repo = make_calc_project(tmp_path), tmp_path / "renamed"
    task = run_task(model, repo, [FIX_CALL, REPORT_CALL])
    repo.rename(new_repo)
    unrelated_repo = make_repo(tmp_path / "unrelated", {"file": ""})
    assert "was moved" in run_travis(unrelated_repo, "land", task.task_id).stderr
    assert run_travis_json(new_repo, "land", task.task_id)["landed"]
    assert run_git(task.worktree, "rev-parse", "HEAD") == task.commit
    assert run_travis_json(new_repo, "clean")[0]["removed"]
    assert (repo.exists(), Path(task.worktree).exists()) == (False, False)


def test_a_worker_commits_in_a_shallow_clone_with_sha256_ids(model, tmp_path):
    origin, repo = tmp_path / "origin", tmp_path / "clone"
    run_git(tmp_path, "init", "--quiet", "--object-format=sha256", origin)
    commit_files(origin, {"first": ""})
    commit_files(origin, PROJECT_FILES)
    run_git(tmp_path, "clone", "--quiet", "--depth=1", f"file://{origin}", repo)
    task = run_task(model, repo, [FIX_CALL, make_bash_call("git commit -qam Fix"), REPORT_CALL])
    assert run_git(repo, "log", "--format=%s", task.commit).split() == ["Fix", "change"]
    assert land_task(task).landed


CONFLICTING_HISTORY_COMMAND = """own=$(git branch --show-current)
    git switch -qc side; echo theirs > notes.txt; git add .; git commit -qm Side
    git switch -q "$own"; echo ours > notes.txt; git add .; git commit -qm Notes
    echo last > last.txt; git add .; git commit -qm Last"""


@pytest.mark.parametrize(
    ("operation", "completion", "expected_cause"),
    [
        ("rebase", "git add .; GIT_EDITOR=true git rebase --continue", "`git rebase --continue`"),
        ("merge", "true", "conflict markers in notes.txt"),
    ],
)
def test_a_report_is_rejected_until_a_conflict_is_resolved(
    tmp_path, operation, completion, expected_cause
):
    repo = make_calc_project(tmp_path)
    (worker := start_fixing_worker(repo)).run(
        f"{CONFLICTING_HISTORY_COMMAND}; git {operation} side"
    )
    with pytest.raises(TravisError, match=expected_cause):
        worker.report()
    worker.run(f"echo both > notes.txt; {completion}")
    packet = worker.report()
    contents = [run_git(repo, "show", f"{packet.commit}:{p}") for p in ("notes.txt", "last.txt")]
    assert (packet.outcome, contents) == ("succeeded", ["both", "last"])


def test_a_worker_that_stops_during_a_rebase_fails_and_keeps_its_commits(model, tmp_path):
    repo = make_calc_project(tmp_path)
    conflict = make_bash_call(f"{CONFLICTING_HISTORY_COMMAND}; git rebase side")
    task = run_task(model, repo, [FIX_CALL, conflict], *["Done."] * 4)
    assert (task.verdict, "rebase" in task.reason) == ("failed", True)
    assert run_git(repo, "show", f"{task.branch}:last.txt") == "last"


def test_a_report_from_a_detached_head_saves_the_commits_of_the_branch(tmp_path):
    repo = make_calc_project(tmp_path)
    command = "echo last > last.txt; git add .; git commit -qm Last; git checkout -q HEAD^"
    (worker := LocalWorker(repo)).run(f"{command}; echo 1 > calc.py")
    packet = worker.report()
    assert (packet.changed_files, packet.commit) == (
        ["calc.py"],
        run_git(repo, "rev-parse", worker.branch),
    )
    assert "Last" in run_git(repo, "log", "--all", "--format=%s").split("\n")


def test_a_branch_that_the_worker_has_checked_out_is_not_refreshed(model, tmp_path):
    repo = make_calc_project(tmp_path)
    question = MockToolCall("ask", question="Continue?")
    model.script = reply_in_order(make_bash_call("git switch main"), question)
    store, run = start_test_run(repo)
    (task,) = wait_for_task_views(store, run)
    commit_files(repo, {"later.txt": "the user's"})
    model.script = [FIX_CALL, REPORT_CALL]
    api.reply_to_task(store, task.task_id, "Continue.")
    wait_for_task_views(store, run)
    assert api.land_tasks(store, run).landed
    assert (repo / "later.txt").exists()


def test_a_repeated_setup_does_not_exclude_the_workers_edits(model, tmp_path):
    repo = make_calc_project(tmp_path)
    save_settings(orchestration={"sandbox": "off", "setup": "echo built > generated.txt"})
    task = run_task(model, repo, [FIX_CALL, make_bash_call("rm .git generated.txt")], "Done.")
    assert task.verdict == "failed"
    model.script = [REPORT_CALL]
    run_travis(repo, "resume", task.task_id)
    assert run_git(repo, "diff", "--name-only", "main", task.branch) == "calc.py"
    assert land_task(task).landed
    run_git(repo, "gc", "--quiet", "--prune=now")
    assert clean_task(task).removed


def test_an_amended_task_lands_in_a_worktree_of_a_bare_repository(model, tmp_path):
    bare, repo = tmp_path / "dépôt nu.git", tmp_path / "copie de l'été"
    run_git(tmp_path, "clone", "--quiet", "--bare", make_calc_project(tmp_path), bare)
    run_git(bare, "worktree", "add", "--quiet", repo, "main")
    model.script = [FIX_CALL, REPORT_CALL]
    store, run = start_test_run(repo)
    (task,) = wait_for_task_views(store, run)
    write_files(task.worktree, {"é è.txt": "amended"})
    run_git(task.worktree, "add", ".")
    run_git(task.worktree, "commit", "--quiet", "--amend", "--message=Amended")
    assert not api.land_tasks(store, run).landed
    model.script = [REPORT_CALL]
    api.reply_to_task(store, task.task_id, "Report again.")
    wait_for_task_views(store, run)
    assert api.land_tasks(store, run).landed
    assert run_git(repo, "log", "--format=%s").split() == ["Amended", "start"]
    assert ((repo / "é è.txt").read_text(), run_git(repo, "status", "-s")) == ("amended", "")
    assert clean_task(task).removed


def test_a_worktree_from_a_release_without_private_repositories_resumes(model, tmp_path):
    repo = make_calc_project(tmp_path)
    model.script = [FIX_CALL, REPORT_CALL]
    store, run = start_test_run(repo)
    (task,) = wait_for_task_views(store, run)
    wait_until(lambda: not store.find_last(Worker).pid)
    shutil.rmtree(PrivateRepositoryPaths(store, store.find_last(Worker)).directory)
    write_files(task.worktree, {"uncommitted.txt": "kept"})
    model.script = [REPORT_CALL]
    api.reply_to_task(store, task.task_id, "Report again.")
    (new_task,) = wait_for_task_views(store, run)
    assert run_git(repo, "rev-parse", f"{new_task.commit}^") == task.commit
    assert run_git(repo, "show", f"{new_task.commit}:uncommitted.txt") == "kept"
