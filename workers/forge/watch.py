"""One poll of a pull request: publish what the gate accepted, and send feedback to the worker.

The watch has no state outside the store, so any conductor can make the next poll.
"""

import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.mailbox.pull_requests import PullRequest
from travis.mailbox.records import Run, Task, get_timestamp
from travis.mailbox.store import Store
from travis.workers.forge import feedback
from travis.workers.forge.interface import PullRequestSnapshot, RateLimitError
from travis.workers.forge.publisher import Publisher
from travis.workers.forge.rounds import RoundSender, SendBack, is_still_accepted
from travis.workers.git.commits import is_ancestor
from travis.workers.paths import shorten_id
from travis.workers.tasks import activity_log, verdicts
from travis.workers.tasks.pull_requests import list_watched_pull_requests
from travis.workers.tasks.views import build_task_view

_MAX_BACKOFF_FACTOR = 20
# A request makes the forge look for conflicts, and the result lasts only until the base moves.
_UNKNOWN_CONFLICT_BACKOFF_FACTOR = 4
# Reading, opening or pushing to a pull request is not retried after one of these.
_PERMANENT_ERROR_CODES = (ErrorCode.FORGE_REFUSED, ErrorCode.SIGNING_FAILED, ErrorCode.NO_WORK)


class WatchConfig(NamedTuple):
    env: Mapping[str, str]  # for gh and git
    poll_seconds: float  # the shortest interval between polls
    send_back: SendBack


def get_next_interval(interval: float, has_changed: bool, poll_seconds: float) -> float:
    """Return the seconds until the next poll: doubled for each poll that finds no change."""
    if has_changed:
        return poll_seconds
    return min(max(2 * interval, poll_seconds), _MAX_BACKOFF_FACTOR * poll_seconds)


def poll_pull_request(store: Store, record: PullRequest, config: WatchConfig) -> str | None:
    """Advance `record`, and schedule its next poll. Return a message for the user, if any."""
    poll = _Poll(store, record, config)
    problem, retry_time, is_transient = None, 0.0, False
    try:
        poll.run()
    except RateLimitError as error:
        problem, retry_time, is_transient = str(error), time.time() + error.retry_seconds, True
    except (TravisError, OSError) as error:
        code = getattr(error, "code", None)
        if code == ErrorCode.CANCELLED:
            return None
        problem, is_transient = str(error), code == ErrorCode.FORGE_UNAVAILABLE
    except Exception as error:  # a crash would repeat at once, with no backoff
        traceback.print_exception(error)
        problem = f"The poll crashed: {error!r}"
    with store.write_transaction():
        polled_record = store.get(PullRequest, record.id)
        if record.attempted_verdict_id and not polled_record.attempted_verdict_id:
            return None  # `land --pr` restarted the watch meanwhile, so this result is out of date
        if poll.is_refused:
            polled_record = store.update(polled_record, state="stopped")
        has_changed = _get_progress(polled_record) != _get_progress(record)
        interval = get_next_interval(record.poll_interval, has_changed, config.poll_seconds)
        if poll.is_conflict_unknown:
            interval = min(interval, _UNKNOWN_CONFLICT_BACKOFF_FACTOR * config.poll_seconds)
        store.update(
            polled_record,
            problem=problem,
            attempted_verdict_id=poll.verdict_id,
            poll_interval=interval,
            next_poll_time=max(retry_time, time.time() + interval),
            retry_time=retry_time,
        )
        if retry_time:  # the limit is the account's
            for other in list_watched_pull_requests(store, record.run_id):
                store.update(other, retry_time=retry_time, problem=problem)
        if has_changed or problem != record.problem:
            store.update(store.get(Task, record.task_id))  # so that the dashboard reloads the task
    return _report_change(store, record, polled_record, problem, is_transient)


def _report_change(
    store: Store,
    record: PullRequest,
    polled_record: PullRequest,
    problem: str | None,
    is_transient: bool,
) -> str | None:
    """Log a new `problem`, and return the message for the user, if any."""
    if problem and problem != record.problem:
        activity_log.append_entry(store, record.task_id, "error", f"Pull request: {problem}")
        return None if is_transient else problem
    if polled_record.state != record.state:
        return f"{polled_record.url} is {polled_record.state}."
    return None


def _get_progress(record: PullRequest) -> tuple[object, ...]:
    return (
        *(record.state, record.last_push, record.round_count),
        *(record.checks, record.unresolved_thread_count, record.has_conflict),
    )


class _Poll:
    """A method raises `TravisError` with the reason if the pull request cannot progress."""

    def __init__(self, store: Store, record: PullRequest, config: WatchConfig) -> None:
        self._store, self._config = store, config
        with store.read_transaction():
            self._root = Path(store.get(Run, record.run_id).repository or "/")
            self._view = build_task_view(store, store.get(Task, record.task_id))
            verdict = verdicts.get_latest_verdict(store, record.task_id)
        self.verdict_id = verdict.id if verdict else ""
        self.is_refused = False  # set if a step failed, and a retry cannot succeed
        self.is_conflict_unknown = False
        self._publisher = Publisher(store, record, self._root, config.env)
        self._short_id = shorten_id(record.task_id)
        self._rounds = RoundSender(self._publisher, self._view, self.verdict_id, config.send_back)

    @property
    def _record(self) -> PullRequest:
        return self._publisher.record

    @property
    def _is_pushed(self) -> bool:
        """Whether the task is accepted, and the branch has its commit."""
        push = self._record.last_push
        return bool(self._view.accepted and push and push.accepted_commit == self._view.commit)

    def run(self) -> None:
        publisher, view = self._publisher, self._view
        if self._record.number is None:
            if view.accepted:
                self._publish(snapshot=None)
            return
        with self._stop_on_permanent_error():
            snapshot = publisher.forge.fetch_pull_request(self._record.number)
        self._save_snapshot(snapshot)
        if snapshot.state != "open":
            self._end_watch(snapshot)
        elif view.accepted:
            self._publish(snapshot)
        else:
            require(
                not view.verdict,
                ErrorCode.NEEDS_PERSON,
                f"The latest work is {view.verdict}, so it was not pushed.",
            )

    @contextmanager
    def _stop_on_permanent_error(self) -> Iterator[None]:
        try:
            yield
        except TravisError as error:
            if error.code not in _PERMANENT_ERROR_CODES:
                raise
            self.is_refused = True
            command = f"travis234 land {self._short_id} --pr"
            next_step = f"The work is kept. To try again, run `{command}`."
            message = str(error) if error.code == ErrorCode.NO_WORK else f"{error} {next_step}"
            raise TravisError(error.code, message) from None

    def _save_snapshot(self, snapshot: PullRequestSnapshot) -> None:
        self.is_conflict_unknown = snapshot.has_conflict is None
        self._publisher.save_fields(
            target=replace(self._record.target, base_branch=snapshot.base_branch),
            checks=feedback.summarize_checks(snapshot.checks),
            unresolved_thread_count=sum(bool(thread.path) for thread in snapshot.discussions),
            has_conflict=self._record.has_conflict
            if self.is_conflict_unknown
            else snapshot.has_conflict,
        )

    def _publish(self, snapshot: PullRequestSnapshot | None) -> None:
        publisher, was_pushed = self._publisher, self._is_pushed
        with self._stop_on_permanent_error():
            if not (was_pushed or self._push_accepted_commit()):
                return
            if snapshot is None:
                publisher.open_pull_request(self._view, self.verdict_id)
                return
        publisher.post_replies(self._view, self._config.poll_seconds)
        # A body that the forge refuses must not keep feedback from the worker.
        try:
            publisher.update_body(self._view, self.verdict_id, snapshot)
        except TravisError as error:
            if error.code != ErrorCode.FORGE_REFUSED:
                raise
        if was_pushed:
            self._rounds.send_feedback(snapshot)
        else:  # `snapshot` describes the previous commit
            publisher.save_fields(checks=None, has_conflict=False)

    def _push_accepted_commit(self) -> bool:
        """Return False if the worker was asked to merge another person's commits first."""
        view = self._view
        require(
            view.commit and view.commit != view.base,
            ErrorCode.NO_WORK,
            "The task changed nothing, so there is nothing to push.",
        )
        branch_tip = self._publisher.fetch_branch_tip()
        if self._is_pushed:  # by a conductor that was killed
            return True
        if self._rounds.request_merge(branch_tip):
            return False
        self._publisher.push_commit(view, branch_tip)
        return True

    def _end_watch(self, snapshot: PullRequestSnapshot) -> None:
        publisher, store, task_id = self._publisher, self._store, self._view.task_id
        publisher.record_completed_push(snapshot.head_commit)
        has_accepted_work = self._is_pushed and not self._lacks_last_push(snapshot.head_commit)
        if has_accepted_work:
            publisher.post_replies(self._view, self._config.poll_seconds)
        is_merged = snapshot.state == "merged"
        if is_merged:
            with suppress(TravisError):  # the user's next fetch does the same
                publisher.base_remote.update_tracking_branch(snapshot.base_branch)
        with store.write_transaction():
            has_accepted_work &= is_still_accepted(store, task_id, self.verdict_id)
            if is_merged and has_accepted_work:
                task = store.get(Task, task_id)
                store.update(task, landed_at=get_timestamp(), landed_as=snapshot.merge_commit)
            publisher.save_fields(state=snapshot.state)
        publisher.log_status(f"Pull request #{self._record.number} was {snapshot.state}.")
        require(
            has_accepted_work or not is_merged,
            ErrorCode.NEEDS_PERSON,
            f"Pull request #{self._record.number} was merged without the task's latest work, which "
            f"is kept. See `travis234 diff {self._short_id}`, then `land` or `clean --discard` it.",
        )

    def _lacks_last_push(self, head_commit: str) -> bool:
        """Return whether the last push came after the merge at `head_commit`, or was undone."""
        assert self._record.last_push
        pushed_commit = self._record.last_push.pushed_commit
        return head_commit != pushed_commit and is_ancestor(self._root, head_commit, pushed_commit)
