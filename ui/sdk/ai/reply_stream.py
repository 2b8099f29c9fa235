"""Stream one model reply to a caller that uses trio, asyncio or no event loop."""

import queue
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import aclosing, asynccontextmanager
from typing import Self

from travis.actors.core.model_actor import CompletionRequest, ModelClient, RetrySettings
from travis.actors.providers.response_builder import ResponseBuilder
from travis.actors.providers.types import ModelContext, Route
from travis.actors.types.events import Event
from travis.actors.types.messages import AssistantMessage
from travis.ui.sdk.loop_thread import LoopThread, run_in_thread

StreamItem = Event | AssistantMessage | None  # None marks the end of the stream


class ReplyStream:
    """A context manager that sends one request on a `LoopThread`. Exiting cancels the request."""

    def __init__(self, route: Route, context: ModelContext, retry: RetrySettings) -> None:
        self._queue = queue.SimpleQueue[StreamItem | BaseException]()
        self._request = CompletionRequest(
            route, context, ResponseBuilder(route.model, self._queue.put)
        )
        self._retry = retry

    def __enter__(self) -> Self:
        self._thread = LoopThread(self._open_client)
        future, _ = self._thread.submit(lambda client: client.complete(self._request))
        future.add_done_callback(self._enqueue_result)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._thread.stop()

    def receive_blocking(self) -> StreamItem:
        if isinstance(item := self._queue.get(), BaseException):
            raise item
        return item

    async def receive(self) -> StreamItem:
        if self._queue.empty():
            return await run_in_thread(self.receive_blocking)
        return self.receive_blocking()

    @asynccontextmanager
    async def _open_client(self) -> AsyncIterator[ModelClient]:
        client = ModelClient(self._retry, self._queue.put)
        async with aclosing(client.transport):
            yield client

    def _enqueue_result(self, future: Future[AssistantMessage]) -> None:
        self._queue.put(future.exception() or future.result())
        self._queue.put(None)
