"""The cache, the delivery of its entries, and the rules for lockfiles."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import commit_files, make_repo, run_git, write_files
from support.gate import make_gate_config
from support.registries import build_registry_settings, require_program
from travis.supervisor.sandbox.bubblewrap import get_unavailable_reason, has_overlays
from travis.supervisor.sandbox.builder import build_workspace_sandbox
from travis.workers.dependencies import cache
from travis.workers.dependencies.delivery import deliver_install, relocate_text, stage_copy
from travis.workers.gate.check_runner import run_checks
from travis.workers.git.checkout_setup import SetupError

SANDBOX_LEVELS = [None] if get_unavailable_reason() else [None, "strict"]


def make_package(*names, **scripts):
    return json.dumps({"dependencies": dict.fromkeys(names, "1.0.0"), "scripts": scripts})


@pytest.mark.parametrize("sandbox_level", SANDBOX_LEVELS)
async def test_checks_cannot_change_the_cache_and_generated_files_follow_the_sources(
    registry, home, sandbox_level
):
    require_program("npm")
    write_files(home, build_registry_settings(registry))
    files = {"package.json": make_package("one", prepare="cp source built"), "source": "old"}
    repo = make_repo(home / "project", files)
    check = "cat built node_modules/one/index.js; echo changed >node_modules/one/index.js"
    base = run_git(repo, "rev-parse", "HEAD")
    config = make_gate_config(repo, check, sandbox_level=sandbox_level, user_commit=base)
    for commit, text in ((base, "old"), (commit_files(repo, {"source": "new"}), "new")):
        (check_run,) = await run_checks(config, commit)
        assert check_run.result.output == f"{text}module.exports = 'one'\n"


async def test_a_stale_lockfile_is_an_error_only_if_the_worker_made_it_stale(registry, home):
    require_program("npm")
    write_files(home, build_registry_settings(registry))
    repo = write_files(home / "project", {"package.json": make_package("one")})
    subprocess.run(["npm", "install", "--package-lock-only"], cwd=repo, check=True)
    base = run_git(make_repo(repo, {}), "rev-parse", "HEAD")
    commit = commit_files(repo, {"package.json": make_package("one", "two")})
    check = "test -d node_modules/two"
    with pytest.raises(SetupError, match=r"lockfile does not match .* `npm install"):
        await run_checks(make_gate_config(repo, check, user_commit=base), commit)
    (check_run,) = await run_checks(make_gate_config(repo, check, user_commit=commit), commit)
    assert check_run.result.passed


@pytest.mark.parametrize("is_staged", [False, True])
def test_delivery_relocates_paths_and_follows_no_symlink_of_the_checkout(tmp_path, is_staged):
    entry, checkout, outside = tmp_path / "entry", tmp_path / "checkout", tmp_path / "outside"
    files = {".venv/app.pth": "/old/src", ".venv/binary": "\0/old", "a/node_modules/file": ""}
    files_directory = write_files(cache.get_files_directory(entry), files)
    (files_directory / ".venv/link").symlink_to("/old/src")
    for directory in (checkout, outside):
        directory.mkdir()
    (checkout / "a").symlink_to(outside)
    (checkout / ".venv").symlink_to(outside)
    record = cache.InstallRecord(
        command="",
        install_directory="/old",
        output_paths=[".venv", "a/node_modules"],
        relocated_paths=list(cache.find_relocated_paths(files_directory, Path("/old"))),
    )
    if is_staged:
        stage_copy(entry)
        staged_inode = (entry / "staged/.venv/binary").stat().st_ino
    assert deliver_install(entry, record, checkout, None) == []
    assert not is_staged or (checkout / ".venv/binary").stat().st_ino == staged_inode
    assert (checkout / ".venv/binary").stat().st_nlink == 1
    assert list(entry.glob("*/")) == [files_directory]
    assert (checkout / ".venv/app.pth").read_text() == f"{checkout}/src"
    assert (checkout / ".venv/link").readlink() == checkout / "src"
    assert (checkout / ".venv/binary").read_text() == "\0/old"
    assert (files_directory / ".venv/app.pth").read_text() == "/old/src"
    assert not list(outside.iterdir())


def test_a_check_cannot_rename_the_parent_of_a_mounted_install(home):
    if not has_overlays():
        pytest.skip("needs bubblewrap with overlays")
    write_files(home, {"entry/file": "", "checkout/app/node_modules/file": "", "checkout/a": ""})
    checkout, target = home / "checkout", str(home / "checkout/app/node_modules")
    sandbox = build_workspace_sandbox(
        checkout, "guarded", project=checkout, private_directory=home / "private", env=os.environ
    ).add_overlay_mounts([(str(home / "entry"), target), (target, target)])
    subprocess.run(sandbox.wrap_command(["sh", "-c", "mv app moved; mv a b"], checkout))
    assert sorted(os.listdir(checkout)) == ["app", "b"]


def test_a_relocated_script_runs_from_a_path_with_a_space(tmp_path):
    directory = tmp_path / "my project"
    directory.mkdir()
    (directory / "python").symlink_to(os.path.realpath(sys.executable))
    content = relocate_text(b"#!/old/python\nprint('ok')\n", b"/old", bytes(directory))
    (script := write_files(tmp_path, {"script": content}) / "script").chmod(0o755)
    assert subprocess.check_output([script]) == b"ok\n"


def test_entries_beyond_the_limit_are_removed_unless_recently_used():
    directory = cache.get_cache_directory() / "installs"
    idle_hours = [*range(13), 30, 24 * 15]
    for hours in idle_hours:
        (directory / str(hours)).mkdir(parents=True)
        os.utime(directory / str(hours), (time.time() - hours * 3600,) * 2)
    cache.remove_unused_entries()
    assert sorted(int(path.name) for path in directory.glob("*/")) == idle_hours[:13]
