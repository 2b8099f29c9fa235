"""Runs that overlap cannot affect each other, and isolation does not change a verdict."""

import socket

import pytest
import trio

from support import make_repo, run_git
from support.gate import commit_edit, make_gate_config, verify_edit
from travis.mailbox.records import MutationResult
from travis.supervisor.sandbox import bubblewrap
from travis.workers.config import OrchestrationSettings
from travis.workers.gate import early_runs, paired_runs
from travis.workers.gate.baseline import run_baseline
from travis.workers.gate.check_runner import run_checks
from travis.workers.gate.verifier import verify_commit

pytestmark = pytest.mark.skipif(not bubblewrap.has_overlays(), reason="needs sandbox overlays")

TEST_SOURCE = """import socket, unittest, calc
class Test(unittest.TestCase):
    def test_one(self):
        {statement}
        self.assertEqual(calc.ONE, 1)
"""


@pytest.fixture
def server_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


async def test_isolated_run_shares_no_port_path_or_database(tmp_path, monkeypatch, server_port):
    (cache_directory := tmp_path / "cache").mkdir()
    (cache_directory / "secret").write_text("secret")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_directory))
    script = f"""import socket
socket.create_server(("127.0.0.1", {server_port}))
open("{cache_directory}/shared", "w")
assert socket.socket(socket.AF_UNIX).connect_ex("{cache_directory}/redis.sock")
"""
    repo = make_repo(tmp_path / "project", {"check.py": script})
    gate_config = make_gate_config(
        repo,
        "python check.py && ! grep secret $XDG_CACHE_HOME/secret",
        sandbox_level="guarded",
        hidden_paths=[str(cache_directory / "secret")],
    )
    with socket.create_server(str(cache_directory / "redis.sock"), family=socket.AF_UNIX):
        commit = run_git(repo, "rev-parse", "HEAD")
        [check_run] = await run_checks(gate_config, commit, is_isolated=True)
    assert check_run.result.passed, check_run.result.output
    assert not (cache_directory / "shared").exists()


@pytest.mark.parametrize(
    ("statement", "expected_runs"),
    [
        ("pass", [True]),
        ("socket.create_connection({address}).close()", [True, False]),
        ("socket.socket().connect_ex({address}) and self.skipTest('offline')", [True, False]),
    ],
)
async def test_commit_runs_again_without_isolation_if_it_needs_a_server(
    tmp_path, monkeypatch, server_port, statement, expected_runs
):
    isolation_flags, isolated_finished = [], trio.Event()
    load_base_runs = paired_runs.load_base_runs

    async def load_after_isolated_run(*args):
        await isolated_finished.wait()
        return await load_base_runs(*args)

    async def record_run(*args, is_isolated=False):
        isolation_flags.append(is_isolated)
        check_runs = await run_checks(*args, is_isolated=is_isolated)
        isolated_finished.set()
        return check_runs

    monkeypatch.setattr(paired_runs, "load_base_runs", load_after_isolated_run)
    monkeypatch.setattr(paired_runs, "run_checks", record_run)
    statement = statement.format(address=("127.0.0.1", server_port))
    edit = {"calc.py": "ONE = 1\n", "test_calc.py": TEST_SOURCE.format(statement=statement)}
    findings = await verify_edit(
        tmp_path,
        {"calc.py": "ONE = 0\n"},
        edit,
        "python -m unittest",
        sandbox_level="guarded",
        settings=OrchestrationSettings(),
    )
    assert (findings.status, isolation_flags) == ("verified", expected_runs)
    assert findings.mutation == MutationResult(killed_count=1)


async def test_run_with_the_old_tests_overlaps_that_of_the_commit(tmp_path, monkeypatch):
    full_run_flags, run_variant = [], early_runs.run_variant

    async def record_run(gate_config, base, commit, tree, commands, selection=None, **options):
        if selection is None:
            full_run_flags.append(options.get("is_isolated", False))
        return await run_variant(gate_config, base, commit, tree, commands, selection, **options)

    monkeypatch.setattr(early_runs, "run_variant", record_run)
    monkeypatch.setattr(early_runs, "_MIN_CHECK_SECONDS", 0)
    files = {"calc.py": "ONE = 1\nTWO = 0\n", "test_calc.py": TEST_SOURCE.format(statement="pass")}
    edit = "sed -i s/0/2/ calc.py; sed -i 's/pass/assert calc.TWO == 2/' test_calc.py"
    repo, task, commit = commit_edit(tmp_path, files, edit)
    gate_config = make_gate_config(
        repo, "python -m unittest", sandbox_level="guarded", cache_directory=tmp_path / "cache"
    )
    await run_baseline(gate_config, task.base)
    findings = await verify_commit(gate_config, task, commit, str(repo), True)
    assert (findings.status, full_run_flags) == ("verified", [True])
    assert "also with the base's tests in test_calc.py" in findings.reason
