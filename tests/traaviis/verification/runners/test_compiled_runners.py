from support.runners import get_results, require_program, run_instrumented
from travis.traaviis.verification.runners import results

GO_FILES = {
    "go.mod": "module example.com/calc\ngo 1.24\n",
    "calc.go": "package calc\nfunc Add(a, b int) int { return a - b }\n",
    "calc_test.go": """package calc
import "testing"
func TestZero(t *testing.T) { t.Log("not printed") }
func TestAdd(t *testing.T) {
    t.Run("one", func(t *testing.T) { if Add(1, 1) != 2 { t.Error("wrong sum") } })
}
func TestSkip(t *testing.T) { t.Skip() }
func TestPanic(t *testing.T) { panic("no") }
""",
    "div/div_test.go": 'package div\nimport "testing"\nfunc TestDiv(t *testing.T) { Div() }\n',
}
CARGO_FILES = {
    "Cargo.toml": '[workspace]\nmembers = ["calc"]\nresolver = "2"\n',
    "calc/Cargo.toml": '[package]\nname = "my-calc"\nversion = "0.1.0"\nedition = "2021"\n',
    "calc/src/lib.rs": """mod ops;
/// ```
/// assert_eq!(my_calc::add(1, 0), 1);
/// ```
pub fn add(a: i32, b: i32) -> i32 { a - b }
#[test] fn adds_one() { assert_eq!(add(1, 1), 2, "wrong sum"); }
""",
    "calc/src/ops.rs": """#[cfg(test)] mod tests {
    #[test] #[should_panic] fn panics() { panic!() }
    #[test] #[ignore] fn skips() {}
}""",
    "calc/tests/api.rs": "#[test] fn crashes() { None::<u8>.unwrap(); }",
}


@require_program("go")
def test_go_results_output_and_selection(tmp_path, capfd):
    report = run_instrumented(tmp_path, GO_FILES, "go version && go test ./...", exit_code=1)
    assert get_results(report) == {
        "calc_test.go::TestZero": "passed",
        "calc_test.go::TestAdd": "assertion",
        "calc_test.go::TestAdd/one": "assertion",
        "calc_test.go::TestSkip": "skipped",
        "calc_test.go::TestPanic": "other",
        "div": "missing_name",
    }
    assert "undefined: Div" in report.test_cases["div"].message
    output = capfd.readouterr().out
    assert "wrong sum" in output and "undefined: Div" in output
    assert "not printed" not in output and '"Action"' not in output

    selection = [report.test_cases["calc_test.go::TestZero"].selector]
    report = run_instrumented(tmp_path, {}, "cd div && go -C .. test -json .", selection, 0)
    assert get_results(report) == {"calc_test.go::TestZero": "passed"}
    assert '"Action"' in capfd.readouterr().out


@require_program("cargo")
def test_cargo_results_selection_and_compile_error(tmp_path):
    report = run_instrumented(tmp_path, CARGO_FILES, "cargo test -q --offline", exit_code=101)
    assert get_results(report) == {
        "calc/src/lib.rs::adds_one": "assertion",
        "calc/src/lib.rs::add (doctest)": "passed",
        "calc/src/ops.rs::ops::tests::panics": "passed",
        "calc/src/ops.rs::ops::tests::skips": "skipped",
        "calc/tests/api.rs::crashes": "other",
    }
    test_case = report.test_cases["calc/src/lib.rs::adds_one"]
    assert "wrong sum" in test_case.message

    selection = [test_case.selector, results.TestSelector("calc/tests/api.rs")]
    command = "cd calc && cargo test --offline --tests -- --nocapture --test-threads=1"
    report = run_instrumented(tmp_path, {}, command, selection)
    assert {name: case.outcome for name, case in report.test_cases.items()} == {
        "calc/src/lib.rs::adds_one": "failed",
        "calc/tests/api.rs::crashes": "failed",
    }

    files = {"calc/tests/api.rs": "#[test] fn exits() { std::process::exit(0) }"}
    report = run_instrumented(tmp_path, files, "cargo test --offline --test api", exit_code=0)
    assert report.test_cases["calc/tests/api.rs"].outcome == "failed"

    files = {"calc/tests/api.rs": "#[test] fn divides() { my_calc::div(); }"}
    report = run_instrumented(tmp_path, files, "cargo test --offline")
    load_error = results.find_result(report.test_cases, test_case)
    assert (load_error.failure_kind, "`div`" in load_error.message) == ("missing_name", True)
