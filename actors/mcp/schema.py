"""The argument schema of the `mcp` tool."""

from contextlib import suppress
from typing import Any, Literal

import msgspec

from travis.actors.tools.base import ToolArguments, ToolError
from travis.json_depth import check_json_depth

Operation = Literal[
    "tools.list",
    "tools.search",
    "tools.describe",
    "tools.call",
    "resources.list",
    "resources.read",
    "prompts.list",
    "prompts.get",
    "reconnect",
]
# Shorthand argument -> (operation, the field that receives its value).
_SHORTHAND_OPERATIONS = {
    "search": ("tools.search", "query"),
    "describe": ("tools.describe", "name"),
    "tool": ("tools.call", "name"),
}


class McpArguments(ToolArguments, frozen=True):
    """Use an MCP server. Find a tool with tools.list or tools.search (`query`), get its schema
    with tools.describe (`name`), then tools.call it (`name`, `arguments`). resources.read takes
    `resource`; prompts.get takes `prompt` and `arguments`. With no `server`, returns status."""

    server: str = ""
    operation: Operation = "tools.list"
    query: str = ""
    name: str = ""
    arguments: dict[str, Any] = msgspec.field(default_factory=dict)
    resource: str = ""
    prompt: str = ""

    @classmethod
    def normalize_arguments(cls, raw_arguments: dict[str, Any]) -> dict[str, Any]:
        raw_arguments = {
            key: value for key, value in raw_arguments.items() if value not in ("", {})
        }
        if len(shorthands := raw_arguments.keys() & _SHORTHAND_OPERATIONS) > 1:
            raise ToolError("Pass only one of `search`, `describe` and `tool`.")
        for shorthand in shorthands:
            operation, field = _SHORTHAND_OPERATIONS[shorthand]
            raw_arguments = {
                "operation": operation,
                field: raw_arguments[shorthand],
            } | raw_arguments
        if raw_arguments and "server" not in raw_arguments:
            raise ToolError("`server` is required.")
        if "operation" not in raw_arguments and raw_arguments.keys() - {"server"}:
            raise ToolError("`operation` is required.")
        if isinstance(
            arguments := raw_arguments.get("arguments", raw_arguments.get("args", {})), str
        ):
            with suppress(msgspec.DecodeError, RecursionError):
                arguments = msgspec.json.decode(check_json_depth(arguments))
        return raw_arguments | {"arguments": arguments}
