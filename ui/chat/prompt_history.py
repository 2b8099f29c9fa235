"""Per-workspace prompt history, saved across runs."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from travis.files import write_atomically
from travis.paths import ensure_private_directory, get_agent_directory
from travis.redact import redact_all_secrets
from travis.text import replace_surrogates

_MAX_HISTORY_ENTRIES, _MAX_PROMPT_LENGTH = 500, 10_000


def _get_history_path(cwd: Path) -> Path:
    return (
        get_agent_directory()
        / "history"
        / f"{hashlib.sha256(os.fsencode(cwd)).hexdigest()[:16]}.jsonl"
    )


def load_prompts(cwd: Path) -> list[str]:
    path, prompts = _get_history_path(cwd), []
    with suppress(OSError):
        lines = path.read_bytes().splitlines(keepends=True)
        for line in lines[-_MAX_HISTORY_ENTRIES:]:
            with suppress(ValueError):
                prompts.append(msgspec.json.decode(line, type=str))
        if len(lines) > 2 * _MAX_HISTORY_ENTRIES:
            write_atomically(path, b"".join(lines[-_MAX_HISTORY_ENTRIES:]))
    return prompts


def append_prompt(cwd: Path, line: str) -> None:
    if line.startswith((" ", "!!", "/login ")) or len(line) > _MAX_PROMPT_LENGTH:
        return
    with suppress(OSError):  # the chat works without a writable history
        ensure_private_directory((path := _get_history_path(cwd)).parent)
        with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
            file.write(msgspec.json.encode(redact_all_secrets(replace_surrogates(line))) + b"\n")
