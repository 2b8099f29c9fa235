import json

import pytest

from support.runners import get_results, require_program, run_instrumented
from travis.traaviis.verification.runners import results

pytestmark = require_program("node")

TESTS = """const assert = require("node:assert");
const calc = require("../calc.js");
describe("calc", () => {
  it("adds (zero)", () => assert.equal(calc.add(1, 0), 1));
  it("adds one", () => assert.equal(calc.add(1, 1), 2, "\\x1b[31mwrong sum"));
  it("divides", () => calc.div(1, 1));
  it("crashes", () => { throw new RangeError("no"); });
  it.skip("skips", () => {});
});
"""
RESULTS = {
    "test/calc.test.js::calc > adds (zero)": "passed",
    "test/calc.test.js::calc > adds one": "assertion",
    "test/calc.test.js::calc > divides": "missing_name",
    "test/calc.test.js::calc > crashes": "other",
    "test/calc.test.js::calc > skips": "skipped",
}
NODE_IMPORT = 'const { describe, it } = require("node:test");'
COMMANDS = [
    "node --test",
    pytest.param("jest", marks=require_program("jest")),
    pytest.param("vitest run --globals", marks=require_program("vitest")),
    pytest.param("mocha", marks=require_program("mocha")),
]


def build_files(command):
    header = NODE_IMPORT if command.startswith(("node", "npm")) else ""
    return {
        "package.json": '{"scripts": {"test": "node --test"}}',
        "calc.js": "exports.add = (a, b) => a - b;",
        "test/calc.test.js": header + TESTS,
        "test/other.test.js": header + 'it("other", () => {});',
    }


@pytest.mark.parametrize(
    "command",
    [
        *COMMANDS,
        "node --test --test-reporter=dot",
        "node --test --test-isolation=none",
        "node test/calc.test.js; node test/other.test.js",
        pytest.param("npm test --no-update-notifier", marks=require_program("npm")),
    ],
)
def test_results(tmp_path, command):
    report = run_instrumented(tmp_path, build_files(command), command)
    assert get_results(report) == RESULTS | {"test/other.test.js::other": "passed"}
    assert report.is_complete
    message = report.test_cases["test/calc.test.js::calc > adds one"].message
    assert "wrong sum" in message and "\x1b" not in message


@pytest.mark.parametrize("command", COMMANDS)
def test_only_the_selection_runs(tmp_path, command):
    selector = results.TestSelector("test/calc.test.js", "adds (zero)")
    files = build_files(command) | {"test/other.test.js": build_files(command)["test/calc.test.js"]}
    report = run_instrumented(tmp_path, files, command, [selector], exit_code=0)
    executed_cases = [case for case in report.test_cases.values() if case.outcome != "skipped"]
    assert [(case.selector, case.outcome) for case in executed_cases] == [(selector, "passed")]
    assert report.is_complete


@pytest.mark.parametrize("command", COMMANDS)
def test_import_error_is_a_load_error(tmp_path, command):
    files = build_files(command) | {"test/other.test.js": 'require("../absent.js")'}
    test_case = results.TestCase(file="test/other.test.js", name="a", outcome="passed", runner="")
    report = run_instrumented(tmp_path, files, command)
    load_error = results.find_result(report.test_cases, test_case)
    assert (load_error.is_load_error, load_error.failure_kind) == (True, "missing_name")
    assert "absent.js" in load_error.message


@pytest.mark.parametrize("old_test", ['it("old", () => {});', 'describe("old", () => it("a"));'])
def test_node_reports_a_selected_test_that_follows_an_excluded_one(tmp_path, old_test):
    files = {"a.test.js": NODE_IMPORT + old_test + 'it("new", () => { throw 1; });'}
    selection = [results.TestSelector("a.test.js", "new")]
    report = run_instrumented(tmp_path, files, "node --test", selection)
    assert (get_results(report), report.is_complete) == ({"a.test.js::new": "other"}, True)


@require_program("mocha")
def test_mocha_runs_the_whole_selection_despite_bail(tmp_path):
    files = {"test/a.js": 'it("a", () => { throw new Error(); }); it("b", () => {});'}
    report = run_instrumented(tmp_path, files, "mocha --bail", [results.TestSelector("test/a.js")])
    assert get_results(report) == {"test/a.js::a": "other", "test/a.js::b": "passed"}


def test_node_subtests_todo_and_missing_export(tmp_path):
    files = {
        "a.test.mjs": """import test from "node:test";
test("outer", async (t) => { await t.test("inner", () => {}); });
test("later", { todo: true }, () => { throw new Error(); });""",
        "b.test.mjs": 'import { absent } from "node:fs";',
    }
    report = run_instrumented(tmp_path, files, "node --test")
    assert get_results(report) == {
        "a.test.mjs::outer": "passed",
        "a.test.mjs::outer > inner": "passed",
        "a.test.mjs::later": "skipped",
        "b.test.mjs": "missing_name",
    }
    assert report.test_cases["a.test.mjs::outer > inner"].declared_name == "outer"


def test_node_early_exit_leaves_an_incomplete_report(tmp_path):
    files = {"a.test.js": NODE_IMPORT + 'it("a", () => {}); it("b", () => process.exit(0));'}
    assert not run_instrumented(tmp_path, files, "node --test", exit_code=0).is_complete


@pytest.mark.parametrize("command", COMMANDS)
def test_selection_for_another_runner_runs_nothing(tmp_path, command):
    selection = [results.TestSelector("test_a.py")]
    report = run_instrumented(tmp_path, build_files(command), command, selection, exit_code=0)
    assert (report.test_cases, report.is_complete) == ({}, True)


@require_program("npm")
@pytest.mark.parametrize("command", COMMANDS[1:3])
def test_expect_failures_in_npm_workspaces(tmp_path, command):
    files = {"package.json": '{"workspaces": ["a", "b"]}'}
    for name in "ab":
        files[f"{name}/package.json"] = json.dumps({"name": name, "scripts": {"test": command}})
        files[f"{name}/it.test.js"] = f'it("matches", () => expect("{name}").toBe("a"));'
    report = run_instrumented(tmp_path, files, "npm test --workspaces --no-update-notifier")
    assert get_results(report) == {
        "a/it.test.js::matches": "passed",
        "b/it.test.js::matches": "assertion",
    }


def test_node_coverage_omits_the_hooks(tmp_path):
    files = {"a.js": "exports.a = 1;", "a.test.js": NODE_IMPORT + 'it("a", () => require("./a"));'}
    command = "node --test --experimental-test-coverage --test-coverage-lines=100"
    report = run_instrumented(tmp_path, files, command, exit_code=0)
    assert get_results(report) == {"a.test.js::a": "passed"}
