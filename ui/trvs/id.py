"""Print the id of a WRL world.

trvs id world.wrl
"""

import argparse
from pathlib import Path

from travis.traaviis.wrl.compiler import compile_world_file
from travis.ui.cli.output import print_stdout
from travis.ui.trvs.shared.output import add_json_option, print_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("world", type=Path, help="a .wrl file")
    add_json_option(parser)


def run_command(args: argparse.Namespace) -> int:
    result = compile_world_file(args.world)
    if args.json:
        print_result(
            args, {key: result[key] for key in ("semantic_artifact_id", "diagnostics")}, []
        )
    else:
        print_stdout(result["semantic_artifact_id"])
    return 0
