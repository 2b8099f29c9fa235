"""Compare the test cases of two runs of one check."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from travis.traaviis.verification.evidence.file_changes import FileChange
from travis.traaviis.verification.evidence.test_edits import (
    find_definitions,
    has_same_shared_code,
    is_empty,
    list_new_definitions,
)
from travis.traaviis.verification.runners.results import TestCase, TestSelector, find_result
from travis.traaviis.verification.shell_parser import FileReader
from travis.traaviis.verification.syntax.definitions import TestDefinition, list_test_definitions

type TestCases = Mapping[str, TestCase]  # by id
# Why a passing test may be evidence. An "affected" test is unchanged, but its helpers or data
# changed; if it fails for a missing name, that says nothing about the test itself.
CandidateKind = Literal["failed_on_base", "new", "affected"]

_SKIP_MARKER_PATTERN = re.compile(rb"(?i)skip|todo|xfail|ignore|expectedFailure|\bx(it|describe)\b")


def list_failed_tests(test_cases: TestCases) -> list[TestCase]:
    return [test_case for test_case in test_cases.values() if test_case.outcome == "failed"]


def count_passed_tests(test_cases: TestCases) -> int:
    return sum(test_case.outcome == "passed" for test_case in test_cases.values())


def list_new_failures(base_cases: TestCases, test_cases: TestCases) -> list[TestCase]:
    """Return the failures in `test_cases` that `base_cases` does not have."""
    return [
        test_case
        for test_case in list_failed_tests(test_cases)
        if not (result := find_result(base_cases, test_case)) or result.outcome != "failed"
    ]


def list_missing_tests(
    base_cases: TestCases, test_cases: TestCases, read_base: FileReader
) -> list[TestCase]:
    """Return the tests that ran on the base, and are skipped in or absent from `test_cases`.

    A test that moved to another file or class is not missing. A test that passed on the base may
    have other parameters now, but one that failed must run with the same ones.
    """
    executed_cases = {id: case for id, case in test_cases.items() if case.outcome != "skipped"}
    executed_functions = {(case.file, _get_short_name(case)[0]) for case in executed_cases.values()}
    new_cases = [case for id, case in executed_cases.items() if id not in base_cases]
    moved_names = Counter(map(_get_short_name, new_cases))
    missing_cases = []
    for id, base_case in base_cases.items():
        short_name = _get_short_name(base_case)
        if base_case.outcome == "skipped" or id in executed_cases:
            continue
        if base_case.is_load_error:
            missing_cases += _list_unloaded_tests(base_case, test_cases, read_base)
        elif id in test_cases:
            missing_cases.append(base_case)
        elif moved_names[short_name]:
            moved_names[short_name] -= 1
        elif base_case.outcome == "failed" or (
            (base_case.file, short_name[0]) not in executed_functions
            and not _has_load_error(test_cases, base_case)
        ):
            missing_cases.append(base_case)
    return missing_cases


def _has_load_error(test_cases: TestCases, test_case: TestCase) -> bool:
    result = find_result(test_cases, test_case)
    return result is not None and result.is_load_error


def _get_short_name(test_case: TestCase) -> tuple[str, str]:
    """Return the name of `test_case` without its module and class, and its parameters."""
    name, _, parameters = test_case.name.partition("[")
    if test_case.runner == "go":
        name, _, parameters = test_case.name.partition("/")
    elif test_case.runner not in ("pytest", "unittest"):
        name = test_case.declared_name or name
    return re.split(r"::|\.(?=\w+$)", name)[-1], parameters


def _list_unloaded_tests(
    load_error: TestCase, test_cases: TestCases, read_base: FileReader
) -> list[TestCase]:
    """Return what still does not run of the file or directory that did not load on the base."""
    path = load_error.file or "."
    cases = [
        case
        for case in test_cases.values()
        if path in (".", case.file) or (case.file or "").startswith(f"{path}/")
    ]
    if all(case.outcome == "skipped" for case in cases):
        return [load_error]
    # A test that its own file does not skip was skipped by the code under test.
    return [
        case
        for case in cases
        if case.outcome == "skipped"
        and (content := read_base(case.file or ""))
        and not _SKIP_MARKER_PATTERN.search(content)
    ]


def find_candidates(
    base_cases: TestCases, head_cases: TestCases, changes: Sequence[FileChange]
) -> dict[str, CandidateKind]:
    """Return the id and kind of each test in `head_cases` that may fail without the product."""
    changes_by_path = {change.path: change for change in changes}
    definitions = {path: list_test_definitions(path, c.new) for path, c in changes_by_path.items()}
    new_definitions = {path: list_new_definitions(c) for path, c in changes_by_path.items()}
    affected_paths = {
        change.path
        for change in changes
        if change.role == "test" and not has_same_shared_code(change)
    }
    candidates: dict[str, CandidateKind] = {}
    for id, test_case in head_cases.items():
        if test_case.outcome != "passed" or not test_case.name:
            continue
        path, base_result = test_case.file or "", find_result(base_cases, test_case)
        own_definitions = find_definitions(test_case, definitions.get(path, ()))
        if own_definitions and all(map(is_empty, own_definitions)):
            continue
        if base_result and base_result.outcome == "failed":
            candidates[id] = "failed_on_base"
        elif (
            base_result is None
            or base_result.outcome == "skipped"
            or any(test in new_definitions[path] for test in own_definitions)
        ):
            candidates[id] = "new"
        elif path in affected_paths:
            candidates[id] = "affected"
    return candidates


def predict_evidence(
    changes: Sequence[FileChange], base_cases: Iterable[TestCase]
) -> list[TestSelector]:
    """Return the tests that are likely to be evidence, before any has run with `changes`."""
    selectors = [case.selector for case in base_cases if case.outcome == "failed"]
    for change in changes:
        definitions = list_new_definitions(change)
        selectors += [TestSelector(change.path, t.name) for t in definitions if not t.is_doctest]
        if change.role == "test" and change.kind != "deleted" and not definitions:
            selectors.append(TestSelector(change.path))  # its table of cases may have changed
    return list(dict.fromkeys(filter(None, selectors)))


def list_own_definitions(test_case: TestCase, read_file: FileReader) -> list[TestDefinition]:
    path = test_case.file or ""
    return find_definitions(test_case, list_test_definitions(path, read_file(path) or b""))


def build_selection(test_cases: Sequence[TestCase]) -> list[TestSelector] | None:
    """Return the selectors of `test_cases`, or None if only the whole suite runs them all."""
    selectors = [test_case.selector for test_case in test_cases]
    return None if None in selectors else list(dict.fromkeys(filter(None, selectors)))
