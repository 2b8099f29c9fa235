"""Grade a candidate: apply its patch, revert protected changes, add hidden tests, run the tests."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import trio

from travis.errors import TravisError
from travis.git import ChangeKind
from travis.supervisor.process import TailBuffer
from travis.traaviis.execution import patches
from travis.traaviis.execution.command_runner import MAX_LOG_BYTES, execute_command
from travis.traaviis.profiles.strict.command_sandbox import CommandSandbox
from travis.traaviis.profiles.strict.setup_cache import (
    SetupResult,
    create_command_sandbox,
    ensure_setup,
)
from travis.traaviis.profiles.strict.task_config import TestPlan
from travis.traaviis.sessions import EpisodeSession, Verdict
from travis.traaviis.storage.canonical_json import Document
from travis.traaviis.storage.file_trees import write_file
from travis.traaviis.storage.safe_paths import MAX_READ_BYTES, matches_any_glob
from travis.traaviis.storage.snapshots import SYMLINK_MODE, is_escaping_symlink, is_portable_path
from travis.traaviis.verification import junit
from travis.traaviis.verification.protected_files import (
    ProtectedChange,
    find_protected_changes,
    is_test_path,
)
from travis.traaviis.verification.runners.evaluation import (
    FailureReason,
    TestRequirements,
    TestRun,
    evaluate_test_run,
)
from travis.traaviis.verification.runners.results import TestOutcome
from travis.traaviis.verification.shell_parser import find_invocations

_MAX_REPORTED_NAMES = 50


def apply_candidate(session: EpisodeSession, patch: bytes | None) -> dict[str, ChangeKind] | None:
    """Reset the working copy and apply `patch`. Return its changes, or None if it is invalid."""
    workspace = session.workspace
    workspace.reset()
    if patch is None:
        return {}
    if not patches.apply_patch(workspace, patch, session.directory):
        return None
    changes = workspace.list_changes()
    possible_symlinks = {
        *changes,
        *(path for path, mode in workspace.content.modes.items() if mode == SYMLINK_MODE),
    }
    files = {
        path: workspace.root / path for path in possible_symlinks if changes.get(path) != "deleted"
    }
    links = {path: os.readlink(file) for path, file in files.items() if file.is_symlink()}
    if any(is_escaping_symlink(path, links) for path in links) or not all(
        map(is_portable_path, changes)
    ):
        return None
    return changes


def revert_protected_changes(
    session: EpisodeSession, test_plan: TestPlan, changes: Mapping[str, ChangeKind]
) -> list[str]:
    """Revert the `changes` to tests and test configuration, and return their paths."""
    workspace, subject = session.workspace, session.task.subject
    protected_by_path = {
        p.path: p
        for p in find_protected_changes(changes, [test_plan.command], subject.read, workspace.read)
    }
    for path, change in changes.items():
        # An added test does not affect the reward, and could tamper with the other tests.
        if matches_any_glob(path, test_plan.protected) or (
            change == "added" and is_test_path(path)
        ):
            protected_by_path[path] = ProtectedChange(path, change, "test")
    reverted_changes = [
        protected_change
        for path, protected_change in sorted(protected_by_path.items())
        if not matches_any_glob(path, test_plan.unprotected)
    ]
    for protected_change in sorted(
        reverted_changes, key=lambda protected_change: protected_change.change != "added"
    ):
        if protected_change.change == "added":
            workspace.delete(protected_change.path)
        elif protected_change.merged_content:
            write_file(
                workspace.clear_path(protected_change.path), [protected_change.merged_content]
            )
        else:
            workspace.copy_file(protected_change.path, subject)
    return [protected_change.path for protected_change in reverted_changes]


async def run_tests(session: EpisodeSession, test_plan: TestPlan) -> TestRun:
    """Add the hidden tests to the working copy, and run `test_plan.command` there."""
    setup_result = await ensure_setup(session)
    sandbox = await session.run_blocking(_prepare_test_sandbox, session, test_plan, setup_result)
    invocations = find_invocations([test_plan.command], session.task.subject.read)
    package_env = junit.build_report_environment(
        sandbox.translate_path(sandbox.io_directory),
        _build_test_environment(test_plan, sandbox),
        invocations,
    )
    argv = ["/bin/sh", "-c", test_plan.command]
    command = sandbox.build_command(
        argv,
        test_plan.run_policy.network,
        test_plan.timeout_seconds,
        package_env=package_env,
        variables={},
    )
    exit_code, log = None, TailBuffer(MAX_LOG_BYTES)
    with trio.CancelScope() as overflow_scope:
        exit_code = await execute_command(
            command,
            lambda data: overflow_scope.cancel() if log.total_bytes > MAX_READ_BYTES else log(data),
        )
    report_locations = (
        (sandbox.io_directory, junit.get_report_patterns(invocations)),
        (sandbox.work_directory, test_plan.reports),
    )
    try:
        outcomes = await session.run_blocking(_read_outcomes, report_locations)
    except TravisError as error:
        log(f"\n{error}\n".encode())
        outcomes = None
    return TestRun(exit_code, overflow_scope.cancel_called, outcomes, log.get_text())


def _read_outcomes(
    locations: Iterable[tuple[Path, Iterable[str]]],
) -> dict[str, TestOutcome] | None:
    """Return the merged reports in `locations`, which are (directory, glob patterns), or None."""
    reports = [
        report for location in locations if (report := junit.read_reports(*location)) is not None
    ]
    return junit.merge_outcomes(*reports) if reports else None


def _build_test_environment(test_plan: TestPlan, sandbox: CommandSandbox) -> dict[str, str]:
    # The user's Python may have this project installed, so the candidate must come first.
    source_directory = sandbox.work_directory / "src"
    roots = (
        [source_directory]
        if source_directory.is_dir() and not (source_directory / "__init__.py").exists()
        else []
    )
    env = {
        "PYTHONPATH": os.pathsep.join(map(sandbox.translate_path, [*roots, sandbox.work_directory]))
    }
    env |= test_plan.run_policy.environment
    # Without this, one test file that cannot be imported hides the names of all the tests.
    env["PYTEST_ADDOPTS"] = env.get("PYTEST_ADDOPTS", "") + " --continue-on-collection-errors"
    return env


def _prepare_test_sandbox(
    session: EpisodeSession, test_plan: TestPlan, setup_result: SetupResult
) -> CommandSandbox:
    sandbox = create_command_sandbox(session, setup_result)
    root, hidden_tests = session.workspace.root, session.task.hidden_tests
    # Delete existing reports, including those under symlinks, so that only this run's count.
    report_paths = (
        path.parent.resolve() / path.name for g in test_plan.reports for path in root.glob(g)
    )
    stale_reports = [
        str(path.relative_to(root)) for path in report_paths if path.is_relative_to(root)
    ]
    for path in (*test_plan.removed, *stale_reports):
        session.workspace.delete(path)
    if hidden_tests:
        for path in hidden_tests.digests:
            session.workspace.copy_file(path, hidden_tests)
    return sandbox


def get_failure_detail(
    test_run: TestRun, test_plan: TestPlan, is_report_expected: bool
) -> Document | None:
    """Return the evidence for why `test_run` fails `test_plan`, or None if it passes."""
    requirements = TestRequirements(
        command=test_plan.command,
        is_report_expected=is_report_expected,
        must_pass=test_plan.must_pass,
        must_print=test_plan.must_print,
        allowed_exit_codes=test_plan.allowed_exit_codes,
    )
    failure = evaluate_test_run(test_run, requirements)
    if failure is None:
        return None
    detail: Document = {"reason": failure.reason.value}
    if failure.reason is FailureReason.REQUIRED_TESTS:
        detail |= {"count": len(failure.names), "tests": failure.names[:_MAX_REPORTED_NAMES]}
    elif failure.reason is FailureReason.MISSING_OUTPUT:
        detail["output"] = failure.names[:_MAX_REPORTED_NAMES]
    return detail


async def verify_tests(
    session: EpisodeSession, test_plan: TestPlan, changes: Mapping[str, ChangeKind]
) -> Verdict:
    reverted_paths = await session.run_blocking(
        revert_protected_changes, session, test_plan, changes
    )
    test_run = await run_tests(session, test_plan)
    session.logs["patched"] = session.redactor.redact_encoded(test_run.output.encode())
    detail = {"exit_code": test_run.exit_code, "undone": reverted_paths}
    is_report_expected = junit.should_expect_report(test_plan.command, session.task.subject.read)
    failure_detail = await session.run_blocking(
        get_failure_detail, test_run, test_plan, is_report_expected
    )
    if failure_detail is None:
        return Verdict("pass", detail)
    if await _is_host_failure(session, test_plan, test_run):
        # Stored format: hashed into the episode id.
        reason = "the tests do not run here as they did for their author, even with no candidate"
        return Verdict("error", {"reason": reason})
    return Verdict("fail", {**detail, **failure_detail})


async def _is_host_failure(session: EpisodeSession, test_plan: TestPlan, test_run: TestRun) -> bool:
    """Return whether `test_run` is abnormal and a run on the unpatched subject is too."""
    expected_baseline = test_plan.baseline

    def is_abnormal(checked_run: TestRun) -> bool:
        if expected_baseline is None:
            return checked_run.is_runner_missing
        has_fewer_tests = (
            len(checked_run.outcomes or ()) < expected_baseline.reported
            or len(checked_run.passed_tests) < expected_baseline.passed
        )
        return has_fewer_tests or checked_run.exit_code != expected_baseline.exit_code

    if not is_abnormal(test_run):
        return False
    await session.run_blocking(apply_candidate, session, None)
    baseline_run = await run_tests(session, test_plan)
    session.logs["baseline"] = session.redactor.redact_encoded(baseline_run.output.encode())
    return is_abnormal(baseline_run)
