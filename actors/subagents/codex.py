"""The subagent that runs OpenAI's Codex CLI, with the preset that a `command` worker uses."""

import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec

from travis.actors.external import event_parsers, presets
from travis.actors.external.cli_process import format_exit_error, spawn_cli, stream_cli_output
from travis.actors.external.output_collector import parse_json_object
from travis.actors.providers.auth.environment import load_model_variables
from travis.actors.providers.catalog.registry import load_providers
from travis.actors.subagents.base import PromptFunction, Subagent
from travis.actors.types.events import SideRequest
from travis.actors.types.messages import Usage
from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.redact import redact_all_secrets, redact_registered_secrets, register_secret
from travis.text import replace_surrogates

_PRESET = presets.PRESETS["codex"]


class CodexSubagent(Subagent):
    def prepare(self) -> None:
        parent, tool_names = self.parent, {tool.spec.name for tool in self.tools}
        program = shutil.which(_PRESET.command[0], path=parent.config.env.get("PATH"))
        blockers = {
            "its key would be inside the sandbox": parent.workspace.processes.sandbox,
            "the toolPolicy cannot be enforced on it": parent.policy.mode == "enforce",
            "a worker's budget cannot count its cost": parent.session_state.unattended,
            "it runs commands, and this role has no bash": "bash" not in tool_names,
            f"it is not installed (npm install -g {_PRESET.package})": not program,
        }
        if blocker := next((reason for reason, applies in blockers.items() if applies), None):
            raise TravisError(ErrorCode.CODEX_UNAVAILABLE, f"Codex cannot be used: {blocker}.")
        args = _PRESET.command[1:]
        if tool_names.isdisjoint(("write", "edit")):
            args = tuple("read-only" if arg == "workspace-write" else arg for arg in args)
        self._preset = msgspec.structs.replace(_PRESET, command=(str(program), *args))
        self._error: str | None = None

    def _build_environment(self) -> dict[str, str]:
        config = self.parent.config
        providers = load_providers().values()
        available_variables = dict(config.env) | load_model_variables(
            config.project, config.choice.dotenv, providers, ignore
        )
        keys = {
            name: available_variables[name]
            for name in _PRESET.keys or ()
            if available_variables.get(name)
        }
        for key in keys.values():
            register_secret(key)
        return presets.build_environment(
            self.parent.workspace.processes.env, presets.add_key_alias(_PRESET, keys)
        )

    @asynccontextmanager
    async def open_session(self) -> AsyncIterator[PromptFunction]:
        env = self._build_environment()
        self.parent.workspace.processes.start_watchdog()
        yield lambda text: self._send_prompt(text, env)

    async def _send_prompt(self, text: str, env: dict[str, str]) -> str:
        workspace, session_id = self.parent.workspace, self.record.child_session_id
        prompt = presets.escape_prompt(
            text if session_id else f"{self.build_instructions()}\n\n{text}"
        )
        argv = presets.build_command_line(self._preset, session=session_id)
        stdin = redact_registered_secrets(replace_surrogates(prompt)).encode()
        async with spawn_cli(argv, workspace.cwd, env) as child:
            result = await stream_cli_output(child, stdin, self._parse_line)
        if self._error or result.exit_code:
            reason = self._error or format_exit_error(result.exit_code, result.stderr_tail)
            raise TravisError(
                ErrorCode.SUBAGENT_FAILED,
                redact_all_secrets(replace_surrogates(f"Codex: {reason}")).strip(),
            )
        return self.record.final_response

    def _parse_line(self, line: str) -> None:
        record = self.record
        for event in event_parsers.EVENT_PARSERS["codex"](parse_json_object(line)):
            match event:
                case event_parsers.SessionStarted(id) if (
                    id.replace("-", "").isalnum() and id[0] != "-"
                ):
                    record.child_session_id = id
                case event_parsers.TextOutput(text):
                    self.record_response(text)
                case event_parsers.ActivityStep("tool", text):
                    record.append_trace(step := redact_registered_secrets(replace_surrogates(text)))
                    if step.startswith("edit "):
                        record.add_changed_file(step.removeprefix("edit "))
                case event_parsers.TurnFinished(error):
                    self._error = error
                case event_parsers.UsageReport(tokens):  # a total for its session
                    usage = Usage(total_tokens=max(tokens - record.usage.total_tokens, 0))
                    self.record_usage(SideRequest("subagent", "codex", "codex", usage))
