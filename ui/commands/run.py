"""Run a plan: a graph of tasks, several at a time.

A plan is TOML. Each [[task]] has a name and a prompt or an issue, and may have after, owns,
checks, agent, model and attempts. A task starts from the accepted work of its dependencies.

  travis234 run plan.toml --jobs 4 --budget 5
"""

import argparse
from pathlib import Path

from travis.gitignore_walk import find_checkout_root
from travis.ui.cli import follow, task_options
from travis.ui.cli.output import print_stderr
from travis.workers.api import MAX_CLUSTER_WORKERS, HandoffRequest, Orchestrator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("plan", type=Path, metavar="PLAN.toml")
    add(
        "--jobs",
        type=task_options.make_int_parser(1, MAX_CLUSTER_WORKERS),
        metavar="N",
        help="concurrent workers; default 2, or a cluster's thread count",
    )
    task_options.add_start_options(parser)


def run_command(args: argparse.Namespace) -> int:
    # A plan's paths and checks are relative to the project root, whatever the current directory.
    root = find_checkout_root(Path.cwd()) or Path.cwd()
    request = HandoffRequest(
        plan_path=str(args.plan.absolute()),
        base=args.base,
        max_workers=args.jobs,
        require_proof=args.require_proof,
    )
    run_options = task_options.parse_run_options(
        args,
        root,
        objective=str(args.plan),
        strict=args.sandbox,
        pass_env=args.pass_env,
        pull_request=args.pr,
    )
    orchestrator = Orchestrator()
    run = orchestrator.hand_off(request, run_options, print_stderr)
    return follow.stream_and_report(orchestrator, run, args)
