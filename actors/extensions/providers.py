"""Registers an extension's provider, with its callbacks moved off the trio thread."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Mapping
from functools import partial
from typing import Any

import trio

from travis.actors.extensions.thread_bridge import (
    EventLoopPool,
    await_on_trio,
    run_on_trio,
    truncate_arguments,
)
from travis.actors.providers.catalog import registry
from travis.actors.types.messages import AssistantMessage

_END_OF_STREAM = object()
_active_configs: dict[tuple[object, str], Any] = {}


def register_provider(owner: object, name: str, config: Any, loop_pool: EventLoopPool) -> None:
    registry.register_provider(name, config := _wrap_config_callbacks(config, loop_pool))
    _active_configs.pop((owner, name), None)
    _active_configs[owner, name] = config


def unregister_provider(owner: object, name: str) -> None:
    """Remove `owner`'s provider from the process-wide registry, restoring another owner's."""
    _active_configs.pop((owner, name), None)
    if remaining_configs := [
        config
        for (_, provider_name), config in list(_active_configs.items())
        if provider_name == name
    ]:
        registry.register_provider(name, remaining_configs[-1])
    else:
        registry.unregister_provider(name)


def _wrap_config_callbacks(config: Any, loop_pool: EventLoopPool) -> Any:
    if not isinstance(config, Mapping):
        return config  # the registry reports the error
    config = dict(config)
    if callable(stream := config.get("streamSimple")):
        config["streamSimple"] = partial(_stream_in_thread, loop_pool, stream)
    if isinstance(oauth := config.get("oauth"), Mapping):
        config["oauth"] = {
            name: partial(_run_login if name == "login" else _call_in_thread, loop_pool, callback)
            if callable(callback)
            else callback
            for name, callback in oauth.items()
        }
    return config


async def _call_in_thread(
    loop_pool: EventLoopPool, function: Callable[..., Any], *args: object
) -> Any:
    return await loop_pool.run_in_thread(function, *truncate_arguments(function, *args))


async def _run_login(loop_pool: EventLoopPool, function: Callable[..., Any], prompts: Any) -> Any:
    return await _call_in_thread(loop_pool, function, _BlockingLoginPrompts(prompts))


class _BlockingLoginPrompts:
    def __init__(self, prompts: Any) -> None:
        self._prompts, self._token = prompts, trio.lowlevel.current_trio_token()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        run: Any = await_on_trio if name in ("ask", "choose") else run_on_trio
        method = getattr(self._prompts, name)
        return lambda *args, **options: run(self._token, partial(method, *args, **options))


async def _stream_in_thread(
    loop_pool: EventLoopPool, function: Callable[..., Any], *args: object
) -> AsyncIterator[Any]:
    source = await _call_in_thread(loop_pool, function, *args)
    if isinstance(source, AsyncIterable):
        get_next_item: Callable[[], Any] = partial(anext, aiter(source), _END_OF_STREAM)
    else:
        is_single_item = isinstance(source, str | AssistantMessage) or not isinstance(
            source, Iterable
        )
        get_next_item = partial(next, iter([source] if is_single_item else source), _END_OF_STREAM)
    while (item := await loop_pool.run_in_thread(get_next_item)) is not _END_OF_STREAM:
        yield item
