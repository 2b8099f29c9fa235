"""The `memory` tool, once the user's own settings enable it."""

from travis.actors.agent import AgentConfig
lazy from travis.actors.memory.commands import MEMORY_COMMAND
lazy from travis.actors.memory.settings import load_memory_settings
lazy from travis.actors.memory.tool import MEMORY_TOOL


def register_feature(config: AgentConfig) -> AgentConfig:
    enabled = (
        "memory" in config.project.user_settings.values
        and load_memory_settings(config.project).enabled
    )
    return config.extend_lists(
        tools=[MEMORY_TOOL] if enabled else [], commands=[lambda: [MEMORY_COMMAND]]
    )
