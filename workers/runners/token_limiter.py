"""Model middleware that sends no request whose reply a worker's budget cannot cover."""

from bisect import bisect_left
from collections.abc import Callable

import trio
from msgspec.structs import replace

from travis.actors.core.model_actor import CompletionRequest
from travis.actors.core.model_gateway import CompletionHandler
from travis.actors.providers.catalog.pricing import add_catalog_metadata_async
from travis.actors.providers.message_conversion import get_output_limit
from travis.actors.providers.types import ModelContext, add_usage_cost
from travis.actors.types.messages import AssistantMessage, Usage
from travis.actors.types.token_estimates import estimate_message_tokens, estimate_text_tokens
from travis.mailbox.records import BudgetUsage, LimitReached
from travis.workers.runners.context import WorkerContext
from travis.workers.tasks import budgets
lazy from travis.workers.runners.cluster_hooks import refresh_shared_budget

_MIN_REPLY_TOKENS = 256  # a shorter reply is not worth the cost of its prompt


class TokenLimiter:
    def __init__(self, context: WorkerContext, estimate_context_tokens: Callable[[], int]) -> None:
        self._worker_context = context
        self._estimate_context_tokens = estimate_context_tokens
        self._request_lock = trio.Lock()  # two requests must not count on the same budget

    async def complete(
        self, request: CompletionRequest, send_request: CompletionHandler
    ) -> AssistantMessage:
        async with self._request_lock:
            return await self._complete_within_budget(request, send_request)

    async def _complete_within_budget(
        self, request: CompletionRequest, send_request: CompletionHandler
    ) -> AssistantMessage:
        budget_tracker = self._worker_context.budget_tracker
        await budget_tracker.synchronize()  # other tasks may have used a shared budget
        if self._worker_context.worker.slot:
            await refresh_shared_budget(self._worker_context)
        accounts, route = budget_tracker.get_accounts(), request.route
        has_cost_limit = any(account.budget.usd for account in accounts)
        rates = (await add_catalog_metadata_async(route)).model.cost if has_cost_limit else None
        prompt_usage = self._estimate_prompt_usage(request.context)
        max_output_tokens = get_output_limit(route)

        def find_reached_limit(output_tokens: int) -> LimitReached | None:
            usd = add_usage_cost(replace(prompt_usage, output=output_tokens), rates).cost.total
            return budgets.check_accounts(
                accounts, BudgetUsage(tokens=prompt_usage.prompt_tokens + output_tokens, usd=usd)
            )

        if budget_tracker.is_turn_cancelled:
            await trio.sleep_forever()
        if not find_reached_limit(max_output_tokens):
            return await send_request(request)
        first_over_budget_tokens = bisect_left(
            range(max_output_tokens),
            True,
            key=lambda output_tokens: bool(find_reached_limit(output_tokens)),
        )
        if first_over_budget_tokens > _MIN_REPLY_TOKENS:
            route = replace(
                route, params=replace(route.params, max_tokens=first_over_budget_tokens - 1)
            )
            reply = await send_request(replace(request, route=route))
            if reply.stop_reason != "length":
                return reply
        # The abort that follows saves the partial reply and counts its usage.
        budget_tracker.cancel_turn(find_reached_limit(first_over_budget_tokens))
        return await trio.sleep_forever()

    def _estimate_prompt_usage(self, context: ModelContext) -> Usage:
        """Estimate the prompt's tokens, assuming that the last reply's cache is still valid."""
        if not context.tools:  # a side request, such as for a summary
            return Usage(
                input=estimate_text_tokens(context.system)
                + sum(map(estimate_message_tokens, context.messages))
            )
        prompt_tokens = self._estimate_context_tokens()
        reply_usages = (
            message.usage
            for message in reversed(context.messages)
            if isinstance(message, AssistantMessage)
        )
        last_usage = next(reply_usages, Usage())
        cached_tokens = last_usage.cache_read + last_usage.cache_write
        if cached_tokens > prompt_tokens:  # the history was compacted after that reply
            cached_tokens = 0
        if last_usage.cache_write:
            return Usage(cache_read=cached_tokens, cache_write=prompt_tokens - cached_tokens)
        return Usage(cache_read=cached_tokens, input=prompt_tokens - cached_tokens)
