"""Exercise a model with one tool call and its result, and report what works."""

from contextlib import aclosing
from typing import Literal, NamedTuple

import msgspec
import trio

from travis.actors.core.model_actor import CompletionRequest, ModelClient, RetrySettings
from travis.actors.providers.catalog.pricing import resolve_model_metadata
from travis.actors.providers.response_builder import ResponseBuilder
from travis.actors.providers.types import ModelContext, Route, ToolSpec
from travis.actors.types.events import Event, MessageUpdate
from travis.actors.types.messages import (
    AssistantMessage,
    ModelMessage,
    Text,
    ToolResultMessage,
    extract_text,
    make_user_message,
)
from travis.callbacks import ignore
from travis.text import format_count, truncate_to_line

_TOOL = ToolSpec(
    "get_code",
    "Return the code that is stored under a key.",
    {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]},
)
_KEY, _CODE = "doctor", "48151623"
_PROMPT = f'Call {_TOOL.name} with the key "{_KEY}". Then state the code in one sentence.'
# Providers cache only a prompt of a minimum length, so the system prompt has about 2,400 tokens.
_SYSTEM_PROMPT = "This line only makes the prompt long enough to be cached.\n" * 200
_MAX_OUTPUT_TOKENS = 2048


class ProbeResult(NamedTuple):
    name: str
    status: Literal["ok", "note", "FAIL"]
    detail: str


class _TimedReply(NamedTuple):
    message: AssistantMessage
    delta_seconds: list[float]  # from the request to each delta


async def probe_model(route: Route) -> list[ProbeResult]:
    route = await resolve_model_metadata(route)
    max_tokens = route.params.max_tokens or min(_MAX_OUTPUT_TOKENS, route.model.max_tokens)
    params = msgspec.structs.replace(route.params, max_tokens=max_tokens)
    route = msgspec.structs.replace(route, params=params)
    client = ModelClient(RetrySettings(enabled=False), ignore)
    prompt = make_user_message(_PROMPT)
    async with aclosing(client.transport):
        replies = [await _request_reply(client, route, [prompt])]
        if (first_message := replies[0].message).failed:
            return [ProbeResult("request", "FAIL", first_message.error_message or "")]
        if calls := first_message.calls:
            results = [ToolResultMessage(call.id, call.name, [Text(_CODE)]) for call in calls]
            replies.append(await _request_reply(client, route, [prompt, first_message, *results]))
    messages = [reply.message for reply in replies]
    return [
        _assess_streaming(replies),
        _assess_tools(messages),
        _assess_caching(messages),
        _assess_cost(messages, route),
    ]


async def _request_reply(
    client: ModelClient, route: Route, messages: list[ModelMessage]
) -> _TimedReply:
    start_time, delta_seconds = trio.current_time(), list[float]()

    def record_delta(event: Event) -> None:
        if isinstance(event, MessageUpdate) and event.delta:
            delta_seconds.append(trio.current_time() - start_time)

    context = ModelContext(_SYSTEM_PROMPT, messages, [_TOOL])
    request = CompletionRequest(route, context, ResponseBuilder(route.model, record_delta))
    return _TimedReply(await client.complete(request), delta_seconds)


def _assess_streaming(replies: list[_TimedReply]) -> ProbeResult:
    if all(len(reply.delta_seconds) < 2 for reply in replies):
        return ProbeResult("streaming", "note", "Each reply arrived as a single delta.")
    delta_seconds = [seconds for reply in replies for seconds in reply.delta_seconds]
    detail = f"{len(delta_seconds)} deltas, the first after {delta_seconds[0]:.1f} s"
    return ProbeResult("streaming", "ok", detail)


def _assess_tools(messages: list[AssistantMessage]) -> ProbeResult:
    calls, last_message = messages[0].calls, messages[-1]
    text = truncate_to_line(extract_text(last_message.content), 100)
    if not calls:
        detail = f'The model called no tool, so it cannot work as an agent. It replied: "{text}"'
    elif (calls[0].name, calls[0].arguments) != (_TOOL.name, {"key": _KEY}):
        call_text = truncate_to_line(f"{calls[0].name} {calls[0].arguments}", 100)
        detail = f"Expected a call of {_TOOL.name} with the key {_KEY}, got {call_text}."
    elif last_message.failed:
        detail = f"The request with the tool's result failed. {last_message.error_message}"
    elif _CODE not in extract_text(last_message.content):
        return ProbeResult("tools", "note", f'The reply ignored the result of the call: "{text}"')
    else:
        return ProbeResult("tools", "ok", "called the tool and used its result")
    return ProbeResult("tools", "FAIL", detail)


def _assess_caching(messages: list[AssistantMessage]) -> ProbeResult:
    if len(messages) < 2 or messages[-1].failed:
        return ProbeResult("caching", "note", "Not tested, because it needs two replies.")
    usage = messages[-1].usage
    detail = f"{usage.cache_read:,} of {usage.prompt_tokens:,} prompt tokens came from the cache"
    if usage.cache_read:
        return ProbeResult("caching", "ok", detail)
    return ProbeResult("caching", "note", f"{detail}. Some providers cache only longer prompts.")


def _assess_cost(messages: list[AssistantMessage], route: Route) -> ProbeResult:
    tokens = format_count(sum(message.usage.total_tokens for message in messages), "token")
    cost = sum(message.usage.cost.total for message in messages)
    if cost or route.model.cost:
        return ProbeResult("cost", "ok", f"${cost:.4f} for {tokens}")
    advice = 'To use --budget, set "cost" in models.json.'
    return ProbeResult("cost", "note", f"{tokens}, at an unknown price. {advice}")
