"""Parse a Chat Completions event stream."""

from collections.abc import Callable
from typing import Any

import msgspec

from travis.actors.providers.apis.inline_thinking import OPENING_TAG, InlineThinkingParser, Segment
from travis.actors.providers.errors import make_early_stop_error, make_stream_error
from travis.actors.providers.message_conversion import JsonObject, encode_json
from travis.actors.providers.response_builder import ResponseBuilder, TokenCount
from travis.actors.providers.types import CHAT
from travis.actors.types.messages import Cost, Usage

# A thinking block's signature is the name of the field that it arrived in and is sent back in.
THINKING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text")


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | JsonObject | None = None


class _ToolCallDelta(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: JsonObject | None = None  # Gemini's signature


class _ContentChunk(msgspec.Struct):
    """An element of the `content` list that Mistral sends."""

    text: str | None = None
    thinking: list[_ContentChunk] | None = None
    signature: str | None = None


class _Delta(msgspec.Struct):
    content: str | list[_ContentChunk] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_text: str | None = None
    reasoning_details: list[JsonObject] | None = None
    tool_calls: list[_ToolCallDelta] | None = None


class TokenDetails(msgspec.Struct):
    cached_tokens: TokenCount | None = None
    cache_write_tokens: TokenCount | None = None
    reasoning_tokens: TokenCount | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: TokenCount | None = None
    completion_tokens: TokenCount | None = None
    total_tokens: TokenCount | None = None
    prompt_tokens_details: TokenDetails | None = None
    prompt_cache_hit_tokens: TokenCount | None = None
    cached_tokens: TokenCount | None = None
    completion_tokens_details: TokenDetails | None = None
    cost: Any = None
    is_byok: bool | None = None
    cost_details: JsonObject | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


class _Chunk(msgspec.Struct):
    id: str | None = None
    model: str | None = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


def create_event_handler(builder: ResponseBuilder) -> Callable[[str], bool]:
    """Return a function that handles one event's data, and returns whether it was the last."""
    return _StreamParser(builder).handle_event


class _StreamParser:
    def __init__(self, builder: ResponseBuilder) -> None:
        self._builder = builder
        self._call_keys_by_index: dict[int | None, tuple[int | None, str | None]] = {}
        self._reasoning_details: list[JsonObject] = []
        # None once the rest of the content is known to be text.
        self._inline_parser = InlineThinkingParser() if builder.model.api == CHAT else None

    def handle_event(self, data: str) -> bool:
        builder = self._builder
        if data == "[DONE]":
            self._finish(builder.stop_reason or "stop")
            return True
        chunk = _decode_chunk(data)
        if chunk.error:
            raise make_stream_error(chunk.error)
        builder.response_id = chunk.id or builder.response_id
        builder.response_model = chunk.model or builder.response_model
        for choice in chunk.choices or ():
            if choice.error:
                raise make_stream_error(choice.error)
            if choice.delta:
                self._append_delta(choice.delta)
            if choice.usage:
                builder.usage = _convert_usage(choice.usage)
            if choice.finish_reason:
                self._finish(choice.finish_reason)
        if chunk.usage:
            builder.usage = _convert_usage(chunk.usage)
        return False

    def _append_delta(self, delta: _Delta) -> None:
        builder = self._builder
        if reasoning := delta.reasoning_content or delta.reasoning or delta.reasoning_text:
            part = builder.get_or_create_part("thinking", "thinking")
            part.signature = part.signature or next(f for f in THINKING_FIELDS if getattr(delta, f))
            builder.append_delta("thinking", "thinking", reasoning)
        if delta.reasoning_details:
            builder.get_or_create_part("thinking", "thinking")
            self._reasoning_details += delta.reasoning_details
        if isinstance(content := delta.content or delta.refusal, list):
            for content_chunk in content:
                self._append_content_chunk(content_chunk)
        elif content and self._inline_parser:
            self._append_segments(self._inline_parser.feed(content))
        elif content:
            builder.append_delta("text", "text", content)
        for call in delta.tool_calls or ():
            self._flush_content()
            self._append_tool_call(call)

    def _append_segments(self, segments: list[Segment]) -> None:
        for kind, text in segments:
            if kind == "thinking":
                part = self._builder.get_or_create_part(kind, kind)
                part.signature = part.signature or OPENING_TAG
            else:
                self._inline_parser = None
            self._builder.append_delta(kind, kind, text)

    def _flush_content(self) -> None:
        if self._inline_parser:
            self._append_segments(self._inline_parser.flush())

    def _append_content_chunk(self, content_chunk: _ContentChunk) -> None:
        for reasoning in content_chunk.thinking or ():
            self._builder.append_delta("thinking", "thinking", reasoning.text or "")
        if content_chunk.signature:
            self._builder.get_or_create_part(
                "thinking", "thinking"
            ).signature = content_chunk.signature
        if content_chunk.text:
            self._builder.append_delta("text", "text", content_chunk.text)

    def _append_tool_call(self, call: _ToolCallDelta) -> None:
        # Some servers give every call the same index, or none. A new id with a name starts a call.
        key, function = self._call_keys_by_index.get(call.index), call.function or _Function()
        if key is None or (function.name and call.id and key[1] and call.id != key[1]):
            key = self._call_keys_by_index[call.index] = (call.index, call.id)
        part = self._builder.get_or_create_part(key, "toolcall")
        part.id, part.name = part.id or call.id or "", part.name or function.name or ""
        if call.extra_content:
            part.signature = encode_json(call.extra_content)
        if text := function.arguments:
            self._builder.append_delta(
                key, "toolcall", text if isinstance(text, str) else encode_json(text)
            )

    def _finish(self, reason: str) -> None:
        if reason in ("content_filter", "sensitive"):
            raise make_early_stop_error(reason, retryable=False)
        if reason in ("error", "network_error", "insufficient_system_resource"):
            raise make_early_stop_error(reason, retryable=True)
        self._flush_content()
        self._builder.stop_reason = "length" if reason in ("length", "model_length") else "stop"
        if self._reasoning_details:
            self._builder.get_or_create_part("thinking", "thinking").signature = encode_json(
                _merge_reasoning_details(self._reasoning_details)
            )


def _merge_reasoning_details(fragments: list[JsonObject]) -> list[JsonObject]:
    """Return `fragments` merged into complete blocks, as OpenRouter requires in later requests."""
    groups: list[tuple[JsonObject, list[str]]] = []
    for fragment in fragments:
        previous_detail = groups[-1][0] if groups else {}
        is_same_block = all(
            previous_detail.get(key) == fragment.get(key) for key in ("type", "index")
        )
        if not (
            groups and is_same_block and _get_text_field(previous_detail)
        ) or previous_detail.get("signature"):
            groups.append(({}, []))
        groups[-1][0].update({key: value for key, value in fragment.items() if value is not None})
        groups[-1][1].append(str(fragment.get(_get_text_field(fragment)) or ""))
    return [
        detail | {field: "".join(text_chunks)} if (field := _get_text_field(detail)) else detail
        for detail, text_chunks in groups
    ]


def _get_text_field(detail: JsonObject) -> str:
    fields = {"reasoning.text": "text", "reasoning.summary": "summary"}
    return fields.get(str(detail.get("type")), "")


def _convert_usage(usage: _Usage) -> Usage:
    details, prompt_tokens = usage.prompt_tokens_details or TokenDetails(), usage.prompt_tokens or 0
    cache_read_tokens = (
        details.cached_tokens or usage.prompt_cache_hit_tokens or usage.cached_tokens or 0
    )
    cache_write_tokens = details.cache_write_tokens or 0
    # xAI and Gemini bill thinking tokens, but include them only in `total_tokens`.
    output_tokens = max(
        usage.completion_tokens or 0,
        (usage.total_tokens or 0) - prompt_tokens if prompt_tokens else 0,
    )
    # With a user-supplied upstream key, `cost` is only OpenRouter's fee.
    upstream_cost = usage.is_byok and (usage.cost_details or {}).get("upstream_inference_cost")
    total_cost = sum(n for n in (usage.cost, upstream_cost) if isinstance(n, int | float) and n > 0)
    reasoning_tokens = (usage.completion_tokens_details or TokenDetails()).reasoning_tokens or 0
    uncached_tokens = max(0, prompt_tokens - cache_read_tokens - cache_write_tokens)
    return Usage(
        uncached_tokens,
        output_tokens,
        cache_read_tokens,
        cache_write_tokens,
        cost=Cost(total=float(total_cost)),
        reasoning=reasoning_tokens,
    )
