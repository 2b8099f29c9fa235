"""Mistral's chat API, which resembles OpenAI's but rejects unknown fields."""

from travis.actors.providers.apis.openai_chat import (
    build_common_fields,
    build_messages,
    convert_assistant_message,
    create_event_handler,
)
from travis.actors.providers.catalog.capabilities import get_reasoning_effort
from travis.actors.providers.message_conversion import (
    JsonObject,
    compute_cache_key,
    get_optional_output_limit,
    omit_none,
)
from travis.actors.providers.types import Compat, HttpRequest, ModelContext, Route
from travis.actors.types.messages import AssistantMessage, Thinking

__all__ = ["build_request", "create_event_handler"]
_QUIRKS: Compat = {"requiresToolResultName": True, "requiresAssistantAfterToolResult": True}


def build_request(route: Route, context: ModelContext) -> HttpRequest:
    model = route.model
    body = build_common_fields(route, context) | {
        "messages": build_messages(context, _QUIRKS, _convert_mistral_message),
        "max_tokens": get_optional_output_limit(route),
        "random_seed": route.params.seed,
        "prompt_cache_key": None
        if route.request_settings.cache_retention == "none"
        else compute_cache_key(context),
    }
    # The first Magistral models have no effort levels.
    if model.thinking_level_map or "magistral" not in model.id:
        body["reasoning_effort"] = get_reasoning_effort(route)
    elif route.thinking != "off":
        body["prompt_mode"] = "reasoning"
    return HttpRequest(f"{model.base_url.removesuffix('/v1')}/v1/chat/completions", {}, body)


def _convert_mistral_message(message: AssistantMessage, quirks: Compat) -> JsonObject:
    reply = convert_assistant_message(message, quirks)
    thinking_blocks = [
        {"type": "thinking", "thinking": [{"type": "text", "text": block.thinking}]}
        | omit_none(signature=block.thinking_signature)
        for block in message.content
        if isinstance(block, Thinking)
    ]
    if thinking_blocks:
        text_blocks = [{"type": "text", "text": reply["content"]}] if reply["content"] else []
        reply["content"] = [*thinking_blocks, *text_blocks]
    return reply
