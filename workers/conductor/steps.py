"""The conductor's steps. Each records its intent before it acts, and can be repeated."""

from msgspec.structs import replace

from travis.error_codes import ErrorCode
from travis.errors import require
from travis.mailbox import transitions
from travis.mailbox.budget import format_limit_message
from travis.mailbox.records import (
    Dispatch,
    GateFindings,
    Message,
    Prompt,
    Run,
    Task,
    Verdict,
    Worker,
)
from travis.mailbox.states import OPEN_DISPATCH_STATES
from travis.mailbox.store import Store
from travis.workers.conductor.scheduler import TaskSnapshot, select_best_attempt
from travis.workers.config import OrchestrationSettings
from travis.workers.git import private_repository, worktrees
from travis.workers.git.merge import merge_commit
from travis.workers.lifecycle import launcher, liveness
from travis.workers.paths import get_scratch_path, shorten_id
from travis.workers.tasks import activity_log, budgets, queries, verdicts


def get_worker_limit(run: Run, settings: OrchestrationSettings) -> int:
    return max(run.jobs or 0, settings.max_workers)


def start_task(store: Store, snapshot: TaskSnapshot, worker_limit: int) -> None:
    task, launch_config = snapshot.task, snapshot.task.launch
    assert launch_config
    task_account, *shared_accounts = budgets.get_accounts(store, task.id)
    last_verdict = store.find_last(Verdict, run_id=task.run_id) if shared_accounts else None
    if limit := budgets.check_accounts([task_account]) or budgets.find_blocking_limit(
        shared_accounts, last_verdict.findings if last_verdict else None
    ):
        reason = format_limit_message(limit)
        findings = GateFindings(status="failed", reason=reason, limit_reached=limit)
        verdicts.finalize_task(store, task.id, findings)
        return
    if launch_config.workspace_mode == "worktree":
        launch_config = replace(
            launch_config,
            base=_merge_dependency_commits(store, task),
            worktree_name=f"{queries.get_task_slug(task)}-{shorten_id(task.id)}",
            branch=queries.get_task_branch(task),
        )
    worker = launcher.build_worker_record(store, task, launch_config)
    with liveness.acquire_lease(store, worker.id):
        with launcher.acquire_allocation_lock(store):
            worker = launcher.allocate_resources(store, worker, worker_limit)
            with store.write_transaction():
                if store.get(Task, task.id).verdict:
                    return
                launcher.register_worker(store, worker)
                store.update(task, base=launch_config.base)
                # Steering that arrived while the task was queued becomes its first prompt.
                steer_messages = store.find(Message, task_id=task.id, kind="steer")
                text = "\n\n".join(message.payload["text"] for message in steer_messages)
                transitions.queue_dispatch(store, task.id, worker.id, Prompt(prompt=text))
        location = "on the cluster" if launch_config.scheduler else f"in {worker.workspace}"
        activity_log.append_entry(store, task.id, "status", f"Starting a worker {location}")
        launcher.launch_process(store, worker)


def _merge_dependency_commits(store: Store, task: Task) -> str:
    """Return the task's base commit, merged with the accepted commit of each dependency."""
    assert task.launch and task.launch.base
    base, root = task.launch.base, task.launch.repository
    for id in task.definition.dependencies:
        if (verdict := verdicts.get_latest_verdict(store, id)) and (
            commit := verdict.findings.commit
        ):
            base = merge_commit(
                root, get_scratch_path(store, task.id), base, store.get(Task, id).name, commit
            )
    return base


def restart_worker(store: Store, snapshot: TaskSnapshot, worker_limit: int) -> None:
    worker = snapshot.worker
    assert worker

    def record_restart() -> None:
        open_dispatch = store.find_last(Dispatch, worker_id=worker.id, status=OPEN_DISPATCH_STATES)
        require(
            open_dispatch, ErrorCode.STALE_DISPATCH, f"Worker {worker.id} has no open dispatch."
        )
        restart_count = worker.restarts + 1 if worker.status == "lost" else worker.restarts
        store.update(worker, restarts=restart_count)
        if not snapshot.task.wait:
            activity_log.append_entry(
                store, snapshot.task.id, "status", "Starting the worker again."
            )

    launcher.restart_worker(store, worker.id, worker_limit, record_restart)


def fail_task(store: Store, snapshot: TaskSnapshot, worker_limit: int) -> None:
    assert snapshot.worker
    reason = f"The worker died {snapshot.worker.restarts + 1} times."
    if not snapshot.worker.resumable:
        reason = "The worker died and cannot resume its conversation, so its outcome is unknown."
    verdicts.finalize_task(store, snapshot.task.id, GateFindings(status="failed", reason=reason))


def select_winner(store: Store, snapshot: TaskSnapshot, worker_limit: int) -> None:
    with store.write_transaction():
        attempts = store.find(Task, parent_id=snapshot.task.id)
        winner = select_best_attempt(attempts)
        if not (verdict := verdicts.get_latest_verdict(store, winner.id)) or not winner.verdict:
            return
        for attempt in attempts:
            verdicts.finalize_task(
                store, attempt.id, GateFindings(status="cancelled", reason=f"{winner.name} won.")
            )
        dispatch = store.get(Dispatch, verdict.dispatch_id) if verdict.dispatch_id else None
        verdicts.finalize_task(store, snapshot.task.id, verdict.findings, dispatch)
        if winner.approved_at:
            verdicts.approve_task(store, snapshot.task.id)


def release_worker(store: Store, snapshot: TaskSnapshot, worker_limit: int) -> None:
    assert snapshot.worker
    with store.write_transaction():
        if store.find_last(Dispatch, worker_id=snapshot.worker.id, status=OPEN_DISPATCH_STATES):
            return
        transitions.stop_worker(store, snapshot.worker.id)
    liveness.wait_for_exit(store, snapshot.worker.id)
    remove_unused_worktree(store, snapshot.task.id)


def remove_unused_worktree(store: Store, task_id: str) -> None:
    """Remove the worktree of a task that failed before using any tokens, as with a wrong key."""
    task, worker = store.get(Task, task_id), store.find_last(Worker, task_id=task_id)
    if not (task.launch and worker and task.verdict == "failed" and not task.spend.tokens):
        return
    base = worker.launch.base
    with liveness.acquire_lease(store, worker.id):
        if store.get(Worker, worker.id).status != "stopped" or not base:
            return
        is_at_base = (
            worktrees.get_branch_tip(worker.launch.repository, worker.launch.branch) == base
        )
        if is_at_base and not worktrees.describe_unsaved_work(worker):
            private_repository.save_private_commits(store, worker)
            private_repository.remove_workspace(store, worker, base)
