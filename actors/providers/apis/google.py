"""Google's generateContent, through the Gemini API or Vertex AI."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec

from travis.actors.providers.catalog.capabilities import get_reasoning_effort, get_thinking_budget
from travis.actors.providers.errors import make_early_stop_error, make_stream_error
from travis.actors.providers.message_conversion import (
    NO_OUTPUT,
    JsonObject,
    encode_json,
    get_optional_output_limit,
    group_turns,
    omit_none,
)
from travis.actors.providers.response_builder import BlockKind, ResponseBuilder, TokenCount
from travis.actors.providers.types import VERTEX, HttpRequest, ModelContext, Route
from travis.actors.types.messages import (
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

# The signature that Google documents for a tool call that another model made.
PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"
# CONTINUATION is the limit of one request, which may be lower than `maxOutputTokens`.
_TRUNCATING_FINISH_REASONS = ("MAX_TOKENS", "CONTINUATION")
_RETRYABLE_FINISH_REASONS = (
    "MALFORMED_FUNCTION_CALL",
    "MALFORMED_RESPONSE",
    "UNEXPECTED_TOOL_CALL",
    "OTHER",
)


def build_request(route: Route, context: ModelContext) -> HttpRequest:
    params = route.params
    is_gemini_3_or_later = not re.search(r"gemini-[12]\b|gemma", route.model.id)

    def convert_messages(messages: Sequence[ModelMessage]) -> list[JsonObject]:
        grouped_turns = group_turns(
            messages, lambda message: _convert_message(message, is_gemini_3_or_later, route)
        )
        return [
            *_convert_turn(is_assistant, parts, is_gemini_3_or_later)
            for is_assistant, parts in grouped_turns
        ]

    declarations = [
        {"name": t.name, "description": t.description, "parametersJsonSchema": t.parameters}
        for t in context.tools
    ]
    body = {
        "contents": [
            *context.encode_prefix(convert_messages),
            *convert_messages(context.recent_messages),
        ],
        "systemInstruction": {"parts": [{"text": context.system}]} if context.system else None,
        "tools": [{"functionDeclarations": declarations}] if declarations else None,
        "toolConfig": _build_tool_config(params.tool_choice) if declarations else None,
        "generationConfig": omit_none(
            temperature=params.temperature,
            topP=params.top_p,
            maxOutputTokens=get_optional_output_limit(route),
            stopSequences=params.stop,
            seed=params.seed,
            frequencyPenalty=params.frequency_penalty,
            presencePenalty=params.presence_penalty,
            thinkingConfig=_build_thinking_config(route, is_gemini_3_or_later)
            if route.model.reasoning
            else None,
        ),
    }
    name = quote(route.model.id.removeprefix("models/"), safe="@")
    return HttpRequest(
        f"{_get_base_url(route)}/models/{name}:streamGenerateContent?alt=sse", {}, body
    )


def _get_base_url(route: Route) -> str:
    base_url = route.model.base_url
    if route.model.api != VERTEX:
        return base_url if urlsplit(base_url).path else f"{base_url}/v1beta"
    location = route.variables.get("GOOGLE_CLOUD_LOCATION", "global")
    if base_url == f"https://{location}-aiplatform.googleapis.com":
        if location == "global" or route.key:
            base_url = "https://aiplatform.googleapis.com"
        elif location in ("us", "eu"):
            base_url = f"https://aiplatform.{location}.rep.googleapis.com"
    project = route.variables.get("GOOGLE_CLOUD_PROJECT", "")
    project_path = "" if route.key else f"/projects/{quote(project)}/locations/{quote(location)}"
    return f"{base_url.removesuffix('/v1')}/v1{project_path}/publishers/google"


def _build_thinking_config(route: Route, is_gemini_3_or_later: bool) -> JsonObject:
    default_format = "level" if is_gemini_3_or_later else "budget"
    uses_levels = route.model.quirks.get("thinkingConfig", default_format) == "level"
    if route.thinking == "off":
        return {"thinkingLevel": "MINIMAL"} if uses_levels else {"thinkingBudget": 0}
    if uses_levels:
        return {
            "includeThoughts": True,
            "thinkingLevel": (get_reasoning_effort(route) or "").upper(),
        }
    return {"includeThoughts": True, "thinkingBudget": get_thinking_budget(route)}


def _build_tool_config(choice: str | None) -> JsonObject | None:
    mode = {"auto": "AUTO", "none": "NONE", "required": "ANY"}.get(choice or "")
    config = {"mode": mode} if mode else {"mode": "ANY", "allowedFunctionNames": [choice]}
    return {"functionCallingConfig": config} if choice else None


def _convert_turn(
    is_assistant: bool, parts: list[JsonObject], is_gemini_3_or_later: bool
) -> list[JsonObject]:
    first_call = next((part for part in parts if "functionCall" in part), None)
    if is_gemini_3_or_later and first_call:
        first_call.setdefault("thoughtSignature", PLACEHOLDER_SIGNATURE)
    # Google rejects a turn with other parts after tool results, such as a prompt after an abort.
    results = [part for part in parts if "functionResponse" in part]
    other_parts = [part for part in parts if "functionResponse" not in part]
    return [
        {"role": "model" if is_assistant else "user", "parts": group}
        for group in (results, other_parts)
        if group
    ]


def _convert_message(
    message: ModelMessage, is_gemini_3_or_later: bool, route: Route
) -> Iterator[JsonObject | None]:
    include_call_ids = is_gemini_3_or_later and route.model.api != VERTEX
    if not isinstance(message, ToolResultMessage):
        yield from (
            _convert_block(block, include_call_ids) for block in get_content_blocks(message)
        )
        return
    images = [
        _convert_block(block, include_call_ids)
        for block in message.content
        if isinstance(block, Image)
    ]
    result = omit_none(
        id=message.tool_call_id if include_call_ids else None,
        name=message.tool_name,
        response={
            "error" if message.is_error else "output": extract_text(message.content) or NO_OUTPUT
        },
        parts=images if is_gemini_3_or_later and images else None,
    )
    yield {"functionResponse": result}
    if not is_gemini_3_or_later:
        yield from images


def _convert_block(
    block: Text | Thinking | Image | ToolCall, include_call_ids: bool
) -> JsonObject | None:
    match block:
        case Text(text, signature) if text or signature:
            return omit_none(text=text, thoughtSignature=signature)
        case Thinking(text, signature) if signature:
            return {"text": text, "thought": True, "thoughtSignature": signature}
        case Image(data, mime_type):
            return {"inlineData": {"mimeType": mime_type, "data": data}}
        case ToolCall(id, name, arguments, signature):
            call = omit_none(id=id if include_call_ids else None, name=name, args=arguments)
            return omit_none(functionCall=call, thoughtSignature=signature)
    return None


class _CamelCaseStruct(msgspec.Struct, rename="camel"):
    pass


class _FunctionCall(_CamelCaseStruct):
    id: str = ""
    name: str = ""
    args: JsonObject | None = None


class _Part(_CamelCaseStruct):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _FunctionCall | None = None


class _Content(_CamelCaseStruct):
    parts: list[_Part] | None = None


class _Candidate(_CamelCaseStruct):
    content: _Content | None = None
    finish_reason: str | None = None


class _Usage(_CamelCaseStruct):
    prompt_token_count: TokenCount = 0
    cached_content_token_count: TokenCount = 0
    candidates_token_count: TokenCount = 0
    thoughts_token_count: TokenCount = 0


class _Chunk(_CamelCaseStruct):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Usage | None = None
    prompt_feedback: JsonObject | None = None
    response_id: str | None = None
    model_version: str | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


def create_event_handler(builder: ResponseBuilder) -> Callable[[str], bool]:
    """Return the event handler. The API has no final event: a finish reason completes a reply."""
    kinds: list[BlockKind] = []

    def append_part(response_part: _Part) -> None:
        call, signature = response_part.function_call, response_part.thought_signature
        if not (call or response_part.text or signature):
            return
        kind: BlockKind = "toolcall" if call else "thinking" if response_part.thought else "text"
        if (
            call
            or kinds[-1:] != [kind]
            or (signature and builder.get_or_create_part(len(kinds), kind).signature)
        ):
            kinds.append(kind)
        part = builder.get_or_create_part(len(kinds), kind)
        part.signature = signature or part.signature
        if call:
            part.id, part.name = call.id, call.name
        if text := encode_json(call.args or {}) if call else response_part.text:
            builder.append_delta(len(kinds), kind, text)

    def handle_event(data: str) -> bool:
        chunk = _decode_chunk(data)
        if chunk.error:
            raise make_stream_error(chunk.error)
        _record_metadata(builder, chunk)
        for candidate in (chunk.candidates or [])[:1]:
            for response_part in (candidate.content or _Content()).parts or ():
                append_part(response_part)
            if reason := candidate.finish_reason:
                if reason not in ("STOP", *_TRUNCATING_FINISH_REASONS):
                    raise make_early_stop_error(
                        reason, retryable=reason in _RETRYABLE_FINISH_REASONS
                    )
                builder.stop_reason = "stop" if reason == "STOP" else "length"
        return False

    return handle_event


def _record_metadata(builder: ResponseBuilder, chunk: _Chunk) -> None:
    builder.response_id = chunk.response_id or builder.response_id
    builder.response_model = chunk.model_version or builder.response_model
    if (usage := chunk.usage_metadata) and usage.prompt_token_count:
        cached_tokens = usage.cached_content_token_count
        output_tokens = usage.candidates_token_count + usage.thoughts_token_count
        uncached_tokens = max(0, usage.prompt_token_count - cached_tokens)
        builder.usage = Usage(
            uncached_tokens, output_tokens, cached_tokens, reasoning=usage.thoughts_token_count
        )
    if block_reason := (chunk.prompt_feedback or {}).get("blockReason"):
        raise make_early_stop_error(f"the prompt was blocked ({block_reason})", retryable=False)
