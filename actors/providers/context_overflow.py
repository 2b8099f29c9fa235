"""Recognize a context overflow from sizes, whatever the server's wording."""

import re

from travis.actors.providers.response_builder import ResponseBuilder, estimate_prompt_tokens
from travis.actors.providers.types import Model, ModelContext, ProviderError

_INVALID_REQUEST_STATUS_CODES = (400, 422)
# The estimate of a prompt's tokens can be this far below the provider's count.
_FULL_WINDOW_FRACTION = 0.8
# Some servers answer an overflow with an empty body. A smaller prompt fits every usable window.
_MIN_UNEXPLAINED_OVERFLOW_TOKENS = 8000
_OTHER_CAUSE_PATTERN = (
    r"(?i)image|signature|credit|billing|quota|api.?key|budget_tokens"
    r"|max(?:imum)?.?(?:output.|completion.)?tokens\W{1,4}(?:\d+ >|must|is too|should)"
)


def is_oversized_prompt(status: int, body: str, context: ModelContext, model: Model) -> bool:
    """Return whether the size of `context` explains an error response."""
    if status not in _INVALID_REQUEST_STATUS_CODES or re.search(_OTHER_CAUSE_PATTERN, body):
        return False
    prompt_tokens = estimate_prompt_tokens(context)
    if prompt_tokens >= _FULL_WINDOW_FRACTION * model.context_window:
        return True
    if not body.strip():
        return prompt_tokens >= _MIN_UNEXPLAINED_OVERFLOW_TOKENS
    # The window may be smaller than assumed. Servers then quote it, or the prompt's size.
    quoted_numbers = re.findall(r"(?<![\w.-])(?:\d{1,3}(?:,\d{3})+|\d{4,8})(?![\w-])", body)
    return bool(re.search(r"(?i)token|context|length", body)) and any(
        prompt_tokens / 2 <= int(number.replace(",", "")) <= prompt_tokens * 2
        for number in quoted_numbers
    )


def check_silent_overflow(builder: ResponseBuilder) -> None:
    """Raise `ProviderError` if the server truncated the prompt, and had no tokens left to reply."""
    usage, window = builder.usage, builder.model.context_window
    if (
        builder.stop_reason == "length"
        and not usage.output
        and usage.prompt_tokens >= window * 0.99
    ):
        error_message = f"The prompt fills the context length of {window} tokens."
        raise ProviderError(error_message, retryable=False, context_overflow=True)
