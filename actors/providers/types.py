"""The types that describe a model and a request to it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import Meta, field

from travis.actors.providers.params import GenerationParams
from travis.actors.types.messages import Cost, ModelMessage, Usage

CHAT = "openai-completions"
RESPONSES = "openai-responses"
AZURE = "azure-openai-responses"
CODEX = "openai-codex-responses"
ANTHROPIC = "anthropic-messages"
GOOGLE = "google-generative-ai"
VERTEX = "google-vertex"
BEDROCK = "bedrock-converse-stream"
MISTRAL = "mistral-conversations"

ThinkingLevel = Literal["off", "minimal", "low", "medium", "high", "xhigh", "max"]
Price = Annotated[float, Meta(ge=0, le=1e9)]


class Rates(msgspec.Struct, frozen=True, rename="camel"):
    """Prices in USD per million tokens.

    If a prompt exceeds a tier's `input_tokens_above`, that tier's rates apply to the whole prompt.
    """

    input: Price = 0.0
    output: Price = 0.0
    cache_read: Price = 0.0
    cache_write: Price = 0.0
    cache_write_1h: Price | None = field(default=None, name="cacheWrite1h")
    tiers: tuple[Rates, ...] = ()
    input_tokens_above: int = 0


class Compat(TypedDict, total=False):
    """How a server deviates from the standard form of its API."""

    maxTokensField: Literal["max_tokens", "max_completion_tokens"]
    thinkingFormat: Literal[
        "openai",
        "openrouter",
        "deepseek",
        "zai",
        "together",
        "qwen",
        "qwen-chat-template",
        "chat-template",
        "string-thinking",
        "ant-ling",
    ]
    cacheControlFormat: Literal["anthropic"]
    chatTemplateKwargs: dict[str, Any]
    openRouterRouting: dict[str, Any]
    vercelGatewayRouting: dict[str, Any]
    zaiToolStream: bool
    sendSessionAffinityHeaders: bool
    sessionAffinityFormat: Literal["openai", "openai-nosession", "openrouter"]
    supportsStore: bool
    supportsDeveloperRole: bool
    supportsReasoningEffort: bool
    supportsUsageInStreaming: bool
    supportsLongCacheRetention: bool
    requiresToolResultName: bool
    requiresAssistantAfterToolResult: bool
    requiresThinkingAsText: bool
    requiresReasoningContentOnAssistantMessages: bool
    allowEmptySignature: bool
    forceAdaptiveThinking: bool
    supportsEagerToolInputStreaming: bool
    supportsTemperature: bool
    supportsTopP: bool
    requiresMaxTokens: bool
    thinkingConfig: Literal["level", "budget"]
    sessionHeader: str


class Model(msgspec.Struct, frozen=True, rename="camel"):
    id: str
    name: str = ""
    api: str = CHAT
    provider: str = "custom"
    base_url: str = ""
    reasoning: bool = False
    # Maps a thinking level to the provider's name for it, or to None if it is unsupported.
    thinking_level_map: dict[str, str | None] | None = None
    input: Sequence[str] = ("text",)
    cost: Rates | None = None  # None means unknown, not free
    context_window: int = 128_000
    max_tokens: int = 8192
    headers: dict[str, str] | None = None
    compat: Compat | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.cost, Rates | None):  # SDK callers may pass a `Cost` or a dict
            rates = msgspec.convert(msgspec.to_builtins(self.cost), Rates)
            msgspec.structs.force_setattr(self, "cost", rates)

    @property
    def label(self) -> str:
        return f"{self.provider}/{self.id}"

    @property
    def quirks(self) -> Compat:
        return self.compat or {}


class RequestSettings(msgspec.Struct, frozen=True, rename="camel"):
    """The settings in settings.json that affect requests."""

    thinking_budgets: dict[str, Annotated[int, Meta(ge=0)]] = {}
    cache_retention: Literal["none", "short", "long"] = "short"
    http_idle_timeout_ms: Annotated[int, Meta(ge=0)] | Literal["disabled"] = 300_000


class Route(msgspec.Struct, frozen=True):
    """A model, with the credentials and parameters that are needed to call it."""

    model: Model
    key: str | None = None
    params: GenerationParams = GenerationParams()
    thinking: str = "off"
    param_sources: dict[str, str] = {}  # "flag", "environment" or "dotenv", by parameter
    is_window_assumed: bool = False  # no context window is configured, so the catalog may set it
    uses_oauth_token: bool = False  # the key is an OAuth token from auth.json, which expires
    variables: dict[str, str] = {}  # provider-specific, such as the region
    offline: bool = False
    request_settings: RequestSettings = RequestSettings()
    # The token is from Sign in with ChatGPT, and is valid only for the public API.
    uses_chatgpt_plan: bool = False

    def __repr__(self) -> str:
        return f"<Route to {self.model.label}>"  # crash reports include this, so omit the key


class ToolSpec(msgspec.Struct, frozen=True):
    name: str
    description: str
    parameters: dict[str, Any]


type MessageConverter = Callable[[Sequence[ModelMessage]], list[dict[str, Any]]]


class ModelContext(msgspec.Struct, frozen=True):
    system: str
    messages: Sequence[ModelMessage]
    tools: Sequence[ToolSpec] = ()
    # An API module converts only `recent_messages`. `encode_prefix` returns the others, encoded.
    prefix_length: int = 0
    encode_prefix: Callable[[MessageConverter], list[msgspec.Raw]] = lambda convert: []

    @property
    def recent_messages(self) -> Sequence[ModelMessage]:
        return self.messages[self.prefix_length :]


class RequestHooks(msgspec.Struct, frozen=True):
    """Callbacks that run in this order on each attempt."""

    # Returns a new body, or None to keep it.
    payload: Callable[[dict[str, Any]], Awaitable[dict[str, Any] | None]] | None = None
    # Changes the headers in place; a value of None deletes one.
    headers: Callable[[dict[str, Any]], Awaitable[object]] | None = None
    # Receives the status code and the headers of the response.
    response: Callable[[int, dict[str, str]], Awaitable[object]] | None = None


class HttpRequest(msgspec.Struct, frozen=True):
    url: str
    headers: dict[str, str]
    body: dict[str, Any]


class ProviderError(Exception):
    def __init__(
        self,
        message: str,
        *,
        retryable: bool,
        retry_after: float = 0,
        context_overflow: bool = False,
    ) -> None:
        super().__init__(message)
        self.retryable = retryable  # whether another attempt may succeed
        self.retry_after = retry_after
        self.context_overflow = context_overflow  # the prompt does not fit the context window


class ProviderUnreachableError(ProviderError):
    """No connection to the host has ever succeeded."""


def add_usage_cost(usage: Usage, rates: Rates | None) -> Usage:
    """Return `usage` with its cost computed from `rates`, unless the provider reported a cost."""
    if rates is None or usage.cost.total:
        return usage
    applicable_tiers = [
        tier for tier in rates.tiers if usage.prompt_tokens > tier.input_tokens_above
    ]
    rates = max(applicable_tiers, key=lambda tier: tier.input_tokens_above, default=rates)
    cache_write_1h_rate = 2 * rates.input if rates.cache_write_1h is None else rates.cache_write_1h
    short_cache_write_tokens = usage.cache_write - usage.cache_write_1h
    costs = (
        usage.input * rates.input / 1e6,
        usage.output * rates.output / 1e6,
        usage.cache_read * rates.cache_read / 1e6,
        (short_cache_write_tokens * rates.cache_write + usage.cache_write_1h * cache_write_1h_rate)
        / 1e6,
    )
    return msgspec.structs.replace(usage, cost=Cost(*costs, total=sum(costs)))
