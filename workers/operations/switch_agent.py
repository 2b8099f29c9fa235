"""Continue a task with another model or agent, in the same worktree: by fallback, or by hand."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import msgspec
from msgspec.structs import replace

from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.mailbox import transitions
from travis.mailbox.budget import merge_budgets
from travis.mailbox.records import Budget, LaunchConfig, Run, Task, Worker
from travis.mailbox.store import Store
from travis.settings import load_project
from travis.workers.runners.agent_choices import (
    JOB_AGENTS,
    apply_agent_choice,
    build_agent_choice,
    resolve_fallbacks,
)
from travis.workers.runners.registry import validate_launch, validate_task_launches
from travis.workers.tasks import activity_log, budgets, contributions
lazy from travis.workers.lifecycle import liveness
lazy from travis.workers.lifecycle.conductor_launcher import replace_conductor
lazy from travis.workers.operations import recovery
lazy from travis.workers.tasks import waits


class ResumeOptions(msgspec.Struct, frozen=True, kw_only=True):
    """What to change about the tasks that are resumed. None changes nothing."""

    agent: str | None = None
    model: str | None = None  # for `agent`, or else for the task's current agent
    fallback: list[str] | None = None
    max_wait_seconds: float | None = None


def _get_required_budget(store: Store, task: Task) -> Budget:
    """Return the limits that a new agent of `task` must be able to enforce."""
    # The default token limit is not required of an agent that reports no tokens.
    race_size = len(store.find(Task, parent_id=task.parent_id)) if task.parent_id else 1
    is_default = task.budget.tokens == budgets.get_default_budget(race_size).tokens
    task_budget = replace(task.budget, tokens=None) if is_default else task.budget
    return merge_budgets(task_budget, store.get(Run, task.run_id).budget)


def switch_to_fallback(store: Store, task_id: str, reason: str) -> None:
    """Give the task to its first usable fallback, and stop its worker."""
    task = store.get(Task, task_id)
    assert task.launch
    project = load_project(Path(task.launch.repository), task.launch.approve)
    for index, fallback in enumerate(task.launch.fallbacks, 1):
        launch = replace(
            apply_agent_choice(task.launch, fallback), fallbacks=task.launch.fallbacks[index:]
        )
        try:
            validate_launch(launch, project, _get_required_budget(store, task), ignore)
        except TravisError as error:
            text = f"The fallback {_format_launch(launch)} cannot be used. {error}"
            activity_log.append_entry(store, task_id, "error", text)
        else:
            switch_launch(store, task_id, launch, reason)
            return
    switch_launch(store, task_id, replace(task.launch, fallbacks=[]), reason)
    for worker in store.find(Worker, task_id=task_id):
        transitions.stop_worker(store, worker.id)


def switch_launch(store: Store, task_id: str, launch: LaunchConfig, reason: str) -> None:
    """Store `launch` for the task and its worker. Stop a worker that waits or is replaced."""
    with store.write_transaction():
        task, worker = store.get(Task, task_id), store.find_last(Worker, task_id=task_id)
        is_switch = _is_switch(task, launch)
        store.update(task, launch=launch)
        if worker is None:
            return
        worker_launch = replace(
            worker.launch,
            agent=launch.agent,
            choice=launch.choice,
            fallbacks=launch.fallbacks,
            max_wait_seconds=launch.max_wait_seconds,
        )
        store.update(worker, launch=worker_launch)
        if is_switch or task.wait:
            transitions.stop_worker(store, worker.id)
        if is_switch:
            _end_contribution(store, waits.leave_wait(store, task, time.time()), worker, reason)
            # The built-in agent keeps its session when only the model changes.
            session_path = worker.session_path if launch.agent == worker.launch.agent else None
            store.update(worker, model=launch.choice.get("model"), session_path=session_path)
            if launch.scheduler or not worker.slot:  # a replica's switch is repeated by the relay
                text = f"{reason.capitalize()}: continuing with {_format_launch(launch)}."
                activity_log.append_entry(store, task_id, "status", text)


def apply_resume_options(
    store: Store, tasks: Sequence[Task], options: ResumeOptions, budget: Budget
) -> None:
    """Apply `options` to `tasks`, which are in one run.

    If this process cannot run one within `budget`, or lacks a key of the run, raise and change
    nothing.
    """
    launches = {task.id: _build_resumed_launch(store, task, options, budget) for task in tasks}
    run_id = tasks[0].run_id
    validate_task_launches(
        replace(task, launch=launches.get(task.id, task.launch))
        for task in recovery.list_runnable_tasks(store, run_id)
    )
    # The running conductor may lack the new model's key. A cluster's machines have their own keys.
    is_local = not any(launch.scheduler for launch in launches.values())
    needs_new_keys = is_local and (options.agent or options.model or options.fallback)
    with replace_conductor(store, run_id) if needs_new_keys else nullcontext():
        for task_id, launch in launches.items():
            worker = store.find_last(Worker, task_id=task_id)
            if is_local and worker and _is_switch(store.get(Task, task_id), launch):
                # A worker that is still running could store a wait for the previous model.
                transitions.stop_worker(store, worker.id)
                liveness.wait_for_exit(store, worker.id)
            switch_launch(store, task_id, launch, "changed by the user")


def _build_resumed_launch(
    store: Store, task: Task, options: ResumeOptions, budget: Budget
) -> LaunchConfig:
    if (launch := task.launch) is None or launch.agent in JOB_AGENTS:
        raise TravisError(
            ErrorCode.INVALID_REQUEST,
            f"{task.name} was not started by `handoff` or `run`, so its agent cannot be changed.",
        )
    project = load_project(Path(launch.repository), launch.approve)
    budget, agent = (
        merge_budgets(budget, _get_required_budget(store, task)),
        options.agent or launch.agent,
    )
    require(
        agent not in JOB_AGENTS, ErrorCode.INVALID_REQUEST, f"The agent {agent} takes no request."
    )
    if options.model or agent != launch.agent:
        launch = apply_agent_choice(
            launch, build_agent_choice(launch, agent, options.model, project)
        )
        validate_launch(launch, project, budget, ignore)
    if options.fallback is not None:
        fallbacks = resolve_fallbacks(launch, options.fallback, project, budget, ignore)
        launch = replace(launch, fallbacks=fallbacks)
    if options.max_wait_seconds is not None:
        launch = replace(launch, max_wait_seconds=options.max_wait_seconds)
    return launch


def _is_switch(task: Task, launch: LaunchConfig) -> bool:
    assert task.launch
    return (launch.agent, launch.choice) != (task.launch.agent, task.launch.choice)


def _end_contribution(store: Store, task: Task, worker: Worker, reason: str) -> None:
    contribution = replace(
        contributions.build_current_contribution(task, worker),
        end_reason=reason,
        ended_at=time.time(),
    )
    store.update(task, contributions=[*task.contributions, contribution])


def _format_launch(launch: LaunchConfig) -> str:
    return contributions.format_agent_name(launch.agent, launch.choice.get("model"))
