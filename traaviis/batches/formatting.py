"""Format a batch's progress and statistics for the terminal, packets and the HTML report."""

from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from travis.mailbox.records import BudgetUsage
from travis.text import format_count
from travis.traaviis.batches.statistics import (
    CandidateStatistics,
    Interval,
    PairwiseDifference,
)


class BatchProgress(msgspec.Struct):
    total_count: int
    completed_count: int = 0
    resumed_count: int = 0  # completed by earlier runs
    solved_count: int = 0
    error_count: int = 0
    elapsed_seconds: float = 0  # of the current run only
    total_spend: BudgetUsage = BudgetUsage()
    current_run_spend: BudgetUsage = BudgetUsage()  # of the current run only

    @property
    def remaining_seconds(self) -> float | None:
        newly_completed_count = self.completed_count - self.resumed_count
        return (
            self.elapsed_seconds / newly_completed_count * (self.total_count - self.completed_count)
            if newly_completed_count
            else None
        )


_MAX_LISTED_ERRORS = 5


def format_clock_time(seconds: float) -> str:
    minutes, remaining_seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{remaining_seconds:02}"


def format_batch_progress(progress: BatchProgress) -> str:
    remaining_seconds = progress.remaining_seconds
    parts = [
        f"{progress.completed_count:,} of {format_count(progress.total_count, 'episode')}",
        f"{progress.solved_count:,} solved",
        progress.error_count and format_count(progress.error_count, "error"),
        progress.total_spend.usd and f"${progress.total_spend.usd:,.2f}",
        remaining_seconds and f"{format_clock_time(remaining_seconds)} left",
    ]
    return ", ".join(str(part) for part in parts if part)


class ProgressThrottle:
    """Limits progress reports to one per `max_reports`th of a batch and `min_interval_seconds`."""

    def __init__(self, max_reports: int, min_interval_seconds: float = 0) -> None:
        self._max_reports, self._min_interval_seconds = max_reports, min_interval_seconds
        self._last_step, self._last_report_time = -1, -min_interval_seconds

    def should_report(self, progress: BatchProgress) -> bool:
        step = progress.completed_count * self._max_reports // progress.total_count
        interval_elapsed = (
            progress.elapsed_seconds - self._last_report_time >= self._min_interval_seconds
            or step == self._max_reports
        )
        if should_report := step > self._last_step and interval_elapsed:
            self._last_step, self._last_report_time = step, progress.elapsed_seconds
        return should_report


def format_interval(interval: Interval, format_spec: str = ".2f") -> str:
    return f"{interval[0]:{format_spec}} to {interval[1]:{format_spec}}"


def format_failure_counts(candidate_statistics: CandidateStatistics) -> str:
    parts = [
        candidate_statistics.error and format_count(candidate_statistics.error, "error"),
        candidate_statistics.invalid and f"{candidate_statistics.invalid:,} invalid",
        candidate_statistics.not_run and f"{candidate_statistics.not_run:,} not run",
    ]
    return ", ".join(str(part) for part in parts if part)


def format_candidate_summary(candidate_statistics: CandidateStatistics) -> str:
    solved_text = f"solved {candidate_statistics.solved:,} of {candidate_statistics.episodes:,}"
    interval_text = format_interval(candidate_statistics.reward_interval)
    reward_text = f"mean reward {candidate_statistics.reward_mean:.2f} (95%: {interval_text})"
    failures_text = format_failure_counts(candidate_statistics) or "no errors"
    return f"{solved_text} ({failures_text}), {reward_text}."


def orient_difference(difference: PairwiseDifference) -> PairwiseDifference:
    """Return `difference` with the higher-scoring candidate on the right."""
    if difference.right_minus_left >= 0:
        return difference
    return replace(
        difference,
        left=difference.right,
        right=difference.left,
        right_minus_left=-difference.right_minus_left,
        interval=(-difference.interval[1], -difference.interval[0]),
        left_higher=difference.right_higher,
        right_higher=difference.left_higher,
    )


def format_p_value(difference: PairwiseDifference) -> str:
    return "p < 0.001" if difference.p_value < 0.001 else f"p = {difference.p_value:.2g}"


def format_task_counts(difference: PairwiseDifference) -> str:
    counts_text = f"higher on {difference.right_higher:,} and lower on {difference.left_higher:,}"
    return f"{counts_text} of {format_count(difference.tasks, 'task')}"


def format_comparison(difference: PairwiseDifference) -> str:
    difference = orient_difference(difference)
    conclusion = f"{difference.right} beats {difference.left}"
    if not difference.clear:
        conclusion = f"No clear difference between {difference.right} and {difference.left}"
    difference_text = (
        f"{difference.right_minus_left:+.2f} (95%: {format_interval(difference.interval, '+.2f')})"
    )
    details = [difference_text, format_task_counts(difference), format_p_value(difference)]
    return f"{conclusion}: {', '.join(details)}."


def format_error_counts(error_counts: Mapping[str, int]) -> list[str]:
    most_common_errors = sorted(error_counts.items(), key=lambda item: -item[1])[
        :_MAX_LISTED_ERRORS
    ]
    return [
        f"{format_count(error_count, 'error')}: {reason}"
        for reason, error_count in most_common_errors
    ]
