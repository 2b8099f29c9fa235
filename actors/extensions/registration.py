"""Applies extensions' registrations to the agent's tools, commands and screen."""

from collections.abc import Callable

from travis.actors.agent import Agent
from travis.actors.commands.command import Command, CommandResult
from travis.actors.core import session_requests
from travis.actors.extensions.actions import ActionContext
from travis.actors.extensions.handler_runner import HandlerRunner
from travis.actors.extensions.registry import Registration
from travis.actors.extensions.thread_bridge import ExtensionCall, ExtensionError, truncate_arguments
from travis.actors.extensions.tools import build_extension_tool
from travis.actors.extensions.types import to_mutable
from travis.actors.extensions.ui import (
    PlainTheme,
    call_ui_callback,
    normalize_completions,
    to_screen_content,
)
from travis.actors.tools.base import Tool
from travis.actors.types.messages import CustomMessage
from travis.actors.types.ui_interface import Content
from travis.error_codes import ErrorCode
from travis.errors import TravisError
lazy from travis.actors.commands.registry import CommandRegistry

UndoCallback = Callable[[], object]


class Registrar:
    def __init__(self, host: HandlerRunner) -> None:
        self._host, self._agent = host, host.agent
        self._undo_callbacks: dict[Registration, UndoCallback] = {}
        self._tools: dict[Registration, Tool] = {}
        self._shadowed_tools: dict[str, Tool | None] = {}  # the replaced tools, by name

    def sync_registrations(self) -> None:
        register_by_kind: dict[str, Callable[[Registration], UndoCallback]] = {
            "command": self._register_command,
            "shortcut": self._register_shortcut,
            "renderer": self._register_renderer,
            "provider": self._register_provider,
        }
        active_registrations = [
            registration
            for kind in register_by_kind
            for registration in self._host.manager.iter_registrations(kind)
        ]
        for stale_registration in [
            registration
            for registration in self._undo_callbacks
            if registration not in active_registrations
        ]:
            self._undo_callbacks.pop(stale_registration)()
        for registration in active_registrations:
            if registration not in self._undo_callbacks:
                self._undo_callbacks[registration] = register_by_kind[registration.kind](
                    registration
                )
        self.sync_tools()

    def clear_screen(self) -> None:
        while self._host.ui_cleanups:
            self._host.ui_cleanups.popitem()[1]()

    def sync_tools(self) -> None:
        """Register extension tools. Each replaces any earlier or built-in tool of its name."""
        registered_tools, is_tool_allowed = (
            self._agent.tools.registered,
            self._agent.config.is_tool_allowed,
        )
        self._tools = {
            registration: self._tools.get(registration)
            or build_extension_tool(self._host, registration)
            for registration in self._host.manager.iter_registrations("tool")
            if is_tool_allowed(registration.name)
        }
        extension_tools = {registration.name: tool for registration, tool in self._tools.items()}
        for name in self._shadowed_tools.keys() - extension_tools.keys():
            if shadowed_tool := self._shadowed_tools.pop(name):
                registered_tools[name] = shadowed_tool
            else:
                del registered_tools[name]
        for name, tool in extension_tools.items():
            self._shadowed_tools.setdefault(name, registered_tools.get(name))
            registered_tools[name] = tool

    def _register_command(self, registration: Registration) -> UndoCallback:
        host, options = self._host, registration.value
        completion_callback = options.get("getArgumentCompletions") or options.get(
            "get_argument_completions"
        )

        async def run(agent: Agent, arguments: str) -> CommandResult:
            return await self._run_command_handler(registration, f"/{registration.name}", arguments)

        def complete(agent: Agent, prefix: str) -> list[str]:
            try:
                return (
                    normalize_completions(host.manager.call_blocking(completion_callback, prefix))
                    if completion_callback
                    else []
                )
            except (ExtensionError, TypeError) as error:
                host.emit_notice(
                    registration.owner.format_error(f"/{registration.name}", error), once=True
                )
                return []

        summary = str(options.get("description") or f"From {registration.owner.path.name}")
        return self._agent.get_component(CommandRegistry).add(
            Command(registration.name, "", summary, run, complete, (), True)
        )

    async def _run_command_handler(
        self, registration: Registration, location: str, *arguments: str
    ) -> CommandResult:
        agent, handler = self._agent, registration.value["handler"]
        call, handler_args = (
            ExtensionCall(is_command=True),
            truncate_arguments(handler, *arguments, ActionContext(registration.owner)),
        )
        self._host.reset_abort_signal()
        with agent.hold_activity():
            try:
                await self._host.call(handler, *handler_args, call=call)
            except ExtensionError as failure:
                raise TravisError(
                    ErrorCode.EXTENSION_FAILED, registration.owner.format_error(location, failure)
                ) from None
            await self._host.flush_events()
        display_text = "" if agent.config.screen.has_ui else "\n".join(call.displayed_texts)
        return CommandResult(display_text, reply=call.reply)

    def _register_shortcut(self, registration: Registration) -> UndoCallback:
        async def on_key_press() -> None:
            try:
                await self._run_command_handler(registration, registration.name)
            except TravisError as error:
                self._host.emit_notice(str(error))

        description = str(registration.value.get("description") or "")
        return self._agent.config.screen.register_shortcut(
            registration.name, on_key_press, description
        )

    def _register_renderer(self, registration: Registration) -> UndoCallback:
        def render(message: CustomMessage) -> Content:
            rendered_content = call_ui_callback(
                registration.owner,
                registration.value,
                to_mutable(message),
                {"expanded": True},
                PlainTheme(),
            )
            return to_screen_content(registration.owner, rendered_content)

        return self._agent.config.screen.register_message_renderer(registration.name, render)

    def _register_provider(self, registration: Registration) -> UndoCallback:
        model_selection = self._agent.session_state.model_selection

        def refresh_key() -> None:
            if model_selection.route.model.provider.lower() == registration.name.lower():
                self._agent.post(session_requests.RefreshCredentials())

        if self._host.has_restarted:  # at startup, model selection already saw the provider
            refresh_key()
        return refresh_key
