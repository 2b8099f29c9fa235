"""Decode a text/event-stream. Every API names its events in their data, so only that is read."""

from codecs import BOM_UTF8

_FIRST_DATA_FIELD = BOM_UTF8 + b"data"  # a stream may start with a byte order mark


class ServerSentEventDecoder:
    def __init__(self) -> None:
        self._partial_line = bytearray()
        self._data_lines: list[bytes] = []
        self._ended_with_carriage_return = False

    def feed(self, chunk: bytes) -> list[str]:
        """Return the data of each event that `chunk` completes. `chunk` must not be empty."""
        is_split_line_ending = self._ended_with_carriage_return and chunk.startswith(b"\n")
        self._ended_with_carriage_return = chunk.endswith(b"\r")
        lines = chunk.splitlines()[is_split_line_ending:]
        remainder = b"" if chunk.endswith((b"\n", b"\r")) else lines.pop()
        if lines and self._partial_line:
            lines[0] = bytes(self._partial_line) + lines[0]
            self._partial_line.clear()
        self._partial_line += remainder
        events, data_lines = [], self._data_lines
        for line in lines:
            if line:
                name, _, value = line.partition(b":")
                if name in (b"data", _FIRST_DATA_FIELD):
                    data_lines.append(value.removeprefix(b" "))
            elif data_lines:
                if data := b"\n".join(data_lines):
                    events.append(data.decode(errors="replace"))
                data_lines.clear()
        return events
