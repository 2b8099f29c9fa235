"""Collect the activity, last message and usage of one turn of an external agent."""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec

from travis.actors.external.event_parsers import (
    EVENT_PARSERS,
    ActivityKind,
    ActivityStep,
    ErrorResponse,
    ExternalEvent,
    ReplyUsage,
    SessionStarted,
    TextOutput,
    TurnFinished,
    UsageReport,
    UsageWindowExhausted,
)
from travis.actors.providers.catalog.pricing import add_catalog_metadata
from travis.actors.providers.limits import (
    MAX_DELAY_SECONDS,
    ProviderLimit,
    recognize_limit,
    recognize_limit_in_output,
)
from travis.actors.providers.types import Model, Rates, Route, add_usage_cost
from travis.callbacks import ignore
from travis.json_depth import check_json_depth
from travis.mailbox.records import BudgetUsage
from travis.redact import redact_registered_secrets, redact_value
from travis.text import replace_surrogates

MAX_LINE_BYTES = 32 * 2**20
_MAX_MESSAGE_LENGTH = 8000


def parse_json_object(line: str) -> dict[str, Any] | None:
    # msgspec rejects the lone surrogate that JavaScript leaves when it truncates text.
    try:
        value = json.loads(check_json_depth(line))
    except ValueError, RecursionError:
        return None
    return value if isinstance(value, dict) else None


class LineSplitter:
    """An output sink that passes each line, truncated to `MAX_LINE_BYTES`, to `on_line`."""

    def __init__(self, on_line: Callable[[str], object]) -> None:
        self._on_line, self._buffer = on_line, bytearray()

    def __call__(self, data: bytes) -> None:
        for index, chunk in enumerate(data.split(b"\n")):
            if index:
                self.flush()
            self._buffer += chunk[: MAX_LINE_BYTES - len(self._buffer)]

    def flush(self) -> None:
        line, self._buffer = self._buffer, bytearray()
        if line:
            self._on_line(line.decode(errors="replace"))


@cache
def _get_anthropic_rates(model: str) -> Rates | None:
    return (
        add_catalog_metadata(Route(Model(model, provider="anthropic"))).model.cost
        if model
        else None
    )


class UsageTotals(msgspec.Struct):
    tokens: int = 0
    usd: float = 0.0


class OutputCollector:
    """Collects one turn, and adds its usage to `session_totals`, which covers earlier turns."""

    def __init__(
        self,
        on_activity: Callable[[ActivityKind, str], object],
        on_spend: Callable[[BudgetUsage], object],
        session_totals: UsageTotals,
        on_progress: Callable[[], object] = ignore,
    ) -> None:
        self.session_id: str | None = None
        self.error: str | None = None
        self.failure_output = ""  # the diagnostics of a process that failed with no `error` event
        self.has_reported_cost = False
        self.has_progress = False  # whether the agent's provider has served it in this turn
        self._on_progress = on_progress
        self._error_response: ErrorResponse | None = None
        self._window_reset_time = 0.0
        self._on_activity, self._on_spend = on_activity, on_spend
        self._session_totals, self._turn_totals = session_totals, UsageTotals()
        self._last_message, self._pending_text, self._in_message = "", "", False
        self._counted_reply_ids: set[str] = set()
        self._models_by_thread: dict[str, str] = {}

    @property
    def last_message(self) -> str:
        """The agent's last message."""
        return replace_surrogates(self._last_message)

    def parse_line(self, format: str | None, line: str) -> None:
        """Parse a `line` of stdout. A line that is not an event in `format` is message text."""
        if format and (raw_event := parse_json_object(line)) is not None:
            for external_event in EVENT_PARSERS[format](redact_value(raw_event)):
                self.add_event(external_event)
        else:
            self.add_event(TextOutput(line + "\n", is_complete=False))

    def add_event(self, external_event: ExternalEvent) -> None:
        match external_event:
            case SessionStarted(id) if re.fullmatch(
                r"\w[\w.-]{0,199}", id, re.ASCII
            ):  # never a flag
                self.session_id = id
            case TextOutput(text, is_complete) if text:
                self._append_text(text, is_complete)
            case ActivityStep(kind, text):
                self.end_message()
                self._on_activity(kind, text)
                if kind == "tool":
                    self._record_progress()
            case ErrorResponse():
                self._error_response = external_event
            case UsageWindowExhausted(reset_time):
                self._window_reset_time = reset_time
            case TurnFinished(error):
                self.error = error and replace_surrogates(error)
            case UsageReport():
                self.has_reported_cost |= external_event.usd is not None
                self._record_usage(external_event)
            case ReplyUsage() if external_event.reply_id not in self._counted_reply_ids:
                self._record_reply_usage(external_event)

    def find_limit(self, now: float) -> ProviderLimit | None:
        """Return the provider's limit that failed the turn, or None."""
        if response := self._error_response:
            text = f"{self.error}\n{response.body}"
            limit = recognize_limit(response.status, response.headers, text, now)
        elif self.error:
            limit = recognize_limit(None, {}, self.error, now)
        else:
            limit = recognize_limit_in_output(self.failure_output, now)
        if limit and limit.kind == "unreachable" and self.has_progress:
            return ProviderLimit("outage", limit.retry_after)
        if limit and limit.kind in ("rate_limit", "usage_limit") and self._window_reset_time > now:
            return ProviderLimit(
                "usage_limit", min(self._window_reset_time - now, MAX_DELAY_SECONDS)
            )
        return limit

    def _record_progress(self) -> None:
        self.has_progress = True
        self._on_progress()

    def end_message(self) -> None:
        if self._pending_text:
            self._on_activity("text", self._pending_text)
        self._pending_text, self._in_message = "", False

    def _append_text(self, text: str, is_complete: bool) -> None:
        if is_complete:
            self.end_message()
        # A secret may be split across deltas, so redact the joined text before truncating it.
        message = self._last_message + text if self._in_message else text
        self._last_message = redact_registered_secrets(message)[-_MAX_MESSAGE_LENGTH:]
        terminator = "\n" if is_complete else ""
        lines, _, self._pending_text = (self._pending_text + text + terminator).rpartition("\n")
        self._pending_text, self._in_message = (
            redact_registered_secrets(self._pending_text)[-_MAX_MESSAGE_LENGTH:],
            not is_complete,
        )
        if lines:
            self._on_activity("text", lines)

    def _record_reply_usage(self, reply_usage: ReplyUsage) -> None:
        if reply_usage.reply_id and reply_usage.model:
            self._counted_reply_ids.add(reply_usage.reply_id)
            self._models_by_thread[reply_usage.thread_id] = reply_usage.model
        if tokens := reply_usage.usage.prompt_tokens + reply_usage.usage.output:
            rates = _get_anthropic_rates(self._models_by_thread.get(reply_usage.thread_id, ""))
            self._record_usage(
                UsageReport(tokens, add_usage_cost(reply_usage.usage, rates).cost.total)
            )

    def _record_usage(self, usage_report: UsageReport) -> None:
        session_totals, tokens, usd = (
            self._session_totals,
            usage_report.tokens,
            usage_report.usd or 0.0,
        )
        if usage_report.is_cumulative:
            # A total that has decreased was reset when this process started.
            if (tokens < session_totals.tokens) if tokens else (0 < usd < session_totals.usd):
                session_totals.tokens, session_totals.usd = (
                    self._turn_totals.tokens,
                    self._turn_totals.usd,
                )
            tokens, usd = max(tokens - session_totals.tokens, 0), max(usd - session_totals.usd, 0.0)
        # The total of a failed turn may count a side request that another model served.
        if tokens and not self.error:
            self._record_progress()
        for totals in (session_totals, self._turn_totals):
            totals.tokens += tokens
            totals.usd += usd
        self._on_spend(
            BudgetUsage(tokens=tokens, usd=usd, cost_known=not usage_report.is_cost_unknown)
        )
