"""Reply to, retry, resume, cancel and accept tasks, and retain or release their workers."""

import time

from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.mailbox import delivery, transitions
from travis.mailbox.budget import format_limit_message, merge_budgets
from travis.mailbox.records import (
    MAX_ROUNDS,
    REOPEN_RESET_FIELDS,
    Budget,
    Dispatch,
    GateFindings,
    Prompt,
    Run,
    Task,
    TextPayload,
    Worker,
)
from travis.mailbox.states import (
    LIVE_WORKER_STATES,
    OPEN_DISPATCH_STATES,
    REVIEWABLE_VERDICTS,
    RUNNING_WORKER_STATES,
)
from travis.mailbox.store import Store
from travis.redact import register_project_secrets
from travis.text import replace_surrogates
from travis.workers.config import MAX_WORKERS
from travis.workers.lifecycle import launcher, liveness
from travis.workers.operations import recovery
from travis.workers.paths import shorten_id
from travis.workers.runners.registry import validate_task_launches
from travis.workers.tasks import activity_log, budgets, prompts, pull_requests, queries, verdicts
from travis.workers.tasks.spec import MAX_PROMPT_LENGTH
from travis.workers.tasks.views import get_effective_task
lazy from travis.workers.operations.switch_agent import ResumeOptions, apply_resume_options
lazy from travis.workers.tasks import waits

_LIMIT_OPTIONS = {
    "usd": "--budget USD",
    "tokens": "--token-limit N",
    "seconds": "--time-limit TIME",
}


def reply_to_task(store: Store, task_id: str, text: str, is_from_user: bool = True) -> str:
    """Send `text` to the task. Return the effect: "answered", "steered" or "sent back"."""
    has_valid_length = text.strip() and len(text) <= MAX_PROMPT_LENGTH
    require(
        has_valid_length,
        ErrorCode.INVALID_REQUEST,
        f"The message must have 1 to {MAX_PROMPT_LENGTH:,} characters, and not be blank.",
    )
    text, task = replace_surrogates(text), store.get(Task, task_id)
    register_project_secrets(store.get(Run, task.run_id).repository or "/")
    require(
        is_from_user or not pull_requests.find_active_pull_request(store, task),
        ErrorCode.NEEDS_PERSON,
        f"Accepted work of {task.name} is pushed to a pull request, so only the user can reply, "
        f"with `travis234 reply {shorten_id(task.id)}`.",
    )
    if task.verdict and not queries.has_conductor(store, task.run_id):
        # Otherwise a missing provider key would replace the verdict with a failure.
        validate_task_launches(_get_executing_tasks(store, task))
    with store.write_transaction():
        task = store.get(Task, task_id)
        members = _get_executing_tasks(store, task)
        latest_dispatches = (store.find_last(Dispatch, task_id=member.id) for member in members)
        open_dispatches = [
            dispatch
            for dispatch in latest_dispatches
            if dispatch and dispatch.status in OPEN_DISPATCH_STATES
        ]
        if questions := [
            question
            for dispatch in open_dispatches
            if (question := transitions.find_open_question(store, dispatch))
        ]:
            is_allowed = is_from_user or questions[0].kind == "question"
            require(
                is_allowed,
                ErrorCode.NEEDS_PERSON,
                f"Only the user can approve, with `travis234 reply {shorten_id(task.id)} CHOICE`.",
            )
            transitions.answer_question(store, questions[0].id, Prompt(prompt=text))
            action = "answered"
        else:
            action = (
                "steered"
                if open_dispatches or not (task.verdict or task.prompt_count)
                else "sent back"
            )
            for member in members:
                _deliver_prompt(store, member, Prompt(prompt=text), is_from_user)
    wake_conductor(store, task.run_id)
    return action


def send_back_task(store: Store, task: Task, text: str) -> None:
    """Queue `text` for the worker of the finished `task`, with a renewed prompt limit."""
    with store.write_transaction():
        effective_task = get_effective_task(store, task)
        _deliver_prompt(store, effective_task, Prompt(prompt=text), is_from_user=True)


def answer_question(store: Store, question_id: str, text: str) -> None:
    """Send the user's `text` as the answer to the question or approval request `question_id`."""
    transitions.answer_question(store, question_id, Prompt(prompt=replace_surrogates(text)))


def _get_executing_tasks(store: Store, task: Task) -> list[Task]:
    """Return the tasks that do the work of `task`: itself, its attempts, or the winning one."""
    attempts = store.find(Task, parent_id=task.id)
    undecided_attempts = [
        attempt for attempt in attempts if attempt.verdict == task.verdict in (None, "cancelled")
    ]
    return undecided_attempts or [get_effective_task(store, task)]


def _deliver_prompt(store: Store, task: Task, prompt: Prompt, is_from_user: bool) -> None:
    last_dispatch = store.find_last(Dispatch, task_id=task.id)
    if last_dispatch and last_dispatch.status in OPEN_DISPATCH_STATES:
        transitions.steer_dispatch(store, last_dispatch.id, prompt.prompt)
        return
    if task.launch is None:
        has_live_worker = (
            last_dispatch
            and store.get(Worker, last_dispatch.worker_id).status in LIVE_WORKER_STATES
        )
        require(
            has_live_worker,
            ErrorCode.WORKER_NOT_IDLE,
            f"{task.name} has no live worker. Use `worker-resume` first.",
        )
    if is_from_user:  # a prompt from the user renews the prompt limit
        prompt_limit = min(MAX_ROUNDS, task.prompt_count + task.definition.max_rounds)
        store.update(task, prompt_limit=prompt_limit)
    if task.parent_id and store.get(Task, task.parent_id).verdict not in (None, "cancelled"):
        verdicts.cancel_other_attempts(store, task)
    if task.wait:  # it failed at `--max-wait`, which now starts again
        waits.probe_now(store, task.wait, time.time())
    for task_id in filter(None, (task.id, task.parent_id)):
        if (record := store.get(Task, task_id)).status != "pending":
            transitions.apply_event(store, record, "reopen", **REOPEN_RESET_FIELDS)
    if last_dispatch:
        packet = transitions.find_packet(store, last_dispatch.id)
        store.update(store.get(Worker, last_dispatch.worker_id), restarts=0)
        transitions.queue_dispatch(
            store, task.id, last_dispatch.worker_id, prompt, packet.id if packet else None
        )
    elif prompt.prompt:  # the worker receives it when it starts
        store.add(
            delivery.build_message(
                task, None, "coordinator", "steer", TextPayload(text=prompt.prompt)
            )
        )
    _request_conductor(store, task)


def _request_conductor(store: Store, task: Task) -> None:
    if task.launch or task.definition.checks:
        store.update(store.get(Run, task.run_id), conducting=True, status="active")


def wake_conductor(store: Store, run_id: str) -> None:
    recovery.restart_conductor(store, store.get(Run, run_id))


def set_limits(store: Store, target: Run | Task, budget: Budget) -> None:
    """Replace the limits that `budget` sets. Raise if an agent cannot enforce one of them."""
    if isinstance(target, Run):
        validate_task_launches(store.find(Task, run_id=target.id), budget)
        records: list[Run] | list[Task] = [store.get(Run, target.id)]
    else:
        records = [store.get(Task, target.id), *store.find(Task, parent_id=target.id)]
        validate_task_launches(records, budget)
    with store.write_transaction():
        for record in records:
            store.update(record, budget=merge_budgets(budget, record.budget))


def retry_task(store: Store, task_id: str) -> None:
    """Retry a task that ended without being accepted, in the same session."""
    validate_task_launches(_get_executing_tasks(store, store.get(Task, task_id)))
    with store.write_transaction():
        task, verdict = store.get(Task, task_id), verdicts.get_latest_verdict(store, task_id)
        if not (verdict and task.verdict) or task.is_accepted:
            raise TravisError(ErrorCode.TASK_NOT_ACTIVE, f"{task.name} needs no retry.")
        for member in _get_executing_tasks(store, task):
            accounts = budgets.get_accounts(store, member.id)
            if limit := budgets.find_blocking_limit(accounts, verdict.findings):
                short_id = shorten_id(task.run_id if limit.scope == "run" else task.id)
                raise TravisError(
                    ErrorCode.LIMIT_REACHED,
                    f"{format_limit_message(limit)} Resume with a higher limit: "
                    f"`travis234 resume {short_id} {_LIMIT_OPTIONS[limit.unit]}`.",
                )
            prompt = (
                prompts.build_retry_prompt(verdict.findings)
                if member.prompt_count
                else Prompt(prompt="")
            )
            _deliver_prompt(store, member, prompt, is_from_user=True)
    wake_conductor(store, task.run_id)


def resume_run(store: Store, run_id: str) -> None:
    """Restart the conductor and workers of `run_id` that are no longer running."""
    liveness.reconcile_workers(store)
    validate_task_launches(recovery.list_runnable_tasks(store, run_id))
    if store.get(Run, run_id).jobs is None:
        for dispatch in store.find(Dispatch, run_id=run_id, status=OPEN_DISPATCH_STATES):
            resume_worker(store, dispatch.worker_id, MAX_WORKERS)
    wake_conductor(store, run_id)


def resume_and_retry(
    store: Store, target: Run | Task, budget: Budget, options: ResumeOptions | None = None
) -> None:
    """Apply the limits of `budget` to `target`, resume its run, and retry its unaccepted tasks.

    A task that needs review or was discarded is retried only if it is `target` itself. A task
    that waits for its provider tries again at once.
    """
    selected_tasks = [
        task for task in queries.list_tasks(store, target) if _is_resumed_with(target, task)
    ]
    members = [*_get_executing_tasks(store, task) for task in selected_tasks]
    if options and options != ResumeOptions():
        require(members, ErrorCode.TASK_NOT_ACTIVE, "No task is left to change: all have ended.")
        apply_resume_options(store, members, options, budget)
    for member in members:
        if not member.verdict and (wait := store.get(Task, member.id).wait):
            waits.probe_now(store, wait, time.time())
    if budget != Budget():
        set_limits(store, target, budget)
    resume_run(store, queries.get_run(store, target).id)
    for task in queries.list_tasks(store, target):
        if task.verdict and _is_resumed_with(target, task):
            retry_task(store, task.id)


def _is_resumed_with(target: Run | Task, task: Task) -> bool:
    is_user_decision = task.verdict in REVIEWABLE_VERDICTS or task.discarded_at is not None
    return not task.is_accepted and (isinstance(target, Task) or not is_user_decision)


def resume_worker(store: Store, worker_id: str, worker_limit: int) -> Worker:
    def reopen_dispatch() -> None:
        if dispatch := store.find_last(Dispatch, worker_id=worker_id, status=OPEN_DISPATCH_STATES):
            if dispatch.status == "outcome_unknown":
                transitions.apply_event(store, dispatch, "retry")
            _request_conductor(store, store.get(Task, dispatch.task_id))

    worker = launcher.restart_worker(store, worker_id, worker_limit, reopen_dispatch)
    wake_conductor(store, worker.run_id)
    return worker


def cancel_tasks(store: Store, task_ids: list[str]) -> list[Task]:
    """Cancel the unfinished or watched tasks among `task_ids`, and return them.

    Worktrees are kept, and pull requests stay open.
    """
    with store.write_transaction():
        unwatched_tasks = [
            task
            for task in (store.get(Task, task_id) for task_id in task_ids)
            if pull_requests.stop_watch(store, task) and task.verdict
        ]
        unfinished_tasks = (
            task for task_id in task_ids if (task := store.get(Task, task_id)).verdict is None
        )
        tasks = [
            task
            for task in unfinished_tasks
            if task.launch or task.status not in ("succeeded", "failed")
        ]
        findings = GateFindings(status="cancelled", reason="It was cancelled.")
        for task in tasks:
            for member in (*store.find(Task, parent_id=task.id), task):
                verdicts.finalize_task(store, member.id, findings)
        workers = [*queries.list_workers(store, task) for task in tasks if task.launch]
        for worker in workers:
            transitions.stop_worker(store, worker.id)
    for worker in workers:
        liveness.wait_for_exit(store, worker.id)
    return [*tasks, *unwatched_tasks]


def accept_task(store: Store, task_id: str) -> Task:
    with store.write_transaction():
        task = verdicts.approve_task(store, task_id)
        _request_conductor(store, task)  # to start the tasks that depend on it
        activity_log.append_entry(store, task_id, "status", "Accepted by the user.")
    wake_conductor(store, task.run_id)
    return task


def start_dependent_tasks(store: Store, task_id: str) -> None:
    """Wake the conductor if `task_id` is accepted, and a task or a pull request waits for it."""
    task = store.get(Task, task_id)
    waiting_tasks = store.find(Task, run_id=task.run_id, status="pending", verdict=None)
    has_dependents = any(task_id in t.definition.dependencies for t in waiting_tasks)
    if task.is_accepted and (has_dependents or pull_requests.find_active_pull_request(store, task)):
        _request_conductor(store, task)
        wake_conductor(store, task.run_id)


def retain_worker(store: Store, worker_id: str) -> bool:
    """Keep a worker running after its verdict. Return False if it is already retained."""
    with store.write_transaction():
        worker = store.get(Worker, worker_id)
        if worker.retained and worker.status == "retained":
            return False
        require(
            worker.status in RUNNING_WORKER_STATES,
            ErrorCode.WORKER_NOT_RETAINABLE,
            f"The worker is {worker.status}.",
        )
        transitions.apply_event(store, worker, "retain", retained=True)
        return True


def restart_and_retain_worker(store: Store, worker_id: str, worker_limit: int) -> None:
    """Retain a worker, restarting it if the conductor has already released it."""
    launcher.restart_worker(
        store,
        worker_id,
        worker_limit,
        lambda: store.update(store.get(Worker, worker_id), retained=True),
    )
    retain_worker(store, worker_id)


def release_worker(store: Store, worker_id: str) -> bool:
    """Stop an idle worker. Return False if it was already stopped."""
    with store.write_transaction():
        worker = store.get(Worker, worker_id)
        has_open_dispatch = worker.status in LIVE_WORKER_STATES and store.find_last(
            Dispatch, worker_id=worker_id, status=OPEN_DISPATCH_STATES
        )
        require(
            not (has_open_dispatch or worker.in_turn),
            ErrorCode.WORKER_NOT_IDLE,
            "The worker's turn is not over. Wait, or cancel it.",
        )
        transitions.stop_worker(store, worker_id)
    liveness.wait_for_exit(store, worker_id)
    return worker.status != "stopped"
