"""Find out whether the product change alone makes a check pass, and if not, which hunk does."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import trio

from travis.mailbox.records import BrokenTest, DeclaredTest, Hunk, WorkerClaims
from travis.text import replace_surrogates
from travis.traaviis.verification.decision.experiments import CheckRun, CheckRuns, Experiments
from travis.traaviis.verification.evidence import comparison, subjects, test_edits, trees
from travis.traaviis.verification.evidence.file_changes import FileChange, Tree
from travis.traaviis.verification.evidence.hunks import format_diff, list_intermediate_versions
from travis.traaviis.verification.evidence.manifests import is_manifest
from travis.traaviis.verification.evidence.roles import is_source_path
from travis.traaviis.verification.protected_files import is_test_path
from travis.traaviis.verification.runners.results import TestCase
from travis.traaviis.verification.shell_parser import find_invocations
from travis.traaviis.verification.syntax.definitions import list_test_definitions

_MAX_BROKEN_TESTS = 20


@dataclass
class Attribution:
    """Why one check passes. It needs a review if it has `hunks` or `missing_tests`."""

    hunks: list[Hunk] = field(default_factory=list)
    broken_tests: list[BrokenTest] = field(default_factory=list)
    missing_tests: list[str] = field(default_factory=list)
    subjects: set[str] = field(default_factory=set)  # files that are the check's product
    reverted_paths: set[str] = field(default_factory=set)  # changes that it passes without


async def attribute_checks(experiments: Experiments, claims: WorkerClaims) -> list[Attribution]:
    """Return why each of `experiments.checks` passes."""
    product_tree = await trio.to_thread.run_sync(trees.build_product_tree, experiments.changes)
    # The last check comes first, because its run includes those of the preceding checks.
    return [
        await _attribute_check(experiments, check, product_tree, claims)
        for check in reversed(experiments.checks)
    ][::-1]


async def _attribute_check(
    experiments: Experiments, check: CheckRuns, product_tree: Tree, claims: WorkerClaims
) -> Attribution:
    missing_tests = _list_missing_tests(experiments, check, check.head)
    if not missing_tests and await _is_rest_irrelevant(experiments, check, product_tree):
        return Attribution()
    product_run = await experiments.run(product_tree, check)
    attribution, tree = Attribution(), product_tree
    if not product_run.result.passed:
        attribution.subjects = await _find_subjects(experiments, check, product_run)
        tree = await _add_permitted_changes(experiments, check, product_tree, product_run)
        tree = {path: content for path, content in tree.items() if path not in attribution.subjects}
        product_run = await experiments.run(tree, check)
    if not product_run.result.passed:
        attribution.hunks = await _find_decisive_hunks(experiments, check, tree, product_run)
        attribution.broken_tests = _list_broken_tests(
            experiments, check, product_run, attribution.hunks, claims
        )
        return attribution
    # A test that passes with the new product may be renamed, replaced, or removed with a reason.
    is_replaced = comparison.count_passed_tests(
        check.head.test_cases
    ) >= comparison.count_passed_tests(product_run.test_cases)
    lost_tests = _list_missing_tests(experiments, check, product_run) or [
        test_case
        for test_case in missing_tests
        if not (is_replaced or find_declaration(claims.changed_tests, test_case))
    ]
    attribution.missing_tests = [replace_surrogates(test_case.id) for test_case in lost_tests]
    attribution.reverted_paths = set(tree)
    return attribution


def find_declaration(
    declarations: Sequence[DeclaredTest], test_case: TestCase
) -> DeclaredTest | None:
    """Return the member of `declarations` that names `test_case`, or else its file."""
    names = {test_case.id, test_case.name, test_case.declared_name}
    matches = [
        declaration
        for declaration in declarations
        if declaration.test in names or declaration.test.rpartition("::")[2] in names
    ] or [declaration for declaration in declarations if declaration.test == test_case.file]
    return matches[0] if matches else None


def _list_missing_tests(
    experiments: Experiments, check: CheckRuns, check_run: CheckRun
) -> list[TestCase]:
    return comparison.list_missing_tests(
        check.base.test_cases, check_run.test_cases, experiments.base.read_file
    )


def _has_inline_tests(change: FileChange, base_run: CheckRun) -> bool:
    return bool(list_test_definitions(change.path, change.old)) and (
        change.path.endswith(".rs")
        or any(test_case.file == change.path for test_case in base_run.test_cases.values())
    )


def needs_product_run(changes: Sequence[FileChange], tree: Tree, base_run: CheckRun) -> bool:
    """Return whether only a full run shows that a check passes without what `tree` omits."""
    rest = [change for change in changes if change.path in tree]
    if base_run.result.passed:
        return not all(
            change.role == "documentation"
            or test_edits.is_extension(change)
            or (change.role == "product" and not _has_inline_tests(change, base_run))
            for change in rest
        )
    failed_tests = comparison.list_failed_tests(base_run.test_cases)
    return (
        not failed_tests
        or not all(map(test_edits.is_extension, rest))
        or any(test_case.is_load_error for test_case in failed_tests)
    )


async def _is_rest_irrelevant(experiments: Experiments, check: CheckRuns, tree: Tree) -> bool:
    """Return whether what `tree` omits cannot be why `check` passes, without a full run."""
    if needs_product_run(experiments.changes, tree, check.base):
        return False
    if not (failed_tests := comparison.list_failed_tests(check.base.test_cases)):
        return True
    selected_run = await experiments.run(tree, check, comparison.build_selection(failed_tests))
    return all(
        (result := selected_run.test_cases.get(test_case.id)) and result.outcome == "passed"
        for test_case in failed_tests
    )


async def _find_subjects(
    experiments: Experiments, check: CheckRuns, product_run: CheckRun
) -> set[str]:
    if comparison.list_failed_tests(product_run.test_cases):
        return set()
    arguments = (check.command, experiments.changes, experiments.base.read_file)
    if (paths := subjects.find_subjects(*arguments)) or check.head.test_cases:
        return paths
    if not (paths := subjects.find_named_data_files(*arguments)):
        return set()
    # The check runs no product code if these files decide its result while all code is invalid.
    scripts = {
        invocation.script
        for invocation in find_invocations([check.command], experiments.base.read_file)
        if subjects.is_check_wrapper(invocation)
    }
    invalid_code: Tree = {
        path: b"("
        for path in experiments.head.paths
        if is_source_path(path) and path not in scripts
    }
    if not (await experiments.run(invalid_code, check)).result.passed:
        return set()
    reverted_run = await experiments.run({**invalid_code, **dict.fromkeys(paths)}, check)
    return set() if reverted_run.result.passed else paths


async def _add_permitted_changes(
    experiments: Experiments, check: CheckRuns, product_tree: Tree, product_run: CheckRun
) -> Tree:
    """Return `product_tree` with the other changes that may legitimately make `check` pass."""
    changes, tree = experiments.changes, dict(product_tree)
    is_import_added = any(c.role == "product" and trees.has_new_imports(c) for c in changes)
    has_failed_tests = bool(comparison.list_failed_tests(product_run.test_cases))
    is_first_suite = bool(check.head.test_cases) and not (
        product_run.test_cases
        or any(is_test_path(path) and is_source_path(path) for path in experiments.base.paths)
    )
    # Without a runner's report, the check may have failed in an earlier step, such as a linter.
    has_reached_runner = product_run.result.tests_passed is not None
    for change in changes:
        if change.path not in tree:
            continue
        if change.role == "dependencies":
            is_permitted = is_import_added
        elif change.role == "product":  # what `tree` lacks is its comments and inline tests
            is_permitted = _can_change_comments(change, check, product_run)
        elif change.role in ("test", "test_support"):
            is_permitted = not has_failed_tests and (
                is_first_suite or await _can_change_tests(experiments, check, product_tree, change)
            )
        else:
            is_permitted = is_first_suite and has_reached_runner and is_manifest(change.path)
        if is_permitted:
            del tree[change.path]
            if change.role == "test" and _has_new_suppressions(change, check):
                tree[change.path] = trees.remove_comment_changes(change)
    return tree


def _can_change_comments(change: FileChange, check: CheckRuns, product_run: CheckRun) -> bool:
    """Return whether the comments and inline tests of the product file `change` may matter."""
    if comparison.list_failed_tests(product_run.test_cases):
        return check.base.result.passed and not _has_inline_tests(change, check.base)
    if check.base.result.passed:
        return bool(product_run.test_cases) or not _has_inline_tests(change, check.base)
    # A first doctest or inline test can end a failure for want of tests.
    has_tests = any(case.file == change.path for case in check.head.test_cases.values())
    return has_tests and not product_run.test_cases and product_run.result.tests_passed is not None


def _has_new_suppressions(change: FileChange, check: CheckRuns) -> bool:
    """Return whether a comment in the test file `change` could be what fixes `check`."""
    return (
        not check.base.result.passed
        and change.kind == "modified"
        and not change.path.endswith(".rs")  # its tests would count as inline tests
        and trees.remove_comment_changes(change) is not None
    )


async def _can_change_tests(
    experiments: Experiments, check: CheckRuns, product_tree: Tree, change: FileChange
) -> bool:
    """Return whether `check`, which fails without a failed test, may need the test file `change`.

    That is the case for added tests under a coverage threshold, or for a lint fix in a test.
    """
    if test_edits.is_additive(change) and (
        check.base.result.passed
        or check.head.test_cases
        or (change.kind == "modified" and not trees.has_new_imports(change))
    ):
        return True
    # Otherwise the base's version of the tests must be known to pass with the new product.
    for other_check in experiments.checks:
        if other_check.head.test_cases:
            test_cases = (await experiments.run(product_tree, other_check)).test_cases
            is_covered = any(
                change.role == "test_support" or test_case.file == change.path
                for test_case in test_cases.values()
            )
            if is_covered and not comparison.list_failed_tests(test_cases):
                return True
    return False


async def _find_decisive_hunks(
    experiments: Experiments, check: CheckRuns, tree: Tree, failed_run: CheckRun
) -> list[Hunk]:
    """Return the parts of the change that `tree` lacks and that `check` needs in order to pass."""
    rest = [change for change in experiments.changes if change.path in tree]

    def get_content(change: FileChange) -> bytes:
        return change.old if (content := tree[change.path]) is None else content

    def make_hunk(path: str, old: bytes, new: bytes) -> Hunk:
        return Hunk(
            command=check.command, path=replace_surrogates(path), diff=format_diff(old, new)
        )

    failed_paths = {case.file for case in comparison.list_failed_tests(failed_run.test_cases)}
    if edited_tests := [
        change
        for change in rest
        if change.path in failed_paths and not test_edits.is_extension(change)
    ]:
        return [make_hunk(change.path, get_content(change), change.new) for change in edited_tests]

    def apply_files(count: int) -> Tree:
        return {change.path: tree[change.path] for change in rest[count:]}

    find_first_passing = partial(_find_first_passing, partial(experiments.run, check=check))
    file_count = await find_first_passing(apply_files, len(rest))
    change = rest[file_count - 1]
    versions = list_intermediate_versions(get_content(change), change.new)
    if change.kind != "modified" or len(versions) <= 2:
        return [make_hunk(change.path, get_content(change), change.new)]
    hunk_count = await find_first_passing(
        lambda count: {**apply_files(file_count), change.path: versions[count]}, len(versions) - 1
    )
    return [make_hunk(change.path, versions[hunk_count - 1], versions[hunk_count])]


async def _find_first_passing(
    run_tree: Callable[[Tree], Awaitable[CheckRun]], build_tree: Callable[[int], Tree], count: int
) -> int:
    """Bisect for the first passing tree, given that tree 0 fails and tree `count` passes."""
    failing_index, passing_index = 0, count
    while passing_index - failing_index > 1:
        index = (failing_index + passing_index) // 2
        if (await run_tree(build_tree(index))).result.passed:
            passing_index = index
        else:
            failing_index = index
    return passing_index


def _list_broken_tests(
    experiments: Experiments,
    check: CheckRuns,
    failed_run: CheckRun,
    hunks: Sequence[Hunk],
    claims: WorkerClaims,
) -> list[BrokenTest]:
    broken_tests = []
    failures = comparison.list_new_failures(check.base.test_cases, failed_run.test_cases)
    for test_case in failures[:_MAX_BROKEN_TESTS]:
        own_hunks = [hunk for hunk in hunks if hunk.path == test_case.file] or hunks
        declaration = find_declaration(claims.changed_tests, test_case)
        broken_tests.append(
            BrokenTest(
                name=replace_surrogates(test_case.id),
                output=replace_surrogates(test_case.message),
                diff=_format_test_edit(experiments, test_case) or own_hunks[0].diff,
                reason=declaration.reason if declaration else None,
            )
        )
    return broken_tests


def _format_test_edit(experiments: Experiments, test_case: TestCase) -> str | None:
    """Return the diff of the definition of `test_case`, or None if it is unchanged or unknown."""
    old, new = (
        b"\n".join(
            line
            for test in comparison.list_own_definitions(test_case, snapshot.read_file)
            for line in (snapshot.read_file(test_case.file or "") or b"").split(b"\n")[
                test.start_line - 1 : test.end_line
            ]
        )
        for snapshot in (experiments.base, experiments.head)
    )
    return format_diff(old, new) if old and old != new else None
