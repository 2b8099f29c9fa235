"""Pushes to a bare repository, with real git."""

import shutil

import pytest

from support import commit_files, run_git
from travis.errors import TravisError
from travis.workers.forge.remotes import RemoteRepository

BRANCH = "travis234/1/work"


@pytest.fixture
def bare(repo, tmp_path):
    path = tmp_path / "remote.git"
    run_git(repo, "clone", "--quiet", "--bare", ".", str(path))
    run_git(repo, "remote", "add", "origin", path.as_uri())
    return path


def test_push_sends_no_tag_and_fails_if_branch_was_reset_meanwhile(repo, bare):
    remote, base = RemoteRepository(repo, "origin"), run_git(repo, "rev-parse", "HEAD")
    first_commit, second_commit = (commit_files(repo, {"a.txt": text}) for text in "12")
    run_git(repo, "config", "push.followTags", "true")
    run_git(repo, "tag", "--message", "private", "v1", first_commit)
    remote.push_commit(first_commit, BRANCH, None)
    assert (remote.fetch_branch(BRANCH), run_git(bare, "tag")) == (first_commit, "")
    run_git(bare, "update-ref", f"refs/heads/{BRANCH}", base)
    with pytest.raises(TravisError) as error_info:
        remote.push_commit(second_commit, BRANCH, first_commit)
    assert (error_info.value.code, remote.fetch_branch(BRANCH)) == ("forge_unavailable", base)


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="git-lfs is not installed")
def test_push_uploads_lfs_files(repo, bare):
    run_git(repo, "lfs", "install", "--local")
    commit = commit_files(repo, {".gitattributes": "*.bin filter=lfs\n", "a.bin": "content"})
    RemoteRepository(repo, "origin").push_commit(commit, BRANCH, None)
    assert [path.read_text() for path in bare.glob("lfs/objects/*/*/*")] == ["content"]
