"""Test that the prefix encoding cache does not change a request."""

import importlib

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.provider_apis import READ_TOOL_SPEC
from travis.actors.providers.catalog.registry import API_MODULES
from travis.actors.providers.encoding_cache import PrefixEncodingCache
from travis.actors.providers.message_conversion import adapt_messages
from travis.actors.providers.types import Model, ModelContext, Route
from travis.actors.types.messages import (
    AssistantMessage,
    Image,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    to_model_messages,
)

_BLOCKS = st.lists(st.sampled_from([Text("a"), Text(""), Image("AAAA", "image/png")]), max_size=2)
_TEXTS = st.lists(st.sampled_from([Text("b"), Text(" "), Thinking("c")]), max_size=2)
_IDS = st.lists(st.sampled_from(["x", "y", "not legal!"]), max_size=2, unique=True)
_STEP = st.tuples(st.sampled_from("ssssssurm"), _BLOCKS, _TEXTS, _IDS)


def build_request_body(api, model, context):
    api_module = importlib.import_module(f"travis.actors.providers.apis.{API_MODULES[api]}")
    return msgspec.json.encode(api_module.build_request(Route(model), context).body)


@pytest.mark.parametrize("api", API_MODULES)
@given(st.lists(_STEP, min_size=6, max_size=14))
def test_cached_request_equals_uncached_request(api, steps):
    quirks = {"cacheControlFormat": "anthropic", "requiresAssistantAfterToolResult": True}
    models = [
        Model(id=id, provider="p", api=api, base_url="http://127.0.0.1", **fields)
        for id, fields in [
            ("claude", {"input": ("text", "image"), "reasoning": True, "compat": quirks}),
            ("gemini-3", {}),
        ]
    ]
    prefix, history = PrefixEncodingCache(), [UserMessage("go")]
    for kind, blocks, text, ids in steps:
        if kind == "u":
            history.append(UserMessage(blocks))
        elif kind == "r":  # rewind to an earlier message
            history[max(len(history) - 2 * len(ids) - len(text), 1) :] = [UserMessage("again")]
        elif kind == "m":
            models.reverse()
        else:
            calls = [ToolCall(id, "read", {}) for id in ids]
            history.append(AssistantMessage([*text, *calls], api, "p", "claude"))
            history += [ToolResultMessage(id, "read", blocks) for id in ids]
        model, messages = models[0], to_model_messages(history)
        cached_body = prefix.adapt_context(
            ModelContext("Be brief.", messages, [READ_TOOL_SPEC]), model
        )
        uncached_body = ModelContext(
            "Be brief.", adapt_messages(messages, model, {"read"}, set()), [READ_TOOL_SPEC]
        )
        assert build_request_body(api, model, cached_body) == build_request_body(
            api, model, uncached_body
        )


def test_only_recent_steps_are_converted_again():
    model = Model(id="m", provider="p", api="a", base_url="")
    prefix, history, converted = PrefixEncodingCache(), [UserMessage("go")], []
    for number in range(50):
        history.append(AssistantMessage([ToolCall(str(number), "read", {})], "a", "p", "m"))
        history.append(ToolResultMessage(str(number), "read", [Text("a")]))
        context = prefix.adapt_context(ModelContext("", history), model)
        context.encode_prefix(converted.extend)
    assert (converted, context.recent_messages) == (history[:-4], history[-4:])
