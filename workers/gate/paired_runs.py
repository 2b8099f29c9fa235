"""Run the checks on a base and on a commit, at the same time where that is safe."""

from contextlib import suppress

import trio

from travis.traaviis.verification.decision.experiments import CheckRun, CheckRuns
from travis.workers.gate.baseline import load_base_runs
from travis.workers.gate.check_runner import run_checks
from travis.workers.gate.config import GateConfig
from travis.workers.gate.isolation import (
    can_isolate,
    is_complete_pass,
    run_in_background,
    wait_for_isolated_run,
)
from travis.workers.gate.variants import make_setup_failure
from travis.workers.git.checkout_setup import SetupError

# A baseline that is cached, or about to finish, is not worth a second checkout.
_BASELINE_WAIT_SECONDS = 0.2


async def run_base_and_head(gate_config: GateConfig, base: str, commit: str) -> list[CheckRuns]:
    """Return the runs of each check on `base` and on `commit`. Raise `SetupError` for `commit`.

    While the baseline is still running, `commit` runs isolated. Unless that run passes with no
    newly skipped test, it is repeated without isolation after the baseline.
    """
    isolated_runs = list[CheckRun]()
    base_finished, isolated_finished = trio.Event(), trio.Event()
    start_time = trio.current_time()

    async def run_isolated() -> None:
        with trio.move_on_after(_BASELINE_WAIT_SECONDS):
            await base_finished.wait()
        if not base_finished.is_set() and await can_isolate(gate_config):
            with suppress(SetupError):
                isolated_runs.extend(await run_checks(gate_config, commit, is_isolated=True))
        isolated_finished.set()

    async with run_in_background(run_isolated):
        try:
            base_runs = await load_base_runs(gate_config, base)
        except SetupError as error:
            base_runs = [make_setup_failure(command, error) for command in gate_config.checks]
        base_finished.set()
        await wait_for_isolated_run(isolated_finished, start_time, base_runs)
    is_conclusive = is_complete_pass(base_runs, isolated_runs)
    head_runs = isolated_runs if is_conclusive else await run_checks(gate_config, commit)
    return [
        CheckRuns(index, head_run.result.command, base_run, head_run)
        for index, (base_run, head_run) in enumerate(zip(base_runs, head_runs, strict=True))
    ]
