"""Handoffs in repositories with filters, sparse checkouts, partial clones and reftable."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import trio

from support import CONDA_BIN_DIRECTORY, commit_files, run_git
from support.handoffs import (
    CHECK_COMMAND,
    FIX_CALL,
    REPORT_CALL,
    make_calc_project,
    start_test_run,
    wait_for_task_views,
)
from support.workspaces import LocalWorker
from travis.mailbox.records import Task
from travis.ui.demo.mock_model_server import MockToolCall
from travis.workers import api
from travis.workers.config import OrchestrationSettings
from travis.workers.git import worktrees
from travis.workers.git.checkout_content import search_files
from travis.workers.git.checkout_setup import SetupError, set_up_checkout


def verify_and_land(model, repo, command, check):
    """Hand off a fix that also runs `command`, and assert that it passes `check` and lands."""
    model.script = [FIX_CALL, MockToolCall("bash", command=command), REPORT_CALL]
    store, run = start_test_run(repo, {"checks": [f"{check} && {CHECK_COMMAND}"]})
    (task,) = wait_for_task_views(store, run)
    assert task.verdict == "verified", task.reason
    assert api.land_tasks(store, run).landed
    assert run_git(repo, "status", "--porcelain") == ""
    return task


def make_blobless_clone(tmp_path):
    origin = make_calc_project(tmp_path, **{"app/x": "calc 1", "lib/y": "calc 2", "lib/z": "3"})
    run_git(origin, "config", "uploadpack.allowFilter", "true")
    run_git(tmp_path, "clone", "-q", "--filter=blob:none", "--sparse", f"file://{origin}", "clone")
    run_git(tmp_path / "clone", "sparse-checkout", "set", "app")
    return origin, tmp_path / "clone"


def list_missing_objects(repo):
    return run_git(repo, "rev-list", "--objects", "--quiet", "--missing=print", "--all").split()


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="git-lfs is not installed")
def test_the_worker_and_the_checks_read_filtered_files(model, tmp_path):
    repo = make_calc_project(tmp_path, **{".gitattributes": "*.rot filter=rot13\n"})
    for direction in ("clean", "smudge"):
        run_git(repo, "config", f"filter.rot13.{direction}", "tr a-z n-za-m")
    run_git(repo, "lfs", "install", "--skip-repo")
    run_git(repo, "lfs", "track", "*.bin")
    commit_files(repo, {"old.bin": "old", "text.rot": "plain"})
    command = "git status && cat old.bin > new.bin && echo ' and new' >> new.bin && git add -A"
    check = 'grep -x "old and new" new.bin && grep plain text.rot && test -z "$(git status -s)"'
    verify_and_land(model, repo, command, check)
    assert run_git(repo, "show", "HEAD:new.bin").startswith("version https://git-lfs")
    assert (repo / "new.bin").read_text() == "old and new\n"


def test_reading_a_running_workers_files_does_not_run_its_version_of_a_filter(tmp_path):
    files = {".gitattributes": "*.txt filter=Strip\n", "strip.sh": "cat\n"}
    repo = make_calc_project(tmp_path, **files)
    run_git(repo, "config", "filter.Strip.clean", "sh strip.sh")
    run_git(repo, "config", "filter.Strip.required", "true")
    worker = LocalWorker(repo)
    worker.run("echo 'echo filtered' > strip.sh; echo original > a.txt")
    for use_filters, expected_text in ((False, "original"), (True, "filtered")):
        tree = worktrees.write_worktree_tree(str(repo), worker.directory, use_filters)
        assert run_git(repo, "show", f"{tree}:a.txt") == expected_text


def test_copying_ignored_files_starts_no_transport_that_the_checkout_configures(tmp_path):
    repo = make_calc_project(tmp_path, **{".gitignore": "*.local\n"})
    (repo / "a.local").touch()
    run_git(tmp_path, "clone", "-q", repo, checkout := tmp_path / "checkout")
    run_git(checkout, "update-index", "--cacheinfo", f"100644,{'1' * 40},.gitignore")
    run_git(checkout, "update-index", "--skip-worktree", ".gitignore")
    (checkout / ".gitignore").unlink()  # so git fetches the missing blob
    run_git(checkout, "config", "remote.origin.promisor", "true")
    run_git(checkout, "config", "remote.origin.uploadpack", f"touch '{tmp_path}/started'; false")
    settings = OrchestrationSettings(copy=["a.local"])
    with pytest.raises(SetupError):
        trio.run(set_up_checkout, str(repo), checkout, settings, {}, None, ())
    assert not (tmp_path / "started").exists()


@pytest.mark.parametrize("is_offline", [False, True])
def test_a_blobless_sparse_clone_downloads_nothing(model, tmp_path, is_offline):
    origin, repo = make_blobless_clone(tmp_path)
    if is_offline:
        origin.rename(tmp_path / "unreachable")
    missing_objects = list_missing_objects(repo)
    command = "test ! -e lib && mkdir lib && echo new > 'lib/a b' && echo new > app/x"
    task = verify_and_land(model, repo, command, "grep new app/x && grep new 'lib/a b'")
    assert os.listdir(Path(task.worktree, "lib")) == ["a b"]
    assert search_files(str(repo), f"{task.commit}^", "calc") == ["app/x", "test_calc.py"]
    assert len(missing_objects) == 2 and list_missing_objects(repo) == missing_objects
    assert run_git(repo, "ls-tree", "--name-only", "HEAD:lib").split("\n") == ["a b", "y", "z"]


def test_a_sparse_worktree_stays_sparse_after_a_rebase_and_a_repair(tmp_path):
    repo = make_calc_project(tmp_path, **{"app/x": "", "lib/y": ""})
    new_main = commit_files(repo, {"lib/later": ""})
    run_git(repo, "switch", "-q", "--detach", "HEAD^")
    run_git(repo, "sparse-checkout", "set", "app")
    worker = LocalWorker(repo)
    worker.run("echo new > app/x; git commit -qam Edit; git rebase -q main")
    assert run_git(repo, "diff", "--name-only", new_main, worker.report().commit) == "app/x"
    assert run_git(worker.directory, "status", "--porcelain") == ""
    shutil.rmtree(repo / ".git/worktrees")
    worktrees.ensure_worktree(worker.worker, worker.base)
    assert not (worker.directory / "lib").exists()
    assert worktrees.describe_unsaved_work(worker.worker) is None


def test_reftable_with_a_check_that_names_a_branch_and_a_tag(model, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{CONDA_BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}")
    repo = make_calc_project(tmp_path)
    run_git(repo, "tag", "v1")
    run_git(repo, "config", "--global", "init.defaultRefFormat", "reftable")
    subprocess.run(["git", "refs", "migrate", "--ref-format=reftable"], cwd=repo, check=False)
    if not (repo / ".git/reftable").exists():
        pytest.skip("git is older than 2.46; run scripts/setup-test-tools")
    task = verify_and_land(model, repo, "git commit -qam Fix", "git diff --stat main v1")
    (result,) = api.clean_worktrees(store := api.open_store(), [store.get(Task, task.task_id)])
    assert result.removed and not Path(task.worktree).exists()
    assert run_git(repo, "branch") == "* main"
