"""The actions of the `lsp` tool: send each request, and format its result for the model."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from lsprotocol import types

from travis.actors.lsp import edits
from travis.actors.lsp.client import LspClient
from travis.actors.lsp.handles import MAX_HANDLES, HandleStore
from travis.actors.lsp.positions import SourceFile, convert_uri_to_path, format_display_path
from travis.actors.lsp.schema import LspArguments, Point
from travis.actors.tools.base import ToolError, Workspace
from travis.errors import TravisError
from travis.text import format_count, truncate_to_line

_SEVERITY_NAMES = {kind.value: kind.name.lower() for kind in types.DiagnosticSeverity}
_SYMBOL_KIND_NAMES = {kind.value: kind.name.lower() for kind in types.SymbolKind}


class PendingCodeAction(msgspec.Struct, frozen=True):
    """A listed code action. It is valid only for the same `client` and `generation`."""

    action: types.CodeAction
    path: Path
    client: LspClient
    generation: int


class LspQuery(msgspec.Struct, frozen=True):
    args: LspArguments
    client: LspClient
    path: Path
    workspace: Workspace
    code_actions: HandleStore[PendingCodeAction]
    previews: HandleStore[list[edits.FileChange]]

    @property
    def document(self) -> types.TextDocumentIdentifier:
        return types.TextDocumentIdentifier(self.path.as_uri())

    def get_position(self, point: Point | None = None) -> types.Position:
        line, character = (point.line, point.character) if point else self.args.position
        if line >= (line_count := self.client.documents[self.path].source.line_count):
            raise ToolError(
                f"line={line} is out of range: the last line of {self.args.path} is "
                f"{line_count - 1}, counting from 0."
            )
        return types.Position(line, character)

    async def send_request(self, capability: str, method: str, params: object) -> Any:
        if self.client.capabilities.get(f"{capability}Provider") in (None, False):
            raise ToolError(f"{self.client.definition.name} does not support {self.args.action}.")
        return await self.client.send_request(method, params)


async def run_query(query: LspQuery, source: SourceFile) -> str:
    await query.client.open_document(query.path, source)
    was_indexing = query.client.is_indexing
    text = await _ACTION_HANDLERS[query.args.action](query)
    if was_indexing:
        text += "\n[The server may still be indexing the project, so this may be incomplete.]"
    return text


def _format_position(position: types.Position) -> str:
    return f"{position.line}:{position.character}"


async def _get_diagnostics(query: LspQuery) -> str:
    document = await query.client.update_diagnostics(query.path)
    if document.diagnostics is None:
        return "The server has published no diagnostics: the file is clean, or not checked yet."
    diagnostics = sorted(
        document.diagnostics,
        key=lambda diagnostic: (diagnostic.severity or 1, diagnostic.range.start),
    )
    text = "\n".join(map(_format_diagnostic, diagnostics)) or "No diagnostics."
    if not document.has_current_diagnostics:
        text += "\n[The server has published no diagnostics since files last changed.]"
    return text


def _format_diagnostic(diagnostic: types.Diagnostic) -> str:
    severity = _SEVERITY_NAMES.get(diagnostic.severity or 1)
    text = f"{_format_position(diagnostic.range.start)} {severity}: {diagnostic.message}"
    return text if diagnostic.code is None else f"{text} [{diagnostic.code}]"


async def _list_symbols(query: LspQuery) -> str:
    if query.args.path:
        params = types.DocumentSymbolParams(query.document)
        response = await query.send_request(
            "documentSymbol", types.TEXT_DOCUMENT_DOCUMENT_SYMBOL, params
        )
    else:
        workspace_params = types.WorkspaceSymbolParams(query.args.query)
        response = await query.send_request(
            "workspaceSymbol", types.WORKSPACE_SYMBOL, workspace_params
        )
    return "\n".join(_format_symbols(query, response or (), ""))


def _format_symbols(query: LspQuery, symbols: Iterable[Any], indent: str) -> Iterator[str]:
    for symbol in symbols:
        label = f"{_SYMBOL_KIND_NAMES.get(symbol.kind, 'symbol')} {symbol.name}"
        if isinstance(symbol, types.DocumentSymbol):
            yield f"{indent}{_format_position(symbol.selection_range.start)} {label}"
            yield from _format_symbols(query, symbol.children or (), indent + "  ")
        else:
            location = _format_uri(query, symbol.location.uri)
            if span := getattr(symbol.location, "range", None):
                location += f":{_format_position(span.start)}"
            yield f"{location} {label}"


def _format_uri(query: LspQuery, uri: str) -> str:
    return (
        format_display_path(convert_uri_to_path(uri), query.workspace.cwd.resolve())
        if uri.startswith("file:")
        else uri
    )


async def _get_hover(query: LspQuery) -> str:
    response = await query.send_request(
        "hover", types.TEXT_DOCUMENT_HOVER, types.HoverParams(query.document, query.get_position())
    )
    contents = response.contents if response else []
    parts = contents if isinstance(contents, list | tuple) else [contents]
    texts = (str(getattr(part, "value", part)) for part in parts if part)
    return "\n\n".join(texts).strip() or _format_empty_result(query)


async def _find_definition(query: LspQuery) -> str:
    params = types.DefinitionParams(query.document, query.get_position())
    return _format_locations(
        query, await query.send_request("definition", types.TEXT_DOCUMENT_DEFINITION, params)
    )


async def _find_references(query: LspQuery) -> str:
    params = types.ReferenceParams(
        types.ReferenceContext(True), query.document, query.get_position()
    )
    return _format_locations(
        query, await query.send_request("references", types.TEXT_DOCUMENT_REFERENCES, params)
    )


def _format_locations(query: LspQuery, response: Any) -> str:
    @cache
    def read_source(name: str) -> SourceFile:
        try:
            return SourceFile.read(query.workspace.resolve_path(name))
        except TravisError, OSError, UnicodeError:
            return SourceFile(b"")

    if isinstance(response, types.Location):
        response = [response]
    locations = {_unpack_location(query, location) for location in response or ()}
    lines = []
    for file_name, line_index, column in sorted(locations):
        source_line = truncate_to_line(read_source(file_name).get_line(line_index), 160)
        lines.append(f"{file_name}:{line_index}:{column} {source_line}")
    return "\n".join(lines) or _format_empty_result(query)


def _unpack_location(
    query: LspQuery, location: types.Location | types.LocationLink
) -> tuple[str, int, int]:
    """Return (file name, line, column) for the start of `location`."""
    if isinstance(location, types.Location):
        uri, start = location.uri, location.range.start
    else:
        uri, start = location.target_uri, location.target_selection_range.start
    return _format_uri(query, uri), start.line, start.character


def _format_empty_result(query: LspQuery) -> str:
    """Return a message that quotes the requested line, because models often count from 1."""
    position = query.get_position()
    line = query.client.documents[query.path].source.get_line(position.line)
    return f"Nothing at {_format_position(position)}. Counting from 0, that line is: {line[:200]!r}"


async def _preview_rename(query: LspQuery) -> str:
    params = types.RenameParams(query.document, query.get_position(), query.args.new_name)

    async def request_preview() -> str:
        edit = await query.send_request("rename", types.TEXT_DOCUMENT_RENAME, params)
        return _preview_edit(query, edit) if edit else _format_empty_result(query)

    try:
        return await request_preview()
    except edits.AmbiguousPositionError:
        return await request_preview()


async def _list_code_actions(query: LspQuery) -> str:
    start = query.get_position(query.args.start)
    span = types.Range(start, query.get_position(query.args.end) if query.args.end else start)
    diagnostics = (await query.client.update_diagnostics(query.path)).diagnostics or ()
    overlapping_diagnostics = [
        d for d in diagnostics if d.range.start <= span.end and span.start <= d.range.end
    ]
    params = types.CodeActionParams(
        query.document, span, types.CodeActionContext(overlapping_diagnostics)
    )
    response = await query.send_request("codeAction", types.TEXT_DOCUMENT_CODE_ACTION, params) or []
    lines = []
    for action in response[:MAX_HANDLES]:
        if isinstance(action, types.Command) or (
            action.command and not action.edit and action.data is None
        ):
            lines.append(f"(a server command, which cannot be applied) {action.title}")
        elif action.disabled:
            lines.append(f"(disabled: {action.disabled.reason}) {action.title}")
        else:
            token = query.code_actions.add(
                PendingCodeAction(action, query.path, query.client, query.client.generation)
            )
            lines.append(f"{token} {action.title}")
    if len(response) > MAX_HANDLES:
        lines.append(f"[{len(response) - MAX_HANDLES} more are omitted. Narrow the range.]")
    return "\n".join(lines) or "No code actions."


async def _preview_code_action(query: LspQuery) -> str:
    pending_action = query.code_actions.get(query.args.action_token)
    if (
        pending_action.client is not query.client
        or pending_action.generation != query.client.generation
    ):
        raise ToolError("Files have changed since that action was listed. Use code_actions again.")
    action = pending_action.action
    if not action.edit:
        action = await query.send_request("codeAction", types.CODE_ACTION_RESOLVE, action) or action
    if not action.edit:
        raise ToolError("That action is a server command, which cannot be previewed or applied.")
    preview = _preview_edit(query, action.edit)
    if action.command:
        preview += "\n[The action also has a server command, which will not be run.]"
    return preview


def _preview_edit(query: LspQuery, edit: types.WorkspaceEdit) -> str:
    if not (changes := edits.plan_changes(edit, query.client, query.workspace)):
        return "The edit would change nothing."
    token = query.previews.add(changes)
    file_count = format_count(len(changes), "file")
    heading = f"Would change {file_count}. To write it, apply previewToken {token}"
    return "\n".join([heading, *(change.format_diff() for change in changes)])


_ACTION_HANDLERS: dict[str, Callable[[LspQuery], Awaitable[str]]] = {
    "diagnostics": _get_diagnostics,
    "symbols": _list_symbols,
    "hover": _get_hover,
    "definition": _find_definition,
    "references": _find_references,
    "rename_preview": _preview_rename,
    "code_actions": _list_code_actions,
    "code_action_preview": _preview_code_action,
}
