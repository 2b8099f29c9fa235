"""Request OAuth tokens and refresh saved ones. Every function here blocks."""

import base64
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httpx
import msgspec
import trio

from travis import __version__
from travis.actors.providers.async_adapters import call_maybe_async
from travis.actors.providers.auth.constants import COPILOT_HEADERS, OPENAI_API_URL
from travis.actors.providers.auth.credential_store import (
    Credential,
    edit_credentials,
    get_auth_path,
    parse_credential,
)
from travis.actors.providers.catalog.registry import registered_providers
from travis.actors.providers.connection_options import get_connection_options
from travis.actors.providers.errors import extract_error_message
from travis.actors.providers.message_conversion import JsonObject, omit_none, try_decode_json
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import read_json_config

OPENAI_AUTH_URL = "https://auth.openai.com"
GITHUB_API_URL = "https://api.{host}"
# Used only to refresh a login that Travis234 saved. New logins do not use this client.
_CODEX_CLIENT_ID = "app_EMoamEEZ73f0CkXaXp7hrann"
_REFRESH_MARGIN_MS = 120_000


def send_auth_request(method: str, url: str, **options: Any) -> JsonObject:
    """Send a request to the login server at `url`, and return its JSON object."""
    default_headers = {"accept": "application/json", "user-agent": f"Travis234/{__version__}"}
    options["headers"] = default_headers | options.get("headers", {})
    try:
        response = httpx.request(
            method, url, timeout=20, **options, **get_connection_options(httpx.URL(url))
        )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise TravisError(ErrorCode.LOGIN_UNREACHABLE, f"Cannot reach {url}: {error}.") from None
    if response.status_code >= 500 or response.status_code == 429:
        error_message = (
            f"{url} returned HTTP {response.status_code}: {extract_error_message(response.text)}."
        )
        raise TravisError(ErrorCode.LOGIN_UNREACHABLE, error_message)
    return try_decode_json(response.text, dict) or {"error": response.text}


def get_required_string(response_body: JsonObject, name: str) -> str:
    if isinstance(value := response_body.get(name), str) and value:
        return value
    error_fields = {
        k: response_body[k]
        for k in ("error", "error_description", "message")
        if response_body.get(k)
    }
    reason = (
        extract_error_message(msgspec.json.encode(error_fields).decode())
        if error_fields
        else f"the response has no `{name}`"
    )
    raise TravisError(ErrorCode.LOGIN_FAILED, f"The login server rejected the request: {reason}.")


def get_number(response_body: JsonObject, name: str, default: float) -> float:
    with suppress(KeyError, TypeError, ValueError):
        return max(0.0, float(response_body[name]))
    return default


def request_chatgpt_tokens(client_id: str | None, **grant: str) -> JsonObject:
    url = (
        f"{OPENAI_AUTH_URL}/api/accounts/oauth/token"
        if client_id
        else f"{OPENAI_AUTH_URL}/oauth/token"
    )
    fields = omit_none(
        client_id=client_id or _CODEX_CLIENT_ID, resource=client_id and OPENAI_API_URL, **grant
    )
    response_body = send_auth_request("POST", url, data=fields)
    access_token = get_required_string(response_body, "access_token")
    return omit_none(
        type="oauth",
        access=access_token,
        refresh=response_body.get("refresh_token") or grant.get("refresh_token"),
        expires=int((time.time() + get_number(response_body, "expires_in", 3600)) * 1000),
        clientId=client_id,
    )


def get_chatgpt_account_id(token: str) -> str | None:
    with suppress(ValueError, LookupError, TypeError, msgspec.DecodeError):
        claims = msgspec.json.decode(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        return str(claims["https://api.openai.com/auth"]["chatgpt_account_id"])
    return None


def _request_copilot_tokens(github_token: str, host: str) -> JsonObject:
    """Exchange `github_token` for a Copilot token, for a login that Travis234 saved."""
    url = f"{GITHUB_API_URL.format(host=host)}/copilot_internal/v2/token"
    headers = COPILOT_HEADERS | {"authorization": f"Bearer {github_token}"}
    response_body = send_auth_request("GET", url, headers=headers)
    expires = int(get_number(response_body, "expires_at", time.time() + 1500) * 1000)
    access_token = get_required_string(response_body, "token")
    return {"type": "oauth", "access": access_token, "refresh": github_token, "expires": expires}


_REFRESHERS: dict[str, Callable[[Credential], JsonObject]] = {
    "openai-codex": lambda credential: request_chatgpt_tokens(
        credential.client_id, grant_type="refresh_token", refresh_token=credential.refresh or ""
    ),
    "github-copilot": lambda credential: _request_copilot_tokens(
        credential.refresh or "", credential.enterprise_host
    ),
}


def get_valid_token(
    provider_id: str, offline: bool, rejected_token: str | None
) -> tuple[str, Credential]:
    """Return (token, credential), refreshed if it is expiring or equals `rejected_token`.

    If several processes call this, one refreshes the token while the others wait.
    """

    def should_refresh(entry: JsonObject) -> bool:
        credential = parse_credential(provider_id, entry)
        margin_ms = _REFRESH_MARGIN_MS if can_refresh and not offline else 0
        is_expiring = (
            credential.expires is not None and credential.expires < time.time() * 1000 + margin_ms
        )
        return credential.type == "oauth" and (
            is_expiring or _get_access_token(provider_id, entry) == rejected_token
        )

    can_refresh = provider_id in _REFRESHERS or bool(
        _get_extension_callback(provider_id, "refreshToken")
    )
    entry = _require_entry(provider_id, read_json_config(get_auth_path()))
    if should_refresh(entry):
        if offline or not can_refresh:
            hint = (
                "Start without --offline" if can_refresh else f"Run `travis234 login {provider_id}`"
            )
            raise TravisError(
                ErrorCode.LOGIN_EXPIRED, f"The login to {provider_id} has expired. {hint}."
            )
        with edit_credentials() as entries:
            if should_refresh(entry := _require_entry(provider_id, entries)):
                entry = entries[provider_id] = entry | _refresh_entry(provider_id, entry)
    return _get_access_token(provider_id, entry), parse_credential(provider_id, entry)


def _require_entry(provider_id: str, entries: JsonObject) -> Any:
    if entry := entries.get(provider_id):
        return entry
    raise TravisError(
        ErrorCode.NO_MODEL,
        f"No login for {provider_id} is saved. Run `travis234 login {provider_id}`.",
    )


def _refresh_entry(provider_id: str, entry: JsonObject) -> JsonObject:
    try:
        if refresh := _get_extension_callback(provider_id, "refreshToken"):
            return dict(trio.from_thread.run(call_maybe_async, refresh, dict(entry)))
        return _REFRESHERS[provider_id](parse_credential(provider_id, entry))
    except Exception as error:
        if isinstance(error, TravisError) and error.code == ErrorCode.LOGIN_UNREACHABLE:
            raise
        error_message = f"Cannot refresh the login. {error} Run `travis234 login {provider_id}`."
        raise TravisError(ErrorCode.LOGIN_EXPIRED, error_message) from None


def _get_access_token(provider_id: str, entry: JsonObject) -> str:
    if get_api_key := _get_extension_callback(provider_id, "getApiKey"):
        return str(trio.from_thread.run(call_maybe_async, get_api_key, dict(entry)))
    credential = parse_credential(provider_id, entry)
    return (credential.access or credential.key or "").strip()


def _get_extension_callback(provider_id: str, name: str) -> Any:
    return (
        (registered_providers[provider_id].oauth or {}).get(name)
        if provider_id in registered_providers
        else None
    )
