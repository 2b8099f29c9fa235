"""Track which of a worker's messages its agent has consumed."""

from collections.abc import Iterable

from travis.mailbox import delivery
from travis.mailbox.records import Message, Worker
from travis.mailbox.store import Store


class WorkerInbox:
    """A message is acknowledged in the store only after the agent has consumed it."""

    def __init__(self, store: Store, worker: Worker) -> None:
        self._store = store
        self._worker = worker
        self._consumed_ids: set[str] = set()

    def mark_consumed(self, message_ids: Iterable[str]) -> None:
        self._consumed_ids.update(message_ids)

    def is_consumed(self, message_id: str) -> bool:
        return message_id in self._consumed_ids

    def acknowledge_consumed(self) -> None:
        for message in self._list_unacknowledged():
            if self.is_consumed(message.id):
                delivery.acknowledge_message(self._store, message.id, self._worker.id)

    def list_unread(self, dispatch_id: str) -> list[Message]:
        """Return the unconsumed replies for `dispatch_id`, and steering from any dispatch."""
        return [
            message
            for message in self._list_unacknowledged()
            if not self.is_consumed(message.id)
            and (
                message.kind == "steer"
                or (message.kind == "reply" and message.dispatch_id == dispatch_id)
            )
        ]

    def _list_unacknowledged(self) -> list[Message]:
        return delivery.list_unread_messages(self._store, self._worker.run_id, self._worker.id)
