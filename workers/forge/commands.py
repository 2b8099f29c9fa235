"""Run a program that reaches the network, with no terminal and with a timeout."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.redact import redact_all_secrets
from travis.text import truncate_to_line

_MAX_ERROR_LENGTH = 600


def run_network_command(
    argv: Sequence[str], env: Mapping[str, str], timeout_seconds: float, stdin: bytes = b""
) -> subprocess.CompletedProcess[str]:
    """Run `argv` in a session of its own, so that a password prompt fails instead of waiting."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, cwd="/", start_new_session=True
    ) as process:
        try:
            stdout, stderr = process.communicate(stdin, timeout_seconds)
        except subprocess.TimeoutExpired:
            raise TravisError(
                ErrorCode.FORGE_UNAVAILABLE,
                f"{argv[0]} did not finish in {timeout_seconds:g} s. Check the network.",
            ) from None
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(
        argv, process.returncode, stdout.decode(errors="replace"), stderr.decode(errors="replace")
    )


def format_error_output(output: str) -> str:
    """Return `output` as one line with no secret and no final period, for an error message."""
    return truncate_to_line(redact_all_secrets(output), _MAX_ERROR_LENGTH).rstrip(".")
