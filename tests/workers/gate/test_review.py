import json

import pytest

from support import run_git, write_files
from support.gate import make_gate_config
from support.handoffs import make_calc_project
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.records import CheckResult, DeclaredTest, GateFindings, ReviewNote, WorkerClaims
from travis.workers.gate import review
from travis.workers.gate.disputes import apply_disputes


@pytest.mark.parametrize("content", ["", "[]", '{"findings": [{"text": " "}]}', "[" * 50_000])
def test_invalid_report_is_a_review_failure(tmp_path, content):
    write_files(tmp_path, {review.REPORT_FILE_NAME: content})
    with pytest.raises(TravisError) as error_info:
        review.read_review_notes(tmp_path)
    assert error_info.value.code == ErrorCode.REVIEW_FAILED


@pytest.mark.parametrize("path", ["../outside.py", "link.py", ".git/config", "absent.py", "\0"])
def test_test_file_outside_the_checkout_is_not_read(tmp_path, path):
    report = {"findings": [{"text": "A defect.", "testFile": path, "testName": "test_a"}]}
    files = {review.REPORT_FILE_NAME: json.dumps(report), ".git/config": "x", "../outside.py": "x"}
    (checkout_directory := tmp_path / "checkout").mkdir()
    write_files(checkout_directory, files)
    (checkout_directory / "link.py").symlink_to(tmp_path / "outside.py")
    assert review.read_review_notes(checkout_directory) == [ReviewNote(text="A defect.")]


async def test_note_is_confirmed_only_if_its_own_test_runs_and_fails(tmp_path):
    repo = make_calc_project(tmp_path)
    gate_config = make_gate_config(repo, "pytest -q")
    source = "import calc\ndef test_a(): assert calc.add(2, 2) == 4\ndef test_b(): pass\n"
    cases = [("test_a", source), ("test_b", source), ("test_add", source), ("test_a", "import (")]
    notes = [
        ReviewNote(text="A defect.", test=name, test_file="test_new.py", test_source=test_source)
        for name, test_source in cases
    ]
    notes = await review.confirm_notes(gate_config, run_git(repo, "rev-parse", "HEAD"), notes)
    assert [note.test for note in notes] == ["test_new.py::test_a", None, None, None]
    assert "0 == 4" in notes[0].output


@pytest.mark.parametrize(
    ("name", "expected_status"),
    [("a.py::test_old", "needs_review"), ("test_new", "needs_review"), ("test_other", "rejected")],
)
def test_dispute_counts_only_for_a_failing_test(name, expected_status):
    check = CheckResult(command="make", passed=False, exit_code=1, seconds=0, output="F test_old")
    findings = GateFindings(
        status="rejected",
        reason="",
        correctable=True,
        checks=[check],
        review_notes=[ReviewNote(text="A defect.", test="b.py::test_new")],
        claims=WorkerClaims(contradicting_tests=[DeclaredTest(test=name, reason="It is wrong.")]),
    )
    assert apply_disputes(findings).status == expected_status
