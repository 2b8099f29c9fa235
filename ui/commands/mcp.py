"""Let another agent coordinate workers: serve orchestration over MCP, on stdio.

Its tools hand work off, wait, reply, cancel, show diffs and land. The model flags choose the model
of Travis's own workers, and the limits apply to each run that the agent starts.

  claude mcp add travis -- travis234 mcp --budget 5
"""

import argparse
import os
from pathlib import Path

import trio

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.ui.cli import task_options
lazy from travis.ui.servers.mcp_base import serve_stdio
lazy from travis.ui.servers.orchestration_mcp import create_orchestration_server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cwd", default=".", metavar="DIR", help="the project; default: .")
    task_options.add_run_options(parser)


def run_command(args: argparse.Namespace) -> int:
    if not (project_directory := Path(os.path.expanduser(args.cwd)).resolve()).is_dir():
        raise TravisError(ErrorCode.NOT_FOUND, f"{project_directory} is not a directory.")
    trio.run(
        serve_stdio,
        create_orchestration_server(task_options.parse_run_options(args, project_directory)),
    )
    return 0
