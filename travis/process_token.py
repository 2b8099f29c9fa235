"""Random values that are constant within a process. Forks would share a module's constant."""

import os

_tokens: dict[tuple[int, str], str] = {}


def get_process_token(purpose: str) -> str:
    """Return the 16 random hexadecimal digits that this process has for `purpose`."""
    return _tokens.setdefault((os.getpid(), purpose), os.urandom(8).hex())
