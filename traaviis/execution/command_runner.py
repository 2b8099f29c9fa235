"""Run an agent or a test command with bounded output, and kill it if this process exits."""

import codecs
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.supervisor import process
from travis.supervisor.process_tags import add_owner_tag
from travis.supervisor.sandbox import bubblewrap
from travis.supervisor.watchdog import SharedWatchdog
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode

MAX_LOG_BYTES = 2**20
_WATCHDOG = SharedWatchdog()
# The first output byte confirms that the sandbox started, so a command cannot fake a failed start.
_READY_SIGNAL_SCRIPT = 'printf .; exec "$@"'


class HeadBuffer:
    """A sink that keeps the first `limit` bytes."""

    def __init__(self, limit: int, on_overflow: Callable[[], object] = ignore) -> None:
        self.buffer = bytearray()
        self.truncated = False
        self._limit = limit
        self._on_overflow = on_overflow

    def __call__(self, data: bytes) -> None:
        remaining_bytes = self._limit - len(self.buffer)
        self.buffer += data[:remaining_bytes]
        if len(data) > remaining_bytes:
            self.truncated = True
            self._on_overflow()


class CommandSpec(NamedTuple):
    argv: Sequence[str]
    cwd: str  # the path inside the sandbox
    env: Mapping[str, str]
    # Variables set by the package. They must not affect the programs that start the sandbox.
    package_env: Mapping[str, str]
    timeout: float | None
    policy: bubblewrap.SandboxPolicy | None = None
    stdin: bytes | None = None


async def execute_command(
    command: CommandSpec, stdout: process.OutputSink, stderr: process.OutputSink | None = None
) -> int | None:
    """Run `command`, and return its exit code, or None after a timeout."""
    argv, cwd, env, package_env, timeout, policy, stdin = command
    has_started = policy is None
    stderr_tail = process.TailBuffer(2000)

    def handle_stdout(data: bytes) -> None:
        nonlocal has_started
        if not has_started and data.startswith(b"."):
            has_started, data = True, data[1:]
        (stdout if has_started else stderr_tail)(data)

    def handle_stderr(data: bytes) -> None:
        stderr_tail(data)
        (stderr or stdout)(data)

    if policy is None:
        env = {**package_env, **env}
    else:
        assignments = (f"{name}={value}" for name, value in package_env.items() if name not in env)
        inner_argv = [
            "/usr/bin/env",
            "--",
            *assignments,
            "/bin/sh",
            "-c",
            _READY_SIGNAL_SCRIPT,
            "sh",
            *argv,
        ]
        argv, cwd = bubblewrap.build_sandbox_argv(policy, inner_argv, cwd), "/"
    with _WATCHDOG.track_command() as register_process:
        exit_status = await process.run_process(
            argv,
            cwd=cwd,
            env=add_owner_tag(env, _WATCHDOG.owner_tag),
            stdout=handle_stdout,
            stderr=handle_stderr if stderr else None,
            stdin=stdin,
            timeout=timeout,
            on_start=register_process,
        )
    if not has_started and not exit_status.timed_out:
        raise Refusal(
            RefusalCode.SANDBOX_FAILED,
            f"The sandbox did not start: {stderr_tail.get_text().strip()}",
        )
    return None if exit_status.timed_out else exit_status.exit_code


def combine_sinks(*sinks: process.OutputSink) -> process.OutputSink:
    return lambda data: [sink(data) for sink in sinks]


def parse_env_options(settings: Iterable[str]) -> dict[str, str]:
    """Return the variables for `--env` `settings`: NAME=VALUE, or NAME to inherit its value."""
    variables = {}
    for name, separator, value in (setting.partition("=") for setting in settings):
        if not name or not (separator or name in os.environ):
            raise TravisError(ErrorCode.USAGE, f"--env {name}: that variable is not set.")
        variables[name] = value if separator else os.environ[name]
    return variables


def find_program(name: str, directory: Path, search_path: str) -> str | None:
    """Return the absolute path of `name`, relative to `directory` or on `search_path`, or None."""
    program = shutil.which(os.path.join(directory, name) if "/" in name else name, path=search_path)
    return program and os.path.abspath(program)


def build_launch_argv(name: str, program: str | None) -> list[str]:
    """Return the argv that starts `program`.

    Raise `Refusal` if it cannot start, so that a setup mistake is not scored as a crash.
    """

    def make_agent_missing_error(cause: str) -> Refusal:
        return Refusal(RefusalCode.AGENT_MISSING, f"Cannot run the agent: {name} {cause}.")

    if program is None:
        raise make_agent_missing_error("is not an executable program")
    header = b"\0"
    with suppress(PermissionError), open(program, "rb") as file:
        header = file.read(256)
    if b"\0" in header:
        return [program]
    first_line = header.partition(b"\n")[0]
    if first_line.endswith(b"\r") or first_line.startswith(codecs.BOM_UTF8):
        raise make_agent_missing_error("has CR LF line endings or a byte order mark. Remove them")
    if (shebang_match := re.match(rb"#!\s*(/\S+)", first_line)) and not os.path.exists(
        shebang_match[1]
    ):
        raise make_agent_missing_error(
            f"needs {os.fsdecode(shebang_match[1])}, which does not exist"
        )
    return [program] if first_line.startswith(b"#!") else ["/bin/sh", program]
