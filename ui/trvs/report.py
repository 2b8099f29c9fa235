"""Write a batch's results as one HTML page, as CSV, or as JUnit XML.

    trvs report results                    # writes results/report.html
    trvs report results --csv scores.csv --junit scores.xml

It also works on a batch that is still running, or was interrupted. A FILE of - is stdout.
"""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.traaviis.batches.result_store import open_result_store
from travis.traaviis.batches.statistics import compute_batch_statistics
from travis.traaviis.storage.file_trees import write_file
from travis.traaviis.storage.temp_directories import create_scratch_directory
from travis.ui.cli.output import print_stderr, print_stdout
from travis.ui.report import html_page, tables
from travis.ui.trvs.shared.batch_options import format_batch_summary
from travis.ui.trvs.shared.output import add_json_option, print_result

_RENDERERS_BY_FORMAT = {
    "html": html_page.render_html,
    "csv": tables.render_csv,
    "junit": tables.render_junit,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", type=Path, metavar="DIR", help="the --output of eval or batch")
    add("--html", metavar="FILE", help="the page; default: DIR/report.html")
    add("--csv", metavar="FILE", help="a row for each episode")
    add("--junit", metavar="FILE", help="a suite for each candidate, and a case for each episode")
    add_json_option(parser)


def run_command(args: argparse.Namespace) -> int:
    destinations = {
        format_name: getattr(args, format_name)
        for format_name in _RENDERERS_BY_FORMAT
        if getattr(args, format_name)
    }
    if (stdout_count := [*destinations.values()].count("-")) + args.json > 1:
        raise TravisError(ErrorCode.USAGE, "Only one format can be written to stdout.")
    if not (destinations or args.json):
        destinations = {"html": str(args.results / "report.html")}
    with open_result_store(args.results) as results, results.open_read_transaction():
        plan = results.load_plan()
        batch_stats = compute_batch_statistics(results, plan)
        for format_name, destination in destinations.items():
            _write_report(
                destination,
                (
                    text.encode()
                    for text in _RENDERERS_BY_FORMAT[format_name](results, plan, batch_stats)
                ),
            )
    if args.json:
        print_result(args, msgspec.to_builtins(batch_stats), ())
    elif not stdout_count:
        print_stdout("\n".join(format_batch_summary(batch_stats)))
    return 0


def _write_report(destination: str, chunks: Iterable[bytes]) -> None:
    if destination == "-":
        sys.stdout.buffer.writelines(chunks)
        return
    path = Path(destination).resolve()
    if path.exists() and not path.is_file():
        raise TravisError(
            ErrorCode.USAGE, f"{destination} is not a regular file. For stdout, pass -."
        )
    with create_scratch_directory(path.parent) as temp_directory:
        write_file(temp_directory / "report", chunks)
        (temp_directory / "report").replace(path)
    print_stderr(f"Wrote {destination}")
