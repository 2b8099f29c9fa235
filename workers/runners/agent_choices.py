"""Resolve the name of a fallback, or `--agent` and `--model`, into an `AgentChoice`."""

from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.mailbox.records import AgentChoice, Budget, LaunchConfig
from travis.settings import Project
from travis.workers.config import get_orchestration_settings
from travis.workers.runners.registry import validate_launch
from travis.workers.tasks.agent_types import list_agent_names
lazy from travis.actors.providers.catalog.registry import find_provider, load_providers
lazy from travis.actors.providers.catalog.selection import ModelChoice
lazy from travis.workers.runners.builtin_route import select_worker_route

MAX_FALLBACKS = 8
JOB_AGENTS = ("pack", "eval")  # these call no model themselves
_SERVER_OPTIONS = ("provider", "baseUrl")


def apply_agent_choice(launch: LaunchConfig, agent_choice: AgentChoice) -> LaunchConfig:
    return replace(launch, agent=agent_choice.agent, choice=agent_choice.choice)


def build_agent_choice(
    launch: LaunchConfig, agent: str, model: str | None, project: Project
) -> AgentChoice:
    """Return the choice of `agent` and `model`, with the options of `launch` that still apply."""
    is_builtin = agent == launch.agent == "travis"
    choice = {
        key: value
        for key, value in launch.choice.items()
        if key == "dotenv" or (is_builtin and key not in ("model", "models"))
    }
    if model:
        choice["model"] = model
        portable_choice = {
            key: value for key, value in choice.items() if key not in _SERVER_OPTIONS
        }
        if portable_choice != choice and _is_on_other_provider(
            model, choice, portable_choice, project
        ):
            choice = portable_choice
    return AgentChoice(agent=agent, choice=choice)


def _is_on_other_provider(
    model: str, choice: dict[str, object], portable_choice: dict[str, object], project: Project
) -> bool:
    """Return whether `model` is PROVIDER/ID for a provider that is set up, and not in `choice`.

    Otherwise the prefix is part of the id, as on OpenRouter.
    """
    prefix, separator, _ = model.partition("/")
    providers = load_providers()
    provider = find_provider(providers, prefix) if separator else None
    if provider is None or provider is find_provider(providers, str(choice.get("provider", ""))):
        return False
    try:
        route = select_worker_route(msgspec.convert(portable_choice, ModelChoice), project)
    except TravisError:
        return False
    return route.model.provider == provider.id


def resolve_fallbacks(
    launch: LaunchConfig,
    names: Sequence[str],
    project: Project,
    budget: Budget,
    warn: Callable[[str], object],
) -> list[AgentChoice]:
    """Return the validated choice for each of `names`: AGENT, AGENT:MODEL or MODEL."""
    if launch.agent in JOB_AGENTS:
        return []
    require(
        len(names) <= MAX_FALLBACKS and all(names),
        ErrorCode.INVALID_REQUEST,
        f"A fallback list takes up to {MAX_FALLBACKS} names, none of them empty; got {names!r}.",
    )
    agent_names, fallbacks = list_agent_names(get_orchestration_settings(project)), []
    for name in names:
        agent, _, model = name.partition(":")
        if agent not in agent_names:
            agent, model = "travis", name
        fallback = build_agent_choice(launch, agent, model or None, project)
        try:
            validate_launch(apply_agent_choice(launch, fallback), project, budget, warn)
        except TravisError as error:
            raise TravisError(error.code, f"The fallback {name} cannot be used. {error}") from None
        fallbacks.append(fallback)
    return fallbacks
