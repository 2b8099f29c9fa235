"""The effects on a pull request: push, open, reply and update the body.

Each can be repeated after a crash, because it first checks whether it has already happened.
"""

import time
from collections.abc import Mapping
from pathlib import Path

from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.mailbox.pull_requests import (
    ACTIVE_PULL_REQUEST_STATES,
    PullRequest,
    PullRequestEvent,
    Push,
)
from travis.mailbox.records import Message, Task, get_timestamp
from travis.mailbox.store import NOT_NULL, Store
from travis.workers.forge import messages
from travis.workers.forge.github import open_forge
from travis.workers.forge.interface import PullRequestLink, PullRequestSnapshot
from travis.workers.forge.push_commit import build_push_commit
from travis.workers.forge.remotes import RemoteRepository
from travis.workers.git.commits import is_ancestor
from travis.workers.paths import hash_text
from travis.workers.tasks import activity_log
from travis.workers.tasks.commit_messages import format_commit_message
from travis.workers.tasks.views import TaskView, get_effective_task


class Publisher:
    """Acts on `record`, which it keeps equal to the stored one. `env` is for gh and git."""

    def __init__(
        self, store: Store, record: PullRequest, root: Path, env: Mapping[str, str]
    ) -> None:
        self.store, self.record, self.root = store, record, root
        base_remote, push_remote = record.target.base_remote, record.target.push_remote
        self.forge = open_forge(base_remote.host, base_remote.repository, env)
        self.base_remote = RemoteRepository(root, base_remote.name, env)
        self._push_remote = RemoteRepository(root, push_remote.name, env)

    def save_fields(self, **fields: object) -> None:
        with self.store.write_transaction():
            self.record = self.store.update(self.store.get(PullRequest, self.record.id), **fields)

    def require_active(self) -> None:
        """Raise `cancelled` if the user has stopped the watch."""
        state = self.store.get(PullRequest, self.record.id).state
        require(state in ACTIVE_PULL_REQUEST_STATES, ErrorCode.CANCELLED, f"It is {state}.")

    def log_status(self, text: str) -> None:
        activity_log.append_entry(self.store, self.record.task_id, "status", text)

    def fetch_base_tip(self) -> str:
        target = self.record.target
        if tip := self.base_remote.fetch_branch(target.base_branch):
            return tip
        raise TravisError(
            ErrorCode.FORGE_REFUSED,
            f"{target.base_remote.repository} no longer has the branch {target.base_branch}.",
        )

    def fetch_branch_tip(self) -> str | None:
        tip = self._push_remote.fetch_branch(self.record.branch)
        self.record_completed_push(tip)
        return tip

    def record_completed_push(self, branch_tip: str | None) -> None:
        """Record the intended push as done if `branch_tip` contains it."""
        push = self.record.intended_push
        if push and branch_tip and is_ancestor(self.root, push.pushed_commit, branch_tip):
            self.save_fields(last_push=push, intended_push=None)

    def push_commit(self, view: TaskView, branch_tip: str | None) -> None:
        """Push the accepted commit of `view` onto `branch_tip`, the remote branch's last commit."""
        assert view.accepted and view.commit
        push = self.record.intended_push
        # A new commit would get another id, and an earlier push of this one may still arrive.
        is_reusable = (
            push is not None
            and push.accepted_commit == view.commit
            and is_ancestor(self.root, branch_tip or push.pushed_commit, push.pushed_commit)
        )
        if push is None or not is_reusable:
            message = format_commit_message(view.title or view.name, view.body or "")
            base_tip, closed_issue = self.fetch_base_tip(), self._find_closed_issue(view)
            commit = build_push_commit(
                self.root, view.commit, base_tip, branch_tip, message, closed_issue
            )
            push = Push(accepted_commit=view.commit, pushed_commit=commit)
            self.save_fields(intended_push=push)
        if push.pushed_commit != branch_tip:
            self.require_active()
            self._push_remote.push_commit(push.pushed_commit, self.record.branch, branch_tip)
            remote_name = self.record.target.push_remote.name
            self.log_status(
                f"Pushed {push.pushed_commit[:10]} to {remote_name}/{self.record.branch}."
            )
        self.save_fields(last_push=push, intended_push=None)

    def open_pull_request(self, view: TaskView, verdict_id: str) -> None:
        link = self._find_pull_request() or self._create_pull_request(view, verdict_id)
        with self.store.write_transaction():
            self.save_fields(number=link.number, url=link.url)
            self.require_active()
            self.save_fields(state="open")
        self.log_status(f"Opened {link.url}")

    def _find_pull_request(self) -> PullRequestLink | None:
        head_repository = self.record.target.push_remote.repository
        return self.forge.find_pull_request(head_repository, self.record.branch)

    def _create_pull_request(self, view: TaskView, verdict_id: str) -> PullRequestLink:
        target, body = self.record.target, self._format_body(view)
        self.require_active()
        self.save_fields(body_hash=_hash_body(body), described_verdict_id=verdict_id)
        try:
            return self.forge.create_pull_request(
                target.push_remote.repository,
                self.record.branch,
                target.base_branch,
                messages.format_title(view, self._find_closed_issue(view)),
                body,
            )
        except TravisError as error:
            # The request of a killed conductor can complete after the search above.
            if error.code == ErrorCode.FORGE_REFUSED and (link := self._find_pull_request()):
                return link
            raise

    def update_body(self, view: TaskView, verdict_id: str, snapshot: PullRequestSnapshot) -> None:
        """Describe the verdict `verdict_id` in the body, unless a person has edited it."""
        if self.record.described_verdict_id == verdict_id:
            return
        body = self._format_body(view)
        if _hash_body(body) != _hash_body(snapshot.body) == self.record.body_hash:
            self.forge.update_body(snapshot.id, body)
        self.save_fields(body_hash=_hash_body(body), described_verdict_id=verdict_id)

    def _format_body(self, view: TaskView) -> str:
        assert self.record.last_push
        keyword = "Fixes" if self._find_closed_issue(view) else "Part of"
        issue_link = view.issue and f"{keyword} {self._format_issue_reference(view.issue)}"
        commit = self.record.last_push.pushed_commit
        return messages.format_body(view, commit, issue_link, self.list_open_dependencies(view))

    def _format_issue_reference(self, issue_url: str) -> str:
        return messages.format_issue_reference(issue_url, self.record.target.base_remote.repository)

    def _find_closed_issue(self, view: TaskView) -> str | None:
        """Return a reference to the task's issue, unless other tasks do part of that issue."""
        if not view.issue:
            return None
        tasks = self.store.find(Task, run_id=view.run_id, parent_id=None)
        task_count = sum(task.definition.issue == view.issue for task in tasks)
        return self._format_issue_reference(view.issue) if task_count == 1 else None

    def list_open_dependencies(self, view: TaskView) -> list[int]:
        """Return the numbers of the open pull requests of the tasks that `view` comes after."""
        records = self.store.find(PullRequest, task_id=tuple(view.after), state="open")
        return [record.number for record in records if record.number]

    def post_replies(self, view: TaskView, settle_seconds: float) -> None:
        """Answer the comments that were sent to the worker. Its accepted commit must be pushed.

        After a crash, the next attempt waits `settle_seconds` for a reply that was being sent.
        """
        for event in self.store.find(
            PullRequestEvent, task_id=view.task_id, discussion_id=NOT_NULL, replied_at=None
        ):
            assert event.discussion_id
            marker = messages.format_marker(event.id)
            try:
                replies = self.forge.list_replies(event.discussion_id)
                if not any(reply.is_by_viewer and marker in reply.body for reply in replies):
                    self.require_active()
                    self.save_fields(retry_time=time.time() + settle_seconds)
                    self.forge.post_reply(event.discussion_id, self._format_reply(view, event))
                    self.log_status(f"Replied to {event.comment_url}")
            except TravisError as error:
                if error.code != ErrorCode.FORGE_REFUSED:
                    raise
                self.log_status(f"Cannot reply to {event.comment_url}: {error}")
            self.store.update(event, replied_at=get_timestamp())

    def _format_reply(self, view: TaskView, event: PullRequestEvent) -> str:
        assert self.record.last_push and event.reply_number and event.comment_url
        task = get_effective_task(self.store, self.store.get(Task, view.task_id))
        packets = self.store.find(Message, task_id=task.id, kind="handoff")
        worker_texts = [
            text
            for packet in packets
            for text in (packet.payload["summary"], *packet.payload["evidence"])
        ]
        answer = messages.find_answer(worker_texts, event.reply_number)
        commit = self.record.last_push.pushed_commit if view.commit != event.base_commit else None
        return messages.format_reply(event.id, event.comment_url, answer, view, commit)


def _hash_body(body: str) -> str:
    return hash_text(" ".join(body.split()))
