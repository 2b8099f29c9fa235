"""`AgentHarness`: the agent as a library, for trio and asyncio programs."""

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import msgspec
import trio
from msgspec.structs import replace

from travis.actors import navigation as sessions_navigation
from travis.actors.agent import Agent
from travis.actors.compaction.compactor import CompactionResult
from travis.actors.extensions.views import navigate_with_options, run_navigation
from travis.actors.navigation import resume_session
from travis.actors.prompts.skills import Skill
from travis.actors.prompts.templates import PromptTemplate
from travis.actors.sessions.index import read_session_cwd
from travis.actors.types import events
from travis.actors.types.messages import AssistantMessage
from travis.paths import (
    expand_user_path,
    resolve_existing_paths,
)
from travis.ui.sdk.blocking_app import CodingApp
from travis.ui.sdk.harness_config import AgentHarnessConfig
from travis.ui.sdk.loop_thread import (
    CallbackScheduler,
    await_future,
    get_loop_scheduler,
)
from travis.ui.sdk.runtime import AgentRuntime, run_prompt, stop_agent_work
from travis.ui.sdk.serialization import Frame, serialize_event
lazy from travis.ui.terminal.themes import Theme, load_themes

_logger = logging.getLogger("travis")


class ResourceLoader:
    """Lists the agent's resources. The results change after `reload_resources`."""

    def __init__(self, runtime: AgentRuntime) -> None:
        self._query_agent = runtime.query_agent

    def get_skills(self) -> list[Skill]:
        return self._query_agent(lambda agent: list(agent.resources.skills.values()))

    def get_prompts(self) -> list[PromptTemplate]:
        return self._query_agent(lambda agent: list(agent.resources.templates.values()))

    def get_themes(self) -> list[Theme]:
        def list_agent_themes(agent: Agent) -> list[Theme]:
            return list(load_themes(agent.config.project, agent.resources.theme_paths).values())

        return self._query_agent(list_agent_themes)

    def get_extensions(self) -> list[Path]:
        return self._query_agent(
            lambda agent: list(agent.extensions.paths) if agent.extensions else []
        )


class AgentHarness:
    def __init__(self, config: AgentHarnessConfig) -> None:
        self._config = config
        self._listeners: dict[object, Callable[[Frame], object]] = {}
        self._schedule_callback: CallbackScheduler = lambda callback: callback()
        self._runtime = AgentRuntime(config, self._forward_event)
        self.session, self.resource_loader = self._runtime.session, ResourceLoader(self._runtime)

    @classmethod
    def create(cls, config: AgentHarnessConfig) -> Self:
        return cls(config)

    async def __aenter__(self) -> Self:
        self._schedule_callback = get_loop_scheduler()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        with ExitStack() as stack:
            if trio.lowlevel.in_trio_task():
                stack.enter_context(trio.CancelScope(shield=True))
            await self.close()

    @property
    def session_path(self) -> Path | None:
        return self._runtime.thread.resource.session_state.log.path

    @property
    def closed(self) -> bool:
        return self._runtime.closed

    @cached_property
    def app(self) -> CodingApp:
        return CodingApp.from_runtime(self._runtime)

    def subscribe(self, listener: Callable[[Frame], object]) -> Callable[[], object]:
        """Call `listener` on the caller's event loop with a copy of each event.

        Return a function that unsubscribes it.
        """
        self._listeners[key := object()] = listener
        return lambda: self._listeners.pop(key, None)

    async def prompt(
        self, text: str, *, image_paths: Sequence[str | Path] = ()
    ) -> AssistantMessage:
        return await self._run_abortable(partial(run_prompt, text=text, image_paths=image_paths))

    async def continue_agent(self) -> AssistantMessage:
        return await self._run_abortable(Agent.resume_turn)

    async def until_idle(self) -> AssistantMessage | None:
        """Wait for supervised handoffs, and for the turns that their reports start."""
        return await self._runtime.thread.call(Agent.wait_until_idle)

    async def compact(self, *, focus: str | None = None, deep: bool = False) -> CompactionResult:
        return await self._run_abortable(lambda agent: agent.compact(focus, deep))

    async def abort(self) -> bool:
        return await self._run_abortable(Agent.abort)

    async def rename_session(self, name: str | None) -> None:
        await self._run_abortable(
            lambda agent: sessions_navigation.rename_session(agent, name or "")
        )

    async def switch_session(
        self, path: str | Path, *, cwd_override: str | Path | None = None
    ) -> Frame:
        """Open the session at `path`, in its recorded workspace or in `cwd_override`."""
        agent = self._runtime.thread.resource
        path = resolve_existing_paths([path], agent.config.cwd)[0]
        cwd = expand_user_path(cwd_override or read_session_cwd(path)).resolve()
        if cwd == agent.config.cwd:
            return await self._run_navigation(lambda agent: resume_session(agent, path))
        # The empty operation raises if a turn is running.
        await self._run_abortable(lambda agent: agent.run_operation(trio.lowlevel.checkpoint))
        previous_thread, config = (
            self._runtime.thread,
            replace(self._config, cwd=cwd, session_path=path),
        )
        self._runtime.thread = self._runtime.start_thread(config)
        await await_future(previous_thread.stop())
        return await self._run_navigation(lambda agent: resume_session(agent, path))

    async def fork_session(self, entry_id: str, *, position: str = "before") -> Frame:
        return await self._run_navigation(
            lambda agent: sessions_navigation.fork_session(agent, entry_id, position)
        )

    async def clone_session(self) -> Frame:
        return await self._run_navigation(sessions_navigation.clone_session)

    async def navigate_session_tree(
        self, target_id: str, options: Mapping[str, Any] | None = None
    ) -> Frame:
        return await self._run_navigation(
            lambda agent: navigate_with_options(agent, target_id, options or {})
        )

    async def reload_resources(self) -> None:
        await self._run_abortable(Agent.reload)

    def session_tree(self) -> list[Frame]:
        return self._runtime.get_session_tree()

    def list_skills(self) -> list[Skill]:
        return self.resource_loader.get_skills()

    def list_prompt_templates(self) -> list[PromptTemplate]:
        return self.resource_loader.get_prompts()

    def list_themes(self) -> list[Theme]:
        return self.resource_loader.get_themes()

    async def close(self) -> None:
        """Abort running work and stop the agent. After a `TimeoutError`, it is still open."""
        if not self.closed:
            await self._run_abortable(stop_agent_work)
            self._runtime.closed = True
            await await_future(self._runtime.thread.stop())

    async def _run_abortable[T](self, operation: Callable[[Agent], Awaitable[T]]) -> T:
        """Run `operation` on the agent's thread. Cancellation aborts a turn that it started."""

        async def run_with_abort(agent: Agent) -> T:
            owns_turn = not agent.is_busy
            try:
                return await operation(agent)
            except trio.Cancelled:
                with trio.CancelScope(shield=True):
                    if owns_turn:
                        await agent.abort()
                raise

        self._schedule_callback = get_loop_scheduler()
        return await self._runtime.thread.call(run_with_abort)

    async def _run_navigation(self, navigation: Callable[[Agent], Awaitable[str | None]]) -> Frame:
        return await self._run_abortable(lambda agent: run_navigation(agent, navigation))

    def _forward_event(self, event: events.Event) -> None:
        if self._listeners:
            event_json = msgspec.json.encode(serialize_event(event))
            self._schedule_callback(lambda: self._notify_listeners(event_json))

    def _notify_listeners(self, event_json: bytes) -> None:
        for listener in list(self._listeners.values()):
            try:
                listener(msgspec.json.decode(event_json))
            except Exception:
                _logger.exception("A listener failed.")
