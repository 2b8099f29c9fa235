"""The base class of the worker types that run a fixed job without a model."""

import math
import os
import shlex
import subprocess
import sys
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import trio

from travis.actors.external.cli_process import STDERR_TAIL_BYTES, format_exit_error
from travis.actors.external.output_collector import LineSplitter
from travis.error_codes import ErrorCode
from travis.errors import TravisError, unwrap_exception_group
from travis.mailbox.records import Packet, TextPayload
from travis.paths import ensure_private_directory
from travis.supervisor import process
from travis.supervisor.process_tags import add_owner_tag
from travis.supervisor.sandbox.builder import build_workspace_sandbox
from travis.supervisor.sandbox.workspace import WorkspaceSandbox, append_explanation, wrap_command
from travis.workers.config import get_sandbox_level
from travis.workers.paths import get_owner_tag, get_worker_file_path
from travis.workers.runners import job_messages
from travis.workers.runners.base import InputMessage, Runner, TurnResult
from travis.workers.runners.context import WorkerContext

_JOB_ARGV = (sys.executable, "-P", "-m", "travis.workers.runners.job_process")
_CANCEL_TIMEOUT_SECONDS = 5
_EVENT_DECODER = msgspec.json.Decoder(job_messages.JobEvent)


class JobRunner(Runner):
    resumable = True
    reporting_instructions = ""

    def __init__(self, context: WorkerContext) -> None:
        self.context = context
        self.sandbox = self._sandbox_level = get_sandbox_level(
            context.worker.launch, context.settings
        )
        # Paths in prompts are relative to the workspace. The process runs only this runner.
        os.chdir(context.worker.workspace)

    @abstractmethod
    async def run_job(self, prompts: Sequence[str]) -> Packet:
        """Run the job. `prompts` are the dispatch's prompt, if any, then the task's objective."""

    async def run_turn(self, messages: Sequence[InputMessage]) -> TurnResult:
        context = self.context
        reporter = context.reporter
        texts = (reporter.dispatch.prompt.prompt, reporter.task.definition.objective)
        try:
            packet = await self.run_job([text for text in texts if text.strip()])
        except* (TravisError, OSError) as error_group:
            packet = job_messages.build_failure_packet(unwrap_exception_group(error_group))
        # There is no model to steer, and an unread message would block the report.
        unread = await trio.to_thread.run_sync(context.inbox.list_unread, reporter.dispatch.id)
        context.inbox.mark_consumed(message.id for message in unread)
        await trio.to_thread.run_sync(reporter.commit_and_report, packet)
        return TurnResult()

    def build_sandbox(
        self, output_paths: Sequence[Path], input_paths: Sequence[Path], argv: Sequence[str] = ()
    ) -> WorkspaceSandbox | None:
        """Return a sandbox that can write `output_paths`, and read `input_paths` and the workspace.

        The paths under /tmp that `argv` names stay readable.
        """
        if self._sandbox_level is None:
            return None
        context, worker = self.context, self.context.worker
        private_directory = get_worker_file_path(context.store, worker.id, "private")
        readable_paths = [worker.workspace, *(str(path.absolute()) for path in input_paths)]
        return build_workspace_sandbox(
            ensure_private_directory(private_directory / "job"),
            self._sandbox_level,
            project=Path(worker.launch.repository),
            private_directory=private_directory,
            env=os.environ,
            readable=[*readable_paths, *context.settings.readable],
            writable=[*(str(path.absolute()) for path in output_paths), *context.settings.writable],
            hidden=[str(context.store.socket_directory)],
            commands=[shlex.join(argv)],
        )

    async def run_job_process(
        self,
        request: job_messages.JobRequest,
        sandbox: WorkspaceSandbox | None,
        variables: Mapping[str, str],
    ) -> Packet:
        """Run `request` in a process inside `sandbox`, with the additional `variables`."""
        context, workspace = self.context, self.context.worker.workspace
        # Unbounded, because the job limits the number of its status messages.
        status_sender, status_receiver = trio.open_memory_channel[str](math.inf)
        packets: list[Packet] = []

        def handle_line(line: str) -> None:
            with suppress(msgspec.DecodeError):
                match _EVENT_DECODER.decode(line):
                    case job_messages.LogEvent(text):
                        context.log_activity("status", text)
                    case job_messages.StatusEvent(text):
                        status_sender.send_nowait(text)
                    case job_messages.UsageEvent(usage):
                        context.budget_tracker.charge_usage(usage)
                    case job_messages.ResultEvent(packet):
                        packets.append(packet)

        async def post_status_messages() -> None:
            async for text in status_receiver:
                await trio.to_thread.run_sync(
                    context.reporter.post_message, "status", TextPayload(text=text)
                )

        stderr_tail = process.TailBuffer(STDERR_TAIL_BYTES)
        async with (
            trio.open_nursery() as nursery,
            status_sender,
            process.spawn_owned(
                wrap_command(sandbox, _JOB_ARGV, workspace),
                cwd=workspace,
                env=add_owner_tag({**os.environ, **variables}, get_owner_tag(context.worker)),
                stdin=subprocess.PIPE,
                stderr=subprocess.PIPE,
            ) as child,
        ):
            nursery.start_soon(post_status_messages)
            try:
                result = await process.stream_until_exit(
                    child, LineSplitter(handle_line), stderr_tail, msgspec.json.encode(request)
                )
            except trio.Cancelled:
                # A batch records what its running episodes have spent when it is interrupted.
                with trio.move_on_after(_CANCEL_TIMEOUT_SECONDS, shield=True):
                    await trio.to_thread.run_sync(process.interrupt_group, child.pid)
                    await child.wait()
                raise
        if not packets:
            error = format_exit_error(result.exit_code, stderr_tail.get_redacted_text())
            message = f"The job's process gave no result. {error}"
            raise TravisError(
                ErrorCode.JOB_FAILED, append_explanation(sandbox, "", message, workspace)
            )
        packet = packets[-1]
        if packet.outcome == "failed":
            summary = append_explanation(sandbox, "", packet.summary, workspace)
            return msgspec.structs.replace(packet, summary=summary)
        return packet
