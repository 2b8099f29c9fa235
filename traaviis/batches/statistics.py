"""Means, confidence intervals and paired comparisons of a batch's results.

An episode with no reward counts as 0. The task is the unit of every interval: repeats of one task
are averaged first, since they are not independent of each other.
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from travis.mailbox.records import BudgetUsage
from travis.traaviis.batches.result_store import BatchPlan, PlannedCandidate, ResultStore

_Z_SCORE = 1.959963984540054  # for 95%
_ALPHA = 0.05
Interval = tuple[float, float]


class CandidateStatistics(msgspec.Struct, frozen=True, kw_only=True):
    candidate_key: str
    about: str
    episodes: int
    solved: int
    ok: int
    invalid: int
    error: int
    not_run: int
    scored: int
    reward_sum: float
    reward_mean: float  # over all episodes
    reward_interval: Interval
    reward_mean_scored: float | None
    solve_rate: float
    solve_interval: Interval
    pass_at: dict[int, float]
    spend: BudgetUsage

    @property
    def run_count(self) -> int:
        return self.episodes - self.not_run


class PairwiseDifference(msgspec.Struct, frozen=True, kw_only=True):
    """A comparison of two candidates on the tasks that both have finished."""

    left: str
    right: str
    tasks: int
    right_minus_left: float
    interval: Interval
    left_higher: int
    right_higher: int
    p_value: float  # of the sign test, with Holm's correction for the number of pairs
    clear: bool = False


class BatchStatistics(msgspec.Struct, frozen=True):
    confidence: float
    standings: list[CandidateStatistics]  # by descending mean reward
    differences: list[PairwiseDifference]

    @property
    def spend(self) -> BudgetUsage:
        return sum(
            (candidate_statistics.spend for candidate_statistics in self.standings), BudgetUsage()
        )

    def get_candidate(self, candidate_key: str) -> CandidateStatistics:
        return next(
            candidate_statistics
            for candidate_statistics in self.standings
            if candidate_statistics.candidate_key == candidate_key
        )


class _RewardScale(NamedTuple):
    minimum: float
    width: float


def compute_wilson_interval(proportion: float, sample_size: int) -> Interval:
    """Return Wilson's 95% interval. It is conservative for any mean of values in [0, 1]."""
    weight = _Z_SCORE**2 / sample_size
    center = (proportion + weight / 2) / (1 + weight)
    half_width = math.sqrt(max(weight * proportion * (1 - proportion), 0) + weight**2 / 4) / (
        1 + weight
    )
    return max(min(center - half_width, proportion), 0.0), min(
        max(center + half_width, proportion), 1.0
    )


def estimate_pass_at_k(k: int, solved_count: int, attempt_count: int) -> float:
    """Return the probability that `k` of `attempt_count` attempts include a solved one."""
    return 1 - math.comb(attempt_count - solved_count, k) / math.comb(attempt_count, k)


def compute_paired_interval(differences: Sequence[float]) -> Interval:
    """Return Agresti and Min's 95% interval for the mean of `differences`, each in [-1, 1].

    It adds half a win, half a loss and a tie, so a small unanimous sample has nonzero width.
    """
    sample_size = len(differences) + 2
    mean = math.fsum(differences) / sample_size
    variance = (math.fsum(value * value for value in differences) + 1) / sample_size - mean**2
    half_width = _Z_SCORE * math.sqrt(variance / sample_size)
    return max(mean - half_width, -1.0), min(mean + half_width, 1.0)


def compute_sign_test_p_value(wins: int, losses: int) -> float:
    """Return the two-sided p-value of the exact sign test. Ties are excluded."""
    total, combination_count, tail_count = wins + losses, 1, 0
    for success_count in range(min(wins, losses) + 1):
        tail_count += combination_count
        combination_count = combination_count * (total - success_count) // (success_count + 1)
    return min(2 * tail_count / (1 << total), 1.0)


def compute_batch_statistics(result_store: ResultStore, plan: BatchPlan) -> BatchStatistics:
    rewards = (
        result_store.get(episode_key).reward or 0.0 for episode_key in plan.iter_episode_keys()
    )
    reward_bounds = {0.0, *rewards, *(task.best for task in plan.tasks)}
    scale = _RewardScale(min(reward_bounds), max(reward_bounds) - min(reward_bounds) or 1.0)
    statistics_by_key = {
        candidate.key: _compute_candidate_statistics(result_store, plan, candidate, scale)
        for candidate in plan.candidates
    }
    pairs = [
        _compute_difference(
            left, right, statistics_by_key[left][1], statistics_by_key[right][1], scale
        )
        for left, right in combinations(statistics_by_key, 2)
    ]
    ranked_statistics = sorted(
        (statistics for statistics, _ in statistics_by_key.values()),
        key=lambda statistics: (-statistics.reward_mean, -statistics.solved),
    )
    return BatchStatistics(
        1 - _ALPHA,
        ranked_statistics,
        _apply_holm_correction([pair for pair in pairs if pair.tasks]),
    )


def _compute_candidate_statistics(
    result_store: ResultStore, plan: BatchPlan, candidate: PlannedCandidate, scale: _RewardScale
) -> tuple[CandidateStatistics, dict[str, float]]:
    """Return (the statistics of `candidate`, its mean reward by id of each finished task)."""
    counts, task_counts_by_solved = Counter[str](), Counter[int]()
    reward_sum, spend, task_means = 0.0, BudgetUsage(), {}
    for task in plan.tasks:
        repeats = result_store.get_repeat_results(plan, candidate, task.id)
        rewards = [result.reward for result in repeats if result.reward is not None]
        counts.update(result.status for result in repeats)
        counts["scored"] += len(rewards)
        task_counts_by_solved[sum(result.solved for result in repeats)] += 1
        reward_sum += math.fsum(rewards)
        spend = sum((result.spend for result in repeats), spend)
        if all(result.status != "not_run" for result in repeats):
            task_means[task.id] = math.fsum(rewards) / plan.repeat
    task_count, episode_count = len(plan.tasks), len(plan.tasks) * plan.repeat
    solved_count = sum(
        solved_repeats * frequency for solved_repeats, frequency in task_counts_by_solved.items()
    )
    low, high = compute_wilson_interval(
        (reward_sum / episode_count - scale.minimum) / scale.width, task_count
    )
    k_values = sorted({k for k in (1, 2, 3, 5, 10, 100, plan.repeat) if k <= plan.repeat})
    candidate_statistics = CandidateStatistics(
        candidate_key=candidate.key,
        about=candidate.about,
        episodes=episode_count,
        solved=solved_count,
        **{name: counts[name] for name in ("ok", "invalid", "error", "not_run", "scored")},
        reward_sum=reward_sum,
        reward_mean=reward_sum / episode_count,
        reward_interval=(scale.minimum + low * scale.width, scale.minimum + high * scale.width),
        reward_mean_scored=reward_sum / counts["scored"] if counts["scored"] else None,
        solve_rate=solved_count / episode_count,
        solve_interval=compute_wilson_interval(solved_count / episode_count, task_count),
        pass_at={
            k: sum(
                estimate_pass_at_k(k, solved_repeats, plan.repeat) * frequency
                for solved_repeats, frequency in task_counts_by_solved.items()
            )
            / task_count
            for k in k_values
        },
        spend=spend,
    )
    return candidate_statistics, task_means


def _compute_difference(
    left: str,
    right: str,
    left_means: dict[str, float],
    right_means: dict[str, float],
    scale: _RewardScale,
) -> PairwiseDifference:
    # Rounded, so that equal means that were summed in another order are a tie.
    differences = [
        round(right_means[task_id] - mean, 12)
        for task_id, mean in left_means.items()
        if task_id in right_means
    ]
    low, high = compute_paired_interval([difference / scale.width for difference in differences])
    wins, losses = (
        sum(difference > 0 for difference in differences),
        sum(difference < 0 for difference in differences),
    )
    return PairwiseDifference(
        left=left,
        right=right,
        tasks=len(differences),
        right_minus_left=math.fsum(differences) / max(len(differences), 1),
        interval=(low * scale.width, high * scale.width),
        left_higher=losses,
        right_higher=wins,
        p_value=compute_sign_test_p_value(wins, losses),
    )


def _apply_holm_correction(pairs: Sequence[PairwiseDifference]) -> list[PairwiseDifference]:
    """Return `pairs` with Holm-adjusted p-values, and with `clear` set where significant."""
    corrected, adjusted_p_value = {}, 0.0
    for rank, pair in enumerate(sorted(pairs, key=lambda pair: pair.p_value)):
        adjusted_p_value = min(max(adjusted_p_value, pair.p_value * (len(pairs) - rank)), 1.0)
        net_wins = pair.right_higher - pair.left_higher
        interval_excludes_zero = all(bound * net_wins > 0 for bound in pair.interval)
        corrected[pair] = replace(
            pair,
            p_value=adjusted_p_value,
            clear=adjusted_p_value < _ALPHA and interval_excludes_zero,
        )
    return [corrected[pair] for pair in pairs]
