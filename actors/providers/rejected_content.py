"""Find and remove history content that a provider rejects, and would reject in every request."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from travis.actors.providers.message_conversion import has_image, replace_images
from travis.actors.providers.types import ProviderError
from travis.actors.types.messages import AssistantMessage, ModelMessage, Text

REJECTED_THINKING, REJECTED_IMAGES = "earlier thinking", "images"
# Claude signs a thinking block together with all earlier content, so a compaction or a new tool
# invalidates it. OpenAI and Google tie the signature to the account. An image may be too large, or
# corrupt.
_ERROR_PATTERNS = {
    REJECTED_THINKING: (
        r"(?i)signature\b.*\bthinking|thought.?signature|encrypted.content|thinking. blocks"
    ),
    REJECTED_IMAGES: r"(?i)image",
}
_REJECTED_IMAGE_PLACEHOLDER = Text(
    "(An image is left out here, since the provider refused an image of this request.)"
)
RejectedContent = frozenset[tuple[str, int]]  # (content kind, message timestamp) pairs


def find_rejected_content(
    error: ProviderError, messages: Sequence[ModelMessage]
) -> RejectedContent:
    """Return all content of the kind that `error` mentions: providers rarely name the block."""
    is_permanent = not (error.retryable or error.context_overflow)
    kinds = [
        kind
        for kind, pattern in _ERROR_PATTERNS.items()
        if is_permanent and re.search(pattern, str(error))
    ]
    candidates = {
        (
            REJECTED_THINKING if isinstance(message, AssistantMessage) else REJECTED_IMAGES,
            message.timestamp,
        )
        for message in messages
        if isinstance(message, AssistantMessage) or has_image(message)
    }
    return frozenset(item for item in candidates if item[0] in kinds)


def strip_rejected_content(rejected: RejectedContent, message: ModelMessage) -> ModelMessage:
    if isinstance(message, AssistantMessage):
        # `adapt_messages` strips the thinking and the signatures from another model's reply.
        return (
            replace(message, model="")
            if (REJECTED_THINKING, message.timestamp) in rejected
            else message
        )
    return (
        replace_images(message, _REJECTED_IMAGE_PLACEHOLDER)
        if (REJECTED_IMAGES, message.timestamp) in rejected
        else message
    )
