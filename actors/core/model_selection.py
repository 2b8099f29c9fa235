"""A session's current model, thinking level and generation parameters."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from travis.actors.providers.catalog.capabilities import THINKING_LEVELS, clamp_thinking_level
from travis.actors.providers.catalog.pricing import resolve_model_metadata
from travis.actors.providers.catalog.selection import (
    ModelChoice,
    resolve_pattern_route,
    resolve_role_route,
)
from travis.actors.providers.params import PARAM_NAMES, merge_params
from travis.actors.providers.types import Route
from travis.actors.sessions.entries import find_last_entry
from travis.actors.sessions.log import SessionLog
from travis.actors.types import events
from travis.actors.types.messages import Image, Message, get_content_blocks
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.settings import Project

_MIN_CONTEXT_WINDOW = 8000  # tokens; a smaller context window causes a warning


def get_deployment_key(route: Route) -> str:
    """Return a key with the URL, since servers can give one model different context windows."""
    return f"{route.model.label} at {route.model.base_url}"


class ModelLookup:
    """The read-only part of `ModelSelection`: the current route, and lookups relative to it."""

    def __init__(self, route: Route, choice: ModelChoice, project: Project) -> None:
        self.route = self._base_route = route
        self.overrides: Mapping[str, Any] = {}
        self.choice, self.project = choice, project

    def find_route(self, pattern: str) -> Route:
        """Return the best match, with the current thinking level unless `pattern` names one."""
        return resolve_pattern_route(
            pattern, replace(self.choice, thinking=self.route.thinking), self.project
        )

    def find_exact_route(self, label: str) -> Route:
        route = self.route if label == self.route.model.label else self.find_route(label)
        if route.model.label != label:
            raise TravisError(ErrorCode.NO_MODEL, f"There is no model {label}. Try --list-models.")
        return self._base_route if route is self.route else route


class ModelSelection(ModelLookup):
    def __init__(
        self, route: Route, choice: ModelChoice, project: Project, emit: events.Listener
    ) -> None:
        super().__init__(route, choice, project)
        self._emit = emit
        self._resolved_routes: dict[str, Route] = {}
        self._summary_route: tuple[Route | None, str | None] | None = None

    def _update_route(self, base_route: Route, thinking: str, overrides: Mapping[str, Any]) -> None:
        self.route = replace(
            base_route,
            thinking=clamp_thinking_level(base_route.model, thinking),
            params=merge_params(base_route.params, overrides),
            param_sources=base_route.param_sources | dict.fromkeys(overrides, "session"),
        )
        self._base_route, self.overrides, self._summary_route = base_route, dict(overrides), None

    def restore(self, log: SessionLog, is_startup: bool = False) -> None:
        """Apply the settings saved on the active branch. With `is_startup`, flags override them."""
        branch, choice, route = log.get_active_branch(), self.choice, self._base_route
        model_entry = find_last_entry("model_change", branch)
        label = f"{model_entry.get('provider')}/{model_entry.get('modelId')}"
        has_model_flag = is_startup and any(
            (choice.model, choice.models, choice.provider, choice.base_url)
        )
        if model_entry and not has_model_flag and label != route.model.label:
            try:
                route = self.find_exact_route(label)
            except TravisError:
                notice_text = (
                    f"The session's model, {label}, is not set up. Using {route.model.label}."
                )
                self._emit(events.Notice(notice_text))
        saved_thinking = find_last_entry("thinking_level_change", branch).get("thinkingLevel")
        has_thinking_flag = is_startup and (
            choice.thinking in THINKING_LEVELS or (has_model_flag and route.thinking != "off")
        )
        params = find_last_entry("generation_params_change", branch).get("params")
        pairs = params.items() if isinstance(params, dict) else ()
        self._update_route(
            route,
            str(saved_thinking)
            if saved_thinking in THINKING_LEVELS and not has_thinking_flag
            else self.route.thinking,
            {name: value for name, value in pairs if name in PARAM_NAMES and value is not None},
        )
        if not model_entry or (has_model_flag and label != route.model.label):
            log.append("model_change", provider=route.model.provider, modelId=route.model.id)
        if saved_thinking is None or (has_thinking_flag and saved_thinking != self.route.thinking):
            log.append("thinking_level_change", thinkingLevel=self.route.thinking)

    def set_model(self, log: SessionLog, route: Route, cycled: bool = False) -> None:
        thinking = self.route.thinking if route is self._base_route else route.thinking
        log.append("model_change", provider=route.model.provider, modelId=route.model.id)
        previous_thinking = self.route.thinking
        self._update_route(route, previous_thinking, self.overrides)
        self._emit(events.ModelChanged(route.model.provider, route.model.id, cycled))
        if thinking != previous_thinking:
            self.set_thinking(log, thinking)

    def set_thinking(self, log: SessionLog, level: str) -> None:
        if level not in THINKING_LEVELS:
            raise TravisError(
                ErrorCode.INVALID_PARAMS,
                f"Unknown thinking level {level!r}. The levels are {', '.join(THINKING_LEVELS)}.",
            )
        level = clamp_thinking_level(self.route.model, level)
        log.append("thinking_level_change", thinkingLevel=level)
        changed = level != self.route.thinking
        self._update_route(self._base_route, level, self.overrides)
        if changed:
            self._emit(events.ThinkingChanged(level))

    def set_params(self, log: SessionLog, overrides: Mapping[str, Any]) -> None:
        self._update_route(self._base_route, self.route.thinking, overrides)
        log.append("generation_params_change", params=dict(overrides))

    def refresh_credentials(self) -> None:
        """Resolve the API key again. If there is none, later requests are sent without a key."""
        route = replace(self._base_route, key=None, uses_oauth_token=False)
        with suppress(TravisError):
            matched_route = self.find_route(route.model.label)
            route = matched_route if matched_route.model.label == route.model.label else route
        self._update_route(route, self.route.thinking, self.overrides)

    async def resolve_context_window(self, route: Route) -> Route:
        """Return `route` with the model's actual context window."""
        if (key := get_deployment_key(route)) not in self._resolved_routes:
            self._resolved_routes[key] = resolved_route = await resolve_model_metadata(route)
            if (
                route.is_window_assumed
                and (window := resolved_route.model.context_window) < _MIN_CONTEXT_WINDOW
            ):
                message = f"{route.model.label} is served with a window of only {window:,} tokens."
                hint = "Increase it with OLLAMA_CONTEXT_LENGTH (Ollama) or -c (llama.cpp)."
                self._emit(events.Notice(f"{message} {hint}"))
        return (
            replace(route, model=self._resolved_routes[key].model)
            if route.is_window_assumed
            else route
        )

    def get_summary_route(self) -> tuple[Route | None, str | None]:
        """Return (the `compression` role's route if it differs, the error if it is unusable)."""
        if self._summary_route is None:
            try:
                route = resolve_role_route("compression", self.route, self.choice, self.project)
                self._summary_route = (None if route is self.route else route, None)
            except TravisError as error:
                self._summary_route = (None, str(error))
        return self._summary_route

    def select_turn_route(self, messages: Sequence[Message]) -> Route:
        """Return the `vision` role's route if `messages` contain an image, else `self.route`."""
        if any(isinstance(block, Image) for m in messages for block in get_content_blocks(m)):
            return resolve_role_route("vision", self.route, self.choice, self.project)
        return self.route
