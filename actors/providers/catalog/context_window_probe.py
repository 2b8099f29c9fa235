"""Query a local or custom server for the size of a model's context window."""

from contextlib import suppress

import httpx
import msgspec
import trio

from travis.actors.providers.auth.request_headers import resolve_auth_headers
from travis.actors.providers.catalog.schema import TokenLimit
from travis.actors.providers.connection_options import create_http_client
from travis.actors.providers.types import ModelContext, ProviderError, Route
from travis.json_depth import check_json_depth

_MODEL_LOAD_TIMEOUT_SECONDS = 300


class _LlamaCppMetadata(msgspec.Struct):
    n_ctx: TokenLimit | None = None


class _ServerModel(msgspec.Struct):
    id: str
    max_model_len: TokenLimit | None = None
    context_length: TokenLimit | None = None
    meta: _LlamaCppMetadata | None = None


class _ServerModelList(msgspec.Struct):
    data: list[_ServerModel]


class _OllamaModel(msgspec.Struct):
    model: str
    context_length: TokenLimit | None = None


class _OllamaModelList(msgspec.Struct):
    models: list[_OllamaModel]


async def probe_context_window(route: Route) -> int | None:
    ignored_errors = (httpx.HTTPError, httpx.InvalidURL, msgspec.DecodeError, ProviderError)
    with trio.move_on_after(10) as timeout_scope, suppress(RecursionError, *ignored_errors):
        base_url, model_id = route.model.base_url.removesuffix("/v1"), route.model.id
        _, auth_headers = await resolve_auth_headers(route, ModelContext("", []))
        async with create_http_client(httpx.URL(base_url)) as client:
            client.headers.update(auth_headers)
            client.headers.update(route.model.headers)
            model_list = await _get_json(client, f"{base_url}/v1/models", _ServerModelList)
            for server_model in model_list.data:
                # llama.cpp serves its single model under any name.
                if server_model.id in (model_id, f"{model_id}:latest") or (
                    server_model.meta and len(model_list.data) < 2
                ):
                    loaded_window = server_model.meta.n_ctx if server_model.meta else None
                    if (
                        window := loaded_window
                        or server_model.max_model_len
                        or server_model.context_length
                    ):
                        return window
                    timeout_scope.deadline += _MODEL_LOAD_TIMEOUT_SECONDS
                    return await _probe_ollama_context_window(client, base_url, server_model.id)
    return None


async def _probe_ollama_context_window(
    client: httpx.AsyncClient, base_url: str, model_id: str
) -> int | None:
    """Load `model_id` if necessary, and return its context window.

    Ollama determines the window when it loads a model, and silently truncates a longer prompt.
    """
    model_list = await _get_json(client, f"{base_url}/api/ps", _OllamaModelList)
    if all(model.model != model_id for model in model_list.models):
        await client.post(
            f"{base_url}/api/generate",
            json={"model": model_id},
            timeout=_MODEL_LOAD_TIMEOUT_SECONDS,
        )
        model_list = await _get_json(client, f"{base_url}/api/ps", _OllamaModelList)
    return next(
        (model.context_length for model in model_list.models if model.model == model_id), None
    )


async def _get_json[T](client: httpx.AsyncClient, url: str, response_type: type[T]) -> T:
    return msgspec.json.decode(
        check_json_depth((await client.get(url)).content), type=response_type
    )
