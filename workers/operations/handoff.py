"""Validate and store a new run, and start its conductor."""

import os
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import msgspec
from msgspec.structs import replace

from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import require
from travis.git import discover_repository, list_changes
from travis.mailbox.budget import has_higher_limit, merge_budgets
from travis.mailbox.records import (
    Budget,
    JsonObject,
    LaunchConfig,
    Record,
    Run,
    Task,
    TaskDefinition,
    generate_id,
)
from travis.mailbox.store import Store
from travis.paths import is_dotenv_path
from travis.redact import redact_registered_secrets, register_project_secrets
from travis.settings import Project, load_project
from travis.text import format_name_list, replace_surrogates
from travis.traaviis.dependencies.manifest_paths import has_manifest
from travis.trust import find_trust_gated_paths
from travis.unconfirmed_files import list_unconfirmed_warnings
from travis.workers.config import (
    MAX_CLUSTER_WORKERS,
    MAX_WORKERS,
    OrchestrationSettings,
    get_orchestration_settings,
    get_sandbox_level,
    get_sandbox_warning,
    reject_misplaced_settings,
)
from travis.workers.credentials import validate_passed_names
from travis.workers.git import commits, worktrees
from travis.workers.git.history import UNCOMMITTED_SNAPSHOT_SUBJECT
from travis.workers.git.signatures import require_signing_key
from travis.workers.git.snapshots import is_committable, list_uncommitted_paths, write_snapshot
from travis.workers.lifecycle import conductor_launcher
from travis.workers.lifecycle.fork_server import connect_to_new_process
from travis.workers.runners.registry import validate_launch
from travis.workers.tasks import budgets
from travis.workers.tasks.spec import HandoffRequest, TaskSpec
lazy from travis.workers.dependencies.preflight import build_project_plan, format_commands
lazy from travis.workers.forge.issues import expand_issues
lazy from travis.workers.gate.preflight import find_revealing_paths, prepare_check_command
lazy from travis.workers.operations.cluster_preflight import validate_cluster_run
lazy from travis.workers.operations.pull_requests import add_pull_requests
lazy from travis.workers.runners.agent_choices import resolve_fallbacks
lazy from travis.workers.runners.reviewer import build_reviewer_launch

_MISTYPED_PATH_PATTERN = re.compile(r"^(\s|~/)|\s$|[,\x00-\x1f]")


class RunOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options that apply to every task of a run."""

    working_directory: Path  # checks run in the corresponding directory of the clean checkout
    objective: str | None = None
    base: str = "HEAD"
    include_uncommitted: bool = False  # start from the files of the checkout as they are now
    choice: JsonObject = {}  # a `ModelChoice`, as plain data
    # A model cannot raise a limit, and its `choice` is not passed to external agents.
    is_model_initiated: bool = False
    approve: bool | None = None
    strict: bool = False
    pass_env: list[str] = []  # the names of credential variables that workers and checks get
    fallback: list[str] | None = None  # for tasks that name none; None selects the setting
    max_wait_seconds: float | None = None  # None selects the setting `retry.maxWaitSeconds`
    jobs: int | None = None
    scheduler: str | None = None  # overrides the setting
    budget: Budget = Budget()
    session_id: str | None = None  # of a coordinating agent
    needs_git: bool = True
    merges: list[str] | None = None  # see `TaskDefinition.merges`
    require_proof: bool = False  # for each task that has checks
    plan_path: Path | None = None  # hidden from the workers if the plan has hidden checks
    hidden_paths: list[str] | None = None  # see `LaunchConfig.hidden_paths`
    pull_request: bool = False  # push each accepted task, open its pull request, and watch it


def build_run_records(
    task_specs: Sequence[TaskSpec], run_options: RunOptions, warn: Callable[[str], object] = ignore
) -> tuple[Run, list[Task]]:
    """Return the records of a new run, without storing them. All validation happens here."""
    working_directory = run_options.working_directory.resolve()
    root = (
        worktrees.get_repository_root(working_directory)
        if run_options.needs_git
        else working_directory
    )
    base = worktrees.resolve_commit(root, run_options.base) if run_options.needs_git else None
    project = load_project(root, run_options.approve)
    reject_misplaced_settings(project)
    settings = get_orchestration_settings(project)
    register_project_secrets(working_directory)
    register_project_secrets(root)
    validate_passed_names(run_options.pass_env, warn)
    _warn_of_ignored_files(project, root, warn)
    _validate_signing(task_specs, root, run_options)
    base = base and _handle_uncommitted_changes(root, base, run_options, warn)
    if any(task_spec.issue for task_spec in task_specs):
        is_model_initiated = run_options.is_model_initiated
        task_specs = expand_issues(task_specs, root, run_options.base, is_model_initiated, warn)
    max_attempt_count = (
        1
        if run_options.is_model_initiated
        else max(len(task_spec.attempt_agents) for task_spec in task_specs)
    )
    scheduler = _select_scheduler(run_options, settings)
    default_jobs = max(settings.max_workers, max_attempt_count)
    run = Run(
        id=generate_id("run"),
        objective=_sanitize_text(run_options.objective or task_specs[0].prompt),
        coordinator_session_id=run_options.session_id,
        repository=str(root),
        jobs=_get_job_count(run_options.jobs, default_jobs, scheduler),
        budget=run_options.budget,
        conducting=True,
        search_path=os.environ.get("PATH"),
    )
    base_launch = LaunchConfig(
        repository=str(root),
        base=base,
        approve=run_options.approve,
        strict=run_options.strict,
        pass_env=run_options.pass_env,
        max_wait_seconds=run_options.max_wait_seconds,
        workspace_mode="worktree" if base else "folder",
        hidden_paths=run_options.hidden_paths,
        scheduler=scheduler,
    )
    if base and (hidden_checks := [*task_spec.hidden_checks for task_spec in task_specs]):
        visible_checks = [*settings.checks, *[*(spec.checks or ()) for spec in task_specs]]
        hidden_paths = find_revealing_paths(
            hidden_checks, visible_checks, run_options.plan_path, root, base
        )
        base_launch = replace(base_launch, hidden_paths=hidden_paths)
        if not get_sandbox_level(base_launch, settings):
            warn("Without a sandbox, a worker that searches for the hidden checks can read them.")

    if scheduler:
        validate_cluster_run(base_launch, settings, run_options.plan_path, warn)
    elif sandbox_warning := get_sandbox_warning(base_launch, settings):
        warn(sandbox_warning)

    default_checks, installed_directories = settings.checks, list[Path]()
    if base and (run_options.base != "HEAD" or has_manifest(root)):
        default_checks, installed_directories = _plan_project(
            task_specs, project, base_launch, settings, warn
        )

    @cache
    def build_launch(
        agent: str, model: str | None, effective_budget: Budget, fallback_names: tuple[str, ...]
    ) -> LaunchConfig:
        is_external_agent = run_options.is_model_initiated and agent != "travis"
        inherited_choice = {
            key: value
            for key, value in run_options.choice.items()
            if key == "dotenv" or not is_external_agent
        }
        launch = replace(
            base_launch, agent=agent, choice=inherited_choice | ({"model": model} if model else {})
        )
        validate_launch(launch, project, effective_budget, warn)
        fallbacks = fallback_names and resolve_fallbacks(
            launch, fallback_names, project, effective_budget, warn
        )
        return replace(launch, fallbacks=list(fallbacks))

    @cache
    def resolve_check(command: str, command_directory: Path) -> str:
        return prepare_check_command(
            command,
            root,
            command_directory,
            base or "HEAD",
            settings,
            base_launch,
            installed_directories,
        )

    task_ids, tasks = {task_spec.name: generate_id("task") for task_spec in task_specs}, []
    for task_spec in task_specs:
        checks, command_directory = (
            (default_checks, root)
            if task_spec.checks is None
            else (task_spec.checks, working_directory)
        )
        _reject_mistyped_paths(root, task_spec.owns or [])
        has_checks = bool(base and (checks or task_spec.hidden_checks))
        require(
            has_checks or not task_spec.require_proof,
            ErrorCode.INVALID_REQUEST,
            f"{task_spec.name} requires proof, but has no check that could provide it. Add one.",
        )
        is_proof_required = has_checks and (
            task_spec.require_proof or run_options.require_proof or settings.require_proof
        )
        definition = TaskDefinition(
            objective=_sanitize_text(task_spec.prompt),
            ownership={"ownedPaths": ["."] if task_spec.owns is None else task_spec.owns},
            dependencies=[task_ids[name] for name in task_spec.after],
            mode=task_spec.mode,
            max_rounds=task_spec.rounds,
            commit_policy="commit" if task_spec.commit else "no_commit",
            checks=[resolve_check(check, command_directory) for check in checks] if base else [],
            merges=run_options.merges,
            check_seconds=task_spec.check_seconds or settings.check_seconds,
            require_proof=is_proof_required or None,
            hidden_checks=[
                resolve_check(check, working_directory) for check in task_spec.hidden_checks
            ]
            or None,
            reviewer=task_spec.review,
            issue=task_spec.issue,
        )
        default_budget = merge_budgets(
            settings.budget, budgets.get_default_budget(len(task_spec.attempt_agents))
        )
        require(
            not (
                run_options.is_model_initiated
                and has_higher_limit(task_spec.budget, default_budget)
            ),
            ErrorCode.NEEDS_PERSON,
            f"{task_spec.name} raises its budget. Only the user can, with `travis234 run`.",
        )
        budget = merge_budgets(task_spec.budget, settings.budget)
        fallback_names = _select_fallback_names(task_spec, run_options, settings.fallback)
        launches = [
            build_launch(*agent_and_model, merge_budgets(budget, run.budget), fallback_names)
            for agent_and_model in task_spec.attempt_agents
        ]
        if task_spec.review:
            reviewer_launch = build_reviewer_launch(launches[0], task_spec.review, settings)
            validate_launch(reviewer_launch, project, merge_budgets(budget, run.budget), warn)
        task = Task(
            id=task_ids[task_spec.name],
            run_id=run.id,
            name=task_spec.name,
            definition=definition,
            launch=launches[0],
            prompt_limit=task_spec.rounds,
            budget=merge_budgets(budget, default_budget) if base else budget,
        )
        attempts = [
            replace(
                task,
                id=generate_id("task"),
                name=f"{task.name}/{attempt_number}",
                parent_id=task.id,
                launch=launch,
            )
            for attempt_number, launch in enumerate(launches, 1)
        ]
        tasks += [task, *attempts] if len(attempts) > 1 else [task]
    if base and run_options.include_uncommitted:  # a queued task has no branch that keeps it
        commits.update_private_ref(root, f"{run.id}-base", base)
    return run, tasks


def _plan_project(
    task_specs: Sequence[TaskSpec],
    project: Project,
    launch: LaunchConfig,
    settings: OrchestrationSettings,
    warn: Callable[[str], object],
) -> tuple[list[str], list[Path]]:
    """Return (the default checks, the directories in which checkouts get installed programs)."""
    assert launch.base
    root, checks = Path(launch.repository), settings.checks
    may_run_commands = launch.scheduler or project.trusted or get_sandbox_level(launch, settings)
    plan = build_project_plan(root, launch.base, settings, bool(may_run_commands))
    is_detected = not checks and any(task_spec.checks is None for task_spec in task_specs)
    if is_detected and (checks := plan.require_test_commands()):
        warn(f"Checking with the project's tests: {format_commands(checks)}.")
    if not launch.scheduler:  # on a cluster, each machine looks for the programs itself
        all_checks = [*(checks if spec.checks is None else spec.checks) for spec in task_specs]
        plan.validate_installs(all_checks, warn)
    return checks, plan.list_bin_directories(root)


def _validate_signing(task_specs: Sequence[TaskSpec], root: Path, run_options: RunOptions) -> None:
    if run_options.needs_git and any(task_spec.commit for task_spec in task_specs):
        require_signing_key(root)


def _select_scheduler(run_options: RunOptions, settings: OrchestrationSettings) -> str | None:
    """Return the cluster for a run. A merge in progress, or a plain directory, cannot be sent."""
    scheduler = run_options.scheduler or settings.scheduler
    is_local = scheduler == "none" or run_options.merges or not run_options.needs_git
    return None if is_local else scheduler


def _get_job_count(requested_count: int | None, default_count: int, scheduler: str | None) -> int:
    if scheduler:  # the conductor starts no more workers than the cluster has threads
        return min(requested_count or MAX_CLUSTER_WORKERS, MAX_CLUSTER_WORKERS)
    require(
        (requested_count or 0) <= MAX_WORKERS,
        ErrorCode.INVALID_REQUEST,
        f"One machine runs at most {MAX_WORKERS} workers; got {requested_count}. "
        "Lower --jobs, or add --scheduler.",
    )
    return requested_count or min(default_count, MAX_WORKERS)


def _warn_of_ignored_files(project: Project, root: Path, warn: Callable[[str], object]) -> None:
    if project.get_trust_decision(root) is None and (
        untrusted_files := find_trust_gated_paths(root)
    ):
        names = format_name_list([str(path) for path in untrusted_files])
        warn(f"Ignored {names}: run `travis234 trust` to use it.")
    for warning in list_unconfirmed_warnings(root):
        warn(warning)


def _select_fallback_names(
    task_spec: TaskSpec, run_options: RunOptions, default_names: list[str]
) -> tuple[str, ...]:
    require(
        not (task_spec.fallback and run_options.is_model_initiated),
        ErrorCode.NEEDS_PERSON,
        f"{task_spec.name} names a fallback. Only the user can, with `travis234 run`.",
    )
    candidates = (task_spec.fallback, run_options.fallback, default_names)
    return tuple(next(names for names in candidates if names is not None))


def _sanitize_text(text: str) -> str:
    return redact_registered_secrets(replace_surrogates(text))


def _handle_uncommitted_changes(
    root: Path, base: str, run_options: RunOptions, warn: Callable[[str], object]
) -> str:
    """Return the commit that the run starts from, and warn of what it includes or lacks."""
    if run_options.include_uncommitted:
        return _commit_working_state(root, base, warn)
    if run_options.base == "HEAD":
        _warn_of_uncommitted_changes(root, run_options, warn)
    return base


def _commit_working_state(root: Path, base: str, warn: Callable[[str], object]) -> str:
    """Return a commit on `base` with the files of `root`. No file, index or branch changes."""
    head = worktrees.resolve_commit(root, "HEAD")
    require(
        base == head,
        ErrorCode.INVALID_BASE,
        "Uncommitted changes can be included only if the base is HEAD. Omit --base.",
    )
    # The sandbox hides the user's dotenv files, so a worker must not get copies of them.
    tree = write_snapshot(
        discover_repository(root),
        should_include=lambda path: is_committable(path) and not is_dotenv_path(path),
    ).tree
    if not (paths := list(list_changes(root, head, tree))):
        return head
    warn(f"Workers start with your uncommitted changes to {format_name_list(paths)}.")
    return commits.commit_tree(root, tree, [head], f"{UNCOMMITTED_SNAPSHOT_SUBJECT}\n")


def _warn_of_uncommitted_changes(
    root: Path, run_options: RunOptions, warn: Callable[[str], object]
) -> None:
    plan_path = os.path.realpath(run_options.objective) if run_options.objective else None
    if uncommitted_paths := [
        path for path in list_uncommitted_paths(root) if str(root / path) != plan_path
    ]:
        names = format_name_list(uncommitted_paths, 3)
        warn(f"Workers start from your last commit, without your changes to {names}.")


def _reject_mistyped_paths(root: Path, owned_paths: Sequence[str]) -> None:
    """Raise `invalid_request` for a likely typo, which would make every change unowned."""
    for path in owned_paths:
        require(
            not _MISTYPED_PATH_PATTERN.search(path) or os.path.lexists(root / path),
            ErrorCode.INVALID_REQUEST,
            f"The project has no path {path!r}. Give each path separately, relative to its root.",
        )


def save_run(store: Store, run: Run, records: Sequence[Record]) -> Run:
    store.reserve_disk_space()
    with store.write_transaction():
        for record in (run, *records):
            store.add(record)
    return run


def _add_pull_requests(run: Run, tasks: Sequence[Task], run_options: RunOptions) -> list[Record]:
    require(
        not run_options.is_model_initiated,
        ErrorCode.NEEDS_PERSON,
        "Only the user can ask for a pull request, with `--pr`.",
    )
    project = load_project(Path(str(run.repository)), run_options.approve)
    round_limit = get_orchestration_settings(project).pull_request_rounds
    return add_pull_requests(run, tasks, run_options.base, round_limit)


def start_run(
    store: Store,
    task_specs: Sequence[TaskSpec],
    run_options: RunOptions,
    warn: Callable[[str], object] = ignore,
) -> Run:
    # The conductor's process starts while the run is validated.
    with connect_to_new_process(store, "conductor") as idle_connection:
        run, tasks = build_run_records(task_specs, run_options, warn)
        records = _add_pull_requests(run, tasks, run_options) if run_options.pull_request else tasks
        save_run(store, run, records)
        conductor_launcher.ensure_conductor(store, run, idle_connection)
    return run


def hand_off(
    store: Store,
    request: HandoffRequest,
    run_options: RunOptions,
    warn: Callable[[str], object] = ignore,
) -> Run:
    """Start a run for `request`, whose `base` and `max_workers` override `run_options`."""
    task_specs = request.build_task_specs(run_options.working_directory)
    run_options = replace(
        run_options,
        objective=run_options.objective or request.plan_path,
        base=request.base,
        jobs=request.max_workers or run_options.jobs,
        require_proof=request.require_proof or run_options.require_proof,
        plan_path=run_options.working_directory / request.plan_path if request.plan_path else None,
    )
    return start_run(store, task_specs, run_options, warn)
