"""Read-only worker commands, separate from `workers` so that they do not import the launcher."""

from travis.mailbox.records import JsonObject, Run, Worker
from travis.workers.protocol.context import CommandContext
from travis.workers.protocol.serializers import serialize_worker


def handle_worker_show(context: CommandContext) -> JsonObject:
    return {"worker": serialize_worker(context.store, context.get_record(Worker))}


def handle_worker_list(context: CommandContext) -> JsonObject:
    filters = {"run_id": context.get_record(Run).id} if "run" in context.record_ids else {}
    return context.get_page(
        "workers", Worker, lambda worker: serialize_worker(context.store, worker), **filters
    )
