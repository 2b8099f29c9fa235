"""Select a model from flags, variables and settings."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from itertools import chain
from typing import Literal

import msgspec
from msgspec.structs import replace

from travis.actors.providers.auth.environment import COMPRESSION_MODEL_PREFIX, MAIN_MODEL_PREFIX
from travis.actors.providers.auth.resolver import EnvironmentBinding, RouteResolver
from travis.actors.providers.catalog.capabilities import THINKING_LEVELS, find_unsupported_params
from travis.actors.providers.catalog.registry import (
    build_model,
    find_provider,
    get_model_names,
    list_provider_models,
    require_provider,
)
from travis.actors.providers.catalog.schema import CUSTOM_PROVIDER_ID, ModelEntry, Provider
from travis.actors.providers.catalog.snapshot import get_listed_entry, get_version_sort_key
from travis.actors.providers.params import BOOLEAN_STRINGS, GenerationParams, merge_params
from travis.actors.providers.types import Model, Route, ThinkingLevel
from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.settings import Project
lazy from travis.actors.providers.catalog.pricing import is_priced_model_id

ModelRole = Literal["compression", "worker", "reviewer", "vision"]
WarningCallback = Callable[[str], object]
_ModelMatch = tuple[Provider, str]
_NO_MODEL_MESSAGE = """No model is set up. Do one of these:
  export ANTHROPIC_API_KEY=...     (or OPENAI_API_KEY, OPENROUTER_API_KEY, GEMINI_API_KEY, ...)
  travis234 login
  add --base-url http://localhost:11434/v1 --model NAME     (Ollama, llama.cpp, vLLM)
To try Travis with no model, run `travis234 demo`."""


class NoModelConfigured(TravisError):
    """No provider has credentials, so there is no model to select."""


class ModelChoice(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """The user's model options. They contain no secret, and are stored for workers."""

    provider: str | None = None
    model: str | None = None
    base_url: str | None = None
    thinking: str | None = None
    dotenv: str | None = None
    offline: bool = False
    params: GenerationParams = GenerationParams()
    models: tuple[str, ...] = ()  # patterns to cycle through


def select_route(choice: ModelChoice, project: Project, warn: WarningCallback = ignore) -> Route:
    selector = _ModelSelector(choice, project, warn)
    if pattern := choice.model or next(iter(choice.models), None):
        route = selector.resolve_pattern(pattern, selector.requested_provider)
    else:
        route = selector.build_route(*selector.select_default(), selector.thinking)
    if unsupported_params := find_unsupported_params(route):
        warn(f"{route.model.label} does not support {', '.join(unsupported_params)}; not sent.")
    return route


def resolve_pattern_route(pattern: str, choice: ModelChoice, project: Project) -> Route:
    """Return the route to the model that matches `pattern`. A `:level` suffix sets its thinking."""
    return _ModelSelector(choice, project).resolve_pattern(pattern)


def resolve_model_route(
    model: Model, choice: ModelChoice, project: Project, key: str | None = None
) -> Route:
    """Return the route to a `model` that an SDK caller defined. Its provider may be unknown."""
    selector = _ModelSelector(choice, project)
    provider = selector.resolver.providers.get(model.provider) or Provider(
        model.provider, keyless=True
    )
    # If `model` has a different base URL, the key from the variables must not be sent there.
    is_bound_provider = selector.binding.provider == provider.id
    has_default_base_url = model.base_url in ("", provider.base_url, selector.binding.base_url)
    binding = (
        selector.binding
        if is_bound_provider and has_default_base_url
        else EnvironmentBinding(provider.id)
    )
    selector.binding = replace(binding, key=key or binding.key, model=None, token_limits={})
    fields = msgspec.structs.asdict(model)
    fields["base_url"] = model.base_url or None
    entry = ModelEntry(**{name: fields[name] for name in ModelEntry.__struct_fields__})
    provider = replace(provider, model_overrides={model.id: entry})
    return selector.build_route(provider, model.id, selector.thinking)


def resolve_role_route(
    role: ModelRole, active_route: Route, choice: ModelChoice, project: Project
) -> Route:
    """Return the route that the user configured for `role`, or else `active_route`."""
    selector = _ModelSelector(replace(choice, params=GenerationParams(), thinking=None), project)
    if role == "compression" and (route := selector.resolve_summary_route(active_route)):
        return route
    roles = project.get("modelRoles", dict[str, str], {})
    pattern = roles.get(role) or (roles.get("worker") if role == "reviewer" else None)
    route = selector.resolve_pattern(pattern) if pattern else active_route
    if role == "vision" and "image" not in route.model.input:
        hint = 'Set modelRoles.vision, or add "image" to its "input" in models.json.'
        raise TravisError(ErrorCode.NO_MODEL, f"{route.model.label} does not accept images. {hint}")
    return route


def list_models(
    choice: ModelChoice, project: Project, pattern: str = "", *, include_unconfigured: bool = False
) -> list[Model]:
    """Return the sorted models of the configured providers that match `pattern`."""
    selector = _ModelSelector(choice, project)
    providers = (
        selector.resolver.providers.values()
        if include_unconfigured
        else selector.list_configured_providers()
    )
    providers = [selector.requested_provider] if selector.requested_provider else providers
    models_by_label = {
        model.label: model for provider in providers for model in list_provider_models(provider)
    }
    binding = selector.binding
    if binding.provider and (model_id := (choice.base_url and choice.model) or binding.model):
        model = build_model(
            selector.resolver.providers[binding.provider], model_id, **binding.token_limits
        )
        models_by_label.setdefault(model.label, model)
    matches = [
        m for m in models_by_label.values() if _matches_pattern(pattern, m.provider, m.id, m.name)
    ]
    return sorted(matches, key=lambda model: model.label)


def expand_model_patterns(choice: ModelChoice, project: Project) -> list[str]:
    """Expand `choice.models` into an ordered list of patterns for `resolve_pattern_route`."""
    selector, labels = _ModelSelector(choice, project), []
    for pattern in choice.models:
        name, level = _split_thinking_level(pattern)
        matches = (
            selector.search(name, None) if _is_glob(name) else [selector.match_model(name, None)]
        )
        labels += [f"{p.id}/{model_id}{f':{level}' if level else ''}" for p, model_id in matches]
    return list(dict.fromkeys(labels))


class _ModelSelector:
    def __init__(
        self, choice: ModelChoice, project: Project, warn: WarningCallback = ignore
    ) -> None:
        self.choice, self.project, self.warn = choice, project, warn
        self.resolver = resolver = RouteResolver(project, choice.dotenv, choice.offline, warn)
        name = choice.provider or (CUSTOM_PROVIDER_ID if choice.base_url else None)
        self.requested_provider = require_provider(resolver.providers, name) if name else None
        binding = resolver.read_binding(MAIN_MODEL_PREFIX)
        if self.requested_provider and choice.base_url:
            has_other_base_url = binding.base_url not in (None, choice.base_url)
            if binding.provider not in (None, self.requested_provider.id) or has_other_base_url:
                binding = replace(binding, model=None, key=None, token_limits={})
            binding = replace(
                binding, provider=self.requested_provider.id, base_url=choice.base_url
            )
        self.binding = binding
        self.thinking: str = project.get("defaultThinkingLevel", ThinkingLevel, "off")  # type: ignore[arg-type]
        if choice.thinking in THINKING_LEVELS:
            self.thinking = choice.thinking
        elif choice.thinking:
            warn(f"Ignored --thinking {choice.thinking}. Levels: {', '.join(THINKING_LEVELS)}.")

    def build_route(self, provider: Provider, model_id: str, thinking: str) -> Route:
        route = self.resolver.resolve_route(provider, model_id, self.binding, thinking)
        if thinking not in ("off", route.thinking):
            warning = (
                f"{route.model.label} has no thinking level {thinking}; using {route.thinking}."
            )
            if not (route.model.reasoning or get_listed_entry(provider.id, model_id)):
                warning += ' If it can think, set "reasoning": true for it in models.json.'
            self.warn(warning)
        flag_params = msgspec.to_builtins(self.choice.params)
        sources = route.param_sources | dict.fromkeys(flag_params, "flag")
        return replace(route, params=merge_params(route.params, flag_params), param_sources=sources)

    def resolve_pattern(self, pattern: str, provider_filter: Provider | None = None) -> Route:
        name, level = _split_thinking_level(pattern)
        return self.build_route(*self.match_model(name, provider_filter), level or self.thinking)

    def list_configured_providers(self) -> list[Provider]:
        """Return the configured providers, in order of preference."""
        providers = self.resolver.providers
        setting = self.project.get("defaultProvider", str, "")
        preferred_providers = [self.requested_provider, providers.get(self.binding.provider or "")]
        preferred_providers.append(require_provider(providers, setting) if setting else None)
        ranked = [
            *filter(None, preferred_providers),
            *filter(self.resolver.is_configured, providers.values()),
        ]
        return list({provider.id: provider for provider in ranked}.values())

    def select_default(self) -> _ModelMatch:
        configured_providers, binding = self.list_configured_providers(), self.binding
        if not configured_providers:
            raise NoModelConfigured(ErrorCode.NO_MODEL, _NO_MODEL_MESSAGE)
        provider = configured_providers[0]
        if binding.model and binding.provider in (None, provider.id):
            is_exact_id = binding.provider or provider.id == "openrouter"
            return (
                (provider, binding.model)
                if is_exact_id
                else self.match_model(binding.model, self.requested_provider)
            )
        default_provider_name = self.project.get("defaultProvider", str, "")
        if setting := self.project.get("defaultModel", str, ""):
            if find_provider(self.resolver.providers, default_provider_name) is provider:
                return self.match_model(setting, provider)
            if not (default_provider_name or self.requested_provider or binding.provider):
                return self.match_model(setting, None)
        return provider, self.get_default_model_id(provider)

    def get_default_model_id(self, provider: Provider) -> str:
        first_model_id = provider.models[0].id if provider.models else provider.default_model
        if (
            model_id := self.resolver.get_provider_variables(provider).get("OPENROUTER_MODEL")
            or first_model_id
        ):
            return model_id
        required_flags = (
            "--model" if provider.base_url or self.binding.base_url else "--base-url and --model"
        )
        raise TravisError(ErrorCode.NO_MODEL, f"The provider {provider.id} needs {required_flags}.")

    def match_model(self, name: str, provider_filter: Provider | None) -> _ModelMatch:
        """Return the best match for `name`. An unlisted name is used as an id: it may be a new
        model.
        """
        prefix, _, unprefixed_name = name.partition("/")
        prefix_provider = (
            find_provider(self.resolver.providers, prefix) if unprefixed_name else None
        )
        configured_providers = (
            [provider_filter] if provider_filter else self.list_configured_providers()
        )
        if not (configured_providers or prefix_provider):
            raise NoModelConfigured(ErrorCode.NO_MODEL, _NO_MODEL_MESSAGE)
        if (
            prefix_provider
            and prefix_provider in configured_providers
            and not self._is_full_model_id(name, prefix_provider, provider_filter)
        ):
            configured_providers, name = [prefix_provider], unprefixed_name
        if (
            configured_providers
            and name
            and self._is_custom_server(configured_providers[0])
            and not _is_glob(name)
        ):
            # Never send a request that is meant for a custom server to another provider.
            return configured_providers[0], name
        for provider in configured_providers:
            if exact_matches := [
                model_id
                for model_id in self._get_model_names(provider)
                if model_id.lower() == name.lower()
            ]:
                return provider, name if name in exact_matches else exact_matches[0]
        if prefix_provider and prefix_provider not in configured_providers and not provider_filter:
            return prefix_provider, unprefixed_name
        return self._find_closest_model(name, configured_providers)

    def _is_full_model_id(
        self, name: str, prefix_provider: Provider, provider_filter: Provider | None
    ) -> bool:
        """Return whether the prefix of `name`, as in nvidia/nemotron, is part of the model id."""
        if name == self.binding.model and self.binding.provider:
            return True
        uses_vendor_prefix = (prefix_provider.default_model or "").startswith(
            name.partition("/")[0] + "/"
        )
        return bool(provider_filter) and (
            uses_vendor_prefix or name in self._get_model_names(prefix_provider)
        )

    def _find_closest_model(self, name: str, configured_providers: list[Provider]) -> _ModelMatch:
        for provider in configured_providers:
            if matches := [model_id for _, model_id in self.search(name, provider)]:
                if not _is_glob(name) and is_priced_model_id(provider, name):
                    return provider, name
                newest_id = max(matches, key=get_version_sort_key)
                self.warn(f"Using {provider.id}/{newest_id} for {name}.")
                return provider, newest_id
        if _is_glob(name) or not name:
            raise TravisError(ErrorCode.NO_MODEL, f'No model matches "{name}". Try --list-models.')
        if len(configured_providers) == 1:
            return configured_providers[0], name
        family = re.split(r"[-/:\d]", name.lower())[0]  # such as claude or gpt
        family_providers = (
            p
            for p in configured_providers
            if any(i.lower().startswith(family) for i in self._get_model_names(p))
        )
        pricing_providers = (p for p in configured_providers if is_priced_model_id(p, name))
        return next(chain(family_providers, pricing_providers), configured_providers[0]), name

    def search(self, name: str, provider_filter: Provider | None) -> list[_ModelMatch]:
        return [
            (provider, model_id)
            for provider in (
                [provider_filter] if provider_filter else self.list_configured_providers()
            )
            for model_id, display_name in sorted(self._get_model_names(provider).items())
            if name and _matches_pattern(name, provider.id, model_id, display_name)
        ]

    def resolve_summary_route(self, active_route: Route) -> Route | None:
        if not BOOLEAN_STRINGS.get(
            self.resolver.variables.get(f"{COMPRESSION_MODEL_PREFIX}ENABLED", "").lower()
        ):
            return None
        main_binding = self.binding
        binding = self.resolver.read_binding(
            COMPRESSION_MODEL_PREFIX, main_binding.provider or "openrouter"
        )
        if binding.provider:
            provider = self.resolver.providers[binding.provider]
            is_same_provider = provider.id == active_route.model.provider
            model_id = binding.model or (
                active_route.model.id if is_same_provider else self.get_default_model_id(provider)
            )
        else:
            provider, model_id = self.match_model(binding.model or active_route.model.label, None)
        if provider.id == main_binding.provider and not binding.base_url:
            binding = replace(
                binding, base_url=main_binding.base_url, key=binding.key or main_binding.key
            )
        binding = replace(binding, provider=provider.id, model=model_id)
        return self.resolver.resolve_route(provider, model_id, binding, "off")

    def _is_custom_server(self, provider: Provider) -> bool:
        """Return whether `provider` has a custom base URL, whose model ids no catalog lists."""
        return provider.id == self.binding.provider and bool(self.binding.base_url)

    def _get_model_names(self, provider: Provider) -> dict[str, str]:
        bound_model_id = self.binding.model if provider.id == self.binding.provider else None
        names = {} if self._is_custom_server(provider) else get_model_names(provider)
        return names | ({bound_model_id: bound_model_id} if bound_model_id else {})


def _split_thinking_level(pattern: str) -> tuple[str, str | None]:
    name, _, suffix = pattern.strip().rpartition(":")
    level = suffix.lower()
    return (name, level) if name and level in THINKING_LEVELS else (pattern.strip(), None)


def _is_glob(name: str) -> bool:
    return any(wildcard in name for wildcard in "*?")


def _matches_pattern(pattern: str, provider_id: str, model_id: str, display_name: str) -> bool:
    pattern, names = pattern.lower(), (model_id.lower(), display_name.lower())
    if _is_glob(pattern):
        return any(fnmatchcase(n, pattern) for n in (*names, f"{provider_id}/{model_id}".lower()))
    return any(pattern in name for name in names)
