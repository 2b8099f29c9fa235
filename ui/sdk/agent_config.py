"""Steps for building an `AgentConfig` that the command line and the SDK share."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from travis.actors.agent import AgentConfig
from travis.actors.features import register_features
from travis.actors.prompts.resources import ResourceSources
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.paths import resolve_existing_paths
from travis.workers.api import add_handoff_tools


def build_resource_sources(
    cwd: Path, *path_lists: Sequence[str | Path], discover_skills: bool = True
) -> ResourceSources:
    """Resolve `path_lists`: skills, prompt templates, extensions and themes. All must exist."""
    skills, prompts, extensions, themes = (
        resolve_existing_paths(paths or (), cwd) for paths in path_lists
    )
    return ResourceSources(skills, prompts, discover_skills, extensions, themes)


def configure_tools(
    config: AgentConfig, allowed_tools: Sequence[str] | None, excluded_tools: Sequence[str]
) -> AgentConfig:
    """Register the feature and handoff tools, then apply `allowed_tools` and `excluded_tools`."""
    config = add_handoff_tools(register_features(config))
    tool_names = [tool.spec.name for tool in config.tools]
    tool_names += (
        [registration.name for registration in config.extensions.iter_registrations("tool")]
        if config.extensions
        else []
    )
    if unknown_tools := [
        name for name in (*(allowed_tools or ()), *excluded_tools) if name not in tool_names
    ]:
        raise TravisError(
            ErrorCode.USAGE,
            f"Unknown tool {unknown_tools[0]}. Available tools: {', '.join(tool_names)}.",
        )
    if "bash" in excluded_tools and allowed_tools is None:
        # A worker or a check could otherwise run shell commands.
        excluded_tools = [*excluded_tools, "handoff", "workers"]
    selected_tools = None if allowed_tools is None else {*allowed_tools, *config.flag_enabled_tools}

    def is_tool_allowed(name: str) -> bool:
        return (selected_tools is None or name in selected_tools) and name not in excluded_tools

    return msgspec.structs.replace(
        config,
        tools=[tool for tool in config.tools if is_tool_allowed(tool.spec.name)],
        is_tool_allowed=is_tool_allowed,
        disabled_tools=[
            name for name in config.disabled_tools if name not in (allowed_tools or ())
        ],
    )
