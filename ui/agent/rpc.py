"""`--mode rpc`: requests on stdin, results and events on stdout, one JSON object a line."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, BinaryIO

import msgspec
import trio

from travis.actors.agent import Agent
from travis.actors.commands.input_parser import InputSource, interpret_input
from travis.actors.core import session_requests
from travis.actors.providers.catalog.registry import load_providers, require_provider
from travis.actors.types import events
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.json_depth import check_json_depth
from travis.supervisor.tree import run_supervisor
from travis.ui.agent.stdin import detach_stdin
from travis.ui.sdk.serialization import (
    Frame,
    send_frame,
    serialize_event,
    serialize_session_identity,
    serialize_turn_result,
    serialize_value,
)

MAX_LINE_BYTES = 32 * 2**20
_NonBlankString = Annotated[str, msgspec.Meta(pattern=r"\S")]
# Every other error code is reported as `invalid_params`.
_RPC_ERROR_CODES: dict[str, str] = {
    ErrorCode.PARSE_ERROR: "parse_error",
    ErrorCode.INVALID_REQUEST: "invalid_request",
    ErrorCode.UNKNOWN_METHOD: "unknown_method",
    ErrorCode.BUSY_SESSION: "busy_session",
    ErrorCode.ACTOR_DOWN: "internal_error",
    ErrorCode.CANNOT_SAVE: "internal_error",
    ErrorCode.NO_SUMMARY: "internal_error",
    ErrorCode.ABORTED: "internal_error",
}


class _PromptParams(msgspec.Struct):
    text: _NonBlankString
    images: list[str] | None = None


class _SetModelParams(msgspec.Struct):
    provider: _NonBlankString
    id: _NonBlankString | None = None
    model: _NonBlankString | None = None


class _SetThinkingParams(msgspec.Struct):
    level: str


class _CompactParams(msgspec.Struct):
    focus: str | None = None
    deep: bool = False


async def run_rpc_mode(agent: Agent) -> int:
    with detach_stdin() as request_stream:
        return await _serve_requests(agent, partial(_read_line, request_stream))


async def _serve_requests(agent: Agent, read_line: Callable[[], bytes]) -> int:
    server = _RpcServer(agent)
    agent.subscribe(server.forward_event)
    async with run_supervisor(agent.tree):
        async with trio.open_nursery() as server.nursery:
            while line := await trio.to_thread.run_sync(read_line, abandon_on_cancel=True):
                if line.strip():
                    await server.handle_line(line)
                if server.closed:
                    return 0
        with suppress(TravisError):  # the turn's request has already received this error
            await agent.wait_until_idle()
    return 0


def _read_line(request_stream: BinaryIO) -> bytes:
    line = chunk = request_stream.readline(MAX_LINE_BYTES + 1)
    while len(chunk) > MAX_LINE_BYTES and not chunk.endswith(b"\n"):
        chunk = request_stream.readline(MAX_LINE_BYTES + 1)
    return line


def _parse_request(line: bytes) -> dict[str, Any]:
    if len(line) > MAX_LINE_BYTES:
        raise TravisError(ErrorCode.PARSE_ERROR, "The request line exceeds the 32 MiB limit.")
    try:
        request = msgspec.json.decode(check_json_depth(line.decode("utf-8-sig")))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise TravisError(ErrorCode.PARSE_ERROR, f"The line is not JSON: {error}.") from None
    if not isinstance(request, dict):
        raise TravisError(ErrorCode.INVALID_REQUEST, "A request must be a JSON object.")
    return request


def _send_error(request_id: object, error: TravisError) -> None:
    code = _RPC_ERROR_CODES.get(error.code, "invalid_params")
    send_frame({"id": request_id, "error": {"code": code, "message": error.message}})


class _RpcServer:
    nursery: trio.Nursery

    def __init__(self, agent: Agent) -> None:
        self.closed = False
        self._agent = agent
        self._active_request_scope: trio.CancelScope | None = None  # of the long-running request
        self._active_request_id: object = None  # sent with each event
        self._compaction_finished = trio.Event()
        self._compaction_finished.set()
        # Method name -> (parameter type, handler, whether it runs in the background).
        self._methods: dict[str, tuple[type[Any], Callable[[Any], Awaitable[Frame]], bool]] = {
            "prompt": (_PromptParams, lambda params: self._handle_prompt(params, "program"), True),
            "command": (_PromptParams, lambda params: self._handle_prompt(params, "person"), True),
            "continue": (dict, self._handle_continue, True),
            "compact": (_CompactParams, self._handle_compact, True),
            "get_state": (dict, self._handle_get_state, False),
            "set_model": (_SetModelParams, self._handle_set_model, False),
            "set_thinking": (_SetThinkingParams, self._handle_set_thinking, False),
            "close": (dict, self._handle_close, False),
        }

    @property
    def _is_busy(self) -> bool:
        return self._active_request_scope is not None or self._agent.is_busy

    def forward_event(self, event: events.Event) -> None:
        # stderr carries the notices. `set_model`, `set_thinking` and `compact` send only a result.
        is_suppressed = isinstance(
            event, events.Notice | events.ModelChanged | events.ThinkingChanged
        )
        if not is_suppressed and self._compaction_finished.is_set():
            send_frame({"id": self._active_request_id, "event": serialize_event(event)})
        if isinstance(event, events.AgentSettled):
            self._active_request_id = None

    async def handle_line(self, line: bytes) -> None:
        request_id = None
        try:
            request = _parse_request(line)
            request_id, method = request.get("id"), request.get("method")
            if "id" not in request or not isinstance(method, str):
                raise TravisError(ErrorCode.INVALID_REQUEST, "A request needs an id and a method.")
            await self._dispatch(request_id, method, request.get("params"))
        except TravisError as error:
            _send_error(request_id, error)

    async def _dispatch(self, request_id: object, method: str, raw_params: object) -> None:
        if method == "abort":
            send_frame({"id": request_id, "result": {"aborted": self._is_busy}})
            if not await self._agent.abort() and self._active_request_scope:
                self._active_request_scope.cancel()
            return
        await self._compaction_finished.wait()  # a client may pipeline requests after `compact`
        if self._is_busy and method != "get_state":
            raise TravisError(
                ErrorCode.BUSY_SESSION, "A turn is running. Wait for it, or abort it."
            )
        if method not in self._methods:
            method_names = ", ".join(["abort", *self._methods])
            raise TravisError(
                ErrorCode.UNKNOWN_METHOD,
                f"Unknown method {method[:80]}. Available methods: {method_names}.",
            )
        params_type, handler, is_long_running = self._methods[method]
        try:
            params = msgspec.convert({} if raw_params is None else raw_params, params_type)
        except msgspec.ValidationError as error:
            raise TravisError(
                ErrorCode.INVALID_PARAMS, f"Invalid params for {method}: {error}."
            ) from None
        if is_long_running:
            self._active_request_id, self._active_request_scope = request_id, trio.CancelScope()
            self._compaction_finished = (
                trio.Event() if method == "compact" else self._compaction_finished
            )
            self.nursery.start_soon(
                self._respond_in_background, request_id, self._active_request_scope, handler, params
            )
        else:
            send_frame({"id": request_id, "result": await handler(params)})

    async def _respond_in_background(
        self,
        request_id: object,
        scope: trio.CancelScope,
        handler: Callable[[Any], Awaitable[Frame]],
        params: Any,
    ) -> None:
        try:
            result = {"stopReason": "aborted", "text": ""}
            with scope, self._agent.hold_activity():
                result = await handler(params)
            send_frame({"id": request_id, "result": result})
        except TravisError as error:
            _send_error(request_id, error)
        except OSError as error:
            _send_error(request_id, TravisError(ErrorCode.INVALID_PARAMS, str(error)))
        finally:
            self._active_request_id = self._active_request_scope = None
            self._compaction_finished.set()
            # An abort can arrive before its turn has started.
            if scope.cancel_called:
                await self._agent.abort()

    async def _handle_prompt(self, params: _PromptParams, source: InputSource) -> Frame:
        outcome = await interpret_input(self._agent, params.text, source, params.images or ())
        if outcome.prompt:
            return serialize_turn_result(await self._agent.prompt(outcome.prompt))
        result = {"stopReason": "stop", "text": outcome.format_text()}
        result = serialize_turn_result(outcome.reply) if outcome.reply else result
        command_fields = {"data": serialize_value(outcome.data), "draft": outcome.draft}
        return result | command_fields if source == "person" else result

    async def _handle_continue(self, params: object) -> Frame:
        return serialize_turn_result(await self._agent.resume_turn())

    async def _handle_compact(self, params: _CompactParams) -> Frame:
        return {"compaction": serialize_value(await self._agent.compact(params.focus, params.deep))}

    async def _handle_get_state(self, params: object) -> Frame:
        session_state = self._agent.session_state
        session_fields = {
            "thinkingLevel": session_state.route.thinking,
            "messageCount": len(session_state.messages),
        }
        return {"busy": self._is_busy, **serialize_session_identity(self._agent), **session_fields}

    async def _handle_set_model(self, params: _SetModelParams) -> Frame:
        if not (model := params.id or params.model):
            raise TravisError(ErrorCode.INVALID_PARAMS, "set_model needs a provider and an id.")
        session_state, provider = (
            self._agent.session_state,
            require_provider(load_providers(), params.provider),
        )
        route = session_state.model_selection.find_exact_route(f"{provider.id}/{model}")
        await self._agent.reconfigure(session_requests.SetModel(route))
        return {"provider": provider.id, "id": model}

    async def _handle_set_thinking(self, params: _SetThinkingParams) -> Frame:
        session_state = self._agent.session_state
        await self._agent.reconfigure(session_requests.SetThinking(params.level))
        return {"level": session_state.route.thinking}

    async def _handle_close(self, params: object) -> Frame:
        self.closed = True
        return {"closed": True}
