"""Replay a saved episode, and derive its receipt again.

No agent runs, but the task's own commands do, in the sandbox.
Exits 0 if the receipt matches, 1 on a mismatch, and 2 if it cannot be replayed here.

    trvs verify-episode episodes/episode-3f2a...
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from travis.traaviis.batches.episode_archives import open_episode_directory
from travis.traaviis.replay import verify_episode
from travis.traaviis.storage.canonical_json import Document
from travis.ui.trvs.shared.agent_options import (
    add_sandbox_options,
    parse_sandbox_options,
    run_interruptibly,
)
from travis.ui.trvs.shared.output import add_json_option, print_result

_EXIT_STATUSES = {"closed": 0, "mismatch": 1, "unavailable": 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("episode", type=Path, help="its directory, or its archive in a batch")
    add_sandbox_options(parser)
    add_json_option(parser)


def run_command(args: argparse.Namespace) -> int:
    with open_episode_directory(args.episode) as episode_path:
        report = run_interruptibly(verify_episode, episode_path, parse_sandbox_options(args))
    print_result(args, report, _build_rows(report))
    return _EXIT_STATUSES[report["outcome"]]


def _build_rows(report: Document) -> Iterator[tuple[str, object]]:
    yield "episode", report["episode_id"] or "unknown"
    yield "outcome", report["outcome"]
    for name, check in report["checks"].items():
        if name != "signals":
            yield name, "holds" if check["ok"] else f"FAILS: {check['detail']}"
    for name, signal in report["checks"].get("signals", {}).items():
        if not signal["ok"]:
            states = f"{signal['replayed']} on replay, {signal['receipt']} in the receipt"
            yield name, f"FAILS: the state or the evidence differs ({states})"
        elif "evidence_match" in signal:
            output_note = " (the output differs, as when it has a duration)"
            yield name, signal["replayed"] + (output_note if signal.get("output_differs") else "")
