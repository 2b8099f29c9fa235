"""Find the tests and checks that pass with the product change and fail without it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache

import trio

from travis.traaviis.verification.decision.experiments import CheckRun, CheckRuns, Experiments
from travis.traaviis.verification.evidence import comparison, test_edits, trees
from travis.traaviis.verification.evidence.comparison import CandidateKind
from travis.traaviis.verification.evidence.file_changes import Tree
from travis.traaviis.verification.runners.failure_kinds import classify_failure
from travis.traaviis.verification.runners.results import TestCase, find_result
from travis.traaviis.verification.syntax.definitions import list_test_definitions


@dataclass
class Proof:
    tests_by_command: dict[str, list[TestCase]] = field(default_factory=dict)
    commands: list[str] = field(default_factory=list)  # checks that are evidence as a whole
    flaky_commands: list[str] = field(default_factory=list)  # both failed and passed on the base


async def find_proof(experiments: Experiments, subjects: Collection[str]) -> Proof:
    """Return the evidence for the change. `subjects` are files that a check treats as product."""
    proof, changes = Proof(), experiments.changes
    tests_tree = await trio.to_thread.run_sync(trees.build_tests_tree, changes, subjects)
    if not tests_tree:
        return proof
    is_base_tree = experiments.has_all_changes and tests_tree == dict.fromkeys(
        change.path for change in changes
    )
    for check in experiments.checks:
        candidates = await trio.to_thread.run_sync(
            comparison.find_candidates, check.base.test_cases, check.head.test_cases, changes
        )
        if not (check.base.result.passed or comparison.list_failed_tests(check.base.test_cases)):
            # The base's failure is confirmed, since it may be intermittent or out of date.
            check_run = await experiments.run(tests_tree, check)
            if check_run.result.passed and is_base_tree:
                proof.flaky_commands.append(check.command)
            elif not (
                check_run.result.passed or comparison.list_failed_tests(check_run.test_cases)
            ):
                proof.commands.append(check.command)
                continue
        if tests := await _find_evidence_tests(experiments, check, tests_tree, candidates):
            proof.tests_by_command[check.command] = tests
    if not (proof.tests_by_command or proof.commands):
        await _add_indirect_evidence(experiments, tests_tree, proof)
    return proof


async def _add_indirect_evidence(experiments: Experiments, tests_tree: Tree, proof: Proof) -> None:
    """Add to `proof` what changed tests show, if they are data or no runner reports them."""
    collected_paths = {
        test_case.file
        for check in experiments.checks
        for test_case in check.head.test_cases.values()
    }
    uncollected_changes = [
        change
        for change in experiments.changes
        # Where no runner reports tests, a check script may contain them.
        if change.role in ("test", "test_support")
        or (change.role == "other" and not collected_paths)
        if change.kind != "deleted"
        if change.path not in collected_paths
        if not (definitions := test_edits.list_new_definitions(change))
        or not all(map(test_edits.is_empty, definitions))
    ]
    if not uncollected_changes:
        return
    for check in experiments.checks:
        if check.head.test_cases and any(c.role == "test_support" for c in uncollected_changes):
            candidates: dict[str, CandidateKind] = {
                id: "affected"
                for id, case in check.head.test_cases.items()
                if case.outcome == "passed"
            }
            if tests := await _find_evidence_tests(experiments, check, tests_tree, candidates):
                proof.tests_by_command[check.command] = tests
        elif (
            not check.head.test_cases
            and check.base.result.passed
            and await _is_evidence_check(experiments, check, tests_tree)
        ):
            proof.commands.append(check.command)


async def _is_evidence_check(experiments: Experiments, check: CheckRuns, tests_tree: Tree) -> bool:
    """Return whether `check`, which reports no test cases, depends on the new code's behavior."""
    result = (await experiments.run(tests_tree, check)).result
    if result.passed:
        return False
    if broken_tree := await trio.to_thread.run_sync(trees.build_broken_tree, experiments.changes):
        return not (await experiments.run(broken_tree, check)).result.passed
    return classify_failure("", result.output, is_load_error=False) != "missing_name"


async def _find_evidence_tests(
    experiments: Experiments,
    check: CheckRuns,
    tests_tree: Tree,
    candidates: Mapping[str, CandidateKind],
) -> list[TestCase]:
    """Return the `candidates` that fail in `tests_tree`, and not merely for a missing name."""
    test_cases = [check.head.test_cases[id] for id in candidates]
    if not test_cases:
        return []
    tests_run = await experiments.run(tests_tree, check, comparison.build_selection(test_cases))
    new_names = trees.find_new_names(experiments.changes)
    declared_names = trees.find_new_declarations(experiments.changes)
    list_definitions = cache(
        lambda path: list_test_definitions(path, experiments.head.read_file(path) or b"")
    )

    def uses_any_name(test_case: TestCase, names: frozenset[str]) -> bool:
        definitions = test_edits.find_definitions(test_case, list_definitions(test_case.file or ""))
        return test_edits.uses_any_name(definitions, names)

    evidence, unconfirmed_cases = [], []
    for test_case in test_cases:
        result, kind = find_result(tests_run.test_cases, test_case), candidates[test_case.id]
        if result is None:
            if kind == "new" and _is_unable_to_run(test_case, tests_run, tests_tree):
                unconfirmed_cases.append(test_case)
        elif result.outcome != "failed":
            continue
        elif result.failure_kind == "missing_name":
            if kind != "affected":
                unconfirmed_cases.append(test_case)
        elif kind == "new" and declared_names and uses_any_name(test_case, declared_names):
            unconfirmed_cases.append(test_case)  # it may assert only that the name exists
        else:
            evidence.append(test_case)
    confirmed_cases = await _confirm_with_broken_bodies(experiments, check, unconfirmed_cases)
    if confirmed_cases is None:
        confirmed_cases = [
            test_case
            for test_case in unconfirmed_cases
            if candidates[test_case.id] == "failed_on_base" or uses_any_name(test_case, new_names)
        ]
    return evidence + confirmed_cases


async def _confirm_with_broken_bodies(
    experiments: Experiments, check: CheckRuns, test_cases: list[TestCase]
) -> list[TestCase] | None:
    """Return the `test_cases` that fail when the changed bodies are broken.

    Return None if that cannot be tried: the change has no body, as for a re-export, or the broken
    code does not load, or a linter refuses it before the runner starts.
    """
    if not test_cases:
        return []
    broken_tree = await trio.to_thread.run_sync(trees.build_broken_tree, experiments.changes)
    if not broken_tree:
        return None
    selection = comparison.build_selection(test_cases)
    results = (await experiments.run(broken_tree, check, selection)).test_cases
    failed_ids = {result.id for result in comparison.list_failed_tests(results)}
    if not any(test_case.id in results for test_case in test_cases):
        return None
    return [test_case for test_case in test_cases if test_case.id in failed_ids]


def _is_unable_to_run(test_case: TestCase, tests_run: CheckRun, tests_tree: Tree) -> bool:
    """Return whether `test_case` is absent from `tests_run` because product code is missing."""
    is_inline = test_case.file in tests_tree
    return is_inline or not (tests_run.result.passed or tests_run.test_cases)
