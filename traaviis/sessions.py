"""The data types that the kernel and a profile exchange while an episode is run or scored."""

import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

lazy import trio

from travis.callbacks import ignore
from travis.files import remove_tree
from travis.redact import Redactor
from travis.traaviis.execution.working_copy import WorkingCopy
from travis.traaviis.scoring.rewards import SignalState
from travis.traaviis.storage.canonical_json import Document
from travis.traaviis.storage.content_ids import add_content_id, digest_bytes, digest_json
from travis.traaviis.storage.safe_paths import matches_any_glob
from travis.traaviis.storage.temp_directories import create_temporary_directory
from travis.traaviis.tasks import Task

# The runner name recorded for an externally submitted candidate.
SUBMISSION_RUNNER = "traaviis.ors-submission.v1"


class PhaseResult(NamedTuple):
    """One run of a classic task's test commands."""

    records: list[Document]
    log: bytes


class EpisodeOptions(NamedTuple):
    """Options set by the user, never by a package."""

    platform: str = "unknown"
    toolchain: Document | None = None
    sandbox: bool = True
    # Environment variables for the agent only. Their values are not recorded.
    agent_variables: Mapping[str, str] = frozendict()
    readable_paths: tuple[str, ...] = ()  # extra paths that sandboxed commands may read
    hidden_paths: tuple[str, ...] = ()  # paths that they must not read, such as saved episodes
    home: Path | None = None  # a directory to copy as the agent's HOME
    report_progress: Callable[[str], object] = ignore
    # Set by a batch, so that its episodes share a successful baseline run.
    baseline_cache: dict[str, PhaseResult] | None = None
    can_block: bool = False  # True if no other task shares the event loop


class Verdict(NamedTuple):
    state: SignalState
    detail: Document


class Submission(NamedTuple):
    """A candidate and the record of how it was produced: the only input of scoring and replay."""

    finding: Document
    patch: bytes | None
    trace: Document
    runner: str
    sandbox: Document  # the isolation in effect, if `runner` does not imply it
    stdout: bytes = b""
    stderr: bytes = b""
    truncated: tuple[bool, bool] = (False, False)
    violations: Sequence[str] = ()
    rejection_code: str | None = None  # the error code, if the agent's output was rejected

    @property
    def exit_code(self) -> int | None:
        exit_code: int | None = self.trace["events"][0].get("exit_code")
        return exit_code


class EpisodeSession(NamedTuple):
    task: Task
    options: EpisodeOptions
    directory: Path
    workspace: WorkingCopy
    logs: dict[str, bytes]  # saved for debugging, and not hashed
    is_replay: bool
    redactor: Redactor  # has only the secrets passed to this episode's agent

    async def run_blocking[*A, R](self, function: Callable[[*A], R], *args: *A) -> R:
        """Call `function` in a thread, or directly if `can_block`, which avoids the overhead."""
        return (
            function(*args)
            if self.options.can_block
            else await trio.to_thread.run_sync(function, *args)
        )


@asynccontextmanager
async def open_session(
    task: Task, options: EpisodeOptions, is_replay: bool = False
) -> AsyncIterator[EpisodeSession]:
    with create_temporary_directory("episode") as directory:
        workspace = WorkingCopy(directory / "work", task.subject, keep_modes=task.is_strict)
        session = EpisodeSession(task, options, directory, workspace, {}, is_replay, Redactor())
        yield session
        await session.run_blocking(remove_tree, directory)


def normalize_argv(argv: Sequence[str]) -> list[str]:
    """Return `argv` for hashing, with each absolute path reduced to its base name."""
    return [os.path.basename(arg) if os.path.isabs(arg) else arg for arg in argv]


def build_trace(
    version: str,
    *,
    argv: Sequence[str] = (),
    variable_names: Sequence[str] = (),
    exit_code: int | None = None,
    stdout: bytes = b"",
    stderr: bytes = b"",
    file_changes: Mapping[str, Mapping[str, str]] = frozendict(),
    result: bytes = b"",
    violations: Sequence[str] = (),
) -> Document:
    """Return a trace. `file_changes` may have `created`, `modified`, `deleted` and `modes`."""
    event = {
        "command": normalize_argv(argv),
        "cwd": ".",
        "environment_keys": sorted(variable_names),
        "exit_code": exit_code,
        "stdout_digest": digest_bytes(stdout),
        "stderr_digest": digest_bytes(stderr),
        **{
            f"files_{kind}_digest": digest_json(file_changes.get(kind, {}))
            for kind in ("created", "modified", "deleted")
        },
        "file_modes_changed_digest": digest_json(file_changes.get("modes", {})),
        "result_file_digest": digest_bytes(result),
        "policy_violations_digest": digest_json(violations),
    }
    return add_content_id("trace", {"trace_version": version, "events": [event]})


def find_write_violations(paths: Sequence[str], writable_patterns: Sequence[str]) -> list[str]:
    if "." in writable_patterns or "./" in writable_patterns:
        return []
    directory_prefixes = tuple(pattern for pattern in writable_patterns if pattern.endswith("/"))
    return sorted(
        p
        for p in set(paths)
        if not (p.startswith(directory_prefixes) or matches_any_glob(p, writable_patterns))
    )
