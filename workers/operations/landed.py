"""Decide from git which work has landed. `status`, `clean` and the dashboard share this decision.

Work has landed when one of the user's branches, the upstream of one, or a remote's default branch
has it. A task's own branch does not count, nor does a copy of it that was pushed for review.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from travis.errors import TravisError
from travis.mailbox.records import Task, Worker, get_timestamp
from travis.mailbox.store import Store
from travis.workers.git import containment, history
from travis.workers.git.containment import Change
from travis.workers.tasks import verdicts
from travis.workers.tasks.views import build_task_view

_MAX_CLOCK_SKEW_SECONDS = 86_400  # between this machine and the one that squashed a commit


class Work(NamedTuple):
    change: Change
    # The commit that is recorded to have `change`, also if a conflict was resolved in it.
    landed_as: str | None
    created_at: str


def get_search_start(timestamps: Iterable[str]) -> int:
    """Return the Unix time before which no copy of work created at `timestamps` can exist."""
    earliest_time = datetime.fromisoformat(min(timestamps, default=get_timestamp()))
    return int(earliest_time.timestamp()) - _MAX_CLOCK_SKEW_SECONDS


def list_branch_workers(store: Store, root: str, tips: history.BranchTips) -> list[Worker]:
    """Return the workers whose branch exists in `root`."""
    return store.find_by_json(Worker, "launch", repository=[root], branch=list(tips.upstreams))


def describe_work(store: Store, task: Task, change: Change) -> Work:
    """Return `change` with the landing that is recorded for `task`, or for its race."""
    task = store.get(Task, task.parent_id) if task.parent_id else task
    verdict = verdicts.get_latest_verdict(store, task.id)
    is_recorded = verdict and verdict.findings.commit == change.commit
    return Work(change, task.landed_as if is_recorded else None, task.created_at)


def find_landed_work(
    store: Store, root: str, tips: history.BranchTips, works: Collection[Work]
) -> dict[Work, str]:
    """Return the commit of the user's history that has each of `works`, for those that landed."""
    if not works:
        return {}
    worker_branches = {worker.launch.branch for worker in list_branch_workers(store, root, tips)}
    refs = {
        ref for ref in tips.commits if ref.startswith("refs/remotes/") and ref.endswith("/HEAD")
    }
    for branch, upstream in tips.upstreams.items():
        if branch not in worker_branches:
            refs |= {f"refs/heads/{branch}", upstream}
    # A forge can report a merge into a remote branch that no local branch follows.
    remote_refs = {ref for ref in tips.commits if ref.startswith("refs/remotes/")}
    landed = _find_recorded_landings(root, works, _select_user_tips(tips, refs | remote_refs))
    remaining_works = [work for work in works if work not in landed]
    containing_commits = containment.find_containing_commits(
        root,
        {work.change for work in remaining_works},
        _select_user_tips(tips, refs),
        get_search_start(work.created_at for work in remaining_works),
    )
    return landed | {
        work: containing_commits[work.change]
        for work in remaining_works
        if work.change in containing_commits
    }


def _select_user_tips(tips: history.BranchTips, refs: set[str]) -> set[str]:
    return {
        commit
        for ref, commit in tips.commits.items()
        if ref in refs and f"/{history.TASK_BRANCH_PREFIX}" not in ref
    }


def _find_recorded_landings(root: str, works: Collection[Work], tips: set[str]) -> dict[Work, str]:
    if not (commits := {work.landed_as for work in works if work.landed_as}):
        return {}
    commits = history.filter_existing_commits(root, commits)
    commits -= history.list_commit_parents(root, commits, tips).keys()
    return {work: work.landed_as for work in works if work.landed_as in commits}


def refresh_landed_state(store: Store, tasks: Iterable[Task]) -> None:
    """Record which of `tasks` have landed, and which no longer have, as after a `git reset`.

    Nothing is recorded if the repository or the store cannot be used.
    """
    candidates: dict[str, list[tuple[Task, Change, str | None]]] = defaultdict(list)
    for task in tasks:
        if task.discarded_at or not (task.verdict or task.status == "succeeded"):
            continue
        view = build_task_view(store, task)
        is_finished = task.verdict or view.state == "reported"
        is_cleaned = task.landed_at and not view.worktree
        if is_finished and not is_cleaned and view.repository and view.base and view.commit:
            # A script's worker can have the commits of several tasks on its branch.
            branch = view.branch if task.launch and view.commits else None
            candidates[view.repository].append((task, Change(view.base, view.commit), branch))
    for root, root_candidates in candidates.items():
        with suppress(TravisError, OSError):
            if Path(root, ".git").exists():
                _refresh_repository(store, root, root_candidates)


def _refresh_repository(
    store: Store, root: str, candidates: list[tuple[Task, Change, str | None]]
) -> None:
    if not (tips := history.list_branch_tips(root)).commits:
        return
    task_works = []
    for task, change, branch in candidates:
        change = Change(change.base, tips.get_tip(branch) or change.commit)
        if change.commit != change.base:
            task_works.append((task, describe_work(store, task, change)))
    landed = find_landed_work(store, root, tips, [work for _, work in task_works])
    for task, work in task_works:
        if (work in landed) != bool(task.landed_at):
            _record_landed_state(store, task, work, landed)


def _record_landed_state(store: Store, task: Task, work: Work, landed: Mapping[Work, str]) -> None:
    with store.write_transaction():
        if store.get(Task, task.id) != task:  # it was landed or reopened meanwhile
            return
        if work in landed:
            store.update(task, landed_at=get_timestamp(), landed_as=landed[work])
        else:
            store.update(task, landed_at=None)
