"""Call functions and iterate sources from extensions, whether they are sync or async."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from typing import Any


async def call_maybe_async(function: Callable[..., Any], *args: object) -> Any:
    result = function(*args)
    return await result if inspect.isawaitable(result) else result


async def iterate_maybe_async(source: Iterable[Any] | AsyncIterable[Any]) -> AsyncGenerator[Any]:
    """Yield the items of `source`, then close it if it has `aclose` or `close`."""
    try:
        if isinstance(source, AsyncIterable):
            async for item in source:
                yield item
        else:
            for item in source:
                yield item
    finally:
        if close := getattr(source, "aclose", None) or getattr(source, "close", None):
            await call_maybe_async(close)
