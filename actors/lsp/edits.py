"""Compute a language server's edits in memory, and apply them with rollback on failure."""

import difflib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from lsprotocol import types

from travis.actors.lsp.client import LspClient
from travis.actors.lsp.positions import SourceFile, convert_uri_to_path, format_display_path
from travis.actors.tools.base import ToolError, Workspace
from travis.actors.tools.edit import overwrite_file
from travis.text import format_name_list


class FileChange(msgspec.Struct, frozen=True):
    name: str
    before: bytes
    after: bytes

    def format_diff(self) -> str:
        old, new = (
            [line.decode("utf-8-sig") for line in data.splitlines()]
            for data in (self.before, self.after)
        )
        return "\n".join(difflib.unified_diff(old, new, self.name, self.name, n=1, lineterm=""))


class ApplyResult(msgspec.Struct):
    changed: list[str] = []
    restored: list[str] = []
    unresolved: list[str] = []  # changed, and the rollback failed
    error: str = ""


class AmbiguousPositionError(ToolError):
    """Columns may include a byte-order mark. The files are now open, so a retry is exact."""


def plan_changes(
    edit: types.WorkspaceEdit, client: LspClient, workspace: Workspace
) -> list[FileChange]:
    """Return the file changes that `edit` describes, without writing any."""
    changes: dict[Path, FileChange] = {}
    cwd, is_ambiguous = workspace.cwd.resolve(), False
    for uri, edits in _iter_document_edits(edit):
        path = convert_uri_to_path(uri).resolve()
        if not path.is_relative_to(cwd):
            raise ToolError(f"The edit changes {path}, which is outside the workspace.")
        name, previous_change = format_display_path(path, cwd), changes.get(path)
        source = (
            SourceFile(previous_change.after)
            if previous_change
            else SourceFile.read(workspace.resolve_path(name, True))
        )
        original_bytes = previous_change.before if previous_change else source.data
        if client.has_stale_content(path, original_bytes):
            raise ToolError(f"{name} changed during the request. Repeat the request.")
        # Some servers count the byte-order mark as a column in a file that they read from disk.
        edits_first_line = any(text_edit.range.start.line == 0 for text_edit in edits)
        if source.has_bom and edits_first_line and path not in client.documents:
            client.sync_document(path, source)
            is_ambiguous = True
        changes[path] = FileChange(name, original_bytes, source.apply_edits(edits))
    if is_ambiguous:
        raise AmbiguousPositionError(
            "The edit's columns are ambiguous because of a byte-order mark. Repeat the request."
        )
    return [change for _, change in sorted(changes.items()) if change.before != change.after]


def _iter_document_edits(
    edit: types.WorkspaceEdit,
) -> Iterator[tuple[str, Sequence[types.TextEdit]]]:
    if not edit.document_changes:
        yield from (edit.changes or {}).items()
    for document_change in edit.document_changes or ():
        if not isinstance(document_change, types.TextDocumentEdit):
            raise ToolError(
                f"The edit would {document_change.kind} a file. Only text can be edited."
            )
        if any(isinstance(text_edit, types.SnippetTextEdit) for text_edit in document_change.edits):
            raise ToolError("The edit is a snippet, which cannot be applied.")
        yield document_change.text_document.uri, document_change.edits  # type: ignore[misc]


def apply_changes(changes: Sequence[FileChange], workspace: Workspace) -> ApplyResult:
    """Write `changes`. If a write fails, restore the files that were already written."""
    paths = {change.name: workspace.resolve_path(change.name, writing=True) for change in changes}
    if stale_names := [c.name for c in changes if not _has_content(paths[c.name], c.before)]:
        raise ToolError(
            f"Nothing was written: {format_name_list(stale_names)} changed after the preview."
        )
    if read_only_names := [name for name, path in paths.items() if not os.access(path, os.W_OK)]:
        raise ToolError(f"Nothing was written: {format_name_list(read_only_names)} is read-only.")
    for index, change in enumerate(changes):
        try:
            overwrite_file(paths[change.name], change.after)
        except OSError as error:
            result = ApplyResult(error=f"Cannot write {change.name}: {error.strerror}.")
            for applied_change in changes[:index]:
                try:
                    overwrite_file(paths[applied_change.name], applied_change.before)
                    result.restored.append(applied_change.name)
                except OSError:
                    result.unresolved.append(applied_change.name)
            return result
    return ApplyResult(changed=list(paths))


def _has_content(path: Path, data: bytes) -> bool:
    return path.is_file() and not path.is_symlink() and path.read_bytes() == data
