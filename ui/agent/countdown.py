"""Show the time until the next request on stderr, while print mode waits for a provider."""

import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from travis.actors.agent import Agent
from travis.actors.types import events
from travis.time_format import format_countdown

_ERASE_LINE = "\r\x1b[K"


class _Countdown:
    def __init__(self) -> None:
        self._retry_time = 0.0
        self._wait_started = trio.Event()

    def handle_event(self, event: events.Event) -> None:
        if isinstance(event, events.ProviderWait):
            self._retry_time = time.time() + event.delay_ms / 1000
            self._wait_started.set()

    async def run(self) -> None:
        while True:
            await self._wait_started.wait()
            self._wait_started = trio.Event()
            try:
                # The line is erased just before the request, so that no output follows it.
                while (remaining_seconds := self._retry_time - time.time() - 0.1) > 0:
                    countdown = format_countdown(remaining_seconds)
                    _write_status(f"Next try in {countdown}. Ctrl-C ends the wait.")
                    await trio.sleep(remaining_seconds % 1 or 1)
            finally:
                _write_status("")


def _write_status(text: str) -> None:
    print(_ERASE_LINE + text, end="", file=sys.stderr, flush=True)


@asynccontextmanager
async def show_countdown(agent: Agent) -> AsyncIterator[None]:
    """Redraw one line each second during a wait of `agent`, if stderr is a terminal."""
    async with trio.open_nursery() as nursery:
        if sys.stderr.isatty():
            countdown = _Countdown()
            agent.subscribe(countdown.handle_event, include_deltas=False)
            nursery.start_soon(countdown.run)
        yield
        nursery.cancel_scope.cancel()
