"""Kept checkouts are reused, exclusive, clean and bounded."""

import os
import subprocess
from pathlib import Path

import pytest

from support import commit_files, make_repo, run_git
from travis.workers.gate import checkout_pool
from travis.workers.gate.checkout_pool import lease_directory
from travis.workers.git.scratch_clone import ScratchClone

FILES = {"same": "same\n", "src/edited": "old\n", "src/deep/file": "", "lib/file": ""}


def check_out(repo, directory, commit):
    ScratchClone(str(repo), directory).check_out_clean(run_git(repo, "rev-parse", commit))


def read_tree(directory):
    return {
        str(path.relative_to(directory)): (
            path.lstat().st_mode,
            path.is_file() and path.read_bytes(),
        )
        for path in directory.rglob("*")
        if not path.is_relative_to(directory / ".git")
    }


@pytest.mark.parametrize(
    "script",
    [
        "cp -p src/edited copy; echo new >src/edited; touch -r copy src/edited",
        "echo new >src/edited; git update-index --assume-unchanged src/edited",
        "mkdir src/.git; mkfifo src/deep/fifo; echo '*' >src/.gitignore; chmod 0 src/deep",
        "mv lib ../moved; ln -s ../moved lib; rm src/edited; mkdir -p src/edited/child",
        "echo '* text eol=crlf' >.gitattributes; rm src/edited; chmod +x same",
        "touch lib/extra; touch -d 2000-01-01 lib; mv src/deep src/other; mkdir src/deep",
        "rm src/edited; mkfifo src/edited; rm -r lib; touch lib",
    ],
)
def test_reused_checkout_equals_a_new_one(tmp_path, script):
    repo, reused, new = make_repo(tmp_path / "project", FILES), tmp_path / "a", tmp_path / "b"
    for _ in range(2):  # the second records directories that are too recent for the first
        check_out(repo, reused, "HEAD")
    subprocess.run(["sh", "-ec", script], cwd=reused, check=True)
    commit_files(repo, {"added": ""})
    for directory in (reused, new):
        check_out(repo, directory, "HEAD")
    assert read_tree(reused) == read_tree(new)


def test_unchanged_file_is_rewritten_only_when_attributes_change(tmp_path):
    repo, directory = make_repo(tmp_path / "project", FILES), tmp_path / "checkout"
    check_out(repo, directory, "HEAD")
    change_time = (directory / "same").stat().st_ctime_ns
    check_out(repo, directory, commit_files(repo, {"src/edited": "new\n"}))
    assert (directory / "same").stat().st_ctime_ns == change_time
    check_out(repo, directory, commit_files(repo, {".gitattributes": "same text eol=crlf"}))
    assert (directory / "same").read_bytes() == b"same\r\n"


def test_checkout_with_truncated_listings_is_not_reused(tmp_path):
    repo, directory = make_repo(tmp_path / "project", FILES), tmp_path / "checkout"
    check_out(repo, directory, "HEAD")
    expected_tree = read_tree(directory)
    (directory / "src/extra").touch()
    os.truncate(tmp_path / "checkout.listings", 20)
    check_out(repo, directory, "HEAD")
    assert read_tree(directory) == expected_tree


def test_directory_is_exclusive_and_is_reused_unless_its_user_was_killed(tmp_path):
    with lease_directory(tmp_path, "a") as first, lease_directory(tmp_path, "a") as second:
        assert first != second
        (first / "file").touch()
        checkout_pool.remove_idle_checkouts(tmp_path)
    with lease_directory(tmp_path, "b") as directory:
        assert directory not in (first, second)
    with lease_directory(tmp_path, "a") as directory:
        assert (directory / "file").exists()
    (first.parent / "leased").touch()
    with lease_directory(tmp_path, "a") as directory:
        assert (directory, os.listdir(directory)) == (first, [])


def test_least_recently_used_and_expired_directories_are_removed(tmp_path):
    directories = list[Path]()
    for index in range(checkout_pool.MAX_IDLE_CHECKOUTS + 1):
        with lease_directory(tmp_path, str(index)) as directory:
            directories.append(directory)
        os.utime(directory.parent, (0, directory.stat().st_mtime - 100 + index))
    os.utime(directories[-1].parent, (0, 0))
    checkout_pool.remove_idle_checkouts(tmp_path, checkout_pool.MAX_IDLE_CHECKOUTS)
    assert sorted(tmp_path.glob("*/files")) == sorted(directories[1:-1])
