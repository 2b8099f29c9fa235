"""Rerun the gate with a signed verdict's base, commit and checks, and compare the results."""

from collections.abc import Callable

import trio
from msgspec.structs import replace

from travis.files import remove_tree
from travis.mailbox.records import Dispatch, GateFindings, Task, Verdict, Worker, generate_id
from travis.mailbox.states import ACCEPTABLE_VERDICTS
from travis.mailbox.store import Store
from travis.workers.gate import review
from travis.workers.gate.config import build_gate_config
from travis.workers.gate.disputes import apply_disputes
from travis.workers.gate.hidden_checks import apply_hidden_checks, build_hidden_check_config
from travis.workers.gate.verifier import verify_commit
from travis.workers.operations.audit import AuditReport
from travis.workers.tasks import verdicts


def rerun_checks(
    store: Store, task: Task, report: AuditReport, report_progress: Callable[[str], object]
) -> None:
    verdict = verdicts.get_latest_verdict(store, task.id)
    if not (verdict and verdict.dispatch_id and verdict.findings.commit):
        return
    signed_findings = verdict.findings
    if not (signed_findings.checks or signed_findings.hidden_checks):
        return
    findings = rerun_gate(
        store,
        store.get(Dispatch, verdict.dispatch_id),
        signed_findings,
        lambda text: report_progress(f"{task.name}: {text}"),
        use_cache=False,  # an audit observes the base itself
    )
    report.reruns += 1
    report.rerun_findings[task.name] = findings
    if not is_reproduced(signed_findings, findings):
        report.problems.append(
            f"{task.name} was {signed_findings.status}, and is now {findings.status}. "
            f"{findings.reason}"
        )


def is_reproduced(signed_findings: GateFindings, findings: GateFindings) -> bool:
    """Return whether `findings`, from a rerun, confirm `signed_findings`."""
    # Findings without `claims` predate the experiments, and attest only that the checks passed.
    if signed_findings.claims is None and signed_findings.status in ("verified", "needs_review"):
        return findings.status in ("verified", "unproven", "needs_review")
    return findings.status == signed_findings.status


def rerun_gate(
    store: Store,
    dispatch: Dispatch,
    signed_findings: GateFindings,
    report_progress: Callable[[str], object],
    *,
    use_cache: bool,
) -> GateFindings:
    """Run each stage of the gate with the base, commit and claims of `signed_findings`.

    The reviewer's tests run again, but not the reviewer. `use_cache` is for the runs on the base.
    """
    return apply_disputes(_run_stages(store, dispatch, signed_findings, report_progress, use_cache))


def _run_stages(
    store: Store,
    dispatch: Dispatch,
    signed_findings: GateFindings,
    report_progress: Callable[[str], object],
    use_cache: bool,
) -> GateFindings:
    commit = signed_findings.commit
    assert commit
    worker, task = store.get(Worker, dispatch.worker_id), store.get(Task, dispatch.task_id)
    base = signed_findings.base
    task = replace(task, start=base) if task.start else replace(task, base=base)
    audit_id = generate_id("audit")
    config_args = (store, [task], worker.launch, audit_id, audit_id, report_progress)
    gate_config = build_gate_config(*config_args)
    if not use_cache:
        gate_config = replace(gate_config, cache_directory=None)
    earlier_findings = [
        earlier.findings
        for earlier in store.find(Verdict, task_id=task.id)
        if earlier.findings != signed_findings
    ]
    try:
        findings = trio.run(
            verify_commit,
            gate_config,
            task,
            commit,
            worker.workspace,
            True,
            signed_findings.claims,
            earlier_findings,
        )
        if task.definition.hidden_checks and findings.status in ACCEPTABLE_VERDICTS:
            hidden_config = build_hidden_check_config(*config_args)
            findings = trio.run(
                apply_hidden_checks, hidden_config, task, findings, worker.workspace
            )
        if not task.definition.reviewer or findings.status not in ACCEPTABLE_VERDICTS:
            return findings
        if signed_findings.review_notes is not None:
            notes = trio.run(
                review.confirm_notes, gate_config, commit, signed_findings.review_notes
            )
            return review.apply_review_notes(findings, notes)
        if signed_findings.status == "needs_review":  # the reviewer failed
            return replace(findings, status="needs_review", reason=signed_findings.reason)
        return findings
    finally:
        remove_tree(gate_config.scratch_directory)
