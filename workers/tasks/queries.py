"""Resolve an id or a name to a run or task, and list related records."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any
lazy from graphlib import TopologicalSorter

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import is_locked
from travis.gitignore_walk import find_checkout_root
from travis.mailbox.records import Dispatch, Run, Task, Worker
from travis.mailbox.states import OPEN_DISPATCH_STATES
from travis.mailbox.store import Store
from travis.workers.paths import get_conductor_lock_path, shorten_id

_MAX_SEARCHED_RUNS = 50
_MAX_LISTED_MATCHES = 6


def get_task_slug(task: Task) -> str:
    return "-".join(re.findall("[a-z0-9]+", task.name.lower()[:40])) or "task"


def get_task_branch(task: Task) -> str:
    # In its own ref directory, so that the sandbox can allow this branch and no other.
    return f"travis234/{shorten_id(task.id)}/{get_task_slug(task)}"


def has_conductor(store: Store, run_id: str) -> bool:
    return is_locked(get_conductor_lock_path(store, run_id))


def find_repository(store: Store, working_directory: Path) -> str:
    """Return the repository of `working_directory`. A worker's worktree maps to its origin."""
    root = find_checkout_root(working_directory.resolve()) or working_directory.resolve()
    worker = (root / ".git").is_file() and store.find_last(Worker, workspace=str(root))
    return worker.launch.repository if worker else str(root)


def resolve_target(store: Store, identifier: str | None, working_directory: Path) -> Run | Task:
    """Return the run or task with the id, unique id prefix or task name `identifier`.

    Names are searched in the repository of `working_directory`. None selects its latest run.
    """
    repository = find_repository(store, working_directory)
    if identifier is None:
        if run := store.find_last(Run, repository=repository):
            return run
        raise TravisError(
            ErrorCode.NOT_FOUND, "No work has been handed off here. See `travis234 status --all`."
        )
    runs = store.find(Run, repository=repository, newest_first=True, limit=_MAX_SEARCHED_RUNS)
    if target := _find_target(store, identifier, runs):
        return target
    raise TravisError(
        ErrorCode.NOT_FOUND,
        f"No run or task has the id or name {identifier!r}. See `travis234 status --all`.",
    )


def resolve_session_task(store: Store, session_id: str, identifier: str | None) -> Task:
    """Return the task that `identifier` selects among those that `session_id` handed off.

    None selects the session's only task.
    """
    runs = store.find(Run, coordinator_session_id=session_id, newest_first=True)
    if identifier:
        target = _find_target(store, identifier, runs)
    else:
        target = runs[0] if len(runs) == 1 else None
    if target is None or get_run(store, target).coordinator_session_id != session_id:
        raise TravisError(
            ErrorCode.NOT_FOUND, f"`id` must name one task of this session; got {identifier!r}."
        )
    return get_single_task(store, target)


def _find_target(store: Store, identifier: str, runs: Iterable[Run]) -> Run | Task | None:
    """Return the first task named `identifier` in `runs`, or else the record with that id prefix.

    A worker's id selects its task. Raise `invalid_id` if the prefix is ambiguous.
    """
    for run in runs:
        if named_task := store.find_last(Task, run_id=run.id, name=identifier):
            return named_task
    matches: list[Run | Task | Worker] = []
    for record_type in (Task, Run, Worker) if identifier else ():
        type_prefix = f"{record_type.__name__.lower()}_"
        id_prefix = type_prefix + identifier.removeprefix(type_prefix)
        matches += store.find(record_type, id_prefix=id_prefix, limit=_MAX_LISTED_MATCHES)
    if len(matches) > 1:
        ids = ", ".join(record.id for record in matches[:_MAX_LISTED_MATCHES])
        raise TravisError(ErrorCode.INVALID_ID, f"The id {identifier} is ambiguous: {ids}.")
    if not matches:
        return None
    return store.get(Task, matches[0].task_id) if isinstance(matches[0], Worker) else matches[0]


def get_run(store: Store, target: Run | Task) -> Run:
    return store.get(Run, target.id if isinstance(target, Run) else target.run_id)


def list_tasks(store: Store, target: Run | Task) -> list[Task]:
    if isinstance(target, Task):
        return [store.get(Task, target.id)]
    return store.find(Task, run_id=target.id, parent_id=None)


def sort_by_dependencies(store: Store, tasks: Sequence[Task]) -> list[Task]:
    """Return `tasks` and their dependencies, each after its own dependencies."""
    graph: dict[str, list[str]] = {}
    pending_ids = [task.id for task in reversed(tasks)]
    while pending_ids:
        if (task_id := pending_ids.pop()) not in graph:
            graph[task_id] = store.get(Task, task_id).definition.dependencies
            pending_ids += graph[task_id]
    return [store.get(Task, task_id) for task_id in TopologicalSorter(graph).static_order()]


def list_workers(store: Store, target: Run | Task) -> list[Worker]:
    if isinstance(target, Run):
        return store.find(Worker, run_id=target.id)
    attempt_ids = [attempt.id for attempt in store.find(Task, parent_id=target.id)]
    return store.find(Worker, task_id=(target.id, *attempt_ids))


def list_recent_runs(store: Store, limit: int, **filters: Any) -> list[Run]:
    """Return the last `limit` runs and any older unfinished ones, oldest first."""
    runs = store.find(Run, newest_first=True, limit=limit, **filters)
    runs += store.find(Run, conducting=True, **filters)
    return sorted({run.id: run for run in runs}.values(), key=lambda run: run.created_at)


def list_unfinished_runs(store: Store) -> list[Run]:
    run_ids = [run.id for run in store.find(Run, conducting=True)]
    run_ids += [dispatch.run_id for dispatch in store.find(Dispatch, status=OPEN_DISPATCH_STATES)]
    return [store.get(Run, run_id) for run_id in dict.fromkeys(run_ids)]


def get_single_task(
    store: Store, target: Run | Task, predicate: Callable[[Task], object] | None = None
) -> Task:
    """Return the only task of `target`, or else the only one that satisfies `predicate`."""
    tasks = list_tasks(store, target)
    candidates = [task for task in tasks if predicate and predicate(task)] or tasks
    if len(candidates) == 1:
        return candidates[0]
    names = ", ".join(f"{task.name} ({shorten_id(task.id)})" for task in candidates[:12])
    raise TravisError(
        ErrorCode.INVALID_ID, f"Name one task: {names}." if candidates else "The run has no task."
    )
