"""Format a command's output and status as tool results and progress reports."""

import codecs
import re
from collections.abc import Callable
from typing import Any

import trio

from travis.actors import artifacts
from travis.actors.processes.job import Job
from travis.actors.tools.base import MAX_BYTES, MAX_LINES, Workspace, text_result
from travis.actors.types.tool_result import ToolResult
from travis.callbacks import ignore
from travis.errors import TravisError
from travis.redact import redact_excerpt

_PROGRESS_INTERVAL_SECONDS = 0.1
_PROGRESS_BYTES = 8192
_ESCAPE_PATTERN = (
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])|\r(?=\r?\n)"
)


async def stream_job_output(
    job: Job,
    workspace: Workspace,
    timeout_seconds: float,
    should_stop: Callable[[], object] = ignore,
) -> None:
    """Report `job`'s output until it exits, `should_stop()` is true or the timeout expires."""
    reported_size = job.cursor
    with trio.move_on_after(timeout_seconds):
        while job.is_running and not should_stop():
            with trio.move_on_after(_PROGRESS_INTERVAL_SECONDS):
                await job.finished.wait()
            if job.is_running and job.output.total_bytes > reported_size:
                reported_size, tail = job.output.total_bytes, job.output.buffer[-_PROGRESS_BYTES:]
                text = strip_terminal_escapes(job, tail.decode(errors="replace"))
                text = redact_excerpt(text, cut_start=reported_size > len(tail), cut_end=True)
                workspace.report_progress(text_result(text))


def strip_terminal_escapes(job: Job, text: str) -> str:
    return re.sub(_ESCAPE_PATTERN, "", text) if job.spec.terminal_size else text


async def build_job_result(
    job: Job,
    workspace: Workspace,
    cursor: int = 0,
    max_bytes: int = MAX_BYTES,
    is_paged: bool = False,
) -> ToolResult:
    """Return the output from `cursor` and the job's status.

    Output over `max_bytes` keeps its start if `is_paged`, and otherwise its end.
    """
    size = job.output.total_bytes
    cursor = min(cursor, size)
    start, data = job.output.read(cursor if is_paged else max(cursor, size - max_bytes), max_bytes)
    if is_paged:
        data = data[: len(data) - len(b"".join(data.split(b"\n", MAX_LINES)[MAX_LINES:]))]
    elif len(lines := data.removesuffix(b"\n").rsplit(b"\n", MAX_LINES)) > MAX_LINES:
        start, data = start + len(lines[0]) + 1, data[len(lines[0]) + 1 :]
    # An incomplete UTF-8 sequence at the end is left for the next read.
    text, decoded_bytes = codecs.utf_8_decode(
        data, "replace", not job.is_running and start + len(data) == size
    )
    end = start + decoded_bytes
    text = redact_excerpt(
        strip_terminal_escapes(job, text), cut_start=start > 0, cut_end=job.is_running or end < size
    )
    job.cursor, job.result_collected = max(job.cursor, end), not job.is_running
    details: dict[str, Any] = {"exitCode": job.exit_code}
    if job.id in workspace.processes.background_jobs:
        details |= _get_job_details(job) | {"cursor": start, "nextCursor": end}
    if job.output_limit_exceeded:
        details["failureCode"] = "output_limit"
    paging_note = (
        f"[For more, poll with cursor={end}.]" if is_paged and start + len(data) < size else ""
    )
    status_note, failed = (
        _format_status_note(job),
        not job.is_running and (job.status, job.exit_code) != ("exited", 0),
    )
    if not status_note and "status" in details:
        status_note = "[Exit code 0]"
    truncation_note = (
        await _build_truncation_note(job, workspace, cursor, details) if start > cursor else ""
    )
    sandbox = workspace.processes.sandbox
    sandbox_note = sandbox.explain_failure(job.spec.label, text, job.spec.cwd) if sandbox else ""
    full_text = "\n".join(
        filter(None, [truncation_note, text, paging_note, sandbox_note, status_note])
    )
    return text_result(full_text or "[No output]", details=details, is_error=failed)


def _get_job_details(job: Job) -> dict[str, Any]:
    return {
        "status": job.status,
        "sessionId": job.id,
        "outputSize": job.output.total_bytes,
        "tty": job.spec.terminal_size is not None,
        "elapsedMs": round(job.elapsed_seconds * 1000),
        "suggestedPollDelayMs": 1000 if job.is_running else 0,
    }


def _format_status_note(job: Job) -> str:
    if job.is_running:
        action = '"write","input":"..."' if job.spec.is_interactive else '"wait"'
        call = f'{{"action":{action},"session_id":"{job.id}"}}'
        elapsed = f"{job.elapsed_seconds:.0f} s"
        return f"[Still running after {elapsed}. Continue with the process tool: {call}]"
    if job.output_limit_exceeded:
        return "[Ended for passing the output limit of 64 MiB. Send its output to a file.]"
    if job.status == "timed_out":
        return f"[Timed out after {job.spec.timeout:g} s, and was ended.]"
    if job.status != "exited":
        return "[Ended on request.]" if job.status == "terminated" else "[Its outcome is unknown.]"
    return f"[Exit code {job.exit_code}]" if job.exit_code else ""


async def _build_truncation_note(
    job: Job, workspace: Workspace, cursor: int, details: dict[str, Any]
) -> str:
    output = job.output
    if cursor >= output.contiguous_size:
        return "[Some output is left out here. Only its first 64 MiB and its end are kept.]"
    if job.is_running:
        return f"[The start is cut. To read it, poll with cursor={cursor}.]"
    try:
        job.artifact_id = job.artifact_id or await artifacts.save_artifact(
            workspace, output.iter_chunks(), "output"
        )
    except TravisError as error:
        details["artifactUnavailable"] = str(error)
        return f"[The start of {output.total_bytes:,} bytes is cut, and was not kept. {error}]"
    details["artifactId"] = job.artifact_id
    extent_text = (
        "all"
        if output.contiguous_size == output.total_bytes
        else f"the first {output.contiguous_size:,} of"
    )
    size_text = f"{extent_text} {output.total_bytes:,} bytes"
    return f"[The start is cut. Read or grep {job.artifact_id} for {size_text}.]"
