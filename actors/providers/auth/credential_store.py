"""Read and write auth.json, which holds the keys and tokens that `login` saves."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec

from travis import redact
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import LockBusyError, acquire_file_lock, read_json_config, write_atomically
from travis.paths import ensure_private_directory, get_agent_directory


class Credential(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    type: Literal["api_key", "oauth"]
    key: str | None = None
    env: dict[str, str] | None = None
    access: str | None = None
    refresh: str | None = None
    expires: float | None = None  # epoch milliseconds
    client_id: str | None = None  # the OAuth client that OpenAI registered for this user
    enterprise_url: str | None = None

    def __post_init__(self) -> None:
        if self.type == "oauth" and not self.access:
            raise ValueError('it needs "access"')
        if self.type == "api_key" and not (self.key or self.env):
            raise ValueError('it needs "key"')
        for secret in (self.key, self.access, self.refresh):
            redact.register_secret((secret or "").strip())

    @property
    def enterprise_host(self) -> str:
        return (self.enterprise_url or "github.com").split("://")[-1].partition("/")[0]

    def __repr__(self) -> str:
        return f"<Credential {self.type}>"


def get_auth_path() -> Path:
    return get_agent_directory() / "auth.json"


def parse_credential(provider_id: str, entry: object) -> Credential:
    try:
        return msgspec.convert(entry, Credential)
    except msgspec.ValidationError as error:
        raise TravisError(
            ErrorCode.INVALID_FILE, f'{get_auth_path()}: in "{provider_id}": {error}.'
        ) from None


def load_credentials() -> dict[str, Credential]:
    entries = read_json_config(get_auth_path())
    return {name: parse_credential(name, entry) for name, entry in entries.items() if entry}


@contextmanager
def edit_credentials() -> Iterator[dict[str, Any]]:
    """Yield the entries of auth.json under an exclusive lock, and save any changes on exit."""
    path = get_auth_path()
    try:
        with acquire_file_lock(
            ensure_private_directory(path.parent) / "auth.lock", timeout_seconds=60
        ):
            entries = read_json_config(path)
            original_json = msgspec.json.encode(entries)
            yield entries
            if (updated_json := msgspec.json.encode(entries)) != original_json:
                write_atomically(path.resolve(), msgspec.json.format(updated_json) + b"\n")
    except LockBusyError:
        raise TravisError(
            ErrorCode.AUTH_BUSY, f"Another process has locked {path}. Try again."
        ) from None
