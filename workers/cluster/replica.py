"""A machine's database for one task, against which the worker and the gate run unchanged.

All replicas on a machine share one directory, and so its caches and its fork server. Each is owned
by the Dask task that holds its lock, and the next one to start removes those that have no owner.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from travis.errors import TravisError
from travis.files import LockBusyError, acquire_file_lock, is_locked, remove_tree
from travis.mailbox import delivery, transitions
from travis.mailbox.records import (
    BudgetUsage,
    Dispatch,
    LaunchConfig,
    Message,
    Run,
    Task,
    TaskDefinition,
    Worker,
)
from travis.mailbox.store import Store
from travis.paths import ensure_private_directory
from travis.workers.cluster import bundles, mirrors
from travis.workers.cluster.messages import Limits, ReplicaSeed, TaskRecords
from travis.workers.git import commits, private_repository, worktrees
from travis.workers.lifecycle import liveness
from travis.workers.lifecycle.ports import iter_free_port_ranges
from travis.workers.paths import (
    ensure_parent_directory,
    get_slot_lock_path,
    get_worker_file_path,
)
from travis.workers.tasks.activity_log import get_activity_path
from travis.workers.transport.machine import get_cluster_directory

# These rows stand for the rest of the run, so that the shared budgets add up as in the store.
_OTHER_TASKS_ID = "other_tasks"
_OTHER_ATTEMPTS_ID = "other_attempts"
_DATABASE_SUFFIX = ".sqlite3"
_LOCK_TIMEOUT_SECONDS = 30


def _open_database(name: str) -> Store:
    return Store(get_cluster_directory(), name + _DATABASE_SUFFIX)


@contextmanager
def open_replica(name: str, seed: ReplicaSeed) -> Iterator[Store]:
    """Create the replica `name`, and remove it on exit, with its worker's processes and files."""
    _remove_unowned_replicas()
    with ExitStack() as stack:
        store = stack.enter_context(closing(_open_database(name)))
        lock_path = ensure_parent_directory(get_slot_lock_path(store, name))
        stack.enter_context(acquire_file_lock(lock_path, _LOCK_TIMEOUT_SECONDS))
        _remove_replica(name)
        stack.callback(_remove_replica, name)
        stack.callback(store.close)
        _add_seed(store, seed, stack.enter_context(_reserve_port_range(store)))
        yield store


@contextmanager
def _reserve_port_range(store: Store) -> Iterator[int | None]:
    """Yield the first port of a range that no other replica has, or None if there is none."""
    directory = ensure_private_directory(store.directory / "ports")
    with ExitStack() as stack:
        for first_port in iter_free_port_ranges(store):
            with suppress(LockBusyError):
                stack.enter_context(acquire_file_lock(directory / str(first_port)))
                break
        else:
            yield None
            return
        yield first_port


def _localize_launch(launch: LaunchConfig, seed: ReplicaSeed) -> LaunchConfig:
    """Return `launch` without the coordinator's paths."""
    return replace(
        launch,
        repository=str(mirrors.get_mirror_path(seed.mirror_name)),
        approve=seed.is_project_trusted,
        choice={key: value for key, value in launch.choice.items() if key != "dotenv"},
        hidden_paths=None if launch.hidden_paths is None else [],
        scheduler=None,
    )


def _add_seed(store: Store, seed: ReplicaSeed, first_port: int | None) -> None:
    run, task, launch = seed.run, seed.task, _localize_launch(seed.worker.launch, seed)
    workspace = store.directory.resolve() / "worktrees" / str(launch.worktree_name)
    placeholder = Task(id="", run_id=run.id, name="", definition=TaskDefinition(objective=""))
    # The worker's base has the commits of its dependencies, which must get no registry credentials.
    task_launch = replace(launch, base=(task.launch or launch).base)
    with store.write_transaction():
        store.add(replace(run, repository=launch.repository, conducting=False, search_path=None))
        store.add(replace(placeholder, id=task.parent_id or _OTHER_TASKS_ID))
        store.add(replace(placeholder, id=_OTHER_ATTEMPTS_ID, parent_id=task.parent_id))
        store.add(replace(task, launch=task_launch, wait=None, pull_request_id=None))
        worker = replace(
            seed.worker, launch=launch, workspace=str(workspace), first_port=first_port
        )
        store.add(replace(worker, host=None, session_path=None))
        _add_missing_records(store, worker, seed.records)
        apply_limits(store, worker, seed.records.limits)


def _add_missing_records(store: Store, worker: Worker, records: TaskRecords) -> list[Dispatch]:
    """Add what the replica lacks of `records`, and return the new dispatches."""
    stored_ids = {
        record.id
        for record in (*store.find(Dispatch), *store.find(Message))  # the replica has one task
    }
    new_dispatches = [record for record in records.dispatches if record.id not in stored_ids]
    new_messages = [record for record in records.messages if record.id not in stored_ids]
    # A dispatch refers to a message of the one before it.
    for dispatch in (None, *records.dispatches):
        if dispatch and dispatch.id not in stored_ids:
            store.add(dispatch)
        for message in new_messages:
            if message.dispatch_id == (dispatch.id if dispatch else None):
                consumers = [worker.id] if message.id in records.unread_ids else []
                delivery.post_message(store, message, consumers)
    return new_dispatches


def apply_records(store: Store, worker: Worker, records: TaskRecords) -> None:
    """Apply the coordinator's new dispatches, answers and steering to a worker's replica."""
    with store.write_transaction():
        if _add_missing_records(store, worker, records):
            store.update(store.get(Task, worker.task_id), status="active")
        apply_limits(store, worker, records.limits)
        if dispatch := store.find_last(Dispatch, status="awaiting_coordinator"):
            question = transitions.find_open_question(store, dispatch)
            if question and store.find_last(Message, parent_id=question.id, kind="reply"):
                transitions.resume_answered_dispatch(store, dispatch)


def apply_limits(store: Store, worker: Worker, limits: Limits) -> None:
    with store.write_transaction():
        task = store.get(Task, worker.task_id)
        store.update(
            task,
            budget=limits.task_budget,
            prompt_count=limits.prompt_count,
            prompt_limit=limits.prompt_limit,
        )
        store.update(store.get(Run, task.run_id), budget=limits.run_budget)
        other_tasks = store.get(Task, task.parent_id or _OTHER_TASKS_ID)
        store.update(other_tasks, spend=limits.other_tasks_usage)
        store.update(store.get(Task, _OTHER_ATTEMPTS_ID), spend=limits.other_attempts_usage)


def charge_other_workers(store: Store, limits: Limits, usage: BudgetUsage) -> None:
    """Count `usage`, in addition to that of `limits`, against every shared budget."""
    store.update(store.get(Task, _OTHER_ATTEMPTS_ID), spend=limits.other_attempts_usage + usage)


def _remove_unowned_replicas() -> None:
    for path in get_cluster_directory().glob(f"*{_DATABASE_SUFFIX}"):
        lock_path = get_slot_lock_path(_open_database(path.stem), path.stem)
        with suppress(LockBusyError, TravisError, OSError), acquire_file_lock(lock_path):
            _remove_replica(path.stem)


def _remove_replica(name: str) -> None:
    """Remove the replica `name`, if it exists. The caller holds its lock."""
    with closing(_open_database(name)) as store:
        if not store.database_path.exists():
            return
        if worker := store.find_last(Worker):
            if worker.id == name:
                _remove_worker(store, worker)
            if worker.id == name or not is_locked(get_slot_lock_path(store, worker.id)):
                get_activity_path(store, worker.task_id).unlink(missing_ok=True)
    for suffix in ("-wal", "-shm", ""):
        Path(f"{store.database_path}{suffix}").unlink(missing_ok=True)


def _remove_worker(store: Store, worker: Worker) -> None:
    transitions.stop_worker(store, worker.id)
    liveness.wait_for_exit(store, worker.id)
    root = Path(worker.launch.repository)
    if root.exists():
        if branch_tip := worktrees.get_branch_tip(root, worker.launch.branch):
            private_repository.remove_workspace(store, worker, branch_tip)
        bundles.delete_refs(root, [commits.PRIVATE_REF_PREFIX + worker.task_id])
    remove_tree(worker.workspace)
    lock_path = get_slot_lock_path(store, worker.id)
    for path in lock_path.parent.glob(get_worker_file_path(store, worker.id, "*").name):
        if path != lock_path:  # another slot may be waiting for that lock
            remove_tree(path)
