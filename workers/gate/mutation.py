"""Measure how many mutants of the changed lines the evidence tests detect.

Where runs can be isolated, mutants start at the report, on the tests that are likely to be the
evidence. Otherwise, or if that prediction was wrong, they start when the evidence is known.
"""

import math
import textwrap
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import Literal

import trio

from travis.mailbox import records
from travis.text import replace_surrogates
from travis.traaviis.verification.decision.experiments import Experiments
from travis.traaviis.verification.evidence import comparison
from travis.traaviis.verification.evidence.file_changes import FileChange
from travis.traaviis.verification.runners.results import TestCase, TestSelector, find_result
from travis.traaviis.verification.syntax.mutants import Mutant, apply_mutant, generate_mutants
from travis.workers.gate.check_runner import Checkout, open_checkout, run_check
from travis.workers.gate.config import GateConfig
from travis.workers.gate.isolation import run_in_background
from travis.workers.gate.variants import overwrite_regular_file
from travis.workers.git.checkout_setup import SetupError

# "invalid" means that the tests did not run, as when the compiler rejects the mutant.
MutantOutcome = Literal["killed", "survived", "invalid"]
type TestResults = Mapping[str, comparison.TestCases]  # by command
type Evidence = Mapping[str, Sequence[TestCase]]  # by command
# Runs the selected tests on the reported commit, with the given content at the given path.
type MutantRunner = Callable[[str, bytes], Awaitable[TestResults]]

_MAX_MUTANT_COUNT = 100
_MAX_SNIPPET_LENGTH = 60
# By default, mutants get a fraction of the checks' duration, or the rest of the gate's first
# seconds if that is more.
_DEFAULT_TIME_FRACTION = 0.2
_MIN_DEFAULT_SECONDS, _MAX_DEFAULT_SECONDS = 5, 60


@dataclass
class MutationRun:
    """The test results for each mutant that has run so far."""

    start_time: float = field(default_factory=trio.current_time)
    deadline: float = math.inf  # no mutant starts that is not expected to finish by then
    results: dict[Mutant, TestResults | None] = field(default_factory=dict)  # None: timed out
    unmutated_results: TestResults | None = None  # only for an isolated run
    progressed: trio.Event = field(default_factory=trio.Event)  # it has a result, or has finished
    finished: trio.Event = field(default_factory=trio.Event)

    def mark_finished(self) -> None:
        self.progressed.set()
        self.finished.set()


async def run_early_mutants(
    mutation_run: MutationRun,
    gate_config: GateConfig,
    commit: str,
    changes: Sequence[FileChange],
    base_cases: Sequence[TestCase],
) -> None:
    """Run the mutants of `commit` on its predicted evidence, isolated, if there are both."""
    time_limit_seconds = gate_config.settings.mutation_seconds
    if time_limit_seconds != 0:
        selection = await trio.to_thread.run_sync(comparison.predict_evidence, changes, base_cases)
        mutants = await trio.to_thread.run_sync(list_mutants, changes)
        if selection and mutants:
            with (
                trio.move_on_after(time_limit_seconds or _MAX_DEFAULT_SECONDS),
                suppress(SetupError),
            ):
                await _run_isolated_mutants(mutation_run, gate_config, commit, changes, selection)
    mutation_run.mark_finished()


async def _run_isolated_mutants(
    mutation_run: MutationRun,
    gate_config: GateConfig,
    commit: str,
    changes: Sequence[FileChange],
    selection: Sequence[TestSelector],
) -> None:
    async with open_checkout(gate_config, commit, is_isolated=True) as checkout:
        start_time = trio.current_time()
        results = await _run_selected_tests(checkout, gate_config.checks, selection)
        mutation_run.unmutated_results = results
        tested_commands = [
            command for command, cases in results.items() if comparison.count_passed_tests(cases)
        ]
        if tested_commands:
            commands = _list_required_commands(gate_config, tested_commands)
            run_tests = partial(_run_mutant, checkout, commands, selection)
            expected_seconds = trio.current_time() - start_time
            await run_mutants(mutation_run, changes, run_tests, expected_seconds)


async def measure_test_strength(
    gate_config: GateConfig,
    commit: str,
    experiments: Experiments,
    evidence: Evidence,
    early_run: MutationRun,
) -> records.MutationResult | None:
    """Return the outcomes of the `evidence` tests on mutants of the changed product code.

    `early_run` is from `run_early_mutants`. Return None if there is no mutant, no test can be
    selected, or `mutationSeconds` is 0.
    """
    evidence = {c: tests for c, tests in evidence.items() if comparison.build_selection(tests)}
    if gate_config.settings.mutation_seconds == 0 or not evidence:
        return None
    if not (mutants := await trio.to_thread.run_sync(list_mutants, experiments.changes)):
        return None
    gate_config.report_progress("Running the evidence tests on mutants of the change.")
    check_seconds = sum(check.head.result.seconds for check in experiments.checks)

    async def wait_for_results(mutation_run: MutationRun) -> None:
        time_limit_seconds = gate_config.settings.mutation_seconds
        if time_limit_seconds is not None:
            await wait_for_mutants(mutation_run, mutation_run.start_time + time_limit_seconds)
            return
        fraction_seconds = min(_DEFAULT_TIME_FRACTION * check_seconds, _MAX_DEFAULT_SECONDS)
        deadline = max(
            mutation_run.start_time + fraction_seconds, early_run.start_time + _MIN_DEFAULT_SECONDS
        )
        await wait_for_mutants(mutation_run, deadline)
        if mutation_run is not early_run or _has_passed_evidence(early_run, evidence):
            with trio.move_on_at(mutation_run.start_time + _MAX_DEFAULT_SECONDS):
                await mutation_run.progressed.wait()

    if early_run.unmutated_results is None or _has_passed_evidence(early_run, evidence):
        await wait_for_results(early_run)
    if _has_passed_evidence(early_run, evidence) and not early_run.results.keys().isdisjoint(
        mutants
    ):
        return summarize_mutants(mutants, early_run.results, evidence)

    early_run.deadline = -math.inf
    mutation_run = MutationRun()

    async def run_evidence_tests() -> None:
        selection = comparison.build_selection([*tests for tests in evidence.values()]) or []
        commands = _list_required_commands(gate_config, list(evidence))
        with suppress(SetupError):
            async with open_checkout(gate_config, commit) as checkout:
                run_tests = partial(_run_mutant, checkout, commands, selection)
                await run_mutants(mutation_run, experiments.changes, run_tests, check_seconds)
        mutation_run.mark_finished()

    async with run_in_background(run_evidence_tests):
        await wait_for_results(mutation_run)
    return summarize_mutants(mutants, mutation_run.results, evidence)


def _has_passed_evidence(mutation_run: MutationRun, evidence: Evidence) -> bool:
    """Return whether `mutation_run` includes each `evidence` test, and it passes in isolation."""
    results = mutation_run.unmutated_results or {}
    return all(
        (result := results.get(command, {}).get(test.id)) and result.outcome == "passed"
        for command, tests in evidence.items()
        for test in tests
    )


async def wait_for_mutants(mutation_run: MutationRun, deadline: float) -> None:
    mutation_run.deadline = deadline
    with trio.move_on_at(deadline):
        await mutation_run.finished.wait()


def _list_required_commands(gate_config: GateConfig, commands: Sequence[str]) -> Sequence[str]:
    """Return the checks up to the last of `commands`, which may use what the others build."""
    return gate_config.checks[: max(map(gate_config.checks.index, commands)) + 1]


async def _run_selected_tests(
    checkout: Checkout, commands: Sequence[str], selection: Sequence[TestSelector]
) -> TestResults:
    return {
        command: (await run_check(checkout, command, selection)).test_cases for command in commands
    }


async def _run_mutant(
    checkout: Checkout,
    commands: Sequence[str],
    selection: Sequence[TestSelector],
    path: str,
    content: bytes,
) -> TestResults:
    """A `MutantRunner` that reuses `checkout`, so that setup runs once and builds are cached."""
    original_content = await trio.to_thread.run_sync(checkout.read_file, path)
    if not overwrite_regular_file(checkout.directory, path, content):
        return {}
    try:
        return await _run_selected_tests(checkout, commands, selection)
    finally:
        overwrite_regular_file(checkout.directory, path, original_content or b"")


async def run_mutants(
    mutation_run: MutationRun,
    changes: Sequence[FileChange],
    run_tests: MutantRunner,
    expected_seconds: float,
) -> None:
    """Run the mutants of `changes` one at a time, and add their results to `mutation_run`.

    `run_tests` is cancelled when it takes far longer than earlier runs did, or at first than
    `expected_seconds`. That mutant is an endless loop.
    """
    contents = {change.path: change.new for change in changes}
    durations = list[float]()
    for mutant in (await trio.to_thread.run_sync(list_mutants, changes))[:_MAX_MUTANT_COUNT]:
        start_time, results = trio.current_time(), None
        if mutation_run.results and start_time + min(durations, default=0) >= mutation_run.deadline:
            break
        with trio.move_on_after(5 * max(durations, default=expected_seconds) + 2):
            results = await run_tests(mutant.path, apply_mutant(contents[mutant.path], mutant))
        mutation_run.results[mutant] = results
        if results is None:
            mutation_run.progressed.set()
        elif any(
            not _is_build_error(case) for cases in results.values() for case in cases.values()
        ):
            mutation_run.progressed.set()
            durations.append(trio.current_time() - start_time)


def list_mutants(changes: Sequence[FileChange]) -> list[Mutant]:
    """Return the product's mutants, alternating between files so that a prefix covers them all."""
    mutants_by_file = (
        generate_mutants(change.path, change.old, change.new)
        for change in changes
        if change.role == "product"
    )
    return [mutant for mutants in zip_longest(*mutants_by_file) for mutant in mutants if mutant]


def summarize_mutants(
    mutants: Sequence[Mutant], results: Mapping[Mutant, TestResults | None], evidence: Evidence
) -> records.MutationResult:
    outcomes = {m: _get_outcome(results[m], evidence) for m in mutants if m in results}
    survivors = [mutant for mutant, outcome in outcomes.items() if outcome == "survived"]
    survivors.sort(key=lambda mutant: (mutant.path, mutant.start_offset))
    return records.MutationResult(
        killed_count=list(outcomes.values()).count("killed"),
        survivors=list(map(_describe_mutant, survivors)),
        untested_count=len(mutants) - len(outcomes),
    )


def _get_outcome(results: TestResults | None, evidence: Evidence) -> MutantOutcome:
    if results is None:
        return "killed"
    outcome: MutantOutcome = "survived"
    for command, tests in evidence.items():
        for test in tests:
            result = find_result(results.get(command, {}), test)
            if result is None or _is_build_error(result):
                outcome = "invalid"
            elif result.outcome == "failed":
                return "killed"
    return outcome


def _is_build_error(test_case: TestCase) -> bool:
    return test_case.is_load_error and test_case.runner in ("go", "cargo")


def _describe_mutant(mutant: Mutant) -> records.Mutant:
    original, replacement = (
        textwrap.shorten(text, _MAX_SNIPPET_LENGTH, placeholder="...")
        for text in (mutant.original, mutant.replacement)
    )
    return records.Mutant(
        path=replace_surrogates(mutant.path),
        line=mutant.line,
        description=replace_surrogates(f"replaced `{original}` with `{replacement}`"),
    )
