"""Write to stdout and stderr, and convert exceptions to exit statuses."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

lazy import msgspec

from travis.errors import TravisError, unwrap_exception_group
from travis.text import escape_unprintable, replace_surrogates, truncate_to_line
from travis.ui.cli.startup_tuning import optimize_startup
lazy from travis.error_codes import ErrorCode

EXIT_ERROR = 2
EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141


def print_stdout(text: str = "") -> None:
    """Write a result to stdout."""
    print(escape_unprintable(text), flush=True)


def print_stderr(text: str = "") -> None:
    """Write progress or a diagnostic to stderr."""
    print(escape_unprintable(text), file=sys.stderr, flush=True)


def print_json(document: object) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(document) + b"\n")
    sys.stdout.buffer.flush()


def print_json_error(error: TravisError) -> None:
    """Write the document that stands for the result of a `--json` command that failed."""
    message = replace_surrogates(error.message)
    print_json({"ok": False, "error": {"code": error.code, "message": message}})


def convert_expected_error(exception: BaseException) -> TravisError | None:
    """Return `exception` as an error to show the user, or None if it is a bug or an interrupt."""
    match unwrap_exception_group(exception):
        case TravisError() as error:
            return error
        case UnicodeEncodeError() as error if error.encoding == "utf-8":
            excerpt = truncate_to_line(error.object, 80)
            return TravisError(ErrorCode.USAGE, f"this is not valid UTF-8: {excerpt}")
        case OSError() as error if not isinstance(error, BrokenPipeError):
            return TravisError(ErrorCode.OS_ERROR, str(error))
    return None


def run_and_exit(program: str, command: Callable[[], int]) -> NoReturn:
    """Call `command` and exit with its status. Print an expected error without a traceback."""
    optimize_startup()
    try:
        exit_status = command()
    except BaseException as exception:
        cause = unwrap_exception_group(exception)
        if isinstance(cause, KeyboardInterrupt):
            exit_status = EXIT_INTERRUPTED
        elif isinstance(cause, BrokenPipeError):
            exit_status = _EXIT_BROKEN_PIPE
        elif error := convert_expected_error(cause):
            print_stderr(f"{program}: {error}")
            exit_status = EXIT_ERROR
        else:
            raise
    with suppress(OSError):
        sys.stdout.flush()
    # All files are closed by now, and interpreter shutdown would take 30 ms.
    os._exit(exit_status)
