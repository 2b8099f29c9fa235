"""The commands of a worker's own shell. They run in the worker's process, which signs them."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.mailbox.records import (
    Dispatch,
    DispatchKey,
    JsonObject,
    Message,
    Packet,
    TextPayload,
    Worker,
)
from travis.workers.lifecycle import liveness
from travis.workers.lifecycle.rpc_client import call_worker
from travis.workers.paths import hash_text
from travis.workers.protocol import requests
from travis.workers.protocol.context import CommandContext
from travis.workers.protocol.serializers import serialize_message
from travis.workers.tasks.claims import parse_claim_lines
lazy from travis.workers.runners.reporter import Reporter

# These rejections are also reported to the coordinator.
_ESCALATED_ERROR_CODES = (
    ErrorCode.CAPABILITY_REJECTED,
    ErrorCode.INVALID_COMMIT,
    ErrorCode.OWNERSHIP_VIOLATION,
    ErrorCode.COMMIT_POLICY,
)


def _post_as_worker(
    context: CommandContext,
    post: Callable[[Reporter], Message],
    prepare: Callable[[Reporter], object] = ignore,
) -> JsonObject:
    """Check the caller's capability, then call `post` once per idempotency key.

    `post` runs in a write transaction. `prepare` runs before it, and may therefore run git.
    """
    store, worker_context = context.store, context.worker_context
    dispatch = context.get_record(Dispatch)
    key = store.find_last(DispatchKey, dispatch_id=dispatch.id)
    has_capability = key and key.capability_hash == hash_text(context.request.capability)
    if has_capability and worker_context is None:
        return dict(call_worker(store, dispatch.worker_id, context.request))
    try:
        if not (
            has_capability and worker_context and worker_context.active_dispatch_id == dispatch.id
        ):
            raise TravisError(
                ErrorCode.CAPABILITY_REJECTED,
                f"The caller is not the current generation of the worker of {dispatch.id}.",
            )
        reporter = worker_context.reporter
        if not context.is_key_used(dispatch.id):
            prepare(reporter)
        effect, message = context.run_once(
            dispatch.id, lambda: serialize_message(store, post(reporter))
        )
    except TravisError as error:
        if error.code in _ESCALATED_ERROR_CODES:
            rejection_notice = f"{context.command} for {dispatch.id} was rejected. {error}"
            liveness.report_problem(store, dispatch.task_id, rejection_notice)
        raise
    return {"effect": effect, "message": message}


def handle_message_send(context: CommandContext) -> JsonObject:
    store, body = context.store, context.parse_body(requests.NoteBody)
    payload = msgspec.convert(body.payload, TextPayload, from_attributes=True)
    parent_id = body.parent_message_id

    def send_message(reporter: Reporter) -> Message:
        is_valid_parent = not parent_id or store.find_last(
            Message, id=parent_id, dispatch_id=reporter.dispatch.id
        )
        require(
            is_valid_parent,
            ErrorCode.PARENT_MISMATCH,
            f"`$.parentMessageId` must be a message of {reporter.dispatch.id}.",
        )
        if body.kind != "question":
            return reporter.post_message(body.kind, payload, parent_id)
        previous_question = store.find_last(
            Message, dispatch_id=reporter.dispatch.id, kind="question"
        )
        require(
            not previous_question,
            ErrorCode.QUESTION_CONFLICT,
            "This dispatch has already asked a question, and only one is allowed.",
        )
        return reporter.ask_question(payload, parent_id)

    return _post_as_worker(context, send_message)


def handle_worker_report(context: CommandContext) -> JsonObject:
    """Handle both `worker-complete` and `worker-fail`."""
    body = context.parse_body(requests.PacketBody)
    outcome = "succeeded" if context.command == "worker-complete" else "failed"
    require(
        body.outcome == outcome,
        ErrorCode.INVALID_REQUEST,
        f"`$.outcome` must be {outcome} for {context.command}.",
    )
    workspace = context.store.get(Worker, context.get_record(Dispatch).worker_id).workspace
    changed_files = [
        _make_relative_path(Path(reported_path), workspace) for reported_path in body.changed_files
    ]
    packet = msgspec.convert(context.body | {"changedFiles": changed_files}, Packet)
    packet = msgspec.structs.replace(
        packet, claims=parse_claim_lines(body.summary) or msgspec.UNSET
    )
    commit: str | None = None

    def validate_packet(reporter: Reporter) -> None:
        nonlocal commit
        commit = reporter.validate_packet(packet)

    result = _post_as_worker(
        context, lambda reporter: reporter.send_packet(packet, commit), validate_packet
    )
    return result | {"stale": result["message"]["stale"]}


def _make_relative_path(path: Path, workspace: str) -> str:
    path = path.relative_to(workspace) if path.is_relative_to(workspace) else path
    is_inside_workspace = not path.is_absolute() and ".." not in path.parts
    require(
        is_inside_workspace,
        ErrorCode.INVALID_REQUEST,
        f"`$.changedFiles` contains {path}, which is outside the workspace.",
    )
    return path.as_posix()
