import shutil
from concurrent.futures import ThreadPoolExecutor

from support import wait_until
from support.handoffs import (
    FIX_CALL,
    REPORT_CALL,
    make_calc_project,
    run_travis,
    start_test_run,
    wait_for_task_views,
)
from support.record_builders import TaskBuilder
from travis.errors import TravisError
from travis.mailbox.records import LaunchConfig, Worker
from travis.ui.demo.mock_model_server import reply_in_order
from travis.workers.lifecycle import launcher
from travis.workers.paths import open_store
from travis.workers.tasks.queries import has_conductor


def register_concurrently(repo, branches, worker_limit):
    """Return, for each of `branches`, the registered worker's first port or the error code."""
    task = TaskBuilder(open_store(), "task").task

    def register_worker(branch):
        store = open_store()
        launch = LaunchConfig(repository=str(repo), branch=branch, worktree_name=branch)
        worker = launcher.build_worker_record(store, task, launch)
        try:
            with launcher.acquire_allocation_lock(store):
                worker = launcher.allocate_resources(store, worker, worker_limit)
                return launcher.register_worker(store, worker).first_port
        except TravisError as error:
            return error.code

    with ThreadPoolExecutor(len(branches)) as executor:
        return list(executor.map(register_worker, branches))


def test_concurrent_launchers_get_distinct_ports_within_the_worker_limit(tmp_path):
    results = register_concurrently(make_calc_project(tmp_path), "abcdef", worker_limit=4)
    assert results.count("worker_limit") == 2
    assert len({result for result in results if isinstance(result, int)}) == 4


def test_only_one_concurrent_launcher_gets_a_branch(tmp_path):
    results = register_concurrently(make_calc_project(tmp_path), "aaaa", worker_limit=4)
    assert results.count("workspace_conflict") == 3


def test_worker_starts_after_the_socket_directory_is_removed(tmp_path):
    store = open_store()
    task = TaskBuilder(store, "task").task
    launch = LaunchConfig(repository=str(tmp_path), workspace_mode="folder", agent="pack")
    worker = store.add(launcher.build_worker_record(store, task, launch))
    shutil.rmtree(store.socket_directory)
    assert launcher.launch_process(store, worker).status == "ready"


def test_status_with_an_emptied_store_names_the_workers_branch(model, tmp_path):
    model.script = reply_in_order(FIX_CALL, REPORT_CALL)
    repo = make_calc_project(tmp_path)
    store, run = start_test_run(repo)
    wait_for_task_views(store, run)
    wait_until(lambda: not has_conductor(store, run.id))
    branch, path = store.find_last(Worker).launch.branch, store.directory / "travis.sqlite3"
    store.close()
    path.write_bytes(b"")
    completed = run_travis(tmp_path, "status", "--all")  # from outside the repository
    assert completed.returncode == 2
    assert f"{path}: file is empty" in completed.stderr
    assert f"{repo}: {branch}" in completed.stderr
    assert f"mv {path} {path}.damaged" in completed.stderr
    assert path.stat().st_size == 0
