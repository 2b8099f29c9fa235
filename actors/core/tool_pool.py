"""Tool actors: a pool that serves one mailbox, so a crash fails only the call that caused it."""

from collections.abc import Callable

import msgspec

from travis.actors.providers.response_builder import UNPARSED_ARGUMENTS_KEY
from travis.actors.tools.base import Tool, Workspace, ignore_progress, text_result
from travis.actors.tools.image_resize import resize_images
from travis.actors.types.messages import Text, ToolCall
from travis.actors.types.tool_result import ToolResult
from travis.errors import TravisError
from travis.mailbox.actor_mailbox import Mailbox, Request
from travis.redact import redact_value, register_project_secrets
from travis.supervisor.restart_policy import RestartPolicy
from travis.supervisor.tree import CrashReport, Supervisor, make_actor_spec
from travis.text import replace_surrogates

MAX_CONCURRENT_TOOLS = 8


class ToolRequest(Request[ToolResult], frozen=True):
    tool: Tool
    call: ToolCall
    on_update: Callable[[ToolResult], object] = ignore_progress


def create_tool_pool(
    mailbox: Mailbox[ToolRequest], workspace: Workspace, on_crash: Callable[[CrashReport], object]
) -> Supervisor:
    async def handle_request(request: ToolRequest) -> ToolResult:
        call_workspace = msgspec.structs.replace(
            workspace,
            call_id=request.call.id,
            report_progress=lambda partial_result: request.on_update(
                _sanitize_result(partial_result)
            ),
        )
        result = await _run_tool(request, call_workspace)
        register_project_secrets(workspace.cwd)  # a dotenv file may have changed meanwhile
        content = await resize_images(result.content, workspace.project, strict=False)
        if notifications := workspace.processes.drain_exit_notifications():
            content.append(Text(notifications))
        return _sanitize_result(msgspec.structs.replace(result, content=content))

    pool = [
        make_actor_spec(f"tool-{index + 1}", mailbox, handle_request)
        for index in range(MAX_CONCURRENT_TOOLS)
    ]
    return Supervisor("tools", pool, RestartPolicy(intensity=4 * MAX_CONCURRENT_TOOLS), on_crash)


def _sanitize_result(result: ToolResult) -> ToolResult:
    content = [
        Text(replace_surrogates(block.text)) if isinstance(block, Text) else block
        for block in result.content
    ]
    return redact_value(msgspec.structs.replace(result, content=content))


async def _run_tool(request: ToolRequest, workspace: Workspace) -> ToolResult:
    arguments = request.call.arguments
    if UNPARSED_ARGUMENTS_KEY in arguments:
        return text_result(
            "Not run: the arguments are truncated or are not a JSON object.", is_error=True
        )
    try:
        return await request.tool.run(arguments, workspace)
    except (TravisError, OSError) as error:
        return text_result(str(error), is_error=True)
