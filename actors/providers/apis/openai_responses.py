"""OpenAI's Responses API and its Azure and Codex variants, with server-side storage off."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec

from travis.actors.providers.apis.openai_chat_stream import TokenDetails
from travis.actors.providers.catalog.capabilities import get_reasoning_effort
from travis.actors.providers.errors import make_early_stop_error, make_stream_error
from travis.actors.providers.message_conversion import (
    NO_OUTPUT,
    JsonObject,
    build_data_url,
    compute_cache_key,
    encode_json,
    get_optional_output_limit,
    has_image,
    omit_none,
    try_decode_json,
    uses_long_cache_retention,
)
from travis.actors.providers.response_builder import BlockKind, ResponseBuilder, TokenCount
from travis.actors.providers.types import AZURE, CODEX, HttpRequest, ModelContext, Route
from travis.actors.types.messages import (
    AssistantMessage,
    Image,
    ModelMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    Usage,
    extract_text,
    get_content_blocks,
)

_MIN_OUTPUT_TOKENS = 16


def build_request(route: Route, context: ModelContext) -> HttpRequest:
    model, params, choice = route.model, route.params, route.params.tool_choice
    max_tokens, reasoning_effort = get_optional_output_limit(route), get_reasoning_effort(route)
    body: JsonObject = {
        "model": model.id,
        "instructions": context.system or None,
        "input": [
            *context.encode_prefix(_convert_messages),
            *_convert_messages(context.recent_messages),
        ],
        "stream": True,
        "store": False,
        "max_output_tokens": max_tokens and max(max_tokens, _MIN_OUTPUT_TOKENS),
        "temperature": params.temperature,
        "top_p": params.top_p,
        "prompt_cache_key": None
        if route.request_settings.cache_retention == "none"
        else compute_cache_key(context),
        "prompt_cache_retention": "24h" if uses_long_cache_retention(route) else None,
    }
    if context.tools:
        # Strict mode is this API's default, and would make every optional argument required.
        tool_defaults = {"type": "function", "strict": False}
        named_tool_choice = {"type": "function", "name": choice}
        body["tools"] = [tool_defaults | msgspec.structs.asdict(tool) for tool in context.tools]
        body["tool_choice"] = (
            choice if choice in (None, "auto", "none", "required") else named_tool_choice
        )
        body["parallel_tool_calls"] = params.parallel_tool_calls
    if model.reasoning:
        summary = None if route.thinking == "off" else "auto"
        body["reasoning"] = reasoning_effort and omit_none(effort=reasoning_effort, summary=summary)
        body["include"] = ["reasoning.encrypted_content"]
    if model.api == AZURE:
        return _build_azure_request(route, body)
    if model.api == CODEX:
        return _build_chatgpt_request(route, context, body)
    return HttpRequest(f"{model.base_url}/responses", {}, body)


def _convert_messages(messages: Sequence[ModelMessage]) -> list[JsonObject]:
    return [*_convert_message(message) for message in messages]


def _build_chatgpt_request(route: Route, context: ModelContext, body: JsonObject) -> HttpRequest:
    base_url = route.model.base_url
    body |= {"instructions": context.system or "Help the user.", "max_output_tokens": None}
    if route.uses_chatgpt_plan:
        if tools := body.pop("tools", None):  # a ChatGPT plan rejects plain functions in `tools`
            body["input"].insert(
                0, {"type": "additional_tools", "role": "developer", "tools": tools}
            )
        return HttpRequest(f"{base_url}/responses", {}, body)
    headers = {"openai-beta": "responses=experimental", "originator": "travis234"}
    url = f"{base_url.removesuffix('/codex')}/codex/responses"
    return HttpRequest(url, headers | {"session_id": compute_cache_key(context)}, body)


def _build_azure_request(route: Route, body: JsonObject) -> HttpRequest:
    pairs = route.variables.get("AZURE_OPENAI_DEPLOYMENT_NAME_MAP", "").split(",")
    deployments = {
        name.strip(): deployment.strip()
        for name, _, deployment in (p.partition("=") for p in pairs)
    }
    base_url = route.model.base_url
    if urlsplit(base_url).path in ("", "/openai"):  # the form that the Azure portal shows
        base_url = f"{base_url.removesuffix('/openai')}/openai/v1"
    version = route.variables.get("AZURE_OPENAI_API_VERSION", "")
    if base_url.endswith("/v1") and version[:1].isdigit():
        version = ""  # the v1 path rejects a dated API version
    url = f"{base_url}/responses" + (f"?api-version={quote(version)}" if version else "")
    return HttpRequest(url, {}, body | {"model": deployments.get(route.model.id) or route.model.id})


def _convert_message(message: ModelMessage) -> Iterator[JsonObject]:
    if isinstance(message, AssistantMessage):
        # The API rejects a reasoning item that no other item follows.
        if any(not isinstance(block, Thinking) for block in message.content):
            yield from _convert_assistant_message(message)
    elif isinstance(message, ToolResultMessage):
        content = message.content
        output = (
            _convert_input_blocks(content)
            if has_image(message)
            else extract_text(content) or NO_OUTPUT
        )
        yield {"type": "function_call_output", "call_id": message.tool_call_id, "output": output}
    else:
        yield {"role": "user", "content": _convert_input_blocks(get_content_blocks(message))}


def _convert_assistant_message(message: AssistantMessage) -> list[JsonObject]:
    """Return the items of `message`.

    The API needs the id of an encrypted reasoning item, and of the items that follow it. If one
    is missing, as in a session of an earlier release, the reasoning and all ids are omitted.
    """
    items = [_convert_assistant_block(block) for block in message.content]
    reasoning_items = [item for item in items if item.get("type") == "reasoning"]
    if (
        reasoning_items
        and all(item.get("encrypted_content") for item in reasoning_items)
        and all(item.get("id") for item in items)
    ):
        return items
    return list(filter(None, map(_remove_item_id, items)))


def _convert_assistant_block(block: Text | Thinking | ToolCall) -> JsonObject:
    if isinstance(block, Thinking):
        return try_decode_json(block.thinking_signature, dict) or {}
    signature = block.text_signature if isinstance(block, Text) else block.thought_signature
    metadata = try_decode_json(signature, dict) or {}
    item = omit_none(id=metadata.get("id"), phase=metadata.get("phase"))
    if isinstance(block, ToolCall):
        call = {"call_id": block.id, "name": block.name, "arguments": encode_json(block.arguments)}
        return {"type": "function_call", **call, **item}
    content = [{"type": "output_text", "text": block.text, "annotations": []}]
    return {
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": content,
    } | item


def _remove_item_id(item: JsonObject) -> JsonObject | None:
    """Return the form of `item` that needs no id, or None if it has none."""
    if item.get("type") == "message":
        text = item["content"][0]["text"]
        return omit_none(type="message", role="assistant", content=text, phase=item.get("phase"))
    if item.get("type") == "function_call":
        return {name: value for name, value in item.items() if name != "id"}
    # Local servers send their reasoning as plain content.
    return item if item.get("content") and not item.get("encrypted_content") else None


def _convert_input_blocks(blocks: Sequence[Text | Image]) -> list[JsonObject]:
    return [
        {"type": "input_text", "text": block.text}
        if isinstance(block, Text)
        else {"type": "input_image", "detail": "auto", "image_url": build_data_url(block)}
        for block in blocks
    ]


class _ContentPart(msgspec.Struct):
    text: str | None = None
    refusal: str | None = None


class _Item(msgspec.Struct):
    type: str = ""
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    phase: str | None = None
    content: list[_ContentPart] | None = None
    summary: list[_ContentPart] | None = None


class _Usage(msgspec.Struct):
    input_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None


class _Response(msgspec.Struct):
    id: str | None = None
    model: str | None = None
    status: str | None = None
    usage: _Usage | None = None
    error: Any = None
    incomplete_details: JsonObject | None = None


class _Event(msgspec.Struct):
    type: str = ""
    output_index: int | None = None
    item_id: str | None = None
    summary_index: int | None = None
    delta: Any = None
    item: JsonObject | None = None
    response: _Response | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode
_BLOCK_KINDS_BY_ITEM_TYPE: dict[str, BlockKind] = {
    "message": "text",
    "reasoning": "thinking",
    "function_call": "toolcall",
}
_BLOCK_KINDS_BY_DELTA_TYPE: dict[str, BlockKind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_text.delta": "thinking",
    "response.reasoning_summary_text.delta": "thinking",
    "response.function_call_arguments.delta": "toolcall",
}
_TERMINAL_EVENT_TYPES = (
    "response.completed",
    "response.incomplete",
    "response.failed",
    "response.done",
)


def create_event_handler(builder: ResponseBuilder) -> Callable[[str], bool]:
    def get_part_key(event: _Event, item_id: str | None) -> Hashable:
        # llama.cpp sends no index, and Copilot changes an item's id from event to event.
        return item_id if event.output_index is None else event.output_index

    def handle_event(data: str) -> bool:
        event = _decode_event(data)
        if (kind := _BLOCK_KINDS_BY_DELTA_TYPE.get(event.type)) and isinstance(event.delta, str):
            builder.append_delta(get_part_key(event, event.item_id), kind, event.delta)
        elif event.type == "response.reasoning_summary_part.added" and event.summary_index:
            builder.append_delta(get_part_key(event, event.item_id), "thinking", "\n\n")
        elif event.item:
            item = msgspec.convert(event.item, _Item)
            if item.type in _BLOCK_KINDS_BY_ITEM_TYPE:
                _apply_item(builder, get_part_key(event, item.id or item.call_id), item, event.item)
        elif event.error or event.type == "error":
            raise make_stream_error(event.error or msgspec.json.decode(data))
        elif event.type in _TERMINAL_EVENT_TYPES:
            _finish_response(builder, event.type, event.response or _Response())
            return True
        return False

    return handle_event


def _apply_item(builder: ResponseBuilder, key: Hashable, item: _Item, raw_item: JsonObject) -> None:
    """Update the block `key`. Each item arrives twice: empty at its start, complete at its end."""
    part = builder.get_or_create_part(key, _BLOCK_KINDS_BY_ITEM_TYPE[item.type])
    part.id, part.name = item.call_id or part.id, item.name or part.name
    texts = [
        content_part.text or content_part.refusal or ""
        for content_part in item.summary or item.content or ()
    ]
    part.full_text = item.arguments or ("\n\n" if item.summary else "").join(texts)
    if item.type == "reasoning":
        part.signature = encode_json(
            {k: v for k, v in raw_item.items() if v is not None and k != "status"}
        )
    elif item.id or item.phase:
        part.signature = encode_json(omit_none(v=1, id=item.id, phase=item.phase))


def _finish_response(builder: ResponseBuilder, event_type: str, response: _Response) -> None:
    builder.response_id, builder.response_model = response.id, response.model
    if usage := response.usage:
        details = usage.input_tokens_details or TokenDetails()
        cache_read_tokens, cache_write_tokens = (
            details.cached_tokens or 0,
            details.cache_write_tokens or 0,
        )
        uncached_tokens = max(0, (usage.input_tokens or 0) - cache_read_tokens - cache_write_tokens)
        reasoning_tokens = (usage.output_tokens_details or TokenDetails()).reasoning_tokens or 0
        builder.usage = Usage(
            uncached_tokens,
            usage.output_tokens or 0,
            cache_read_tokens,
            cache_write_tokens,
            reasoning=reasoning_tokens,
        )
    if (
        response.error
        or event_type == "response.failed"
        or response.status in ("failed", "cancelled")
    ):
        raise make_stream_error(response.error or "no reason was given")
    reason = (response.incomplete_details or {}).get("reason")
    if reason == "content_filter":
        raise make_early_stop_error(reason, retryable=False)
    is_truncated = event_type == "response.incomplete" or response.status == "incomplete"
    builder.stop_reason = "length" if is_truncated else "stop"
