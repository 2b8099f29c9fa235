"""Runs extension handlers on threads, in event order.

Events that need no result wait in one queue. Each hook first drains that queue, so handlers
observe events in the order in which they occurred.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import msgspec
import trio

from travis.actors.agent import Agent
from travis.actors.extensions import thread_bridge
from travis.actors.extensions.actions import ActionContext
from travis.actors.extensions.registry import Extension, ExtensionRegistry
from travis.actors.extensions.thread_bridge import (
    EventLoopPool,
    ExtensionCall,
    ExtensionError,
    truncate_arguments,
)
from travis.actors.extensions.types import AbortSignal, to_mutable
from travis.actors.types.events import Notice
from travis.actors.types.messages import Message
from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.actor_mailbox import Request

ExtensionEvent = dict[str, Any]
GRACE_SECONDS = 2  # how long a handler may keep running after an abort


class HandlerRunner:
    """Implements the `Host` protocol."""

    _token: trio.lowlevel.TrioToken
    _nursery: trio.Nursery

    def __init__(self, agent: Agent, manager: ExtensionRegistry) -> None:
        self.agent, self.manager = agent, manager
        self.is_bound = self.has_restarted = False
        self.signal = AbortSignal()
        self.next_turn_messages: list[Message] = []
        self.ui_cleanups: dict[object, Callable[[], object]] = {}  # undo changes to the screen
        self.on_registrations_changed: Callable[[], object] = ignore
        self.reported_notices: set[str] = set()
        self._ordering_bypass_count = 0
        self._queue: deque[Callable[[], Awaitable[object]]] = deque()
        self._delivery_lock = trio.Lock()
        self._handler_scopes: set[trio.CancelScope] = set()
        self._background_scopes: set[trio.CancelScope] = set()

    @property
    def loop_pool(self) -> EventLoopPool:
        return self.manager.loop_pool

    def bind(self, nursery: trio.Nursery) -> None:
        """Start accepting calls from extensions. Background tasks run in `nursery`."""
        self._token, self._nursery = trio.lowlevel.current_trio_token(), nursery
        self.manager.host, self.is_bound = self, True

    def unbind(self) -> None:
        """Stop accepting calls from extensions, and cancel their background tasks."""
        self.is_bound = False
        for scope in self._background_scopes:
            scope.cancel()

    def enqueue_task(self, task: Callable[[], Awaitable[object]]) -> None:
        """Run `task` in order with the queued events, when the queue is next drained."""
        self._queue.append(task)

    # Callable from any thread.

    def run_on_trio[T](self, function: Callable[[], T]) -> T:
        return thread_bridge.run_on_trio(self._token, function)

    def await_on_trio[T](self, operation: Callable[[], Awaitable[T]]) -> T:
        return thread_bridge.await_on_trio(self._token, operation)

    def send_request(self, request: Request[Any]) -> None:
        """Send `request` to the session actor, even if the calling handler was aborted.

        Block until it is handled, except on the trio thread, where UI callbacks run.
        """
        if trio.lowlevel.in_trio_run():
            self.agent.post(request)
            return
        with thread_bridge.mark_loop_blocked():
            trio.from_thread.run(self.agent.ask, request, trio_token=self._token)

    def emit_notice(self, text: str, once: bool = False) -> None:
        if not (once and text in self.reported_notices):
            if once:
                self.reported_notices.add(text)
            with suppress(trio.RunFinishedError):
                self.run_on_trio(lambda: self.agent.emit(Notice(text)))

    # Callable only on the trio thread.

    def start_background_task(self, operation: Callable[[], Awaitable[object]]) -> None:
        """Run `operation` concurrently. The agent is not idle until it finishes."""
        # Shielded, so that the last events' handlers finish before `session_shutdown`.
        exit_stack, scope = ExitStack(), trio.CancelScope(shield=True)

        async def run() -> None:
            with exit_stack, scope:
                try:
                    await operation()
                except (TravisError, OSError) as error:
                    self.emit_notice(f"An extension's request failed. {error}")

        self._nursery.start_soon(run)
        self._background_scopes.add(scope)
        exit_stack.callback(self._background_scopes.discard, scope)
        exit_stack.enter_context(self.agent.hold_activity())

    def enqueue_event(self, name: str, /, **fields: Any) -> None:
        """Queue the event `name`, whose handlers' results are ignored."""
        if self.is_bound and self.manager.has_handlers(name):
            if not self._queue:
                self.start_background_task(self.drain_queue)
            self._queue.append(partial(self.emit_event, name, **fields))

    async def flush_events(self) -> None:
        if (self._queue or self._delivery_lock.locked()) and not self._ordering_bypass_count:
            await self.drain_queue()

    @contextmanager
    def bypass_event_ordering(self) -> Iterator[None]:
        """Let hooks skip the queue while its handler waits for a subagent, to avoid deadlock."""
        would_deadlock = self._delivery_lock.locked() and not thread_bridge.is_in_command()
        self._ordering_bypass_count += would_deadlock
        try:
            yield
        finally:
            self._ordering_bypass_count -= would_deadlock

    async def drain_queue(self) -> None:
        async with self._delivery_lock:
            while self._queue:
                await self._queue.popleft()()

    async def emit_event(self, name: str, /, **fields: Any) -> None:
        await self.dispatch_event(name, fields, lambda event, result: None)

    async def dispatch_event(
        self,
        name: str,
        fields: ExtensionEvent,
        handle_result: Callable[[ExtensionEvent, Any], object],
        strict: bool = False,
    ) -> None:
        """Call each handler of the event `name` with its own copy of `fields`.

        `handle_result` receives that copy and the handler's result. It may change `fields` for the
        next handler, raise for an invalid result, or return true to skip the other handlers. An
        error is reported once; with `strict`, it also raises `extension_failed`.
        """
        for registration in self.manager.iter_registrations("event", name):
            event = {"type": name, **to_mutable(fields)}
            context = ActionContext(registration.owner, system_prompt=fields.get("systemPrompt"))
            try:
                if handle_result(
                    event,
                    await self.call(
                        registration.value, *truncate_arguments(registration.value, event, context)
                    ),
                ):
                    return
            except (ExtensionError, msgspec.MsgspecError, *_INVALID_RESULT_ERRORS) as error:
                self.emit_notice(
                    error_message := registration.owner.format_error(name, error), once=True
                )
                if strict:
                    raise TravisError(
                        ErrorCode.EXTENSION_FAILED, f"Not run. {error_message}"
                    ) from None

    async def try_call(
        self, owner: Extension, location: str, function: Callable[..., Any], *args: object
    ) -> Any:
        """Return the result of `function`. If it raises, emit a notice and return None."""
        try:
            return await self.call(function, *truncate_arguments(function, *args))
        except ExtensionError as failure:
            self.emit_notice(owner.format_error(location, failure))
            return None

    async def call(
        self, function: Callable[..., Any], *args: object, call: ExtensionCall | None = None
    ) -> Any:
        signal = self.signal
        is_after_abort = signal.aborted and not call
        with trio.move_on_after(GRACE_SECONDS if is_after_abort else math.inf) as scope:
            self._handler_scopes.add(scope)
            try:
                return await self.loop_pool.run_in_thread(function, *args, call=call)
            except trio.Cancelled:
                if call:
                    signal.abort()
                raise
            finally:
                self._handler_scopes.discard(scope)
        raise ExtensionError(f"It was abandoned {GRACE_SECONDS} s after an abort.")

    def reset_abort_signal(self) -> None:
        if self.signal.aborted:
            self.signal = AbortSignal()

    def abort(self) -> None:
        if self._handler_scopes or self.agent.is_busy:
            self.signal.abort()
        for scope in self._handler_scopes:
            scope.deadline = min(scope.deadline, trio.current_time() + GRACE_SECONDS)


# Raised when a handler's result has the wrong type or structure.
_INVALID_RESULT_ERRORS = (TypeError, ValueError, KeyError, AttributeError, RecursionError)
