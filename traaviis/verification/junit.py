"""Configure test runners to write JUnit XML reports, and parse those reports as untrusted input.

Run the command with the result of `build_report_environment`, using an empty directory outside the
tree under test, then call `read_reports` on that directory. If `should_expect_report` is true, exit
code 0 without a report means that the process exited before its tests finished.

The code under test shares the runner's process, so the integrity checks are heuristics. They detect
forged or edited reports only from code that was not written to evade them.
"""

import os
import re
import shlex
import stat
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from xml.parsers import expat

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.process_token import get_process_token
from travis.traaviis.verification.runners.results import OUTCOMES_BY_SEVERITY, TestOutcome
from travis.traaviis.verification.shell_parser import FileReader, Invocation, find_invocations

MAX_TOTAL_REPORT_BYTES = 64 * 2**20
_MAX_XML_DEPTH = 100
_OUTCOME_BY_TAG: dict[str, TestOutcome] = {
    "skipped": "skipped",
    "failure": "failed",
    "error": "failed",
}
# With one of these arguments, pytest writes its report elsewhere or runs no test.
_REPORT_OVERRIDING_ARGS = ("--junit", "--version", "--help", "-h", "no:junitxml")
# These programs start pytest without inheriting the environment.
_ENVIRONMENT_RESETTING_PROGRAMS = frozenset(
    {"tox", "nox", "docker", "podman", "ssh", "sudo", "unset"}
)
# These programs write no report, and may appear in the same command as the runner.
_NON_RUNNER_PROGRAMS = frozenset(
    {"sh", "bash", "source", ".", "set", "export", "echo", "tail", "tee", "ruff", "mypy", "flake8"}
)
_NONCE_REPORT_FILE = "pytest-sealed.xml"
# Node also writes a <failure> for these kinds of <skipped>, but does not count it as a failure.
_NODE_SKIP_TYPES = ("todo", "skipped")
# XML forbids these, but some Node releases copy them, as in colour codes, from failure messages.
_CONTROL_BYTES = bytes(set(range(32)) - set(b"\t\n\r"))
_UTF8_NONCHARACTERS = re.compile(rb"\xef\xbf[\xbe\xbf]")
_PYTEST_SUMMARY = re.compile(r"(?m)^(?:=+ )?((?:\d+ [a-z ]+, )*\d+ [a-z ]+) in \d+\.\d+s\b")


def _get_suite_nonce() -> str:
    """Return the suite name in this process's sealed reports. A forged report lacks it."""
    return f"run{get_process_token('suite')}"


def build_report_environment(
    report_directory: Path | str, env: Mapping[str, str], invocations: Iterable[Invocation] = ()
) -> dict[str, str]:
    """Return `env` plus the variables that make test runners write to `report_directory`.

    NODE_OPTIONS is set only if `invocations` includes Node's test runner, because before Node 20.8
    the reporter options make every Node program fail.
    """
    invocations = list(invocations)
    should_use_nonce = "junit_suite_name" not in str(invocations)
    option = shlex.quote(
        f"--junitxml={report_directory}/{_NONCE_REPORT_FILE if should_use_nonce else 'pytest.xml'}"
    )
    if should_use_nonce:
        option += f" --override-ini=junit_suite_name={_get_suite_nonce()}"
    if any(map(_is_node_test_runner, invocations)):
        reporters = {"spec": "stdout", "junit": f"{report_directory}/node.xml"}
        flags = (
            f'--test-reporter={k} --test-reporter-destination="{v}"' for k, v in reporters.items()
        )
        env = {**env, "NODE_OPTIONS": " ".join([env.get("NODE_OPTIONS", ""), *flags]).strip()}
    env = {**env, "PYTEST_ADDOPTS": f"{env.get('PYTEST_ADDOPTS', '')} {option}".strip()}
    if _get_only_report_name(invocations) == _NONCE_REPORT_FILE:
        return env
    return {
        **env,
        "GOTESTSUM_JUNITFILE": f"{report_directory}/go.xml",
        "GTEST_OUTPUT": f"xml:{report_directory}/",
        "JEST_JUNIT_OUTPUT_DIR": str(report_directory),
        "MOCHA_FILE": f"{report_directory}/mocha.xml",
        # For any other runner, the command must name a file in this directory.
        "TRVS_JUNIT_DIR": str(report_directory),
    }


def _is_node_test_runner(invocation: Invocation) -> bool:
    return (
        invocation.program == "node"
        and "--test" in invocation.args
        and "reporter" not in str(invocation.args)
    )


def _is_pytest(invocation: Invocation) -> bool:
    overrides_report = any(arg.startswith(_REPORT_OVERRIDING_ARGS) for arg in invocation.args)
    return invocation.program in ("pytest", "py.test") and not overrides_report


def _get_only_report_name(invocations: list[Invocation]) -> str | None:
    """Return the name of the only report that `invocations` can write, or None if unknown."""
    if re.search("TRVS_JUNIT_DIR|junit_suite_name", str(invocations)):
        return None
    shell_scripts = (c for c in invocations if c.script and c.program in ("sh", "bash"))
    runners = [*shell_scripts, *(c for c in invocations if c.program not in _NON_RUNNER_PROGRAMS)]
    for name, is_runner in ((_NONCE_REPORT_FILE, _is_pytest), ("node.xml", _is_node_test_runner)):
        if runners and all(map(is_runner, runners)):
            return name
    return None


def get_report_patterns(invocations: Iterable[Invocation]) -> list[str]:
    """Return glob patterns for `read_reports` that exclude files the runner cannot have written."""
    return [_get_only_report_name(list(invocations)) or "*.xml"]


def contradicts_output(outcomes: Mapping[str, TestOutcome], output: str) -> bool:
    """Return whether pytest's summary in `output` has a failure that `outcomes` omits."""
    summaries = _PYTEST_SUMMARY.findall(output)
    failure_match = summaries and re.search(r"\d (failed|error)", summaries[-1])
    return bool(failure_match) and "failed" not in outcomes.values()


def merge_outcomes(*reports: Mapping[str, TestOutcome]) -> dict[str, TestOutcome]:
    outcomes: dict[str, TestOutcome] = {}
    for test, outcome in (*report.items() for report in reports):
        _record_outcome(outcomes, test, outcome)
    return outcomes


def _record_outcome(outcomes: dict[str, TestOutcome], test: str, outcome: TestOutcome) -> None:
    outcomes[test] = max(outcome, outcomes.get(test, outcome), key=OUTCOMES_BY_SEVERITY.index)


def should_expect_report(command: str, read_file: FileReader) -> bool:
    """Return whether `command` always writes a report when it runs to completion.

    `read_file` reads the base revision.
    """
    invocations = find_invocations([command], read_file)
    if not ("TRVS_JUNIT_DIR" in command or any(map(_is_pytest, invocations))):
        return False
    config_contents = (
        read_file(name) or b"" for name in ("pytest.ini", "pyproject.toml", "setup.cfg")
    )
    if any(
        invocation.program in _ENVIRONMENT_RESETTING_PROGRAMS for invocation in invocations
    ) or any(b"no:junit" in s for s in config_contents):
        return False
    return not ("PYTEST_ADDOPTS" in command or "env -i" in command)


def read_reports(
    report_directory: Path, patterns: Iterable[str] = ("*.xml",)
) -> dict[str, TestOutcome] | None:
    """Return each test's outcome by `class::name`, or None if `patterns` match no file.

    A duplicate name gets its worst outcome. Parsing can take seconds, so async callers must use a
    thread.
    """
    paths = find_report_paths(report_directory, patterns)
    outcomes: dict[str, TestOutcome] = {}
    for case in read_report_cases(paths):
        _record_outcome(outcomes, case.qualified_name, case.outcome)
    return outcomes if paths else None


def find_report_paths(report_directory: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in report_directory.glob(pattern)})


def read_report_cases(paths: Iterable[Path]) -> list[ReportCase]:
    """Return the test cases in the JUnit reports at `paths`."""
    cases: list[ReportCase] = []
    for path, data in read_report_files(paths):
        try:
            _create_report_parser(path.name, cases).Parse(_remove_invalid_characters(data), True)
            if path.name == _NONCE_REPORT_FILE:
                _verify_report_integrity(data)
        except (ValueError, LookupError, expat.ExpatError) as error:
            raise make_report_error(path, error) from None
    return cases


def read_report_files(paths: Iterable[Path]) -> Iterator[tuple[Path, bytes]]:
    """Yield (path, content) for `paths`, which the code under test may have replaced."""
    remaining_bytes = MAX_TOTAL_REPORT_BYTES
    for path in paths:
        try:
            # The path may be a symlink to a private file, or a FIFO that blocks forever.
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                stat_result = os.fstat(file.fileno())
                remaining_bytes -= stat_result.st_size
                if not stat.S_ISREG(stat_result.st_mode) or remaining_bytes < 0:
                    raise ValueError("reports must be regular files of at most 64 MiB in total")
                data = file.read(stat_result.st_size)
        except (OSError, ValueError) as error:
            raise make_report_error(path, error) from None
        yield path, data


def make_report_error(path: Path, cause: Exception) -> TravisError:
    message = f"Cannot read the test report {path.name}: {cause}."
    return TravisError(ErrorCode.INVALID_TEST_REPORT, message)


def _remove_invalid_characters(report: bytes) -> bytes:
    is_utf16 = report.startswith((BOM_UTF16_LE, BOM_UTF16_BE, b"<\0", b"\0<"))
    if is_utf16:
        return report
    return _UTF8_NONCHARACTERS.sub(b"", report.translate(None, _CONTROL_BYTES))


def _verify_report_integrity(report: bytes) -> None:
    if _get_suite_nonce().encode() not in report:
        raise ValueError("pytest did not write it")
    failure_match = re.search(rb'<testsuite [^>]{0,200}\b(errors|failures)="[1-9]', report)
    if failure_match and not re.search(b"<(failure|error)", report):
        raise ValueError("it counts failures but lists none")


@dataclass(slots=True)
class ReportCase:
    """A <testcase> element."""

    report_name: str
    class_name: str
    name: str
    file: str | None
    outcome: TestOutcome
    message: str = ""
    ignores_failure: bool = False

    @property
    def qualified_name(self) -> str:
        return "::".join(filter(None, (self.class_name, self.name)))

    def add_child(self, tag: str, attributes: Mapping[str, str]) -> None:
        if tag == "skipped" and attributes.get("type") in _NODE_SKIP_TYPES:
            self.ignores_failure = True
        if tag in _OUTCOME_BY_TAG:
            self.outcome = max(self.outcome, _OUTCOME_BY_TAG[tag], key=OUTCOMES_BY_SEVERITY.index)
        if _OUTCOME_BY_TAG.get(tag) == "failed":
            self.message = self.message or attributes.get("message", "")
        if self.ignores_failure:
            self.outcome = "skipped"


def _create_report_parser(report_name: str, cases: list[ReportCase]) -> expat.XMLParserType:
    open_elements: list[ReportCase | None] = []

    def handle_start_element(tag: str, attributes: dict[str, str]) -> None:
        if len(open_elements) >= _MAX_XML_DEPTH:
            raise ValueError(f"it is nested more than {_MAX_XML_DEPTH} elements deep")
        test_case = None
        if tag == "testcase":
            test_case = ReportCase(
                report_name,
                class_name=attributes.get("classname", ""),
                name=attributes.get("name", ""),
                file=attributes.get("file"),
                outcome="skipped" if attributes.get("status") == "notrun" else "passed",
            )
        elif open_elements and (parent := open_elements[-1]):
            parent.add_child(tag, attributes)
        open_elements.append(test_case)

    def handle_end_element(_tag: str) -> None:
        if test_case := open_elements.pop():
            cases.append(test_case)

    def reject_doctype(*_: object) -> None:
        raise ValueError("it declares a document type")

    parser = expat.ParserCreate()
    parser.StartElementHandler = handle_start_element
    parser.EndElementHandler = handle_end_element
    parser.StartDoctypeDeclHandler = reject_doctype
    return parser
