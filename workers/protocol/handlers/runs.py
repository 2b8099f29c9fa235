"""The commands on runs and tasks."""

import os
from pathlib import Path

from msgspec.structs import asdict

from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.mailbox import budget
from travis.mailbox.records import JsonObject, Run, Task, TaskDefinition, generate_id
from travis.workers.config import load_run_settings
from travis.workers.operations import polling
from travis.workers.protocol import requests
from travis.workers.protocol.context import CommandContext
from travis.workers.protocol.serializers import serialize_run, serialize_task
from travis.workers.tasks import budgets
from travis.workers.tasks.path_ownership import is_path_prefix, normalize_owned_path
lazy from travis.gitignore_walk import find_checkout_root
lazy from travis.workers.operations import handoff
lazy from travis.workers.tasks import queries, views
lazy from travis.workers.tasks.spec import create_task_spec, derive_task_name

_FORBIDDEN_PATH_CHARACTERS = "*?[]\\"


def handle_run_create(context: CommandContext) -> JsonObject:
    body = context.parse_body(requests.RunBody)
    run = Run(
        id=generate_id("run"),
        objective=body.objective,
        coordinator_session_id=body.coordinator_session_id,
    )
    effect, result = context.run_once(
        _get_project_scope(), lambda: {"id": context.store.add(run).id}
    )
    return {"effect": effect, "run": serialize_run(context.store.get(Run, result["id"]))}


def _get_project_scope() -> str:
    """Return the checkout's root. It scopes run keys, since projects may use the same key."""
    return str(find_checkout_root(Path.cwd()) or "")


def handle_run_show(context: CommandContext) -> JsonObject:
    return {"run": serialize_run(context.get_record(Run))}


def handle_run_list(context: CommandContext) -> JsonObject:
    return context.get_page("runs", Run, serialize_run)


def handle_task_create(context: CommandContext) -> JsonObject:
    store, run, body = context.store, context.get_record(Run), context.parse_body(requests.TaskBody)
    _validate_ownership(requests.convert_body(body.ownership, requests.Ownership, "$.ownership"))
    for dependency_id in body.dependencies:
        dependency = store.find_last(Task, id=dependency_id, run_id=run.id)
        require(
            dependency,
            ErrorCode.INVALID_REQUEST,
            f"`$.dependencies` names {dependency_id}, which is not a task of {run.id}.",
        )
    settings = load_run_settings(store, run)
    task = Task(
        id=generate_id("task"),
        run_id=run.id,
        name=derive_task_name(body.objective),
        definition=TaskDefinition(
            **asdict(body),
            check_seconds=settings.check_seconds,
            require_proof=(settings.require_proof and bool(body.checks)) or None,
        ),
        prompt_limit=body.max_rounds,
        budget=budget.merge_budgets(settings.budget, budgets.get_default_budget(1)),
    )
    effect, result = context.run_once(run.id, lambda: {"id": store.add(task).id})
    return {"effect": effect, "task": serialize_task(store.get(Task, result["id"]))}


def _validate_ownership(ownership: requests.Ownership) -> None:
    owned_paths = [
        normalize_owned_path(path, _FORBIDDEN_PATH_CHARACTERS) for path in ownership.owned_paths
    ]
    forbidden_paths = [
        path if path == "*" else normalize_owned_path(path, _FORBIDDEN_PATH_CHARACTERS)
        for path in ownership.forbidden_paths
    ]
    for paths in (owned_paths, forbidden_paths):
        require(
            len(set(paths)) == len(paths),
            ErrorCode.INVALID_REQUEST,
            "`$.ownership` repeats a path.",
        )
    for path in owned_paths:
        if any(is_path_prefix(forbidden_path, path) for forbidden_path in forbidden_paths):
            raise TravisError(
                ErrorCode.INVALID_REQUEST, f"`$.ownership` both owns and forbids {path}."
            )


def handle_task_show(context: CommandContext) -> JsonObject:
    return {"task": serialize_task(context.get_record(Task))}


def handle_task_list(context: CommandContext) -> JsonObject:
    return context.get_page("tasks", Task, serialize_task, run_id=context.get_record(Run).id)


def resolve_model_choice(body: requests.ModelBody) -> JsonObject:
    """Return the model of `body`, or else that of the agent whose shell runs the command."""

    def get_active_setting(name: str) -> str | None:
        return (
            os.environ.get(f"TRAVIS234_ORCHESTRATION_ACTIVE_{name}")
            if body.agent == "travis"
            else None
        )

    if dotenv := body.dotenv_path or get_active_setting("DOTENV"):
        path = Path(os.path.expanduser(dotenv)).absolute()
        is_regular_file = path.is_file() and not path.is_symlink()
        require(
            is_regular_file,
            ErrorCode.INVALID_REQUEST,
            f"`$.dotenvPath` must be a regular file, not a symbolic link: {path}.",
        )
        dotenv = str(path)
    choice = {"dotenv": dotenv, "thinking": body.thinking or get_active_setting("THINKING")}
    choice |= (
        {"model": body.model}
        if body.model
        else {"model": get_active_setting("MODEL"), "baseUrl": get_active_setting("BASE_URL")}
    )
    return {name: value for name, value in choice.items() if value}


def handle_handoff(context: CommandContext) -> JsonObject:
    store, body = context.store, context.parse_body(requests.HandoffBody)
    task_spec = create_task_spec(
        body.objective,
        checks=body.checks,
        owns=body.owned_paths,
        agent=[body.agent],
        rounds=body.max_rounds,
        commit=body.commit_policy == "commit",
        mode=body.mode,
    )
    repository_directory = Path(os.path.expanduser(body.repository))
    run_options = handoff.RunOptions(
        working_directory=repository_directory,
        base=body.base or "HEAD",
        choice=resolve_model_choice(body),
    )
    run, tasks = handoff.build_run_records([task_spec], run_options)
    effect, result = context.run_once(
        str(run.repository), lambda: {"id": handoff.save_run(store, run, tasks).id}
    )
    run = store.get(Run, result["id"])

    def load_task_view() -> views.TaskView:
        return views.build_task_view(store, queries.get_single_task(store, run))

    verdict_or_question = polling.wait_until(
        store,
        run.id,
        context.wait_seconds,
        lambda: load_task_view().verdict or load_task_view().question,
    )
    return {
        "effect": effect,
        "runId": run.id,
        "task": load_task_view(),
        "timedOut": not verdict_or_question,
    }
