"""Judge a task's ended dispatch, then record a verdict or send the worker another prompt."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import msgspec
import trio
from msgspec.structs import replace

from travis.files import remove_tree
from travis.mailbox import transitions
from travis.mailbox.async_store import AsyncStore
from travis.mailbox.records import Dispatch, GateFindings, Message, Packet, Task, Verdict, Worker
from travis.mailbox.states import ACCEPTABLE_VERDICTS, OPEN_DISPATCH_STATES
from travis.mailbox.store import Store
from travis.workers.conductor.scheduler import TaskSnapshot
from travis.workers.gate.config import build_gate_config
from travis.workers.gate.disputes import apply_disputes, format_dispute
from travis.workers.gate.hidden_checks import apply_hidden_checks, build_hidden_check_config
from travis.workers.gate.verifier import verify_commit
from travis.workers.tasks import activity_log, budgets, prompts, verdicts
lazy from travis.workers.operations.audit import audit_message_chain
lazy from travis.workers.runners.reviewer import review_commit

type GateRunner = Callable[[Store, Task, Worker, Message], Awaitable[GateFindings]]


async def verify_task(
    store: Store, snapshot: TaskSnapshot, run_remote_gate: GateRunner | None = None
) -> None:
    dispatch, worker = snapshot.dispatch, snapshot.worker
    assert dispatch and worker
    async_store = AsyncStore(store)
    task = await async_store.get(Task, snapshot.task.id)
    message = await async_store.run(transitions.find_packet, dispatch.id)
    if message is None:
        findings = GateFindings(
            status="cancelled" if dispatch.status == "cancelled" else "failed",
            reason=f"The dispatch ended as {dispatch.status}.",
        )
    elif derived_findings := await async_store.run(_derive_findings_from_packet, task, message):
        findings = derived_findings
    else:
        _log_reported_outcome(store, message)
        findings = await (run_remote_gate or run_gate)(store, task, worker, message)
    await async_store.run(_apply_findings, dispatch, message, findings)


async def run_gate(store: Store, task: Task, worker: Worker, message: Message) -> GateFindings:
    """Run the checks, then the hidden checks, then the review, while the work is acceptable."""
    assert message.commit
    async_store, definition = AsyncStore(store), task.definition
    report_progress = partial(activity_log.append_entry, store, task.id, "status")
    config_args = ([task], worker.launch, task.id, task.run_id, report_progress)
    gate_config = await async_store.run(build_gate_config, *config_args)
    claims = msgspec.convert(message.payload, Packet).claims or None
    earlier_findings = await async_store.run(_list_findings, task)
    findings = await verify_commit(
        gate_config,
        task,
        message.commit,
        worker.workspace,
        not message.inferred,
        claims,
        earlier_findings,
    )
    try:
        if definition.hidden_checks and findings.status in ACCEPTABLE_VERDICTS:
            hidden_config = await async_store.run(build_hidden_check_config, *config_args)
            findings = await apply_hidden_checks(hidden_config, task, findings, worker.workspace)
        if (
            definition.reviewer
            and findings.status in ACCEPTABLE_VERDICTS
            and not await async_store.run(_should_request_test, task, worker, findings)
        ):
            earlier_notes = [*(earlier.review_notes or ()) for earlier in earlier_findings]
            confirmed_notes = list(
                {note.test: note for note in earlier_notes if note.test}.values()
            )
            findings = await review_commit(
                store, task, worker.launch, gate_config, findings, confirmed_notes
            )
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(remove_tree, gate_config.scratch_directory)
    return apply_disputes(findings)


def _list_findings(store: Store, task: Task) -> list[GateFindings]:
    return [verdict.findings for verdict in store.find(Verdict, task_id=task.id)]


def _derive_findings_from_packet(store: Store, task: Task, message: Message) -> GateFindings | None:
    """Return the findings for a packet that needs no checks, or None if the gate must run."""
    packet = msgspec.convert(message.payload, Packet)
    claims = packet.claims or None
    findings = GateFindings(
        status="failed", reason=packet.summary, base=task.base, commit=message.commit, claims=claims
    )
    if problems := audit_message_chain(store, store.get(Dispatch, message.dispatch_id or "")):
        return replace(
            findings, reason=f"The report cannot be trusted: {problems[0]}.", commit=None
        )
    if packet.outcome == "failed" and not message.inferred:
        if claims and claims.contradicting_tests:
            reason = f"{format_dispute(claims.contradicting_tests)} No check was run."
            return replace(findings, status="needs_review", reason=reason)
        return replace(findings, reason=f"The worker gave up: {packet.summary}")
    if packet.outcome == "failed" and packet.blockers:
        if _is_unanswered_test_request(store, task, message):
            return None  # a limit or an error in the extra prompt must not lose finished work
        return replace(findings, limit_reached=packet.limit_reached)
    if packet.commit_problem:
        return replace(findings, status="rejected", reason=packet.commit_problem, correctable=True)
    return None if message.commit else replace(findings, status="unchecked")


def _is_unanswered_test_request(store: Store, task: Task, message: Message) -> bool:
    """Return whether `message` has the same commit for which the gate asked for a test."""
    verdict = verdicts.get_latest_verdict(store, task.id)
    return bool(
        verdict
        and not verdict.final
        and (verdict.findings.status, verdict.findings.commit) == ("unproven", message.commit)
    )


def _log_reported_outcome(store: Store, message: Message) -> None:
    text = (
        "The worker has stopped. Its changes are taken from git."
        if message.inferred
        else "The worker reports success."
    )
    activity_log.append_entry(store, message.task_id, "status", text)


def needs_test_request(findings: GateFindings, earlier_findings: Sequence[GateFindings]) -> bool:
    """Return whether a test is missing, and the worker has neither said why nor been asked."""
    return bool(
        findings.status == "unproven"
        and findings.is_test_missing
        and not (findings.claims and findings.claims.no_test_reason)
        and all(earlier.status != "unproven" for earlier in earlier_findings)
    )


def _should_request_test(store: Store, task: Task, worker: Worker, findings: GateFindings) -> bool:
    return (
        needs_test_request(findings, _list_findings(store, task))
        and _can_send_prompt(store, task, store.get(Worker, worker.id))
        and not budgets.check_accounts(budgets.get_accounts(store, task.id))
    )


def _can_send_prompt(store: Store, task: Task, worker: Worker) -> bool:
    is_worker_available = task.launch is not None or (
        worker.status != "stopped"
        and not store.find_last(Dispatch, worker_id=worker.id, status=OPEN_DISPATCH_STATES)
    )
    return is_worker_available and task.prompt_count < task.prompt_limit


def _apply_findings(
    store: Store, verified_dispatch: Dispatch, packet: Message | None, findings: GateFindings
) -> None:
    with store.write_transaction():
        task = store.get(Task, verified_dispatch.task_id)
        dispatch = store.find_last(Dispatch, task_id=task.id)
        if task.verdict or dispatch is None or dispatch.id != verified_dispatch.id:
            return  # cancelled or corrected while the checks ran
        worker = store.get(Worker, dispatch.worker_id)
        is_test_request = _should_request_test(store, task, worker, findings)
        is_correction = findings.correctable and _can_send_prompt(store, task, worker)
        if not (packet and (is_test_request or is_correction)):
            verdicts.finalize_task(store, task.id, findings)
            return
        verdicts.record_verdict(store, task, dispatch, findings, final=False)
        transitions.queue_dispatch(
            store, task.id, worker.id, prompts.build_correction_prompt(findings), packet.id
        )
        if is_test_request:
            text = "No test fails without the change. Asked the worker for one."
            activity_log.append_entry(store, task.id, "status", text)
        else:
            attempt_label = f"try {task.prompt_count + 1} of {task.prompt_limit}"
            text = f"{findings.reason} Sent back for {attempt_label}."
            activity_log.append_entry(store, task.id, "error", text)
