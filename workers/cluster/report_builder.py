"""Collect, on a machine, what a worker has done since its previous report."""

import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from msgspec import UNSET
from msgspec.structs import replace

from travis.git import GitError, run_git
from travis.mailbox.budget import get_usage_difference
from travis.mailbox.delivery import NOTIFIER_CONSUMER, list_unread_messages
from travis.mailbox.records import (
    BaseFailure,
    Contribution,
    Delivery,
    DispatchKey,
    Message,
    Task,
    Worker,
)
from travis.mailbox.store import NOT_NULL, Store
from travis.workers.cluster import bundles, checkpoints
from travis.workers.cluster.messages import SessionChunk, SlotReport, StartWorker, WorkerAttributes
from travis.workers.git import snapshots, worktrees
from travis.workers.tasks import baseline_failures
from travis.workers.tasks.activity_log import ActivityReader

# Working time and the files of a long command are reported this often. All else is sent at once.
_HEARTBEAT_SECONDS = 10


class ReportBuilder:
    """Each report starts where the previous one ended, so none may be dropped."""

    def __init__(self, store: Store, command: StartWorker) -> None:
        self.reported_usage = command.seed.task.spend
        self._store = store
        self._worker = store.get(Worker, command.seed.worker.id)
        self._root = Path(self._worker.launch.repository)
        self._activity_reader = ActivityReader(store, self._worker.task_id, tail_bytes=0)
        self._sequence = 0
        self._reported_ids = {message.id for message in command.seed.records.messages}
        self._has_reported_attributes = False
        self._was_in_turn = False
        self._wait, self._contributions = command.seed.task.wait, command.seed.task.contributions
        self._base_failures: list[BaseFailure] = []
        self._session_offset = len(command.session)
        self._branch_tip, self._checkpoint = command.branch_tip, command.checkpoint
        self._tree = run_git(
            self._root, "rev-parse", f"{self._checkpoint or self._branch_tip}^{{tree}}"
        )
        self._shared_commits = set(filter(None, [command.branch_tip, command.checkpoint]))
        self._heartbeat_time = time.monotonic()

    def build_report(self, is_required: bool) -> SlotReport | None:
        """Return the next report, or None if there is nothing to send and it is not required.

        The replica is read first, then the session, then the files. A resumed worker's files thus
        have every edit in its session, and its session every message that it acknowledged.
        """
        worker, report = self._read_replica()
        session = self._read_session(worker)
        is_heartbeat = (
            worker.in_turn and time.monotonic() > self._heartbeat_time + _HEARTBEAT_SECONDS
        )
        has_turn_changed = worker.in_turn != self._was_in_turn
        has_updates = replace(report, usage=replace(report.usage, seconds=0)) != SlotReport(
            sequence=report.sequence, is_in_turn=report.is_in_turn
        )
        if not (is_required or is_heartbeat or has_turn_changed or has_updates or session):
            return None
        report = replace(report, session=session)
        if is_required or is_heartbeat or has_turn_changed or session or report.messages:
            report = self._add_commits(report)
            self._heartbeat_time = time.monotonic()
        self._sequence, self._was_in_turn = report.sequence, worker.in_turn
        self.reported_usage += report.usage
        return report

    def _read_replica(self) -> tuple[Worker, SlotReport]:
        store, worker_id = self._store, self._worker.id
        with store.read_transaction():
            worker, task = store.get(Worker, worker_id), store.get(Task, self._worker.task_id)
            keys = self._filter_unreported(store.find(DispatchKey))
            messages = self._filter_unreported(store.find(Message, sender="worker"))
            deliveries = store.find(Delivery, consumer=worker_id, acknowledged_at=NOT_NULL)
            notices = self._filter_unreported(
                list_unread_messages(store, task.run_id, NOTIFIER_CONSUMER)
            )
        wait, self._wait = UNSET if task.wait == self._wait else task.wait, task.wait
        return worker, SlotReport(
            sequence=self._sequence + 1,
            attributes=self._read_new_attributes(worker),
            keys=keys,
            messages=messages,
            acknowledged_ids=[row.message_id for row in self._filter_unreported(deliveries)],
            usage=get_usage_difference(task.spend, self.reported_usage),
            is_in_turn=worker.in_turn,
            wait=wait,
            wait_notices=notices,
            contributions=self._read_new_contributions(task),
            activity=self._activity_reader.read_new_entries(),
            base_failures=self._read_new_base_failures(),
        )

    def _filter_unreported[T: (DispatchKey, Message, Delivery)](self, records: list[T]) -> list[T]:
        new_records = [record for record in records if record.id not in self._reported_ids]
        self._reported_ids.update(record.id for record in new_records)
        return new_records

    def _read_new_attributes(self, worker: Worker) -> WorkerAttributes | None:
        if self._has_reported_attributes or worker.host != "process":
            return None
        self._has_reported_attributes = True
        # An external agent keeps its conversation in its own files, which stay on this machine.
        is_portable = worker.session_path is not None
        return WorkerAttributes(
            resumable=worker.resumable and is_portable,
            session_id=worker.session_id if is_portable else None,
            model=worker.model,
            sandbox=worker.sandbox,
        )

    def _read_new_contributions(self, task: Task) -> list[Contribution]:
        # One that a fallback has just added is recorded by the coordinator's own switch.
        contributions = task.contributions[: len(self._contributions)]
        has_changed, self._contributions = contributions != self._contributions, contributions
        return contributions if has_changed else []

    def _read_new_base_failures(self) -> list[BaseFailure]:
        if self._base_failures:
            return []
        self._base_failures = baseline_failures.load_failures(
            self._store, self._worker.id, self._worker.task_id
        )
        return self._base_failures

    def _read_session(self, worker: Worker) -> SessionChunk | None:
        if worker.session_path is None:
            return None
        path, offset = Path(worker.session_path), self._session_offset
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read()
        if not (complete_lines := data[: data.rfind(b"\n") + 1]):
            return None
        self._session_offset += len(complete_lines)
        return SessionChunk(path.name, offset, complete_lines)

    def _add_commits(self, report: SlotReport) -> SlotReport:
        branch_tip = worktrees.get_branch_tip(self._root, self._worker.launch.branch)
        if branch_tip and branch_tip != self._branch_tip:
            report = replace(report, branch_tip=branch_tip, previous_tip=self._branch_tip)
            self._branch_tip = branch_tip
        tree = self._write_tree()
        if tree and (tree != self._tree or report.branch_tip):
            self._tree = tree
            self._checkpoint = checkpoints.commit_checkpoint(
                self._root, tree, self._branch_tip, self._checkpoint
            )
            report = replace(report, checkpoint=self._checkpoint)
        commits = [report.branch_tip, report.checkpoint, *(m.commit for m in report.messages)]
        if not (new_commits := set(filter(None, commits)) - self._shared_commits):
            return report
        with TemporaryFile() as file:
            bundles.write_bundle(self._root, new_commits, self._shared_commits, file)
            self._shared_commits |= new_commits
            return replace(report, bundle=file.read())

    def _write_tree(self) -> str | None:
        """Return None before the set-up has ended, since its files are not the worker's."""
        worktree = worktrees.find_worktree(self._root / ".git", Path(self._worker.workspace))
        if not (worktree and snapshots.get_marker_path(worktree, "set-up").exists()):
            return None
        with suppress(GitError):  # a running command removed a file; the next report retries
            return worktrees.write_worktree_tree(str(self._root), Path(self._worker.workspace))
        return None
