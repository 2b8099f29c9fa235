"""The thinking levels and generation parameters that a model supports."""

from typing import get_args

import msgspec

from travis.actors.providers.params import PARAM_NAMES, GenerationParams
from travis.actors.providers.types import (
    ANTHROPIC,
    AZURE,
    BEDROCK,
    CODEX,
    GOOGLE,
    RESPONSES,
    VERTEX,
    Model,
    Route,
    ThinkingLevel,
)

THINKING_LEVELS: tuple[str, ...] = get_args(ThinkingLevel)
_DEFAULT_THINKING_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384}
_PENALTIES_AND_SEED = ("frequency_penalty", "presence_penalty", "seed")
_UNSUPPORTED_PARAMS_BY_API = {
    RESPONSES: (*_PENALTIES_AND_SEED, "stop"),
    AZURE: (*_PENALTIES_AND_SEED, "stop"),
    CODEX: (*_PENALTIES_AND_SEED, "stop", "temperature", "top_p", "max_tokens"),
    ANTHROPIC: _PENALTIES_AND_SEED,
    BEDROCK: (*_PENALTIES_AND_SEED, "parallel_tool_calls"),
    GOOGLE: ("parallel_tool_calls",),
    VERTEX: ("parallel_tool_calls",),
}


def get_thinking_levels(model: Model) -> list[str]:
    if not model.reasoning:
        return ["off"]
    level_map = {"xhigh": None, "max": None} | (model.thinking_level_map or {})
    return [level for level in THINKING_LEVELS if level_map.get(level, level) is not None] or [
        "off"
    ]


def clamp_thinking_level(model: Model, level: str) -> str:
    """Return the highest level up to `level` that `model` supports, or else its lowest level."""
    supported_levels = get_thinking_levels(model)
    if level in supported_levels:
        return level
    lower_levels = (
        THINKING_LEVELS[1 : THINKING_LEVELS.index(level)] if level in THINKING_LEVELS else ()
    )
    candidates = [
        *reversed(lower_levels),
        *(THINKING_LEVELS[1:] if level in THINKING_LEVELS else THINKING_LEVELS),
        "off",
    ]
    return next(candidate for candidate in candidates if candidate in supported_levels)


def get_reasoning_effort(route: Route) -> str | None:
    """Return the provider's name for `route.thinking`, or None if no effort is to be sent."""
    if not route.model.reasoning:
        return None
    default_effort = None if route.thinking == "off" else route.thinking
    return (route.model.thinking_level_map or {}).get(route.thinking, default_effort)


def get_thinking_budget(route: Route) -> int:
    level = route.thinking
    return route.request_settings.thinking_budgets.get(
        level, _DEFAULT_THINKING_BUDGETS.get(level, 32768)
    )


def find_unsupported_params(route: Route) -> list[str]:
    """Return the names of the parameters that are set in `route` but that its model rejects."""
    model, params = route.model, route.params
    thinking_enabled = clamp_thinking_level(model, route.thinking) != "off"
    unsupported = set(_UNSUPPORTED_PARAMS_BY_API.get(model.api, ()))
    if model.quirks.get("thinkingFormat") != "openrouter":
        unsupported.add("provider_sort")
    if not model.quirks.get("supportsTemperature", True):
        unsupported.add("temperature")
    if not model.quirks.get("supportsTopP", True):
        unsupported.add("top_p")
    if model.api in (RESPONSES, AZURE) and thinking_enabled:
        unsupported |= {"temperature", "top_p"}
    if model.api in (ANTHROPIC, BEDROCK):
        if thinking_enabled:
            unsupported |= {"temperature", "top_p"}
        if thinking_enabled and params.tool_choice not in ("auto", "none"):
            unsupported.add("tool_choice")
        if model.api == BEDROCK and params.tool_choice == "none":
            unsupported.add("tool_choice")
        if params.temperature is not None:
            unsupported.add("temperature" if params.temperature > 1 else "top_p")
    return [
        name for name in PARAM_NAMES if name in unsupported and getattr(params, name) is not None
    ]


def get_supported_params(route: Route) -> GenerationParams:
    return msgspec.structs.replace(route.params, **dict.fromkeys(find_unsupported_params(route)))
