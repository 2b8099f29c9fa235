"""Content-Length framing of Language Server Protocol messages."""

import re
from collections.abc import Iterator

from travis.actors.jsonrpc import JsonRpcError, parse_message
from travis.actors.tools.base import ToolError

MAX_FRAME_BYTES = 2 * 2**20
_MAX_HEADER_BYTES = 8192


class ContentLengthFraming:
    """Each message follows a header that states its length in bytes."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._body_length: int | None = None
        self._bytes_to_skip = 0

    def encode_frame(self, body: bytes) -> bytes:
        return b"Content-Length: %d\r\n\r\n%b" % (len(body), body)

    def decode_messages(self, chunk: bytes | bytearray) -> Iterator[object]:
        for body in self.extract_bodies(chunk):
            yield _parse_body(body)

    def extract_bodies(self, chunk: bytes | bytearray) -> Iterator[bytes | None]:
        """Yield each body that `chunk` completes, or None for one over `MAX_FRAME_BYTES`."""
        self._buffer += chunk
        while self._buffer or self._body_length == 0:
            if self._bytes_to_skip:
                self._bytes_to_skip -= len(self._consume(self._bytes_to_skip))
            elif self._body_length is None:
                if (length := self._parse_header()) is None:
                    return
                if length > MAX_FRAME_BYTES:
                    self._bytes_to_skip = length
                    yield None
                else:
                    self._body_length = length
            elif len(self._buffer) < self._body_length:
                return
            else:
                body, self._body_length = self._consume(self._body_length), None
                yield body

    def _parse_header(self) -> int | None:
        end = self._buffer.find(b"\r\n\r\n", 0, _MAX_HEADER_BYTES)
        if end < 0 and len(self._buffer) < _MAX_HEADER_BYTES:
            return None
        header = self._consume(max(end, 0) + 4)
        if end < 0 or not (match := re.search(rb"(?i)content-length: *(\d{1,12})", header)):
            raise ToolError(
                "The server's output has no Content-Length header. "
                "Check whether its `args` need --stdio."
            )
        return int(match[1])

    def _consume(self, size: int) -> bytes:
        consumed_bytes = bytes(self._buffer[:size])
        del self._buffer[:size]
        return consumed_bytes


def _parse_body(body: bytes | None) -> object:
    if body is None:
        return JsonRpcError("The response exceeds the limit of 2 MiB. Narrow the request.")
    try:
        return parse_message(body)
    except ValueError as error:
        return JsonRpcError(f"The response is malformed: {error}.")
