"""Test stream parsing, retries and usage accounting for every provider API."""

import json
import socket
import threading
import time
from contextlib import suppress
from email.utils import formatdate

import msgspec
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from support import get_fixture_path
from support.provider_apis import (
    API_KEY,
    ThinkingPart,
    ToolCallPart,
    build_reply_events,
    collect_strings,
    encode_events,
    make_error_handler,
    make_event_handler,
    make_overloaded_event,
    make_reply_handler,
    make_server_route,
    parametrize_apis,
    request_completion,
    serve_responses,
)
from travis.actors.core.model_actor import (
    OUTAGE_DIAGNOSTICS,
    OVERFLOW_DIAGNOSTICS,
    CompletionRequest,
    ModelClient,
    RetrySettings,
    call_with_retries,
)
from travis.actors.providers import transport
from travis.actors.providers.apis import anthropic, bedrock, google, openai_chat, openai_responses
from travis.actors.providers.apis.aws_event_stream import EventStreamDecoder
from travis.actors.providers.errors import get_provider_limit, make_http_error
from travis.actors.providers.params import GenerationParams
from travis.actors.providers.response_builder import ResponseBuilder
from travis.actors.providers.types import (
    ANTHROPIC,
    BEDROCK,
    CHAT,
    GOOGLE,
    MISTRAL,
    RESPONSES,
    VERTEX,
    Model,
    ModelContext,
    ProviderError,
    Rates,
    RequestHooks,
)
from travis.actors.types.events import Notice, RetryEnd, RetryStart
from travis.actors.types.messages import (
    AssistantMessage,
    Image,
    Text,
    ToolResultMessage,
    Usage,
    extract_text,
    make_user_message,
)

A, B = (
    ToolCallPart("aaaaaaaa1", "read", {"path": "first.py"}),
    ToolCallPart("bbbbbbbb2", "ls", {"path": "sécond"}),
)


def append_tool_results(reply):
    results = [ToolResultMessage(call.id, call.name, [Text("ok")]) for call in reply.calls]
    return [make_user_message("hi"), reply, *results]


def make_partial_response(api):
    events = build_reply_events(api, ["Half a rep"])
    return events[: next(n for n, event in enumerate(events) if "Half" in str(event)) + 1]


@parametrize_apis
async def test_interleaved_tool_calls_stay_separate_and_ordered(server, api):
    serve_responses(server, make_reply_handler(api, "Looking.", A, B))
    reply = await request_completion(make_server_route(server, api))
    assert [(call.id, call.name, call.arguments) for call in reply.calls] == [A, B]
    assert (extract_text(reply.content), reply.stop_reason) == ("Looking.", "toolUse")


@parametrize_apis
@pytest.mark.parametrize("given_id", [None, "same00000"])
async def test_call_without_unique_id_gets_generated_id(server, api, given_id):
    served = serve_responses(server, make_reply_handler(api, A._replace(id=given_id)))
    route = make_server_route(server, api)
    history = append_tool_results(await request_completion(route))
    history += append_tool_results(await request_completion(route, history))
    ids = [message.tool_call_id for message in history if isinstance(message, ToolResultMessage)]
    assert all(ids) and len(set(ids)) == 2
    await request_completion(route, history)
    sent = collect_strings(served[-1].body)
    if api == MISTRAL:
        ids = [m["tool_call_id"] for m in served[-1].body["messages"] if m["role"] == "tool"]
    assert [sent.count(one) for one in ids] == [0 if api == VERTEX else 2] * 2


@parametrize_apis
async def test_unknown_events_are_ignored(server, api):
    blanks = [{}, {"choices": []}, {"candidates": []}, {"type": "ping"}, {"novel": {"a": 1}}]
    blanks = [{"novelEvent": blank} for blank in blanks] if api == BEDROCK else blanks
    first, *rest = build_reply_events(api, ["Hello."])
    serve_responses(server, make_event_handler(api, [*blanks, first, *blanks, *rest]))
    assert (
        extract_text((await request_completion(make_server_route(server, api))).content) == "Hello."
    )


@parametrize_apis
async def test_usage_is_counted_once_and_priced(server, api):
    serve_responses(server, make_reply_handler(api, "Hello."))
    usage = (await request_completion(make_server_route(server, api, cost=Rates(10, 100, 1)))).usage
    assert (usage.input, usage.cache_read, usage.output, usage.total_tokens) == (100, 20, 7, 127)
    assert usage.cost.total == pytest.approx((1000 + 700 + 20) / 1e6)


@pytest.mark.parametrize("repeated", [False, True])
async def test_usage_inside_choice_is_counted_once(server, repeated):
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 15, "cost": 0.5}
    choice = {"delta": {"content": "Hi"}, "finish_reason": "stop", "usage": usage}
    events = [{"choices": [choice]}, *([{"usage": usage}] if repeated else []), "[DONE]"]
    serve_responses(server, make_event_handler(CHAT, events))
    used = (await request_completion(make_server_route(server, CHAT, cost=Rates(1, 1)))).usage
    assert (used.input, used.output, used.cost.total) == (9, 6, 0.5)


@parametrize_apis
async def test_output_limit_sets_length_stop_reason(server, api):
    serve_responses(server, make_reply_handler(api, "Hel", truncated=True))
    assert (await request_completion(make_server_route(server, api))).stop_reason == "length"


@parametrize_apis
async def test_overload_during_stream_is_retried_and_partial_reply_dropped(server, api):
    failing, seen = (
        make_event_handler(api, [*make_partial_response(api), make_overloaded_event(api)]),
        [],
    )
    serve_responses(server, failing, make_reply_handler(api, "Whole."))
    assert (
        extract_text(
            (await request_completion(make_server_route(server, api), recorded_events=seen)).content
        )
        == "Whole."
    )
    assert RetryEnd(True, 1) in seen

    served = serve_responses(server, failing)
    reply = await request_completion(make_server_route(server, api))
    assert (len(served), reply.content, reply.diagnostics) == (4, [], OUTAGE_DIAGNOSTICS)
    assert reply.error_message == "The provider failed: Overloaded."


@parametrize_apis
@pytest.mark.parametrize("how", ["ends", "breaks", "goes silent"])
async def test_partial_reply_is_an_error(server, api, how):
    over, half = threading.Event(), encode_events(api, make_partial_response(api))

    def interrupt_stream(exchange):
        kind = "application/vnd.amazon.eventstream" if "bedrock" in api else "text/event-stream"
        length = len(half) + (how != "ends")
        exchange.send_body(half, content_type=kind, content_length=length, connection="close")
        if how == "goes silent":
            over.wait(60)

    serve_responses(server, interrupt_stream)
    params = GenerationParams(timeout_seconds=0.05 if how == "goes silent" else 60)
    seen, once = [], RetrySettings(max_retries=1, base_delay_ms=0)
    reply = await request_completion(
        make_server_route(server, api, params=params), recorded_events=seen, retry=once
    )
    over.set()
    assert (reply.stop_reason, reply.content, reply.diagnostics) == (
        "error",
        [],
        OUTAGE_DIAGNOSTICS,
    )
    assert {"ends": "closed before", "breaks": "connection failed", "goes silent": "sent no data"}[
        how
    ] in str(reply)
    assert sum(isinstance(event, RetryStart) for event in seen) == 1


@parametrize_apis
async def test_retry_after_delay_is_reported_and_cancellable(server, api):
    class Seen(list):
        def append(self, event):
            super().append(event)
            scope.cancel()

    served, seen = (
        serve_responses(server, make_error_handler(429, "Slow down", retry_after=30)),
        Seen(),
    )
    with trio.CancelScope() as scope:
        await request_completion(make_server_route(server, api), recorded_events=seen)
    assert (len(served), seen[0].delay_ms) == (1, 30_000)


@parametrize_apis
async def test_long_retry_after_ends_turn_with_retry_time(server, api):
    later = time.time() + 7200
    served = serve_responses(
        server, make_error_handler(429, "Quota", retry_after=formatdate(later, usegmt=True))
    )
    reply = await request_completion(make_server_route(server, api))
    times = [time.strftime("%H:%M", time.localtime(later + lag)) for lag in (-2, 0, 60)]
    assert len(served) == 1
    assert any(reply.error_message.endswith(f"{when}.") for when in times)


@pytest.mark.parametrize(
    ("headers", "body", "waits"),
    [
        ({}, b"", [2, 4, 8]),
        ({"retry-after": "3"}, b"", [3, 4, 8]),
        ({"retry-after": "nan"}, b"", [2, 4, 8]),
        ({"retry-after-ms": "5500"}, b"", [5.5, 5.5, 8]),
        ({}, b'{"error": {"details": [{"retryDelay": "37s"}]}}', [37, 37, 37]),
        ({}, b'{"error": {"code": "insufficient_quota"}}', []),
    ],
)
async def test_retry_delay_is_at_least_retry_after(autojump_clock, headers, body, waits):
    times = []

    async def record_attempt():
        times.append(trio.current_time())
        return make_http_error(429, headers, body, "url")

    await call_with_retries(record_attempt, RetrySettings(), lambda event: None)
    assert [times[n + 1] - times[n] for n in range(len(times) - 1)] == waits


@parametrize_apis
async def test_signed_thinking_is_unchanged_after_resume(server, api):
    odd = ThinkingPart(
        ' \x00\x1b[0m\u2028\x85 e\u0301 😀 sk-Abcdefghijklmnop1 "q"\r\n ', "c2ln+/=="
    )
    served = serve_responses(server, make_reply_handler(api, odd, A))
    route = make_server_route(server, api, reasoning=True, thinking="high")
    saved = msgspec.json.encode(await request_completion(route))
    await request_completion(
        route, append_tool_results(msgspec.json.decode(saved, type=AssistantMessage))
    )
    sent = collect_strings(served[-1].body)
    assert (sent.count(odd.text), sent.count(odd.signature)) == (1, 1)


@parametrize_apis
async def test_invalid_key_fails_without_retry_and_is_redacted(server, api):
    served = serve_responses(server, make_error_handler(401, f"Incorrect key {API_KEY}"))
    reply = await request_completion(make_server_route(server, api))
    assert (len(served), reply.diagnostics) == (1, None)
    assert "HTTP 401: Incorrect key [redacted]. Check the key" in reply.error_message


@pytest.mark.parametrize(("has_responded", "expected"), [(False, "unreachable"), (True, "outage")])
async def test_dropped_connection_is_an_outage_only_after_a_response(
    server, has_responded, expected
):
    def drop_connection(exchange):
        exchange.connection.shutdown(socket.SHUT_RDWR)

    client, route = transport.Transport(), make_server_route(server, CHAT)
    context = ModelContext("", [make_user_message("Hello")])
    for handler in [make_error_handler(400, "No.")] * has_responded + [drop_connection]:
        serve_responses(server, handler)
        with pytest.raises(ProviderError) as error_info:
            await client.stream(route, context, ResponseBuilder(route.model), RequestHooks())
    await client.aclose()
    assert get_provider_limit(error_info.value).kind == expected


async def test_unreachable_server_gets_one_quick_retry(server):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        server.url, seen = f"http://127.0.0.1:{unused.getsockname()[1]}/v1", []
        reply = await request_completion(
            make_server_route(server, CHAT), recorded_events=seen, retry=RetrySettings()
        )
    assert [event.delay_ms for event in seen if isinstance(event, RetryStart)] == [250]
    assert reply.error_message.startswith(f"Cannot reach {server.url}/chat/completions")
    assert "Connection refused" in reply.error_message


@pytest.mark.parametrize(
    ("message", "overflow"),
    [
        ("prompt is too long: 213462 tokens > 200000 maximum", True),
        ("Your input exceeds the context window of this model.", True),
        ("This model's maximum context length is 8192 tokens.", True),
        ("The input token count (1196265) exceeds the maximum number of tokens allowed", True),
        ("request (9000 tokens) exceeds the available context size (8192 tokens)", True),
        ("Input is too long for requested model.", True),
        ("Prompt has 9 tokens, too large for model with 8 maximum context length", True),
        ("Prompt exceeds max length", True),
        ("Range of input length should be [1, 129024]", True),
        ("decoded body exceeds 4194304 bytes", True),
        ("prompt has 9000 tokens, but the configured context size is 8192 tokens", True),
        ("max_tokens: 9999999 > 64000, which is the maximum allowed", False),
    ],
)
async def test_context_overflow_is_detected_in_status_or_stream(server, message, overflow):
    in_stream = make_event_handler(
        CHAT, [{"error": {"type": "invalid_request", "message": message}}]
    )
    for answer in (make_error_handler(400, message), in_stream):
        served = serve_responses(server, answer)
        reply = await request_completion(make_server_route(server, CHAT))
        assert (len(served), reply.diagnostics) == (1, OVERFLOW_DIAGNOSTICS if overflow else None)


def test_rate_limit_with_http_413_is_not_overflow():
    body = b'{"error": {"message": "Request too large: TPM", "code": "rate_limit_exceeded"}}'
    assert not make_http_error(413, {}, body, "url").context_overflow
    assert make_http_error(413, {}, b"<h1>Request Entity Too Large</h1>", "url").context_overflow


async def test_html_response_error_names_base_url(server):
    serve_responses(
        server, lambda exchange: exchange.send_body(b"<html>Hi", content_type="text/html")
    )
    assert (
        "Check the base URL"
        in (await request_completion(make_server_route(server, CHAT))).error_message
    )


async def test_endless_line_fails_at_size_limit(server, monkeypatch):
    monkeypatch.setattr(transport, "MAX_RESPONSE_BYTES", 10_000)
    serve_responses(server, lambda exchange: exchange.send_body(b"data: " + b"x" * 20_000))
    assert (
        "exceeds the limit"
        in (await request_completion(make_server_route(server, CHAT))).error_message
    )


async def test_hooks_modify_request_and_receive_response(server):
    async def modify_payload(body):
        body["tools"][0]["function"]["parameters"].clear()
        return body | {"extra": 1}

    async def modify_headers(sent):
        sent.update({"X-Trace": "t", "authorization": None})

    async def record_response(status, received):
        statuses.append((status, received["content-type"]))

    statuses, served = [], serve_responses(server, make_reply_handler(CHAT, "Hi"))
    await request_completion(
        make_server_route(server, CHAT),
        hooks=RequestHooks(modify_payload, modify_headers, record_response),
    )
    await request_completion(make_server_route(server, CHAT))
    hooked, plain = served
    assert (hooked.body["extra"], hooked.headers["x-trace"]) == (1, "t")
    assert "authorization" not in hooked.headers
    assert statuses == [(200, "text/event-stream")]
    assert plain.body["tools"][0]["function"]["parameters"]


@pytest.mark.parametrize("kind", ["text", "tool"])
@pytest.mark.parametrize(
    ("name", "api"),
    [("chat", CHAT), ("messages", ANTHROPIC), ("responses", RESPONSES)],
)
async def test_streams_captured_from_llama_cpp_parse(server, name, api, kind):
    captured = get_fixture_path(f"streams/llamacpp-{name}-{kind}.sse").read_bytes()
    serve_responses(server, lambda exchange: exchange.send_body(captured))
    reply = await request_completion(make_server_route(server, api))
    calls = [(call.name, call.arguments) for call in reply.calls]
    if kind == "text":
        assert (extract_text(reply.content), calls, reply.stop_reason) == ("Hello.", [], "stop")
    else:
        assert (calls, reply.stop_reason) == ([("read_file", {"path": "src/main.py"})], "toolUse")
    assert reply.usage.output and reply.usage.input + reply.usage.cache_read


_LEAVES = st.sampled_from([None, True, -1, 1.5, "", "text", [], [None], [{}], {}, {"a": []}])


def _with_a_change(document, data):
    if not (isinstance(document, dict | list) and document) or data.draw(st.integers(0, 4)) == 0:
        return data.draw(_LEAVES)
    keys = list(document) if isinstance(document, dict) else range(len(document))
    key, changed = data.draw(st.sampled_from(keys)), document.copy()
    changed[key] = _with_a_change(document[key], data)
    return changed


@pytest.mark.parametrize(
    ("api_module", "api"),
    [
        (openai_chat, CHAT),
        (openai_chat, MISTRAL),
        (anthropic, ANTHROPIC),
        (openai_responses, RESPONSES),
        (google, GOOGLE),
        (bedrock, BEDROCK),
    ],
)
@settings(max_examples=60)
@given(data=st.data())
def test_malformed_event_gives_provider_error_or_serializable_reply(api_module, api, data):
    events = build_reply_events(api, [ThinkingPart("hm", "sig"), "Hi", A])
    events = [next(iter(e.values())) for e in events] if api_module is bedrock else events
    builder = ResponseBuilder(Model("m"))
    read = api_module.create_event_handler(builder)
    with suppress(ProviderError, msgspec.DecodeError):
        for event in [_with_a_change(e, data) if data.draw(st.booleans()) else e for e in events]:
            read(event if event == "[DONE]" else json.dumps(event))
    saved = msgspec.json.encode(reply := builder.build_message())
    assert msgspec.json.decode(saved, type=AssistantMessage) == reply


@settings(max_examples=25)
@given(size=st.integers(1, 200), corrupt_index=st.integers(0, 400))
def test_aws_frames_match_botocore_and_corruption_is_detected(size, corrupt_index):
    from botocore.eventstream import EventStreamBuffer

    stream = bytearray(encode_events(BEDROCK, build_reply_events(BEDROCK, ["é", A])))
    expected, actual = EventStreamBuffer(), EventStreamDecoder()
    expected.add_data(bytes(stream))
    chunks = [stream[at : at + size] for at in range(0, len(stream), size)]
    assert [p for chunk in chunks for p in actual.feed(chunk)] == [
        m.payload.decode() for m in expected
    ]
    stream[corrupt_index] ^= 1
    with pytest.raises(ProviderError, match="corrupt"):
        list(EventStreamDecoder().feed(stream))


async def test_openrouter_byok_cost_includes_fee_and_upstream_cost(server):
    usage = {"cost": 0.05, "cost_details": {"upstream_inference_cost": 1}}
    usage |= {"completion_tokens": 9, "completion_tokens_details": {"reasoning_tokens": 4}}
    for own_key, total in ((True, 1.05), (False, 0.05)):
        serve_responses(
            server,
            make_event_handler(CHAT, [{"usage": usage | {"is_byok": own_key}}, "[DONE]"]),
        )
        used = (await request_completion(make_server_route(server, CHAT))).usage
        assert (used.cost.total, used.reasoning) == (total, 4)


async def test_failed_attempt_adds_cost_but_not_context_tokens(server):
    api = ANTHROPIC
    route = make_server_route(server, api, cost=Rates(input=1e6))
    serve_responses(
        server,
        make_event_handler(api, make_partial_response(api)),
        make_reply_handler(api, "Whole."),
    )
    usage = (await request_completion(route)).usage
    assert (usage.input, usage.cost.total) == (100, 200)


@parametrize_apis
async def test_interrupted_reply_cost_is_estimated(server, api):
    route = make_server_route(server, api, cost=Rates(input=1e6, output=1e6))
    serve_responses(server, make_event_handler(api, make_partial_response(api)))
    usage = (
        await request_completion(
            route, [make_user_message("word" * 90)], retry=RetrySettings(enabled=False)
        )
    ).usage
    assert usage.input >= 90 and usage.output >= 3
    assert usage.cost.total == usage.input + usage.output


@pytest.mark.parametrize("api", [CHAT, RESPONSES])
async def test_aborted_request_is_priced_and_rejected_request_is_free(server, api):
    route = make_server_route(server, api, cost=Rates(input=1e6, cache_read=1e5))
    earlier = AssistantMessage([Text("ok")], usage=Usage(input=100, cache_read=900))
    history = [make_user_message("word" * 1000), earlier, make_user_message("more" * 100)]
    builder, client = ResponseBuilder(route.model), ModelClient(RetrySettings(), lambda event: None)

    async def abort_request(status, headers):
        scope.cancel()
        await trio.lowlevel.checkpoint()

    serve_responses(server, make_event_handler(api, []))
    with trio.CancelScope() as scope:
        await client.complete(
            CompletionRequest(
                route, ModelContext("", history), builder, RequestHooks(response=abort_request)
            )
        )
    await client.transport.aclose()
    usage = builder.build_message("aborted").usage
    assert usage.cache_read == 1000 and 100 < usage.input < 150
    assert usage.cost.total == usage.input + 100

    serve_responses(server, lambda exchange: exchange.send_body(b"{}", 503))
    assert (await request_completion(route, history)).usage.cost.total == 0


async def test_missing_usage_is_estimated(server):
    chunk = {"choices": [{"delta": {"content": "word" * 10}, "finish_reason": "stop"}]}
    serve_responses(server, make_event_handler(CHAT, [chunk, "[DONE]"]))
    reply = await request_completion(make_server_route(server, CHAT, cost=Rates(output=1e6)))
    assert (reply.stop_reason, reply.usage.cost.total) == ("stop", 10)


async def test_call_fragments_with_different_ids_form_one_call(server):
    fragments = [{"name": "read", "arguments": '{"path"'}, {"arguments": ': "a"}'}]
    calls = [
        {"index": 0, "id": f"id{n}", "function": fragment} for n, fragment in enumerate(fragments)
    ]
    events = [{"choices": [{"delta": {"tool_calls": [call]}}]} for call in calls]
    serve_responses(server, make_event_handler(CHAT, [*events, "[DONE]"]))
    (call,) = (await request_completion(make_server_route(server, CHAT))).calls
    assert (call.name, call.arguments) == ("read", {"path": "a"})


@pytest.mark.parametrize(
    ("api", "error_message", "rejected_data"),
    [
        (ANTHROPIC, "Invalid `signature` in `thinking` block. The block is bound", "U0lH"),
        (BEDROCK, "Invalid `signature` in `thinking` block", "U0lH"),
        (RESPONSES, "The encrypted content gAAA could not be verified.", "U0lH"),
        (GOOGLE, "Corrupted thought signature.", "U0lH"),
        (ANTHROPIC, "At least one of the image dimensions exceed max allowed size", "UElD"),
        (CHAT, "No endpoints found that support image input", "UElD"),
    ],
)
async def test_rejected_content_is_omitted_from_later_requests(
    server, api, error_message, rejected_data
):
    route, seen = make_server_route(server, api), []
    serve_responses(server, make_reply_handler(api, ThinkingPart("Hm.", "U0lH"), A))
    history = [
        *append_tool_results(await request_completion(route)),
        make_user_message("see", [Image("UElD", "image/png")]),
    ]
    client = ModelClient(RetrySettings(), seen.append)

    async def send_history():
        return await client.complete(
            CompletionRequest(route, ModelContext("", history), ResponseBuilder(route.model))
        )

    serve_responses(server, make_error_handler(400, error_message))
    assert (await send_history()).failed  # the retry failed too, so nothing is omitted later
    served = serve_responses(
        server, make_error_handler(400, error_message), make_reply_handler(api, "Fine.")
    )
    assert [extract_text((await send_history()).content) for _ in range(2)] == ["Fine."] * 2
    await client.transport.aclose()
    retained = [
        {marker for marker in ("U0lH", "UElD") if marker in str(one.body)} for one in served
    ]
    assert retained == [{"U0lH", "UElD"}, *[{"U0lH", "UElD"} - {rejected_data}] * 2]
    assert [type(event) for event in seen] == ([Notice] if rejected_data == "UElD" else [])


async def test_oversized_token_count_is_malformed_reply(server):
    serve_responses(
        server, make_event_handler(CHAT, [{"usage": {"prompt_tokens": 10**400}}, "[DONE]"])
    )
    reply = await request_completion(make_server_route(server, CHAT, cost=Rates(1, 1)))
    assert "malformed" in reply.error_message
