"""Decide what on a pull request needs the worker, and send it back as one round."""

from collections.abc import Callable, Sequence

from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.git import list_changes, run_git
from travis.mailbox.budget import format_limit_message
from travis.mailbox.pull_requests import PullRequest, PullRequestEvent
from travis.mailbox.records import MAX_ROUNDS, Task
from travis.mailbox.store import Store
from travis.text import format_count, format_name_list
from travis.workers.forge import feedback
from travis.workers.forge.feedback import Feedback
from travis.workers.forge.interface import PullRequestSnapshot
from travis.workers.forge.publisher import Publisher
from travis.workers.git.commits import is_ancestor
from travis.workers.paths import shorten_id
from travis.workers.tasks import budgets, verdicts
from travis.workers.tasks.path_ownership import find_unowned_paths
from travis.workers.tasks.views import TaskView, get_effective_task

# Queues a dispatch with a prompt for a task. It is called inside a write transaction.
type SendBack = Callable[[Store, Task, str], None]

_FEEDBACK_NOUNS = {
    "commits": "update of the branch",
    "conflict": "conflict",
    "check": "failed check",
    "comment": "review comment",
}


def is_still_accepted(store: Store, task_id: str, verdict_id: str) -> bool:
    """Return whether the task is accepted, and `verdict_id` is still its latest verdict."""
    verdict = verdicts.get_latest_verdict(store, task_id)
    return store.get(Task, task_id).is_accepted and verdict is not None and verdict.id == verdict_id


class RoundSender:
    """Starts a round for the task `view`, whose latest verdict is `verdict_id`.

    A method raises `TravisError` with the reason if a round is necessary but cannot start.
    """

    def __init__(
        self, publisher: Publisher, view: TaskView, verdict_id: str, send_back: SendBack
    ) -> None:
        self._publisher, self._store, self._root = publisher, publisher.store, publisher.root
        self._view, self._verdict_id, self._send_back = view, verdict_id, send_back
        self._short_id = shorten_id(view.task_id)

    @property
    def _record(self) -> PullRequest:
        return self._publisher.record

    @property
    def _task(self) -> Task:
        return self._store.get(Task, self._view.task_id)

    def request_merge(self, branch_tip: str | None) -> bool:
        """Ask the worker to merge `branch_tip`. Return False if its work already contains that."""
        if not (merge_feedback := self._find_foreign_commits(branch_tip)):
            return False
        assert branch_tip
        require(
            merge_feedback.event_id not in self._list_handled_ids(),
            ErrorCode.NEEDS_PERSON,
            f"The worker did not merge {branch_tip[:10]}, which someone else pushed, so its "
            f'work was not pushed. Send it back with `travis234 reply {self._short_id} "..."`.',
        )
        self._start_round([merge_feedback], self._find_base_of_branch(branch_tip))
        return True

    def _find_foreign_commits(self, branch_tip: str | None) -> Feedback | None:
        """Return the request to merge `branch_tip`, if it has commits that the worker lacks."""
        record, accepted_commit = self._record, str(self._view.commit)
        if branch_tip is None:
            require(
                record.number is None,
                ErrorCode.FORGE_REFUSED,
                f"The branch {record.branch} was deleted.",
            )
            return None
        pushed_commit = record.last_push and record.last_push.pushed_commit
        if branch_tip == pushed_commit:
            return None
        is_extended = pushed_commit and is_ancestor(self._root, pushed_commit, branch_tip)
        # After a reset of the branch, the old work contains its tip too.
        is_reset = pushed_commit and is_ancestor(self._root, pushed_commit, accepted_commit)
        if is_ancestor(self._root, branch_tip, accepted_commit) and (is_extended or not is_reset):
            return None
        require(
            record.number and is_extended,
            ErrorCode.NEEDS_PERSON,
            f"Someone else has set {record.branch} to {branch_tip[:10]}, which lacks the commits "
            "that Travis pushed. Nothing is pushed until the work is rebased onto that commit: "
            f'`travis234 reply {self._short_id} "..."`.',
        )
        return feedback.build_commits_feedback(record.id, branch_tip, accepted_commit)

    def _find_base_of_branch(self, branch_tip: str) -> str:
        """Return the task's base once it has merged `branch_tip`, which may have a newer base."""
        base = str(self._view.base)
        merge_base = run_git(self._root, "merge-base", self._publisher.fetch_base_tip(), branch_tip)
        if is_ancestor(self._root, base, merge_base):
            base = merge_base
        # The gate would tell the worker to undo such a change.
        changes = list_changes(self._root, base, branch_tip)
        unowned_paths = find_unowned_paths(self._task.definition.ownership, changes)
        require(
            not unowned_paths,
            ErrorCode.NEEDS_PERSON,
            f"Someone else's commits change {format_name_list(unowned_paths)}, which the task "
            "does not own, so its worker cannot continue the pull request.",
        )
        return base

    def _list_events(self) -> list[PullRequestEvent]:
        return self._store.find(PullRequestEvent, task_id=self._view.task_id)

    def _list_handled_ids(self) -> set[str]:
        return {event.id for event in self._list_events()}

    def send_feedback(self, snapshot: PullRequestSnapshot) -> None:
        """Send the failed checks, comments and conflict of `snapshot` that are not handled."""
        record, forge = self._record, self._publisher.forge
        assert record.last_push
        branch_tip: str | None = record.last_push.pushed_commit
        if snapshot.head_commit != branch_tip:
            branch_tip = self._publisher.fetch_branch_tip()
        if snapshot.head_commit != branch_tip:
            return  # the forge has not processed the last push yet
        handled_ids = self._list_handled_ids()
        last_reply_number = max((e.reply_number or 0 for e in self._list_events()), default=0)
        items = [
            *feedback.collect_check_feedback(forge, record.id, snapshot, handled_ids),
            *feedback.collect_comment_feedback(
                forge.has_write_access,
                record.id,
                snapshot.discussions,
                handled_ids,
                last_reply_number,
            ),
        ]
        new_base = self._find_conflicting_base(snapshot)
        if new_base:
            conflict = feedback.build_conflict_feedback(record.id, snapshot.head_commit, new_base)
            items = items if conflict.event_id in handled_ids else [conflict, *items]
        if not items:
            self._require_no_remaining_failure(snapshot, handled_ids)
            return
        # The branch can move while the logs are read, and the push checks it again.
        if merge_feedback := self._find_foreign_commits(branch_tip):
            branch_base = self._find_base_of_branch(snapshot.head_commit)
            items, new_base = [merge_feedback, *items], new_base or branch_base
        self._start_round(items, new_base)

    def _find_conflicting_base(self, snapshot: PullRequestSnapshot) -> str | None:
        # The conflict may be in a dependency's changes, which its own worker resolves.
        if not snapshot.has_conflict or self._publisher.list_open_dependencies(self._view):
            return None
        base_tip = self._publisher.fetch_base_tip()
        # The forge computes `has_conflict` in the background, so it can be stale.
        return None if is_ancestor(self._root, base_tip, snapshot.head_commit) else base_tip

    def _require_no_remaining_failure(
        self, snapshot: PullRequestSnapshot, handled_ids: set[str]
    ) -> None:
        require(
            snapshot.can_read_checks,
            ErrorCode.NEEDS_PERSON,
            "gh's token may not read the CI results, so a failed check is not sent to the worker. "
            "Use `gh auth login`, or a classic token with the scope `repo`.",
        )
        head_commit = snapshot.head_commit
        failed_names = [
            check.name
            for check in snapshot.checks
            if check.state == "failed"
            and feedback.derive_event_id(self._record.id, "check", head_commit, check.name)
            in handled_ids
        ]
        require(
            not failed_names,
            ErrorCode.NEEDS_PERSON,
            f"The worker changed nothing for {format_count(len(failed_names), 'failed check')}. "
            f'Rerun CI, or send it back with `travis234 reply {self._short_id} "..."`.',
        )

    def _require_remaining_round(self) -> None:
        record, task = self._record, get_effective_task(self._store, self._task)
        require(
            task.prompt_count < MAX_ROUNDS,
            ErrorCode.ROUND_LIMIT_REACHED,
            f"There is new feedback, but the task has used all {MAX_ROUNDS} of its prompts.",
        )
        require(
            record.round_count < record.round_limit,
            ErrorCode.ROUND_LIMIT_REACHED,
            f"There is new feedback, but the limit of {format_count(record.round_limit, 'round')} "
            f"is reached. To allow more, run `travis234 land {self._short_id} --pr`.",
        )
        if limit := budgets.check_accounts(budgets.get_accounts(self._store, task.id)):
            target_id = shorten_id(task.run_id) if limit.scope == "run" else self._short_id
            raise TravisError(
                ErrorCode.LIMIT_REACHED,
                f"There is new feedback. {format_limit_message(limit)} "
                f"Raise the limit with `travis234 resume {target_id}`.",
            )

    def _start_round(self, items: Sequence[Feedback], new_base: str | None) -> None:
        """Send `items` to the worker and record them as handled, in one transaction."""
        store, record = self._store, self._record
        assert record.number and self._view.commit
        with store.write_transaction():
            self._publisher.require_active()
            task = self._task
            if not is_still_accepted(store, task.id, self._verdict_id):
                return  # the user has sent it back since this poll started
            self._require_remaining_round()
            if new_base:  # the gate then judges only what differs from the new base
                store.update(get_effective_task(store, task), base=new_base)
            handled_ids = self._list_handled_ids()
            for item in items:
                if item.event_id not in handled_ids:
                    store.add(self._build_event(item))
            self._send_back(store, task, feedback.format_round_prompt(record.number, items))
            self._publisher.save_fields(round_count=record.round_count + 1)
        kinds = [item.kind for item in items]
        counts = [format_count(kinds.count(k), _FEEDBACK_NOUNS[k]) for k in dict.fromkeys(kinds)]
        self._publisher.log_status(
            f"Pull request #{record.number}: {', '.join(counts)}. "
            f"Sent back for round {record.round_count + 1} of {record.round_limit}."
        )

    def _build_event(self, item: Feedback) -> PullRequestEvent:
        return PullRequestEvent(
            id=item.event_id,
            run_id=self._view.run_id,
            task_id=self._view.task_id,
            kind=item.kind,
            round=self._record.round_count + 1,
            base_commit=str(self._view.commit),
            discussion_id=item.discussion_id,
            comment_url=item.comment_url,
            reply_number=item.reply_number,
        )
