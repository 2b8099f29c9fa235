"""Convert provider errors into `ProviderError`, with a message and a retry decision."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from travis.actors.providers.limits import (
    ProviderLimit,
    has_zero_quota,
    parse_retry_delay,
    recognize_limit,
)
from travis.actors.providers.types import ProviderError, ProviderUnreachableError
from travis.json_depth import check_json_depth
from travis.redact import redact_all_secrets
from travis.text import truncate_to_line

_RETRYABLE_STATUS_CODES = (408, 409, 425, 429)
_RATE_LIMIT_PATTERN = r"(?i)rate.?limit|throttl|overloaded|too many (?:requests|tokens)"
_PERMANENT_ERROR_PATTERN = (
    r"(?i)invalid|validation|authentication|permission|not_found|quota|billing|policy"
)
_CONTEXT_OVERFLOW_PATTERN = (
    r"(?i)(?:prompt|input|request|conversation) (?:is )?too long|request_too_large"
    r"|context[ _](?:length|window|size)[ _]exceed|exceed\w*[ _](?:\S+ ){0,4}context[ _]"
    r"|maximum (?:context|prompt) length|exceeds the maximum (?:number of tokens|allowed input)"
    r"|than the (?:model's )?context|reduce the length of the messages"
    r"|token count of \d+ exceeds|exceeded model token limit|prompt exceeds max length"
    r"|range of input length should be|decoded body exceeds|configured context size"
    r"|maximum model length|input validation error: .inputs"
)
_ZERO_QUOTA_ADVICE = (
    " This key's tier has no quota for the model. Enable billing, or choose another with --model."
)


class UnauthorizedError(ProviderError):
    """HTTP 401. A refreshed OAuth token may fix it."""


class ProviderLimitError(ProviderError):
    """The provider does not serve requests now, for the reason in `limit`."""

    def __init__(self, message: str, limit: ProviderLimit) -> None:
        super().__init__(
            message, retryable=limit.kind != "no_credit", retry_after=limit.retry_after
        )
        self.limit = limit


def make_outage_error(message: str) -> ProviderError:
    return ProviderLimitError(message, ProviderLimit("outage"))


def get_provider_limit(error: ProviderError) -> ProviderLimit | None:
    """Return the limit that caused `error`, or None if it concerns only one request."""
    if isinstance(error, ProviderUnreachableError):
        return ProviderLimit("unreachable")
    return error.limit if isinstance(error, ProviderLimitError) else None


def make_http_error(
    status: int, headers: Mapping[str, str], body: bytes, url: str
) -> ProviderError:
    text = body.decode(errors="replace")
    message = f"{url} returned HTTP {status}: {extract_error_message(text) or 'empty body'}."
    is_rate_limited = status == 429 or re.search(_RATE_LIMIT_PATTERN, text)
    if not is_rate_limited and (status == 413 or re.search(_CONTEXT_OVERFLOW_PATTERN, text)):
        return ProviderError(message, retryable=False, context_overflow=True)
    if limit := recognize_limit(status, headers, text, time.time()):
        advice = _ZERO_QUOTA_ADVICE if has_zero_quota(text) else ""
        return ProviderLimitError(message + advice, limit)
    if status == 401:
        return UnauthorizedError(
            f"{message} Check the key, or run `travis234 login`.", retryable=False
        )
    if status == 403 or "API_KEY_INVALID" in text:
        message += " Check the key."
    elif status in (404, 405) or status < 400:
        message += " Check the base URL and model."
    return ProviderError(
        message,
        retryable=status >= 500 or status in _RETRYABLE_STATUS_CODES,
        retry_after=parse_retry_delay(headers, text, time.time()),
    )


def make_stream_error(error: Any, error_type: str = "") -> ProviderError:
    """Return the `ProviderError` for an error event in a response with status 200."""
    text = error if isinstance(error, str) else msgspec.json.encode(error).decode()
    fields = error if isinstance(error, dict) else {}
    code, error_type = fields.get("code"), f"{error_type} {fields.get('type')} {fields.get('code')}"
    message, is_rate_limited = (
        f"The provider failed: {extract_error_message(text)}.",
        bool(re.search(_RATE_LIMIT_PATTERN, error_type + text)),
    )
    if not is_rate_limited and re.search(_CONTEXT_OVERFLOW_PATTERN, text):
        return ProviderError(message, retryable=False, context_overflow=True)
    status = code if isinstance(code, int) and 400 <= code < 600 else None
    limit = recognize_limit(status, {}, f"{error_type} {text}", time.time())
    if limit and limit.kind != "unreachable":
        return ProviderLimitError(message, limit)
    if isinstance(code, int):
        retryable = code >= 500 or code in _RETRYABLE_STATUS_CODES
    else:
        retryable = is_rate_limited or not re.search(_PERMANENT_ERROR_PATTERN, error_type)
    return ProviderError(message, retryable=retryable)


def make_early_stop_error(reason: str, *, retryable: bool) -> ProviderError:
    return ProviderError(f"The provider ended the reply: {reason}.", retryable=retryable)


def extract_error_message(text: str) -> str:
    """Return the redacted message in the error body `text`, in any provider's format."""
    detail: Any = text
    with suppress(msgspec.DecodeError, RecursionError):
        detail = msgspec.json.decode(check_json_depth(text))
    for _ in range(4):
        match detail:
            case {"metadata": {"raw": str(upstream_message)}, "message": str(gateway_message)}:
                # A gateway quotes the error of the upstream provider.
                detail = f"{gateway_message}: {upstream_message}"
            case dict():
                field_names = ("error_description", "message", "Message", "error", "detail")
                detail = next(filter(None, map(detail.get, field_names)), detail)
            case [first, *_]:
                detail = first
    # Redact before truncating, because a truncated key would no longer be recognized.
    return truncate_to_line(redact_all_secrets(str(detail)), 500).rstrip(".")
