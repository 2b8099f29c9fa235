"""Build finished tasks with a real branch, worktree and signed records, but no worker or gate."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import commit_files, run_git
from support.record_builders import TaskBuilder, add_run
from travis.mailbox.records import LaunchConfig, Run, Task
from travis.workers import api


def add_finished_task(
    store, repo, name, *edits, run=None, after=(), checks=(), status="verified", **packet_fields
):
    """Return the view of a task that made one commit for each of `edits`, which are dicts of files.

    It starts from HEAD, or from the commit of the one task view in `after`.
    """
    run = store.get(Run, run) if run else add_run(store, repository=str(repo), jobs=1)
    run_base = run_git(repo, "rev-parse", "HEAD")
    base = after[0].commit if after else run_base
    dependencies = [store.get(Task, view.task_id) for view in after]
    builder = TaskBuilder(store, name, run, dependencies, checks=checks, base=base).work()
    short_id = api.shorten_id(builder.id)
    branch, worktree = f"travis234/{short_id}/{name}", Path(repo).parent / "worktrees" / short_id
    run_git(repo, "worktree", "add", "--quiet", "-b", branch, str(worktree), base)
    commit = base
    for number, files in enumerate(edits, 1):
        commit = commit_files(worktree, files, f"{name} {number}")
    store.update(builder.task, launch=LaunchConfig(repository=str(repo), base=run_base))
    launch = LaunchConfig(repository=str(repo), base=base, branch=branch, worktree_name=short_id)
    store.update(builder.worker, launch=launch, workspace=str(worktree), first_port=20_000)
    builder.report(commit=commit, **packet_fields)
    builder.end(status, base=base, commit=commit, diffstat="1 file changed" if edits else "")
    return api.build_task_view(store, store.get(Task, builder.id))


def reopen_task(store, task):
    """Remove the verdict of `task`. It uses a thread, so it can be called on a trio loop."""
    with ThreadPoolExecutor() as executor:
        executor.submit(store.update, task, verdict=None).result()
