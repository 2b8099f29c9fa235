"""Tool definition, tool dispatch and the stdio transport, shared by both MCP servers."""

import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, cast

import msgspec
import trio
from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from travis import __version__
from travis.error_codes import ErrorCode
from travis.errors import TravisError, require

MAX_LINE_BYTES = 8 * 2**20
READ_ONLY_ANNOTATIONS = types.ToolAnnotations(read_only_hint=True, open_world_hint=False)


class McpTool(NamedTuple):
    definition: types.Tool
    arguments_type: type[msgspec.Struct]
    handler: Callable[[Any], Awaitable[object]]  # receives an instance of `arguments_type`


def define_tool[T: msgspec.Struct](
    name: str,
    arguments_type: type[T],
    handler: Callable[[T], Awaitable[object]],
    annotations: types.ToolAnnotations | None = None,
) -> McpTool:
    """Return a tool whose schema and description are `arguments_type`'s fields and docstring."""
    schema = msgspec.json.schema(arguments_type)["$defs"][arguments_type.__name__]
    for field in schema["properties"].values():
        if "anyOf" in field:  # an optional field: several providers reject a union
            field.update(
                next(variant for variant in field.pop("anyOf") if variant["type"] != "null")
            )
            del field["default"]
    definition = types.Tool(
        name=name,
        description=" ".join(schema.pop("description").split()),
        input_schema=schema,
        annotations=annotations,
    )
    return McpTool(definition, arguments_type, handler)


def make_server(
    tools: Iterable[McpTool],
    *,
    name: str,
    instructions: str,
    encode_result: Callable[[object], str],
    format_error: Callable[[TravisError | OSError], str],
) -> Server[Any]:
    """Return a server that validates each call's arguments and passes them to the tool's handler.

    `encode_result` converts a handler's result to the JSON of an object. `format_error` returns
    the text of a failed call; an unknown tool is `NOT_FOUND`, and bad arguments `INVALID_REQUEST`.
    """
    tools_by_name = {tool.definition.name: tool for tool in tools}

    async def list_tools(context: ServerRequestContext[Any], _: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[tool.definition for tool in tools_by_name.values()])

    async def call_tool(
        context: ServerRequestContext[Any], call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            require(
                call.name in tools_by_name,
                ErrorCode.NOT_FOUND,
                f"Unknown tool {call.name!r}. The tools are {', '.join(tools_by_name)}.",
            )
            tool = tools_by_name[call.name]
            arguments = _parse_arguments(call.arguments or {}, tool.arguments_type)
            text = encode_result(await tool.handler(arguments))
        except (TravisError, OSError) as error:
            error_content = types.TextContent(text=format_error(error))
            return types.CallToolResult(content=[error_content], is_error=True)
        return types.CallToolResult(
            content=[types.TextContent(text=text)], structured_content=msgspec.json.decode(text)
        )

    return Server(
        name,
        version=__version__,
        instructions=instructions,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


def _parse_arguments[T](arguments: dict[str, Any], arguments_type: type[T]) -> T:
    # Models send null for an omitted argument, and JSON Schema counts 200.0 as an integer.
    provided_arguments = {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in arguments.items()
        if value is not None
    }
    try:
        return msgspec.convert(provided_arguments, arguments_type)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise TravisError(ErrorCode.INVALID_REQUEST, str(error)) from None


async def serve_stdio(server: Server[Any]) -> None:
    """Run `server` on stdin and stdout until stdin is closed."""

    async def read_lines() -> AsyncIterator[str]:
        # The SDK's reader cannot be cancelled, so it would block the exit after a signal.
        read_line = partial(sys.stdin.buffer.readline, MAX_LINE_BYTES)
        while line := await trio.to_thread.run_sync(read_line, abandon_on_cancel=True):
            yield line.decode(errors="replace")

    async with stdio_server(cast(Any, read_lines())) as (read_stream, write_stream):
        await server.run(read_stream, write_stream, server.create_initialization_options())
