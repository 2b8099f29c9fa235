"""The client of one running language server. It keeps the server in sync with the files on disk."""

import stat
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import trio
from lsprotocol import types

from travis import __version__
from travis.actors.jsonrpc import JsonRpcConnection, JsonRpcError, MethodNotFoundError
from travis.actors.lsp.config import LanguageServerConfig
from travis.actors.lsp.framing import ContentLengthFraming
from travis.actors.lsp.positions import SourceFile, convert_uri_to_path
from travis.actors.lsp.protocol import (
    CLIENT_CAPABILITIES,
    deserialize_value,
    parse_response,
    serialize_params,
)
from travis.actors.tools.base import ToolError
from travis.gitignore_walk import walk_unignored_paths

START_TIMEOUT_SECONDS = 10
REQUEST_TIMEOUT_SECONDS = 20
# A server may publish nothing for a clean file, or when the diagnostics have not changed.
FIRST_DIAGNOSTICS_TIMEOUT_SECONDS = 10
UPDATED_DIAGNOSTICS_TIMEOUT_SECONDS = 3
# Some servers publish syntax errors first, and the other diagnostics shortly afterwards.
DEBOUNCE_SECONDS = 0.4
_MAX_OPEN_DOCUMENTS = 64
_EXCLUDED_DIRECTORIES = (".git/", "node_modules/", ".venv/", "__pycache__/")
_CONTENT_MODIFIED_CODE = -32801


class OpenDocument(msgspec.Struct):
    source: SourceFile
    version: int = 1
    diagnostics: list[types.Diagnostic] | None = None
    has_current_diagnostics: bool = False  # published after the last change to any file


class LspClient:
    def __init__(
        self,
        definition: LanguageServerConfig,
        root: Path,
        server_stdin: trio.abc.SendStream,
        nursery: trio.Nursery,
    ) -> None:
        self.definition, self.root = definition, root
        self.connection = JsonRpcConnection(
            server_stdin,
            ContentLengthFraming(),
            nursery,
            on_notification=self._handle_notification,
            on_request=self._handle_request,
            cancel_method=types.CANCEL_REQUEST,
        )
        self.documents: dict[Path, OpenDocument] = {}
        self.generation = 0  # incremented whenever a file change is detected
        self.capabilities: dict[str, Any] = {}
        self._file_versions: dict[Path, tuple[int, int]] | None = None
        self._progress_tokens: set[object] = set()  # one for each running server task
        self._notification_event = trio.Event()
        self._is_warmed_up = False

    async def initialize(self) -> None:
        params = types.InitializeParams(
            CLIENT_CAPABILITIES,
            client_info=types.ClientInfo("travis", __version__),
            root_uri=self.root.as_uri(),
            workspace_folders=[types.WorkspaceFolder(self.root.as_uri(), self.root.name)],
        )
        options = {"initializationOptions": self.definition.initialization_options}
        with trio.move_on_after(START_TIMEOUT_SECONDS) as timeout_scope:
            response = await self._call(types.INITIALIZE, serialize_params(params) | options)
        if timeout_scope.cancelled_caught:
            raise ToolError(f"`initialize` timed out after {START_TIMEOUT_SECONDS} s.")
        if not (isinstance(response, dict) and isinstance(response.get("capabilities"), dict)):
            raise ToolError("The response to `initialize` is malformed: it has no `capabilities`.")
        self.capabilities = response["capabilities"]
        self._send_notification(types.INITIALIZED, types.InitializedParams())
        self.connection.send_notification(
            types.WORKSPACE_DID_CHANGE_CONFIGURATION, {"settings": {}}
        )

    async def send_request(self, method: str, params: object) -> Any:
        """Return the result of the request `method`, converted to lsprotocol's types."""
        with trio.move_on_after(REQUEST_TIMEOUT_SECONDS):
            return parse_response(method, await self._call(method, serialize_params(params)))
        raise ToolError(
            f"{self.definition.name}: {method} timed out after {REQUEST_TIMEOUT_SECONDS} s."
        )

    async def _call(self, method: str, params: object) -> Any:
        """Return the raw result of a request. Retry while the server is still indexing."""
        while True:
            try:
                return await self.connection.call(method, params)
            except JsonRpcError as error:
                if error.rpc_code != _CONTENT_MODIFIED_CODE:
                    raise ToolError(f"The request {method} failed: {error}") from None
            await trio.sleep(DEBOUNCE_SECONDS)

    async def open_document(self, path: Path, source: SourceFile) -> OpenDocument:
        """Notify the server of all changes on disk, open `path`, and wait for indexing."""
        await self._sync_file_changes()
        document = self.sync_document(path, source)
        while len(self.documents) > _MAX_OPEN_DOCUMENTS:
            self._close_document(next(iter(self.documents)))
        if not self._is_warmed_up:
            # Until it has indexed the project, a server finds references only in open files.
            await self.update_diagnostics(path)
            self._is_warmed_up = True
        await self._wait_until(lambda: not self._progress_tokens, REQUEST_TIMEOUT_SECONDS)
        return document

    @property
    def is_indexing(self) -> bool:
        has_no_diagnostics = all(
            document.diagnostics is None for document in self.documents.values()
        )
        return has_no_diagnostics or bool(self._progress_tokens)

    def has_stale_content(self, path: Path, data: bytes) -> bool:
        """Return whether the server's copy of `path` differs from `data`, the content on disk."""
        if document := self.documents.get(path):
            return document.source.data != data
        return (self._file_versions or {}).get(path) not in (None, _get_file_version(path))

    async def update_diagnostics(self, path: Path) -> OpenDocument:
        """Request the diagnostics of `path`, or wait until the server publishes them."""
        document = self.documents[path]
        if self.capabilities.get("diagnosticProvider") not in (None, False):
            params = types.DocumentDiagnosticParams(types.TextDocumentIdentifier(path.as_uri()))
            report = await self.send_request(types.TEXT_DOCUMENT_DIAGNOSTIC, params)
            document.diagnostics = list(getattr(report, "items", ()))
            document.has_current_diagnostics = True
        elif not document.has_current_diagnostics:
            is_first_report = document.diagnostics is None
            if not is_first_report:
                self._notify_document_change(path, document)  # triggers a new analysis
            timeout_seconds = (
                FIRST_DIAGNOSTICS_TIMEOUT_SECONDS
                if is_first_report
                else UPDATED_DIAGNOSTICS_TIMEOUT_SECONDS
            )
            if await self._wait_until(
                lambda: document.has_current_diagnostics and not self._progress_tokens,
                timeout_seconds,
            ):
                with trio.move_on_after(UPDATED_DIAGNOSTICS_TIMEOUT_SECONDS):
                    while await self._wait_for_notification(DEBOUNCE_SECONDS):
                        pass
        return document

    async def _sync_file_changes(self) -> None:
        previous_versions = self._file_versions
        current_versions = await trio.to_thread.run_sync(self._scan_files)
        self._file_versions = current_versions
        if previous_versions is None:
            previous_versions = current_versions
        change_types = types.FileChangeType
        changes = dict.fromkeys(
            previous_versions.keys() - current_versions.keys(), change_types.Deleted
        )
        changes |= {
            path: change_types.Changed if path in previous_versions else change_types.Created
            for path, file_version in current_versions.items()
            if previous_versions.get(path) != file_version
        }
        if changes:
            self._invalidate_diagnostics()
            events = [types.FileEvent(path.as_uri(), kind) for path, kind in changes.items()]
            params = types.DidChangeWatchedFilesParams(events)
            self._send_notification(types.WORKSPACE_DID_CHANGE_WATCHED_FILES, params)
        # Open the changed files: a server applies their text at once, but rereads the disk later.
        for path in dict.fromkeys([*self.documents, *[*changes][: _MAX_OPEN_DOCUMENTS // 2]]):
            try:
                self.sync_document(path, SourceFile.read(path))
            except ToolError, OSError:
                self._close_document(path)

    def _scan_files(self) -> dict[Path, tuple[int, int]]:
        paths = (self.root / name for name in iter_source_files(self.definition, self.root))
        return {path: file_version for path in paths if (file_version := _get_file_version(path))}

    def sync_document(self, path: Path, source: SourceFile) -> OpenDocument:
        if (document := self.documents.pop(path, None)) is None:
            document, language = OpenDocument(source), self.definition.get_language(path.name) or ""
            item = types.TextDocumentItem(path.as_uri(), language, document.version, source.text)
            self._send_notification(
                types.TEXT_DOCUMENT_DID_OPEN, types.DidOpenTextDocumentParams(item)
            )
        self.documents[path] = document
        if document.source.data != source.data:
            document.source = source
            self._invalidate_diagnostics()
            self._notify_document_change(path, document)
        return document

    def _notify_document_change(self, path: Path, document: OpenDocument) -> None:
        document.version += 1
        identifier = types.VersionedTextDocumentIdentifier(document.version, path.as_uri())
        content_change = types.TextDocumentContentChangeWholeDocument(document.source.text)
        change_params = types.DidChangeTextDocumentParams(identifier, [content_change])
        self._send_notification(types.TEXT_DOCUMENT_DID_CHANGE, change_params)
        save_params = types.DidSaveTextDocumentParams(types.TextDocumentIdentifier(path.as_uri()))
        self._send_notification(types.TEXT_DOCUMENT_DID_SAVE, save_params)

    def _close_document(self, path: Path) -> None:
        if self.documents.pop(path, None):
            identifier = types.TextDocumentIdentifier(path.as_uri())
            self._send_notification(
                types.TEXT_DOCUMENT_DID_CLOSE, types.DidCloseTextDocumentParams(identifier)
            )

    def _invalidate_diagnostics(self) -> None:
        self.generation += 1
        for document in self.documents.values():
            document.has_current_diagnostics = False

    def _send_notification(self, method: str, params: object) -> None:
        self.connection.send_notification(method, serialize_params(params))

    async def _wait_until(self, condition: Callable[[], object], timeout_seconds: float) -> bool:
        with trio.move_on_after(timeout_seconds):
            while not condition():
                await self._notification_event.wait()
        return bool(condition())

    async def _wait_for_notification(self, timeout_seconds: float) -> bool:
        event = self._notification_event
        return await self._wait_until(event.is_set, timeout_seconds)

    def _handle_notification(self, method: str, params: Any) -> None:
        match method, params:
            case types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS, _:
                with suppress(ToolError):
                    self._store_diagnostics(
                        deserialize_value(params, types.PublishDiagnosticsParams)
                    )
            case types.PROGRESS, {"token": str() | int() as token, "value": {"kind": kind}}:
                if kind == "end":
                    self._progress_tokens.discard(token)
                else:
                    self._progress_tokens.add(token)
            case _:
                return
        self._notification_event.set()
        self._notification_event = trio.Event()

    async def _handle_request(self, method: str, params: Any) -> object:
        match method, params:
            case types.WORKSPACE_CONFIGURATION, {"items": list(items)}:
                return [None] * len(items)
            case types.WORKSPACE_WORKSPACE_FOLDERS, _:
                return [{"uri": self.root.as_uri(), "name": self.root.name}]
            case types.WORKSPACE_APPLY_EDIT, _:
                return {"applied": False, "failureReason": "Edits must be previewed first."}
            case _ if method.startswith(("window/", "client/")):
                return None
        raise MethodNotFoundError

    def _store_diagnostics(self, params: types.PublishDiagnosticsParams) -> None:
        document = self.documents.get(convert_uri_to_path(params.uri))
        if document and params.version in (None, document.version):
            document.diagnostics, document.has_current_diagnostics = list(params.diagnostics), True


def iter_source_files(definition: LanguageServerConfig, root_directory: Path) -> Iterator[str]:
    return walk_unignored_paths(
        root_directory, definition.get_language, pruned_names=_EXCLUDED_DIRECTORIES
    )


def _get_file_version(path: Path) -> tuple[int, int] | None:
    """Return (ctime, size), or None unless `path` is a regular file.

    A symlink is not followed, because its target may be outside the sandbox.
    """
    with suppress(OSError):
        if stat.S_ISREG((stat_result := path.lstat()).st_mode):
            return stat_result.st_ctime_ns, stat_result.st_size
    return None


@asynccontextmanager
async def connect_client(
    definition: LanguageServerConfig, root: Path, pipes: trio.abc.Stream
) -> AsyncIterator[LspClient]:
    """Yield an initialized client of the server whose stdin and stdout are `pipes`."""

    async def read_output(connection: JsonRpcConnection) -> None:
        async for chunk in pipes:
            connection.receive_data(chunk)

    async with trio.open_nursery() as nursery:
        client = LspClient(definition, root, pipes, nursery)
        nursery.start_soon(read_output, client.connection)
        await client.initialize()
        yield client
        nursery.cancel_scope.cancel()
