"""The registry of providers: built in, defined in models.json, or registered by code."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from travis.actors.providers.catalog.inference import infer_entry
from travis.actors.providers.catalog.schema import BUILTIN_PROVIDERS_BY_ID, ModelEntry, Provider
from travis.actors.providers.catalog.snapshot import get_listed_entry, load_listed_entries
from travis.actors.providers.types import (
    ANTHROPIC,
    AZURE,
    BEDROCK,
    CHAT,
    CODEX,
    GOOGLE,
    MISTRAL,
    RESPONSES,
    VERTEX,
    Model,
)
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import parse_json_config, read_config
from travis.paths import get_agent_directory

# The module in `apis` that implements each API.
API_MODULES = {
    CHAT: "openai_chat",
    RESPONSES: "openai_responses",
    AZURE: "openai_responses",
    CODEX: "openai_responses",
    ANTHROPIC: "anthropic",
    GOOGLE: "google",
    VERTEX: "google",
    BEDROCK: "bedrock",
    MISTRAL: "mistral",
}
_STRING_OR_COMMENT = r'("(?:[^"\\\n]|\\.)*+"?)|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)'
_USER_FIELDS = (
    *("name", "api", "baseUrl", "apiKey", "authHeader", "headers", "compat", "models"),
    *("modelOverrides", "oauth", "streamSimple"),
)
_CONFIGURED_MODEL_DEFAULTS: dict[str, Any] = {
    "reasoning": False,
    "input": ("text",),
    "context_window": 128_000,
    "max_tokens": 16_384,
}
registered_providers: dict[str, Provider] = {}
# The `config` that each provider id was last registered with.
_registered_configs: dict[str, Mapping[str, Any]] = {}


def register_provider(name: str, config: Mapping[str, Any]) -> Provider:
    """Add or update the provider `name` for this process.

    `config` has the format of a models.json entry, and may also have `oauth` and `streamSimple`.
    """
    base_providers = _apply_models_file(dict(BUILTIN_PROVIDERS_BY_ID))
    try:
        provider = _merge_provider_config(base_providers, name, config)
    except ValueError as error:
        raise TravisError(ErrorCode.INVALID_PROVIDER, f'Provider "{name}": {error}.') from None
    _registered_configs[provider.id] = dict(config)
    registered_providers[provider.id] = provider
    return provider


def unregister_provider(name: str) -> None:
    if provider := find_provider(registered_providers, name):
        del registered_providers[provider.id]


def load_providers() -> dict[str, Provider]:
    """Return the built-in providers, updated by models.json and then by registrations.

    Registrations are process-wide, but models.json belongs to the current agent directory. They
    are merged on each call, so that one SDK harness never gets another's URL or API key.
    """
    providers = _apply_models_file(dict(BUILTIN_PROVIDERS_BY_ID))
    for provider_id in list(registered_providers):
        with suppress(ValueError):  # it amends a provider that only another directory defines
            provider = _merge_provider_config(
                providers, provider_id, _registered_configs[provider_id]
            )
            providers[provider.id] = provider
    return providers


def find_provider(providers: Mapping[str, Provider], name: str) -> Provider | None:
    name = name.strip().lower()
    by_id = (p for p in providers.values() if p.id.lower() == name)
    return next(by_id, None) or next((p for p in providers.values() if name in p.aliases), None)


def require_provider(providers: Mapping[str, Provider], name: str) -> Provider:
    if provider := find_provider(providers, name):
        return provider
    error_message = f"Unknown provider {name}. Run `travis234 --list-providers` for the names."
    raise TravisError(ErrorCode.NO_MODEL, error_message)


def list_providers() -> list[str]:
    return sorted(load_providers())


def _apply_models_file(providers: dict[str, Provider]) -> dict[str, Provider]:
    path = get_agent_directory() / "models.json"
    if not path.exists():
        return providers
    # Replace comments with spaces, so that errors report the correct line and column.
    text = re.sub(
        _STRING_OR_COMMENT, lambda m: m[1] or re.sub(r"[^\n]", " ", m[0]), read_config(path)
    )
    document = parse_json_config(text, path)
    entries = document.get("providers", None if document else {})
    if not isinstance(entries, dict):
        raise TravisError(
            ErrorCode.INVALID_FILE, f'{path} must hold {{"providers": {{"NAME": ...}}}}.'
        )
    for name, config in entries.items():
        try:
            provider = _merge_provider_config(providers, name, config)
        except ValueError as error:
            raise TravisError(
                ErrorCode.INVALID_FILE, f'{path}: provider "{name}": {error}.'
            ) from None
        providers[provider.id] = provider
    return providers


def _merge_provider_config(
    providers: Mapping[str, Provider], name: str, config: object
) -> Provider:
    if not isinstance(config, Mapping):
        raise ValueError("expected an object")
    non_null_config = {key: value for key, value in config.items() if value is not None}
    _reject_misspelled_fields(non_null_config, _USER_FIELDS)
    fields = {key: value for key, value in non_null_config.items() if key in _USER_FIELDS}
    overrides = msgspec.convert(fields, Provider, strict=False)
    for entry in (
        *non_null_config.get("models", ()),
        *non_null_config.get("modelOverrides", {}).values(),
    ):
        _reject_misspelled_fields(entry, ModelEntry.__struct_encode_fields__)
    # Ignore aliases: an entry named "ollama" is a new provider, not the built-in `custom`.
    existing_provider = providers.get(name) or providers.get(name.lower())
    base_provider = existing_provider or Provider(name, keyless=overrides.oauth is None)
    attribute_names = dict(
        zip(Provider.__struct_encode_fields__, Provider.__struct_fields__, strict=True)
    )
    changes = {attribute_names[key]: getattr(overrides, attribute_names[key]) for key in fields}
    changes |= {
        "headers": base_provider.headers | overrides.headers,
        "compat": base_provider.compat | overrides.compat,
    }
    provider = msgspec.structs.replace(base_provider, **changes)
    _validate_provider(provider, is_new=existing_provider is None)
    return provider


def _reject_misspelled_fields(field_names: Iterable[str], valid_names: Iterable[str]) -> None:
    """Raise `ValueError` if one of `field_names` is a misspelling of one of `valid_names`.

    Unknown fields are ignored, but ignoring `base_url` or `baseURL` would misdirect requests.
    """
    spellings = {name.lower(): name for name in valid_names}
    for key in field_names:
        if (expected_name := spellings.get(re.sub(r"[\W_]", "", key).lower(), key)) != key:
            raise ValueError(f'write "{expected_name}", not "{key}"')


def _validate_provider(provider: Provider, is_new: bool) -> None:
    for entry in provider.models or ():
        if not (entry.id or "").strip():
            raise ValueError('each model needs an "id"')
    if provider.stream_simple is not None:
        if not callable(provider.stream_simple):
            raise ValueError('"streamSimple" must be a function')
        return
    for entry in (*(provider.models or [ModelEntry()]), *provider.model_overrides.values()):
        if (api := entry.api or provider.api) and api not in API_MODULES:
            raise ValueError(f'unknown api "{api}". Valid names: {", ".join(API_MODULES)}')
    if is_new and not all(e.base_url or provider.base_url for e in provider.models or [provider]):
        raise ValueError('a new provider needs a "baseUrl"')


def get_configured_fields(provider: Provider, model_id: str) -> dict[str, Any]:
    """Return the `Model` fields that providers.json and models.json set for `model_id`."""
    entries = [e for pattern, e in provider.rules.items() if re.search(pattern, model_id.lower())]
    entries += [e for e in provider.models or () if e.id == model_id]
    entries.append(provider.model_overrides.get(model_id, ModelEntry()))
    provider_fields = {"headers": provider.headers, "compat": provider.compat}
    return _merge_layers([provider_fields, *map(msgspec.structs.asdict, entries)])


def build_model(provider: Provider, model_id: str, **overrides: Any) -> Model:
    is_configured = any(entry.id == model_id for entry in provider.models or ())
    defaults = {
        "name": model_id,
        "api": provider.api,
        "base_url": provider.base_url,
        "compat": provider.default_compat,
    }
    inferred_layers = [
        _get_catalog_fields(provider, model_id),
        _CONFIGURED_MODEL_DEFAULTS if is_configured else {},
    ]
    configured_fields = _merge_layers([get_configured_fields(provider, model_id), overrides])
    identity = {"id": model_id, "provider": provider.id}
    model = Model(**_merge_layers([defaults, *inferred_layers, configured_fields, identity]))
    if "max_tokens" not in configured_fields:
        return apply_context_window(model, model.context_window)
    return msgspec.structs.replace(model, compat={"requiresMaxTokens": True, **model.quirks})


def get_model_names(provider: Provider) -> dict[str, str]:
    """Return the display names of the models of `provider`, by model id."""
    if provider.models is not None:
        return {entry.id: entry.name or entry.id for entry in provider.models if entry.id}
    listed_entries = load_listed_entries(provider.id)
    configured_ids = filter(None, [provider.default_model, *provider.model_overrides])
    return {model_id: model_id for model_id in configured_ids} | {
        model_id: entry.name or model_id for model_id, entry in listed_entries.items()
    }


def list_provider_models(provider: Provider) -> list[Model]:
    names = get_model_names(provider)
    return [build_model(provider, model_id, name=name) for model_id, name in names.items()]


def _get_catalog_fields(provider: Provider, model_id: str) -> dict[str, Any]:
    entry = get_listed_entry(provider.id, model_id) or infer_entry(provider.id, model_id)
    fields = msgspec.structs.asdict(entry)
    # The API and the base URL in models.json apply to every model of the provider.
    builtin_provider = BUILTIN_PROVIDERS_BY_ID.get(provider.id, provider)
    for name in ("api", "base_url"):
        if getattr(provider, name) != getattr(builtin_provider, name):
            del fields[name]
    return fields | {"cost": None} if provider.flat_rate else fields


def apply_context_window(model: Model, context_window: int) -> Model:
    """Return `model` with `context_window`, and with `max_tokens` limited to a quarter of it."""
    max_tokens = max(1, min(model.max_tokens, context_window // 4))
    return msgspec.structs.replace(model, context_window=context_window, max_tokens=max_tokens)


def _merge_layers(layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            if isinstance(value, dict):
                merged[name] = merged.get(name, {}) | value
            elif value is not None:
                merged[name] = value
    return merged
