"""The `internal` subagent backend: a Travis agent with its own actors, in this process."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec

from travis.actors import background_jobs
from travis.actors.agent import Agent, AgentConfig, open_agent
from travis.actors.core import session_requests
from travis.actors.hooks import Hooks
from travis.actors.providers.catalog.selection import resolve_role_route
from travis.actors.subagents.base import PromptFunction, Subagent
from travis.actors.types import events
from travis.actors.types.messages import AssistantMessage, Message, extract_text, make_user_message
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.redact import redact_registered_secrets
from travis.supervisor.process_tags import generate_owner_tag
from travis.text import truncate_to_line


class InProcessSubagent(Subagent):
    def prepare(self) -> None:
        config, session_state = self.parent.config, self.parent.session_state
        self._route = resolve_role_route(
            self.role.definition.model_role, session_state.route, config.choice, config.project
        )
        self._agent: Agent | None = None
        self._unsent_steering: list[Message] = []

    def steer(self, text: str) -> None:
        self._unsent_steering.append(make_user_message(text))
        self._send_steering()

    def _send_steering(self) -> None:
        """Forward steering messages to the running turn, or keep them until a turn starts."""
        while self._agent and self._agent.is_turn_running and self._unsent_steering:
            self._agent.post(session_requests.Steer(self._unsent_steering.pop(0)))

    def _build_config(self) -> AgentConfig:
        parent_config, log_path = self.parent.config, self.record.raw_log_path
        return AgentConfig(
            cwd=parent_config.cwd,
            project=parent_config.project,
            route=self._route,
            choice=msgspec.structs.replace(parent_config.choice, thinking=None),
            session_path=Path(log_path) if log_path else None,
            max_wait_seconds=parent_config.max_wait_seconds,
            tools=self.tools,
            disabled_tools=["process", "tmux"],
            env=self.parent.workspace.processes.env,  # includes the parent's owner tags
            owner_tag=generate_owner_tag(),
            instructions=self.build_instructions(),
            attachments=[background_jobs.attach_process_tools],
            hooks=[self._inherit_hooks],
            # The role's skills are in `instructions`; other skills need tools that it lacks.
            sources=msgspec.structs.replace(parent_config.sources, discover_skills=False),
            sandbox=self.parent.workspace.processes.sandbox,
        )

    @asynccontextmanager
    async def open_session(self) -> AsyncIterator[PromptFunction]:
        async with open_agent(self._build_config()) as agent:
            self._link_to_parent(agent)

            async def send_prompt(text: str) -> str:
                reply = await agent.prompt(make_user_message(text))
                if reply.failed:
                    raise TravisError(
                        ErrorCode.SUBAGENT_FAILED, reply.error_message or "The subagent failed."
                    )
                if reply.stop_reason == "length":
                    self.record.errors.append("The answer was truncated at the output limit.")
                return extract_text(reply.content)

            yield send_prompt

    def _inherit_hooks(self, hooks: Hooks) -> None:
        """Share the parent's tool policy, approver, grants and extension handlers."""
        parent_hooks = self.parent.hooks
        hooks.tool_call = parent_hooks.tool_call
        hooks.tool_result = parent_hooks.tool_result
        hooks.provider = parent_hooks.provider

    def _link_to_parent(self, agent: Agent) -> None:
        self._agent = agent
        agent.workspace.artifact_scope.parent_workspace = self.parent.workspace
        if "tmux" in (*self.parent.tools.active, *(self.role.definition.allowed_tools or ())):
            agent.tools.enable(["tmux"])
        self.record.child_session_id = agent.session_state.log.id
        agent.subscribe(self._handle_event)

    def _handle_event(self, event: events.Event) -> None:
        match event:
            case events.AgentStart():
                self._send_steering()
            case events.MessageEnd(AssistantMessage() as reply):
                self.record_response(extract_text(reply.content) or self.record.final_response)
                self.record_usage(
                    events.SideRequest("subagent", reply.provider, reply.model, reply.usage)
                )
            case events.SideRequest():
                self.record_usage(event)
            case events.ToolStart(_, name, args):
                self.record.append_trace(
                    truncate_to_line(
                        redact_registered_secrets(f"{name} {msgspec.json.encode(args).decode()}"),
                        200,
                    )
                )
            case events.ToolEnd(_, "write" | "edit", {"path": str(path)}, is_error=False):
                self.record.add_changed_file(path)
            case events.RetryStart() | events.ProviderWait() | events.ActorCrashed():
                self.parent.emit(
                    events.Notice(f"{self.record.task_id}: {events.format_warning(event)}")
                )
