"""Dispatches the events of a prompt and its turn to extensions."""

from types import SimpleNamespace
from typing import Any

from msgspec.structs import replace

from travis.actors.extensions.actions import to_custom_message
from travis.actors.extensions.context import build_prompt_options
from travis.actors.extensions.handler_runner import ExtensionEvent, HandlerRunner
from travis.actors.extensions.shell import dispatch_user_bash
from travis.actors.extensions.tools import format_prompt_guidelines
from travis.actors.extensions.types import (
    AgentToolResult,
    to_content_blocks,
    to_frozen,
    to_json_data,
    to_mapping,
    to_mutable,
)
from travis.actors.hooks import ShellCommand, ToolUse, TurnSetup, UserInput
from travis.actors.providers.types import ModelContext, RequestHooks
from travis.actors.tools.base import ToolError
from travis.actors.types import events
from travis.actors.types.messages import (
    AssistantMessage,
    CustomMessage,
    Image,
    Message,
    Text,
    Thinking,
    ToolResultMessage,
    extract_text,
    get_content_blocks,
    now_ms,
    to_model_messages,
)
from travis.actors.types.tool_result import ToolResult
from travis.text import replace_surrogates

_CANONICAL_HEADER_NAMES = {"authorization": "Authorization", "content-type": "Content-Type"}


class TurnEventDispatcher:
    def __init__(self, host: HandlerRunner) -> None:
        self._host, self._session_state = host, host.agent.session_state
        self._turn_index = -1
        # The role and timestamp of the message whose `message_end` the hook has dispatched.
        self._dispatched_message_key: tuple[str, int] | None = None
        hooks = host.agent.hooks
        hooks.input.append(self._on_input)
        hooks.shell.append(self._on_shell)
        hooks.turn_setup.insert(0, self._on_turn_setup)
        hooks.context.append(self._on_context)
        hooks.message.append(self._on_message)
        hooks.tool_call.insert(0, self._on_tool_call)  # first, so the policy sees changed arguments
        hooks.tool_result.append(self._on_tool_result)

    def install_request_hooks(self) -> None:
        """Install only the provider hooks that have handlers, since each copies its payload."""
        has_handlers = self._host.manager.has_handlers
        self._host.agent.hooks.provider = RequestHooks(
            self._on_request_payload if has_handlers("before_provider_request") else None,
            self._on_request_headers if has_handlers("before_provider_headers") else None,
            self._on_response if has_handlers("after_provider_response") else None,
        )

    def handle_event(self, event: events.Event) -> None:
        enqueue_event = self._host.enqueue_event
        match event:
            case events.MessageUpdate() if self._host.manager.has_handlers("message_update"):
                message = event.partial()
                enqueue_event(
                    "message_update",
                    message=message,
                    assistantMessageEvent=_build_update_event(event, message),
                )
            case events.AgentStart():
                self._turn_index = -1
                enqueue_event("agent_start")
            case events.TurnStart():
                self._turn_index += 1
                enqueue_event("turn_start", turnIndex=self._turn_index, timestamp=now_ms())
            case events.TurnEnd(message, results):
                enqueue_event(
                    "turn_end", turnIndex=self._turn_index, message=message, toolResults=results
                )
            case events.AgentEnd(added_messages):
                enqueue_event("agent_end", messages=list(added_messages))
            case events.AgentSettled():
                self._host.reset_abort_signal()
                enqueue_event("agent_settled")
            case events.MessageStart():
                enqueue_event("message_start", message=event.message)
            case events.MessageEnd(ended_message):
                if (ended_message.role, ended_message.timestamp) == self._dispatched_message_key:
                    self._dispatched_message_key = None
                else:
                    enqueue_event("message_end", message=ended_message)
            case events.ToolStart() | events.ToolUpdate() | events.ToolEnd():
                enqueue_event(str(event.__struct_config__.tag), **_build_tool_event_fields(event))

    async def _on_input(self, user_input: UserInput) -> UserInput:
        fields: ExtensionEvent = {
            "text": user_input.text,
            "images": user_input.images or None,
            "source": user_input.source,
        }
        if self._host.agent.is_busy:
            fields["streamingBehavior"] = "steer"

        def handle_result(event: ExtensionEvent, handler_result: Any) -> bool:
            if (action := to_mapping(handler_result).get("action")) == "transform":
                images = to_frozen(
                    handler_result.get("images", fields["images"]) or [], list[Image]
                )
                fields.update(
                    text=to_frozen(handler_result.get("text", fields["text"]), str), images=images
                )
            elif action == "handled":
                fields["text"] = ""
            return not fields["text"]

        await self._host.dispatch_event("input", fields, handle_result)
        return UserInput(fields["text"], fields["images"] or [], user_input.source)

    async def _on_shell(self, shell: ShellCommand) -> ShellCommand:
        return await dispatch_user_bash(self._host, shell)

    async def _on_turn_setup(self, turn_setup: TurnSetup) -> TurnSetup:
        host, session_state = self._host, self._session_state
        await host.flush_events()  # `resources_discover` may add skills to the system prompt
        host.reset_abort_signal()
        active_tools = session_state.active_tools
        tools = [
            registration.value
            for registration in host.manager.iter_registrations("tool")
            if registration.name in active_tools
        ]
        guidelines = "\n".join(line for tool in tools for line in format_prompt_guidelines(tool))
        prompt_blocks = [
            block for message in turn_setup.messages for block in get_content_blocks(message)
        ]
        fields: ExtensionEvent = {
            "prompt": extract_text(prompt_blocks),
            "images": [block for block in prompt_blocks if isinstance(block, Image)] or None,
            "systemPrompt": replace_surrogates(f"{session_state.system_prompt}\n\n{guidelines}")
            if guidelines
            else session_state.system_prompt,
            "systemPromptOptions": build_prompt_options(host.agent),
        }
        added_messages: list[Message] = []

        def handle_result(event: ExtensionEvent, handler_result: Any) -> None:
            if message := to_mapping(handler_result).get("message"):
                added_messages.append(to_custom_message(message))
            if (system_prompt := to_mapping(handler_result).get("systemPrompt")) is not None:
                fields["systemPrompt"] = to_frozen(system_prompt, str)

        if turn_setup.messages:
            await host.dispatch_event("before_agent_start", fields, handle_result)
            added_messages, host.next_turn_messages = host.next_turn_messages + added_messages, []
        return replace(
            turn_setup,
            messages=turn_setup.messages + added_messages,
            system_prompt=fields["systemPrompt"],
        )

    async def _on_context(self, context: ModelContext) -> ModelContext:
        await self._host.flush_events()
        if not self._host.manager.has_handlers("context"):
            return context
        # The context holds custom messages as user messages. Extensions need the originals.
        custom_messages = {
            id(m.content): m for m in self._session_state.messages if isinstance(m, CustomMessage)
        }
        fields = {"messages": [custom_messages.get(id(m.content), m) for m in context.messages]}

        def handle_result(event: ExtensionEvent, handler_result: Any) -> None:
            returned_messages = to_mapping(handler_result).get("messages", event["messages"])
            fields["messages"] = to_frozen(returned_messages, list[Message])

        await self._host.dispatch_event("context", fields, handle_result)
        return replace(context, messages=to_model_messages(fields["messages"]))

    async def _on_message(self, message: Message) -> Message:
        fields = {"message": message}

        def handle_result(event: ExtensionEvent, handler_result: Any) -> None:
            if (returned_message := to_mapping(handler_result).get("message")) is not None:
                replacement = to_frozen(returned_message, Message)
                if replacement.role != message.role:
                    raise ValueError(f"the message must keep its role, {message.role}")
                fields["message"] = replacement

        await self._host.flush_events()
        await self._host.dispatch_event("message_end", fields, handle_result)
        self._dispatched_message_key = (message.role, fields["message"].timestamp)
        return fields["message"]

    async def _on_tool_call(self, tool_use: ToolUse) -> ToolUse:
        call = tool_use.call
        fields: ExtensionEvent = {
            "toolName": call.name,
            "toolCallId": call.id,
            "input": call.arguments,
        }

        def handle_result(event: ExtensionEvent, handler_result: Any) -> None:
            if to_mapping(handler_result).get("block"):
                raise ToolError(
                    replace_surrogates(
                        str(handler_result.get("reason") or "An extension blocked it.")
                    )
                )
            fields["input"] = to_frozen(event["input"], dict[str, Any])

        await self._host.flush_events()
        await self._host.dispatch_event("tool_call", fields, handle_result, strict=True)
        return ToolUse(tool_use.tool, replace(call, arguments=fields["input"]))

    async def _on_tool_result(
        self, completed_call: tuple[ToolUse, ToolResult]
    ) -> tuple[ToolUse, ToolResult]:
        tool_use, result = completed_call
        fields: ExtensionEvent = {"toolName": tool_use.call.name, "toolCallId": tool_use.call.id}
        fields |= {"input": tool_use.call.arguments, "content": result.content}
        fields |= {"details": result.details, "isError": result.is_error}

        def handle_result(event: ExtensionEvent, handler_result: Any) -> None:
            converters: Any = {
                "content": to_content_blocks,
                "details": to_json_data,
                "isError": bool,
            }
            overrides = {
                key: value for key, value in to_mapping(handler_result).items() if value is not None
            }
            fields.update(
                {
                    key: convert(overrides[key])
                    for key, convert in converters.items()
                    if key in overrides
                }
            )

        await self._host.flush_events()
        await self._host.dispatch_event("tool_result", fields, handle_result)
        changes = {"details": fields["details"], "is_error": fields["isError"]}
        return tool_use, replace(result, content=fields["content"], **changes)

    async def _on_request_payload(self, payload: dict[str, Any]) -> dict[str, Any]:
        fields = {"payload": payload}

        def handle_result(event: ExtensionEvent, handler_result: Any) -> None:
            returned_payload = event["payload"] if handler_result is None else handler_result
            fields["payload"] = to_frozen(returned_payload, dict[str, Any])

        await self._host.dispatch_event("before_provider_request", fields, handle_result)
        return fields["payload"]

    async def _on_request_headers(self, headers: dict[str, Any]) -> None:
        def canonicalize_headers() -> dict[str, Any]:
            return {
                _CANONICAL_HEADER_NAMES.get(name, name): value for name, value in headers.items()
            }

        def handle_result(event: ExtensionEvent, handler_result: Any) -> None:
            updated_headers = {name.lower(): value for name, value in event["headers"].items()}
            headers.clear()
            headers.update(
                {name: value for name, value in updated_headers.items() if value is not None}
            )
            fields["headers"] = canonicalize_headers()

        fields = {"headers": canonicalize_headers()}
        await self._host.dispatch_event("before_provider_headers", fields, handle_result)

    async def _on_response(self, status: int, headers: dict[str, str]) -> None:
        await self._host.emit_event("after_provider_response", status=status, headers=headers)


def _build_tool_event_fields(
    event: events.ToolStart | events.ToolUpdate | events.ToolEnd,
) -> ExtensionEvent:
    def to_public_result(result: ToolResult | ToolResultMessage) -> AgentToolResult:
        return AgentToolResult(to_mutable(result.content), to_mutable(result.details))

    fields = {"toolCallId": event.tool_call_id, "toolName": event.tool_name, "args": event.args}
    if isinstance(event, events.ToolUpdate):
        return fields | {"partialResult": to_public_result(event.partial_result)}
    if isinstance(event, events.ToolEnd):
        return fields | {"result": to_public_result(event.result), "isError": event.is_error}
    return fields


def _build_update_event(event: events.MessageUpdate, message: AssistantMessage) -> SimpleNamespace:
    event_type, content_index = f"{event.block}_{event.phase}", event.content_index
    update = SimpleNamespace(type=event_type, content_index=content_index, partial=message)
    match event.phase, message.content[content_index]:
        case "delta", _:
            update.delta = event.delta
        case "end", Text(text=text) | Thinking(thinking=text):
            update.content = text
        case "end", call:
            update.tool_call = to_mutable(call)
    return update
