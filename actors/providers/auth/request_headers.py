"""Build the authentication headers for each provider."""

import re

import trio
from msgspec.structs import replace

from travis.actors.providers.auth.constants import COPILOT_HEADERS, OPENAI_API_URL
from travis.actors.providers.message_conversion import has_image
from travis.actors.providers.types import (
    ANTHROPIC,
    AZURE,
    CODEX,
    GOOGLE,
    VERTEX,
    ModelContext,
    ProviderError,
    Route,
)
from travis.actors.types.messages import UserMessage
from travis.error_codes import ErrorCode
from travis.errors import TravisError
lazy from travis.actors.providers.auth.cloud import get_google_auth_headers
lazy from travis.actors.providers.auth.oauth_tokens import get_chatgpt_account_id, get_valid_token

_KEY_HEADERS = {
    ANTHROPIC: "x-api-key",
    AZURE: "api-key",
    GOOGLE: "x-goog-api-key",
    VERTEX: "x-goog-api-key",
}
_CODEX_URL = "https://chatgpt.com/backend-api"
_COPILOT_URL = "https://api.individual.githubcopilot.com"


async def refresh_route_token(route: Route, rejected_token: str | None = None) -> Route:
    """Return `route` with a token that has not expired and is not `rejected_token`."""
    try:
        # Not abandoned on cancellation: a refresh token is single-use, so the new one must be
        # saved.
        token, credential = await trio.to_thread.run_sync(
            get_valid_token, route.model.provider, route.offline, rejected_token
        )
    except TravisError as error:
        raise ProviderError(
            error.message, retryable=error.code == ErrorCode.LOGIN_UNREACHABLE
        ) from None
    model = route.model
    if credential.client_id and model.api == CODEX:
        route = replace(route, uses_chatgpt_plan=True)
        if model.base_url == _CODEX_URL:
            model = replace(model, base_url=OPENAI_API_URL)
    if model.base_url == _COPILOT_URL:  # the token names the host that serves its plan
        if host_match := re.search(r"proxy-ep=proxy\.([\w.-]+)", token):
            model = replace(model, base_url=f"https://api.{host_match[1]}")
        elif credential.enterprise_url:
            model = replace(model, base_url=f"https://copilot-api.{credential.enterprise_host}")
    return replace(route, model=model, key=token, uses_oauth_token=credential.type == "oauth")


async def resolve_auth_headers(route: Route, context: ModelContext) -> tuple[Route, dict[str, str]]:
    """Return (route, auth headers). Cloud credentials may add a project id to the route."""
    model, key = route.model, route.key
    if key is None and model.api == VERTEX:
        headers, project = await trio.to_thread.run_sync(
            get_google_auth_headers, route.variables, abandon_on_cancel=True
        )
        variables = route.variables | {"GOOGLE_CLOUD_PROJECT": project}
        return replace(route, variables=variables), headers
    return route, _build_key_headers(route, key, context) if key else {}


def _build_key_headers(route: Route, key: str, context: ModelContext) -> dict[str, str]:
    model, bearer_header = route.model, {"authorization": f"Bearer {key}"}
    if model.provider == "cloudflare-ai-gateway":  # `authorization` would be forwarded upstream
        return {"cf-aig-authorization": f"Bearer {key}"}
    if model.provider == "github-copilot":
        is_editor_token = key.startswith("tid=")
        return (
            bearer_header
            | (COPILOT_HEADERS if is_editor_token else {})
            | _build_copilot_headers(context)
        )
    if model.api == CODEX and not route.uses_chatgpt_plan:
        return bearer_header | (
            {"chatgpt-account-id": account_id}
            if (account_id := get_chatgpt_account_id(key))
            else {}
        )
    if model.provider == "anthropic" and (route.uses_oauth_token or key.startswith("sk-ant-oat")):
        return bearer_header | {"anthropic-beta": "oauth-2025-04-20"}
    return {_KEY_HEADERS[model.api]: key} if model.api in _KEY_HEADERS else bearer_header


def _build_copilot_headers(context: ModelContext) -> dict[str, str]:
    """Return Copilot's headers. They flag user-initiated requests, which it bills, and images."""
    is_user_initiated = not context.messages or isinstance(context.messages[-1], UserMessage)
    has_images = any(map(has_image, context.messages))
    headers = {
        "x-initiator": "user" if is_user_initiated else "agent",
        "openai-intent": "conversation-edits",
    }
    return headers | ({"copilot-vision-request": "true"} if has_images else {})
