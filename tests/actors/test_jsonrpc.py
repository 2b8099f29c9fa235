import json
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from travis.actors.jsonrpc import (
    JsonLinesFraming,
    JsonRpcConnection,
    JsonRpcError,
    MethodNotFoundError,
)
from travis.actors.lsp.framing import ContentLengthFraming
from travis.callbacks import ignore

for_each_framing = pytest.mark.parametrize("framing_type", [JsonLinesFraming, ContentLengthFraming])


class Peer:
    """The other end of a `JsonRpcConnection`, which serves only the method `echo`."""

    def __init__(self, framing_type, nursery):
        self._stream = trio.testing.MemorySendStream()
        self._framing = framing_type()
        self.connection = JsonRpcConnection(
            self._stream,
            framing_type(),
            nursery,
            on_notification=ignore,
            on_request=self._handle_request,
            cancel_method="cancel",
        )

    async def _handle_request(self, method, params):
        if method != "echo":
            raise MethodNotFoundError
        return params

    def send_message(self, **fields):
        self.connection.receive_data(self._framing.encode_frame(json.dumps(fields).encode()))

    async def read_messages(self):
        await trio.testing.wait_all_tasks_blocked()
        return list(self._framing.decode_messages(self._stream.get_data_nowait()))


@asynccontextmanager
async def open_peer(framing_type=JsonLinesFraming):
    async with trio.open_nursery() as nursery:
        yield Peer(framing_type, nursery)
        nursery.cancel_scope.cancel()


@for_each_framing
async def test_responses_are_matched_by_id(framing_type):
    async with open_peer(framing_type) as peer:
        futures = [peer.connection.send_request(method, {}) for method in ("a", "b")]
        first, second = await peer.read_messages()
        peer.send_message(id=second["id"], error={"code": 7, "message": "No", "data": [1]})
        peer.send_message(id=99, result="unknown id")
        peer.send_message(id=first["id"], result="a")
        assert await futures[0].wait() == "a"
        with pytest.raises(JsonRpcError, match=r"No \[1\]") as error_info:
            await futures[1].wait()
        assert error_info.value.rpc_code == 7


@for_each_framing
async def test_peer_request_gets_result_or_method_not_found(framing_type):
    async with open_peer(framing_type) as peer:
        peer.send_message(id="x", method="echo", params=[1])
        peer.send_message(id="y", method="other")
        responses = {message["id"]: message for message in await peer.read_messages()}
    assert responses["x"]["result"] == [1]
    assert responses["y"]["error"]["code"] == -32601


async def test_cancelled_call_sends_cancel_notification():
    async with open_peer() as peer:
        with trio.move_on_after(0):
            await peer.connection.call("slow", {})
        request, notification = await peer.read_messages()
    assert notification == {"jsonrpc": "2.0", "method": "cancel", "params": {"id": request["id"]}}


async def test_close_fails_pending_and_later_requests():
    async with open_peer() as peer:
        pending_future = peer.connection.send_request("a", {})
        peer.connection.close("exited")
        for future in (pending_future, peer.connection.send_request("b", {})):
            with pytest.raises(JsonRpcError, match="exited"):
                await future.wait()


@given(st.lists(st.dictionaries(st.text(max_size=3), st.text(max_size=5))), st.integers(1, 40))
def test_json_lines_framing_skips_log_lines_at_any_chunk_size(messages, chunk_size):
    framing = JsonLinesFraming()
    frames = (framing.encode_frame(json.dumps(message).encode()) for message in messages)
    stream = b"log line\n".join([b"", *frames])
    chunks = (stream[offset : offset + chunk_size] for offset in range(0, len(stream), chunk_size))
    assert [message for chunk in chunks for message in framing.decode_messages(chunk)] == messages
