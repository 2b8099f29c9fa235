"""Wake the store's readers with a Unix datagram when records change.

A notification carries no data. Readers also poll, so a missed one only delays them.
"""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
lazy import select
lazy import socket

lazy import trio

ALL_TOPICS = "all"


def _get_socket_prefix(topic: str) -> str:
    # Running processes of every release must agree on this name.
    return f"bell-{topic[-10:]}"


def _create_datagram_socket() -> socket.socket:
    datagram_socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    datagram_socket.setblocking(False)
    return datagram_socket


def notify_subscribers(socket_directory: Path, topics: Collection[str]) -> None:
    prefixes = {_get_socket_prefix(topic) for topic in (*topics, ALL_TOPICS)}
    with suppress(OSError), _create_datagram_socket() as sender:
        for name in os.listdir(socket_directory):
            if name.partition(".")[0] in prefixes:
                try:
                    sender.sendto(b"!", str(socket_directory / name))
                except ConnectionRefusedError:  # the subscriber was killed
                    (socket_directory / name).unlink(missing_ok=True)
                except OSError:  # its buffer is full, or it was just closed
                    continue


class ChangeSubscription:
    """Subscribe before reading the store, so that no change between read and wait is missed."""

    def __init__(self, ensure_directory: Callable[[], Path], topic: str = ALL_TOPICS) -> None:
        self._ensure_directory = ensure_directory
        self._topic = topic
        self._socket, self._path = self._open_socket()

    def __enter__(self) -> ChangeSubscription:
        return self

    def __exit__(self, *error: object) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
        self._socket.close()

    def wait(self, timeout_seconds: float) -> bool:
        """Return whether a notification arrived within `timeout_seconds`."""
        readable_sockets, _, _ = select.select([self._socket], [], [], max(0, timeout_seconds))
        self._reset_socket()
        return bool(readable_sockets)

    async def wait_async(self, timeout_seconds: float) -> None:
        with trio.move_on_after(timeout_seconds):
            await trio.lowlevel.wait_readable(self._socket)
        self._reset_socket()

    def _open_socket(self) -> tuple[socket.socket, Path | None]:
        """Return a socket and its path. The path is None if binding fails, as on a full disk."""
        datagram_socket = _create_datagram_socket()
        name = f"{_get_socket_prefix(self._topic)}.{os.urandom(6).hex()}"
        try:
            path = self._ensure_directory() / name
            datagram_socket.bind(str(path))
        except OSError:
            return datagram_socket, None
        return datagram_socket, path

    def _reset_socket(self) -> None:
        """Discard pending notifications, and bind again if the socket file was removed."""
        with suppress(BlockingIOError):
            while True:
                self._socket.recv(1)
        if not (self._path and self._path.exists()):
            replacement = self._open_socket()
            self._socket.close()
            self._socket, self._path = replacement
