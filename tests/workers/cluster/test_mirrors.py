"""Sending a repository to a machine as bundles."""

import random

import pytest

from support import commit_files, make_repo, run_git, write_files
from support.record_builders import add_run
from support.replicas import add_placed_worker, send_repository
from travis.git import find_commit
from travis.mailbox.records import Dispatch, Prompt
from travis.workers import api
from travis.workers.cluster import mirrors, seeds
from travis.workers.forge.feedback import build_conflict_feedback, format_round_prompt


@pytest.mark.parametrize("kind", ["sha1", "sha256", "shallow"])
def test_repository_travels_once_and_then_only_new_commits_do(kind, tmp_path):
    (repo := tmp_path / "my project").mkdir()
    run_git(repo, "init", "-q", f"--object-format={'sha256' if kind == 'sha256' else 'sha1'}")
    commit_files(repo, {"old": "1"})
    commit_files(repo, {"data.bin": random.Random(1).randbytes(100_000)})
    if kind == "shallow":
        run_git(tmp_path, "clone", "-q", "--depth=1", repo.as_uri(), "shallow")
        repo = tmp_path / "shallow"
    run_git(repo, "tag", "-a", "-m", "Release", "v1")
    private_commit = run_git(repo, "commit-tree", "-m", "Private", "-p", "HEAD", "HEAD^{tree}")
    run_git(repo, "branch", "private", private_commit)

    spec, (first_size,) = send_repository(repo, "run_1")
    assert send_repository(repo, "run_1")[1] == send_repository(repo, "run_2")[1] == []
    commit_files(repo, {"new": "2"})
    _, (second_size,) = send_repository(repo, "run_3")

    mirror = mirrors.get_mirror_path(spec.name)
    assert first_size > 100_000 and second_size < first_size / 100
    assert run_git(mirror, "describe") == run_git(repo, "describe")
    assert run_git(mirror, "rev-list", "HEAD") == run_git(repo, "rev-list", "HEAD")
    assert (mirror.name, find_commit(mirror, private_commit)) == (repo.name, None)
    assert run_git(repo, "for-each-ref", "refs/travis234") == ""


def test_untrusted_settings_and_ignored_files_do_not_travel(tmp_path):
    repo = make_repo(
        tmp_path / "project", {".gitignore": ".env\n.husky/_\n", ".husky/pre-commit": ""}
    )
    files = {".env": "KEY=1", ".travis234/settings.json": "{}", ".husky/_/pre-commit": "launcher"}
    write_files(repo, files)
    run_git(repo, "config", "core.hooksPath", ".husky/_")
    mirror = mirrors.get_mirror_path(send_repository(repo, "run_1")[0].name)
    assert [name for name in files if (mirror / name).exists()] == [".husky/_/pre-commit"]
    assert run_git(mirror, "config", "core.hooksPath") == ".husky/_"


def test_worker_gets_the_commit_that_pull_request_feedback_tells_it_to_merge(tmp_path):
    repo, store = make_repo(tmp_path / "project", {"file": "1"}), api.open_store()
    worker = add_placed_worker(store, repo, add_run(store, repository=str(repo)))
    spec, _ = send_repository(repo, worker.run_id)
    commit_files(repo, {"file": "2"})
    new_base = run_git(repo, "rev-parse", "HEAD")
    prompt = format_round_prompt(1, [build_conflict_feedback("id", worker.launch.base, new_base)])
    store.update(store.find_last(Dispatch), prompt=Prompt(prompt=prompt))
    command = seeds.build_start_command(store, worker.slot, worker.id, spec)
    assert seeds.list_start_commits(command) == [worker.launch.base, new_base]
