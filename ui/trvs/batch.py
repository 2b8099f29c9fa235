"""Run several candidates on every task of a split, and compare them.

    trvs batch packages/* all --candidates candidates.json --repeat 3 --output results

    {"candidate_set_version": "traaviis.candidate-set.v1", "candidates": [
      {"candidate_key": "ours", "model": "anthropic/claude-sonnet-4-5"},
      {"candidate_key": "script", "argv": ["python", "agent.py"], "env": ["OPENAI_API_KEY"]},
      {"candidate_key": "team", "race": [{"model": "openai/gpt-5"}, {"agent": "claude"}]}]}

Running the same command again resumes it.
Exits 0 once every episode has been run; 1 if a budget stopped it first; 2 on an error.
"""

import argparse
import os
from pathlib import Path

from travis.traaviis.batches.spec import read_candidates
from travis.ui.trvs.shared.batch_options import (
    add_batch_options,
    build_batch_spec,
    run_batch_detached,
    run_batch_in_foreground,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "packages", nargs="+", metavar="PACKAGE", help="directories or archives, and then the split"
    )
    add("--split", metavar="NAME", help="instead of the last argument; default: all")
    add("--candidates", type=Path, required=True, metavar="FILE", help="a candidate set")
    add_batch_options(parser)


def run_command(args: argparse.Namespace) -> int:
    split = args.split
    if split is None and len(args.packages) > 1 and not _is_package(args.packages[-1]):
        split = args.packages.pop()
    batch_spec = build_batch_spec(args, read_candidates(args.candidates), split=split or "all")
    if args.detach:
        return run_batch_detached(batch_spec, args)
    return int(bool(run_batch_in_foreground(batch_spec, args).stop_reason))


def _is_package(arg: str) -> bool:
    """Return whether `arg` is a package. A plain directory such as `test` is a split name."""
    is_archive = os.path.isfile(arg) and "." in arg
    return is_archive or os.path.exists(os.path.join(arg, "environment.json"))
