import os
import shutil
import subprocess

import pytest

from support import write_files
from travis.errors import TravisError
from travis.traaviis.verification.junit import (
    build_report_environment,
    read_reports,
    should_expect_report,
)
from travis.traaviis.verification.shell_parser import find_invocations


def run_pytest(tmp_path, source):
    project = write_files(tmp_path / "project", {"test_a.py": source})
    reports = tmp_path / "the reports"
    reports.mkdir()
    env = build_report_environment(reports, {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    process = subprocess.run("pytest -q", shell=True, cwd=project, env=env, capture_output=True)
    return process.returncode, read_reports(reports)


def test_pytest_reports_each_test_without_command_changes(tmp_path):
    source = "import pytest\ndef test_a(): pass\ndef test_b(): 1/0\ndef test_c(): pytest.skip()\n"
    outcomes = {"test_a::test_a": "passed", "test_a::test_b": "failed", "test_a::test_c": "skipped"}
    assert run_pytest(tmp_path, source) == (1, outcomes)


def test_early_exit_leaves_no_report(tmp_path):
    assert run_pytest(tmp_path, "import os\nos._exit(0)\n") == (0, None)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python -m pytest -q", True),
        ("make test", True),
        ("go-junit-report > $TRVS_JUNIT_DIR/a.xml", True),
        ("pytest --junitxml=mine.xml", False),
        ("tox", False),
        ("cargo test", False),
        ("echo pytest", False),
    ],
)
def test_report_is_expected_only_from_known_runners(command, expected):
    assert should_expect_report(command, {"Makefile": b"test:\n\tpytest\n"}.get) == expected


def test_duplicate_test_name_gets_worst_outcome(tmp_path):
    failed = '<testcase name="a"><error/></testcase>'
    write_files(tmp_path, {"a.xml": f'<testsuite>{failed}<testcase name="a"/></testsuite>'})
    assert read_reports(tmp_path) == {"a": "failed"}


@pytest.mark.parametrize(
    "create_report",
    [
        lambda path: path.write_text("<testsuite><testcase"),
        lambda path: path.write_text('<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>'),
        lambda path: path.write_text("<a>" * 500 + "</a>" * 500),
        lambda path: path.write_text('<?xml version="1.0" encoding="nope"?><a/>'),
        lambda path: (path.touch(), os.truncate(path, 2**27)),
        lambda path: path.symlink_to(__file__),
        os.mkfifo,
    ],
)
def test_unsafe_report_is_rejected(tmp_path, create_report):
    create_report(tmp_path / "a.xml")
    with pytest.raises(TravisError, match="Cannot read the test report"):
        read_reports(tmp_path)


@pytest.mark.skipif(not shutil.which("node"), reason="node is not installed")
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (r"() => { throw new Error('\x1b[31mred\x1b[0m \0 \uffff') }", (1, ["failed"])),
        ("{ todo: true }, () => { throw new Error('later') }", (0, ["skipped"])),
        ("(t) => { t.skip(); throw new Error('ignored') }", (0, ["skipped"])),
    ],
    ids=["colour code", "failing todo", "failure after skip"],
)
def test_node_report_agrees_with_exit_code(tmp_path, arguments, expected):
    source = f"require('node:test').test('a', {arguments})"
    project = write_files(tmp_path / "project", {"a.test.js": source})
    env = build_report_environment(tmp_path, os.environ, find_invocations(["node --test"], {}.get))
    process = subprocess.run(["node", "--test"], cwd=project, env=env, capture_output=True)
    assert (process.returncode, list(read_reports(tmp_path).values())) == expected


@pytest.mark.parametrize(
    ("children", "expected"),
    [
        ('<failure message="\x1b[31mred">\x1b[0m\0\uffff</failure>', "failed"),
        ('<failure/><skipped type="todo"/>', "skipped"),
        ('<skipped type="pytest.skip"/><error message="in teardown"/>', "failed"),
    ],
)
def test_outcome_is_derived_from_child_elements(tmp_path, children, expected):
    (tmp_path / "a.xml").write_text(f'<testcase name="a">{children}</testcase>')
    assert read_reports(tmp_path) == {"a": expected}


def test_utf16_report_is_read(tmp_path):
    (tmp_path / "a.xml").write_text('<testcase name="a"/>', encoding="utf-16")
    assert read_reports(tmp_path) == {"a": "passed"}
