"""Store a remote worker's report in the user's store and repository, exactly once.

The commits, the session and the activity are written first, in ways that can be repeated. One
transaction then stores the records together with the report's number.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec
from msgspec.structs import replace

from travis.actors.sessions.log import generate_session_path
from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.git import try_run_git
from travis.mailbox import delivery, transitions
from travis.mailbox.records import (
    MAX_ROUNDS,
    BudgetUsage,
    Dispatch,
    Message,
    Prompt,
    Task,
    Worker,
    format_timestamp,
)
from travis.mailbox.signing import has_valid_signature
from travis.mailbox.states import LIVE_WORKER_STATES
from travis.mailbox.store import Store
from travis.workers.cluster import bundles, checkpoints
from travis.workers.cluster.messages import SessionChunk, SlotReport
from travis.workers.git import commits, worktrees
from travis.workers.operations import switch_agent
from travis.workers.paths import ensure_parent_directory, get_checkpoint_ref
from travis.workers.runners.agent_choices import apply_agent_choice
from travis.workers.tasks import activity_log, baseline_failures

# Entries that were stored before a crash are this close to the end of the activity log.
_DUPLICATE_SEARCH_BYTES = 2**16
_MIN_NOTICE_INTERVAL = timedelta(hours=1)


def store_report(store: Store, worker: Worker, report: SlotReport) -> None:
    """Store `report` from the slot of `worker`, unless it has been stored."""
    assert worker.placement
    if report.sequence <= worker.placement.sequence:
        return
    _store_commits(worker, report)
    session_path = _append_session(worker, report.session) if report.session else None
    append_activity(store, worker.task_id, report.activity)
    if report.base_failures:
        baseline_failures.save_failures(store, worker.id, worker.task_id, report.base_failures)
    has_turn_ended = worker.in_turn and not report.is_in_turn
    has_new_session = session_path not in (None, worker.session_path)
    if not (has_turn_ended or has_new_session or _has_records(report)):
        return
    with store.write_transaction():
        current_worker = store.get(Worker, worker.id)
        if current_worker.slot != worker.slot:
            return
        store.update(current_worker, placement=replace(worker.placement, sequence=report.sequence))
        charge_usage(store, worker.task_id, report.usage)
        for message_id in report.acknowledged_ids:
            if delivery.find_delivery(store, message_id, worker.id):  # else only the machine has it
                delivery.acknowledge_message(store, message_id, worker.id)
        # What a worker signed after it was stopped is dropped, as it is on this machine.
        if current_worker.status in LIVE_WORKER_STATES:
            if has_new_session:
                store.update(current_worker, session_path=session_path)
            _apply_records(store, current_worker, report)
            _apply_provider_state(store, store.get(Task, worker.task_id), report)


def _has_records(report: SlotReport) -> bool:
    records = (report.attributes, report.keys, report.messages, report.acknowledged_ids)
    provider_state = (report.wait_notices, report.contributions, report.fallback_switch)
    has_new_wait = report.wait is not msgspec.UNSET
    return report.usage != BudgetUsage() or has_new_wait or any((*records, *provider_state))


def charge_usage(store: Store, task_id: str, usage: BudgetUsage) -> None:
    if usage != BudgetUsage():
        with store.write_transaction():
            task = store.get(Task, task_id)
            store.update(task, spend=task.spend + usage)


def _apply_records(store: Store, worker: Worker, report: SlotReport) -> None:
    if report.attributes:
        attributes = msgspec.structs.asdict(report.attributes)
        transitions.apply_event(store, worker, "ready", host="cluster", **attributes)
    for key in report.keys:
        require(
            key.worker_id == worker.id,
            ErrorCode.CAPABILITY_REJECTED,
            f"The key {key.id} is for {key.worker_id}; expected {worker.id}.",
        )
        transitions.accept_dispatch(store, key)
    for message in report.messages:
        require(
            has_valid_signature(message),
            ErrorCode.CAPABILITY_REJECTED,
            f"{message.id} was changed after it was signed.",
        )
        transitions.post_signed_message(store, message)
    if not report.is_in_turn and store.get(Worker, worker.id).in_turn:
        transitions.end_turn(store, worker.id)
        _requeue_late_steering(store, worker)


def _apply_provider_state(store: Store, task: Task, report: SlotReport) -> None:
    if report.wait is not msgspec.UNSET:
        store.update(task, wait=report.wait)
    if report.contributions:
        store.update(task, contributions=report.contributions)
    for notice in report.wait_notices:
        # Each worker has its own wait, and the user wants one notification for all of them.
        filters = {"run_id": task.run_id, "dispatch_id": None, "kind": "status"}
        last_notice = store.find_last(Message, **filters)
        cutoff_time = format_timestamp(datetime.now(UTC) - _MIN_NOTICE_INTERVAL)
        if last_notice is None or last_notice.created_at < cutoff_time:
            delivery.post_message(store, notice, [delivery.NOTIFIER_CONSUMER])
    if (switch := report.fallback_switch) and task.launch:
        launch = apply_agent_choice(task.launch, switch.agent_choice)
        launch = replace(launch, fallbacks=switch.remaining_fallbacks)
        switch_agent.switch_launch(store, task.id, launch, switch.reason)


def _requeue_late_steering(store: Store, worker: Worker) -> None:
    """Give the worker another turn if it reported before steering had reached its machine."""
    task = store.get(Task, worker.task_id)
    dispatch = store.find_last(Dispatch, worker_id=worker.id)
    packet = transitions.find_packet(store, dispatch.id) if dispatch else None
    if task.verdict or not packet or packet.payload["blockers"] or task.prompt_count >= MAX_ROUNDS:
        return
    unread_messages = delivery.list_unread_messages(store, worker.run_id, worker.id)
    if any(message.kind == "steer" for message in unread_messages):
        store.update(task, prompt_limit=min(task.prompt_limit + 1, MAX_ROUNDS))
        transitions.queue_dispatch(store, task.id, worker.id, Prompt(prompt=""), packet.id)


def _store_commits(worker: Worker, report: SlotReport) -> None:
    root = Path(worker.launch.repository)
    if report.bundle:
        bundles.unpack_bundle(root, report.bundle)
    refs = {}
    for message in report.messages:
        if message.commit and message.commit != report.branch_tip:
            refs[commits.PRIVATE_REF_PREFIX + worker.task_id] = message.commit
    if report.checkpoint:
        refs[get_checkpoint_ref(worker.id)] = report.checkpoint
    bundles.update_refs(root, refs)
    if report.branch_tip:
        # This fails if the user has moved the branch. The checkpoint then keeps the commit.
        branch_ref = f"refs/heads/{worker.launch.branch}"
        try_run_git(root, "update-ref", branch_ref, report.branch_tip, report.previous_tip)


def _append_session(worker: Worker, chunk: SessionChunk) -> str:
    """Write `chunk` to the coordinator's copy of the worker's session, and return its path."""
    path = generate_session_path(Path(worker.workspace)).with_name(chunk.file_name)
    descriptor = os.open(ensure_parent_directory(path), os.O_WRONLY | os.O_CREAT, 0o600)
    with open(descriptor, "wb") as file:
        file.seek(chunk.offset)
        file.write(chunk.data)
        file.truncate()
        file.flush()
        os.fsync(descriptor)
    return str(path)


def append_activity(
    store: Store, task_id: str, entries: Sequence[activity_log.ActivityEntry]
) -> None:
    """Append those of `entries` that the task's activity log does not have."""
    if not entries:
        return
    tail_bytes = _DUPLICATE_SEARCH_BYTES + len(msgspec.json.encode(entries))
    stored_entries = set(activity_log.ActivityReader(store, task_id, tail_bytes).read_new_entries())
    activity_log.write_entries(store, task_id, [e for e in entries if e not in stored_entries])


def release_slot(store: Store, worker: Worker, problem: str | None) -> None:
    """Record that the slot of `worker` has ended. A worker that was not stopped is lost.

    Its next start has a new generation, so no later report from this slot is accepted.
    """
    with store.write_transaction():
        current_worker = store.get(Worker, worker.id)
        if current_worker.slot != worker.slot:
            return
        current_worker = store.update(current_worker, slot=None)
        is_running = current_worker.status != "starting" or problem
        if is_running and transitions.mark_worker_lost(store, current_worker) and problem:
            delivery.notify_coordinator(store, worker.task_id, problem)
            activity_log.append_entry(store, worker.task_id, "error", problem)


def restore_uncommitted_work(store: Store, worker: Worker) -> None:
    """Create a worktree on this machine for a task whose changes are to stay uncommitted."""
    if store.get(Task, worker.task_id).definition.commit_policy == "commit":
        return
    with suppress(TravisError, OSError):  # `diff` still shows the changes
        branch_tip = worktrees.get_branch_tip(worker.launch.repository, worker.launch.branch)
        if branch_tip and (checkpoint := checkpoints.find_checkpoint(worker, branch_tip)):
            checkpoints.restore_checkpoint(worker, branch_tip, checkpoint)
