"""The `process` tool, which controls a command that outlasted its `bash` call."""

from typing import Annotated, Any, Literal

import msgspec

from travis.actors.processes.job import Job
from travis.actors.tools.base import (
    ALL_EFFECTS,
    MAX_BYTES,
    ToolArguments,
    ToolError,
    Workspace,
    define_tool,
    text_result,
)
from travis.actors.tools.bash import Milliseconds, TerminalColumns, TerminalRows
from travis.actors.tools.command_output import build_job_result, stream_job_output
from travis.actors.types.messages import Text
from travis.actors.types.tool_result import ToolResult
from travis.text import format_count

_MAX_WRITE_BYTES = 2**14


class ProcessArguments(ToolArguments, frozen=True, forbid_unknown_fields=True):
    """Follow a command that is still running. Each action returns the new output. `wait`
    blocks until the command ends, so prefer it to `poll`; a wait that expires ends nothing.
    `write` sends `input` and Enter, `write_raw` only `input`; `eof` then closes a pipe."""

    action: Literal[
        "wait", "poll", "write", "write_raw", "resize", "interrupt", "terminate", "kill", "list"
    ]
    session_id: str = ""
    input: str = ""
    eof: bool = False
    wait_time_ms: Milliseconds | None = None
    yield_time_ms: Milliseconds | None = None
    cursor: Annotated[int, msgspec.Meta(ge=0)] | None = None
    max_bytes: Annotated[int, msgspec.Meta(ge=1024)] = MAX_BYTES
    rows: TerminalRows | None = None
    cols: TerminalColumns | None = None

    @classmethod
    def normalize_arguments(cls, raw_arguments: dict[str, Any]) -> dict[str, Any]:
        """Return `raw_arguments` with variants such as `sessionId` mapped to the field names."""
        field_names = {name.replace("_", ""): name for name in cls.__struct_fields__}
        normalized: dict[str, Any] = {}
        for key, value in raw_arguments.items():
            name = field_names.get(key.replace("_", "").lower(), key)
            if normalized.setdefault(name, value) != value:
                raise ToolError(f"`{name}` is given twice, with different values.")
        return normalized


async def _run_process_tool(args: ProcessArguments, workspace: Workspace) -> ToolResult:
    processes = workspace.processes
    if args.action == "list":
        return text_result(
            "\n".join(job.format_summary() for job in processes.background_jobs.values()) or "None."
        )
    job = processes.find_job(args.session_id)
    cursor = job.cursor if args.cursor is None else args.cursor
    confirmation = await _perform_action(args, job)

    def should_stop() -> bool:
        has_steering = (
            args.action == "wait" and processes.session_state and processes.session_state.steering
        )
        return bool(has_steering) or (args.action == "poll" and job.output.total_bytes > cursor)

    await stream_job_output(job, workspace, _get_yield_timeout(args, job), should_stop)
    is_paged = args.action == "poll" and args.cursor is not None
    result = await build_job_result(
        job, workspace, cursor, min(args.max_bytes, MAX_BYTES), is_paged
    )
    is_stop_requested = args.action in ("interrupt", "terminate", "kill")
    return msgspec.structs.replace(
        result,
        content=[Text(confirmation), *result.content] if confirmation else result.content,
        is_error=result.is_error and not is_stop_requested,
    )


def _get_yield_timeout(args: ProcessArguments, job: Job) -> float:
    requested_times = (args.wait_time_ms, args.yield_time_ms)
    # An interactive command may be waiting for input.
    default_ms = 1000 if args.action != "wait" else 60_000 if job.spec.is_interactive else 900_000
    return next((time_ms for time_ms in requested_times if time_ms is not None), default_ms) / 1000


async def _perform_action(args: ProcessArguments, job: Job) -> str | None:
    match args.action:
        case "write" | "write_raw":
            data = _encode_input(args, job)
            await job.write(data, args.eof)
            eof_note = ", and its input is closed" if args.eof else ""
            return f"[It took {format_count(len(data), 'byte')}{eof_note}.]"
        case "resize":
            if not (args.rows and args.cols):
                raise ToolError("resize needs `rows` and `cols`.")
            job.resize(args.rows, args.cols)
        case "interrupt":
            await job.interrupt()
        case "terminate" | "kill":
            await job.stop(force=args.action == "kill")
    return None


def _encode_input(args: ProcessArguments, job: Job) -> bytes:
    data = args.input.encode(errors="replace")
    if len(data) > _MAX_WRITE_BYTES:
        raise ToolError("Nothing was sent: one write takes up to 16 KiB.")
    if args.action == "write_raw" or (args.eof and not data):
        return data
    return data.removesuffix(b"\n") + (b"\r" if job.spec.terminal_size else b"\n")


PROCESS_TOOL = define_tool(
    "process", ProcessArguments, _run_process_tool, ALL_EFFECTS, is_sequential=True
)
