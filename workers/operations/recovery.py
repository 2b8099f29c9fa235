"""Bring the store in line with the processes that are alive, and restart a dead conductor."""

from contextlib import suppress

from travis.errors import TravisError
from travis.mailbox.records import Run, Task, Worker
from travis.mailbox.states import LIVE_WORKER_STATES
from travis.mailbox.store import Store
from travis.workers.lifecycle.liveness import reconcile_workers, report_stalled_workers
from travis.workers.paths import shorten_id
from travis.workers.tasks import activity_log
from travis.workers.tasks.pull_requests import find_active_pull_request
from travis.workers.tasks.queries import has_conductor
lazy from travis.workers.config import load_run_settings
lazy from travis.workers.lifecycle.conductor_launcher import ensure_conductor
lazy from travis.workers.runners.registry import validate_task_launches

_DUPLICATE_SEARCH_BYTES = 9000


def list_runnable_tasks(store: Store, run_id: str) -> list[Task]:
    """Return the tasks for which a conductor may start a worker: unfinished or watched ones."""
    return [
        task
        for task in store.find(Task, run_id=run_id)
        if not task.verdict or (task.pull_request_id and find_active_pull_request(store, task))
    ]


def restart_conductor(store: Store, run: Run) -> None:
    """Start a conductor for `run` if it needs one and this process can launch its workers.

    A conductor started without the run's provider keys would fail every task, so the cause is
    written to the activity log instead.
    """
    if not run.conducting or has_conductor(store, run.id):
        return
    tasks = list_runnable_tasks(store, run.id)
    try:
        validate_task_launches(tasks)
    except TravisError as error:
        text = (
            f"The run is interrupted, and waits for `travis234 resume {shorten_id(run.id)}`. "
            f"In this shell: {error}"
        )
        reader = activity_log.ActivityReader(store, tasks[0].id, _DUPLICATE_SEARCH_BYTES)
        if all(entry.text != text for entry in reader.read_new_entries()):
            activity_log.append_entry(store, tasks[0].id, "error", text)
        return
    ensure_conductor(store, run)


def reconcile_run(store: Store, run_id: str) -> None:
    """Record dead workers, restart the run's conductor, and report stalls if it needs none."""
    run = store.get(Run, run_id)
    with suppress(TravisError, OSError):  # on a full disk, the caller must still read the state
        reconcile_workers(store)
        restart_conductor(store, run)
        if not run.conducting and store.find_last(
            Worker, status=LIVE_WORKER_STATES, run_id=run_id, in_turn=True
        ):
            report_stalled_workers(store, run_id, load_run_settings(store, run).stall_seconds)
