import itertools
import json

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from support import save_settings
from support.agents import (
    get_message_texts,
    open_test_agent,
    read_jsonl,
    record_events,
    submit_lines,
    wait_for_file_text,
)
from travis.actors.tools.read import READ_TOOL
from travis.actors.types import events
from travis.actors.types.messages import (
    AssistantMessage,
    CustomMessage,
    Text,
    ToolCall,
    ToolResultMessage,
    extract_text,
    make_user_message,
    to_model_messages,
)
from travis.actors.types.token_estimates import (
    compute_context_budget,
    estimate_message_tokens,
    find_cut_index,
    parse_context_window,
)
from travis.errors import TravisError
from travis.ui.demo import mock_model_server
from travis.ui.demo.mock_model_server import MockToolCall

LONG = "word " * 400


def is_summary(request):
    return "You summarise" in request["messages"][0]["content"]


def make_window_limited_script(answer, summary="The gist.", window=10**9, density=1):
    """Return a model script that, like llama.cpp, rejects a request over its window."""

    def get_reply(exchange):
        if (size := len(json.dumps(exchange.body, separators=",:")) // 4 * density) > window:
            text = f"request ({size} tokens) exceeds the available context size ({window} tokens)"
            return exchange.send_body(json.dumps({"error": {"message": text}}).encode(), 400)
        return summary if is_summary(exchange.body) else answer

    return get_reply


def make_tool_rounds(count, call):
    left = itertools.count()
    return lambda exchange: call if next(left) < count else "Finished."


def assert_paired(request):
    calls = [call["id"] for m in request["messages"] for call in m.get("tool_calls", ())]
    assert calls == [m["tool_call_id"] for m in request["messages"] if m["role"] == "tool"]


@pytest.mark.parametrize(
    ("window", "output", "trigger"),
    [
        (200_000, 20_000, 135_000),
        (1_000_000, 40_000, 480_000),
        (80_000, 8000, 64_000),
        (32_000, 4000, 23_800),
        (8000, 8192, 5100),
    ],
)
def test_trigger_is_derived_from_usable_window(window, output, trigger):
    assert compute_context_budget(window, output).trigger_tokens == trigger


@pytest.mark.parametrize(
    "refusal",
    [
        "request (9000 tokens) exceeds the available context size (8192 tokens)",
        "This model's maximum context length is 8192 tokens. However, you requested 9000",
        "prompt is too long: 9000 tokens > 8192 maximum",
    ],
)
def test_context_window_is_parsed_from_overflow_error(refusal):
    assert parse_context_window(refusal) == 8192


@given(st.lists(st.tuples(st.integers(-1, 3), st.integers(0, 400))), st.integers(0, 500))
def test_cut_keeps_call_with_result_and_retains_unanswered_request(steps, tail):
    messages = []
    for n, (calls, size) in enumerate(steps):
        tool_calls = [ToolCall(f"{n}.{k}", "t", {}) for k in range(calls)]
        text = "x" * size
        messages.append(
            make_user_message(text) if calls < 0 else AssistantMessage([Text(text), *tool_calls])
        )
        messages += [ToolResultMessage(call.id, "t", [Text(text)]) for call in tool_calls]
    retained = messages[
        find_cut_index(messages, list(map(estimate_message_tokens, messages)), tail, 2 * tail) :
    ]
    assert to_model_messages(retained) == retained
    assert retained or not steps or steps[-1][0] >= 0


@pytest.mark.parametrize("stated", [True, False])
async def test_long_task_fits_8000_token_window_with_its_assignment(
    model, tmp_path, monkeypatch, stated
):
    if stated:
        monkeypatch.setenv("TRAVIS234_WORKER_LLM_CONTEXT_WINDOW", "8000")
    (tmp_path / "big").write_text("a line of the file\n" * 5000)
    model.script = make_window_limited_script(
        make_tool_rounds(12, [MockToolCall("read", path="big")] * 2), window=8000
    )
    assignment = "Fix the pager. " * 100 + "Touch only pager.py."
    async with open_test_agent(tmp_path, session_path=tmp_path / "s.jsonl") as agent:
        ends, paid = (
            record_events(agent, events.CompactionEnd),
            record_events(agent, events.SideRequest),
        )
        reply = await agent.prompt(CustomMessage("assignment", assignment))
    assert extract_text(reply.content) == "Finished."
    assert sum(bool(end.result) for end in ends) >= 2
    assert [end.reason for end in ends].count("overflow") == (not stated)
    assert len(paid) == sum(map(is_summary, model.requests))
    assert all(request.usage.input for request in paid)
    for request in model.requests:
        assert_paired(request)
    summary = model.requests[-1]["messages"][1]["content"]
    assert (summary.count(assignment), "<read-files>\nbig\n" in summary) == (1, True)
    async with open_test_agent(tmp_path, session_path=tmp_path / "s.jsonl") as again:
        assert get_message_texts(again) == get_message_texts(agent)


async def test_overflow_error_corrects_token_density(model, tmp_path):
    (tmp_path / "big").write_text("0123456789\n" * 5000)
    model.script = make_window_limited_script(
        make_tool_rounds(1, MockToolCall("read", path="big")), window=8000, density=4
    )
    async with open_test_agent(tmp_path, tools=[READ_TOOL]) as agent:
        await submit_lines(agent, "Read it.")
        model.script = make_window_limited_script(
            make_tool_rounds(1, MockToolCall("read", path="big")), window=8000, density=4
        )
        await submit_lines(agent, "Read it again.")
    assert (get_message_texts(agent)[-1], model.requests[-1]["messages"][-1]["role"]) == (
        "Finished.",
        "tool",
    )


async def test_oversized_prompt_fails_once_without_changing_history(model, tmp_path):
    model.script = make_window_limited_script("Fine.", window=8000)
    async with open_test_agent(tmp_path) as agent:
        assert "exceeds" in (await agent.prompt(make_user_message(LONG * 30))).error_message
        assert len(model.requests) == 1
        assert extract_text((await agent.prompt(make_user_message("Shorter."))).content) == "Fine."


async def test_provider_token_count_overrides_estimate(model, tmp_path):
    def reply_with_high_usage(exchange):
        usage = {"prompt_tokens": 100_000 if len(model.requests) == 3 else 900}
        chunk = {"choices": [{"delta": {"content": LONG}, "finish_reason": "stop"}], "usage": usage}
        exchange.send_body(b"data: %b\n\ndata: [DONE]\n\n" % json.dumps(chunk).encode())

    model.script = make_window_limited_script(reply_with_high_usage)
    async with open_test_agent(tmp_path) as agent:
        await submit_lines(agent, *"abcde")
    assert list(map(is_summary, model.requests)) == [False] * 3 + [True] + [False] * 2


async def test_compaction_can_be_disabled(model, tmp_path):
    save_settings(compaction={"enabled": False})
    model.script = make_window_limited_script(LONG * 4, window=5000)
    async with open_test_agent(tmp_path) as agent:
        await submit_lines(agent, *"abcd")
    assert agent.session_state.messages[-1].failed
    assert not any(map(is_summary, model.requests))


async def test_manual_compaction_retains_tail_and_sends_focus_without_secrets(model, tmp_path):
    model.script = make_window_limited_script(LONG)
    async with open_test_agent(tmp_path) as agent:
        await submit_lines(
            agent, "/params stop END", "!!echo private", "key sk-abcdefGHIJKL0123456789"
        )
        done = (await submit_lines(agent, "b", "c", "d", "/compact the pager")).data
    assert (done.compressed, get_message_texts(agent)[1:]) == (True, ["d", LONG])
    request_text = json.dumps(model.requests[-1])
    assert "the pager" in request_text
    assert not [token for token in ("private", "sk-abc", "END") if token in request_text]


@pytest.mark.parametrize(
    ("details", "read"),
    [
        ({"readFiles": ["a.py", 7], "modifiedFiles": []}, ["7", "a.py"]),
        ({"readFiles": "a.py", "modifiedFiles": None}, []),
        (["a.py"], []),
        (None, []),
    ],
)
async def test_corrupt_details_lose_only_file_lists(model, tmp_path, details, read):
    model.script, path = make_window_limited_script(LONG), tmp_path / "session.jsonl"
    async with open_test_agent(tmp_path, session_path=path) as agent:
        await submit_lines(agent, "a", "b", "c", "d", "/compact")
    *earlier, compaction = read_jsonl(path)
    assert compaction["type"] == "compaction"
    path.write_text("\n".join(map(json.dumps, [*earlier, compaction | {"details": details}])))
    async with open_test_agent(tmp_path, session_path=path) as agent:
        assert get_message_texts(agent)[0].count("The gist.") == 1
        done = (await submit_lines(agent, "e", "f", "g", "/compact")).data
    assert done.details == {"readFiles": read, "modifiedFiles": []}


async def test_summary_larger_than_history_is_discarded(model, tmp_path):
    model.script = make_window_limited_script("Short.", summary=LONG)
    async with open_test_agent(tmp_path, session_path=tmp_path / "s.jsonl") as agent:
        assert (await submit_lines(agent, "a", "b", "c", "/compact")).data.noop
    assert read_jsonl(tmp_path / "s.jsonl")[-1]["type"] == "message"


async def test_deep_compaction_retains_no_tail_and_retries_once(model, tmp_path):
    summaries = iter(["x " * 5000, "The gist."])
    model.script = make_window_limited_script(LONG, lambda exchange: next(summaries))
    async with open_test_agent(tmp_path) as agent:
        done = (await submit_lines(agent, "a", "/compress deep")).data
    assert (len(get_message_texts(agent)), done.summary, done.details["repairCount"]) == (
        1,
        "The gist.",
        1,
    )


@pytest.mark.parametrize(
    ("after", "summary", "reason"),
    [
        (make_user_message("and?"), "S", "unanswered_user"),
        (AssistantMessage([], stop_reason="aborted"), "S", "aborted_assistant"),
        (AssistantMessage([], stop_reason="error"), "S", "error_assistant"),
        (AssistantMessage([ToolCall("c", "ls", {})]), "S", "unfinished_tool_turn"),
        (AssistantMessage([Text(LONG * 300)]), "S", "summarizer_capacity"),
        (AssistantMessage([Text(".")]), "sk-abcdefGHIJKL0123456789", "secret_present"),
        (AssistantMessage([Text(".")]), " ", "validation_failed"),
        (AssistantMessage([Text(".")]), LONG, "insufficient_reduction"),
    ],
)
async def test_rejected_deep_compaction_changes_nothing(model, tmp_path, after, summary, reason):
    model.script = make_window_limited_script(LONG, summary)
    async with open_test_agent(tmp_path) as agent:
        await submit_lines(agent, "a")
        await agent.append_message(after)
        before = (get_message_texts(agent), agent.session_state.log.leaf_id)
        assert (await agent.compact(deep=True)).deep_stop_reason == reason
        assert (get_message_texts(agent), agent.session_state.log.leaf_id) == before


@pytest.mark.parametrize("works", [True, False])
async def test_summary_model_falls_back_to_main_model(model, tmp_path, monkeypatch, works):
    model.script = make_window_limited_script(LONG, "From the main.")
    with mock_model_server.serve_mock_model(
        "From the other." if works else lambda e: e.send_body(b"{}", 401)
    ) as other:
        for name, value in {"ENABLED": "1", "BASE_URL": other.url, "MODEL": "small"}.items():
            monkeypatch.setenv(f"TRAVIS234_COMPRESSION_LLM_{name}", value)
        async with open_test_agent(tmp_path) as agent:
            done = (await submit_lines(agent, "a", "b", "c", "/compact")).data
    assert done.summary.startswith("From the other." if works else "From the main.")
    assert (done.summary_model_dedicated, done.summary_model_fallback) == (True, not works)


async def test_failed_summary_is_reported_and_not_retried_every_step(model, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAVIS234_WORKER_LLM_CONTEXT_WINDOW", "8000")
    model.script = make_window_limited_script(
        "Fine.", lambda exchange: exchange.send_body(b"{}", 400)
    )
    async with open_test_agent(tmp_path) as agent:
        ends = record_events(agent, events.CompactionEnd)
        await submit_lines(agent, LONG * 5, LONG * 5, "a", "b")
    assert [bool(events.format_warning(end)) for end in ends] == [True]
    assert get_message_texts(agent)[-1] == "Fine."


async def test_aborted_compaction_changes_nothing(model, tmp_path):
    def block_forever(exchange):
        (tmp_path / "started").write_text("yes")
        exchange.rfile.read()

    async def abort_compaction():
        await wait_for_file_text(tmp_path / "started")
        await agent.abort()

    model.script = make_window_limited_script(LONG, block_forever)
    async with open_test_agent(tmp_path) as agent, trio.open_nursery() as nursery:
        await submit_lines(agent, "a", "b", "c")
        nursery.start_soon(abort_compaction)
        with pytest.raises(TravisError, match="Aborted"):
            await agent.compact()
    assert len(get_message_texts(agent)) == 6
