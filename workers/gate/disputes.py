"""Refer a failure to the user when the worker reports that the test contradicts the request."""

from collections.abc import Sequence

from msgspec.structs import replace

from travis.mailbox.records import DeclaredTest, GateFindings
from travis.text import format_name_list, truncate_to_line
from travis.workers.gate.review import is_same_test

_MAX_REASON_LENGTH = 300


def apply_disputes(findings: GateFindings) -> GateFindings:
    """Return `findings`, as `needs_review` if the worker disputes a test that fails in them."""
    declared_tests = findings.claims.contradicting_tests if findings.claims else []
    disputed_tests = [test for test in declared_tests if _is_failing(test.test, findings)]
    if not (findings.correctable and disputed_tests):
        return findings
    reason = f"{format_dispute(disputed_tests)} {findings.reason}"
    return replace(findings, status="needs_review", reason=reason, correctable=False)


def format_dispute(tests: Sequence[DeclaredTest]) -> str:
    descriptions = [
        f"{test.test} ({truncate_to_line(test.reason, _MAX_REASON_LENGTH) or 'no reason given'})"
        for test in tests
    ]
    return (
        f"The worker reports tests that contradict the request: {format_name_list(descriptions)}."
    )


def _is_failing(name: str, findings: GateFindings) -> bool:
    """Return whether `name` is a reviewer's failing test, or occurs in a failed check."""
    if any(is_same_test(name, note.test) for note in findings.review_notes or () if note.test):
        return True
    # Runners differ in how they print a test's file and class.
    short_name = name.rpartition("::")[2]
    return bool(short_name) and any(
        short_name in text
        for check in findings.checks
        if not check.passed
        for text in (check.command, check.output)
    )
