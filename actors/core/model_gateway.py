"""The path from a caller to the model actor: middleware, then the actor's mailbox."""

import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from travis.actors.core.model_actor import CompletionRequest
from travis.actors.hooks import Hooks
from travis.actors.providers.response_builder import ResponseBuilder
from travis.actors.providers.types import ModelContext, Route
from travis.actors.types.events import SideRequest
from travis.actors.types.messages import AssistantMessage, UserMessage
from travis.mailbox.actor_mailbox import ActorDownError, Mailbox

CompletionHandler = Callable[[CompletionRequest], Awaitable[AssistantMessage]]
# Called with each request and the next handler. It may change, delay or withhold the request.
ModelMiddleware = Callable[[CompletionRequest, CompletionHandler], Awaitable[AssistantMessage]]
_MAX_MODEL_CRASHES = 3


class ModelGateway:
    """Sends completion requests through `middleware`, whose first item is the outermost."""

    def __init__(
        self, hooks: Hooks, middleware: Sequence[ModelMiddleware], unattended: bool
    ) -> None:
        self.mailbox: Mailbox[CompletionRequest] = Mailbox("model")
        self._hooks, self._unattended = hooks, unattended
        self._handler: CompletionHandler = self._ask_model_actor
        for layer in reversed(middleware):
            self._handler = partial(_call_middleware, layer, self._handler)

    async def _ask_model_actor(self, request: CompletionRequest) -> AssistantMessage:
        # No deadline here: a reply may stream for any length of time. The transport times out a
        # silent connection, retries are bounded, and an abort cancels this call.
        return await self.mailbox.ask(request, math.inf)

    async def request_completion(
        self, route: Route, context: ModelContext, draft: ResponseBuilder
    ) -> AssistantMessage:
        """Return the model's reply. A request has no side effects, so a crash repeats it."""
        for _ in range(_MAX_MODEL_CRASHES):
            request = CompletionRequest(
                route, context, draft, self._hooks.provider, self._unattended
            )
            try:
                return await self._handler(request)
            except ActorDownError as crash:
                error_message = str(crash)
        draft.reset()
        return draft.build_message("error", error_message)

    async def send_side_request(
        self,
        purpose: str,
        route: Route,
        system_prompt: str,
        text: str,
        record_usage: Callable[[SideRequest], object],
    ) -> AssistantMessage:
        """Return the reply to `text`, which stays out of the history.

        `record_usage` is called even if the request is cancelled.
        """
        draft = ResponseBuilder(route.model)
        try:
            context = ModelContext(system_prompt, [UserMessage(text)])
            return await self.request_completion(route, context, draft)
        finally:
            usage = draft.build_message("aborted").usage
            record_usage(SideRequest(purpose, route.model.provider, route.model.id, usage))


async def _call_middleware(
    middleware: ModelMiddleware, next_handler: CompletionHandler, request: CompletionRequest
) -> AssistantMessage:
    return await middleware(request, next_handler)
