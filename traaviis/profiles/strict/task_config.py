"""Parse the policies and test plan of a strict task. An unknown key is an error."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.scoring.rewards import (
    SIGNAL_STATES,
    get_planned_signals,
    get_weighted_signals,
    has_verifier,
    list_scored_signals,
)
from travis.traaviis.storage import snapshots
from travis.traaviis.storage.canonical_json import Document
from travis.traaviis.storage.file_trees import FileTree, PackageMember, walk_files
from travis.traaviis.storage.safe_paths import (
    MAX_READ_BYTES,
    matches_any_glob,
    normalize_safe_path,
    resolve_path_in_root,
)
from travis.traaviis.storage.snapshots import VerifiedFiles

RUNNER = "travis.strict.v1"
TEST_PLAN_VERSION = "travis.test-plan.v1"
# Stored format: part of the prompt.
GRADING_NOTICE = (
    "Your changes to tests and their configuration are set aside, and the result is graded with:"
)

_TEXT_PATTERN, _VARIABLE_NAME_PATTERN = r"^\s*[^\s\x00][^\x00]*$", r"^[A-Za-z_][A-Za-z0-9_]*$"
_GLOB_PATTERN = r"^(?!.*([^/]\*\*|\*\*(?!/)))"
_PATTERN_DESCRIPTIONS = {
    _TEXT_PATTERN: "text that is not blank and has no NUL",
    _VARIABLE_NAME_PATTERN: "a variable's name",
    _GLOB_PATTERN: "a glob in which ** is a complete path component",
}

Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
NonBlankText = Annotated[str, msgspec.Meta(pattern=_TEXT_PATTERN)]
VariableName = Annotated[str, msgspec.Meta(pattern=_VARIABLE_NAME_PATTERN)]
ReportGlob = Annotated[str, msgspec.Meta(pattern=_GLOB_PATTERN)]
ExitCodes = Annotated[tuple[int, ...], msgspec.Meta(min_length=1)]
NetworkAccess = Literal["disabled", "unrestricted"]


class _StrictStruct(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class AgentPolicy(_StrictStruct, frozen=True):
    runner_profile: Literal["travis.strict.v1"]
    network: NetworkAccess = "unrestricted"
    environment: dict[VariableName, str] = {}
    timeout_seconds: Seconds = 1800
    max_output_bytes: Annotated[int, msgspec.Meta(ge=0, le=MAX_READ_BYTES)] = 16 * 2**20
    writable_paths: tuple[str, ...] = (".",)
    allowed_exit_codes: ExitCodes = (0,)


class TestPolicy(_StrictStruct, frozen=True):
    runner_profile: Literal["travis.strict.v1"]
    network: NetworkAccess = "disabled"
    environment: dict[VariableName, str] = {}


class SetupConfig(_StrictStruct, frozen=True):
    command: NonBlankText
    timeout_seconds: Seconds = 1800
    network: NetworkAccess = "unrestricted"


class HiddenTests(_StrictStruct, frozen=True):
    root: str
    files: dict[str, str]
    file_modes: dict[str, str]


class Baseline(_StrictStruct, frozen=True):
    """The expected test results without a candidate, on a machine with all dependencies."""

    exit_code: int
    reported: int = 0
    passed: int = 0


class TestPlan(_StrictStruct, frozen=True):
    test_plan_version: Literal["travis.test-plan.v1"]
    command: NonBlankText
    run_policy: TestPolicy
    timeout_seconds: Seconds = 600
    allowed_exit_codes: ExitCodes = (0,)
    must_pass: tuple[str, ...] = ()
    must_print: tuple[str, ...] = ()
    reports: tuple[ReportGlob, ...] = ()
    # A directory name in an environment. Packing replaces it with the directory's listing.
    hidden: str | HiddenTests | None = None
    removed: tuple[str, ...] = ()
    protected: tuple[str, ...] = ()
    unprotected: tuple[str, ...] = ()
    product_only: bool = False  # whether a pass must come from changes to the product
    baseline: Baseline | None = None


class Instructions(msgspec.Struct, frozen=True):
    objective: NonBlankText


class TaskConfig(msgspec.Struct, frozen=True):
    instructions: Instructions
    agent_run_policy: AgentPolicy
    setup: SetupConfig | None = None
    test_plan: TestPlan | None = None

    @property
    def needs_sandbox(self) -> bool:
        test_plan = self.test_plan
        policies = (self.agent_run_policy, self.setup, test_plan and test_plan.run_policy)
        return bool(test_plan and test_plan.hidden) or any(
            p and p.network == "disabled" for p in policies
        )


def parse_task_config(task: Document) -> TaskConfig:
    try:
        task_config = msgspec.convert(task, TaskConfig)
    except msgspec.ValidationError as error:
        problem = str(error)
        for pattern, description in _PATTERN_DESCRIPTIONS.items():
            problem = problem.replace(f"`str` matching regex {pattern!r}", description)
        raise Refusal(RefusalCode.TASK_MALFORMED, f"Invalid {RUNNER} task: {problem}.") from None
    for path in (
        (*task_config.test_plan.removed, *task_config.test_plan.reports)
        if task_config.test_plan
        else ()
    ):
        if not snapshots.is_portable_path(path):
            raise Refusal(
                RefusalCode.TASK_MALFORMED, f"{path!r} must be a plain path inside the subject."
            )
    return task_config


def check_signals(task: Document, reward: Document) -> None:
    """Raise `Refusal` for a signal that can never pass, or a cap that can never apply."""
    scored_signals = list_scored_signals(task, reward)
    for condition in (cap.get("when") or {} for cap in reward.get("caps") or []):
        if (
            condition.get("signal") not in scored_signals
            or condition.get("state") not in SIGNAL_STATES
        ):
            message = (
                f"The cap {condition} would never apply. Name one of the task's signals and states."
            )
            raise Refusal(
                RefusalCode.REWARD_MALFORMED,
                message,
                signals=scored_signals,
                states=list(SIGNAL_STATES),
            )
    applicable_signals = {
        *get_weighted_signals(reward),
        *get_planned_signals(task, "required"),
    } - set(get_planned_signals(task, "not_applicable"))
    if unimplemented_signals := sorted(
        name for name in applicable_signals if not has_verifier(name, task)
    ):
        message = 'Signals have no verifier: "tests" needs test_plan, "identity" identity_policy.'
        raise Refusal(RefusalCode.CLOSURE_VERIFIER, message, signals=unimplemented_signals)


def bind_hidden_tests(source: Path, task: Document) -> tuple[Document, dict[str, PackageMember]]:
    """Return `task` with the listing of its hidden tests, and their package members."""
    test_plan = parse_task_config(task).test_plan
    if test_plan is None or test_plan.hidden is None:
        return task, {}
    if not isinstance(test_plan.hidden, str):
        raise Refusal(
            RefusalCode.SOURCE_PREBOUND,
            '"hidden" must name a directory: packing derives its listing.',
        )
    hidden_directory, root = (
        resolve_path_in_root(source, test_plan.hidden, RefusalCode.HIDDEN_MISSING),
        normalize_safe_path(test_plan.hidden),
    )
    all_entries = walk_files(hidden_directory) if hidden_directory.is_dir() else {}
    entries = {
        path: s for path, s in all_entries.items() if not matches_any_glob(path, ["*__pycache__/*"])
    }
    if not entries:
        raise Refusal(
            RefusalCode.HIDDEN_MISSING, f"There are no hidden tests in {hidden_directory}."
        )
    listing, members = snapshots.build_exact_listing(hidden_directory, entries)
    bound_test_plan = {**task["test_plan"], "hidden": {"root": root, **listing}}
    return {**task, "test_plan": bound_test_plan}, {
        f"{root}/{path}": m for path, m in members.items()
    }


def verify_hidden_tests(
    tree: FileTree, task: Document, code: str, root: str | None = None
) -> VerifiedFiles | None:
    """Return the verified hidden tests of `task`. `root` overrides their recorded directory."""
    test_plan = parse_task_config(task).test_plan
    if test_plan is None or test_plan.hidden is None:
        return None
    if isinstance(test_plan.hidden, str):
        raise Refusal(code, "The task's hidden tests were never packed.")
    return snapshots.verify_exact_snapshot(
        tree, root or test_plan.hidden.root, task["test_plan"]["hidden"], code
    )
