"""A JSON-RPC 2.0 client over a child process's pipes. The caller supplies the framing."""

import itertools
import json
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any, Protocol

import trio

from travis.json_depth import check_json_depth
from travis.json_lines import LineBuffer
from travis.mailbox.actor_mailbox import Future

METHOD_NOT_FOUND_CODE = -32601
_MAX_LINE_BYTES = 32 * 2**20
_MAX_ERROR_DATA_LENGTH = 1000


class JsonRpcError(Exception):
    """A failed request. `rpc_code` is None unless the failure is an error response."""

    def __init__(self, message: str, rpc_code: object = None) -> None:
        super().__init__(message)
        self.rpc_code = rpc_code


class MethodNotFoundError(JsonRpcError):
    """Raised by a request handler for a method that it does not implement."""

    def __init__(self) -> None:
        super().__init__("Method not found", METHOD_NOT_FOUND_CODE)


class Framing(Protocol):
    """Delimits the messages in a byte stream."""

    def encode_frame(self, body: bytes) -> bytes:
        """Return the bytes that transmit the JSON text `body`."""

    def decode_messages(self, chunk: bytes | bytearray) -> Iterator[object]:
        """Yield each message that `chunk` completes, or a `JsonRpcError` if it is unreadable."""


def parse_message(body: bytes) -> object:
    """Return the JSON value in `body`. Raise `ValueError` if it is invalid or too deeply nested."""
    # msgspec rejects the lone surrogates that JavaScript programs emit when they truncate text.
    return json.loads(check_json_depth(body.decode(errors="replace")))


class JsonLinesFraming:
    """One message per line. Other lines are skipped, because some programs log to stdout."""

    def __init__(self) -> None:
        self._line_buffer = LineBuffer(_MAX_LINE_BYTES)

    def encode_frame(self, body: bytes) -> bytes:
        return body + b"\n"

    def decode_messages(self, chunk: bytes | bytearray) -> Iterator[object]:
        for line in self._line_buffer.feed(chunk):
            try:
                message = parse_message(line.data)
            except ValueError:
                continue
            yield message


class JsonRpcConnection:
    """Writes messages to `send_stream`. The caller passes the peer's output to `receive_data`.

    The writer and each call of `on_request` run as tasks of `nursery`, which the caller cancels.
    `cancel_method` names the notification that is sent when a `call` is abandoned.
    """

    def __init__(
        self,
        send_stream: trio.abc.SendStream,
        framing: Framing,
        nursery: trio.Nursery,
        *,
        on_notification: Callable[[str, Any], object],
        on_request: Callable[[str, Any], Awaitable[object]],
        cancel_method: str | None = None,
    ) -> None:
        self._framing = framing
        self._nursery = nursery
        self._on_notification = on_notification
        self._on_request = on_request
        self._cancel_method = cancel_method
        self._request_ids = itertools.count(1)
        self._pending_requests: dict[int, Future[Any]] = {}
        self._close_reason: str | None = None
        # A single task writes, so that a cancelled caller never leaves a partial frame.
        self._frame_sender, frame_receiver = trio.open_memory_channel[bytes](math.inf)
        nursery.start_soon(_write_frames, frame_receiver, send_stream)

    def send_notification(self, method: str, params: object) -> None:
        self._send_message(method=method, params=params)

    def send_request(self, method: str, params: object) -> Future[Any]:
        """Return the future result of a request, which outlives a cancellation of the caller."""
        return self._start_request(next(self._request_ids), method, params)

    async def call(self, method: str, params: object) -> Any:
        """Send a request and return its result. Raise `JsonRpcError` if it fails."""
        request_id = next(self._request_ids)
        try:
            return await self._start_request(request_id, method, params).wait()
        finally:
            if self._pending_requests.pop(request_id, None) and self._cancel_method:
                self.send_notification(self._cancel_method, {"id": request_id})

    def receive_data(self, chunk: bytes | bytearray) -> None:
        """Handle the messages that `chunk` completes."""
        for message in self._framing.decode_messages(chunk):
            self._handle_message(message)

    def close(self, reason: str) -> None:
        """Fail all pending and later requests with `reason`."""
        self._close_reason = reason
        while self._pending_requests:
            _, future = self._pending_requests.popitem()
            future.set_exception(JsonRpcError(reason))

    def _start_request(self, request_id: int, method: str, params: object) -> Future[Any]:
        future: Future[Any] = Future()
        if self._close_reason is None:
            self._pending_requests[request_id] = future
            self._send_message(id=request_id, method=method, params=params)
        else:
            future.set_exception(JsonRpcError(self._close_reason))
        return future

    def _handle_message(self, message: object) -> None:
        match message:
            case JsonRpcError():
                # The id of an unreadable message is unknown, so it may answer any request.
                for pending_future in self._pending_requests.values():
                    pending_future.set_exception(message)
            case {"method": str(method), "id": request_id, **fields}:
                self._nursery.start_soon(self._respond, request_id, method, fields.get("params"))
            case {"method": str(method), **fields}:
                self._on_notification(method, fields.get("params"))
            case {"id": int(request_id), **fields} if request_id in self._pending_requests:
                future = self._pending_requests.pop(request_id)
                if fields.get("error") is None:
                    future.set_result(fields.get("result"))
                else:
                    future.set_exception(_parse_error(fields["error"]))

    async def _respond(self, request_id: object, method: str, params: object) -> None:
        try:
            self._send_message(id=request_id, result=await self._on_request(method, params))
        except MethodNotFoundError as error:
            self._send_message(id=request_id, error={"code": error.rpc_code, "message": str(error)})

    def _send_message(self, **fields: object) -> None:
        body = json.dumps({"jsonrpc": "2.0", **fields}).encode()
        self._frame_sender.send_nowait(self._framing.encode_frame(body))


async def _write_frames(
    frames: trio.MemoryReceiveChannel[bytes], send_stream: trio.abc.SendStream
) -> None:
    # A broken pipe means that the peer has exited. The task that waits for it reports the cause.
    with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
        async for frame in frames:
            await send_stream.send_all(frame)


def _parse_error(error: object) -> JsonRpcError:
    if not isinstance(error, dict):
        return JsonRpcError(str(error))
    message = str(error.get("message"))
    if error.get("data"):
        message += f" {json.dumps(error['data'])[:_MAX_ERROR_DATA_LENGTH]}"
    return JsonRpcError(message, error.get("code"))
