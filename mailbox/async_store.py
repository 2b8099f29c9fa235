"""The store for async code. Every call runs in a thread, so none blocks the trio loop."""

import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from functools import partial
from typing import Any, Concatenate

import trio

from travis.mailbox.records import Record
from travis.mailbox.store import Store


@asynccontextmanager
async def enter_in_thread[T](context_manager: AbstractContextManager[T]) -> AsyncIterator[T]:
    """Enter and exit a blocking `context_manager`, such as a database connection, in a thread."""
    stack = ExitStack()
    value = await trio.to_thread.run_sync(stack.enter_context, context_manager)
    try:
        yield value
    except BaseException:
        with trio.CancelScope(shield=True):
            is_suppressed = await trio.to_thread.run_sync(stack.__exit__, *sys.exc_info())
        if not is_suppressed:
            raise
    else:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(stack.close)


class AsyncStore:
    """A call that has started always completes, even if its task is cancelled meanwhile."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def run[**P, T](
        self, function: Callable[Concatenate[Store, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Return `function(store, *args, **kwargs)`. A transaction must end within `function`."""
        return await trio.to_thread.run_sync(partial(function, self._store, *args, **kwargs))

    async def get[T: Record](self, record_type: type[T], id: str) -> T:
        return await trio.to_thread.run_sync(self._store.get, record_type, id)

    async def find[T: Record](self, record_type: type[T], /, **filters: Any) -> list[T]:
        return await trio.to_thread.run_sync(partial(self._store.find, record_type, **filters))

    async def find_last[T: Record](self, record_type: type[T], /, **filters: Any) -> T | None:
        return await trio.to_thread.run_sync(partial(self._store.find_last, record_type, **filters))
