import os
import shutil
import stat
import subprocess
import time
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import commit_files, make_repo, run_git, write_files
from travis.actors.checkpoints import snapshots
from travis.actors.checkpoints.activity import CLOCK_TICK_NS, read_activity
from travis.actors.checkpoints.settings import CheckpointSettings
from travis.actors.checkpoints.store import open_checkpoint_store
from travis.actors.checkpoints.worktree import WorkTree
from travis.error_codes import ErrorCode
from travis.errors import TravisError


@pytest.fixture
def workspace(tmp_path):
    return make_repo(tmp_path / "project", {"a.txt": "a\n", "src/b.txt": "b\n"})


def open_store(directory, **limits):
    return open_checkpoint_store(directory, CheckpointSettings(**limits))


def wait_for_clock_tick():
    time.sleep(2.5 * CLOCK_TICK_NS / 1e9)


@contextmanager
def record_turn(store):
    """The body is one tool call."""
    turn = store.begin_turn()
    turn.activity_log.record_start()
    yield turn
    turn.activity_log.record_stop()
    store.finish_turn(turn)


def load_checkpoint(store, turn):
    return next(iter(store.load_checkpoints([turn.checkpoint.id])), None)


def run_shell_turn(store, command):
    with record_turn(store) as turn:
        subprocess.run(["bash", "-ec", command], cwd=store.root, check=True)
    return load_checkpoint(store, turn)


def list_changed_paths(checkpoint):
    return [os.fsdecode(change.path) for change in checkpoint.changes]


def list_conflict_paths(result):
    return [os.fsdecode(conflict.path) for conflict in result.conflicts]


def read_tree(root, skipped_name=".git"):
    """Map each path below `root` to its mode and content."""
    tree = {}
    for directory, directory_names, file_names in root.walk():
        directory_names[:] = [name for name in directory_names if name != skipped_name]
        tree[directory] = None
        for path in (directory / name for name in file_names if name != skipped_name):
            content = path.readlink() if path.is_symlink() else path.read_bytes()
            tree[path] = (path.lstat().st_mode, content)
    return tree


def assert_round_trip(store, command):
    before = read_tree(store.root)
    checkpoint = run_shell_turn(store, command)
    after = read_tree(store.root)
    assert after != before
    assert store.restore(checkpoint, is_undo=True).conflicts == []
    assert read_tree(store.root) == before
    assert store.restore(checkpoint, is_undo=False).conflicts == []
    assert read_tree(store.root) == after


@pytest.mark.parametrize(
    ("setup", "command"),
    [
        pytest.param("", "echo x > a.txt; rm -r src; mkdir -p x/y; echo z > x/y/z", id="mixed"),
        pytest.param("", "chmod +x a.txt", id="execute-bit"),
        pytest.param("echo k > key; chmod 600 key", "rm key", id="private-file"),
        pytest.param("ln -s a.txt link", "ln -sfn /missing link; ln -s src new", id="symlinks"),
        pytest.param("", "rm a.txt; mkdir a.txt; echo x > a.txt/x", id="file-to-directory"),
        pytest.param("", "rm -r src; echo x > src", id="directory-to-file"),
        pytest.param("", "mv src lib; ln -s lib src", id="directory-to-symlink"),
        pytest.param("", "mv src lib", id="renamed-directory"),
        pytest.param("mkdir logs", "echo x > logs/x", id="existing-empty-directory"),
        pytest.param(
            "git init -q sub; echo 1 > sub/f; git init -q sub/inner; echo 1 > sub/inner/f",
            "echo 2 > sub/f; rm sub/inner/f; echo 3 > sub/g",
            id="nested-repositories",
        ),
        pytest.param(
            r"touch $'new\nline' $'\xff' ':(top)*' -- -x 'git~1' ' q\"'",
            r"for f in ./*; do [ -d \"$f\" ] || echo x >> \"$f\"; done".replace('\\"', '"'),
            id="unusual-names",
        ),
        pytest.param(
            r"echo '* text=auto eol=crlf ident' > .gitattributes; printf 'a\r\nb\n$Id: 1 $' > m",
            r"printf 'c\n\r\n\0' > m",
            id="line-endings",
        ),
        pytest.param(
            "mkdir out; echo 1 > out/f; git add out; echo out/ > .gitignore; touch out/g",
            "rm out/f",
            id="tracked-but-ignored",
        ),
        pytest.param("", "echo a.txt > .gitignore; echo x > a.txt", id="newly-ignored"),
        pytest.param("", "for i in $(seq 150); do echo $i > src/$i; done", id="packed-objects"),
    ],
)
def test_undo_and_redo_reproduce_exact_tree(workspace, setup, command):
    subprocess.run(["bash", "-ec", setup], cwd=workspace, check=True)
    assert_round_trip(open_store(workspace), command)


def test_directory_without_repository_is_covered(tmp_path):
    assert_round_trip(open_store(write_files(tmp_path, {"a": "1"})), "echo 2 > a; echo 3 > b")
    assert not (tmp_path / ".git").exists()


_PATHS = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
_TREES = st.dictionaries(_PATHS, st.sampled_from(["1", "2", "executable", "link"]), max_size=4)


@settings(max_examples=15)
@given(_TREES, _TREES)
def test_any_tree_change_is_reversible(tmp_path_factory, old_tree, new_tree):
    root = tmp_path_factory.mktemp("tree")

    def replace_tree(tree):
        shutil.rmtree(root / "top", ignore_errors=True)
        for name, kind in tree.items():
            if not any(other.startswith(f"{name}/") for other in tree):
                path = write_files(root, {f"top/{name}": kind}) / "top" / name
                if kind == "executable":
                    path.chmod(0o755)
                elif kind == "link":
                    path.unlink()
                    path.symlink_to("..")
        return read_tree(root)

    before, store = replace_tree(old_tree), open_store(root)
    with record_turn(store) as turn:
        after = replace_tree(new_tree)
    if checkpoint := load_checkpoint(store, turn):
        store.restore(checkpoint, is_undo=True)
    assert read_tree(root) == before
    if checkpoint:
        store.restore(checkpoint, is_undo=False)
    assert read_tree(root) == after


@settings(max_examples=50)
@given(st.lists(st.sampled_from([b"start ", b"stop ", b"write ", b"1", b"61 ", b"\n", b"\xff"])))
def test_corrupt_activity_log_is_parsed_without_error(tmp_path_factory, tokens):
    path = tmp_path_factory.mktemp("activity") / "log"
    path.write_bytes(b"write 7a\n" + b"".join(tokens))
    assert b"z" in read_activity(path).written_files


def test_user_repository_is_not_modified_or_executed(workspace, tmp_path, home, monkeypatch):
    marker = tmp_path / "executed"
    write_files(workspace, {".gitattributes": "* filter=f diff=f\n"})
    for name in ("post-index-change", "reference-transaction"):
        write_files(workspace, {f".git/hooks/{name}": f"#!/bin/sh\ntouch {marker}"})
        (workspace / ".git/hooks" / name).chmod(0o755)
    for key in ("filter.f.clean", "filter.f.smudge", "diff.f.textconv", "core.fsmonitor"):
        run_git(workspace, "config", key, f"touch {marker}")
        run_git(workspace, "config", "--global", key, f"touch {marker}")
    monkeypatch.setenv("GIT_INDEX_FILE", str(workspace / ".git/index"))
    monkeypatch.setenv("GIT_OBJECT_DIRECTORY", str(workspace / ".git/objects"))
    git_files, store = read_tree(workspace / ".git"), open_store(workspace)
    checkpoint = run_shell_turn(store, "echo x > a.txt")
    assert b"-a\n+x\n" in store.build_patch(checkpoint.changes)
    store.restore(checkpoint, is_undo=True)
    assert read_tree(workspace / ".git") == git_files
    assert not marker.exists()


def test_checkpoint_survives_loss_of_user_objects(workspace):
    store = open_store(workspace)
    checkpoint = run_shell_turn(store, "echo x > a.txt; git gc -q --prune=now; rm -rf .git")
    store.restore(checkpoint, is_undo=True)
    assert (workspace / "a.txt").read_text() == "a\n"


@pytest.mark.parametrize("user_objects", ["packed", "loose", "corrupt", "absent"])
def test_many_files_are_stored_exactly_whatever_the_user_repository_has(tmp_path, user_objects):
    committed_files = {f"d/{index}.txt": f"{index}\n" for index in range(150)}
    workspace = make_repo(tmp_path / "project", committed_files)
    write_files(workspace, {".gitattributes": "crlf.txt text\n", "crlf.txt": b"a\r\n"})
    run_git(workspace, "add", "--all")  # its blob has LF
    write_files(workspace, {"d/0.txt": "modified\n", "untracked": "new\n"})
    (workspace / "link").symlink_to("untracked")
    if user_objects != "loose":
        run_git(workspace, "repack", "-adq")
    if user_objects == "corrupt":
        (pack_path,) = (workspace / ".git/objects/pack").glob("*.pack")
        content = pack_path.read_bytes()
        pack_path.chmod(0o600)
        pack_path.write_bytes(content[:-420] + bytes(400) + content[-20:])
    elif user_objects == "absent":
        shutil.rmtree(workspace / ".git/objects")
    assert_round_trip(open_store(workspace), "rm -rf .git *")


def test_store_is_private(workspace):
    store = open_store(workspace)
    run_shell_turn(store, "echo x > a.txt")
    for directory in (store.directory, store.directory.parent):
        assert stat.S_IMODE(directory.stat().st_mode) == 0o700


def test_later_edits_are_conflicts_even_with_force(workspace):
    store = open_store(workspace)
    checkpoint = run_shell_turn(store, "echo x | tee a.txt new other; rm src/b.txt")
    user_files = {"a.txt": "user", "new": "user", "src/b.txt": "user", "unrelated": "user"}
    write_files(workspace, user_files)
    result = store.restore(checkpoint, is_undo=True, force=True)
    assert sorted(list_conflict_paths(result)) == ["a.txt", "new", "src/b.txt"]
    assert {name: (workspace / name).read_text() for name in user_files} == user_files
    assert not (workspace / "other").exists()


def test_restore_does_not_write_through_symlinked_parent(workspace, tmp_path):
    store = open_store(workspace)
    checkpoint = run_shell_turn(store, "rm -r src")
    (tmp_path / "external").mkdir()
    (workspace / "src").symlink_to(tmp_path / "external")
    assert list_conflict_paths(store.restore(checkpoint, is_undo=True)) == ["src/b.txt"]
    assert list((tmp_path / "external").iterdir()) == []


def test_restore_keeps_restricted_permissions(workspace):
    store = open_store(workspace)
    checkpoint = run_shell_turn(store, "echo x > a.txt")
    (workspace / "a.txt").chmod(0o600)
    store.restore(checkpoint, is_undo=True)
    assert read_tree(workspace)[workspace / "a.txt"] == (0o100600, b"a\n")


def test_file_that_stops_being_ignored_is_not_deleted(workspace):
    write_files(workspace, {".gitignore": ".env", ".env": "key", "c/.gitignore": "*", "c/f": ""})
    checkpoint = run_shell_turn(open_store(workspace), "rm .gitignore c/.gitignore")
    assert list_changed_paths(checkpoint) == [".gitignore"]


def test_file_moved_from_ignored_path_is_not_deleted(workspace):
    write_files(workspace, {".gitignore": ".env", ".env": "key"})
    wait_for_clock_tick()
    store = open_store(workspace)
    checkpoint = run_shell_turn(store, "mv .env env.txt; mv a.txt renamed.txt")
    assert list_conflict_paths(store.restore(checkpoint, is_undo=True)) == ["env.txt"]
    assert sorted(path.name for path in workspace.glob("*.txt")) == ["a.txt", "env.txt"]


def test_all_ignore_sources_apply(workspace, home):
    write_files(home, {".gitconfig": "[core]\nexcludesFile = ~/ignore", "ignore": "global"})
    write_files(workspace, {".git/info/exclude": "local"})
    store = open_store(workspace)
    checkpoint = run_shell_turn(store, "mkdir .venv; touch global local .venv/x covered")
    assert list_changed_paths(checkpoint) == ["covered"]
    run_shell_turn(store, "echo covered > .gitignore")
    assert run_shell_turn(store, "echo secret > covered") is None


def test_agent_directory_inside_workspace_is_excluded(workspace, monkeypatch):
    monkeypatch.setenv("TRAVIS234_CODING_AGENT_DIR", str(workspace / "state"))
    checkpoint = run_shell_turn(open_store(workspace), "touch state/auth.json new")
    assert list_changed_paths(checkpoint) == ["new"]


def test_workspace_root_is_checkout_unless_it_ignores_cwd(workspace):
    commit_files(workspace, {".gitignore": "scratch/", "scratch/deep/x": ""})
    assert open_store(workspace / "src").root == workspace
    assert open_store(workspace / "scratch/deep").root == workspace / "scratch/deep"


def test_edit_between_tool_calls_needs_force(workspace):
    store = open_store(workspace)
    turn = store.begin_turn()
    turn.activity_log.record_start()
    write_files(workspace, {"a.txt": "agent"})
    turn.activity_log.record_stop()
    wait_for_clock_tick()
    write_files(workspace, {"src/b.txt": "user"})
    store.finish_turn(turn)
    checkpoint = load_checkpoint(store, turn)
    assert list_conflict_paths(store.restore(checkpoint, is_undo=True)) == ["src/b.txt"]
    assert (workspace / "a.txt").read_text() == "a\n"
    assert store.restore(checkpoint, is_undo=True, force=True).conflicts == []
    assert (workspace / "src/b.txt").read_text() == "b\n"


def test_concurrent_session_changes_are_not_reverted(workspace):
    first_store, second_store = open_store(workspace), open_store(workspace)
    with record_turn(first_store) as first_turn:
        write_files(workspace, {"a.txt": "first"})
        wait_for_clock_tick()
        with record_turn(second_store) as second_turn:
            second_store.record_write(second_turn, workspace / "src/b.txt")
            write_files(workspace, {"src/b.txt": "second"})
    result = first_store.restore(load_checkpoint(first_store, first_turn), is_undo=True)
    assert list_conflict_paths(result) == ["src/b.txt"]
    assert (workspace / "src/b.txt").read_text() == "second"
    second_store.restore(load_checkpoint(second_store, second_turn), is_undo=True)
    assert run_git(workspace, "status", "--porcelain") == ""


@pytest.mark.parametrize("is_undo", [True, False])
def test_interrupted_restore_completes_in_either_direction(workspace, monkeypatch, is_undo):
    store, before = open_store(workspace), read_tree(workspace)
    checkpoint = run_shell_turn(store, "echo x > a.txt; rm -r src; echo x > src")
    after, replace_file = read_tree(workspace), WorkTree.replace_file

    def interrupt_second_write(work_tree, path, *args):
        if path != b"a.txt":
            raise KeyboardInterrupt
        replace_file(work_tree, path, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(WorkTree, "replace_file", interrupt_second_write)
        store.restore(checkpoint, is_undo=True)
    [checkpoint] = store.load_checkpoints([checkpoint.id])
    assert checkpoint.is_restoring
    assert store.restore(checkpoint, is_undo).conflicts == []
    assert read_tree(workspace) == (before if is_undo else after)


def test_corrupt_index_and_stale_lock_are_repaired(workspace):
    store = open_store(workspace)
    run_shell_turn(store, "echo x > a.txt")
    write_files(store.directory, {"git/index": "corrupt", "git/index.lock": ""})
    assert_round_trip(store, "echo y > a.txt")


def test_large_and_special_files_are_skipped(workspace):
    write_files(workspace, {"large": "x" * 200, "unchanged": "x" * 200})
    store = open_store(workspace, max_file_bytes=100)
    checkpoint = run_shell_turn(store, "echo > large; seq 100 > a.txt; mkfifo pipe; touch new")
    assert list_changed_paths(checkpoint) == ["new"]
    assert checkpoint.skipped_paths == [b"a.txt", b"large"]


@pytest.mark.parametrize(
    ("limits", "setting"), [({"max_files": 1}, "maxFiles"), ({"max_store_bytes": 3}, "StoreBytes")]
)
def test_workspace_over_limit_is_rejected(workspace, limits, setting):
    with pytest.raises(TravisError, match=setting) as error:
        open_store(workspace, **limits).begin_turn()
    assert error.value.code == ErrorCode.OVER_LIMIT


def test_slow_scan_is_rejected(workspace, monkeypatch):
    monkeypatch.setattr(snapshots, "SCAN_TIMEOUT_SECONDS", 0)
    with pytest.raises(TravisError) as error:
        open_store(workspace).begin_turn()
    assert error.value.code == ErrorCode.OVER_LIMIT


def test_turn_that_exceeds_file_limit_keeps_its_modifications(workspace):
    checkpoint = run_shell_turn(open_store(workspace, max_files=3), "touch x y; echo > a.txt")
    assert (list_changed_paths(checkpoint), checkpoint.skipped_paths) == (["a.txt"], [b"x", b"y"])


def test_oldest_turns_expire_beyond_max_turns(workspace):
    store = open_store(workspace, max_turns=2)
    ids = [run_shell_turn(store, f"echo {index} > a.txt").id for index in range(3)]
    assert [checkpoint.id for checkpoint in store.load_checkpoints(ids)] == ids[1:]


def test_store_size_limit_expires_oldest_turns(workspace):
    store = open_store(workspace, max_store_bytes=450_000)
    ids = [run_shell_turn(store, "head -c 100000 /dev/urandom > a.txt").id for _ in range(6)]
    object_files = [path for path in store.directory.glob("git/objects/*/*") if path.is_file()]
    assert sum(path.stat().st_size for path in object_files) <= 450_000
    checkpoints = store.load_checkpoints(ids)
    assert 0 < len(checkpoints) < 6
    for checkpoint in reversed(checkpoints):
        assert store.restore(checkpoint, is_undo=True).conflicts == []


def test_old_turns_and_unused_stores_expire(workspace, tmp_path, monkeypatch):
    unused_store = open_store(write_files(tmp_path / "other", {"a": ""}))
    run_shell_turn(unused_store, "echo x > a")
    store = open_store(workspace)
    old_id = run_shell_turn(store, "echo x > a.txt").id
    for path in (unused_store.directory / "lock", store.directory / "last-collection"):
        os.utime(path, (0, 0))
    expired_id = f"{1:016x}{old_id[16:]}"
    (store.directory / "turns" / old_id).rename(store.directory / "turns" / expired_id)
    assert_round_trip(store, "echo y > a.txt")
    assert store.load_checkpoints([expired_id]) == []
    assert not unused_store.directory.exists()
