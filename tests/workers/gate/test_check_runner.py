import os

import pytest

from support import make_repo, run_git
from support.runners import require_program
from travis.supervisor.sandbox import bubblewrap
from travis.traaviis.verification.runners import results
from travis.workers.config import OrchestrationSettings
from travis.workers.gate.check_runner import FAILED_TESTS_PROBLEM, NO_TESTS_PROBLEM, run_checks
from travis.workers.gate.config import GateConfig

FILES = {
    "test_it.py": """import os, unittest
class T(unittest.TestCase):
    def test_pass(self): pass
    def test_result(self):
        if "EXIT" in os.environ: os._exit(0)
        self.fail()
""",
    "it.test.js": 'require("node:test")("passes", () => {});',
    "check.sh": "python -m unittest || true",
}


async def run_command(tmp_path, command, selection=None, sandbox_level=None):
    repository = make_repo(tmp_path / "project", FILES)
    run_git(repository, "update-ref", "refs/remotes/origin/main", "HEAD")
    gate_config = GateConfig(
        repository=str(repository),
        scratch_directory=tmp_path / "scratch",
        settings=OrchestrationSettings(),
        checks=[command],
        timeout_seconds=120,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        sandbox_level=sandbox_level,
    )
    commit = run_git(repository, "rev-parse", "HEAD")
    [check_run] = await run_checks(gate_config, commit, selection=selection)
    return check_run


@pytest.mark.parametrize(
    ("command", "expected_problem"),
    [
        ("sh check.sh", FAILED_TESTS_PROBLEM),
        ("EXIT=1 sh check.sh", NO_TESTS_PROBLEM),
        ("pytest --collect-only", None),
        ("pytest --help && pytest -k pass", None),
        ("PYTHONPATH=. pytest -k pass --junitxml=report.xml", None),
        ("git diff --check main origin/main", None),
    ],
)
async def test_check_result(tmp_path, command, expected_problem):
    assert (await run_command(tmp_path, command)).result.problem == expected_problem


@require_program("node")
@pytest.mark.parametrize("sandbox_level", ["guarded", "strict"])
async def test_hooks_work_in_the_sandbox(tmp_path, sandbox_level):
    if reason := bubblewrap.get_unavailable_reason():
        pytest.skip(reason)
    selection = [
        results.TestSelector("test_it.py", "test_pass"),
        results.TestSelector("it.test.js"),
    ]
    check_run = await run_command(tmp_path, "sh check.sh; node --test", selection, sandbox_level)
    assert check_run.test_outcomes == {
        "test_it.py::T::test_pass": "passed",
        "it.test.js::passes": "passed",
    }
