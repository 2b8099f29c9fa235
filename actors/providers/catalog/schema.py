"""The schema of a provider. providers.json lists the built-in ones in order of preference."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from travis.actors.providers.types import Compat, Rates, ThinkingLevel

TokenLimit = Annotated[int, Meta(gt=0)]


class ModelEntry(msgspec.Struct, frozen=True, rename="camel"):
    """The configurable fields of a `Model`. A field that is None is inherited."""

    id: str | None = None
    name: str | None = None
    api: str | None = None
    base_url: str | None = None
    reasoning: bool | None = None
    thinking_level_map: dict[ThinkingLevel, str | None] | None = None
    input: tuple[Literal["text", "image"], ...] | None = None
    cost: Rates | None = None
    context_window: TokenLimit | None = None
    max_tokens: TokenLimit | None = None
    headers: dict[str, str] | None = None
    compat: Compat | None = None


class Provider(msgspec.Struct, frozen=True, rename="camel"):
    """A provider definition. models.json may set the fields up to `model_overrides`."""

    id: str = ""
    name: str | None = None
    api: str | None = None
    base_url: str | None = None  # {NAME} is replaced by that variable
    api_key: str | None = None
    auth_header: bool = False
    headers: dict[str, str] = {}
    compat: Compat = {}
    models: tuple[ModelEntry, ...] | None = None
    model_overrides: dict[str, ModelEntry] = {}

    aliases: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()  # the variables that may hold its key
    keyless: bool = False  # a key is optional, or a cloud library finds the credentials
    variables: dict[str, str] = {}  # its other variables, with their defaults
    default_model: str | None = None
    default_compat: Compat = {}  # the catalog overrides it for a model, and `compat` overrides both
    rules: dict[str, ModelEntry] = {}  # keyed by a regular expression for model ids
    genai_prices_id: str | None = None  # for the prices of models that the catalog does not list
    flat_rate: bool = False  # a subscription, so the catalog's prices do not apply

    oauth: dict[str, Any] | None = None  # from an extension: {name, login, refreshToken, getApiKey}
    stream_simple: Any = None  # from an extension: a function that replaces the HTTP API

    def __repr__(self) -> str:
        return f"<Provider {self.id}>"


CUSTOM_PROVIDER_ID = "custom"
BUILTIN_PROVIDERS = msgspec.json.decode(
    Path(__file__).with_name("providers.json").read_bytes(), type=tuple[Provider, ...]
)
BUILTIN_PROVIDERS_BY_ID = {provider.id: provider for provider in BUILTIN_PROVIDERS}
# The cloud libraries read these.
CLOUD_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
CREDENTIAL_VARIABLES = frozenset(
    [name for provider in BUILTIN_PROVIDERS for name in provider.keys]
    + ["TRAVIS234_WORKER_LLM_API_KEY", "TRAVIS234_COMPRESSION_LLM_API_KEY", *CLOUD_SECRET_VARIABLES]
    # Other vendors' agents read these.
    + ["ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "CODEX_API_KEY", "GOOGLE_API_KEY"]
)
