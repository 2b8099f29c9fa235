"""Scripted replies for every provider API, and a model client that requests them.

A reply is a list of strings, `ThinkingPart`s and `ToolCallPart`s, which is converted to events.
"""

import json
import socket
import struct
from collections import namedtuple
from itertools import zip_longest
from zlib import crc32

import pytest
from msgspec.structs import replace

from travis.actors.core.model_actor import CompletionRequest, RetrySettings, create_model_actor
from travis.actors.providers.catalog.registry import API_MODULES
from travis.actors.providers.response_builder import ResponseBuilder
from travis.actors.providers.types import (
    BEDROCK,
    Model,
    ModelContext,
    RequestHooks,
    Route,
    ToolSpec,
)
from travis.actors.types.messages import make_user_message
from travis.mailbox.actor_mailbox import Mailbox
from travis.supervisor.tree import Supervisor, run_supervisor

ThinkingPart = namedtuple("Thought", "text signature")
ToolCallPart = namedtuple("Use", "id name arguments")
API_KEY = "key-0123456789-Secret"
READ_TOOL_SPEC = ToolSpec("read", "Read a file.", {"type": "object", "properties": {"path": {}}})
parametrize_apis = pytest.mark.parametrize("api", API_MODULES)


def restrict_to_loopback(monkeypatch):
    """Fail the test if it resolves a host other than loopback."""
    look_up = socket.getaddrinfo

    def resolve_loopback_only(host, *args, **options):
        assert host in ("127.0.0.1", b"127.0.0.1", "localhost", b"localhost"), host
        return look_up(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")


def make_server_route(server, api, *, thinking="off", params=None, **fields):
    fields = {"id": "m", "provider": "test", "input": ("text", "image")} | fields
    route = Route(Model(api=api, base_url=server.url, **fields), API_KEY, thinking=thinking)
    return replace(route, params=params) if params else route


async def request_completion(
    route, messages=None, *, tools=(READ_TOOL_SPEC,), recorded_events=None, hooks=None, retry=None
):
    emit = (lambda event: None) if recorded_events is None else recorded_events.append
    box, context = (
        Mailbox("model"),
        ModelContext("Be brief.", messages or [make_user_message("hi")], tools),
    )
    async with run_supervisor(
        Supervisor("t", [create_model_actor(box, retry or RetrySettings(base_delay_ms=0), emit)])
    ):
        return await box.ask(
            CompletionRequest(
                route, context, ResponseBuilder(route.model, emit), hooks or RequestHooks()
            ),
            60,
        )


def serve_responses(server, *handlers):
    """Serve the responses in order, repeating the last. Return the list that collects requests."""
    recorded_requests = []

    def serve_next_response(exchange):
        recorded_requests.append(RecordedRequest(exchange.path, exchange.headers, exchange.body))
        handlers[min(len(recorded_requests), len(handlers)) - 1](exchange)

    server.script = serve_next_response
    return recorded_requests


RecordedRequest = namedtuple("Served", "path headers body")


def make_reply_handler(api, *parts, truncated=False):
    return make_event_handler(api, build_reply_events(api, parts, truncated))


def make_event_handler(api, events):
    kind = "application/vnd.amazon.eventstream" if api == BEDROCK else "text/event-stream"
    return lambda exchange: exchange.send_body(encode_events(api, events), content_type=kind)


def make_error_handler(status, message, **headers):
    body = json.dumps({"error": {"message": message}}).encode()
    return lambda exchange: exchange.send_body(body, status, **headers)


def encode_events(api, events):
    if api == BEDROCK:
        return b"".join(encode_bedrock_frame(*next(iter(event.items()))) for event in events)
    texts = [e if isinstance(e, str) else json.dumps(e, ensure_ascii=False) for e in events]
    return "".join(f"data: {text}\r\n\r\n" for text in texts).encode()


def encode_bedrock_frame(event_type, payload):
    sort = "exception" if event_type.endswith("Exception") else "event"
    headers = b"".join(
        bytes([len(name)]) + name.encode() + b"\x07" + struct.pack(">H", len(text)) + text.encode()
        for name, text in {f":{sort}-type": event_type, ":message-type": sort}.items()
    )
    body = json.dumps(payload).encode()
    sizes = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    start = sizes + struct.pack(">I", crc32(sizes)) + headers + body
    return start + struct.pack(">I", crc32(start))


def build_reply_events(api, parts, truncated=False):
    """Return a reply that uses 100 input tokens, 20 cached tokens and 7 output tokens."""
    return _EVENT_BUILDERS[API_MODULES[api]](list(parts), truncated)


def make_overloaded_event(api):
    return {
        "openai_chat": {"error": {"message": "Overloaded", "code": 503}},
        "mistral": {"error": {"message": "Overloaded", "type": "service_unavailable"}},
        "anthropic": {
            "type": "error",
            "error": {"type": "overloaded_error", "message": "Overloaded"},
        },
        "openai_responses": {"type": "error", "code": "server_error", "message": "Overloaded"},
        "google": {"error": {"code": 503, "message": "Overloaded", "status": "UNAVAILABLE"}},
        "bedrock": {"serviceUnavailableException": {"message": "Overloaded"}},
    }[API_MODULES[api]]


def _interleave_argument_chunks(parts):
    """Split the arguments of all calls into 3-character chunks, and interleave them."""
    texts = {
        n: json.dumps(part.arguments)
        for n, part in enumerate(parts)
        if isinstance(part, ToolCallPart)
    }
    fragments = [[(n, t[at : at + 3]) for at in range(0, len(t), 3)] for n, t in texts.items()]
    return [fragment for row in zip_longest(*fragments) for fragment in row if fragment]


def _build_chat_events(parts, truncated, build_thinking_deltas=None):
    def build_reasoning_details(thought):
        text = {"type": "reasoning.text", "index": 0}
        tokens = [{"reasoning": c, "reasoning_details": [text | {"text": c}]} for c in thought.text]
        return [*tokens, {"reasoning_details": [text | {"signature": thought.signature}]}]

    deltas = []
    for index, part in enumerate(parts):
        if isinstance(part, ThinkingPart):
            deltas += (build_thinking_deltas or build_reasoning_details)(part)
        elif isinstance(part, ToolCallPart):
            call = {"index": index, "id": part.id, "function": {"name": part.name}}
            deltas.append({"tool_calls": [call]})
        else:
            deltas.append({"content": part})
    deltas += [
        {"tool_calls": [{"index": n, "function": {"arguments": t}}]}
        for n, t in _interleave_argument_chunks(parts)
    ]
    usage = {"prompt_tokens": 120, "completion_tokens": 7}
    return [
        *({"choices": [{"delta": delta}]} for delta in deltas),
        {"choices": [{"delta": {}, "finish_reason": "length" if truncated else "stop"}]},
        {"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": 20}}},
        "[DONE]",
    ]


def _build_mistral_events(parts, truncated):
    def build_thinking_chunks(thought):
        tokens = [{"type": "text", "text": thought.text}]
        return [
            {"content": [{"type": "thinking", "thinking": tokens, "signature": thought.signature}]}
        ]

    return _build_chat_events(parts, truncated, build_thinking_chunks)


def _build_anthropic_events(parts, truncated):
    def build_start_event(index, **block):
        return {"type": "content_block_start", "index": index, "content_block": block}

    def build_delta_event(index, **fragment):
        return {"type": "content_block_delta", "index": index, "delta": fragment}

    events = []
    for n, part in enumerate(parts):
        if isinstance(part, ThinkingPart):
            events += [
                build_start_event(n, type="thinking", thinking=""),
                build_delta_event(n, thinking=part.text),
            ]
            events.append(build_delta_event(n, type="signature_delta", signature=part.signature))
        elif isinstance(part, ToolCallPart):
            events.append(
                build_start_event(n, type="tool_use", id=part.id, name=part.name, input={})
            )
        else:
            events += [
                build_start_event(n, type="text", text=""),
                build_delta_event(n, type="text_delta", text=part),
            ]
    usage = {"input_tokens": 100, "cache_read_input_tokens": 20, "output_tokens": 1}
    ending = {"stop_reason": "max_tokens" if truncated else "end_turn"}
    return [
        {"type": "message_start", "message": {"id": "r", "usage": usage}},
        *events,
        *(
            build_delta_event(n, type="input_json_delta", partial_json=text)
            for n, text in _interleave_argument_chunks(parts)
        ),
        {"type": "message_delta", "delta": ending, "usage": {"output_tokens": 7}},
        {"type": "message_stop"},
    ]


def _build_responses_events(parts, truncated):
    def build_event(kind, index, **fields):
        return {"type": f"response.{kind}", "output_index": index, **fields}

    begun, done = [], []
    for n, part in enumerate(parts):
        if isinstance(part, ThinkingPart):
            item = {"type": "reasoning", "id": "rs_1", "summary": []}
            summary = [{"type": "summary_text", "text": part.text}]
            complete_item = {"summary": summary, "encrypted_content": part.signature}
            deltas = [build_event("reasoning_summary_text.delta", n, delta=part.text)]
        elif isinstance(part, ToolCallPart):
            item = {"type": "function_call", "id": f"fc_{n}", "call_id": part.id, "name": part.name}
            complete_item, deltas = {"arguments": json.dumps(part.arguments)}, []
        else:
            item = {"type": "message", "id": "msg_1", "content": [], "phase": "commentary"}
            complete_item = {"content": [{"type": "output_text", "text": part}]}
            deltas = [build_event("output_text.delta", n, delta=part)]
        begun += [build_event("output_item.added", n, item=item), *deltas]
        done.append(build_event("output_item.done", n, item=item | complete_item))
    usage = {"input_tokens": 120, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 20}}
    return [
        *begun,
        *(
            build_event("function_call_arguments.delta", n, delta=text)
            for n, text in _interleave_argument_chunks(parts)
        ),
        *done,
        {
            "type": f"response.{'incomplete' if truncated else 'completed'}",
            "response": {"usage": usage},
        },
    ]


def _build_google_events(parts, truncated):
    def convert_part(part):
        if isinstance(part, ThinkingPart):
            return {"text": part.text, "thought": True, "thoughtSignature": part.signature}
        if isinstance(part, ToolCallPart):
            call = {"name": part.name, "args": part.arguments}
            return {"functionCall": call | ({"id": part.id} if part.id else {})}
        return {"text": part}

    usage = {"promptTokenCount": 120, "cachedContentTokenCount": 20}
    usage |= {"candidatesTokenCount": 4, "thoughtsTokenCount": 3}
    return [
        *(
            {"candidates": [{"content": {"role": "model", "parts": [convert_part(p)]}}]}
            for p in parts
        ),
        {
            "candidates": [{"finishReason": "MAX_TOKENS" if truncated else "STOP"}],
            "usageMetadata": usage,
        },
    ]


def _build_bedrock_events(parts, truncated):
    def build_delta_event(index, **fragment):
        return {"contentBlockDelta": {"contentBlockIndex": index, "delta": fragment}}

    events = []
    for n, part in enumerate(parts):
        if isinstance(part, ThinkingPart):
            events.append(build_delta_event(n, reasoningContent={"text": part.text}))
            events.append(build_delta_event(n, reasoningContent={"signature": part.signature}))
        elif isinstance(part, ToolCallPart):
            call = {"name": part.name} | ({"toolUseId": part.id} if part.id else {})
            events.append(
                {"contentBlockStart": {"contentBlockIndex": n, "start": {"toolUse": call}}}
            )
        else:
            events.append(build_delta_event(n, text=part))
    return [
        {"messageStart": {"role": "assistant"}},
        *events,
        *(
            build_delta_event(n, toolUse={"input": text})
            for n, text in _interleave_argument_chunks(parts)
        ),
        {"messageStop": {"stopReason": "max_tokens" if truncated else "end_turn"}},
        {
            "metadata": {
                "usage": {"inputTokens": 100, "outputTokens": 7, "cacheReadInputTokens": 20}
            }
        },
    ]


_EVENT_BUILDERS = {
    "openai_chat": _build_chat_events,
    "mistral": _build_mistral_events,
    "anthropic": _build_anthropic_events,
    "openai_responses": _build_responses_events,
    "google": _build_google_events,
    "bedrock": _build_bedrock_events,
}


def collect_strings(document):
    """Every string value of a JSON document, in order."""
    if isinstance(document, dict | list):
        values = document.values() if isinstance(document, dict) else document
        return [text for value in values for text in collect_strings(value)]
    return [document] if isinstance(document, str) else []
