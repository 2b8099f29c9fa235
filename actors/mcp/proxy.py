"""The `mcp` tool and the lifetime of its connections. The SDK is imported on first use."""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import msgspec
import trio
lazy from mcp import Client

from travis.actors.agent import Agent
from travis.actors.commands.command import Command, CommandResult
from travis.actors.guards.tool_approval import DescribedTool
from travis.actors.mcp.config import McpServerConfig, expand_server_variables, load_servers
from travis.actors.mcp.schema import McpArguments
from travis.actors.tool_servers import (
    ToolServer,
    ToolServerManager,
    import_in_thread,
    spawn_stdio_server,
)
from travis.actors.tools.base import (
    ALL_EFFECTS,
    Tool,
    ToolError,
    Workspace,
    define_tool,
    text_result,
)
from travis.actors.types.tool_result import ToolResult
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.settings import Project
from travis.text import format_name_list
lazy from travis.actors.mcp.operations import ConnectionLostError, run_operation


class McpProxy(ToolServerManager):
    def __init__(self, project: Project) -> None:
        super().__init__(ErrorCode.MCP, project)
        self._connections: dict[str, ToolServer[Client]] = {}
        self._connection_locks: dict[str, trio.Lock] = defaultdict(trio.Lock)

    def load_definitions(self, project: Project) -> list[str]:
        self._servers, errors = load_servers(project)
        return errors

    def get_tools(self) -> list[Tool]:
        base_tool = define_tool("mcp", McpArguments, self._run_tool, ALL_EFFECTS)
        server_names = format_name_list([*self._servers], 50) or "none"
        description = f"{base_tool.spec.description} Servers: {server_names}."
        spec = msgspec.structs.replace(base_tool.spec, description=description)
        return [
            DescribedTool(spec, base_tool.run, base_tool.effects, describe=_describe_for_approval)
        ]

    def get_commands(self) -> list[Command]:
        async def show_status(agent: Agent, arguments: str) -> CommandResult:
            return CommandResult(self._format_status())

        return [Command("mcp", "", "Show the MCP servers", show_status)]

    def reset_session(self) -> None:
        super().reset_session()
        self._connections.clear()

    def _format_status(self) -> str:
        lines = []
        for name, server in self._servers.items():
            state = "not connected"
            if existing_connection := self._connections.get(name):
                state = (
                    "connected"
                    if existing_connection.is_alive
                    else f"lost. {existing_connection.failure}"
                )
            lines.append(f"{name} ({'stdio' if server.command else 'http'}): {state}")
        lines += self.problems
        return "\n".join(lines) or "No MCP server is configured, or the project is not trusted."

    async def _run_tool(self, args: McpArguments, workspace: Workspace) -> ToolResult:
        if not (name := args.server):
            return text_result(self._format_status())
        if name not in self._servers:
            raise ToolError(f"There is no usable server {name}.\n{self._format_status()}")
        async with self._connection_locks[name]:
            connection = await self._get_or_connect(name, args.operation == "reconnect", workspace)
        if args.operation == "reconnect":
            return text_result(f"Connected to {name}.")
        timeout_seconds = self._servers[name].request_timeout_ms / 1000
        unknown_outcome_note = ""
        if args.operation == "tools.call":
            unknown_outcome_note = " The call's outcome is unknown, and it was not retried."
        try:
            with trio.fail_after(timeout_seconds):
                return await connection.call_when_ready(
                    lambda client: run_operation(client, args, workspace)
                )
        except trio.TooSlowError:
            raise ToolError(
                f"{name} timed out after {timeout_seconds:g} s.{unknown_outcome_note}"
            ) from None
        except ToolError as error:
            if isinstance(error, ConnectionLostError):
                # Wait for the process to exit: its status and stderr explain the closed pipe.
                with trio.move_on_after(timeout_seconds if self._servers[name].command else 0):
                    await connection.wait_until_stopped()
                connection.stop(str(error))
            if connection.is_alive:
                raise
            raise ToolError(
                f"The connection to {name} was lost.{unknown_outcome_note} {connection.failure}"
            ) from None

    async def _get_or_connect(
        self, name: str, force_reconnect: bool, workspace: Workspace
    ) -> ToolServer[Client]:
        server = self._servers[name]
        if existing_connection := self._connections.get(name):
            if existing_connection.is_alive and not force_reconnect:
                return existing_connection
            if not (force_reconnect or server.reconnect.automatic):
                hint = "Use the operation `reconnect`; the server's state will be reset."
                raise ToolError(
                    f"The connection to {name} was lost. {hint} {existing_connection.failure}"
                )
            await existing_connection.close()
            del self._connections[name]
        for attempt in range(server.reconnect.max_attempts):
            await trio.sleep(server.reconnect.base_delay_ms / 1000 * attempt)
            connection = await self.start_server(name, _open_connection(server, workspace))
            try:
                await connection.call_when_ready(lambda client: trio.lowlevel.checkpoint())
                self._connections[name] = connection
                return connection
            except TravisError as error:
                failure = str(error)
            finally:
                if name not in self._connections:
                    connection.stop()
        raise ToolError(f"Cannot connect to {name}. {failure}")


async def _describe_for_approval(raw_arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the server and the operation. The arguments are omitted, as they may be private."""
    raw_arguments = McpArguments.normalize_arguments(
        {key: value for key, value in raw_arguments.items() if value is not None}
    )
    operation = (
        raw_arguments.get("operation", "tools.list") if "server" in raw_arguments else "status"
    )
    name = raw_arguments.get("name", "") if operation == "tools.call" else ""
    return {
        "server": raw_arguments.get("server", "all"),
        "operation": f"{operation} {name}".strip(),
    }


@asynccontextmanager
async def _open_connection(server: McpServerConfig, workspace: Workspace) -> AsyncIterator[Client]:
    processes = workspace.processes
    server = expand_server_variables(server, processes.env)
    if server.url and processes.sandbox and not processes.sandbox.policy.network:
        raise ToolError("Cannot reach an HTTP server: the sandbox has no network access.")
    async with AsyncExitStack() as stack:
        pipes = None
        if server.command:  # spawn first, so that the server starts while the SDK is imported
            argv, cwd = [server.command, *server.args], workspace.cwd / server.cwd
            pipes = await stack.enter_async_context(
                spawn_stdio_server(argv, cwd, processes, server.env)
            )
        transports = await import_in_thread("travis.actors.mcp.transports")
        yield await stack.enter_async_context(transports.connect_client(server, pipes))
