"""Runs extension code off the trio thread, and lets it call back into trio.

A plain function runs on a thread, and a coroutine on an asyncio loop in a thread. So either may
block in a session action, which runs on trio, and neither can stall the agent.
"""

import contextvars
import inspect
import threading
import traceback
from annotationlib import Format
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
lazy import asyncio

import trio

from travis.actors.types.messages import AssistantMessage
from travis.redact import redact_all_secrets
from travis.text import replace_surrogates, truncate_to_line

MODULE_PREFIX = "travis234_extension_"


class ExtensionError(Exception):
    """Wraps any exception from extension code, including `SystemExit`."""


def describe_exception(error: BaseException) -> str:
    """Return `error` as text, with the innermost traceback line that is in an extension."""
    if isinstance(error, ExtensionError):
        return str(error)
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    extension_frames = (
        (frame, line_number)
        for frame, line_number in frames
        if frame.f_globals.get("__name__", "").startswith(MODULE_PREFIX)
    )
    location = next(
        (
            f" ({frame.f_code.co_filename.rpartition('/')[2]}, line {line_number})"
            for frame, line_number in extension_frames
        ),
        "",
    )
    return redact_all_secrets(
        replace_surrogates(
            f"{type(error).__name__}: {truncate_to_line(str(error), 1000)}{location}"
        )
    )


class ExtensionCall:
    """The state of one call to an extension's function."""

    def __init__(self, is_command: bool = False) -> None:
        self.is_command = is_command
        self.displayed_texts: list[str] = []  # the messages that it displayed
        self.reply: AssistantMessage | None = None  # of the last turn that it waited for
        self.is_running = True
        self.is_cancelled = False
        self.cancel_callbacks: set[Callable[[], object]] = set()  # cancel what it is awaiting

    def cancel(self) -> None:
        self.is_cancelled = True
        for callback in list(self.cancel_callbacks):
            callback()


current_call: contextvars.ContextVar[ExtensionCall | None] = contextvars.ContextVar(
    "call", default=None
)


class _EventLoopThread:
    def __init__(self) -> None:
        self.active_call_count = 0  # calls that run on it
        self.blockers: set[object] = set()  # a token for each call that may block it
        started = threading.Event()

        async def serve() -> None:
            self.loop, self.stop_event = asyncio.get_running_loop(), asyncio.Event()
            _thread_state.loop = self
            started.set()
            await self.stop_event.wait()

        def main() -> None:
            with suppress(SystemExit):
                asyncio.run(serve())

        threading.Thread(target=main, name="extensions", daemon=True).start()
        started.wait()


_thread_state = threading.local()


class EventLoopPool:
    """The asyncio loops for async handlers.

    Handlers share one loop, so they can share clients and leave tasks running. Another loop is
    used only while that one may be blocked: a command can block its loop for a whole turn, whose
    handlers would then never run.
    """

    def __init__(self) -> None:
        self._loops: list[_EventLoopThread] = []
        self._lock = threading.Lock()
        self._closed = False

    def close(self) -> None:
        """Cancel the tasks that were left running, once no call needs their loop."""
        with self._lock:
            self._closed = True
            for idle_thread in [loop for loop in self._loops if not loop.active_call_count]:
                self._loops.remove(idle_thread)
                with suppress(RuntimeError):
                    idle_thread.loop.call_soon_threadsafe(idle_thread.stop_event.set)

    @contextmanager
    def _acquire_loop(self, exclusive: bool) -> Iterator[asyncio.AbstractEventLoop]:
        with self._lock:
            available_threads = (
                candidate
                for candidate in self._loops
                if not (candidate.blockers or (exclusive and candidate.active_call_count))
            )
            if not (
                loop_thread := next(
                    (candidate for candidate in available_threads if candidate.loop.is_running()),
                    None,
                )
            ):
                self._loops.append(loop_thread := _EventLoopThread())
            loop_thread.active_call_count += 1
            blocker = object()
            if exclusive:
                loop_thread.blockers.add(blocker)
        try:
            yield loop_thread.loop
        finally:
            with self._lock:
                loop_thread.active_call_count -= 1
                loop_thread.blockers.discard(blocker)
            if self._closed:
                self.close()

    def run_blocking(self, call: ExtensionCall, function: Callable[..., Any], *args: object) -> Any:
        """Call `function`, which may be sync or async, and block until it returns."""
        token = current_call.set(call)
        try:
            result = function(*args)
            return self._run_awaitable(call, result) if inspect.isawaitable(result) else result
        except BaseException as error:
            is_main_thread = threading.current_thread() is threading.main_thread()
            # Only on the main thread can it come from the user's Ctrl-C.
            if isinstance(error, KeyboardInterrupt) and is_main_thread:
                raise
            raise ExtensionError(describe_exception(error)) from None
        finally:
            call.is_running = False
            current_call.reset(token)

    def _run_awaitable[T](self, call: ExtensionCall, awaitable: Awaitable[T]) -> T:
        async def wait() -> T:
            try:
                return await awaitable
            except (SystemExit, KeyboardInterrupt) as error:  # which would end the loop
                raise ExtensionError(describe_exception(error)) from None

        with self._acquire_loop(call.is_command) as loop:
            future = asyncio.run_coroutine_threadsafe(wait(), loop)
            call.cancel_callbacks.add(future.cancel)
            if call.is_cancelled:
                future.cancel()
            return future.result()

    async def run_in_thread(
        self, function: Callable[..., Any], *args: object, call: ExtensionCall | None = None
    ) -> Any:
        """Await `run_blocking`. Cancellation cancels a coroutine, and abandons a thread."""
        call = call or ExtensionCall()
        limiter = trio.CapacityLimiter(1)  # so that calls do not use the default thread limiter
        try:
            return await trio.to_thread.run_sync(
                self.run_blocking, call, function, *args, abandon_on_cancel=True, limiter=limiter
            )
        except trio.Cancelled:
            call.cancel()
            raise


@contextmanager
def mark_loop_blocked() -> Iterator[None]:
    """If this thread runs an asyncio loop, schedule no new call on it during the block."""
    loop = getattr(_thread_state, "loop", None)
    blocker = object()
    if loop:
        loop.blockers.add(blocker)
    try:
        yield
    finally:
        if loop:
            loop.blockers.discard(blocker)


def truncate_arguments(function: Callable[..., Any], *args: object) -> tuple[object, ...]:
    """Return as many of `args` as `function` accepts."""
    try:
        # An annotation may name what is imported only for a type checker.
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    except TypeError, ValueError:
        return args
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return args
    return args[: sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)]


def is_in_command() -> bool:
    """Return whether the caller is a command handler, the only kind that can wait for a turn."""
    call = current_call.get()
    return bool(call and call.is_running and call.is_command)


def run_on_trio[T](token: trio.lowlevel.TrioToken, function: Callable[[], T]) -> T:
    if trio.lowlevel.in_trio_run():  # called by a renderer or a component
        return function()
    return trio.from_thread.run_sync(function, trio_token=token)


def await_on_trio[T](token: trio.lowlevel.TrioToken, operation: Callable[[], Awaitable[T]]) -> T:
    """Run `operation` on trio and return its result. It is cancelled with `current_call`."""
    call = current_call.get() or ExtensionCall()

    async def run_cancellable() -> T:
        with trio.CancelScope() as scope:
            call.cancel_callbacks.add(cancel := scope.cancel)
            try:
                if not call.is_cancelled:
                    return await operation()
            finally:
                call.cancel_callbacks.discard(cancel)
        raise RuntimeError("Aborted.")

    with mark_loop_blocked():
        return trio.from_thread.run(run_cancellable, trio_token=token)
