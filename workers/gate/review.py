"""Read a reviewer's report, and confirm each finding by running its test on the reviewed commit."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec.structs import replace

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.records import GateFindings, ReviewNote
from travis.redact import redact_registered_secrets
from travis.text import format_count, format_name_list
from travis.traaviis.verification.runners.results import TestCase, TestSelector
from travis.workers.gate.check_runner import run_checks
from travis.workers.gate.config import GateConfig
from travis.workers.git.checkout_setup import SetupError
from travis.workers.git.scratch_clone import ScratchClone

REPORT_FILE_NAME = "travis234-review.json"
MAX_FINDINGS = 10
_MAX_FILE_BYTES = 2**17
_MAX_OUTPUT_LENGTH = 2000


class _Finding(msgspec.Struct, rename="camel"):
    text: Annotated[str, msgspec.Meta(pattern=r"\S")]
    test_file: str | None = None
    test_name: str | None = None


class _Report(msgspec.Struct):
    findings: list[_Finding]


def read_review_notes(checkout_directory: Path) -> list[ReviewNote]:
    """Return the unconfirmed findings in the reviewer's checkout. Raise if it has no report."""
    if (content := _read_contained_file(checkout_directory, REPORT_FILE_NAME)) is None:
        raise TravisError(ErrorCode.REVIEW_FAILED, f"It wrote no {REPORT_FILE_NAME}.")
    try:
        report = msgspec.json.decode(content, type=_Report)
    except (msgspec.DecodeError, RecursionError) as error:
        message = f"Its {REPORT_FILE_NAME} is invalid: {error}."
        raise TravisError(ErrorCode.REVIEW_FAILED, message) from None
    notes = []
    for finding in report.findings[:MAX_FINDINGS]:
        note = ReviewNote(text=finding.text[:_MAX_OUTPUT_LENGTH])
        path = os.path.normpath(finding.test_file or ".")
        if finding.test_name and (source := _read_contained_file(checkout_directory, path)):
            note = replace(note, test=finding.test_name, test_file=path, test_source=source)
        notes.append(note)
    return notes


def _resolve_contained_path(directory: Path, relative_path: str) -> Path | None:
    """Return the path in `directory`, or None if it leaves it, has a symlink or is in .git."""
    parts = Path(relative_path).parts
    if "\0" in relative_path or os.path.isabs(relative_path) or ".git" in parts:
        return None
    path = directory.resolve() / relative_path
    return path if path.resolve() == path else None


def _read_contained_file(directory: Path, relative_path: str) -> str | None:
    path = _resolve_contained_path(directory, relative_path)
    if not (path and os.path.isfile(path) and path.stat().st_size <= _MAX_FILE_BYTES):
        return None
    return redact_registered_secrets(path.read_text(errors="replace"))


async def confirm_notes(
    gate_config: GateConfig, commit: str, notes: Sequence[ReviewNote]
) -> list[ReviewNote]:
    """Return `notes`. A note keeps its test only if the checks report that test as failed.

    Only the note's test file is added to `commit`, so the reviewer's other edits have no effect.
    """
    cases_by_file: dict[tuple[str, str], Mapping[str, TestCase]] = {}
    confirmed_notes = []
    for note in notes:
        failure = None
        if note.test and note.test_file and note.test_source:
            test_file = (note.test_file, note.test_source)
            if test_file not in cases_by_file:
                cases_by_file[test_file] = await _run_test_file(gate_config, commit, *test_file)
            failure = _find_failure(cases_by_file[test_file], note.test_file, note.test)
        confirmed_notes.append(
            replace(note, test=failure.id, output=failure.message[-_MAX_OUTPUT_LENGTH:])
            if failure
            else ReviewNote(text=note.text)
        )
    return confirmed_notes


async def _run_test_file(
    gate_config: GateConfig, commit: str, relative_path: str, source: str
) -> dict[str, TestCase]:
    def write_test_file(clone: ScratchClone) -> None:
        if path := _resolve_contained_path(clone.directory, relative_path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source)

    try:
        check_runs = await run_checks(
            gate_config, commit, write_test_file, [TestSelector(relative_path)]
        )
    except SetupError, NotADirectoryError, IsADirectoryError, FileExistsError:
        return {}
    return {**check_run.test_cases for check_run in check_runs}


def _find_failure(cases: Mapping[str, TestCase], path: str, test_name: str) -> TestCase | None:
    """Return the failed test `test_name` of `path`. A test that cannot load shows no defect."""
    failures = (
        case
        for case in cases.values()
        if case.outcome == "failed" and case.name and case.file in (path, None)
    )
    return next((case for case in failures if is_same_test(test_name, case.id)), None)


def is_same_test(name: str, test_id: str) -> bool:
    """Return whether `name`, as an agent wrote it, is `test_id` or its last components."""
    separators = (":", ".", "/", " ")
    suffixes = tuple(separator + name for separator in separators)
    return any(id == name or id.endswith(suffixes) for id in (test_id, test_id.partition("[")[0]))


def apply_review_notes(findings: GateFindings, notes: list[ReviewNote]) -> GateFindings:
    """Return `findings` with the confirmed and unconfirmed `notes`. A confirmed one rejects."""
    findings = replace(findings, review_notes=notes)
    if not (failed_tests := [note.test for note in notes if note.test]):
        return findings
    reason = (
        f"The reviewer found {format_count(len(failed_tests), 'defect')} that a failing test "
        f"confirms: {format_name_list(failed_tests)}."
    )
    return replace(findings, status="rejected", reason=reason, correctable=True)
