"""The `bash` tool."""

import math
from typing import Annotated, Literal

import msgspec

from travis.actors.processes.job import ProcessSpec
from travis.actors.tools.base import ALL_EFFECTS, ToolArguments, ToolError, Workspace, define_tool
from travis.actors.tools.command_output import build_job_result, stream_job_output
from travis.actors.types.tool_result import ToolResult
from travis.settings import Project
from travis.supervisor.shell import SHELL

Milliseconds = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
TerminalRows = Annotated[int, msgspec.Meta(ge=2, le=200)]
TerminalColumns = Annotated[int, msgspec.Meta(ge=20, le=500)]


class BashArguments(ToolArguments, frozen=True):
    """Run a shell command in the workspace. Returns the end of its output or, if it outlasts
    `yield_time_ms`, a handle. `timeout`, in seconds, ends it. To give input later, set `stdin`
    open, or `tty`."""

    command: str
    timeout: Annotated[float, msgspec.Meta(ge=0)] | None = None
    yield_time_ms: Milliseconds | None = None
    stdin: Literal["closed", "open"] = "closed"
    tty: bool = False
    rows: TerminalRows = 24
    cols: TerminalColumns = 120


def build_shell_argv(project: Project, command: str) -> list[str]:
    prefix = project.get("shellCommandPrefix", str, "")
    return [
        project.get("shellPath", str, SHELL),
        "-c",
        f"{prefix}\n{command}" if prefix else command,
    ]


def _get_yield_timeout(args: BashArguments, spec: ProcessSpec, workspace: Workspace) -> float:
    """Return the seconds to wait for the command before returning a background process id."""
    if (session_state := workspace.processes.session_state) is None:
        if spec.is_interactive:
            raise ToolError("Input needs the `process` tool, which is disabled.")
        return math.inf
    if args.yield_time_ms is not None:
        return args.yield_time_ms / 1000
    if spec.is_interactive:
        return 1
    return math.inf if spec.timeout else 600 if session_state.unattended else 30


async def _run_bash(args: BashArguments, workspace: Workspace) -> ToolResult:
    spec = ProcessSpec(
        build_shell_argv(workspace.project, args.command),
        workspace.cwd,
        args.command,
        args.timeout or None,
        args.stdin == "open",
        (args.rows, args.cols) if args.tty else None,
    )
    yield_timeout = _get_yield_timeout(args, spec, workspace)
    job = await workspace.processes.start(spec)
    try:
        await stream_job_output(job, workspace, yield_timeout)
        if job.is_running:
            workspace.processes.register_background_job(job)
        return await build_job_result(job, workspace)
    finally:
        if job.id not in workspace.processes.background_jobs:
            job.abandon()


BASH_TOOL = define_tool("bash", BashArguments, _run_bash, ALL_EFFECTS)
