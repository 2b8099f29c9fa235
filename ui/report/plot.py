"""Reward against cost, as SVG. Each candidate is a numbered point, with its interval."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from travis.traaviis.batches.statistics import CandidateStatistics

_WIDTH, _HEIGHT = 440, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 420, 16, 252


def select_cost_axis(ranked_stats: Sequence[CandidateStatistics]) -> tuple[str, str, list[float]]:
    """Return (title, tick prefix, cost by candidate) in the first unit that all reported."""
    usages = [
        (candidate_stats.spend, max(candidate_stats.run_count, 1))
        for candidate_stats in ranked_stats
    ]
    if all(usage.cost_known for usage, _ in usages) and any(usage.usd for usage, _ in usages):
        return (
            "US dollars per episode",
            "$",
            [usage.usd / episode_count for usage, episode_count in usages],
        )
    if all(usage.tokens for usage, _ in usages):
        return (
            "Tokens per episode",
            "",
            [usage.tokens / episode_count for usage, episode_count in usages],
        )
    return (
        "Seconds per episode",
        "",
        [usage.seconds / episode_count for usage, episode_count in usages],
    )


def compute_ticks(low: float, high: float) -> list[float]:
    """Return round tick values that span `low` to `high` in at most six steps."""
    width = high - low or 1.0
    power = 10.0 ** math.floor(math.log10(width / 5))
    step = next(power * n for n in (1, 2, 5, 10) if power * n * 5 >= width * (1 - 1e-9))
    first, last = math.floor(low / step + 1e-9), math.ceil((low + width) / step - 1e-9)
    return [index * step for index in range(first, last + 1)]


def render_plot(ranked_stats: Sequence[CandidateStatistics], max_reward: float) -> Iterator[str]:
    title, tick_prefix, costs = select_cost_axis(ranked_stats)
    bounds = [
        bound for candidate_stats in ranked_stats for bound in candidate_stats.reward_interval
    ]
    x_ticks, y_ticks = (
        compute_ticks(0, max(costs) * 1.05),
        compute_ticks(min(0, *bounds), max(max_reward, *bounds)),
    )

    def scale_x(value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * value / x_ticks[-1], 1)

    def scale_y(value: float) -> float:
        return round(
            _BOTTOM - (_BOTTOM - _TOP) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1
        )

    yield f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Mean reward by {title}">'
    for tick in y_ticks:
        yield f'<path class="rule" d="M{_LEFT} {scale_y(tick)}H{_RIGHT}"/>'
        yield f'<text x="{_LEFT - 8}" y="{scale_y(tick) + 4}" text-anchor="end">{tick:g}</text>'
    digits = max(-math.floor(math.log10(x_ticks[1]) + 1e-9), 0)
    if tick_prefix and digits == 1:
        digits = 2  # show cents
    for tick in x_ticks:
        yield f'<text x="{scale_x(tick)}" y="{_BOTTOM + 20}">{tick_prefix}{tick:,.{digits}f}</text>'
    yield f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 6}">{title}</text>'
    yield f'<text transform="translate(10 {(_TOP + _BOTTOM) / 2}) rotate(-90)">Mean reward</text>'
    points = [
        (rank, candidate_stats, scale_x(cost))
        for rank, (candidate_stats, cost) in enumerate(zip(ranked_stats, costs, strict=True), 1)
    ]
    for rank, candidate_stats, point_x in points:
        low, high = map(scale_y, candidate_stats.reward_interval)
        whisker = f"M{point_x - 4} {low}h8M{point_x} {low}V{high}M{point_x - 4} {high}h8"
        yield f'<path class="whisker {get_color_class(rank)}" d="{whisker}"/>'
    for rank, candidate_stats, point_x in reversed(points):
        yield (
            f'<g class="point {get_color_class(rank)}"'
            f' transform="translate({point_x} {scale_y(candidate_stats.reward_mean)})">'
            f"<title>{escape(candidate_stats.candidate_key)}: {candidate_stats.reward_mean:.2f}"
            f" for {costs[rank - 1]:,.3g} {title}</title>"
            f'<circle r="10"/><text y="4">{rank}</text></g>'
        )
    yield "</svg>"


def get_color_class(rank: int) -> str:
    return f"c{(rank - 1) % 6}"
