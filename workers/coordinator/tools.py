"""Add the `handoff` and `workers` tools, and the coordinator inbox, to an agent.

Every agent loads this module at start-up, so the implementation is imported on first use.
"""

import os

import msgspec
import trio

from travis.actors.agent import Agent, AgentConfig
from travis.actors.tools.base import ALL_EFFECTS, Workspace, define_tool, text_result
from travis.actors.types.events import Event, SessionSwitched
from travis.actors.types.tool_result import ToolResult
from travis.supervisor.tree import ChildContext, ChildSpec
from travis.workers.coordinator.schemas import (
    HANDOFF_ENTRY_TYPE,
    HandoffArguments,
    WorkersArguments,
)
from travis.workers.env_variables import build_helper_variables, is_inside_worker
lazy from travis.workers.coordinator.handlers import handle_handoff_tool, handle_workers_tool
lazy from travis.workers.coordinator.inbox import CoordinatorInbox


def add_handoff_tools(config: AgentConfig) -> AgentConfig:
    """Return `config` with the two tools and the inbox. Inside a worker, return it unchanged."""
    if is_inside_worker():
        return config
    lazy_inbox = _LazyInbox()

    async def run_handoff_tool(args: HandoffArguments, workspace: Workspace) -> ToolResult:
        return text_result(
            await handle_handoff_tool(lazy_inbox.agent, lazy_inbox.get_inbox(), args)
        )

    async def run_workers_tool(args: WorkersArguments, workspace: Workspace) -> ToolResult:
        return text_result(
            await handle_workers_tool(lazy_inbox.agent, lazy_inbox.get_inbox(), args)
        )

    tools = [
        define_tool("handoff", HandoffArguments, run_handoff_tool, ALL_EFFECTS, is_sequential=True),
        define_tool("workers", WorkersArguments, run_workers_tool, ALL_EFFECTS, is_sequential=True),
    ]
    return msgspec.structs.replace(
        config,
        tools=[*config.tools, *tools],
        attachments=[*config.attachments, lazy_inbox.attach],
        env={**config.env, **build_helper_variables(), **_build_model_variables(config)},
    )


def _build_model_variables(config: AgentConfig) -> dict[str, str]:
    choice, route = config.choice, config.route
    dotenv = choice.dotenv if choice.dotenv and not os.path.islink(choice.dotenv) else None
    values = {
        "MODEL": route.model.label,
        "THINKING": route.thinking,
        "DOTENV": dotenv,
        "BASE_URL": choice.base_url,
    }
    return {
        f"TRAVIS234_ORCHESTRATION_ACTIVE_{name}": value for name, value in values.items() if value
    }


class _LazyInbox:
    """Create the `CoordinatorInbox`, which opens the store, when the session first needs it."""

    def __init__(self) -> None:
        self._inbox: CoordinatorInbox | None = None
        self._opened_event = trio.Event()

    def attach(self, agent: Agent) -> ChildSpec:
        self.agent = agent
        return ChildSpec("coordinator_inbox", self._run)

    def get_inbox(self) -> CoordinatorInbox:
        if self._inbox is None:
            self._inbox = CoordinatorInbox(self.agent)
            self._opened_event.set()
        return self._inbox

    def _open_if_session_has_handoffs(self) -> None:
        entries = self.agent.session_state.log.get_active_branch()
        if any(entry.get("customType") == HANDOFF_ENTRY_TYPE for entry in entries):
            self.get_inbox().keep_agent_alive()

    async def _run(self, child_context: ChildContext) -> None:
        def on_switch(event: Event) -> None:
            if isinstance(event, SessionSwitched):
                self._open_if_session_has_handoffs()

        self._open_if_session_has_handoffs()
        unsubscribe = self.agent.subscribe(on_switch, include_deltas=False)
        try:
            child_context.mark_ready()
            await self._opened_event.wait()
            await self.get_inbox().serve()
        finally:
            unsubscribe()
