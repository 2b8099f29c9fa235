"""The records in the store. Each record is a row, and each field is a column."""

import os
import sys
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import UNSET, UnsetType, field

from travis.mailbox.states import (
    PASSING_VERDICTS,
    DispatchState,
    TaskState,
    VerdictState,
    WorkerState,
)

COORDINATOR_CONSUMER = "coordinator"
DEFAULT_ROUNDS = 4
MAX_ROUNDS = 12
JsonObject = dict[str, Any]
# Finite, since JSON would store infinity as null.
PositiveFloat = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
BudgetScope = Literal["task", "run", "batch"]
BudgetUnit = Literal["usd", "tokens", "seconds"]
MessageKind = Literal[
    "question", "status", "heartbeat", "handoff", "failure", "reply", "steer", "approval", "verdict"
]


def generate_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"


def get_timestamp() -> str:
    return format_timestamp(datetime.now(UTC))


def format_timestamp(moment: datetime) -> str:
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class EmbeddedStruct(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """Stored as JSON inside a record."""


class Budget(EmbeddedStruct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    usd: PositiveFloat | None = None
    tokens: Annotated[int, msgspec.Meta(gt=0)] | None = None
    seconds: PositiveFloat | None = None  # working time; waiting does not count


class BudgetUsage(EmbeddedStruct, frozen=True, kw_only=True):
    tokens: int = 0
    usd: float = 0.0
    seconds: float = 0.0
    cost_known: bool = True

    def __add__(self, other: BudgetUsage) -> BudgetUsage:
        return BudgetUsage(
            tokens=self.tokens + other.tokens,
            usd=self.usd + other.usd,
            seconds=self.seconds + other.seconds,
            cost_known=self.cost_known and other.cost_known,
        )


class LimitReached(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """The limit of a budget that stopped some work."""

    scope: BudgetScope
    unit: BudgetUnit
    limit: float
    is_usage_unknown: bool = False  # the limit cannot be enforced


class TaskDefinition(EmbeddedStruct, frozen=True, kw_only=True):
    """What a task asks for. It never changes, and every verdict signs it."""

    objective: str
    ownership: JsonObject = field(default_factory=lambda: {"ownedPaths": ["."]})
    acceptance_criteria: list[str] = []
    dependencies: list[str] = []
    mode: Literal["supervised", "full_handoff"] = "supervised"
    max_rounds: int = DEFAULT_ROUNDS
    commit_policy: Literal["commit", "no_commit"] = "commit"
    checks: list[str] = []
    check_seconds: float = 900
    merges: list[str] | None = None  # for a conflict resolution: the parents of its merge
    # None is not signed, so the signatures of definitions without these fields stay valid.
    require_proof: bool | None = None  # `unproven` is not accepted
    hidden_checks: list[str] | None = None  # never shown to a worker
    reviewer: str | None = None  # the name of an agent, or else of a model
    issue: str | None = None  # the URL of the issue that `objective` quotes


class AgentChoice(EmbeddedStruct, frozen=True, kw_only=True):
    agent: str
    choice: JsonObject  # a `ModelChoice`


class LaunchConfig(EmbeddedStruct, frozen=True, kw_only=True):
    """How to start a worker. It contains no secrets."""

    repository: str
    base: str | None = None
    # `folder` is for work that does not use git, such as packing an environment.
    workspace_mode: Literal["worktree", "current", "folder"] = "worktree"
    worktree_name: str | None = None
    branch: str | None = None
    current_branch: str | None = None  # the user's branch, if the worker shares their checkout
    agent: str = "travis"
    choice: JsonObject = {}  # a `ModelChoice`
    fallbacks: list[AgentChoice] = []  # those not used yet, in order
    max_wait_seconds: float | None = None  # None selects the setting `retry.maxWaitSeconds`
    approve: bool | None = None
    strict: bool = False  # whether to use the strict sandbox level
    pass_env: list[str] = []  # the names of the credential variables that the user passes on
    # Set if its run has hidden checks: the files in the user's checkout that would reveal them.
    hidden_paths: list[str] | None = None
    scheduler: str | None = None  # the Dask scheduler whose machines run the worker and the checks


class Placement(EmbeddedStruct, frozen=True, kw_only=True):
    """Where on a cluster a worker runs, or last ran."""

    machine: str  # the name that is shown
    address: str  # of the Dask worker
    sequence: int = 0  # the number of the last stored report from that machine


class ModelLimit(EmbeddedStruct, frozen=True, kw_only=True):
    """Why a provider does not serve a model. Times are Unix times, also in the next two classes."""

    kind: str  # a `LimitKind`
    message: str = ""
    since: float
    failed_at: float = 0
    reset_at: float = 0  # the earliest retry that the provider allows
    notified_run_ids: list[str] = []


class AccountState(EmbeddedStruct, frozen=True, kw_only=True):
    limits: dict[str, ModelLimit] = {}  # by model
    failure_count: int = 0  # consecutive
    probe_at: float = 0  # the end of the backoff
    probe_deadline: float = 0  # set while a probe is in flight
    reached_at: float = 0  # when the provider was last seen to be reachable


class TaskWait(EmbeddedStruct, frozen=True, kw_only=True):
    """A task's wait for its provider. Most fields are derived from the `AccountState`."""

    account: str  # the id of a `ProviderAccount`
    model: str
    kind: str = ""
    message: str = ""
    since: float = 0
    retry_at: float = 0  # when one of the waiting tasks may try `model` again
    wake_at: float = 0  # when this task tries, unless the wait has ended by then
    failed_at: float = 0  # of this task's last request
    may_be_working: bool = False  # it is probing with an agent that reports no progress


class Contribution(EmbeddedStruct, frozen=True, kw_only=True):
    """What one agent and model did for a task that had several."""

    agent: str
    model: str | None = None
    usage: BudgetUsage
    files: list[str] | None = None  # None until the next agent starts
    end_reason: str | None = None  # None for the last
    ended_at: float | None = None  # a Unix time


class Prompt(EmbeddedStruct, frozen=True, kw_only=True):
    prompt: str
    context: list[str] = []
    required_verification: list[str] = []


class TextPayload(EmbeddedStruct, frozen=True, kw_only=True):
    text: str
    choices: list[str] = []
    evidence: list[str] = []


class DeclaredTest(EmbeddedStruct, frozen=True, kw_only=True):
    """A test or check that a worker names in its report, with the worker's explanation."""

    test: str  # a test's name, a test file's path or a check's command
    reason: str


class WorkerClaims(EmbeddedStruct, frozen=True, kw_only=True):
    """The statements of a worker's report that the gate takes into account."""

    changed_tests: list[DeclaredTest] = []  # existing tests that the worker changed or removed
    out_of_scope_failures: list[DeclaredTest] = []  # failures of the base outside the task
    contradicting_tests: list[DeclaredTest] = []  # tests that contradict the request
    no_test_reason: str | None = None  # why no test applies to the change


class Packet(EmbeddedStruct, frozen=True, kw_only=True):
    outcome: Literal["succeeded", "failed"]
    summary: str
    evidence: list[str] = []
    changed_files: list[str] = []
    commit: str | None = None
    tests: list[str] = []
    artifacts: list[str] = []
    failed_attempts: list[str] = []
    blockers: list[str] = []
    questions: list[str] = []
    recommended_next_action: str | None = None
    limit_reached: LimitReached | UnsetType = UNSET  # not serialized unless set
    claims: WorkerClaims | UnsetType = UNSET
    # The commit message for the task's whole change, earlier dispatches included.
    title: str | UnsetType = UNSET
    body: str | UnsetType = UNSET
    # Why the commit of an inferred packet goes back to the worker, such as a hook's refusal.
    commit_problem: str | UnsetType = UNSET


class CheckResult(EmbeddedStruct, frozen=True, kw_only=True):
    command: str
    passed: bool
    exit_code: int
    seconds: float
    output: str  # the tail of the output
    problem: str | None = None  # why it did not pass
    tests_passed: int | None = None
    passed_on_base: bool | None = None
    withheld: list[str] | None = None  # credential variables whose absence may explain the failure


class BaseFailure(EmbeddedStruct, frozen=True, kw_only=True):
    """A check that fails on the base commit."""

    command: str
    problem: str
    tests: list[str] = []  # the failed test cases, if the runner reports them


class Hunk(EmbeddedStruct, frozen=True, kw_only=True):
    """A part of the change, other than product code, without which a check fails."""

    command: str
    path: str
    diff: str  # in unified format


class BrokenTest(EmbeddedStruct, frozen=True, kw_only=True):
    """An existing test that fails with the new product code, and that the worker changed."""

    name: str
    output: str  # the failure message of the base's version of the test
    diff: str  # the worker's edit, in unified format
    reason: str | None = None  # the worker's explanation


class Mutant(EmbeddedStruct, frozen=True, kw_only=True):
    path: str
    line: int
    description: str


class MutationResult(EmbeddedStruct, frozen=True, kw_only=True):
    """How many mutants of the changed lines the evidence tests detect."""

    killed_count: int
    survivors: list[Mutant] = []
    untested_count: int = 0  # mutants that were not run within the time limit


class ReviewNote(EmbeddedStruct, frozen=True, kw_only=True):
    """A finding of the independent reviewer."""

    text: str
    test: str | None = None  # the reviewer's test, if the gate saw it fail
    test_file: str | None = None  # the path and the content of the file that defines `test`
    test_source: str | None = None
    output: str | None = None  # the failure message of `test`


class GateFindings(EmbeddedStruct, frozen=True, kw_only=True):
    status: VerdictState
    reason: str
    base: str | None = None
    commit: str | None = None
    checks: list[CheckResult] = []
    files: list[str] = []  # the paths that `reason` refers to
    diffstat: str = ""
    correctable: bool = False
    limit_reached: LimitReached | UnsetType = UNSET  # not serialized or signed unless set
    # None is not signed, so the signatures of verdicts without the following fields stay valid.
    evidence: list[str] | None = None  # tests, or check commands, that fail without the change
    base_failures: list[BaseFailure] | None = None
    decisive_hunks: list[Hunk] | None = None
    broken_tests: list[BrokenTest] | None = None
    flaky_checks: list[str] | None = None  # commands that both failed and passed on `commit`
    mutation: MutationResult | None = None
    review_notes: list[ReviewNote] | None = None
    hidden_checks: list[CheckResult] | None = None
    claims: WorkerClaims | None = None  # stored so that `audit --rerun` has the same input
    is_test_missing: bool | None = None  # `unproven`, and the checks would run an added test
    lacks_ignored_files: bool | None = None  # a failure names a file that git ignores
    machine: str | None = None  # the cluster machine that ran the checks
    contributions: list[Contribution] | None = None  # set if the task changed its agent or model


class Record(msgspec.Struct, frozen=True, kw_only=True):
    table: ClassVar[str]
    id: str
    created_at: str = field(default_factory=get_timestamp)
    updated_at: str = field(default_factory=get_timestamp)


class Run(Record, frozen=True, kw_only=True):
    table = "runs"
    objective: str
    coordinator_session_id: str | None = None
    status: Literal["active", "completed"] = "active"
    repository: str | None = None
    jobs: int | None = None  # set for runs whose workers the conductor starts
    budget: Budget = Budget()
    conducting: bool = False  # whether the run needs a conductor now
    search_path: str | None = None  # so that checks find the same programs after a reboot

    @property
    def is_working(self) -> bool:
        """Whether it needs a conductor for more than watching its pull requests."""
        return self.conducting and self.status == "active"


class Task(Record, frozen=True, kw_only=True):
    table = "tasks"
    run_id: str
    name: str
    definition: TaskDefinition
    parent_id: str | None = None  # for an attempt in a race: the task of the race
    launch: LaunchConfig | None = None  # set when the conductor starts its worker
    status: TaskState = "pending"
    prompt_count: int = 0
    prompt_limit: int = DEFAULT_ROUNDS
    base: str | None = None
    start: str | None = None  # a snapshot of what was uncommitted when the work began
    budget: Budget = Budget()
    spend: BudgetUsage = BudgetUsage()
    wait: TaskWait | None = None  # kept after a verdict, so that `resume` can reset it
    contributions: list[Contribution] = []  # of the agents and models before the current one
    verdict: VerdictState | None = None  # set once it is final
    approved_at: str | None = None
    landed_at: str | None = None
    landed_as: str | None = None  # the commit that the user's branch was moved to
    discarded_at: str | None = None
    pull_request_id: str | None = None  # set if the user asked for a pull request

    @property
    def is_accepted(self) -> bool:
        lacks_required_proof = self.verdict == "unproven" and self.definition.require_proof
        has_passed = self.verdict in PASSING_VERDICTS and not lacks_required_proof
        return (has_passed or self.approved_at is not None) and not self.discarded_at


# The fields that are cleared when a task gets a new dispatch.
REOPEN_RESET_FIELDS = dict.fromkeys(
    ("verdict", "wait", "approved_at", "landed_at", "landed_as", "discarded_at")
)


class Worker(Record, frozen=True, kw_only=True):
    table = "workers"
    run_id: str
    task_id: str  # the task that the worker was started for
    launch: LaunchConfig
    workspace: str
    status: WorkerState = "starting"
    generation: int = 1
    restarts: int = 0
    retained: bool = False
    in_turn: bool = False
    resumable: bool = True
    pid: int | None = None  # cleared once all of the worker's processes have exited
    host: Literal["tmux", "process", "cluster"] | None = None
    slot: str | None = None  # the key of the Dask task that hosts it; cleared when that task ends
    placement: Placement | None = None
    session_id: str | None = None
    session_path: str | None = None
    model: str | None = None
    sandbox: str | None = None
    first_port: int | None = None
    touched: list[str] = []  # the paths that the worker has changed


class Dispatch(Record, frozen=True, kw_only=True):
    table = "dispatches"
    run_id: str
    task_id: str
    worker_id: str
    round: int
    prompt: Prompt
    parent_message_id: str | None = None
    status: DispatchState = "queued"
    accepted_at: str | None = None
    settled_at: str | None = None
    chain_length: int = 0
    chain_head: str | None = None


class DispatchKey(Record, frozen=True, kw_only=True):
    """The public half of the key that one generation of a worker created for a dispatch."""

    table = "keys"
    dispatch_id: str
    worker_id: str
    generation: int
    capability_hash: str


class Message(Record, frozen=True, kw_only=True):
    table = "messages"
    run_id: str
    task_id: str
    dispatch_id: str | None
    sender: Literal["worker", "coordinator", "conductor"]
    kind: MessageKind
    payload: JsonObject
    parent_id: str | None = None
    inferred: bool = False  # written for a worker that did not report
    commit: str | None = None  # the commit that the gate verifies
    sequence: int | None = None
    previous: str | None = None
    key: str | None = None
    signature: str | None = None


class Delivery(Record, frozen=True, kw_only=True):
    """The delivery state of one message for one consumer."""

    table = "deliveries"
    run_id: str
    task_id: str
    message_id: str
    consumer: str
    held_by: str | None = None  # the worker whose turn must end first
    count: int = 0
    delivered_at: str | None = None
    acknowledged_at: str | None = None


class Verdict(Record, frozen=True, kw_only=True):
    table = "verdicts"
    run_id: str
    task_id: str
    dispatch_id: str | None
    chain_head: str | None
    definition: TaskDefinition
    findings: GateFindings
    final: bool
    approved: bool = False  # the user accepted the task
    key: str = ""
    signature: str = ""


class ProviderAccount(Record, frozen=True, kw_only=True):
    """A provider and a key. Its id is a digest of both."""

    table = "provider_accounts"
    state: AccountState


class IdempotencyRecord(Record, frozen=True, kw_only=True):
    """The result of the first request with an idempotency key."""

    table = "receipts"
    digest: str
    result: JsonObject
