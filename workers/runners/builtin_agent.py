"""The `travis` worker type: the built-in agent, with `report` and `ask` as tools."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import trio
from msgspec import field

from travis.actors.agent import BUILT_IN_TOOLS, Agent, AgentConfig, build_agent
from travis.actors.core.model_actor import CompletionRequest, get_reply_limit
from travis.actors.core.model_gateway import CompletionHandler
from travis.actors.extensions.startup import preload_extensions
from travis.actors.features import register_features
from travis.actors.guards.loop_detection import LoopDetector
from travis.actors.hooks import Hooks, ToolUse
from travis.actors.providers.catalog.pricing import has_known_cost
from travis.actors.providers.catalog.selection import ModelChoice
from travis.actors.sessions.log import generate_session_path
from travis.actors.tools.base import Tool, ToolArguments, Workspace, define_tool, text_result
from travis.actors.types import events
from travis.actors.types.messages import (
    AssistantMessage,
    CustomMessage,
    Usage,
    extract_text,
    to_model_messages,
)
from travis.actors.types.tool_result import ToolResult
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.actor_mailbox import ActorDownError
from travis.mailbox.records import (
    BudgetUsage,
    Packet,
    TextPayload,
    WorkerClaims,
)
from travis.text import truncate_to_line
from travis.workers.env_variables import CAPABILITY_VARIABLE
from travis.workers.paths import get_owner_tag
from travis.workers.runners.base import InputMessage, Runner, TurnResult
from travis.workers.runners.builtin_route import select_worker_route
from travis.workers.runners.context import WorkerContext
from travis.workers.runners.provider_waiter import ProviderWaiter, get_account_digest
from travis.workers.runners.token_limiter import TokenLimiter
from travis.workers.tasks.commit_messages import ChangeDescription
from travis.workers.tasks.prompts import RESUME_PROMPT
from travis.workers.tasks.waits import LimitFailure
lazy from travis.workers.runners.cluster_hooks import checkpoint_before_tool_call

_MAIL_MESSAGE_TYPE = "travis234.mail"
_Text = Annotated[str, msgspec.Meta(min_length=1, max_length=8000)]
_OptionalText = Annotated[str, msgspec.Meta(max_length=8000)]


class _DeclaredTest(msgspec.Struct, frozen=True):
    test: _Text
    reason: _Text


_DeclaredTests = Annotated[list[_DeclaredTest], msgspec.Meta(max_length=200)]


class ReportArguments(ToolArguments, frozen=True):
    """Finish the task. This commits the workspace, so remove scratch files first. `summary` says
    what you did or found. `title` and `body` are the commit message. Give `outcome` failed if
    the task cannot be done."""

    summary: _Text
    title: _OptionalText = ""
    body: _OptionalText = ""
    follow_up_title: _OptionalText = ""
    outcome: Literal["succeeded", "failed"] = "succeeded"
    evidence: Annotated[list[_Text], msgspec.Meta(max_length=200)] = field(default_factory=list)
    out_of_scope_failures: _DeclaredTests = field(default_factory=list)
    contradicting_tests: _DeclaredTests = field(default_factory=list)
    changed_tests: _DeclaredTests = field(default_factory=list)
    no_test_reason: _Text | None = None


class AskArguments(ToolArguments, frozen=True):
    """Ask whoever gave you the task, only if you cannot go on without the answer."""

    question: _Text
    choices: Annotated[list[_Text], msgspec.Meta(max_length=20)] = field(default_factory=list)


def _build_worker_tools(context: WorkerContext) -> list[Tool]:
    async def report(args: ReportArguments, workspace: Workspace) -> ToolResult:
        claims = msgspec.convert(args, WorkerClaims, from_attributes=True)
        packet = Packet(
            outcome=args.outcome,
            summary=args.summary,
            evidence=args.evidence,
            claims=msgspec.UNSET if claims == WorkerClaims() else claims,
        )
        description = ChangeDescription(args.title, args.body, args.follow_up_title)
        await trio.to_thread.run_sync(context.reporter.commit_and_report, packet, description)
        return text_result(f"Reported. {context.reporter.commit_summary}".rstrip(), terminate=True)

    async def ask(args: AskArguments, workspace: Workspace) -> ToolResult:
        await trio.to_thread.run_sync(
            context.reporter.ask_question, TextPayload(text=args.question, choices=args.choices)
        )
        return text_result("Asked. The answer comes as the next message.", terminate=True)

    return [
        define_tool("report", ReportArguments, report, ("read",), True),
        define_tool("ask", AskArguments, ask, ("read",), True),
    ]


async def _request_approval(context: WorkerContext, text: str, choices: Sequence[str]) -> str:
    return await context.request_approval(TextPayload(text=text, choices=list(choices)))


async def _complete_when_served(
    waiter: ProviderWaiter, request: CompletionRequest, send_request: CompletionHandler
) -> AssistantMessage:
    """Model middleware that waits for rate limits and outages through `waiter`."""
    route, replies = request.route, list[AssistantMessage]()
    request = msgspec.structs.replace(request, is_wait_external=waiter.is_enabled)

    async def attempt(report_progress: Callable[[], None]) -> LimitFailure | None:
        replies[:] = [await send_request(request)]
        limit = get_reply_limit(replies[0])
        return LimitFailure(limit, replies[0].error_message or "") if limit else None

    key = "oauth" if route.uses_oauth_token else route.key or ""  # a token changes on each refresh
    account = get_account_digest(route.model.provider, route.model.base_url, key)
    try:
        await waiter.call(account, route.model.label, attempt)
    except TravisError as error:
        if error.code != ErrorCode.WAIT_LIMIT_REACHED:
            raise
        return request.draft.build_message("error", str(error))
    return replies[0]


@contextmanager
def open_runner(context: WorkerContext) -> Iterator[Runner]:
    worker, cwd = context.worker, Path(context.worker.workspace)
    choice = msgspec.convert(worker.launch.choice, ModelChoice)
    token_limiter = TokenLimiter(context, lambda: agent.compactor.estimate_context_tokens())

    waiter = ProviderWaiter(context)

    async def block_if_cancelled(tool_use: ToolUse) -> ToolUse:
        """Once a limit is reached, block the next tool call until the pending abort arrives."""
        if context.budget_tracker.is_turn_cancelled:
            await trio.sleep_forever()
        return tool_use

    def add_hooks(hooks: Hooks) -> None:
        hooks.message.append(LoopDetector())
        hooks.tool_call.append(block_if_cancelled)
        if worker.slot:
            hooks.tool_call.append(partial(checkpoint_before_tool_call, context))

    config = AgentConfig(
        cwd=cwd,
        project=context.project,
        # Loaded before the route is selected, because an extension may provide the model.
        extensions=preload_extensions(context.project),
        route=select_worker_route(choice, context.project),
        choice=choice,
        session_path=Path(worker.session_path)
        if worker.session_path
        else generate_session_path(cwd),
        tools=[*BUILT_IN_TOOLS, *(_build_worker_tools(context) if context.can_report else ())],
        env=context.env,
        flags={"mcp": context.settings.mcp},
        sandbox=context.sandbox,
        approver=partial(_request_approval, context),
        always_allowed=("report", "ask"),
        owner_tag=get_owner_tag(worker),
        unattended=True,
        hooks=[add_hooks],
        model_middleware=[partial(_complete_when_served, waiter), token_limiter.complete],
        # For subagents, which have no middleware. After this, their parent does the waiting.
        max_wait_seconds=min(waiter.policy.release_after_seconds, waiter.policy.max_wait_seconds),
    )
    with build_agent(register_features(config)) as agent:
        yield _BuiltinAgentRunner(context, agent)


class _BuiltinAgentRunner(Runner):
    retains_history = resumable = has_report_tool = accepts_notices = True
    reporting_instructions = (
        "When the work is done, call `report`. Nobody is watching, so do not stop early."
    )

    def __init__(self, context: WorkerContext, agent: Agent) -> None:
        self._context = context
        self._agent = agent
        self._text_buffer = ""
        self._is_cost_known = False  # looked up at the start of each turn
        log = agent.session_state.log
        self.children = [agent.tree.as_child()]
        self.session_id, self.session_path = log.id, str(log.path)
        self.sandbox = context.sandbox.level if context.sandbox else None
        self.model = agent.session_state.route.model.label
        for entry in log.get_active_branch():
            if entry.get("customType") == _MAIL_MESSAGE_TYPE:
                context.inbox.mark_consumed(entry["details"])
        agent.subscribe(self._handle_event)

    async def run_turn(self, messages: Sequence[InputMessage]) -> TurnResult:
        if self._context.can_report:
            capability = self._context.reporter.capability
            self._agent.workspace.processes.env[CAPABILITY_VARIABLE] = capability
        self._is_cost_known = await trio.to_thread.run_sync(
            has_known_cost, self._agent.session_state.route
        )
        mail_message = _build_mail_message(messages)
        pending_reply = await self._agent.send(
            [] if self._is_unanswered(mail_message) else [mail_message]
        )
        try:
            reply = await pending_reply.wait()
        except trio.Cancelled:
            with trio.move_on_after(5, shield=True), suppress(ActorDownError):
                await self._agent.abort_and_wait()
            raise
        return TurnResult(
            extract_text(reply.content), reply.error_message if reply.failed else None
        )

    def _is_unanswered(self, mail_message: CustomMessage) -> bool:
        """Return whether the history ends with this resume prompt, as after a failed probe."""
        if mail_message.content != RESUME_PROMPT:
            return False
        history = to_model_messages(self._agent.session_state.messages)
        return bool(history) and history[-1].content == RESUME_PROMPT

    async def steer(self, message: InputMessage) -> None:
        # `send` would start a new turn if the current one had just ended.
        await self._agent.steer(_build_mail_message([message]))

    async def add_notice(self, message: InputMessage) -> None:
        await self._agent.append_message(_build_mail_message([message]))
        self._context.inbox.mark_consumed([message.id])

    def _handle_event(self, event: events.Event) -> None:
        log_activity = self._context.log_activity
        match event:
            case events.MessageUpdate("text", phase, _, delta):
                self._text_buffer += delta
                if phase == "end":
                    log_activity("text", self._text_buffer)
                    self._text_buffer = ""
                elif "\n" in delta:
                    complete_lines, _, self._text_buffer = self._text_buffer.rpartition("\n")
                    log_activity("text", complete_lines)
            case events.MessageEnd(CustomMessage(custom_type, details=message_ids)) if (
                custom_type == _MAIL_MESSAGE_TYPE
            ):
                self._context.inbox.mark_consumed(message_ids)
            case events.MessageEnd(AssistantMessage() as response) | (
                events.SideRequest() as response
            ):
                self._record_usage(response.usage, f"{response.provider}/{response.model}")
            case events.ToolStart(_, name, args):
                first_argument = next(
                    (value for value in args.values() if isinstance(value, str)), ""
                )
                log_activity("tool", f"{name} {truncate_to_line(first_argument, 200)}")
            case events.ToolEnd(result=result) if result.is_error or result.tool_name == "bash":
                log_activity(
                    "output", "\n".join(extract_text(result.content)[-2000:].splitlines()[-6:])
                )
            case _ if warning := events.format_warning(event):
                self._text_buffer = ""
                log_activity("error", warning)

    def _record_usage(self, usage: Usage, model_label: str) -> None:
        zero_cost_is_valid = not usage.total_tokens or (
            self._is_cost_known and model_label == self.model
        )
        cost_known = zero_cost_is_valid or bool(usage.cost.total)
        self._context.budget_tracker.charge_usage(
            BudgetUsage(tokens=usage.total_tokens, usd=usage.cost.total, cost_known=cost_known)
        )


def _build_mail_message(messages: Sequence[InputMessage]) -> CustomMessage:
    text = "\n\n".join(message.text for message in messages)
    return CustomMessage(_MAIL_MESSAGE_TYPE, text, details=[message.id for message in messages])
