"""Decide the verdict for a reported commit."""

import os
from collections.abc import Mapping, Sequence
from functools import partial

import trio
from msgspec.structs import replace

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import remove_tree
from travis.git import ChangeKind, as_repository, run_git, try_run_git
from travis.mailbox.records import GateFindings, Task, WorkerClaims
from travis.text import format_count, format_name_list, replace_surrogates
from travis.traaviis.verification.decision.experiments import CheckRuns
from travis.traaviis.verification.decision.verdict import decide_verdict, has_lost_summary
from travis.traaviis.verification.evidence import comparison
from travis.workers.gate.baseline import list_base_failures
from travis.workers.gate.check_runner import NO_TESTS_PROBLEM, format_check_failures
from travis.workers.gate.config import GateConfig
from travis.workers.gate.early_runs import start_early_runs
from travis.workers.gate.ignored_files import diagnose_missing_files, is_ignored_file_named
from travis.workers.gate.mutation import measure_test_strength
from travis.workers.gate.paired_runs import run_base_and_head
from travis.workers.gate.variants import get_variant_timeout, prepare_experiments
from travis.workers.tasks.changes import validate_commit


async def verify_commit(
    gate_config: GateConfig,
    task: Task,
    commit: str,
    worktree: str,
    is_reported: bool,
    claims: WorkerClaims | None = None,
    earlier_findings: Sequence[GateFindings] = (),
) -> GateFindings:
    """Return the findings for `commit`, the result of `task` in the worker's `worktree`.

    `is_reported` is false for a packet that was inferred from git. `earlier_findings` are the
    task's previous findings; those for the same tree as `commit` reveal flaky checks.
    """
    findings = GateFindings(
        status="rejected",
        reason="",
        base=task.start or task.base,
        commit=commit,
        claims=claims or WorkerClaims(),
    )
    try:
        changes, diffstat = await trio.to_thread.run_sync(
            _inspect_commit, gate_config, task, findings
        )
        findings = replace(findings, diffstat=diffstat)
        if gate_config.checks:
            base = str(findings.base)
            async with start_early_runs(gate_config, base, commit, changes) as early_runs:
                findings, checks = await _run_checks(gate_config, findings, earlier_findings)
                if not all(result.passed for result in findings.checks):
                    return await _explain_failure(gate_config, findings, checks, changes, worktree)
                if not changes:
                    reason = "Nothing was changed, and the checks pass."
                    return replace(findings, status="no_change", reason=reason)
                gate_config.report_progress("Finding the part of the change that the checks need.")
                experiments = await trio.to_thread.run_sync(
                    prepare_experiments,
                    *(gate_config, base, commit, changes, checks),
                    partial(early_runs.run_tree, get_variant_timeout(gate_config, checks)),
                    bool(task.definition.merges),
                )
                findings, proof = await decide_verdict(experiments, findings)
                mutation = await measure_test_strength(
                    gate_config,
                    commit,
                    experiments,
                    proof.tests_by_command,
                    early_runs.mutation_run,
                )
                return replace(findings, mutation=mutation)
    except TravisError as error:
        if error.code not in (
            ErrorCode.INVALID_COMMIT,
            ErrorCode.OWNERSHIP_VIOLATION,
            ErrorCode.SETUP_FAILED,
        ):
            raise
        return replace(findings, reason=error.message, correctable=True)
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(remove_tree, gate_config.scratch_directory)
    # A task that owns no paths is an inspection, which is not expected to change any.
    if changes or is_reported or not task.definition.ownership["ownedPaths"]:
        reason = "The task has no checks: only the commit and its paths were validated."
        return replace(findings, status="unchecked", reason=reason)
    reason = "The worker changed nothing and gave no report."
    return replace(findings, status="no_change", reason=reason)


def _inspect_commit(
    gate_config: GateConfig, task: Task, findings: GateFindings
) -> tuple[Mapping[str, ChangeKind], str]:
    """Validate the commit of `findings`, and return its changed paths and its diffstat."""
    base, commit = str(findings.base), str(findings.commit)
    # Grafts could give the commit a parent that it does not have.
    env = os.environ | {"GIT_GRAFT_FILE": os.devnull}
    repository = as_repository(gate_config.repository)._replace(env=env)
    changes = validate_commit(repository, task, commit)
    diff_args = ("diff-tree", "-r", "--find-renames", "--stat=100,70,30", base, commit)
    diffstat = run_git(repository, "-c", "core.quotePath=false", *diff_args)
    return changes, replace_surrogates(diffstat)


async def _run_checks(
    gate_config: GateConfig, findings: GateFindings, earlier_findings: Sequence[GateFindings]
) -> tuple[GateFindings, list[CheckRuns]]:
    commit = str(findings.commit)
    check_count = format_count(len(gate_config.checks), "check")
    gate_config.report_progress(f"Running {check_count} on a clean checkout of {commit[:10]}.")
    checks = await run_base_and_head(gate_config, str(findings.base), commit)
    results = []
    for check in checks:
        result = replace(check.head.result, passed_on_base=check.base.result.passed)
        has_stopped_testing = not check.head.test_cases and (
            check.base.test_cases or (has_lost_summary(check) and check.base.result.passed)
        )
        if result.passed and has_stopped_testing:
            result = replace(result, passed=False, problem=NO_TESTS_PROBLEM)
        results.append(result)
    base_failures = list_base_failures([check.base for check in checks])
    findings = replace(findings, checks=results, base_failures=base_failures or None)
    flaky_checks = await trio.to_thread.run_sync(
        _find_flaky_checks, gate_config.repository, findings, earlier_findings
    )
    return replace(findings, flaky_checks=flaky_checks or None), checks


def _find_flaky_checks(
    repository: str, findings: GateFindings, earlier_findings: Sequence[GateFindings]
) -> list[str]:
    """Return the commands whose result differs from an earlier one for the same files."""

    def get_tree_id(commit: str | None) -> str | None:
        return try_run_git(repository, "rev-parse", "--verify", f"{commit}^{{tree}}")

    earlier_results = {
        (result.command, result.passed)
        for earlier in earlier_findings
        if earlier.checks and get_tree_id(earlier.commit) == get_tree_id(findings.commit)
        # The user is asked to change the settings after `failed`, which explains another result.
        if earlier.status != "failed"
        for result in earlier.checks
        if not result.withheld
    }
    return [
        result.command
        for result in findings.checks
        if (result.command, not result.passed) in earlier_results
    ]


async def _explain_failure(
    gate_config: GateConfig,
    findings: GateFindings,
    checks: Sequence[CheckRuns],
    changes: Mapping[str, ChangeKind],
    worktree: str,
) -> GateFindings:
    """Return `findings`, in which a check failed, with a status and a reason."""
    commit = str(findings.commit)
    if advice := await diagnose_missing_files(gate_config, commit, worktree, findings.checks):
        return replace(findings, status="failed", reason=advice)
    failed_checks = [check for check in checks if not findings.checks[check.check_index].passed]
    reason = format_check_failures(findings.checks)
    if all(map(_is_base_failure, failed_checks)):
        names = [
            name
            for check in failed_checks
            for name in [case.id for case in comparison.list_failed_tests(check.head.test_cases)]
            or [f"`{check.command}`"]
        ]
        reason += f" Already failing on the base: {replace_surrogates(format_name_list(names))}."
        if findings.claims and findings.claims.out_of_scope_failures:
            reason += " The worker reports that as outside its task."
            return replace(findings, status="needs_review", reason=reason)
    if not changes:
        findings, reason = replace(findings, status="no_change"), f"Nothing was changed. {reason}"
    lacks_ignored_files = await trio.to_thread.run_sync(
        is_ignored_file_named, worktree, findings.checks
    )
    return replace(
        findings, reason=reason, correctable=True, lacks_ignored_files=lacks_ignored_files or None
    )


def _is_base_failure(check: CheckRuns) -> bool:
    base_cases, head_cases = check.base.test_cases, check.head.test_cases
    return (
        not check.base.result.passed
        and check.base.result.problem == check.head.result.problem
        and bool(comparison.list_failed_tests(base_cases))
        == bool(comparison.list_failed_tests(head_cases))
        and not comparison.list_new_failures(base_cases, head_cases)
    )
