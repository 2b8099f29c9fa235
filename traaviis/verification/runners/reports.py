"""Parse the event files and JUnit reports of one instrumented command, as untrusted input."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from travis.redact import redact_excerpt
from travis.traaviis.verification import junit
from travis.traaviis.verification.runners.failure_kinds import classify_failure
from travis.traaviis.verification.runners.instrumentation import (
    EVENTS_DIRECTORY_NAME,
    exclude_node,
)
from travis.traaviis.verification.runners.results import TestCase, TestOutcome, index_test_cases
from travis.traaviis.verification.shell_parser import Invocation

_MAX_MESSAGE_LENGTH = 2000
_COLOR_CODE_PATTERN = re.compile(r"\x1b\[[\d;]*m")
# A JUnit report with one of these names repeats the events of that runner.
_RUNNER_BY_REPORT_NAME = {
    "pytest-sealed.xml": "pytest",
    "pytest.xml": "pytest",
    "go.xml": "go",
    "junit.xml": "jest",
    "mocha.xml": "mocha",
}


class TestReport(msgspec.Struct, frozen=True):
    """What the test runners of one command reported."""

    test_cases: dict[str, TestCase]  # by id
    runners: frozenset[str] = frozenset()  # those that started
    is_complete: bool = True  # False if a runner exited before its tests finished
    is_listing: bool = False  # whether a runner was asked only to list its tests


class _Event(msgspec.Struct, rename="camel"):
    type: Literal["start", "case", "end", "list"]
    runner: str
    file: str | None = None
    name: str = ""
    declared_name: str | None = None
    line: int | None = None
    outcome: TestOutcome = "failed"
    error_type: str = ""
    message: str = ""


def read_test_report(
    report_directory: Path, checkout_directory: Path, invocations: Sequence[Invocation] = ()
) -> TestReport:
    """Return the results in `report_directory`, which `instrument_runners` prepared.

    Raise `invalid_test_report` if a file is malformed. Async callers must use a thread.
    """
    events = list(_read_events(report_directory / EVENTS_DIRECTORY_NAME))
    event_types = [event.type for event in events]
    runners = {event.runner for event in events}
    patterns = junit.get_report_patterns(exclude_node(invocations))
    paths = [
        path
        for path in junit.find_report_paths(report_directory, patterns)
        if _RUNNER_BY_REPORT_NAME.get(path.name) not in runners
    ]
    events += map(_convert_junit_case, junit.read_report_cases(paths))
    root = f"{checkout_directory.resolve()}{os.sep}"
    return TestReport(
        index_test_cases(_build_test_case(e, root) for e in events if e.type == "case"),
        frozenset(event.runner for event in events),
        is_complete=event_types.count("start") <= event_types.count("end"),
        is_listing="list" in event_types,
    )


def _read_events(events_directory: Path) -> Iterator[_Event]:
    decoder = msgspec.json.Decoder(_Event)
    for path, data in junit.read_report_files(sorted(events_directory.glob("*.jsonl"))):
        try:
            # A process that was killed can leave a partial last line.
            yield from decoder.decode_lines(data[: data.rfind(b"\n") + 1])
        except (ValueError, RecursionError) as error:
            raise junit.make_report_error(path, error) from None


def _convert_junit_case(case: junit.ReportCase) -> _Event:
    error_match = re.match(r'(?:failed on \w+ with ")?(?:\w+\.)*(\w+):', case.message)
    event = _Event(
        "case",
        "junit",
        name=case.qualified_name,
        outcome=case.outcome,
        error_type=error_match[1] if error_match else "AssertionError",
        message=case.message,
    )
    if _RUNNER_BY_REPORT_NAME.get(case.report_name) == "pytest" and case.file:
        event.runner, event.file, event.name = "pytest", case.file, ""
        if case.class_name:  # otherwise it is the result of collecting the file
            module = case.file.removesuffix(".py").replace("/", ".")
            classes = case.class_name.removeprefix(module).split(".")
            event.name = "::".join(filter(None, [*classes, case.name]))
            event.declared_name = case.name.partition("[")[0]
    return event


def _build_test_case(event: _Event, root: str) -> TestCase:
    """Convert `event`, with its paths relative to `root`, which ends with a separator."""
    file = event.file and os.path.normpath(f"{event.file}{os.sep}".removeprefix(root))
    test_case = TestCase(
        file=file,
        name=event.name.replace(root, ""),
        outcome=event.outcome,
        runner=event.runner,
        declared_name=event.declared_name,
        line=event.line,
    )
    if event.outcome != "failed":
        return test_case
    message = _COLOR_CODE_PATTERN.sub("", event.message).replace(f"file://{root}", "")
    message = message.replace(root, "").strip()
    is_truncated = len(message) > _MAX_MESSAGE_LENGTH
    message = redact_excerpt(message[:_MAX_MESSAGE_LENGTH], cut_start=False, cut_end=is_truncated)
    failure_kind = classify_failure(event.error_type, message, test_case.is_load_error)
    return msgspec.structs.replace(test_case, failure_kind=failure_kind, message=message)
