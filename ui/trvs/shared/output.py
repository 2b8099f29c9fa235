"""Print the results and errors of `trvs` subcommands."""

import argparse
import json
import sys
from collections.abc import Iterable

from travis.errors import TravisError
from travis.ui.cli.output import EXIT_ERROR, print_stderr, print_stdout
lazy from travis.ui.terminal.columns import format_table

_MAX_LISTED_ITEMS = 20


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def print_result(
    args: argparse.Namespace, document: object, rows: Iterable[Iterable[object]]
) -> None:
    """Print `document` as JSON if `args.json` is set, and otherwise `rows` as a table."""
    if args.json:
        json.dump(document, sys.stdout, indent=2)
        print(flush=True)
        return
    print_table(rows)


def print_table(rows: Iterable[Iterable[object]]) -> None:
    """Print `rows` to stdout, with aligned columns."""
    for line in format_table([str(cell) for cell in row] for row in rows):
        print_stdout(line)


def report_error(error: TravisError, exit_status: int = EXIT_ERROR) -> int:
    """Print the code, message and details of `error` to stderr, and return `exit_status`."""
    print_stderr(f"trvs: [{error.code}] {error}")
    for key, value in getattr(error, "detail", {}).items():
        if value not in ([], ""):
            print_stderr(f"  {key}: {summarize_value(value)}".rstrip().replace("\n", "\n    "))
    return exit_status


def summarize_value(value: object) -> str:
    if isinstance(value, dict):
        value = [f"{key} {json.dumps(item)}" for key, item in value.items()]
    if not isinstance(value, list):
        return str(value)
    listed_items = [
        item if isinstance(item, str) else json.dumps(item) for item in value[:_MAX_LISTED_ITEMS]
    ]
    omitted_count = len(value) - len(listed_items)
    return ", ".join(listed_items) + (f", and {omitted_count:,} more" if omitted_count else "")
