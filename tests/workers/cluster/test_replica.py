"""The records that a machine builds from a seed."""

from msgspec.structs import replace

from support import make_repo, run_git
from support.replicas import open_remote_worker
from travis.mailbox.records import Task, Worker
from travis.workers.cluster.replica import open_replica
from travis.workers.dependencies.config import get_user_commit


def test_the_commit_of_a_dependency_does_not_count_as_the_users(tmp_path):
    repo, dependency_commit = make_repo(tmp_path / "project", {"file": ""}), "1" * 40
    with open_remote_worker(repo) as remote:
        seed = remote.command.seed
        worker = replace(seed.worker, launch=replace(seed.worker.launch, base=dependency_commit))
        with open_replica("checks", replace(seed, worker=worker)) as store:
            task, launch = store.get(Task, seed.task.id), store.get(Worker, worker.id).launch
    assert launch.base == dependency_commit
    assert get_user_commit(task, launch) == run_git(repo, "rev-parse", "HEAD")
