"""Supervise workers on one screen: what needs you, what is running, and what it costs.

Select a task to see its transcript, diff, checks, signed packets, supervisor tree and plan, and to
answer, steer, cancel or land it. Press ? for the keys. Quitting does not affect workers. The model
flags are for handoffs that you start from it. With no terminal, it prints the list once.

  travis234 dashboard
  travis234 dashboard --all --theme "Black Ice"
"""

import argparse
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

lazy import trio

from travis.gitignore_walk import find_checkout_root
from travis.settings import load_project
from travis.ui.cli import task_options
from travis.ui.cli.output import print_stdout
from travis.ui.terminal import themes
from travis.workers.api import Orchestrator
lazy from travis.ui.dashboard import app
lazy from travis.ui.dashboard.screen import DashboardScreen


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("id", nargs="?", help="a run or task to select at start")
    add("--all", action="store_true", help="every repository's work; the default outside one")
    add("--theme", metavar="NAME", help="a theme's name, or its JSON file")
    task_options.add_run_options(parser)


def run_command(args: argparse.Namespace) -> int:
    orchestrator, cwd, warnings = Orchestrator(), Path.cwd(), list[str]()
    is_global = args.all or not find_checkout_root(cwd)
    repository = None if is_global else orchestrator.find_repository(cwd)
    target = orchestrator.resolve_target(args.id, cwd) if args.id else None
    pinned_run_id = orchestrator.get_run(target).id if target else None
    status_cache = orchestrator.create_status_cache(repository, pinned_run_id)
    scope_label = Path(repository).name if repository else "everywhere"
    theme = _load_theme(args, warnings.append).adapt_to_stream(sys.stdout)
    if not (sys.stdin.isatty() and sys.stdout.isatty()) or os.environ.get("TERM") == "dumb":
        print_stdout(
            app.render_as_text(
                status_cache, scope_label, max(40, shutil.get_terminal_size((160, 0)).columns)
            )
        )
        return 0
    screen, run_options = (
        DashboardScreen(scope_label, target.id if target else ""),
        task_options.parse_run_options(args, cwd),
    )
    return trio.run(
        app.run_dashboard, screen, status_cache, orchestrator, run_options, theme, warnings
    )


def _load_theme(args: argparse.Namespace, warn: Callable[[str], object]) -> themes.Theme:
    project = load_project(find_checkout_root(Path.cwd()) or Path.cwd(), args.approve)
    if not args.theme:
        return themes.load_configured_theme(project, warn=warn)
    if args.theme.lower().endswith(".json"):
        return themes.read_theme(Path(os.path.expanduser(args.theme)), warn)
    return themes.find_theme(themes.load_themes(project, warn=warn), args.theme)
