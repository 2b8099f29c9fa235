"""Write a package as one ZIP or .tar.zst file.

The archive is extracted and verified before it is renamed to its final path.

    trvs archive-bundle my-package my-package.tar.zst
"""

import argparse
from pathlib import Path

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.traaviis.bundles import archive_bundle
from travis.traaviis.refusal import Refusal
from travis.ui.trvs.shared.output import add_json_option, print_result, report_error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("package", type=Path, help="the package's directory")
    parser.add_argument("archive", type=Path, help="NAME.zip or NAME.tar.zst")
    parser.add_argument("--package-only", action="store_true", help="check only the manifest")
    add_json_option(parser)


def run_command(args: argparse.Namespace) -> int:
    if not args.package.is_dir():
        raise TravisError(ErrorCode.USAGE, f"The package directory {args.package} does not exist.")
    try:
        report = archive_bundle(args.package, args.archive, args.package_only)
    except Refusal as error:
        return report_error(error, 1)
    labels = {"bundle": "bundle_id", "archive": "archive", "sha256": "archive_sha256"}
    print_result(args, report, ((label, report[key]) for label, key in labels.items()))
    return 0
