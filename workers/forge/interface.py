"""What Travis needs from a forge. `github.py` is the only implementation."""

from typing import Literal, Protocol

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.pull_requests import CheckState


class RateLimitError(TravisError):
    """No request may be sent for `retry_seconds`."""

    def __init__(self, host: str, retry_seconds: float) -> None:
        super().__init__(
            ErrorCode.FORGE_UNAVAILABLE,
            f"The rate limit of {host} is reached. It allows requests again in "
            f"{retry_seconds:,.0f} s.",
        )
        self.retry_seconds = retry_seconds


class RepositoryInfo(msgspec.Struct, frozen=True):
    default_branch: str | None  # None if the repository is empty
    can_push: bool


class Comment(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    url: str
    body: str
    author: str | None  # None for a bot or a deleted account
    is_by_viewer: bool = False  # written by the account that is logged in
    can_author_push: bool | None = None  # None if the forge must be asked


class Issue(msgspec.Struct, frozen=True, kw_only=True):
    number: int
    url: str
    title: str
    body: str
    is_open: bool
    comments: list[Comment]


class Check(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    state: CheckState
    summary: str = ""
    job_id: str | None = None  # set if the forge has a log for it


class Discussion(msgspec.Struct, frozen=True, kw_only=True):
    """An unresolved review thread, or a review that requests changes, which has no `path`."""

    id: str  # the argument of `Forge.post_reply`
    comments: list[Comment]
    path: str | None = None
    line: int | None = None
    diff_hunk: str = ""


class PullRequestLink(msgspec.Struct, frozen=True):
    number: int
    url: str


class PullRequestSnapshot(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    state: Literal["open", "merged", "closed"]
    body: str
    base_branch: str
    head_commit: str  # the commit of `checks`; it can lag behind the branch
    merge_commit: str | None = None
    has_conflict: bool | None = False  # None while the forge computes it
    checks: list[Check] = []
    can_read_checks: bool = True  # False if the login may not read all of them
    discussions: list[Discussion] = []


class Forge(Protocol):
    """One repository. Every method blocks.

    A failure raises `forge_refused` if a retry cannot succeed, and otherwise `forge_unavailable`.
    """

    def fetch_repository(self) -> RepositoryInfo: ...

    def fetch_issue(self, number: int) -> Issue: ...

    def has_write_access(self, comment: Comment) -> bool:
        """Return whether the author of `comment` is the user, or can push to the repository."""

    def find_pull_request(self, head_repository: str, branch: str) -> PullRequestLink | None:
        """Return the pull request from `branch` of `head_repository`, in any state."""

    def create_pull_request(
        self, head_repository: str, branch: str, base_branch: str, title: str, body: str
    ) -> PullRequestLink: ...

    def fetch_pull_request(self, number: int) -> PullRequestSnapshot: ...

    def update_body(self, pull_request_id: str, body: str) -> None: ...

    def fetch_job_log(self, job_id: str) -> str | None:
        """Return the log, or None if it has expired or is not available yet."""

    def list_replies(self, discussion_id: str) -> list[Comment]:
        """Return every comment in the location to which `post_reply` adds one."""

    def post_reply(self, discussion_id: str, body: str) -> None: ...
