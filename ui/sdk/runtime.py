"""The running agent that an `AgentHarness` and its `CodingApp` share."""

import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgspec
import trio

from travis.actors.agent import Agent, open_agent
from travis.actors.commands.input_parser import interpret_input
from travis.actors.extensions.views import SessionView
from travis.actors.sessions.tree_rows import build_tree_rows
from travis.actors.types import events
from travis.actors.types.messages import AssistantMessage, Text
from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.paths import (
    agent_directory_override,
)
from travis.ui.sdk.harness_config import AgentHarnessConfig, build_harness_agent_config
from travis.ui.sdk.loop_thread import (
    LoopThread,
)
from travis.ui.sdk.serialization import Frame

CLOSE_TIMEOUT_SECONDS = 10
_logger = logging.getLogger("travis")


class AgentRuntime:
    """An agent on a background thread, with blocking access to it."""

    def __init__(self, config: AgentHarnessConfig, on_event: events.Listener = ignore) -> None:
        self.closed = False
        self._on_event = on_event
        self._agent_dir = config.agent_dir and os.path.abspath(os.path.expanduser(config.agent_dir))
        self.thread = self.start_thread(config)
        self.session = SessionView(self.query_agent)

    def run_blocking[T](self, operation: Callable[[Agent], Awaitable[T]]) -> T:
        """Run `operation` on the agent's thread, and block until it is done."""
        future, cancel = self.thread.submit(operation)
        try:
            return future.result()
        finally:
            cancel()

    def query_agent[T](self, query: Callable[[Agent], T]) -> T:
        async def run_query(agent: Agent) -> T:
            return query(agent)

        return self.run_blocking(run_query)

    def get_session_tree(self) -> list[Frame]:
        return list(
            msgspec.to_builtins(
                self.query_agent(lambda agent: build_tree_rows(agent.session_state.log))
            )
        )

    def close_blocking(self) -> None:
        """Abort running work and stop the agent. After a `TimeoutError`, it is still open."""
        if not self.closed:
            self.run_blocking(stop_agent_work)
            self.closed = True
            self.thread.stop().result()

    def start_thread(self, config: AgentHarnessConfig) -> LoopThread[Agent]:
        """Start an agent for `config`, and return its thread."""

        def create_thread() -> LoopThread[Agent]:
            agent_directory_override.set(str(self._agent_dir) if self._agent_dir else None)
            return LoopThread(partial(open_agent, build_harness_agent_config(config)))

        async def subscribe_to_events(agent: Agent) -> None:
            agent.subscribe(self._forward_event)
            await agent.hooks.settle(None)

        # A temporary thread keeps the agent directory out of the caller's context, and keeps
        # extension factories off the caller's event loop.
        with ThreadPoolExecutor(1) as pool:
            thread = pool.submit(create_thread).result()

        thread.submit(subscribe_to_events)[0].result()
        return thread

    def _forward_event(self, event: events.Event) -> None:
        if isinstance(event, events.Notice):
            _logger.warning("%s", event.text)
        self._on_event(event)


async def run_prompt(
    agent: Agent, text: str, image_paths: Sequence[str | Path]
) -> AssistantMessage:
    """Submit `text` as a prompt, and return the last reply."""
    if not text.strip():
        raise TravisError(ErrorCode.USAGE, "The prompt is empty.")
    outcome = await interpret_input(agent, text, "program", image_paths or ())
    if outcome.prompt is None:
        return outcome.reply or AssistantMessage([Text(outcome.format_text())])
    return await agent.prompt(outcome.prompt)


async def stop_agent_work(agent: Agent) -> None:
    with trio.move_on_after(CLOSE_TIMEOUT_SECONDS):
        await agent.abort_and_wait()
    if agent.is_busy:
        raise TimeoutError(
            f"The agent did not stop within {CLOSE_TIMEOUT_SECONDS} s. Try close() again."
        )
