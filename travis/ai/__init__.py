"""Call models without the agent. The async functions work under both trio and asyncio."""

from travis.ui.sdk.ai.images import (
    GeneratedImage,
    ImageGenerationError,
    ImageGenerationOptions,
    ImageModel,
    generate_images,
    register_image_provider,
    unregister_image_provider,
)
from travis.ui.sdk.ai.models import AsyncModels, Models, Provider, create_models, create_provider
from travis.ui.sdk.ai.proxy import stream_proxy

__all__ = [
    "AsyncModels",
    "GeneratedImage",
    "ImageGenerationError",
    "ImageGenerationOptions",
    "ImageModel",
    "Models",
    "Provider",
    "create_models",
    "create_provider",
    "generate_images",
    "register_image_provider",
    "stream_proxy",
    "unregister_image_provider",
]
