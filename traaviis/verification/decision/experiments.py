"""Run checks on trees that combine the base with parts of a change."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from travis.mailbox.records import CheckResult
from travis.traaviis.verification.evidence.file_changes import FileChange, Snapshot, Tree
from travis.traaviis.verification.runners.results import TestCase, TestOutcome, TestSelector


class CheckRun(msgspec.Struct, frozen=True):
    """One run of one check."""

    result: CheckResult
    test_cases: Mapping[str, TestCase]  # by id; empty if no runner reported a test
    has_summary: bool  # whether the output has a test runner's summary line
    timed_out: bool = False

    @property
    def test_outcomes(self) -> dict[str, TestOutcome]:
        return {test_id: test_case.outcome for test_id, test_case in self.test_cases.items()}


class CheckRuns(NamedTuple):
    """The runs of one check on the base and on the complete change."""

    check_index: int  # in `Experiments.checks`
    command: str
    base: CheckRun
    head: CheckRun


# Runs the commands in order on a clean copy of the tree. It may omit tests outside the selection.
type TreeRunner = Callable[
    [Tree, Sequence[str], Sequence[TestSelector] | None], Awaitable[Sequence[CheckRun]]
]


@dataclass
class Experiments:
    """A change whose checks pass, and the means to run them on variants of it."""

    run_tree: TreeRunner
    base: Snapshot
    head: Snapshot
    changes: list[FileChange]
    checks: list[CheckRuns]
    has_all_changes: bool = True  # whether reverting `changes` gives the base
    _full_runs: dict[object, Sequence[CheckRun]] = field(default_factory=dict)

    async def run(
        self, tree: Tree, check: CheckRuns, selection: Sequence[TestSelector] | None = None
    ) -> CheckRun:
        """Return the run of `check` on `tree`, limited to `selection` unless it is None.

        The preceding checks run first, because `check` may use what they build.
        """
        if not tree:
            return check.head
        key = frozenset(tree.items())
        if selection is None and check.check_index < len(self._full_runs.get(key, ())):
            return self._full_runs[key][check.check_index]
        commands = [other.command for other in self.checks[: check.check_index + 1]]
        check_runs = await self.run_tree(tree, commands, selection)
        if selection is None:
            self._full_runs[key] = check_runs
        return check_runs[-1]
