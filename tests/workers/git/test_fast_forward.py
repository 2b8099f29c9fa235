"""The update of the user's checkout, interrupted at each point."""

import os
import signal
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import commit_files, make_repo, run_git, wait_until, write_files
from travis.errors import TravisError
from travis.workers.git.fast_forward import BranchUpdate, CheckoutUpdater

OLD_FILES = {"a.txt": "old", "m.slow": "old", "z.txt": "old", "gone": "", "mine": "", "to dir": ""}
NEW_FILES = {"a.txt": "new", "m.slow": "new", "z.txt": "new", "to dir/x": "new", 'z "\n': "new"}
UPDATE_SCRIPT = """
import os, sys, pathlib
from travis.workers.git import fast_forward as f
with f.defer_termination_signals():
    f.CheckoutUpdater(pathlib.Path.cwd(), os.environ).fast_forward(f.BranchUpdate(*sys.argv[1:]))
"""


def make_update(repo, new_files, removed_paths=()):
    old_commit = run_git(repo, "rev-parse", "HEAD")
    for path in removed_paths:
        run_git(repo, "rm", "-rq", path)
    new_commit = commit_files(repo, new_files)
    run_git(repo, "reset", "--quiet", "--hard", old_commit)
    return BranchUpdate("main", old_commit, new_commit)


@pytest.fixture
def checkout(tmp_path):
    """A checkout with a staged and an unstaged edit, and an update for it."""
    repo = make_repo(tmp_path / "repo", OLD_FILES | {".gitattributes": "*.slow filter=slow"})
    update = make_update(repo, NEW_FILES, ["gone", "to dir"])
    write_files(repo, {"mine": "staged"})
    run_git(repo, "add", "mine")
    write_files(repo, {"mine": "unstaged"})
    return repo, update


def assert_checkout_is_at(repo, commit):
    assert run_git(repo, "rev-parse", "HEAD") == commit
    assert run_git(repo, "status", "--porcelain") == "MM mine"
    assert (run_git(repo, "show", ":mine"), (repo / "mine").read_text()) == ("staged", "unstaged")
    assert not [*repo.glob(".git/*.lock"), *repo.glob(".git/travis234-*")]


def interrupt_update(repo, update, signal_number):
    """Signal the process group of an update that has written some of its files."""
    started, release = repo.parent / "started", repo.parent / "release"
    smudge = f"touch {started}; until [ -e {release} ]; do sleep 0.02; done; cat"
    run_git(repo, "config", "filter.slow.smudge", smudge)
    argv = [sys.executable, "-P", "-c", UPDATE_SCRIPT, "main", update.old_commit, update.new_commit]
    process = subprocess.Popen(argv, cwd=repo, process_group=0, stderr=subprocess.DEVNULL)
    wait_until(started.exists)
    os.killpg(process.pid, signal_number)
    release.touch()
    return process.wait()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_termination_signal_waits_for_the_update(checkout, signal_number):
    repo, update = checkout
    assert interrupt_update(repo, update, signal_number) == -signal_number
    assert_checkout_is_at(repo, update.new_commit)


@pytest.mark.parametrize("is_lock_removed", [False, True])
def test_a_killed_update_is_finished_from_the_journal(checkout, is_lock_removed):
    repo, update = checkout
    interrupt_update(repo, update, signal.SIGKILL)
    assert [(repo / name).read_text() for name in ("a.txt", "z.txt")] == ["new", "old"]
    write_files(repo, {"z.txt": ""})  # as a power failure leaves a file
    if is_lock_removed:
        (repo / ".git/index.lock").unlink()
    updater = CheckoutUpdater(repo, os.environ)
    assert (updater.finish_interrupted_update(), updater.finish_interrupted_update()) == (
        update,
        None,
    )
    assert_checkout_is_at(repo, update.new_commit)


@pytest.mark.parametrize("edit", ["the user's edit", "ne"])
def test_an_edit_made_after_the_kill_is_not_overwritten(checkout, edit):
    repo, update = checkout
    interrupt_update(repo, update, signal.SIGKILL)
    write_files(repo, {"a.txt": edit})
    updater = CheckoutUpdater(repo, os.environ)
    with pytest.raises(TravisError, match=r"edited a\.txt"):
        updater.finish_interrupted_update()
    assert (repo / "a.txt").read_text() == edit
    (repo / "a.txt").unlink()
    updater.finish_interrupted_update()
    assert_checkout_is_at(repo, update.new_commit)


def test_a_failed_update_is_rolled_back(checkout):
    repo, update = checkout
    run_git(repo, "config", "filter.slow.smudge", "test $(cat) = old && printf old")
    run_git(repo, "config", "filter.slow.clean", "cat")
    run_git(repo, "config", "filter.slow.required", "true")
    with pytest.raises(TravisError, match="smudge"):
        CheckoutUpdater(repo, os.environ).fast_forward(update)
    assert_checkout_is_at(repo, update.old_commit)


def test_the_index_lock_of_another_git_command_is_respected(checkout):
    repo, update = checkout
    (repo / ".git/index.lock").touch()
    with pytest.raises(TravisError) as raised:
        CheckoutUpdater(repo, os.environ).fast_forward(update)
    (repo / ".git/index.lock").unlink()
    assert raised.value.code == "landing_busy"
    assert_checkout_is_at(repo, update.old_commit)


def test_the_index_is_locked_before_it_is_copied(checkout):
    repo, update = checkout
    lock_log = repo.parent / "lock.log"
    run_git(repo, "config", "filter.slow.clean", f"ls .git/index.lock >> {lock_log} 2>&1; cat")
    os.utime(repo / "m.slow", (0, 0))  # so that each refresh of the index runs the filter
    CheckoutUpdater(repo, os.environ).fast_forward(update)
    assert set(lock_log.read_text().splitlines()) == {".git/index.lock"}


def test_an_update_that_was_killed_before_its_journal_releases_the_index(checkout):
    repo, update = checkout
    run_git(repo, "config", "filter.slow.clean", "kill -KILL 0")
    os.utime(repo / "m.slow", (0, 0))
    argv = [sys.executable, "-P", "-c", UPDATE_SCRIPT, "main", update.old_commit, update.new_commit]
    assert subprocess.run(argv, cwd=repo, process_group=0).returncode == -signal.SIGKILL
    run_git(repo, "config", "--unset", "filter.slow.clean")
    assert CheckoutUpdater(repo, os.environ).finish_interrupted_update() is None
    assert_checkout_is_at(repo, update.old_commit)


@pytest.mark.parametrize("ignored_path", ["new/file", "new", "new/file/inner"])
def test_an_ignored_file_in_the_way_stops_the_update(tmp_path, ignored_path):
    repo = make_repo(tmp_path / "repo", {"a": ""})
    update = make_update(repo, {"new/file": "theirs"})
    write_files(repo, {".git/info/exclude": "new", ignored_path: "mine"})
    with pytest.raises(TravisError, match=f"changes to {ignored_path}\\."):
        CheckoutUpdater(repo, os.environ).fast_forward(update)
    assert (repo / ignored_path).read_text() == "mine"


# At each name: nothing, a file, a symbolic link or a directory.
trees = st.dictionaries(
    st.sampled_from("abc"), st.sampled_from(["one", "two", "link", "directory"])
)


def commit_tree_description(repo, tree):
    run_git(repo, "rm", "-rq", "--ignore-unmatch", *"abc")
    for name, kind in tree.items():
        if kind == "link":
            (repo / name).symlink_to("target")
        else:
            write_files(repo, {f"{name}/file" if kind == "directory" else name: kind})
    run_git(repo, "add", "--all")
    run_git(repo, "commit", "--quiet", "--allow-empty", "--message", "tree")
    return run_git(repo, "rev-parse", "HEAD")


@settings(max_examples=15)
@given(trees, trees)
def test_any_change_of_file_type_is_applied_and_can_be_applied_again(
    tmp_path_factory, old_tree, new_tree
):
    repo = make_repo(tmp_path_factory.mktemp("repo"), {"target/file": "target"})
    commits = [commit_tree_description(repo, tree) for tree in (old_tree, new_tree)]
    run_git(repo, "reset", "--quiet", "--hard", commits[0])
    updater = CheckoutUpdater(repo, os.environ)
    updater.fast_forward(BranchUpdate("main", *commits))
    assert (run_git(repo, "rev-parse", "HEAD"), run_git(repo, "status", "-s")) == (commits[1], "")
    # As if it had been killed after writing the last file.
    run_git(repo, "reset", "--quiet", "--mixed", commits[0])
    journal = f'{{"branch": "main", "old_commit": "{commits[0]}", "new_commit": "{commits[1]}"}}'
    write_files(repo, {".git/travis234-landing.json": journal})
    updater.finish_interrupted_update()
    assert (run_git(repo, "rev-parse", "HEAD"), run_git(repo, "status", "-s")) == (commits[1], "")
