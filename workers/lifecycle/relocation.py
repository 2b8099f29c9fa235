"""Update the stored paths of runs whose repository was renamed or moved."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from travis.mailbox.records import Run, Task, Worker
from travis.mailbox.store import Store
lazy from travis.git import GitError
lazy from travis.workers.git import commits, worktrees
lazy from travis.workers.lifecycle import liveness


def adopt_moved_runs(store: Store, root: Path) -> None:
    """Assign to `root` each run whose repository is gone and whose work is in `root`.

    A task's branch and private refs have its id in their names, so they identify the repository.
    """
    runs_by_repository: dict[str, list[Run]] = {}
    for run in store.find(Run):
        if run.repository:
            runs_by_repository.setdefault(run.repository, []).append(run)
    missing_roots = [path for path in runs_by_repository if not Path(path, ".git").exists()]
    if not missing_roots or not (root / ".git").exists():
        return
    with suppress(GitError):
        refs = commits.list_refs(root, "refs/heads", commits.PRIVATE_REF_PREFIX)
        for old_root in missing_roots:
            runs = runs_by_repository[old_root]
            workers = [worker for run in runs for worker in store.find(Worker, run_id=run.id)]
            if any(_has_refs(worker, refs) for worker in workers):
                _relocate(store, runs, workers, Path(old_root), root)


def _has_refs(worker: Worker, refs: dict[str, str]) -> bool:
    branch = worker.launch.branch or ""
    has_branch = branch.startswith("travis234/") and f"refs/heads/{branch}" in refs
    return has_branch or commits.PRIVATE_REF_PREFIX + worker.task_id in refs


def _relocate(
    store: Store, runs: list[Run], workers: list[Worker], old_root: Path, new_root: Path
) -> None:
    def relocate_path(path: str) -> str:
        is_inside = Path(path).is_relative_to(old_root)
        return str(new_root / Path(path).relative_to(old_root)) if is_inside else path

    for worker in workers:
        if worker.launch.branch:
            new_workspace = Path(relocate_path(worker.workspace))
            worktrees.repair_moved_worktree(new_root, Path(worker.workspace), new_workspace)
    with store.write_transaction():
        for run in runs:
            entries = map(relocate_path, (run.search_path or "").split(os.pathsep))
            search_path = os.pathsep.join(entries) or None
            store.update(run, repository=str(new_root), search_path=search_path)
            for task in store.find(Task, run_id=run.id):
                if task.launch:
                    store.update(task, launch=replace(task.launch, repository=str(new_root)))
        for worker in workers:
            launch = replace(worker.launch, repository=str(new_root))
            store.update(worker, launch=launch, workspace=relocate_path(worker.workspace))
    for worker in workers:
        # Its sandbox and environment have the old paths. It is restarted if it has work left.
        if worker.pid and liveness.is_lock_held(store, worker.id):
            with suppress(ProcessLookupError):
                os.kill(worker.pid, signal.SIGTERM)
