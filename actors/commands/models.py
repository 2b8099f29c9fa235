"""The commands that select the model, set its parameters and manage logins."""

import msgspec
import trio

from travis.actors.agent import Agent
from travis.actors.commands.command import Choice, Command, CommandResult, split_first_token
from travis.actors.core import session_requests
from travis.actors.providers.catalog.capabilities import (
    find_unsupported_params,
    get_thinking_levels,
)
from travis.actors.providers.catalog.registry import list_providers
from travis.actors.providers.catalog.selection import expand_model_patterns, list_models
from travis.actors.providers.params import PARAM_NAMES, parse_param
from travis.error_codes import ErrorCode
from travis.errors import TravisError
lazy from travis.actors.providers.auth.login import login, logout
lazy from travis.actors.providers.auth.oauth_flows import LoginPrompts


def _list_model_labels(agent: Agent, pattern: str = "") -> list[str]:
    return [m.label for m in list_models(agent.config.choice, agent.config.project, pattern)]


async def _handle_models(agent: Agent, pattern: str) -> CommandResult:
    labels = await trio.to_thread.run_sync(_list_model_labels, agent, pattern)
    active_label = agent.session_state.route.model.label
    choices = [
        Choice(f"{'*' if label == active_label else ' '} {label}", f"/model {label}")
        for label in labels
    ]
    return CommandResult("" if labels else f"No model matches {pattern}.", labels, choices)


async def _handle_model(agent: Agent, pattern: str) -> CommandResult:
    session_state = agent.session_state
    if cycled := pattern in ("next", "previous"):
        pattern = await trio.to_thread.run_sync(
            _get_adjacent_model, agent, 1 if pattern == "next" else -1
        )
    elif "/" not in pattern:
        list_result = await _handle_models(agent, pattern)
        exact_matches = [label for label in list_result.data if label.partition("/")[2] == pattern]
        if not pattern or (len(list_result.data) > 1 and len(exact_matches) != 1):
            return list_result
    route = await trio.to_thread.run_sync(session_state.model_selection.find_route, pattern)
    await agent.reconfigure(session_requests.SetModel(route, cycled))
    text = f"The model is now {route.model.label}, with thinking {session_state.route.thinking}."
    if dropped := find_unsupported_params(session_state.route):
        text += f" It does not support {', '.join(dropped)}."
    return CommandResult(text, {"provider": route.model.provider, "id": route.model.id})


def _get_adjacent_model(agent: Agent, step: int) -> str:
    if not (model_cycle := expand_model_patterns(agent.config.choice, agent.config.project)):
        raise TravisError(
            ErrorCode.USAGE, "There are no models to cycle through. Start with --models A,B."
        )
    active_label = agent.session_state.route.model.label
    active_indexes = (
        n
        for n, label in enumerate(model_cycle)
        if active_label in (label, label.rpartition(":")[0])
    )
    return model_cycle[(next(active_indexes, -step) + step) % len(model_cycle)]


async def _handle_params(agent: Agent, arguments: str) -> CommandResult:
    selection = agent.session_state.model_selection
    if "=" in split_first_token(arguments)[0]:
        arguments = arguments.replace("=", " ", 1)
    name, value = split_first_token(arguments)
    is_reset = name == "reset"
    name = (value if is_reset else name).lower().replace("-", "_")
    if name and name not in PARAM_NAMES and (is_reset or name != "thinking"):
        valid_names = ", ".join(PARAM_NAMES if is_reset else ("thinking", *PARAM_NAMES))
        raise TravisError(
            ErrorCode.INVALID_PARAMS, f"There is no parameter {name}. Known: {valid_names}."
        )
    if is_reset:
        remaining_overrides = {
            key: v for key, v in selection.overrides.items() if name and key != name
        }
        await agent.reconfigure(session_requests.SetParams(remaining_overrides))
    elif value and name == "thinking":
        await agent.reconfigure(session_requests.SetThinking(value.lower()))
    elif value:
        updated_overrides = {**selection.overrides, name: parse_param(name, value)}
        await agent.reconfigure(session_requests.SetParams(updated_overrides))
    return _format_params(agent, name)


def _format_params(agent: Agent, selected_name: str) -> CommandResult:
    route = agent.session_state.route
    values, dropped = msgspec.to_builtins(route.params), find_unsupported_params(route)
    lines = {"model": route.model.label, "thinking": route.thinking}
    for name, value in values.items():
        notes = [route.param_sources.get(name, "default")]
        if name in dropped:
            notes.append("dropped")
        lines[name] = f"{msgspec.json.encode(value).decode()} ({', '.join(notes)})"
    if selected_name:
        lines = {selected_name: lines.get(selected_name, "the provider's default")}
    data = {"thinking": route.thinking, "params": values, "sources": route.param_sources}
    text = "\n".join(f"{name:<20} {line}" for name, line in lines.items())
    return CommandResult(text, data | {"dropped": dropped})


def _complete_params(agent: Agent, prefix: str) -> list[str]:
    if prefix.startswith("thinking "):
        return [
            f"thinking {level}" for level in get_thinking_levels(agent.session_state.route.model)
        ]
    if prefix.startswith("reset "):
        return [f"reset {name}" for name in agent.session_state.model_selection.overrides]
    return ["thinking", *PARAM_NAMES, "reset"]


async def _handle_login(agent: Agent, arguments: str) -> CommandResult:
    name, method = split_first_token(arguments)
    if len(method) > 16:
        raise TravisError(
            ErrorCode.USAGE, "Use /login PROVIDER. It asks for the key without showing it."
        )
    offline = agent.config.choice.offline
    text = await login(
        _require_login_prompts(agent, "login"), name or None, method or None, offline=offline
    )
    await agent.ask(session_requests.RefreshCredentials())
    return CommandResult(text)


async def _handle_logout(agent: Agent, name: str) -> CommandResult:
    text = await logout(_require_login_prompts(agent, "logout"), name or None)
    await agent.ask(session_requests.RefreshCredentials())
    return CommandResult(text)


def _require_login_prompts(agent: Agent, command: str) -> LoginPrompts:
    if agent.login_prompts is None:
        raise TravisError(
            ErrorCode.UNAVAILABLE,
            f"/{command} needs an interactive terminal. Run `travis234 {command}`.",
        )
    return agent.login_prompts


def _complete_providers(agent: Agent, prefix: str) -> list[str]:
    return list_providers()


MODEL_COMMANDS: tuple[Command, ...] = (
    Command(
        "login", "[PROVIDER [METHOD]]", "Save a key, or sign in", _handle_login, _complete_providers
    ),
    Command("logout", "[PROVIDER]", "Remove a saved login", _handle_logout, _complete_providers),
    Command(
        "model",
        "[PATTERN | next | previous]",
        "Change the model",
        _handle_model,
        _list_model_labels,
    ),
    Command(
        "models", "[PATTERN]", "List the models of the providers that are set up", _handle_models
    ),
    Command(
        "params",
        "[NAME [VALUE] | reset [NAME]]",
        "Show or set the session's thinking level and generation parameters",
        _handle_params,
        _complete_params,
    ),
)
