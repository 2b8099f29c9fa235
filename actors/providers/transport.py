"""Send a streamed request to a model over HTTP."""

import importlib
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import aclosing, suppress
from functools import lru_cache
from typing import Any
lazy from base64 import b64encode

import httpx
import msgspec
import trio
from msgspec.structs import replace

from travis.actors.providers.apis.server_sent_events import ServerSentEventDecoder
from travis.actors.providers.auth.request_headers import refresh_route_token, resolve_auth_headers
from travis.actors.providers.catalog.capabilities import clamp_thinking_level, get_supported_params
from travis.actors.providers.catalog.registry import API_MODULES, registered_providers
from travis.actors.providers.connection_options import COMMON_HEADERS, create_connection_pool
from travis.actors.providers.encoding_cache import PrefixEncodingCache
from travis.actors.providers.errors import (
    UnauthorizedError,
    extract_error_message,
    make_http_error,
    make_outage_error,
    make_stream_error,
)
from travis.actors.providers.message_conversion import compute_cache_key, omit_none, try_decode_json
from travis.actors.providers.response_builder import ResponseBuilder
from travis.actors.providers.types import (
    BEDROCK,
    ModelContext,
    ProviderError,
    ProviderUnreachableError,
    RequestHooks,
    Route,
)
lazy from travis.actors.providers.apis.aws_event_stream import EventStreamDecoder
lazy from travis.actors.providers.auth.cloud import sign_aws_request
lazy from travis.actors.providers.catalog.offered_models import (
    describe_offered_models,
    is_model_refusal,
)
lazy from travis.actors.providers.context_overflow import check_silent_overflow, is_oversized_prompt
lazy from travis.actors.providers.custom_stream import stream_custom_provider

MAX_RESPONSE_BYTES = 64 * 2**20
_CONNECT_TIMEOUT_SECONDS = 5
_DEFAULT_HEADERS = COMMON_HEADERS | {
    "content-type": "application/json",
    "accept": "text/event-stream",
}


class Transport:
    """Sends requests, and reuses connections between them."""

    def __init__(self) -> None:
        # An `AsyncClient` would process cookies and redirects in every round. No API needs them.
        self._connection_pools: dict[tuple[str, bytes], httpx.AsyncHTTPTransport] = {}
        self._connected_hosts: set[bytes] = set()
        self._encoding_cache = PrefixEncodingCache()

    async def aclose(self) -> None:
        for connection_pool in self._connection_pools.values():
            await connection_pool.aclose()

    async def stream(
        self, route: Route, context: ModelContext, builder: ResponseBuilder, hooks: RequestHooks
    ) -> None:
        """Fill `builder` with a complete reply, or raise `ProviderError`."""
        model = route.model
        thinking = clamp_thinking_level(model, route.thinking)
        route = replace(route, thinking=thinking, params=get_supported_params(route))
        context = self._encoding_cache.adapt_context(context, model)
        if route.uses_oauth_token:
            route = await refresh_route_token(route)
        if (provider := registered_providers.get(model.provider)) and provider.stream_simple:
            return await stream_custom_provider(provider.stream_simple, route, context, builder)
        try:
            await self._send(route, context, builder, hooks)
        except UnauthorizedError:
            if not route.uses_oauth_token:
                raise
            await self._send(await refresh_route_token(route, route.key), context, builder, hooks)

    async def _send(
        self, route: Route, context: ModelContext, builder: ResponseBuilder, hooks: RequestHooks
    ) -> None:
        if route.model.api not in API_MODULES:
            raise ProviderError(f"Unknown api {route.model.api!r}.", retryable=False)
        api_module = importlib.import_module(
            f"travis.actors.providers.apis.{API_MODULES[route.model.api]}"
        )
        url, headers, body = await _prepare_request(api_module, route, context, hooks)
        idle_timeout, display_url = _get_idle_timeout(route), _format_display_url(url)
        timeout = httpx.Timeout(idle_timeout, connect=_CONNECT_TIMEOUT_SECONDS)
        request = httpx.Request(
            "POST", url, headers=headers, content=body, extensions={"timeout": timeout.as_dict()}
        )
        builder.pending_context = context
        try:
            response = await self._get_connection_pool(url).handle_async_request(request)
            response.stream = _SizeLimitedStream(response.stream)
            async with aclosing(response):
                self._connected_hosts.add(url.netloc)
                if hooks.response:
                    await hooks.response(response.status_code, dict(response.headers))
                if not response.is_success:
                    raise await self._diagnose_error(response, display_url, route, context)
                await _read_response(
                    response, display_url, api_module.create_event_handler(builder)
                )
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            message = f"Cannot reach {display_url}: {_describe_root_cause(error)}."
            raise self._make_connection_error(url, message) from None
        except httpx.TimeoutException:
            raise make_outage_error(f"The provider sent no data for {idle_timeout:g} s.") from None
        except (httpx.LocalProtocolError, httpx.UnsupportedProtocol) as error:
            raise ProviderError(
                f"Cannot send to {display_url}: {error}.", retryable=False
            ) from None
        except httpx.HTTPError as error:
            message = f"The connection failed: {_describe_root_cause(error)}."
            raise self._make_connection_error(url, message) from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise ProviderError(f"The reply is malformed: {error}.", retryable=True) from None
        if builder.stop_reason is None:
            raise ProviderError(
                "The connection closed before the reply was complete.", retryable=True
            )
        if builder.stop_reason == "length":
            check_silent_overflow(builder)

    def _make_connection_error(self, url: httpx.URL, message: str) -> ProviderError:
        """Return an outage if `url` has responded before. Otherwise it may be a wrong address."""
        if url.netloc in self._connected_hosts:
            return make_outage_error(message)
        return ProviderUnreachableError(message, retryable=True)

    async def _diagnose_error(
        self, response: httpx.Response, display_url: str, route: Route, context: ModelContext
    ) -> ProviderError:
        status, body = response.status_code, await _read_body_prefix(response)
        error = make_http_error(status, response.headers, body, display_url)
        if error.retryable or error.context_overflow:
            return error
        text = body.decode(errors="replace")
        if is_model_refusal(status, text):
            alternatives = await describe_offered_models(route)
            error.args = (f"{error}{alternatives}",)
        else:
            error.context_overflow = is_oversized_prompt(status, text, context, route.model)
        return error

    def _get_connection_pool(self, url: httpx.URL) -> httpx.AsyncHTTPTransport:
        origin = url.scheme, url.netloc
        if origin not in self._connection_pools:
            self._connection_pools[origin] = create_connection_pool(url)
        return self._connection_pools[origin]


async def _prepare_request(
    api_module: Any, route: Route, context: ModelContext, hooks: RequestHooks
) -> tuple[httpx.URL, dict[str, str], bytes]:
    route, auth_headers = await resolve_auth_headers(route, context)
    request = api_module.build_request(route, context)
    payload = omit_none(**request.body)
    if hooks.payload:
        # A deep copy, so that a hook that mutates it cannot change the history or the tools.
        payload = msgspec.json.decode(msgspec.json.encode(payload))
        payload = await hooks.payload(payload) or payload
    body = msgspec.json.encode(payload)
    model_headers = {name.lower(): value for name, value in (route.model.headers or {}).items()}
    if session_header := route.model.quirks.get("sessionHeader"):
        model_headers.setdefault(session_header.lower(), compute_cache_key(context))
    headers = request.headers | auth_headers | model_headers
    if hooks.headers:
        await hooks.headers(headers)
        headers = {name.lower(): str(value) for name, value in omit_none(**headers).items()}
    try:
        url = _parse_url(request.url)
    except httpx.InvalidURL as error:
        raise ProviderError(f"The base URL is not valid: {error}.", retryable=False) from None
    if url.userinfo:
        credentials = b64encode(f"{url.username}:{url.password}".encode()).decode()
        headers["authorization"] = f"Basic {credentials}"
    if route.model.api == BEDROCK and "authorization" not in headers:
        headers |= await trio.to_thread.run_sync(
            sign_aws_request, request.url, body, route.variables, abandon_on_cancel=True
        )
    return url, _DEFAULT_HEADERS | headers, body


_parse_url = lru_cache(8)(httpx.URL)


@lru_cache(8)
def _format_display_url(url: httpx.URL) -> str:
    return str(url.copy_with(userinfo=b"", query=None))


def _get_idle_timeout(route: Route) -> float | None:
    setting = route.request_settings.http_idle_timeout_ms
    return route.params.timeout_seconds or (0 if setting == "disabled" else setting / 1000) or None


def _describe_root_cause(error: BaseException) -> str:
    """Return the message of the operating system's error, which httpx wraps several times."""
    message = str(error)
    while cause := getattr(error, "exceptions", [error.__cause__ or error.__context__])[0]:
        error = cause
        if isinstance(error, ConnectionError) and error.errno:
            return os.strerror(error.errno)
        message = str(error) if isinstance(error, OSError) else message
    return message.rstrip(".") or "no response"


class _SizeLimitedStream(httpx.AsyncByteStream):
    """Enforces `MAX_RESPONSE_BYTES` on raw bytes, because an event's line may never end."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._chunks, self._byte_count = stream, aiter(stream), 0

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        chunk: bytes = await anext(self._chunks)
        self._byte_count += len(chunk)
        if self._byte_count > MAX_RESPONSE_BYTES:
            raise ProviderError("The reply exceeds the limit of 64 MiB.", retryable=False)
        return chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
        # These refer to the response. The reference cycle would retain each request's body.
        del self._stream, self._chunks


async def _read_response(
    response: httpx.Response, url: str, handle_event: Callable[[str], bool]
) -> None:
    # Codex sends no content type.
    content_type = response.headers.get("content-type", "text/event-stream")
    if "text/event-stream" in content_type:
        return await _read_events(response, ServerSentEventDecoder().feed, handle_event)
    if "amazon.eventstream" in content_type:
        return await _read_events(response, EventStreamDecoder().feed, handle_event)
    text = (await _read_body_prefix(response)).decode(errors="replace")
    if error := (try_decode_json(text, dict) or {}).get("error"):
        raise make_stream_error(error)
    excerpt = extract_error_message(text)[:200]
    error_message = f"{url} sent no event stream. Check the base URL. It sent: {excerpt}"
    raise ProviderError(error_message, retryable=False)


async def _read_body_prefix(response: httpx.Response) -> bytes:
    chunks: AsyncGenerator[bytes]
    with suppress(httpx.HTTPError):  # the status code is enough to report the error
        async with aclosing(response.aiter_bytes(16_384)) as chunks:  # type: ignore[type-var,assignment]
            return await anext(chunks, b"")
    return b""


async def _read_events(
    response: httpx.Response,
    decode_events: Callable[[bytes], Iterable[str]],
    handle_event: Callable[[str], bool],
) -> None:
    chunks: AsyncGenerator[bytes]
    async with aclosing(response.aiter_bytes()) as chunks:  # type: ignore[type-var,assignment]
        async for chunk in chunks:
            if any(map(handle_event, decode_events(chunk))):
                # Drain the response, so that the next request can reuse the connection.
                with trio.move_on_after(0.2), suppress(httpx.HTTPError):
                    async for _ in chunks:
                        pass
                return
