"""The base class of the `command` and `acp` worker types, which run an external agent."""

import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress

import msgspec
import trio

from travis.actors.external import presets
from travis.actors.external.cli_process import spawn_cli
from travis.actors.external.output_collector import OutputCollector, UsageTotals
from travis.errors import TravisError, unwrap_exception_group
from travis.files import write_atomically
from travis.mailbox.records import BudgetUsage, Task
from travis.redact import redact_all_secrets
from travis.supervisor.process_tags import add_owner_tag
from travis.supervisor.sandbox.agent_state import add_agent_state
from travis.supervisor.sandbox.workspace import WorkspaceSandbox, append_explanation, wrap_command
from travis.text import replace_surrogates, truncate_to_line
from travis.workers.credentials import append_withheld_hint, find_suspected_names
from travis.workers.paths import (
    ensure_parent_directory,
    get_owner_tag,
    get_worker_file_path,
    hash_text,
)
from travis.workers.runners.base import InputMessage, Runner, TurnResult
from travis.workers.runners.context import WorkerContext
from travis.workers.runners.external.preflight import resolve_external_agent
from travis.workers.runners.provider_waiter import ProviderWaiter, get_account_digest
from travis.workers.tasks.contributions import format_agent_name
from travis.workers.tasks.prompts import RESUME_PROMPT
from travis.workers.tasks.waits import LimitFailure

_HISTORY_SEPARATOR = "You have worked on all that before, and the workspace is as you left it. Now:"
_MAX_LIMIT_LENGTH = 600


class ExternalSessionState(msgspec.Struct):
    """The state of the agent's conversation, stored so that it survives the worker's process."""

    agent: str | None = None  # a task can change its agent
    session: str | None = None
    used: UsageTotals = msgspec.field(default_factory=UsageTotals)  # in that session
    # The messages sent so far, by id, for an agent that cannot resume a session.
    sent_messages: dict[str, str] = msgspec.field(default_factory=dict, name="letters")


class ExternalRunner(Runner):
    # Not `resumable`: the progress of a turn is unknown after its worker is killed.
    retains_history = True
    reporting_instructions = (
        "Nobody is watching, so do not stop to ask. Leave your changes in this directory, "
        "without scratch files; you need not commit them. Then stop, and say briefly what you did."
    )

    def __init__(self, context: WorkerContext) -> None:
        self.context = context
        self.agent = resolve_external_agent(context.worker.launch, context.project)
        self.key_names = self.agent.key_variables.keys()
        self._state_path = get_worker_file_path(context.store, context.worker.id, "memory")
        self.session_state, self._turn_incomplete = ExternalSessionState(), False
        with suppress(FileNotFoundError):
            self.session_state = msgspec.json.decode(
                self._state_path.read_bytes(), type=ExternalSessionState
            )
        if self.session_state.agent not in (None, self.agent.name):
            self.session_state = ExternalSessionState()
        self.session_state.agent = self.agent.name
        self._prints_events = self.agent.preset.type == "acp" or bool(self.agent.preset.format)
        self._waiter = ProviderWaiter(context, is_observable=self._prints_events)
        self.model = self.agent.model
        self.sandbox = context.sandbox.level if context.sandbox else None
        self._agent_sandbox = self._build_agent_sandbox()
        context.inbox.mark_consumed(self.session_state.sent_messages)

    @abstractmethod
    async def run_agent(
        self, messages: Sequence[InputMessage], transcript: OutputCollector
    ) -> str | None:
        """Send `messages` to the agent as one turn. Return the error message if it fails."""

    async def run_turn(self, messages: Sequence[InputMessage]) -> TurnResult:
        if self._turn_incomplete:  # the dispatch loop crashed and was restarted
            self._turn_incomplete = False
            return TurnResult(error="The agent was cut off in mid-turn, so its outcome is unknown.")
        turn_result, inbox = TurnResult(), self.context.inbox

        async def attempt(report_progress: Callable[[], None]) -> LimitFailure | None:
            nonlocal turn_result
            unsent_messages = [message for message in messages if not inbox.is_consumed(message.id)]
            turn_result, failure = await self._run_once(
                unsent_messages or [InputMessage("", RESUME_PROMPT)], report_progress
            )
            return failure

        keys = sorted(self.agent.key_variables.values())
        account = get_account_digest(self.agent.name, *keys)
        await self._waiter.call(account, format_agent_name(self.agent.name, self.model), attempt)
        return turn_result

    async def _run_once(
        self, messages: Sequence[InputMessage], report_progress: Callable[[], None]
    ) -> tuple[TurnResult, LimitFailure | None]:
        """Run the agent until it stops. Return (the result, the limit that stopped it)."""
        context = self.context
        transcript = OutputCollector(
            context.log_activity,
            context.budget_tracker.charge_usage,
            self.session_state.used,
            report_progress,
        )
        self._turn_incomplete, succeeded, limit = True, False, None
        had_session = bool(self.session_state.session)
        try:
            try:
                error = await self.run_agent(messages, transcript)
                limit = transcript.find_limit(time.time()) if error else None
            except* (TravisError, OSError) as group:
                error = str(unwrap_exception_group(group))
            self._turn_incomplete, succeeded = False, not error
            # An agent that has begun the work is told to continue, and not to start again.
            if succeeded or (limit and (transcript.has_progress or not self._prints_events)):
                sent_messages = {message.id: message.text for message in messages if message.id}
                self.session_state.sent_messages |= sent_messages
                context.inbox.mark_consumed(sent_messages)
            elif limit and not had_session:
                # Otherwise each probe would add another copy of the prompt to the session.
                self.session_state.session, self.session_state.used = None, UsageTotals()
        finally:
            self._turn_incomplete &= not context.budget_tracker.is_turn_cancelled
            transcript.end_message()
            write_atomically(
                ensure_parent_directory(self._state_path), msgspec.json.encode(self.session_state)
            )
            # An agent that reports each reply's cost spent nothing if it failed before the first.
            assume_zero_cost = self.agent.preset.reports_cost and not succeeded
            if not (transcript.has_reported_cost or assume_zero_cost):
                context.budget_tracker.charge_usage(BudgetUsage(cost_known=False))
        if error and not limit:
            error = append_explanation(self._agent_sandbox, "", error, context.worker.workspace)
            withheld_names = [name for name in context.withheld_names if name not in self.key_names]
            error = append_withheld_hint(error, find_suspected_names(withheld_names, "", error))
        error = error and redact_all_secrets(replace_surrogates(f"{self.agent.name}: {error}"))
        message = truncate_to_line(error or "", _MAX_LIMIT_LENGTH)
        failure = LimitFailure(limit, message) if limit else None
        return TurnResult(transcript.last_message, error), failure

    def build_prompt(self, messages: Sequence[InputMessage]) -> str:
        """Return the prompt for `messages`, with all earlier ones if there is no session."""
        previous_texts = (
            [] if self.session_state.session else list(self.session_state.sent_messages.values())
        )
        if previous_texts:
            previous_texts.append(_HISTORY_SEPARATOR)
        texts = [*previous_texts, *(message.text for message in messages)]
        return presets.escape_prompt("\n\n".join(texts))

    def reset_session(self) -> None:
        if self.session_state.session:
            self.context.log_activity(
                "status", "Its session cannot be resumed, so it starts a new one."
            )
        self.session_state.session = None
        self.session_state.used.tokens, self.session_state.used.usd = 0, 0.0

    def spawn_agent(self, argv: Sequence[str]) -> AbstractAsyncContextManager[trio.Process]:
        """Start `argv` in the workspace, with the agent's sandbox and keys."""
        worker = self.context.worker
        env = presets.build_environment(self.context.env, self.agent.key_variables)
        return spawn_cli(
            wrap_command(self._agent_sandbox, argv, worker.workspace),
            worker.workspace,
            add_owner_tag(env, get_owner_tag(worker)),
        )

    def _build_agent_sandbox(self) -> WorkspaceSandbox | None:
        """Return the worker's sandbox, with access to this agent's program and login."""
        context, preset = self.context, self.agent.preset
        if context.sandbox is None:
            return None
        private_directory = get_worker_file_path(context.store, context.worker.id, "private")
        return add_agent_state(
            context.sandbox,
            preset.state_directories,
            preset.command[0],
            context.env,
            private_directory / self._get_state_directory_name(),
        )

    def _get_state_directory_name(self) -> str:
        """Return a name that no other agent of the task uses, so that each has its own settings."""
        earlier = self.context.store.get(Task, self.context.task_id).contributions
        is_first_agent = not earlier or earlier[0].agent == self.agent.name
        return "agent" if is_first_agent else f"agent-{hash_text(self.agent.name)[:8]}"
