"""The implementation of the subagent tools. Their schemas are in `tool_arguments`."""

import math

import trio

from travis.actors.agent import Agent
from travis.actors.subagents import roles, tool_arguments
from travis.actors.subagents.formatting import format_report, format_section_page
from travis.actors.subagents.manager import SubagentManager
from travis.actors.subagents.records import MAX_SUMMARY_LENGTH, SubagentRecord, SubagentRequest
from travis.actors.tools.base import ToolArguments, ToolError, Workspace, text_result
from travis.actors.types.tool_result import ToolResult

_MAX_SPAWNS_PER_TURN = 3
_MAX_LENGTH_BY_BUDGET = {"short": 1200, "medium": 6000, "long": 12_000}
_PROGRESS_INTERVAL_SECONDS = 0.25


async def run_subagent_tool(agent: Agent, args: ToolArguments, workspace: Workspace) -> ToolResult:
    subagent_manager = agent.get_component(SubagentManager)
    match args:
        case tool_arguments.SpawnArguments():
            return await _spawn_subagent(subagent_manager, args, workspace)
        case tool_arguments.WaitArguments():
            record = subagent_manager.find(args.task_id)
            with trio.move_on_after(
                math.inf if args.timeout_seconds is None else args.timeout_seconds
            ):
                await _wait_with_progress(subagent_manager, record, workspace)
            return _build_result(subagent_manager, record)
        case tool_arguments.GetResultArguments():
            return _build_result(subagent_manager, subagent_manager.find(args.task_id))
        case tool_arguments.CancelArguments():
            record = await subagent_manager.cancel(args.task_id, args.reason)
            subagent_manager.unread_task_ids.discard(record.task_id)
            return text_result(record.format_summary(), details=record.details())
        case tool_arguments.ExpandResultArguments():
            text = format_section_page(
                subagent_manager.find(args.task_id),
                args.section,
                args.offset,
                _MAX_LENGTH_BY_BUDGET[args.budget],
            )
            return text_result(text or "Nothing.")
    role_lines = [
        f"Role {name}: {description}"
        for name, description in roles.describe_roles(agent.config.project).items()
    ]
    subagent_lines = [record.format_summary() for record in subagent_manager.records.values()] or [
        "No subagents."
    ]
    return text_result("\n".join([*subagent_lines[-100:], *role_lines]))


async def _spawn_subagent(
    subagent_manager: SubagentManager, args: tool_arguments.SpawnArguments, workspace: Workspace
) -> ToolResult:
    if subagent_manager.turn_spawn_count >= _MAX_SPAWNS_PER_TURN:
        raise ToolError(
            f"One prompt can start {_MAX_SPAWNS_PER_TURN} subagents. Do the rest yourself."
        )
    request = SubagentRequest(
        args.role, args.goal, args.backend, args.timeout_seconds, args.context_pack
    )
    subagent_manager.turn_spawn_count += 1  # before any await, since calls run concurrently
    try:
        record = await subagent_manager.start(request)
    except Exception:
        subagent_manager.turn_spawn_count -= 1
        raise
    subagent_manager.unread_task_ids.add(record.task_id)
    if not args.wait:
        text = f"Started {record.task_id}. Get its result with wait_subagent."
        return text_result(text, details=record.details())
    await _wait_with_progress(subagent_manager, record, workspace)
    # Long enough that a typical answer needs no `expand_subagent_result` call.
    return _build_result(subagent_manager, record, _MAX_LENGTH_BY_BUDGET["medium"])


async def _wait_with_progress(
    subagent_manager: SubagentManager, record: SubagentRecord, workspace: Workspace
) -> None:
    reported_count = -1
    while not record.is_finished:
        if reported_count != (reported_count := record.tool_trace_count):
            workspace.report_progress(
                text_result("\n".join([record.format_summary(), *record.tool_trace[-5:]]))
            )
        with trio.move_on_after(_PROGRESS_INTERVAL_SECONDS):
            await subagent_manager.wait(record.task_id)


def _build_result(
    subagent_manager: SubagentManager, record: SubagentRecord, max_length: int = MAX_SUMMARY_LENGTH
) -> ToolResult:
    if record.is_finished:
        subagent_manager.unread_task_ids.discard(record.task_id)
    failed = record.is_finished and record.status != "completed"
    return text_result(format_report(record, max_length), details=record.details(), is_error=failed)
