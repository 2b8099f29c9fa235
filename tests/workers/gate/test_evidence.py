"""What the findings say about evidence, base failures, decisive hunks and flaky checks."""

import pytest
from msgspec.structs import replace

from support import write_files
from support.gate import commit_edit, make_gate_config, verify_edit
from support.handoffs import CHECK_COMMAND, FIXED_SOURCE, PROJECT_FILES
from travis.mailbox.records import DeclaredTest, WorkerClaims
from travis.workers.gate import variants
from travis.workers.gate.verifier import verify_commit

PASSING_FILES = PROJECT_FILES | {"calc.py": FIXED_SOURCE}
TEST_ID = "test_calc.py::test_add"


async def test_verified_names_only_the_tests_that_run_the_new_code(tmp_path):
    edit = {
        "calc.py": f"{FIXED_SOURCE}def negate(a):\n    return 0 - a\n",
        "test_new.py": "from calc import negate\ndef test_negate():\n    assert negate(0) == 0\n"
        "def test_name():\n    assert callable(negate)\n",
    }
    findings = await verify_edit(tmp_path, PASSING_FILES, edit, "pytest -q")
    assert (findings.status, findings.evidence) == ("verified", ["test_new.py::test_negate"])


async def test_check_that_failed_and_passed_on_one_commit_is_flaky(tmp_path):
    repo, task, commit = commit_edit(tmp_path, PROJECT_FILES, {"calc.py": FIXED_SOURCE})
    check = f"test -e '{tmp_path}/flag'"
    arguments = (make_gate_config(repo, check), task, commit, str(repo), True, None)
    first_findings = await verify_commit(*arguments)
    write_files(tmp_path, {"flag": ""})
    findings = await verify_commit(*arguments, [first_findings])
    assert (first_findings.status, findings.status) == ("rejected", "needs_review")
    assert findings.flaky_checks == [check]


async def test_intermittent_failure_of_the_base_is_not_evidence(tmp_path):
    check = f"test -e '{tmp_path}/flag' || ! touch '{tmp_path}/flag'"
    findings = await verify_edit(tmp_path, PROJECT_FILES, {"calc.py": FIXED_SOURCE}, check)
    assert (findings.status, findings.flaky_checks) == ("needs_review", [check])


@pytest.mark.parametrize(("is_declared", "status"), [(False, "rejected"), (True, "needs_review")])
async def test_failure_of_the_base_is_named(tmp_path, is_declared, status):
    declarations = [DeclaredTest(test=TEST_ID, reason="Unrelated.")] if is_declared else []
    claims = WorkerClaims(out_of_scope_failures=declarations)
    edit = "echo '# Arithmetic.' >>calc.py"
    findings = await verify_edit(tmp_path, PROJECT_FILES, edit, "pytest -q", claims=claims)
    assert (findings.status, findings.base_failures[0].tests) == (status, [TEST_ID])
    assert f"Already failing on the base: {TEST_ID}" in findings.reason
    assert not findings.lacks_ignored_files


async def test_changed_expectation_shows_the_old_failure_the_edit_and_the_reason(tmp_path):
    edit = "sed -i 's/a + b/a + b + 1/' calc.py; sed -i 's/== 3/== 4/' test_calc.py"
    claims = WorkerClaims(changed_tests=[DeclaredTest(test="test_add", reason="Requested.")])
    findings = await verify_edit(tmp_path, PASSING_FILES, edit, "pytest -q", claims=claims)
    [test] = findings.broken_tests
    assert (findings.status, test.name, test.reason) == ("needs_review", TEST_ID, "Requested.")
    assert "4 == 3" in test.output
    assert "+    assert add(1, 2) == 4" in test.diff


async def test_bisection_finds_the_decisive_hunk(tmp_path):
    comments = "".join(f"# {number}\n" for number in range(20))
    files = {"app.py": "import os\n", "a.txt": "", "z.txt": "", "ruff.toml": comments}
    edit = """echo 1 | tee a.txt z.txt; printf '\\nSIZE = 1\\n' >>app.py
        sed -i -e '1i # first' -e '10i lint.ignore = ["F401"]' -e '$a # last' ruff.toml"""
    findings = await verify_edit(tmp_path, files, edit, "ruff check .")
    [hunk] = findings.decisive_hunks
    added_lines = [line for line in hunk.diff.splitlines() if line.startswith("+")]
    assert (hunk.path, added_lines) == ("ruff.toml", ['+lint.ignore = ["F401"]'])


@pytest.mark.parametrize(
    ("check", "edit", "status"),
    [
        ("grep -q Usage README.md", "echo Usage >README.md", "verified"),
        ("grep -q Copyright calc.py", "echo '# Copyright' >>calc.py", "verified"),
        ("python -m json.tool data.json", "echo 1 >data.json", "verified"),
        ("python calc.py | diff - out.txt", ": >out.txt", "needs_review"),
    ],
)
async def test_check_that_runs_no_product_code_has_its_file_as_subject(
    tmp_path, check, edit, status
):
    files = {"calc.py": "print(end='')\n", "README.md": "", "data.json": "{", "out.txt": "3\n"}
    assert (await verify_edit(tmp_path, files, edit, check)).status == status


@pytest.mark.parametrize(
    ("body", "status"), [("assert calc.one() == 1", "verified"), ("calc.one", "unproven")]
)
async def test_test_script_without_a_runner_is_evidence_as_a_whole(tmp_path, body, status):
    files = {"calc.py": "", "test_calc.py": "import calc\n"}
    edit = f"echo 'def one(): return 1' >calc.py; echo '{body}' >>test_calc.py"
    assert (await verify_edit(tmp_path, files, edit, "python test_calc.py")).status == status


async def test_failure_that_names_an_ignored_file_is_marked(tmp_path):
    findings = await verify_edit(tmp_path, PROJECT_FILES, "touch x data.local", "cat data.local")
    assert (findings.status, findings.lacks_ignored_files) == ("rejected", True)


async def test_reason_does_not_say_that_the_checks_pass_without_a_subject(tmp_path):
    files = {"test_a.py": "def test_a():\n    assert 1\n"}
    checks = ("grep -q owner CODEOWNERS", "pytest -q")
    findings = await verify_edit(tmp_path, files, "echo owner >CODEOWNERS", *checks)
    assert (findings.status, findings.evidence, findings.files) == ("verified", [checks[0]], [])
    assert "also without" not in findings.reason


async def test_new_test_that_never_ends_without_the_fix_is_evidence(tmp_path, monkeypatch):
    monkeypatch.setattr(variants, "_MIN_VARIANT_TIMEOUT_SECONDS", 1)
    source = "import time\ndef wait(is_done):\n    while {}:\n        time.sleep(1)\n"
    edit = {
        "waits.py": source.format("not is_done"),
        "test_waits.py": "import waits\ndef test_done():\n    assert waits.wait(True) is None\n",
    }
    files = PASSING_FILES | {"waits.py": source.format("True")}
    findings = await verify_edit(tmp_path, files, edit, "pytest -q", timeout_seconds=900)
    assert (findings.status, findings.evidence) == ("verified", ["test_waits.py::test_done"])


async def test_resolved_conflict_in_a_check_script_is_not_flakiness(tmp_path):
    conflict = "<<<<<<< ours\ntrue\n=======\ntrue\n>>>>>>> theirs\n"
    files, edit = (
        {"calc.py": conflict, "check.sh": conflict},
        {"calc.py": FIXED_SOURCE, "check.sh": "true\n"},
    )
    repo, task, commit = commit_edit(tmp_path, files, edit)
    task = replace(task, definition=replace(task.definition, merges=[task.base]))
    gate_config = make_gate_config(repo, CHECK_COMMAND, "sh check.sh")
    findings = await verify_commit(gate_config, task, commit, str(repo), True)
    assert (findings.status, findings.evidence) == ("verified", [CHECK_COMMAND])
