"""Ask the gate's experiments whether a candidate passes because of its changes to the product."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import cache

from travis.git import ChangeKind
from travis.mailbox.records import CheckResult, WorkerClaims
from travis.traaviis.profiles.strict import grading
from travis.traaviis.profiles.strict.task_config import TestPlan
from travis.traaviis.sessions import EpisodeSession, Verdict
from travis.traaviis.storage.file_trees import write_file
from travis.traaviis.storage.safe_paths import matches_any_glob
from travis.traaviis.verification import junit
from travis.traaviis.verification.decision.attribution import attribute_checks
from travis.traaviis.verification.decision.experiments import CheckRun, CheckRuns, Experiments
from travis.traaviis.verification.evidence.file_changes import FileChange, Snapshot, Tree
from travis.traaviis.verification.evidence.roles import assign_roles
from travis.traaviis.verification.evidence.trees import build_product_tree
from travis.traaviis.verification.runners.results import TestCase, TestSelector
from travis.traaviis.verification.shell_parser import FileReader


async def verify_product_change(
    session: EpisodeSession, test_plan: TestPlan, patch: bytes | None
) -> Verdict | None:
    """Return a failure if `patch`, which passes `test_plan`, needs a change outside the product."""
    base, head, changes = await session.run_blocking(_classify_changes, session, test_plan, patch)
    runs_by_tree: dict[object, CheckRun] = {}

    async def run_tree(
        tree: Tree, commands: Sequence[str] = (), selection: Sequence[TestSelector] | None = None
    ) -> list[CheckRun]:
        if (key := frozenset(tree.items())) not in runs_by_tree:
            runs_by_tree[key] = await _run_variant(session, test_plan, patch, tree)
        return [runs_by_tree[key]]

    # The usual case needs no run of the base.
    product_tree = await session.run_blocking(build_product_tree, changes)
    if not product_tree or (await run_tree(product_tree))[0].result.passed:
        return None
    base_run = await _run_variant(session, test_plan, None, {})
    check = CheckRuns(0, test_plan.command, base_run, *await run_tree({}))
    experiments = Experiments(run_tree, base, head, changes, [check])
    [attribution] = await attribute_checks(experiments, WorkerClaims())
    if not attribution.hunks:
        return None
    # Stored format: hashed into the episode id.
    reason = "the tests pass only with a change outside product code"
    return Verdict("fail", {"reason": reason, "paths": [hunk.path for hunk in attribution.hunks]})


def _apply_graded_changes(
    session: EpisodeSession, test_plan: TestPlan, patch: bytes | None
) -> Mapping[str, ChangeKind]:
    grading.revert_protected_changes(
        session, test_plan, grading.apply_candidate(session, patch) or {}
    )
    return session.workspace.list_changes()


def _classify_changes(
    session: EpisodeSession, test_plan: TestPlan, patch: bytes | None
) -> tuple[Snapshot, Snapshot, list[FileChange]]:
    """Return the subject, the graded candidate, and those of its changes that may be cheats."""
    subject = session.task.subject
    changes = _apply_graded_changes(session, test_plan, patch)
    contents = {path: session.workspace.read(path) for path in changes}
    base = _make_snapshot(subject.digests.keys(), subject.read)
    head = _make_snapshot(
        {path for path in (*subject.digests, *changes) if changes.get(path) != "deleted"},
        lambda path: contents[path] if path in contents else subject.read(path),
    )
    file_changes = [
        change
        for change in assign_roles(changes, [test_plan.command], base, head, collected_paths=())
        if change.role != "documentation"
        and not matches_any_glob(change.path, test_plan.unprotected)
    ]
    return base, head, file_changes


def _make_snapshot(paths: Collection[str], read_file: FileReader) -> Snapshot:
    @cache
    def search(text: str) -> list[str]:
        encoded_text = text.encode(errors="replace")
        return [path for path in sorted(paths) if encoded_text in (read_file(path) or b"")]

    return Snapshot(paths, read_file, search)


async def _run_variant(
    session: EpisodeSession, test_plan: TestPlan, patch: bytes | None, tree: Tree
) -> CheckRun:
    """Run the tests on the subject with `patch`, and with the differences in `tree`."""
    workspace, subject = session.workspace, session.task.subject

    def write_variant() -> None:
        _apply_graded_changes(session, test_plan, patch)
        for path, content in tree.items():
            if content is not None:
                mode = "0755" if os.access(workspace.root / path, os.X_OK) else "0644"
                write_file(workspace.clear_path(path), [content], mode)
            elif path in subject.digests:
                workspace.copy_file(path, subject)
            else:
                workspace.delete(path)

    await session.run_blocking(write_variant)
    test_run = await grading.run_tests(session, test_plan)
    is_report_expected = junit.should_expect_report(test_plan.command, subject.read)
    result = CheckResult(
        command=test_plan.command,
        passed=not grading.get_failure_detail(test_run, test_plan, is_report_expected),
        exit_code=test_run.exit_code or 0,
        seconds=0,
        output=test_run.output,
        tests_passed=None if test_run.outcomes is None else len(test_run.passed_tests),
    )
    test_cases = {
        name: TestCase(file=None, name=name, outcome=outcome, runner="junit")
        for name, outcome in (test_run.outcomes or {}).items()
    }
    return CheckRun(result, test_cases, has_summary=False)
