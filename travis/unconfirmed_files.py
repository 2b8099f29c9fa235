"""Find the configuration that a sandboxed agent may have written, until the user confirms it.

A `.env`, `.mcp.json` or `.travis234/` takes effect outside the sandbox. The sandbox cannot protect
one that does not exist yet, so each `--sandbox` session records their digests when it starts. Any
that differs during the session, or when it ends, is unconfirmed.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
lazy import hashlib
lazy import json

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import acquire_file_lock, write_atomically
from travis.paths import PROJECT_CONFIG_DIRECTORY, ensure_private_directory, get_agent_directory

_CONFIGURATION_NAMES = (".env", ".mcp.json", PROJECT_CONFIG_DIRECTORY)
_UNSCANNED_NAMES = (".git", "node_modules")


class _SandboxSession(msgspec.Struct):
    workspace: str
    protected_paths: list[str]  # those that the agent cannot write
    pid: int
    digests: dict[str, str] = {}  # of the confirmed configuration, by path

    def can_write(self, path: Path) -> bool:
        return path.is_relative_to(self.workspace) and not any(
            map(path.is_relative_to, self.protected_paths)
        )

    def has_changed(self, path: Path) -> bool:
        return self.can_write(path) and _compute_digest(path) != self.digests.get(str(path))

    def iter_configuration_paths(self) -> Iterator[Path]:
        for directory, directory_names, file_names in os.walk(self.workspace):
            for name in _CONFIGURATION_NAMES:
                if name in directory_names or name in file_names:
                    yield Path(directory, name)
            directory_names[:] = [name for name in directory_names if name not in _UNSCANNED_NAMES]


class _History(msgspec.Struct):
    sessions: list[_SandboxSession] = []  # those that have not been closed
    unconfirmed_paths: set[str] = set()


def _compute_digest(path: Path) -> str:
    """Return a digest of the file `path`, or of the names and contents under that directory."""
    digest = hashlib.sha256()
    for entry in sorted([path, *path.rglob("*")]):
        digest.update(os.fsencode(f"{entry}\0{os.path.realpath(entry)}\0"))
        if entry.is_file():
            with suppress(OSError), entry.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _get_history_path() -> Path:
    return get_agent_directory() / "sandbox-sessions.json"


def _load_history(path: Path) -> _History:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), _History)
    except FileNotFoundError:
        return _History()
    except ValueError as error:
        message = f"{path}: {error}. Review your projects' configuration files, then delete it."
        raise TravisError(ErrorCode.INVALID_TRUST_STORE, message) from None


@contextmanager
def _update_history(path: Path) -> Iterator[_History]:
    with acquire_file_lock(
        ensure_private_directory(path.parent) / "trust.lock", timeout_seconds=10
    ):
        yield (history := _load_history(path))
        # `json` escapes the surrogates of a path that is not UTF-8, which msgspec rejects.
        write_atomically(path, json.dumps(msgspec.to_builtins(history)).encode())


def record_sandbox_session(workspace: Path, protected_paths: Sequence[str]) -> None:
    """Record that an agent can write `workspace`, except `protected_paths`, from now on."""
    session = _SandboxSession(str(workspace), list(protected_paths), os.getpid())
    for path in filter(session.can_write, session.iter_configuration_paths()):
        session.digests[str(path)] = _compute_digest(path)
    with _update_history(_get_history_path()) as history:
        history.sessions.append(session)


def close_sandbox_sessions(pids: Sequence[int]) -> None:
    """End the sessions of the processes `pids`, and record the configuration that changed."""
    # If this fails or is never called, the next reader closes the session of a dead process.
    with suppress(OSError, TravisError), _update_history(_get_history_path()) as history:
        for session in [session for session in history.sessions if session.pid in pids]:
            changed_paths = filter(session.has_changed, session.iter_configuration_paths())
            history.unconfirmed_paths.update(map(str, changed_paths))
            history.sessions.remove(session)


def _is_process_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def is_unconfirmed(path: Path) -> bool:
    """Return whether a sandboxed agent may have written `path`, or a file under it, unconfirmed."""
    history_path = _get_history_path()
    if not (history_path.exists() and path.exists()):
        return False
    history, path = _load_history(history_path), path.parent.resolve() / path.name
    if killed_pids := [
        session.pid for session in history.sessions if not _is_process_alive(session.pid)
    ]:
        close_sandbox_sessions(killed_pids)
    return str(path) in history.unconfirmed_paths or any(
        session.has_changed(path) for session in history.sessions
    )


def find_unconfirmed_paths(directory: Path) -> list[Path]:
    """Return the configuration in `directory` that is ignored until the user confirms it."""
    return list(filter(is_unconfirmed, (directory / name for name in _CONFIGURATION_NAMES)))


def format_unconfirmed_warning(path: Path) -> str:
    return (
        f"Ignored {path}: it changed while a sandboxed agent could write it. Review it, then run "
        f"`travis234 trust` in {path.parent}."
    )


def list_unconfirmed_warnings(directory: Path) -> list[str]:
    """Return a warning for each ignored path but `.env`, which is reported when it is loaded."""
    paths = find_unconfirmed_paths(directory)
    return [format_unconfirmed_warning(path) for path in paths if path.name != ".env"]


def confirm_paths(directory: Path) -> list[Path]:
    """Confirm the configuration in `directory` as it is now. Return the paths that this affects."""
    if unconfirmed_paths := find_unconfirmed_paths(directory.resolve()):
        with _update_history(_get_history_path()) as history:
            for path in unconfirmed_paths:
                history.unconfirmed_paths.discard(str(path))
                for session in history.sessions:
                    session.digests[str(path)] = _compute_digest(path)
    return unconfirmed_paths
