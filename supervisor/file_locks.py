"""Wait for a file lock without blocking the event loop."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import trio

from travis.files import LockBusyError, acquire_file_lock

_POLL_SECONDS = 0.05


@asynccontextmanager
async def wait_for_lock(path: Path) -> AsyncIterator[None]:
    """Lock `path` exclusively for the block, once no other process or task holds it."""
    with ExitStack() as stack:
        while True:
            try:
                stack.enter_context(acquire_file_lock(path))
                break
            except LockBusyError:
                await trio.sleep(_POLL_SECONDS)
        yield
