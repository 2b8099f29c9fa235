"""A process pool, for episodes so short that one Python process cannot keep the cores busy.

A pool process reads the batch spec from stdin, then runs one job at a time until stdin is closed.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
import trio

from travis.errors import TravisError, unwrap_exception_group
from travis.json_lines import AsyncJsonLineReader, LineTooLongError, encode_json_line
from travis.supervisor import process
from travis.traaviis.batches.result_store import open_task_store
from travis.traaviis.batches.spec import BatchSpec
from travis.traaviis.sessions import EpisodeOptions
from travis.traaviis.storage.temp_directories import create_temporary_directory
from travis.workers.batches.episode_runner import (
    EpisodeOutcome,
    make_error_result,
    prepare_local_agents,
    run_candidate_episode,
)

_SHUTDOWN_TIMEOUT_SECONDS = 10
# An outcome contains the episode's archive in base64.
MAX_MESSAGE_BYTES = 512 * 2**20


class PoolJob(msgspec.Struct, frozen=True):
    candidate: str
    task_id: str


class PoolProcess:
    """One end of the pipes between the batch's process and a pool process."""

    def __init__(
        self, receive_stream: trio.abc.ReceiveStream, send_stream: trio.abc.SendStream
    ) -> None:
        self._reader = AsyncJsonLineReader(receive_stream.receive_some, MAX_MESSAGE_BYTES)
        self._send_stream = send_stream

    async def send(self, message: object) -> None:
        await self._send_stream.send_all(encode_json_line(message))

    async def receive[T](self, message_type: type[T]) -> T:
        """Return the next message. Raise `trio.BrokenResourceError` if none can be read."""
        try:
            return await self._reader.read(message_type)
        except (EOFError, LineTooLongError, msgspec.DecodeError) as error:
            raise trio.BrokenResourceError(str(error)) from None

    async def run_job(self, job: PoolJob) -> EpisodeOutcome:
        """Return the outcome of `job`. Raise `trio.BrokenResourceError` if the process fails."""
        await self.send(job)
        return await self.receive(EpisodeOutcome)


async def run_pool_process(
    batch_spec: BatchSpec, output_directory: Path, idle_processes: list[PoolProcess]
) -> None:
    """Start a process, add it to `idle_processes` when it is ready, and stop it on cancellation."""
    argv = [sys.executable, "-P", "-m", "travis.workers.batches.executors.process_pool"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with suppress(TravisError, UnicodeError, trio.BrokenResourceError):  # the pool is optional
        async with process.spawn_process(argv, cwd=".", env=os.environ, **pipes) as child:
            assert child.stdin and child.stdout
            pool_process = PoolProcess(child.stdout, child.stdin)
            await pool_process.send((batch_spec, str(output_directory)))
            await pool_process.receive(bool)
            idle_processes.append(pool_process)
            try:
                await trio.sleep_forever()
            finally:
                with trio.move_on_after(_SHUTDOWN_TIMEOUT_SECONDS, shield=True):
                    await child.stdin.aclose()
                    await child.wait()


async def _serve_jobs() -> None:
    parent_connection = PoolProcess(
        trio.lowlevel.FdStream(os.dup(0)), trio.lowlevel.FdStream(os.dup(1))
    )
    batch_spec, output_directory = await parent_connection.receive(tuple[BatchSpec, str])
    task_store = open_task_store(Path(output_directory))

    async def handle_job(job: PoolJob) -> None:
        try:
            outcome = await run_candidate_episode(
                task_store.load_task(job.task_id), agents_by_candidate[job.candidate]
            )
        except* (TravisError, OSError) as error_group:
            outcome = EpisodeOutcome(make_error_result(unwrap_exception_group(error_group)))
        await parent_connection.send(outcome)

    with create_temporary_directory("homes") as homes_directory:
        has_race = any(candidate.race for candidate in batch_spec.candidates)
        agents_by_candidate = prepare_local_agents(
            batch_spec,
            Path(output_directory),
            homes_directory,
            EpisodeOptions(can_block=not has_race),
        )
        await parent_connection.send(True)
        # Read during a job too, so that the end of stdin cancels it when the parent exits.
        async with trio.open_nursery() as nursery:
            while True:
                nursery.start_soon(handle_job, await parent_connection.receive(PoolJob))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        trio.run(_serve_jobs)
    finally:
        os._exit(0)
