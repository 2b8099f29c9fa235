"""Read from the user's store and repository what a machine needs to know about a task."""

import re
from collections import defaultdict
from pathlib import Path

from travis.git import find_commit
from travis.mailbox import delivery, transitions
from travis.mailbox.budget import get_usage_difference
from travis.mailbox.records import (
    Budget,
    BudgetUsage,
    Dispatch,
    Message,
    Run,
    Task,
    Verdict,
    Worker,
)
from travis.mailbox.store import Store
from travis.workers.cluster import bundles, checkpoints
from travis.workers.cluster.messages import (
    CheckJob,
    Limits,
    MirrorSpec,
    ReplicaSeed,
    StartWorker,
    TaskRecords,
)
from travis.workers.git import worktrees
from travis.workers.tasks.budgets import sum_usage

_COMMIT_ID_PATTERN = re.compile(r"`git merge ([0-9a-f]{40,64})`")
_MAX_NAMED_COMMITS = 10


class RunUsage:
    """A snapshot of a run's usage, read once for the limits of many tasks."""

    def __init__(self, store: Store, run_id: str) -> None:
        self._store = store
        self._run = store.get(Run, run_id)
        has_budget = self._run.budget != Budget()
        self._tasks = store.find(Task, run_id=run_id) if has_budget else []
        self._usage_by_task = defaultdict(BudgetUsage, {t.id: t.spend for t in self._tasks})
        self._total_usage = sum_usage(self._tasks)
        self._unfinished_count = sum(not task.verdict for task in self._tasks)

    def get_limits(self, task_id: str) -> Limits:
        task = self._store.get(Task, task_id)
        attempts = self._store.find(Task, parent_id=task.parent_id) if task.parent_id else [task]
        own_usage = sum((self._usage_by_task[attempt.id] for attempt in attempts), BudgetUsage())
        return Limits(
            task_budget=task.budget,
            run_budget=self._run.budget,
            prompt_count=task.prompt_count,
            prompt_limit=task.prompt_limit,
            other_attempts_usage=sum_usage(other for other in attempts if other.id != task_id),
            other_tasks_usage=get_usage_difference(self._total_usage, own_usage),
            consumer_count=max(len(attempts), min(self._unfinished_count, self._run.jobs or 1)),
        )


def read_task_records(store: Store, worker: Worker) -> TaskRecords:
    with store.read_transaction():
        unread_messages = delivery.list_unread_messages(store, worker.run_id, worker.id)
        return TaskRecords(
            dispatches=store.find(Dispatch, task_id=worker.task_id),
            # A verdict's message holds the output of the hidden checks.
            messages=[
                m for m in store.find(Message, task_id=worker.task_id) if m.kind != "verdict"
            ],
            unread_ids=[message.id for message in unread_messages],
            limits=RunUsage(store, worker.run_id).get_limits(worker.task_id),
        )


def read_seed(store: Store, worker_id: str, mirror: MirrorSpec) -> ReplicaSeed:
    with store.read_transaction():
        worker = store.get(Worker, worker_id)
        return ReplicaSeed(
            mirror_name=mirror.name,
            is_project_trusted=mirror.is_project_trusted,
            run=store.get(Run, worker.run_id),
            task=store.get(Task, worker.task_id),
            worker=worker,
            records=read_task_records(store, worker),
        )


def build_start_command(store: Store, slot: str, worker_id: str, mirror: MirrorSpec) -> StartWorker:
    """Return the command that starts or resumes a worker. Create its branch if that is missing."""
    seed = read_seed(store, worker_id, mirror)
    worker, root = seed.worker, Path(seed.worker.launch.repository)
    if (branch_tip := worktrees.get_branch_tip(root, worker.launch.branch)) is None:
        packet = store.find_last(Message, task_id=worker.task_id, kind=transitions.PACKET_KINDS)
        reported_commit = packet.payload["commit"] if packet else None
        branch_tip = (reported_commit and find_commit(root, reported_commit)) or str(
            worker.launch.base
        )
        bundles.update_refs(root, {f"refs/heads/{worker.launch.branch}": branch_tip})
    session_path = Path(worker.session_path) if worker.session_path else None
    session = session_path.read_bytes() if session_path and session_path.exists() else b""
    return StartWorker(
        slot=slot,
        seed=seed,
        branch_tip=branch_tip,
        checkpoint=checkpoints.find_checkpoint(worker, branch_tip),
        session=session[: session.rfind(b"\n") + 1],
    )


def list_task_commits(task: Task, *other_commits: str | None) -> list[str]:
    return list(dict.fromkeys(filter(None, [task.base, task.start, *other_commits])))


def list_start_commits(command: StartWorker) -> list[str]:
    """Return the commits that a worker needs, with any that its prompt tells it to merge."""
    seed, root = command.seed, Path(command.seed.worker.launch.repository)
    named_ids = set(_COMMIT_ID_PATTERN.findall(seed.records.dispatches[-1].prompt.prompt))
    named_commits = (find_commit(root, id) for id in sorted(named_ids)[:_MAX_NAMED_COMMITS])
    return list_task_commits(seed.task, command.branch_tip, command.checkpoint, *named_commits)


def build_gate_job(store: Store, worker_id: str, packet: Message, mirror: MirrorSpec) -> CheckJob:
    seed = read_seed(store, worker_id, mirror)
    verdicts = store.find(Verdict, task_id=seed.task.id)
    root = Path(seed.worker.launch.repository)
    earlier_commits = [commit for verdict in verdicts if (commit := verdict.findings.commit)]
    pruned_commits = bundles.find_missing_objects(root, earlier_commits) if verdicts else []
    earlier_commits = [commit for commit in earlier_commits if commit not in pruned_commits]
    commits = list_task_commits(seed.task, packet.commit, *earlier_commits)
    return CheckJob(
        seed=seed, commit=str(packet.commit), commits=commits, packet=packet, verdicts=verdicts
    )
