"""Forward a stream of events, optionally transformed."""

from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from contextlib import aclosing
from typing import Any

from travis.actors.providers.async_adapters import call_maybe_async, iterate_maybe_async


async def stream_proxy(
    source: Iterable[Any] | AsyncIterable[Any],
    *,
    transform: Callable[[Any], Any] | None = None,
    on_event: Callable[[Any], object] | None = None,
) -> AsyncGenerator[Any]:
    """Yield the events of `source` in order. Closing the generator closes `source`.

    `transform` returns a replacement for an event, or None to keep it. `on_event` is called with
    each event before it is yielded.
    """
    async with aclosing(iterate_maybe_async(source)) as events:
        async for event in events:
            transformed_event = await call_maybe_async(transform, event) if transform else None
            output_event = event if transformed_event is None else transformed_event
            if on_event:
                await call_maybe_async(on_event, output_event)
            yield output_event
