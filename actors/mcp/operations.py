"""The operations of the `mcp` tool: send each request, and format its result for the model."""

import base64
import hashlib
import json
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from travis.actors.mcp.schema import McpArguments
from travis.actors.tools.base import ToolError, Workspace, truncate_to_artifact
from travis.actors.types.messages import Image, Text
from travis.actors.types.tool_result import ToolResult
from travis.text import replace_surrogates, truncate_to_line

_MAX_PAGES = 1000
_MAX_SEARCH_RESULTS = 20
_MAX_IMAGES = 8
_IMAGE_MIME_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_RESOURCE_ID_PREFIX = "mcp-resource-"
ResultParts = list[str | Image]


class ConnectionLostError(ToolError):
    """The connection closed, or the server no longer has the session."""


async def run_operation(client: Client, args: McpArguments, workspace: Workspace) -> ToolResult:
    is_error = False
    try:
        if args.operation == "tools.call":
            response = await client.call_tool(_require_argument(args, "name"), args.arguments)
            parts, is_error = _convert_call_result(response), response.is_error
        else:
            parts = await _READ_OPERATIONS[args.operation](client, args)
    except (ConnectionClosedError, SessionNotFoundError) as error:
        raise ConnectionLostError(str(error)) from None
    except MCPError as error:
        parts, is_error = [f"{args.server} returned an error: {error}"], True
    except (ValueError, RuntimeError) as error:  # the SDK raises these for an invalid response
        parts, is_error = [f"The response of {args.server} cannot be read: {error}"], True
    images = [part for part in parts if isinstance(part, Image)]
    texts = [part for part in parts if isinstance(part, str)]
    if images[_MAX_IMAGES:]:
        texts.append(f"[Only the first {_MAX_IMAGES} of {len(images)} images are shown.]")
    text = replace_surrogates("\n".join(texts)) or f"{args.server} returned no text."
    content: list[Text | Image] = [
        Text(await truncate_to_artifact(text, workspace)),
        *images[:_MAX_IMAGES],
    ]
    return ToolResult(content, {"server": args.server, "operation": args.operation}, is_error)


def _require_argument(args: McpArguments, field: str) -> str:
    if not (value := getattr(args, field)):
        raise ToolError(f"{args.operation} needs `{field}`.")
    return str(value)


async def _fetch_all_pages(
    fetch_page: Callable[..., Awaitable[Any]], field: str, key: str = "name"
) -> list[Any]:
    """Return the items in `field` of all pages, deduplicated by their attribute `key`.

    A faulty server may repeat a cursor or a page.
    """
    items: dict[str, Any] = {}
    cursor, visited_cursors = None, set[str | None]()
    while cursor not in visited_cursors:
        if len(visited_cursors) == _MAX_PAGES:
            raise ToolError(f"The server's list exceeds the limit of {_MAX_PAGES} pages.")
        visited_cursors.add(cursor)
        try:
            response = await fetch_page(cursor=cursor)
        except MCPError as error:
            if error.code == types.METHOD_NOT_FOUND:
                break
            raise
        items |= {getattr(item, key): item for item in getattr(response, field)}
        cursor = response.next_cursor
    return list(items.values())


def _format_line(label: str, description: str | None) -> str:
    return f"{label}: {truncate_to_line(description, 160)}" if description else label


def _format_tools(tools: Iterable[types.Tool]) -> ResultParts:
    return [_format_line(tool.name, tool.description) for tool in tools] or ["No tools."]


async def _list_tools(client: Client, args: McpArguments) -> ResultParts:
    parts = _format_tools(await _fetch_all_pages(client.list_tools, "tools"))
    if client.instructions:
        parts.append(f"Server instructions: {truncate_to_line(client.instructions, 2000)}")
    return parts


async def _search_tools(client: Client, args: McpArguments) -> ResultParts:
    query_terms = set(re.findall(r"[^\W_]+", _require_argument(args, "query").casefold()))

    def score_tool(tool: types.Tool) -> int:
        name, description = tool.name.casefold(), f"{tool.title or ''} {tool.description or ''}"
        name_match_count = sum(term in name for term in query_terms)
        description_match_count = sum(term in description.casefold() for term in query_terms)
        return 3 * name_match_count + description_match_count

    matches = sorted(
        filter(score_tool, await _fetch_all_pages(client.list_tools, "tools")),
        key=score_tool,
        reverse=True,
    )
    parts = _format_tools(matches[:_MAX_SEARCH_RESULTS])
    if len(matches) > _MAX_SEARCH_RESULTS:
        parts.append(f"[{len(matches) - _MAX_SEARCH_RESULTS} weaker matches are omitted.]")
    return parts


async def _describe_tool(client: Client, args: McpArguments) -> ResultParts:
    name = _require_argument(args, "name")
    for tool in await _fetch_all_pages(client.list_tools, "tools"):
        if tool.name == name:
            included_fields = {
                "name",
                "description",
                "input_schema",
                "output_schema",
                "annotations",
            }
            return [
                _encode_json(
                    tool.model_dump(include=included_fields, by_alias=True, exclude_none=True)
                )
            ]
    raise ToolError(f"{args.server} has no tool {name}. Use tools.search.")


def _compute_resource_id(args: McpArguments, resource: types.Resource) -> str:
    qualified_uri = replace_surrogates(f"{args.server}\0{resource.uri}")
    return _RESOURCE_ID_PREFIX + hashlib.sha256(qualified_uri.encode()).hexdigest()[:32]


async def _list_resources(client: Client, args: McpArguments) -> ResultParts:
    resources = await _fetch_all_pages(client.list_resources, "resources", "uri")
    templates = await _fetch_all_pages(
        client.list_resource_templates, "resource_templates", "uri_template"
    )
    lines: ResultParts = [
        _format_line(f"{_compute_resource_id(args, r)} {r.name}", r.description) for r in resources
    ]
    lines += [_format_line(f"{t.uri_template} (URI template)", t.description) for t in templates]
    return lines or ["No resources."]


async def _read_resource(client: Client, args: McpArguments) -> ResultParts:
    uri = _require_argument(args, "resource")
    if uri.startswith(_RESOURCE_ID_PREFIX):
        resources = await _fetch_all_pages(client.list_resources, "resources", "uri")
        uri = next((r.uri for r in resources if _compute_resource_id(args, r) == uri), "")
        if not uri:
            raise ToolError(f"{args.server} has no resource {args.resource}. Use resources.list.")
    return [_convert_block(contents) for contents in (await client.read_resource(uri)).contents]


async def _list_prompts(client: Client, args: McpArguments) -> ResultParts:
    def format_signature(prompt: types.Prompt) -> str:
        names = (
            argument.name if argument.required else f"{argument.name}?"
            for argument in prompt.arguments or ()
        )
        return f"{prompt.name}({', '.join(names)})"

    prompts = await _fetch_all_pages(client.list_prompts, "prompts")
    lines: ResultParts = [
        _format_line(format_signature(prompt), prompt.description) for prompt in prompts
    ]
    return lines or ["No prompts."]


async def _get_prompt(client: Client, args: McpArguments) -> ResultParts:
    arguments = {
        key: v if isinstance(v, str) else _encode_json(v) for key, v in args.arguments.items()
    }
    response = await client.get_prompt(args.name or _require_argument(args, "prompt"), arguments)
    return [part for m in response.messages for part in (f"[{m.role}]", _convert_block(m.content))]


def _convert_call_result(response: types.CallToolResult) -> ResultParts:
    parts = [_convert_block(block) for block in response.content]
    # A server that returns both should repeat the structured content in the text.
    has_text = any(isinstance(block, types.TextContent) for block in response.content)
    if response.structured_content is not None and not has_text:
        parts.append(_encode_json(response.structured_content))
    return parts


def _convert_block(block: object) -> str | Image:
    match block:
        case types.TextContent() | types.TextResourceContents():
            return block.text
        case types.BlobResourceContents(mime_type=str(mime_type)) if mime_type.startswith("text/"):
            return base64.b64decode(block.blob).decode(errors="replace")
        case types.EmbeddedResource():
            return _convert_block(block.resource)
        case types.ResourceLink():
            return _format_line(f"[resource {block.uri}] {block.name}", block.description)
        case (
            types.ImageContent(data=data, mime_type=mime_type)
            | types.AudioContent(data=data, mime_type=mime_type)
            | types.BlobResourceContents(blob=data, mime_type=mime_type)
        ):
            size_bytes = len(data) * 3 // 4
            if mime_type in _IMAGE_MIME_TYPES:
                return Image(data, mime_type)
            content_type = mime_type or "binary data"
            return f"[About {size_bytes:,} bytes of {content_type}, which cannot be shown.]"
    return f"[A {type(block).__name__}, which cannot be shown.]"


def _encode_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


_READ_OPERATIONS: dict[str, Callable[[Client, McpArguments], Awaitable[ResultParts]]] = {
    "tools.list": _list_tools,
    "tools.search": _search_tools,
    "tools.describe": _describe_tool,
    "resources.list": _list_resources,
    "resources.read": _read_resource,
    "prompts.list": _list_prompts,
    "prompts.get": _get_prompt,
}
