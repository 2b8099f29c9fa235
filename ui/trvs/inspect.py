"""Show the actors and edges of a WRL world.

trvs inspect world.wrl --graph
"""

import argparse
from pathlib import Path

from travis.traaviis.storage.canonical_json import Document
from travis.traaviis.wrl.compiler import compile_world_file
from travis.ui.trvs.shared.output import add_json_option, print_result

_SECTIONS = ("actors", "graph", "diagnostics")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("world", type=Path, help="a .wrl file")
    for section in _SECTIONS:
        parser.add_argument(f"--{section}", action="store_true", help=f"list only the {section}")
    add_json_option(parser)


def run_command(args: argparse.Namespace) -> int:
    result = compile_world_file(args.world)
    nodes, edges = result["graph"]["nodes"], result["graph"]["edges"]
    listings = {
        "actors": [(node["role"].lower(), _describe_node(node)) for node in nodes],
        "graph": [
            *(("edge", "{src} --{kind}--> {dst}".format_map(edge)) for edge in edges),
            *(
                ("route", "{source_id} ~~{route_tag}~~> {mailbox_id}".format_map(route))
                for route in result["graph"].get("routes", ())
            ),
        ],
        "diagnostics": [("diagnostic", item) for item in result["diagnostics"]],
    }
    rows = [
        ("world", result["semantic_artifact_id"]),
        ("actors", len(nodes)),
        ("edges", len(edges)),
    ]
    for section in [section for section in _SECTIONS if getattr(args, section)] or _SECTIONS:
        rows += listings[section]
    print_result(args, result, rows)
    return 0


def _describe_node(node: Document) -> str:
    settings = (f"{key}={value}" for key, value in node["static_config"].items())
    return " ".join([node["id"], *settings])
