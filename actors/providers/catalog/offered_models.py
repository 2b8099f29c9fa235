"""Name the models that a provider offers, after it has refused one."""

import re
from contextlib import suppress

import httpx
import msgspec
import trio

from travis.actors.providers.auth.request_headers import resolve_auth_headers
from travis.actors.providers.catalog.snapshot import get_version_sort_key, load_listed_entries
from travis.actors.providers.connection_options import create_http_client
from travis.actors.providers.types import (
    ANTHROPIC,
    CHAT,
    GOOGLE,
    MISTRAL,
    RESPONSES,
    ModelContext,
    Route,
)
from travis.json_depth import check_json_depth
from travis.text import truncate_to_line

_MODEL_REFUSAL_PATTERN = (
    r"(?i)model_not_(?:found|supported|available)|not_found_error.*model"
    r"|(?:unknown|invalid|unsupported|no such|not a valid|not have access to(?: the)?) model"
    r"|\bmodel(?:s/|\W+\S+\W+|\W+)(?:\S+ )?(?:is |was |has been |has |does )?"
    r"(?:not (?:found|exist|supported|available)|no longer|deprecated|retired|decommissioned"
    r"|invalid|reached)"
)
_MAX_NAMED_MODELS = 12
_LISTING_TIMEOUT_SECONDS = 5


class _OfferedModel(msgspec.Struct):
    id: str | None = None
    name: str | None = None  # Google's field for the id


class _ModelListing(msgspec.Struct):
    data: list[_OfferedModel] = []
    models: list[_OfferedModel] = []


def is_model_refusal(status: int, body: str) -> bool:
    return status in (400, 403, 404, 410, 422) and bool(re.search(_MODEL_REFUSAL_PATTERN, body))


async def describe_offered_models(route: Route) -> str:
    """Return a sentence with alternatives to the model of `route`, or "" if none is known."""
    model = route.model
    listed_ids = load_listed_entries(model.provider).keys()
    offered_ids = await _fetch_model_ids(route)
    # A provider's own list includes models for embeddings, speech and images.
    model_ids = (offered_ids & listed_ids or offered_ids or listed_ids) - {model.id}
    if not model_ids:
        return ""
    newest_ids = sorted(sorted(model_ids), key=get_version_sort_key, reverse=True)
    names = ", ".join(truncate_to_line(id, 80) for id in newest_ids[:_MAX_NAMED_MODELS])
    if (omitted_count := len(newest_ids) - _MAX_NAMED_MODELS) > 0:
        names += f" and {omitted_count} more"
    source = f"{model.provider} offers" if offered_ids else f"For {model.provider}, the catalog has"
    return f" {source} {names}. Choose one with --model, or with defaultModel in settings.json."


async def _fetch_model_ids(route: Route) -> set[str]:
    model, headers = route.model, dict[str, str]()
    base_url = model.base_url
    if model.api in (ANTHROPIC, MISTRAL):
        base_url = f"{base_url.removesuffix('/v1')}/v1"
    elif model.api not in (CHAT, RESPONSES, GOOGLE):
        return set()
    if model.api == ANTHROPIC:
        headers["anthropic-version"] = "2023-06-01"
    ignored_errors = (httpx.HTTPError, msgspec.DecodeError, RecursionError)
    with trio.move_on_after(_LISTING_TIMEOUT_SECONDS), suppress(*ignored_errors):
        _, auth_headers = await resolve_auth_headers(route, ModelContext("", []))
        async with create_http_client(httpx.URL(base_url)) as client:
            headers |= auth_headers | (model.headers or {})
            response = await client.get(f"{base_url}/models", headers=headers)
        body = check_json_depth(response.raise_for_status().content)
        listing = msgspec.json.decode(body, type=_ModelListing)
        model_ids = (entry.id or entry.name for entry in listing.data or listing.models)
        return {model_id.removeprefix("models/") for model_id in model_ids if model_id}
    return set()
