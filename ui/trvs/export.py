"""Write a batch's episodes as standalone bundles, each with its subject.

    trvs export results 3f2a --output episodes

With no id, every episode is written.
"""

import argparse
from pathlib import Path

from travis.traaviis.batches.episode_archives import (
    export_episode,
    find_episode_archives,
    resolve_episode_archive,
)
from travis.traaviis.batches.result_store import open_result_store
from travis.ui.cli.output import print_stdout
from travis.ui.trvs.shared.output import add_json_option, print_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", type=Path, metavar="DIR", help="the --output of eval or batch")
    add("episodes", nargs="*", metavar="EPISODE", help="an id or an id prefix")
    add("--output", type=Path, required=True, metavar="DIR", help="the directory for the bundles")
    add_json_option(parser)


def run_command(args: argparse.Namespace) -> int:
    with open_result_store(args.results):
        requested_archives = [
            resolve_episode_archive(args.results, id_prefix) for id_prefix in args.episodes
        ]
    exported_directories = [
        str(export_episode(path, args.output))
        for path in requested_archives or find_episode_archives(args.results)
    ]
    if args.json:
        print_result(args, {"episodes": exported_directories}, ())
    else:
        print_stdout("\n".join(exported_directories))
    return 0
