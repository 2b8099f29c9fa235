"""Messages between the batch's process and a pool process."""

import pytest
import trio
import trio.testing

from travis.workers.batches.executors import process_pool
from travis.workers.batches.executors.process_pool import PoolJob, PoolProcess


async def test_messages_in_one_chunk_are_received_separately():
    send_stream, receive_stream = trio.testing.memory_stream_one_way_pair()
    connection = PoolProcess(receive_stream, send_stream)
    jobs = [PoolJob("a", "task-1"), PoolJob("b", "task-2")]
    for job in jobs:
        await connection.send(job)
    assert [await connection.receive(PoolJob) for _ in jobs] == jobs


@pytest.mark.parametrize("data", [b"", b'{"candidate": "a", "task', b" " * 101])
async def test_missing_partial_or_oversized_message_breaks_connection(data, monkeypatch):
    monkeypatch.setattr(process_pool, "MAX_MESSAGE_BYTES", 100)
    send_stream, receive_stream = trio.testing.memory_stream_one_way_pair()
    await send_stream.send_all(data)
    await send_stream.aclose()
    with pytest.raises(trio.BrokenResourceError):
        await PoolProcess(receive_stream, send_stream).receive(PoolJob)
