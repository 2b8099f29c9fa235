"""Run the checks on a base commit, and cache the result."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import trio

from travis.files import remove_tree, write_atomically
from travis.mailbox.records import BaseFailure, CheckResult
from travis.paths import ensure_private_directory
from travis.supervisor.file_locks import wait_for_lock
from travis.supervisor.process_tags import remove_owner_tags
from travis.text import replace_surrogates
from travis.traaviis.verification.decision.experiments import CheckRun
from travis.traaviis.verification.decision.verdict import MAX_STORED_NAMES
from travis.traaviis.verification.evidence.comparison import list_failed_tests
from travis.workers.dependencies.config import DEPENDENCY_DIRECTORIES
from travis.workers.gate.check_runner import run_checks
from travis.workers.gate.config import GateConfig
from travis.workers.git.checkout_setup import SetupError

_MAX_CACHE_AGE_SECONDS = 24 * 3600
# These differ between workers or shells, and do not affect a check's result.
_VOLATILE_VARIABLES = frozenset(
    {"TRAVIS234_FIRST_PORT", "TRAVIS234_LAST_PORT", "PWD", "OLDPWD", "SHLVL", "TMUX_PANE", "_"}
)


class BaselineSummary(msgspec.Struct, frozen=True, kw_only=True):
    failures: list[BaseFailure] = []
    failed_results: list[CheckResult] = []  # the same checks, with their exit code and output
    setup_error: str | None = None  # the message of a failed setup command; no check ran


async def run_baseline(gate_config: GateConfig, base: str) -> BaselineSummary:
    """Return what fails on the commit `base`, which is `task.start or task.base`.

    Concurrent calls with the same commit, checks and environment share one run.
    """
    try:
        check_runs = await load_base_runs(gate_config, base)
    except SetupError as error:
        return BaselineSummary(setup_error=error.message)
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(remove_tree, gate_config.scratch_directory)
    return BaselineSummary(
        failures=list_base_failures(check_runs),
        failed_results=[run.result for run in check_runs if not run.result.passed],
    )


def list_base_failures(check_runs: list[CheckRun]) -> list[BaseFailure]:
    return [
        BaseFailure(
            command=run.result.command,
            problem=run.result.problem or "",
            tests=[
                replace_surrogates(test_case.id)
                for test_case in list_failed_tests(run.test_cases)[:MAX_STORED_NAMES]
            ],
        )
        for run in check_runs
        if not run.result.passed
    ]


async def load_base_runs(gate_config: GateConfig, base: str) -> list[CheckRun]:
    """Return the run of each check on `base`, from the cache if possible. Raise `SetupError`."""
    if gate_config.cache_directory is None:
        return await run_checks(gate_config, base)
    path = await trio.to_thread.run_sync(
        _prepare_cache_path, gate_config, gate_config.cache_directory, base
    )
    async with wait_for_lock(path.with_suffix(".lock")):
        if cached_runs := await trio.to_thread.run_sync(_read_cache_entry, path):
            return cached_runs
        check_runs = await run_checks(gate_config, base)
        with suppress(UnicodeEncodeError):  # a test's path need not be valid UTF-8
            await trio.to_thread.run_sync(write_atomically, path, msgspec.json.encode(check_runs))
        return check_runs


def read_cached_base_runs(gate_config: GateConfig, base: str) -> list[CheckRun]:
    """Return the run of each check on `base`, or an empty list if they have not finished."""
    if gate_config.cache_directory is None:
        return []
    return _read_cache_entry(_prepare_cache_path(gate_config, gate_config.cache_directory, base))


def _read_cache_entry(path: Path) -> list[CheckRun]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[CheckRun])
    except FileNotFoundError, msgspec.DecodeError:
        return []


def _prepare_cache_path(gate_config: GateConfig, cache_directory: Path, base: str) -> Path:
    """Remove the expired entries of `cache_directory`, and return the path of this run's entry."""
    ensure_private_directory(cache_directory)
    for path in cache_directory.iterdir():
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _MAX_CACHE_AGE_SECONDS:
                path.unlink()
    env = remove_owner_tags(gate_config.env)
    key = (
        base,
        gate_config.repository,
        list(gate_config.checks),
        float(gate_config.timeout_seconds),
        gate_config.sandbox_level,
        gate_config.user_commit is None,
        gate_config.settings,
        sorted(item for item in env.items() if item[0] not in _VOLATILE_VARIABLES),
        [
            (path, path.stat().st_mtime_ns)
            for path in _list_input_paths(gate_config)
            if path.exists()
        ],
    )
    return cache_directory / f"{hashlib.sha256(ascii(key).encode()).hexdigest()}.json"


def _list_input_paths(gate_config: GateConfig) -> Iterator[Path]:
    """Yield the paths whose modification time changes when a package or a copied file does."""
    repository = Path(gate_config.repository)
    program_directories = gate_config.env.get("PATH", os.defpath).split(os.pathsep)
    for directory in (
        *(Path(entry) for entry in program_directories if os.path.isabs(entry)),
        *(repository / name / "bin" for name in DEPENDENCY_DIRECTORIES),
    ):
        with suppress(OSError):
            yield directory
            yield from sorted(directory.parent.glob("lib/python*/site-packages"))
    yield from (repository / name for name in DEPENDENCY_DIRECTORIES)
    for pattern in gate_config.settings.copy:
        yield from sorted(repository.glob(pattern.rstrip("/")))
