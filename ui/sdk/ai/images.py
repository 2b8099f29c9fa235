"""Generate images. Image models are separate from chat models."""

import base64
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
lazy import httpx

from travis.actors.providers.async_adapters import call_maybe_async
from travis.actors.providers.types import Model
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.json_depth import check_json_depth
from travis.redact import redact_all_secrets, register_secret
from travis.ui.sdk.ai.models import Models
from travis.ui.sdk.loop_thread import run_in_thread
lazy from travis.actors.providers.connection_options import create_http_client
lazy from travis.actors.providers.errors import make_http_error, make_stream_error
lazy from travis.actors.providers.message_conversion import omit_none


class ImageModel(msgspec.Struct, frozen=True):
    id: str
    provider: str
    api: str
    base_url: str = ""
    sizes: Sequence[str] = ()
    output: Sequence[str] = ("image",)


class ImageGenerationOptions(msgspec.Struct, frozen=True):
    size: str | None = None
    n: int = 1
    quality: str | None = None
    style: str | None = None
    api_key: str | None = None
    headers: Mapping[str, str] | None = None
    timeout_seconds: float = 60.0
    max_response_bytes: int = 20 * 2**20
    models: Models | None = None  # provides the key if `api_key` is None


class GeneratedImage(msgspec.Struct, frozen=True):
    mime_type: str
    data: bytes | None = None
    url: str | None = None
    revised_prompt: str | None = None


class ImageGenerationError(TravisError):
    pass


_registered_providers: dict[str, Callable[..., Any]] = {}


def register_image_provider(name: str, generate: Callable[..., Any]) -> None:
    """Register `generate(model, prompt, options)`, sync or async, for API or provider `name`."""
    _registered_providers[name] = generate


def unregister_image_provider(name: str) -> None:
    _registered_providers.pop(name, None)


async def generate_images(
    model: ImageModel, prompt: str, options: ImageGenerationOptions | None = None
) -> tuple[GeneratedImage, ...]:
    options = options or ImageGenerationOptions()
    register_secret(options.api_key or "")
    if not prompt.strip() or options.n < 1:
        raise ImageGenerationError(
            ErrorCode.INVALID_REQUEST,
            f"`prompt` must not be empty, and `n` ({options.n}) must be at least 1.",
        )
    if options.size and model.sizes and options.size not in model.sizes:
        raise ImageGenerationError(
            ErrorCode.INVALID_REQUEST,
            f"Unsupported size {options.size!r}. Use: {', '.join(model.sizes)}.",
        )
    registered_provider = _registered_providers.get(model.api) or _registered_providers.get(
        model.provider
    )
    if not (generate := registered_provider or _BUILTIN_PROVIDERS.get(model.api)):
        raise ImageGenerationError(
            ErrorCode.UNKNOWN_PROVIDER, f"No image provider is registered for {model.api!r}."
        )
    try:
        images = tuple(await call_maybe_async(generate, model, prompt, options))
    except ImageGenerationError:
        raise
    except Exception as error:
        raise ImageGenerationError(
            ErrorCode.PROVIDER_ERROR, redact_all_secrets(str(error) or repr(error))
        ) from None
    if not images:
        raise ImageGenerationError(ErrorCode.PROVIDER_ERROR, "The provider returned no image.")
    return images


async def _generate_openai_images(
    model: ImageModel, prompt: str, options: ImageGenerationOptions
) -> Any:
    parameters = {name: getattr(options, name) for name in ("n", "size", "quality", "style")}
    response_body = await _post_json(
        model, options, "images/generations", parameters | {"prompt": prompt}
    )
    mime_type = f"image/{response_body.get('output_format') or 'png'}"
    return [
        GeneratedImage(
            mime_type,
            base64.b64decode(image["b64_json"]) if image.get("b64_json") else None,
            image.get("url"),
            image.get("revised_prompt"),
        )
        for image in response_body.get("data") or ()
    ]


async def _generate_openrouter_images(
    model: ImageModel, prompt: str, options: ImageGenerationOptions
) -> Any:
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "modalities": model.output,
        "image_config": options.size and {"image_size": options.size},
    }
    response_bodies = [
        await _post_json(model, options, "chat/completions", body) for _ in range(options.n)
    ]
    messages = [
        choice["message"]
        for response_body in response_bodies
        for choice in response_body.get("choices") or ()
    ]
    return [
        _parse_image_url(image["image_url"]["url"])
        for m in messages
        for image in m.get("images") or ()
    ]


def _parse_image_url(url: str) -> GeneratedImage:
    mime_type, base64_marker, data = url.removeprefix("data:").partition(";base64,")
    if base64_marker:
        return GeneratedImage(mime_type, base64.b64decode(data))
    return GeneratedImage("image/png", url=url)


_BUILTIN_PROVIDERS = {
    "openai-images": _generate_openai_images,
    "openrouter-images": _generate_openrouter_images,
}


async def _post_json(
    model: ImageModel, options: ImageGenerationOptions, path: str, body: dict[str, Any]
) -> dict[str, Any]:
    route_model = Model(model.id, provider=model.provider, base_url=model.base_url)
    route = await run_in_thread(
        lambda: (options.models or Models()).resolve_route(route_model, api_key=options.api_key)
    )
    url, buffer = httpx.URL(f"{route.model.base_url}/{path}"), bytearray()
    headers = httpx.Headers(omit_none(authorization=route.key and f"Bearer {route.key}"))
    for extra_headers in ({"accept": "application/json"}, route.model.headers, options.headers):
        headers.update(extra_headers)
    request_body = omit_none(model=model.id, **body)
    async with (
        create_http_client(url) as client,
        client.stream(
            "POST", url, json=request_body, headers=headers, timeout=options.timeout_seconds
        ) as response,
    ):
        async for chunk in response.aiter_bytes():
            buffer += chunk
            if len(buffer) > options.max_response_bytes:
                raise ImageGenerationError(
                    ErrorCode.TOO_LARGE, "The response exceeds `max_response_bytes`."
                )
    if not response.is_success:
        raise make_http_error(response.status_code, response.headers, bytes(buffer), str(url))
    response_body = msgspec.json.decode(check_json_depth(bytes(buffer)), type=dict[str, Any])
    if response_body.get("error"):
        raise make_stream_error(response_body["error"])
    return response_body
