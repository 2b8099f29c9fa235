"""Deliver stored messages at least once, until each consumer acknowledges them."""

from collections.abc import Callable, Iterable
from typing import Any, Literal
lazy import hashlib

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.records import (
    COORDINATOR_CONSUMER,
    Delivery,
    Dispatch,
    IdempotencyRecord,
    JsonObject,
    Message,
    MessageKind,
    Task,
    TextPayload,
    generate_id,
    get_timestamp,
)
from travis.mailbox.store import Store
lazy from travis.redact import redact_value

NOTIFIER_CONSUMER = "notifier"


def build_message(
    task: Task,
    dispatch: Dispatch | None,
    sender: Literal["worker", "coordinator", "conductor"],
    kind: MessageKind,
    payload: object,
    parent_id: str | None = None,
) -> Message:
    return Message(
        id=generate_id("message"),
        run_id=task.run_id,
        task_id=task.id,
        dispatch_id=dispatch.id if dispatch else None,
        sender=sender,
        kind=kind,
        payload=redact_value(msgspec.to_builtins(payload)),
        parent_id=parent_id,
    )


def post_message(
    store: Store, message: Message, consumers: Iterable[str], held_by: str | None = None
) -> Message:
    with store.write_transaction():
        store.add(message)
        for consumer in consumers:
            store.add(
                Delivery(
                    id=f"{message.id}:{consumer}",
                    run_id=message.run_id,
                    task_id=message.task_id,
                    message_id=message.id,
                    consumer=consumer,
                    held_by=held_by,
                )
            )
    return message


def notify_coordinator(store: Store, task_id: str, text: str) -> Message:
    """Send the coordinator a status message from the conductor, such as a worker's death."""
    with store.write_transaction():
        task, dispatch = store.get(Task, task_id), store.find_last(Dispatch, task_id=task_id)
        message = build_message(task, dispatch, "conductor", "status", TextPayload(text=text))
        return post_message(store, message, [COORDINATOR_CONSUMER])


def find_delivery(
    store: Store, message_id: str, consumer: str = COORDINATOR_CONSUMER
) -> Delivery | None:
    return store.find_last(Delivery, id=f"{message_id}:{consumer}")


def list_unread_messages(
    store: Store,
    /,
    run_id: str,
    consumer: str = COORDINATOR_CONSUMER,
    limit: int = -1,
    **filters: Any,
) -> list[Message]:
    """Return unacknowledged messages. `held_by=None` omits those held until a turn ends."""
    with store.read_transaction():
        filters |= {"run_id": run_id, "consumer": consumer, "acknowledged_at": None}
        pending_deliveries = store.find(Delivery, limit=limit, **filters)
        return [store.get(Message, row.message_id) for row in pending_deliveries]


def record_delivery_attempt(store: Store, message: Message) -> None:
    with store.write_transaction():
        if row := find_delivery(store, message.id):
            store.update(row, count=row.count + 1, delivered_at=get_timestamp())


def acknowledge_message(
    store: Store, message_id: str, consumer: str = COORDINATOR_CONSUMER
) -> None:
    with store.write_transaction():
        row = find_delivery(store, store.get(Message, message_id).id, consumer)
        if row and not row.acknowledged_at:
            store.update(row, acknowledged_at=get_timestamp())


def run_idempotently(
    store: Store, key: str, request: object, action: Callable[[], JsonObject]
) -> tuple[bool, JsonObject]:
    """Call `action` unless `key` was used before. Return (whether it ran now, its result)."""
    digest = hashlib.sha256(msgspec.json.encode(request, order="sorted")).hexdigest()
    with store.write_transaction():
        if (record := store.find_last(IdempotencyRecord, id=key)) is None:
            return True, store.add(IdempotencyRecord(id=key, digest=digest, result=action())).result
        if record.digest != digest:
            raise TravisError(
                ErrorCode.IDEMPOTENCY_CONFLICT,
                "The idempotency key was already used for a different request. Use a new key.",
            )
        return False, record.result
