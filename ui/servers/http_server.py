"""Validate the listen address, and serve ORS and MCP from one HTTP server."""

import re
import socket
from collections.abc import Awaitable, Callable, Collection
from contextlib import AsyncExitStack
from typing import Any, NamedTuple

import hypercorn.trio
import trio
lazy from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.scoring.task_service import TaskService
from travis.ui.servers import eval_ors
from travis.ui.servers.http_middleware import (
    MAX_BODY_BYTES,
    AccessMiddleware,
    AsgiMessage,
    HttpRequest,
    is_loopback,
)
lazy from travis.ui.servers.eval_mcp import create_eval_server

TOKEN_VARIABLE = "TRVS_SERVE_TOKEN"
PROTOCOL_PATHS = {"ors": eval_ors.BASE_PATH, "mcp": "/mcp"}


class ListenAddress(NamedTuple):
    host: str
    port: int
    token: str | None


def validate_listen_address(
    host: str, port: int, token: str | None, allow_remote: bool
) -> ListenAddress:
    """Return the address, without any I/O. A remote `host` needs `token` and `allow_remote`."""
    if token is not None and not re.fullmatch(r"[!-~]{16,}", token):
        message = f"{TOKEN_VARIABLE} must be at least 16 visible ASCII characters, with no space."
        raise Refusal(RefusalCode.ORS_TOKEN_WEAK, message)
    host = "127.0.0.1" if host.lower() == "localhost" else host.strip("[]")
    if not (is_loopback(host) or (token and allow_remote)):
        message = (
            f"Other machines could reach {host or 'every address'}, and clients send code that is"
            f" run here. Pass --allow-remote, and set a token in {TOKEN_VARIABLE}."
        )
        raise Refusal(RefusalCode.ORS_REMOTE_BIND_REFUSED, message)
    return ListenAddress(host, port, token)


async def serve_http(
    service: TaskService,
    address: ListenAddress,
    protocols: Collection[str],
    *,
    task_status: trio.TaskStatus[str] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve `protocols` until cancelled. Pass the URL to `task_status` once listening."""
    async with AsyncExitStack() as stack:
        mcp_handler = await _create_mcp_handler(service, stack) if "mcp" in protocols else None

        async def route_request(request: HttpRequest) -> None:
            if mcp_handler and request.scope["path"].removesuffix("/") == PROTOCOL_PATHS["mcp"]:
                await mcp_handler(request)
            elif "ors" in protocols:
                await eval_ors.handle_request(service, request)
            else:
                raise eval_ors.make_not_found_error()

        config = hypercorn.Config()
        config.bind = [f"fd://{_bind_socket(address).detach()}"]
        config.loglevel, config.backlog, config.graceful_timeout = "ERROR", 1024, 0
        app: Any = AccessMiddleware(route_request, address.token)
        async with trio.open_nursery() as nursery:
            urls: Any = await nursery.start(hypercorn.trio.serve, app, config)
            task_status.started(urls[0])


def _bind_socket(address: ListenAddress) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address[:2], family=family)
    except (OSError, TypeError) as error:
        message = (
            f"Cannot listen on {address.host} port {address.port}: {error}. "
            "Pass another --port; 0 selects a free one."
        )
        raise Refusal(RefusalCode.ORS_BIND_FAILED, message) from None


async def _create_mcp_handler(
    service: TaskService, stack: AsyncExitStack
) -> Callable[[HttpRequest], Awaitable[None]]:
    # Stateless, so that the only sessions are those of `service`, which limits their number.
    manager = StreamableHTTPSessionManager(
        create_eval_server(service),
        json_response=True,
        stateless=True,
        max_request_body_size=MAX_BODY_BYTES,
    )
    await stack.enter_async_context(manager.run())

    async def handle_request(request: HttpRequest) -> None:
        pending_messages = [{"type": "http.request", "body": request.body}]

        async def receive() -> AsgiMessage:
            return pending_messages.pop() if pending_messages else await request.receive()

        await manager.handle_request(request.scope, receive, request.send)

    return handle_request
