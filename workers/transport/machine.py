"""The side of the transport that runs in a Dask worker's process."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import trio
lazy from distributed import Reschedule, get_worker, secede

import travis
from travis.errors import TravisError
from travis.files import LockBusyError, acquire_file_lock
from travis.paths import ensure_private_directory, get_agent_directory

_CANCELLATION_POLL_SECONDS = 0.5
_MEMBERSHIP_TIMEOUT_SECONDS = 5
_MAX_UPLOAD_AGE_SECONDS = 24 * 3600


class Machine(msgspec.Struct, frozen=True):
    """One Dask worker process."""

    address: str
    name: str
    id: str  # equal for the processes that share a state directory
    version: str


class JobReply(msgspec.Struct, frozen=True):
    """The result of a job, or else the ids of the content that its machine lacks."""

    machine: Machine
    result: bytes = b""
    missing_ids: list[str] = []


class CallFailure(msgspec.Struct, frozen=True):
    """Returned instead of raised, since Dask's own network errors are `OSError` too."""

    message: str


def get_cluster_directory() -> Path:
    return ensure_private_directory(get_agent_directory() / "cluster")


def describe_machine(dask_worker: Any) -> Machine:
    with acquire_file_lock(get_cluster_directory() / "id", timeout_seconds=30) as descriptor:
        if not os.fstat(descriptor).st_size:
            os.write(descriptor, os.urandom(16).hex().encode())
        machine_id = os.pread(descriptor, 32, 0).decode()
    has_name = isinstance(dask_worker.name, str) and dask_worker.name != dask_worker.address
    name = dask_worker.name if has_name else socket.gethostname()
    return Machine(dask_worker.address, name, machine_id, travis.__version__)


def _should_log(record: logging.LogRecord) -> bool:
    """Omit the line that Dask logs for each call, since a machine gets several in a second."""
    return record.args != (call_in_thread.__name__,)


def encode_machine(dask_worker: Any) -> bytes:
    """The first call to every machine. Its name and result must be the same in all versions."""
    logging.getLogger("distributed.worker").addFilter(_should_log)
    return msgspec.msgpack.encode(describe_machine(dask_worker))


async def call_in_thread(function: Callable[..., object], *args: object) -> object:
    """Call `function` off Dask's event loop, which must keep sending heartbeats."""
    try:
        return await asyncio.to_thread(function, *args)
    except (TravisError, OSError, LockBusyError) as error:
        return CallFailure(str(error))


def get_upload_path(upload_id: str) -> Path:
    return ensure_private_directory(get_cluster_directory() / "uploads") / upload_id


def receive_chunk(upload_id: str, offset: int, chunk: bytes) -> None:
    """Write `chunk` at `offset` of an upload, and remove what interrupted uploads left."""
    path = get_upload_path(upload_id)
    for other_path in path.parent.iterdir():
        with suppress(FileNotFoundError):
            if time.time() - other_path.stat().st_mtime > _MAX_UPLOAD_AGE_SECONDS:
                other_path.unlink()
    path.touch()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(chunk)


class DaskTask:
    """The Dask task that the calling thread runs."""

    def __init__(self) -> None:
        self._worker: Any = get_worker()
        self._has_released_thread = False
        self.key = str(self._worker.get_current_task())
        self.machine = describe_machine(self._worker)

    @property
    def is_cancelled(self) -> bool:
        task = self._worker.state.tasks.get(self.key)
        is_closing = self._worker.status.name in ("closing", "closed")
        return task is None or task.state == "cancelled" or is_closing

    def is_cluster_member(self) -> bool:
        """Return whether the scheduler answers, and has not given this machine up as lost."""
        request = self._worker.scheduler.ncores(workers=[self.machine.address])
        future = asyncio.run_coroutine_threadsafe(request, self._worker.loop.asyncio_loop)
        try:
            return self.machine.address in future.result(_MEMBERSHIP_TIMEOUT_SECONDS)
        except OSError, RuntimeError:
            future.cancel()
            return False

    def release_thread(self) -> None:
        """Let Dask start another task, although this one continues."""
        if not self._has_released_thread:
            self._has_released_thread = True
            secede()  # type: ignore[no-untyped-call]

    def run_until_cancelled[T](self, function: Callable[[], Awaitable[T]]) -> T | None:
        """Run `function` on trio. Return None if the task is cancelled: Dask cannot stop it."""

        async def watch_cancellation(cancel_scope: trio.CancelScope) -> None:
            while not self.is_cancelled:
                await trio.sleep(_CANCELLATION_POLL_SECONDS)
            cancel_scope.cancel()

        async def run_function() -> T | None:
            result = None
            async with trio.open_nursery() as nursery:
                nursery.start_soon(watch_cancellation, nursery.cancel_scope)
                result = await function()
                nursery.cancel_scope.cancel()
            return result

        return trio.run(run_function)

    def reschedule(self) -> NoReturn:
        """End without a result. Dask runs the task again if a client still wants it."""
        raise Reschedule

    def encode_result(self, result: object) -> bytes:
        return msgspec.msgpack.encode(JobReply(self.machine, msgspec.msgpack.encode(result)))

    def encode_missing_ids(self, missing_ids: list[str]) -> bytes:
        return msgspec.msgpack.encode(JobReply(self.machine, missing_ids=missing_ids))
