"""Every state change, each in one transaction with the checks that allow it.

No function here touches a process or a repository, so the store is consistent after any crash.
"""

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.mailbox import delivery
from travis.mailbox.records import (
    COORDINATOR_CONSUMER,
    REOPEN_RESET_FIELDS,
    Delivery,
    Dispatch,
    DispatchKey,
    Message,
    MessageKind,
    Packet,
    Prompt,
    Task,
    TextPayload,
    Worker,
    generate_id,
    get_timestamp,
)
from travis.mailbox.states import (
    DISPATCH_TRANSITIONS,
    LIVE_WORKER_STATES,
    OPEN_DISPATCH_STATES,
    RUNNING_WORKER_STATES,
    TASK_TRANSITIONS,
    TERMINAL_DISPATCH_STATES,
    WORKER_TRANSITIONS,
    WORKING_DISPATCH_STATES,
    get_next_state,
)
from travis.mailbox.store import Store
lazy from travis.mailbox.signing import Signer, compute_chain_hash
lazy from travis.redact import redact_value

PACKET_KINDS: tuple[MessageKind, ...] = ("handoff", "failure")
_TRANSITION_TABLES = {
    Task: TASK_TRANSITIONS,
    Worker: WORKER_TRANSITIONS,
    Dispatch: DISPATCH_TRANSITIONS,
}


def apply_event[Stateful: (Task, Worker, Dispatch)](
    store: Store, record: Stateful, event: str, **fields: object
) -> Stateful:
    status = get_next_state(_TRANSITION_TABLES[type(record)], record.status, event)
    if isinstance(record, Dispatch) and status in TERMINAL_DISPATCH_STATES:
        fields["settled_at"] = get_timestamp()
    return store.update(record, status=status, **fields)


def _apply_to_dispatch_and_task(store: Store, dispatch: Dispatch, event: str) -> Dispatch:
    apply_event(store, store.get(Task, dispatch.task_id), event)
    return apply_event(store, dispatch, event)


def find_packet(store: Store, dispatch_id: str) -> Message | None:
    return store.find_last(Message, dispatch_id=dispatch_id, kind=PACKET_KINDS)


def find_open_question(store: Store, dispatch: Dispatch | None) -> Message | None:
    """Return the question or approval request that the worker is waiting on, or None."""
    if dispatch is None or dispatch.status not in OPEN_DISPATCH_STATES:
        return None
    if dispatch.status == "awaiting_coordinator":
        return store.find_last(Message, dispatch_id=dispatch.id, kind="question")
    approval_request = store.find_last(Message, dispatch_id=dispatch.id, kind="approval")
    return approval_request if approval_request and approval_request.sender == "worker" else None


def _require_remaining_prompt(task: Task) -> None:
    require(
        task.prompt_count < task.prompt_limit,
        ErrorCode.ROUND_LIMIT_REACHED,
        f"The task has used all {task.prompt_limit} of its prompts.",
    )


def require_dispatchable(store: Store, task: Task) -> Dispatch | None:
    """Raise unless `task` can take a new dispatch. Return its latest dispatch, if any."""
    _require_remaining_prompt(task)
    last_dispatch = store.find_last(Dispatch, task_id=task.id)
    require(
        last_dispatch is None or last_dispatch.status in TERMINAL_DISPATCH_STATES,
        ErrorCode.DISPATCH_CONFLICT,
        "The task's latest dispatch has not ended. Wait for it, or cancel it.",
    )
    return last_dispatch


def queue_dispatch(
    store: Store, task_id: str, worker_id: str, prompt: Prompt, parent_id: str | None = None
) -> Dispatch:
    with store.write_transaction():
        last_dispatch = require_dispatchable(store, task := store.get(Task, task_id))
        require(
            not store.find_last(Dispatch, worker_id=worker_id, status=OPEN_DISPATCH_STATES),
            ErrorCode.WORKER_NOT_IDLE,
            f"Worker {worker_id} has another dispatch that has not ended.",
        )
        apply_event(
            store, task, "dispatch", prompt_count=task.prompt_count + 1, **REOPEN_RESET_FIELDS
        )
        return store.add(
            Dispatch(
                id=generate_id("dispatch"),
                run_id=task.run_id,
                task_id=task_id,
                worker_id=worker_id,
                round=last_dispatch.round + 1 if last_dispatch else 1,
                prompt=redact_value(prompt),
                parent_message_id=parent_id,
            )
        )


def accept_dispatch(store: Store, key: DispatchKey) -> None:
    """Record that a worker accepts or resumes a dispatch. `key` invalidates earlier keys."""
    with store.write_transaction():
        dispatch, worker = store.get(Dispatch, key.dispatch_id), store.get(Worker, key.worker_id)
        require(
            (worker.id, worker.generation) == (dispatch.worker_id, key.generation)
            and worker.status in RUNNING_WORKER_STATES
            and dispatch.status in OPEN_DISPATCH_STATES,
            ErrorCode.STALE_DISPATCH,
            f"{dispatch.id} is no longer assigned to generation {key.generation} of {worker.id}.",
        )
        store.add(key)
        if dispatch.status == "queued":
            dispatch = apply_event(store, dispatch, "accept", accepted_at=get_timestamp())
        _sync_worker_status(store, dispatch)


def _sync_worker_status(store: Store, dispatch: Dispatch) -> None:
    worker = store.get(Worker, dispatch.worker_id)
    if worker.status not in RUNNING_WORKER_STATES:
        return  # `accept_dispatch` calls this again after the worker restarts
    if dispatch.status not in WORKING_DISPATCH_STATES:
        apply_event(store, worker, "rest")
    elif store.get(Task, dispatch.task_id).definition.mode == "full_handoff":
        # The conductor releases the workers that it starts, so only the others are flagged.
        should_retain = worker.retained or store.get(Task, dispatch.task_id).launch is None
        apply_event(
            store,
            worker,
            "retain" if should_retain else "work",
            in_turn=True,
            retained=should_retain,
        )
    else:
        apply_event(store, worker, "work", in_turn=True)


def sign_and_post(store: Store, signer: Signer, message: Message) -> Message:
    """Sign a worker's `message`, append it to its dispatch's chain, and apply its transition."""
    with store.write_transaction():
        dispatch = store.get(Dispatch, message.dispatch_id or "")
        message = msgspec.structs.replace(
            message, sequence=dispatch.chain_length + 1, previous=dispatch.chain_head
        )
        return post_signed_message(store, signer.sign(message))


def post_signed_message(store: Store, message: Message) -> Message:
    """Append `message`, whose signature is valid, to its chain, and apply its transition."""
    with store.write_transaction():
        dispatch = store.get(Dispatch, message.dispatch_id or "")
        worker = store.get(Worker, dispatch.worker_id)
        key = store.find_last(DispatchKey, dispatch_id=dispatch.id)
        require(
            key and (key.id, key.generation) == (message.key, worker.generation),
            ErrorCode.CAPABILITY_REJECTED,
            f"The signing key is not the current key of {dispatch.id}.",
        )
        chain_length = dispatch.chain_length + 1
        require(
            (message.sequence, message.previous) == (chain_length, dispatch.chain_head),
            ErrorCode.STALE_DISPATCH,
            f"{message.id} is not the next message in the chain of {dispatch.id}.",
        )
        _apply_message_transition(store, dispatch, worker, message.kind)
        store.update(dispatch, chain_length=chain_length, chain_head=compute_chain_hash(message))
        should_defer = worker.in_turn and message.kind in ("question", *PACKET_KINDS)
        consumers = [COORDINATOR_CONSUMER]
        if message.kind in ("question", "approval"):
            consumers.append(delivery.NOTIFIER_CONSUMER)
        return delivery.post_message(store, message, consumers, worker.id if should_defer else None)


def _apply_message_transition(
    store: Store, dispatch: Dispatch, worker: Worker, kind: MessageKind
) -> None:
    if kind in PACKET_KINDS:
        require(
            dispatch.status not in TERMINAL_DISPATCH_STATES and not find_packet(store, dispatch.id),
            ErrorCode.TERMINAL_CONFLICT,
            "The dispatch has already ended.",
        )
        if dispatch.status != "abandoned":
            _apply_to_dispatch_and_task(store, dispatch, "succeed" if kind == "handoff" else "fail")
    else:
        require(
            dispatch.status in (*WORKING_DISPATCH_STATES, "awaiting_coordinator"),
            ErrorCode.STALE_DISPATCH,
            f"The dispatch is {dispatch.status}.",
        )
        if kind != "question":
            return
        require(
            dispatch.status in WORKING_DISPATCH_STATES,
            ErrorCode.QUESTION_CONFLICT,
            "The dispatch already has an unanswered question.",
        )
        _apply_to_dispatch_and_task(store, dispatch, "ask")
    if worker.status in RUNNING_WORKER_STATES:
        apply_event(store, worker, "retain" if worker.retained and kind in PACKET_KINDS else "rest")


def end_turn(store: Store, worker_id: str) -> None:
    """Release the messages that were held until the end of the worker's turn."""
    with store.write_transaction():
        working_dispatch = store.find_last(
            Dispatch, worker_id=worker_id, status=WORKING_DISPATCH_STATES
        )
        worker = store.get(Worker, worker_id)
        store.update(
            worker, in_turn=bool(working_dispatch) and worker.status in RUNNING_WORKER_STATES
        )
        for row in store.find(Delivery, held_by=worker_id):
            store.update(row, held_by=None)


def answer_question(store: Store, question_id: str, answer: Prompt) -> Message:
    """Answer a question, which uses one prompt, or an approval request, which uses none."""
    with store.write_transaction():
        question = store.get(Message, question_id)
        dispatch = store.get(Dispatch, question.dispatch_id or "")
        open_question = find_open_question(store, dispatch)
        require(
            open_question and open_question.id == question_id,
            ErrorCode.STALE_DISPATCH,
            f"The worker is not waiting for an answer to {question_id}.",
        )
        task = store.get(Task, dispatch.task_id)
        if question.kind == "question":
            _require_remaining_prompt(task)
            store.update(task, prompt_count=task.prompt_count + 1)
            resume_answered_dispatch(store, dispatch)
        elif answer.prompt not in (choices := question.payload["choices"]):
            raise TravisError(
                ErrorCode.INVALID_REQUEST, f"Answer with one of: {', '.join(choices)}."
            )
        kind: MessageKind = "reply" if question.kind == "question" else "approval"
        message = delivery.build_message(task, dispatch, "coordinator", kind, answer, question_id)
        delivery.post_message(store, message, [COORDINATOR_CONSUMER, dispatch.worker_id])
        for id in (question_id, message.id):
            delivery.acknowledge_message(store, id)
        return message


def resume_answered_dispatch(store: Store, dispatch: Dispatch) -> None:
    _sync_worker_status(store, _apply_to_dispatch_and_task(store, dispatch, "reply"))


def steer_dispatch(store: Store, dispatch_id: str, text: str) -> Message:
    """Send `text` to the worker during its turn. This uses no prompt."""
    with store.write_transaction():
        dispatch = store.get(Dispatch, dispatch_id)
        require(
            dispatch.status in OPEN_DISPATCH_STATES,
            ErrorCode.STALE_DISPATCH,
            f"The dispatch is {dispatch.status}.",
        )
        task = store.get(Task, dispatch.task_id)
        message = delivery.build_message(
            task, dispatch, "coordinator", "steer", TextPayload(text=text)
        )
        return delivery.post_message(store, message, [dispatch.worker_id])


def close_dispatch(store: Store, dispatch_id: str, event: str) -> Dispatch:
    """End a dispatch from outside its worker: `cancel`, `abandon` or `fail`."""
    with store.write_transaction():
        dispatch = store.get(Dispatch, dispatch_id)
        require(
            dispatch.status not in TERMINAL_DISPATCH_STATES,
            ErrorCode.TERMINAL_CONFLICT,
            f"The dispatch has already ended as {dispatch.status}.",
        )
        dispatch = _apply_to_dispatch_and_task(store, dispatch, event)
        worker = store.get(Worker, dispatch.worker_id)
        if event != "abandon":
            stop_worker(store, worker.id)
        elif worker.status in RUNNING_WORKER_STATES:
            apply_event(store, worker, "retain", retained=True)
        return dispatch


def stop_worker(store: Store, worker_id: str) -> None:
    """Mark a worker as stopped. Its process reads that state and exits."""
    with store.write_transaction():
        worker = store.get(Worker, worker_id)
        if worker.status != "stopped":
            apply_event(store, worker, "stop", retained=False)
            end_turn(store, worker_id)


def mark_worker_lost(store: Store, worker: Worker) -> Dispatch | None:
    """Mark `worker` as lost. Return its open dispatch, if it has one."""
    with store.write_transaction():
        if worker.status not in LIVE_WORKER_STATES:
            return None
        apply_event(store, worker, "lose")
        dispatch = store.find_last(Dispatch, worker_id=worker.id, status=OPEN_DISPATCH_STATES)
        if dispatch and dispatch.status in WORKING_DISPATCH_STATES and not worker.resumable:
            wait = store.get(Task, dispatch.task_id).wait
            if wait is None or wait.may_be_working:  # an agent that waits has no step in progress
                dispatch = apply_event(store, dispatch, "lose_track")
        end_turn(store, worker.id)
        return dispatch


def build_packet_message(task: Task, dispatch: Dispatch, packet: Packet) -> Message:
    kind: MessageKind = "handoff" if packet.outcome == "succeeded" else "failure"
    return delivery.build_message(
        task, dispatch, "worker", kind, packet, dispatch.parent_message_id
    )
