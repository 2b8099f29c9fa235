"""A Dask client for trio code. It tracks the cluster's machines, and sends jobs and files."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import IO, Any

import msgspec
import trio
lazy from distributed import KilledWorker, fire_and_forget

import travis
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.text import truncate_to_line
from travis.workers.transport import machine as remote
from travis.workers.transport.machine import JobReply, Machine

CONNECT_TIMEOUT_SECONDS = 15
_POLL_SECONDS = 1
_POLL_TIMEOUT_SECONDS = 60
_CLOSE_TIMEOUT_SECONDS = 5
_CHUNK_BYTES = 4 * 2**20
# A job is resubmitted after each upload, and may then reach another machine that lacks its files.
_MAX_SUBMIT_ATTEMPTS = 100
_MAX_CALL_RETRIES = 3
_MAX_MESSAGE_LENGTH = 400


class SchedulerError(TravisError):
    def __init__(self, address: str, cause: object) -> None:
        message = (
            f"Cannot use the Dask scheduler at {address}. Check the address, the tunnel and the "
            f"TLS settings. Dask reports: {cause}"
        )
        super().__init__(
            ErrorCode.CLUSTER_UNREACHABLE, truncate_to_line(message, _MAX_MESSAGE_LENGTH)
        )


class MachineError(TravisError):
    """A call or a job failed on one machine."""

    def __init__(self, cause: object) -> None:
        message = truncate_to_line(str(cause) or repr(cause), _MAX_MESSAGE_LENGTH)
        super().__init__(ErrorCode.MACHINE_FAILED, message)


class MachineUnreachableError(MachineError):
    """A call or its result did not arrive. That says nothing about what the machine can run."""


async def _run_in_thread[T](function: Callable[[], T]) -> T:
    # These threads only wait, and there is one for each machine, so they have no limit.
    limiter = trio.CapacityLimiter(math.inf)
    return await trio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=limiter)


class ClusterClient:
    def __init__(self, address: str, client: Any) -> None:
        self.address = address
        self.thread_counts: dict[str, int] = {}  # of every Dask worker, by its address
        self.machines: dict[str, Machine] = {}  # those that have this version of Travis
        self.version_problems: dict[str, str] = {}  # a sentence for each of the others
        self.is_closed = False
        self._client = client
        self._probe_scopes: dict[str, trio.CancelScope] = {}
        self._upload_locks = defaultdict[str, trio.Lock](trio.Lock)  # by machine id
        self._upload_times: dict[tuple[str, str], float] = {}  # by (machine id, content id)

    async def watch_machines(self, task_status: trio.TaskStatus[None]) -> None:
        """Follow Dask's list of workers. Raise `SchedulerError` once it cannot be read."""
        async with trio.open_nursery() as nursery:
            await self._update_machines(nursery)
            task_status.started()
            while True:
                await trio.sleep(_POLL_SECONDS)
                await self._update_machines(nursery)

    async def _update_machines(self, nursery: trio.Nursery) -> None:
        try:
            with trio.fail_after(_POLL_TIMEOUT_SECONDS):
                self.thread_counts = await _run_in_thread(self._client.nthreads)
        except Exception as error:  # Dask raises unrelated types for a lost scheduler
            raise SchedulerError(self.address, repr(error)) from None
        for address in self._probe_scopes.keys() - self.thread_counts:
            self._probe_scopes.pop(address).cancel()
            self.machines.pop(address, None)
            self.version_problems.pop(address, None)
        for address in self.thread_counts.keys() - self._probe_scopes:
            self._probe_scopes[address] = trio.CancelScope()
            nursery.start_soon(self._probe_machine, address, self._probe_scopes[address])

    async def _probe_machine(self, address: str, cancel_scope: trio.CancelScope) -> None:
        request = partial(self._client.run, remote.encode_machine, workers=[address])
        with cancel_scope:
            while address not in self.machines.keys() | self.version_problems:
                try:
                    data = (await _run_in_thread(request))[address]
                    machine = msgspec.msgpack.decode(data, type=Machine)
                except (ImportError, AttributeError, PermissionError) as error:
                    self.version_problems[address] = f"{address} cannot run Travis: {error}."
                except Exception:  # the machine is leaving, or the connection failed
                    await trio.sleep(_POLL_SECONDS)
                else:
                    self._add_machine(machine)

    def _add_machine(self, machine: Machine) -> None:
        if machine.version == travis.__version__:
            self.machines[machine.address] = machine
        else:
            self.version_problems[machine.address] = (
                f"{machine.name} has Travis {machine.version}; expected {travis.__version__}."
            )

    async def call[*Args, T](self, address: str, function: Callable[[*Args], T], *args: *Args) -> T:
        """Call `function` on one machine, without waiting for a free Dask thread."""
        request = partial(
            self._client.run, remote.call_in_thread, function, *args, workers=[address]
        )
        try:
            result: T = (await _run_in_thread(request))[address]
        except (OSError, KeyError, RuntimeError) as error:
            raise MachineUnreachableError(error) from None
        except Exception as error:
            raise MachineError(repr(error)) from None
        if isinstance(result, remote.CallFailure):
            raise MachineError(result.message)
        return result

    async def call_with_retries[*Args, T](
        self, address: str, function: Callable[[*Args], T], *args: *Args
    ) -> T:
        """Call an idempotent `function`, so that a dropped connection does not end a transfer."""
        for _ in range(_MAX_CALL_RETRIES):
            with suppress(MachineUnreachableError):
                return await self.call(address, function, *args)
        return await self.call(address, function, *args)

    async def upload_file(self, address: str, file: IO[bytes]) -> str:
        """Send `file` to one machine, and return its id for `get_upload_path` there."""
        upload_id, offset = os.urandom(12).hex(), 0
        while chunk := await trio.to_thread.run_sync(file.read, _CHUNK_BYTES):
            await self.call_with_retries(address, remote.receive_chunk, upload_id, offset, chunk)
            offset += len(chunk)
        return upload_id

    def get_upload_lock(self, machine: Machine) -> trio.Lock:
        return self._upload_locks[machine.id]

    def submit_task(self, function: Callable[[bytes], object], job: object, **options: Any) -> Any:
        """Return the future of `function(encoded job)`. Dropping it cancels the task."""
        key = f"{function.__name__}-{os.urandom(12).hex()}"
        try:
            return self._client.submit(function, msgspec.msgpack.encode(job), key=key, **options)
        except Exception as error:
            raise SchedulerError(self.address, repr(error)) from None

    def detach_task(self, future: Any) -> None:
        """Keep the task of `future` running, even after this client has disconnected."""
        try:
            fire_and_forget(future)  # type: ignore[no-untyped-call]
        except Exception as error:
            raise SchedulerError(self.address, repr(error)) from None

    async def run_job(
        self,
        function: Callable[[bytes], bytes],
        job: object,
        select_addresses: Callable[[], Collection[str]],
        send_content: Callable[[Machine, str], Awaitable[object]],
        priority: int = 0,
    ) -> JobReply:
        """Run `job` on one of `select_addresses()`, waiting while there is none.

        `send_content` is called for each id that the selected machine lacks. Dask runs the job
        again if its machine is lost, and so does this function if all of those machines are.
        """
        for _ in range(_MAX_SUBMIT_ATTEMPTS):
            while not (addresses := set(select_addresses())):
                await self._sleep_while_open()
            submit_time = trio.current_time()
            reply = await self._run_job_once(function, job, addresses, priority)
            if reply and not reply.missing_ids:
                return reply
            if reply:
                await self._send_missing_content(reply, send_content, submit_time)
                # Only this attempt is tied to the machine, and only while it is selected.
                if reply.machine.address in select_addresses():
                    address_set = {reply.machine.address}
                    reply = await self._run_job_once(function, job, address_set, priority)
                    if reply and not reply.missing_ids:
                        return reply
        raise MachineError(f"Cannot send a job's files in {_MAX_SUBMIT_ATTEMPTS} attempts.")

    async def _sleep_while_open(self) -> None:
        if self.is_closed:
            raise SchedulerError(self.address, "the connection was closed.")
        await trio.sleep(_POLL_SECONDS / 10)

    async def _run_job_once(
        self, function: Callable[[bytes], bytes], job: object, addresses: set[str], priority: int
    ) -> JobReply | None:
        """Return the reply, or None if every machine of `addresses` has left the cluster."""
        done_event, token = trio.Event(), trio.lowlevel.current_trio_token()

        def set_done_event(future: object) -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(done_event.set)

        future = self.submit_task(function, job, workers=sorted(addresses), priority=priority)
        try:
            future.add_done_callback(set_done_event)
            while not done_event.is_set():
                if self.is_closed or addresses.isdisjoint(self.thread_counts):
                    await self._sleep_while_open()
                    return None
                with trio.move_on_after(_POLL_SECONDS):
                    await done_event.wait()
            return await self._fetch_reply(future)
        finally:
            future.release()  # the callback holds a reference, so this is what cancels the task

    async def _fetch_reply(self, future: Any) -> JobReply | None:
        try:
            data = await _run_in_thread(partial(future.result, _POLL_TIMEOUT_SECONDS))
        except TimeoutError:  # the machine was lost with the result
            return None
        except Exception as error:
            if isinstance(error, KilledWorker) or future.status == "error":
                raise MachineError(repr(error)) from None
            raise SchedulerError(self.address, repr(error)) from None
        return msgspec.msgpack.decode(data, type=JobReply)

    async def _send_missing_content(
        self,
        reply: JobReply,
        send_content: Callable[[Machine, str], Awaitable[object]],
        submit_time: float,
    ) -> None:
        for content_id in reply.missing_ids:
            async with self.get_upload_lock(reply.machine):
                key = (reply.machine.id, content_id)
                # Another job may have sent it since `submit_time`.
                if self._upload_times.get(key, submit_time) <= submit_time:
                    with suppress(MachineError):  # the machine left; the job goes to another
                        await send_content(reply.machine, content_id)
                        self._upload_times[key] = trio.current_time()


def connect_to_scheduler(address: str) -> Any:
    """Return a blocking Dask client, or raise `cluster_unavailable` or `SchedulerError`."""
    try:
        from distributed import Client
    except ImportError:
        raise TravisError(
            ErrorCode.CLUSTER_UNAVAILABLE,
            "--scheduler needs Dask: pip install 'travis-orchestrator[cluster]'",
        ) from None
    # Each failure is also raised as an exception, so Dask's logged traceback would be a duplicate.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        return Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise SchedulerError(address, error) from None


@asynccontextmanager
async def open_cluster_client(address: str) -> AsyncIterator[ClusterClient]:
    """Connect to the scheduler at `address`. Losing it raises `SchedulerError` from the block."""
    dask_client = await _run_in_thread(partial(connect_to_scheduler, address))
    client = ClusterClient(address, dask_client)
    try:
        async with trio.open_nursery() as nursery:
            await nursery.start(client.watch_machines)
            yield client
            nursery.cancel_scope.cancel()
    finally:
        client.is_closed = True
        with trio.move_on_after(_CLOSE_TIMEOUT_SECONDS, shield=True), suppress(OSError):
            await _run_in_thread(dask_client.close)
