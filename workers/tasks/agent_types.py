"""Resolve an agent name to its preset and worker type."""

from msgspec.structs import replace

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.workers.config import BUILTIN_AGENTS, OrchestrationSettings
lazy from travis.actors.external.presets import PRESETS, Preset


def get_worker_type(agent: str, settings: OrchestrationSettings) -> str:
    return agent if agent in BUILTIN_AGENTS else resolve_preset(agent, settings).type


def list_agent_names(settings: OrchestrationSettings) -> list[str]:
    """Return the agents that accept a natural-language task."""
    return list(dict.fromkeys(["travis", *PRESETS, *settings.agents]))


def resolve_preset(agent: str, settings: OrchestrationSettings) -> Preset:
    """Return the preset of `agent`. A setting with a preset's name overrides only its command."""
    preset, custom_agent = PRESETS.get(agent), settings.agents.get(agent)
    if custom_agent and preset and custom_agent.type in ("command", preset.type):
        return replace(preset, command=tuple(custom_agent.command), package=None)
    if custom_agent:
        return Preset(
            command=tuple(custom_agent.command), type=custom_agent.type, keys=custom_agent.keys
        )
    if preset:
        return preset
    raise TravisError(
        ErrorCode.UNKNOWN_AGENT,
        f"There is no agent {agent}. Choose from {', '.join(list_agent_names(settings))}, "
        "or add it to `orchestration.agents` in settings.json.",
    )
