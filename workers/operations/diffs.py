"""Build the diffs that the user reviews: of a run's tasks together, or since the last review."""

from collections.abc import Callable

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.records import Run, Task, Verdict, generate_id
from travis.mailbox.store import Store
from travis.text import format_name_list
from travis.workers.git.commits import get_commit_diff
from travis.workers.paths import get_scratch_path
from travis.workers.tasks import queries
from travis.workers.tasks.changes import find_task_revision, get_task_diff
from travis.workers.tasks.views import build_task_view
lazy from travis.workers.git.merge import TreeMerger


def _open_merger(store: Store, root: str) -> TreeMerger:
    return TreeMerger(root, get_scratch_path(store, generate_id("diff")))


def get_diff(
    store: Store, target: Run | Task, stat: bool, since_review: bool, warn: Callable[[str], object]
) -> bytes:
    """Return the patch of `target`: for a run, its combined diff if it has one."""
    if isinstance(target, Run) and not since_review:
        try:
            return get_combined_diff(store, target, stat)
        except TravisError as error:
            if error.code != ErrorCode.MERGE_CONFLICT:
                raise
            warn(f"{error} Each task's patch follows.")
    return b"".join(get_task_diffs(store, target, stat, since_review, warn).values())


def get_task_diffs(
    store: Store, target: Run | Task, stat: bool, since_review: bool, warn: Callable[[str], object]
) -> dict[str, bytes]:
    """Return the patch of each task of `target`, by task id."""
    patches = {}
    for task in queries.list_tasks(store, target):
        patch = get_diff_since_review(store, task, stat) if since_review else None
        if patch is None:
            patch = get_task_diff(build_task_view(store, task), stat)
            if since_review and patch:
                warn(f"{task.name} has not been sent back, so its whole change is shown.")
        patches[task.id] = patch
    return patches


def get_combined_diff(store: Store, run: Run, stat: bool = False) -> bytes:
    """Return one patch with the changes of every task of `run` that was not discarded.

    Raise `merge_conflict` if they cannot be combined.
    """
    tasks = queries.list_tasks(store, run)
    if len(tasks) == 1:
        return get_task_diff(build_task_view(store, tasks[0]), stat)
    root, run_base, tree = str(run.repository), "", ""
    with _open_merger(store, root) as merger:
        for task in queries.sort_by_dependencies(store, tasks):
            view = build_task_view(store, task)
            if task.run_id != run.id or task.discarded_at or not view.base:
                continue
            if not (revision := find_task_revision(view)):
                continue
            run_base = run_base or (task.launch and task.launch.base) or view.base
            tree, conflicts = merger.apply_changes(tree or run_base, view.base, revision)
            if conflicts is not None:
                raise TravisError(
                    ErrorCode.MERGE_CONFLICT,
                    f"{task.name} conflicts with another task in {format_name_list(conflicts)}, "
                    "so the run has no combined diff.",
                )
    return get_commit_diff(root, run_base, tree, "--stat" if stat else "--binary") if tree else b""


def get_diff_since_review(store: Store, task: Task, stat: bool = False) -> bytes | None:
    """Return what changed since the work was last sent back or rechecked. None if it never was."""
    view = build_task_view(store, task)
    verdicts = store.find(Verdict, task_id=task.id, final=True, approved=False)
    earlier_findings = [
        verdict.findings
        for verdict in (verdicts[:-1] if task.verdict else verdicts)
        if verdict.findings.commit
    ]
    if not (earlier_findings and view.repository and (revision := find_task_revision(view))):
        return None
    reviewed_base, reviewed = earlier_findings[-1].base, str(earlier_findings[-1].commit)
    if reviewed_base and view.base and reviewed_base != view.base:
        # The task was moved to a newer base, whose changes are not the task's.
        with _open_merger(store, view.repository) as merger:
            reviewed = merger.apply_changes(view.base, reviewed_base, reviewed).tree
    return get_commit_diff(view.repository, reviewed, revision, "--stat" if stat else "--binary")
