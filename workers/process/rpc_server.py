"""Serve requests on a worker's private socket."""

import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import trio

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.json_lines import AsyncJsonLineReader, LineTooLongError, encode_json_line
from travis.supervisor.tree import ChildContext, SupervisorNode
from travis.workers.lifecycle.rpc_client import (
    MAX_REQUEST_BYTES,
    RPC_TIMEOUT_SECONDS,
    Request,
    RpcResponse,
    ShowTree,
)
from travis.workers.paths import get_worker_socket_path
from travis.workers.protocol.router import route_request
from travis.workers.runners.context import WorkerContext

_SOCKET_POLL_SECONDS = 0.5


class RpcServer:
    """Listens again, and calls `on_socket_removed`, whenever its socket file is removed."""

    def __init__(
        self,
        context: WorkerContext,
        get_supervisor_tree: Callable[[], list[SupervisorNode]],
        on_socket_removed: Callable[[], object],
    ) -> None:
        self._context = context
        self._get_supervisor_tree = get_supervisor_tree
        self._on_socket_removed = on_socket_removed

    async def run(self, child_context: ChildContext) -> None:
        async with trio.open_nursery() as connection_nursery:
            address, listener = self._listen()
            child_context.mark_ready()
            while True:
                async with listener, trio.open_nursery() as nursery:
                    serve = partial(trio.serve_listeners, handler_nursery=connection_nursery)
                    nursery.start_soon(serve, self.handle_connection, [listener])
                    while address.exists():
                        await trio.sleep(_SOCKET_POLL_SECONDS)
                    nursery.cancel_scope.cancel()
                address, listener = self._listen()
                self._on_socket_removed()

    def _listen(self) -> tuple[Path, trio.SocketListener]:
        address = get_worker_socket_path(self._context.store, self._context.worker.id)
        address.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as unix_socket:
            unix_socket.bind(str(address))
            unix_socket.listen()
            return address, trio.SocketListener(trio.socket.from_stdlib_socket(unix_socket.dup()))

    async def handle_connection(self, stream: trio.abc.Stream) -> None:
        """Answer the one request on `stream`."""
        with trio.move_on_after(RPC_TIMEOUT_SECONDS), suppress(trio.BrokenResourceError):
            try:
                response = RpcResponse(await self._handle_request(await _read_request(stream)))
            except TravisError as error:
                response = RpcResponse(error=(error.code, error.message))
            await stream.send_all(encode_json_line(response))

    async def _handle_request(self, request: ShowTree | Request) -> object:
        if isinstance(request, ShowTree):
            return self._get_supervisor_tree()
        return await trio.to_thread.run_sync(
            route_request, self._context.store, request, self._context
        )


async def _read_request(stream: trio.abc.ReceiveStream) -> ShowTree | Request:
    reader = AsyncJsonLineReader(stream.receive_some, MAX_REQUEST_BYTES)
    try:
        return await reader.read(ShowTree | Request)
    except LineTooLongError as error:
        raise TravisError(ErrorCode.RELAY_FRAME_ERROR, f"Invalid request: {error}.") from None
    except (ValueError, EOFError) as error:
        raise TravisError(ErrorCode.INVALID_RELAY_REQUEST, f"Invalid request: {error}.") from None
