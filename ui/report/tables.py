"""Results as CSV and as JUnit XML."""

import csv
import io
from collections.abc import Iterator
from xml.etree import ElementTree

from travis.text import escape_unprintable
from travis.traaviis.batches.result_store import BatchPlan, ResultStore
from travis.traaviis.batches.statistics import BatchStatistics
from travis.ui.report.episodes import EpisodeEntry, iter_entries, read_evidence_texts

_COLUMNS = (
    *("candidate", "task", "repeat", "status", "solved", "reward", "seconds", "tokens", "usd"),
    *("tries", "reason", "winner", "task_id", "episode_id"),
)
_MAX_LOG_BYTES = 8000


def render_csv(
    results: ResultStore, plan: BatchPlan, batch_stats: BatchStatistics
) -> Iterator[str]:
    yield _format_csv_row(*_COLUMNS)
    for candidate, task, repeat, result in iter_entries(results, plan):
        usage = result.spend
        yield _format_csv_row(
            *(candidate, task.name, repeat, result.status, int(result.solved), result.reward),
            round(usage.seconds, 3),
            usage.tokens or None,
            round(usage.usd, 6) if usage.cost_known else None,
            *(result.tries, result.reason, result.winner, task.id, result.episode_id),
        )


def _format_csv_row(*values: object) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerow(_escape_formula(v) if isinstance(v, str) else v for v in values)
    return buffer.getvalue()


def _escape_formula(value: str) -> str:
    """Return `value`, prefixed with a quote if a spreadsheet would evaluate it as a formula."""
    text = escape_unprintable(value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def render_junit(
    results: ResultStore, plan: BatchPlan, batch_stats: BatchStatistics
) -> Iterator[str]:
    yield '<?xml version="1.0" encoding="UTF-8"?>\n<testsuites name="trvs">\n'
    for candidate in plan.candidates:
        candidate_stats = batch_stats.get_candidate(candidate.key)
        failure_count = candidate_stats.run_count - candidate_stats.solved - candidate_stats.error
        yield (
            f'<testsuite name="{candidate.key}" tests="{candidate_stats.episodes}"'
            f' failures="{failure_count}"'
            f' errors="{candidate_stats.error}" skipped="{candidate_stats.not_run}"'
            f' time="{candidate_stats.spend.seconds:.3f}">\n'
        )
        for entry in iter_entries(results, plan, candidate.key):
            yield _render_test_case(results, entry, plan.repeat > 1)
        yield "</testsuite>\n"
    yield "</testsuites>\n"


def _render_test_case(results: ResultStore, entry: EpisodeEntry, has_repeats: bool) -> str:
    result, name = entry.result, escape_unprintable(entry.task.name)
    if has_repeats:
        name += f" #{entry.repeat}"
    seconds = f"{result.spend.seconds:.3f}"
    case = ElementTree.Element("testcase", classname=entry.candidate, name=name, time=seconds)
    if not result.solved:
        tag = {"error": "error", "not_run": "skipped"}.get(result.status, "failure")
        reward = "" if result.reward is None else f"reward {result.reward:g}: "
        message = reward + escape_unprintable(result.reason or entry.outcome)
        output = read_evidence_texts(results, result, _MAX_LOG_BYTES).get("Test output")
        ElementTree.SubElement(case, tag, message=message).text = output
    text = ElementTree.tostring(case, encoding="unicode")
    # XML forbids these two code points, which `escape_unprintable` does not escape.
    return text.replace("\ufffe", "\ufffd").replace("\uffff", "\ufffd") + "\n"
