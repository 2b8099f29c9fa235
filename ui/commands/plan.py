"""Have the model draft a plan, for you to read and then run.

It reads the project and runs nothing. The plan is printed, and saved as plan.toml, or under the
next free name. Exits 0 with a valid plan, and 1 if the model produced none.

  travis234 plan "Add CSV export, with a command and docs"
  travis234 run plan.toml
"""

import argparse
import os
import shlex
import sys
from itertools import count
from pathlib import Path

import trio

from travis.actors.providers.catalog.selection import select_route
from travis.actors.types.events import Event, format_warning
from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.files import write_atomically
from travis.settings import load_project
from travis.text import format_count, replace_surrogates
from travis.ui.agent.print_mode import print_step
from travis.ui.cli import task_options
from travis.ui.cli.model_options import add_model_options, add_trust_options, parse_model_choice
from travis.ui.cli.output import print_json, print_json_error, print_stderr, print_stdout
from travis.workers.api import draft_plan, get_repository_root

_MAX_REQUEST_LENGTH = 131_072


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("request", nargs="+", metavar="REQUEST", help="what to plan, or - to read it from stdin")
    add("-o", "--output", metavar="FILE", help="where to save it, or - to only print it")
    add("--force", action="store_true", help="replace the file if it exists")
    task_options.add_json_option(parser)
    add_trust_options(parser)
    add_model_options(parser)


def run_command(args: argparse.Namespace) -> int:
    is_from_stdin = args.request == ["-"]
    request = replace_surrogates(
        sys.stdin.read(_MAX_REQUEST_LENGTH + 1) if is_from_stdin else " ".join(args.request)
    )
    require(request.strip(), ErrorCode.USAGE, "REQUEST is empty. Describe what to plan.")
    require(
        len(request) <= _MAX_REQUEST_LENGTH,
        ErrorCode.USAGE,
        f"REQUEST is longer than {_MAX_REQUEST_LENGTH:,} characters.",
    )
    output_path = (
        None if args.output == "-" else Path(os.path.expanduser(args.output or "plan.toml"))
    )
    if output_path:
        _validate_output_path(output_path, allow_existing=args.force or not args.output)
    project, choice = (
        load_project(get_repository_root(Path.cwd()), args.approve),
        parse_model_choice(args),
    )
    route = select_route(choice, project, print_stderr)
    try:
        draft = trio.run(draft_plan, request, project, route, choice, _print_event)
    except TravisError as error:
        if error.code != ErrorCode.NO_PLAN:
            raise
        print_stderr(f"travis234: {error}")
        if args.json:
            print_json_error(error)
        return 1
    if not args.json:
        print_stdout(draft.text.rstrip())  # before saving, so that a write error loses nothing
    if output_path:
        output_path = _save_plan(output_path, draft.text, args.force)
    if args.json:
        print_json(
            {
                "path": output_path and str(output_path),
                "plan": draft.text,
                "tasks": draft.task_specs,
            }
        )
    if output_path:
        task_count_text = format_count(len(draft.task_specs), "task")
        print_stderr(f"\nSaved {task_count_text}. Nothing has run. Review the plan, then run:")
        print_stderr(f"  travis234 run {shlex.quote(str(output_path))}")
    return 0


def _print_event(event: Event) -> None:
    if warning := format_warning(event):
        print_stderr(warning)
    print_step(event)


def _validate_output_path(path: Path, allow_existing: bool) -> None:
    """Raise `usage` if `path` cannot be written. Call this before any model request."""
    require(not path.is_dir(), ErrorCode.USAGE, f"{path} is a directory. Give --output a file.")
    is_writable = path.parent.is_dir() and os.access(path.parent, os.W_OK)
    require(
        is_writable,
        ErrorCode.USAGE,
        f"{path.parent.absolute()} is not a writable directory.",
    )
    exists_message = f"{path} exists. Name another file, or add --force to replace it."
    require(allow_existing or not os.path.lexists(path), ErrorCode.USAGE, exists_message)


def _save_plan(path: Path, text: str, overwrite: bool) -> Path:
    if overwrite:
        write_atomically(path, text.encode(), 0o644)
        return path
    candidate_path = path
    for suffix_number in count(2):
        try:
            with candidate_path.open("x", encoding="utf-8") as file:
                file.write(text)
            break
        except FileExistsError:
            candidate_path = path.with_stem(f"{path.stem}-{suffix_number}")
    return candidate_path
