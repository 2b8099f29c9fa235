"""Verify every signature and hash chain of a run."""

from collections.abc import Iterable
from typing import Literal

import msgspec

from travis.mailbox import delivery
from travis.mailbox.records import Dispatch, DispatchKey, GateFindings, Message, Task, Verdict
from travis.mailbox.signing import compute_chain_hash, has_valid_signature, load_installation_signer
from travis.mailbox.store import Store


class AuditReport(msgspec.Struct, rename="camel"):
    run_id: str
    packets: int = 0
    verdicts: int = 0
    reruns: int = 0
    problems: list[str] = []
    rerun_findings: dict[str, GateFindings] = {}  # by task name
    machines: dict[str, str] = {}  # by task name: the machine that its signed verdict names


def audit_run(store: Store, run_id: str) -> AuditReport:
    report, gate_key = AuditReport(run_id), load_installation_signer(store.directory).public_key
    with store.read_transaction():
        for task in store.find(Task, run_id=run_id):
            report.packets += sum(
                dispatch.chain_length for dispatch in store.find(Dispatch, task_id=task.id)
            )
            report.verdicts += len(verdicts := store.find(Verdict, task_id=task.id))
            if verdicts and (machine := verdicts[-1].findings.machine):
                report.machines[task.name] = machine
            report.problems += audit_task(store, task, gate_key)
    return report


def audit_task(store: Store, task: Task, gate_key: str) -> list[str]:
    message_problems = [
        *audit_message_chain(store, dispatch) for dispatch in store.find(Dispatch, task_id=task.id)
    ]
    return message_problems + _audit_verdicts(store, task, gate_key)


def audit_message_chain(store: Store, dispatch: Dispatch) -> list[str]:
    key_ids = [
        key.id
        for key in store.find(DispatchKey, dispatch_id=dispatch.id, worker_id=dispatch.worker_id)
    ]
    chain = store.find(Message, dispatch_id=dispatch.id, sender="worker")
    problems, previous_hash, newest_key_index = [], None, 0
    for expected_sequence, message in enumerate(chain, 1):
        if not has_valid_signature(message):
            problems.append(f"{message.id} was changed after it was signed")
        elif message.key not in key_ids:
            problems.append(f"{message.id} was not signed by the worker of {dispatch.id}")
        elif key_ids.index(message.key) < newest_key_index:
            problems.append(f"{message.id} was signed with a key that had been replaced")
        elif (message.sequence, message.previous) != (expected_sequence, previous_hash):
            problems.append(f"{message.id} is out of order, or a packet before it is missing")
        else:
            newest_key_index = key_ids.index(message.key)
        previous_hash = compute_chain_hash(message)
    if (len(chain), previous_hash) != (dispatch.chain_length, dispatch.chain_head):
        problems.append(
            f"the chain of {dispatch.id} does not end where it did: a packet is missing or changed"
        )
    elif dispatch.status == "succeeded" and all(message.kind != "handoff" for message in chain):
        problems.append(f"{dispatch.id} is marked succeeded, but its report is missing")
    return problems


def _audit_verdicts(store: Store, task: Task, gate_key: str) -> list[str]:
    problems, verdicts = [], store.find(Verdict, task_id=task.id)
    for verdict in verdicts:
        dispatch = store.find_last(Dispatch, id=verdict.dispatch_id or "")
        if verdict.key != gate_key or not has_valid_signature(verdict):
            problems.append(f"{verdict.id} was changed, or not signed by this installation")
        elif verdict.definition != task.definition:
            problems.append(f"the definition of {task.id} was changed after {verdict.id}")
        elif verdict.chain_head != (dispatch.chain_head if dispatch else None):
            problems.append(f"{verdict.id} was given on packets other than those stored")
    last_verdict = verdicts[-1] if verdicts else None
    signed_state = (
        (last_verdict.findings.status, last_verdict.approved)
        if last_verdict and last_verdict.final
        else (None, False)
    )
    if (task.verdict or task.approved_at) and (
        task.verdict,
        bool(task.approved_at),
    ) != signed_state:
        problems.append(f"{task.id} is marked {task.verdict}, which no signed verdict says")
    return problems


class AuditedRecord(msgspec.Struct, frozen=True):
    record: Message | Verdict
    signature_status: Literal["signed", "broken", "unsigned"]  # only workers and the gate sign
    is_unread: bool = False  # by the coordinator


def list_audited_records(
    store: Store, task_ids: Iterable[str]
) -> tuple[list[AuditedRecord], list[str]]:
    """Return (the tasks' messages and verdicts, oldest first; the problems that an audit finds)."""
    gate_key = load_installation_signer(store.directory).public_key
    problems, audited_records = [], []
    with store.read_transaction():
        for task_id in task_ids:
            verdicts = store.find(Verdict, task_id=task_id)
            task_problems = audit_task(store, store.get(Task, task_id), gate_key)
            # A verdict's signed record replaces the unsigned message that announces it.
            messages = [
                message
                for message in store.find(Message, task_id=task_id)
                if message.kind != "verdict"
            ]
            audited_records += [
                _build_audited_record(store, record, task_problems) for record in messages
            ]
            audited_records += [
                _build_audited_record(store, record, task_problems) for record in verdicts
            ]
            problems += task_problems
    return sorted(
        audited_records, key=lambda audited_record: audited_record.record.created_at
    ), problems


def _build_audited_record(
    store: Store, record: Message | Verdict, problems: list[str]
) -> AuditedRecord:
    row = delivery.find_delivery(store, record.id)
    is_unread = bool(row and not row.acknowledged_at)
    if isinstance(record, Message) and record.sender != "worker":
        return AuditedRecord(record, "unsigned", is_unread)
    return AuditedRecord(
        record,
        "broken" if any(record.id in problem for problem in problems) else "signed",
        is_unread,
    )
