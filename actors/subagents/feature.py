"""The subagent feature. Its tools are enabled only when a prompt requests delegation."""

import re

from travis.actors.agent import Agent, AgentConfig
from travis.actors.subagents.tool_arguments import (
    DELEGATION_SKILL_NAME,
    CancelArguments,
    ExpandResultArguments,
    GetResultArguments,
    ListArguments,
    SpawnArguments,
    WaitArguments,
)
from travis.actors.tools.base import ALL_EFFECTS, Effect, ToolArguments, Workspace, define_tool
from travis.actors.types import events
from travis.actors.types.messages import CustomMessage, UserMessage, extract_text
from travis.actors.types.tool_result import ToolResult
lazy from travis.actors.subagents.commands import SUBAGENT_COMMANDS
lazy from travis.actors.subagents.tools import run_subagent_tool

_SUBAGENT_PATTERN = r"(?:sub-?\s?agents?|(?:parallel|multiple|several) (?:agents|workers))"
_DELEGATION_REQUEST_PATTERN = (
    rf"\b(?:{_SUBAGENT_PATTERN}|delegat(?:e|es|ing|ion)"
    r"|(?:two|three|2|3) agents|(?:reviewer|child) agent"
    r"|independent(?:ly)? review\w*|split (?:up )?(?:the|this) (?:work|task))\b"
)
_DELEGATION_OPT_OUT_PATTERN = (
    r"\b(?:no|not|don['\u2019]?t|without|never|avoid|stop)"
    r"(?: (?:use|using|spawn|spawning|start|starting|want|need|to|for|any|a|the|more|with))*"
    rf" (?:{_SUBAGENT_PATTERN}|delegat(?:e|ing|ion))\b"
)


_TOOLS: dict[str, tuple[type[ToolArguments], tuple[Effect, ...]]] = {
    "spawn_subagent": (SpawnArguments, ALL_EFFECTS),
    "wait_subagent": (WaitArguments, ("read",)),
    "get_subagent_result": (GetResultArguments, ("read",)),
    "expand_subagent_result": (ExpandResultArguments, ("read",)),
    "list_subagents": (ListArguments, ("read",)),
    "cancel_subagent": (CancelArguments, ("execute",)),
}


def detect_delegation_intent(prompt: str) -> bool | None:
    """Return True if `prompt` requests subagents, False if it forbids them, otherwise None."""
    text = prompt.lower()
    if not any(
        keyword in text for keyword in ("agent", "delegat", "workers", "independent", "split ")
    ):
        return None
    # The content of a mentioned file is not the user's request.
    leading_text, *file_sections = text.split('<file name="')
    text = " ".join(
        " ".join([leading_text, *(part.partition("</file>")[2] for part in file_sections)]).split()
    )
    if re.search(_DELEGATION_OPT_OUT_PATTERN, text):
        return False
    return True if re.search(_DELEGATION_REQUEST_PATTERN, text) else None


class _SubagentToolActivator:
    def attach(self, agent: Agent) -> None:
        self._agent, self._opted_out = agent, False
        agent.subscribe(self._handle_event, include_deltas=False)

    async def run(self, args: ToolArguments, workspace: Workspace) -> ToolResult:
        return await run_subagent_tool(self._agent, args, workspace)

    def _handle_event(self, event: events.Event) -> None:
        match event:
            case events.AgentStart():
                self._opted_out = False
            case events.MessageEnd(UserMessage(content) | CustomMessage(content=content)):
                # Only the first block counts: later ones hold piped input, which is untrusted.
                self._apply_intent(
                    detect_delegation_intent(
                        extract_text(content if isinstance(content, str) else content[:1])
                    )
                )
            case events.ToolEnd(_, "read", {"path": str(path)}) if (
                f"{DELEGATION_SKILL_NAME}/SKILL.md" in path
            ):
                self._apply_intent(True)
            case events.ToolEnd(_, "spawn_subagent", is_error=False):
                self._agent.tools.enable(_TOOLS)  # a later prompt may ask for the result

    def _apply_intent(self, is_requested: bool | None) -> None:
        if is_requested is False:
            self._opted_out = True
            self._agent.tools.disable(_TOOLS)
        if is_requested is not None:
            self._agent.tools.override_for_turn(dict.fromkeys(_TOOLS, not self._opted_out))


def register_feature(config: AgentConfig) -> AgentConfig:
    activator = _SubagentToolActivator()
    tools = [
        define_tool(name, arguments_type, activator.run, effects)
        for name, (arguments_type, effects) in _TOOLS.items()
    ]
    return config.extend_lists(
        tools=tools,
        disabled_tools=[*_TOOLS],
        attachments=[activator.attach],
        commands=[lambda: SUBAGENT_COMMANDS],
    )
