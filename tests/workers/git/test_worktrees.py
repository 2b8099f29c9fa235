import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from support import commit_files, make_repo, run_git, write_files
from support.handoffs import PROJECT_FILES, make_calc_project
from travis.files import remove_tree
from travis.mailbox.records import LaunchConfig, Worker
from travis.workers import api
from travis.workers.git import worktrees
from travis.workers.lifecycle import hosts


def make_worker(repo, name="w"):
    launch = LaunchConfig(
        repository=str(repo), base=run_git(repo, "rev-parse", "HEAD"), branch=name
    )
    return Worker(
        id=name, run_id="r", task_id="t", launch=launch, workspace=str(repo.parent / name)
    )


def test_fifteen_processes_each_get_a_worktree_at_once(tmp_path):
    repo = make_calc_project(tmp_path)
    script = """
import msgspec, os, sys
from travis.workers.git import worktrees as w
for worker in msgspec.json.decode(sys.stdin.read(), type=list[w.Worker]):
    if os.fork() == 0:
        w.ensure_worktree(worker, worker.launch.base)
        os._exit(0)
print([os.wait()[1] for _ in range(15)])
"""
    workers = msgspec.json.encode([make_worker(repo, f"w{index}") for index in range(15)])
    output = subprocess.check_output([sys.executable, "-P", "-c", script], input=workers)
    assert msgspec.json.decode(output) == [0] * 15
    assert {run_git(tmp_path / f"w{n}", "status", "--porcelain") for n in range(15)} == {""}
    assert "branch" not in (repo / ".git/config").read_text()


@pytest.mark.parametrize("last_step", ["branch", "registered", "checked out", "directory removed"])
def test_a_retry_adopts_the_partial_worktree_of_a_killed_launcher(tmp_path, last_step):
    repo = make_calc_project(tmp_path)
    worker, directory = make_worker(repo), tmp_path / "w"
    run_git(repo, "branch", "w")
    if last_step != "branch":
        checkout_option = "--no-checkout" if last_step == "registered" else "--checkout"
        run_git(repo, "worktree", "add", "-q", checkout_option, directory, "w")
        write_files(directory, {"calc.py": "mine"})
    if last_step == "directory removed":
        directory.rename(tmp_path / "elsewhere")
    worktrees.ensure_worktree(worker, worker.launch.base)
    has_edit = last_step in ("registered", "checked out")
    assert (directory / "calc.py").read_text() == ("mine" if has_edit else PROJECT_FILES["calc.py"])
    assert run_git(directory, "status", "--porcelain") == ("M calc.py" if has_edit else "")


def test_a_worktree_keeps_modes_and_links_and_runs_no_hook(tmp_path):
    repo = make_calc_project(
        tmp_path, **{"hooks/post-checkout": f"#!/bin/sh\ntouch {tmp_path}/ran"}
    )
    (repo / "hooks/post-checkout").chmod(0o755)
    (repo / "link").symlink_to("calc.py")
    commit_files(repo, {})
    run_git(repo, "config", "core.hooksPath", "hooks")
    worktrees.ensure_worktree(make_worker(repo), "HEAD")
    assert (run_git(tmp_path / "w", "status", "--porcelain"), (tmp_path / "ran").exists()) == (
        "",
        False,
    )


@pytest.mark.parametrize("rule_scope", ["project", "global"])
def test_worktrees_go_inside_only_if_the_project_itself_ignores_that_directory(
    tmp_path, rule_scope
):
    repo = make_calc_project(tmp_path)
    ignore_file = (
        repo / ".git/info/exclude"
        if rule_scope == "project"
        else Path.home() / ".config/git/ignore"
    )
    write_files("/", {ignore_file: ".worktrees/\n"})
    workspace = worktrees.get_workspace_path(
        api.open_store(), LaunchConfig(repository=str(repo), worktree_name="w")
    )
    assert (workspace == repo / ".worktrees/w") == (rule_scope == "project")


def test_a_worktree_with_a_submodule_is_removed_only_once_nothing_is_unsaved(tmp_path):
    repo, library = make_calc_project(tmp_path), make_repo(tmp_path / "library", {"a": ""})
    run_git(repo, "-c", "protocol.file.allow=always", "submodule", "-q", "add", str(library), "lib")
    commit_files(repo, {})
    worker, directory = make_worker(repo), tmp_path / "w"
    worktrees.ensure_worktree(worker, worker.launch.base)
    pinned_commit = run_git(directory / "lib", "rev-parse", "HEAD")
    write_files(directory, {"lib/a": "edited"})
    assert "uncommitted" in worktrees.describe_unsaved_work(worker)
    run_git(directory / "lib", "checkout", "-qb", "mine")
    commit_files(directory / "lib", {})
    run_git(directory / "lib", "checkout", "-q", pinned_commit)
    assert "submodule" in worktrees.describe_unsaved_work(worker)
    run_git(directory / "lib", "branch", "-qD", "mine")
    assert worktrees.describe_unsaved_work(worker) is None
    worktrees.remove_worktree(worker, worker.launch.base)
    assert (directory.exists(), run_git(repo, "branch")) == (False, "* main")


def test_a_session_name_is_not_matched_by_prefix():
    store = api.open_store()
    longer_name = hosts.get_tmux_session_name("w1") + "0"
    tmux = ["tmux", "-f", "/dev/null", "-S", hosts.get_tmux_socket_path(store)]
    subprocess.run([*tmux, "new-session", "-d", "-s", longer_name, "sleep 600"], check=True)
    assert not hosts.has_pane(store, "w1")
    for _ in range(2):  # the second start replaces the first's pane
        hosts._create_session(store, "w1", ["sleep", "600"])
    assert hosts.has_pane(store, "w1")
    session_names = subprocess.check_output([*tmux, "list-sessions", "-F", "#S"], text=True)
    assert session_names.split() == [hosts.get_tmux_session_name("w1"), longer_name]


def test_files_in_a_worktree_that_lost_its_registration_are_kept(tmp_path):
    repo = make_calc_project(tmp_path)
    worker = make_worker(repo)
    worktrees.ensure_worktree(worker, "HEAD")
    write_files(worker.workspace, {"calc.py": "edited"})
    remove_tree(repo / ".git/worktrees")
    worktrees.ensure_worktree(worker, "HEAD")
    assert run_git(worker.workspace, "status", "--porcelain") == "M calc.py"
    assert run_git(repo, "branch", "--list", "w", "--format=%(worktreepath)") == worker.workspace
