"""The locations of the state and socket directories, and path helpers."""

import os
import stat
from collections.abc import Sequence
from contextvars import ContextVar
from pathlib import Path
lazy import hashlib

from travis.error_codes import ErrorCode
from travis.errors import TravisError

PROJECT_CONFIG_DIRECTORY = ".travis234"
AGENT_DIR_VARIABLE = "TRAVIS234_CODING_AGENT_DIR"
# A Unix socket path must fit in 104 bytes on macOS, and socket file names take up to 40.
_MAX_SOCKET_DIRECTORY_BYTES = 60
# Overrides the agent directory for the tasks and threads of one agent in an SDK program.
agent_directory_override: ContextVar[str | None] = ContextVar("own_agent_dir", default=None)


def expand_user_path(path: str | Path) -> Path:
    """Expand `~` in `path`. Unlike `Path.expanduser`, do not raise for an unknown `~name`."""
    return Path(os.path.expanduser(path))


def format_home_relative_path(path: Path) -> str:
    """Return `path` for display, with the home directory written as `~`."""
    home = Path.home()
    return str("~" / path.relative_to(home) if path.is_relative_to(home) else path)


def get_agent_directory() -> Path:
    configured_path = agent_directory_override.get() or os.environ.get(AGENT_DIR_VARIABLE)
    return expand_user_path(configured_path or "~/.travis234/agent").absolute()


def resolve_existing_paths(paths: Sequence[str | Path], cwd: Path) -> list[Path]:
    resolved_paths = [cwd / expand_user_path(path) for path in paths]
    if missing_paths := [path for path in resolved_paths if not os.path.exists(path)]:
        raise TravisError(ErrorCode.NOT_FOUND, f"{missing_paths[0]} does not exist.")
    return resolved_paths


def ensure_private_directory(path: Path) -> Path:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def ensure_socket_directory(state_directory: Path) -> Path:
    """Create and return the private socket directory of `state_directory`. Its path is short."""
    preferred_directory = state_directory.resolve() / "run"
    if len(os.fsencode(preferred_directory)) <= _MAX_SOCKET_DIRECTORY_BYTES:
        return ensure_private_directory(preferred_directory)
    digest = hashlib.sha256(os.fsencode(preferred_directory)).hexdigest()[:16]
    # Not $TMPDIR, which can differ between two shells of one user.
    fallback_directory = ensure_private_directory(Path(f"/tmp/travis234-{os.getuid()}-{digest}"))
    stat_result = fallback_directory.lstat()
    if (
        not stat.S_ISDIR(stat_result.st_mode)
        or stat_result.st_uid != os.getuid()
        or stat_result.st_mode & 0o077
    ):
        raise TravisError(
            ErrorCode.UNSAFE_STATE,
            f"{fallback_directory} is not private to you. Remove it and retry.",
        )
    return fallback_directory


def is_dotenv_path(path: str) -> bool:
    """Return whether `path` names `.envrc`, `.env`, or a variant of `.env` that is no example."""
    name = os.path.basename(path)
    is_example = name.endswith((".example", ".sample", ".template", ".dist"))
    return name in (".env", ".envrc") or (name.startswith(".env.") and not is_example)
