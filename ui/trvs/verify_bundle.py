"""Check a package, or its archive, and derive its ids again.

Exits 0 if it is valid, 1 if it is not, and 2 if it cannot be read.

    trvs verify-bundle my-package.zip
"""

import argparse
from pathlib import Path

from travis.traaviis.bundles import open_package_directory, verify_bundle
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.ui.trvs.shared.output import add_json_option, print_result, report_error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("package", type=Path, help="a directory, or a ZIP or tar archive")
    parser.add_argument("--package-only", action="store_true", help="check only the manifest")
    add_json_option(parser)


def run_command(args: argparse.Namespace) -> int:
    try:
        with open_package_directory(args.package) as package_path:
            report = verify_bundle(package_path, args.package_only)
        report["directory"] = str(args.package.absolute())
    except Refusal as error:
        return report_error(error, 2 if error.code == RefusalCode.BUNDLE_ARCHIVE_UNREADABLE else 1)
    rows = [
        ("bundle", report["bundle_id"]),
        ("environment", report["env_id"]),
        ("members", report["members"]),
        ("verified", "the files only" if args.package_only else "the files, and every id"),
    ]
    print_result(args, report, rows)
    return 0
