"""Show a tool's long output, or delete the output of deleted sessions.

With no action, it prints the storage used. `collect` removes what no saved session refers to.

  travis234 artifacts show artifact-3f2a | less
  travis234 artifacts collect
"""

import argparse
import io
import shutil
import sys

from travis.actors.artifacts.garbage_collection import find_artifact, scan_objects
from travis.actors.artifacts.store import get_artifacts_directory, open_object
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.text import escape_unprintable, format_count
from travis.ui.cli.output import print_json, print_stdout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["show", "collect"])
    parser.add_argument("id", nargs="?", help="for show: an artifact's id or id prefix")
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def run_command(args: argparse.Namespace) -> int:
    if (args.action == "show") != bool(args.id):
        raise TravisError(
            ErrorCode.USAGE, "Use `artifacts show ID`, or `artifacts collect` with no id."
        )
    if args.id:
        return _print_artifact(args.id)
    storage_stats = scan_objects(remove_unused=args.action == "collect")
    unused_text = _format_size(storage_stats.unused_objects, storage_stats.unused_bytes)
    if args.json:
        print_json(storage_stats)
    elif args.action:
        print_stdout(f"Removed {unused_text}.")
    else:
        stored_text = _format_size(storage_stats.objects, storage_stats.bytes)
        print_stdout(
            f"Stored: {stored_text}. `travis234 artifacts collect` would remove {unused_text}."
        )
    return 0


def _format_size(object_count: int, byte_count: int) -> str:
    return f"{format_count(object_count, 'object')} ({format_count(byte_count, 'byte')})"


def _print_artifact(artifact_id: str) -> int:
    with open_object(get_artifacts_directory(), find_artifact(artifact_id)) as file:
        if sys.stdout.isatty():
            text_stream = io.TextIOWrapper(file, "utf-8", "replace")
            sys.stdout.writelines(
                map(escape_unprintable, iter(lambda: text_stream.read(2**16), ""))
            )
        else:
            shutil.copyfileobj(file, sys.stdout.buffer)
    return 0
