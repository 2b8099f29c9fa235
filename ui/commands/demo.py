"""Watch a complete run, with no API key and no network.

It makes a small repository with failing tests, and runs a plan of three tasks, two at once, through
to landing. One worker claims a success that the gate catches, and each verdict shows its evidence.
The model is scripted; the workers, worktrees, store, signatures and checks are real. It uses a
temporary directory, not your own state.

  travis234 demo
"""

import argparse
import os
import tempfile
from pathlib import Path

import msgspec

from travis.actors.providers.catalog.selection import ModelChoice
from travis.files import remove_tree
from travis.git import NO_GIT_CONFIG_ENV, run_git
from travis.mailbox.records import Run
from travis.paths import ensure_private_directory
from travis.text import format_count
from travis.ui.cli import follow, task_options, task_report
from travis.ui.cli.output import print_json, print_stderr, print_stdout
from travis.ui.demo import mock_model_server, sample_project
from travis.ui.terminal.columns import format_table
from travis.workers.api import Orchestrator, RunOptions, RunView, describe_evidence, parse_task_spec

_MUTATION_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--keep", action="store_true", help="keep its temporary directory")
    task_options.add_json_option(parser)


def run_command(args: argparse.Namespace) -> int:
    temp_directory = Path(tempfile.mkdtemp(prefix="travis234-demo-")).resolve()
    for name in [name for name in os.environ if name.startswith("TRAVIS234_")]:
        del os.environ[name]
    os.environ.update(
        NO_GIT_CONFIG_ENV,
        TRAVIS234_CODING_AGENT_DIR=str(temp_directory / "state"),
        no_proxy="127.0.0.1",
    )
    # The default time limit for mutants is a fraction of the tests' duration, which is tiny here.
    settings = {"orchestration": {"mutationSeconds": _MUTATION_SECONDS}}
    settings_path = ensure_private_directory(temp_directory / "state") / "settings.json"
    settings_path.write_bytes(msgspec.json.encode(settings))
    orchestrator, project_directory = Orchestrator(), _create_project(temp_directory / "shelf")
    print_stderr("The model in this demo is scripted. Everything else is real.\n")
    try:
        with mock_model_server.serve_mock_model(sample_project.SCRIPT) as model_server:
            choice = msgspec.to_builtins(ModelChoice(model="scripted", base_url=model_server.url))
            task_specs = [parse_task_spec(task) for task in sample_project.PLAN]
            demo_run = orchestrator.start_run(
                task_specs,
                RunOptions(working_directory=project_directory, choice=choice, approve=False),
            )
            follow.stream_activity(orchestrator, demo_run)
        return _land_and_report(orchestrator, demo_run, args.json)
    finally:
        _cancel_all_runs(orchestrator)
        if args.keep:
            print_stderr(f"\nTo inspect it:\n  cd {project_directory}")
            print_stderr(f"  export TRAVIS234_CODING_AGENT_DIR={temp_directory}/state")
        else:
            remove_tree(orchestrator.socket_directory)
            remove_tree(temp_directory)


def _create_project(project_directory: Path) -> Path:
    project_directory.mkdir()
    for name, text in sample_project.FILES.items():
        (project_directory / name).write_text(text)
    run_git(project_directory, "init", "--quiet", "--initial-branch=main")
    run_git(project_directory, "add", "--all")
    identity_args = ("-c", "user.name=Travis", "-c", "user.email=travis@localhost")
    run_git(project_directory, *identity_args, "commit", "--quiet", "--message", "Start")
    return project_directory


def _land_and_report(orchestrator: Orchestrator, demo_run: Run, as_json: bool) -> int:
    audit_report = orchestrator.audit_run(demo_run)
    land_result = orchestrator.land_tasks(demo_run, print_stderr)
    view = orchestrator.get_run_view(demo_run)
    if as_json:
        print_json(
            {"model": "scripted", "run": view, "audit": audit_report, "landing": land_result}
        )
    else:
        print_stdout()
        task_report.print_task_table(view.tasks)
        print_stdout("\n".join(["", "Evidence:", *_format_evidence(view)]))
        reports = format_count(audit_report.packets, "report")
        verdicts = format_count(audit_report.verdicts, "verdict")
        problems = "; ".join(audit_report.problems)
        audit_text = problems or f"the signatures of {reports} and {verdicts} are valid"
        landing_text = land_result.reason or "merged into main, where every check passes."
        print_stdout(f"\nAudit: {audit_text}.\nLanding: {landing_text}")
        print_stdout("\nNow with a real model, in your own repository:")
        print_stdout('  travis234 handoff "..." --check "pytest -q"')
    has_landed = all(task.verdict == "verified" and task.landed for task in view.tasks)
    return 0 if has_landed and not audit_report.problems else 1


def _format_evidence(view: RunView) -> list[str]:
    return format_table(
        (task.name, line)
        for task in view.tasks
        for label in ("Proof", "Mutants")
        for line in describe_evidence(task).get(label, ())
    )


def _cancel_all_runs(orchestrator: Orchestrator) -> None:
    for demo_run in orchestrator.list_runs():
        orchestrator.cancel_tasks(task.id for task in orchestrator.list_tasks(demo_run))
        orchestrator.wait_for_run(demo_run.id)
        orchestrator.wait_for_conductor_exit(demo_run.id)
