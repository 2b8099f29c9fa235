"""Run an external agent's program. Workers and the Codex subagent both start it here."""

import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import NamedTuple

import trio

from travis.actors.external.output_collector import LineSplitter
from travis.callbacks import ignore
from travis.supervisor import process

STDERR_TAIL_BYTES = 1500


class CliResult(NamedTuple):
    exit_code: int
    stderr_tail: str  # redacted


def spawn_cli(
    argv: Sequence[str], cwd: Path | str, env: Mapping[str, str]
) -> AbstractAsyncContextManager[trio.Process]:
    """Start `argv` with three pipes. No process that it starts outlives the block."""
    # Some agents trust PWD over their real directory, and would work in the user's checkout.
    return process.spawn_owned(
        argv, cwd=cwd, env={**env, "PWD": str(cwd)}, stdin=subprocess.PIPE, stderr=subprocess.PIPE
    )


async def stream_cli_output(
    child: trio.Process,
    stdin: bytes,
    on_stdout_line: Callable[[str], object],
    on_stderr_line: Callable[[str], object] = ignore,
) -> CliResult:
    """Write `stdin` to `child`, and pass each line of its output to a callback until it exits."""
    stdout_lines, stderr_lines = LineSplitter(on_stdout_line), LineSplitter(on_stderr_line)
    stderr_tail = process.TailBuffer(STDERR_TAIL_BYTES)

    def handle_stderr(data: bytes) -> None:
        stderr_tail(data)
        stderr_lines(data)

    result = await process.stream_until_exit(child, stdout_lines, handle_stderr, stdin)
    stdout_lines.flush()
    stderr_lines.flush()
    return CliResult(result.exit_code, stderr_tail.get_redacted_text())


def format_exit_error(exit_code: int, stderr_tail: str) -> str:
    description = (
        f"was ended by signal {-exit_code}" if exit_code < 0 else f"exited with {exit_code}"
    )
    return f"It {description}. {stderr_tail.strip()}".strip()
