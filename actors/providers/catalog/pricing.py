"""Add prices and the context window to a route.

They come from the catalog, or for a model that it does not list, from genai-prices. That library
takes 200 ms and 25 MB to load, so a child process runs `pricing_query`, and each result is cached
on disk.
"""

import importlib.util
import os
import subprocess
import sys
import time
from contextlib import suppress
from urllib.parse import quote

import msgspec
from msgspec.structs import replace
lazy import trio

from travis.actors.providers.catalog.registry import apply_context_window
from travis.actors.providers.catalog.schema import (
    BUILTIN_PROVIDERS_BY_ID,
    CUSTOM_PROVIDER_ID,
    ModelEntry,
    Provider,
)
from travis.actors.providers.catalog.snapshot import get_listed_entry
from travis.actors.providers.types import Route
from travis.files import write_atomically
from travis.paths import ensure_private_directory, get_agent_directory
lazy from travis.actors.providers.catalog.context_window_probe import probe_context_window


def is_priced_model_id(provider: Provider, name: str) -> bool:
    """Return whether genai-prices recognizes `name`. It also has old ids, and aliases."""
    return provider.models is None and _query_genai_prices(provider, name) is not None


def add_catalog_metadata(route: Route) -> Route:
    """Return `route` with any unconfigured prices and window. Blocks if they are not cached."""
    provider = BUILTIN_PROVIDERS_BY_ID.get(route.model.provider)
    if provider is None or (route.model.cost and not route.is_window_assumed):
        return route
    model_id = route.model.id
    entry = get_listed_entry(provider.id, model_id) or _query_genai_prices(provider, model_id)
    if entry is None:
        return route
    cost = route.model.cost or (None if provider.flat_rate else entry.cost)
    route = replace(route, model=replace(route.model, cost=cost))
    return _apply_reported_window(route, entry.context_window)


async def add_catalog_metadata_async(route: Route) -> Route:
    provider = BUILTIN_PROVIDERS_BY_ID.get(route.model.provider)
    if provider and provider.genai_prices_id and not get_listed_entry(provider.id, route.model.id):
        return await trio.to_thread.run_sync(add_catalog_metadata, route, abandon_on_cancel=True)
    return add_catalog_metadata(route)


async def resolve_model_metadata(route: Route) -> Route:
    """Return `route` with its context window and prices, from the catalog or a custom server."""
    model = route.model
    is_custom_server = (
        model.provider == CUSTOM_PROVIDER_ID or model.provider not in BUILTIN_PROVIDERS_BY_ID
    )
    if not (is_custom_server and route.is_window_assumed and model.base_url) or route.offline:
        return await add_catalog_metadata_async(route)
    return _apply_reported_window(route, await probe_context_window(route))


def has_known_cost(route: Route) -> bool:
    """Return whether the prices of `route` are known. Blocks before `resolve_model_metadata`."""
    return add_catalog_metadata(route).model.cost is not None


def _apply_reported_window(route: Route, context_window: int | None) -> Route:
    if not (route.is_window_assumed and context_window):
        return route
    model = apply_context_window(route.model, context_window)
    return replace(route, model=model, is_window_assumed=False)


def _query_genai_prices(provider: Provider, model_id: str) -> ModelEntry | None:
    if provider.genai_prices_id is None:
        return None
    module_spec = importlib.util.find_spec("genai_prices")
    install_mtime_ns = (
        os.stat(module_spec.origin).st_mtime_ns if module_spec and module_spec.origin else 0
    )
    # Prices change on given dates, so they expire daily.
    cache_version = f"{install_mtime_ns} {int(time.time() // 86_400)}\n".encode()
    cache_name = quote(f"{provider.genai_prices_id}/{model_id}", safe="")[-200:]
    cache_path = get_agent_directory() / "cache" / "prices" / cache_name
    with suppress(OSError, msgspec.DecodeError):
        if (response := cache_path.read_bytes()).startswith(cache_version):
            return _decode_entry(response[len(cache_version) :])
    argv = [sys.executable, "-P", "-m", f"{__name__}_query", provider.genai_prices_id, model_id]
    completed_process = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True)
    if completed_process.returncode:
        return None
    with suppress(OSError):  # the cache is optional
        ensure_private_directory(cache_path.parent)
        write_atomically(cache_path, cache_version + completed_process.stdout)
    return _decode_entry(completed_process.stdout)


def _decode_entry(response: bytes) -> ModelEntry | None:
    return None if response == b"null" else msgspec.json.decode(response, type=ModelEntry)
