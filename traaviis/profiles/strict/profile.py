"""Score a strict task. A problem caused by the candidate is `fail`; any other is `error`.

Stored format: each `reason` and termination value is hashed into the episode id.
"""

import os
from collections.abc import Collection

from travis.traaviis.profiles.strict import grading
from travis.traaviis.profiles.strict.agent import build_prompt as build_prompt
from travis.traaviis.profiles.strict.agent import run_agent as run_agent
from travis.traaviis.profiles.strict.command_sandbox import is_sandboxed
from travis.traaviis.profiles.strict.task_config import RUNNER as RUNNER
from travis.traaviis.profiles.strict.task_config import parse_task_config
from travis.traaviis.scoring import finding_verifier
from travis.traaviis.scoring.pinned_worlds import verify_pinned_worlds
from travis.traaviis.sessions import EpisodeOptions, EpisodeSession, Submission, Verdict
from travis.traaviis.storage.canonical_json import Document
from travis.traaviis.storage.content_ids import compute_content_id, digest_bytes
from travis.traaviis.tasks import Task
from travis.traaviis.wrl.compiler import get_identity_verifier_version
lazy from travis.traaviis.profiles.strict.attribution import verify_product_change


def validate_task(task: Task, options: EpisodeOptions) -> None:
    is_sandboxed(parse_task_config(task.document), options)


def get_verifier_version(signal: str) -> str:
    name = f"travis.strict-{signal.replace('_', '-')}.v1"
    return f"{name}+{get_identity_verifier_version()}" if signal == "identity" else name


def describe_toolchain(task: Task) -> Document:
    return {"profile": None, "resolved": {}}


def compute_patch_id(patch: bytes) -> str:
    return compute_content_id(
        "patch", {"patch_version": "travis.patch.v2", "digest": digest_bytes(patch)}
    )


def get_process_metadata(submission: Submission) -> Document:
    return {"termination": _classify_termination(submission), "refused": submission.rejection_code}


def get_sandbox_metadata(submission: Submission) -> Document:
    return submission.sandbox


def _classify_termination(submission: Submission) -> str:
    if submission.runner != RUNNER:
        return "not_executed"
    if any(submission.truncated):
        return "flooded"
    termination_by_exit_code = {None: "timed_out", os.EX_TEMPFAIL: "provider_unavailable"}
    return termination_by_exit_code.get(submission.exit_code, "exited")


def _get_early_verdict(task: Task, submission: Submission) -> Verdict | None:
    """Return the verdict for all signals if `submission` has nothing to grade, or else None."""
    termination = _classify_termination(submission)
    allowed_exit_codes = parse_task_config(task.document).agent_run_policy.allowed_exit_codes
    if termination == "provider_unavailable":
        return Verdict("error", {"reason": "the agent's provider was unavailable"})
    if termination in ("flooded", "timed_out"):
        return Verdict("fail", {"reason": f"the agent {termination.replace('_', ' ')}"})
    if termination == "exited" and submission.exit_code not in allowed_exit_codes:
        return Verdict("fail", {"reason": f"the agent exited with {submission.exit_code}"})
    if submission.rejection_code:
        return Verdict(
            "fail", {"reason": f"the agent's output was refused: {submission.rejection_code}"}
        )
    if submission.patch is None and {"patch", "tests"} & set(task.signals):
        return Verdict("fail", {"reason": "no patch"})
    return None


async def verify_submission(
    session: EpisodeSession, submission: Submission, implemented_signals: Collection[str]
) -> dict[str, Verdict]:
    task = session.task
    if early_verdict := _get_early_verdict(task, submission):
        return dict.fromkeys(implemented_signals, early_verdict)
    changes = await session.run_blocking(grading.apply_candidate, session, submission.patch)
    if changes is None or (submission.patch and not changes):
        reason = "the patch does not apply, changes nothing, or links to a place outside the tree"
        return dict.fromkeys(implemented_signals, Verdict("fail", {"reason": reason}))
    verdicts = finding_verifier.verify_finding(
        submission.finding, task.subject, implemented_signals, strict=True
    )
    if "patch" in implemented_signals:
        verdicts["patch"] = Verdict("pass", {})
    if "identity" in implemented_signals:
        verdicts["identity"] = verify_pinned_worlds(task.document, session.workspace.read, "fail")
    if "tests" in implemented_signals and (test_plan := parse_task_config(task.document).test_plan):
        verdicts["tests"] = await grading.verify_tests(session, test_plan, changes)
        if test_plan.product_only and verdicts["tests"].state == "pass":
            failure = await verify_product_change(session, test_plan, submission.patch)
            verdicts["tests"] = failure or verdicts["tests"]
    return verdicts
