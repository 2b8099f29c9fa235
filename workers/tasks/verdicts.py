"""Store the gate's findings as verdicts, signed with the installation's key."""

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import require
from travis.mailbox import delivery, transitions
from travis.mailbox.records import (
    COORDINATOR_CONSUMER,
    Dispatch,
    GateFindings,
    Task,
    Verdict,
    generate_id,
    get_timestamp,
)
from travis.mailbox.states import OPEN_DISPATCH_STATES
from travis.mailbox.store import Store
from travis.redact import redact_registered_secrets
from travis.workers.tasks import activity_log
lazy from travis.mailbox.signing import load_installation_signer
lazy from travis.workers.tasks.contributions import list_contributions


def get_latest_verdict(store: Store, task_id: str) -> Verdict | None:
    return store.find_last(Verdict, task_id=task_id)


def record_verdict(
    store: Store,
    task: Task,
    dispatch: Dispatch | None,
    findings: GateFindings,
    *,
    final: bool,
    approved: bool = False,
) -> Verdict:
    if task.contributions and not findings.contributions:
        findings = msgspec.structs.replace(findings, contributions=list_contributions(store, task))
    verdict = Verdict(
        id=generate_id("verdict"),
        run_id=task.run_id,
        task_id=task.id,
        dispatch_id=dispatch.id if dispatch else None,
        chain_head=dispatch.chain_head if dispatch else None,
        definition=task.definition,
        findings=msgspec.structs.replace(
            findings, reason=redact_registered_secrets(findings.reason)
        ),
        final=final,
        approved=approved,
    )
    return store.add(load_installation_signer(store.directory).sign(verdict))


def finalize_task(
    store: Store, task_id: str, findings: GateFindings, winning_dispatch: Dispatch | None = None
) -> None:
    """Store the final verdict of `task_id`, unless it has one.

    For a race, `winning_dispatch` is the dispatch of the attempt that won.
    """
    with store.write_transaction():
        task, task_dispatch = store.get(Task, task_id), store.find_last(Dispatch, task_id=task_id)
        if task.verdict:
            return
        is_cancelled = findings.status == "cancelled"
        if task_dispatch and task_dispatch.status in OPEN_DISPATCH_STATES:
            task_dispatch = transitions.close_dispatch(
                store, task_dispatch.id, "cancel" if is_cancelled else "fail"
            )
        elif is_cancelled and task.status != "cancelled":
            transitions.apply_event(store, task, "cancel")
        elif task.status == "pending":
            transitions.apply_event(
                store,
                task,
                "succeed"
                if winning_dispatch and winning_dispatch.status == "succeeded"
                else "fail",
            )
        record_verdict(store, task, winning_dispatch or task_dispatch, findings, final=True)
        store.update(task, verdict=findings.status)
        if task.parent_id is None:
            delivery.post_message(
                store,
                delivery.build_message(
                    task, winning_dispatch or task_dispatch, "conductor", "verdict", findings
                ),
                [COORDINATOR_CONSUMER],
            )
        activity_log.append_entry(store, task_id, "status", f"{findings.status}: {findings.reason}")


def cancel_other_attempts(store: Store, task: Task) -> None:
    """Cancel the finished attempts beside `task`, which would win while it does more work."""
    findings = GateFindings(status="cancelled", reason=f"{task.name} continues the work.")
    with store.write_transaction():
        for attempt in store.find(Task, parent_id=task.parent_id):
            if attempt.id != task.id and attempt.verdict not in (None, "cancelled"):
                store.update(attempt, verdict=None, approved_at=None)
                finalize_task(store, attempt.id, findings)


def approve_task(store: Store, task_id: str) -> Task:
    """Record that the user accepts work that the gate did not, and return the task."""
    with store.write_transaction():
        task, verdict = store.get(Task, task_id), get_latest_verdict(store, task_id)
        if task.is_accepted:
            return task
        require(task.verdict, ErrorCode.NOT_FINISHED, f"{task.name} has no verdict yet.")
        assert verdict
        findings = verdict.findings
        require(
            findings.commit and findings.commit != findings.base,
            ErrorCode.NO_WORK,
            f"{task.name} changed nothing.",
        )
        dispatch = store.get(Dispatch, verdict.dispatch_id) if verdict.dispatch_id else None
        record_verdict(store, task, dispatch, findings, final=True, approved=True)
        return store.update(task, approved_at=get_timestamp(), discarded_at=None)
