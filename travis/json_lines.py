"""Read and write newline-delimited JSON, with a limit on the length of a line."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeForm

import msgspec

from travis.json_depth import check_json_depth

DEFAULT_MAX_LINE_BYTES = 64 * 2**20
_CHUNK_BYTES = 2**16


class LineTooLongError(ValueError):
    def __init__(self, max_line_bytes: int) -> None:
        super().__init__(f"the line exceeds the limit of {max_line_bytes:,} bytes")


class Line(NamedTuple):
    data: bytes  # without the newline
    is_truncated: bool = False


def encode_json_line(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"


class LineBuffer:
    """Splits chunks into lines without doing I/O, and buffers at most `max_line_bytes`."""

    def __init__(self, max_line_bytes: int = DEFAULT_MAX_LINE_BYTES) -> None:
        self._max_line_bytes = max_line_bytes
        self._partial_line = bytearray()
        self._is_discarding = False

    def feed(self, chunk: bytes | bytearray) -> list[Line]:
        """Return the lines that `chunk` completes.

        A line that exceeds the limit is returned at once, truncated. Its remainder is discarded.
        """
        lines = []
        for index, segment in enumerate(bytes(chunk).split(b"\n")):
            if index > 0:
                if not self._is_discarding:
                    lines.append(self._take_line(is_truncated=False))
                self._is_discarding = False
            if not self._is_discarding:
                remaining_bytes = self._max_line_bytes - len(self._partial_line)
                self._partial_line += segment[:remaining_bytes]
                if len(segment) > remaining_bytes:
                    lines.append(self._take_line(is_truncated=True))
                    self._is_discarding = True
        return lines

    def finish(self) -> list[Line]:
        """Return the last line of a stream that ended without a newline."""
        self._is_discarding = False
        return [self._take_line(is_truncated=False)] if self._partial_line else []

    def _take_line(self, is_truncated: bool) -> Line:
        line = Line(bytes(self._partial_line), is_truncated)
        self._partial_line.clear()
        return line


class _JsonLineDecoder:
    def __init__(self, max_line_bytes: int) -> None:
        self._max_line_bytes = max_line_bytes
        self._buffer = LineBuffer(max_line_bytes)
        self._lines: deque[Line] = deque()

    def _add_chunk(self, chunk: bytes | bytearray) -> None:
        self._lines += self._buffer.feed(chunk) if chunk else self._buffer.finish()
        if not chunk and not self._lines:
            raise EOFError("the connection was closed")

    def _decode_next_line[T](self, value_type: TypeForm[T]) -> T:
        line = self._lines.popleft()
        if line.is_truncated:
            raise LineTooLongError(self._max_line_bytes)
        value: T = msgspec.json.decode(check_json_depth(line.data), type=value_type)
        return value


class JsonLineReader(_JsonLineDecoder):
    """Reads from a blocking `receive(max_bytes)`, such as `socket.recv`."""

    def __init__(
        self, receive: Callable[[int], bytes], max_line_bytes: int = DEFAULT_MAX_LINE_BYTES
    ) -> None:
        super().__init__(max_line_bytes)
        self._receive = receive

    def read[T](self, value_type: TypeForm[T]) -> T:
        """Return the next line as a `value_type`.

        Raise `EOFError` at the end of the stream. Raise `ValueError` for a line that is too long,
        too deeply nested or not a `value_type`; the next call then reads the following line.
        """
        while not self._lines:
            self._add_chunk(self._receive(_CHUNK_BYTES))
        return self._decode_next_line(value_type)


class AsyncJsonLineReader(_JsonLineDecoder):
    """Reads from an async `receive(max_bytes)`, such as a trio stream's `receive_some`."""

    def __init__(
        self,
        receive: Callable[[int], Awaitable[bytes | bytearray]],
        max_line_bytes: int = DEFAULT_MAX_LINE_BYTES,
    ) -> None:
        super().__init__(max_line_bytes)
        self._receive = receive

    async def read[T](self, value_type: TypeForm[T]) -> T:
        """Return the next line as a `value_type`. Raise the errors of `JsonLineReader.read`."""
        while not self._lines:
            self._add_chunk(await self._receive(_CHUNK_BYTES))
        return self._decode_next_line(value_type)
