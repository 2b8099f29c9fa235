"""The members of `ctx` that start work: turns, compaction, navigation and subagents.

A command handler runs outside any turn, so it waits for the work that it starts. The turn waits for
an event or tool handler, so work that such a handler starts is deferred until the agent is idle.
"""

import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from travis.actors import navigation
from travis.actors.agent import Agent
from travis.actors.core.session_requests import IfBusy
from travis.actors.extensions.context import ExtensionContext, Options, dispatch_to_trio
from travis.actors.extensions.thread_bridge import current_call, is_in_command
from travis.actors.extensions.types import (
    to_content_blocks,
    to_frozen,
    to_json_data,
    to_mapping,
    to_mutable,
)
from travis.actors.extensions.views import (
    navigate_with_options,
    run_navigation,
)
from travis.actors.hooks import UserInput
from travis.actors.types import events
from travis.actors.types.messages import (
    CustomMessage,
    Image,
    Message,
    extract_text,
    make_user_message,
)
from travis.errors import TravisError
lazy from travis.actors import subagents


def to_custom_message(raw_message: Any) -> CustomMessage:
    if not isinstance(raw_message, CustomMessage):
        fields = {key: value for key, value in to_mapping(raw_message).items() if value is not None}
        custom_type, content = fields.get("customType", "extension"), fields.get("content", "")
        content = content if isinstance(content, str) else to_content_blocks(content)
        raw_message = CustomMessage(
            custom_type, content, bool(fields.get("display", True)), fields.get("details")
        )
    message: CustomMessage = to_frozen(raw_message, CustomMessage)
    return message


class ActionContext(ExtensionContext):
    def send_message(self, message: Any, options: Options = None) -> list[Message]:
        host, agent, options = self._host, self._agent, to_mapping(options)
        converted_message, delivery_mode = to_custom_message(message), options.get("deliverAs")
        if (call := current_call.get()) and converted_message.display:
            call.displayed_texts.append(extract_text(converted_message.content))

        async def deliver() -> list[Message]:
            if options.get("transient"):
                agent.emit(events.MessageStart(converted_message))
                agent.emit(events.MessageEnd(converted_message))
            elif delivery_mode == "nextTurn":
                host.next_turn_messages.append(converted_message)
            elif options.get("triggerTurn") or (delivery_mode and agent.is_turn_running):
                return await self._send(converted_message, delivery_mode)
            else:
                await agent.append_message(converted_message)
            return [converted_message]

        return list(to_mutable(host.await_on_trio(deliver)))

    def send_user_message(self, content: Any, options: Options = None) -> list[Message]:
        content_blocks, hooks = to_content_blocks(content), self._agent.hooks
        images = [block for block in content_blocks if isinstance(block, Image)]

        async def deliver() -> list[Message]:
            user_input = await hooks.input(
                UserInput(extract_text(content_blocks), images, "extension")
            )
            if not (user_input.text or user_input.images):
                return []
            message = make_user_message(user_input.text, user_input.images)
            return await self._send(message, to_mapping(options).get("deliverAs"))

        return list(to_mutable(self._host.await_on_trio(deliver)))

    async def _send(self, message: Message, delivery_mode: object) -> list[Message]:
        agent, call = self._agent, current_call.get()
        if_busy: IfBusy = "steer" if delivery_mode == "steer" else "follow_up"
        should_wait, start_index = (
            is_in_command() and not agent.is_busy,
            len(agent.session_state.messages),
        )
        reply_future = await agent.send([message], if_busy)
        if not (should_wait and call):
            return [message]
        call.reply = await reply_future.wait()
        return agent.session_state.messages[start_index:]

    def _run_when_idle[T](self, operation: Callable[[Agent], Awaitable[T]]) -> T | None:
        host, agent = self._host, self._agent

        async def run_after_idle() -> T:
            await agent.wait_until_not_busy()
            return await operation(agent)

        if is_in_command():
            return host.await_on_trio(run_after_idle)
        host.run_on_trio(lambda: host.start_background_task(run_after_idle))
        return None

    def _run_navigation(
        self, navigation_action: Callable[[Agent], Awaitable[str | None]]
    ) -> dict[str, Any] | None:
        return self._run_when_idle(lambda agent: run_navigation(agent, navigation_action))

    def compact(self, options: Options = None) -> Any:
        host, owner, options = self._host, self._extension, to_mapping(options)

        async def run_compaction(agent: Agent) -> Any:
            try:
                result: Any = await agent.compact(options.get("customInstructions"))
                callback = options.get("onComplete")
            except TravisError as error:
                if not (callback := options.get("onError")):
                    raise
                result = error
            if callback:
                await host.try_call(owner, "compact", callback, result)
            return None if isinstance(result, TravisError) else result

        return self._run_when_idle(run_compaction)

    def new_session(self, options: Options = None) -> Any:
        return self._run_navigation(navigation.start_new_session)

    def fork(self, entry_id: str, options: Options = None) -> Any:
        position = to_mapping(options).get("position", "before")
        return self._run_navigation(
            lambda agent: navigation.fork_session(agent, entry_id, position)
        )

    def navigate_tree(self, target_id: str, options: Options = None) -> Any:
        return self._run_navigation(
            lambda agent: navigate_with_options(agent, target_id, to_mapping(options))
        )

    def switch_session(self, session_path: Any, options: Options = None) -> Any:
        path = self._agent.config.cwd / os.path.expanduser(session_path)
        return self._run_navigation(lambda agent: navigation.resume_session(agent, path))

    def reload(self) -> None:
        self._run_when_idle(Agent.reload)

    def spawn_subagent(self, role: str, goal: str, options: Options = None) -> Any:
        host, options = self._host, to_mapping(options)

        async def run_spawn() -> object:
            with host.bypass_event_ordering():
                return await subagents.spawn(
                    host.agent,
                    role,
                    goal,
                    backend=options.get("backend", "internal"),
                    wait=options.get("wait", True),
                    timeout_seconds=options.get("timeoutSeconds"),
                    context_pack=options.get("contextPack", ""),
                )

        return to_json_data(host.await_on_trio(run_spawn))

    @dispatch_to_trio
    def list_subagents(self) -> Any:
        return to_json_data(subagents.list(self._agent))

    @dispatch_to_trio
    def get_subagent_result(self, task_id: str) -> Any:
        return to_json_data(subagents.result(self._agent, task_id))

    def cancel_subagent(self, task_id: str, reason: str | None = None) -> Any:
        return to_json_data(
            self._host.await_on_trio(partial(subagents.cancel, self._agent, task_id, reason or ""))
        )
