"""Anthropic's Messages API."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from travis.actors.providers.catalog.capabilities import get_reasoning_effort, get_thinking_budget
from travis.actors.providers.errors import (
    extract_error_message,
    make_early_stop_error,
    make_stream_error,
)
from travis.actors.providers.message_conversion import (
    NO_OUTPUT,
    JsonObject,
    add_roles,
    build_cache_control,
    encode_json,
    get_output_limit,
    group_turns,
    omit_none,
)
from travis.actors.providers.response_builder import ResponseBuilder, TokenCount
from travis.actors.providers.types import HttpRequest, ModelContext, Route
from travis.actors.types.messages import (
    Image,
    ModelMessage,
    StopReason,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    get_content_blocks,
)

_MIN_THINKING_BUDGET = 1024


def build_request(route: Route, context: ModelContext) -> HttpRequest:
    model, params, quirks = route.model, route.params, route.model.quirks
    convert = partial(
        _convert_message, allow_unsigned_thinking=quirks.get("allowEmptySignature", False)
    )
    encoded_prefix = context.encode_prefix(
        lambda messages: add_roles(group_turns(messages, convert))
    )
    recent_turns = group_turns(context.recent_messages, convert)
    system = [{"type": "text", "text": context.system}] if context.system.strip() else []
    if route.request_settings.cache_retention != "none":
        # Cache lookup covers 20 blocks before a breakpoint, so mark the previous request's end too.
        for blocks in (
            system,
            *[blocks for is_assistant, blocks in recent_turns if not is_assistant][-2:],
        ):
            if blocks:
                blocks[-1] |= {"cache_control": build_cache_control(route)}
    eager_streaming = quirks.get("supportsEagerToolInputStreaming") or None
    tools = [
        {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
        | omit_none(eager_input_streaming=eager_streaming)
        for tool in context.tools
    ]
    max_tokens = get_output_limit(route)
    body = {
        "model": model.id,
        "system": system or None,
        "messages": [*encoded_prefix, *add_roles(recent_turns)],
        "tools": tools or None,
        "tool_choice": _build_tool_choice(route) if tools else None,
        "max_tokens": max_tokens,
        "stream": True,
        "temperature": params.temperature,
        "top_p": params.top_p,
        "stop_sequences": params.stop,
    } | build_thinking_fields(route, max_tokens)
    url = f"{model.base_url.removesuffix('/v1')}/v1/messages"
    return HttpRequest(url, {"anthropic-version": "2023-06-01"}, body)


def build_thinking_fields(route: Route, max_tokens: int) -> JsonObject:
    if route.thinking == "off":
        # Recent models think by default. Those that reject "disabled" have no level `off`.
        return {"thinking": {"type": "disabled"}} if route.model.reasoning else {}
    if route.model.quirks.get("forceAdaptiveThinking"):
        reasoning_effort = get_reasoning_effort(route)
        return {
            "thinking": {"type": "adaptive", "display": "summarized"},
            "output_config": {
                "effort": "low" if reasoning_effort == "minimal" else reasoning_effort
            },
        }
    # The thinking budget counts towards `max_tokens`, so reserve tokens for the answer.
    budget = max(
        _MIN_THINKING_BUDGET, min(get_thinking_budget(route), max_tokens - _MIN_THINKING_BUDGET)
    )
    return {"thinking": {"type": "enabled", "budget_tokens": budget}} if budget < max_tokens else {}


def _build_tool_choice(route: Route) -> JsonObject | None:
    choice, parallel = route.params.tool_choice, route.params.parallel_tool_calls
    if choice is None and parallel is None:
        return None
    if choice == "none":
        return {"type": "none"}
    choice_type = {None: "auto", "auto": "auto", "required": "any"}.get(choice)
    tool_choice = {"type": choice_type} if choice_type else {"type": "tool", "name": choice}
    return tool_choice | omit_none(
        disable_parallel_tool_use=None if parallel is None else not parallel
    )


def _convert_message(message: ModelMessage, allow_unsigned_thinking: bool) -> list[JsonObject]:
    blocks = [
        converted
        for block in get_content_blocks(message)
        if (converted := _convert_block(block, allow_unsigned_thinking))
    ]
    if not isinstance(message, ToolResultMessage):
        return blocks
    result = {"type": "tool_result", "tool_use_id": message.tool_call_id}
    return [result | {"content": blocks or NO_OUTPUT, "is_error": message.is_error}]


def _convert_block(
    block: Text | Thinking | Image | ToolCall, allow_unsigned_thinking: bool
) -> JsonObject | None:
    match block:
        case Text(text) if text.strip():
            return {"type": "text", "text": text}
        case Thinking(_, signature, True):
            return {"type": "redacted_thinking", "data": signature}
        case Thinking(thinking, signature) if signature or (allow_unsigned_thinking and thinking):
            return {"type": "thinking", "thinking": thinking, "signature": signature or ""}
        case Image(data, mime_type):
            return {
                "type": "image",
                "source": {"type": "base64", "media_type": mime_type, "data": data},
            }
        case ToolCall(id, name, arguments):
            return {"type": "tool_use", "id": id, "name": name, "input": arguments}
    return None


class _CacheCreation(msgspec.Struct):
    ephemeral_1h_input_tokens: TokenCount | None = None


class _Usage(msgspec.Struct):
    input_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None
    cache_read_input_tokens: TokenCount | None = None
    cache_creation_input_tokens: TokenCount | None = None
    cache_creation: _CacheCreation | None = None


class _StopDetails(msgspec.Struct):
    category: str | None = None
    explanation: str | None = None


class _EventPayload(msgspec.Struct):
    """A message, a content block, or a delta of either."""

    type: str | None = None
    id: str | None = None
    model: str | None = None
    name: str | None = None
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    input: Any = None
    partial_json: str | None = None
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None
    usage: _Usage | None = None


class _Event(msgspec.Struct):
    type: str = ""
    index: int = 0
    message: _EventPayload | str | None = None
    content_block: _EventPayload | None = None
    delta: _EventPayload | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


def create_event_handler(builder: ResponseBuilder) -> Callable[[str], bool]:
    stop_deltas: list[_EventPayload] = []

    def handle_event(data: str) -> bool:
        event = _decode_event(data)
        if event.error or event.type == "error":
            raise make_stream_error(event.error or event.message)
        if event.type == "message_stop":
            builder.stop_reason = _convert_stop_reason(stop_deltas[-1]) if stop_deltas else "stop"
            return True
        if isinstance(message := event.message, _EventPayload):
            builder.response_id, builder.response_model = message.id, message.model
            event.usage = message.usage
        elif event.delta and event.delta.stop_reason:
            stop_deltas.append(event.delta)
        elif payload := event.delta or event.content_block:
            _append_payload(builder, event.index, payload)
        if event.usage:
            _update_usage(builder, event.usage)
        return False

    return handle_event


def _convert_stop_reason(delta: _EventPayload) -> StopReason:
    """Return the stop reason of `delta`. Raise `ProviderError` if it is a refusal."""
    if delta.stop_reason == "refusal":
        details = delta.stop_details or _StopDetails()
        category = f" ({details.category})" if details.category else ""
        explanation = (
            f": {extract_error_message(details.explanation)}" if details.explanation else ""
        )
        raise make_early_stop_error(f"refusal{category}{explanation}", retryable=False)
    is_truncated = delta.stop_reason in ("max_tokens", "model_context_window_exceeded")
    return "length" if is_truncated else "stop"


def _append_payload(builder: ResponseBuilder, index: int, payload: _EventPayload) -> None:
    if payload.text:
        builder.append_delta(index, "text", payload.text)
    if payload.thinking:
        builder.append_delta(index, "thinking", payload.thinking)
    if payload.signature:
        builder.get_or_create_part(index, "thinking").signature += payload.signature
    if payload.type == "redacted_thinking":
        part = builder.get_or_create_part(index, "thinking")
        part.signature, part.redacted = payload.data or "", True
    if payload.type == "tool_use":
        part = builder.get_or_create_part(index, "toolcall")
        part.id, part.name = payload.id or "", payload.name or ""
        part.full_text = encode_json(payload.input) if payload.input else ""
    if payload.partial_json:
        builder.append_delta(index, "toolcall", payload.partial_json)


def _update_usage(builder: ResponseBuilder, usage: _Usage) -> None:
    """Update `builder.usage`. The counts are cumulative, so each replaces the previous one."""
    counts: JsonObject = {
        "input": usage.input_tokens,
        "output": usage.output_tokens,
        "cache_read": usage.cache_read_input_tokens,
        "cache_write": usage.cache_creation_input_tokens,
        "cache_write_1h": usage.cache_creation and usage.cache_creation.ephemeral_1h_input_tokens,
    }
    builder.usage = msgspec.structs.replace(builder.usage, **{k: v for k, v in counts.items() if v})
