"""Continue after a reboot, or retry a failed task.

With no id, it restarts every interrupted run, in any repository. With an id, it also retries the
failed or cancelled tasks there, and those that wait for their provider try again at once. Workers
continue in their own sessions and worktrees, with the provider keys of this shell.

  travis234 resume
  travis234 resume 3f2a --budget 10
  travis234 resume 3f2a --agent codex
"""

import argparse

from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.mailbox.records import Budget, Run
from travis.ui.cli import follow, task_options, task_report
from travis.ui.cli.output import print_json, print_stderr, print_stdout
from travis.workers.api import Orchestrator, ResumeOptions, shorten_id


def add_arguments(parser: argparse.ArgumentParser) -> None:
    task_options.add_target_argument(parser)
    parser.add_argument("--model", metavar="PATTERN", help="continue with this model")
    parser.add_argument("--agent", metavar="NAME", help="continue with this agent")
    task_options.add_waiting_options(parser)
    task_options.add_budget_options(parser)
    task_options.add_detach_option(parser)


def run_command(args: argparse.Namespace) -> int:
    budget = task_options.parse_budget(args)
    options = ResumeOptions(
        agent=args.agent, model=args.model, fallback=args.fallback, max_wait_seconds=args.max_wait
    )
    if args.id is None:
        require(options == ResumeOptions(), ErrorCode.USAGE, "To change a task, give its id.")
        require(budget == Budget(), ErrorCode.USAGE, "To change a limit, give a run or task id.")
        return _resume_all_runs(args)
    orchestrator, target = task_options.resolve_target(args)
    activity_stream = follow.open_stream_at_end(orchestrator, target)
    orchestrator.resume_and_retry(target, budget, options)
    return follow.stream_and_report(orchestrator, target, args, activity_stream)


def _resume_all_runs(args: argparse.Namespace) -> int:
    orchestrator, resumed_runs, has_errors = Orchestrator(), list[Run](), False
    for run in orchestrator.list_unfinished_runs():
        try:
            orchestrator.resume_run(run.id)
            resumed_runs.append(run)
        except TravisError as error:
            print_stderr(f"Cannot resume run {shorten_id(run.id)} in {run.repository}. {error}")
            has_errors = True
    if not args.detach:
        for run in resumed_runs:
            follow.stream_activity(orchestrator, run, follow.open_stream_at_end(orchestrator, run))
    run_views = [orchestrator.get_run_view(run) for run in resumed_runs]
    tasks = [task for run_view in run_views for task in run_view.tasks]
    if args.json:
        print_json({"runs": run_views})
    elif tasks:
        task_report.print_task_table(tasks)
    elif not has_errors:
        print_stdout("No run is unfinished. To retry a failed task, give its id.")
    needs_user_action = not args.detach and any(task.needs_user_action for task in tasks)
    return 1 if has_errors or needs_user_action else 0
