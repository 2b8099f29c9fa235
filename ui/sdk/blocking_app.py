"""`CodingApp`: the agent as a library, for programs with no event loop. Every call blocks."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from travis.actors import navigation as sessions_navigation
from travis.actors.agent import Agent
from travis.actors.extensions.types import to_mutable
from travis.actors.extensions.views import SessionView, navigate_with_options, run_navigation
from travis.actors.navigation import resume_session, start_new_session
from travis.actors.providers.types import Model
from travis.actors.types.messages import Message
from travis.paths import resolve_existing_paths
from travis.ui.sdk.harness_config import AgentHarnessConfig
from travis.ui.sdk.runtime import AgentRuntime, run_prompt
from travis.ui.sdk.serialization import Frame

OptionalPaths = Sequence[str | Path] | None


class CodingApp:
    def __init__(
        self,
        *,
        cwd: str | Path,
        model: Model | str | None = None,
        thinking_level: str | None = None,
        project_trust_override: bool | None = None,
        session_path: str | Path | None = None,  # None disables saving
        agent_dir: str | Path | None = None,
        allowed_tool_names: Sequence[str] | None = None,
        excluded_tool_names: Sequence[str] | None = None,
        additional_extension_paths: OptionalPaths = None,
        additional_skill_paths: OptionalPaths = None,
        additional_prompt_template_paths: OptionalPaths = None,
        additional_theme_paths: OptionalPaths = None,
        extension_flag_values: Mapping[str, bool | str] | None = None,
        offline: bool = False,
        enable_tui: bool = False,  # accepted for compatibility with Travis234, and ignored
    ) -> None:
        config = AgentHarnessConfig(
            cwd,
            model,
            agent_dir,
            persist_session=False,
            session_path=session_path,
            thinking_level=thinking_level,
            trust_override=project_trust_override,
            offline=offline,
            allowed_tools=allowed_tool_names,
            excluded_tools=excluded_tool_names or (),
            skill_paths=additional_skill_paths or (),
            prompt_template_paths=additional_prompt_template_paths or (),
            extension_paths=additional_extension_paths or (),
            theme_paths=additional_theme_paths or (),
            extension_flag_values=extension_flag_values or {},
        )
        self._runtime = AgentRuntime(config)

    @classmethod
    def from_runtime(cls, runtime: AgentRuntime) -> Self:
        app = cls.__new__(cls)
        app._runtime = runtime
        return app

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def session(self) -> SessionView:
        return self._runtime.session

    @property
    def messages(self) -> list[Message]:
        return self.session.messages

    def run_turn(self, prompt: str, image_paths: OptionalPaths = None) -> list[Message]:
        """Run one turn for `prompt`, and return the messages that it added."""

        async def run_and_collect_messages(agent: Agent) -> list[Message]:
            previous_ids = set(agent.session_state.entry_ids)
            await run_prompt(agent, prompt, image_paths or ())
            history = agent.session_state
            pairs = zip(history.entry_ids, history.messages, strict=True)
            return [
                to_mutable(message)
                for message_id, message in pairs
                if message_id not in previous_ids
            ]

        return self._runtime.run_blocking(run_and_collect_messages)

    def _run_navigation(self, navigation: Callable[[Agent], Awaitable[str | None]]) -> Frame:
        return self._runtime.run_blocking(lambda agent: run_navigation(agent, navigation))

    def new_session(self) -> Frame:
        return self._run_navigation(start_new_session)

    def switch_session(self, path: str | Path) -> Frame:
        return self._run_navigation(
            lambda agent: resume_session(agent, resolve_existing_paths([path], agent.config.cwd)[0])
        )

    def import_session(self, path: str | Path) -> Frame:
        return self._run_navigation(
            lambda agent: sessions_navigation.import_session(
                agent, resolve_existing_paths([path], agent.config.cwd)[0]
            )
        )

    def fork_session(self, entry_id: str, *, position: str = "before") -> Frame:
        return self._run_navigation(
            lambda agent: sessions_navigation.fork_session(agent, entry_id, position)
        )

    def clone_session(self) -> Frame:
        return self._run_navigation(sessions_navigation.clone_session)

    def navigate_session_tree(
        self, target_id: str, options: Mapping[str, Any] | None = None
    ) -> Frame:
        return self._run_navigation(
            lambda agent: navigate_with_options(agent, target_id, options or {})
        )

    def rename_session(self, name: str | None) -> None:
        self._runtime.run_blocking(
            lambda agent: sessions_navigation.rename_session(agent, name or "")
        )

    def session_tree(self) -> list[Frame]:
        return self._runtime.get_session_tree()

    def close(self) -> None:
        self._runtime.close_blocking()
