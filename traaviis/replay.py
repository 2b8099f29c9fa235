"""Replay a saved episode: rerun every verifier, including the tests, but not the agent."""

from pathlib import Path

import trio

from travis.traaviis.episodes import (
    EPISODE_UNAVAILABLE,
    SavedEpisode,
    load_episode,
    rebuild_receipt,
)
from travis.traaviis.kernel import get_profile, get_verifier_versions, score
from travis.traaviis.refusal import Refusal
from travis.traaviis.sessions import SUBMISSION_RUNNER, EpisodeOptions, open_session
from travis.traaviis.storage.canonical_json import (
    Document,
    encode_canonical_json,
    get_field,
    omit_keys,
)
from travis.traaviis.storage.content_ids import compute_content_id

_OUTPUT_DIGESTS = ("stdout_digest", "stderr_digest")


async def verify_episode(episode_directory: Path, options: EpisodeOptions) -> Document:
    """Return a report whose `outcome` is `closed`, `mismatch` or `unavailable`.

    Raise `Refusal` only if this machine cannot run the tests as the task requires.
    """
    try:
        saved_episode = await trio.to_thread.run_sync(load_episode, episode_directory)
        version_problems = _find_version_problems(saved_episode)
    except Refusal as error:
        outcome = "unavailable" if error.code == EPISODE_UNAVAILABLE else "mismatch"
        return _build_report(outcome, None, {"closure": _build_check_result([error.message])})
    episode = saved_episode.episode
    checks = {
        name: _build_check_result(problems) for name, problems in saved_episode.problems.items()
    }
    checks["verifier_versions"] = _build_check_result(version_problems)
    # Do not run commands from an episode that has already failed a check.
    if not all(check["ok"] for check in checks.values()):
        return _build_report(
            "unavailable" if version_problems else "mismatch", saved_episode, checks
        )
    assert episode.submission is not None
    if episode.task.is_strict:
        await trio.to_thread.run_sync(
            get_profile(episode.task).validate_task, episode.task, options
        )
    async with open_session(
        episode.task, options._replace(toolchain={}), is_replay=True
    ) as session:
        replayed_episode = await score(
            session, episode.submission, episode.receipt["verifier_versions"]
        )
    signals_with_changed_output = [
        n
        for n, item in replayed_episode.evidence.items()
        if _is_output_only_difference(item, episode.evidence[n])
    ]
    evidence = replayed_episode.evidence | {
        name: episode.evidence[name] for name in signals_with_changed_output
    }
    checks |= _compare_receipts(saved_episode, rebuild_receipt(episode._replace(evidence=evidence)))
    for name in signals_with_changed_output:
        checks["signals"][name]["output_differs"] = True
    all_checks_pass = all(
        c["ok"] for c in [*omit_keys(checks, "signals").values(), *checks["signals"].values()]
    )
    return _build_report("closed" if all_checks_pass else "mismatch", saved_episode, checks)


def _find_version_problems(saved_episode: SavedEpisode) -> list[str]:
    task, receipt, submission, _, _ = saved_episode.episode
    current_versions = get_verifier_versions(task)
    recorded_versions = get_field(receipt, "verifier_versions", dict, EPISODE_UNAVAILABLE)
    problems = [
        f"{name} was scored by {recorded_versions.get(name)}, which this program does not have"
        for name, version in current_versions.items()
        # A signal that had no implementation when it was recorded is not scored on replay.
        if recorded_versions.get(name) not in (version, {**version, "implementation": None})
    ]
    if recorded_versions.keys() - current_versions.keys():
        problems.append("the receipt names verifiers that the task does not")
    if submission and submission.runner not in (get_profile(task).RUNNER, SUBMISSION_RUNNER):
        problems.append(f"the runner {submission.runner!r} is not known")
    return problems


def _is_output_only_difference(replayed_evidence: Document, recorded_evidence: Document) -> bool:
    """Return whether the two documents differ, but only in the digests of test output."""

    def strip_output_digests(value: object) -> object:
        if isinstance(value, dict):
            return {
                key: strip_output_digests(item)
                for key, item in omit_keys(value, *_OUTPUT_DIGESTS).items()
            }
        return [strip_output_digests(item) for item in value] if isinstance(value, list) else value

    return replayed_evidence != recorded_evidence and encode_canonical_json(
        strip_output_digests(replayed_evidence)
    ) == encode_canonical_json(strip_output_digests(recorded_evidence))


def _compare_receipts(saved_episode: SavedEpisode, rebuilt_receipt: Document) -> Document:
    stored_receipt = saved_episode.episode.receipt
    states = (
        stored_receipt["verification"]
        if isinstance(stored_receipt.get("verification"), dict)
        else {}
    )
    signals = {}
    for name, state in rebuilt_receipt["verification"].items():
        signal = signals[name] = {
            "ok": state == states.get(name),
            "replayed": state,
            "receipt": states.get(name),
        }
        if name in rebuilt_receipt["verification_evidence"]:
            evidence_matches = (
                rebuilt_receipt["verification_evidence"][name]
                == stored_receipt["verification_evidence"][name]
            )
            signal.update(ok=signal["ok"] and evidence_matches, evidence_match=evidence_matches)
    keys = ("reward", "status", "validity")
    episode_ids = (
        rebuilt_receipt["episode_id"],
        stored_receipt.get("episode_id"),
        saved_episode.declared_id,
    )
    check_results = {
        "signal_keys": (signals.keys() == states.keys(), "the receipt has other signals"),
        "reward": (
            all(rebuilt_receipt[key] == stored_receipt.get(key) for key in keys),
            f"the replay gives {rebuilt_receipt['reward']} ({rebuilt_receipt['status']}),"
            f" and the receipt says {stored_receipt.get('reward')}"
            f" ({stored_receipt.get('status')})",
        ),
        "receipt": (
            compute_content_id("episode", stored_receipt) == episode_ids[0],
            "the replay gives another receipt",
        ),
        "episode_id": (
            episode_ids[0] == episode_ids[1] == episode_ids[2],
            f"the replay gives {episode_ids[0]}",
        ),
    }
    return {
        "signals": signals,
        **{
            k: _build_check_result([] if ok else [failure_reason])
            for k, (ok, failure_reason) in check_results.items()
        },
    }


def _build_check_result(problems: list[str]) -> Document:
    return {"ok": not problems, "detail": "; ".join(problems[:10]) or "holds"}


def _build_report(outcome: str, saved_episode: SavedEpisode | None, checks: Document) -> Document:
    rederived, attested = ["agent_process", "sandbox"], ["runner", "platform", "toolchain"]
    if saved_episode and saved_episode.episode.task.is_strict:
        attested.append(rederived.pop())
    return {
        "ok": outcome == "closed",
        "outcome": outcome,
        "episode_id": saved_episode and saved_episode.episode.receipt.get("episode_id"),
        "checks": checks,
        "execution_facts": {"rederived": rederived, "runner_attested": attested},
    }
