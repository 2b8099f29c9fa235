"""The `command` worker type: any agent that takes a prompt, works, and exits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from travis.actors.external import presets
from travis.actors.external.cli_process import (
    STDERR_TAIL_BYTES,
    format_exit_error,
    stream_cli_output,
)
from travis.actors.external.output_collector import OutputCollector
from travis.callbacks import ignore
from travis.mailbox.budget import subtract_usage
from travis.workers.runners.base import InputMessage, Runner
from travis.workers.runners.context import WorkerContext
from travis.workers.runners.external.base import ExternalRunner
from travis.workers.runners.external.preflight import validate_launch

__all__ = ["open_runner", "validate_launch"]


@contextmanager
def open_runner(context: WorkerContext) -> Iterator[Runner]:
    yield _CliRunner(context)


class _CliRunner(ExternalRunner):
    async def run_agent(
        self, messages: Sequence[InputMessage], transcript: OutputCollector
    ) -> str | None:
        try:
            if self.session_state.session:
                error = await self._run_process(messages, transcript)
                # An agent reports its session id before it acts, so a retry repeats no effect.
                if transcript.session_id or not error:
                    return error
                transcript.error = None
            self.reset_session()
            return await self._run_process(messages, transcript)
        finally:
            self.session_state.session = transcript.session_id or self.session_state.session

    async def _run_process(
        self, messages: Sequence[InputMessage], transcript: OutputCollector
    ) -> str | None:
        preset, prompt = self.agent.preset, self.build_prompt(messages)
        argv = presets.build_command_line(
            preset,
            prompt=prompt,
            model=self.agent.model,
            session=self.session_state.session,
            usd=self._format_remaining_usd(),
        )
        stdin = b"" if preset.has_placeholder("prompt") else prompt.encode()
        # For an agent that prints no events, stderr is often the only sign of progress.
        on_stderr_line = ignore if preset.format else partial(self.context.log_activity, "output")
        async with self.spawn_agent(argv) as child:
            result = await stream_cli_output(
                child, stdin, partial(transcript.parse_line, preset.format), on_stderr_line
            )
        if transcript.error or result.exit_code == 0:
            return transcript.error
        if result.exit_code > 0:
            # The last message of an agent that prints events is the model's text.
            stdout_tail = "" if preset.format else transcript.last_message
            transcript.failure_output = result.stderr_tail or stdout_tail
        return format_exit_error(
            result.exit_code, result.stderr_tail or transcript.last_message[-STDERR_TAIL_BYTES:]
        )

    def _format_remaining_usd(self) -> str | None:
        """Return the remaining budget in USD, for an agent that can enforce it itself."""
        remaining_amounts = [
            remaining_usd
            for account in self.context.budget_tracker.get_accounts()
            if (remaining_usd := subtract_usage(account.budget, account.usage).usd) is not None
        ]
        return f"{max(min(remaining_amounts), 1e-6):.6f}" if remaining_amounts else None
