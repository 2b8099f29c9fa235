"""`/agents`, `/delegate`, `/cancel-agent` and `/subagents`."""

from travis.actors import subagents
from travis.actors.agent import Agent
from travis.actors.commands.command import Choice, Command, CommandResult, split_first_token
from travis.actors.hooks import TurnSetup
from travis.actors.prompts.user_input import expand_mentions
from travis.actors.subagents import roles
from travis.actors.subagents.formatting import format_report
from travis.actors.subagents.manager import SubagentManager
from travis.actors.subagents.records import Backend, SubagentRecord, SubagentRequest
from travis.actors.subagents.tool_arguments import DELEGATION_SKILL_NAME
from travis.actors.types.messages import CustomMessage, make_user_message
from travis.error_codes import ErrorCode
from travis.errors import TravisError

_AGENTS_USAGE = "[status | inspect ID | steer ID TEXT | cancel ID]"
_DELEGATE_USAGE = "[--codex] ROLE TASK"
_MAX_REPORT_LENGTH = 12_000


async def _handle_agents(agent: Agent, arguments: str) -> CommandResult:
    action, rest = split_first_token(arguments)
    task_id, text = split_first_token(rest)
    if action in ("", "status"):
        records = subagents.list(agent)
        choices = [
            Choice(record.format_summary(), f"/agents inspect {record.task_id}")
            for record in records
        ]
        summaries = [{"taskId": r.task_id, "role": r.role, "status": r.status} for r in records]
        return CommandResult(
            "" if records else "This session has no subagents.", summaries, choices
        )
    if action == "inspect" and task_id:
        return CommandResult(format_report(subagents.result(agent, task_id), _MAX_REPORT_LENGTH))
    if action == "steer" and text:
        record = agent.get_component(SubagentManager).steer(task_id, text)
        return CommandResult(f"{record.task_id} reads it after its current step.")
    if action == "cancel" and task_id:
        return await _handle_cancel_agent(agent, rest)
    raise TravisError(ErrorCode.USAGE, f"Use /agents {_AGENTS_USAGE}.")


async def _handle_cancel_agent(agent: Agent, arguments: str) -> CommandResult:
    task_id, reason = split_first_token(arguments)
    if not task_id:
        raise TravisError(ErrorCode.USAGE, "Use /cancel-agent ID [REASON].")
    return CommandResult(
        (
            await subagents.cancel(agent, task_id, reason or "The user cancelled it.")
        ).format_summary()
    )


async def _handle_delegate(agent: Agent, arguments: str) -> CommandResult:
    """Start a subagent. With a UI it runs in the background, so that the user can steer it."""
    token, rest = split_first_token(arguments)
    backend: Backend = "codex" if token == "--codex" else "internal"
    role, task = split_first_token(rest) if backend == "codex" else (token, rest)
    if not task:
        raise TravisError(ErrorCode.USAGE, f"Use /delegate {_DELEGATE_USAGE}.")
    subagent_manager, screen = agent.get_component(SubagentManager), agent.config.screen
    request = SubagentRequest(role, expand_mentions(task, agent.config.cwd)[0], backend)

    async def append_report(record: SubagentRecord) -> None:
        text = f"I gave a subagent this task: {task}\n\n{format_report(record, _MAX_REPORT_LENGTH)}"
        await agent.append_message(
            CustomMessage("travis234.subagent", text, details=record.details())
        )

    record = await subagent_manager.start(request, append_report if screen.has_ui else None)
    if screen.has_ui:
        return CommandResult(f"Started {record.task_id}. /agents shows it.", record.details())
    await subagent_manager.wait_or_cancel(record.task_id)
    await append_report(record)
    if record.status != "completed":
        raise TravisError(ErrorCode.SUBAGENT_FAILED, format_report(record, _MAX_REPORT_LENGTH))
    return CommandResult(format_report(record, _MAX_REPORT_LENGTH), record.details())


async def _handle_subagents(agent: Agent, arguments: str) -> CommandResult:
    if (skill := agent.resources.skills.get(DELEGATION_SKILL_NAME)) is None:
        raise TravisError(ErrorCode.NOT_FOUND, f"The skill {DELEGATION_SKILL_NAME} is not loaded.")
    if arguments:
        request, images = expand_mentions(arguments, agent.config.cwd)
        return CommandResult(prompt=make_user_message(skill.render_prompt(request), images))
    handlers = agent.hooks.turn_setup

    async def prepend_skill_once(turn_setup: TurnSetup) -> TurnSetup:
        handlers.remove(prepend_skill_once)
        turn_setup.messages.insert(0, make_user_message(skill.render_prompt("")))
        return turn_setup

    handlers[:] = [
        *(
            handler
            for handler in handlers
            if handler.__qualname__ != prepend_skill_once.__qualname__
        ),
        prepend_skill_once,
    ]
    return CommandResult("Your next prompt can use subagents.")


def _complete_task_ids(agent: Agent, prefix: str) -> list[str]:
    return [record.task_id for record in subagents.list(agent)]


def _complete_actions(agent: Agent, prefix: str) -> list[str]:
    completions = (
        f"{action} {task_id}"
        for task_id in _complete_task_ids(agent, "")
        for action in ("inspect", "steer", "cancel")
    )
    return ["status", *completions]


def _complete_roles(agent: Agent, prefix: str) -> list[str]:
    return sorted({"reviewer", "worker", *roles.describe_roles(agent.config.project)})


SUBAGENT_COMMANDS = [
    Command(
        "agents",
        _AGENTS_USAGE,
        "Show, steer or cancel subagents",
        _handle_agents,
        _complete_actions,
    ),
    Command(
        "delegate", _DELEGATE_USAGE, "Give a task to a subagent", _handle_delegate, _complete_roles
    ),
    Command(
        "cancel-agent", "ID [REASON]", "Cancel a subagent", _handle_cancel_agent, _complete_task_ids
    ),
    Command(
        "subagents",
        "[PROMPT]",
        "Let a prompt use subagents",
        _handle_subagents,
        allowed_in_prompts=True,
    ),
]
