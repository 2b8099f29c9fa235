"""Run one command, and manage its output, input and exit status."""

import math
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Literal
lazy import tempfile

import msgspec
import trio

from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.paths import ensure_private_directory, get_agent_directory
from travis.supervisor import process
from travis.supervisor.process_tags import add_owner_tag, generate_owner_tag
from travis.supervisor.tree import ChildContext
from travis.text import truncate_to_line
lazy from travis.supervisor.pty import PseudoTerminal, open_pseudo_terminal

SCRATCH_DIRECTORY_NAME = "scratch"
TAIL_BYTES = 51_200
MAX_OUTPUT_BYTES = 64 * 2**20
_WRITE_TIMEOUT_SECONDS = 5
_CHUNK_BYTES = 2**18
JobStatus = Literal["running", "exited", "timed_out", "terminated", "failed"]


class ProcessSpec(msgspec.Struct, frozen=True):
    argv: Sequence[str]
    cwd: Path
    label: str
    timeout: float | None = None
    keep_stdin_open: bool = False
    terminal_size: tuple[int, int] | None = None  # rows and columns

    @property
    def is_interactive(self) -> bool:
        return self.keep_stdin_open or self.terminal_size is not None


def open_anonymous_file() -> IO[bytes]:
    """Return an unlinked file in the agent directory, because /tmp may be in memory."""
    return tempfile.TemporaryFile(
        buffering=0, dir=ensure_private_directory(get_agent_directory() / SCRATCH_DIRECTORY_NAME)
    )


class JobOutput(process.TailBuffer):
    """Keeps the tail in memory and, once that overflows, the first 64 MiB in an unlinked file."""

    def __init__(self) -> None:
        super().__init__(TAIL_BYTES)
        self._file: IO[bytes] | None = None
        self._spooled_bytes = 0

    def __call__(self, data: bytes) -> None:
        if self.total_bytes + len(data) > self.max_bytes:
            if self.total_bytes <= self.max_bytes:
                self._spool(bytes(self.buffer) + data)
            elif self._spooled_bytes == self.total_bytes:
                self._spool(data)
        super().__call__(data)

    def _spool(self, data: bytes) -> None:
        with suppress(OSError):  # a full disk must not end the command
            self._file = self._file or open_anonymous_file()
            self._spooled_bytes += self._file.write(data[: MAX_OUTPUT_BYTES - self._spooled_bytes])

    @property
    def contiguous_size(self) -> int:
        """The number of bytes that can be read from the start without a gap."""
        return self.total_bytes if self.total_bytes <= self.max_bytes else self._spooled_bytes

    def read(self, start: int, max_bytes: int) -> tuple[int, bytes]:
        """Return (offset, data) for the first retained bytes at or after `start`."""
        tail_offset = self.total_bytes - len(self.buffer)
        if self._file and start < min(tail_offset, self._spooled_bytes):
            return start, os.pread(self._file.fileno(), max_bytes, start)
        start = max(start, tail_offset)
        return start, bytes(self.buffer[start - tail_offset :][:max_bytes])

    def iter_chunks(self) -> Iterator[bytes]:
        for start in range(0, self.contiguous_size, _CHUNK_BYTES):
            yield self.read(start, _CHUNK_BYTES)[1]

    def close(self) -> None:
        if self._file:
            self._file.close()


class Job:
    def __init__(self, spec: ProcessSpec, argv: Sequence[str], env: Mapping[str, str]) -> None:
        self.id = f"proc_{os.urandom(16).hex()}"
        self.spec, self.output = spec, JobOutput()
        self.status: JobStatus = "running"
        self.exit_code: int | None = None
        self.output_limit_exceeded = False
        self.finished = trio.Event()
        self.cursor = 0  # the number of output bytes returned to the model
        self.artifact_id: str | None = None
        self.result_collected = False  # the model has received the final result
        self.exit_announced = False  # the model was told that it ended
        self._argv, self._owner_tag = argv, generate_owner_tag()
        self._env = add_owner_tag(env, self._owner_tag)
        self._stop_status: JobStatus | None = None  # the reason for stopping the command
        self._terminal: PseudoTerminal | None = None
        self._cancel_scope, self._write_lock = trio.CancelScope(), trio.Lock()
        self._start_time, self._end_time = trio.current_time(), math.inf

    @property
    def is_running(self) -> bool:
        return self.status == "running"

    @property
    def elapsed_seconds(self) -> float:
        return min(trio.current_time(), self._end_time) - self._start_time

    def format_summary(self) -> str:
        state = f"exit code {self.exit_code}" if self.status == "exited" else self.status
        label = truncate_to_line(self.spec.label, 60)
        return f"{self.id} ({state.replace('_', ' ')}, {self.elapsed_seconds:.0f} s): {label}"

    async def run(self, child_context: ChildContext) -> None:
        try:
            with self._cancel_scope, ExitStack() as exit_stack:
                argv, env = self._argv, self._env
                if terminal_size := self.spec.terminal_size:
                    self._terminal = exit_stack.enter_context(open_pseudo_terminal(*terminal_size))
                    argv, env = self._terminal.wrap_command(argv), {**env, "TERM": "xterm"}
                use_pipe = self.spec.keep_stdin_open and not terminal_size
                stdin = subprocess.PIPE if use_pipe else subprocess.DEVNULL
                async with process.spawn_process(
                    argv, cwd=self.spec.cwd, env=env, stdin=stdin
                ) as child:
                    self._child = child
                    child_context.mark_ready()
                    await self._monitor_child()
        finally:
            if self._cancel_scope.cancel_called:
                await process.reap_in_thread(self._owner_tag)
            if self.is_running:
                self._mark_finished(self._stop_status or "failed")

    async def _monitor_child(self) -> None:
        child, terminal_descriptor = self._child, self._terminal.master if self._terminal else None
        exit_status = await process.stream_until_exit(
            child,
            self._append_output,
            timeout=self.spec.timeout,
            extra_descriptor=terminal_descriptor,
        )
        if stop_status := "timed_out" if exit_status.timed_out else self._stop_status:
            await process.reap_in_thread(self._owner_tag)
        self.exit_code = exit_status.exit_code
        self._mark_finished(stop_status or "exited")
        # A server left in the background lives as long as the agent, and needs its pipe open.
        if isinstance(child.stdout, trio.lowlevel.FdStream):
            await process.copy_pipe_to_sink(child.stdout.fileno(), ignore)
        while process.signal_group(child, 0):
            await trio.sleep(1)

    def _append_output(self, data: bytes) -> None:
        self.output(data)
        if self.spec.timeout is None and self.output.total_bytes > MAX_OUTPUT_BYTES:
            self.output_limit_exceeded, self._stop_status = True, "failed"
            process.signal_group(self._child, signal.SIGKILL)

    def _mark_finished(self, status: JobStatus) -> None:
        self.status, self._end_time = status, trio.current_time()
        self.finished.set()

    def abandon(self) -> None:
        """Cancel the command without waiting, or release its output if it has exited."""
        if self.is_running:
            self._stop_status = "terminated"
            self._cancel_scope.cancel()
        else:
            self.output.close()

    async def stop(self, force: bool = False) -> None:
        """Terminate the command and its descendants. With `force`, send SIGKILL at once."""
        if self.is_running:
            self._stop_status = self._stop_status or "terminated"
            if force:
                process.signal_group(self._child, signal.SIGKILL)
            await process.stop_process(self._child)
            await self.finished.wait()

    async def interrupt(self) -> None:
        if self.is_running:
            group = (self._terminal and self._terminal.get_foreground_group()) or self._child.pid
            await trio.to_thread.run_sync(process.interrupt_group, group)

    def resize(self, rows: int, columns: int) -> None:
        self._require_running()
        if self._terminal is None:
            raise TravisError(
                ErrorCode.INVALID_REQUEST, "The command has no terminal. Start it with `tty`."
            )
        self._terminal.resize(rows, columns)

    async def write(self, data: bytes, eof: bool) -> None:
        """Write `data` to the command's input. Raise `input_refused` if that times out."""
        async with self._write_lock:
            descriptor, remaining = self._get_input_descriptor(data, eof), data
            with (
                trio.move_on_after(_WRITE_TIMEOUT_SECONDS),
                suppress(BrokenPipeError, trio.ClosedResourceError),
            ):
                while remaining and self.is_running:
                    try:
                        remaining = remaining[os.write(descriptor, remaining) :]
                    except BlockingIOError:
                        await trio.lowlevel.wait_writable(descriptor)
            if remaining:
                progress_text = f"It took {len(data) - len(remaining):,} of {len(data):,} bytes"
                raise TravisError(
                    ErrorCode.INPUT_REFUSED, f"{progress_text}, and is not reading its input."
                )
            if eof and self._child.stdin:
                await self._child.stdin.aclose()

    def _get_input_descriptor(self, data: bytes, eof: bool) -> int:
        self._require_running()
        if self._terminal:
            if eof:
                message = "A terminal has no `eof`. Send \\u0004 with write_raw."
                raise TravisError(ErrorCode.INVALID_REQUEST, message)
            self._terminal.validate_input(data)
            return self._terminal.master
        pipe = self._child.stdin
        if not isinstance(pipe, trio.lowlevel.FdStream) or pipe.fileno() < 0:
            message = 'Its input is closed. To give input, start it with `stdin` "open" or `tty`.'
            raise TravisError(ErrorCode.INVALID_REQUEST, message)
        return pipe.fileno()

    def _require_running(self) -> None:
        if not self.is_running:
            raise TravisError(ErrorCode.INVALID_REQUEST, f"It has ended. {self.format_summary()}")
