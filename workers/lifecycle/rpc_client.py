"""Call a worker on its private socket. A request and its response are one JSON line each."""

from typing import Any
lazy import socket

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.json_lines import JsonLineReader, encode_json_line
from travis.mailbox.records import JsonObject
from travis.mailbox.store import Store
from travis.workers.paths import get_worker_socket_path

MAX_REQUEST_BYTES = 2 * 2**20
RPC_TIMEOUT_SECONDS = 120


class ShowTree(msgspec.Struct, frozen=True, tag=True):
    """A request for a snapshot of the worker's supervisor tree."""


class Request(msgspec.Struct, frozen=True, tag=True):
    """A protocol command. A worker's shell cannot reach the store, so the worker runs it."""

    command: str
    arguments: list[str]
    body: JsonObject
    capability: str


class RpcResponse(msgspec.Struct, frozen=True):
    result: Any = None
    error: tuple[str, str] | None = None  # (code, message)


def call_worker(
    store: Store,
    worker_id: str,
    request: ShowTree | Request,
    timeout_seconds: float = RPC_TIMEOUT_SECONDS,
) -> Any:
    return call_socket(str(get_worker_socket_path(store, worker_id)), request, timeout_seconds)


def call_socket(
    address: str, request: ShowTree | Request, timeout_seconds: float = RPC_TIMEOUT_SECONDS
) -> Any:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout_seconds)
            connection.connect(address)
            connection.sendall(encode_json_line(request))
            response = JsonLineReader(connection.recv).read(RpcResponse)
    except (OSError, EOFError, ValueError) as error:
        raise TravisError(
            ErrorCode.RELAY_UNAVAILABLE, f"The worker does not answer on {address}: {error}."
        ) from None
    if response.error:
        raise TravisError(*response.error)
    return response.result
