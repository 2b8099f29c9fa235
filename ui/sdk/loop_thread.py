"""Run a trio loop on a separate thread, for callers that use trio, asyncio or no event loop."""

import contextvars
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Any
lazy import asyncio

import trio

from travis.error_codes import ErrorCode
from travis.errors import TravisError, unwrap_exception_group

CallbackScheduler = Callable[[Callable[[], object]], object]


def get_loop_scheduler() -> CallbackScheduler:
    """Return a thread-safe function that schedules callbacks, in order, on the caller's loop."""
    schedule: CallbackScheduler
    if trio.lowlevel.in_trio_task():
        schedule = trio.lowlevel.current_trio_token().run_sync_soon
    else:
        schedule = asyncio.get_running_loop().call_soon_threadsafe

    def schedule_if_running(callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):
            schedule(callback)

    return schedule_if_running


async def await_future[T](future: Future[T]) -> T:
    if trio.lowlevel.in_trio_task():
        completion_event: Any = trio.Event()
    else:
        completion_event = asyncio.Event()
    schedule = get_loop_scheduler()
    future.add_done_callback(lambda _: schedule(completion_event.set))
    await completion_event.wait()
    return future.result()


async def run_in_thread[T](function: Callable[[], T]) -> T:
    if trio.lowlevel.in_trio_task():
        return await trio.to_thread.run_sync(function, abandon_on_cancel=True)
    return await asyncio.to_thread(function)


class LoopThread[R]:
    """A trio loop that keeps the context `open_resource()` open until `stop` is called."""

    resource: R

    def __init__(self, open_resource: Callable[[], AbstractAsyncContextManager[R]]) -> None:
        self._started: Future[None] = Future()
        self._finished: Future[None] = Future()
        thread_target = partial(contextvars.copy_context().run, self._run_loop, open_resource)
        threading.Thread(target=thread_target, name="travis", daemon=True).start()
        self._started.result()

    def _run_loop(self, open_resource: Callable[[], AbstractAsyncContextManager[R]]) -> None:
        try:
            trio.run(self._serve, open_resource)
        except Exception as error:
            pending_future = self._finished if self._started.done() else self._started
            pending_future.set_exception(unwrap_exception_group(error))
        else:
            self._finished.set_result(None)

    async def _serve(self, open_resource: Callable[[], AbstractAsyncContextManager[R]]) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._context = contextvars.copy_context()  # includes `agent_directory_override`
        async with open_resource() as self.resource, trio.open_nursery() as nursery:
            self._nursery: trio.Nursery | None = nursery
            self._cancel = nursery.cancel_scope.cancel
            self._started.set_result(None)
            try:
                await trio.sleep_forever()
            finally:
                self._nursery = None

    def submit[T](
        self, operation: Callable[[R], Awaitable[T]]
    ) -> tuple[Future[T], Callable[[], None]]:
        """Start `operation` on the loop. Return its future, and a function that cancels it."""
        future: Future[T] = Future()
        scope, closed_error = (
            trio.CancelScope(),
            TravisError(ErrorCode.CLOSED, "The harness is closed."),
        )

        async def run_operation() -> None:
            try:
                with scope:
                    future.set_result(await operation(self.resource))
            except Exception as error:
                future.set_exception(unwrap_exception_group(error))
            finally:
                if not future.done():
                    future.set_exception(closed_error)

        def spawn_operation() -> None:
            if self._nursery is None:
                future.set_exception(closed_error)
            else:
                self._context.run(self._nursery.start_soon, run_operation)

        def cancel() -> None:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(scope.cancel)

        try:
            self._token.run_sync_soon(spawn_operation)
        except trio.RunFinishedError:
            raise closed_error from None
        return future, cancel

    async def call[T](self, operation: Callable[[R], Awaitable[T]]) -> T:
        future, cancel = self.submit(operation)
        try:
            return await await_future(future)
        finally:
            cancel()

    def stop(self) -> Future[None]:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._cancel)
        return self._finished
