"""Decide when to compact a conversation, and append the compaction entry to its log."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec

from travis.actors.compaction import preserved_context
from travis.actors.core.model_selection import get_deployment_key
from travis.actors.core.session_state import SessionState
from travis.actors.hooks import SessionChange
from travis.actors.providers.catalog.capabilities import clamp_thinking_level
from travis.actors.providers.params import GenerationParams
from travis.actors.providers.types import ModelContext, Route
from travis.actors.sessions.entries import RESTORE_MESSAGE_TYPE
from travis.actors.types import events, token_estimates
from travis.actors.types.messages import (
    AssistantMessage,
    CompactionSummary,
    CustomMessage,
    Message,
    ToolResultMessage,
    extract_text,
)
from travis.errors import TravisError
from travis.redact import redact_all_secrets
from travis.text import format_count
lazy from travis.actors.compaction.summaries import (
    MAX_SUMMARY_PASSES,
    Summariser,
    compute_transcript_capacity,
    format_transcript,
    require_summary_text,
)

TARGET_SUMMARY_TOKENS, MAX_DEEP_SUMMARY_TOKENS = 2048, 4096
# Every model's window exceeds this, so a lookup would only delay a smaller request.
_WINDOW_LOOKUP_THRESHOLD_TOKENS = 3000
_MAX_TOOL_OUTPUT_TOKENS = 16_000  # an upper bound on any tool's result


class CompactionSettings(msgspec.Struct, frozen=True):
    enabled: bool = True


class CompactionResult(msgspec.Struct, rename="camel"):
    """The result of one compaction attempt. The fields are those of the RPC result."""

    messages: list[Message]
    tokens_before: int
    focus: str | None = None
    deep: bool = False
    compressed: bool = False
    noop: bool = True
    summary: str | None = None
    details: dict[str, Any] | None = None
    first_kept_entry_id: str | None = None
    first_kept_message_index: int | None = None
    deep_stop_reason: str | None = None
    target_tokens: int | None = None
    compression_passes: int = 0
    summary_model_requested: str | None = None
    summary_model_used: str | None = None
    summary_model_fallback: bool = False
    summary_model_error: str | None = None
    summary_model_dedicated: bool = False
    headline: str = ""
    token_line: str = ""
    note: str | None = None
    warning: str | None = None
    info: str | None = None


class _CompactionSkippedError(TravisError):
    """The compaction would be useless or unsafe. The session is unchanged."""


class Compactor:
    def __init__(self, session_state: SessionState, settings: CompactionSettings) -> None:
        self._session_state, self._auto_compact = session_state, settings.enabled
        # (context window, token density) by deployment, derived from overflow errors
        self._observed_limits: dict[str, tuple[int, float]] = {}
        self._last_attempt = ("", 0)  # (session id, token count afterwards)

    def estimate_context_tokens(self, max_result_tokens: int = 2**31) -> int:
        """Return the provider's last token count plus an estimate for the later messages."""
        history, token_count = self._session_state.history, 0
        for index in reversed(range(len(history.messages))):
            message = history.messages[index]
            token_count += token_estimates.estimate_message_tokens(message, max_result_tokens)
            successful_reply = (
                isinstance(message, AssistantMessage) and not message.failed and message
            )
            if (
                successful_reply
                and successful_reply.usage.prompt_tokens
                and index >= history.compacted_count
            ):
                return successful_reply.usage.prompt_tokens + token_count
        return token_count + self._estimate_overhead_tokens()

    def _estimate_overhead_tokens(self) -> int:
        tool_tokens = (
            len(msgspec.json.encode(self._session_state.tool_specs))
            // token_estimates.BYTES_PER_TOKEN
        )
        return token_estimates.estimate_text_tokens(self._session_state.system_prompt) + tool_tokens

    async def resolve_budget(self, route: Route) -> token_estimates.ContextBudget:
        return self._compute_budget(
            await self._session_state.model_selection.resolve_context_window(route)
        )

    def _compute_budget(self, route: Route) -> token_estimates.ContextBudget:
        model = route.model
        window, density = self._observed_limits.get(
            get_deployment_key(route), (model.context_window, 1)
        )
        return token_estimates.compute_context_budget(
            window, route.params.max_tokens or model.max_tokens, density
        )

    async def prepare_request(self, route: Route, system_prompt: str) -> tuple[Route, ModelContext]:
        """Return the route and context of the next request, compacting first if necessary."""
        session_state = self._session_state
        budget = (
            self._compute_budget(route)
            if self.estimate_context_tokens() < _WINDOW_LOOKUP_THRESHOLD_TOKENS
            else await self.resolve_budget(route)
        )
        token_count = self.estimate_context_tokens(budget.max_result_tokens)
        if self._auto_compact and await self._should_compact(token_count, budget):
            await self._try_compact("threshold", route)
            token_count = self.estimate_context_tokens(budget.max_result_tokens)
        messages = session_state.history.get_model_messages()
        if budget.max_result_tokens < _MAX_TOOL_OUTPUT_TOKENS:
            messages = [
                token_estimates.truncate_tool_result(message, budget.max_result_tokens)
                for message in messages
            ]
        if (route.params.max_tokens or 0) > (
            remaining_tokens := max(budget.window - token_count, 256)
        ):
            params = msgspec.structs.replace(route.params, max_tokens=remaining_tokens)
            route = msgspec.structs.replace(route, params=params)
        return route, ModelContext(system_prompt, messages, session_state.tool_specs)

    async def _should_compact(
        self, token_count: int, budget: token_estimates.ContextBudget
    ) -> bool:
        trigger = budget.trigger_tokens
        if token_count >= _WINDOW_LOOKUP_THRESHOLD_TOKENS and (
            summary_route := self._session_state.model_selection.get_summary_route()[0]
        ):
            window = (await self.resolve_budget(summary_route)).window
            trigger = min(
                trigger,
                compute_transcript_capacity(window, min(TARGET_SUMMARY_TOKENS, window // 10))
                * MAX_SUMMARY_PASSES,
            )
        session_id, previous_token_count = self._last_attempt
        # After any attempt, wait for the context to grow before paying for another.
        return token_count >= trigger and (
            session_id != self._session_state.log.id
            or token_count >= previous_token_count + trigger // 10
        )

    async def recover_from_overflow(self, route: Route, error: str) -> bool:
        """Compact after the context overflow `error`. Return whether to repeat the request."""
        if not self._auto_compact:
            return False
        previous_budget = await self.resolve_budget(route)
        token_count = self.estimate_context_tokens(previous_budget.max_result_tokens)
        window = token_estimates.parse_context_window(error) or min(
            previous_budget.window, max(token_count * 9 // 10, 2048)
        )
        # If the estimate fit the window, this text has more tokens per byte than estimated.
        density = (
            min(previous_budget.density * max(1.25 * window / token_count, 1), 8)
            if token_count < window
            else 1
        )
        self._observed_limits[get_deployment_key(route)] = (
            window,
            max(density, previous_budget.density),
        )
        compacted = await self._try_compact("overflow", route)
        return (
            compacted
            or self.estimate_context_tokens((await self.resolve_budget(route)).max_result_tokens)
            < token_count
        )

    async def _try_compact(self, reason: events.CompactionReason, route: Route) -> bool:
        try:
            was_compacted = (await self.compact(reason=reason, route=route)).compressed
        except TravisError:
            was_compacted = False  # reported by `CompactionEnd`; the request may still fit
        self._last_attempt = (
            self._session_state.log.id,
            self.estimate_context_tokens((await self.resolve_budget(route)).max_result_tokens),
        )
        return was_compacted

    async def compact(
        self,
        focus: str | None = None,
        deep: bool = False,
        reason: events.CompactionReason = "manual",
        route: Route | None = None,
    ) -> CompactionResult:
        session_state, route = self._session_state, route or self._session_state.route
        result = CompactionResult(
            list(session_state.messages), self.estimate_context_tokens(), focus or None, deep
        )
        session_state.emit(events.CompactionStart(reason))
        end_event = events.CompactionEnd(reason, aborted=True)
        try:
            entry = await self._run_compaction(result, reason, route)
            end_event = events.CompactionEnd(reason, entry, will_retry=reason == "overflow")
        except _CompactionSkippedError as skip_error:
            result.headline, result.note = "Nothing was compacted.", str(skip_error)
            result.deep_stop_reason = skip_error.code if deep else None
            end_event = events.CompactionEnd(reason)
        except TravisError as error:
            end_event = events.CompactionEnd(reason, error_message=str(error))
            raise
        finally:
            session_state.emit(end_event)
        return result

    async def _run_compaction(
        self, result: CompactionResult, reason: str, route: Route
    ) -> dict[str, Any]:
        session_state, budget = self._session_state, await self.resolve_budget(route)
        messages, ids, branch = (
            session_state.messages,
            session_state.history.entry_ids,
            session_state.log.get_active_branch(),
        )
        token_counts = [
            token_estimates.estimate_message_tokens(message, budget.max_result_tokens)
            for message in messages
        ]
        if result.deep:
            _require_finished_turn(messages)
        cut_index = (
            len(messages) if result.deep else self._find_cut_index(token_counts, budget, reason)
        )
        older_messages = messages[:cut_index]
        if all(isinstance(message, CompactionSummary) for message in older_messages):
            raise _CompactionSkippedError(
                "nothing_to_compact", "There is nothing old enough to summarise."
            )
        first_kept_id = ids[cut_index] if cut_index < len(ids) else ""
        hook_summary = (
            await session_state.hooks.session_change(
                SessionChange("compact", first_kept_id, focus=result.focus)
            )
        ).summary
        summary_text = hook_summary or await self._summarise_messages(older_messages, result, route)
        summarised_entries = branch[
            : next((n for n, e in enumerate(branch) if e["id"] == first_kept_id), len(branch))
        ]
        requests = (
            []
            if result.deep
            else preserved_context.select_pinned_requests(
                summarised_entries, budget.trigger_tokens // 4
            )
        )
        files = preserved_context.collect_accessed_files(branch, older_messages)
        summary = preserved_context.append_preserved_sections(
            redact_all_secrets(summary_text), requests, files
        )
        saved_tokens = sum(token_counts[:cut_index]) - token_estimates.estimate_message_tokens(
            CompactionSummary(summary)
        )
        if saved_tokens <= 0 or (result.deep and saved_tokens < min(256, sum(token_counts) / 20)):
            raise _CompactionSkippedError(
                "insufficient_reduction", "The summary would save too little."
            )
        details: dict[str, Any] = dict(files)
        if result.deep:
            details |= {
                "deepStrategy": "checkpoint",
                "handoffTokens": token_estimates.estimate_text_tokens(summary),
            }
            details |= {
                "repairCount": result.compression_passes - 1,
                "targetTokens": TARGET_SUMMARY_TOKENS,
            }
        fields = {"firstKeptEntryId": first_kept_id, "tokensBefore": result.tokens_before}
        entry = session_state.log.append("compaction", summary=summary, details=details, **fields)
        session_state.reload_history()
        await session_state.log.sync_in_thread()
        result.compressed, result.noop, result.messages = True, False, list(session_state.messages)
        result.summary, result.details = summary, details
        result.first_kept_entry_id, result.first_kept_message_index = first_kept_id, cut_index
        retained_count = len(messages) - cut_index
        result.headline = (
            f"Summarised {format_count(cut_index, 'message')} and kept {retained_count:,}."
        )
        result.token_line = (
            f"About {result.tokens_before:,} tokens are now {self.estimate_context_tokens():,}."
        )
        return entry

    def _find_cut_index(
        self, token_counts: list[int], budget: token_estimates.ContextBudget, reason: str
    ) -> int:
        actual_tokens = self.estimate_context_tokens(budget.max_result_tokens)
        actual_tokens = max(actual_tokens, budget.window) if reason == "overflow" else actual_tokens
        # The provider's count gives the factor by which this text was underestimated.
        density = max(actual_tokens / (sum(token_counts) + self._estimate_overhead_tokens()), 1)
        tail_tokens = min(int(budget.tail_tokens / density), sum(token_counts) // 3)
        max_last_step_tokens = int(
            (budget.trigger_tokens / density - self._estimate_overhead_tokens()) / 2
        )
        return token_estimates.find_cut_index(
            self._session_state.messages, token_counts, tail_tokens, max_last_step_tokens
        )

    async def _summarise_messages(
        self, older_messages: Sequence[Message], result: CompactionResult, route: Route
    ) -> str:
        previous_summary = "".join(
            m.summary for m in older_messages[:1] if isinstance(m, CompactionSummary)
        )
        passages, previous_summary = (
            format_transcript(older_messages[1:] if previous_summary else older_messages),
            preserved_context.strip_preserved_sections(previous_summary),
        )

        async def write_summary(summariser: Summariser) -> str:
            if result.deep:
                return await _write_checkpoint_summary(summariser, passages, previous_summary)
            return await summariser.summarise_in_passes(passages, previous_summary)

        result.target_tokens = TARGET_SUMMARY_TOKENS
        return await self._summarise_with_fallback(write_summary, result, route)

    async def summarise_branch(self, messages: Sequence[Message], focus: str | None) -> str:
        result, passages = CompactionResult([], 0, focus), format_transcript(messages)
        summary_text = await self._summarise_with_fallback(
            lambda s: s.summarise_in_passes(passages), result, self._session_state.route
        )
        return redact_all_secrets(summary_text)

    async def _summarise_with_fallback(
        self,
        write_summary: Callable[[Summariser], Awaitable[str]],
        result: CompactionResult,
        main_route: Route,
    ) -> str:
        """Use the summary model if there is one, and the main model if that fails."""
        dedicated_route, result.summary_model_error = (
            self._session_state.model_selection.get_summary_route()
        )
        result.summary_model_dedicated = dedicated_route is not None
        result.summary_model_requested = (dedicated_route or main_route).model.label

        async def summarise_with_route(route: Route) -> str:
            result.summary_model_used = route.model.label
            window = (await self.resolve_budget(route)).window
            summariser = Summariser(
                self._session_state, route, window, TARGET_SUMMARY_TOKENS, result.focus
            )
            try:
                return await write_summary(summariser)
            finally:
                result.compression_passes = summariser.pass_count
                if summariser.skipped_count:
                    skipped_text = format_count(summariser.skipped_count, "message")
                    self._emit_warning(
                        result, f"The summary leaves out the oldest {skipped_text}: too long."
                    )

        if dedicated_route:
            try:
                return await summarise_with_route(dedicated_route)
            except _CompactionSkippedError:
                raise
            except TravisError as error:
                result.summary_model_error = str(error)
        if result.summary_model_error:
            result.summary_model_fallback = True
            cause = f"The summary model failed, so {main_route.model.label} is used"
            self._emit_warning(result, f"{cause}: {result.summary_model_error}")
        # The session's sampling, stop sequences and thinking level apply only to its turns.
        timeout_params = GenerationParams(timeout_seconds=main_route.params.timeout_seconds)
        min_thinking = clamp_thinking_level(main_route.model, "off")
        return await summarise_with_route(
            msgspec.structs.replace(main_route, params=timeout_params, thinking=min_thinking)
        )

    def _emit_warning(self, result: CompactionResult, text: str) -> None:
        result.warning = text
        self._session_state.emit(events.Notice(text))


def _require_finished_turn(messages: Sequence[Message]) -> None:
    hint = "Let a turn finish first, or use /compact."
    match [
        message
        for message in messages
        if token_estimates.estimate_message_tokens(message) or message is messages[-1]
        if not (isinstance(message, CustomMessage) and message.custom_type == RESTORE_MESSAGE_TYPE)
    ]:
        case [*_, AssistantMessage(failed=True) as last_message]:
            raise _CompactionSkippedError(
                f"{last_message.stop_reason}_assistant", f"The last reply failed. {hint}"
            )
        case [*_, ToolResultMessage() | AssistantMessage(calls=[_, *_])]:
            raise _CompactionSkippedError(
                "unfinished_tool_turn", f"A tool turn is unfinished. {hint}"
            )
        case [*_, last_message] if last_message.role in ("user", "custom"):
            raise _CompactionSkippedError(
                "unanswered_user", f"The last request has no answer. {hint}"
            )


async def _write_checkpoint_summary(
    summariser: Summariser, passages: Sequence[str], previous_summary: str
) -> str:
    """Return a deep summary, written in one request, validated, and retried at most once."""
    if not summariser.can_fit([previous_summary, *passages]):
        hint = "The conversation is too long for the summary model. Use /compact first."
        raise _CompactionSkippedError("summarizer_capacity", hint)
    feedback = ""
    for limit in (TARGET_SUMMARY_TOKENS, MAX_DEEP_SUMMARY_TOKENS):
        reply = await summariser.request_summary(passages, previous_summary, feedback)
        text = require_summary_text(reply) if reply.failed else extract_text(reply.content).strip()
        if redact_all_secrets(text) != text:
            code, reason = "secret_present", "contains text that looks like a secret"
        elif (
            not text
            or reply.stop_reason != "stop"
            or token_estimates.estimate_text_tokens(text) > limit
        ):
            code, reason = "validation_failed", "is empty, too long or cut off"
        else:
            return text
        feedback = f"Your last summary was rejected because it {reason}. Write it again."
    raise _CompactionSkippedError(code, f"The model's summary {reason}.")
