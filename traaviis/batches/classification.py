"""Convert an episode to an `EpisodeResult`: whether it solved the task, and if not, the cause."""

from travis.text import truncate_to_line
from travis.traaviis.batches.result_store import EpisodeResult, ErrorSource
from travis.traaviis.kernel import Episode, get_profile
from travis.traaviis.profiles.classic.profile import has_run_failed
from travis.traaviis.scoring import rewards
from travis.traaviis.storage.canonical_json import Document
from travis.traaviis.tasks import Task


def compute_max_reward(task: Task) -> float:
    """Return the reward of `task` when every signal that has a verifier passes."""
    states: dict[str, rewards.SignalState] = {
        name: "pass" if rewards.has_verifier(name, task.document) else "not_applicable"
        for name in (*task.signals, *rewards.RESERVED_SIGNALS)
    }
    return rewards.compute_score(task.document, task.reward, states, False).reward or 0.0


def is_solved(episode: Episode) -> bool:
    receipt = episode.receipt
    return bool(
        receipt["status"] == "ok" and 0 < compute_max_reward(episode.task) <= receipt["reward"]
    )


def build_episode_result(episode: Episode) -> EpisodeResult:
    receipt, solved = episode.receipt, is_solved(episode)
    return EpisodeResult(
        status=receipt["status"],
        validity=receipt["validity"],
        reward=receipt["reward"],
        solved=solved,
        episode_id=receipt["episode_id"],
        saved=episode.submission is not None,
        reason="" if solved else _describe_failure(episode),
        blame=classify_error_source(episode),
    )


def classify_error_source(episode: Episode) -> ErrorSource | None:
    """Return what caused the `error` status of `episode`, or None if it has no such error."""
    task, receipt, submission, evidence, _ = episode
    if receipt["status"] != "error" or submission is None:
        return None
    if task.is_strict:
        termination = get_profile(task).get_process_metadata(submission)["termination"]
        return "provider" if termination == "provider_unavailable" else "machine"
    # The classic profile also reports an agent's crash, or a test timeout, as an error.
    tests = evidence.get("tests", {})
    failed_before_patch = tests.get("state") == "error" and "patched" not in tests["detail"]
    return (
        "machine" if failed_before_patch and not has_run_failed(task, submission) else "candidate"
    )


def _describe_failure(episode: Episode) -> str:
    task, receipt, submission, evidence, _ = episode
    if submission is None:
        return f"there is no verifier for {', '.join(receipt['verification'])}"
    if submission.violations:
        return f"the agent wrote to {submission.violations[0]}, which is not writable"
    if not task.is_strict and has_run_failed(task, submission):
        if any(submission.truncated):
            return "the agent exceeded its output limit"
        exit_code = submission.exit_code
        return "the agent timed out" if exit_code is None else f"the agent exited with {exit_code}"
    reasons = (
        str(item["detail"].get("reason") or f"{name}: {item['state']}")
        + _format_failed_tests(item["detail"])
        for name, item in evidence.items()
        if item["state"] in ("fail", "error")
    )
    return "; ".join(dict.fromkeys(reasons))


def _format_failed_tests(detail: Document) -> str:
    test_names = [truncate_to_line(name, 200) for name in detail.get("tests", ())[:3]]
    omitted_count = int(detail.get("count", 0)) - len(test_names)
    text = f": {', '.join(test_names)}" if test_names else ""
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text
