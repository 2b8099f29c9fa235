"""Adapts an extension's `ToolDefinition` to the agent's `Tool`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import trio
lazy from jsonschema import Draft202012Validator, exceptions, validators
lazy from referencing import Registry

from travis.actors.extensions.actions import ActionContext
from travis.actors.extensions.handler_runner import HandlerRunner
from travis.actors.extensions.registry import Registration
from travis.actors.extensions.thread_bridge import (
    ExtensionError,
    describe_exception,
    truncate_arguments,
)
from travis.actors.extensions.types import (
    AbortSignal,
    ContentBlocks,
    ToolDefinition,
    to_content_blocks,
    to_json_data,
    to_mapping,
    to_mutable,
)
from travis.actors.guards.tool_approval import DescribedTool
from travis.actors.providers.types import ToolSpec
from travis.actors.tools import base
from travis.actors.tools.base import ALL_EFFECTS, Tool, ToolError, Workspace
from travis.actors.types.messages import Text, extract_text
from travis.actors.types.tool_result import ToolResult
from travis.text import truncate_to_line


def build_extension_tool(host: HandlerRunner, registration: Registration) -> Tool:
    tool: ToolDefinition = registration.value

    async def describe(arguments: dict[str, Any]) -> Mapping[str, Any]:
        def get_policy_context(policy_context: Callable[..., Any]) -> Mapping[str, Any]:
            return to_mapping(
                to_json_data(
                    registration.owner.manager.call_blocking(policy_context, to_mutable(arguments))
                )
            )

        if not tool.policy_context:
            return arguments
        return (
            await host.try_call(
                registration.owner, tool.name, get_policy_context, tool.policy_context
            )
            or arguments
        )

    return DescribedTool(
        ToolSpec(tool.name, tool.description, to_json_data({"type": "object", **tool.parameters})),
        partial(_run_tool, host, registration),
        tuple(effect for effect in ALL_EFFECTS if effect in (tool.effects or ())),
        tool.execution_mode == "sequential",
        describe=describe,
    )


def format_prompt_guidelines(tool: ToolDefinition) -> list[str]:
    """Return the lines that `tool` adds to the system prompt."""
    guidelines = tool.prompt_guidelines or ()
    snippet = [f"{tool.name}: {tool.prompt_snippet}"] if tool.prompt_snippet else []
    return [
        f"- {line}"
        for line in (*snippet, *([guidelines] if isinstance(guidelines, str) else guidelines))
    ]


async def _run_tool(
    host: HandlerRunner, registration: Registration, arguments: dict[str, Any], workspace: Workspace
) -> ToolResult:
    tool: ToolDefinition = registration.value
    signal, is_running = AbortSignal(), True

    def on_update(partial_result: object) -> None:
        result = _convert_result(partial_result)
        host.run_on_trio(lambda: is_running and workspace.report_progress(result))

    try:
        arguments = to_mutable(arguments)
        if tool.prepare_arguments:
            arguments = await host.loop_pool.run_in_thread(tool.prepare_arguments, arguments)
        if violation := await host.loop_pool.run_in_thread(
            _find_schema_violation, tool.parameters, arguments
        ):
            raise ToolError(f"Wrong arguments for {tool.name}: {violation}")
        execute_args = (
            workspace.call_id,
            arguments,
            signal,
            on_update,
            ActionContext(registration.owner, signal),
        )
        return_value = await host.loop_pool.run_in_thread(
            tool.execute, *truncate_arguments(tool.execute, *execute_args)
        )
        result = await host.loop_pool.run_in_thread(_convert_result, return_value)
    except ExtensionError as failure:
        raise ToolError(f"{tool.name} failed. {describe_exception(failure)}") from None
    except trio.Cancelled:
        signal.abort()
        raise
    finally:
        is_running = False
    host.agent.tools.enable(to_mapping(return_value).get("added_tool_names") or ())
    return await truncate_result(result, workspace)


async def truncate_result(result: ToolResult, workspace: Workspace) -> ToolResult:
    text = extract_text(result.content)
    if (truncated_text := await base.truncate_to_artifact(text, workspace)) == text:
        return result
    content: ContentBlocks = [
        Text(truncated_text),
        *(block for block in result.content if not isinstance(block, Text)),
    ]
    return ToolResult(content, result.details, result.is_error, result.terminate)


def _find_schema_violation(schema: dict[str, Any], arguments: Any) -> str | None:
    # With an empty registry, a `$ref` is never fetched.
    validator = validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    error = exceptions.best_match(validator.iter_errors(arguments))
    return f"{truncate_to_line(error.message, 500)} (at {error.json_path})." if error else None


def _convert_result(return_value: object) -> ToolResult:
    fields = (
        {"content": return_value} if isinstance(return_value, str) else to_mapping(return_value)
    )
    if "content" not in fields:
        raise TypeError(f"a tool returns an AgentToolResult, not {type(return_value).__name__}")
    content, details = to_content_blocks(fields["content"]), to_json_data(fields.get("details"))
    return ToolResult(content, details, bool(fields.get("isError")), bool(fields.get("terminate")))
