"""Run a `trvs` command in a worker, which outlives the terminal."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from travis.ui.cli import follow
from travis.ui.cli.output import print_stderr
from travis.workers.api import Orchestrator, RunOptions, parse_task_spec


def submit_to_worker(
    agent: str, prompt: str, objective: str, args: argparse.Namespace, pass_env: Sequence[str] = ()
) -> int:
    task_spec = parse_task_spec({"name": agent, "prompt": prompt, "agent": agent, "checks": []})
    orchestrator = Orchestrator()
    run_options = RunOptions(
        working_directory=Path.cwd(), objective=objective, needs_git=False, pass_env=list(pass_env)
    )
    run = orchestrator.start_run([task_spec], run_options, print_stderr)
    return follow.stream_and_report(orchestrator, orchestrator.get_single_task(run), args)
