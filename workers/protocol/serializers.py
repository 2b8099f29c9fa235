"""Convert records to the protocol's JSON. A field that Travis234 lacks appears only when used."""

import msgspec

from travis.mailbox.delivery import find_delivery
from travis.mailbox.records import Dispatch, JsonObject, Message, Record, Run, Task, Worker
from travis.mailbox.store import Store
from travis.workers.paths import get_tmux_session_name, get_worker_socket_path
from travis.workers.tasks.views import build_wait_view

PROTOCOL_VERSION = 1


def _serialize_timestamps(record: Record) -> JsonObject:
    return {"createdAt": record.created_at, "updatedAt": record.updated_at}


def serialize_run(run: Run) -> JsonObject:
    return {
        "runId": run.id,
        "objective": run.objective,
        "coordinatorSessionId": run.coordinator_session_id,
        "status": run.status,
        **_serialize_timestamps(run),
    }


def serialize_task(task: Task) -> JsonObject:
    definition = task.definition
    has_gate = definition.checks or task.launch
    return {
        "taskId": task.id,
        "runId": task.run_id,
        "objective": definition.objective,
        "ownership": definition.ownership,
        "acceptanceCriteria": definition.acceptance_criteria,
        "dependencies": definition.dependencies,
        "mode": definition.mode,
        "maxRounds": task.prompt_limit,
        "promptCount": task.prompt_count,
        "commitPolicy": definition.commit_policy,
        "status": task.status,
        **_serialize_timestamps(task),
        **({"checks": definition.checks, "verdict": task.verdict} if has_gate else {}),
        **(
            {"wait": msgspec.to_builtins(build_wait_view(task.wait))}
            if task.wait and not task.verdict
            else {}
        ),
    }


def serialize_worker(store: Store, worker: Worker) -> JsonObject:
    launch = worker.launch
    return {
        "workerId": worker.id,
        "runId": worker.run_id,
        "workspace": worker.workspace,
        "repository": launch.repository,
        "branch": launch.branch or launch.current_branch,
        "baseCommit": launch.base,
        "worktree": worker.workspace if launch.workspace_mode == "worktree" else None,
        "tmuxSession": get_tmux_session_name(worker.id),
        "socketPath": str(get_worker_socket_path(store, worker.id)),
        "travisSessionId": worker.session_id,
        "status": worker.status,
        "retained": worker.retained,
        "protocolVersion": PROTOCOL_VERSION,
        **_serialize_timestamps(worker),
        "automaticIntegration": False,
    }


def serialize_dispatch(dispatch: Dispatch) -> JsonObject:
    return {
        "dispatchId": dispatch.id,
        "taskId": dispatch.task_id,
        "workerId": dispatch.worker_id,
        "roundNumber": dispatch.round,
        "parentMessageId": dispatch.parent_message_id,
        "status": dispatch.status,
        "acceptedAt": dispatch.accepted_at,
        "settledAt": dispatch.settled_at,
        **_serialize_timestamps(dispatch),
    }


def serialize_message(store: Store, message: Message) -> JsonObject:
    delivery = find_delivery(store, message.id)
    abandoned_dispatch = store.find_last(Dispatch, id=message.dispatch_id or "", status="abandoned")
    return {
        "messageId": message.id,
        "dispatchId": message.dispatch_id,
        "sender": message.sender,
        "kind": message.kind,
        "parentMessageId": message.parent_id,
        "payload": message.payload,
        "createdAt": message.created_at,
        "lastDeliveredAt": delivery and delivery.delivered_at,
        "deliveryCount": delivery.count if delivery else 0,
        "acknowledgedAt": delivery and delivery.acknowledged_at,
        "stale": abandoned_dispatch is not None,
        **({"inferred": True} if message.inferred else {}),
    }
