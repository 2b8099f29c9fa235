"""`Orchestrator`: the queries and operations of orchestration, bound to one store.

Short commands such as `status` load this module, so each operation is imported on first use.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Self

from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import require
from travis.files import acquire_file_lock
from travis.mailbox.change_notifier import ChangeSubscription
from travis.mailbox.records import Budget, Message, Run, Task, Verdict, Worker
from travis.mailbox.states import LIVE_WORKER_STATES
from travis.mailbox.store import Store
from travis.workers.paths import get_conductor_lock_path, open_store
from travis.workers.tasks import queries, views
from travis.workers.tasks.activity_log import ActivityReader
from travis.workers.tasks.views import RunView, TaskView
lazy from travis.supervisor.tree import SupervisorNode
lazy from travis.traaviis.from_repo import TaskRequest
lazy from travis.workers.lifecycle import hosts, liveness, process_inspection
lazy from travis.workers.lifecycle.relocation import adopt_moved_runs
lazy from travis.workers.operations import (
    audit,
    audit_rerun,
    clean,
    control,
    diffs,
    export_eval_task,
    handoff,
    land,
    landed,
    polling,
    project_trial,
    pull_requests,
    recheck,
    recovery,
    retention,
    status_cache,
)
lazy from travis.workers.operations.switch_agent import ResumeOptions
lazy from travis.workers.tasks.spec import HandoffRequest, TaskSpec

_CONDUCTOR_EXIT_TIMEOUT_SECONDS = 30
_NO_LIMITS = Budget()


class Orchestrator:
    """Start, inspect and control runs. Methods block, and may be called from any thread.

    `store` defaults to the store in the agent directory.
    """

    def __init__(self, store: Store | None = None) -> None:
        self._store = store or open_store()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the store. Workers and conductors keep running."""
        self._store.close()

    @property
    def directory(self) -> Path:
        return self._store.directory

    @property
    def socket_directory(self) -> Path:
        return self._store.socket_directory

    # Starting runs

    def hand_off(
        self,
        request: HandoffRequest,
        options: handoff.RunOptions,
        warn: Callable[[str], object] = ignore,
    ) -> Run:
        """Validate `request`, start a run for it, and return without waiting."""
        return handoff.hand_off(self._store, request, options, warn)

    def start_run(
        self,
        task_specs: Sequence[TaskSpec],
        options: handoff.RunOptions,
        warn: Callable[[str], object] = ignore,
    ) -> Run:
        """Start a run of `task_specs`, and return without waiting."""
        return handoff.start_run(self._store, task_specs, options, warn)

    def plan_project_trial(
        self, root: Path, approve: bool | None, report_progress: Callable[[str], object] = ignore
    ) -> project_trial.ProjectTrial:
        """Return what a handoff in `root` would install and check. Its `run_checks` tries that."""
        return project_trial.plan_project_trial(self._store, root, approve, report_progress)

    # Finding records

    def resolve_target(self, identifier: str | None, working_directory: Path) -> Run | Task:
        """Return the run or task with this id, id prefix or name. None selects the latest run."""
        repository = self.find_repository(working_directory)
        target = queries.resolve_target(self._store, identifier, working_directory)
        stored_repository = queries.get_run(self._store, target).repository
        if stored_repository and not Path(stored_repository, ".git").exists():
            adopt_moved_runs(self._store, Path(repository))
            return queries.resolve_target(self._store, target.id, working_directory)
        return target

    def resolve_session_task(self, session_id: str, identifier: str | None) -> Task:
        """Return the task of the agent session `session_id` that `identifier` selects."""
        return queries.resolve_session_task(self._store, session_id, identifier)

    def find_repository(self, working_directory: Path) -> str:
        repository = queries.find_repository(self._store, working_directory)
        if not self._store.find_last(Run, repository=repository):
            adopt_moved_runs(self._store, Path(repository))
        return repository

    def get_run(self, target: Run | Task | str) -> Run:
        """Return the current record of a run, given the run, its id or one of its tasks."""
        if isinstance(target, str):
            return self._store.get(Run, target)
        return queries.get_run(self._store, target)

    def get_task(self, task_id: str) -> Task:
        return self._store.get(Task, task_id)

    def get_message(self, message_id: str) -> Message:
        return self._store.get(Message, message_id)

    def get_single_task(
        self, target: Run | Task, predicate: Callable[[Task], object] | None = None
    ) -> Task:
        """Return the only task of `target`, or else the only one that satisfies `predicate`."""
        return queries.get_single_task(self._store, target, predicate)

    def list_runs(self, repository: str | None = None) -> list[Run]:
        """Return every run of `repository`, or of all repositories, oldest first."""
        if repository is None:
            return self._store.find(Run)
        return self._store.find(Run, repository=repository)

    def list_recent_runs(self, repository: str | None = None, limit: int = 10) -> list[Run]:
        """Return the last `limit` runs and any older unfinished ones, oldest first."""
        filters = {} if repository is None else {"repository": repository}
        return queries.list_recent_runs(self._store, limit, **filters)

    def list_unfinished_runs(self) -> list[Run]:
        return queries.list_unfinished_runs(self._store)

    def list_tasks(self, target: Run | Task, include_attempts: bool = False) -> list[Task]:
        if not include_attempts:
            return queries.list_tasks(self._store, target)
        if isinstance(target, Run):
            return self._store.find(Task, run_id=target.id)
        return [self.get_task(target.id), *self._store.find(Task, parent_id=target.id)]

    def list_live_workers(self, target: Run | Task | None = None) -> list[Worker]:
        """Return the live workers of `target`, or of every run."""
        if target is None:
            return self._store.find(Worker, status=LIVE_WORKER_STATES)
        workers = queries.list_workers(self._store, target)
        return [worker for worker in workers if worker.status in LIVE_WORKER_STATES]

    def list_verdicts(self, task_ids: Iterable[str]) -> list[Verdict]:
        return self._store.find(Verdict, task_id=tuple(task_ids))

    def list_open_questions(self, target: Run | Task) -> list[Message]:
        """Return the unanswered questions and approval requests of `target` and its attempts."""
        if isinstance(target, Run):
            return views.list_open_questions(self._store, target.id)
        return [
            question
            for question in views.list_open_questions(self._store, target.run_id)
            if target.id in (question.task_id, self.get_task(question.task_id).parent_id)
        ]

    # Reading status

    def get_run_view(self, target: Run | Task) -> RunView:
        return views.build_run_view(self._store, self.get_run(target))

    def get_task_view(self, task_id: str) -> TaskView:
        return views.build_task_view(self._store, self.get_task(task_id))

    def list_session_task_views(self, session_id: str) -> list[TaskView]:
        """Return the tasks that the agent session `session_id` handed off."""
        runs = self._store.find(Run, coordinator_session_id=session_id)
        return [task for run in runs for task in views.build_run_view(self._store, run).tasks]

    def is_finished(self, target: Run | Task) -> bool:
        return views.is_finished(self._store, target)

    def is_interrupted(self, run_id: str) -> bool:
        """Return whether the run needs a conductor and has none."""
        return not queries.has_conductor(self._store, run_id) and self.get_run(run_id).conducting

    def open_activity_log(self, task_id: str, tail_bytes: int | None = None) -> ActivityReader:
        return ActivityReader(self._store, task_id, tail_bytes)

    def create_status_cache(
        self, repository: str | None, pinned_run_id: str | None = None
    ) -> status_cache.RunStatusCache:
        return status_cache.RunStatusCache(self._store, repository, pinned_run_id)

    def get_disk_warning(self) -> str | None:
        return views.get_disk_warning(self._store)

    def check_store(self) -> None:
        """Record dead workers. Raise `invalid_state` if the disk is full or the store corrupt."""
        liveness.reconcile_workers(self._store)
        problem = self.get_disk_warning() or "; ".join(self._store.check_integrity()[:3])
        require(not problem, ErrorCode.INVALID_STATE, problem)

    # Waiting

    def subscribe(self) -> ChangeSubscription:
        return self._store.subscribe()

    def reconcile_run(self, run_id: str) -> None:
        """Record dead workers, and restart the run's conductor if it has died."""
        recovery.reconcile_run(self._store, run_id)

    def wait_until[T](
        self,
        run_id: str,
        timeout_seconds: float,
        condition: Callable[[], T],
        poll_interval: float = 0.5,
    ) -> T:
        """Return the first truthy result of `condition`, or its last after `timeout_seconds`."""
        return polling.wait_until(self._store, run_id, timeout_seconds, condition, poll_interval)

    def wait_for_run(self, run_id: str, timeout_seconds: float = math.inf) -> RunView:
        """Return the run's view once it has ended or has a question, or after the timeout."""
        return polling.wait_for_run(self._store, run_id, timeout_seconds)

    def wait_for_conductor_exit(self, run_id: str) -> None:
        lock_path = get_conductor_lock_path(self._store, run_id)
        with acquire_file_lock(lock_path, timeout_seconds=_CONDUCTOR_EXIT_TIMEOUT_SECONDS):
            pass

    # Controlling tasks and workers

    def reply_to_task(self, task_id: str, text: str, is_from_user: bool = True) -> str:
        """Send `text` to the task. Return "answered", "steered" or "sent back"."""
        return control.reply_to_task(self._store, task_id, text, is_from_user)

    def answer_question(self, question_id: str, text: str) -> None:
        control.answer_question(self._store, question_id, text)

    def accept_task(self, task_id: str) -> Task:
        return control.accept_task(self._store, task_id)

    def cancel_tasks(self, task_ids: Iterable[str]) -> list[Task]:
        """Cancel the unfinished tasks among `task_ids`, and return them."""
        return control.cancel_tasks(self._store, list(task_ids))

    def resume_run(self, run_id: str) -> None:
        """Restart the run's conductor and workers if they are not running. Retry no task."""
        control.resume_run(self._store, run_id)

    def resume_and_retry(
        self, target: Run | Task, budget: Budget = _NO_LIMITS, options: ResumeOptions | None = None
    ) -> None:
        """Apply `budget` and `options`, resume the run, and retry what was not accepted."""
        control.resume_and_retry(self._store, target, budget, options)

    def acknowledge_results(self, task_ids: Iterable[str]) -> None:
        """Record that the user has seen the results of these tasks."""
        with self._store.write_transaction():
            for task_id in task_ids:
                status_cache.acknowledge_task_result(self._store, task_id)

    def retain_worker(self, worker_id: str) -> bool:
        return control.retain_worker(self._store, worker_id)

    def restart_and_retain_worker(self, worker_id: str, worker_limit: int) -> None:
        control.restart_and_retain_worker(self._store, worker_id, worker_limit)

    def release_worker(self, worker_id: str) -> bool:
        return control.release_worker(self._store, worker_id)

    def get_attach_command(self, worker_id: str) -> list[str] | None:
        """Return the argv that shows the worker's tmux pane, or None if it has no pane."""
        if not hosts.has_pane(self._store, worker_id):
            return None
        return hosts.build_attach_command(self._store, worker_id)

    def fetch_supervisor_tree(self, worker_id: str) -> list[SupervisorNode]:
        return process_inspection.fetch_supervisor_tree(self._store, worker_id)

    # Using results

    def get_diff(
        self,
        target: Run | Task,
        stat: bool = False,
        since_review: bool = False,
        warn: Callable[[str], object] = ignore,
    ) -> bytes:
        return diffs.get_diff(self._store, target, stat, since_review, warn)

    def get_task_diffs(
        self,
        target: Run | Task,
        stat: bool = False,
        since_review: bool = False,
        warn: Callable[[str], object] = ignore,
    ) -> dict[str, bytes]:
        return diffs.get_task_diffs(self._store, target, stat, since_review, warn)

    def get_combined_diff(self, run: Run, stat: bool = False) -> bytes:
        return diffs.get_combined_diff(self._store, run, stat)

    def get_diff_since_review(self, task_id: str, stat: bool = False) -> bytes | None:
        return diffs.get_diff_since_review(self._store, self.get_task(task_id), stat)

    def recheck_task(self, task_id: str, report_progress: Callable[[str], object] = ignore) -> Task:
        return recheck.recheck_task(self._store, task_id, report_progress)

    def land_tasks(
        self,
        target: Run | Task,
        report_progress: Callable[[str], object] = ignore,
        wait_for_resolver: Callable[[Run], object] | None = None,
        options: land.LandOptions | None = None,
    ) -> land.LandResult:
        options = options or land.DEFAULT_LAND_OPTIONS
        return land.land_tasks(self._store, target, report_progress, wait_for_resolver, options)

    def refresh_landed_state(self, targets: Iterable[Run | Task]) -> None:
        """Record which tasks of `targets` are in the user's history now, by any kind of merge."""
        tasks = [*self.list_tasks(target) for target in targets]
        if finished_tasks := [task for task in tasks if task.verdict or task.status == "succeeded"]:
            landed.refresh_landed_state(self._store, finished_tasks)

    def open_pull_requests(
        self, target: Run | Task, base_branch: str | None = None
    ) -> list[TaskView]:
        """Push the accepted tasks of `target`, and open and watch a pull request for each.

        Return them after the first attempt, whose result is in `TaskView.pull_request`.
        """
        return pull_requests.open_pull_requests(self._store, target, base_branch)

    def clean_worktrees(
        self, targets: Iterable[Run | Task], discard: bool = False
    ) -> list[clean.CleanupResult]:
        return clean.clean_worktrees(self._store, targets, discard)

    def clean_repository(self, repository: str) -> list[clean.CleanupResult]:
        return clean.clean_repository(self._store, repository)

    def delete_expired_runs(
        self, max_age_days: int | None = None, repository: str | None = None
    ) -> list[str]:
        return retention.delete_expired_runs(self._store, max_age_days, repository)

    def audit_run(
        self,
        target: Run | Task,
        rerun: bool = False,
        report_progress: Callable[[str], object] = ignore,
    ) -> audit.AuditReport:
        """Verify the signatures of the run of `target`. With `rerun`, repeat `target`'s checks."""
        report = audit.audit_run(self._store, self.get_run(target).id)
        # A verdict with an invalid signature could hold any command, so none is run.
        if rerun and not report.problems:
            for task in self.list_tasks(target):
                audit_rerun.rerun_checks(self._store, task, report, report_progress)
        return report

    def list_audited_records(
        self, task_ids: Iterable[str]
    ) -> tuple[list[audit.AuditedRecord], list[str]]:
        """Return (the tasks' messages and verdicts, the problems that an audit finds)."""
        return audit.list_audited_records(self._store, task_ids)

    def build_eval_request(self, task: Task) -> TaskRequest:
        return export_eval_task.build_eval_request(self._store, task)
