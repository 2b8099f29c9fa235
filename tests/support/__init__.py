"""Helpers that tests in several directories share."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from support.commands import build_command_prefix

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
BIN_DIRECTORY = Path(sys.executable).parent
TOOLS_DIRECTORY = Path(sys.prefix, "tools")  # filled by scripts/setup-test-tools
CONDA_BIN_DIRECTORY = TOOLS_DIRECTORY / "conda/bin"


def get_fixture_path(relative_path):
    """Return the path of a reference fixture. Skip the test if the checkout has none beside it."""
    fixtures_directory = REPOSITORY_ROOT.parent / "shared" / "fixtures"
    if not fixtures_directory.exists():
        pytest.skip("the reference data in ../shared/fixtures is absent")
    path = fixtures_directory / relative_path
    assert path.exists(), f"the reference data has no {relative_path}"
    return path


def run_cli(program, *args, cwd=None, env=None, stdin="", timeout=120):
    """Run the installed command `program`, and assert that it prints no traceback."""
    env = {**os.environ, **(env or {})}
    completed_process = subprocess.run(
        [*build_command_prefix(BIN_DIRECTORY / program, env), *map(str, args)],
        cwd=cwd,
        env=env,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert "Traceback (most recent call last)" not in completed_process.stderr, (
        completed_process.stderr
    )
    return completed_process


def run_git(directory, *args):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, *args], cwd=directory, text=True).strip()


def write_files(directory, files):
    for name, content in files.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def commit_files(directory, files, message="change"):
    write_files(directory, files)
    run_git(directory, "add", "--all")
    run_git(directory, "commit", "--quiet", "--message", message)
    return run_git(directory, "rev-parse", "HEAD")


def make_repo(directory, files):
    directory.mkdir(parents=True, exist_ok=True)
    run_git(directory, "init", "--quiet", "--initial-branch", "main")
    commit_files(directory, files, "start")
    return directory


def wait_until(condition, timeout_seconds=60):
    """Wait for `condition()` to be true, and return it."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} was false after {timeout_seconds} s"
        time.sleep(0.02)
    return result


def is_running(pid):
    import psutil

    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _load_settings():
    path = Path.home() / ".travis234/agent/settings.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_text())
    return {}


def save_settings(**settings):
    """Write the user's settings.json. The paths of `allow_sandbox_writes` stay writable."""
    if writable := _load_settings().get("orchestration", {}).get("writable"):
        settings["orchestration"] = {"writable": writable} | settings.get("orchestration", {})
    write_files(Path.home(), {".travis234/agent/settings.json": json.dumps(settings)})


def allow_sandbox_writes(directory):
    """Add `directory` to `orchestration.writable`, to share files with a worker."""
    settings = _load_settings()
    writable = settings.setdefault("orchestration", {}).setdefault("writable", [])
    if str(directory) not in writable:
        writable.append(str(directory))
        save_settings(**settings)
