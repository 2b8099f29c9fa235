"""The commands on workers."""

import os
from pathlib import Path

from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.git import try_run_git
from travis.mailbox import delivery
from travis.mailbox.records import Dispatch, JsonObject, LaunchConfig, Run, Task, Worker
from travis.mailbox.states import LIVE_WORKER_STATES
from travis.mailbox.store import Store
from travis.settings import load_project
from travis.trust import find_trust_gated_paths
from travis.workers.config import get_orchestration_settings
from travis.workers.git import worktrees
from travis.workers.git.snapshots import list_uncommitted_paths
from travis.workers.lifecycle import hosts, launcher, liveness
from travis.workers.lifecycle.rpc_client import ShowTree, call_worker
from travis.workers.operations import control, recovery
from travis.workers.protocol import requests
from travis.workers.protocol.context import ACTIONS_NOT_PERFORMED, CommandContext, format_effect
from travis.workers.protocol.handlers.runs import resolve_model_choice
from travis.workers.protocol.serializers import serialize_message, serialize_worker
from travis.workers.tasks.agent_types import get_worker_type


def _get_max_workers(context: CommandContext, repository: str) -> int:
    return (
        context.max_workers
        or get_orchestration_settings(load_project(Path(repository))).max_workers
    )


def handle_worker_start(context: CommandContext) -> JsonObject:
    store, task = context.store, context.get_record(Task)
    draft_record = launcher.build_worker_record(
        store, task, _build_launch(context.parse_body(requests.WorkerBody))
    )
    repository_path = draft_record.launch.repository
    max_workers = _get_max_workers(context, repository_path)

    def register_worker_record() -> JsonObject:
        if (run := store.get(Run, task.run_id)).repository is None:
            store.update(run, repository=repository_path, updated_at=run.updated_at)
        return {"id": launcher.register_worker(store, draft_record).id}

    liveness.reconcile_workers(store)
    store.reserve_disk_space()
    with liveness.acquire_lease(store, draft_record.id):
        with launcher.acquire_allocation_lock(store):
            if not context.is_key_used(task.id):
                draft_record = launcher.allocate_resources(store, draft_record, max_workers)
            effect_name, result = context.run_once(task.id, register_worker_record)
        worker = store.get(Worker, result["id"])
        if effect_name == "created":
            worker = launcher.launch_process(store, worker)
    if effect_name == "reused":
        if worker.host is None and worker.status != "stopped":  # its first start was interrupted
            worker = launcher.restart_worker(store, worker.id, max_workers)
        return {"effect": effect_name, "taskId": task.id, "worker": serialize_worker(store, worker)}
    mode = worker.launch.workspace_mode
    source_state = {
        "dirty": mode != "folder" and bool(list_uncommitted_paths(repository_path)),
        "uncommittedChangesTransferred": mode != "worktree",
    }
    return {
        "effect": effect_name,
        "taskId": task.id,
        "worker": serialize_worker(store, worker) | source_state,
    }


def _build_launch(body: requests.WorkerBody) -> LaunchConfig:
    mode = body.workspace_mode
    repository_directory = Path(os.path.expanduser(body.repository)).resolve()
    worktree_fields = {"worktreeName": body.worktree_name, "branch": body.branch}
    if mode == "worktree":
        worktree_fields["base"] = body.base
    for name, value in worktree_fields.items():
        rule = "is required for" if mode == "worktree" else "is allowed only for"
        require(
            bool(value) == (mode == "worktree"),
            ErrorCode.INVALID_REQUEST,
            f"`$.{name}` {rule} a worktree.",
        )
    root = (
        repository_directory
        if mode == "folder"
        else worktrees.get_repository_root(repository_directory)
    )
    require(root.is_dir(), ErrorCode.INVALID_WORKSPACE, f"{root} is not a directory.")
    base = None if mode == "folder" else worktrees.resolve_commit(root, body.base or "HEAD")
    if mode == "current":
        require(
            base == worktrees.resolve_commit(root, "HEAD"),
            ErrorCode.INVALID_BASE,
            f"With workspaceMode `current`, `$.base` must resolve to HEAD, not to {base}.",
        )
    project = load_project(root)
    if project.get_trust_decision(root) is None and (
        trust_gated_paths := find_trust_gated_paths(root)
    ):
        raise TravisError(
            ErrorCode.TRUST_REQUIRED,
            f"{trust_gated_paths[0]} needs a trust decision. "
            "Run `travis234 trust [--revoke]` there.",
        )
    get_worker_type(body.agent, get_orchestration_settings(project))
    return LaunchConfig(
        repository=str(root),
        base=base,
        workspace_mode=mode,
        worktree_name=body.worktree_name,
        branch=body.branch,
        current_branch=try_run_git(root, "symbolic-ref", "--short", "HEAD")
        if mode == "current"
        else None,
        agent=body.agent,
        choice=resolve_model_choice(body),
    )


def handle_worker_resume(context: CommandContext) -> JsonObject:
    liveness.reconcile_workers(context.store)
    previous_worker = context.get_record(Worker)
    worker = control.resume_worker(
        context.store,
        previous_worker.id,
        _get_max_workers(context, previous_worker.launch.repository),
    )
    return {
        "effect": format_effect(previous_worker.status not in LIVE_WORKER_STATES),
        "worker": serialize_worker(context.store, worker),
    }


def _build_change_result(context: CommandContext, state_changed: bool) -> JsonObject:
    worker = serialize_worker(context.store, context.get_record(Worker))
    return {
        "effect": format_effect(state_changed),
        "worker": worker,
        "actionsNotPerformed": ACTIONS_NOT_PERFORMED,
    }


def handle_worker_retain(context: CommandContext) -> JsonObject:
    return _build_change_result(
        context, control.retain_worker(context.store, context.record_ids["worker"])
    )


def handle_worker_release(context: CommandContext) -> JsonObject:
    store = context.store
    liveness.reconcile_workers(store)
    worker = context.get_record(Worker)
    if worker.status not in ("stopped", "busy"):
        dispatch_ids = {dispatch.id for dispatch in store.find(Dispatch, worker_id=worker.id)}
        unread_ids = [
            message.id
            for message in delivery.list_unread_messages(store, worker.run_id)
            if message.dispatch_id in dispatch_ids and message.sender == "worker"
        ]
        require(
            not unread_ids,
            ErrorCode.UNACKNOWLEDGED_MESSAGES,
            f"Acknowledge these messages first: {', '.join(unread_ids)}.",
        )
    return _build_change_result(context, control.release_worker(store, worker.id))


def handle_recover(context: CommandContext) -> JsonObject:
    store, run = context.store, context.get_record(Run)
    worker_records = store.find(Worker, run_id=run.id, status=LIVE_WORKER_STATES)
    worker_records += store.find(
        Worker, run_id=run.id, status=("stopped", "lost"), limit=max(0, 50 - len(worker_records))
    )
    observations = [
        _inspect_worker(store, worker, context.inspect_only)
        for worker in sorted(worker_records, key=lambda worker: worker.created_at)
    ]
    if not context.inspect_only:
        recovery.reconcile_run(store, run.id)
    return {
        "runId": run.id,
        "inspectOnly": context.inspect_only,
        "workers": observations,
        "pendingMessages": [
            serialize_message(store, message)
            for message in delivery.list_unread_messages(store, run.id)
        ],
        "automaticReplay": False,
        "actionsNotPerformed": ["prompt", "integration", "worktreeOrBranchCleanup"],
    }


def _inspect_worker(store: Store, worker: Worker, inspect_only: bool) -> JsonObject:
    observation: JsonObject = {"observedStatus": worker.status, "recovery": "reconnected"}
    alive = liveness.is_alive(store, worker)
    if worker.status not in LIVE_WORKER_STATES:
        observation["recovery"] = "preserved"
    elif not alive:
        observation = {"observedStatus": "lost", "recovery": "lost"}
    elif worker.status != "starting":
        try:
            call_worker(store, worker.id, ShowTree(), timeout_seconds=5)
        except TravisError as error:
            observation = dict.fromkeys(observation, "outcome_unknown") | {"errorCode": error.code}
    return {
        "workerId": worker.id,
        "tmuxAlive": alive and worker.host == "tmux" and hosts.has_pane(store, worker.id),
        "previousStatus": worker.status,
        "staleLaunchRemoved": worker.status == "starting" and not alive and not inspect_only,
        **observation,
    }
