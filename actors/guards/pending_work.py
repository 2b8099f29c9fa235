"""Reminds an unattended agent of its unread jobs and subagents before it finishes."""

from collections.abc import Callable, Mapping
from typing import Protocol

from travis.actors.hooks import Hooks, ToolUse
from travis.actors.tools.base import ToolError
from travis.actors.types.messages import AssistantMessage, CustomMessage, Message

REMINDER_MESSAGE_TYPE = "travis234.unfinished"


class SteerableAgent(Protocol):
    hooks: Hooks

    async def steer(self, message: Message, is_follow_up: bool = False) -> bool: ...


def register_pending_work_reminder(
    agent: SteerableAgent,
    get_pending_work: Callable[[], Mapping[str, str]],
    hint: str,
    *,
    unattended: bool,
    has_ui: bool,
) -> None:
    """Remind the model of unread results before it reports or stops.

    `get_pending_work` returns a summary line for each id whose result the model has not read.
    Each id causes only one reminder, because some jobs, such as servers, are meant to keep running.
    """
    reminded_ids: set[str] = set()

    def build_reminder() -> str:
        new_items = {id: line for id, line in get_pending_work().items() if id not in reminded_ids}
        reminded_ids.update(new_items)
        if not new_items:
            return ""
        return "\n".join(["You have not had the result of:", *new_items.values(), hint])

    async def check_before_report(tool_use: ToolUse) -> ToolUse:
        if unattended and tool_use.call.name == "report" and (text := build_reminder()):
            raise ToolError(f"Not reported. {text} If the result does not matter, report again.")
        return tool_use

    async def check_before_stop(message: Message) -> Message:
        is_final_reply = isinstance(message, AssistantMessage) and not (
            message.calls or message.failed
        )
        if is_final_reply and (unattended or not has_ui) and (text := build_reminder()):
            text += " If the result does not matter, give your whole answer again."
            await agent.steer(CustomMessage(REMINDER_MESSAGE_TYPE, text), is_follow_up=True)
        return message

    agent.hooks.tool_call.insert(0, check_before_report)
    agent.hooks.message.append(check_before_stop)
