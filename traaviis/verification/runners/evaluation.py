"""Decide whether one run of a test command passed, for the gate and for the strict profile."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from travis.traaviis.verification import junit
from travis.traaviis.verification.runners.results import TestOutcome
from travis.traaviis.verification.shell_parser import find_invocations


class TestRun(NamedTuple):
    """One run of the test command."""

    exit_code: int | None  # None after a timeout or an output overflow
    exceeded_output_limit: bool
    outcomes: dict[str, TestOutcome] | None
    output: str  # the tail of stdout and stderr

    @property
    def passed_tests(self) -> list[str]:
        return [name for name, outcome in (self.outcomes or {}).items() if outcome == "passed"]

    @property
    def is_runner_missing(self) -> bool:
        """Return whether the shell or Python could not find the test runner."""
        return self.exit_code in (126, 127) or self.output.endswith(": No module named pytest\n")


class TestRequirements(NamedTuple):
    """What a run of `command` must show in order to pass."""

    command: str
    is_report_expected: bool = False
    must_pass: Sequence[str] = ()  # if empty, one test must pass and none may fail
    must_print: Sequence[str] = ()
    allowed_exit_codes: Collection[int] = (0,)


class FailureReason(Enum):
    # Stored format: the strict profile hashes these values into episode ids.
    OUTPUT_LIMIT = "flooded its output"
    TIMEOUT = "timed out"
    MISSING_REPORT = "wrote no test report"
    REQUIRED_TESTS = "named tests did not pass"
    EXIT_CODE = "unexpected exit code"
    REPORTED_OUTCOMES = "the report shows a failure, or no test that passed"
    MISSING_OUTPUT = "expected output is absent"
    SUMMARY = "the runner's own summary is missing, or shows a failure"


class TestRunFailure(NamedTuple):
    reason: FailureReason
    names: Sequence[str] = ()  # the tests that did not pass, or the texts that were not printed


def evaluate_test_run(test_run: TestRun, requirements: TestRequirements) -> TestRunFailure | None:
    """Return the first of `requirements` that `test_run` violates, or None if it passes."""
    if test_run.exit_code is None:
        is_overflow = test_run.exceeded_output_limit
        return TestRunFailure(FailureReason.OUTPUT_LIMIT if is_overflow else FailureReason.TIMEOUT)
    outcomes = test_run.outcomes or {}
    if test_run.outcomes is None and (requirements.must_pass or requirements.is_report_expected):
        return TestRunFailure(FailureReason.MISSING_REPORT)
    if unpassed_tests := _find_unpassed_tests(requirements.must_pass, outcomes):
        return TestRunFailure(FailureReason.REQUIRED_TESTS, unpassed_tests)
    if test_run.exit_code not in requirements.allowed_exit_codes:
        return TestRunFailure(FailureReason.EXIT_CODE)
    if test_run.outcomes is not None and not requirements.must_pass:
        failed_tests = [name for name, outcome in outcomes.items() if outcome == "failed"]
        if failed_tests or not test_run.passed_tests:
            return TestRunFailure(FailureReason.REPORTED_OUTCOMES, failed_tests)
    if missing_output := [text for text in requirements.must_print if text not in test_run.output]:
        return TestRunFailure(FailureReason.MISSING_OUTPUT, missing_output)
    if _has_contradictory_summary(test_run, requirements):
        return TestRunFailure(FailureReason.SUMMARY)
    return None


def _has_contradictory_summary(test_run: TestRun, requirements: TestRequirements) -> bool:
    if test_run.outcomes is not None and junit.contradicts_output(
        test_run.outcomes, test_run.output
    ):
        return True
    if not any(text.startswith("\nOK") for text in requirements.must_print):
        return False
    summaries = re.findall(r"(?m)^Ran (\d+) tests? in .*\n\n(\w+)", test_run.output)
    if not summaries:
        return any(
            invocation.program == "unittest"
            for invocation in find_invocations([requirements.command], lambda _: None)
        )
    return bool(summaries[-1][0] == "0" or summaries[-1][1] != "OK")


def _find_unpassed_tests(names: Iterable[str], outcomes: Mapping[str, TestOutcome]) -> list[str]:
    """Return the `names` that did not pass.

    A name may denote a module or class, which passes if one of its tests passes and none fails.
    """
    outcomes_by_group = defaultdict(set)
    for test, outcome in outcomes.items():
        qualifier = test.partition("::")[0][:1000] + "."
        for dot in re.finditer(r"\.", qualifier):
            outcomes_by_group[qualifier[: dot.start()]].add(outcome)
    outcomes_by_name = {
        name: {outcomes[name]} if name in outcomes else outcomes_by_group[name] for name in names
    }
    return [
        name
        for name, observed_outcomes in outcomes_by_name.items()
        if "passed" not in observed_outcomes or "failed" in observed_outcomes
    ]
