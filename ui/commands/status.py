"""Show the status of runs and tasks.

With no id, it lists this repository's recent tasks. With one, it shows that task or run in full.

  travis234 status
  travis234 status 3f2a --json
"""

import argparse
from pathlib import Path

from travis.ui.cli import follow, task_options, task_report
from travis.ui.cli.output import print_json, print_stderr, print_stdout
from travis.workers.api import Orchestrator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    task_options.add_target_argument(parser)
    parser.add_argument("--all", action="store_true", help="list the tasks of every repository")


def run_command(args: argparse.Namespace) -> int:
    if args.id:
        orchestrator, target = task_options.resolve_target(args)
        orchestrator.refresh_landed_state([target])
        follow.print_status(orchestrator, target, args.json)
        return 0
    orchestrator = Orchestrator()
    repository = None if args.all else orchestrator.find_repository(Path.cwd())
    runs = orchestrator.list_recent_runs(repository)
    for run in runs:
        if run.status == "active" or run.conducting:
            orchestrator.reconcile_run(run.id)
    orchestrator.refresh_landed_state(runs)
    run_views = [orchestrator.get_run_view(run) for run in runs]
    if warning := orchestrator.get_disk_warning():
        print_stderr(warning)
    if args.json:
        print_json({"runs": run_views})
    elif tasks := [task for run in run_views for task in run.tasks]:
        task_report.print_task_table(tasks)
        tasks_with_questions = [task for task in tasks if task.question]
        task_report.print_suggestions((tasks_with_questions or tasks)[-1])
    else:
        print_stdout('Nothing has been handed off here. Try: travis234 handoff "..." --check "..."')
    return 0
