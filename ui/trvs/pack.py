"""Pack an environment into a content-addressed package.

Every id is derived from the bytes, and derived again from the written package.
On an error, nothing is written.

    trvs pack my-env my-package
    trvs pack my-env my-package --detach    # as a worker, which reports in a signed packet
"""

import argparse
from pathlib import Path
lazy import shlex

from travis.traaviis.pack import pack
from travis.ui.trvs.shared.output import add_json_option, print_result
lazy from travis.ui.trvs.shared.detach import submit_to_worker


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("environment", type=Path, metavar="ENV", help="the directory with env.json")
    parser.add_argument("directory", type=Path, metavar="DIR", help="a new or empty directory")
    parser.add_argument("--detach", action="store_true", help="pack in a background worker")
    add_json_option(parser)


def run_command(args: argparse.Namespace) -> int:
    if args.detach:
        prompt = shlex.join([str(args.environment), str(args.directory)])
        return submit_to_worker("pack", prompt, f"Pack {args.environment}", args)
    report = pack(args.environment, args.directory)
    ((field, subject),) = report["subject"].items()
    rows = [
        ("environment", report["env_id"]),
        ("substrate", report["substrate_profile"]),
        ("snapshot" if field == "snapshot_id" else "world", subject),
        *(("task", entry["task_id"]) for entry in report["tasks"]),
        *(("reward", entry["reward_id"]) for entry in report["rewards"]),
        ("bundle", report["bundle_id"]),
        ("closure", "verified before writing"),
        ("reopened", "every id derived again from the written bytes"),
    ]
    print_result(args, report, rows)
    return 0
