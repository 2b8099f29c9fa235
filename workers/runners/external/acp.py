"""The `acp` worker type: run an agent that implements version 1 of the Agent Client Protocol.

The client declares no file or terminal capability, so the agent uses its own tools. Its permission
requests are forwarded to the user.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import trio

from travis import __version__
from travis.actors.external import presets
from travis.actors.external.cli_process import format_exit_error
from travis.actors.external.event_parsers import (
    ActivityStep,
    TextOutput,
    TurnFinished,
    UsageReport,
    make_output_step,
    sum_metrics,
)
from travis.actors.external.output_collector import OutputCollector
from travis.actors.jsonrpc import (
    JsonLinesFraming,
    JsonRpcConnection,
    JsonRpcError,
    MethodNotFoundError,
)
from travis.error_codes import ErrorCode
from travis.errors import TravisError, require, unwrap_exception_group
from travis.mailbox.records import JsonObject, TextPayload
from travis.supervisor import process
from travis.supervisor.tree import ChildContext, ChildSpec
from travis.text import format_name_list, replace_surrogates, truncate_to_line
from travis.workers.runners.base import InputMessage, Runner
from travis.workers.runners.context import WorkerContext
from travis.workers.runners.external.base import ExternalRunner
from travis.workers.runners.external.preflight import validate_launch

__all__ = ["open_runner", "validate_launch"]

PROTOCOL_VERSION = 1
SESSION_OPEN_TIMEOUT_SECONDS = 120
_SHUTDOWN_TIMEOUT_SECONDS = 3
_STDERR_TAIL_BYTES = 1500
_AUTH_REQUIRED_CODE = -32000
_STOP_REASON_ERRORS = {
    "end_turn": None,
    "max_tokens": "The agent's model reached its output token limit.",
    "max_turn_requests": "The agent reached its own limit of model requests.",
    "refusal": "The agent refused to continue.",
    "cancelled": "The agent cancelled the turn before it finished.",
}


@contextmanager
def open_runner(context: WorkerContext) -> Iterator[Runner]:
    yield _AcpRunner(context)


class _AcpRunner(ExternalRunner):
    """Reuses one agent process across turns, and replaces it after a failed turn."""

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        self.children = [ChildSpec("acp", self._run_nursery)]

    async def _run_nursery(self, child_context: ChildContext) -> None:
        self._agent_process: _AcpAgentProcess | None = None
        async with trio.open_nursery() as self._nursery:
            child_context.mark_ready()
            await trio.sleep_forever()

    async def run_agent(
        self, messages: Sequence[InputMessage], collector: OutputCollector
    ) -> str | None:
        agent_process, self._agent_process = self._agent_process, None
        try:
            if agent_process is None or agent_process.exited.is_set():
                agent_process = await self._nursery.start(_AcpAgentProcess(self).run)
                assert agent_process
                await agent_process.open_session()
            text = self.build_prompt(messages)
            self.session_state.session = agent_process.session_id
            if not (error := await agent_process.send_prompt(text, collector)):
                self._agent_process = agent_process
            return error
        except JsonRpcError as request_error:
            if request_error.rpc_code == _AUTH_REQUIRED_CODE:
                return f"{request_error}. Log in with the agent's own command, or set its API key."
            if request_error.rpc_code is None:  # the process exited, or broke the protocol
                collector.failure_output = str(request_error)
            else:
                collector.add_event(TurnFinished(str(request_error)))
            return str(request_error)
        finally:
            if agent_process and not self._agent_process:
                await agent_process.stop()


class _AcpAgentProcess:
    """One process of the agent, with one session."""

    session_id: str

    def __init__(self, runner: ExternalRunner) -> None:
        self._runner, self._cancel_scope, self.exited = runner, trio.CancelScope(), trio.Event()
        # Set only during a turn. Updates at other times replay the session's history.
        self._collector: OutputCollector | None = None
        self._tool_calls: dict[str, JsonObject] = {}
        self._approval_scopes: list[trio.CancelScope] = []
        self._is_resumed = False

    async def run(self, task_status: trio.TaskStatus[_AcpAgentProcess]) -> None:
        agent = self._runner.agent
        stderr_tail = process.TailBuffer(_STDERR_TAIL_BYTES)
        argv = presets.build_command_line(agent.preset, model=agent.model)
        async with self._runner.spawn_agent(argv) as child:
            assert child.stdin
            try:
                with self._cancel_scope:
                    async with trio.open_nursery() as request_nursery:
                        self._connection = JsonRpcConnection(
                            child.stdin,
                            JsonLinesFraming(),
                            request_nursery,
                            on_notification=self._handle_notification,
                            on_request=self._handle_request,
                        )
                        task_status.started(self)
                        exit_status = await process.stream_until_exit(
                            child, self._connection.receive_data, stderr_tail
                        )
                        self._connection.close(
                            format_exit_error(
                                exit_status.exit_code, stderr_tail.get_redacted_text()
                            )
                        )
                        request_nursery.cancel_scope.cancel()
            except* (TravisError, OSError) as group:  # a handler failed, as on a full disk
                self._connection.close(str(unwrap_exception_group(group)))
            finally:
                # Give the agent time to save its session.
                with trio.move_on_after(_SHUTDOWN_TIMEOUT_SECONDS, shield=True):
                    await child.stdin.aclose()
                    await child.wait()
                await process.stop_process(child)
                self.exited.set()

    async def stop(self) -> None:
        self._cancel_scope.cancel()
        with trio.CancelScope(shield=True):
            await self.exited.wait()

    async def _call(self, method: str, **params: object) -> JsonObject:
        return _coerce_to_object(await self._connection.call(method, params))

    async def open_session(self) -> None:
        with trio.move_on_after(SESSION_OPEN_TIMEOUT_SECONDS):
            initialize_result = await self._call(
                "initialize",
                protocolVersion=PROTOCOL_VERSION,
                clientCapabilities={},
                clientInfo={"name": "travis", "version": __version__},
            )
            require(
                (version := initialize_result.get("protocolVersion")) == PROTOCOL_VERSION,
                ErrorCode.AGENT_PROTOCOL,
                f"The agent uses ACP version {version!r}; expected {PROTOCOL_VERSION}.",
            )
            session = await self._resume_or_create_session(
                initialize_result.get("agentCapabilities")
            )
            agent = self._runner.agent
            if agent.model and not agent.preset.has_placeholder("model"):
                await self._select_model(session, agent.model)
            return
        raise TravisError(
            ErrorCode.AGENT_SILENT,
            f"The agent did not open an ACP session within {SESSION_OPEN_TIMEOUT_SECONDS} s.",
        )

    async def _resume_or_create_session(self, capabilities: Any) -> JsonObject:
        session_params = {"cwd": self._runner.context.worker.workspace, "mcpServers": []}
        if (previous_session_id := self._runner.session_state.session) and (
            method := _get_resume_method(capabilities)
        ):
            with suppress(JsonRpcError):
                session = await self._call(method, sessionId=previous_session_id, **session_params)
                self.session_id, self._is_resumed = previous_session_id, True
                return session
        self._runner.reset_session()
        session = await self._call("session/new", **session_params)
        session_id = session.get("sessionId")
        require(
            session_id and isinstance(session_id, str),
            ErrorCode.AGENT_PROTOCOL,
            f"The agent returned sessionId={session_id!r}; expected a non-empty string.",
        )
        self.session_id = replace_surrogates(str(session_id))
        return session

    async def _select_model(self, session: JsonObject, model: str) -> None:
        session_id, options = self.session_id, session.get("configOptions")
        for option in options if isinstance(options, list) else ():
            match option:
                case {"category": "model", "id": config_id, "options": list(model_options)}:
                    try:
                        params = {"sessionId": session_id, "configId": config_id, "value": model}
                        await self._call("session/set_config_option", **params)
                    except JsonRpcError as request_error:
                        models = format_name_list(list(_iter_option_values(model_options)), 20)
                        raise TravisError(
                            ErrorCode.AGENT_MODEL,
                            f"The agent rejected the model {model}: {request_error}. "
                            f"Available models: {models}.",
                        ) from None
                    return
        # Agents that predate `configOptions` list `models` and implement `session/set_model`.
        require(
            session.get("models"),
            ErrorCode.AGENT_MODEL,
            f"Cannot select the model {model}: the agent has no model option in ACP.",
        )
        await self._call("session/set_model", sessionId=session_id, modelId=model)

    async def send_prompt(self, text: str, collector: OutputCollector) -> str | None:
        """Run one turn with the prompt `text`. Return the error message, or None on success."""
        blocks, self._collector = [{"type": "text", "text": text}], collector
        pending_response = self._connection.send_request(
            "session/prompt", {"sessionId": self.session_id, "prompt": blocks}
        )
        try:
            result = _coerce_to_object(await pending_response.wait())
        except trio.Cancelled:
            with (
                trio.move_on_after(_SHUTDOWN_TIMEOUT_SECONDS, shield=True),
                suppress(JsonRpcError),
            ):
                self._connection.send_notification("session/cancel", {"sessionId": self.session_id})
                self._cancel_approval_requests()
                await pending_response.wait()
            raise
        finally:
            self._collector = None
            self._cancel_approval_requests()
        collector.add_event(UsageReport(int(sum_metrics(result.get("usage"), "totalTokens"))))
        stop_reason = str(result.get("stopReason"))
        return _STOP_REASON_ERRORS.get(
            stop_reason, f"The agent returned an unknown stopReason: {stop_reason!r}."
        )

    def _cancel_approval_requests(self) -> None:
        while self._approval_scopes:
            self._approval_scopes.pop().cancel()

    def _handle_notification(self, method: str, params: object) -> None:
        if method != "session/update" or not self._collector:
            return
        add_event = self._collector.add_event
        update: Any = _coerce_to_object(params).get("update")
        match update:
            case {"sessionUpdate": "agent_message_chunk", "content": {"text": str(text)}}:
                add_event(TextOutput(text, is_complete=False))
            case {"sessionUpdate": "tool_call" | "tool_call_update" as kind}:
                tool_call = self._merge_tool_call(update)
                if kind == "tool_call":
                    add_event(
                        ActivityStep("tool", truncate_to_line(str(tool_call.get("title", "")), 200))
                    )
                if update.get("status") in ("completed", "failed"):
                    add_event(make_output_step(tool_call.get("content")))
                    del self._tool_calls[str(update.get("toolCallId"))]
            case {"sessionUpdate": "usage_update", "cost": {"currency": "USD"} as cost}:
                # Zero may mean that the price is unknown. In a resumed session, some agents
                # continue the previous total and others restart it, so the cost is unknown.
                usd = sum_metrics(cost, "amount") or None
                add_event(
                    UsageReport(usd=usd, is_cumulative=True, is_cost_unknown=self._is_resumed)
                )

    def _merge_tool_call(self, update: Any) -> JsonObject:
        """Return the tool call's accumulated fields. `update` holds only those that changed."""
        fields = _coerce_to_object(update)
        tool_call = self._tool_calls.setdefault(str(fields.get("toolCallId")), {})
        tool_call.update({name: value for name, value in fields.items() if value is not None})
        return tool_call

    async def _handle_request(self, method: str, params: object) -> JsonObject:
        if method != "session/request_permission":
            raise MethodNotFoundError
        return await self._handle_permission_request(_coerce_to_object(params))

    async def _handle_permission_request(self, params: JsonObject) -> JsonObject:
        runner = self._runner
        options = parse_permission_options(params.get("options"))
        if options and self._collector:
            self._collector.end_message()
            note = build_approval_note(
                runner.agent.name, self._merge_tool_call(params.get("toolCall")), options
            )
            with trio.CancelScope() as scope:
                self._approval_scopes.append(scope)
                selected_option = options[await runner.context.request_approval(note)]
                return {"outcome": {"outcome": "selected", "optionId": selected_option.option_id}}
        return {"outcome": {"outcome": "cancelled"}}


def _coerce_to_object(value: object) -> JsonObject:
    return value if isinstance(value, dict) else {}


def _get_resume_method(capabilities: Any) -> str | None:
    match capabilities:
        case {"sessionCapabilities": {"resume": {}}}:
            return "session/resume"
        case {"loadSession": True}:
            return "session/load"
    return None


def _iter_option_values(config_options: list[Any]) -> Iterator[str]:
    for entry in config_options:
        match entry:
            case {"value": str(value)}:
                yield value
            case {"options": list(group)}:
                yield from _iter_option_values(group)


_MAX_APPROVAL_TEXT_LENGTH = 6000
_CHOICE_BY_OPTION_KIND = {
    "allow_once": "allow",
    "allow_always": "always",
    "reject_once": "deny",
    "reject_always": "never",
}


class PermissionOption(msgspec.Struct, rename="camel"):
    option_id: str
    name: str
    kind: str


def parse_permission_options(raw_options: object) -> dict[str, PermissionOption]:
    """Return the options by choice name (`allow`, `deny`, ...), which all agents share."""
    try:
        options = msgspec.convert(raw_options, list[PermissionOption])
    except msgspec.ValidationError:
        return {}
    options_by_choice: dict[str, PermissionOption] = {}
    for position, option in enumerate(options[:20], 1):
        choice = _CHOICE_BY_OPTION_KIND.get(option.kind, "option")
        options_by_choice[f"{choice}-{position}" if choice in options_by_choice else choice] = (
            option
        )
    return options_by_choice


def build_approval_note(
    agent_name: str, tool_call: JsonObject, options: dict[str, PermissionOption]
) -> TextPayload:
    """Return the approval question for `tool_call`. Truncation is stated in its text."""
    detail = tool_call.get("rawInput") or tool_call.get("content") or tool_call.get("locations")
    text = f"{agent_name} wants to: {tool_call.get('title') or 'use a tool'}"
    text += f"\n{json.dumps(detail, ensure_ascii=False)}" if detail else ""
    if (omitted_length := len(text) - _MAX_APPROVAL_TEXT_LENGTH) > 0:
        text = text[:_MAX_APPROVAL_TEXT_LENGTH] + f"\n[{omitted_length:,} characters omitted]"
    legend = "; ".join(
        f"{choice}: {truncate_to_line(option.name, 200)}" for choice, option in options.items()
    )
    return TextPayload(text=replace_surrogates(f"{text}\n[{legend}]"), choices=list(options))
