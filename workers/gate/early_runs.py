"""Start the experiments that a commit will probably need, while its checks are still running.

They run isolated. A wrong prediction costs time, and cannot change a verdict.
"""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

import trio
from msgspec.structs import replace

from travis.git import ChangeKind
from travis.traaviis.verification.decision.attribution import needs_product_run
from travis.traaviis.verification.decision.experiments import CheckRun
from travis.traaviis.verification.evidence.file_changes import FileChange, Tree
from travis.traaviis.verification.evidence.trees import build_product_tree
from travis.traaviis.verification.runners.results import TestSelector
from travis.traaviis.verification.syntax.source import detect_language
from travis.workers.gate import isolation
from travis.workers.gate.baseline import read_cached_base_runs
from travis.workers.gate.config import GateConfig
from travis.workers.gate.mutation import MutationRun, run_early_mutants
from travis.workers.gate.variants import classify_changes, run_variant

# Shorter checks would gain less than a second checkout costs.
_MIN_CHECK_SECONDS = 1


class EarlyRuns:
    """The mutants of `commit`, and the run of the checks on its product changes alone."""

    def __init__(self, gate_config: GateConfig, base: str, commit: str) -> None:
        self._gate_config, self._base, self._commit = gate_config, base, commit
        self.mutation_run = MutationRun()
        self._start_time = trio.current_time()
        self._base_runs: Sequence[CheckRun] = ()
        self._product_tree: Tree | None = None
        self._product_runs: Sequence[CheckRun] = ()
        self._product_finished = trio.Event()

    async def run_tree(
        self,
        timeout_seconds: float,
        tree: Tree,
        commands: Sequence[str],
        selection: Sequence[TestSelector] | None,
    ) -> Sequence[CheckRun]:
        """Run `commands` on `tree`, unless there is an early run of `tree` that passed."""
        if selection is None and tree == self._product_tree:
            await isolation.wait_for_isolated_run(
                self._product_finished, self._start_time, self._base_runs
            )
            if isolation.is_complete_pass(self._base_runs, self._product_runs):
                return self._product_runs[: len(commands)]
        gate_config = replace(self._gate_config, timeout_seconds=timeout_seconds)
        return await run_variant(gate_config, self._base, self._commit, tree, commands, selection)

    async def run_predicted(self, changed_paths: Mapping[str, ChangeKind]) -> None:
        gate_config, base, commit = self._gate_config, self._base, self._commit
        has_code = any(map(detect_language, changed_paths))
        if not (has_code and await isolation.can_isolate(gate_config)):
            self.mutation_run.mark_finished()
            return
        self._base_runs = await trio.to_thread.run_sync(read_cached_base_runs, gate_config, base)
        base_cases = [*run.test_cases.values() for run in self._base_runs]
        changes = await trio.to_thread.run_sync(
            classify_changes, gate_config, base, commit, changed_paths, base_cases
        )
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._run_product_tree, changes)
            await run_early_mutants(self.mutation_run, gate_config, commit, changes, base_cases)

    async def _run_product_tree(self, changes: Sequence[FileChange]) -> None:
        def predict_tree() -> Tree:
            tree = build_product_tree(changes)
            is_needed = any(needs_product_run(changes, tree, run) for run in self._base_runs)
            return tree if is_needed else {}

        is_slow = sum(run.result.seconds for run in self._base_runs) >= _MIN_CHECK_SECONDS
        if is_slow and (tree := await trio.to_thread.run_sync(predict_tree)):
            self._product_tree, gate_config = tree, self._gate_config
            self._product_runs = await run_variant(
                gate_config, self._base, self._commit, tree, gate_config.checks, is_isolated=True
            )
            self._product_finished.set()


@asynccontextmanager
async def start_early_runs(
    gate_config: GateConfig, base: str, commit: str, changed_paths: Mapping[str, ChangeKind]
) -> AsyncIterator[EarlyRuns]:
    """Yield the early runs of `commit`, which continue until the block exits."""
    early_runs = EarlyRuns(gate_config, base, commit)
    async with isolation.run_in_background(lambda: early_runs.run_predicted(changed_paths)):
        yield early_runs
