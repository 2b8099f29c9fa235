"""Mailboxes between actors in one process.

A mailbox is an address. It outlives a restart of its actor, and the restarted actor handles the
queued messages. Several actors can serve one mailbox as a pool.
"""

import math
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from typing import Any

import msgspec
import outcome
import trio

from travis.error_codes import ErrorCode
from travis.errors import TravisError, unwrap_exception_group


class Request[R](msgspec.Struct, frozen=True):
    """A message that is answered with an `R`."""


class ActorDownError(TravisError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(ErrorCode.ACTOR_DOWN, f"The {name} actor {reason}.")

    @classmethod
    def from_exception(cls, name: str, error: BaseException) -> ActorDownError:
        cause = unwrap_exception_group(error)
        return cls(name, f"crashed with {cause!r}" if isinstance(cause, Exception) else "stopped")


class Future[R]:
    """A result that is set later. Only the first result or exception is kept."""

    def __init__(self) -> None:
        self._done_event = trio.Event()
        self._outcome: outcome.Value[R] | outcome.Error | None = None

    def set_result(self, value: R) -> None:
        self._set_outcome(outcome.Value(value))

    def set_exception(self, error: BaseException) -> None:
        self._set_outcome(outcome.Error(error))

    def _set_outcome(self, result: outcome.Value[R] | outcome.Error) -> None:
        if not self._done_event.is_set():
            self._outcome = result
            self._done_event.set()

    async def wait(self) -> R:
        await self._done_event.wait()
        assert self._outcome is not None
        if isinstance(self._outcome, outcome.Error):
            raise self._outcome.error
        return self._outcome.value


class _Envelope(msgspec.Struct, frozen=True):
    message: Any
    future: Future[Any] = msgspec.field(default_factory=Future)
    cancel_scope: trio.CancelScope = msgspec.field(default_factory=trio.CancelScope)


class Mailbox[M]:
    def __init__(self, name: str, capacity: int = 64) -> None:
        self.name = name
        self.capacity = capacity
        self.last_message: M | None = None  # for crash reports
        self._is_closed = True
        self.open()

    @property
    def depth(self) -> int:
        return self._send_channel.statistics().current_buffer_used

    def open(self) -> None:
        if self._is_closed:
            self._send_channel, self._receive_channel = trio.open_memory_channel[_Envelope](
                self.capacity
            )
            self._is_closed = False

    def close(self) -> None:
        """Make every queued and later `ask` raise `ActorDownError`, until `open` is called."""
        self._is_closed = True
        while self.depth:
            self._receive_channel.receive_nowait().future.set_exception(self._make_closed_error())
        self._receive_channel.close()

    async def tell(self, message: M) -> None:
        """Send `message` without waiting for a response. Wait while the mailbox is full."""
        await self._enqueue(_Envelope(message))
        await trio.lowlevel.cancel_shielded_checkpoint()

    def post[R](self, request: Request[R]) -> Future[R]:
        """Enqueue `request` without waiting, and return the future of its response.

        The future fails with `ActorDownError` if the mailbox is closed. Raise `ActorDownError`
        if the mailbox is full.
        """
        envelope = _Envelope(request)
        try:
            self._send_channel.send_nowait(envelope)
        except trio.BrokenResourceError:
            envelope.future.set_exception(self._make_closed_error())
        except trio.WouldBlock:
            raise ActorDownError(self.name, f"has {self.capacity} unhandled messages") from None
        return envelope.future

    async def ask[R](self, request: Request[R], timeout_seconds: float) -> R:
        """Send `request` and return its response. A timeout or cancellation cancels the handler."""
        envelope = _Envelope(request)
        with nullcontext() if timeout_seconds == math.inf else trio.fail_after(timeout_seconds):
            try:
                await self._enqueue(envelope)
                response: R = await envelope.future.wait()
            finally:
                envelope.cancel_scope.cancel()
        return response

    async def serve(self, handler: Callable[[M], Awaitable[object]]) -> None:
        """Call `handler` for one message at a time.

        A `TravisError` is raised in the caller of `ask`. Any other exception crashes the actor.
        """
        async for envelope in self._receive_channel:
            if envelope.cancel_scope.cancel_called:
                continue
            self.last_message = envelope.message
            try:
                with envelope.cancel_scope:
                    envelope.future.set_result(await handler(envelope.message))
            except TravisError as expected_error:
                envelope.future.set_exception(expected_error)
            except BaseException as error:
                envelope.future.set_exception(ActorDownError.from_exception(self.name, error))
                raise

    async def _enqueue(self, envelope: _Envelope) -> None:
        """Yield to other tasks only if the mailbox is full. `ask` yields next in any case."""
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            with suppress(trio.WouldBlock):
                return self._send_channel.send_nowait(envelope)
            await self._send_channel.send(envelope)
        except trio.BrokenResourceError:
            raise self._make_closed_error() from None

    def _make_closed_error(self) -> ActorDownError:
        return ActorDownError(self.name, "is not running")
