"""The commands on dispatches and messages."""

import os

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import require
from travis.mailbox import delivery, transitions
from travis.mailbox.records import Dispatch, JsonObject, Message, Prompt, Run, Task, Worker
from travis.mailbox.states import (
    LIVE_WORKER_STATES,
    TERMINAL_DISPATCH_STATES,
    WORKING_DISPATCH_STATES,
)
from travis.mailbox.store import Store
from travis.workers.lifecycle import liveness
from travis.workers.operations import polling
from travis.workers.protocol import requests
from travis.workers.protocol.context import ACTIONS_NOT_PERFORMED, CommandContext, format_effect
from travis.workers.protocol.serializers import (
    serialize_dispatch,
    serialize_message,
    serialize_worker,
)

_ACCEPT_TIMEOUT_SECONDS = 30


def _convert_prompt(body: requests.PromptBody) -> Prompt:
    return msgspec.convert(body, Prompt, from_attributes=True)


def handle_dispatch_start(context: CommandContext) -> JsonObject:
    store, body = context.store, context.parse_body(requests.PromptBody)

    def enqueue_dispatch() -> JsonObject:
        task, worker = context.get_record(Task), context.get_record(Worker)
        _require_dispatchable(store, task, worker, body.parent_message_id)
        if task.definition.checks:
            run, search_path = store.get(Run, task.run_id), os.environ.get("PATH")
            store.update(run, conducting=True, status="active", search_path=search_path)
        return {
            "id": transitions.queue_dispatch(
                store, task.id, worker.id, _convert_prompt(body), body.parent_message_id
            ).id
        }

    liveness.reconcile_workers(store)
    effect_name, result = context.run_once(context.get_record(Task).id, enqueue_dispatch)

    def is_accepted_or_worker_lost() -> bool:
        return (
            store.get(Dispatch, result["id"]).status != "queued"
            or context.get_record(Worker).status not in LIVE_WORKER_STATES
        )

    task = context.get_record(Task)
    polling.wait_until(store, task.run_id, _ACCEPT_TIMEOUT_SECONDS, is_accepted_or_worker_lost)
    dispatch, worker = (
        store.get(Dispatch, result["id"]),
        serialize_worker(store, context.get_record(Worker)),
    )
    require(
        dispatch.status != "queued",
        ErrorCode.RELAY_UNAVAILABLE,
        f"{dispatch.id} is stored, but the worker has not accepted it. Run `worker-resume`.",
    )
    return {
        "effect": effect_name,
        "dispatch": serialize_dispatch(dispatch),
        "taskId": task.id,
        "dispatchId": dispatch.id,
        **{
            key: worker[key]
            for key in (
                "runId",
                "workerId",
                "branch",
                "workspace",
                "tmuxSession",
                "travisSessionId",
            )
        },
        "worktree": worker["workspace"],
        "status": dispatch.status,
        "monitoring": task.definition.mode == "supervised",
        "automaticReplay": False,
        "automaticIntegration": False,
    }


def _require_dispatchable(store: Store, task: Task, worker: Worker, parent_id: str | None) -> None:
    require(
        task.run_id == worker.run_id,
        ErrorCode.RUN_MISMATCH,
        f"The task belongs to {task.run_id}, but the worker belongs to {worker.run_id}.",
    )
    require(
        task.status not in ("cancelled", "abandoned"),
        ErrorCode.TASK_NOT_ACTIVE,
        f"The task is {task.status}.",
    )
    active_dispatch = worker.in_turn and store.find_last(
        Dispatch, worker_id=worker.id, status=WORKING_DISPATCH_STATES
    )
    is_available = worker.status in ("ready", "idle", "retained") and not active_dispatch
    require(
        is_available,
        ErrorCode.WORKER_NOT_IDLE,
        f"The worker is {'busy' if active_dispatch else worker.status}.",
    )
    latest_dispatch = transitions.require_dispatchable(store, task)
    packet = latest_dispatch and transitions.find_packet(store, latest_dispatch.id)
    require(
        (packet.id if packet else None) == parent_id
        and (not packet or _is_acknowledged(store, packet)),
        ErrorCode.PARENT_MISMATCH,
        f"parentMessageId must be the acknowledged packet {packet.id}."
        if packet
        else "parentMessageId must be null.",
    )
    for dependency in (store.get(Task, task_id) for task_id in task.definition.dependencies):
        is_satisfied = dependency.is_accepted or (
            dependency.status == "succeeded"
            and not (dependency.definition.checks or dependency.launch)
        )
        require(
            is_satisfied,
            ErrorCode.DEPENDENCY_UNMET,
            f"The task depends on {dependency.id}, "
            f"which is {dependency.verdict or dependency.status}.",
        )


def _is_acknowledged(store: Store, message: Message) -> bool:
    return bool(
        (delivery_record := delivery.find_delivery(store, message.id))
        and delivery_record.acknowledged_at
    )


def handle_dispatch_show(context: CommandContext) -> JsonObject:
    store, dispatch = context.store, context.get_record(Dispatch)
    message = transitions.find_packet(store, dispatch.id) or store.find_last(
        Message, dispatch_id=dispatch.id, sender="worker"
    )
    return {
        "dispatch": serialize_dispatch(dispatch),
        "message": message and serialize_message(store, message),
        "mayHaveFilesOrCommits": message is not None,
        "automaticIntegration": False,
    }


def handle_dispatch_wait(context: CommandContext) -> JsonObject:
    store = context.store

    def is_terminal() -> bool:
        with store.read_transaction():
            if packet := transitions.find_packet(store, context.record_ids["dispatch"]):
                return not (
                    (delivery_record := delivery.find_delivery(store, packet.id))
                    and delivery_record.held_by
                )
            return context.get_record(Dispatch).status in TERMINAL_DISPATCH_STATES

    if not polling.wait_until(
        store, context.get_record(Dispatch).run_id, context.wait_seconds, is_terminal
    ):
        return {
            "terminal": False,
            "timedOut": True,
            "dispatch": serialize_dispatch(context.get_record(Dispatch)),
        }
    packet = transitions.find_packet(store, context.record_ids["dispatch"])
    return {
        "terminal": True,
        "timedOut": False,
        "dispatch": serialize_dispatch(context.get_record(Dispatch)),
        "message": packet and _deliver_messages(store, [packet])[0],
        "packet": packet and packet.payload,
        "automaticIntegration": False,
    }


def _deliver_messages(store: Store, messages: list[Message]) -> list[JsonObject]:
    if not messages:
        return []
    with store.write_transaction():
        for message in messages:
            delivery.record_delivery_attempt(store, message)
        return [serialize_message(store, message) for message in messages]


def handle_message_check(context: CommandContext) -> JsonObject:
    store, run = context.store, context.get_record(Run)
    messages = polling.wait_until(
        store,
        run.id,
        context.wait_seconds,
        lambda: delivery.list_unread_messages(store, run.id, limit=context.limit, held_by=None),
    )
    return {"messages": _deliver_messages(store, messages), "timedOut": not messages}


def handle_message_ack(context: CommandContext) -> JsonObject:
    message = context.get_record(Message)

    def acknowledge_message() -> JsonObject:
        delivery.acknowledge_message(context.store, message.id)
        return {"message": serialize_message(context.store, message)}

    effect_name, result = context.run_once(message.id, acknowledge_message)
    return {"effect": effect_name, **result}


def handle_message_reply(context: CommandContext) -> JsonObject:
    store, question, body = (
        context.store,
        context.get_record(Message),
        context.parse_body(requests.PromptBody),
    )
    require(
        not body.parent_message_id,
        ErrorCode.INVALID_REQUEST,
        "`$.parentMessageId` must be null in a reply.",
    )

    def post_reply() -> JsonObject:
        is_question = question.sender == "worker" and question.kind in ("question", "approval")
        require(
            is_question,
            ErrorCode.INVALID_REPLY_TARGET,
            f"The message is a {question.kind}, not a question.",
        )
        is_acknowledged = _is_acknowledged(store, question)
        require(
            is_acknowledged,
            ErrorCode.MESSAGE_NOT_ACKNOWLEDGED,
            f"Acknowledge {question.id} with `message-ack` first.",
        )
        reply = transitions.answer_question(store, question.id, _convert_prompt(body))
        dispatch = store.get(Dispatch, str(reply.dispatch_id))
        return {
            "message": serialize_message(store, reply),
            "dispatch": serialize_dispatch(dispatch),
        }

    effect_name, result = context.run_once(question.id, post_reply)
    return {"effect": effect_name, **result}


def _close_dispatch(context: CommandContext, event: str, target_status: str) -> JsonObject:
    with context.store.write_transaction():
        if status_changed := context.get_record(Dispatch).status != target_status:
            transitions.close_dispatch(context.store, context.record_ids["dispatch"], event)
    dispatch = context.get_record(Dispatch)
    return {
        "effect": format_effect(status_changed),
        "dispatch": serialize_dispatch(dispatch),
        "worker": serialize_worker(
            context.store, liveness.wait_for_exit(context.store, dispatch.worker_id)
        ),
        "automaticReplay": False,
        "actionsNotPerformed": ACTIONS_NOT_PERFORMED,
    }


def handle_dispatch_cancel(context: CommandContext) -> JsonObject:
    mode = context.store.get(Task, context.get_record(Dispatch).task_id).definition.mode
    require(
        mode == "supervised",
        ErrorCode.CANCEL_NOT_ALLOWED,
        "A task with mode full_handoff cannot be cancelled. Use `dispatch-abandon`.",
    )
    return _close_dispatch(context, "cancel", "cancelled")


def handle_dispatch_abandon(context: CommandContext) -> JsonObject:
    return _close_dispatch(context, "abandon", "abandoned") | {"monitoring": False}
