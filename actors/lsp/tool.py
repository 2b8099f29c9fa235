"""The `lsp` tool and the lifetime of its servers. lsprotocol is imported on the first query."""

import os
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import msgspec
import trio

from travis.actors.agent import Agent
from travis.actors.commands.command import Command, CommandResult
from travis.actors.guards.tool_approval import DescribedTool
from travis.actors.lsp.config import LanguageServerConfig, load_server_configs
from travis.actors.lsp.handles import HandleStore
from travis.actors.lsp.schema import LspArguments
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
    truncate_to_artifact,
)
from travis.actors.types.tool_result import ToolResult
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.settings import Project
from travis.text import format_name_list, replace_surrogates
lazy from travis.actors.lsp.actions import LspQuery, PendingCodeAction, run_query
lazy from travis.actors.lsp.client import LspClient, connect_client, iter_source_files
lazy from travis.actors.lsp.edits import FileChange, apply_changes
lazy from travis.actors.lsp.positions import SourceFile

_MAX_SERVERS = 3
_MAX_RESTARTS_PER_MINUTE = 2
ServerKey = tuple[str, Path]  # a server's name and root


class LanguageServers(ToolServerManager):
    def __init__(self, project: Project) -> None:
        super().__init__(ErrorCode.LSP, project)
        self._servers: dict[ServerKey, ToolServer[LspClient]] = {}  # least recently used first
        self._failure_times: dict[ServerKey, list[float]] = defaultdict(list)
        self._code_actions: HandleStore[PendingCodeAction] = HandleStore("action")
        self._previews: HandleStore[list[FileChange]] = HandleStore("preview")

    def load_definitions(self, project: Project) -> list[str]:
        self.definitions, errors = load_server_configs(project)
        return errors

    def get_tools(self) -> list[Tool]:
        tool_fields = msgspec.structs.asdict(
            define_tool("lsp", LspArguments, self._run_tool, ALL_EFFECTS, is_sequential=True)
        )
        return (
            [DescribedTool(**tool_fields, describe=self._describe_for_approval)]
            if self.definitions
            else []
        )

    async def _describe_for_approval(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return what an approval prompt shows. For `apply`, the diff replaces the token."""
        if arguments.get("action") != "apply":
            return arguments
        changes = self._previews.get(str(arguments.get("previewToken")))
        files = format_name_list([change.name for change in changes], 50)
        diff = "\n".join(change.format_diff() for change in changes)
        return {"action": "apply", "files": files, "diff": f"\n{diff}"}

    def get_commands(self) -> list[Command]:
        async def show_status(agent: Agent, arguments: str) -> CommandResult:
            if arguments not in ("", "status"):
                raise TravisError(ErrorCode.USAGE, "Use /lsp status.")
            return CommandResult(self._format_status())

        return [
            Command(
                "lsp", "status", "Show the language servers", show_status, lambda *_: ["status"]
            )
        ]

    def reset_session(self) -> None:
        super().reset_session()
        for mapping in (self._servers, self._code_actions.entries, self._previews.entries):
            mapping.clear()

    def _format_status(self) -> str:
        lines = []
        for definition in self.definitions:
            states = [
                f"running in {root}" if server.is_alive else f"failed. {server.failure}"
                for (name, root), server in self._servers.items()
                if name == definition.name
            ]
            label = f"{definition.name} ({', '.join(definition.extensions)})"
            lines += [f"{label}: {state}" for state in states or ["not started"]]
        return "\n".join([*lines, *self.problems]) or "The languageServers setting is empty."

    async def _run_tool(self, args: LspArguments, workspace: Workspace) -> ToolResult:
        if args.action == "status":
            return text_result(self._format_status())
        if args.action == "apply":
            return self._apply_preview(args.preview_token, workspace)
        if args.action == "rename_preview" and not args.new_name:
            raise ToolError("rename_preview needs `newName`.")
        await import_in_thread("travis.actors.lsp.actions")
        if args.action == "code_action_preview":
            paths = [str(self._code_actions.get(args.action_token).path)]
        elif args.path:
            paths = [args.path]
        elif args.action == "symbols" and args.query:
            paths = await trio.to_thread.run_sync(
                self._find_file_per_server, workspace.cwd.resolve()
            )
        else:
            alternative = " or `query`" if args.action == "symbols" else ""
            raise ToolError(f"{args.action} needs `path`{alternative}.")
        results = [await self._query_server(args, path, workspace) for path in paths]
        text = "\n".join(filter(None, results)) or "No symbols."
        return text_result(await truncate_to_artifact(replace_surrogates(text), workspace))

    def _find_file_per_server(self, cwd: Path) -> list[str]:
        """Return one source file per server: some search a project only while a file is open."""
        roots = dict(list(self._servers))
        server_roots = [(d, roots.get(d.name, cwd)) for d in self.definitions]
        first_files = [
            (root, next(iter_source_files(definition, root), ""))
            for definition, root in server_roots
        ]
        return [str(root / name) for root, name in first_files if name][:_MAX_SERVERS]

    async def _query_server(
        self, args: LspArguments, requested_path: str, workspace: Workspace
    ) -> str:
        path = workspace.resolve_path(requested_path).resolve()
        definition = next((d for d in self.definitions if d.get_language(path.name)), None)
        if definition is None:
            raise ToolError(
                f"No language server is configured for {requested_path}.\n{self._format_status()}"
            )
        source = SourceFile.read(path)
        root = definition.find_root(path, workspace.cwd.resolve())
        server = await self._get_or_start_server(definition, root, workspace)
        query_fields = (path, workspace, self._code_actions, self._previews)
        try:
            return await server.call_when_ready(
                lambda client: run_query(LspQuery(args, client, *query_fields), source)
            )
        except ToolError as error:
            raise error if server.is_alive else ToolError(f"{definition.name}: {error}") from None

    async def _get_or_start_server(
        self, definition: LanguageServerConfig, root: Path, workspace: Workspace
    ) -> ToolServer[LspClient]:
        key, now = (definition.name, root), trio.current_time()
        if (server := self._servers.get(key)) and not server.is_alive:
            recent_failures = [
                failure_time for failure_time in self._failure_times[key] if now - failure_time < 60
            ]
            if len(recent_failures) >= _MAX_RESTARTS_PER_MINUTE:
                raise ToolError(
                    f"{definition.name} keeps failing: it reached the limit of "
                    f"{_MAX_RESTARTS_PER_MINUTE} restarts per minute. {server.failure}"
                )
            self._failure_times[key] = [*recent_failures, now]
        self._servers.pop(key, None)
        if not (server and server.is_alive):
            running_keys = [
                other_key for other_key, other in self._servers.items() if other.is_alive
            ]
            if len(running_keys) >= _MAX_SERVERS:
                await self._servers.pop(running_keys[0]).close()
            server = await self.start_server(
                definition.name, _open_connection(definition, root, workspace)
            )
        self._servers[key] = server
        return server

    def _apply_preview(self, token: str, workspace: Workspace) -> ToolResult:
        changes = self._previews.get(token)
        del self._previews.entries[token]
        result = apply_changes(changes, workspace)
        details = msgspec.to_builtins(result)
        lines = [
            f"{state}: {format_name_list(details[state], 200)}"
            for state in ("changed", "restored", "unresolved")
            if details[state]
        ]
        text = "\n".join(filter(None, [result.error, *lines]))
        return text_result(text, details=details, is_error=bool(result.error))


@asynccontextmanager
async def _open_connection(
    definition: LanguageServerConfig, root: Path, workspace: Workspace
) -> AsyncIterator[LspClient]:
    argv = [os.path.expanduser(definition.command), *definition.args]
    async with (
        spawn_stdio_server(argv, root, workspace.processes, {}) as pipes,
        connect_client(definition, root, pipes) as client,
    ):
        yield client
