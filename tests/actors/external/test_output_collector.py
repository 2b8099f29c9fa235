import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import fake_external_agents
from support.providers import isolated  # noqa: F401
from travis.actors.external import output_collector
from travis.actors.external.event_parsers import EVENT_PARSERS
from travis.actors.external.output_collector import LineSplitter, OutputCollector, UsageTotals
from travis.mailbox.records import BudgetUsage

pytestmark = pytest.mark.usefixtures("isolated")
every_format = pytest.mark.parametrize("format", EVENT_PARSERS)


def collect_output(format, events, session_totals=None):
    activity, usage = [], []
    collector = OutputCollector(
        lambda *entry: activity.append(entry), usage.append, session_totals or UsageTotals()
    )
    for event in events:
        collector.parse_line(format, event if isinstance(event, str) else json.dumps(event))
    collector.end_message()
    return collector, activity, sum(usage, BudgetUsage())


@every_format
def test_turn_yields_session_activity_message_and_usage(format):
    collector, activity, usage = collect_output(
        format, getattr(fake_external_agents, f"make_{format}_events")()
    )
    assert (collector.session_id, collector.last_message, collector.error) == (
        "s-1",
        "All done.",
        None,
    )
    assert activity[0][0] == "tool" and activity[0][1].endswith(" ls")
    assert activity[1:] == [("output", "calc.py"), ("text", "All done.")]
    reports_cost = format not in ("codex", "gemini")
    assert (usage.tokens, usage.usd) == (220, pytest.approx(0.25 if reports_cost else 0))
    assert usage.cost_known and collector.has_reported_cost == reports_cost


def test_claude_code_is_charged_for_each_reply_before_its_total():
    usage = collect_output("claude", fake_external_agents.make_claude_events()[:-1])[2]
    assert (usage.tokens, usage.usd) == (220, pytest.approx((120 * 3 + 80 * 0.3 + 20 * 15) / 1e6))


@every_format
def test_failure_has_the_providers_message(format):
    assert (
        collect_output(
            format, getattr(fake_external_agents, f"make_{format}_events")("No credit.")
        )[0].error
        == "No credit."
    )


@every_format
def test_resumed_session_is_not_charged_for_earlier_turns(format):
    session_totals = UsageTotals()
    first = collect_output(
        format, getattr(fake_external_agents, f"make_{format}_events")(), session_totals
    )[2]
    second = collect_output(
        format, getattr(fake_external_agents, f"make_{format}_events")(turn=2), session_totals
    )[2]
    assert (second.tokens, second.usd) == (first.tokens, pytest.approx(first.usd))


def test_totals_that_reset_with_each_process_are_counted_in_full():
    session_totals = UsageTotals(tokens=220, usd=0.25)
    usage = collect_output("claude", fake_external_agents.make_claude_events(), session_totals)[2]
    assert (usage.tokens, usage.usd) == (220, pytest.approx(0.25))


def test_tokens_with_zero_cost_have_an_unknown_price():
    assert not collect_output("pi", fake_external_agents.make_pi_events(cost=0))[2].cost_known


def test_failure_followed_by_a_successful_retry_is_not_an_error():
    assert (
        collect_output(
            "pi",
            [
                *fake_external_agents.make_pi_events("Overloaded."),
                *fake_external_agents.make_pi_events(),
            ],
        )[0].error
        is None
    )


def test_session_id_that_could_be_a_flag_or_path_is_ignored():
    for id in ("--yolo", "../x", "a b", ""):
        assert collect_output("pi", [{"type": "session", "id": id}])[0].session_id is None


def test_event_with_a_lone_surrogate_is_parsed():
    collector = collect_output("opencode", [{"type": "text", "part": {"text": "Done \ud83d"}}])[0]
    assert collector.last_message == "Done ?"


def test_plain_output_becomes_a_truncated_message():
    collector = collect_output(None, ["x" * 9000, '{"type": "result"}', "Done."])[0]
    assert collector.last_message.endswith('x\n{"type": "result"}\nDone.\n')
    assert len(collector.last_message) == 8000


_INVALID_VALUES = st.sampled_from(
    [None, True, -1, float("nan"), 1e999, "", "x", [], [None], {}, {"a": []}]
)


def _corrupt_value(value, data):
    """Return `value` with one element, at any depth, of the wrong type."""
    if not (value and isinstance(value, dict | list)) or not data.draw(st.integers(0, 5)):
        return data.draw(_INVALID_VALUES)
    key = data.draw(st.sampled_from(list(value if isinstance(value, dict) else range(len(value)))))
    copy = value.copy()
    copy[key] = _corrupt_value(value[key], data)
    return copy


@every_format
@settings(max_examples=40)
@given(data=st.data())
def test_malformed_events_neither_crash_nor_give_negative_usage(format, data):
    usage = collect_output(
        format,
        [
            _corrupt_value(event, data)
            for event in getattr(fake_external_agents, f"make_{format}_events")()
        ],
    )[2]
    assert 0 <= usage.tokens < 1000 and 0 <= usage.usd < 10


@given(st.lists(st.binary(max_size=8).map(lambda data: data.replace(b"\0", b"\n"))))
def test_lines_do_not_depend_on_chunk_boundaries(chunks):
    lines = LineSplitter((received_lines := []).append)
    for chunk in chunks:
        lines(chunk)
    lines.flush()
    assert received_lines == [
        x.decode(errors="replace") for x in b"".join(chunks).split(b"\n") if x
    ]


def test_long_line_is_truncated_without_affecting_the_next(monkeypatch):
    monkeypatch.setattr(output_collector, "MAX_LINE_BYTES", 4)
    lines = LineSplitter((received_lines := []).append)
    for chunk in (b"abc", b"def", b"gh\nij\n"):
        lines(chunk)
    assert received_lines == ["abcd", "ij"]
