"""Classify an input line as a shell command, a slash command or a prompt, and process it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec
import trio

from travis.actors.agent import Agent
from travis.actors.commands.command import Command, CommandResult
from travis.actors.hooks import ShellCommand, UserInput
from travis.actors.prompts.user_input import compose_user_message, load_image_attachment
from travis.actors.tools.base import MAX_BYTES, MAX_LINES
from travis.actors.tools.bash import build_shell_argv
from travis.actors.tools.image_resize import resize_message_images
from travis.actors.types.messages import AssistantMessage, BashExecution, UserMessage
from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.redact import redact_registered_secrets, register_project_secrets
from travis.supervisor import process
from travis.text import replace_surrogates
lazy from travis.actors.commands.registry import CommandRegistry

# Input from a program may be untrusted, so it cannot run a shell or most slash commands.
InputSource = Literal["person", "argument", "program"]
_SETTLE_TIMEOUT_SECONDS = 3


async def interpret_input(
    agent: Agent,
    line: str,
    source: InputSource = "person",
    image_paths: Sequence[str | Path] = (),
    on_output: process.OutputSink = ignore,
) -> CommandResult:
    """Run the command in `line`, or build a prompt. The caller sends `CommandResult.prompt`.

    `on_output` receives each chunk of a shell command's output.
    """
    config, stripped_line, hooks = agent.config, line.lstrip(), agent.hooks
    cwd = config.cwd
    if not agent.is_busy:
        await hooks.settle(None)  # an extension may still be starting, and adding commands
    if stripped_line.startswith("!") and source == "person":
        exclude_from_context = stripped_line.startswith("!!")
        execution = await _run_shell(
            agent,
            stripped_line.removeprefix("!!" if exclude_from_context else "!").strip(),
            exclude_from_context,
            on_output,
        )
        exit_note = f"[Exit code {execution.exit_code}]" if execution.exit_code else ""
        return CommandResult(
            "\n".join(filter(None, [execution.output.rstrip("\n"), exit_note])), execution
        )
    images = [load_image_attachment(cwd / os.path.expanduser(path)) for path in image_paths]
    command_match = _find_command(agent, line, source)
    if not command_match or command_match[0].expands_to_prompt:
        origin: Literal["rpc", "interactive"] = "rpc" if source == "program" else "interactive"
        user_input = await hooks.input(UserInput(line, images, origin))
        if not user_input.text:
            return CommandResult()
        line, images = user_input.text, user_input.images
        command_match = _find_command(agent, line, source)
        command_match = (
            command_match if command_match and command_match[0].expands_to_prompt else None
        )
    if command_match and not command_match[0].expands_to_prompt:
        await _wait_for_turn_to_settle(agent)
    result = (
        await command_match[0].run(agent, command_match[1])
        if command_match
        else CommandResult(prompt=compose_user_message(line, cwd))
    )
    if result.prompt is None or isinstance(result.prompt.content, str):
        return result
    prompt = await resize_message_images(
        UserMessage([*result.prompt.content, *images]), config.project
    )
    return msgspec.structs.replace(result, prompt=prompt)


async def _wait_for_turn_to_settle(agent: Agent) -> None:
    """Wait for a turn that has shown its last reply but is still taking its checkpoint."""
    if agent.is_turn_running:
        match agent.session_state.messages:
            case [*_, AssistantMessage() as reply] if reply.failed or not reply.calls:
                with trio.move_on_after(_SETTLE_TIMEOUT_SECONDS):
                    await agent.wait_until_not_busy()


def _find_command(agent: Agent, line: str, source: InputSource) -> tuple[Command, str] | None:
    command_match = (
        agent.get_component(CommandRegistry).find(line.lstrip())
        if line.lstrip().startswith("/")
        else None
    )
    return (
        command_match
        if command_match and (source != "program" or command_match[0].allowed_in_prompts)
        else None
    )


async def _run_shell(
    agent: Agent, command: str, exclude_from_context: bool, on_output: process.OutputSink
) -> BashExecution:
    """Run the user's `command` with their credentials, even during a turn. Cancel to kill it."""
    if not command:
        raise TravisError(ErrorCode.USAGE, "Give a command after the !.")
    config, tail = agent.config, process.TailBuffer(MAX_BYTES)
    request = ShellCommand(command, exclude_from_context, build_shell_argv(config.project, command))
    shell_command = await agent.hooks.shell(request)
    if shell_command.result:
        await agent.append_message(shell_command.result)
        return shell_command.result

    def collect_output(data: bytes) -> None:
        tail(data)
        on_output(data)

    async def record_execution(exit_code: int | None) -> BashExecution:
        register_project_secrets(config.cwd)  # the command may have written a dotenv file
        lines = tail.get_redacted_text(is_complete=exit_code is not None).splitlines(keepends=True)
        message = BashExecution(
            redact_registered_secrets(replace_surrogates(command)),
            "".join(lines[-MAX_LINES:]),
            exit_code,
            cancelled=exit_code is None,
            truncated=tail.total_bytes > MAX_BYTES or len(lines) > MAX_LINES,
            exclude_from_context=exclude_from_context,
        )
        with trio.CancelScope(shield=True):
            await agent.append_message(message)
        return message

    try:
        exit_status = await process.run_process(
            shell_command.argv, cwd=config.cwd, env=config.env, stdout=collect_output
        )
    except BaseException as error:
        if not isinstance(error, Exception):
            await record_execution(None)
        raise
    return await record_execution(exit_status.exit_code)
