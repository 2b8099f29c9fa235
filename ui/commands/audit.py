"""Verify every signature and hash chain of a run.

It detects a packet that was modified, deleted, reordered or signed by the wrong worker, and a
verdict that this installation did not sign. Exits 1 if it finds one.

  travis234 audit
  travis234 audit 3f2a --rerun
"""

import argparse

import msgspec

from travis.text import format_count, format_name_list
from travis.ui.cli import task_options
from travis.ui.cli.output import print_json, print_stderr, print_stdout
from travis.workers.api import format_mutation_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    task_options.add_target_argument(parser)
    parser.add_argument("--rerun", action="store_true", help="also run the signed checks again")


def run_command(args: argparse.Namespace) -> int:
    orchestrator, target = task_options.resolve_target(args)
    report = orchestrator.audit_run(target, args.rerun, print_stderr)
    if args.json:
        print_json({"ok": not report.problems, **msgspec.to_builtins(report)})
        return 1 if report.problems else 0
    for name, machine in report.machines.items():
        print_stdout(f"{name}: checked on {machine}")
    for name, findings in report.rerun_findings.items():
        print_stdout(f"{name}: {findings.status}")
        if findings.evidence:
            print_stdout(f"  fails without the change: {format_name_list(findings.evidence)}")
        if findings.mutation:
            print_stdout(f"  {format_mutation_result(findings.mutation)}")
    if report.problems:
        print_stdout("\n".join(f"FAULT: {problem}" for problem in report.problems))
    else:
        packets = format_count(report.packets, "packet")
        verdicts = format_count(report.verdicts, "verdict")
        reruns = f"; {format_count(report.reruns, 'verdict')} reproduced" if args.rerun else ""
        print_stdout(f"Audit passed: {packets} and {verdicts}{reruns}.")
    return 1 if report.problems else 0
