import threading
from contextlib import contextmanager

import pytest
import trio

from travis.mailbox.async_store import AsyncStore, enter_in_thread
from travis.mailbox.records import Run
from travis.mailbox.store import Store


async def test_loop_runs_while_a_write_waits_for_the_lock(tmp_path):
    store, run = AsyncStore(Store(tmp_path)), Run(id="r", objective="x")
    async with trio.open_nursery() as nursery:
        with Store(tmp_path).write_transaction():
            nursery.start_soon(store.run, Store.add, run)
            await trio.sleep(0.1)
            assert len(nursery.child_tasks) == 1
    assert await store.get(Run, "r") == await store.find_last(Run, objective="x") == run
    assert await store.find(Run, objective="y") == []


async def test_context_manager_exits_in_a_thread_when_its_task_is_cancelled():
    threads = []

    @contextmanager
    def record_threads():
        threads.append(threading.current_thread())
        try:
            yield "value"
        finally:
            threads.append(threading.current_thread())

    with trio.CancelScope() as scope:
        async with enter_in_thread(record_threads()) as value:
            scope.cancel()
            await trio.sleep_forever()
    assert (value, scope.cancelled_caught, len(threads)) == ("value", True, 2)
    assert threading.current_thread() not in threads


async def test_context_manager_can_replace_the_exception_of_its_block():
    @contextmanager
    def translate_key_error():
        try:
            yield
        except KeyError:
            raise ValueError from None

    with pytest.raises(ValueError):
        async with enter_in_thread(translate_key_error()):
            raise KeyError
