"""`AgentHarnessConfig`, and its conversion to an `AgentConfig`."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from travis.actors.agent import AgentConfig
from travis.actors.extensions.startup import preload_extensions
from travis.actors.providers.catalog.selection import ModelChoice, resolve_model_route, select_route
from travis.actors.providers.types import Model
from travis.actors.sessions.log import generate_session_path
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.paths import (
    AGENT_DIR_VARIABLE,
    expand_user_path,
    get_agent_directory,
)
from travis.settings import load_project
from travis.ui.sdk.agent_config import build_resource_sources, configure_tools

_logger = logging.getLogger("travis")


class AgentHarnessConfig(msgspec.Struct, frozen=True):
    cwd: str | Path
    model: Model | str | None = None  # a string is a pattern, as for --model
    agent_dir: str | Path | None = None
    persist_session: bool = True
    session_path: str | Path | None = None
    thinking_level: str | None = None
    trust_override: bool | None = None
    offline: bool = False
    allowed_tools: Sequence[str] | None = None
    excluded_tools: Sequence[str] = ()
    skill_paths: Sequence[str | Path] = ()
    prompt_template_paths: Sequence[str | Path] = ()
    extension_paths: Sequence[str | Path] = ()
    theme_paths: Sequence[str | Path] = ()
    extension_flag_values: Mapping[str, bool | str] = {}


def build_harness_agent_config(config: AgentHarnessConfig) -> AgentConfig:
    cwd = expand_user_path(config.cwd).resolve()
    if not cwd.is_dir():
        raise TravisError(ErrorCode.NOT_FOUND, f"The workspace {cwd} is not a directory.")
    project = load_project(cwd, config.trust_override)
    resource_paths = (config.prompt_template_paths, config.extension_paths, config.theme_paths)
    resource_sources = build_resource_sources(cwd, config.skill_paths, *resource_paths)
    if loaded_extensions := preload_extensions(project, resource_sources.extensions):
        loaded_extensions.flag_values = dict(config.extension_flag_values or {})
    choice = ModelChoice(thinking=config.thinking_level, offline=config.offline)
    if isinstance(model := config.model, Model):
        route = resolve_model_route(model, choice, project)
        choice = replace(choice, model=model.label)
    else:
        choice = replace(choice, model=model)
        route = select_route(choice, project, lambda text: _logger.warning("%s", text))
    default_session_path = generate_session_path(cwd) if config.persist_session else None
    base_config = AgentConfig(
        cwd=cwd,
        project=project,
        route=route,
        choice=choice,
        session_path=cwd / os.path.expanduser(config.session_path)
        if config.session_path
        else default_session_path,
        sources=resource_sources,
        extensions=loaded_extensions,
        flags={"tools": list(config.allowed_tools or ())},
        env={**os.environ, AGENT_DIR_VARIABLE: str(get_agent_directory())}
        if config.agent_dir
        else os.environ,
    )
    return configure_tools(base_config, config.allowed_tools, config.excluded_tools or ())
