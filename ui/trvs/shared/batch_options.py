"""The options, progress bar and final summary of `eval` and `batch`."""

import argparse
import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from travis.text import format_name_list, truncate_to_line
from travis.traaviis.batches import formatting
from travis.traaviis.batches.formatting import BatchProgress
from travis.traaviis.batches.planner import validate_output_directory
from travis.traaviis.batches.spec import (
    MAX_JOBS,
    MAX_REPEATS,
    BatchSpec,
    Candidate,
    EpisodeSettings,
    list_inherited_variables,
    reject_inline_secrets,
    validate_batch_spec,
)
from travis.traaviis.batches.statistics import BatchStatistics
from travis.ui.cli import task_options
from travis.ui.cli.formatting import format_usage
from travis.ui.cli.output import print_stderr, print_stdout
from travis.ui.trvs.shared.agent_options import add_agent_options, read_toolchain, run_interruptibly
from travis.ui.trvs.shared.output import add_json_option, print_result
from travis.workers.batches.scheduler import BatchResult, run_batch
lazy from travis.ui.trvs.shared.detach import submit_to_worker

_PROGRESS_BAR_WIDTH = 24


def add_batch_options(parser: argparse.ArgumentParser) -> None:
    add, int_range = parser.add_argument, task_options.make_int_parser
    add("--output", type=Path, metavar="DIR", help="store and resume the results in DIR")
    add(
        "--repeat",
        type=int_range(1, MAX_REPEATS),
        default=1,
        metavar="N",
        help="episodes per task and candidate",
    )
    add(
        "--jobs",
        type=int_range(1, MAX_JOBS),
        metavar="N",
        help="concurrent episodes; default: the CPU count",
    )
    retries_help = "retries of an error that the candidate did not cause; default 2"
    add("--retries", type=int_range(0, 100), default=2, metavar="N", help=retries_help)
    add("--scheduler", metavar="ADDRESS", help="run the episodes on this Dask cluster")
    task_options.add_budget_options(parser)
    task_options.add_detach_option(parser)
    add_agent_options(parser)
    add_json_option(parser)


def build_batch_spec(
    args: argparse.Namespace, candidates: Sequence[Candidate], **overrides: object
) -> BatchSpec:
    settings = EpisodeSettings(
        platform=args.platform,
        toolchain=read_toolchain(args),
        sandbox=not args.no_sandbox,
        env=tuple(args.env),
        show=tuple(map(os.path.abspath, args.show)),
        home=args.home and os.path.abspath(args.home),
    )
    batch_spec = BatchSpec(
        packages=args.packages,
        candidates=list(candidates),
        output=args.output and str(args.output),
        repeat=args.repeat,
        jobs=args.jobs,
        retries=args.retries,
        budget=task_options.parse_budget(args),
        scheduler=args.scheduler,
        settings=settings,
    )
    return msgspec.structs.replace(batch_spec, **overrides)


def run_batch_detached(batch_spec: BatchSpec, args: argparse.Namespace) -> int:
    validate_batch_spec(batch_spec)
    validate_output_directory(batch_spec, required=True)
    reject_inline_secrets(batch_spec, "--detach")
    prompt = msgspec.json.encode(batch_spec).decode()
    return submit_to_worker(
        "eval",
        prompt,
        f"Evaluate {format_name_list(batch_spec.packages, 3)}",
        args,
        list_inherited_variables(batch_spec),
    )


def run_batch_in_foreground(batch_spec: BatchSpec, args: argparse.Namespace) -> BatchResult:
    progress_bar = _ProgressBar()
    try:
        batch_result = run_interruptibly(
            run_batch, batch_spec, progress_bar.log, progress_bar.update
        )
    except BaseException:
        if batch_spec.output and progress_bar.has_started:
            progress_bar.log(
                f"Finished episodes are kept in {batch_spec.output}. Run again to resume."
            )
        raise
    progress_bar.clear()
    if args.json:
        print_result(args, batch_result.report, ())
    else:
        for line in format_batch_summary(batch_result.statistics):
            print_stdout(line)
    for line in formatting.format_error_counts(batch_result.error_counts):
        print_stderr(line)
    if batch_result.stop_reason:
        advice = " Raise the limit, and run again to resume." if batch_spec.output else ""
        print_stderr(batch_result.stop_reason + advice)
    if batch_spec.output:
        print_stderr(f"To see each episode: trvs report {shlex.quote(batch_spec.output)}")
    return batch_result


def format_batch_summary(batch_stats: BatchStatistics) -> Iterator[str]:
    for candidate_stats in batch_stats.standings:
        summary = formatting.format_candidate_summary(candidate_stats)
        yield f"{candidate_stats.candidate_key}: {summary}"
        if (
            candidate_stats.reward_mean_scored is not None
            and candidate_stats.scored < candidate_stats.episodes
        ):
            mean = f"{candidate_stats.reward_mean_scored:.2f}"
            yield f"  mean over the {candidate_stats.scored:,} scored episodes only: {mean}"
        if len(candidate_stats.pass_at) > 1:
            yield "  " + ", ".join(
                f"pass@{k} {rate:.0%}" for k, rate in candidate_stats.pass_at.items()
            )
        yield f"  {format_usage(candidate_stats.spend)}"
    yield from map(formatting.format_comparison, batch_stats.differences)


class _ProgressBar:
    """Redraws one line on a terminal. If stderr is not a terminal, prints throttled lines."""

    def __init__(self) -> None:
        self.has_started = False
        self._is_interactive = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._throttle = formatting.ProgressThrottle(max_reports=20, min_interval_seconds=10)
        self._current_line = ""

    def update(self, progress: BatchProgress) -> None:
        self.has_started = True
        if self._is_interactive:
            filled_width = progress.completed_count * _PROGRESS_BAR_WIDTH // progress.total_count
            bar = ("█" * filled_width).ljust(_PROGRESS_BAR_WIDTH, "░")
            line = f"{bar} {formatting.format_batch_progress(progress)}"
            self._current_line = truncate_to_line(line, shutil.get_terminal_size().columns - 1)
            self._draw(self._current_line)
        elif self._throttle.should_report(progress):
            print_stderr(formatting.format_batch_progress(progress))

    def log(self, text: str) -> None:
        self.clear()
        print_stderr(text)

    def clear(self) -> None:
        if self._current_line:
            self._draw("")

    def _draw(self, text: str) -> None:
        print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)
