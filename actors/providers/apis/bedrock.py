"""Amazon Bedrock's ConverseStream."""

from collections.abc import Callable
from urllib.parse import quote

import msgspec

from travis.actors.providers.apis.anthropic import build_thinking_fields
from travis.actors.providers.errors import make_early_stop_error
from travis.actors.providers.message_conversion import (
    NO_OUTPUT,
    JsonObject,
    add_roles,
    get_optional_output_limit,
    get_output_limit,
    group_turns,
    omit_none,
    uses_long_cache_retention,
)
from travis.actors.providers.response_builder import ResponseBuilder, TokenCount
from travis.actors.providers.types import HttpRequest, ModelContext, Route, ToolSpec
from travis.actors.types.messages import (
    Image,
    ModelMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    Usage,
    get_content_blocks,
)

_RETRYABLE_BY_STOP_REASON = {
    "guardrail_intervened": False,
    "content_filtered": False,
    "malformed_model_output": True,
    "malformed_tool_use": True,
}


def build_request(route: Route, context: ModelContext) -> HttpRequest:
    model, params = route.model, route.params
    # An inference profile's ARN does not name the model, but its name in models.json may.
    is_claude = "claude" in f"{model.id} {model.name}".lower()
    encoded_prefix = context.encode_prefix(
        lambda messages: add_roles(group_turns(messages, _convert_message))
    )
    recent_turns = group_turns(context.recent_messages, _convert_message)
    system: list[JsonObject] = [{"text": context.system}] if context.system.strip() else []
    if is_claude and model.reasoning and route.request_settings.cache_retention != "none":
        cache_point = omit_none(
            type="default", ttl="1h" if uses_long_cache_retention(route) else None
        )
        for blocks in (
            system,
            *[blocks for is_assistant, blocks in recent_turns if not is_assistant][-2:],
        ):
            blocks += [{"cachePoint": cache_point}] if blocks else []
    max_tokens = get_output_limit(route) if is_claude else get_optional_output_limit(route)
    thinking = is_claude and build_thinking_fields(route, max_tokens or 0)
    body = {
        "messages": [*encoded_prefix, *add_roles(recent_turns)],
        "system": system or None,
        "inferenceConfig": omit_none(
            maxTokens=max_tokens,
            temperature=params.temperature,
            topP=params.top_p,
            stopSequences=params.stop,
        ),
        "toolConfig": _build_tool_config(context, params.tool_choice),
        "additionalModelRequestFields": thinking or None,
    }
    url = f"{model.base_url}/model/{quote(model.id, safe='')}/converse-stream"
    return HttpRequest(url, {"accept": "application/vnd.amazon.eventstream"}, body)


def _build_tool_config(context: ModelContext, choice: str | None) -> JsonObject | None:
    # Bedrock rejects a history that contains tool calls unless tools are declared.
    called_tool_names = {m.tool_name for m in context.messages if isinstance(m, ToolResultMessage)}
    tools = context.tools or [
        ToolSpec(n, "Unavailable.", {"type": "object"}) for n in sorted(called_tool_names)
    ]
    specs = [
        omit_none(
            name=t.name, description=t.description or None, inputSchema={"json": t.parameters}
        )
        for t in tools
    ]
    tool_choices: dict[str | None, JsonObject | None] = {
        None: None,
        "auto": None,
        "required": {"any": {}},
    }
    tool_choice = tool_choices.get(choice, {"tool": {"name": choice}}) if context.tools else None
    return (
        omit_none(tools=[{"toolSpec": s} for s in specs], toolChoice=tool_choice) if specs else None
    )


def _convert_message(message: ModelMessage) -> list[JsonObject]:
    blocks = [
        converted for block in get_content_blocks(message) if (converted := _convert_block(block))
    ]
    if not isinstance(message, ToolResultMessage):
        return blocks
    result = {"toolUseId": message.tool_call_id, "content": blocks or [{"text": NO_OUTPUT}]}
    return [{"toolResult": result | ({"status": "error"} if message.is_error else {})}]


def _convert_block(block: Text | Thinking | Image | ToolCall) -> JsonObject | None:
    match block:
        case Text(text) if text.strip():
            return {"text": text}
        case Thinking(_, signature, True):
            return {"reasoningContent": {"redactedContent": signature}}
        case Thinking(text, signature) if signature:
            return {"reasoningContent": {"reasoningText": {"text": text, "signature": signature}}}
        case Image(data, mime_type):
            return {
                "image": {"format": mime_type.removeprefix("image/"), "source": {"bytes": data}}
            }
        case ToolCall(id, name, arguments):
            return {"toolUse": {"toolUseId": id, "name": name, "input": arguments}}
    return None


class _CamelCaseStruct(msgspec.Struct, rename="camel"):
    pass


class _ToolUse(_CamelCaseStruct):
    tool_use_id: str = ""
    name: str = ""
    input: str = ""


class _ReasoningContent(_CamelCaseStruct):
    text: str = ""
    signature: str = ""
    redacted_content: str = ""


class _BlockDelta(_CamelCaseStruct):
    text: str = ""
    tool_use: _ToolUse | None = None
    reasoning_content: _ReasoningContent | None = None


class _CacheWrite(_CamelCaseStruct):
    ttl: str = ""
    input_tokens: TokenCount = 0


class _Usage(_CamelCaseStruct):
    input_tokens: TokenCount = 0
    output_tokens: TokenCount = 0
    cache_read_input_tokens: TokenCount = 0
    cache_write_input_tokens: TokenCount = 0
    cache_details: list[_CacheWrite] = []


class _Event(_CamelCaseStruct):
    """The union of the fields of all event types."""

    content_block_index: int = 0
    start: _BlockDelta | None = None
    delta: _BlockDelta | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


def create_event_handler(builder: ResponseBuilder) -> Callable[[str], bool]:
    def handle_event(data: str) -> bool:
        event = _decode_event(data)
        if delta := event.delta or event.start:
            _append_delta(builder, event.content_block_index, delta)
        if reason := event.stop_reason:
            if reason in _RETRYABLE_BY_STOP_REASON:
                raise make_early_stop_error(reason, retryable=_RETRYABLE_BY_STOP_REASON[reason])
            is_truncated = reason in ("max_tokens", "model_context_window_exceeded")
            builder.stop_reason = "length" if is_truncated else "stop"
        if usage := event.usage:
            cache_write_1h_tokens = sum(
                write.input_tokens for write in usage.cache_details if write.ttl == "1h"
            )
            cache_token_counts = usage.cache_read_input_tokens, usage.cache_write_input_tokens
            builder.usage = Usage(
                usage.input_tokens, usage.output_tokens, *cache_token_counts, cache_write_1h_tokens
            )
        return False

    return handle_event


def _append_delta(builder: ResponseBuilder, index: int, delta: _BlockDelta) -> None:
    if delta.text:
        builder.append_delta(index, "text", delta.text)
    if call := delta.tool_use:
        part = builder.get_or_create_part(index, "toolcall")
        part.id, part.name = part.id or call.tool_use_id, part.name or call.name
        if call.input:
            builder.append_delta(index, "toolcall", call.input)
    if reasoning := delta.reasoning_content:
        part = builder.get_or_create_part(index, "thinking")
        part.signature += reasoning.signature or reasoning.redacted_content
        part.redacted |= bool(reasoning.redacted_content)
        if reasoning.text:
            builder.append_delta(index, "thinking", reasoning.text)
