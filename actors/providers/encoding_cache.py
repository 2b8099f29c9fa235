"""Cache the adapted and JSON-encoded prefix of a conversation between requests."""

from collections.abc import Sequence

import msgspec

from travis.actors.providers.message_conversion import adapt_messages
from travis.actors.providers.types import MessageConverter, Model, ModelContext
from travis.actors.types.messages import AssistantMessage, ModelMessage, ToolResultMessage
from travis.text import replace_surrogates

# APIs put cache breakpoints on the last two non-assistant turns, so those are encoded each time.
_UNCACHED_STEP_COUNT = 2


class PrefixEncodingCache:
    def __init__(self) -> None:
        self._reset(None)

    def _reset(self, cache_key: object) -> None:
        self._cache_key = cache_key
        # This includes the first message after the cached prefix.
        self._source_messages: list[ModelMessage] = []
        self._adapted_messages: list[ModelMessage] = []
        self._used_call_ids: set[str] = set()
        # `_encoded_count` is the number of `_adapted_messages` that the chunks cover.
        self._encoded_chunks: list[msgspec.Raw] = []
        self._encoded_count = 0

    def adapt_context(self, context: ModelContext, model: Model) -> ModelContext:
        """Return `context` with its messages adapted to `model`."""
        messages, tool_names = list(context.messages), {tool.name for tool in context.tools}
        boundary, cached_count = _find_prefix_boundary(messages), len(self._source_messages)
        if (model, tool_names) != self._cache_key or messages[
            : min(cached_count, boundary + 1)
        ] != self._source_messages:
            self._reset((model, tool_names))
        start = max(len(self._source_messages) - 1, 0)
        self._adapted_messages += adapt_messages(
            messages[start:boundary], model, tool_names, self._used_call_ids
        )
        self._source_messages = messages[: boundary + 1]
        adapted = self._adapted_messages + adapt_messages(
            messages[boundary:], model, tool_names, set(self._used_call_ids)
        )
        system = replace_surrogates(context.system)
        return ModelContext(
            system, adapted, context.tools, len(self._adapted_messages), self._encode_prefix
        )

    def _encode_prefix(self, convert: MessageConverter) -> list[msgspec.Raw]:
        if items := convert(self._adapted_messages[self._encoded_count :]):
            self._encoded_chunks.append(msgspec.Raw(msgspec.json.encode(items)[1:-1]))
        self._encoded_count = len(self._adapted_messages)
        return self._encoded_chunks


def _find_prefix_boundary(messages: Sequence[ModelMessage]) -> int:
    """Return an index between a tool result and the next call, where no API merges messages."""
    boundaries = (
        index
        for index in range(len(messages) - 1, 0, -1)
        if isinstance(messages[index - 1], ToolResultMessage)
        and isinstance(reply := messages[index], AssistantMessage)
        and reply.calls
    )
    return next(
        (index for count, index in enumerate(boundaries, 1) if count == _UNCACHED_STEP_COUNT), 0
    )
