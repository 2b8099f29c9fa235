"""Stops an unattended agent that repeats the same tool calls with the same results."""

import msgspec
import trio
from msgspec.structs import replace

from travis.actors.types.messages import AssistantMessage, Message, Text, ToolResultMessage
from travis.text import truncate_to_line

_WARN_REPEAT_COUNT, _STOP_REPEAT_COUNT = 3, 10
_MIN_POLLING_SECONDS = 1
_WARNING = Text("You have repeated this call with the same result. Do something else, or stop.")


class _ToolRound(msgspec.Struct):
    calls: list[tuple[str, object]] = []
    results: list[object] = []
    start_time: float = 0


class LoopDetector:
    """A `message` hook handler. A round that takes a second or more is polling, and is allowed."""

    def __init__(self) -> None:
        self._previous_round, self._current_round, self._repeat_count = (
            _ToolRound(),
            _ToolRound(),
            0,
        )

    async def __call__(self, message: Message) -> Message:
        if isinstance(message, AssistantMessage):
            return self._check_reply(message)
        if isinstance(message, ToolResultMessage):
            return self._check_tool_result(message)
        self._repeat_count = 0
        return message

    def _check_reply(self, reply: AssistantMessage) -> AssistantMessage:
        calls: list[tuple[str, object]] = [(call.name, call.arguments) for call in reply.calls]
        self._previous_round, self._current_round = (
            self._current_round,
            _ToolRound(calls, [], trio.current_time()),
        )
        if self._repeat_count < _STOP_REPEAT_COUNT or calls != self._previous_round.calls:
            return reply
        call = truncate_to_line(" ".join(map(str, calls[0])), 200)
        cause = (
            f"The model made the same call {_STOP_REPEAT_COUNT} times with the same result: {call}"
        )
        return replace(reply, stop_reason="error", error_message=cause)

    def _check_tool_result(self, result: ToolResultMessage) -> ToolResultMessage:
        current_round, previous_round = self._current_round, self._previous_round
        current_round.results.append(result.content)
        if len(current_round.results) < len(current_round.calls):
            return result
        is_repeat = (current_round.calls, current_round.results) == (
            previous_round.calls,
            previous_round.results,
        )
        is_fast = trio.current_time() - current_round.start_time < _MIN_POLLING_SECONDS
        self._repeat_count = self._repeat_count + 1 if is_repeat and is_fast else 1
        if self._repeat_count < _WARN_REPEAT_COUNT:
            return result
        return replace(result, content=[*result.content, _WARNING])
