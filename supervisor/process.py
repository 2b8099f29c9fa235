"""Run an operating-system process, and stop all of its descendants afterwards.

Each child leads its own session, so one signal reaches its whole process group. Descendants that
leave the group are found by their owner tag.
"""

import os
import signal
import subprocess
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec
import trio
from trio.lowlevel import FdStream
lazy import psutil

from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.redact import redact_excerpt
from travis.supervisor.process_tags import (
    add_owner_tag,
    generate_owner_tag,
    may_have_escaped_group,
    reap_tagged_processes,
    tag_marker_mount,
)

TERMINATE_GRACE_SECONDS = 1.0
_MAX_PIPE_BYTES = 2**20
_MIN_PID_REUSE_SECONDS = 0.5
# An ignored signal stays ignored across exec. `nohup` and a shell's `&` ignore these.
_RESET_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM)

OutputSink = Callable[[bytes], object]


class ProcessResult(msgspec.Struct, frozen=True):
    exit_code: int  # the negated signal number if a signal ended the process
    timed_out: bool
    duration_seconds: float


class TailBuffer:
    """An output sink that retains the last `max_bytes` bytes, and counts all bytes."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.total_bytes = 0
        self.buffer = bytearray()

    def __call__(self, data: bytes) -> None:
        self.total_bytes += len(data)
        self.buffer += data
        del self.buffer[: -self.max_bytes]

    def get_text(self) -> str:
        return self.buffer.decode(errors="replace")

    def get_redacted_text(self, is_complete: bool = True) -> str:
        """Return the text without known secrets. `is_complete` is False if more may follow."""
        is_truncated = self.total_bytes > self.max_bytes
        return redact_excerpt(self.get_text(), cut_start=is_truncated, cut_end=not is_complete)


async def run_process(
    argv: Sequence[str],
    *,
    cwd: Path | str,
    env: Mapping[str, str],
    stdout: OutputSink,
    stderr: OutputSink | None = None,
    stdin: bytes | None = None,
    timeout: float | None = None,
    on_start: Callable[[int], object] = ignore,
) -> ProcessResult:
    """Run `argv` until it exits, and kill the processes that it left in the background.

    Without a `stderr` sink, both streams go to `stdout`. `on_start` receives the process group id.
    """
    async with spawn_owned(
        argv,
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL if stdin is None else subprocess.PIPE,
        stderr=subprocess.STDOUT if stderr is None else subprocess.PIPE,
    ) as process:
        on_start(process.pid)
        return await stream_until_exit(process, stdout, stderr, stdin, timeout)


@asynccontextmanager
async def spawn_owned(
    argv: Sequence[str],
    *,
    cwd: Path | str,
    env: Mapping[str, str],
    stdin: int = subprocess.DEVNULL,
    stderr: int = subprocess.STDOUT,
) -> AsyncIterator[trio.Process]:
    """Start `argv` with a new owner tag. Kill it and all its descendants when the block exits."""
    owner_tag, start_time, leader_pid = generate_owner_tag(), trio.current_time(), 0
    try:
        async with spawn_process(
            argv, cwd=cwd, env=add_owner_tag(env, owner_tag), stdin=stdin, stderr=stderr
        ) as process:
            leader_pid = process.pid
            yield process
    finally:
        # Reaping examines every process, which takes longer than a short command does.
        is_short_lived = trio.current_time() - start_time < _MIN_PID_REUSE_SECONDS
        if not is_short_lived or may_have_escaped_group(leader_pid, owner_tag):
            await reap_in_thread(owner_tag)


@asynccontextmanager
async def spawn_process(
    argv: Sequence[str],
    *,
    cwd: Path | str,
    env: Mapping[str, str],
    stdin: int = subprocess.DEVNULL,
    stdout: int = subprocess.PIPE,
    stderr: int = subprocess.STDOUT,
) -> AsyncIterator[trio.Process]:
    """Start `argv` with default signal handling. Stop its process group when the block exits."""
    has_ignored_signal = signal.SIG_IGN in map(signal.getsignal, _RESET_SIGNALS)
    try:
        process = await trio.lowlevel.open_process(
            tag_marker_mount(argv, env),
            cwd=cwd,
            env=env,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
            preexec_fn=_reset_signals if has_ignored_signal else None,  # None allows vfork
        )
    except (OSError, ValueError) as error:
        raise TravisError(ErrorCode.CANNOT_START, f"Cannot start {argv[0]}: {error}") from None
    try:
        yield process
    finally:
        with trio.CancelScope(shield=True):
            await stop_process(process)
            for stream in (process.stdin, process.stdout, process.stderr):
                if stream is not None:
                    await stream.aclose()


def _reset_signals() -> None:
    for signal_number in _RESET_SIGNALS:
        signal.signal(signal_number, signal.SIG_DFL)


async def stream_until_exit(
    process: trio.Process,
    stdout: OutputSink,
    stderr: OutputSink | None = None,
    stdin: bytes | None = None,
    timeout: float | None = None,
    extra_descriptor: int | None = None,
) -> ProcessResult:
    """Copy the output of `process` to the sinks until it exits, even if its pipes stay open.

    `extra_descriptor` is one more non-blocking source for `stdout`, such as its terminal.
    """
    start_time = trio.current_time()
    streams = ((process.stdout, stdout), (process.stderr, stderr))
    pipes = [(s.fileno(), sink) for s, sink in streams if sink and isinstance(s, FdStream)]
    pipes += [] if extra_descriptor is None else [(extra_descriptor, stdout)]
    async with trio.open_nursery() as nursery:
        for descriptor, sink in pipes:
            nursery.start_soon(copy_pipe_to_sink, descriptor, sink)
        if process.stdin is not None and stdin is not None:
            nursery.start_soon(_write_stdin, process.stdin, stdin)
        with trio.move_on_after(float("inf") if timeout is None else timeout) as timeout_scope:
            await process.wait()
        if timeout_scope.cancelled_caught:
            await stop_process(process)
        nursery.cancel_scope.cancel()
    for descriptor, sink in pipes:
        remaining_bytes = _MAX_PIPE_BYTES
        with suppress(BlockingIOError):
            while remaining_bytes and (chunk := os.read(descriptor, remaining_bytes)):
                remaining_bytes -= len(chunk)
                sink(chunk)
    return ProcessResult(
        await process.wait(), timeout_scope.cancelled_caught, trio.current_time() - start_time
    )


async def copy_pipe_to_sink(descriptor: int, sink: OutputSink) -> None:
    """Copy a non-blocking pipe to `sink` until its last writer closes it."""
    while True:
        await trio.lowlevel.wait_readable(descriptor)
        with suppress(BlockingIOError):
            if not (data := os.read(descriptor, 2**16)):
                return
            sink(data)


async def _write_stdin(stream: trio.abc.SendStream, data: bytes) -> None:
    with suppress(trio.BrokenResourceError):  # a command need not read its stdin
        async with stream:
            await stream.send_all(data)


async def stop_process(process: trio.Process) -> None:
    """Send SIGTERM to the group of `process`, wait, send SIGKILL, and reap `process`."""
    with trio.CancelScope(shield=True):
        if signal_group(process, signal.SIGTERM):
            with trio.move_on_after(TERMINATE_GRACE_SECONDS):
                await process.wait()
            signal_group(process, signal.SIGKILL)
        await process.wait()


def signal_group(process: trio.Process, signal_number: int) -> bool:
    """Signal the process group that `process` leads. Return False if the group is empty."""
    try:
        os.killpg(process.pid, signal_number)
    except ProcessLookupError, PermissionError:  # macOS gives EPERM for a group of zombies
        return False
    return True


def interrupt_group(group_id: int) -> None:
    """Send SIGINT to a process group, except to bubblewrap, which reports the exit status."""
    member_pids = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if os.getpgid(pid) == group_id and psutil.Process(pid).name() != "bwrap":
                member_pids.append(pid)
    for pid in member_pids:
        with suppress(OSError):
            os.kill(pid, signal.SIGINT)


async def reap_in_thread(owner_tag: str) -> None:
    with trio.CancelScope(shield=True):
        await trio.to_thread.run_sync(reap_tagged_processes, owner_tag)
