"""Supervise the commands that an agent starts, and kill them when it stops."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Protocol
lazy import shutil

import trio

from travis.actors.processes.job import SCRATCH_DIRECTORY_NAME, Job, ProcessSpec
from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.paths import ensure_private_directory, get_agent_directory
from travis.supervisor import process
from travis.supervisor.process_tags import add_owner_tag, generate_owner_tag
from travis.supervisor.restart_policy import RestartPolicy
from travis.supervisor.tree import ChildContext, ChildSpec, Supervisor
from travis.supervisor.watchdog import start_watchdog
lazy from travis.supervisor.sandbox.workspace import WorkspaceSandbox

MAX_RUNNING_JOBS = 16
_MAX_FINISHED_JOBS = 16


class SessionStatus(Protocol):
    """What a tool that waits for a command needs to know about the session."""

    @property
    def unattended(self) -> bool: ...

    @property
    def steering(self) -> Sequence[object]: ...


class ProcessManager:
    def __init__(
        self, env: Mapping[str, str], owner_tag: str, sandbox: WorkspaceSandbox | None = None
    ) -> None:
        # A restarted worker keeps `owner_tag`, so the previous watchdog must match another tag.
        self._instance_tag = generate_owner_tag()
        self.env = add_owner_tag(add_owner_tag(env, owner_tag), self._instance_tag)
        self.sandbox = sandbox
        self.supervisor = Supervisor("processes", policy=RestartPolicy("simple_one_for_one"))
        self.background_jobs: dict[str, Job] = {}  # commands that outlasted their tool call
        self.session_state: SessionStatus | None = None  # set if the `process` tool is available
        self.on_background_job: Callable[[], object] = ignore
        self._owner_tag = owner_tag
        self._scratch_directory = (
            get_agent_directory() / SCRATCH_DIRECTORY_NAME / self._instance_tag
        )
        self._watchdog: BinaryIO | None = None

    def wrap_command(self, argv: Sequence[str], cwd: Path) -> Sequence[str]:
        """Return `argv` inside the sandbox, if any. Use this for every command from the model."""
        return self.sandbox.wrap_command(argv, cwd) if self.sandbox else argv

    def ensure_scratch_directory(self) -> Path:
        """Create and return a private directory that is deleted when the agent stops."""
        self.start_watchdog()
        return ensure_private_directory(self._scratch_directory)

    def start_watchdog(self) -> None:
        """Ensure that processes started with `env` are killed even if this process is killed."""
        if self._watchdog is None:
            self._watchdog = start_watchdog(self._instance_tag, self.env, self._scratch_directory)

    def get_child_specs(self) -> list[ChildSpec]:
        return [ChildSpec("reaper", self._reap_on_shutdown), self.supervisor.as_child()]

    async def _reap_on_shutdown(self, child_context: ChildContext) -> None:
        child_context.mark_ready()
        try:
            await trio.sleep_forever()
        finally:
            if pipe := self._watchdog:
                await process.reap_in_thread(self._owner_tag)
                for job in self.background_jobs.values():
                    job.abandon()
                shutil.rmtree(self._scratch_directory, ignore_errors=True)
                self._watchdog = None
                pipe.close()

    async def start(self, spec: ProcessSpec) -> Job:
        if len(self.list_running_jobs()) >= MAX_RUNNING_JOBS:
            message = f"{MAX_RUNNING_JOBS} commands are running, which is the limit. End one first."
            raise TravisError(ErrorCode.PROCESS_LIMIT, message)
        self.start_watchdog()
        job = Job(spec, self.wrap_command(spec.argv, spec.cwd), self.env)
        try:
            await self.supervisor.add(ChildSpec(job.id, job.run, "temporary"))
        except BaseException:
            job.abandon()
            raise
        return job

    def list_running_jobs(self) -> list[Job]:
        return [job for job in self.background_jobs.values() if job.is_running]

    def register_background_job(self, job: Job) -> None:
        finished_jobs = [
            older_job for older_job in self.background_jobs.values() if not older_job.is_running
        ]
        for older_job in finished_jobs[:-_MAX_FINISHED_JOBS]:
            self.background_jobs.pop(older_job.id).abandon()
        self.background_jobs[job.id] = job
        self.on_background_job()

    def find_job(self, prefix: str) -> Job:
        prefix = prefix.removeprefix("proc_")
        matches = [
            job for id, job in self.background_jobs.items() if id.startswith(f"proc_{prefix}")
        ]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise TravisError(
                ErrorCode.AMBIGUOUS, f"Name one of: {', '.join(job.id for job in matches)}."
            )
        hint = "A handle does not survive a restart of Travis."
        raise TravisError(ErrorCode.NOT_FOUND, f"There is no process proc_{prefix[:40]}. {hint}")

    def drain_exit_notifications(self) -> str:
        """Return a line for each background job whose exit has not been reported yet."""
        unannounced_jobs = [
            j
            for j in self.background_jobs.values()
            if not (j.is_running or j.exit_announced or j.result_collected)
        ]
        for job in unannounced_jobs:
            job.exit_announced = True
        return "\n".join(
            f"[{job.format_summary()}. `process` has its output.]" for job in unannounced_jobs
        )
