"""Presets: how to run each supported external agent unattended."""

import os
import re
from collections.abc import Mapping
from typing import Literal

import msgspec

from travis.actors.providers.auth.environment import strip_credentials
from travis.actors.providers.catalog.registry import find_provider
from travis.actors.providers.catalog.schema import Provider
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.supervisor.sandbox.agent_state import StateDirectory, has_stored_login

_PLACEHOLDER = re.compile(r"(--[\w-]+=)?\{(prompt|model|session|usd)\}")


class Preset(msgspec.Struct, frozen=True, kw_only=True):
    """The prompt goes to stdin, unless `command` has a `{prompt}` placeholder."""

    command: tuple[str, ...]
    type: Literal["command", "acp"] = "command"
    format: str | None = None  # of its JSON lines, a key of `event_parsers.EVENT_PARSERS`
    # Each is added to the command when there is a value for it.
    model: tuple[str, ...] = ()
    usd: tuple[str, ...] = ()
    session: tuple[str, ...] = ()
    keys: tuple[str, ...] | None = None  # None if it works with any provider
    # When it reports its tokens: after each reply of its model, when it exits, or never.
    tokens: Literal["reply", "exit", "never"] = "never"
    reports_cost: bool = False  # after each reply
    # Files by which a repository can make it run code, or send its key elsewhere.
    project_files: tuple[str, ...] = ()
    package: str | None = None  # on npm
    state_directories: tuple[StateDirectory, ...] = ()
    # (a variable of `keys`, the name under which the agent reads it if it has no stored login)
    key_alias: tuple[str, str] | None = None

    def has_placeholder(self, name: str) -> bool:
        return any(f"{{{name}}}" in arg for arg in (*self.command, *self.model))


def _split_args(text: str) -> tuple[str, ...]:
    return tuple(text.split())


_CLAUDE = Preset(
    command=_split_args(
        "claude -p --output-format stream-json --verbose --include-partial-messages"
        " --permission-mode acceptEdits --allowedTools=Bash"
    ),
    format="claude",
    model=("--model={model}",),
    usd=("--max-budget-usd={usd}",),
    session=("--resume={session}",),
    keys=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
    tokens="reply",
    reports_cost=True,
    project_files=(".claude/settings.json", ".claude/settings.local.json", ".mcp.json"),
    package="@anthropic-ai/claude-code",
    state_directories=(
        StateDirectory(
            "$CLAUDE_CONFIG_DIR",
            login_files=(".credentials.json",),
            config_directories=_split_args(
                "agents commands hooks output-styles plugins rules skills"
            ),
            variable="CLAUDE_CONFIG_DIR",
            relocated_files=("~/.claude.json",),
        ),
    ),
)
_CODEX = Preset(
    command=_split_args("codex exec --json --sandbox workspace-write"),
    format="codex",
    model=("--model={model}",),
    session=("resume", "{session}", "-"),
    keys=("CODEX_API_KEY", "OPENAI_API_KEY"),
    key_alias=("OPENAI_API_KEY", "CODEX_API_KEY"),  # `codex exec` ignores the first
    tokens="exit",
    project_files=(".codex/config.toml", ".codex/hooks.json"),
    package="@openai/codex",
    state_directories=(
        StateDirectory(
            "$CODEX_HOME",
            login_files=("auth.json",),
            config_directories=_split_args("agents hooks plugins prompts rules skills"),
        ),
    ),
)
_GEMINI = Preset(
    command=_split_args("gemini --output-format stream-json --approval-mode yolo --skip-trust"),
    format="gemini",
    model=("--model={model}",),
    session=("--resume={session}",),
    keys=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    tokens="exit",
    project_files=(".gemini/settings.json", ".gemini/.env", ".env"),
    package="@google/gemini-cli",
    state_directories=(
        StateDirectory(
            "$GEMINI_CLI_HOME/.gemini",
            login_files=("oauth_creds.json",),
            config_directories=_split_args("agents commands extensions hooks policies skills"),
        ),
    ),
)
_OPENCODE = Preset(
    command=_split_args("opencode run --format json --auto"),
    format="opencode",
    model=("--model={model}",),
    session=("--session={session}",),
    tokens="reply",
    reports_cost=True,
    project_files=(".opencode", "opencode.json", "opencode.jsonc"),
    package="opencode-ai",
    state_directories=(
        StateDirectory("$XDG_DATA_HOME/opencode", login_files=("auth.json",)),
        StateDirectory(
            "$XDG_CONFIG_HOME/opencode",
            config_directories=_split_args(
                "agent agents command commands node_modules plugin plugins skill skills tool tools"
            ),
        ),
        StateDirectory("$XDG_STATE_HOME/opencode"),
    ),
)
_PI = Preset(
    command=_split_args("pi --print --mode json"),
    format="pi",
    model=("--model", "{model}"),
    session=("--session", "{session}"),
    tokens="reply",
    reports_cost=True,
    project_files=(".pi/settings.json", ".pi/extensions"),
    package="@earendil-works/pi-coding-agent",
    state_directories=(
        StateDirectory(
            "$PI_CODING_AGENT_DIR",
            login_files=("auth.json",),
            config_directories=_split_args("bin extensions git npm prompts skills themes"),
        ),
    ),
)


def _make_acp_preset(base_preset: Preset, command: str, package: str | None = None) -> Preset:
    return Preset(
        command=_split_args(command),
        type="acp",
        keys=base_preset.keys,
        project_files=base_preset.project_files,
        state_directories=base_preset.state_directories,
        package=package or base_preset.package,
    )


PRESETS = {
    "claude": _CLAUDE,
    "codex": _CODEX,
    "gemini": _GEMINI,
    "opencode": _OPENCODE,
    "pi": _PI,
    "claude-acp": _make_acp_preset(
        _CLAUDE, "claude-agent-acp", "@agentclientprotocol/claude-agent-acp"
    ),
    "codex-acp": _make_acp_preset(_CODEX, "codex-acp", "@agentclientprotocol/codex-acp"),
    "gemini-acp": _make_acp_preset(_GEMINI, "gemini --acp --skip-trust"),
    "opencode-acp": _make_acp_preset(_OPENCODE, "opencode acp"),
}


def escape_prompt(prompt: str) -> str:
    """Return `prompt` under a heading, because agents interpret a leading -, /, ! or @."""
    return "Instructions:\n\n" + prompt.replace("\0", "")


def build_command_line(preset: Preset, **values: str | None) -> list[str]:
    """Return the argv of `preset` for the `values` of prompt, model, usd and session."""
    template_args = list(preset.command)
    for name in ("model", "usd", "session"):
        template_args += getattr(preset, name) if values.get(name) else ()
    argv = []
    for arg in template_args:
        if not (placeholder := _PLACEHOLDER.fullmatch(arg)):
            if embedded_placeholder := _PLACEHOLDER.search(arg):
                raise TravisError(
                    ErrorCode.INVALID_AGENT,
                    f"In an agent's command, {{{embedded_placeholder[2]}}} must be a whole "
                    f"argument or follow --flag=, so that it stays text. It is inside `{arg}`.",
                )
            argv.append(arg)
        elif value := values.get(placeholder[2]):
            argv.append((placeholder[1] or "") + value)
        elif not placeholder[1]:
            hint = " Give --model." if placeholder[2] == "model" else ""
            raise TravisError(
                ErrorCode.INVALID_AGENT, f"The agent's command has no value for {arg}.{hint}"
            )
    return argv


def get_key_variables(
    preset: Preset,
    model: str | None,
    providers: Mapping[str, Provider],
    available_variables: Mapping[str, str],
) -> tuple[str, ...] | None:
    """Return the variables that hold the agent's key, or None if the provider is ambiguous."""
    if preset.keys is not None:
        return preset.keys
    if model and "/" in model:
        provider = find_provider(providers, model.partition("/")[0])
        return (*provider.keys, *provider.variables) if provider else ()
    candidates = {p.keys for p in providers.values() if available_variables.keys() & p.keys}
    return None if len(candidates) > 1 else next(iter(candidates), ())


def add_key_alias(preset: Preset, keys: Mapping[str, str]) -> dict[str, str]:
    """Return `keys` with `preset.key_alias` applied, unless that would override a stored login."""
    if preset.key_alias is None or has_stored_login(preset.state_directories, os.environ):
        return dict(keys)
    name, alias = preset.key_alias
    return {alias: keys[name], **keys} if name in keys else dict(keys)


def build_environment(env: Mapping[str, str], keys: Mapping[str, str]) -> dict[str, str]:
    """Return `env` with `keys` as its only provider keys."""
    return strip_credentials(env) | dict(keys)
