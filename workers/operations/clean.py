"""Remove the worktrees and branches whose work is already in the user's history."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec

from travis.errors import TravisError
from travis.mailbox.records import Dispatch, Run, Task, Worker, get_timestamp
from travis.mailbox.states import LIVE_WORKER_STATES, OPEN_DISPATCH_STATES
from travis.mailbox.store import Store
from travis.workers.git import history
from travis.workers.git.containment import Change
from travis.workers.lifecycle import liveness
from travis.workers.operations import landed
from travis.workers.paths import shorten_id
from travis.workers.tasks import queries
from travis.workers.tasks.pull_requests import find_active_pull_request
from travis.workers.tasks.views import get_effective_task
lazy from travis.workers.git import commits, private_repository, worktrees


class CleanupResult(msgspec.Struct, frozen=True, rename="camel"):
    task_id: str
    branch: str
    worktree: str
    removed: bool
    reason: str | None = None  # why it was kept


def clean_worktrees(
    store: Store, targets: Iterable[Run | Task], discard: bool = False
) -> list[CleanupResult]:
    """Remove the landed worktrees of `targets`. With `discard`, remove all finished ones."""
    workers_by_root = defaultdict(list)
    for worker in (*queries.list_workers(store, target) for target in targets):
        if worker.launch.branch:
            workers_by_root[worker.launch.repository].append(worker)
    return [
        *_clean_workers(store, root, history.list_branch_tips(root), workers, discard)
        for root, workers in workers_by_root.items()
    ]


def clean_repository(store: Store, root: str) -> list[CleanupResult]:
    """Remove every landed worktree of `root`. Only tasks that still have a branch are read."""
    tips = history.list_branch_tips(root)
    return _clean_workers(store, root, tips, landed.list_branch_workers(store, root, tips), False)


def _clean_workers(
    store: Store, root: str, tips: history.BranchTips, workers: Sequence[Worker], discard: bool
) -> list[CleanupResult]:
    liveness.reconcile_workers(store)
    works, top_level_ids = {}, set()
    for worker in workers:
        if tip := tips.get_tip(worker.launch.branch):
            task = store.get(Task, worker.task_id)
            change = Change(task.base or worker.launch.base or tip, tip)
            works[worker.id] = landed.describe_work(store, task, change)
            top_level_ids.add(task.parent_id or task.id)
    landed.refresh_landed_state(store, [store.get(Task, id) for id in top_level_ids])
    landed_works = landed.find_landed_work(store, root, tips, works.values())
    return [
        _clean_worker(store, worker, work.change.commit, work in landed_works, discard)
        for worker in workers
        if (work := works.get(worker.id))
    ]


def _clean_worker(
    store: Store, worker: Worker, tip: str, has_landed: bool, discard: bool
) -> CleanupResult:
    try:
        with liveness.acquire_lease(store, worker.id):
            current_worker = store.get(Worker, worker.id)
            if not (reason := _find_retention_reason(store, current_worker, has_landed, discard)):
                _remove_workspace(store, worker, tip, discard)
    except TravisError as error:
        reason = error.message
    branch = str(worker.launch.branch)
    return CleanupResult(worker.task_id, branch, worker.workspace, not reason, reason)


def _remove_workspace(store: Store, worker: Worker, tip: str, discard: bool) -> None:
    if discard:
        _mark_discarded(store, worker)
    else:
        private_repository.save_private_commits(store, worker)
        if history.is_only_on_task_branches(worker.launch.repository, tip, worker.launch.branch):
            # It was squashed or rebased, and `audit --rerun` and `reply` need the original.
            commits.update_private_ref(worker.launch.repository, f"{worker.id}-tip", tip)
    private_repository.remove_workspace(store, worker, tip)


def _find_retention_reason(
    store: Store, worker: Worker, has_landed: bool, discard: bool
) -> str | None:
    task = store.get(Task, worker.task_id)
    if (
        worker.status in LIVE_WORKER_STATES
        or worker.pid
        or store.find_last(Dispatch, worker_id=worker.id, status=OPEN_DISPATCH_STATES)
    ):
        return "its worker is not finished"
    if task.launch and not task.verdict:
        return "it is being checked"
    if (pull_request := find_active_pull_request(store, task)) and pull_request.state == "open":
        command = f"travis234 cancel {shorten_id(task.id)}"
        return f"its pull request is open, and `{command}` would stop watching it"
    if discard:
        return None
    # First, so that git reads the files only of work that the user has taken.
    if not has_landed:
        return "it has not landed"
    return worktrees.describe_unsaved_work(worker)


def _mark_discarded(store: Store, worker: Worker) -> None:
    task = store.get(Task, worker.task_id)
    for task_id in {task.id, task.parent_id or task.id}:
        record = store.get(Task, task_id)
        if not record.landed_at and get_effective_task(store, record).id == task.id:
            store.update(record, discarded_at=get_timestamp())
