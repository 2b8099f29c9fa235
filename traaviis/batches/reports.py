"""The JSON reports of `eval` and `batch`. Each run regenerates them from the result store."""

from itertools import combinations
from pathlib import Path

import msgspec

from travis.files import remove_tree, write_atomically
from travis.traaviis.batches.result_store import (
    STORE_DIRECTORY,
    BatchPlan,
    EpisodeKey,
    EpisodeResult,
    PlannedCandidate,
    ResultStore,
)
from travis.traaviis.batches.statistics import BatchStatistics, CandidateStatistics
from travis.traaviis.episodes import EPISODE_UNAVAILABLE
from travis.traaviis.scoring.episode_comparison import compare_receipts
from travis.traaviis.storage.canonical_json import Document
from travis.traaviis.storage.file_trees import write_file
from travis.traaviis.storage.temp_directories import create_scratch_directory

_REPORT_PATHS = {"eval": ("evaluation.json",), "batch": ("batch.json", "candidates", "comparisons")}


def remove_reports(output_directory: Path, plan: BatchPlan) -> None:
    """Remove the reports of `plan`, which become stale when a new run adds results."""
    for name in _REPORT_PATHS[plan.kind]:
        remove_tree(output_directory / name)


def write_reports(
    result_store: ResultStore, plan: BatchPlan, batch_statistics: BatchStatistics
) -> Document:
    """Write all reports, the main report last, and return the main report."""
    main_report_name, *directory_names = _REPORT_PATHS[plan.kind]
    if plan.kind == "eval":
        report = _build_evaluation_report(result_store, plan, plan.candidates[0], batch_statistics)
    else:
        with create_scratch_directory(
            result_store.directory / STORE_DIRECTORY
        ) as staging_directory:
            report = _build_batch_report(result_store, plan, batch_statistics, staging_directory)
            remove_reports(result_store.directory, plan)
            for name in directory_names:
                (staging_directory / name).mkdir(exist_ok=True)
                (staging_directory / name).rename(result_store.directory / name)
    write_atomically(result_store.directory / main_report_name, _encode_report(report), 0o644)
    return report


def _encode_report(report: Document) -> bytes:
    return msgspec.json.format(msgspec.json.encode(report, order="sorted")) + b"\n"


def _build_report_header(plan: BatchPlan, *keys: str) -> Document:
    """Return the environments' common value for each of `keys`, or None where they differ."""
    first, *others = plan.environments
    header = {
        key: first[key] if all(other[key] == first[key] for other in others) else None
        for key in keys
    }
    header |= {"split": plan.split, "runtime_context": plan.runtime_context}
    return header | ({"environments": plan.environments} if others else {})


def _build_evaluation_report(
    result_store: ResultStore,
    plan: BatchPlan,
    candidate: PlannedCandidate,
    batch_statistics: BatchStatistics,
) -> Document:
    candidate_statistics = batch_statistics.get_candidate(candidate.key)
    episodes = [
        _build_episode_entry(plan, task.id, repeat_number, result)
        for task in plan.tasks
        for repeat_number, result in enumerate(
            result_store.get_repeat_results(plan, candidate, task.id), 1
        )
    ]
    return {
        "evaluation_version": "traaviis.evaluation.v1",
        **_build_report_header(plan, "env_id", "substrate_profile", "subject"),
        "episodes": episodes,
        "totals": _build_totals(
            candidate_statistics, [episode["persistence"]["status"] for episode in episodes]
        ),
        "aggregation_profile": {
            "profile": "travis.aggregation.mean-over-all.v1",
            "statistic": "arithmetic_mean",
            "population": "all_episodes",
            "unscored_policy": "zero",
            "scored": candidate_statistics.scored,
            "unscored": candidate_statistics.episodes - candidate_statistics.scored,
        },
        "statistics": _serialize_statistics(
            BatchStatistics(batch_statistics.confidence, [candidate_statistics], [])
        ),
    }


def _serialize_statistics(batch_statistics: BatchStatistics) -> Document:
    return msgspec.json.decode(msgspec.json.encode(batch_statistics), type=Document)


def _build_episode_entry(
    plan: BatchPlan, task_id: str, repeat: int, result: EpisodeResult
) -> Document:
    status, reason = "not_requested", None
    if plan.saved and result.saved:
        status = "closed"
    elif plan.saved:
        status, reason = (
            ("error", "no_artifacts") if result.episode_id else ("unavailable", "no_episode")
        )
    return {
        "task_id": task_id,
        **({"repeat": repeat} if plan.repeat > 1 else {}),
        "episode_id": result.episode_id,
        "status": result.status,
        "validity": result.validity,
        "reward": result.reward,
        "bundle": result.episode_id if status == "closed" else None,
        "error": result.reason if result.status == "error" and not result.episode_id else None,
        "persistence": {
            "requested": plan.saved,
            "status": status,
            "reason": reason,
            "error": result.reason if status == "error" else None,
        },
    }


def _build_totals(candidate_statistics: CandidateStatistics, persistence: list[str]) -> Document:
    names = ("ok", "invalid", "error", "not_run", "scored")
    means = ("reward_sum", "reward_mean", "reward_mean_scored")
    return {
        "tasks": candidate_statistics.episodes,
        **{name: getattr(candidate_statistics, name) for name in (*names, *means)},
        "persistence_closed": persistence.count("closed"),
        "persistence_error": persistence.count("error"),
    }


def _build_batch_report(
    result_store: ResultStore,
    plan: BatchPlan,
    batch_statistics: BatchStatistics,
    staging_directory: Path,
) -> Document:
    candidates = []
    for candidate in plan.candidates:
        evaluation = _build_evaluation_report(result_store, plan, candidate, batch_statistics)
        path = f"candidates/{candidate.key}/evaluation.json"
        write_file(staging_directory / path, [_encode_report(evaluation)])
        episode_ids = [episode["episode_id"] for episode in evaluation["episodes"]]
        entry = {"evaluation": path, "episode_ids": episode_ids, "totals": evaluation["totals"]}
        candidates.append({"candidate_key": candidate.key, **entry})
    tasks = [
        _build_task_entry(result_store, plan, task.id, staging_directory) for task in plan.tasks
    ]
    scored_count = sum(
        candidate_statistics.scored for candidate_statistics in batch_statistics.standings
    )
    return {
        "batch_version": "traaviis.serial-batch.v1",
        **_build_report_header(plan, "env_id", "substrate_profile"),
        "task_ids": [task.id for task in plan.tasks],
        "candidate_order": [candidate.key for candidate in plan.candidates],
        "candidates": candidates,
        "tasks": tasks,
        "totals": {
            "candidate_count": len(candidates),
            "task_count": len(tasks),
            "episode_count": plan.episode_count,
            "scored_count": scored_count,
            "unscored_count": plan.episode_count - scored_count,
            "comparison_count": sum(len(task["comparisons"]) for task in tasks),
            "refusal_count": sum(len(task["refusals"]) for task in tasks),
        },
        "statistics": _serialize_statistics(batch_statistics),
    }


def _build_task_entry(
    result_store: ResultStore, plan: BatchPlan, task_id: str, staging_directory: Path
) -> Document:
    """Return the entry of `task_id`. The format has one episode per candidate: repeat 1."""
    episode_keys = {c.key: EpisodeKey(c.key, c.recipe, task_id, 1) for c in plan.candidates}
    results_by_candidate = {
        key: result_store.get(episode_key) for key, episode_key in episode_keys.items()
    }
    receipts = {
        key: result_store.get_receipt(episode_keys[key])
        for key, result in results_by_candidate.items()
        if result.saved
    }
    comparisons, refusals = [], []
    for left, right in combinations(episode_keys, 2):
        pair = {"left_candidate": left, "right_candidate": right}
        if (left_receipt := receipts.get(left)) and (right_receipt := receipts.get(right)):
            comparison = compare_receipts(left_receipt, right_receipt, plan.runtime_context)
            path = f"comparisons/{task_id}/{left}--{right}.json"
            write_file(staging_directory / path, [_encode_report(comparison)])
            comparisons.append(
                {**pair, "relation": comparison["relation"], "comparison_member": path}
            )
        else:
            detail = f"{right if left_receipt else left} has no episode."
            refusals.append({**pair, "code": EPISODE_UNAVAILABLE, "detail": detail})
    episodes = {
        key: {"episode_id": result.episode_id, "status": result.status, "reward": result.reward}
        for key, result in results_by_candidate.items()
    }
    return {
        "task_id": task_id,
        "episodes": episodes,
        "comparisons": comparisons,
        "refusals": refusals,
    }
