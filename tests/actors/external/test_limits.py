"""The limit messages of external agents.

Those of Claude Code, Codex and pi are what the programs print for a scripted server. Those of
Gemini CLI and OpenCode have the forms that their source code builds.
"""

import json
import time
from datetime import datetime

import pytest

from support import fake_external_agents
from travis.actors.external.output_collector import OutputCollector, UsageTotals
from travis.actors.providers.limits import ProviderLimit
from travis.callbacks import ignore

NOW = datetime.fromisoformat("2027-01-09T12:00:00Z").timestamp()


@pytest.fixture(autouse=True)
def berlin_time_zone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "Europe/Berlin")
        time.tzset()
        yield
    time.tzset()


def collect_events(format, events):
    collector = OutputCollector(ignore, ignore, UsageTotals())
    for event in events:
        collector.parse_line(format, json.dumps(event))
    return collector


@pytest.mark.parametrize(
    ("format", "message", "expected"),
    [
        ("claude", "You've hit your 5-hour limit · resets 2:57pm", ("usage_limit", 7080)),
        (
            "claude",
            "You've hit your session limit · resets 1am (Asia/Tokyo)",
            ("usage_limit", 14_460),
        ),
        ("claude", "You've hit your weekly limit · resets Jan 10, 1pm", ("usage_limit", 86_460)),
        # Just past, which does not mean tomorrow.
        ("claude", "You've hit your session limit · resets 12:55pm", ("usage_limit", 0)),
        ("claude", "API Error: Request rejected (429) · Slow down", ("rate_limit", 0)),
        ("claude", "API Error: Repeated 529 Overloaded errors.", ("outage", 0)),
        ("claude", "Credit balance is too low", ("no_credit", 0)),
        ("claude", "Unable to connect to API (ECONNREFUSED)", ("outage", 0)),  # it had worked
        ("claude", "Invalid API key · Please run /login", None),
        (
            "codex",
            "You\u2019ve hit your usage limit. Upgrade, or try again at Jan 10th, 2027 12:57 AM.",
            ("usage_limit", 43_080),
        ),
        (
            "codex",
            "exceeded retry limit, last status: 429 Too Many Requests. "
            "Try again at 2027-01-09 12:00:24 UTC.",
            ("rate_limit", 24),
        ),
        ("codex", "Selected model is at capacity. Please try a different model.", ("outage", 0)),
        ("codex", "We\u2019re currently experiencing high demand.", ("outage", 0)),
        ("codex", "Quota exceeded. Check your plan and billing details.", ("no_credit", 0)),
        ("codex", "unexpected status 401 Unauthorized: Incorrect API key", None),
        ("pi", '429: {"message":"Please try again in 20s."}', ("rate_limit", 20)),
        ("pi", '429: {"type":"insufficient_quota"}', ("no_credit", 0)),
        ("pi", '503: {"message":"try later"}', ("outage", 0)),
        (
            "pi",
            "You have hit your ChatGPT usage limit. Try again in ~90 min.",
            ("usage_limit", 5400),
        ),
        ("gemini", "You have exhausted your daily quota on this model.", ("usage_limit", 72_000)),
        (
            "gemini",
            "You have exhausted your capacity on this model. Your quota will reset after 1h2m3s.",
            ("usage_limit", 3723),
        ),
        ("gemini", "[API Error: No capacity available for model m on the server]", ("outage", 0)),
        ("gemini", "[API Error: The service is currently unavailable.]", ("outage", 0)),
        (
            "gemini",
            "[API Error: Reworded.\nSuggested retry after 60s.]\nPlease wait and try again later. "
            "To increase your limits, request a quota increase through AI Studio",
            ("rate_limit", 60),
        ),
        (
            "gemini",
            "[API Error: Reworded.]\nPossible quota limitations in place",
            ("rate_limit", 0),
        ),
        (
            "gemini",
            "[API Error: Your project has exceeded its monthly spending cap.]\n"
            "To increase your limits, request a quota increase through AI Studio",
            ("no_credit", 0),
        ),
        (
            "opencode",
            "weekly usage limit reached. It will reset in 5 days 10 hours.",
            ("usage_limit", 468_000),
        ),
        ("opencode", "Insufficient balance.", ("no_credit", 0)),
    ],
)
def test_limit_message_is_recognized(format, message, expected):
    events = getattr(fake_external_agents, f"make_{format}_events")(message)
    collector = collect_events(format, events)
    assert collector.has_progress
    assert collector.find_limit(NOW) == (expected and ProviderLimit(*expected))


def test_claude_reset_time_comes_from_its_event():
    window = {"status": "rejected", "resetsAt": NOW + 1234, "rateLimitType": "five_hour"}
    result = {"type": "result", "is_error": True, "api_error_status": 429, "result": "Reworded."}
    collector = collect_events(
        "claude", [{"type": "rate_limit_event", "rate_limit_info": window}, result]
    )
    assert not collector.has_progress
    assert collector.find_limit(NOW) == ProviderLimit("usage_limit", 1234)


def test_opencode_delay_comes_from_the_response_headers():
    data = {"message": "No.", "statusCode": 429, "responseHeaders": {"Retry-After": "30"}}
    collector = collect_events("opencode", [{"type": "error", "error": {"data": data}}])
    assert collector.find_limit(NOW) == ProviderLimit("rate_limit", 30)


@pytest.mark.parametrize(
    ("fields", "expected_kind"),
    [
        ({"type": "provider.rate-limit", "status": 429}, "rate_limit"),
        ({"status": 429, "response": {"body": '{"type": "GoUsageLimitError"}'}}, "usage_limit"),
        ({"status": 401, "response": {"body": '{"type": "CreditsError"}'}}, "no_credit"),
        ({"type": "provider.auth", "status": 401}, None),
    ],
)
def test_opencode_2_error_is_classified(fields, expected_kind):
    collector = collect_events(
        "opencode", [{"type": "error", "error": {"message": "No."} | fields}]
    )
    limit = collector.find_limit(NOW)
    assert (collector.error, limit and limit.kind) == ("No.", expected_kind)


def test_claude_window_does_not_apply_during_extra_usage():
    window = {"status": "rejected", "resetsAt": NOW + 1234, "isUsingOverage": True}
    result = {"type": "result", "is_error": True, "api_error_status": 429, "result": "Reworded."}
    events = [{"type": "rate_limit_event", "rate_limit_info": window}, result]
    assert collect_events("claude", events).find_limit(NOW) == ProviderLimit("rate_limit")


def test_tokens_in_a_failed_result_are_not_progress():
    result = {"type": "result", "error": {"message": "fetch failed"}, "stats": {"total_tokens": 9}}
    collector = collect_events("gemini", [result])
    assert (collector.has_progress, collector.find_limit(NOW).kind) == (False, "unreachable")


@pytest.mark.parametrize(
    ("output", "expected_kind"),
    [
        ("a\nb\nlitellm.RateLimitError: try later\n", "rate_limit"),
        ("Error: You've hit your usage limit", "usage_limit"),
        ("HTTP 429 Too Many Requests", "rate_limit"),
        ("RateLimitError: retrying\na\nb\nSyntaxError", None),
        ("I added the rate limit, but could not commit.", None),
        (
            "FAILED tests/test_throttle.py::test_rate_limit_exceeded_twice - expected status 429",
            None,
        ),
        ("500 tests failed", None),
        ("psql: connection refused", None),
        ("ValueError: insufficient funds", None),
    ],
)
def test_only_a_provider_error_at_the_end_of_plain_output_counts(output, expected_kind):
    collector = collect_events(None, [])
    collector.failure_output = output
    limit = collector.find_limit(NOW)
    assert (limit and limit.kind) == expected_kind
