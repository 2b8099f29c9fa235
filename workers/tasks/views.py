"""Build `TaskView` and `RunView`: the flat status values that `--json` prints."""

import os
from collections.abc import Sequence
from datetime import UTC, datetime

import msgspec

from travis.mailbox import transitions
from travis.mailbox.records import (
    BaseFailure,
    BrokenTest,
    BudgetUsage,
    CheckResult,
    Contribution,
    Dispatch,
    GateFindings,
    Hunk,
    Message,
    MutationResult,
    ReviewNote,
    Run,
    Task,
    TaskWait,
    TextPayload,
    Verdict,
    Worker,
    WorkerClaims,
    format_timestamp,
)
from travis.mailbox.states import OPEN_DISPATCH_STATES, RUNNING_WORKER_STATES
from travis.mailbox.store import Store
from travis.workers.config import UNPROTECTED_RESOURCES
from travis.workers.tasks import baseline_failures, budgets, queries
from travis.workers.tasks.pull_requests import PullRequestView, build_pull_request_view
lazy from travis.workers.tasks.commit_messages import derive_title
lazy from travis.workers.tasks.wait_text import describe_wait

ACTIVE_VIEW_STATES = ("starting", "working", "checking")
WAITING_VIEW_STATES = ("queued", "blocked")
_LOW_DISK_BYTES = 8 * 2**20


class WaitView(msgspec.Struct, kw_only=True, rename="camel"):
    reason: str  # rate_limit, usage_limit or outage
    model: str
    message: str  # the provider's last error
    since: str
    retry_at: str


class TaskView(msgspec.Struct, kw_only=True, rename="camel"):
    run_id: str
    task_id: str
    name: str
    objective: str
    # The verdict once there is one. Before: queued, blocked, starting, working, waiting,
    # question, checking or lost. A task with no conductor and no checks ends as `reported`.
    state: str
    verdict: str | None
    accepted: bool
    landed: bool
    is_accepted_by_user: bool = False
    discarded: bool = False
    commits: bool = True  # False if its changes stay uncommitted
    after: list[str]
    prompt_count: int
    prompt_limit: int
    usage: BudgetUsage
    created_at: str
    reason: str | None = None
    summary: str | None = None  # written by the worker, and not verified
    # The commit message for its whole change. Both are set once it has reported.
    title: str | None = None
    body: str | None = None
    evidence: list[str] = []
    inferred: bool = False
    question: TextPayload | None = None
    wait: WaitView | None = None
    contributions: list[Contribution] = []  # empty unless it changed its agent or model
    worker_id: str | None = None
    worker_status: str | None = None
    pid: int | None = None
    machine: str | None = None  # the cluster machine on which its worker runs, or last ran
    check_machine: str | None = None  # the cluster machine that ran its checks
    agent: str | None = None
    model: str | None = None
    session_id: str | None = None
    sandbox: str | None = None
    unprotected: list[str] = []  # what its worker could reach because it had no sandbox
    repository: str | None = None
    branch: str | None = None
    worktree: str | None = None
    base: str | None = None
    commit: str | None = None
    diffstat: str = ""
    files: list[str] = []
    checks: list[CheckResult] = []
    proof: list[str] = []  # `GateFindings.evidence`; `evidence` above is the worker's own text
    base_failures: list[BaseFailure] = []  # also set while the worker works
    decisive_hunks: list[Hunk] = []
    broken_tests: list[BrokenTest] = []
    flaky_checks: list[str] = []
    mutation: MutationResult | None = None
    hidden_checks: list[CheckResult] = []
    review_notes: list[ReviewNote] | None = None  # None if no review was completed
    claims: WorkerClaims | None = None  # written by the worker, and not verified
    issue: str | None = None  # its URL
    pull_request: PullRequestView | None = None
    attempts: list[TaskView] = []

    @property
    def is_watched(self) -> bool:
        """Whether its pull request is open, or is being opened."""
        state = self.pull_request and self.pull_request.state
        return state == "open" or (state == "pending" and self.accepted)

    @property
    def is_delivered(self) -> bool:
        """Whether it is accepted, and its change is in its pull request if one was requested."""
        pull_request, has_change = self.pull_request, self.commit != self.base
        return self.accepted and not (
            pull_request and has_change and not pull_request.is_up_to_date
        )

    @property
    def needs_user_action(self) -> bool:
        is_unresolved = self.verdict not in (None, "cancelled") and not (
            self.accepted or self.discarded or self.landed
        )
        if self.pull_request and self.pull_request.problem and not (self.landed or self.discarded):
            return True
        return is_unresolved if self.verdict else self.state in ("question", "lost", "failed")


class RunView(msgspec.Struct, kw_only=True, rename="camel"):
    run_id: str
    objective: str
    repository: str | None
    active: bool
    created_at: str
    usage: BudgetUsage
    tasks: list[TaskView]

    def get_task(self, task_id: str) -> TaskView:
        return next(
            view
            for task in self.tasks
            for view in (task, *task.attempts)
            if view.task_id == task_id
        )


def get_effective_task(store: Store, task: Task) -> Task:
    """Return the attempt that won the race of `task`, or `task` itself if there is none."""
    verdict = store.find_last(Verdict, task_id=task.id) if not task.prompt_count else None
    if verdict and verdict.dispatch_id:
        return store.get(Task, store.get(Dispatch, verdict.dispatch_id).task_id)
    return task


def build_run_view(store: Store, run: Run) -> RunView:
    with store.read_transaction():
        tasks = store.find(Task, run_id=run.id)
        blocked_ids = find_blocked_task_ids(tasks)
        views = [
            build_task_view(store, task, task.id in blocked_ids)
            for task in tasks
            if task.parent_id is None
        ]
    return RunView(
        run_id=run.id,
        objective=run.objective,
        repository=run.repository,
        active=run.is_working
        or any(view.state in ("working", "waiting", "question") for view in views),
        created_at=run.created_at,
        usage=budgets.sum_usage(tasks),
        tasks=views,
    )


def list_open_questions(store: Store, run_id: str) -> list[Message]:
    questions = (
        transitions.find_open_question(store, dispatch)
        for dispatch in store.find(Dispatch, run_id=run_id, status=OPEN_DISPATCH_STATES)
    )
    return [question for question in questions if question]


def is_finished(store: Store, target: Run | Task) -> bool:
    """Return whether `target` will make no more progress without a command from the user."""
    with store.read_transaction():
        run = store.get(Run, target.run_id if isinstance(target, Task) else target.id)
        if not run.is_working:
            return not store.find_last(
                Worker, status=RUNNING_WORKER_STATES, run_id=run.id, in_turn=True
            )
        # A run's only task finishes with the run, so that its worker has exited by then.
        has_multiple_tasks = len(store.find(Task, run_id=run.id, parent_id=None, limit=2)) > 1
        return (
            has_multiple_tasks
            and isinstance(target, Task)
            and bool(store.get(Task, target.id).verdict)
        )


def find_blocked_task_ids(tasks: Sequence[Task]) -> set[str]:
    """Return the ids of tasks that depend, transitively, on one that ended unaccepted."""
    frontier_ids = {task.id for task in tasks if task.verdict and not task.is_accepted}
    waiting_tasks = [
        task for task in tasks if task.status == "pending" and task.definition.dependencies
    ]
    blocked_ids: set[str] = set()
    while (
        frontier_ids := {
            task.id
            for task in waiting_tasks
            if frontier_ids.intersection(task.definition.dependencies)
        }
        - blocked_ids
    ):
        blocked_ids |= frontier_ids
    return blocked_ids


def build_task_view(store: Store, task: Task, is_blocked: bool = False) -> TaskView:
    attempts = store.find(Task, parent_id=task.id) if not task.prompt_count else []
    effective_task = get_effective_task(store, task) if attempts else task
    dispatch = store.find_last(Dispatch, task_id=effective_task.id)
    worker = (
        store.get(Worker, dispatch.worker_id)
        if dispatch
        else store.find_last(Worker, task_id=task.id)
    )
    view = TaskView(
        run_id=task.run_id,
        task_id=task.id,
        name=task.name,
        objective=task.definition.objective,
        state=task.verdict
        or (
            "blocked"
            if is_blocked
            else _get_progress_state(store, effective_task, dispatch, worker)
        ),
        verdict=task.verdict,
        accepted=task.is_accepted,
        landed=task.landed_at is not None,
        is_accepted_by_user=task.is_accepted and task.approved_at is not None,
        discarded=task.discarded_at is not None,
        commits=task.definition.commit_policy == "commit",
        after=task.definition.dependencies,
        contributions=task.contributions,
        prompt_count=effective_task.prompt_count,
        prompt_limit=effective_task.prompt_limit,
        usage=budgets.sum_usage([task, *attempts]),
        created_at=task.created_at,
        base=effective_task.start or effective_task.base,
        attempts=[build_task_view(store, attempt, is_blocked) for attempt in attempts],
    )
    if worker:
        _add_worker_fields(view, worker)
        if not task.verdict:
            view.base_failures = baseline_failures.load_failures(
                store, worker.id, effective_task.id
            )
    if task.wait and not task.verdict:
        _add_wait_fields(view, task.wait)
    if dispatch:
        _add_message_fields(store, view, dispatch)
    if task.verdict and (verdict := store.find_last(Verdict, task_id=task.id)):
        _add_findings(view, verdict.findings)
    elif unfinished_attempts := [attempt for attempt in view.attempts if not attempt.verdict]:
        leading_attempt = max(
            unfinished_attempts,
            key=lambda attempt: (bool(attempt.question), bool(attempt.worker_id), not attempt.wait),
        )
        view.state, view.question = leading_attempt.state, leading_attempt.question
        view.wait, view.reason = leading_attempt.wait, leading_attempt.reason
    view.issue = task.definition.issue
    if task.pull_request_id:
        accepted_commit = view.commit if view.accepted else None
        view.pull_request = build_pull_request_view(store, task.pull_request_id, accepted_commit)
    return view


def build_wait_view(wait: TaskWait) -> WaitView:
    return WaitView(
        reason=wait.kind,
        model=wait.model,
        message=wait.message,
        since=format_timestamp(datetime.fromtimestamp(wait.since, UTC)),
        retry_at=format_timestamp(datetime.fromtimestamp(wait.retry_at, UTC)),
    )


def _add_wait_fields(view: TaskView, wait: TaskWait) -> None:
    view.wait = build_wait_view(wait)
    if view.state != "lost":  # otherwise no process would end the wait
        view.state, view.reason = "waiting", describe_wait(wait)


def _add_findings(view: TaskView, findings: GateFindings) -> None:
    view.reason, view.commit, view.diffstat = findings.reason, findings.commit, findings.diffstat
    view.files, view.checks = findings.files, findings.checks
    view.check_machine = findings.machine
    view.proof, view.mutation = findings.evidence or [], findings.mutation
    view.base_failures = findings.base_failures or []
    view.decisive_hunks = findings.decisive_hunks or []
    view.broken_tests = findings.broken_tests or []
    view.flaky_checks = findings.flaky_checks or []
    view.hidden_checks = findings.hidden_checks or []
    view.review_notes, view.contributions = findings.review_notes, findings.contributions or []
    view.claims = None if findings.claims == WorkerClaims() else findings.claims


def _get_progress_state(
    store: Store, task: Task, dispatch: Dispatch | None, worker: Worker | None
) -> str:
    if dispatch is None or worker is None:
        return "queued"
    if dispatch.status in OPEN_DISPATCH_STATES:
        if worker.status in RUNNING_WORKER_STATES:
            return "working"
        will_restart = task.launch and queries.has_conductor(store, task.run_id)
        return "starting" if worker.status == "starting" or will_restart else "lost"
    if dispatch.status != "abandoned" and (task.launch or task.definition.checks):
        return "checking"
    return "reported" if dispatch.status == "succeeded" else dispatch.status


def _add_worker_fields(view: TaskView, worker: Worker) -> None:
    view.worker_id, view.worker_status, view.pid = worker.id, worker.status, worker.pid
    view.agent, view.model, view.session_id = worker.launch.agent, worker.model, worker.session_id
    view.sandbox, view.repository = worker.sandbox, worker.launch.repository
    if worker.host and not worker.sandbox:  # both are set when it is ready
        view.unprotected = list(UNPROTECTED_RESOURCES)
    if worker.placement and (worker.slot or worker.host):  # else its machine was passed over
        view.machine = worker.placement.machine
        view.branch = None if view.landed or view.discarded else worker.launch.branch
    is_starting_here = worker.status == "starting" and not worker.launch.scheduler
    if os.path.isdir(worker.workspace) or is_starting_here:
        view.branch, view.worktree = worker.launch.branch, worker.workspace


def _add_message_fields(store: Store, view: TaskView, dispatch: Dispatch) -> None:
    if question := transitions.find_open_question(store, dispatch):
        view.state, view.question = "question", msgspec.convert(question.payload, TextPayload)
    elif packet := transitions.find_packet(store, dispatch.id):
        view.summary, view.inferred = packet.payload["summary"], packet.inferred
        view.evidence, view.commit = packet.payload["evidence"], packet.commit
        view.title = packet.payload.get("title") or derive_title(view.objective)
        view.body = packet.payload.get("body", view.summary)


def get_disk_warning(store: Store) -> str | None:
    """Return a warning if the disk is full. It is not stored, because that write could fail."""
    filesystem_stats = os.statvfs(store.directory)
    if filesystem_stats.f_bavail * filesystem_stats.f_frsize >= _LOW_DISK_BYTES:
        return None
    return f"The disk that holds {store.directory} is full. Work continues when you free space."
