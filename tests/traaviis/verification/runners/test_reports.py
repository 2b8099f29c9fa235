import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies

from support import write_files
from travis.errors import TravisError
from travis.traaviis.verification.runners.failure_kinds import classify_failure
from travis.traaviis.verification.runners.reports import read_test_report


def format_case(**fields):
    return json.dumps({"type": "case", "runner": "pytest", "name": "t", **fields}) + "\n"


def test_duplicate_gets_its_worst_outcome_and_partial_line_is_ignored(tmp_path):
    lines = [format_case(outcome=outcome) for outcome in ("passed", "failed", "passed")]
    write_files(tmp_path, {"events/a.jsonl": "".join(lines) + '{"type": "ca'})
    assert read_test_report(tmp_path, tmp_path).test_cases["t"].outcome == "failed"


def test_junit_report_counts_unless_it_repeats_the_events(tmp_path):
    report = '<testsuite><testcase classname="C" name="{}"/></testsuite>'
    files = {"pytest.xml": report.format("duplicate"), "other.xml": report.format("other")}
    write_files(tmp_path, files | {"events/a.jsonl": format_case()})
    assert list(read_test_report(tmp_path, tmp_path).test_cases) == ["t", "C::other"]


@pytest.mark.parametrize("content", ["[]\n", format_case(outcome="fine"), b'"\xff"\n', None])
def test_malformed_event_file_is_an_error(tmp_path, content):
    write_files(tmp_path, {"events/a.jsonl": content or ""})
    if content is None:
        os.mkfifo(tmp_path / "events/b.jsonl")
    with pytest.raises(TravisError) as error:
        read_test_report(tmp_path, tmp_path)
    assert error.value.code == "invalid_test_report"


@settings(max_examples=50)
@given(file=strategies.text(), name=strategies.text(), message=strategies.text())
def test_any_text_in_a_failed_case_is_read(file, name, message):
    with tempfile.TemporaryDirectory() as directory:
        write_files(
            directory, {"events/a.jsonl": format_case(file=file, name=name, message=message)}
        )
        [test_case] = read_test_report(Path(directory), Path(directory)).test_cases.values()
    assert (test_case.name, bool(test_case.failure_kind)) == (name, True)


@pytest.mark.parametrize(
    ("error_type", "message", "expected"),
    [
        ("AssertionError", "assert 1 == 2", "assertion"),
        ("AssertionError", "assert False\n where False = hasattr(calc, 'div')", "missing_name"),
        ("AssertionError", "expected 'undefined' to be 'function'", "missing_name"),
        ("TypeError", "f() got an unexpected keyword argument 'x'", "missing_name"),
        ("AttributeError", "'NoneType' object has no attribute 'x'", "other"),
        ("ReferenceError", "div is not defined", "missing_name"),
    ],
)
def test_failure_kind(error_type, message, expected):
    assert classify_failure(error_type, message, is_load_error=False) == expected
