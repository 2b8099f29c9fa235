"""Adapt a conversation to the target model, and build the parts that requests have in common.

An adapted message depends only on earlier messages, so the prefix that providers cache is stable.
"""

import hashlib
import re
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

import msgspec
from msgspec.structs import replace

from travis.actors.providers.types import MISTRAL, Model, ModelContext, Route
from travis.actors.types.messages import (
    AssistantMessage,
    Image,
    ModelMessage,
    Text,
    ToolCall,
    ToolResultMessage,
    get_content_blocks,
)
from travis.json_depth import JsonDepthError, check_json_depth

JsonObject = dict[str, Any]
NO_OUTPUT = "(no output)"
_UNSUPPORTED_IMAGE_PLACEHOLDER = Text(
    "(An image is left out here, since this model does not take images.)"
)
_match_portable_call_id = re.compile(r"[A-Za-z0-9_-]{1,40}").fullmatch
_match_valid_tool_name = re.compile(r"[A-Za-z0-9_-]{1,128}").fullmatch
_UNKNOWN_TOOL = "unknown_tool"
_match_mistral_call_id = re.compile(r"[A-Za-z0-9]{9}").fullmatch
# Travis234 stored two Responses ids joined by `|`.
_match_native_call_id = re.compile(r"[^|]{1,64}").fullmatch


def adapt_messages(
    messages: Iterable[ModelMessage], model: Model, tool_names: set[str], used_call_ids: set[str]
) -> list[ModelMessage]:
    """Return `messages` without other models' signatures, and with call ids that `model` accepts.

    `tool_names` are the declared tools. `used_call_ids` holds the ids of all earlier calls, and is
    updated in place.
    """
    supports_images, adapted = "image" in model.input, list[ModelMessage]()
    renamed_call_ids: dict[str, str] = {}
    for message in messages:
        if isinstance(message, AssistantMessage):
            renamed_call_ids = {}
            if (
                reply := _adapt_assistant_message(
                    message, model, renamed_call_ids, used_call_ids, tool_names
                )
            ).content:
                adapted.append(reply)
            continue
        if isinstance(message, ToolResultMessage):
            if message.tool_call_id in renamed_call_ids:
                message = replace(message, tool_call_id=renamed_call_ids[message.tool_call_id])
            if not (message.tool_name in tool_names or _match_valid_tool_name(message.tool_name)):
                message = replace(message, tool_name=_UNKNOWN_TOOL)
        if not supports_images:
            message = replace_images(message, _UNSUPPORTED_IMAGE_PLACEHOLDER)
        elif isinstance(message, ToolResultMessage) and message.is_error and has_image(message):
            # Claude accepts only text in a tool result that has `is_error` set.
            message = replace(message, content=[Text("Failed."), *message.content], is_error=False)
        adapted.append(message)
    return adapted


def has_image(message: ModelMessage) -> bool:
    return Image in map(type, get_content_blocks(message))


def replace_images(message: ModelMessage, placeholder: Text) -> ModelMessage:
    if not has_image(message):
        return message
    return replace(
        message,
        content=[placeholder if type(b) is Image else b for b in get_content_blocks(message)],
    )


def _adapt_assistant_message(
    reply: AssistantMessage,
    model: Model,
    renamed_call_ids: dict[str, str],
    used_call_ids: set[str],
    tool_names: set[str],
) -> AssistantMessage:
    is_same_model = (
        reply.model == model.id and reply.provider == model.provider and reply.api == model.api
    )
    match_valid_id = (
        _match_mistral_call_id
        if model.api == MISTRAL
        else _match_native_call_id
        if is_same_model
        else _match_portable_call_id
    )
    content = []
    for block in reply.content:
        if isinstance(block, ToolCall):
            # A model may call a tool that does not exist, by a name that the API rejects.
            if not (block.name in tool_names or _match_valid_tool_name(block.name)):
                block = replace(block, name=_UNKNOWN_TOOL)
            if block.id in used_call_ids or not match_valid_id(block.id):
                renamed_call_ids[block.id] = _compute_digest(f"{len(used_call_ids)} {block.id}")[:9]
                block = replace(block, id=renamed_call_ids[block.id])
            used_call_ids.add(block.id)
        if is_same_model:
            content.append(block)
        elif isinstance(block, ToolCall):
            content.append(ToolCall(block.id, block.name, block.arguments))
        elif isinstance(block, Text) and block.text.strip():
            content.append(Text(block.text))
    return replace(reply, content=content)


def group_turns(
    messages: Iterable[ModelMessage], convert: Callable[[ModelMessage], Iterable[JsonObject | None]]
) -> list[tuple[bool, list[JsonObject]]]:
    """Return (is_assistant, blocks) for each turn, for APIs whose roles must alternate."""
    converted = (
        (isinstance(message, AssistantMessage), block)
        for message in messages
        for block in convert(message)
        if block
    )
    return [
        (is_assistant, [b for _, b in group])
        for is_assistant, group in groupby(converted, lambda pair: pair[0])
    ]


def add_roles(grouped_turns: Iterable[tuple[bool, list[JsonObject]]]) -> list[JsonObject]:
    return [
        {"role": "assistant" if is_assistant else "user", "content": blocks}
        for is_assistant, blocks in grouped_turns
    ]


def get_output_limit(route: Route) -> int:
    return route.params.max_tokens or route.model.max_tokens


def get_optional_output_limit(route: Route) -> int | None:
    """Return the output limit, or None if the server may use the rest of the context window."""
    is_required = route.model.quirks.get("requiresMaxTokens")
    return get_output_limit(route) if is_required else route.params.max_tokens


def compute_cache_key(context: ModelContext) -> str:
    """Return a key that routes all requests of one conversation to the same prompt cache."""
    first_timestamp = context.messages[0].timestamp if context.messages else 0
    return _compute_digest(f"{first_timestamp} {context.system}")[:32]


def uses_long_cache_retention(route: Route) -> bool:
    is_supported = route.model.quirks.get("supportsLongCacheRetention", False)
    return is_supported and route.request_settings.cache_retention == "long"


def build_cache_control(route: Route) -> JsonObject:
    return {"type": "ephemeral"} | ({"ttl": "1h"} if uses_long_cache_retention(route) else {})


def build_data_url(image: Image) -> str:
    return f"data:{image.mime_type};base64,{image.data}"


def try_decode_json(text: str | None, expected_type: type[Any]) -> Any:
    """Return `text` decoded as `expected_type`, or None if it is empty or does not match."""
    try:
        return msgspec.json.decode(check_json_depth(text), type=expected_type) if text else None
    except msgspec.DecodeError, JsonDepthError:
        return None


def encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def omit_none(**fields: Any) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
