"""The records of a task's pull request, and of the events on it that were sent to the worker."""

from typing import Literal

from travis.mailbox.records import EmbeddedStruct, Record

# `pending`: not opened yet. `stopped`: no longer pushed to or watched, whatever the forge shows.
PullRequestState = Literal["pending", "open", "merged", "closed", "stopped"]
CheckState = Literal["passed", "failed", "pending", "cancelled"]
EventKind = Literal["check", "comment", "conflict", "commits"]

ACTIVE_PULL_REQUEST_STATES: tuple[PullRequestState, ...] = ("pending", "open")


class ForgeRemote(EmbeddedStruct, frozen=True, kw_only=True):
    """A git remote, and the repository on a forge that it points to."""

    name: str
    host: str
    repository: str  # OWNER/NAME


class PullRequestTarget(EmbeddedStruct, frozen=True, kw_only=True):
    base_remote: ForgeRemote
    base_branch: str
    push_remote: ForgeRemote  # differs from `base_remote` for a fork


class Push(EmbeddedStruct, frozen=True, kw_only=True):
    """Two commits with the same tree. They differ if signing or a message required a new one."""

    accepted_commit: str
    pushed_commit: str


class PullRequest(Record, frozen=True, kw_only=True):
    """The user's request to publish a task. Only the run's conductor acts on it."""

    table = "pull_requests"
    run_id: str
    task_id: str
    target: PullRequestTarget
    branch: str
    round_limit: int
    round_count: int = 0
    state: PullRequestState = "pending"
    number: int | None = None
    url: str | None = None
    intended_push: Push | None = None  # recorded before `git push` runs
    last_push: Push | None = None
    attempted_verdict_id: str | None = None  # the last verdict whose publication was attempted
    described_verdict_id: str | None = None  # the verdict that the body describes
    body_hash: str | None = None  # of the body as posted, to detect another person's edit
    checks: CheckState | None = None  # None if the forge reports no check
    unresolved_thread_count: int = 0
    has_conflict: bool = False
    problem: str | None = None  # why it cannot progress
    poll_interval: float = 0
    next_poll_time: float = 0  # in seconds since the epoch
    retry_time: float = 0  # no request is sent before this time, even for a new verdict


class PullRequestEvent(Record, frozen=True, kw_only=True):
    """Stored in the transaction that queues its dispatch, so that it is handled exactly once.

    Its id is derived from the event, so the same event always has the same id.
    """

    table = "pull_request_events"
    run_id: str
    task_id: str
    kind: EventKind
    round: int
    base_commit: str  # the accepted commit at the start of the round
    discussion_id: str | None = None  # where a `comment` event is answered
    comment_url: str | None = None
    reply_number: int | None = None  # the number by which the worker refers to the comment
    replied_at: str | None = None
