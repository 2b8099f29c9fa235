"""Expiring tokens by which a later tool call refers to a code action or a preview."""

import os

import trio

from travis.actors.tools.base import ToolError

MAX_HANDLES = 32
_HANDLE_TTL_SECONDS = 600


class HandleStore[T]:
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self.entries: dict[str, tuple[float, T]] = {}

    def add(self, value: T) -> str:
        token = f"lsp-{self._kind}-{os.urandom(16).hex()}"
        self.entries[token] = (trio.current_time() + _HANDLE_TTL_SECONDS, value)
        if len(self.entries) > MAX_HANDLES:
            del self.entries[next(iter(self.entries))]
        return token

    def get(self, token: str) -> T:
        if token not in self.entries or self.entries[token][0] < trio.current_time():
            raise ToolError(
                f"{self._kind}Token={token[:64]!r} is unknown, used or expired. Request a new one."
            )
        return self.entries[token][1]
