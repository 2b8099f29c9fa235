"""Test the snapshot of the model catalog, and the script that writes it."""

import json
import runpy

import pytest

from support import REPOSITORY_ROOT
from support.providers import choose_test_route, save_agent_file
from travis.actors.providers.catalog.capabilities import get_thinking_levels
from travis.actors.providers.catalog.registry import build_model, get_model_names
from travis.actors.providers.catalog.schema import BUILTIN_PROVIDERS, BUILTIN_PROVIDERS_BY_ID
from travis.actors.providers.catalog.snapshot import SNAPSHOT_PATH, normalize_model_id
from travis.actors.providers.types import ANTHROPIC, CHAT, GOOGLE, RESPONSES

UNCATALOGUED_PROVIDERS = ("stepfun", "custom")


def find_stale_defaults(snapshot):
    problems = {}
    for provider in BUILTIN_PROVIDERS:
        entry = snapshot["providers"].get(provider.id, {}).get(provider.default_model)
        if provider.id not in UNCATALOGUED_PROVIDERS and (not entry or entry.get("deprecated")):
            problems[provider.id] = "deprecated" if entry else "unlisted"
    return problems


def build_builtin_model(label):
    provider_id, _, model_id = label.partition("/")
    return build_model(BUILTIN_PROVIDERS_BY_ID[provider_id], model_id)


def test_every_default_model_is_listed_and_not_deprecated():
    assert find_stale_defaults(json.loads(SNAPSHOT_PATH.read_bytes())) == {}


def test_refresh_converts_models_and_exposes_stale_defaults():
    script = runpy.run_path(REPOSITORY_ROOT / "scripts/update_model_catalog.py")
    model_id = BUILTIN_PROVIDERS_BY_ID["anthropic"].default_model
    source_model = {
        "id": model_id,
        "name": "M",
        "type": "chat",
        "api": ANTHROPIC,
        "reasoning": True,
        "input": ["text"],
        "contextWindow": 500_000,
        "maxTokens": 500_000,
        "cost": {"input": 3, "output": 9, "cacheRead": 1, "cacheWrite": 0},
        "thinkingLevelMap": {"off": None, "low": "low", "xhigh": None, "max": "max"},
        "compat": {"forceAdaptiveThinking": True, "unknownOption": True},
    }
    files = {
        "package.json": {"version": "1.0.0"},
        ".manifest.json": {"generatedAt": "2030-01-01"},
        "anthropic.json": {ANTHROPIC: {"key": source_model}},
    }
    models_dev = {"anthropic": {"models": {model_id: {"status": "deprecated"}}}}
    snapshot = json.loads(script["format_json"](script["build_snapshot"](files, models_dev)))
    assert snapshot["providers"]["anthropic"][model_id] == {
        "name": "M",
        "reasoning": True,
        "contextWindow": 500_000,
        "maxTokens": 128_000,
        "cost": {"input": 3, "output": 9, "cacheRead": 1, "cacheWrite": 3},
        "thinkingLevelMap": {"off": None, "max": "max"},
        "compat": {"forceAdaptiveThinking": True},
        "deprecated": True,
    }
    problems = find_stale_defaults(snapshot)
    assert (problems["anthropic"], problems["openai"]) == ("deprecated", "unlisted")


def test_name_index_matches_the_current_normalization():
    labels_by_name = json.loads(SNAPSHOT_PATH.read_bytes())["labelsByName"]
    assert [normalize_model_id(label) for label in labels_by_name.values()] == list(labels_by_name)


@pytest.mark.parametrize(
    ("label", "similar_label"),
    [
        ("anthropic/claude-opus-5-9", "anthropic/claude-opus-5-6"),
        ("anthropic/claude-opus-4-6-20260101", "anthropic/claude-opus-4-6"),
        ("anthropic/claude-sonnet-4-5", "anthropic/claude-haiku-4-5"),
        ("amazon-bedrock/xx.anthropic.claude-opus-5-v1:0", "anthropic/claude-opus-5"),
        ("openai/gpt-9-unnamed", "openai/gpt-6.3-astra"),
        ("google/gemini-9-unnamed", "google/gemini-4-neon"),
        ("custom/anthropic/claude-sonnet-5.5", "anthropic/claude-sonnet-5-5"),
        ("custom/gpt-oss:20b", "groq/openai/gpt-oss-20b"),
    ],
)
def test_unlisted_model_has_capabilities_of_similar_model_but_no_price(label, similar_label):
    model, similar_model = build_builtin_model(label), build_builtin_model(similar_label)
    assert get_thinking_levels(model) == get_thinking_levels(similar_model)
    assert (model.input, model.cost) == (similar_model.input, None)
    option = "forceAdaptiveThinking"
    assert model.quirks.get(option) == similar_model.quirks.get(option)


@pytest.mark.parametrize(
    ("model_id", "has_thinking", "has_images"),
    [
        ("qwen3:8b", True, False),
        ("Qwen3-8B-Q4_K_M.gguf", True, False),
        ("qwen3-coder:30b", False, False),
        ("gemma3:12b", False, True),
        ("llava:latest", False, True),
        ("my-thinking-model", True, False),
        ("unheard-of-7", False, False),
        ("/", False, False),
        ("gpt-" + "9" * 5000, False, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_local_model_capabilities_are_inferred(model_id, has_thinking, has_images):
    model = build_builtin_model(f"custom/{model_id}")
    assert (model.reasoning, "image" in model.input) == (has_thinking, has_images)
    assert not any((model.thinking_level_map or {}).values())  # no gateway's own level names


@pytest.mark.parametrize(
    ("label", "has_thinking", "has_images", "context_window"),
    [
        ("openai/o1", True, True, 200_000),
        ("openai/o3-2025-04-16", True, True, 200_000),
        ("openai/o3-mini", True, False, 200_000),
        ("custom/o4-mini", True, True, 200_000),
        ("openai/gpt-3.5-turbo", False, False, 128_000),
        ("openai/ft:gpt-4o-mini-2024-07-18:org::abc", False, True, 128_000),
        ("azure-openai-responses/my-gpt-5-deployment", True, True, 400_000),
        ("custom/bedrock-claude-haiku-4-5", True, True, 200_000),
        ("anthropic/claude-3-haiku-20240307", False, True, 200_000),
        ("anthropic/claude-sonnet-4-20250514", True, True, 200_000),
        ("google/gemini-2.0-flash", False, True, 1_048_576),
        ("google/gemini-3-pro-preview", True, True, 1_048_576),
        ("xai/grok-4", True, True, 128_000),
        ("xai/grok-4-fast-non-reasoning", False, True, 128_000),
        ("xai/grok-code-fast-1", True, False, 128_000),
        ("custom/zephyr-v3", False, False, 128_000),
    ],
)
def test_dropped_or_prefixed_model_keeps_its_capabilities(
    label, has_thinking, has_images, context_window
):
    model = build_builtin_model(label)
    assert (model.reasoning, "image" in model.input) == (has_thinking, has_images)
    assert model.context_window == context_window


@pytest.mark.parametrize(
    ("model_id", "api"),
    [
        ("claude-opus-5-5", ANTHROPIC),
        ("claude-opus-9", ANTHROPIC),
        ("gpt-6.2-sol", RESPONSES),
        ("gemini-helium", GOOGLE),
        ("unheard-of", CHAT),
    ],
)
def test_gateway_serves_each_model_through_its_own_api(model_id, api):
    assert build_builtin_model(f"opencode/{model_id}").api == api


def test_models_file_overrides_the_catalog():
    config = {"baseUrl": "http://127.0.0.1:9/v1", "apiKey": "k"}
    config |= {"compat": {"forceAdaptiveThinking": False}}
    save_agent_file("models.json", {"providers": {"opencode": config}})
    model = choose_test_route(model="opencode/claude-opus-5-5").model
    assert (model.base_url, model.quirks["forceAdaptiveThinking"]) == (config["baseUrl"], False)


def test_bedrock_ids_have_a_revision_only_where_aws_has_one():
    model_ids = get_model_names(BUILTIN_PROVIDERS_BY_ID["amazon-bedrock"])
    for name in ("us.anthropic.claude-opus-4-8", "us.anthropic.claude-sonnet-4-6"):
        assert [model_id for model_id in model_ids if model_id.startswith(name)] == [name]
