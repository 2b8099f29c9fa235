"""The client's capabilities, and conversion between JSON and lsprotocol's types."""

from typing import Any

from lsprotocol import converters, types

from travis.actors.tools.base import ToolError
from travis.errors import unwrap_exception_group

_converter = converters.get_converter()

CLIENT_CAPABILITIES = types.ClientCapabilities(
    workspace=types.WorkspaceClientCapabilities(
        workspace_edit=types.WorkspaceEditClientCapabilities(document_changes=True),
        did_change_watched_files=types.DidChangeWatchedFilesClientCapabilities(True),
        symbol=types.WorkspaceSymbolClientCapabilities(),
        workspace_folders=True,
        configuration=True,
    ),
    text_document=types.TextDocumentClientCapabilities(
        synchronization=types.TextDocumentSyncClientCapabilities(did_save=True),
        hover=types.HoverClientCapabilities(content_format=[types.MarkupKind.Markdown]),
        document_symbol=types.DocumentSymbolClientCapabilities(
            hierarchical_document_symbol_support=True
        ),
        publish_diagnostics=types.PublishDiagnosticsClientCapabilities(version_support=True),
        diagnostic=types.DiagnosticClientCapabilities(),
        rename=types.RenameClientCapabilities(),
        code_action=types.CodeActionClientCapabilities(
            code_action_literal_support=types.ClientCodeActionLiteralOptions(
                types.ClientCodeActionKindOptions(list(types.CodeActionKind))
            ),
            data_support=True,
            resolve_support=types.ClientCodeActionResolveOptions(["edit"]),
        ),
    ),
    window=types.WindowClientCapabilities(work_done_progress=True),
)


def serialize_params(value: object) -> Any:
    return _converter.unstructure(value)


def parse_response(method: str, result: Any) -> Any:
    if result is None:
        return None
    if method == types.TEXT_DOCUMENT_CODE_ACTION:
        # lsprotocol misparses an action with both an edit and a command as a bare command.
        raw_actions = deserialize_value(result, list[dict[str, Any]])
        return [
            deserialize_value(raw_action, _get_action_class(raw_action))
            for raw_action in raw_actions
        ]
    response = {"jsonrpc": "2.0", "id": 0, "result": result}
    return deserialize_value(response, types.METHOD_TO_TYPES[method][1]).result


def _get_action_class(raw_action: dict[str, Any]) -> type:
    return types.Command if isinstance(raw_action.get("command"), str) else types.CodeAction


def deserialize_value(value: object, target_type: Any) -> Any:
    try:
        return _converter.structure(value, target_type)
    except Exception as error:  # lsprotocol's hooks raise arbitrary types for invalid input
        cause = repr(unwrap_exception_group(error))[:200]
        raise ToolError(f"The language server's response is malformed: {cause}") from None
