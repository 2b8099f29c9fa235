"""What the coordinator and the machines send each other. No field holds a secret."""

import msgspec
from msgspec import UNSET, UnsetType

from travis.mailbox.records import (
    AgentChoice,
    BaseFailure,
    Budget,
    BudgetUsage,
    Contribution,
    Dispatch,
    DispatchKey,
    GateFindings,
    Message,
    Run,
    Task,
    TaskWait,
    Verdict,
    Worker,
)
from travis.traaviis.verification.decision.experiments import CheckRun
from travis.workers.tasks.activity_log import ActivityEntry


class MirrorSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What a machine's copy of the user's repository needs for one run, besides objects."""

    name: str  # its path below the machine's directory of mirrors
    run_id: str
    base: str
    object_format: str
    shallow_commits: bytes | None
    refs: dict[str, str]  # the user's branches and tags in the history of `base`
    git_settings: dict[str, str]
    is_project_trusted: bool
    untracked_files: dict[str, bytes]  # settings and hooks, by path in the checkout


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """A task's limits, and what other workers have used of those that it shares."""

    task_budget: Budget
    run_budget: Budget
    prompt_count: int
    prompt_limit: int
    other_attempts_usage: BudgetUsage
    other_tasks_usage: BudgetUsage
    consumer_count: int  # how many workers may be using a shared budget at once


class TaskRecords(msgspec.Struct, frozen=True, kw_only=True):
    dispatches: list[Dispatch]
    messages: list[Message]
    unread_ids: list[str]  # the messages that the worker has not acknowledged
    limits: Limits


class ReplicaSeed(msgspec.Struct, frozen=True, kw_only=True):
    """The records from which a machine builds its replica of one task."""

    mirror_name: str
    is_project_trusted: bool
    run: Run
    task: Task
    worker: Worker
    records: TaskRecords


class SlotRequest(msgspec.Struct, frozen=True):
    run_id: str


class StartWorker(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    slot: str
    seed: ReplicaSeed
    branch_tip: str
    checkpoint: str | None
    session: bytes


class UpdateRecords(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    slot: str
    records: TaskRecords


class Acknowledge(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    slot: str
    sequence: int
    limits: Limits


class StopWorker(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    slot: str
    is_superseded: bool = False  # the coordinator accepts no more reports from this slot


# Every command can be repeated without a second effect.
type SlotCommand = StartWorker | UpdateRecords | Acknowledge | StopWorker


class WorkerAttributes(msgspec.Struct, frozen=True, kw_only=True):
    resumable: bool
    session_id: str | None
    model: str | None
    sandbox: str | None


class SessionChunk(msgspec.Struct, frozen=True):
    file_name: str
    offset: int
    data: bytes


class FallbackSwitch(msgspec.Struct, frozen=True):
    agent_choice: AgentChoice
    remaining_fallbacks: list[AgentChoice]
    reason: str


class SlotReport(msgspec.Struct, frozen=True, kw_only=True):
    """What a worker has done since its previous report. It is resent until it is acknowledged."""

    sequence: int
    attributes: WorkerAttributes | None = None  # set once, when the worker is ready
    keys: list[DispatchKey] = []
    messages: list[Message] = []
    acknowledged_ids: list[str] = []
    usage: BudgetUsage = BudgetUsage()
    is_in_turn: bool = True
    wait: TaskWait | UnsetType | None = UNSET  # set if it changed
    wait_notices: list[Message] = []  # for the user's `notifyCommand`
    contributions: list[Contribution] = []  # set once the previous agent's files are known
    fallback_switch: FallbackSwitch | None = None  # only in the last report
    activity: list[ActivityEntry] = []
    base_failures: list[BaseFailure] = []
    session: SessionChunk | None = None
    bundle: bytes = b""
    branch_tip: str | None = None  # set if it moved
    previous_tip: str = ""
    checkpoint: str | None = None  # set if it moved
    machine_problem: str | None = None  # why this machine cannot run the task


class SlotStatus(msgspec.Struct, frozen=True):
    slot: str
    is_started: bool
    report: SlotReport | None


class CheckJob(msgspec.Struct, frozen=True, kw_only=True):
    """With a `packet`, the whole gate runs. Otherwise only the task's checks do."""

    seed: ReplicaSeed
    commit: str
    commits: list[str]  # all that the job reads
    packet: Message | None = None
    verdicts: list[Verdict] = []


class CheckJobResult(msgspec.Struct, frozen=True, kw_only=True):
    findings: GateFindings | None = None
    check_runs: list[CheckRun] = []
    problem: str | None = None  # why this machine cannot run the job
    activity: list[ActivityEntry] = []
    usage: BudgetUsage = BudgetUsage()  # of the reviewer
