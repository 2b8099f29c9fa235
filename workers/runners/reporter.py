"""Commit a worker's changes, and sign and post its messages.

The private key of a dispatch exists only in the memory of its worker's process.
"""

import secrets
from typing import Final

import msgspec
import trio
from msgspec.structs import replace

from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.git import GitError
from travis.mailbox import delivery, transitions
from travis.mailbox.async_store import AsyncStore
from travis.mailbox.records import (
    Dispatch,
    DispatchKey,
    Message,
    MessageKind,
    Packet,
    Task,
    TextPayload,
    Worker,
)
from travis.mailbox.signing import Signer
from travis.mailbox.store import Store
from travis.redact import redact_registered_secrets, register_secret
from travis.text import replace_surrogates
from travis.workers.config import JOB_AGENTS
from travis.workers.git import commits
from travis.workers.git.commit_policy import apply_commit_policy
from travis.workers.git.workspace import GitWorkspace, IsolatedWorktree
from travis.workers.git.worktrees import WorkspaceRemovedError
from travis.workers.paths import hash_text
from travis.workers.runners.base import TurnResult
from travis.workers.runners.inbox import WorkerInbox
from travis.workers.tasks.changes import list_task_changes, validate_commit
from travis.workers.tasks.claims import parse_claim_lines
from travis.workers.tasks.commit_messages import (
    ChangeDescription,
    complete_description,
    format_commit_message,
    parse_description,
)

_MAX_REPORTED_FILES = 200
_MAX_SUMMARY_LENGTH = 8000
_MAX_BLOCKER_LENGTH = 4096
_APPROVAL_POLL_SECONDS = 1
_NO_OUTPUT_SUMMARY = "The worker stopped without output."


def record_base_commit(store: Store, workspace: GitWorkspace | None, task: Task) -> Task:
    """Return `task` with the workspace's commit and uncommitted changes recorded as its start."""
    if task.base is not None or workspace is None:
        return task
    workspace.begin_turn()
    head = workspace.get_head()
    start_commit = workspace.create_snapshot_commit("Uncommitted when the task began")
    if start_commit == head:
        return store.update(task, base=head, start=None)
    commits.update_private_ref(workspace.root, f"{task.id}-start", start_commit)
    return store.update(task, base=head, start=start_commit)


class Reporter:
    """Reports on one dispatch. The synchronous methods block, so call them in a thread."""

    def __init__(
        self,
        store: Store,
        worker: Worker,
        workspace: GitWorkspace | None,
        inbox: WorkerInbox,
        task: Task,
        dispatch: Dispatch,
        hook_timeout_seconds: float | None,
    ) -> None:
        self.commit_summary = ""  # what the last reported commit holds, for the agent
        self._hook_timeout_seconds = hook_timeout_seconds  # None if the user's hooks do not run
        self.task: Final = task
        self.dispatch: Final = dispatch
        self.capability: Final = secrets.token_hex(24)
        self._store = store
        self._worker = worker
        self._workspace = workspace
        self._inbox = inbox
        self._signer = Signer()
        self._approval_lock = trio.Lock()

    def register_key(self) -> None:
        """Accept the dispatch with this reporter's key, which invalidates any earlier key."""
        key = DispatchKey(
            id=self._signer.public_key,
            dispatch_id=self.dispatch.id,
            worker_id=self._worker.id,
            generation=self._worker.generation,
            capability_hash=hash_text(self.capability),
        )
        transitions.accept_dispatch(self._store, key)
        register_secret(self.capability)

    def post_message(
        self, kind: MessageKind, payload: TextPayload, parent_id: str | None = None
    ) -> Message:
        return self._sign_and_post(
            delivery.build_message(self.task, self.dispatch, "worker", kind, payload, parent_id)
        )

    def ask_question(self, question: TextPayload, parent_id: str | None = None) -> Message:
        task = self._store.get(Task, self.task.id)
        require(
            task.prompt_count < task.prompt_limit,
            ErrorCode.ROUND_LIMIT_REACHED,
            f"Cannot ask a question: the task has used {task.prompt_count} of {task.prompt_limit} "
            'prompts. Continue without an answer, or call `report` with outcome="failed".',
        )
        return self.post_message("question", question, parent_id)

    async def request_approval(self, request: TextPayload) -> str:
        """Post `request`, wait for the user to select one of its choices, and return the choice."""
        store = AsyncStore(self._store)
        async with self._approval_lock:
            with self._store.subscribe(self._worker.id) as subscription:
                message = await trio.to_thread.run_sync(self.post_message, "approval", request)
                while not (answer := await store.find_last(Message, parent_id=message.id)):
                    await subscription.wait_async(_APPROVAL_POLL_SECONDS)
        await store.run(delivery.acknowledge_message, answer.id, self._worker.id)
        return str(answer.payload["prompt"])

    def commit_and_report(
        self,
        packet: Packet,
        description: ChangeDescription | None = None,
        is_inferred: bool = False,
    ) -> Message:
        """Commit the workspace with `description`, and post `packet` with that commit."""
        if (workspace := self._workspace) is None:
            return self.send_packet(packet, None, is_inferred)
        packet, message = self._describe_change(packet, description or ChangeDescription())
        with workspace.share_sandbox():
            packet, commit = self._commit_workspace(workspace, packet, message, is_inferred)
        return self.send_packet(packet, commit, is_inferred)

    def _commit_workspace(
        self, workspace: GitWorkspace, packet: Packet, message: str, is_inferred: bool
    ) -> tuple[Packet, str]:
        """Return `packet` with the changes in `workspace`, and the commit that holds them."""
        commit = workspace.create_snapshot_commit(message)
        problem = workspace.describe_unfinished_operation()
        if packet.outcome == "succeeded" and not problem:
            commit, error = self._apply_commit_policy(commit)
            if error and not is_inferred:
                raise error
            if error:  # the agent's turn is over, so the conductor sends the work back
                packet = replace(packet, commit_problem=replace_surrogates(error.message))
        if packet.outcome == "succeeded" and not is_inferred:
            require(not problem, ErrorCode.INVALID_COMMIT, f"Cannot report yet: {problem}")
            changes = validate_commit(workspace.root, self.task, commit)
        else:  # the gate validates this commit, and reports a violation in its verdict
            changes = list_task_changes(workspace.root, self.task, commit)
        if problem and packet.outcome == "succeeded":
            packet = replace(packet, outcome="failed", summary=problem, blockers=[problem])
        elif is_inferred and not changes:
            packet = replace(packet, outcome="failed")
        should_commit = self.task.definition.commit_policy == "commit"
        # Moving the branch during an unfinished operation would drop the commits left to apply.
        if should_commit and not problem:
            workspace.publish_commit(commit, self.task.id)
        else:
            commits.update_private_ref(workspace.root, self.task.id, commit)
        files = list(map(replace_surrogates, changes))[:_MAX_REPORTED_FILES]
        packet = replace(packet, commit=commit if should_commit else None, changed_files=files)
        return packet, commit

    def _apply_commit_policy(self, commit: str) -> tuple[str, TravisError | None]:
        """Return (`commit` as it should be reported, why it goes back to the agent)."""
        workspace, task = self._workspace, self.task
        # A job has no model that could respond, and the user's own checkout is never rewritten.
        is_job = self._worker.launch.agent in JOB_AGENTS
        if is_job or not (isinstance(workspace, IsolatedWorktree) and task.base):
            return commit, None
        should_commit = task.definition.commit_policy == "commit"
        hook_timeout_seconds = self._hook_timeout_seconds if should_commit else None
        commit, self.commit_summary, error = apply_commit_policy(
            workspace, task.base, commit, hook_timeout_seconds
        )
        return commit, error

    def validate_packet(self, packet: Packet) -> str | None:
        """Validate a `packet` from the worker's shell with git. Return the commit to verify."""
        workspace, policy = self._workspace, self.task.definition.commit_policy
        if workspace is None or packet.outcome == "failed":
            return None
        if packet.commit:
            workspace.import_if_present(packet.commit)
        commit = packet.commit or workspace.create_snapshot_commit(
            self._describe_change(packet, ChangeDescription())[1]
        )
        changes = validate_commit(workspace.root, self.task, commit)
        if policy == "no_commit" and packet.commit not in (None, self.task.base):
            raise TravisError(
                ErrorCode.COMMIT_POLICY,
                f"The packet names commit {packet.commit}, but commitPolicy is no_commit. "
                "Undo the commit, and report `commit` as null.",
            )
        if policy == "commit" and changes and not packet.commit:
            raise TravisError(
                ErrorCode.COMMIT_POLICY,
                "The workspace has changes, but the packet's `commit` is null. "
                "Commit your changes, and report that commit.",
            )
        if packet.commit and changes:
            self._require_acceptable_commit(workspace, commit)
        workspace.publish_branch()
        commits.update_private_ref(workspace.root, self.task.id, commit)
        return commit

    def _require_acceptable_commit(self, workspace: GitWorkspace, commit: str) -> None:
        """Raise unless `commit`, which the agent made and named, passes the policy unchanged."""
        with workspace.share_sandbox():
            new_commit, error = self._apply_commit_policy(commit)
        if error:
            raise error
        require(
            new_commit == commit,
            ErrorCode.COMMIT_POLICY,
            f"Without generated files and with the edits of the user's hooks, {commit} becomes "
            f"{new_commit}. Run `git reset {new_commit}`, and report that commit.",
        )

    def report_inferred_result(self, turn_result: TurnResult) -> None:
        """Post a packet for an agent that did not report. Text without changes is a failure."""
        description, _ = parse_description(turn_result.text)
        summary = turn_result.error or turn_result.text.strip() or _NO_OUTPUT_SUMMARY
        packet = Packet(
            outcome="failed" if turn_result.error else "succeeded",
            summary=summary[:_MAX_SUMMARY_LENGTH],
            blockers=[turn_result.error[:_MAX_BLOCKER_LENGTH]] if turn_result.error else [],
            limit_reached=turn_result.limit_reached or msgspec.UNSET,
            claims=parse_claim_lines(turn_result.text) or msgspec.UNSET,
        )
        try:
            self.commit_and_report(packet, description, is_inferred=True)
        except (GitError, WorkspaceRemovedError, OSError) as error:
            problem = f"The workspace cannot be committed: {error}"
            has_other_error = turn_result.error and turn_result.error not in problem
            summary = f"{packet.summary} {problem}" if has_other_error else problem
            packet = replace(packet, outcome="failed", summary=summary, blockers=[problem])
            self.send_packet(packet, None, is_inferred=True)

    def _describe_change(self, packet: Packet, reported: ChangeDescription) -> tuple[Packet, str]:
        """Return (`packet` with the whole change's title and body, the next commit's message)."""
        earlier_packets = self._store.find(Message, task_id=self.task.id, kind="handoff")
        payload = earlier_packets[-1].payload if earlier_packets else {}
        previous = ChangeDescription(payload.get("title", ""), payload.get("body", ""))
        # An error or a placeholder does not describe the change.
        has_summary = not packet.blockers and packet.summary != _NO_OUTPUT_SUMMARY
        summary = parse_description(packet.summary)[1] if has_summary else ""
        title, body, follow_up_title = complete_description(
            reported, previous, self.task.definition.objective, summary
        )
        packet = replace(packet, title=title, body=body[:_MAX_SUMMARY_LENGTH])
        if not any(earlier.payload["changedFiles"] for earlier in earlier_packets):
            message = format_commit_message(title, body)
        elif follow_up_title:
            message = format_commit_message(follow_up_title)
        else:  # `body` may be the previous commit's, so only new text is used
            message = format_commit_message(title, summary)
        return packet, redact_registered_secrets(message)

    def send_packet(self, packet: Packet, commit: str | None, is_inferred: bool = False) -> Message:
        """Post `packet` with the `commit` that the gate verifies. This ends the dispatch."""
        message = transitions.build_packet_message(self.task, self.dispatch, packet)
        with self._store.write_transaction():
            if not packet.blockers and self._inbox.list_unread(self.dispatch.id):
                raise TravisError(
                    ErrorCode.UNREAD_MAIL,
                    "Cannot report yet: new instructions follow. Read them, then report again.",
                )
            return self._sign_and_post(replace(message, commit=commit, inferred=is_inferred))

    def _sign_and_post(self, message: Message) -> Message:
        return transitions.sign_and_post(self._store, self._signer, message)
