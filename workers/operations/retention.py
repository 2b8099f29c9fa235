"""Delete the records and files of old runs that hold no unlanded work. See docs/retention.md."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path

from travis.files import is_locked, remove_tree
from travis.git import try_run_git
from travis.mailbox.records import Run, Task, Worker, format_timestamp
from travis.mailbox.store import Store
from travis.paths import get_agent_directory
from travis.settings import load_project
from travis.workers.config import get_orchestration_settings
from travis.workers.git import commits, history
from travis.workers.tasks.activity_log import get_activity_path
lazy from travis.mailbox.branch_index import remove_branches
lazy from travis.workers.lifecycle.launcher import acquire_allocation_lock

# In these, the name of each entry starts with the id of a run, task or worker.
_RECORD_DIRECTORY_NAMES = ("conductors", "scratch", "workers")


def delete_expired_runs(
    store: Store, max_age_days: int | None = None, repository: str | None = None
) -> list[str]:
    """Delete the runs that ended over `max_age_days` ago and have no unlanded work or worktree.

    `max_age_days` defaults to the user's setting. Return the ids of the deleted runs.
    """
    if max_age_days is None:
        # It applies to every repository, so no project's setting counts.
        settings = get_orchestration_settings(load_project(get_agent_directory(), False))
        max_age_days = settings.retention_days
    cutoff = datetime.now(UTC) - timedelta(days=max_age_days)
    list_branch_tips = cache(history.list_branch_tips)

    def has_workspace(worker: Worker) -> bool:
        launch = worker.launch
        return bool(launch.branch) and bool(
            os.path.lexists(worker.workspace)
            or list_branch_tips(launch.repository).get_tip(launch.branch)
        )

    runs, workers = [], []
    for run_id in store.find_closed_run_ids(format_timestamp(cutoff), repository):
        run_workers = store.find(Worker, run_id=run_id)
        if not any(map(has_workspace, run_workers)):
            runs.append(store.get(Run, run_id))
            workers += run_workers
    if not runs:
        return []
    # The records go last, so that the next call finishes an interrupted one.
    tasks = [*store.find(Task, run_id=run.id) for run in runs]
    _remove_files(store, [*runs, *tasks, *workers], cutoff)
    _remove_private_refs(runs, tasks, workers)
    with acquire_allocation_lock(store):
        remove_branches(store.directory, {(w.launch.repository, w.launch.branch) for w in workers})
    return store.delete_closed_runs([run.id for run in runs], format_timestamp(cutoff))


def _remove_files(store: Store, records: Sequence[Run | Task | Worker], cutoff: datetime) -> None:
    ids = {record.id for record in records}
    for name in _RECORD_DIRECTORY_NAMES:
        for path in (store.directory / name).glob("*"):
            if path.name.partition(".")[0] in ids:
                remove_tree(path)
    for record in records:
        if isinstance(record, Task):
            get_activity_path(store, record.id).unlink(missing_ok=True)
        elif isinstance(record, Worker) and record.session_path:
            _remove_unused_session(Path(record.session_path), cutoff)


def _remove_unused_session(path: Path, cutoff: datetime) -> None:
    """Remove a worker's session log, unless the user has continued it since `cutoff`."""
    with suppress(OSError):
        lock_path = path.with_name(f"{path.name}.lock")
        if path.stat().st_mtime < cutoff.timestamp() and not is_locked(lock_path):
            path.unlink()
            lock_path.unlink(missing_ok=True)
            path.parent.rmdir()  # each worktree has its own directory


def _remove_private_refs(
    runs: Sequence[Run], tasks: Sequence[Task], workers: Sequence[Worker]
) -> None:
    """Remove the refs that kept these records' commits. A worker's saved stashes stay."""
    names_by_run = {run.id: [f"{run.id}-base"] for run in runs}
    for task in tasks:
        names_by_run[task.run_id] += [task.id, f"{task.id}-start"]
    for worker in workers:
        names_by_run[worker.run_id].append(f"{worker.id}-tip")
    refs_by_root = defaultdict[str, set[str]](set)
    for run in runs:
        if run.repository and Path(run.repository, ".git").exists():
            refs_by_root[run.repository].update(
                commits.PRIVATE_REF_PREFIX + name for name in names_by_run[run.id]
            )
    for root, refs in refs_by_root.items():
        list_args = ("for-each-ref", "--format=%(refname)", commits.PRIVATE_REF_PREFIX)
        existing_refs = refs.intersection((try_run_git(root, *list_args) or "").split("\n"))
        stdin = "".join(f"delete {ref}\n" for ref in existing_refs).encode()
        try_run_git(root, "update-ref", "--stdin", stdin=stdin)
