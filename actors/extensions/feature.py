"""The extensions feature. With no extension, it costs one idle task and one check per prompt."""

import re
from pathlib import Path
from typing import cast

import msgspec
import trio

from travis.actors.agent import Agent, AgentConfig
from travis.actors.extensions import discovery, startup
from travis.actors.hooks import TurnSetup
from travis.actors.types.messages import CustomMessage, UserMessage, extract_text
from travis.supervisor.tree import ChildContext, ChildSpec
lazy from travis.actors.extensions.host import ExtensionHost
lazy from travis.actors.extensions.loading import ExtensionManager

_GUIDE_MESSAGE_TYPE = "travis234.extension_guide"
_TRAVIS_EXTENSION_PATTERN = (
    r"travis|/reload|(?<!\S)/[a-z][\w-]*(?![\w/])|slash command|(project|global|agent) extension"
)
_UNRELATED_EXTENSION_PATTERN = (
    r"\b(file|filename|browser|chrome|firefox|safari|vs ?code|c|rust|postgres\w*) extension"
)


def register_feature(config: AgentConfig) -> AgentConfig:
    preload_args = (config.project, config.sources.extensions, config.flags.get("mode"))
    extensions = config.extensions or startup.preload_extensions(*preload_args)
    return msgspec.structs.replace(
        config.extend_lists(attachments=[_attach]), extensions=extensions
    )


def _attach(agent: Agent) -> ChildSpec:
    launcher = _ExtensionHostLauncher(agent)
    agent.hooks.turn_setup.append(launcher.add_guide_message)
    agent.hooks.reload.append(launcher.rediscover_extensions)
    return ChildSpec("extensions", launcher.run, "temporary")


def is_extension_request(text: str) -> bool:
    text = (
        re.sub(_UNRELATED_EXTENSION_PATTERN, "", text.lower())
        if "extension" in text.lower()
        else ""
    )
    request_pattern = (
        r"\b(write|create|make|build|add|fix|repair)\s+(me\s+)?(an?|my|the|new)\s+extension"
    )
    return "extension" in text and bool(
        re.search(f"{_TRAVIS_EXTENSION_PATTERN}|{request_pattern}", text)
    )


class _ExtensionHostLauncher:
    """Starts the host with the agent, or when `/reload` finds the first extension."""

    def __init__(self, agent: Agent) -> None:
        self._agent, self._host_created, self._host_ready = agent, trio.Event(), trio.Event()
        self._host: ExtensionHost | None = None
        if agent.extensions:
            self._create_host(cast(ExtensionManager, agent.extensions), "startup")

    def _create_host(self, extensions: ExtensionManager, reason: str) -> None:
        self._agent.extensions, self._host = (
            extensions,
            ExtensionHost(self._agent, extensions, reason),
        )
        self._host_created.set()

    async def run(self, child_context: ChildContext) -> None:
        if not self._host:
            child_context.mark_ready()
            await self._host_created.wait()
        assert self._host
        await self._host.serve(child_context, self._host_ready)

    async def rediscover_extensions(self, _value: None) -> None:
        config = self._agent.config
        if not self._host and discovery.find_extension_files(
            config.project, config.sources.extensions
        ):
            self._create_host(
                ExtensionManager(
                    config.project, config.sources.extensions, config.flags.get("mode")
                ),
                "reload",
            )
            await self._host_ready.wait()

    async def add_guide_message(self, turn_setup: TurnSetup) -> TurnSetup:
        """Name the guide once, in a message: a system prompt change would invalidate caches."""
        prompts = (
            extract_text(m.content) for m in turn_setup.messages if isinstance(m, UserMessage)
        )
        history = self._agent.session_state.messages
        if not any(map(is_extension_request, prompts)) or any(
            isinstance(message, CustomMessage) and message.custom_type == _GUIDE_MESSAGE_TYPE
            for message in history
        ):
            return turn_setup
        guide_path = Path(discovery.__file__).with_name("guide.md")
        note = f"If this is about an extension for Travis itself, read {guide_path} first."
        guide_message = CustomMessage(_GUIDE_MESSAGE_TYPE, note, display=False)
        return msgspec.structs.replace(turn_setup, messages=[*turn_setup.messages, guide_message])
