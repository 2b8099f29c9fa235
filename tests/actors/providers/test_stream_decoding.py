"""Test the incremental parsers of a reply, and the fields that single APIs add to it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from support.provider_apis import (
    API_KEY,
    ThinkingPart,
    ToolCallPart,
    make_event_handler,
    make_reply_handler,
    make_server_route,
    request_completion,
    serve_responses,
)
from support.providers import choose_test_route
from travis.actors.providers.apis.inline_thinking import InlineThinkingParser
from travis.actors.providers.apis.server_sent_events import ServerSentEventDecoder
from travis.actors.providers.types import ANTHROPIC, CHAT, GOOGLE, RESPONSES
from travis.actors.types.messages import (
    Text,
    Thinking,
    ToolResultMessage,
    make_user_message,
)


def split_into_chunks(data, size):
    return [data[offset : offset + size] for offset in range(0, len(data), size)]


@given(
    st.lists(st.text("a :é\u2028\x0c\n", min_size=1), max_size=4),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "\ufeff", ": comment\n", "event: ping\n\ndata:\n\n"]),
    st.integers(1, 30),
)
def test_events_are_independent_of_chunk_size_and_line_ending(events, newline, prefix, size):
    stream = prefix + "".join(
        "data: " + data.replace("\n", "\ndata: ") + "\nid: 1\n\n" for data in events
    )
    data, decoder = f"{stream}data: cut\n".replace("\n", newline).encode(), ServerSentEventDecoder()
    assert [*decoder.feed(chunk) for chunk in split_into_chunks(data, size)] == events


@pytest.mark.parametrize(
    ("content", "thinking", "text"),
    [
        ("\n<think>a < b</thin></think>\n\nHi </think>", "a < b</thin>", "Hi </think>"),
        ("<think></think>Hi", "", "Hi"),
        ("<think>cut </th", "cut </th", ""),
        (" Use <think>x</think>", "", " Use <think>x</think>"),
        ("<thinker>", "", "<thinker>"),
        (" <thi", "", " <thi"),
    ],
)
def test_inline_thinking_is_independent_of_chunk_size(content, thinking, text):
    for size in range(1, len(content) + 1):
        parser, texts_by_kind = InlineThinkingParser(), {"thinking": "", "text": ""}
        segments = [*parser.feed(chunk) for chunk in split_into_chunks(content, size)]
        for kind, segment in segments + parser.flush():
            texts_by_kind[kind] += segment
        assert texts_by_kind == {"thinking": thinking, "text": text}


async def test_inline_thinking_is_not_the_answer_and_is_sent_back(server):
    requests = serve_responses(server, make_reply_handler(CHAT, "<th", "ink>Hm.</thi", "nk>\nHi"))
    route = make_server_route(server, CHAT)
    reply = await request_completion(route)
    assert reply.content == [Thinking("Hm.", "<think>"), Text("Hi")]
    await request_completion(route, [make_user_message("a"), reply, make_user_message("b")])
    assert requests[-1].body["messages"][2]["content"] == "<think>Hm.</think>\n\nHi"


async def test_gemini_continuation_keeps_the_reply(server):
    candidate = {"content": {"parts": [{"text": "So far"}]}, "finishReason": "CONTINUATION"}
    serve_responses(server, make_event_handler(GOOGLE, [{"candidates": [candidate]}]))
    reply = await request_completion(make_server_route(server, GOOGLE))
    assert (reply.content, reply.stop_reason) == ([Text("So far")], "length")


async def test_claude_refusal_has_category_and_explanation(server):
    details = {"type": "refusal", "category": "cyber", "explanation": "Not allowed."}
    events = [
        {"type": "message_delta", "delta": {"stop_reason": "refusal", "stop_details": details}},
        {"type": "message_stop"},
    ]
    serve_responses(server, make_event_handler(ANTHROPIC, events))
    reply = await request_completion(make_server_route(server, ANTHROPIC))
    assert reply.error_message == "The provider ended the reply: refusal (cyber): Not allowed."


@pytest.mark.parametrize(
    ("has_call_item_id", "expected_ids"),
    [
        (True, {"reasoning": "rs_1", "message": "msg_1", "function_call": "fc_2"}),
        (False, {"message": None, "function_call": None}),
    ],
)
async def test_reasoning_item_is_replayed_with_all_ids(server, has_call_item_id, expected_ids):
    parts = ThinkingPart("Hm.", "c2ln"), "Next.", ToolCallPart("call_1", "read", {})
    requests = serve_responses(server, make_reply_handler(RESPONSES, *parts))
    route = make_server_route(server, RESPONSES, reasoning=True, thinking="low")
    reply = await request_completion(route)
    if not has_call_item_id:  # as an earlier release stored it
        reply.content[-1] = replace(reply.content[-1], thought_signature=None)
    history = [make_user_message("a"), reply, ToolResultMessage("call_1", "read", [])]
    await request_completion(route, history)
    items = requests[-1].body["input"][1:-1]
    assert {item["type"]: item.get("id") for item in items} == expected_ids


@pytest.mark.parametrize("model_id", ["kimi-k3", "minimax-m3", "gpt-6-luna"])
async def test_opencode_go_gets_one_session_id_for_each_conversation(server, monkeypatch, model_id):
    monkeypatch.setenv("OPENCODE_API_KEY", API_KEY)
    route = choose_test_route(provider="opencode-go", model=model_id)
    route = replace(route, model=replace(route.model, base_url=server.url))
    requests = serve_responses(server, make_reply_handler(route.model.api, "Done."))
    prompt = make_user_message("a")
    reply = await request_completion(route, [prompt])
    await request_completion(route, [prompt, reply, make_user_message("b")])
    await request_completion(route, [replace(prompt, timestamp=1)])
    first_id, second_id, other_id = (request.headers["x-opencode-session"] for request in requests)
    assert first_id == second_id != other_id
