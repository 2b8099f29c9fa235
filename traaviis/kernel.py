"""The episode kernel: run an agent on a task, score its submission, and build the receipt.

`run_episode` does all three. To score an external candidate, open a session, build a `Submission`
and call `score`, as replay does.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from travis.callbacks import ignore
from travis.supervisor.process import OutputSink
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.scoring import rewards
from travis.traaviis.sessions import (
    EpisodeOptions,
    EpisodeSession,
    Submission,
    Verdict,
    open_session,
)
from travis.traaviis.storage.canonical_json import Document
from travis.traaviis.storage.content_ids import add_content_id, digest_json
from travis.traaviis.tasks import Task
lazy from travis.traaviis.profiles.classic import profile as classic
lazy from travis.traaviis.profiles.strict import profile as strict

EPISODE_VERSION = "traaviis.episode.v1"
_EVIDENCE_VERSION = "traaviis.verifier-evidence.v1"
_PLATFORM_ALIASES = {"macos": "darwin", "win32": "windows", "amd64": "x86_64", "aarch64": "arm64"}


class Profile(Protocol):
    """The interface of the modules `classic.profile` and `strict.profile`."""

    RUNNER: str

    def validate_task(self, task: Task, options: EpisodeOptions) -> None:
        """Raise `Refusal` if `task` cannot be run with `options`."""

    def build_prompt(self, task: Task) -> str: ...
    def get_verifier_version(self, signal: str) -> str: ...
    def describe_toolchain(self, task: Task) -> Document: ...
    def compute_patch_id(self, patch: bytes) -> str: ...
    def get_process_metadata(self, submission: Submission) -> Document: ...
    def get_sandbox_metadata(self, submission: Submission) -> Document: ...
    async def run_agent(
        self, session: EpisodeSession, argv: Sequence[str], stdout_sink: OutputSink = ignore
    ) -> Submission: ...
    async def verify_submission(
        self, session: EpisodeSession, submission: Submission, implemented_signals: Collection[str]
    ) -> dict[str, Verdict]: ...


class Episode(NamedTuple):
    task: Task
    receipt: Document
    submission: Submission | None  # None if the agent was not run
    evidence: dict[str, Document]
    logs: dict[str, bytes]


def get_profile(task: Task) -> Profile:
    if task.is_strict:
        return strict
    return classic


def get_verifier_versions(task: Task) -> dict[str, Document]:
    """Return each signal's contract and implementation version (None if not implemented)."""
    get_version = get_profile(task).get_verifier_version
    return {
        name: {
            "contract": rewards.get_weighted_signals(task.reward).get(name, {}).get("verifier"),
            "implementation": get_version(name)
            if rewards.has_verifier(name, task.document)
            else None,
        }
        for name in task.signals
    }


async def run_episode(
    task: Task,
    argv: Sequence[str],
    options: EpisodeOptions,
    stdout_sink: OutputSink = ignore,
    on_agent_exit: Callable[[], object] = ignore,
) -> Episode:
    """Run the agent `argv` on `task`, and return the scored episode.

    Raise `Refusal` if the episode cannot start; agent failures are recorded in the receipt.
    `stdout_sink` receives the agent's stdout as it is written.
    """
    if not argv:
        raise Refusal(RefusalCode.AGENT_MISSING, "Pass the agent's command after --.")
    profile, versions = get_profile(task), get_verifier_versions(task)
    profile.validate_task(task, options)
    if unimplemented_signals := rewards.find_unimplemented_signals(task.document):
        states = dict.fromkeys(unimplemented_signals, "not_applicable")
        invalid_outcome = {"verification": states, "status": "invalid", "validity": "invalid"}
        return Episode(task, _finalize_receipt(task, versions, invalid_outcome), None, {}, {})
    async with open_session(task, options) as session:
        submission = await profile.run_agent(session, argv, stdout_sink)
        on_agent_exit()
        return await score(session, submission)


async def score(
    session: EpisodeSession, submission: Submission, versions: Mapping[str, Document] | None = None
) -> Episode:
    task, versions = session.task, versions or get_verifier_versions(session.task)
    implemented_signals = [name for name, version in versions.items() if version["implementation"]]
    verdicts = dict.fromkeys(task.signals, Verdict("not_applicable", {}))
    verdicts |= await get_profile(task).verify_submission(session, submission, implemented_signals)
    evidence = {
        name: {"evidence_version": _EVIDENCE_VERSION, "signal": name, **verdict._asdict()}
        for name, verdict in verdicts.items()
    }
    host_metadata = {
        "platform": _parse_platform(session.options.platform),
        "toolchain": session.options.toolchain
        if session.options.toolchain is not None
        else get_profile(task).describe_toolchain(task),
    }
    receipt = build_receipt(task, submission, evidence, versions, host_metadata)
    return Episode(task, receipt, submission, evidence, session.logs)


def build_receipt(
    task: Task,
    submission: Submission,
    evidence: Mapping[str, Document],
    versions: Mapping[str, Document],
    host_metadata: Document,
) -> Document:
    """Return the receipt for `evidence`. `host_metadata` has `platform` and `toolchain`."""
    profile, patch = get_profile(task), submission.patch
    states = {name: item["state"] for name, item in evidence.items()}
    states = dict(
        sorted((states | dict.fromkeys(rewards.RESERVED_SIGNALS, "not_applicable")).items())
    )
    outcome = {
        "trace_id": submission.trace["trace_id"],
        "outputs": {
            "finding_id": submission.finding["finding_id"],
            "patch_id": None if patch is None else profile.compute_patch_id(patch),
        },
        "verification": states,
        "verification_evidence": {
            name: {"format": _EVIDENCE_VERSION, "digest": digest_json(item)}
            for name, item in evidence.items()
        },
        **rewards.compute_score(
            task.document, task.reward, states, bool(submission.violations)
        )._asdict(),
        "execution_facts": {
            "execution_facts_version": "residency.execution-facts.v1",
            "runner": {"profile": submission.runner},
            **host_metadata,
            "agent_process": {
                **profile.get_process_metadata(submission),
                "exit_code": submission.exit_code,
                "stdout_truncated": submission.truncated[0],
                "stderr_truncated": submission.truncated[1],
            },
            "sandbox": profile.get_sandbox_metadata(submission),
        },
    }
    return _finalize_receipt(task, versions, outcome)


def _finalize_receipt(task: Task, versions: Mapping[str, Document], outcome: Document) -> Document:
    defaults = {
        "episode_version": EPISODE_VERSION,
        "substrate_profile": task.document.get("substrate_profile", "residency.repository.v1"),
        "task_id": task.id,
        "reward_id": task.reward["reward_id"],
        "subject": {"snapshot_id": task.snapshot["snapshot_id"]},
        "trace_id": None,
        "outputs": {"finding_id": None, "patch_id": None},
        "verification_evidence": {},
        "verifier_versions": versions,
        "reward": None,
        "replayability": "verification",
        "execution_facts": None,
    }
    return add_content_id("episode", defaults | outcome)


def _parse_platform(label: str) -> Document:
    system, _, arch = label.lower().partition("-")
    return {
        "os": _PLATFORM_ALIASES.get(system, system),
        "arch": _PLATFORM_ALIASES.get(arch, arch) or "unknown",
    }
