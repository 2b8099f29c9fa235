"""Build an episode's command for the built-in or an external agent, with one provider's key."""

import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from travis.actors.external import presets
from travis.actors.providers.auth.environment import MAIN_MODEL_PREFIX
from travis.actors.providers.catalog.registry import load_providers
from travis.actors.providers.catalog.schema import Provider
from travis.actors.providers.catalog.selection import ModelChoice, select_route
from travis.actors.providers.types import Route
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.records import LaunchConfig
from travis.settings import load_project
from travis.traaviis.batches.spec import AgentSpec
lazy from travis.workers.runners.external.preflight import resolve_external_agent


class AgentCommand(NamedTuple):
    argv: list[str]
    variables: dict[str, str]
    models_json: bytes | None = None  # written to the agent's HOME
    fingerprint_inputs: object = None  # other inputs that affect results; never a secret


def build_agent_command(agent_spec: AgentSpec) -> AgentCommand:
    return (
        _build_builtin_command(agent_spec)
        if agent_spec.agent in (None, "travis")
        else _build_external_command(agent_spec)
    )


def _build_builtin_command(agent_spec: AgentSpec) -> AgentCommand:
    choice = ModelChoice(model=agent_spec.model, base_url=agent_spec.base_url)
    route = select_route(choice, load_project(Path.cwd()))
    model, provider = route.model, load_providers()[route.model.provider]
    if route.uses_oauth_token:
        message = f"{provider.id} uses a subscription login, which episodes cannot share."
        raise TravisError(ErrorCode.NO_MODEL, f"{message} Set its API key.")
    model_settings = {
        "provider": provider.id,
        "model": model.id,
        "api_key": route.key,
        "base_url": model.base_url if model.base_url != provider.base_url else None,
        "context_window": None if route.is_window_assumed else model.context_window,
        **msgspec.to_builtins(route.params),
    }
    variables = route.variables | {
        MAIN_MODEL_PREFIX + name.upper(): value
        if isinstance(value, str)
        else _encode_json(value).decode()
        for name, value in model_settings.items()
        if value is not None
    }
    headers = {}
    for index, (name, value) in enumerate((model.headers or {}).items()):
        headers[name] = f"$TRVS_HEADER_SECRET_{index}"
        variables[headers[name][1:]] = value
    sibling_program = Path(sys.executable).with_name("travis234")
    program = (
        str(sibling_program)
        if sibling_program.exists()
        else shutil.which("travis234") or "travis234"
    )
    argv = [program, "--mode=json", "--no-session", f"--provider={provider.id}"]
    argv += [f"--model={model.id}", f"--thinking={route.thinking}"]
    models_json = _build_models_json(provider, route, headers)
    fingerprint_inputs = [
        model.base_url,
        model_settings["context_window"],
        msgspec.to_builtins(route.params),
        models_json.decode(),
    ]
    return AgentCommand(argv, variables, models_json, fingerprint_inputs)


def _build_models_json(provider: Provider, route: Route, headers: dict[str, str]) -> bytes:
    """Return a models.json with only `route`'s model. Secrets are passed as variables."""
    model_id = route.model.id
    entries = [
        replace(entry, headers=None) for entry in provider.models or () if entry.id == model_id
    ]
    override = provider.model_overrides.get(model_id)
    settings = {
        "api": provider.api,
        "baseUrl": provider.base_url,
        "compat": provider.compat,
        "headers": headers,
        "models": entries or None,
        "modelOverrides": {model_id: replace(override, headers=None)} if override else {},
    }
    return _encode_json({"providers": {provider.id: settings}})


_encode_json = msgspec.json.encode


def _build_external_command(agent_spec: AgentSpec) -> AgentCommand:
    name = str(agent_spec.agent)
    choice = {"model": agent_spec.model}
    launch = LaunchConfig(repository=os.getcwd(), agent=name, choice=choice)
    agent = resolve_external_agent(launch, load_project(Path.cwd()))
    preset = agent.preset
    if preset.type != "command" or agent_spec.base_url:
        reason = (
            'does not support "base_url"'
            if agent_spec.base_url
            else "uses ACP, which episodes do not support"
        )
        raise TravisError(ErrorCode.INVALID_AGENT, f"{name} {reason}.")
    if agent_spec.model and not preset.has_placeholder("model"):
        raise TravisError(ErrorCode.INVALID_AGENT, f"The command of {name} has no {{model}}.")
    return AgentCommand(
        presets.build_command_line(preset, prompt="{prompt}", model=agent.model),
        agent.key_variables,
    )
