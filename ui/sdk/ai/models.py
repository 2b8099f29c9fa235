"""Find and call models, with the user's credentials and models.json."""

from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from contextlib import aclosing
from inspect import iscoroutinefunction
from pathlib import Path
from typing import Any

import msgspec
import trio

from travis.actors.core.model_actor import RetrySettings
from travis.actors.providers.catalog import registry
from travis.actors.providers.catalog.registry import list_provider_models
from travis.actors.providers.catalog.selection import ModelChoice, resolve_model_route
from travis.actors.providers.params import GenerationParams, merge_params
from travis.actors.providers.types import Model, ModelContext, Route
from travis.actors.types.events import Event
from travis.actors.types.messages import AssistantMessage, to_model_messages
from travis.settings import load_project
from travis.ui.sdk.ai.context import Context
from travis.ui.sdk.ai.reply_stream import ReplyStream
from travis.ui.sdk.loop_thread import run_in_thread


class Provider(msgspec.Struct, kw_only=True):
    id: str
    models: Sequence[Model] = ()
    # The name of an API, or a function `(model, context, route)` that yields the reply.
    api: str | Callable[..., Any] | None = None
    name: str | None = None
    base_url: str | None = None
    api_key: str | None = None  # as in models.json: it may be `$NAME` or `!command`
    headers: Mapping[str, str] | None = None
    refresh_models: Callable[[], Any] | None = None  # sync or async; returns the models

    def __repr__(self) -> str:
        return f"<Provider {self.id}>"


class Models:
    """The blocking interface to models. In an event loop, use `async_api()`."""

    def __init__(self, *, offline: bool = False, cwd: Path | str = ".") -> None:
        self.offline = offline
        self._project = load_project(Path(cwd))
        self._custom_providers: dict[str, Provider] = {}

    def async_api(self) -> AsyncModels:
        return AsyncModels(self)

    def set_provider(self, provider: Provider) -> None:
        """Add or replace a provider, for every agent in this process."""
        api_name = None if callable(provider.api) else provider.api
        entries = [
            msgspec.to_builtins(model) | {"api": api_name or model.api} for model in provider.models
        ]
        config = {
            "name": provider.name,
            "api": api_name,
            "streamSimple": None if api_name else provider.api,
            "baseUrl": provider.base_url,
            "apiKey": provider.api_key,
            "headers": provider.headers and dict(provider.headers),
            "models": [entry | {"baseUrl": entry["baseUrl"] or None} for entry in entries] or None,
        }
        registry.register_provider(provider.id, config)
        self._custom_providers[provider.id] = provider

    def delete_provider(self, provider_id: str) -> None:
        registry.unregister_provider(provider_id)
        self._custom_providers.pop(provider_id, None)

    def get_providers(self) -> tuple[Provider, ...]:
        """Return every provider. Only those passed to `set_provider` include their models."""
        return tuple(
            self._custom_providers.get(p.id)
            or Provider(id=p.id, api=p.api, name=p.name, base_url=p.base_url)
            for p in registry.load_providers().values()
        )

    def get_provider(self, provider_id: str) -> Provider | None:
        return next((p for p in self.get_providers() if p.id == provider_id), None)

    def get_models(self, provider: str | None = None) -> tuple[Model, ...]:
        registered_providers = registry.load_providers()
        selected_providers = (
            [registry.find_provider(registered_providers, provider)]
            if provider
            else registered_providers.values()
        )
        return tuple(
            model
            for provider_entry in selected_providers
            if provider_entry
            for model in list_provider_models(provider_entry)
        )

    def get_model(self, provider: str, model_id: str) -> Model | None:
        return next((model for model in self.get_models(provider) if model.id == model_id), None)

    def refresh(self, provider: str | None = None) -> None:
        trio.run(self.async_api().refresh, provider)

    def list_refreshable_providers(self, provider: str | None) -> list[Provider]:
        return [
            p
            for p in self._custom_providers.values()
            if provider in (None, p.id) and not self.offline
        ]

    def resolve_route(
        self,
        model: Model,
        *,
        thinking: str | None = None,
        api_key: str | None = None,
        **params: Any,
    ) -> Route:
        """Return the route to `model`. `params` are generation parameters, such as `top_p`."""
        if unknown_names := params.keys() - GenerationParams.__struct_fields__:
            raise TypeError(f"Unknown generation parameter {min(unknown_names)!r}.")
        generation_params = merge_params(GenerationParams(), params)
        choice = ModelChoice(thinking=thinking, offline=self.offline, params=generation_params)
        return resolve_model_route(model, choice, self._project, api_key)

    def prepare_request(self, model: Model, context: Context, **options: Any) -> ReplyStream:
        request = ModelContext(
            context.system_prompt or "", to_model_messages(context.messages), context.tools or ()
        )
        retry = self._project.get("retry", RetrySettings, RetrySettings())
        return ReplyStream(self.resolve_route(model, **options), request, retry)

    def stream(
        self, model: Model, context: Context, **options: Any
    ) -> Generator[Event | AssistantMessage]:
        """Yield the reply's events, then the reply. `options` are passed to `resolve_route`."""
        with self.prepare_request(model, context, **options) as reply_stream:
            while (item := reply_stream.receive_blocking()) is not None:
                yield item

    def complete(self, model: Model, context: Context, **options: Any) -> AssistantMessage:
        """Return the reply. If the provider fails, its `stop_reason` is "error"."""
        items = self.stream(model, context, **options)
        return [item for item in items if isinstance(item, AssistantMessage)][-1]


class AsyncModels:
    def __init__(self, models: Models) -> None:
        self._models = models

    async def refresh(self, provider: str | None = None) -> tuple[Model, ...]:
        """Call `refresh_models` of each provider that has it, and return the models."""
        for custom_provider in self._models.list_refreshable_providers(provider):
            if fetch_models := custom_provider.refresh_models:
                fetched_models = await (
                    fetch_models()
                    if iscoroutinefunction(fetch_models)
                    else run_in_thread(fetch_models)
                )
                self._models.set_provider(
                    msgspec.structs.replace(custom_provider, models=list(fetched_models))
                )
        return await self.get_models(provider)

    async def get_models(self, provider: str | None = None) -> tuple[Model, ...]:
        return await run_in_thread(lambda: self._models.get_models(provider))

    async def find(self, provider: str, model_id: str) -> Model | None:
        return await run_in_thread(lambda: self._models.get_model(provider, model_id))

    async def stream(
        self, model: Model, context: Context, **options: Any
    ) -> AsyncGenerator[Event | AssistantMessage]:
        reply_stream = await run_in_thread(
            lambda: self._models.prepare_request(model, context, **options)
        )
        with reply_stream:
            while (item := await reply_stream.receive()) is not None:
                yield item

    async def complete(self, model: Model, context: Context, **options: Any) -> AssistantMessage:
        async with aclosing(self.stream(model, context, **options)) as items:
            return [item async for item in items if isinstance(item, AssistantMessage)][-1]


create_models = Models
create_provider = Provider
