"""Load and validate `mcpServers` from the user's and the project's configuration files."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from travis import redact
from travis.actors.providers.auth.environment import is_secret_header
from travis.credentials import is_named_secret
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import read_json_config
from travis.paths import PROJECT_CONFIG_DIRECTORY, get_agent_directory
from travis.settings import Project
from travis.unconfirmed_files import is_unconfirmed

_VARIABLE_REFERENCE_PATTERN = r"\A\$env:(\w+)\Z|\$\{(?:env:)?(\w+)(?::-([^}]*))?\}"
_SECRET_HEADERS = ("authorization", "cookie", "proxy-authorization")
_MAX_TIMEOUT_MS = 86_400_000


class _StrictStruct(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    pass


class ReconnectPolicy(_StrictStruct, frozen=True):
    automatic: bool = False
    max_attempts: Annotated[int, msgspec.Meta(ge=1, le=3)] = 1
    base_delay_ms: Annotated[int, msgspec.Meta(ge=100, le=500)] = 100


class McpServerConfig(_StrictStruct, frozen=True):
    command: str = ""
    args: list[str] = []
    cwd: str = ""
    env: dict[str, str] = {}
    url: str = ""
    headers: dict[str, str] = {}
    type: Literal["stdio", "http", "streamable-http"] | None = None  # other clients write it
    lifecycle: Literal["lazy"] = "lazy"
    request_timeout_ms: Annotated[int, msgspec.Meta(ge=1, le=_MAX_TIMEOUT_MS)] = 60_000
    reconnect: ReconnectPolicy = ReconnectPolicy()
    always_load: bool = False  # Claude Code writes it; Travis lists tools only on request


def load_servers(project: Project) -> tuple[dict[str, McpServerConfig], list[str]]:
    """Return (valid servers by name, one error per skipped definition)."""
    paths = [Path.home() / ".config/mcp/mcp.json", get_agent_directory() / "mcp.json"]
    if project.trusted:
        paths += [
            project.directory / ".mcp.json",
            project.directory / PROJECT_CONFIG_DIRECTORY / "mcp.json",
        ]
    paths = [path for path in paths if not is_unconfirmed(path)]
    entries = {
        name: (path, entry) for path in paths for name, entry in _read_server_entries(path).items()
    }
    servers, errors = {}, []
    for name, (path, entry) in entries.items():
        try:
            if isinstance(entry, dict):
                entry = _normalize_entry(entry)
            servers[name] = _validate_server(msgspec.convert(entry, McpServerConfig, strict=False))
        except (msgspec.ValidationError, ValueError) as error:
            cause = str(error).replace("`$.", "`")
            errors.append(f"{path}: the MCP server {name} was skipped: {cause}.")
    return servers, errors


def _normalize_entry(entry: dict[str, object]) -> dict[str, object]:
    """Return `entry` without nulls, and with Claude Code's `timeout` as `requestTimeoutMs`."""
    entry = {key: value for key, value in entry.items() if value is not None}
    timeout_ms = entry.pop("timeout", 0)
    if not isinstance(timeout_ms, int | float):
        raise ValueError("`timeout` must be a number of milliseconds")
    if timeout_ms >= 1000:  # Claude Code ignores a smaller value
        entry.setdefault("requestTimeoutMs", int(min(timeout_ms, _MAX_TIMEOUT_MS)))
    return entry


def _read_server_entries(path: Path) -> dict[str, object]:
    document = read_json_config(path)
    entries = document.get("mcpServers", None if document else {})
    if not isinstance(entries, dict):
        raise TravisError(
            ErrorCode.INVALID_FILE, f'{path} must hold {{"mcpServers": {{"NAME": …}}}}.'
        )
    return entries


def _validate_server(server: McpServerConfig) -> McpServerConfig:
    if bool(server.command) == bool(server.url):
        raise ValueError("Set either `command` or `url`")
    if server.headers if server.command else server.args or server.cwd or server.env:
        raise ValueError(
            "`args`, `cwd` and `env` are valid only with `command`, and `headers` with `url`"
        )
    for name, value in server.headers.items():
        if not re.fullmatch(r"[ -~]*", name + value):
            raise ValueError(f"The header {name} has a character that is not printable ASCII")
    secrets = [(n, v) for n, v in server.env.items() if is_named_secret(n, v)]
    secrets += [(n, v) for n, v in server.headers.items() if n.lower() in _SECRET_HEADERS]
    for name, value in secrets:
        if value and not re.search(_VARIABLE_REFERENCE_PATTERN, value):
            raise ValueError(
                f"Store the value of {name} in a variable, and refer to it as ${{NAME}}"
            )
    return server


def expand_server_variables(
    server: McpServerConfig, variables: Mapping[str, str]
) -> McpServerConfig:
    """Return `server` with its references to `variables` expanded. Register secrets among them."""

    def expand_text(text: str, field_name: str = "") -> str:
        def expand_reference(match: re.Match[str]) -> str:
            name = match[1] or match[2]
            if (replacement := variables.get(name) or match[3]) is None:
                raise TravisError(ErrorCode.INVALID_FILE, _format_missing_variable_error(name))
            if is_secret_header(name) or is_secret_header(field_name) or "PASS" in name.upper():
                redact.register_secret(replacement)
            return replacement

        return re.sub(_VARIABLE_REFERENCE_PATTERN, expand_reference, text)

    return msgspec.structs.replace(
        server,
        command=os.path.expanduser(expand_text(server.command)),
        args=[os.path.expanduser(expand_text(arg)) for arg in server.args],
        cwd=os.path.expanduser(expand_text(server.cwd)),
        env={name: expand_text(value, name) for name, value in server.env.items()},
        url=expand_text(server.url).strip(),
        headers={name: expand_text(value, name).strip() for name, value in server.headers.items()},
    )


def _format_missing_variable_error(name: str) -> str:
    if not os.environ.get(name):
        return f"The server needs the variable {name}, which is not set."
    hint = "The user can list it in TRAVIS234_TOOL_ENV_PASSTHROUGH."
    return f"The server needs {name}, a credential that is withheld from servers. {hint}"
