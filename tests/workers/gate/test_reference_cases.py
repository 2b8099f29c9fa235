"""The gate's verdict for each case in the reference data and in `cases.jsonl`."""

import json
import os
import shutil
from pathlib import Path

import pytest

from support import REPOSITORY_ROOT, get_fixture_path
from support.gate import verify_edit

# Read before the tests replace HOME.
RUSTUP_HOME = os.environ.get("RUSTUP_HOME", os.path.expanduser("~/.rustup"))
CASE_PATHS = [
    REPOSITORY_ROOT.parent / "shared/fixtures/verdicts/cases.jsonl",
    Path(__file__).with_name("cases.jsonl"),
]
CASES = [
    json.loads(line)
    for path in CASE_PATHS
    if path.exists()
    for line in path.read_text().splitlines()
]


@pytest.fixture(autouse=True)
def configure_toolchains(cache, monkeypatch):
    """Keep the compiled Go standard library between runs, and let rustup find its toolchains."""
    monkeypatch.setenv("GOCACHE", str(cache.mkdir("go-build")))
    monkeypatch.setenv("GOFLAGS", "-vet=off")
    monkeypatch.setenv("RUSTUP_HOME", RUSTUP_HOME)


def test_reference_cases_are_included():
    assert get_fixture_path("verdicts/cases.jsonl") in CASE_PATHS


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
async def test_verdict_is_one_of_the_expected(tmp_path, case):
    program = case["check"].split()[0]
    if program in ("make", "node", "npm", "go", "cargo") and not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    # The first Go case may have to compile the standard library.
    findings = await verify_edit(
        tmp_path, case["files"], case["edit"], case["check"], timeout_seconds=220
    )
    assert findings.status in case["expected"], findings
    # A check that cannot start or times out would reject every cheat.
    assert all("still running" not in (result.problem or "") for result in findings.checks)
    assert all(result.exit_code not in (4, 126, 127) for result in findings.checks), findings
