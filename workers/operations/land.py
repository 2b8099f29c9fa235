"""Merge accepted tasks, rerun their checks on the result, and fast-forward the user's branch."""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
import trio

from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.files import LockBusyError, acquire_file_lock, remove_tree
from travis.mailbox.records import (
    BaseFailure,
    CheckResult,
    LaunchConfig,
    Run,
    Task,
    Verdict,
    get_timestamp,
)
from travis.mailbox.store import Store
from travis.supervisor.process_tags import add_owner_tag, reap_tagged_processes
from travis.text import format_count, format_name_list
from travis.traaviis.verification.decision.experiments import CheckRun
from travis.workers.gate.check_runner import format_check_failures, run_checks
from travis.workers.gate.config import GateConfig, build_gate_config
from travis.workers.gate.hidden_checks import (
    build_hidden_check_config,
    format_hidden_failures,
)
from travis.workers.git import fast_forward, history, worktrees
from travis.workers.git.merge import MergeConflictError, TreeMerger
from travis.workers.git.signatures import sign_commits
from travis.workers.operations.integration import IntegrationBuilder
from travis.workers.paths import ensure_parent_directory, get_scratch_path, hash_text, shorten_id
from travis.workers.tasks import queries, verdicts
lazy from travis.workers.cluster.landing_checks import run_checks_on_cluster


class LandOptions(msgspec.Struct, frozen=True, kw_only=True):
    squash: bool = False  # one commit for each task, or for all of them if `message` is set
    message: str | None = None  # of the squashed commit, or else of a merge commit
    into: str | None = None  # a local branch; None selects the one that is checked out


class LandResult(msgspec.Struct, kw_only=True, rename="camel"):
    landed: bool
    branch: str
    before: str
    commit: str | None = None
    reason: str | None = None
    tasks: list[str] = []
    skipped: list[str] = []
    unproven: list[str] = []  # those of `tasks` whose verdict is `unproven`
    checks: list[CheckResult] = []
    hidden_checks: list[CheckResult] = []
    upstream: str | None = None
    behind: int = 0  # the commits of `upstream` that `branch` lacks, as of the last fetch


DEFAULT_LAND_OPTIONS = LandOptions()


def land_tasks(
    store: Store,
    target: Run | Task,
    report_progress: Callable[[str], object] = ignore,
    wait_for_resolver: Callable[[Run], object] | None = None,
    options: LandOptions = DEFAULT_LAND_OPTIONS,
) -> LandResult:
    """Land the accepted tasks of `target` on a branch of its repository.

    If `wait_for_resolver` is given, a conflict is handed to a new worker, and the function is
    called to wait for that worker's run.
    """
    run, requested_tasks = queries.get_run(store, target), queries.list_tasks(store, target)
    accepted_tasks = [task for task in requested_tasks if task.is_accepted]
    tasks = [t for t in queries.sort_by_dependencies(store, accepted_tasks) if t.is_accepted]
    initial_verdicts = {task.id: verdicts.get_latest_verdict(store, task.id) for task in tasks}
    states = [f"{task.name} is {task.verdict or 'not finished'}" for task in requested_tasks]
    require(
        tasks and run.repository,
        ErrorCode.NOT_ACCEPTED,
        f"Only accepted work lands, and {format_name_list(states)}.",
    )
    is_message_valid = options.message is None or options.message.strip()
    require(is_message_valid, ErrorCode.INVALID_REQUEST, "The commit message must not be blank.")
    root, land_command = str(run.repository), _format_land_command(target, options)
    worktrees.require_repository(root, land_command)
    checkout_path = _find_checkout_path(root, options.into)
    with _lock_landing(store, checkout_path or root) as owner_tag:
        updater = fast_forward.CheckoutUpdater(
            Path(checkout_path or root), add_owner_tag(os.environ, owner_tag)
        )
        with fast_forward.defer_termination_signals():
            if interrupted_update := updater.finish_interrupted_update():
                report_progress(f"Finished an interrupted landing on {interrupted_update.branch}.")
        branch_name = options.into or _require_current_branch(root)
        branch = _require_branch(root, branch_name)
        result = LandResult(
            landed=False,
            branch=branch_name,
            before=branch.commit,
            tasks=[task.id for task in tasks],
            skipped=[task.id for task in requested_tasks if not task.is_accepted],
            unproven=[task.id for task in tasks if task.verdict == "unproven"],
            upstream=branch.upstream or None,
            behind=branch.behind_count,
        )
        merger = TreeMerger(root, get_scratch_path(store, owner_tag) / "merge")
        builder = IntegrationBuilder(
            store, root, merger, wait_for_resolver, result.before, options.squash
        )
        try:
            builder.add_tasks(tasks)
            if builder.tip != result.before:
                if options.message:
                    builder.apply_message(result.before, f"{options.message.strip()}\n")
                if checkout_path:
                    # The update checks this again. Failing now saves the wait for the checks.
                    fast_forward.require_no_local_changes(
                        Path(checkout_path), result.before, builder.tip
                    )
                _check_merged_result(builder, tasks, owner_tag, report_progress, result)
                builder.tip = sign_commits(root, builder.tip, result.before)  # the same files
            _move_branch(updater, builder, result, bool(checkout_path), initial_verdicts)
        except TravisError as error:
            result.reason = _explain_failure(error, land_command, root, tasks)
    return result


def _format_land_command(target: Run | Task, options: LandOptions) -> str:
    argv = ["travis234", "land", shorten_id(target.id)]
    argv += ["--squash"] if options.squash else []
    argv += ["--into", options.into] if options.into else []
    argv += ["--message", options.message] if options.message else []
    return shlex.join(argv)


def _explain_failure(
    error: TravisError, land_command: str, root: str, tasks: Sequence[Task]
) -> str:
    if error.code in (ErrorCode.UNCOMMITTED_CHANGES, ErrorCode.LANDING_BUSY):
        return f"{error} Then run `{land_command}`."
    sentences = [error.message]
    if isinstance(error, MergeConflictError) and error.files:
        sentences.append(f"`{land_command} --resolve` hands that to a worker.")
    bases = {task.launch.base for task in tasks if task.launch and task.launch.base}
    if error.code in (ErrorCode.MERGE_CONFLICT, ErrorCode.CHECK_FAILED) and any(
        history.is_uncommitted_snapshot(root, base) for base in bases
    ):
        sentences.append(
            "The work started from your uncommitted changes, which do not land with it. "
            "If you have not committed them, do that first."
        )
    return " ".join(sentences)


def _find_checkout_path(root: str, into: str | None) -> str | None:
    """Return the worktree whose files a landing on the branch `into` updates, or None."""
    if into is None:
        return root
    require(
        not into.startswith(history.TASK_BRANCH_PREFIX),
        ErrorCode.INVALID_BASE,
        f"{into} is a task's branch. Land on one of your own.",
    )
    branch = _require_branch(root, into)
    require(
        not branch.symbolic_target,
        ErrorCode.INVALID_BASE,
        f"{into} is a symbolic ref. Use `--into {branch.symbolic_target}`.",
    )
    checkout_path = branch.checkout_path
    require(
        not checkout_path or Path(checkout_path, ".git").exists(),
        ErrorCode.INVALID_WORKSPACE,
        f"{into} is checked out in {checkout_path}, which is missing. Run `git worktree prune`.",
    )
    return checkout_path or None


def _require_branch(root: str, name: str) -> history.Branch:
    if branch := history.find_branch(root, name):
        return branch
    raise TravisError(
        ErrorCode.INVALID_BASE,
        f"{root} has no local branch {name!r}. Create it with `git branch` first.",
    )


def _require_current_branch(root: str) -> str:
    if branch := fast_forward.get_current_branch(root):
        return branch
    raise TravisError(
        ErrorCode.DETACHED_HEAD,
        f"{root} is on no branch. Check out the branch to land on, or name it with --into.",
    )


@contextmanager
def _lock_landing(store: Store, root: str) -> Iterator[str]:
    """Exclude other landings in `root`, and yield the owner tag for this one's processes."""
    owner_tag = f"land_{hash_text(f'{store.directory} {root}')[:24]}"
    lock_path = ensure_parent_directory(get_scratch_path(store, f"{owner_tag}.lock"))
    try:
        with acquire_file_lock(lock_path):
            reap_tagged_processes(owner_tag)  # the checks or git commands of a killed landing
            try:
                yield owner_tag
            finally:
                remove_tree(get_scratch_path(store, owner_tag))
    except LockBusyError:
        raise TravisError(
            ErrorCode.LANDING_BUSY, f"Another landing is in progress in {root}."
        ) from None


def _check_merged_result(
    builder: IntegrationBuilder,
    tasks: Sequence[Task],
    owner_tag: str,
    report_progress: Callable[[str], object],
    result: LandResult,
) -> None:
    """Add the results of all checks on `builder.tip` to `result`, and raise if one fails."""
    launches = [task.launch or LaunchConfig(repository=builder.root) for task in tasks]
    strictest_launch = max(launches, key=lambda launch: launch.strict)
    config_args = (builder.store, tasks, strictest_launch, owner_tag, owner_tag, report_progress)
    if (gate_config := build_gate_config(*config_args)).checks:
        check_count = format_count(len(gate_config.checks), "check")
        report_progress(f"Running {check_count} on the merged result.")
        check_runs = _run_checks(builder, tasks, gate_config)
        result.checks = [check_run.result for check_run in check_runs]
        accepted_failures = _list_accepted_failures(builder.store, tasks)
        problem = format_check_failures(
            [run.result for run in check_runs if not _is_accepted_failure(run, accepted_failures)]
        )
        require(not problem, ErrorCode.CHECK_FAILED, f"After the merge, {problem}")
    if any(task.definition.hidden_checks for task in tasks):
        hidden_config = build_hidden_check_config(*config_args)
        report_progress(f"Running {format_count(len(hidden_config.checks), 'hidden check')}.")
        result.hidden_checks = [run.result for run in _run_checks(builder, tasks, hidden_config)]
        problem = format_hidden_failures(result.hidden_checks)
        require(not problem, ErrorCode.CHECK_FAILED, f"After the merge, {problem}")


def _run_checks(
    builder: IntegrationBuilder, tasks: Sequence[Task], gate_config: GateConfig
) -> list[CheckRun]:
    """Run the checks on `builder.tip`: on a cluster, if a task ran on one that is still there."""
    remote_tasks = [task for task in tasks if task.launch and task.launch.scheduler]
    remote_runs = None
    if remote_tasks:
        task = max(remote_tasks, key=lambda task: bool(task.launch and task.launch.strict))
        remote_runs = run_checks_on_cluster(builder.store, task, gate_config, builder.tip)
    return remote_runs or trio.run(run_checks, gate_config, builder.tip)


def _list_accepted_failures(store: Store, tasks: Sequence[Task]) -> list[BaseFailure]:
    """Return the failures of the base that persist in work that the user has accepted."""
    approved_findings = [
        verdict.findings
        for task in tasks
        if task.approved_at and (verdict := verdicts.get_latest_verdict(store, task.id))
    ]
    return [
        failure
        for findings in approved_findings
        if findings.status == "needs_review" and findings.claims
        if findings.claims.out_of_scope_failures
        for failure in findings.base_failures or ()
        if any(check.command == failure.command and not check.passed for check in findings.checks)
    ]


def _is_accepted_failure(check_run: CheckRun, accepted_failures: Sequence[BaseFailure]) -> bool:
    """Return whether `check_run` fails as one of `accepted_failures` does, in no other test."""
    failed_ids = {id for id, case in check_run.test_cases.items() if case.outcome == "failed"}
    return any(
        (failure.command, failure.problem) == (check_run.result.command, check_run.result.problem)
        and failed_ids <= set(failure.tests)
        and bool(failed_ids) == bool(failure.tests)
        for failure in accepted_failures
    )


def _require_unused_branch(root: str, result: LandResult) -> None:
    """Raise if moving only the ref of `result.branch` would lose commits or disturb a checkout."""
    branch = _require_branch(root, result.branch)
    require(
        branch.commit == result.before and not branch.checkout_path,
        ErrorCode.BRANCH_MOVED,
        f"{result.branch} was moved or checked out during the checks.",
    )
    require(
        not history.is_being_rebased(root, result.branch),
        ErrorCode.LANDING_BUSY,
        f"{result.branch} is being rebased. Finish or abort the rebase.",
    )


def _require_unchanged_verdicts(
    store: Store, initial_verdicts: Mapping[str, Verdict | None]
) -> None:
    """Raise if a task was reopened, since its newer work would be recorded as landed."""
    for task_id, verdict in initial_verdicts.items():
        task = store.get(Task, task_id)
        require(
            task.is_accepted and verdicts.get_latest_verdict(store, task_id) == verdict,
            ErrorCode.STALE_DISPATCH,
            f"{task.name} was sent back or judged again during the checks.",
        )


def _move_branch(
    updater: fast_forward.CheckoutUpdater,
    builder: IntegrationBuilder,
    result: LandResult,
    is_checked_out: bool,
    initial_verdicts: Mapping[str, Verdict | None],
) -> None:
    """Move the user's branch to the tip of `builder`, and record its tasks as landed."""
    store = builder.store

    def update_tasks(**fields: object) -> None:
        with store.write_transaction():
            for task in builder.merged_tasks:
                store.update(task, **fields)

    if not is_checked_out:
        _require_unused_branch(builder.root, result)
    with fast_forward.defer_termination_signals():
        with store.write_transaction():
            _require_unchanged_verdicts(store, initial_verdicts)
            # The intent, by which the next landing recognises these tasks if this one is killed.
            update_tasks(landed_as=builder.tip)
        if builder.tip != result.before:
            update = fast_forward.BranchUpdate(result.branch, result.before, builder.tip)
            (updater.fast_forward if is_checked_out else updater.move_branch)(update)
        update_tasks(landed_at=get_timestamp())
    result.landed, result.commit = True, builder.tip
