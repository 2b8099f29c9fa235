"""Check the programs, store, settings and model that Travis needs.

In a project, it installs the dependencies and runs the checks on HEAD, as a handoff would.
With --model, it also has that model make one tool call, which takes about 5,000 tokens, and reports
streaming, tools, caching and cost. Exits 1 if something would stop a handoff.

  travis234 doctor
  travis234 doctor --model anthropic/claude-opus-5-6
"""

import argparse
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

lazy import trio

from travis import trust
from travis.actors.providers.catalog.selection import WarningCallback, select_route
from travis.actors.providers.types import Route
from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.git import run_git
from travis.gitignore_walk import find_checkout_root
from travis.settings import load_project
from travis.supervisor.sandbox import bubblewrap
from travis.text import escape_unprintable, format_count, format_name_list
from travis.ui.cli import task_options
from travis.ui.cli.model_options import add_model_options, add_trust_options, parse_model_choice
from travis.ui.cli.output import print_json, print_stderr, print_stdout
from travis.workers.api import (
    Orchestrator,
    get_orchestration_settings,
    get_repository_root,
    get_sandbox_level,
    reject_misplaced_settings,
)
lazy from travis.actors.core.model_probe import probe_model

_MIN_GIT_VERSION = (2, 39)
_DETAIL_COLUMN = 18


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help_text = "only show the project's commands; do not run them"
    parser.add_argument("--no-check", action="store_true", help=help_text)
    task_options.add_json_option(parser)
    add_trust_options(parser)
    add_model_options(parser)


def _check_git(args: argparse.Namespace) -> str:
    version = run_git("/", "version")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _MIN_GIT_VERSION:
        raise TravisError(
            ErrorCode.GIT_UNAVAILABLE, f"{version} is too old. Travis needs 2.39 or later."
        )
    return version


def _check_tmux(args: argparse.Namespace) -> str:
    if not shutil.which("tmux"):
        raise TravisError(
            ErrorCode.TMUX_UNAVAILABLE, "It is not installed, so workers have no pane to attach to."
        )
    return subprocess.run(["tmux", "-V"], capture_output=True, text=True).stdout.strip()


def _check_store(args: argparse.Namespace) -> str:
    orchestrator = Orchestrator()
    orchestrator.check_store()
    worker_count = len(orchestrator.list_live_workers())
    return f"{orchestrator.directory}, {format_count(worker_count, 'live worker')}"


def _check_sandbox(args: argparse.Namespace) -> str:
    settings = get_orchestration_settings(load_project(_get_project_root(), args.approve))
    if level := get_sandbox_level(None, settings):
        return f"workers are {level}" if level == "guarded" else "workers are strictly confined"
    cause = bubblewrap.get_unavailable_reason() or 'orchestration.sandbox is "off"'
    raise TravisError(ErrorCode.SANDBOX_UNAVAILABLE, f"Workers are not confined: {cause}.")


def _get_project_root() -> Path:
    return find_checkout_root(Path.cwd()) or Path.cwd()


def _check_settings(args: argparse.Namespace) -> str:
    project = load_project(_get_project_root(), args.approve)
    reject_misplaced_settings(project)
    max_workers = get_orchestration_settings(project).max_workers
    concurrency_text = f"up to {format_count(max_workers, 'worker')} at once"
    if project.trusted:
        return f"{concurrency_text}; this directory is trusted"
    if ignored_paths := trust.find_trust_gated_paths(project.directory):
        names = format_name_list([str(path) for path in ignored_paths])
        return f"{concurrency_text}; ignoring {names} until `travis234 trust`"
    return f"{concurrency_text}; this directory is not trusted"


def _select_model_route(args: argparse.Namespace, warn: WarningCallback = ignore) -> Route:
    project = load_project(_get_project_root(), args.approve)
    return select_route(parse_model_choice(args), project, warn)


def _check_model(args: argparse.Namespace) -> str:
    model = _select_model_route(args, print_stderr).model
    return f"{model.label} at {model.base_url}"


def _check_repository(args: argparse.Namespace) -> str:
    return str(get_repository_root(Path.cwd()))


def _check_project(args: argparse.Namespace) -> Iterator[tuple[str, str, str]]:
    """Yield (name, status, detail) for the install and for each check of a handoff here."""
    try:
        trial = Orchestrator().plan_project_trial(_get_project_root(), args.approve, print_stderr)
        checks = trial.gate_config.checks
        results = (
            [] if args.no_check or not (checks or trial.install_commands) else trial.run_checks()
        )
    except (TravisError, OSError) as error:
        yield "project", "FAIL", str(error)
        return
    yield "install", "ok", "\n".join(trial.install_commands) or "nothing to install"
    if not checks:
        yield "check", "note", "No test command was detected, so a handoff needs --check CMD."
    elif args.no_check:
        yield from (("check", "ok", f"{check} (not run)") for check in checks)
    for result in results:
        if result.passed:
            yield "check", "ok", f"{result.command} passes on HEAD in {result.seconds:.1f} s"
            continue
        detail = [f"{result.command} {result.problem} on HEAD", *result.output.splitlines()[-8:]]
        status = "FAIL" if result.exit_code in (126, 127) else "note"
        yield "check", status, "\n".join(map(escape_unprintable, detail))


# name: (probe, the status that is reported if it raises)
_PROBES: dict[str, tuple[Callable[[argparse.Namespace], str], str]] = {
    "git": (_check_git, "FAIL"),
    "tmux": (_check_tmux, "note"),
    "store": (_check_store, "FAIL"),
    "settings": (_check_settings, "FAIL"),
    "sandbox": (_check_sandbox, "note"),
    "model": (_check_model, "FAIL"),
    "repository": (_check_repository, "note"),
}


def run_command(args: argparse.Namespace) -> int:
    results = []
    for name, (probe, severity) in _PROBES.items():
        try:
            results.append({"name": name, "status": "ok", "detail": probe(args)})
        except (TravisError, OSError) as error:
            results.append({"name": name, "status": severity, "detail": str(error)})
    passed_names = {result["name"] for result in results if result["status"] == "ok"}
    if passed_names >= {"store", "settings", "repository"}:
        results += [
            dict(zip(("name", "status", "detail"), row, strict=True))
            for row in _check_project(args)
        ]
    if args.model and any(r["name"] == "model" and r["status"] == "ok" for r in results):
        results += [result._asdict() for result in trio.run(probe_model, _select_model_route(args))]
    is_healthy = all(result["status"] != "FAIL" for result in results)
    if args.json:
        print_json({"ok": is_healthy, "checks": results})
    else:
        for result in results:
            line = "{status:<5} {name:<11} {detail}".format_map(result)
            print_stdout(line.replace("\n", "\n" + " " * _DETAIL_COLUMN))
    return 0 if is_healthy else 1
