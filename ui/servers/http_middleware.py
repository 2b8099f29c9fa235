"""ASGI middleware that applies access control and body limits to every HTTP request."""

import hmac
import ipaddress
import re
from collections.abc import Awaitable, Callable, Iterator, MutableMapping
from typing import Any, NamedTuple

import trio

from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage.canonical_json import encode_pretty_json

AsgiMessage = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[AsgiMessage]]
Send = Callable[[AsgiMessage], Awaitable[None]]

MAX_BODY_BYTES = 8 * 2**20
MAX_BUFFERED_BYTES = 256 * 2**20
BODY_TIMEOUT_SECONDS = 60
_LINGER_SECONDS = 5
_HTTP_STATUSES: dict[str, int] = {
    RefusalCode.ORS_UNAUTHORIZED: 401,
    RefusalCode.ORS_ORIGIN_REFUSED: 403,
    RefusalCode.ORS_HOST_REFUSED: 403,
    RefusalCode.ORS_NOT_FOUND: 404,
    RefusalCode.ORS_TOOL_UNKNOWN: 404,
    RefusalCode.ORS_SESSION_UNKNOWN: 404,
    RefusalCode.KERNEL_TASK_UNKNOWN: 404,
    RefusalCode.ORS_BODY_TIMEOUT: 408,
    RefusalCode.ORS_SESSION_FINISHED: 409,
    RefusalCode.ORS_SESSION_BUSY: 409,
    RefusalCode.KERNEL_SESSION_STATE: 409,
    RefusalCode.KERNEL_SESSION_BUSY: 409,
    RefusalCode.ORS_PUBLISH_FAILED: 500,
    RefusalCode.ORS_SCORING_FAILED: 500,
    RefusalCode.KERNEL_OPERATION_UNSUPPORTED: 501,
    RefusalCode.ORS_SERVER_BUSY: 503,
}


class HttpRequest(NamedTuple):
    scope: AsgiMessage
    headers: dict[str, str]
    body: bytes
    receive: Receive  # the body has been read, so this returns only `http.disconnect`
    send: Send


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback literal. DNS is not used: its answer can change."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class AccessMiddleware:
    """An ASGI application. `handler` may raise `Refusal` before it starts its response."""

    def __init__(
        self, handler: Callable[[HttpRequest], Awaitable[None]], token: str | None
    ) -> None:
        self._handler = handler
        self._token = token
        self._buffered_bytes = 0

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._handle_http(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            for _ in ("startup", "shutdown"):
                await send({"type": (await receive())["type"] + ".complete"})

    async def _handle_http(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        headers = {key.decode(): value.decode("latin-1") for key, value in scope["headers"]}
        chunks: list[bytes] = []
        try:
            try:
                self._check_access(headers)
                is_complete = await self._read_body(receive, chunks)
            except Refusal as error:
                return await _reject_request(error, receive, send)
            if is_complete:
                chunks[:] = [b"".join(chunks)]
                await self._handler(HttpRequest(scope, headers, chunks[0], receive, send))
        except Refusal as error:
            await send_json(send, *_build_error_response(error))
        finally:
            self._buffered_bytes -= sum(map(len, chunks))

    def _check_access(self, headers: dict[str, str]) -> None:
        # This server has no web page, so every request from a page is cross-origin.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise Refusal(RefusalCode.ORS_ORIGIN_REFUSED, "Web pages may not use this server.")
        if self._token:
            scheme, _, provided_token = headers.get("authorization", "").partition(" ")
            is_valid_token = hmac.compare_digest(
                provided_token.strip().encode(), self._token.encode()
            )
            if scheme.lower() != "bearer" or not is_valid_token:
                raise Refusal(
                    RefusalCode.ORS_UNAUTHORIZED, "Send the header Authorization: Bearer TOKEN."
                )
        # Prevent DNS rebinding: such a request still has the page's host name in `Host`.
        elif not is_loopback(re.sub(r":\d+$", "", headers.get("host", "")).strip("[]")):
            raise Refusal(
                RefusalCode.ORS_HOST_REFUSED, "With no token, the Host must be a loopback address."
            )
        if float(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise _make_body_size_error()

    async def _read_body(self, receive: Receive, chunks: list[bytes]) -> bool:
        """Append the body to `chunks`. Return False if the client disconnects before its end."""
        body_size = 0
        with trio.move_on_after(BODY_TIMEOUT_SECONDS):
            while (message := await receive())["type"] == "http.request":
                chunks.append(chunk := message.get("body", b""))
                body_size += len(chunk)
                self._buffered_bytes += len(chunk)
                if body_size > MAX_BODY_BYTES:
                    raise _make_body_size_error()
                if chunk and self._buffered_bytes > MAX_BUFFERED_BYTES:
                    raise Refusal(
                        RefusalCode.ORS_SERVER_BUSY,
                        f"Pending requests exceed {MAX_BUFFERED_BYTES >> 20} MiB. Retry later.",
                    )
                if not message.get("more_body"):
                    return True
            return False
        raise Refusal(
            RefusalCode.ORS_BODY_TIMEOUT,
            f"The body did not arrive within {BODY_TIMEOUT_SECONDS} s.",
        )


def _make_body_size_error() -> Refusal:
    return Refusal(
        RefusalCode.ORS_BODY_TOO_LARGE, f"The body exceeds the limit of {MAX_BODY_BYTES >> 20} MiB."
    )


def _build_error_response(error: Refusal) -> tuple[object, int]:
    status = _HTTP_STATUSES.get(error.code, 400)
    return {"error": {"code": error.code, "message": error.message, "detail": error.detail}}, status


async def _reject_request(error: Refusal, receive: Receive, send: Send) -> None:
    """Send `error` immediately, and drain the body so that the client gets no TCP reset."""
    body_finished = trio.Event()

    async def discard_body() -> None:
        while True:
            if not (await receive()).get("more_body"):
                body_finished.set()

    async def send_with_linger(message: AsgiMessage) -> None:
        if message["type"] == "http.response.body" and not message["more_body"]:
            with trio.move_on_after(_LINGER_SECONDS):
                await body_finished.wait()
        await send(message)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(discard_body)
        await send_json(send_with_linger, *_build_error_response(error))
        nursery.cancel_scope.cancel()


async def send_json(send: Send, document: object, status: int = 200) -> None:
    body = encode_pretty_json(document, sort_keys=True)
    await _send_headers(send, status, "application/json", len(body))
    await send({"type": "http.response.body", "body": body, "more_body": True})
    await send({"type": "http.response.body", "more_body": False})


async def send_stream(send: Send, content_type: str, chunks: Iterator[bytes]) -> None:
    await _send_headers(send, 200, content_type, None)
    while (chunk := await trio.to_thread.run_sync(next, chunks, None)) is not None:
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body", "more_body": False})


async def _send_headers(
    send: Send, status: int, content_type: str, content_length: int | None
) -> None:
    headers = [(b"content-type", content_type.encode()), (b"x-content-type-options", b"nosniff")]
    if content_length is not None:
        headers.append((b"content-length", b"%d" % content_length))
    if status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    await send({"type": "http.response.start", "status": status, "headers": headers})
