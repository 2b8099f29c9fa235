import io

import pytest
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from travis.json_lines import (
    AsyncJsonLineReader,
    JsonLineReader,
    Line,
    LineBuffer,
    LineTooLongError,
    encode_json_line,
)

_CHUNKS = st.lists(st.text("ab\n", max_size=12).map(str.encode), max_size=8)


@given(_CHUNKS, st.integers(1, 8))
def test_lines_do_not_depend_on_chunk_boundaries(chunks, max_line_bytes):
    buffer = LineBuffer(max_line_bytes)
    lines = [line for chunk in chunks for line in buffer.feed(chunk)] + buffer.finish()
    assert lines == [
        Line(data[:max_line_bytes], len(data) > max_line_bytes)
        for data in b"".join(chunks).splitlines()
    ]


@given(st.lists(st.text('a\né"') | st.lists(st.integers(0, 999))), st.integers(1, 64))
def test_reader_returns_each_encoded_value_then_raises_eof(values, chunk_bytes):
    stream = io.BytesIO(b"".join(map(encode_json_line, values)))
    reader = JsonLineReader(lambda _max_bytes: stream.read(chunk_bytes))
    assert [reader.read(str | list[int]) for _ in values] == values
    with pytest.raises(EOFError):
        reader.read(object)


@pytest.mark.parametrize(
    "line", [b"", b"{", b'"text"', b"\xff", b"[" * 200 + b"]" * 200, b"1" + b" " * 500]
)
def test_reader_continues_after_an_invalid_line(line):
    reader = JsonLineReader(io.BytesIO(line + b"\n7").read, max_line_bytes=500)
    with pytest.raises(ValueError):
        reader.read(int | list)
    assert reader.read(int) == 7


def test_endless_line_raises_at_the_limit():
    with pytest.raises(LineTooLongError, match="1,000 bytes"):
        JsonLineReader(lambda _max_bytes: b"x" * 300, max_line_bytes=1000).read(str)


async def test_async_reader_keeps_the_bytes_that_follow_a_line():
    sender, receiver = trio.testing.memory_stream_one_way_pair()
    reader = AsyncJsonLineReader(receiver.receive_some)
    await sender.send_all(b"1\n2")
    assert await reader.read(int) == 1
    await sender.send_all(b"3\n")
    await sender.aclose()
    assert await reader.read(int) == 23
    with pytest.raises(EOFError):
        await reader.read(int)
