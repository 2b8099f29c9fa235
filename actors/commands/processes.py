"""The `/processes` command."""

from travis.actors.agent import Agent
from travis.actors.commands.command import Choice, Command, CommandResult, split_first_token
from travis.actors.processes.job import Job
from travis.actors.tools.command_output import strip_terminal_escapes
from travis.error_codes import ErrorCode
from travis.errors import TravisError

_ACTIONS = ("show", "interrupt", "terminate", "kill")
_USAGE = f"[{'|'.join(_ACTIONS)} ID]"
_MAX_DISPLAY_LINES = 40


async def _handle_processes(agent: Agent, arguments: str) -> CommandResult:
    processes = agent.workspace.processes
    action, job_id = split_first_token(arguments)
    if not action:
        jobs = processes.background_jobs.values()
        choices = [Choice(job.format_summary(), f"/processes show {job.id}") for job in jobs]
        text = "" if jobs else "There are no background commands."
        return CommandResult(text, list(map(_serialize_job, jobs)), choices)
    if action not in _ACTIONS:
        raise TravisError(ErrorCode.USAGE, f"Use /processes {_USAGE}.")
    job = processes.find_job(job_id)
    if action == "show":
        tail = strip_terminal_escapes(
            job, job.output.get_redacted_text(is_complete=not job.is_running)
        ).splitlines()[-_MAX_DISPLAY_LINES:]
        return CommandResult("\n".join([job.format_summary(), *tail]), _serialize_job(job))
    await (job.interrupt() if action == "interrupt" else job.stop(force=action == "kill"))
    return CommandResult(
        f"Interrupted {job.id}." if action == "interrupt" else job.format_summary(),
        _serialize_job(job),
    )


def _serialize_job(job: Job) -> dict[str, object]:
    return {"sessionId": job.id, "status": job.status, "exitCode": job.exit_code}


def _complete_arguments(agent: Agent, prefix: str) -> list[str]:
    return [
        f"{action} {job_id}"
        for job_id in (*agent.workspace.processes.background_jobs,)
        for action in _ACTIONS
    ]


PROCESS_COMMANDS = [
    Command(
        "processes",
        _USAGE,
        "Show or stop background commands",
        _handle_processes,
        _complete_arguments,
    )
]
