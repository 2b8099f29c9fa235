"""Render results as one self-contained HTML page that works without JavaScript."""

import base64
import hashlib
import re
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path

from travis.mailbox.records import BudgetUsage
from travis.text import escape_unprintable, format_count, format_name_list
from travis.traaviis.batches import formatting
from travis.traaviis.batches.result_store import BatchPlan, ResultStore
from travis.traaviis.batches.statistics import BatchStatistics, CandidateStatistics, Interval
from travis.ui.cli.formatting import format_cost, format_duration, format_usage
from travis.ui.report.episodes import EpisodeEntry, iter_entries, read_evidence_texts
from travis.ui.report.plot import get_color_class, render_plot, select_cost_axis

# The limit on the diffs and logs of all episodes together, so that a browser can open the page.
_MAX_TOTAL_TEXT_BYTES = 24 * 2**20
_MAX_VISIBLE_PAIRS = 4
_OUTCOME_SYMBOLS = {"solved": "✓", "failed": "✕", "error": "!", "invalid": "⊘", "not run": "·"}
_CLOSE_ON_ESCAPE_SCRIPT = (
    'addEventListener("keydown",e=>{if(e.key=="Escape")'
    'document.querySelector(".episode:target .close")?.click()})'
)
_DIFF_CSS_CLASSES = {"@": "hunk", "+": "add", "-": "del"}


def _escape_text(value: str) -> str:
    return escape(escape_unprintable(value))


def render_html(
    results: ResultStore, plan: BatchPlan, batch_stats: BatchStatistics
) -> Iterator[str]:
    names = format_name_list(
        [*dict.fromkeys(environment["name"] for environment in plan.environments)], 2
    )
    candidates_text = format_count(len(plan.candidates), "candidate")
    title = f"{candidates_text} on {format_count(len(plan.tasks), 'task')}"
    episodes_text = format_count(plan.episode_count, "episode")
    script_hash = base64.b64encode(
        hashlib.sha256(_CLOSE_ON_ESCAPE_SCRIPT.encode()).digest()
    ).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{script_hash}'"
    metadata = [
        names,
        f"split {plan.split}",
        f"{episodes_text} ({plan.repeat} repeats)" if plan.repeat > 1 else episodes_text,
        format_cost(batch_stats.spend),
    ]
    yield (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}: {_escape_text(names)}</title>"
        f"<style>{Path(__file__).with_name('page.css').read_text('utf-8')}</style></head>"
        f"<body><main><header><h1>{title}</h1>"
        f'<p class="dim">{_escape_text(" · ".join(metadata))}</p></header>'
    )
    if pending_count := sum(candidate_stats.not_run for candidate_stats in batch_stats.standings):
        yield (
            f'<p class="notice">Unfinished: {pending_count:,} of {episodes_text} have not'
            " been run, and count as 0 until they are.</p>"
        )
    yield from _render_leaderboard(plan, batch_stats)
    yield '<div class="pair"><section><h2>Reward against cost</h2>'
    yield from _render_cost_plot(plan, batch_stats)
    yield "</section>"
    yield from _render_differences(batch_stats)
    yield "</div>"
    yield from _render_task_grid(results, plan, batch_stats)
    yield "</main>"
    max_text_bytes = max(min(_MAX_TOTAL_TEXT_BYTES // plan.episode_count // 3, 64_000), 500)
    for entry in iter_entries(results, plan):
        if entry.result.tries:
            yield from _render_episode(
                entry, plan, read_evidence_texts(results, entry.result, max_text_bytes)
            )
    yield f"<script>{_CLOSE_ON_ESCAPE_SCRIPT}</script></body></html>\n"


def _render_candidate_label(rank: int, candidate_stats: CandidateStatistics) -> str:
    name = _escape_text(candidate_stats.candidate_key)
    return f'<span class="rank {get_color_class(rank)}">{rank}</span> <b>{name}</b>'


def _render_interval_bar(
    value: float,
    interval: Interval,
    axis_range: Interval,
    css_class: str,
    show_zero_line: bool = False,
) -> str:
    low, middle, high = (
        100 * (position - axis_range[0]) / (axis_range[1] - axis_range[0] or 1)
        for position in (interval[0], value, interval[1])
    )
    return (
        f'<span class="bar {css_class}{" zero" if show_zero_line else ""}" aria-hidden="true">'
        f'<i style="left:{low:.1f}%;width:{high - low:.1f}%"></i>'
        f'<u style="left:{middle:.1f}%"></u></span>'
    )


def _render_leaderboard(plan: BatchPlan, batch_stats: BatchStatistics) -> Iterator[str]:
    bounds = [
        bound
        for candidate_stats in batch_stats.standings
        for bound in candidate_stats.reward_interval
    ]
    scale = (min(0, *bounds), max(*bounds, *(task.best for task in plan.tasks)))
    rows = [
        _render_cells(rank, candidate_stats, scale)
        for rank, candidate_stats in enumerate(batch_stats.standings, 1)
    ]
    yield '<section><h2>Leaderboard</h2><table class="leaderboard"><thead><tr><th>Candidate</th>'
    yield "".join(f"<th>{label}</th>" for label in rows[0]) + "</tr></thead><tbody>"
    for rank, (candidate_stats, cells) in enumerate(
        zip(batch_stats.standings, rows, strict=True), 1
    ):
        description = _escape_text(candidate_stats.about)
        yield f"<tr><th>{_render_candidate_label(rank, candidate_stats)}"
        yield f'<small title="{description}">{description}</small></th>'
        for label, (primary_text, *annotations) in cells.items():
            annotations_html = "".join(f"<small>{annotation}</small>" for annotation in annotations)
            yield f'<td data-label="{label}">{primary_text}{annotations_html}</td>'
        yield "</tr>"
    yield (
        '</tbody></table><p class="note">Means are over all episodes, so an error counts as 0.'
        " Ranges are 95% intervals over tasks.</p></section>"
    )


def _render_cells(
    rank: int, candidate_stats: CandidateStatistics, scale: Interval
) -> dict[str, tuple[str, ...]]:
    usage, episode_count, interval = (
        candidate_stats.spend,
        max(candidate_stats.run_count, 1),
        candidate_stats.reward_interval,
    )
    mean_usage = BudgetUsage(usd=usage.usd / episode_count, cost_known=usage.cost_known)
    bar = _render_interval_bar(candidate_stats.reward_mean, interval, scale, get_color_class(rank))
    scored_mean = candidate_stats.reward_mean_scored
    is_partly_scored = scored_mean is not None and candidate_stats.scored < candidate_stats.episodes
    cells: dict[str, tuple[str, ...]] = {
        "Mean reward": (
            f"<b>{candidate_stats.reward_mean:.2f}</b>{bar}",
            formatting.format_interval(interval),
        ),
        "Solved": (
            f"{candidate_stats.solved:,} of {candidate_stats.episodes:,}",
            formatting.format_interval(candidate_stats.solve_interval, ".0%"),
        ),
    }
    if (max_k := max(candidate_stats.pass_at)) > 1:
        lower_k_labels = [
            f"pass@{k} {pass_rate:.0%}"
            for k, pass_rate in candidate_stats.pass_at.items()
            if k < max_k
        ]
        cells[f"pass@{max_k}"] = (f"{candidate_stats.pass_at[max_k]:.0%}", *lower_k_labels[-2:])
    mean_cost_text = f"{format_cost(mean_usage)} each" if usage.usd else ""
    tokens = format_count(usage.tokens, "token") if usage.tokens else ""
    return cells | {
        "Errors": (
            f'<span class="warn">{error_summary}</span>'
            if (error_summary := formatting.format_failure_counts(candidate_stats))
            else "none",
            f"mean of scored: {scored_mean:.2f}" if is_partly_scored else "",
        ),
        "Cost": (format_cost(usage), mean_cost_text, tokens),
        "Time": (
            format_duration(usage.seconds),
            f"{format_duration(usage.seconds / episode_count)} each",
        ),
    }


def _render_cost_plot(plan: BatchPlan, batch_stats: BatchStatistics) -> Iterator[str]:
    yield from render_plot(batch_stats.standings, max(task.best for task in plan.tasks))
    names = (
        f"<li>{_render_candidate_label(rank, candidate_stats)}</li>"
        for rank, candidate_stats in enumerate(batch_stats.standings, 1)
    )
    yield f'<ul class="legend">{"".join(names)}</ul>'
    if "dollars" not in (title := select_cost_axis(batch_stats.standings)[0]):
        unit = title.split()[0].lower()
        yield f'<p class="note">Not every candidate reports a price, so this shows {unit}.</p>'


def _render_differences(batch_stats: BatchStatistics) -> Iterator[str]:
    if not batch_stats.differences:
        return
    pairs = sorted(
        map(formatting.orient_difference, batch_stats.differences),
        key=lambda pair: (not pair.clear, -pair.right_minus_left),
    )
    max_magnitude = max(
        abs(bound) for pair in pairs for bound in (*pair.interval, pair.right_minus_left)
    )
    yield '<section><h2>Paired differences</h2><ul class="differences">'
    for index, pair in enumerate(pairs):
        if index == _MAX_VISIBLE_PAIRS:
            hidden_count_text = format_count(len(pairs) - index, "more pair")
            yield f'</ul><details><summary>{hidden_count_text}</summary><ul class="differences">'
        css_class = "clear" if pair.clear else "unclear"
        label = "clear" if pair.clear else "could be chance"
        axis_range = (-max_magnitude, max_magnitude)
        bar = _render_interval_bar(
            pair.right_minus_left, pair.interval, axis_range, css_class, show_zero_line=True
        )
        yield (
            f"<li><div><b>{_escape_text(pair.right)}</b> minus <b>{_escape_text(pair.left)}</b>"
            f'<span class="tag {css_class}">{label}</span></div>'
            f"<div><b>{pair.right_minus_left:+.2f}</b>{bar}</div>"
            f"<small>{formatting.format_interval(pair.interval, '+.2f')}"
            f" · {formatting.format_task_counts(pair)}"
            f" · {escape(formatting.format_p_value(pair))}</small></li>"
        )
    yield "</ul></details>" if len(pairs) > _MAX_VISIBLE_PAIRS else "</ul>"
    yield (
        '<p class="note">Mean reward, task by task. The p-value is from a sign test, corrected'
        " for the number of pairs.</p></section>"
    )


def _get_anchor_id(entry: EpisodeEntry) -> str:
    return escape(f"{entry.candidate}--{entry.task.id[5:17]}--{entry.repeat}")


def _render_chip(entry: EpisodeEntry) -> str:
    symbol = _OUTCOME_SYMBOLS.get(entry.outcome) or f"{entry.result.reward:.2g}"
    tooltip = _escape_text(": ".join(filter(None, [entry.outcome, entry.result.reason[:200]])))
    link = f' href="#{_get_anchor_id(entry)}"' if entry.result.tries else ""
    css_class = entry.outcome.replace(" ", "-")
    return (
        f'<a class="chip {css_class}"{link} title="{tooltip}" aria-label="{tooltip}">{symbol}</a>'
    )


def _get_natural_sort_key(name: str) -> str:
    return re.sub(r"\d+$", lambda digits: digits[0].zfill(12), name)


def _render_task_grid(
    results: ResultStore, plan: BatchPlan, batch_stats: BatchStatistics
) -> Iterator[str]:
    candidates_by_key = {candidate.key: candidate for candidate in plan.candidates}
    scroll_class = "scroll wide" if len(candidates_by_key) > 6 else "scroll"
    symbols = {**_OUTCOME_SYMBOLS, "partial": "0.5"}
    legend = "".join(
        f'<li><span class="chip {name.replace(" ", "-")}">{symbol}</span> {name}</li>'
        for name, symbol in symbols.items()
    )
    yield (
        '<section><h2>Tasks</h2><p class="note">Choose an episode to see its diff and test output.'
        f'</p><ul class="legend">{legend}</ul><div class="{scroll_class}">'
        f'<table class="grid" style="--chips:{min(plan.repeat, 5)}"><thead><tr><th>Task</th>'
    )
    yield from (
        f"<th>{_render_candidate_label(rank, candidate_stats)}</th>"
        for rank, candidate_stats in enumerate(batch_stats.standings, 1)
    )
    yield "</tr></thead><tbody>"
    for task in sorted(plan.tasks, key=lambda task: _get_natural_sort_key(task.name)):
        label, objective = _escape_text(task.name), _escape_text(task.objective)
        yield f'<tr><th title="{label}: {objective}">{label}<small>{objective}</small></th>'
        for name in (candidate_stats.candidate_key for candidate_stats in batch_stats.standings):
            repeats = enumerate(
                results.get_repeat_results(plan, candidates_by_key[name], task.id), 1
            )
            entries = (EpisodeEntry(name, task, repeat, result) for repeat, result in repeats)
            yield f"<td>{''.join(map(_render_chip, entries))}</td>"
        yield "</tr>"
    yield "</tbody></table></div></section>"


def _render_episode(
    entry: EpisodeEntry, plan: BatchPlan, evidence_texts: dict[str, str]
) -> Iterator[str]:
    result = entry.result
    tries_text = f", in {result.tries} tries" if result.tries > 1 else ""
    repeat_text = f", repeat {entry.repeat}" if plan.repeat > 1 else ""
    metadata = {
        "Task": entry.task.objective,
        "Reward": "none" if result.reward is None else f"{result.reward:g} of {entry.task.best:g}",
        "Why": result.reason,
        "Caused by": result.blame and f"the {result.blame}",
        "Winner": result.winner,
        "Cost": format_usage(result.spend) + tries_text,
        "Episode": result.episode_id,
    }
    yield (
        f'<div class="episode" id="{_get_anchor_id(entry)}"><a class="veil" href="#_" tabindex="-1"'
        ' aria-hidden="true"></a><article role="dialog"><header><h2>'
        f'<span class="tag {entry.outcome.replace(" ", "-")}">{entry.outcome}</span> '
        f"{_escape_text(entry.candidate)} on {_escape_text(entry.task.name)}"
        f'{repeat_text}</h2><a class="close" href="#_">Close</a>'
        "</header><dl>"
    )
    yield (
        "".join(
            f"<dt>{label}</dt><dd>{_escape_text(value)}</dd>"
            for label, value in metadata.items()
            if value
        )
        + "</dl>"
    )
    for index, (title, text) in enumerate(evidence_texts.items()):
        body = "".join(_render_diff(text.splitlines())) if title == "Diff" else escape(text)
        open_attribute = " open" if title in ("Diff", "Test output") or index == 0 else ""
        pane_class = "pane" if title == "Diff" else "pane log"
        pane = f'<div class="{pane_class}"><pre>\n{body}</pre></div>'
        yield f"<details{open_attribute}><summary>{title}</summary>{pane}</details>"
    yield "</article></div>"


def _render_diff(lines: Iterable[str]) -> Iterator[str]:
    in_hunk = False
    for line in lines:
        in_hunk = line.startswith("@@") or (in_hunk and not line.startswith("diff "))
        css_class = _DIFF_CSS_CLASSES.get(line[:1], "same") if in_hunk else "file"
        yield f'<span class="{css_class}">{escape(line)}\n</span>'
