"""The actor that runs one agent's extensions, from `session_start` to `session_shutdown`."""

from functools import partial
from pathlib import Path
from typing import Any

import trio

from travis.actors.agent import Agent
from travis.actors.extensions.handler_runner import ExtensionEvent, HandlerRunner
from travis.actors.extensions.loading import ExtensionManager
from travis.actors.extensions.registration import Registrar
from travis.actors.extensions.session_events import SessionEventDispatcher
from travis.actors.extensions.thread_bridge import (
    ExtensionError,
)
from travis.actors.extensions.turn_events import TurnEventDispatcher
from travis.actors.extensions.types import to_mapping
from travis.actors.types.events import Notice
from travis.paths import expand_user_path
from travis.supervisor.tree import ChildContext


class ExtensionHost:
    def __init__(self, agent: Agent, manager: ExtensionManager, reason: str) -> None:
        self._agent, self._manager = agent, manager
        self._runner = runner = HandlerRunner(agent, manager)
        self._registrar = Registrar(runner)
        self._turn_events = TurnEventDispatcher(runner)
        self._session_events = SessionEventDispatcher(runner, self._restart)
        runner.on_registrations_changed = self._sync_registrations
        agent.hooks.abort.append(runner.abort)
        self._registrar.sync_tools()
        start_handler = self._start if reason == "startup" else self._reload_extensions
        runner.enqueue_task(partial(start_handler, {"reason": reason}))
        if agent.config.screen.has_ui:
            manager.mode = "tui"
        while manager.pending_errors:
            agent.emit(Notice(manager.pending_errors.pop(0)))

    async def serve(self, child_context: ChildContext, serving_event: trio.Event) -> None:
        unsubscribe_callbacks = [
            self._agent.subscribe(dispatcher.handle_event)
            for dispatcher in (self._turn_events, self._session_events)
        ]
        try:
            async with trio.open_nursery() as nursery:
                self._runner.bind(nursery)
                self._sync_registrations()
                self._runner.start_background_task(self._runner.drain_queue)
                serving_event.set()
                child_context.mark_ready()
                try:
                    await trio.sleep_forever()
                finally:
                    await self._shut_down(child_context)
        finally:
            for unsubscribe in unsubscribe_callbacks:
                unsubscribe()
            self._runner.unbind()
            self._manager.host = None
            self._manager.unload()

    async def _shut_down(self, child_context: ChildContext) -> None:
        try:
            with child_context.get_cleanup_scope():
                await self._session_events.shut_down({"reason": "quit"})
        finally:
            self._runner.unbind()

    def _sync_registrations(self) -> None:
        self._registrar.sync_registrations()
        self._turn_events.install_request_hooks()

    async def _start(self, details: ExtensionEvent) -> None:
        await self._runner.emit_event("session_start", **details)
        reason = "reload" if details["reason"] == "reload" else "startup"
        discovered_paths: dict[str, list[Path]] = {"skills": [], "prompts": [], "themes": []}

        def handle_result(event: ExtensionEvent, result: Any) -> None:
            for kind, paths in discovered_paths.items():
                returned_paths = to_mapping(result).get(f"{kind[:-1]}Paths") or []
                path_list = (
                    [returned_paths] if isinstance(returned_paths, str | Path) else returned_paths
                )
                paths += [self._agent.config.cwd / expand_user_path(path) for path in path_list]

        await self._runner.dispatch_event(
            "resources_discover",
            {"cwd": str(self._agent.config.cwd), "reason": reason},
            handle_result,
        )
        if discovered_paths != self._agent.discovered_resources:
            self._agent.discovered_resources = discovered_paths
            self._agent.load_resources()

    async def _restart(self, details: ExtensionEvent) -> None:
        """Reload through the queue, so that subagents' tool calls wait for the new handlers."""
        self._runner.enqueue_task(partial(self._reload_extensions, details))
        await self._runner.drain_queue()

    async def _reload_extensions(self, details: ExtensionEvent) -> None:
        self._registrar.clear_screen()
        self._runner.is_bound, self._runner.has_restarted = False, True
        try:
            self._manager.unload()
            self._runner.reported_notices.clear()
            await self._runner.call(self._manager.load_new_files)
        except ExtensionError as failure:
            self._runner.emit_notice(f"Extensions were not all loaded. {failure}")
        finally:
            self._runner.is_bound = True
            self._sync_registrations()
        await self._start(details)
