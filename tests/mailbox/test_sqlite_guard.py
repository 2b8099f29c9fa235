"""The guard that every test runs under detects what it is meant to."""

import subprocess
import sys

import pytest

PREAMBLE = """
import pathlib, subprocess, sys, trio
from travis.mailbox.async_store import AsyncStore
from travis.mailbox.records import Run
from travis.mailbox.store import Store
store = Store(pathlib.Path(sys.argv[1]))
"""


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("async def main(): store.find(Run)\ntrio.run(main)", "called in a trio task"),
        ("with store.write_transaction(): subprocess.run('true')", "in a write transaction"),
        ("trio.run(AsyncStore(store).find, Run); subprocess.run('true')", None),
    ],
    ids=["query on the loop", "subprocess under the write lock", "query in a thread"],
)
def test_guard_records_violations_in_subprocesses(
    tmp_path, sqlite_violations_path, script, expected
):
    program = tmp_path / "travis234"
    program.write_text(PREAMBLE + script)
    subprocess.run([sys.executable, "-P", program, tmp_path], check=True)
    assert sqlite_violations_path.exists() == bool(expected)
    if expected:
        assert expected in sqlite_violations_path.read_text()
        sqlite_violations_path.unlink()
