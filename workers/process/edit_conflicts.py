"""Warn when two live workers have changed the same file."""

from travis.git import GitError, Repository
from travis.mailbox.records import Task, Worker
from travis.mailbox.states import LIVE_WORKER_STATES
from travis.mailbox.store import Store
from travis.text import format_name_list, replace_surrogates
from travis.workers.git.snapshots import list_paths_changed_since
from travis.workers.lifecycle.liveness import report_problem

_MAX_TRACKED_PATHS = 2000


def record_changed_paths(store: Store, worker: Worker, task: Task, repository: Repository) -> None:
    """Record the paths that `worker` has changed, if its repository has other live workers."""
    if not task.base or not _list_concurrent_workers(store, worker, task):
        return
    try:
        paths = list_paths_changed_since(repository, task.base)
    except GitError:  # the worker is in the middle of a git command, or has broken its repository
        return
    changed_paths = sorted(map(replace_surrogates, paths))[:_MAX_TRACKED_PATHS]
    with store.write_transaction():
        worker = store.get(Worker, worker.id)
        if changed_paths == worker.touched:
            return
        store.update(worker, touched=changed_paths)
        new_paths = set(changed_paths) - set(worker.touched)
        for other_worker, other_task in _list_concurrent_workers(store, worker, task):
            if shared_paths := sorted(new_paths.intersection(other_worker.touched)):
                path_list = format_name_list(shared_paths)
                text = f"{task.name} and {other_task.name} have both changed {path_list}."
                report_problem(store, task.id, text)


def _list_concurrent_workers(store: Store, worker: Worker, task: Task) -> list[tuple[Worker, Task]]:
    """Return the other live workers in the repository, except attempts in the same race."""
    others = [
        (other, store.get(Task, other.task_id))
        for other in store.find(Worker, status=LIVE_WORKER_STATES)
        if other.id != worker.id and other.launch.repository == worker.launch.repository
    ]
    return [
        (other, other_task)
        for other, other_task in others
        if not task.parent_id or other_task.parent_id != task.parent_id
    ]
