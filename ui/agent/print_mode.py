"""Print mode and JSON mode: run one prompt until the agent is idle."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from travis.actors.agent import Agent
from travis.actors.commands.command import CommandResult
from travis.actors.commands.input_parser import interpret_input
from travis.actors.core.model_actor import OUTAGE_DIAGNOSTICS
from travis.actors.guards.loop_detection import LoopDetector
from travis.actors.prompts.user_input import load_image_attachment
from travis.actors.types import events
from travis.actors.types.messages import (
    AssistantMessage,
    Text,
    UserMessage,
    extract_text,
    make_user_message,
)
from travis.errors import TravisError
from travis.redact import redact_registered_secrets
from travis.supervisor.tree import run_supervisor
from travis.text import truncate_to_line
from travis.ui.agent.countdown import show_countdown
from travis.ui.cli.output import print_stderr, print_stdout
lazy from travis.ui.sdk.serialization import (
    send_frame,
    serialize_message,
    serialize_session_identity,
    serialize_turn_result,
)


class PromptInput(msgspec.Struct, frozen=True):
    argument_text: str
    stdin_text: str  # untrusted: never parsed for commands or @file mentions
    image_paths: Sequence[Path]


async def _run_prompt(prompt_input: PromptInput, agent: Agent) -> AssistantMessage | CommandResult:
    agent.hooks.message.append(LoopDetector())
    async with run_supervisor(agent.tree), show_countdown(agent):
        outcome = await _interpret_input(prompt_input, agent)
        if outcome.prompt:
            await agent.send([outcome.prompt], "follow_up")
        if outcome.prompt or outcome.reply:
            return await agent.wait_until_idle() or outcome
        return outcome


async def _interpret_input(prompt_input: PromptInput, agent: Agent) -> CommandResult:
    if not prompt_input.argument_text:
        return CommandResult(
            prompt=make_user_message(
                prompt_input.stdin_text, map(load_image_attachment, prompt_input.image_paths)
            )
        )
    outcome = await interpret_input(
        agent, prompt_input.argument_text, "argument", prompt_input.image_paths
    )
    if not (
        prompt_input.stdin_text and outcome.prompt and isinstance(outcome.prompt.content, list)
    ):
        return outcome
    stdin_block = Text(redact_registered_secrets(f"<stdin>\n{prompt_input.stdin_text}\n</stdin>"))
    return CommandResult(prompt=UserMessage([*outcome.prompt.content, stdin_block]))


def _report_exit_status(reply: AssistantMessage) -> int:
    if reply.failed:
        print_stderr(f"travis234: {reply.error_message}")
        return (
            os.EX_TEMPFAIL
            if reply.diagnostics == OUTAGE_DIAGNOSTICS and "TRVS_EPISODE" in os.environ
            else 1
        )
    if reply.stop_reason == "length":
        print_stderr("travis234: the reply was cut off at the model's output limit.")
    return 0


async def run_print_mode(prompt_input: PromptInput, agent: Agent) -> int:
    reply = await _run_prompt(prompt_input, agent)
    if isinstance(reply, CommandResult):
        print_stdout(reply.format_text())
        return 0
    if not reply.failed and sys.stdout.isatty():
        print_stdout(extract_text(reply.content))
    elif not reply.failed:
        sys.stdout.buffer.write(extract_text(reply.content).encode() + b"\n")
    return _report_exit_status(reply)


async def run_json_mode(prompt_input: PromptInput, agent: Agent) -> int:
    def forward_event(event: events.Event) -> None:
        event_message = isinstance(event, events.MessageStart | events.MessageEnd) and event.message
        if isinstance(event_message, AssistantMessage):
            send_frame(
                {"type": event.__struct_config__.tag, "message": serialize_message(event_message)}
            )

    send_frame({"type": "session", "schemaVersion": 1, **serialize_session_identity(agent)})
    agent.subscribe(forward_event)
    try:
        reply = await _run_prompt(prompt_input, agent)
    except TravisError as error:
        send_frame({"type": "result", "stopReason": "error", "text": ""})
        print_stderr(f"travis234: {error}")
        return 1
    if isinstance(reply, CommandResult):
        send_frame({"type": "result", "stopReason": "stop", "text": reply.format_text()})
        return 0
    send_frame(
        {"type": "result", **serialize_turn_result(reply), "message": serialize_message(reply)}
    )
    return _report_exit_status(reply)


def print_step(event: events.Event) -> None:
    match event:
        case events.MessageEnd(message=AssistantMessage(calls=[_, *_]) as message):
            if text := extract_text(message.content).strip():
                print_stderr(text)
        case events.ToolStart():
            print_stderr(
                truncate_to_line(
                    f"> {event.tool_name} {msgspec.json.encode(event.args).decode()}", 100
                )
            )
        case events.ToolEnd(is_error=True):
            print_stderr(
                truncate_to_line(f"! {event.tool_name}: {extract_text(event.result.content)}", 100)
            )
        case events.CompactionStart():
            print_stderr("> compacting the conversation")
