"""Decide the verdict for a change whose checks pass."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from travis.mailbox.records import GateFindings, WorkerClaims
from travis.text import format_name_list, replace_surrogates
from travis.traaviis.verification.decision.attribution import Attribution, attribute_checks
from travis.traaviis.verification.decision.experiments import CheckRuns, Experiments
from travis.traaviis.verification.decision.proof import Proof, find_proof
from travis.traaviis.verification.evidence.test_edits import list_new_definitions

MAX_STORED_NAMES = 100
# A check that may show its runner's output only when it fails.
_SUPPRESSED_OUTPUT_PATTERN = re.compile(r">(?!&)|on-failure")
_MAX_NAMES_IN_REASON = 3


async def decide_verdict(
    experiments: Experiments, findings: GateFindings
) -> tuple[GateFindings, Proof]:
    """Return `findings` as `verified`, `unproven` or `needs_review`, and the proof of the first."""
    if findings.flaky_checks:
        return _report_flaky_checks(findings, findings.flaky_checks, "this commit"), Proof()
    attributions = await attribute_checks(experiments, findings.claims or WorkerClaims())
    if review_findings := _request_review(experiments, findings, attributions):
        return review_findings, Proof()
    subjects = {path for attribution in attributions for path in attribution.subjects}
    proof = await find_proof(experiments, subjects)
    if proof.flaky_commands:
        return _report_flaky_checks(findings, proof.flaky_commands, "the base"), Proof()
    findings = _describe_passing_checks(experiments, findings, attributions)
    if proof.tests_by_command or proof.commands:
        return _add_evidence(findings, proof), proof
    runs_tests = any(c.head.test_cases or c.head.has_summary for c in experiments.checks)
    reason = f"{findings.reason} No test or check fails without the change."
    findings = replace(findings, status="unproven", reason=reason)
    return replace(findings, is_test_missing=runs_tests or None), proof


def has_lost_summary(check: CheckRuns) -> bool:
    return check.base.has_summary and not (check.head.has_summary or check.head.test_cases)


def _report_flaky_checks(findings: GateFindings, commands: list[str], where: str) -> GateFindings:
    reason = f"{_format_commands(commands)} both failed and passed on {where}, so it is flaky."
    return replace(findings, status="needs_review", reason=reason, flaky_checks=commands)


def _format_commands(commands: Sequence[str]) -> str:
    return format_name_list([f"`{command}`" for command in commands])


def _request_review(
    experiments: Experiments, findings: GateFindings, attributions: Sequence[Attribution]
) -> GateFindings | None:
    """Return `findings` as `needs_review` if a check passes for a reason other than the product."""
    findings = replace(findings, status="needs_review")
    if hunks := [hunk for attribution in attributions for hunk in attribution.hunks]:
        paths = list(dict.fromkeys(hunk.path for hunk in hunks))
        broken_tests = {t.name: t for attribution in attributions for t in attribution.broken_tests}
        reason = f"The checks pass only with the worker's changes to {format_name_list(paths)}"
        if any(change.role == "product" and change.path in paths for change in experiments.changes):
            reason += ", in comments, suppressions or inline tests"
        if broken_tests:
            names = format_name_list(list(broken_tests), _MAX_NAMES_IN_REASON)
            reason += f". Existing tests that fail with the new code: {names}"
        return replace(
            findings,
            reason=f"{reason}.",
            files=paths,
            decisive_hunks=hunks,
            broken_tests=list(broken_tests.values()) or None,
        )
    if names_by_check := [
        attribution.missing_tests for attribution in attributions if attribution.missing_tests
    ]:
        names = format_name_list(sorted(set().union(*names_by_check)))
        return replace(findings, reason=f"The checks pass, but these tests no longer run: {names}.")
    if commands := [
        check.command
        for check in experiments.checks
        if has_lost_summary(check) and not _SUPPRESSED_OUTPUT_PATTERN.search(check.command)
    ]:
        reason = f"{_format_commands(commands)} exited 0, but with no sign of running its tests."
        return replace(findings, reason=reason)
    return None


def _describe_passing_checks(
    experiments: Experiments, findings: GateFindings, attributions: Sequence[Attribution]
) -> GateFindings:
    """Return `findings` with the edited tests and configuration that the checks pass without."""
    reverted_paths = {path for attribution in attributions for path in attribution.reverted_paths}
    # One check may pass without a file that is the product of another.
    reverted_paths -= {path for attribution in attributions for path in attribution.subjects}
    test_paths, other_paths = list[str](), list[str]()
    for change in experiments.changes:
        if change.path not in reverted_paths:
            continue
        if change.role in ("test_support", "other"):
            other_paths.append(replace_surrogates(change.path))
        elif change.kind != "added" and (change.role == "test" or list_new_definitions(change)):
            test_paths.append(replace_surrogates(change.path))
    reason = "Every check passed on a clean checkout"
    if test_paths:
        reason += f", also with the base's tests in {format_name_list(test_paths)}"
    if other_paths:
        reason += f", also without the changes to {format_name_list(other_paths)}"
    return replace(findings, reason=f"{reason}.", files=sorted(test_paths + other_paths))


def _add_evidence(findings: GateFindings, proof: Proof) -> GateFindings:
    test_ids = (test_case.id for tests in proof.tests_by_command.values() for test_case in tests)
    test_names = list(dict.fromkeys(map(replace_surrogates, test_ids)))
    names = [*test_names, *(f"`{command}`" for command in proof.commands)]
    verb = "fails" if len(names) == 1 else "fail"
    reason = f"{format_name_list(names, _MAX_NAMES_IN_REASON)} {verb} without the change."
    return replace(
        findings,
        status="verified",
        reason=f"{findings.reason} {reason}",
        evidence=[*test_names[:MAX_STORED_NAMES], *proof.commands],
    )
