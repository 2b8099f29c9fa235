"""The model actor: returns one complete reply for a context, retrying transient errors."""

import time
from collections.abc import Awaitable, Callable
from typing import Annotated

import msgspec
import trio

from travis.actors.providers.catalog.pricing import add_catalog_metadata_async
from travis.actors.providers.errors import ProviderLimitError, get_provider_limit
from travis.actors.providers.limits import (
    ProviderLimit,
    describe_excessive_wait,
    get_backoff_seconds,
)
from travis.actors.providers.rejected_content import (
    REJECTED_IMAGES,
    RejectedContent,
    find_rejected_content,
    strip_rejected_content,
)
from travis.actors.providers.response_builder import ResponseBuilder
from travis.actors.providers.types import (
    ModelContext,
    ProviderError,
    ProviderUnreachableError,
    Rates,
    RequestHooks,
    Route,
)
from travis.actors.types.events import Listener, Notice, ProviderWait, RetryEnd, RetryStart
from travis.actors.types.messages import AssistantMessage, ToolResultMessage
from travis.mailbox.actor_mailbox import Mailbox, Request
from travis.redact import REDACTED_PLACEHOLDER, redact_all_secrets
from travis.supervisor.tree import ChildContext, ChildSpec
lazy from travis.actors.providers.transport import Transport

# The `diagnostics` of a reply that failed only because the provider was down or overloaded.
OUTAGE_DIAGNOSTICS = [{"type": "provider_outage"}]
# The `diagnostics` of a reply that failed because the prompt exceeds the context window.
OVERFLOW_DIAGNOSTICS = [{"type": "context_overflow"}]
# A server that has never responded probably has a wrong URL, so it gets one quick retry.
_UNREACHABLE_RETRY_SECONDS = 0.25
_CLOCK_CHECK_SECONDS = 10
_Milliseconds = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


class ProviderRetrySettings(msgspec.Struct, frozen=True, rename="camel"):
    max_retry_delay_ms: _Milliseconds = 300_000


class RetrySettings(msgspec.Struct, frozen=True, rename="camel"):
    enabled: bool = True
    max_retries: Annotated[int, msgspec.Meta(ge=0, le=100)] = 3
    # For a worker that already has a reply, so that a few broken replies do not fail a long task.
    unattended_retries: Annotated[int, msgspec.Meta(ge=0, le=100)] = 8
    base_delay_ms: _Milliseconds = 2000
    provider: ProviderRetrySettings = ProviderRetrySettings()
    # For a rate limit or an outage, in workers, the chat and print mode.
    max_wait_seconds: Annotated[float, msgspec.Meta(ge=0, le=2**40)] = 12 * 3600

    def get_max_wait_seconds(self, override: float | None) -> float:
        """Return `override`, the value of `--max-wait`, or else the configured limit."""
        if override is not None:
            return override
        return self.max_wait_seconds if self.enabled else 0


class CompletionRequest(Request[AssistantMessage], frozen=True):
    """The caller supplies `draft`, so that it keeps the partial reply if it aborts."""

    route: Route
    context: ModelContext
    draft: ResponseBuilder
    hooks: RequestHooks = RequestHooks()
    unattended: bool = False
    is_wait_external: bool = False  # the caller waits for a rate limit or an outage to end


class ModelClient:
    """The model actor's request handler. It can also be used without a supervisor."""

    def __init__(
        self, retry_settings: RetrySettings, emit: Listener, max_wait_seconds: float = 0
    ) -> None:
        self._max_wait_seconds = max_wait_seconds
        self.transport = Transport()
        self._retry_settings, self._emit = retry_settings, emit
        self._rates: dict[str, Rates | None] = {}
        self._rejected_content: dict[str, RejectedContent] = {}  # by model

    async def complete(self, request: CompletionRequest) -> AssistantMessage:
        model, draft = request.route.model, request.draft

        async def find_rates() -> None:
            draft.rates = self._rates[model.label] = (
                await add_catalog_metadata_async(request.route)
            ).model.cost

        draft.rates = model.cost or self._rates.get(model.label)
        retry_settings, history = self._retry_settings, request.context.messages
        if request.unattended and any(isinstance(m, AssistantMessage) for m in history):
            max_retries = max(retry_settings.max_retries, retry_settings.unattended_retries)
            retry_settings = msgspec.structs.replace(retry_settings, max_retries=max_retries)
        async with trio.open_nursery() as nursery:
            if not model.cost and model.label not in self._rates:
                nursery.start_soon(find_rates)
            error = await call_with_retries(
                lambda: self._attempt_request(request),
                retry_settings,
                self._emit,
                self._max_wait_seconds,
                request.is_wait_external,
            )
        if error:
            error_reply = draft.build_message("error", redact_all_secrets(str(error)))
            diagnostics = _get_diagnostics(error, request.is_wait_external)
            return msgspec.structs.replace(error_reply, content=[], diagnostics=diagnostics)
        draft.close({m.tool_call_id for m in history if isinstance(m, ToolResultMessage)})
        return draft.build_message()

    async def _attempt_request(self, request: CompletionRequest) -> ProviderError | None:
        """Send `request`, and resend it without any history content that the provider rejects."""
        label, history = request.route.model.label, request.context.messages
        rejected = previously_rejected = self._rejected_content.get(label, RejectedContent())
        while (error := await self._send_request(request, rejected)) and (
            newly_rejected := find_rejected_content(error, history) - rejected
        ):
            rejected |= newly_rejected
        # Only a successful request proves that the removed content was the cause.
        if error is None and rejected != previously_rejected:
            self._rejected_content[label] = rejected
            if any(kind == REJECTED_IMAGES for kind, _ in rejected - previously_rejected):
                self._emit(Notice(f"{label} refused an image, so earlier images are omitted."))
        return error

    async def _send_request(
        self, request: CompletionRequest, rejected: RejectedContent
    ) -> ProviderError | None:
        context = request.context
        if rejected:
            messages = [strip_rejected_content(rejected, message) for message in context.messages]
            context = msgspec.structs.replace(context, messages=messages)
        request.draft.reset()
        try:
            await self.transport.stream(request.route, context, request.draft, request.hooks)
        except ProviderError as error:
            request.draft.discard()
            # Providers echo an invalid key, which may be too short for pattern-based redaction.
            if len(key := request.route.key or "") > 5 and not key.isalpha():
                error.args = (str(error).replace(key, REDACTED_PLACEHOLDER),)
            return error
        return None


def create_model_actor(
    mailbox: Mailbox[CompletionRequest],
    retry_settings: RetrySettings,
    emit: Listener,
    max_wait_seconds: float = 0,
) -> ChildSpec:
    async def run(child_context: ChildContext) -> None:
        child_context.mark_ready()
        await trio.lowlevel.checkpoint()
        # This imports httpx. Doing so after `mark_ready` lets a worker start 100 ms sooner.
        client = ModelClient(retry_settings, emit, max_wait_seconds)
        try:
            await mailbox.serve(client.complete)
        finally:
            with child_context.get_cleanup_scope():
                await client.transport.aclose()

    return ChildSpec("model", run, mailbox=mailbox)


def get_reply_limit(reply: AssistantMessage) -> ProviderLimit | None:
    """Return the limit that failed `reply`, if its request had `is_wait_external` set."""
    match reply.diagnostics:
        case [{"type": "provider_limit"} as fields]:
            return msgspec.convert(fields, ProviderLimit)
    return None


def _get_diagnostics(error: ProviderError, is_wait_external: bool) -> object:
    if is_wait_external and (limit := get_provider_limit(error)):
        return [{"type": "provider_limit", **msgspec.to_builtins(limit)}]
    if error.retryable:
        return OUTAGE_DIAGNOSTICS
    return OVERFLOW_DIAGNOSTICS if error.context_overflow else None


async def call_with_retries(
    attempt: Callable[[], Awaitable[ProviderError | None]],
    retry_settings: RetrySettings,
    emit: Listener,
    max_wait_seconds: float = 0,
    is_wait_external: bool = False,
) -> ProviderError | None:
    """Call `attempt` until it returns None or a final error.

    A rate limit or an outage is returned at once if `is_wait_external`. Otherwise it is retried
    for `max_wait_seconds`, or like any other retryable error if that is 0.
    """
    retry_count = wait_count = 0
    waited_seconds = 0.0
    while (error := await attempt()) and error.retryable:
        message = redact_all_secrets(str(error))
        if is_wait_external and isinstance(error, ProviderLimitError):
            break
        if max_wait_seconds and isinstance(error, ProviderLimitError):
            backoff = get_backoff_seconds(wait_count + 1, retry_settings.base_delay_ms / 1000)
            delay = max(error.retry_after, backoff)
            if waited_seconds + delay > max_wait_seconds:
                excess_text = describe_excessive_wait(time.time() + delay, max_wait_seconds)
                error = ProviderError(f"{error} {excess_text}", retryable=True)
                break
            wait_count, waited_seconds = wait_count + 1, waited_seconds + delay
            emit(ProviderWait(error.limit.kind, round(delay * 1000), message))
        elif error.retry_after > retry_settings.provider.max_retry_delay_ms / 1000:
            retry_time = time.strftime(
                "%Y-%m-%d %H:%M", time.localtime(time.time() + error.retry_after)
            )
            error = ProviderError(
                f"{error} The provider asks for a retry at {retry_time}.", retryable=True
            )
            break
        else:
            delay, retry_limit = _get_retry_schedule(error, retry_count, retry_settings)
            if retry_count >= retry_limit:
                break
            retry_count += 1
            emit(RetryStart(retry_count, retry_limit, round(delay * 1000), message))
        await _sleep_through_suspend(delay)
    if attempt_count := retry_count + wait_count:
        final_error = redact_all_secrets(str(error)) if error else None
        emit(RetryEnd(error is None, attempt_count, final_error))
    return error


def _get_retry_schedule(
    error: ProviderError, retry_count: int, retry_settings: RetrySettings
) -> tuple[float, int]:
    """Return (the seconds until the next retry, the maximum number of retries)."""
    max_retries = retry_settings.max_retries if retry_settings.enabled else 0
    backoff_ms = retry_settings.base_delay_ms * 2**retry_count
    backoff = min(backoff_ms, retry_settings.provider.max_retry_delay_ms) / 1000
    if isinstance(error, ProviderUnreachableError):
        return min(backoff, _UNREACHABLE_RETRY_SECONDS), min(max_retries, 1)
    return max(error.retry_after, backoff), max_retries


async def _sleep_through_suspend(seconds: float) -> None:
    """Sleep for `seconds`. Time in which the machine is suspended counts too."""
    deadline, wall_deadline = trio.current_time() + seconds, time.time() + seconds
    await trio.lowlevel.checkpoint()
    while trio.current_time() < deadline and time.time() < wall_deadline:
        await trio.sleep_until(min(deadline, trio.current_time() + _CLOCK_CHECK_SECONDS))
