"""Commits are signed for publication when git's settings say so."""

import shutil
import subprocess
import tempfile

import pytest

from support import commit_files, make_repo, run_git
from support.handoffs import (
    FIX_CALL,
    REPORT_CALL,
    make_calc_project,
    start_test_run,
    wait_for_task_views,
)
from travis.errors import TravisError
from travis.ui.demo.mock_model_server import MockToolCall
from travis.workers import api
from travis.workers.git.signatures import find_signed_copy, require_signing_key, sign_commits
from travis.workers.operations.audit import audit_run


@pytest.fixture(params=["ssh", "openpgp"])
def signing_repo(request, tmp_path, monkeypatch):
    """A repository with a signing key, and with `commit.gpgSign` not yet set."""
    program = {"ssh": "ssh-keygen", "openpgp": "gpg"}[request.param]
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    repo = make_repo(tmp_path / "repo", {"file": ""})
    run_git(repo, "config", "gpg.format", request.param)
    if request.param == "ssh":
        configure_ssh_key(repo, tmp_path / "key")
        yield repo
        return
    with tempfile.TemporaryDirectory() as key_directory:  # its socket needs a short path
        monkeypatch.setenv("GNUPGHOME", key_directory)
        options = ["--batch", "--quiet", "--passphrase=", "--quick-generate-key"]
        subprocess.run(["gpg", *options, "user@example.invalid", "ed25519", "sign"], check=True)
        run_git(repo, "config", "user.signingKey", "user@example.invalid")
        yield repo
        subprocess.run(["gpgconf", "--kill", "gpg-agent"], check=True)


def configure_ssh_key(repo, key_path):
    signers_path = repo.parent / "signers"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key_path], check=True)
    signers_path.write_text(f"user {key_path.with_suffix('.pub').read_text()}")
    run_git(repo, "config", "gpg.format", "ssh")
    run_git(repo, "config", "user.signingKey", key_path)
    run_git(repo, "config", "gpg.ssh.allowedSignersFile", signers_path)


def test_signed_copies_keep_the_content_and_are_made_once(signing_repo):
    repo, base = signing_repo, run_git(signing_repo, "rev-parse", "HEAD")
    first = commit_files(repo, {"a": ""}, "Première\n\nBody")
    run_git(repo, "switch", "-qc", "side", base)
    commit_files(repo, {"b": ""})
    run_git(repo, "merge", "-q", "--no-edit", first)
    merge = run_git(repo, "rev-parse", "HEAD")
    assert sign_commits(repo, merge, base) == merge

    run_git(repo, "config", "commit.gpgSign", "yes")
    signed_first, signed_merge = sign_commits(repo, first, base), sign_commits(repo, merge, base)
    assert run_git(repo, "log", "--format=%G?", "--topo-order", signed_merge).split() == [*"GGGN"]
    log_args = ("log", "--topo-order", "--format=%T %an %ae %ad %B")
    assert run_git(repo, *log_args, signed_merge) == run_git(repo, *log_args, merge)
    assert run_git(repo, "rev-parse", f"{signed_merge}^2") == signed_first
    assert {sign_commits(repo, commit, base) for commit in (merge, signed_merge)} == {signed_merge}
    assert (find_signed_copy(repo, first), find_signed_copy(repo, base)) == (signed_first, None)


def test_a_missing_key_or_program_is_found_without_signing(signing_repo):
    run_git(repo := signing_repo, "config", "commit.gpgSign", "true")
    require_signing_key(repo)
    run_git(repo, "config", "user.signingKey", "absent-key")
    with pytest.raises(TravisError, match="absent-key"):
        require_signing_key(repo)
    run_git(repo, "config", f"gpg.{run_git(repo, 'config', 'gpg.format')}.program", "absent")
    with pytest.raises(TravisError, match="the signing program absent is not installed"):
        require_signing_key(repo)
    run_git(repo, "config", "commit.gpgSign", "false")
    require_signing_key(repo)


def test_an_unusable_key_is_an_error(tmp_path):
    repo = make_repo(tmp_path / "repo", {"file": ""})
    commit = commit_files(repo, {"a": ""})
    for setting in ("commit.gpgSign true", "gpg.format ssh", "user.signingKey /missing"):
        run_git(repo, "config", *setting.split())
    with pytest.raises(TravisError, match="Unlock your key"):
        sign_commits(repo, commit, "HEAD^")
    assert find_signed_copy(repo, commit) is None
    with pytest.raises(TravisError, match="so the work could not land"):
        start_test_run(repo)


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="ssh-keygen is not installed")
def test_landed_work_is_signed_with_a_key_that_the_worker_cannot_read(model, home, tmp_path):
    repo = make_calc_project(tmp_path)
    configure_ssh_key(repo, key_path := home / "signing key")
    run_git(repo, "config", "--global", "commit.gpgSign", "true")
    command = f"git commit -qam Fix; cat '{key_path}' | wc -c > key-size.txt"
    model.script = [FIX_CALL, MockToolCall("bash", command=command), REPORT_CALL]
    store, run = start_test_run(repo)
    (task,) = wait_for_task_views(store, run)
    assert api.land_tasks(store, run).landed
    assert run_git(repo, "log", "--format=%G?").split() == [*"GGN"]
    assert (repo / "key-size.txt").read_text() == "0\n"
    assert api.clean_worktrees(store, [run])[0].removed
    run_git(repo, "reflog", "expire", "--expire=now", "--all")
    run_git(repo, "gc", "--quiet", "--prune=now")
    assert run_git(repo, "diff", task.commit, "HEAD") == ""
    assert audit_run(store, run.id).problems == []
