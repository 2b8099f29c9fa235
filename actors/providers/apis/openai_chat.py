"""Build requests for OpenAI's Chat Completions API, which most providers and servers implement."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from travis.actors.providers.apis.inline_thinking import CLOSING_TAG, OPENING_TAG
from travis.actors.providers.apis.openai_chat_stream import THINKING_FIELDS, create_event_handler
from travis.actors.providers.catalog.capabilities import get_reasoning_effort
from travis.actors.providers.message_conversion import (
    NO_OUTPUT,
    JsonObject,
    build_cache_control,
    build_data_url,
    compute_cache_key,
    encode_json,
    get_optional_output_limit,
    has_image,
    omit_none,
    try_decode_json,
)
from travis.actors.providers.types import Compat, HttpRequest, ModelContext, Route
from travis.actors.types.messages import (
    AssistantMessage,
    Image,
    ModelMessage,
    Text,
    Thinking,
    ToolResultMessage,
    UserMessage,
    extract_text,
    get_content_blocks,
)

__all__ = [
    "build_common_fields",
    "build_messages",
    "build_request",
    "convert_assistant_message",
    "create_event_handler",
]


def build_request(route: Route, context: ModelContext) -> HttpRequest:
    model, params, quirks = route.model, route.params, route.model.quirks
    use_developer_role = model.reasoning and quirks.get("supportsDeveloperRole")
    messages = build_messages(
        context, quirks, convert_assistant_message, "developer" if use_developer_role else "system"
    )
    if quirks.get("cacheControlFormat") and route.request_settings.cache_retention != "none":
        _add_cache_breakpoints(messages, route)
    routing = quirks.get("openRouterRouting", {}) | omit_none(sort=params.provider_sort)
    gateway = quirks.get("vercelGatewayRouting")
    body = build_common_fields(route, context) | {
        "messages": messages,
        quirks.get("maxTokensField", "max_tokens"): get_optional_output_limit(route),
        "seed": params.seed,
        "provider": routing or None,
        "providerOptions": gateway and {"gateway": gateway},
    }
    if quirks.get("supportsUsageInStreaming", True):
        body["stream_options"] = {"include_usage": True}
    if quirks.get("supportsStore"):
        body["store"] = False
    if quirks.get("zaiToolStream") and context.tools:
        body["tool_stream"] = True
    if model.reasoning:
        body |= _build_thinking_fields(route)
    return HttpRequest(
        f"{model.base_url}/chat/completions", _build_affinity_headers(quirks, context), body
    )


def build_common_fields(route: Route, context: ModelContext) -> JsonObject:
    params, choice = route.params, route.params.tool_choice
    body = {
        "model": route.model.id,
        "stream": True,
        "temperature": params.temperature,
        "top_p": params.top_p,
        "frequency_penalty": params.frequency_penalty,
        "presence_penalty": params.presence_penalty,
        "stop": params.stop,
    }
    if not context.tools:
        return body
    named_tool_choice = {"type": "function", "function": {"name": choice}}
    return body | {
        "tools": [{"type": "function", "function": tool} for tool in context.tools],
        "tool_choice": choice
        if choice in (None, "auto", "none", "required")
        else named_tool_choice,
        "parallel_tool_calls": params.parallel_tool_calls,
    }


def build_messages(
    context: ModelContext,
    quirks: Compat,
    convert_assistant: Callable[[AssistantMessage, Compat], JsonObject],
    system_role: str = "system",
) -> list[Any]:
    system = [{"role": system_role, "content": context.system}] if context.system else []
    convert = partial(_convert_messages, quirks=quirks, convert_assistant=convert_assistant)
    return [*system, *context.encode_prefix(convert), *convert(context.recent_messages)]


def _convert_messages(
    messages: Sequence[ModelMessage],
    quirks: Compat,
    convert_assistant: Callable[[AssistantMessage, Compat], JsonObject],
) -> list[JsonObject]:
    converted: list[JsonObject] = []
    # A tool message can hold only text, so its images follow in a user message.
    pending_image_blocks: list[Text | Image] = []

    def add_user_message(blocks: Sequence[Text | Image]) -> None:
        if (
            quirks.get("requiresAssistantAfterToolResult")
            and converted
            and converted[-1]["role"] == "tool"
        ):
            converted.append({"role": "assistant", "content": "I have the results."})
        is_text_only = Image not in map(type, blocks)
        converted.append(
            {
                "role": "user",
                "content": extract_text(blocks) if is_text_only else _convert_blocks(blocks),
            }
        )

    message: ModelMessage | None
    for message in (*messages, None):
        if isinstance(message, ToolResultMessage):
            converted.append(_convert_tool_result(message, quirks))
            if images := [block for block in message.content if isinstance(block, Image)]:
                pending_image_blocks += [
                    Text(f"From the result of call {message.tool_call_id}:"),
                    *images,
                ]
            continue
        if pending_image_blocks:
            add_user_message(pending_image_blocks)
            pending_image_blocks = []
        if isinstance(message, UserMessage):
            add_user_message(get_content_blocks(message))
        elif message and (
            (reply := convert_assistant(message, quirks))["content"] or "tool_calls" in reply
        ):
            converted.append(reply)
    return converted


def _convert_tool_result(message: ToolResultMessage, quirks: Compat) -> JsonObject:
    text = extract_text(message.content)
    if not text:
        text = "(see the image below)" if has_image(message) else NO_OUTPUT
    result = {"role": "tool", "tool_call_id": message.tool_call_id, "content": text}
    if quirks.get("requiresToolResultName"):
        result["name"] = message.tool_name
    return result


def convert_assistant_message(message: AssistantMessage, quirks: Compat) -> JsonObject:
    reply: JsonObject = {"role": "assistant", "content": extract_text(message.content) or None}
    if quirks.get("requiresReasoningContentOnAssistantMessages"):
        reply["reasoning_content"] = ""
    for block in message.content:
        if isinstance(block, Thinking):
            _add_thinking(reply, block, quirks)
        elif not isinstance(block, Text):
            function = {"name": block.name, "arguments": encode_json(block.arguments)}
            call = {"id": block.id, "type": "function", "function": function}
            reply.setdefault("tool_calls", []).append(call)
            match block.thought_signature and try_decode_json(block.thought_signature, dict):
                case {"type": _} as detail:  # an OpenRouter signature saved by Travis234
                    reply.setdefault("reasoning_details", []).append(detail)
                case dict(extra):
                    call["extra_content"] = extra
    return reply


def _add_thinking(reply: JsonObject, block: Thinking, quirks: Compat) -> None:
    signature = block.thinking_signature
    if quirks.get("requiresThinkingAsText"):
        reply["content"] = "\n\n".join(filter(None, [block.thinking, reply["content"]]))
    elif signature == OPENING_TAG:
        reply["content"] = f"{OPENING_TAG}{block.thinking}{CLOSING_TAG}\n\n{reply['content'] or ''}"
    elif signature in THINKING_FIELDS:
        reply[signature] = reply.get(signature, "") + block.thinking
    elif details := try_decode_json(signature, list):
        reply.setdefault("reasoning_details", []).extend(details)


def _convert_blocks(blocks: Sequence[Text | Image]) -> list[JsonObject]:
    return [
        {"type": "text", "text": block.text}
        if isinstance(block, Text)
        else {"type": "image_url", "image_url": {"url": build_data_url(block)}}
        for block in blocks
    ]


def _add_cache_breakpoints(messages: list[Any], route: Route) -> None:
    for message in (m for m in (*messages[:1], *messages[-1:]) if isinstance(m, dict)):
        if message["content"] and isinstance(message["content"], str):
            message["content"] = _convert_blocks([Text(message["content"])])
        if message["content"]:
            message["content"][-1]["cache_control"] = build_cache_control(route)


def _build_affinity_headers(quirks: Compat, context: ModelContext) -> dict[str, str]:
    if not quirks.get("sendSessionAffinityHeaders"):
        return {}
    header_names = {
        "openai": ["session_id", "x-client-request-id", "x-session-affinity"],
        "openai-nosession": ["x-client-request-id", "x-session-affinity"],
        "openrouter": ["x-session-id"],
    }
    return dict.fromkeys(
        header_names[quirks.get("sessionAffinityFormat", "openai")], compute_cache_key(context)
    )


def _build_thinking_fields(route: Route) -> JsonObject:
    quirks, reasoning_effort, thinking_enabled = (
        route.model.quirks,
        get_reasoning_effort(route),
        route.thinking != "off",
    )
    effort_fields = (
        {"reasoning_effort": reasoning_effort}
        if quirks.get("supportsReasoningEffort", True)
        else {}
    )
    thinking_toggle = {"type": "enabled" if thinking_enabled else "disabled"}
    nested_effort_fields = {"reasoning": reasoning_effort and {"effort": reasoning_effort}}
    fields_by_format: dict[str, JsonObject] = {
        "openai": effort_fields,
        "openrouter": nested_effort_fields,
        "ant-ling": nested_effort_fields,
        "deepseek": {"thinking": thinking_toggle} | effort_fields,
        "zai": {
            "thinking": thinking_toggle | ({"clear_thinking": False} if thinking_enabled else {})
        }
        | effort_fields,
        "together": {"reasoning": {"enabled": thinking_enabled}} | effort_fields,
        "qwen": {"enable_thinking": thinking_enabled},
        "qwen-chat-template": {"chat_template_kwargs": {"enable_thinking": thinking_enabled}},
        "chat-template": {
            "chat_template_kwargs": _build_template_arguments(
                quirks, thinking_enabled, reasoning_effort
            )
            or None
        },
        "string-thinking": {"thinking": reasoning_effort or "none"},
    }
    return fields_by_format[quirks.get("thinkingFormat", "openai")]


def _build_template_arguments(
    quirks: Compat, thinking_enabled: bool, reasoning_effort: str | None
) -> JsonObject:
    def substitute_variable(value: Any) -> Any:
        if not (isinstance(value, dict) and "$var" in value):
            return value
        if value.get("omitWhenOff") and not thinking_enabled:
            return None
        return thinking_enabled if value["$var"] == "thinking.enabled" else reasoning_effort

    return omit_none(
        **{k: substitute_variable(v) for k, v in quirks.get("chatTemplateKwargs", {}).items()}
    )
