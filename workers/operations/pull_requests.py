"""Request pull requests for a run's tasks. The conductor does the rest."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.mailbox.pull_requests import PullRequest
from travis.mailbox.records import Record, Run, Task
from travis.mailbox.store import Store
from travis.workers.config import load_run_settings
from travis.workers.forge import preflight
from travis.workers.git.signatures import sign_commits
from travis.workers.git.worktrees import get_branch_tip
from travis.workers.lifecycle.conductor_launcher import ensure_conductor
from travis.workers.operations.polling import wait_until
from travis.workers.paths import shorten_id
from travis.workers.runners.registry import validate_task_launches
from travis.workers.tasks import queries
from travis.workers.tasks.pull_requests import is_publishing
from travis.workers.tasks.views import TaskView, build_task_view


def add_pull_requests(
    run: Run, tasks: Sequence[Task], base_revision: str, round_limit: int
) -> list[Record]:
    """Return the `tasks` of the new `run`, then a pull request for each task that commits."""
    eligible_tasks = list(filter(preflight.can_have_pull_request, tasks))
    require(
        eligible_tasks,
        ErrorCode.INVALID_REQUEST,
        "--pr needs a task that commits changes. It cannot be combined with --no-commit.",
    )
    target = preflight.prepare_target(Path(str(run.repository)), base_revision, eligible_tasks)
    records = {
        task.id: preflight.build_pull_request(task, target, round_limit) for task in eligible_tasks
    }
    linked_tasks = [
        replace(task, pull_request_id=records[task.id].id) if task.id in records else task
        for task in tasks
    ]
    return [*linked_tasks, *records.values()]


def open_pull_requests(store: Store, target: Run | Task, base_branch: str | None) -> list[TaskView]:
    """Publish and watch the accepted tasks of `target`. Return them after the first attempt.

    For a task that already has a pull request, this restarts the watch with a new set of rounds.
    """
    run = queries.get_run(store, target)
    root, settings = Path(str(run.repository)), load_run_settings(store, run)
    tasks = _select_tasks(store, target)
    validate_task_launches(tasks)  # the conductor needs the provider keys for the watch's rounds
    new_tasks = [task for task in tasks if not task.pull_request_id]
    pull_request_target = (
        preflight.prepare_target(root, base_branch or "HEAD", new_tasks, base_branch is not None)
        if new_tasks
        else None
    )
    for task in tasks:  # here, because a key's passphrase may need this terminal
        sign_commits(root, str(build_task_view(store, task).commit))
    record_ids = []
    with store.write_transaction():
        for task in tasks:
            if record_id := store.get(Task, task.id).pull_request_id:
                _restart_watch(store, record_id, settings.pull_request_rounds)
            else:
                assert pull_request_target
                round_limit = settings.pull_request_rounds
                record = preflight.build_pull_request(task, pull_request_target, round_limit)
                record_id = store.add(record).id
            store.update(task, pull_request_id=record_id)
            record_ids.append(record_id)
        run = store.update(run, conducting=True, status="active")
    ensure_conductor(store, run)

    def is_attempted() -> bool:
        return not any(is_publishing(store, store.get(PullRequest, id)) for id in record_ids)

    wait_until(store, run.id, float("inf"), is_attempted)
    return [build_task_view(store, store.get(Task, task.id)) for task in tasks]


def _select_tasks(store: Store, target: Run | Task) -> list[Task]:
    """Return the accepted tasks of `target` that have a commit to push. Raise if there is none."""
    short_id, tasks = shorten_id(target.id), queries.list_tasks(store, target)
    accepted_tasks = [task for task in tasks if task.is_accepted]
    require(
        accepted_tasks,
        ErrorCode.NOT_ACCEPTED,
        f"Only accepted work is pushed. See `travis234 status {short_id}`.",
    )
    selected_tasks = []
    for task in filter(preflight.can_have_pull_request, accepted_tasks):
        view = build_task_view(store, task)
        if not view.commit or view.commit == view.base:
            continue
        require(
            get_branch_tip(str(view.repository), view.branch) in (None, view.commit),
            ErrorCode.BRANCH_MOVED,
            f"{view.branch} has changed since it was checked. "
            f"Check it again with `travis234 recheck {shorten_id(task.id)}`.",
        )
        selected_tasks.append(task)
    if not selected_tasks:
        raise TravisError(
            ErrorCode.NO_WORK,
            f"{short_id} has no commit to push. A pull request needs a task from `handoff` or "
            "`run` that committed a change, and not one attempt of a race.",
        )
    return selected_tasks


def _restart_watch(store: Store, record_id: str, round_count: int) -> None:
    record = store.get(PullRequest, record_id)
    store.update(
        record,
        state="open" if record.number else "pending",
        round_limit=record.round_count + round_count,
        attempted_verdict_id=None,
        problem=None if not record.retry_time else record.problem,
        poll_interval=0,
    )
