"""The argument schema of the `lsp` tool."""

from typing import Annotated, Literal

import msgspec

from travis.actors.tools.base import ToolArguments, ToolError

Index = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class Point(msgspec.Struct, frozen=True):
    line: Index
    character: Index


class LspArguments(ToolArguments, frozen=True, rename="camel"):
    """Query a language server. Lines and UTF-16 characters count from 0, in arguments and results.
    diagnostics takes `path`; symbols, `path` or `query`; hover, definition, references and
    rename_preview (with `newName`), `path`, `line` and `character`; code_actions, `path`, `start`
    and `end`; code_action_preview, `actionToken`. Only apply (`previewToken`) writes files."""

    action: Literal[
        "status",
        "diagnostics",
        "symbols",
        "hover",
        "definition",
        "references",
        "rename_preview",
        "code_actions",
        "code_action_preview",
        "apply",
    ]
    path: str = ""
    line: Index | None = None
    character: Index | None = None
    query: str = ""
    new_name: str = ""
    start: Point | None = None
    end: Point | None = None
    action_token: str = ""
    preview_token: str = ""

    @property
    def position(self) -> tuple[int, int]:
        if self.line is None or self.character is None:
            required_fields = (
                "`start`" if self.action == "code_actions" else "`line` and `character`"
            )
            raise ToolError(f"{self.action} needs {required_fields}.")
        return self.line, self.character
