"""Look up models in snapshot.json, the offline copy of the model catalog.

scripts/update_model_catalog.py writes that file. Only the entries that are used are decoded.
"""

import re
from functools import cache
from pathlib import Path

import msgspec

from travis.actors.providers.catalog.schema import ModelEntry

SNAPSHOT_PATH = Path(__file__).with_name("snapshot.json")
# The providers that serve their own models, and so define the names of their thinking levels.
MODEL_VENDORS = (
    *("anthropic", "openai", "google", "deepseek", "xai", "mistral", "moonshotai", "zai"),
    *("minimax", "xiaomi"),
)
# The `compat` options that describe a model, whichever provider serves it.
MODEL_COMPAT_OPTIONS = (
    "forceAdaptiveThinking",
    "supportsTemperature",
    "supportsTopP",
    "thinkingConfig",
)
# A namespace such as `us.anthropic.`, a date, or Bedrock's revision.
_ID_DECORATION_PATTERN = r"^(?:[a-z-]+\.)+(?=[a-z])|\d{4}-\d\d-\d\d|\d{4,}|-v1(?::\d)?$"
_RELEASE_CHANNEL_TOKENS = ("latest", "preview", "free", "it")


class _Snapshot(msgspec.Struct, rename="camel"):
    labels_by_name: dict[str, str]
    providers: dict[str, msgspec.Raw]


@cache
def _load_snapshot() -> _Snapshot:
    return msgspec.json.decode(SNAPSHOT_PATH.read_bytes(), type=_Snapshot)


@cache
def _load_encoded_entries(provider_id: str) -> dict[str, msgspec.Raw]:
    encoded_entries = _load_snapshot().providers.get(provider_id, b"{}")
    return msgspec.json.decode(encoded_entries, type=dict[str, msgspec.Raw])


def get_labels_by_name() -> dict[str, str]:
    """Return the "provider/id" of one listed model for each `normalize_model_id` name."""
    return _load_snapshot().labels_by_name


def list_model_ids(provider_id: str) -> list[str]:
    return list(_load_encoded_entries(provider_id))


def get_listed_entry(provider_id: str, model_id: str) -> ModelEntry | None:
    encoded_entry = _load_encoded_entries(provider_id).get(model_id)
    return msgspec.json.decode(encoded_entry, type=ModelEntry) if encoded_entry else None


@cache
def load_listed_entries(provider_id: str) -> dict[str, ModelEntry]:
    """Return the catalog's entries for `provider_id`, by model id."""
    encoded_entries = _load_snapshot().providers.get(provider_id, b"{}")
    return msgspec.json.decode(encoded_entries, type=dict[str, ModelEntry])


def normalize_model_id(model_id: str) -> str:
    """Return a name that is the same at every provider, such as claude-opus-5-5."""
    name = re.sub(_ID_DECORATION_PATTERN, "", model_id.lower().rpartition("/")[2])
    tokens = re.findall(r"\d+[bk]\b|[a-z]+|\d+", name)
    return "-".join(token for token in tokens if token not in _RELEASE_CHANNEL_TOKENS)


def get_version_sort_key(model_id: str) -> tuple[object, ...]:
    """Return a key that ranks by version, then by the shortest id. Dates and sizes are ignored."""
    version = [int(n) for n in re.findall(r"(?<![\d])\d{1,2}(?![\dbk])", model_id)[:2]]
    return ":" not in model_id, version, -len(model_id)
