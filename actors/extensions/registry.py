"""Loaded extensions, what they have registered, and the interface of their host."""

import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, Protocol

import msgspec

from travis.actors.agent import Agent
from travis.actors.extensions import providers
from travis.actors.extensions.thread_bridge import (
    MODULE_PREFIX,
    EventLoopPool,
    ExtensionCall,
    describe_exception,
    truncate_arguments,
)
from travis.actors.extensions.types import AbortSignal
from travis.actors.types.messages import Message
from travis.mailbox.actor_mailbox import Request

RegistrationKind = Literal[
    "command", "flag", "shortcut", "tool", "provider", "renderer", "event", "topic"
]


class Host(Protocol):
    """What `travis`, `ctx` and `ctx.ui` need from the running `HandlerRunner`."""

    agent: Agent
    is_bound: bool  # False before the agent starts, during a reload and after shutdown
    signal: AbortSignal
    next_turn_messages: list[Message]
    ui_cleanups: dict[object, Callable[[], object]]
    on_registrations_changed: Callable[[], object]

    # Callable from any thread.

    def run_on_trio[T](self, function: Callable[[], T]) -> T: ...

    def await_on_trio[T](self, operation: Callable[[], Awaitable[T]]) -> T: ...

    def send_request(self, request: Request[Any]) -> None: ...

    def emit_notice(self, text: str, once: bool = False) -> None: ...

    # Callable only on the trio thread.

    def start_background_task(self, operation: Callable[[], Awaitable[object]]) -> None: ...

    def bypass_event_ordering(self) -> AbstractContextManager[None]: ...

    async def try_call(
        self, owner: Extension, location: str, function: Callable[..., Any], *args: object
    ) -> Any: ...


class Registration(msgspec.Struct, frozen=True, eq=False):
    owner: Extension
    kind: RegistrationKind
    name: str
    value: Any


class Extension:
    """One loaded extension file. It is stale after a reload or a session switch."""

    def __init__(self, manager: ExtensionRegistry, path: Path) -> None:
        self.manager, self.path = manager, path
        self.module_name = f"{MODULE_PREFIX}{os.urandom(8).hex()}"
        self.registrations: list[Registration] = []
        self.is_stale = False

    def require_active(self) -> None:
        if self.is_stale:
            hint = "Use the objects passed to the current factory and handlers."
            raise RuntimeError(f"This object is stale after a reload or a new session. {hint}")

    @property
    def host(self) -> Host:
        self.require_active()
        if not (self.manager.host and self.manager.host.is_bound):
            raise RuntimeError("No session is bound yet. Call this from a handler.")
        return self.manager.host

    def format_error(self, location: str, error: BaseException) -> str:
        return f"The extension {self.path} failed in {location}. {describe_exception(error)}"

    def add_registration(self, kind: RegistrationKind, name: str, value: Any) -> Callable[[], None]:
        self.require_active()
        if kind not in ("event", "topic"):
            self.registrations = [r for r in self.registrations if (r.kind, r.name) != (kind, name)]
        self.registrations.append(new_registration := Registration(self, kind, name, value))
        self._notify_host()
        return lambda: self.remove_registrations(
            lambda registration: registration is new_registration
        )

    def remove_registrations(self, predicate: Callable[[Registration], bool]) -> None:
        for registration in self.registrations:
            if registration.kind == "provider" and predicate(registration):
                providers.unregister_provider(self, registration.name)
        self.registrations = [
            registration for registration in self.registrations if not predicate(registration)
        ]
        self._notify_host()

    def deactivate(self) -> None:
        self.is_stale = True
        self.remove_registrations(lambda registration: True)

    def _notify_host(self) -> None:
        if (host := self.manager.host) and host.is_bound and not self.is_stale:
            host.run_on_trio(host.on_registrations_changed)


class ExtensionRegistry:
    """The extensions of one agent. They load before it exists, and are bound to it later."""

    def __init__(self, mode: object) -> None:
        self.loaded_extensions: list[Extension] = []
        self.flag_values: dict[str, object] = {}
        self.loop_pool = EventLoopPool()
        self.host: Host | None = None
        self.mode = str(mode) if mode in ("json", "rpc") else "print"
        self.pending_errors: list[str] = []  # reported once there is a host

    @property
    def paths(self) -> list[Path]:
        return [extension.path for extension in self.loaded_extensions]

    def report_error(self, error_message: str) -> None:
        if self.host:
            self.host.emit_notice(error_message)
        else:
            self.pending_errors.append(error_message)

    def iter_registrations(self, kind: str, name: str | None = None) -> Iterator[Registration]:
        for extension in list(self.loaded_extensions):
            for registration in list(extension.registrations):
                if registration.kind == kind and name in (None, registration.name):
                    yield registration

    def has_handlers(self, event: str) -> bool:
        return any(self.iter_registrations("event", event))

    def call_blocking(self, function: Callable[..., Any], *args: object) -> Any:
        """Call an extension's `function` from outside trio, and return its result."""
        return self.loop_pool.run_blocking(
            ExtensionCall(), function, *truncate_arguments(function, *args)
        )
