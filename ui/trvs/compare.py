"""Replay two episodes of one task, and show how they differ.

    trvs compare results/episodes/episode-3f2a... episodes/episode-9c41...

Exits 0 once compared; 1 if an episode does not replay as it was saved; 2 on any other error.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from travis.files import write_atomically
from travis.traaviis.batches.episode_archives import open_episode_directory
from travis.traaviis.episodes import EVIDENCE_MISMATCH
from travis.traaviis.refusal import Refusal
from travis.traaviis.scoring.episode_comparison import compare_episodes
from travis.traaviis.storage.canonical_json import Document, encode_pretty_json
from travis.ui.trvs.shared.agent_options import (
    add_sandbox_options,
    parse_sandbox_options,
    run_interruptibly,
)
from travis.ui.trvs.shared.output import (
    add_json_option,
    print_result,
    report_error,
    summarize_value,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for side in ("left", "right"):
        parser.add_argument(
            side, type=Path, help="an episode's directory, or its archive in a batch"
        )
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the JSON here")
    add_sandbox_options(parser)
    add_json_option(parser)


def run_command(args: argparse.Namespace) -> int:
    try:
        with open_episode_directory(args.left) as left, open_episode_directory(args.right) as right:
            report = run_interruptibly(compare_episodes, left, right, parse_sandbox_options(args))
    except Refusal as error:
        return report_error(error, 1 if error.code == EVIDENCE_MISMATCH else 2)
    if args.output:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(args.output, encode_pretty_json(report, sort_keys=True), 0o644)
    print_result(args, report, _build_rows(report))
    return 0


def _build_rows(report: Document) -> Iterator[tuple[str, object]]:
    yield "task", report["task_id"]
    for side in ("left", "right"):
        episode = report[side]
        reward = "no reward" if episode["reward"] is None else f"reward {episode['reward']:g}"
        yield side, f"{episode['episode_id']} ({episode['status']}, {reward})"
    relation, reward_difference = (
        report["relation"]["reward"],
        report["relation"]["right_minus_left"],
    )
    yield (
        "reward",
        relation.replace("_", " ")
        + (f" by {abs(reward_difference):g}" if reward_difference else ""),
    )
    for section, differences in report["differences"].items():
        if section == "verification_evidence" or not differences:
            continue
        for key, sides in differences.items():
            yield key, f"{summarize_value(sides['left'])} -> {summarize_value(sides['right'])}"
