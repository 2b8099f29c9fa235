"""Isolate a run of the checks, so that it can overlap another run.

A suite may bind a fixed port, or use a fixed path or a local database. An isolated run has its own
network and processes, cannot reach a database's socket, and its writes outside the checkout are
discarded. It can therefore fail where a normal run passes, and no such failure is ever reported.
"""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from travis.errors import TravisError, unwrap_exception_group
from travis.supervisor.sandbox import bubblewrap, sockets
from travis.supervisor.sandbox.policy import is_within
from travis.supervisor.sandbox.workspace import WorkspaceSandbox
from travis.traaviis.verification.decision.experiments import CheckRun
from travis.workers.gate.config import GateConfig


async def can_isolate(gate_config: GateConfig) -> bool:
    """Return whether the checks can run isolated. A setup command may need what that removes."""
    settings = gate_config.settings
    return (
        gate_config.sandbox_level is not None
        and not (settings.setup or settings.writable)
        and await trio.to_thread.run_sync(bubblewrap.has_overlays)
    )


def isolate_sandbox(sandbox: WorkspaceSandbox, private_directory: Path) -> WorkspaceSandbox:
    """Return `sandbox` with no network, and with lasting writes only in `private_directory`."""
    policy = sandbox.policy
    # A writable file outside `private_directory` is the lock of a package cache.
    shared_mounts = [
        (source, path)
        for source, path in policy.writable_mounts
        if os.path.isdir(source) and not is_within(source, str(private_directory.resolve()))
    ]
    socket_paths = list(filter(sockets.is_allowed_socket, sockets.list_listening_sockets()))
    policy = policy._replace(
        isolated=True,
        network=False,
        writable_mounts=tuple(m for m in policy.writable_mounts if m not in shared_mounts),
        overlay_mounts=(*policy.overlay_mounts, *shared_mounts),
        hidden_paths=(*policy.hidden_paths, *socket_paths),
    )
    return WorkspaceSandbox(sandbox.level, policy, (str(private_directory),))


def is_complete_pass(base_runs: Sequence[CheckRun], isolated_runs: Sequence[CheckRun]) -> bool:
    """Return whether `isolated_runs` passed, and omitted no test for want of a network."""
    if not isolated_runs:
        return False
    for base_run, isolated_run in zip(base_runs, isolated_runs, strict=True):
        base_outcomes, outcomes = base_run.test_outcomes, isolated_run.test_outcomes
        if not (isolated_run.result.passed and outcomes.keys() >= base_outcomes.keys()):
            return False
        if any(outcome == "skipped" != base_outcomes.get(id) for id, outcome in outcomes.items()):
            return False
    return True


async def wait_for_isolated_run(
    finished: trio.Event, start_time: float, base_runs: Sequence[CheckRun]
) -> None:
    """Wait until `finished` is set, or until the run has taken much longer than `base_runs`."""
    # A check that retries a connection could otherwise run until its timeout.
    with trio.move_on_at(start_time + 2 * sum(run.result.seconds for run in base_runs) + 3):
        await finished.wait()


@asynccontextmanager
async def run_in_background(function: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """Run `function` until it returns or the block exits. Raise an expected error unwrapped."""
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(function)
            yield
            nursery.cancel_scope.cancel()
    except* (TravisError, OSError) as group:
        raise unwrap_exception_group(group) from None
