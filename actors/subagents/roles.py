"""Typed roles: JSON files that restrict a subagent's tools and define its answer's schema."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from travis.actors.prompts.search_paths import get_search_paths, list_resource_files
from travis.actors.tools.base import ALL_EFFECTS, Effect, Tool
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import read_config, read_json_config
from travis.settings import Project
lazy from travis.actors.subagents.output_schema import find_schema_error

SUBAGENT_TOOLS = ("read", "grep", "find", "ls", "bash", "process", "tmux", "edit", "write")
UNTYPED_ROLE_TIMEOUT_SECONDS = 300
_NAME_PATTERN = r"^[a-z][a-z0-9_-]{0,63}\Z"
_MAX_FILE_LENGTH, _MAX_CONTEXT_LENGTH = 16_384, 32_768


class RoleDefinition(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(pattern=_NAME_PATTERN)]
    description: str = ""
    model_role: Literal["worker", "reviewer"] = "worker"
    allowed_tools: list[str] | None = None
    allowed_effects: list[Effect] | None = None
    can_spawn: bool = False  # accepted, like `max_depth`, but nesting is never allowed
    max_depth: Literal[0, 1] = 1
    skills: list[str] = []
    context: list[str] = []
    result_schema: dict[str, Any] | bool | None = None
    default_timeout_seconds: Annotated[int, msgspec.Meta(ge=1, le=3600)] = 1800
    artifact_policy: Literal["none", "declared", "declared_and_trace"] = "none"


class Role(msgspec.Struct, frozen=True):
    definition: RoleDefinition
    context_text: str = ""  # the text of its skills and context files

    def filter_tools(self, tools: Iterable[Tool], skill_tool_names: Iterable[str]) -> list[Tool]:
        definition = self.definition
        allowed_names = set(
            SUBAGENT_TOOLS if definition.allowed_tools is None else definition.allowed_tools
        )
        allowed_names = allowed_names.intersection(
            SUBAGENT_TOOLS, [*map(str.lower, skill_tool_names)] or SUBAGENT_TOOLS
        )
        allowed_effects = set(
            ALL_EFFECTS if definition.allowed_effects is None else definition.allowed_effects
        )
        # A tool that declares no effects may have any.
        return [
            t
            for t in tools
            if t.spec.name in allowed_names and allowed_effects >= {*(t.effects or ALL_EFFECTS)}
        ]


def list_role_files(project: Project) -> list[Path]:
    return [
        path
        for location in get_search_paths(project, "roles")
        for path in list_resource_files(location, ".json")
    ]


def describe_roles(project: Project) -> dict[str, str]:
    """Return each typed role's description, or the error in its file, by name."""
    descriptions: dict[str, str] = {}
    for path in list_role_files(project):
        try:
            definition = _parse_definition(path, read_json_config(path))
            descriptions.setdefault(definition.name, definition.description)
        except TravisError as error:
            descriptions.setdefault(path.stem, f"Unusable. {error}")
    return descriptions


def find_role(project: Project, requested_name: str) -> Role:
    """Return the role `requested_name`.

    An invalid role file raises, because the untyped fallback would have more permissions.
    """
    name = _slugify(requested_name)
    if not re.match(_NAME_PATTERN, name):
        raise TravisError(
            ErrorCode.INVALID_ROLE,
            f"Invalid role {requested_name[:80]!r}. Use a short name, such as reviewer or worker.",
        )
    first_error: TravisError | None = None
    for path in list_role_files(project):
        try:
            fields = read_json_config(path)
            if not isinstance(fields.get("name"), str):
                raise TravisError(ErrorCode.INVALID_ROLE, f"{path}: a role needs a `name`.")
        except TravisError as error:
            if _slugify(path.stem) == name:
                raise
            first_error = first_error or error
            continue
        if _slugify(fields["name"]) == name:
            return _load_role(path, _parse_definition(path, fields))
    if first_error:
        raise first_error
    model_role: Literal["worker", "reviewer"] = "reviewer" if name == "reviewer" else "worker"
    return Role(
        RoleDefinition(
            name, model_role=model_role, default_timeout_seconds=UNTYPED_ROLE_TIMEOUT_SECONDS
        )
    )


def _slugify(text: str) -> str:
    return "-".join(text.lower().split())


def _parse_definition(path: Path, fields: Mapping[str, Any]) -> RoleDefinition:
    try:
        provided_fields = {key: value for key, value in fields.items() if value is not None}
        return msgspec.convert(provided_fields, RoleDefinition, strict=False)
    except msgspec.ValidationError as error:
        raise TravisError(ErrorCode.INVALID_ROLE, f"{path}: {error}.") from None


def _load_role(path: Path, definition: RoleDefinition) -> Role:
    if definition.result_schema is not None and (
        message := find_schema_error(definition.result_schema)
    ):
        raise TravisError(ErrorCode.INVALID_ROLE, f"{path}: `resultSchema` {message}.")
    texts = {
        name: _read_included_file(path, name) for name in (*definition.skills, *definition.context)
    }
    if sum(map(len, texts.values())) > _MAX_CONTEXT_LENGTH:
        message = f"{path}: its files hold over {_MAX_CONTEXT_LENGTH:,} characters in all."
        raise TravisError(ErrorCode.INVALID_ROLE, message)
    parts = (f'<file name="{name}">\n{text.strip()}\n</file>' for name, text in texts.items())
    return Role(definition, "\n\n".join(parts))


def _read_included_file(role_path: Path, name: str) -> str:
    path = role_path.parent / name.replace("\0", "")
    path = path / "SKILL.md" if path.is_dir() else path
    if not path.resolve().is_relative_to(role_path.parent.resolve()):
        raise TravisError(
            ErrorCode.INVALID_ROLE, f"{role_path}: {name} is outside the role's directory."
        )
    if len(text := read_config(path)) > _MAX_FILE_LENGTH:
        raise TravisError(
            ErrorCode.INVALID_ROLE, f"{path} is over {_MAX_FILE_LENGTH:,} characters."
        )
    return text
