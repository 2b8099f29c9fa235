"""Thread-safe views of an agent and navigation helpers, shared by extensions and the SDK."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from msgspec.structs import replace

from travis.actors import navigation
from travis.actors.agent import Agent
from travis.actors.extensions.types import to_mutable
from travis.actors.providers.catalog.selection import list_models, resolve_model_route
from travis.actors.providers.types import Model, Route
from travis.actors.sessions.entries import Entry, collect_labels, get_session_name
from travis.actors.types.messages import Message
from travis.error_codes import ErrorCode
from travis.errors import TravisError


class SessionView:
    def __init__(self, run_selector: Callable[[Callable[[Agent], Any]], Any]) -> None:
        self._run_selector = run_selector

    def _get_copy[T](self, selector: Callable[[Agent], T]) -> T:
        copy: T = self._run_selector(lambda agent: to_mutable(selector(agent)))
        return copy

    @property
    def session_id(self) -> str:
        return self._get_copy(lambda agent: agent.session_state.log.id)

    @property
    def session_path(self) -> str | None:
        path = self._get_copy(lambda agent: agent.session_state.log.path)
        return str(path) if path else None

    @property
    def session_name(self) -> str | None:
        return self._get_copy(
            lambda agent: get_session_name(agent.session_state.log.get_active_branch())
        )

    @property
    def messages(self) -> list[Message]:
        return self._get_copy(lambda agent: agent.session_state.messages)

    @property
    def model(self) -> Model:
        return self._get_copy(lambda agent: agent.session_state.route.model)

    @property
    def thinking_level(self) -> str:
        return self._get_copy(lambda agent: agent.session_state.route.thinking)

    @property
    def system_prompt(self) -> str:
        return self._get_copy(lambda agent: agent.session_state.system_prompt)

    def get_active_tool_names(self) -> list[str]:
        return self._get_copy(lambda agent: list(agent.session_state.active_tools))

    def get_entries(self) -> list[Entry]:
        return self._get_copy(lambda agent: list(agent.session_state.log.entries.values()))

    def get_branch(self) -> list[Entry]:
        return self._get_copy(lambda agent: agent.session_state.log.get_active_branch())

    def get_leaf_id(self) -> str | None:
        return self._get_copy(lambda agent: agent.session_state.log.leaf_id)

    def get_label(self, entry_id: str) -> str | None:
        return self._get_copy(
            lambda a: collect_labels(a.session_state.log.entries.values()).get(entry_id)
        )


class ModelRegistry:
    def __init__(self, agent: Agent) -> None:
        self._agent, self._selection_args = agent, (agent.config.choice, agent.config.project)

    def get_all(self) -> list[Model]:
        return list_models(*self._selection_args, include_unconfigured=True)

    def get_available(self) -> list[Model]:
        return list_models(*self._selection_args)

    def find(self, provider: str, model_id: str) -> Model | None:
        try:
            return self._agent.session_state.model_selection.find_exact_route(
                f"{provider}/{model_id}"
            ).model
        except TravisError:
            return None

    def has_configured_auth(self, model: Model) -> bool:
        return self.find(model.provider, model.id) is not None


def resolve_session_route(agent: Agent, model: Model | str) -> Route:
    model_selection = agent.session_state.model_selection
    if isinstance(model, str):
        return model_selection.find_route(model)
    if ModelRegistry(agent).find(model.provider, model.id) == model:
        return model_selection.find_exact_route(model.label)
    return resolve_model_route(
        model,
        replace(model_selection.choice, thinking=model_selection.route.thinking),
        model_selection.project,
    )


async def navigate_with_options(agent: Agent, target_id: str, options: Mapping[str, Any]) -> str:
    """Navigate to `target_id` with the `options` of the extension API. Return the editor text."""
    summarise, focus = bool(options.get("summarize")), options.get("customInstructions")
    editor_text = await navigation.navigate_tree(agent, target_id, summarise, focus)
    if label := options.get("label"):
        await navigation.set_entry_label(agent, target_id, label)
    return editor_text


async def run_navigation(
    agent: Agent, navigation_action: Callable[[Agent], Awaitable[str | None]]
) -> dict[str, Any]:
    """Run `navigation_action`. Return the resulting session, and whether it was cancelled."""
    editor_text, cancelled = None, False
    try:
        editor_text = await navigation_action(agent)
    except TravisError as error:
        if not (cancelled := error.code == ErrorCode.CANCELLED):
            raise
    log = agent.session_state.log
    session_file = log.path and str(log.path)
    return {
        "cancelled": cancelled,
        "sessionId": log.id,
        "sessionFile": session_file,
        "editorText": editor_text,
    }
