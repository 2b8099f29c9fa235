"""Test case results and test selections, independent of the runner."""

from collections.abc import Iterable, Mapping
from typing import Literal

import msgspec

TestOutcome = Literal["passed", "skipped", "failed"]
# "missing_name" is a collection, import or compile error, or a use of an undefined name.
FailureKind = Literal["assertion", "missing_name", "other"]

OUTCOMES_BY_SEVERITY: tuple[TestOutcome, ...] = ("passed", "skipped", "failed")


class TestSelector(msgspec.Struct, frozen=True):
    """Tests to run. A runner may run more tests than were selected."""

    file: str  # relative to the checkout
    # The function name or title in the source, without parameters and enclosing classes, modules
    # or suites. None selects every test in `file`.
    name: str | None = None


class TestCase(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The result of one test, or a load error: a file or directory whose tests could not run."""

    file: str | None  # relative to the checkout; None if the runner does not report it
    name: str  # with enclosing classes or suites, and parameters; empty for a load error
    outcome: TestOutcome
    runner: str  # pytest, unittest, node, jest, vitest, mocha, go, cargo or junit
    declared_name: str | None = None  # see `TestSelector.name`
    line: int | None = None
    failure_kind: FailureKind | None = None
    message: str = ""  # the failure message

    @property
    def id(self) -> str:
        """Return a name that is the same in every checkout, as `tests/test_a.py::test_b[1]`."""
        return "::".join(filter(None, (self.file, self.name)))

    @property
    def is_load_error(self) -> bool:
        return not self.name and self.outcome == "failed"

    @property
    def selector(self) -> TestSelector | None:
        """Return the selector that runs this test, or None if its file is unknown."""
        return TestSelector(self.file, self.declared_name) if self.file else None


def index_test_cases(test_cases: Iterable[TestCase]) -> dict[str, TestCase]:
    """Return `test_cases` by id. A duplicate id gets its worst outcome."""
    cases_by_id: dict[str, TestCase] = {}
    for test_case in test_cases:
        cases_by_id[test_case.id] = max(
            cases_by_id.get(test_case.id, test_case),
            test_case,
            key=lambda case: OUTCOMES_BY_SEVERITY.index(case.outcome),
        )
    return cases_by_id


def find_result(cases_by_id: Mapping[str, TestCase], test_case: TestCase) -> TestCase | None:
    """Return the result in `cases_by_id` of `test_case`, which comes from another run.

    If the test did not run, return the load error of its file or of an enclosing directory, if any.
    """
    if test_case.id in cases_by_id:
        return cases_by_id[test_case.id]
    path = test_case.file or "."
    while True:
        if (result := cases_by_id.get(path)) and result.is_load_error:
            return result
        if path == ".":
            return None
        path = path.rpartition("/")[0] or "."
