"""The agent loop: request a reply, run its tool calls, and repeat until there are none."""

import math
from collections.abc import Iterator, Sequence
from typing import cast

import msgspec
import trio

from travis.actors.core.model_actor import OVERFLOW_DIAGNOSTICS
from travis.actors.core.session_state import HistoryCompactor, SessionState
from travis.actors.core.tool_pool import ToolRequest
from travis.actors.hooks import ToolUse, TurnSetup
from travis.actors.providers.response_builder import ResponseBuilder
from travis.actors.tools.base import text_result
from travis.actors.types import events
from travis.actors.types.messages import (
    AssistantMessage,
    Message,
    Text,
    ToolCall,
    ToolResultMessage,
    make_interrupted_result,
)
from travis.actors.types.tool_result import ToolResult
from travis.errors import TravisError
from travis.mailbox.actor_mailbox import ActorDownError
from travis.redact import redact_registered_secrets, redact_value

_MAX_OVERFLOW_RECOVERIES = 2


class Turn:
    """One run of the agent loop, from a prompt to the last reply."""

    def __init__(self, session_state: SessionState, compactor: HistoryCompactor) -> None:
        self.aborted = False
        self.finished = False  # set by the session actor once `run` has ended
        self._session_state = session_state
        self._compactor = compactor
        self._emit = session_state.emit
        self._new_messages: list[Message] = []
        self._terminated = False
        self._abort_scope = trio.CancelScope()

    def abort(self) -> None:
        if not (self.aborted or self.finished):
            self.aborted = True
            self._abort_scope.cancel()
            self._session_state.defer_queued_messages()

    async def run(self, input_messages: Sequence[Message]) -> AssistantMessage:
        session_state = self._session_state
        while True:
            turn_setup = await session_state.hooks.turn_setup(
                TurnSetup(list(input_messages), session_state.system_prompt)
            )
            self._system_prompt = redact_registered_secrets(turn_setup.system_prompt)
            self._new_messages = []
            session_state.tools.override_for_turn(turn_setup.tool_overrides)
            try:
                reply = await self._run_loop(turn_setup.messages)
            finally:
                session_state.tools.clear_turn_overrides()
            if not self.aborted:
                session_state.defer_queued_messages()
            await session_state.hooks.settle(None)
            # Messages that a `settle` handler has just queued get a reply, even after a failure.
            if self.aborted or not (session_state.steering or session_state.follow_ups):
                return reply
            await session_state.save_pending_messages()
            input_messages = session_state.drain_queues()

    async def _run_loop(self, input_messages: list[Message]) -> AssistantMessage:
        session_state = self._session_state
        self._route = session_state.model_selection.select_turn_route(input_messages)
        self._emit(events.AgentStart())
        while True:
            self._emit(events.TurnStart())
            for message in input_messages:
                self._emit(events.MessageStart(message))
                await self._record_message(message)
            if not self.aborted:
                await session_state.save_pending_messages()
            self._terminated = False
            reply = await self._request_reply_with_recovery()
            results = [] if reply.failed else await self._run_tool_calls(reply.calls)
            self._emit(events.TurnEnd(reply, results))
            if reply.failed:
                break
            should_continue = bool(results) and not self._terminated
            queue = (
                session_state.steering
                if session_state.steering or should_continue
                else session_state.follow_ups
            )
            input_messages = [] if self.aborted else session_state.drain_queue(queue)
            if not (input_messages or should_continue):
                break
        self._emit(events.AgentEnd(self._new_messages))
        return reply

    async def _record_message[M: Message](self, message: M) -> M:
        message = cast(M, await self._session_state.hooks.message(message))
        # A tool call must be on disk before it runs, and an input message before it is
        # acknowledged. A tool result is synced with the next message, if there will be one.
        message = await self._session_state.record_message(
            message, not isinstance(message, ToolResultMessage) or self._terminated
        )
        self._new_messages.append(message)
        return message

    def _create_abort_scope(self) -> trio.CancelScope:
        self._abort_scope = trio.CancelScope(deadline=-math.inf if self.aborted else math.inf)
        return self._abort_scope

    async def _request_reply_with_recovery(self) -> AssistantMessage:
        reply = await self._request_reply()
        for _ in range(_MAX_OVERFLOW_RECOVERIES):
            if reply.diagnostics != OVERFLOW_DIAGNOSTICS:
                break
            with self._create_abort_scope():
                if not await self._compactor.recover_from_overflow(
                    self._route, reply.error_message or ""
                ):
                    break
            reply = await self._request_reply()
        return reply

    async def _request_reply(self) -> AssistantMessage:
        is_start_pending = True

        def forward_update(update: events.Event) -> None:
            nonlocal is_start_pending
            if is_start_pending:
                is_start_pending = False
                self._emit(
                    events.MessageStart(msgspec.structs.replace(draft.build_message(), content=[]))
                )
            self._emit(update)

        draft = ResponseBuilder(self._route.model, forward_update)
        with self._create_abort_scope() as scope:
            route, context = await self._compactor.prepare_request(self._route, self._system_prompt)
            reply = await self._session_state.model.request_completion(
                route, await self._session_state.hooks.context(context), draft
            )
        if scope.cancelled_caught:
            reply = draft.build_message("aborted", "Operation aborted")
            reply = msgspec.structs.replace(reply, content=reply.content or [Text("")])
        if is_start_pending:
            self._emit(events.MessageStart(reply))
        return await self._record_message(reply)

    async def _run_tool_calls(self, calls: list[ToolCall]) -> list[ToolResultMessage]:
        results: dict[str, ToolResultMessage] = {}

        async def run_call(call: ToolCall) -> None:
            self._emit(events.ToolStart(call.id, call.name, call.arguments))
            message = make_interrupted_result(call)
            try:
                result = redact_value(await self._call_tool(call))  # a hook may have changed it
                self._terminated |= result.terminate
                message = ToolResultMessage(
                    call.id, call.name, result.content, result.is_error, result.details
                )
            finally:
                results[call.id] = message
                self._emit(
                    events.ToolEnd(call.id, call.name, call.arguments, message, message.is_error)
                )

        for batch in self._batch_tool_calls(calls):
            with self._create_abort_scope():
                async with trio.open_nursery() as nursery:
                    for call in batch:
                        nursery.start_soon(run_call, call)
            for call in batch:
                self._emit(events.MessageStart(results[call.id]))
                results[call.id] = await self._record_message(results[call.id])
        return [results[call.id] for call in calls]

    def _batch_tool_calls(self, calls: list[ToolCall]) -> Iterator[list[ToolCall]]:
        parallel_calls: list[ToolCall] = []
        for call in calls:
            if (tool := self._session_state.tools.active.get(call.name)) and tool.is_sequential:
                yield from filter(None, [parallel_calls, [call]])
                parallel_calls = []
            else:
                parallel_calls.append(call)
        if parallel_calls:
            yield parallel_calls

    async def _call_tool(self, call: ToolCall) -> ToolResult:
        session_state = self._session_state
        if self.aborted or self._terminated:
            return text_result("Not run: the turn had ended.", is_error=True)
        if (tool := session_state.tools.active.get(call.name)) is None:
            tool_names = ", ".join(session_state.tools.active) or "none"
            return text_result(
                f"There is no tool {call.name!r}. Available tools: {tool_names}.", is_error=True
            )

        def emit_progress(partial_result: ToolResult) -> None:
            self._emit(events.ToolUpdate(call.id, call.name, call.arguments, partial_result))

        try:
            tool_use = await session_state.hooks.tool_call(ToolUse(tool, call))
            # No deadline here: each tool applies its own timeout, and an abort cancels this call.
            result = await session_state.tool_mailbox.ask(
                ToolRequest(tool_use.tool, tool_use.call, emit_progress), math.inf
            )
            return (await session_state.hooks.tool_result((tool_use, result)))[1]
        except ActorDownError as crash:
            return text_result(f"{crash} The outcome of this call is unknown.", is_error=True)
        except TravisError as error:
            return text_result(str(error), is_error=True)
