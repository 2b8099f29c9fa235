"""`ctx`: a handler's interface to the session. All of its methods are blocking."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any, Concatenate

import msgspec

from travis.actors import navigation
from travis.actors.agent import Agent
from travis.actors.core import session_requests
from travis.actors.extensions.registry import Extension, Host
from travis.actors.extensions.thread_bridge import is_in_command
from travis.actors.extensions.types import AbortSignal, to_frozen, to_json_data, to_mapping
from travis.actors.extensions.ui import ExtensionUi
from travis.actors.extensions.views import (
    ModelRegistry,
    SessionView,
    resolve_session_route,
)
from travis.actors.providers.types import Model
from travis.actors.sessions.entries import get_session_name
from travis.errors import TravisError
from travis.supervisor import process
lazy from travis.actors.commands.registry import CommandRegistry

Options = Mapping[str, Any] | None
_MAX_OUTPUT_BYTES = 64 * 2**20


def dispatch_to_trio[C: ExtensionContext, **P, T](
    method: Callable[Concatenate[C, P], T],
) -> Callable[Concatenate[C, P], T]:
    @wraps(method)
    def run(self: C, /, *args: P.args, **options: P.kwargs) -> T:
        return self._host.run_on_trio(partial(method, self, *args, **options))

    return run


def build_prompt_options(agent: Agent) -> SimpleNamespace:
    tools, skills = list(agent.session_state.active_tools), list(agent.resources.skills.values())
    return SimpleNamespace(cwd=str(agent.config.cwd), selected_tools=tools, skills=skills)


class ExtensionContext:
    def __init__(
        self,
        extension: Extension,
        signal: AbortSignal | None = None,
        system_prompt: str | None = None,
    ) -> None:
        self._extension, self._signal, self._system_prompt = extension, signal, system_prompt

    @property
    def _host(self) -> Host:
        return self._extension.host

    @property
    def _agent(self) -> Agent:
        return self._host.agent

    @property
    def cwd(self) -> str:
        return str(self._agent.config.cwd)

    @property
    def mode(self) -> str:
        self._extension.require_active()
        return self._extension.manager.mode

    @property
    def has_ui(self) -> bool:
        return self._agent.config.screen.has_ui

    @property
    def ui(self) -> ExtensionUi:
        return ExtensionUi(self._extension, self._agent.config.screen)

    @property
    def model(self) -> Model:
        return self._agent.session_state.route.model

    @property
    def model_registry(self) -> ModelRegistry:
        return ModelRegistry(self._agent)

    @property
    def session_manager(self) -> SessionView:
        return SessionView(lambda selector: self._host.run_on_trio(lambda: selector(self._agent)))

    @property
    def signal(self) -> AbortSignal:
        return self._signal or self._host.signal

    def is_idle(self) -> bool:
        return not self._agent.is_turn_running

    def is_project_trusted(self) -> bool:
        return self._agent.config.project.trusted

    def has_pending_messages(self) -> bool:
        return bool(self._agent.session_state.steering or self._agent.session_state.follow_ups)

    def abort(self) -> None:
        self._host.await_on_trio(self._agent.abort)

    @dispatch_to_trio
    def shutdown(self) -> None:
        self._agent.exit_requested.set()

    def wait_for_idle(self) -> bool:
        if is_in_command():
            self._host.await_on_trio(self._agent.wait_until_not_busy)
        return not self._agent.is_busy

    def get_context_usage(self) -> dict[str, Any]:
        agent = self._agent
        context_window = self._host.await_on_trio(
            lambda: agent.compactor.resolve_budget(agent.session_state.route)
        ).window
        tokens = self._host.run_on_trio(agent.compactor.estimate_context_tokens)
        return {
            "tokens": tokens,
            "contextWindow": context_window,
            "percent": 100 * tokens / context_window,
        }

    def get_system_prompt(self) -> str:
        default_prompt = self._agent.session_state.system_prompt
        return default_prompt if self._system_prompt is None else self._system_prompt

    @dispatch_to_trio
    def get_system_prompt_options(self) -> SimpleNamespace:
        return build_prompt_options(self._agent)

    def append_entry(self, custom_type: str, data: object = None) -> str:
        # Generated here, because a UI callback cannot wait for the session's response.
        entry_id = self._agent.session_state.log.generate_entry_id()
        fields = {"id": entry_id, "customType": to_frozen(custom_type, str)}
        if data is not None:
            fields["data"] = to_json_data(data)
        self._host.send_request(session_requests.AppendEntry("custom", fields))
        return entry_id

    def set_session_name(self, name: str | None) -> None:
        self._host.send_request(navigation.build_rename_request(name or ""))

    @dispatch_to_trio
    def get_session_name(self) -> str | None:
        return get_session_name(self._agent.session_state.log.get_active_branch())

    def set_label(self, entry_id: str, label: str | None) -> None:
        log = self._agent.session_state.log
        request = self._host.run_on_trio(
            lambda: navigation.build_label_request(log, entry_id, label or "")
        )
        self._host.send_request(request)

    @dispatch_to_trio
    def get_active_tools(self) -> list[str]:
        return list(self._agent.session_state.active_tools)

    @dispatch_to_trio
    def get_all_tools(self) -> list[dict[str, Any]]:
        tools = self._agent.tools.registered.values()
        return [msgspec.to_builtins(t.spec) | {"effects": list(t.effects)} for t in tools]

    @dispatch_to_trio
    def set_active_tools(self, names: Sequence[str]) -> None:
        self._agent.tools.set_active(to_frozen(names, list[str]))

    @dispatch_to_trio
    def get_commands(self) -> list[dict[str, str]]:
        rows = self._agent.get_component(CommandRegistry).get_all().items()
        return [{"name": name, "description": row.summary} for name, row in rows]

    def get_thinking_level(self) -> str:
        return self._agent.session_state.route.thinking

    def set_thinking_level(self, level: str) -> None:
        self._host.send_request(session_requests.SetThinking(level))

    def set_model(self, model: Model | str) -> bool:
        """Select `model` for later turns. Return False if it cannot be used."""
        try:
            route = resolve_session_route(self._agent, model)
        except TravisError:
            return False
        self._host.send_request(session_requests.SetModel(route))
        return True

    def exec(self, command: str, args: Sequence[object] = (), options: Options = None) -> Any:
        config, processes, options = (
            self._agent.config,
            self._agent.workspace.processes,
            to_mapping(options),
        )
        cwd = config.cwd / os.path.expanduser(options.get("cwd") or "")
        stdout_tail, stderr_tail = (
            process.TailBuffer(_MAX_OUTPUT_BYTES),
            process.TailBuffer(_MAX_OUTPUT_BYTES),
        )
        argv = processes.wrap_command([command, *map(str, args)], cwd)
        env = processes.env if processes.sandbox else config.env
        timeout_seconds = options["timeout"] / 1000 if options.get("timeout") else None
        run = partial(
            process.run_process,
            argv,
            cwd=cwd,
            env=env,
            stdout=stdout_tail,
            stderr=stderr_tail,
            timeout=timeout_seconds,
        )
        try:
            exit_status = self._host.await_on_trio(run)
        except TravisError as error:
            raise FileNotFoundError(str(error)) from None
        outputs = {"stdout": stdout_tail.get_text(), "stderr": stderr_tail.get_text()}
        return outputs | {"code": exit_status.exit_code, "killed": exit_status.timed_out}
