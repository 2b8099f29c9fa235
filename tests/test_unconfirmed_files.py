import os
import subprocess
import sys

import pytest

from support import write_files
from travis.errors import TravisError
from travis.unconfirmed_files import (
    close_sandbox_sessions,
    confirm_paths,
    find_unconfirmed_paths,
    is_unconfirmed,
    record_sandbox_session,
)


def test_only_content_that_changed_during_the_session_is_unconfirmed(tmp_path):
    write_files(tmp_path, {".env": "A=1", ".mcp.json": "{}"})
    record_sandbox_session(tmp_path, [str(tmp_path / ".travis234")])
    write_files(tmp_path, {".env": "A=1", ".mcp.json": "[]", ".travis234/settings.json": "{}"})
    assert find_unconfirmed_paths(tmp_path) == [tmp_path / ".mcp.json"]
    close_sandbox_sessions([os.getpid()])
    write_files(tmp_path, {".env": "A=2", ".mcp.json": "[1]"})
    assert confirm_paths(tmp_path) == [tmp_path / ".mcp.json"]
    assert find_unconfirmed_paths(tmp_path) == []


def test_change_after_a_confirmation_during_the_session_is_unconfirmed(tmp_path):
    record_sandbox_session(tmp_path, [])
    write_files(tmp_path, {".env": "A=1"})
    confirm_paths(tmp_path)
    assert not is_unconfirmed(tmp_path / ".env")
    write_files(tmp_path, {".env": "A=2"})
    assert is_unconfirmed(tmp_path / ".env")


@pytest.mark.parametrize("name", ["renamed", os.fsdecode(b"\xff")])
def test_renamed_directory_is_detected_after_a_crash(tmp_path, name):
    write_files(tmp_path, {"fixture/.env": "A=1"})
    code = "import pathlib, travis.unconfirmed_files as module\n"
    code += "module.record_sandbox_session(pathlib.Path.cwd(), [])"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    path = (tmp_path / "fixture").rename(tmp_path / name) / ".env"
    assert is_unconfirmed(path)  # this closes the session
    assert is_unconfirmed(path)


def test_corrupt_history_is_an_error(tmp_path, home):
    write_files(home, {".travis234/agent/sandbox-sessions.json": "{"})
    with pytest.raises(TravisError, match=r"sandbox-sessions\.json"):
        is_unconfirmed(write_files(tmp_path, {".env": ""}) / ".env")
