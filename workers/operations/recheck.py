"""Run the gate on a finished task's branch, with the user's own commits. No model is called."""

from collections.abc import Callable

from msgspec.structs import replace

from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.git import try_run_git
from travis.mailbox.records import (
    REOPEN_RESET_FIELDS,
    Dispatch,
    GateFindings,
    Task,
    Verdict,
    Worker,
)
from travis.mailbox.store import Store
from travis.workers.git import worktrees
from travis.workers.git.commits import is_ancestor
from travis.workers.operations import control
from travis.workers.operations.audit import audit_run
from travis.workers.operations.audit_rerun import rerun_gate
from travis.workers.paths import shorten_id
from travis.workers.tasks import activity_log, verdicts

_NO_REVIEW_REASON = "The checks pass, but the task has no completed review, which needs a model."


def recheck_task(
    store: Store, task_id: str, report_progress: Callable[[str], object] = ignore
) -> Task:
    """Replace the verdict of `task_id` with one for the tip of its branch, and return the task."""
    task, verdict = store.get(Task, task_id), verdicts.get_latest_verdict(store, task_id)
    if not (task.verdict and verdict):
        raise TravisError(ErrorCode.NOT_FINISHED, f"{task.name} has no verdict yet. Wait for it.")
    require(verdict.dispatch_id, ErrorCode.NO_WORK, f"{task.name} never started.")
    dispatch = store.get(Dispatch, str(verdict.dispatch_id))
    worker = store.get(Worker, dispatch.worker_id)
    # A record with an invalid signature could hold any command.
    if problems := audit_run(store, task.run_id).problems:
        raise TravisError(ErrorCode.INVALID_STATE, f"The run fails its audit: {problems[0]}.")
    commit = _require_committed_tip(task, worker)
    executing_task = store.get(Task, dispatch.task_id)
    base = _select_base(executing_task, worker.launch.repository, verdict.findings.commit, commit)
    gate_input = GateFindings(
        status="needs_review",
        reason=_NO_REVIEW_REASON,
        base=executing_task.start or base,
        commit=commit,
        claims=verdict.findings.claims,
    )
    for earlier in store.find(Verdict, task_id=dispatch.task_id, dispatch_id=dispatch.id):
        if earlier.findings.review_notes is not None:
            gate_input = replace(gate_input, review_notes=earlier.findings.review_notes)
    findings = rerun_gate(store, dispatch, gate_input, report_progress, use_cache=True)
    _replace_verdict(store, verdict, dispatch, replace(findings, correctable=False), base)
    control.start_dependent_tasks(store, task_id)
    return store.get(Task, task_id)


def _require_committed_tip(task: Task, worker: Worker) -> str:
    root, short_id = worker.launch.repository, shorten_id(task.id)
    worktrees.require_repository(root, f"travis234 recheck {short_id}")
    require(
        task.definition.commit_policy == "commit",
        ErrorCode.COMMIT_POLICY,
        f"{task.name} was run with --no-commit, so its branch does not have its changes.",
    )
    if not (commit := worktrees.get_branch_tip(root, worker.launch.branch)):
        raise TravisError(ErrorCode.NO_WORK, f"{task.name} has no branch to check.")
    require(
        not worktrees.has_uncommitted_changes(worker),
        ErrorCode.UNCOMMITTED_CHANGES,
        f"{worker.workspace} has uncommitted changes. Commit or remove them, "
        f"then run `travis234 recheck {short_id}`.",
    )
    return commit


def _select_base(task: Task, root: str, judged_commit: str | None, commit: str) -> str | None:
    """Return the base of `task`, or the newer commit of the user's that `commit` now builds on."""
    merge_base = try_run_git(root, "merge-base", "HEAD", commit)
    if task.start or not (task.base and merge_base and is_ancestor(root, task.base, merge_base)):
        return task.base
    has_task_work = merge_base == commit or (
        judged_commit not in (None, task.base) and is_ancestor(root, str(judged_commit), merge_base)
    )
    return task.base if has_task_work else merge_base


def _replace_verdict(
    store: Store, old_verdict: Verdict, dispatch: Dispatch, findings: GateFindings, base: str | None
) -> None:
    with store.write_transaction():
        task = store.get(Task, old_verdict.task_id)
        require(
            task.verdict and verdicts.get_latest_verdict(store, task.id) == old_verdict,
            ErrorCode.STALE_DISPATCH,
            f"{task.name} was sent back or judged again during the checks. Nothing was recorded.",
        )
        store.update(store.get(Task, dispatch.task_id), base=base)
        activity_log.append_entry(store, task.id, "status", "Rechecked by the user.")
        for id in dict.fromkeys((dispatch.task_id, task.id)):  # in a race, the winner comes first
            store.update(store.get(Task, id), **REOPEN_RESET_FIELDS)
            verdicts.finalize_task(store, id, findings, dispatch)
