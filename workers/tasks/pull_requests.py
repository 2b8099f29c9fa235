"""Read the stored state of pull requests. This module neither imports nor contacts a forge."""

import math
import time

import msgspec

from travis.mailbox.pull_requests import (
    ACTIVE_PULL_REQUEST_STATES,
    CheckState,
    PullRequest,
    PullRequestState,
)
from travis.mailbox.records import Task, Verdict
from travis.mailbox.store import Store
from travis.text import format_count


class PullRequestView(msgspec.Struct, kw_only=True, rename="camel"):
    state: PullRequestState
    number: int | None
    url: str | None
    branch: str
    base_branch: str
    commit: str | None  # the last one that Travis pushed
    is_up_to_date: bool  # it is open or merged, and has the task's accepted work
    checks: CheckState | None
    unresolved_thread_count: int
    has_conflict: bool
    round_count: int
    round_limit: int
    problem: str | None

    def format_label(self) -> str:
        """Return a label such as "PR #7 open"."""
        number = f" #{self.number}" if self.number else ""
        state = "unwatched" if self.number and self.state == "stopped" else self.state
        return f"PR{number} {state}"

    def format_progress(self) -> str:
        """Return a summary such as "CI failed, 2 unresolved threads, round 1 of 5"."""
        if self.state != "open":
            return ""
        thread_count = self.unresolved_thread_count
        parts = [
            f"CI {self.checks}" if self.checks else "no CI result",
            format_count(thread_count, "unresolved thread") if thread_count else "",
            f"conflicts with {self.base_branch}" if self.has_conflict else "",
            f"round {self.round_count} of {self.round_limit}" if self.round_count else "",
        ]
        return ", ".join(filter(None, parts))

    def format_lines(self) -> list[str]:
        summary = ", ".join(filter(None, (self.format_label(), self.format_progress())))
        return list(filter(None, (summary.removeprefix("PR "), self.url, self.problem)))


def build_pull_request_view(
    store: Store, pull_request_id: str, accepted_commit: str | None
) -> PullRequestView:
    record = store.get(PullRequest, pull_request_id)
    push = record.last_push
    return PullRequestView(
        state=record.state,
        number=record.number,
        url=record.url,
        branch=record.branch,
        base_branch=record.target.base_branch,
        commit=push.pushed_commit if push else None,
        is_up_to_date=record.state in ("open", "merged")
        and bool(push and push.accepted_commit == accepted_commit),
        checks=record.checks,
        unresolved_thread_count=record.unresolved_thread_count,
        has_conflict=record.has_conflict,
        round_count=record.round_count,
        round_limit=record.round_limit,
        problem=record.problem,
    )


def list_watched_pull_requests(store: Store, run_id: str) -> list[PullRequest]:
    """Return those that need the run's conductor: open, or accepted and still to be opened."""
    records = store.find(PullRequest, run_id=run_id, state=ACTIVE_PULL_REQUEST_STATES)
    return [record for record in records if _is_watched(store, record)]


def _is_watched(store: Store, record: PullRequest) -> bool:
    if record.state == "pending":
        return store.get(Task, record.task_id).is_accepted
    return record.state == "open"


def find_active_pull_request(store: Store, task: Task) -> PullRequest | None:
    """Return the pull request to which accepted work of `task`, or of its race, is pushed."""
    task = store.get(Task, task.parent_id) if task.parent_id else task
    if not task.pull_request_id:
        return None
    return store.find_last(PullRequest, id=task.pull_request_id, state=ACTIVE_PULL_REQUEST_STATES)


def stop_watch(store: Store, task: Task) -> bool:
    """Stop pushing to and polling the pull request of `task`. Return False if it had no watch."""
    with store.write_transaction():
        record = find_active_pull_request(store, task) if task.pull_request_id else None
        if record is None or not _is_watched(store, record):
            return False
        store.update(record, state="stopped", problem=None)
        store.update(task)  # so that the dashboard reloads the task
        return True


def has_new_verdict(store: Store, record: PullRequest) -> bool:
    """Return whether the task has ended with a verdict that no poll has acted on."""
    verdict = store.find_last(Verdict, task_id=record.task_id)
    is_final = verdict is not None and store.get(Task, record.task_id).verdict is not None
    return bool(is_final and verdict and verdict.id != record.attempted_verdict_id)


def is_publishing(store: Store, record: PullRequest) -> bool:
    """Return whether a command that follows the run should wait for the next poll of `record`."""
    is_rate_limited = record.problem is not None and record.retry_time > time.time()
    is_watched = _is_watched(store, record)
    return is_watched and not is_rate_limited and has_new_verdict(store, record)


def find_next_poll(store: Store, run_id: str) -> tuple[PullRequest | None, float]:
    """Return the pull request of `run_id` to poll next, and the time at which that is due."""
    with store.read_transaction():
        polls = [
            (r, max(r.retry_time, 0 if has_new_verdict(store, r) else r.next_poll_time))
            for r in list_watched_pull_requests(store, run_id)
        ]
    return min(polls, key=lambda poll: poll[1], default=(None, math.inf))
