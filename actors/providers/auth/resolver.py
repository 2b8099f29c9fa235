"""Resolve a provider's credentials, base URL and parameters into a `Route`."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

import msgspec

from travis import redact
from travis.actors.providers.auth.credential_store import load_credentials
from travis.actors.providers.auth.environment import (
    find_referenced_variables,
    is_secret_header,
    load_model_variables,
    resolve_config_value,
)
from travis.actors.providers.catalog.capabilities import clamp_thinking_level
from travis.actors.providers.catalog.registry import (
    build_model,
    get_configured_fields,
    load_providers,
    require_provider,
)
from travis.actors.providers.catalog.schema import CUSTOM_PROVIDER_ID, Provider
from travis.actors.providers.params import PARAM_NAMES, GenerationParams, parse_param
from travis.actors.providers.types import RequestSettings, Route
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.settings import Project

_PLACEHOLDER = r"\{([A-Z_]+)\}"


class EnvironmentBinding(msgspec.Struct, frozen=True):
    """The variables with one prefix, such as TRAVIS234_WORKER_LLM_. They apply to one provider."""

    provider: str | None = None
    model: str | None = None
    base_url: str | None = None
    key: str | None = None
    token_limits: dict[str, int] = {}  # for `model`, or for every model if `model` is None
    params: dict[str, Any] = {}
    param_sources: dict[str, str] = {}


class RouteResolver:
    def __init__(
        self, project: Project, dotenv: str | None, offline: bool, warn: Callable[[str], object]
    ) -> None:
        self.providers = load_providers()
        self.variables = load_model_variables(project, dotenv, self.providers.values(), warn)
        self.credentials = load_credentials()
        self.offline = offline
        self.request_settings = RequestSettings(
            *(
                project.get(field.encode_name, field.type, getattr(RequestSettings(), field.name))
                for field in _REQUEST_SETTINGS_FIELDS
            )
        )

    def read_binding(
        self, prefix: str, default_provider_id: str = "openrouter"
    ) -> EnvironmentBinding:
        """Parse the variables that start with `prefix`.

        A key with neither a provider nor a base URL belongs to `default_provider_id`.
        """
        values = {
            name.removeprefix(prefix).lower(): value
            for name, value in self.variables.items()
            if name.startswith(prefix)
        }
        provider = values.get("provider") or (CUSTOM_PROVIDER_ID if "base_url" in values else None)
        provider = provider or (default_provider_id if "api_key" in values else None)
        params = {n: _parse_variable(prefix, n, n, values[n]) for n in PARAM_NAMES if n in values}
        return EnvironmentBinding(
            provider and require_provider(self.providers, provider).id,
            values.get("model"),
            values.get("base_url"),
            values.get("api_key"),
            {
                name: _parse_variable(prefix, name, "max_tokens", values[name])
                for name in ("context_window", "max_tokens")
                if name in values
            },
            params,
            {name: _get_variable_source(prefix + name.upper()) for name in params},
        )

    def is_configured(self, provider: Provider) -> bool:
        """Return whether `provider` has the credentials and variables that it needs."""
        provider_variables = self.get_provider_variables(provider)
        if not all(map(provider_variables.get, re.findall(_PLACEHOLDER, provider.base_url or ""))):
            return False
        if provider.id in self.credentials or any(name in self.variables for name in provider.keys):
            return True
        if provider.api_key:
            return all(n in self.variables for n in find_referenced_variables(provider.api_key))
        return provider.keyless and not provider.keys and bool(provider.models or provider.base_url)

    def get_provider_variables(self, provider: Provider) -> dict[str, str]:
        credential = self.credentials.get(provider.id)
        saved_variables = (credential and credential.env) or {}
        provider_variables: dict[str, str] = {}
        for name, default in provider.variables.items():
            value = self.variables.get(name) or saved_variables.get(name)
            if not value and all(map(provider_variables.get, re.findall(_PLACEHOLDER, default))):
                value = default.format_map(provider_variables)
            if value:
                provider_variables[name] = value
        return provider_variables

    def resolve_route(
        self, provider: Provider, model_id: str, binding: EnvironmentBinding, thinking: str
    ) -> Route:
        provider_binding = (
            binding if binding.provider in (None, provider.id) else EnvironmentBinding()
        )
        token_limits = (
            provider_binding.token_limits if provider_binding.model in (None, model_id) else {}
        )
        model = build_model(provider, model_id, base_url=provider_binding.base_url, **token_limits)
        provider_variables = self.get_provider_variables(provider)
        key, uses_oauth_token = (
            (provider_binding.key, False) if provider_binding.key else self._resolve_key(provider)
        )
        headers = {
            name: self._resolve_header(name, value) for name, value in (model.headers or {}).items()
        }
        if provider.auth_header and key and not uses_oauth_token:
            headers["authorization"] = f"Bearer {key}"
        for description, value in {f"The key of {provider.id}": key or "", **headers}.items():
            if not (value.isascii() and value.isprintable()):
                raise TravisError(
                    ErrorCode.NO_MODEL,
                    f"{description} has a character that is invalid in an HTTP header.",
                )
        # As in the vendors' SDKs, OPENAI_BASE_URL applies only to the key in OPENAI_API_KEY.
        url_template, base_url_variable = model.base_url, f"{provider.id.upper()}_BASE_URL"
        is_key_from_variable = key in [self.variables.get(name) for name in provider.keys]
        if (
            is_key_from_variable
            and not provider_binding.base_url
            and url_template == provider.variables.get(base_url_variable)
        ):
            url_template = provider_variables[base_url_variable]
        url = (
            ""
            if provider.stream_simple
            else _resolve_base_url(provider, url_template, provider_variables)
        )
        # `max_tokens` is specific to one model. The other parameters apply to every model.
        params = {n: v for n, v in binding.params.items() if n != "max_tokens" or token_limits}
        sources = {name: binding.param_sources[name] for name in params}
        if "provider_sort" not in params and (
            sort := provider_variables.get("OPENROUTER_PROVIDER_SORT")
        ):
            params["provider_sort"] = sort
            sources["provider_sort"] = _get_variable_source("OPENROUTER_PROVIDER_SORT")
        return Route(
            msgspec.structs.replace(model, base_url=url, headers=headers),
            key,
            GenerationParams(**params),
            clamp_thinking_level(model, thinking),
            sources,
            "context_window" not in get_configured_fields(provider, model_id) | token_limits,
            uses_oauth_token,
            provider_variables,
            self.offline,
            self.request_settings,
        )

    def _resolve_key(self, provider: Provider) -> tuple[str | None, bool]:
        """Return (key, whether it is an OAuth token)."""
        if name := next((name for name in provider.keys if name in self.variables), None):
            return self.variables[name], False
        if (credential := self.credentials.get(provider.id)) and (
            secret := credential.access or credential.key
        ):
            return secret.strip(), credential.type == "oauth"
        if provider.api_key:
            key = resolve_config_value(
                provider.api_key, self.variables, f"The apiKey of {provider.id}"
            )
            redact.register_secret(key)
            return key, False
        if provider.keyless:
            return None, False
        variable_hint = f"set {provider.keys[-1]}, or " if provider.keys else ""
        hint = f"{variable_hint}run `travis234 login {provider.id}`"
        raise TravisError(ErrorCode.NO_MODEL, f"{provider.id} needs a key: {hint}.")

    def _resolve_header(self, name: str, value: str) -> str:
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise TravisError(ErrorCode.NO_MODEL, f'"{name}" is not a valid header name.')
        value = resolve_config_value(value, self.variables, f"The header {name}")
        if is_secret_header(name):
            redact.register_secret(value.removeprefix("Bearer "))
        return value


_REQUEST_SETTINGS_FIELDS = msgspec.structs.fields(RequestSettings)


def _parse_variable(prefix: str, name: str, param_name: str, text: str) -> Any:
    try:
        return parse_param(param_name, text)
    except TravisError as error:
        error_message = error.message.replace(param_name, prefix + name.upper(), 1)
        raise TravisError(ErrorCode.NO_MODEL, error_message) from None


def _get_variable_source(variable: str) -> str:
    return "environment" if os.environ.get(variable, "").strip() else "dotenv"


def _resolve_base_url(
    provider: Provider, template: str, provider_variables: Mapping[str, str]
) -> str:
    if missing := [
        name for name in re.findall(_PLACEHOLDER, template) if name not in provider_variables
    ]:
        raise TravisError(
            ErrorCode.NO_MODEL, f"{provider.id} needs {' and '.join(missing)} to be set."
        )
    url = (
        re.sub(_PLACEHOLDER, lambda match: provider_variables[match[1]], template)
        .strip()
        .rstrip("/")
    )
    if not url:
        raise TravisError(
            ErrorCode.NO_MODEL, "A local or custom server needs --base-url and --model."
        )
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or re.search(r"[ ?#]", url):
        error_message = (
            f"The base URL {url} is not valid. It should look like http://localhost:8080/v1."
        )
        raise TravisError(ErrorCode.NO_MODEL, redact.redact_all_secrets(error_message))
    url = url.removesuffix("/chat/completions")
    return f"{url}/v1" if provider.id == CUSTOM_PROVIDER_ID and not parts.path else url
