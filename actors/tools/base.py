"""The types and helpers with which a tool is defined."""

from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import inspect

from travis.actors import artifacts
from travis.actors.processes.manager import ProcessManager
from travis.actors.providers.types import ToolSpec
from travis.actors.types.messages import Text
from travis.actors.types.tool_result import ToolResult
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.json_depth import JsonDepthError
from travis.paths import expand_user_path
from travis.redact import redact_registered_secrets
from travis.settings import Project

MAX_LINES = 2000
MAX_BYTES = 51_200
Effect = Literal["read", "write", "execute", "network"]
ALL_EFFECTS: tuple[Effect, ...] = ("read", "write", "execute", "network")
PositiveInt = Annotated[int, msgspec.Meta(ge=1)]


class ToolError(TravisError):
    """An expected tool failure, which the model receives as an error result."""

    def __init__(self, message: str) -> None:
        super().__init__(ErrorCode.TOOL_FAILED, message)


def ignore_progress(result: ToolResult) -> None:
    """Discard a progress report."""


class Workspace(msgspec.Struct, frozen=True):
    cwd: Path
    project: Project
    processes: ProcessManager
    artifact_scope: artifacts.ArtifactScope = msgspec.field(default_factory=artifacts.ArtifactScope)
    call_id: str = ""  # the id of the current tool call
    report_progress: Callable[[ToolResult], object] = ignore_progress  # shows a partial result

    def resolve_path(self, path_text: str, writing: bool = False) -> Path:
        """Return the absolute path for `path_text` from the model, checked against the sandbox."""
        if "\0" in path_text:
            raise ToolError("A path cannot contain a NUL character.")
        if writing and not self.cwd.is_dir():  # writing would create it again, empty
            raise ToolError(f"The workspace {self.cwd} no longer exists.")
        path = self.cwd / (
            expand_user_path(path_text) if path_text[:2] in ("~", "~/") else path_text
        )
        sandbox = self.processes.sandbox
        return sandbox.check_access(path, writing) if sandbox else path


def text_result(text: str, **options: Any) -> ToolResult:
    return ToolResult([Text(text)], **options)


class Tool(msgspec.Struct, frozen=True):
    spec: ToolSpec
    run: Callable[[dict[str, Any], Workspace], Awaitable[ToolResult]]
    effects: tuple[Effect, ...]
    is_sequential: bool = False  # earlier calls finish before it starts, and later ones wait for it


class ToolArguments(msgspec.Struct, frozen=True):
    """The base class of a tool's arguments. A subclass's docstring is the tool description."""

    @classmethod
    def normalize_arguments(cls, raw_arguments: dict[str, Any]) -> dict[str, Any]:
        """Return `raw_arguments` with common model mistakes corrected."""
        return raw_arguments


def define_tool[A: msgspec.Struct](
    name: str,
    arguments_type: type[A],
    run: Callable[[A, Workspace], Awaitable[ToolResult]],
    effects: tuple[Effect, ...],
    is_sequential: bool = False,
) -> Tool:
    async def validate_and_run(raw_arguments: dict[str, Any], workspace: Workspace) -> ToolResult:
        raw_arguments = {key: value for key, value in raw_arguments.items() if value is not None}
        try:
            normalized = (
                arguments_type.normalize_arguments(raw_arguments)
                if issubclass(arguments_type, ToolArguments)
                else raw_arguments
            )
            parsed_arguments = msgspec.convert(normalized, arguments_type, strict=False)
        except (msgspec.DecodeError, JsonDepthError) as error:
            raise ToolError(f"Wrong arguments for {name}: {error}.") from None
        return await run(parsed_arguments, workspace)

    description = " ".join((arguments_type.__doc__ or "").split())
    spec = ToolSpec(name, description, _build_json_schema(inspect.type_info(arguments_type)))
    return Tool(spec, validate_and_run, effects, is_sequential)


_SCALAR_TYPE_NAMES = {
    inspect.StrType: "string",
    inspect.IntType: "integer",
    inspect.FloatType: "number",
    inspect.BoolType: "boolean",
}


def _build_json_schema(type_info: inspect.Type) -> dict[str, Any]:
    """Return a JSON Schema without references or unions, which several providers reject."""
    match type_info:
        case inspect.Metadata():
            return _build_json_schema(type_info.type) | (type_info.extra_json_schema or {})
        case inspect.UnionType():
            return _build_json_schema(type_info.types[0])
        case inspect.LiteralType():
            return {"type": "string", "enum": list(type_info.values)}
        case inspect.ListType():
            return {"type": "array", "items": _build_json_schema(type_info.item_type)}
        case inspect.DictType():
            return {"type": "object"}
        case inspect.StructType():
            properties = {
                field.encode_name: _build_json_schema(field.type) for field in type_info.fields
            }
            required = [field.encode_name for field in type_info.fields if field.required]
            return {"type": "object", "properties": properties, "required": required}
    return {"type": _SCALAR_TYPE_NAMES[type(type_info)]}


async def truncate_to_artifact(text: str, workspace: Workspace, max_bytes: int = MAX_BYTES) -> str:
    """Return `text`, or its first `max_bytes` and the id of an artifact with all of it."""
    data = redact_registered_secrets(text).encode(errors="replace")
    *complete_lines, remainder = data[:max_bytes].split(b"\n", MAX_LINES)
    if len(data) <= max_bytes and (len(complete_lines) < MAX_LINES or not remainder):
        return text
    head = (b"\n".join(complete_lines) or remainder).decode(errors="ignore")
    try:
        artifact_id = await artifacts.save_artifact(workspace, [data], "result")
    except TravisError as error:
        return f"{head}\n[The end of {len(data):,} bytes is cut, and was not kept. {error}]"
    read_hint = f"read {artifact_id} with byte_offset={len(head.encode())}"
    return f"{head}\n[The end of {len(data):,} bytes is cut. For more, {read_hint}.]"


def make_listing_result(lines: Iterable[str], max_lines: int, empty_text: str) -> ToolResult:
    """Return up to `max_lines` of `lines` within `MAX_BYTES`, with a note if truncated."""
    retained_lines: list[str] = []
    size = 0
    for line in lines:
        size += len(line.encode(errors="replace")) + 1
        if len(retained_lines) == max_lines or size > MAX_BYTES:
            hint = "raise `limit`, or narrow it" if size <= MAX_BYTES else "narrow it"
            return text_result(
                "\n".join(
                    [*retained_lines, f"[Cut after {len(retained_lines)} lines. For more, {hint}.]"]
                )
            )
        retained_lines.append(line)
    return text_result("\n".join(retained_lines) or empty_text)
