"""Recognize rate limits, usage limits, outages and exhausted credit, and when they end.

The input is an HTTP response, or the error text of an external agent, which quotes or rewords one.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Literal
lazy from email.utils import parsedate_to_datetime
lazy from zoneinfo import ZoneInfo

import msgspec

from travis.time_format import format_countdown, format_local_time

# `no_credit` does not end by itself. `unreachable` is an outage only if the address worked before.
LimitKind = Literal["rate_limit", "usage_limit", "outage", "no_credit", "unreachable"]

MAX_DELAY_SECONDS = 366 * 86_400.0
_MAX_TEXT_LENGTH = 16_384
_MIN_BACKOFF_SECONDS = 0.05
_MAX_FREQUENT_FAILURES = 20
_MAX_ERROR_LINES = 3
# A time of day that passed this recently means "now", and not the same time tomorrow.
_RECENT_PAST = timedelta(minutes=15)
_OUTAGE_STATUS_CODES = frozenset({408, *range(500, 600)}) - {501, 505}
_ZERO_QUOTA_PATTERN = r"(?i)quota exceeded for metric[^\n]{0,200}?\blimit: 0\b(?!\.\d)"
_NO_CREDIT_PATTERN = (
    r"(?i)insufficient_(?:quota|g1_credits)|usage_not_included|sharing_usage_limit"
    r"|billing_(?:hard_limit|not_active|error)|credit[ _]balance[ _](?:is too low|exhausted)"
    r"|spend_limit_(?:exceeded|reached)|organization_usage_limit_exceeded"
    r"|exceeded its (?:\w+ )?spend(?:ing)? cap|Quota exceeded\. Check your plan"
    r"|(?:extra usage is|usage credits are) required|package has expired|plan does not yet include"
    r"|\b(?:Credits|MonthlyLimit|UserLimit)Error\b|CreditLimitExceeded"  # from OpenCode Zen
)
# A response with status 400 may quote these phrases from the request or from the model's output.
_NO_CREDIT_PHRASE_PATTERN = (
    r"(?i)insufficient[ _](?:quota|balance|credits|funds)|out of credits|credits are depleted"
)
# Some gateways send these with status 429 or 5xx.
_WRONG_KEY_OR_MODEL_PATTERN = r"(?i)model_not_found|invalid_api_key|authentication_?error"
# OpenAI uses this sentence for exhausted credit, and Google for every quota.
_AMBIGUOUS_QUOTA_PATTERN = r"You exceeded your current quota"
_GOOGLE_PATTERN = r"RESOURCE_EXHAUSTED|ai\.google\.dev|googleapis\.com"
_GOOGLE_DAILY_PATTERN = r'"quotaId\\*": *\\*"[\w-]*(?:PerDay|Daily)|exhausted your daily quota'
_USAGE_LIMIT_PATTERN = (
    r"(?i)usage[ _]?limit|(?:hit|reached) your [\w -]{0,30}limit|exhausted your capacity"
    r"|(?:hour|daily|weekly|monthly|session) limit reached|free usage exceeded"
)
_SPEND_LIMIT_TEXT = "You have reached your specified"  # from Anthropic, with status 400
# One request is larger than the whole per-minute quota, so it can never succeed.
_OVERSIZED_REQUEST_PATTERN = r"Request too large for"
_RATE_LIMIT_PATTERN = (
    r"(?i)rate.?limit|throttl|too many (?:requests|tokens)|resource.?(?:has been )?exhausted"
    r"|temporarily limiting requests|exceeded your current quota|\bslow_down\b"
    r"|request a quota increase through|possible quota limitations"  # Gemini CLI, for status 429
)
_OUTAGE_PATTERN = (
    r"(?i)overloaded|at capacity|high demand|service.?unavailable|bad gateway|gateway time-?out"
    r"|internal.?server.?(?:error|exception)|\b(?:api|server|timeout)_error\b"
    r"|request timed out|no capacity available|service is currently unavailable"
)
_UNREACHABLE_PATTERN = (
    r"(?i)(?:unable to|cannot) connect to (?:the )?API|connection (?:error|failed|refused)"
    r"|error sending request|fetch failed|stream disconnected before completion"
)
# Marks a line as a provider's error, unlike a program's remark or test result about rate limits.
_PROVIDER_ERROR_PATTERN = (
    r"\b(?:RateLimit|ServiceUnavailable|InternalServer|APIConnection|APITimeout|Overloaded)Error:"
    r"|RESOURCE_EXHAUSTED|(?i:\bAPI Error\b|\b(?:rate_limit|overloaded)_error\b|insufficient_quota"
    r"|(?:rate|usage)[ _]limit[ _](?:exceeded|reached)\b|429:? too many requests"
    r"|(?:hit|reached|exceeded|exhausted) your |credit balance is too low|out of credits)"
)
_STATUS_IN_TEXT_PATTERN = (
    r"(?i)(?:^|API Error:? |HTTP |status:? |rejected \(|\"code\": ?)([45]\d\d)\b"
)
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_DURATION_PART_PATTERN = (
    r"(\d{1,9}(?:\.\d+)?) ?(ms|s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)"
    r"(?![a-z])"
)
_DURATION_IN_TEXT_PATTERN = (
    rf"(?i)(?:again|retry|resets?) (?:in|after) ~?((?:{_DURATION_PART_PATTERN},? ?){{1,4}})"
)
_UTC_TIME_PATTERN = r"(\d{4}-\d\d-\d\d)(?: at)? (\d\d:\d\d(?::\d\d)?) UTC"
_CLOCK_TIME_PATTERN = (
    r"(?i)(?:resets|again)(?: at)? "
    r"(?:(?P<month>[a-z]{3})[a-z]* (?P<day>\d\d?)(?:st|nd|rd|th)?,? "
    r"(?:(?P<year>\d{4}),? )?(?:at )?)?"
    r"(?P<hour>\d\d?)(?::(?P<minute>\d\d))?\s?(?P<period>[ap])m(?: \((?P<zone>[\w/+-]{1,64})\))?"
)
_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")


class ProviderLimit(msgspec.Struct, frozen=True, rename="camel"):
    """The reason why a provider does not serve requests now."""

    kind: LimitKind
    retry_after: float = 0  # in seconds; 0 if the provider gave no time


def recognize_limit(
    status: int | None, headers: Mapping[str, str], text: str, now: float
) -> ProviderLimit | None:
    """Return the limit that an error describes, or None for any other error.

    `status` is None if it is unknown. `headers` has lowercase names. `now` is a Unix time.
    """
    text = text[:_MAX_TEXT_LENGTH]
    if status is None and (match := re.search(_STATUS_IN_TEXT_PATTERN, text)):
        status = int(match[1])
    if (kind := _classify_error(status, headers, text)) is None:
        return None
    if kind == "no_credit":
        return ProviderLimit(kind)
    return ProviderLimit(kind, parse_retry_delay(headers, text, now, kind != "outage"))


def recognize_limit_in_output(output: str, now: float) -> ProviderLimit | None:
    """Return the limit that a failed program reports in the last lines of `output`, or None."""
    text = "\n".join(output.strip().splitlines()[-_MAX_ERROR_LINES:])
    is_provider_error = re.search(_PROVIDER_ERROR_PATTERN, text)
    return recognize_limit(None, {}, text, now) if is_provider_error else None


def get_backoff_seconds(failure_count: int, base_seconds: float) -> float:
    """Return the delay after `failure_count` consecutive failures.

    It doubles up to one minute, and becomes five minutes after about 15 minutes.
    """
    if failure_count > _MAX_FREQUENT_FAILURES:
        return min(300.0, max(base_seconds, _MIN_BACKOFF_SECONDS) * 150)
    return min(60.0, max(base_seconds, _MIN_BACKOFF_SECONDS) * 2.0 ** (failure_count - 1))


def describe_excessive_wait(retry_time: float, max_wait_seconds: float) -> str:
    return (
        f"The next try, at {format_local_time(retry_time)}, would exceed "
        f"--max-wait ({format_countdown(max_wait_seconds)})."
    )


def has_zero_quota(text: str) -> bool:
    """Return whether `text` is Gemini's error for a model that the key's tier does not include."""
    return bool(re.search(_ZERO_QUOTA_PATTERN, text))


def _classify_error(status: int | None, headers: Mapping[str, str], text: str) -> LimitKind | None:
    is_google = re.search(_GOOGLE_PATTERN, text)
    if status == 402 or has_zero_quota(text) or re.search(_NO_CREDIT_PATTERN, text):
        return "no_credit"
    if status != 400 and re.search(_NO_CREDIT_PHRASE_PATTERN, text):
        return "no_credit"
    if re.search(_AMBIGUOUS_QUOTA_PATTERN, text) and not is_google:
        return "no_credit"
    if status in (401, 404) or re.search(_WRONG_KEY_OR_MODEL_PATTERN, text):
        return None
    if re.search(_OVERSIZED_REQUEST_PATTERN, text):
        return None
    if status == 429 and headers.get("anthropic-ratelimit-unified-status") == "rejected":
        return "usage_limit"
    # Another status, such as 400, may quote these phrases from the request.
    has_limit_status = status in (None, 403, 429) or _SPEND_LIMIT_TEXT in text
    if has_limit_status and re.search(f"{_USAGE_LIMIT_PATTERN}|{_GOOGLE_DAILY_PATTERN}", text):
        return "usage_limit"
    if status is not None:
        return (
            "rate_limit" if status == 429 else "outage" if status in _OUTAGE_STATUS_CODES else None
        )
    if re.search(_RATE_LIMIT_PATTERN, text):
        return "rate_limit"
    if re.search(_OUTAGE_PATTERN, text):
        return "outage"
    return "unreachable" if re.search(_UNREACHABLE_PATTERN, text) else None


def parse_retry_delay(
    headers: Mapping[str, str], text: str, now: float, is_quota_error: bool = False
) -> float:
    """Return the seconds until the provider accepts a retry, or 0 if it does not say.

    The reset headers of a quota apply only if `is_quota_error`, and no explicit delay is given.
    """
    sources = [
        [*_iter_retry_after_headers(headers, now), *_iter_body_delays(text, now)],
        _iter_text_delays(text, now),
        _iter_quota_resets(headers, now) if is_quota_error else (),
    ]
    for delays in sources:
        if positive_delays := [delay for delay in delays if delay > 0]:  # NaN is not positive
            return min(max(positive_delays), MAX_DELAY_SECONDS)
    return 0


def _iter_retry_after_headers(headers: Mapping[str, str], now: float) -> Iterator[float]:
    with suppress(ValueError):
        yield float(headers.get("retry-after-ms", "")) / 1000
    if retry_after := headers.get("retry-after"):
        try:
            yield float(retry_after)
        except ValueError:
            with suppress(ValueError, OverflowError):
                retry_time = parsedate_to_datetime(retry_after)
                # An HTTP date is in GMT, also in the asctime format, which names no zone.
                yield retry_time.replace(tzinfo=retry_time.tzinfo or UTC).timestamp() - now


def _iter_body_delays(text: str, now: float) -> Iterator[float]:
    """Yield the delays in Google's RetryInfo and in a ChatGPT plan's `usage_limit_reached`."""
    field_pattern = r'"(retryDelay|resets_in_seconds|resets_at)\\*": *\\*"?(\d{1,12}(?:\.\d+)?)'
    for name, value in re.findall(field_pattern, text):
        yield float(value) - now if name == "resets_at" else float(value)
    if re.search(_GOOGLE_DAILY_PATTERN, text):
        # A daily quota resets at midnight Pacific time, although its RetryInfo is under a minute.
        with suppress(KeyError):  # the system has no time zone data
            tomorrow = datetime.fromtimestamp(now, ZoneInfo("America/Los_Angeles")) + timedelta(1)
            yield tomorrow.replace(hour=0, minute=0, second=0, microsecond=0).timestamp() - now


def _iter_text_delays(text: str, now: float) -> Iterator[float]:
    if match := re.search(_DURATION_IN_TEXT_PATTERN, text):
        yield _parse_duration(match[1])
    if match := re.search(_UTC_TIME_PATTERN, text):
        with suppress(ValueError):
            yield datetime.fromisoformat(f"{match[1]}T{match[2]}Z").timestamp() - now
    if match := re.search(_CLOCK_TIME_PATTERN, text):
        with suppress(ValueError, KeyError, OSError, OverflowError):
            yield _parse_clock_time(match, now) - now


def _iter_quota_resets(headers: Mapping[str, str], now: float) -> Iterator[float]:
    """Yield the time until each exhausted quota in `headers` is reset."""
    for name, value in headers.items():
        with suppress(ValueError, OverflowError):
            if name == "anthropic-ratelimit-unified-reset":  # a subscription's window
                if headers.get("anthropic-ratelimit-unified-status") == "rejected":
                    yield float(value) - now
            elif "ratelimit" in name and headers.get(name.replace("reset", "remaining")) == "0":
                yield _parse_reset_header(value, now) if "reset" in name else 0


def _parse_reset_header(value: str, now: float) -> float:
    """Return the delay for an RFC 3339 time (Anthropic), a duration (OpenAI) or a number."""
    if "T" in value:
        return datetime.fromisoformat(value).timestamp() - now
    if value[-1:].isalpha():
        return _parse_duration(value)
    number = float(value)  # seconds from now, or a Unix time in seconds or milliseconds
    return number if number < 1e9 else (number if number < 1e12 else number / 1000) - now


def _parse_duration(text: str) -> float:
    return sum(
        float(amount) * _SECONDS_PER_UNIT[unit if unit == "ms" else unit[0]]
        for amount, unit in re.findall(_DURATION_PART_PATTERN, text.lower())
    )


def _parse_clock_time(match: re.Match[str], now: float) -> float:
    """Return the Unix time of the end of the minute that `match` names, by default local time."""
    zone: tzinfo | None = ZoneInfo(match["zone"]) if match["zone"] else None
    current_time = datetime.fromtimestamp(now, zone)
    hour = int(match["hour"]) % 12 + (12 if match["period"].lower() == "p" else 0)
    reset_time = current_time.replace(
        hour=hour, minute=int(match["minute"] or 0), second=0, microsecond=0
    )
    if match["month"]:
        month = _MONTH_NAMES.index(match["month"].lower()) + 1
        year = int(match["year"] or current_time.year + (month < current_time.month - 1))
        reset_time = reset_time.replace(year=year, month=month, day=int(match["day"]))
    elif reset_time < current_time - _RECENT_PAST:
        reset_time += timedelta(days=1)
    return reset_time.timestamp() + 60
