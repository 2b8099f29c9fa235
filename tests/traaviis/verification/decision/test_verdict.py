"""The wording of a verdict, with a simulated `cargo test`."""

import re

import pytest

from travis.mailbox.records import CheckResult, GateFindings
from travis.traaviis.verification.decision.experiments import CheckRun, CheckRuns, Experiments
from travis.traaviis.verification.decision.verdict import decide_verdict
from travis.traaviis.verification.evidence.file_changes import FileChange, Snapshot
from travis.traaviis.verification.runners import results

PATH = "src/lib.rs"


def format_source(function_names, tested_names):
    functions = "".join(f"pub fn {name}() -> u8 {{\n    1\n}}\n\n" for name in function_names)
    tests = "".join(
        f"    #[test]\n    fn test_{name}() {{\n        assert_eq!(super::{name}(), 1);\n    }}\n"
        for name in tested_names
    )
    return (functions + (tests and f"#[cfg(test)]\nmod tests {{\n{tests}}}\n")).encode()


def run_cargo(source):
    """Return a run in which each test passes if its function has its original body."""
    test_cases = results.index_test_cases(
        results.TestCase(
            file=PATH,
            name=f"tests::test_{name}",
            declared_name=f"test_{name}",
            outcome="passed" if format_source([name], []).strip() in source else "failed",
            runner="cargo",
        )
        for name in re.findall(r"fn test_(\w+)", source.decode())
    )
    passed = all(test_case.outcome == "passed" for test_case in test_cases.values())
    result = CheckResult(command="cargo test", passed=passed, exit_code=0, seconds=0, output="")
    return CheckRun(result, test_cases, has_summary=True)


@pytest.mark.parametrize(
    ("old_tests", "expected_suffix"),
    [([], ""), (["old"], f", also with the base's tests in {PATH}")],
)
async def test_reason_for_a_function_with_an_inline_test_names_the_tests(
    old_tests, expected_suffix
):
    old, new = format_source(["old"], old_tests), format_source(["old", "new"], [*old_tests, "new"])

    async def run_tree(tree, commands, selection):
        return [run_cargo(tree[PATH] or old)]

    experiments = Experiments(
        run_tree,
        Snapshot([PATH], {PATH: old}.get, lambda text: []),
        Snapshot([PATH], {PATH: new}.get, lambda text: []),
        [FileChange(PATH, "modified", "product", old, new)],
        [CheckRuns(0, "cargo test", run_cargo(old), run_cargo(new))],
    )
    findings, _ = await decide_verdict(experiments, GateFindings(status="rejected", reason=""))
    assert findings.status == "verified"
    assert findings.reason == (
        f"Every check passed on a clean checkout{expected_suffix}. "
        f"{PATH}::tests::test_new fails without the change."
    )
