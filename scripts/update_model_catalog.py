"""Refresh actors/providers/catalog/snapshot.json from the latest @earendil-works/pi-ai.

  .venv/bin/python scripts/update_model_catalog.py [--package TARBALL] [--models-dev API_JSON]

By default it downloads that package with `npm pack`, and models.dev's api.json for the deprecation
flags. It reads only JSON data. Then run tests/actors/providers/test_catalog.py, which reports each
default model that must change.
"""

import argparse
import json
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import msgspec

from travis.actors.providers.catalog.registry import API_MODULES
from travis.actors.providers.catalog.schema import BUILTIN_PROVIDERS, ModelEntry, Provider
from travis.actors.providers.catalog.snapshot import (
    MODEL_COMPAT_OPTIONS,
    MODEL_VENDORS,
    SNAPSHOT_PATH,
    normalize_model_id,
)
from travis.actors.providers.message_conversion import omit_none
from travis.actors.providers.types import CHAT

type JsonObject = dict[str, Any]

PACKAGE = "@earendil-works/pi-ai"
DATA_DIRECTORY = "package/dist/providers/data"
SOURCE_PROVIDER_IDS = {"azure-openai-responses": "azure"}
MODELS_DEV_URL = "https://models.dev/api.json"
MODELS_DEV_IDS = SOURCE_PROVIDER_IDS | {
    "fireworks": "fireworks-ai",
    "kimi-coding": "kimi-code-plan-global",
    "together": "togetherai",
    "vercel-ai-gateway": "vercel",
    "zai": "zai-coding-plan",
    "zai-coding-cn": "zhipuai-coding-plan",
}
# These serve each model through its vendor's API. Every other provider has one API in Travis.
MULTI_API_PROVIDERS = ("opencode", "opencode-go", "github-copilot", "cloudflare-ai-gateway")
# After the vendors, these describe the models that a provider does not list.
NAME_SOURCES = (*MODEL_VENDORS, "openrouter", "amazon-bedrock", "vercel-ai-gateway")
SERVER_COMPAT_OPTIONS = (
    "thinkingFormat",
    "requiresReasoningContentOnAssistantMessages",
    "allowEmptySignature",
)
# Some models allow their whole window as output, and providers count the limit against it.
MAX_OUTPUT_TOKENS = 128_000


def download_package(directory: str) -> Path:
    subprocess.run(
        ["npm", "pack", "--silent", PACKAGE], cwd=directory, check=True, stdout=subprocess.DEVNULL
    )
    return next(Path(directory).glob("*.tgz"))


def read_package(tarball: Path) -> dict[str, Any]:
    """Return package.json and each data file, decoded, by file name."""
    with tarfile.open(tarball) as archive:
        return {
            Path(member.name).name: json.load(member_file)
            for member in archive
            if member.name == "package/package.json" or member.name.startswith(DATA_DIRECTORY)
            if member.name.endswith(".json") and (member_file := archive.extractfile(member))
        }


def iterate_chat_models(files: dict[str, Any], provider_id: str) -> Iterator[JsonObject]:
    models_by_api = files.get(f"{SOURCE_PROVIDER_IDS.get(provider_id, provider_id)}.json", {})
    for api, models in models_by_api.items():
        for model in models.values():
            is_batch_only = model["id"].endswith((":batch", "-batch"))
            if model["type"] == "chat" and api in API_MODULES and not is_batch_only:
                yield model


def convert_model(provider: Provider, model: JsonObject, vendor_model: JsonObject) -> JsonObject:
    """Return the `ModelEntry` fields of `model`. `vendor_model` is the same model at its vendor."""
    has_own_api = provider.id in MULTI_API_PROVIDERS
    api = model["api"] if has_own_api else provider.api
    entry = omit_none(
        name=model["name"],
        api=api if has_own_api else None,
        baseUrl=model["baseUrl"] if has_own_api else None,
        reasoning=model["reasoning"] or None,
        thinkingLevelMap=convert_level_map(provider, model) or None,
        input=["text", "image"] if "image" in model["input"] else None,
        cost=convert_cost(model),
        contextWindow=model["contextWindow"] or None,
        maxTokens=min(model["maxTokens"], MAX_OUTPUT_TOKENS) or None,
        compat=convert_compat(provider, api, model, vendor_model) or None,
    )
    msgspec.convert(entry, ModelEntry)  # raises if the source has a value that Travis lacks
    return entry


def convert_level_map(provider: Provider, model: JsonObject) -> JsonObject:
    if not model["reasoning"]:
        return {}
    # OpenRouter leaves thinking on unless the effort is "none".
    level_map = {"off": "none"} if provider.id == "openrouter" else {}
    level_map |= model.get("thinkingLevelMap", {})
    return {
        level: effort
        for level, effort in level_map.items()
        if effort != (None if level in ("xhigh", "max") else level)
    }


def convert_compat(
    provider: Provider, api: str | None, model: JsonObject, vendor_model: JsonObject
) -> JsonObject:
    source_compat = model.get("compat", {})
    model_compat = vendor_model.get("compat", {}) | source_compat
    compat = {name: model_compat[name] for name in MODEL_COMPAT_OPTIONS if name in model_compat}
    if compat.get("supportsTemperature") is False:
        compat["supportsTopP"] = False
    if api == model["api"]:
        compat |= {n: source_compat[n] for n in SERVER_COMPAT_OPTIONS if n in source_compat}
    if source_compat.get("supportsExplicitPromptCacheMode"):  # it replaces the 24-hour retention
        compat["supportsLongCacheRetention"] = False
    if api == CHAT:
        compat["supportsReasoningEffort"] = source_compat.get("supportsReasoningEffort", True)
    defaults = {"supportsReasoningEffort": True, **provider.default_compat}
    return {name: value for name, value in compat.items() if defaults.get(name) != value}


def convert_cost(model: JsonObject) -> JsonObject | None:
    """Return the rates of `model`, or None: the source has 0 or less for an unknown price."""

    def convert_rates(rates: JsonObject) -> JsonObject:
        # A cache rate of 0 means that those tokens cost the same as other input.
        return rates | {name: rates[name] or rates["input"] for name in ("cacheRead", "cacheWrite")}

    cost = model["cost"]
    if cost["input"] <= 0 and not model["id"].endswith((":free", "-free")):
        return None
    tiers = [convert_rates(tier) for tier in cost.get("tiers", ())]
    return convert_rates(cost) | omit_none(tiers=tiers or None)


def find_deprecated_ids(models_dev: JsonObject, provider_id: str) -> set[str]:
    models = models_dev.get(MODELS_DEV_IDS.get(provider_id, provider_id), {}).get("models", {})
    return {model_id for model_id, model in models.items() if model.get("status") == "deprecated"}


def build_snapshot(files: dict[str, Any], models_dev: JsonObject) -> JsonObject:
    labels_by_name: dict[str, str] = {}
    vendor_models: dict[str, JsonObject] = {}
    for provider_id in NAME_SOURCES:
        for model in sorted(iterate_chat_models(files, provider_id), key=lambda m: m["id"]):
            name = normalize_model_id(model["id"])
            labels_by_name.setdefault(name, f"{provider_id}/{model['id']}")
            if provider_id in MODEL_VENDORS:
                vendor_models.setdefault(name, model)
    providers = {
        provider.id: {
            model["id"]: convert_model(
                provider, model, vendor_models.get(normalize_model_id(model["id"]), {})
            )
            for model in sorted(iterate_chat_models(files, provider.id), key=lambda m: m["id"])
        }
        for provider in BUILTIN_PROVIDERS
    }
    for provider_id, entries in providers.items():
        for model_id in find_deprecated_ids(models_dev, provider_id) & entries.keys():
            entries[model_id]["deprecated"] = True
    return {
        "source": f"{PACKAGE} {files['package.json']['version']} (MIT License, see NOTICE)",
        "generatedAt": files[".manifest.json"]["generatedAt"],
        "labelsByName": dict(sorted(labels_by_name.items())),
        "providers": {name: entries for name, entries in providers.items() if entries},
    }


def format_json(value: object, expanded_depth: int = 3) -> str:
    """Return `value` as JSON with one model on each line, so that a refresh has a readable diff."""
    if not (expanded_depth and isinstance(value, dict)):
        return json.dumps(value, separators=(",", ":"))
    lines = (f"{json.dumps(k)}:{format_json(v, expanded_depth - 1)}" for k, v in value.items())
    return "{\n" + ",\n".join(lines) + "\n}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--package", type=Path, metavar="TARBALL")
    parser.add_argument("--models-dev", type=Path, metavar="API_JSON")
    args = parser.parse_args()
    if args.models_dev:
        models_dev = json.loads(args.models_dev.read_bytes())
    else:
        models_dev = httpx.get(MODELS_DEV_URL, timeout=60).raise_for_status().json()
    with tempfile.TemporaryDirectory() as directory:
        files = read_package(args.package or download_package(directory))
    snapshot = build_snapshot(files, models_dev)
    SNAPSHOT_PATH.write_text(format_json(snapshot) + "\n")
    model_count = sum(map(len, snapshot["providers"].values()))
    print(f"Wrote {model_count} models from {snapshot['source']}.")


if __name__ == "__main__":
    main()
