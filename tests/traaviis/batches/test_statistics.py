import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from travis.traaviis.batches.result_store import (
    STORE_DIRECTORY,
    BatchPlan,
    EpisodeResult,
    PlannedCandidate,
    PlannedTask,
    open_result_store,
)
from travis.traaviis.batches.statistics import (
    compute_batch_statistics,
    compute_paired_interval,
    compute_sign_test_p_value,
    compute_wilson_interval,
    estimate_pass_at_k,
)

_RESULTS = {
    "1": EpisodeResult(status="ok", reward=1.0, solved=True),
    "0": EpisodeResult(status="ok", reward=0.0),
    "e": EpisodeResult(status="error"),
    "-": EpisodeResult(),
}


def compute_statistics(directory, **rows):
    """Return the statistics of `rows`: one token per task, with a `_RESULTS` key per repeat."""
    grid = {key: row.split() for key, row in rows.items()}
    first = next(iter(grid.values()))
    plan = BatchPlan(
        kind="batch",
        split="all",
        repeat=len(first[0]),
        saved=True,
        environments=[],
        runtime_context={},
        tasks=[PlannedTask(str(n), "", "", 1.0) for n in range(len(first))],
        candidates=[PlannedCandidate(key, "", "") for key in grid],
    )
    (directory / STORE_DIRECTORY).mkdir(exist_ok=True)
    with open_result_store(directory, create=True) as results:
        for episode_key in plan.iter_episode_keys():
            letter = grid[episode_key.candidate][int(episode_key.task_id)][episode_key.repeat - 1]
            results.record(episode_key, _RESULTS[letter], None)
        return compute_batch_statistics(results, plan)


def test_errors_count_as_zero_in_mean_reward(tmp_path):
    statistics = compute_statistics(tmp_path, a="1 1 1 1 1 1 0 0 e e").get_candidate("a")
    assert (statistics.solved, statistics.episodes, statistics.error) == (6, 10, 2)
    assert (statistics.reward_mean, statistics.reward_mean_scored) == (0.6, 0.75)


def test_repeats_do_not_narrow_interval(tmp_path):
    once = compute_statistics(tmp_path, a="1 0").get_candidate("a")
    assert (
        compute_statistics(tmp_path, a="1111 0000").get_candidate("a").reward_interval
        == once.reward_interval
    )


def test_pass_at_k_is_the_mean_over_tasks(tmp_path):
    assert compute_statistics(tmp_path, a="100 000 11e").get_candidate("a").pass_at == approx(
        {1: 1 / 3, 2: 5 / 9, 3: 2 / 3}
    )


def test_pair_is_compared_on_tasks_that_both_finished(tmp_path):
    (pair,) = compute_statistics(tmp_path, a="1 0 e 1 0", b="1 1 1 - 0").differences
    assert (pair.tasks, pair.right_minus_left, pair.right_higher) == (4, 0.5, 2)
    assert not pair.clear


def test_holm_correction_raises_significance_threshold(tmp_path):
    none, six = "0 " * 8, "1 " * 6 + "0 0"
    assert compute_statistics(tmp_path, a=none, b=six).differences[0].clear
    assert not any(
        pair.clear for pair in compute_statistics(tmp_path, a=none, b=six, c=six).differences
    )


def test_statistics_match_published_values():
    # Newcombe's example of 81 in 263, and a binomial table's 2 of 12.
    assert compute_wilson_interval(81 / 263, 263) == approx((0.2553, 0.3662), abs=1e-4)
    assert compute_wilson_interval(0, 20) == approx((0, 0.1611), abs=1e-4)
    assert compute_sign_test_p_value(2, 10) == approx(2 * (1 + 12 + 66) / 4096)
    assert (compute_sign_test_p_value(0, 0), compute_sign_test_p_value(3000, 3000)) == (1, 1)


@given(st.integers(1, 7), st.data())
def test_pass_at_k_matches_exhaustive_enumeration(attempt_count, data):
    solved, k = data.draw(st.integers(0, attempt_count)), data.draw(st.integers(1, attempt_count))
    draws = [any(d) for d in itertools.combinations([n < solved for n in range(attempt_count)], k)]
    assert estimate_pass_at_k(k, solved, attempt_count) == approx(sum(draws) / len(draws))


@pytest.mark.parametrize(
    ("tasks", "left", "right"), [(10, 0.1, 0.3), (30, 0.5, 0.5), (50, 0.9, 0.6)]
)
def test_intervals_have_nominal_coverage(tasks, left, right):
    rng, coverage_counts = random.Random(0), [0, 0]
    for _ in range(1000):
        pairs = [(rng.random() < left, rng.random() < right) for _ in range(tasks)]
        low, high = compute_wilson_interval(sum(a for a, _ in pairs) / tasks, tasks)
        coverage_counts[0] += low <= left <= high
        low, high = compute_paired_interval([b - a for a, b in pairs])
        coverage_counts[1] += low <= right - left <= high
    assert all(915 <= count <= 995 for count in coverage_counts), coverage_counts
