"""Stream a reply from a registered provider's function instead of an HTTP API."""

from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from travis.actors.providers.async_adapters import call_maybe_async, iterate_maybe_async
from travis.actors.providers.message_conversion import encode_json
from travis.actors.providers.response_builder import ResponseBuilder
from travis.actors.providers.types import ModelContext, ProviderError, Route
from travis.actors.types.messages import AssistantMessage, Text, Thinking, ToolCall


async def stream_custom_provider(
    function: Callable[..., Any], route: Route, context: ModelContext, builder: ResponseBuilder
) -> None:
    """Fill `builder` from `function(model, context, route)`.

    The function returns or yields text deltas and complete blocks. It may end with an
    `AssistantMessage` that carries the usage and the stop reason.
    """
    item_count, builder.stop_reason = 0, "stop"
    try:
        source = await call_maybe_async(function, route.model, context, route)
        is_single_item = isinstance(source, str | AssistantMessage)
        async with aclosing(iterate_maybe_async([source] if is_single_item else source)) as items:
            async for item in items:
                if isinstance(item, AssistantMessage):
                    _apply_final_message(builder, item, include_content=not item_count)
                else:
                    _append_item(builder, item_count, item)
                item_count += 1
    except ProviderError:
        raise
    except Exception as error:
        error_message = f"The provider {route.model.provider} failed: {error!r}."
        raise ProviderError(error_message, retryable=False) from None


def _apply_final_message(
    builder: ResponseBuilder, message: AssistantMessage, include_content: bool
) -> None:
    if message.failed:
        raise ProviderError(message.error_message or "The provider failed.", retryable=False)
    for index, block in enumerate(message.content if include_content else ()):
        _append_item(builder, index, block)
    builder.usage, builder.stop_reason = message.usage, message.stop_reason
    builder.response_id = message.response_id


def _append_item(builder: ResponseBuilder, index: int, item: object) -> None:
    match item:
        case str():
            builder.append_delta("text", "text", item)
        case Text(text):
            builder.append_delta(index, "text", text)
        case Thinking(text, signature):
            builder.get_or_create_part(index, "thinking").signature = signature or ""
            builder.append_delta(index, "thinking", text)
        case ToolCall(id, name, arguments):
            part = builder.get_or_create_part(index, "toolcall")
            part.id, part.name = id, name
            builder.append_delta(index, "toolcall", encode_json(arguments))
        case _:
            raise TypeError(f"expected text, a block or a message, not {type(item).__name__}")
