"""The `travis` object that is passed to an extension's factory."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from travis.actors.extensions import providers
from travis.actors.extensions.registry import Extension, RegistrationKind
from travis.actors.extensions.thread_bridge import (
    ExtensionError,
    mark_loop_blocked,
)
from travis.actors.extensions.types import ToolDefinition
from travis.actors.tools.base import ALL_EFFECTS
from travis.errors import TravisError
lazy from travis.actors.extensions.actions import ActionContext

EVENT_NAMES = (
    *("project_trust", "resources_discover", "session_start", "session_info_changed"),
    *("session_before_switch", "session_before_fork", "session_before_compact", "session_compact"),
    *("session_shutdown", "session_before_tree", "session_tree", "context"),
    *("before_provider_request", "before_provider_headers", "after_provider_response"),
    *("before_agent_start", "agent_start", "agent_end", "agent_settled", "turn_start", "turn_end"),
    *("message_start", "message_update", "message_end"),
    *("tool_execution_start", "tool_execution_update", "tool_execution_end"),
    *("model_select", "thinking_level_select", "tool_call", "tool_result", "user_bash", "input"),
)
Options = Mapping[str, Any]


def _validate_handler_options(options: Options, description: str) -> Options:
    if not (isinstance(options, Mapping) and callable(options.get("handler"))):
        raise TypeError(f'{description} needs options with a function as "handler"')
    return dict(options)


def _validate_name(name: object, pattern: str, description: str) -> str:
    if not (isinstance(name, str) and re.fullmatch(pattern, name)):
        raise ValueError(f"{name!r} cannot be the name of {description}")
    return name


class _EventBus:
    def __init__(self, extension: Extension) -> None:
        self._extension = extension

    def on(self, name: str, handler: Callable[..., Any]) -> Callable[[], None]:
        return self._extension.add_registration("topic", name, handler)

    def emit(self, name: str, value: object = None) -> None:
        self._extension.require_active()
        manager = self._extension.manager
        for registration in manager.iter_registrations("topic", name):
            try:
                with mark_loop_blocked():
                    manager.call_blocking(registration.value, value)
            except ExtensionError as failure:
                manager.report_error(registration.owner.format_error(name, failure))


class ExtensionApi:
    def __init__(self, extension: Extension) -> None:
        self._extension = extension
        self.extension_path = str(extension.path)
        self.events = _EventBus(extension)

    def __getattr__(self, name: str) -> Any:
        """Return the member `name` of `ctx`. Calling it raises until a session is bound."""
        if name.startswith("_") or not hasattr(ActionContext, name):
            raise AttributeError(f"`travis` has no member {name!r}")
        return getattr(ActionContext(self._extension), name)

    def on(self, event: str, handler: Callable[..., Any]) -> Callable[[], None]:
        if not callable(handler):
            raise TypeError(f"the handler of {event} must be a function")
        if event not in EVENT_NAMES:
            path = self.extension_path
            self._extension.manager.report_error(
                f"The extension {path} subscribes to {event!r}: no such event."
            )
        return self._extension.add_registration("event", event, handler)

    def register_command(self, name: str, options: Options) -> None:
        name = _validate_name(name, r"/?[^\s/]\S*", "a command").removeprefix("/")
        self._extension.add_registration(
            "command", name, _validate_handler_options(options, "a command")
        )

    def unregister_command(self, name: str) -> None:
        self._unregister("command", name.removeprefix("/"))

    def register_flag(self, name: str, options: Options) -> None:
        name = _validate_name(name, r"(--)?[A-Za-z0-9][\w-]*", "a flag").removeprefix("--")
        if options.get("type", "boolean") not in ("boolean", "string"):
            raise ValueError('a flag\'s "type" is "boolean" or "string"')
        self._extension.add_registration("flag", name, dict(options))

    def get_flag(self, name: str) -> object:
        self._extension.require_active()
        manager, name = self._extension.manager, name.removeprefix("--")
        default = next(
            (
                registration.value.get("default")
                for registration in manager.iter_registrations("flag", name)
            ),
            None,
        )
        return manager.flag_values.get(name, default)

    def register_shortcut(self, key: str, options: Options) -> None:
        self._extension.add_registration(
            "shortcut", key.lower(), _validate_handler_options(options, "a shortcut")
        )

    def register_tool(self, definition: ToolDefinition) -> None:
        if not isinstance(definition, ToolDefinition) or not callable(definition.execute):
            raise TypeError("a tool is a ToolDefinition with a function as `execute`")
        name = _validate_name(definition.name, r"[A-Za-z0-9_-]{1,64}", "a tool")
        if not set(definition.effects or ()) <= set(ALL_EFFECTS):
            raise ValueError(f"a tool's effects are a list of: {', '.join(ALL_EFFECTS)}")
        msgspec.json.encode({"description": definition.description + "", **definition.parameters})
        self._extension.add_registration("tool", name, definition)

    def unregister_tool(self, name: str) -> None:
        self._unregister("tool", name)

    def register_provider(self, name: str, config: Options) -> None:
        extension = self._extension
        extension.require_active()
        try:
            providers.register_provider(extension, name, config, extension.manager.loop_pool)
        except TravisError as error:
            extension.manager.report_error(
                f"The extension {extension.path} has an invalid provider. {error}"
            )
        else:
            extension.add_registration("provider", name, config)

    def unregister_provider(self, name: str) -> None:
        self._unregister("provider", name)

    def register_message_renderer(self, custom_type: str, renderer: Callable[..., Any]) -> None:
        self._extension.add_registration("renderer", custom_type, renderer)

    def _unregister(self, kind: RegistrationKind, name: str) -> None:
        self._extension.require_active()
        self._extension.remove_registrations(
            lambda registration: (registration.kind, registration.name) == (kind, name)
        )
