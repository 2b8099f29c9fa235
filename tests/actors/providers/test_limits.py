"""Limit responses in each vendor's documented form, and the in-process wait for them."""

import json
import time
from datetime import datetime

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from travis.actors.core.model_actor import RetrySettings, call_with_retries
from travis.actors.providers.errors import get_provider_limit, make_http_error, make_stream_error
from travis.actors.providers.limits import MAX_DELAY_SECONDS, ProviderLimit, recognize_limit
from travis.actors.providers.types import ProviderUnreachableError
from travis.actors.types.events import ProviderWait, RetryEnd
from travis.callbacks import ignore

NOW = datetime.fromisoformat("2027-01-09T12:00:00Z").timestamp()
GOOGLE_MESSAGE = "You exceeded your current quota, please check your plan and billing details."


def make_body(message="", **fields):
    return json.dumps({"error": {"message": message, **fields}})


def make_google_body(quota_id, limit):
    details = [
        {"@type": "type.googleapis.com/google.rpc.QuotaFailure"}
        | {"violations": [{"quotaId": quota_id}]},
        {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "37s"},
    ]
    message = (
        f"{GOOGLE_MESSAGE}\n* Quota exceeded for metric: generativelanguage.googleapis.com/"
        f"generate_content_free_tier_requests, limit: {limit}, model: gemini-2.5-pro"
    )
    return make_body(message, code=429, status="RESOURCE_EXHAUSTED", details=details)


@pytest.mark.parametrize(
    ("headers", "expected_delay"),
    [
        ({}, 0),
        ({"retry-after": "120"}, 120),
        ({"retry-after": "Sat, 09 Jan 2027 12:05:00 GMT"}, 300),
        ({"retry-after": "Saturday, 09-Jan-27 12:05:00 GMT"}, 300),
        ({"retry-after": "Sat Jan  9 12:05:00 2027"}, 300),
        ({"retry-after": "Sat, 09 Jan 2027 11:00:00 GMT"}, 0),
        ({"retry-after": "-5"}, 0),
        ({"retry-after": "inf"}, MAX_DELAY_SECONDS),
        ({"retry-after-ms": "1500"}, 1.5),
        (
            {
                "anthropic-ratelimit-requests-remaining": "49",
                "anthropic-ratelimit-requests-reset": "2027-01-09T12:00:59Z",
                "anthropic-ratelimit-input-tokens-remaining": "0",
                "anthropic-ratelimit-input-tokens-reset": "2027-01-09T12:00:20Z",
            },
            20,
        ),
        (
            {
                "x-ratelimit-remaining-requests": "0",
                "x-ratelimit-reset-requests": "6m0s",
                "x-ratelimit-remaining-tokens": "149984",
                "x-ratelimit-reset-tokens": "1h2m",
            },
            360,
        ),
        ({"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "120ms"}, 0.12),
        ({"x-ratelimit-remaining": "0", "x-ratelimit-reset": f"{(NOW + 90) * 1000:.0f}"}, 90),
        # A reset header gives the time until the quota is full, which is later than needed.
        ({"retry-after": "2", "x-ratelimit-remaining": "0", "x-ratelimit-reset": "60"}, 2),
    ],
)
def test_rate_limit_delay_comes_from_the_headers(headers, expected_delay):
    limit = recognize_limit(429, headers, "{}", NOW)
    assert (limit.kind, limit.retry_after) == ("rate_limit", pytest.approx(expected_delay))


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (429, make_body("Rate limit reached. Please try again in 1m2.5s."), ("rate_limit", 62.5)),
        (429, make_body(type="usage_limit_reached", resets_at=int(NOW) + 99), ("usage_limit", 99)),
        (429, make_body(type="usage_limit_reached", resets_in_seconds=99), ("usage_limit", 99)),
        (429, make_google_body("GenerateRequestsPerMinutePerProject", 5), ("rate_limit", 37)),
        # It is 04:00 in California.
        (429, make_google_body("GenerateRequestsPerDayPerProject", 50), ("usage_limit", 72_000)),
        (429, make_google_body("GenerateRequestsPerDayPerProject", 0), ("no_credit", 0)),
        (429, make_body(GOOGLE_MESSAGE, type="insufficient_quota"), ("no_credit", 0)),
        (429, make_body(code="credit_balance_exhausted"), ("no_credit", 0)),
        (429, make_body(code="project_spend_limit_exceeded"), ("no_credit", 0)),
        (429, make_body(details={"error_code": "enforced_spend_limit_reached"}), ("no_credit", 0)),
        (400, make_body("Your credit balance is too low to access the API."), ("no_credit", 0)),
        (429, make_google_body("InputTokensPerModelPerDay-FreeTier", 50), ("usage_limit", 72_000)),
        (429, make_body("Your project has exceeded its monthly spending cap."), ("no_credit", 0)),
        (400, make_body("Your project has exceeded its monthly spending cap."), ("no_credit", 0)),
        (429, make_body("Usage credits are required for long context"), ("no_credit", 0)),
        (400, make_body(failed_generation="raise ValueError('insufficient funds')"), None),
        (503, make_body("No channel", code="model_not_found"), None),
        (500, make_body("litellm.AuthenticationError: no key"), None),
        (402, make_body("Payment required"), ("no_credit", 0)),
        (
            400,
            make_body(
                "You have reached your specified API usage limits. "
                "You will regain access on 2027-01-10 at 00:00 UTC."
            ),
            ("usage_limit", 43_200),
        ),
        (529, make_body("Overloaded", type="overloaded_error"), ("outage", 0)),
        (502, "<html>Bad Gateway</html>", ("outage", 0)),
        (
            429,
            make_body("Request too large for gpt on tokens per min: Limit 9, Requested 99"),
            None,
        ),
        (400, make_body("Invalid value: 'document the usage limit and rate limit'"), None),
        (401, make_body("Invalid key. Too many requests with it are blocked."), None),
        (404, make_body("No such model"), None),
        (501, "", None),
    ],
)
def test_response_body_is_classified(status, body, expected):
    assert recognize_limit(status, {}, body, NOW) == (expected and ProviderLimit(*expected))


def test_subscription_window_uses_the_unified_reset_header():
    headers = {
        "anthropic-ratelimit-unified-status": "rejected",
        "anthropic-ratelimit-unified-reset": f"{NOW + 7200:.0f}",
    }
    assert recognize_limit(429, headers, "{}", NOW) == ProviderLimit("usage_limit", 7200)


def test_missing_credit_is_recognized_under_status_401():
    error = make_http_error(401, {}, make_body(type="CreditsError").encode(), "url")
    assert get_provider_limit(error) == ProviderLimit("no_credit")


def test_zero_quota_is_not_retried_and_has_advice():
    error = make_http_error(429, {}, make_google_body("PerMinute", 0).encode(), "url")
    assert not error.retryable
    assert str(error).endswith("Enable billing, or choose another with --model.")


@pytest.mark.parametrize(
    ("event", "expected_kind"),
    [
        ({"type": "overloaded_error", "message": "Overloaded"}, "outage"),
        ({"code": "rate_limit_exceeded", "message": "Slow down"}, "rate_limit"),
        ({"code": "insufficient_quota", "message": "No quota"}, "no_credit"),
        ({"type": "timeout_error", "message": "Later"}, "outage"),
        ({"code": "slow_down", "message": "Later"}, "rate_limit"),
        ({"code": 503, "message": "Later"}, "outage"),
        ({"code": "invalid_prompt", "message": "Refused"}, None),
    ],
)
def test_error_event_in_a_stream_is_classified(event, expected_kind):
    limit = get_provider_limit(make_stream_error(event))
    assert (limit and limit.kind) == expected_kind


@given(
    st.sampled_from([None, 429, 503]),
    st.dictionaries(
        st.sampled_from(["retry-after", "retry-after-ms", "x-ratelimit-reset"]),
        st.text() | st.sampled_from(["nan", "1e999", "9999-12-31T23:59:59", "0001-01-01T00:00"]),
    ),
    st.from_regex(r"usage limit resets (Feb \d\d?, (\d{4} )?)?\d\d?(:\d\d)?pm( \([\w/]+\))?"),
)
def test_any_response_has_a_delay_within_bounds(status, headers, text):
    limit = recognize_limit(status, headers | {"x-ratelimit-remaining": "0"}, text, NOW)
    assert 0 <= limit.retry_after <= MAX_DELAY_SECONDS


async def run_attempts(create_error, failing_seconds, max_wait_seconds):
    """Return (the final error, the time of each attempt, the events)."""
    times, events = [], []

    async def attempt():
        times.append(trio.current_time())
        return create_error() if times[-1] < failing_seconds else None

    error = await call_with_retries(attempt, RetrySettings(), events.append, max_wait_seconds)
    return error, times, events


async def test_agent_outlasts_ten_minutes_of_rate_limits(autojump_clock):
    error, times, events = await run_attempts(lambda: make_http_error(429, {}, b"", "u"), 600, 3600)
    assert (error, times) == (None, [0, 2, 6, 14, 30, *range(62, 603, 60)])
    assert (events[0].reason, events[0].delay_ms) == ("rate_limit", 2000)
    assert events[-1] == RetryEnd(True, 14)


async def test_reset_time_is_awaited_only_within_max_wait(autojump_clock):
    def create_error():
        return make_http_error(429, {"retry-after": "7200"}, b"", "u")

    error, times, _ = await run_attempts(create_error, 1, 3600)
    assert (times, str(error).endswith("would exceed --max-wait (1 h).")) == ([0], True)
    assert (await run_attempts(create_error, 1, 7200))[:2] == (None, [0, 7200])


@pytest.mark.parametrize(
    "error",
    [
        ProviderUnreachableError("Cannot reach it.", retryable=True),
        make_http_error(401, {}, b"", "u"),
        make_http_error(404, {}, b"", "u"),
        make_http_error(402, {}, b"", "u"),
    ],
)
async def test_permanent_error_is_not_awaited(autojump_clock, error):
    final_error, times, events = await run_attempts(lambda: error, 600, 3600)
    assert (final_error, times[-1] < 1) == (error, True)
    assert not any(isinstance(event, ProviderWait) for event in events)


async def test_time_of_a_suspended_machine_counts_toward_the_wait(autojump_clock, monkeypatch):
    errors = [make_http_error(429, {"retry-after": "7200"}, b"", "u")]
    monkeypatch.setattr(time, "time", lambda: NOW + (7200 if trio.current_time() > 5 else 0))

    async def attempt():
        return errors.pop() if errors else None

    await call_with_retries(attempt, RetrySettings(), ignore, 7200)
    assert trio.current_time() == 10
