"""Parse the JSON lines that external agents print.

Each parser converts one of an agent's events to `ExternalEvent`s, and ignores unknown events.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import msgspec

from travis.actors.types.messages import Usage
from travis.text import truncate_to_line

ActivityKind = Literal["text", "tool", "output", "error"]


class SessionStarted(msgspec.Struct, frozen=True):
    id: str


class TextOutput(msgspec.Struct, frozen=True):
    text: str
    is_complete: bool = True  # False if more of the same message may follow


class ActivityStep(msgspec.Struct, frozen=True):
    kind: ActivityKind
    text: str


class UsageReport(msgspec.Struct, frozen=True):
    tokens: int = 0
    usd: float | None = None
    is_cumulative: bool = False  # a total for the session
    is_cost_unknown: bool = False  # the agent will never report this cost


class ReplyUsage(msgspec.Struct, frozen=True):
    """Usage of part of an Anthropic reply, priced from the catalog until the agent's total."""

    usage: Usage
    thread_id: str  # the agent, or one of its subagents
    reply_id: str | None = None  # an id, since one reply is reported several times
    model: str | None = None  # None for that of the thread's last reply


class TurnFinished(msgspec.Struct, frozen=True):
    error: str | None


class ErrorResponse(msgspec.Struct, frozen=True):
    """What the agent reveals of its provider's response to the request that failed the turn."""

    status: int
    headers: dict[str, str] = {}
    body: str = ""


class UsageWindowExhausted(msgspec.Struct, frozen=True):
    reset_time: float  # a Unix time


ExternalEvent = (
    SessionStarted
    | TextOutput
    | ActivityStep
    | UsageReport
    | ReplyUsage
    | TurnFinished
    | ErrorResponse
    | UsageWindowExhausted
)


def _make_tool_step(name: object, arguments: object) -> ActivityStep:
    values = arguments.values() if isinstance(arguments, dict) else ()
    argument_summary = next((value for value in values if isinstance(value, str)), "")
    return ActivityStep("tool", f"{name} {truncate_to_line(argument_summary, 200)}")


def make_output_step(content: object) -> ActivityStep:
    return ActivityStep("output", "\n".join(_extract_text(content)[-2000:].splitlines()[-6:]))


def _extract_text(content: object) -> str:
    match content:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "content", "content": block}:  # as ACP wraps a tool's output
            return _extract_text(block)
        case list(blocks):
            return "\n".join(filter(None, map(_extract_text, blocks)))
    return ""


def sum_metrics(metrics: object, *names: str) -> float:
    """Return the sum of the values of `names` in `metrics`, skipping invalid ones."""
    values = [metrics.get(name) for name in names] if isinstance(metrics, dict) else []
    return sum(n for n in values if isinstance(n, int | float) and 0 <= n < 1e15)


def _make_usage_report(tokens: float, usd: float, is_cumulative: bool = False) -> UsageReport:
    """Return a report in which tokens with a cost of zero mean that the price is unknown."""
    return UsageReport(int(tokens), usd, is_cumulative, is_cost_unknown=bool(tokens and not usd))


def _parse_claude_event(event: Any) -> Iterator[ExternalEvent]:
    match event:
        case {"type": "system", "subtype": "init", "session_id": str(id)}:
            yield SessionStarted(id)
        case {"type": "assistant" | "user" as role, "message": {"content": list(blocks)} as reply}:
            for block in blocks:
                match block:
                    case {"type": "text", "text": str(text)} if role == "assistant":
                        yield TextOutput(text)
                    case {"type": "tool_use", "name": name, "input": arguments}:
                        yield _make_tool_step(name, arguments)
                    case {"type": "tool_result", "content": content}:
                        yield make_output_step(content)
            yield from _parse_claude_prompt_usage(event, reply)
        case {"type": "stream_event", "event": {"type": "message_start", "message": reply}}:
            yield from _parse_claude_prompt_usage(event, reply)
        case {"type": "stream_event", "event": {"type": "message_delta", "usage": usage}}:
            output_usage = Usage(output=int(sum_metrics(usage, "output_tokens")))
            yield ReplyUsage(output_usage, str(event.get("parent_tool_use_id")))
        case {"type": "rate_limit_event", "rate_limit_info": {"status": "rejected"} as limit}:
            if not limit.get("isUsingOverage"):  # paid extra usage continues past the window
                yield UsageWindowExhausted(sum_metrics(limit, "resetsAt"))
        case {"type": "result"}:
            yield from _parse_claude_result(event)


def _parse_claude_prompt_usage(event: dict[str, Any], reply: Any) -> Iterator[ExternalEvent]:
    """Yield the prompt usage of `reply`, whose output token count is only a placeholder."""
    match reply:
        case {"id": str(id), "model": str(model), "usage": usage}:
            input_tokens, cache_read_tokens, cache_write_tokens = (
                int(sum_metrics(usage, f"{kind}input_tokens"))
                for kind in ("", "cache_read_", "cache_creation_")
            )
            prompt_usage = Usage(
                input=input_tokens, cache_read=cache_read_tokens, cache_write=cache_write_tokens
            )
            yield ReplyUsage(prompt_usage, str(event.get("parent_tool_use_id")), id, model)


def _parse_claude_result(event: dict[str, Any]) -> Iterator[ExternalEvent]:
    error_message = (
        _extract_text(event.get("result"))
        or _extract_text(event.get("errors"))
        or str(event.get("subtype"))
    )
    yield TurnFinished(error_message if event.get("is_error") else None)
    if status := int(sum_metrics(event, "api_error_status")):
        yield ErrorResponse(status)
    if isinstance(models := event.get("modelUsage"), dict):
        token_fields = (
            "inputTokens",
            "outputTokens",
            "cacheReadInputTokens",
            "cacheCreationInputTokens",
        )
        tokens = sum(sum_metrics(usage, *token_fields) for usage in models.values())
        yield _make_usage_report(tokens, sum_metrics(event, "total_cost_usd"), is_cumulative=True)


def _parse_codex_event(event: Any) -> Iterator[ExternalEvent]:
    match event:
        case {"type": "thread.started", "thread_id": str(id)}:
            yield SessionStarted(id)
        case {"type": "item.started", "item": {"type": "command_execution", "command": command}}:
            yield _make_tool_step("shell", {"command": command})
        case {"type": "item.completed", "item": item}:
            yield from _parse_codex_item(item)
        case {"type": "error", "message": str(text)}:  # not final: Codex may reconnect
            yield ActivityStep("error", text)
        case {"type": "turn.failed", "error": {"message": str(text)}}:
            yield TurnFinished(text)
        case {"type": "turn.completed", "usage": usage}:
            yield UsageReport(
                int(sum_metrics(usage, "input_tokens", "output_tokens")), is_cumulative=True
            )


def _parse_codex_item(item: Any) -> Iterator[ExternalEvent]:
    match item:
        case {"type": "agent_message", "text": str(text)}:
            yield TextOutput(text)
        case {"type": "command_execution", "aggregated_output": output}:
            yield make_output_step(output)
        case {"type": "file_change", "changes": list(changes)}:
            yield from (_make_tool_step("edit", change) for change in changes)
        case {"type": "mcp_tool_call", "tool": name}:
            yield _make_tool_step(name, item.get("arguments"))
        case {"type": "web_search", "query": query}:
            yield _make_tool_step("search", {"query": query})
        case {"type": "error", "message": str(text)}:
            yield ActivityStep("error", text)


def _parse_gemini_event(event: Any) -> Iterator[ExternalEvent]:
    match event:
        case {"type": "init", "session_id": str(id)}:
            yield SessionStarted(id)
        case {"type": "message", "role": "assistant", "content": str(text)}:
            yield TextOutput(text, is_complete=not event.get("delta"))
        case {"type": "tool_use", "tool_name": name}:
            yield _make_tool_step(name, event.get("parameters"))
        case {"type": "tool_result", "error": {"message": output}} | {"output": output}:
            yield make_output_step(output)
        case {"type": "error", "message": str(text)}:
            yield ActivityStep("error", text)
        case {"type": "result"}:
            match event:
                case {"error": {"message": str(error_message)}} | {
                    "status": "error" as error_message
                }:
                    yield TurnFinished(error_message)
            yield UsageReport(int(sum_metrics(event.get("stats"), "total_tokens")))


def _parse_opencode_event(event: Any) -> Iterator[ExternalEvent]:
    match event:
        case {"type": "step_start", "sessionID": str(id)}:
            yield SessionStarted(id)
        case {"type": "text", "part": {"text": str(text)}}:
            yield TextOutput(text)
        case {"type": "tool_use", "part": {"tool": name, "state": dict(state)}}:
            yield _make_tool_step(name, state.get("input"))
            yield make_output_step(state.get("output") or state.get("error"))
        case {"type": "step_finish", "part": {"tokens": dict(usage)} as part}:
            cached = sum_metrics(usage.get("cache"), "read", "write")
            tokens = (
                sum_metrics(usage, "total")
                or sum_metrics(usage, "input", "output", "reasoning") + cached
            )
            yield _make_usage_report(tokens, sum_metrics(part, "cost"))
        case {
            "type": "error",
            "error": {"data": {"message": str(error_message)}} | {"name": str(error_message)},
        }:
            yield TurnFinished(error_message)
            yield from _parse_opencode_response(event["error"].get("data"))
        case {"type": "error", "error": {"message": str(error_message)} as error}:  # version 2
            yield TurnFinished(error_message)
            yield from _parse_opencode_response(error)


def _parse_opencode_response(error_data: Any) -> Iterator[ExternalEvent]:
    match error_data:
        case {"statusCode": int(status)}:
            headers = error_data.get("responseHeaders")
            pairs = headers.items() if isinstance(headers, dict) else ()
            body = str(error_data.get("responseBody", ""))
            yield ErrorResponse(status, {name.lower(): str(value) for name, value in pairs}, body)
        case {"status": int(status), "response": {"body": str(body)}}:
            yield ErrorResponse(status, body=body)
        case {"status": int(status)}:
            yield ErrorResponse(status)


def _parse_pi_event(event: Any) -> Iterator[ExternalEvent]:
    match event:
        case {"type": "session", "id": str(id)}:
            yield SessionStarted(id)
        case {
            "type": "message_end",
            "message": {"role": "assistant", "usage": dict(usage)} as message,
        }:
            yield TextOutput(_extract_text(message.get("content")))
            # pi exits 0 after a failure, and may also retry and succeed.
            failed = (stop_reason := message.get("stopReason")) in ("error", "aborted")
            yield TurnFinished(str(message.get("errorMessage") or stop_reason) if failed else None)
            yield _make_usage_report(
                sum_metrics(usage, "totalTokens"), sum_metrics(usage.get("cost"), "total")
            )
        case {"type": "tool_execution_start", "toolName": name}:
            yield _make_tool_step(name, event.get("args"))
        case {"type": "tool_execution_end", "result": {"content": content}}:
            yield make_output_step(content)


EVENT_PARSERS: dict[str, Callable[[Any], Iterator[ExternalEvent]]] = {
    "claude": _parse_claude_event,
    "codex": _parse_codex_event,
    "gemini": _parse_gemini_event,
    "opencode": _parse_opencode_event,
    "pi": _parse_pi_event,
}
