"""The command that the two launchers build, as a fake docker receives it."""

import csv
import os
import re
import shutil
import subprocess

import pytest

from support import BIN_DIRECTORY, REPOSITORY_ROOT, write_files

LAUNCHERS = {
    "python": [BIN_DIRECTORY / "travis234", "--sandbox", "docker"],
    "npm": [shutil.which("node"), REPOSITORY_ROOT / "container/npm/travis234.js"],
}
DOCKER = """#!/bin/sh
printf '%s\\0' "$@"
for word; do case $word in --env-file=*) /bin/cat "${word#*=}" >&2; esac; done
exit 7
"""


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    write_files(tmp_path, {"bin/docker": DOCKER, 'my, "case"/.env': "FOUND=1"})
    (tmp_path / "bin/docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return tmp_path.resolve() / 'my, "case"'


def run_launcher(launcher, cwd, *args):
    if not LAUNCHERS[launcher][0]:
        pytest.skip("node is not on PATH")
    argv = [*LAUNCHERS[launcher], *args]
    result = subprocess.run(argv, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    result.docker_args = re.sub(r"/dev/fd/\d+", "/dev/fd/N", result.stdout).split("\0")[:-1]
    return result


each_launcher = pytest.mark.parametrize("launcher", LAUNCHERS)


@each_launcher
def test_container_is_unprivileged_with_minimal_mounts(launcher, workspace, home, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "of-this-machine")
    result = run_launcher(launcher, workspace, "-t", "read", "a b", "--", "--cwd", "x")
    assert result.returncode == 7 and result.docker_args[0] == "run"
    assert result.docker_args[-9:] == [
        *("--pull=never", "--", "travis234:local", "-t", "read", "a b", "--", "--cwd", "x")
    ]
    user = f"--user={os.getuid()}:{os.getgid()}"
    assert {"--rm", "--cap-drop=ALL", "--security-opt=no-new-privileges", user} <= set(
        result.docker_args
    )
    mounts = csv.reader(arg[8:] for arg in result.docker_args if arg.startswith("--mount="))
    assert list(mounts) == [
        ["type=bind", f"source={workspace}", f"target={workspace}"],
        ["type=bind", f"source={home}/.travis234/sandbox-home", "target=/travis-home"],
        [
            "type=bind",
            *(f"{end}={workspace}/.travis234" for end in ("source", "target")),
            "readonly",
        ],
    ]
    assert not re.search("OPENAI|env-file|--tty", result.stdout)


@each_launcher
def test_dotenv_is_passed_outside_the_command_line(launcher, workspace, tmp_path):
    write_files(
        tmp_path, {"keys": "\ufeff# mine\r\nexport A=\"se cret\"\r\nB='$A' # why\r\nC=\r\n"}
    )
    result = run_launcher(launcher, tmp_path, f"--cwd={workspace.name}", "--dotenv", "keys", "hi")
    assert result.stderr == "A=se cret\nB=$A\n" and result.docker_args[-2:] == [
        "travis234:local",
        "hi",
    ]
    assert "cret" not in result.stdout and "keys" not in result.stdout


def test_both_launchers_build_the_same_command(workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAVIS234_IMAGE", "weaker")
    monkeypatch.setenv("TRAVIS234_SANDBOX_IMAGE", "travis234:kali")
    monkeypatch.setenv("TRAVIS234_SANDBOX_HOME", "~/cases")
    args = ("--model", "m", "--cwd", workspace, "--dotenv", workspace / ".env", "-c", "-", "")
    python, npm = (run_launcher(launcher, tmp_path, *args).docker_args for launcher in LAUNCHERS)
    assert python == npm and python[-7:] == ["--", "travis234:kali", "--model", "m", "-c", "-", ""]
    assert "--pull=never" not in python


@each_launcher
def test_launch_error_names_the_cause(launcher, workspace, home, tmp_path):
    write_files(workspace, {"long": 'KEY="a\nb"'})
    cases = {
        "would see all of": ("--cwd", home),
        "is not a ": ("--cwd", "absent"),
        "KEY on one line": ("--dotenv", "long"),
        "missing": ("--dotenv", "missing"),
        "needs docker": (),
    }
    for cause, args in cases.items():
        if not args:
            (tmp_path / "bin/docker").unlink()
        result = run_launcher(launcher, workspace, *args)
        assert (result.returncode, result.docker_args) == (2, []) and cause in result.stderr


@each_launcher
def test_host_executed_files_are_mounted_read_only(launcher, workspace, home):
    write_files(home, {"secret": "", "repo/.git/config": ""})
    repo = home / "repo"
    (repo / ".mcp.json").symlink_to(home / "secret")
    mounts = [w for w in run_launcher(launcher, repo).docker_args if w.startswith("--mount")][2:]
    assert [mount.partition(f"target={repo}/")[2] for mount in mounts] == [
        ".git",
        ".git/config,readonly",
        ".git/hooks,readonly",
        ".travis234,readonly",
    ]
