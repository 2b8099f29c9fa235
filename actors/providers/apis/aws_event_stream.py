"""Decode the AWS event stream format without botocore, which an API key does not require."""

import struct
from collections.abc import Iterator
from zlib import crc32

from travis.actors.providers.errors import make_stream_error
from travis.actors.providers.types import ProviderError

_PRELUDE = struct.Struct(">III")  # frame length, headers length, CRC of those two
_HEADER_VALUE_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}  # by header type


class EventStreamDecoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, chunk: bytes) -> Iterator[str]:
        """Yield the payload of each event that `chunk` completes."""
        self._buffer += chunk
        while len(self._buffer) >= _PRELUDE.size:
            frame_size, headers_size, checksum = _PRELUDE.unpack_from(self._buffer)
            payload_offset = _PRELUDE.size + headers_size
            _require_valid_frame(
                crc32(self._buffer[:8]) == checksum and payload_offset + 4 <= frame_size
            )
            if len(self._buffer) < frame_size:
                return
            frame = bytes(self._buffer[:frame_size])
            del self._buffer[:frame_size]
            _require_valid_frame(crc32(frame[:-4]) == int.from_bytes(frame[-4:]))
            headers = _parse_headers(frame[_PRELUDE.size : payload_offset])
            payload = frame[payload_offset:-4].decode(errors="replace")
            if error_type := headers.get(":exception-type") or headers.get(":error-code"):
                raise make_stream_error(headers.get(":error-message") or payload, error_type)
            yield payload


def _parse_headers(data: bytes) -> dict[str, str]:
    headers, offset = {}, 0
    while offset < len(data):
        name_end = offset + 1 + data[offset]
        _require_valid_frame(name_end < len(data))
        name, start = data[offset + 1 : name_end], name_end + 1
        if (size := _HEADER_VALUE_SIZES.get(data[name_end])) is None:
            size, start = int.from_bytes(data[start : start + 2]), start + 2
        offset = start + size
        headers[name.decode(errors="replace")] = data[start:offset].decode(errors="replace")
    return headers


def _require_valid_frame(is_valid: bool) -> None:
    if not is_valid:
        raise ProviderError("The reply is malformed: a frame is corrupt.", retryable=True)
