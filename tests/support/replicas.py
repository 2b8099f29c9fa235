"""A coordinator and a machine in one process, with real git and SQLite, and no Dask."""

from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import trio

from support import run_git
from support.record_builders import add_run
from travis.mailbox import transitions
from travis.mailbox.records import (
    DispatchKey,
    LaunchConfig,
    Placement,
    Prompt,
    Task,
    TaskDefinition,
    Worker,
    generate_id,
)
from travis.mailbox.signing import Signer
from travis.workers import api
from travis.workers.cluster import mirrors, replica, seeds
from travis.workers.cluster.machine_pool import MachinePool
from travis.workers.git import snapshots, worktrees
from travis.workers.transport.machine import Machine, receive_chunk

MACHINE = Machine("tcp://127.0.0.1:1", "alpha", "id", "0")


class DirectClient:
    """Calls a machine's functions in this process, and records the size of each upload."""

    def __init__(self):
        self.upload_sizes = []

    async def call(self, address, function, *args):
        return function(*args)

    call_with_retries = call

    async def upload_file(self, address, file):
        upload_id, content = generate_id("upload"), file.read()
        receive_chunk(upload_id, 0, content)
        self.upload_sizes.append(len(content))
        return upload_id


def send_repository(repo, run_id, *commits):
    """Send HEAD and `commits` to the mirror. Return (its spec, the sizes of the uploads)."""
    store, client = api.open_store(), DirectClient()
    launch = LaunchConfig(repository=str(repo), base=run_git(repo, "rev-parse", "HEAD"))
    mirror = mirrors.build_mirror_spec(store, run_id, launch)
    pool = MachinePool(store, client, repo, mirror)
    trio.run(pool.send_commits, MACHINE, "task", [launch.base, *commits])
    return mirror, client.upload_sizes


def add_placed_worker(store, repo, run):
    base = run_git(repo, "rev-parse", "HEAD")
    launch = LaunchConfig(
        repository=str(repo), base=base, branch="travis234/1/a", worktree_name="a", scheduler="x"
    )
    definition = TaskDefinition(objective="Work.")
    task_fields = {"name": "a", "definition": definition, "launch": launch, "base": base}
    task = store.add(Task(id=generate_id("task"), run_id=run.id, **task_fields))
    worker = Worker(
        id=generate_id("worker"),
        run_id=run.id,
        task_id=task.id,
        launch=launch,
        workspace="/absent",
        slot=generate_id("slot"),
        placement=Placement(machine=MACHINE.name, address=MACHINE.address),
    )
    transitions.queue_dispatch(store, task.id, store.add(worker).id, Prompt(prompt=""))
    return worker


@contextmanager
def open_remote_worker(repo, task_count=1, **run_fields):
    """Yield the state of a worker that has accepted its dispatch in a replica."""
    store, signer = api.open_store(), Signer()
    run = add_run(store, repository=str(repo), jobs=task_count, **run_fields)
    worker, *_ = [add_placed_worker(store, repo, run) for _ in range(task_count)]
    mirror, _ = send_repository(repo, run.id)
    command = seeds.build_start_command(store, worker.slot, worker.id, mirror)
    (dispatch,) = command.seed.records.dispatches
    with replica.open_replica(worker.id, command.seed) as replica_store:
        remote_worker = replica_store.get(Worker, worker.id)
        worktree = worktrees.ensure_worktree(remote_worker, command.branch_tip)
        snapshots.get_marker_path(worktree, "set-up").touch()
        transitions.apply_event(replica_store, remote_worker, "ready", host="process")
        key_fields = {"worker_id": worker.id, "generation": 1, "capability_hash": ""}
        key = DispatchKey(id=signer.public_key, dispatch_id=dispatch.id, **key_fields)
        transitions.accept_dispatch(replica_store, key)
        yield SimpleNamespace(
            store=store,
            replica=replica_store,
            command=command,
            worker=worker,
            task=command.seed.task,
            dispatch=dispatch,
            signer=signer,
            workspace=Path(remote_worker.workspace),
        )
