"""Connect the MCP SDK's client over a supervised process's pipes, or over Streamable HTTP."""

import logging
import math
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
import trio
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from travis import __version__
from travis.actors.jsonrpc import parse_message
from travis.actors.mcp.config import McpServerConfig
from travis.actors.tools.base import ToolError
from travis.errors import unwrap_exception_group
from travis.json_lines import LineBuffer

MAX_MESSAGE_BYTES = 32 * 2**20

# Without a handler, Python prints the SDK's tracebacks over the screen.
for _name in ("mcp", "client"):
    logging.getLogger(_name).addHandler(logging.NullHandler())


@asynccontextmanager
async def connect_client(
    server: McpServerConfig, pipes: trio.abc.Stream | None
) -> AsyncIterator[Client]:
    timeout_seconds, status_codes = server.request_timeout_ms / 1000, list[int]()
    with trio.move_on_after(timeout_seconds) as handshake_scope:
        async with AsyncExitStack() as stack:
            client = None
            # Try `initialize` first: older servers may exit on the SDK's `server/discover`.
            if pipes:
                with suppress(MCPError):
                    client = await stack.enter_async_context(
                        _open_client(_open_stdio_transport(pipes), "legacy")
                    )
            transport = (
                _open_stdio_transport(pipes)
                if pipes
                else _open_http_transport(server, status_codes)
            )
            try:
                client = client or await stack.enter_async_context(_open_client(transport, "auto"))
            except MCPError:
                if status_codes and status_codes[-1] >= 300:
                    raise ToolError(f"The server returned HTTP {status_codes[-1]}.") from None
                raise
            handshake_scope.deadline = math.inf
            yield client
    if handshake_scope.cancelled_caught:
        raise ToolError(f"The handshake timed out after {timeout_seconds:g} s.")


@asynccontextmanager
async def _open_client(transport: Any, mode: str) -> AsyncIterator[Client]:
    client_info = types.Implementation(name="travis", version=__version__)
    # A call whose result fails validation has still run, and an error would prompt a retry.
    client = Client(
        transport, mode=mode, client_info=client_info, validate_tool_results=False, cache=None
    )
    try:
        async with client:
            yield client
    except ExceptionGroup as group:
        raise unwrap_exception_group(group) from None


@asynccontextmanager
async def _open_http_transport(
    server: McpServerConfig, status_codes: list[int]
) -> AsyncIterator[Any]:
    async def record_status(response: httpx2.Response) -> None:
        status_codes[:] = [response.status_code]

    async with (
        httpx2.AsyncClient(
            headers=server.headers, timeout=None, event_hooks={"response": [record_status]}
        ) as http_client,
        streamable_http_client(
            server.url, http_client=http_client, max_sse_event_size=MAX_MESSAGE_BYTES
        ) as streams,
    ):
        yield streams


@asynccontextmanager
async def _open_stdio_transport(pipes: trio.abc.Stream) -> AsyncIterator[Any]:
    """Yield the SDK's (read, write) streams. `spawn_stdio_server` reports a broken pipe's cause."""
    incoming_sender, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, outgoing_receiver = anyio.create_memory_object_stream[SessionMessage]()

    async def read_messages() -> None:
        line_buffer = LineBuffer(MAX_MESSAGE_BYTES)
        async for chunk in pipes:
            for line in line_buffer.feed(chunk):
                if line.is_truncated:
                    raise ToolError("The server sent a message that exceeds the limit of 32 MiB.")
                # Skip invalid lines, because some servers log to stdout.
                with suppress(ValueError, RecursionError, anyio.BrokenResourceError):
                    raw_message = parse_message(line.data)
                    message = types.jsonrpc_message_adapter.validate_python(raw_message)
                    await incoming_sender.send(SessionMessage(message))

    async def write_messages() -> None:
        async for session_message in outgoing_receiver:
            line = session_message.message.model_dump_json(by_alias=True, exclude_unset=True)
            with suppress(trio.BrokenResourceError):
                await pipes.send_all(line.encode() + b"\n")

    with incoming_sender, incoming, outgoing, outgoing_receiver:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(read_messages)
            nursery.start_soon(write_messages)
            yield incoming, outgoing
            nursery.cancel_scope.cancel()
