"""Drive workers from a script, one JSON command at a time.

This is the same program as scripts/orchestrate.py. Each call prints one line of JSON.

  travis234 orchestrate guide
"""

import argparse
import sys

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.text import replace_surrogates
from travis.ui.cli.output import EXIT_ERROR, EXIT_INTERRUPTED, print_json
from travis.workers.api import build_envelope, execute_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("argv", nargs="*", metavar="COMMAND ...", help="`guide` lists them")


def run_command(args: argparse.Namespace) -> int:
    argv = args.argv
    command, *arguments = ["guide"] if not argv or {"-h", "--help"}.intersection(argv) else argv
    try:
        print_json(build_envelope(command, execute_command(command, arguments, sys.stdin.buffer)))
        return 0
    except TravisError as error:
        exit_status, code, message = EXIT_ERROR, error.code, error.message
    except KeyboardInterrupt:
        exit_status, code, message = (
            EXIT_INTERRUPTED,
            ErrorCode.INTERRUPTED,
            "Interrupted. Repeat the command with the same idempotency key.",
        )
    except Exception as error:
        exit_status, code, message = 1, ErrorCode.INTERNAL_ERROR, repr(error)
    error_response = build_envelope(
        replace_surrogates(command), error=TravisError(code, replace_surrogates(message))
    )
    sys.stderr.buffer.write(msgspec.json.encode(error_response) + b"\n")
    sys.stderr.flush()
    return exit_status
