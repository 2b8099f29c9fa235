"""The `user_bash` event, with which an extension changes or runs the user's `!command`."""

from types import SimpleNamespace
from typing import Any

from msgspec.structs import replace

from travis.actors.extensions.handler_runner import HandlerRunner
from travis.actors.extensions.thread_bridge import ExtensionCall, ExtensionError, truncate_arguments
from travis.actors.extensions.types import to_mapping
from travis.actors.hooks import ShellCommand
from travis.actors.tools.base import MAX_BYTES
from travis.actors.types.messages import BashExecution
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.redact import redact_registered_secrets
from travis.supervisor.process import TailBuffer
from travis.text import replace_surrogates


class _ExecOptions(SimpleNamespace):
    def __getitem__(self, key: str) -> Any:
        return getattr(self, "on_data" if key == "onData" else key)


async def dispatch_user_bash(host: HandlerRunner, shell: ShellCommand) -> ShellCommand:
    cwd, output = str(host.agent.config.cwd), TailBuffer(MAX_BYTES)
    overrides: dict[str, Any] = {}

    def handle_result(event: dict[str, Any], handler_result: Any) -> bool:
        overrides.update(to_mapping(handler_result))
        return bool(overrides)

    def on_data(data: object) -> None:
        output(data if isinstance(data, bytes) else str(data).encode(errors="replace"))

    fields = {
        "command": shell.command,
        "excludeFromContext": shell.exclude_from_context,
        "cwd": cwd,
    }
    await host.dispatch_event("user_bash", fields, handle_result)
    program, *flags, script = shell.argv
    script = f"{prefix}\n{script}" if (prefix := overrides.get("commandPrefix")) else script
    if (result := overrides.get("result")) is None and (operations := overrides.get("operations")):
        run: Any = to_mapping(operations).get("exec") or getattr(operations, "exec", None)
        options = _ExecOptions(on_data=on_data, signal=host.signal)
        try:
            result = (
                await host.call(
                    run, *truncate_arguments(run, script, cwd, options), call=ExtensionCall(True)
                )
                or {}
            )
        except ExtensionError as failure:
            raise TravisError(
                ErrorCode.EXTENSION_FAILED, f"An extension's shell failed. {failure}"
            ) from None
    if result is None:
        return replace(shell, argv=[str(overrides.get("shellPath") or program), *flags, script])
    result_fields = to_mapping(result) or getattr(result, "__dict__", {})
    on_data(result_fields.get("output") or "")
    exit_code = result_fields.get("exitCode", result_fields.get("exit_code", 0))
    execution = BashExecution(
        redact_registered_secrets(replace_surrogates(shell.command)),
        output.get_redacted_text(),
        exit_code if isinstance(exit_code, int) else None,
        bool(result_fields.get("cancelled")),
        bool(result_fields.get("truncated")) or output.total_bytes > MAX_BYTES,
        exclude_from_context=shell.exclude_from_context,
    )
    return replace(shell, result=execution)
