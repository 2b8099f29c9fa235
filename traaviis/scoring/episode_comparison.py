"""Compare two episodes of the same task."""

from collections.abc import Iterable
from pathlib import Path

from travis.traaviis.episodes import EPISODE_UNAVAILABLE, EVIDENCE_MISMATCH, load_episode
from travis.traaviis.kernel import Profile, get_profile
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.replay import verify_episode
from travis.traaviis.sessions import EpisodeOptions
from travis.traaviis.storage.canonical_json import Document

_COMPARED_SECTIONS = ("outputs", "verification", "verifier_versions", "execution_facts")
_REPORTED_FIELDS = ("episode_id", "status", "validity", "reward", "trace_id", *_COMPARED_SECTIONS)


def build_runtime_context(profiles: Iterable[Profile]) -> Document:
    """Return the available verifiers. A version is None if `profiles` are not all the same."""
    verifier_names, distinct_profiles = ["identity", "tests"], list(dict.fromkeys(profiles))
    return {
        "registry_version": "traaviis.verifier-registry.v1",
        "wiring": "registry",
        "verifiers_available": verifier_names,
        "verifier_versions": {
            name: distinct_profiles[0].get_verifier_version(name)
            if len(distinct_profiles) == 1
            else None
            for name in verifier_names
        },
    }


async def compare_episodes(left: Path, right: Path, options: EpisodeOptions) -> Document:
    """Replay the episodes in `left` and `right`, and return the comparison of their receipts."""
    episodes = []
    for side, episode_directory in (("left", left), ("right", right)):
        report = await verify_episode(episode_directory, options)
        if not report["ok"]:
            code = EPISODE_UNAVAILABLE if report["outcome"] == "unavailable" else EVIDENCE_MISMATCH
            failure_details = [
                c["detail"] for c in report["checks"].values() if c.get("ok") is False
            ]
            raise Refusal(
                code, f"The {side} episode failed replay verification.", problems=failure_details
            )
        episodes.append(load_episode(episode_directory).episode)
    first, second = episodes
    if first.task.id != second.task.id:
        message = "The episodes are of different tasks."
        raise Refusal(RefusalCode.TASK_MISMATCH, message, left=first.task.id, right=second.task.id)
    return compare_receipts(
        first.receipt, second.receipt, build_runtime_context([get_profile(first.task)])
    )


def compare_receipts(left: Document, right: Document, context: Document) -> Document:
    """Return the comparison report for the receipts `left` and `right`."""
    relation, reward_difference = "incomparable", None
    if left["reward"] is not None and right["reward"] is not None:
        reward_difference = right["reward"] - left["reward"]
        if reward_difference == 0:
            relation = "equal"
        else:
            relation = "right_higher" if reward_difference > 0 else "left_higher"
    return {
        "comparison_version": "traaviis.comparison.v1",
        **{key: left[key] for key in ("substrate_profile", "task_id", "reward_id", "subject")},
        "runtime_context": context,
        "left": {key: left[key] for key in _REPORTED_FIELDS},
        "right": {key: right[key] for key in _REPORTED_FIELDS},
        "relation": {
            "reward": relation,
            "right_minus_left": reward_difference,
            "same_episode": left["episode_id"] == right["episode_id"],
            "same_trace": left["trace_id"] == right["trace_id"],
        },
        "differences": {
            section: _diff_documents(left[section], right[section])
            for section in (*_COMPARED_SECTIONS, "verification_evidence")
        },
    }


def _diff_documents(left: Document, right: Document) -> Document | None:
    keys = (key for key in sorted({*left, *right}) if left.get(key) != right.get(key))
    return {key: {"left": left.get(key), "right": right.get(key)} for key in keys} or None
