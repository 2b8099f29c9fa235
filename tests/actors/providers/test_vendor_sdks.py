"""Validate the requests for each vendor's default and newest models against its SDK's types.

Each SDK takes seconds to import, so each has one test.
"""

import json
import warnings
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import pytest
from msgspec.structs import replace
from typing_extensions import NotRequired, Required, TypeAliasType, is_typeddict  # noqa: UP035

from support.provider_apis import (
    API_KEY,
    ThinkingPart,
    ToolCallPart,
    make_reply_handler,
    request_completion,
    serve_responses,
)
from travis.actors.providers.catalog.capabilities import get_thinking_levels
from travis.actors.providers.catalog.registry import build_model, get_model_names
from travis.actors.providers.catalog.schema import BUILTIN_PROVIDERS_BY_ID
from travis.actors.providers.catalog.snapshot import get_version_sort_key
from travis.actors.providers.params import GenerationParams
from travis.actors.providers.types import Rates, RequestSettings, Route
from travis.actors.types.messages import (
    AssistantMessage,
    Image,
    Text,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)

IMAGE = Image("UElDVFVSRQ==", "image/png")
OTHER_MODELS_HISTORY = [
    UserMessage([Text("Look."), IMAGE]),
    AssistantMessage([Text("Reading."), ToolCall("call_1", "read", {})], "x", "other", "theirs"),
    ToolResultMessage("call_1", "read", [Text("No such file.")], is_error=True),
]
ALL_PARAMS = GenerationParams(0.25, 0.5, 7777, 60, 1.5, -1.5, 42, False, "read", ("END",))


def import_sdk(module_name):
    return pytest.importorskip(module_name, reason="needs scripts/setup-test-tools")


def select_model_ids(provider, prefixes):
    """Return the default model of `provider`, and its newest model for each of `prefixes`."""
    model_ids = get_model_names(provider)
    newest_ids = [
        max((id for id in model_ids if id.startswith(prefix)), key=get_version_sort_key)
        for prefix in prefixes
    ]
    return sorted({provider.default_model, *newest_ids})


async def capture_bodies(server, provider_id, *prefixes):
    """Return a request for each model and thinking level, after one of that model's tool calls."""
    provider, bodies = BUILTIN_PROVIDERS_BY_ID[provider_id], []
    for model_id in select_model_ids(provider, prefixes):
        model = replace(build_model(provider, model_id), base_url=server.url, cost=Rates())
        parts = ThinkingPart("Hm.", "c2lnbg=="), "Next.", ToolCallPart("aaaaaaaa1", "read", {})
        requests = serve_responses(server, make_reply_handler(model.api, *parts))
        route = Route(model, API_KEY, ALL_PARAMS, request_settings=RequestSettings({}, "long"))
        reply = await request_completion(route, OTHER_MODELS_HISTORY)
        result = ToolResultMessage("aaaaaaaa1", "read", [Text("Done."), IMAGE])
        for level in get_thinking_levels(model):
            route = Route(model, API_KEY, thinking=level)
            last_reply = await request_completion(route, [*OTHER_MODELS_HISTORY, reply, result])
            assert not last_reply.failed, last_reply.error_message
        bodies += [request.body for request in requests]
    return bodies


@cache
def get_field_types(typed_dict):
    """Return (the type of each field, the names of the required fields)."""
    required_names = {
        name
        for name, hint in get_type_hints(typed_dict, include_extras=True).items()
        if get_origin(hint) is Required
        or (name in typed_dict.__required_keys__ and get_origin(hint) is not NotRequired)
    }
    return get_type_hints(typed_dict), required_names


def find_type_errors(value, hint, path="body"):
    """Return where `value` violates `hint`. Pydantic would not validate inside an `Iterable`."""
    origin, args = get_origin(hint), get_args(hint)
    if isinstance(hint, TypeAliasType) or hasattr(hint, "__value__"):
        return find_type_errors(value, hint.__value__, path)
    if origin in (Union, UnionType):
        return min((find_type_errors(value, arg, path) for arg in args), key=len)
    if is_typeddict(hint) and isinstance(value, dict):
        return find_field_errors(value, hint, path)
    if origin is dict and isinstance(value, dict):
        return [*find_type_errors(item, args[1], path) for item in value.values()]
    if isinstance(value, list) and args and origin is not dict and origin is not Literal:
        return [*find_type_errors(item, args[0], f"{path}[]") for item in value]
    if origin is Literal:
        is_valid = value in args
    elif hint in (str, int, float, bool):
        is_valid = type(value) is hint or (hint, type(value)) == (float, int)
    else:
        is_valid = hint in (Any, object)
    return [] if is_valid else [f"{path}: {value!r} is not {hint}"]


def find_field_errors(value, typed_dict, path):
    field_types, required_names = get_field_types(typed_dict)
    errors = [f"{path}.{name} is missing" for name in required_names - value.keys()]
    errors += [f"{path}.{name} is unknown" for name in value.keys() - field_types.keys()]
    for name in value.keys() & field_types.keys():
        errors += find_type_errors(value[name], field_types[name], f"{path}.{name}")
    return errors


def assert_bodies_match(bodies, request_type):
    assert {*find_type_errors(body, request_type) for body in bodies} == set()


async def test_anthropic_and_bedrock_requests_match_sdk(server):
    from botocore.session import Session
    from botocore.validate import validate_parameters

    request_type = import_sdk("anthropic.types.message_create_params").MessageCreateParamsStreaming
    families = ("claude-opus", "claude-sonnet", "claude-haiku", "claude-fable")
    assert_bodies_match(await capture_bodies(server, "anthropic", *families), request_type)
    deprecated_ids = import_sdk("anthropic.resources.messages.messages").DEPRECATED_MODELS
    assert BUILTIN_PROVIDERS_BY_ID["anthropic"].default_model not in deprecated_ids

    operation = Session().get_service_model("bedrock-runtime").operation_model("ConverseStream")
    prefixes = [f"us.anthropic.{family}" for family in families]
    minimal_request = {"model": "m", "messages": [], "max_tokens": 1, "stream": True}
    for body in await capture_bodies(server, "amazon-bedrock", *prefixes):
        validate_parameters(body | {"modelId": "m"}, operation.input_shape)
        assert_bodies_match([minimal_request | body["additionalModelRequestFields"]], request_type)


async def test_openai_requests_match_sdk(server):
    module = import_sdk("openai.types.responses.response_create_params")
    request_type = module.ResponseCreateParamsStreaming
    bodies = await capture_bodies(server, "openai", "gpt-", "gpt-5", "gpt-6-luna")
    bodies += await capture_bodies(server, "azure-openai-responses")
    assert_bodies_match(bodies, request_type)

    reasoning_item = next(item for item in bodies[-1]["input"] if item.get("type") == "reasoning")
    del reasoning_item["id"]
    assert find_type_errors(bodies[-1], request_type)


async def test_google_requests_match_sdk(server):
    types = import_sdk("google.genai.types")
    field_types = {
        "contents": types.Content,
        "systemInstruction": types.Content,
        "tools": types.Tool,
        "toolConfig": types.ToolConfig,
        "generationConfig": types.GenerationConfig,
    }
    bodies = await capture_bodies(server, "google", "gemini-", "gemini-helium", "gemini-3")
    bodies += await capture_bodies(server, "google-vertex", "gemini-")
    with warnings.catch_warnings(action="error"):  # an unknown enum value is only a warning
        for name, value in [*body.items() for body in bodies]:
            for item in value if isinstance(value, list) else [value]:
                field_types[name].model_validate_json(json.dumps(item))


async def test_mistral_requests_match_sdk(server):
    request_type = import_sdk("mistralai.client.models").ChatCompletionStreamRequest
    bodies = await capture_bodies(server, "mistral", "mistral-5", "mistral-medium", "mistral-small")
    for body in bodies:
        # The SDK drops unknown fields, and keeps unknown enum values as a subclass of `str`.
        request = request_type.model_validate(body)
        assert is_subset(body, request.model_dump(by_alias=True))
        assert "reasoning_effort" not in body or type(request.reasoning_effort) is str


def is_subset(value, other):
    if isinstance(value, dict):
        return all(name in other and is_subset(item, other[name]) for name, item in value.items())
    if isinstance(value, list):
        return len(value) == len(other) and all(map(is_subset, value, other, strict=True))
    return value == other
