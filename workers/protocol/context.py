"""The arguments of one protocol command, and the helpers that its handlers share."""

from __future__ import annotations  # otherwise msgspec resolves the fields' lazy imports

from collections.abc import Callable
from typing import Any

import msgspec

from travis.mailbox import delivery
from travis.mailbox.records import IdempotencyRecord, JsonObject, Record
from travis.mailbox.store import Store
from travis.workers.lifecycle.rpc_client import Request
from travis.workers.protocol import requests
lazy from travis.workers.runners.context import WorkerContext

ACTIONS_NOT_PERFORMED = ["replay", "integration", "push", "branchDeletion", "worktreeDeletion"]


class CommandContext(msgspec.Struct, frozen=True, kw_only=True):
    store: Store
    request: Request
    worker_context: WorkerContext | None
    record_ids: dict[str, str]  # by kind: run, task, worker, dispatch, message
    idempotency_key: str = ""
    limit: int = 50
    after_id: str | None = None
    wait_seconds: float = 0
    max_workers: int | None = None
    inspect_only: bool = False

    @property
    def command(self) -> str:
        return self.request.command

    @property
    def body(self) -> JsonObject:
        return self.request.body

    def get_record[R: Record](self, record_type: type[R]) -> R:
        """Return the current state of the `record_type` whose id is in the arguments."""
        return self.store.get(record_type, self.record_ids[record_type.__name__.lower()])

    def parse_body[T](self, body_type: type[T]) -> T:
        return requests.convert_body(self.body, body_type)

    def is_key_used(self, scope: str) -> bool:
        """Return whether `run_once(scope, ...)` would skip its action."""
        return self.store.find_last(IdempotencyRecord, id=self._get_scoped_key(scope)) is not None

    def run_once(self, scope: str, action: Callable[[], JsonObject]) -> tuple[str, JsonObject]:
        """Return the effect, and the result of `action` from the first use of the idempotency key.

        `action` runs in a write transaction.
        """
        is_created, result = delivery.run_idempotently(
            self.store, self._get_scoped_key(scope), (self.body, self.record_ids), action
        )
        return format_effect(is_created), result

    def _get_scoped_key(self, scope: str) -> str:
        # The two commands that end a dispatch share their keys.
        command_group = self.command.replace("worker-fail", "worker-complete")
        return f"{command_group}:{scope}:{self.idempotency_key}"

    def get_page[R: Record](
        self,
        result_key: str,
        record_type: type[R],
        serialize: Callable[[R], JsonObject],
        **filters: Any,
    ) -> JsonObject:
        after_id = self.after_id and self.store.get(record_type, self.after_id).id
        records = self.store.find(record_type, limit=self.limit + 1, after_id=after_id, **filters)
        pagination = {"nextAfter": records[self.limit - 1].id} if len(records) > self.limit else {}
        return {result_key: list(map(serialize, records[: self.limit])), **pagination}


def format_effect(is_created: bool) -> str:
    return "created" if is_created else "reused"
