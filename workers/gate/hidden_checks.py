"""Run a task's hidden checks.

A worker can receive the `reason` of any findings, so no reason here has a command or its output.
"""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from travis.callbacks import ignore
from travis.mailbox.records import CheckResult, GateFindings, LaunchConfig, Task
from travis.mailbox.store import Store
from travis.text import format_count
from travis.workers.gate.check_runner import run_checks
from travis.workers.gate.config import GateConfig, build_gate_config
from travis.workers.gate.verifier import verify_commit
from travis.workers.git.checkout_setup import SetupError

HIDDEN_EVIDENCE = "a hidden check"


def build_hidden_check_config(
    store: Store,
    tasks: Sequence[Task],
    launch: LaunchConfig,
    scratch_name: str,
    owner_tag: str,
    report_progress: Callable[[str], object],
) -> GateConfig:
    """Return the configuration for the hidden checks of `tasks`, which can read their files."""
    launch = replace(launch, hidden_paths=None)
    gate_config = build_gate_config(store, tasks, launch, scratch_name, owner_tag, report_progress)
    checks = [*(task.definition.hidden_checks or ()) for task in tasks]
    return replace(gate_config, checks=list(dict.fromkeys(checks)))


async def run_hidden_checks(hidden_config: GateConfig, commit: str) -> list[CheckResult]:
    check_count = format_count(len(hidden_config.checks), "hidden check")
    hidden_config.report_progress(f"Running {check_count}.")
    return [check_run.result for check_run in await run_checks(hidden_config, commit)]


def format_hidden_failures(results: Sequence[CheckResult]) -> str:
    failure_count = sum(not result.passed for result in results)
    return f"{format_count(failure_count, 'hidden check')} failed." if failure_count else ""


async def apply_hidden_checks(
    hidden_config: GateConfig, task: Task, findings: GateFindings, worktree: str
) -> GateFindings:
    """Return `findings` with the results of the hidden checks on `findings.commit`.

    A failure rejects the work. A hidden check that needs the change is evidence.
    """
    assert findings.commit
    try:
        results = await run_hidden_checks(hidden_config, findings.commit)
    except SetupError:  # its output comes from the worker's code, which could read hidden files
        reason = "The set-up command failed in a clean checkout."
        return replace(findings, status="rejected", reason=reason, correctable=True)
    findings = replace(findings, hidden_checks=results)
    if problem := format_hidden_failures(results):
        reason = f"{problem} Its details are withheld: compare your work with the whole request."
        return replace(findings, status="rejected", reason=reason, correctable=True)
    if findings.status not in ("unproven", "unchecked"):
        return findings
    assert findings.commit
    settings = replace(hidden_config.settings, mutation_seconds=0)  # only the status is used
    silent_config = replace(hidden_config, report_progress=ignore, settings=settings)
    hidden_findings = await verify_commit(silent_config, task, findings.commit, worktree, True)
    match hidden_findings.status:
        case "verified":
            reason = "Every check passed, and a hidden check fails without the change."
            return replace(
                findings,
                status="verified",
                reason=reason,
                evidence=[HIDDEN_EVIDENCE],
                is_test_missing=None,
            )
        case "unproven" if findings.status == "unproven":
            return findings
        case "unproven":
            reason = "The hidden checks pass, but they also pass without the change."
            return replace(findings, status="unproven", reason=reason)
        case "no_change":
            reason = "Nothing was changed, and the hidden checks pass as they did before."
            return replace(findings, status="no_change", reason=reason)
    reason = "The hidden checks are flaky, or pass because of a change that is not product code."
    return replace(findings, status="needs_review", reason=reason)
