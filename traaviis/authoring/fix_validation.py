"""Run a new task's tests without and with its fix, to select the required tests."""

import re
from collections.abc import Callable

import trio
from msgspec.structs import replace

from travis.traaviis.profiles.strict import grading
from travis.traaviis.profiles.strict.attribution import verify_product_change
from travis.traaviis.profiles.strict.task_config import TestPlan, parse_task_config
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.sessions import EpisodeSession
from travis.traaviis.storage.canonical_json import Document
from travis.traaviis.verification.junit import should_expect_report
from travis.traaviis.verification.runners.evaluation import TestRun

TESTS_ALREADY_PASS = RefusalCode.TESTS_ALREADY_PASS
# Selects the required tests from the eligible ones.
TestFilter = Callable[[list[str]], list[str]]


async def run_tests_with_patch(
    session: EpisodeSession, test_plan: TestPlan, patch: bytes | None
) -> TestRun:
    if (changes := await trio.to_thread.run_sync(grading.apply_candidate, session, patch)) is None:
        raise Refusal(
            RefusalCode.FIX_FAILS, "The change adds a symlink that points outside the tree."
        )
    await trio.to_thread.run_sync(grading.revert_protected_changes, session, test_plan, changes)
    return await grading.run_tests(session, test_plan)


async def select_required_tests(
    session: EpisodeSession, fix_patch: bytes | None, test_filter: TestFilter
) -> tuple[Document, list[str]]:
    """Run the tests without and with `fix_patch`.

    Return (test plan fields, required tests that fail without the patch).
    """
    test_plan = parse_task_config(session.task.document).test_plan
    assert test_plan is not None
    session.options.report_progress("Running the tests on the subject.")
    baseline_runs = [await _run_baseline_tests(session, test_plan)]
    if fix_patch is None:
        plan_fields = _derive_requirements_without_fix(session, baseline_runs[0])
    else:
        session.options.report_progress(
            "Running the tests on the fix, twice, and on the subject again."
        )
        fixed_runs = [
            await _run_tests_with_fix(session, test_plan, fix_patch, baseline_runs[0])
            for _ in range(2)
        ]
        # Rerun the baseline: a flaky failure would reward any change.
        baseline_runs.append(await _run_baseline_tests(session, test_plan))
        plan_fields = _derive_requirements_with_fix(session, baseline_runs, fixed_runs, test_filter)
        for test_run in fixed_runs:
            if problem := grading.get_failure_detail(
                test_run, replace(test_plan, **plan_fields), _should_expect_report(session)
            ):
                message = f"The fix fails its own test plan: {problem['reason']}."
                raise _make_test_run_error(RefusalCode.FIX_FAILS, message, test_run)
    passing_tests = set(baseline_runs[0].passed_tests)
    failing_tests = [name for name in plan_fields.get("must_pass", ()) if name not in passing_tests]
    if not failing_tests and baseline_runs[0].exit_code in plan_fields.get(
        "allowed_exit_codes", [0]
    ):
        raise _make_already_passing_error(baseline_runs[0])
    baseline = {
        "exit_code": baseline_runs[0].exit_code,
        "reported": min(len(test_run.outcomes or ()) for test_run in baseline_runs),
        "passed": len(passing_tests.intersection(baseline_runs[-1].passed_tests)),
    }
    # A task whose own fix changes, for example, build configuration must allow that.
    if not (
        fix_patch
        and await verify_product_change(session, replace(test_plan, **plan_fields), fix_patch)
    ):
        plan_fields["product_only"] = True
    return {"baseline": baseline, **plan_fields}, failing_tests


async def _run_baseline_tests(session: EpisodeSession, test_plan: TestPlan) -> TestRun:
    test_run = await run_tests_with_patch(session, test_plan, None)
    if test_run.exit_code is None or test_run.is_runner_missing:
        message = "The tests timed out or could not start. See --test-timeout, --setup and --show."
        raise _make_test_run_error(RefusalCode.TESTS_CANNOT_RUN, message, test_run)
    if test_run.exit_code == 0 and "failed" not in (test_run.outcomes or {}).values():
        raise _make_already_passing_error(test_run)
    return test_run


async def _run_tests_with_fix(
    session: EpisodeSession, test_plan: TestPlan, fix_patch: bytes, baseline_run: TestRun
) -> TestRun:
    test_run = await run_tests_with_patch(session, test_plan, fix_patch or None)
    if test_run.exit_code is None or (
        test_run.exit_code and set(test_run.passed_tests) <= set(baseline_run.passed_tests)
    ):
        raise _make_test_run_error(
            RefusalCode.FIX_FAILS, "The fix makes none of the failing tests pass.", test_run
        )
    return test_run


def _derive_requirements_with_fix(
    session: EpisodeSession,
    baseline_runs: list[TestRun],
    fixed_runs: list[TestRun],
    test_filter: TestFilter,
) -> Document:
    if not fixed_runs[0].passed_tests:
        return _derive_required_output(fixed_runs[0])
    # A flaky test, or one with an unstable name, would fail correct candidates.
    flaky_tests = {*_find_flaky_tests(*baseline_runs), *_find_flaky_tests(*fixed_runs)}
    passed_on_rerun = set(fixed_runs[1].passed_tests) - flaky_tests
    stable_tests = [name for name in fixed_runs[0].passed_tests if name in passed_on_rerun]
    if not (required_tests := test_filter(stable_tests)):
        raise _make_test_run_error(
            RefusalCode.FIX_FAILS, "No test passes in both runs with the fix.", fixed_runs[1]
        )
    exit_codes = {0, *(test_run.exit_code or 0 for test_run in fixed_runs)}
    if exit_codes != {0} or flaky_tests:
        session.options.report_progress(
            "Some tests are flaky or fail with the fix. They are not required."
        )
    if flaky_tests or len(required_tests) < len(stable_tests):
        exit_codes.add(1)
    return {"allowed_exit_codes": sorted(exit_codes), "must_pass": required_tests}


def _find_flaky_tests(first_run: TestRun, second_run: TestRun) -> set[str]:
    common_tests = (first_run.outcomes or {}).keys() & (second_run.outcomes or {}).keys()
    return common_tests & ({*first_run.passed_tests} ^ {*second_run.passed_tests})


def _derive_requirements_without_fix(session: EpisodeSession, baseline_run: TestRun) -> Document:
    # Node reports a file that fails to load by its absolute path, which a passing run never lists.
    directories = ("/trvs/", str(session.directory))
    required_tests = [
        name
        for name, outcome in (baseline_run.outcomes or {}).items()
        if outcome != "skipped" and not any(directory in name for directory in directories)
    ]
    if not required_tests and baseline_run.exit_code and _should_expect_report(session):
        message = "The test runner reported no test. Check the command, and see --setup."
        raise _make_test_run_error(RefusalCode.TESTS_CANNOT_RUN, message, baseline_run)
    return (
        {"must_pass": required_tests} if required_tests else _derive_required_output(baseline_run)
    )


def _should_expect_report(session: EpisodeSession) -> bool:
    return should_expect_report(
        session.task.document["test_plan"]["command"], session.task.subject.read
    )


def _derive_required_output(test_run: TestRun) -> Document:
    """Return `must_print` for unittest and cargo, which write no JUnit report."""
    lines = [
        f"test {name} ... ok"
        for name in re.findall(r"(?m)^test (\S+) \.\.\. (?:ok|FAILED)", test_run.output)
    ]
    if summary_match := re.search(
        r"(?m)^Ran \d+ tests? in .*\n\n(?:OK|FAILED)(.*)", test_run.output
    ):
        skip_summary = ", ".join(re.findall(r"(?:skipped|expected failures)=\d+", summary_match[1]))
        lines.append(f"\nOK ({skip_summary})\n" if skip_summary else "\nOK\n")
    return {"must_print": sorted(set(lines))} if lines else {}


def _make_already_passing_error(test_run: TestRun) -> Refusal:
    return _make_test_run_error(
        TESTS_ALREADY_PASS, "No test fails on the subject, so there is no task.", test_run
    )


def _make_test_run_error(code: str, message: str, test_run: TestRun) -> Refusal:
    return Refusal(code, message, exit_code=test_run.exit_code, output=test_run.output[-3000:])
