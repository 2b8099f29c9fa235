"""Infer the capabilities of a model that its provider does not list, from similar models."""

from collections.abc import Iterable
from functools import cache

import msgspec

from travis.actors.providers.catalog.schema import ModelEntry
from travis.actors.providers.catalog.snapshot import (
    MODEL_COMPAT_OPTIONS,
    MODEL_VENDORS,
    get_labels_by_name,
    get_listed_entry,
    list_model_ids,
    normalize_model_id,
)
from travis.actors.providers.types import Compat

# Many local models are in no catalog, and state a capability in their id.
_IMAGE_INPUT_TOKENS = frozenset({"vision", "vl", "llava", "pixtral"})
_REASONING_TOKENS = frozenset({"thinking", "reasoner", "qwq", "magistral"})
# A model with one of these tokens is unlike the rest of its family, so it describes only its kind.
_SPECIALIZED_TOKENS = frozenset({"audio", "banana", "image", "oss", "robotics", "voice"})
_MAX_PREFIX_TOKENS = 3
_O_SERIES_ENTRY = ModelEntry(
    reasoning=True,
    thinking_level_map={"off": None, "minimal": None},
    input=("text", "image"),
    context_window=200_000,
    max_tokens=100_000,
)
# Generations that the catalog has dropped, but that clouds and proxies may still serve. Their
# successors would give them features and limits that they reject.
_LEGACY_ENTRIES = {
    "claude-3": ModelEntry(input=("text", "image"), context_window=200_000, max_tokens=4096),
    "claude-3-5": ModelEntry(input=("text", "image"), context_window=200_000),
    "claude-3-7": ModelEntry(
        reasoning=True, input=("text", "image"), context_window=200_000, max_tokens=32_000
    ),
    "gemini-1": ModelEntry(input=("text", "image"), context_window=1_048_576),
    "gemini-3-pro": ModelEntry(
        reasoning=True,
        thinking_level_map={"off": None, "minimal": None, "medium": None},
        input=("text", "image"),
        context_window=1_048_576,
        max_tokens=65_536,
    ),
    "gpt-3-5": ModelEntry(max_tokens=4096),
    "gpt-4": ModelEntry(max_tokens=4096),
    "grok-2": ModelEntry(),
    "grok-3-mini": ModelEntry(reasoning=True),
    "grok-3": ModelEntry(),
    "grok-4": ModelEntry(reasoning=True, input=("text", "image")),
    "grok-code-1": ModelEntry(reasoning=True),
    "o-1": _O_SERIES_ENTRY,
    "o-3-mini": msgspec.structs.replace(_O_SERIES_ENTRY, input=None),
    "o-4-mini": _O_SERIES_ENTRY,
    "o-3": _O_SERIES_ENTRY,
}


@cache
def infer_entry(provider_id: str, model_id: str) -> ModelEntry:
    """Return an entry for a model that `provider_id` does not list, from the most similar models.

    The capabilities may come from any provider, the API only from `provider_id`. It has no price.
    """
    name = normalize_model_id(model_id)
    tokens = name.split("-")
    entry = _infer_capabilities(tokens)
    sibling_ids = {
        normalize_model_id(id): id for id in list_model_ids(provider_id) if tokens[0] in id.lower()
    }
    if sibling_name := _find_similar_name(name, sibling_ids):
        sibling = get_listed_entry(provider_id, sibling_ids[sibling_name]) or ModelEntry()
        entry = msgspec.structs.replace(entry, api=sibling.api, base_url=sibling.base_url)
    return msgspec.structs.replace(
        entry,
        reasoning=(entry.reasoning or not _REASONING_TOKENS.isdisjoint(tokens))
        and "non-reasoning" not in name,
        input=entry.input if _IMAGE_INPUT_TOKENS.isdisjoint(tokens) else ("text", "image"),
    )


def _infer_capabilities(tokens: list[str]) -> ModelEntry:
    """Return the capabilities of the known model whose name is most similar to `tokens`.

    A deployment or a proxy may add a prefix, as in prod-gpt-5, so leading tokens are skipped.
    """
    labels_by_name = get_labels_by_name()
    for index in range(min(len(tokens), _MAX_PREFIX_TOKENS + 1)):
        name = "-".join(tokens[index:])
        # The rest of a name such as my-chat or zephyr-v3 would match by chance.
        if index and (tokens[index] == "v" or not _split_name(name)[0]):
            continue
        if similar_name := _find_similar_name(name, [*_LEGACY_ENTRIES, *labels_by_name]):
            if similar_name in _LEGACY_ENTRIES:
                return _LEGACY_ENTRIES[similar_name]
            source_provider_id, _, source_id = labels_by_name[similar_name].partition("/")
            return _extract_capabilities(source_provider_id, source_id)
        if any(candidate.startswith(f"{tokens[index]}-") for candidate in labels_by_name):
            break  # the family is known, so the token is not a prefix
    return ModelEntry()


def _extract_capabilities(provider_id: str, model_id: str) -> ModelEntry:
    """Return the fields of a listed model that also apply on another server."""
    entry = get_listed_entry(provider_id, model_id) or ModelEntry()
    level_map = {
        level: effort
        for level, effort in (entry.thinking_level_map or {}).items()
        if effort is None or provider_id in MODEL_VENDORS
    }
    compat = {k: v for k, v in (entry.compat or {}).items() if k in MODEL_COMPAT_OPTIONS}
    return ModelEntry(
        reasoning=entry.reasoning,
        thinking_level_map=level_map or None,
        input=entry.input,
        context_window=entry.context_window,
        max_tokens=entry.max_tokens,
        compat=msgspec.convert(compat, Compat) or None,
    )


def _find_similar_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate of the same family that shares the most tokens with `name`.

    An earlier version is preferred, because a model lacks the features of its successors.
    """
    family = name.partition("-")[0]
    version, variants = _split_name(name)
    ranked_candidates = []
    for candidate in candidates:
        if candidate.partition("-")[0] != family:
            continue
        other_version, other_variants = _split_name(candidate)
        if (other_variants - variants) & _SPECIALIZED_TOKENS:
            continue
        shared_count = len(variants & other_variants)
        is_earlier = bool(other_version) and other_version <= version
        if (
            is_earlier
            or candidate == name
            or (shared_count and bool(version) == bool(other_version))
        ):
            version_rank = other_version if is_earlier else tuple(-n for n in other_version)
            rank = (is_earlier, shared_count, version_rank, -len(other_variants), candidate == name)
            ranked_candidates.append((rank, candidate))
    return max(ranked_candidates)[-1] if ranked_candidates else None


def _split_name(name: str) -> tuple[tuple[int, ...], set[str]]:
    """Return (version, variants): ((5, 5), {"opus"}) for claude-opus-5-5. Sizes are ignored."""
    tokens = name.split("-")[1:]
    version = tuple(int(token) for token in tokens if token.isdigit())
    return version[:2], {token for token in tokens if token.isalpha()}
