"""Measure the coordinator's CPU time and store writes with many workers on a cluster.

    .venv/bin/python scripts/bench_cluster.py --workers 100 1000

The conductor, the store, git and Dask are real, on loopback. Each worker is simulated by a Dask
thread. Every 10 s it sends what a real one does for a model reply and an edit: two reports with
activity, usage, 4 KB of session and a checkpoint. It ends with a signed packet.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import trio

from travis.mailbox import transitions
from travis.mailbox.records import BudgetUsage, DispatchKey, Packet, Task, Worker, get_timestamp
from travis.mailbox.signing import Signer
from travis.mailbox.store import Store
from travis.workers import api
from travis.workers.cluster import bundles, messages, worker_host
from travis.workers.conductor.main import Conductor
from travis.workers.operations import audit, handoff
from travis.workers.tasks.activity_log import ActivityEntry
from travis.workers.transport.client import connect_to_scheduler

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import commit_files, make_repo, run_git
from support.cluster import start_dask_cluster

STEP_SECONDS = 10
MACHINE_COUNT = 5


class CountingStore(Store):
    write_count = 0

    def _execute(self, query: str, values: list[object] | None = None) -> list[Any]:
        self.write_count += query == "BEGIN IMMEDIATE"
        return super()._execute(query, values)


def install_simulated_worker(bundle: bytes, checkpoint: str, directory: Path) -> None:
    """Replace the worker's process on a machine. It ends once `directory`/finish exists."""

    def simulate_worker(slot: Any, dask_task: Any, command: messages.StartWorker) -> Any:
        seed, signer, sequence = command.seed, Signer(), 0
        dispatch = seed.records.dispatches[0]

        def send_report(**fields: Any) -> None:
            nonlocal sequence
            sequence, start_time = sequence + 1, time.monotonic()
            slot.send_report(messages.SlotReport(sequence=sequence, **fields))
            worker_host.wait_for_command(slot, dask_task, (messages.Acknowledge,), 600)
            with (directory / "latencies").open("a") as file:
                file.write(f"{time.monotonic() - start_time}\n")

        def build_progress() -> dict[str, Any]:
            session = messages.SessionChunk(f"{seed.worker.id}.jsonl", sequence * 2048, bytes(2048))
            activity = [ActivityEntry(get_timestamp(), "tool", "edit src/main.py")]
            return {"session": session, "activity": activity}

        key_fields = {
            "worker_id": seed.worker.id,
            "generation": seed.worker.generation,
            "capability_hash": "",
        }
        send_report(
            attributes=messages.WorkerAttributes(
                resumable=True, session_id=None, model="simulated", sandbox=None
            ),
            keys=[DispatchKey(id=signer.public_key, dispatch_id=dispatch.id, **key_fields)],
        )
        while not (directory / "start").exists():
            time.sleep(2)
        next_step_time = time.monotonic() + random.uniform(0, STEP_SECONDS)
        while (
            time.sleep(max(0, next_step_time - time.monotonic()))
            or not (directory / "finish").exists()
        ):
            next_step_time = time.monotonic() + STEP_SECONDS
            send_report(usage=BudgetUsage(tokens=5000, seconds=STEP_SECONDS), **build_progress())
            send_report(bundle=bundle, checkpoint=checkpoint, **build_progress())
        packet = Packet(outcome="succeeded", summary="Done.")
        message = transitions.build_packet_message(seed.task, dispatch, packet)
        send_report(messages=[signer.sign(message.__replace__(sequence=1))], is_in_turn=False)
        return None

    worker_host.run_worker = simulate_worker


def build_checkpoint(directory: Path, repository: Path) -> tuple[bytes, str]:
    """Return a bundle with one edit to `repository`, and its commit."""
    run_git(repository, "clone", "--quiet", ".", str(directory))
    base = run_git(directory, "rev-parse", "HEAD")
    commit_files(directory, {"main.py": "edited\n"})
    checkpoint = run_git(directory, "rev-parse", "HEAD")
    with tempfile.TemporaryFile() as file:
        bundles.write_bundle(directory, [checkpoint], [base], file)
        return file.read(), checkpoint


def read_cpu_seconds() -> float:
    """Return the CPU time of this process and its finished git commands."""
    return sum(os.times()[:4])


async def measure_run(
    store: CountingStore, directory: Path, worker_count: int, seconds: int
) -> None:
    start_cpu_seconds = read_cpu_seconds()
    while (
        len(await trio.to_thread.run_sync(lambda: store.find(Worker, status="busy"))) < worker_count
    ):
        await trio.sleep(2)
    start_up_seconds = read_cpu_seconds() - start_cpu_seconds
    (directory / "start").touch()
    await trio.sleep(STEP_SECONDS / 2)
    (directory / "latencies").write_text("")
    start_cpu_seconds, start_write_count = read_cpu_seconds(), store.write_count
    await trio.sleep(seconds)
    cpu_seconds, write_count = (
        read_cpu_seconds() - start_cpu_seconds,
        store.write_count - start_write_count,
    )
    latencies = list(map(float, (directory / "latencies").read_text().split()))
    (directory / "finish").touch()
    print(
        f"{worker_count:>7} {cpu_seconds / seconds:>9.0%} {write_count / seconds:>9.1f}"
        f" {len(latencies) / seconds:>6.0f} of {2 * worker_count / STEP_SECONDS:<4.0f}"
        f" {1000 * cpu_seconds / len(latencies):>8.1f} ms"
        f" {statistics.median(latencies):>8.2f} s"
        f" {1000 * start_up_seconds / worker_count:>8.0f} ms"
        f" {psutil.Process().memory_info().rss / 2**20:>5.0f} MiB",
        flush=True,
    )


def run_benchmark(directory: Path, worker_count: int, seconds: int) -> None:
    os.environ["HOME"] = str(directory)
    repository = make_repo(directory / "project", {"main.py": "original\n"})
    with start_dask_cluster(directory / "dask") as cluster:
        machines = {f"m{number}": {} for number in range(MACHINE_COUNT)}
        cluster.add_machines(-(-worker_count // MACHINE_COUNT), **machines)
        with connect_to_scheduler(cluster.address) as client:
            checkpoint = build_checkpoint(directory / "edited", repository)
            client.run(install_simulated_worker, *checkpoint, directory)
        specs = [
            api.parse_task_spec({"name": f"t{n}", "prompt": "Work.", "checks": []})
            for n in range(worker_count)
        ]
        options = api.RunOptions(working_directory=repository, scheduler=cluster.address)
        store = CountingStore(api.open_store().directory)
        run = handoff.save_run(store, *handoff.build_run_records(specs, options))
        conductor = Conductor(store, run)

        async def run_both() -> None:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(conductor.run)
                nursery.start_soon(measure_run, store, directory, worker_count, seconds)

        trio.run(run_both)
    assert all(task.is_accepted for task in store.find(Task))
    audit_report = audit.audit_run(store, run.id)
    assert (audit_report.packets, audit_report.problems) == (worker_count, [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workers", type=int, nargs="+", default=[100])
    parser.add_argument("--seconds", type=int, default=20, help="the length of the measurement")
    args = parser.parse_args()
    print("workers  one core  writes/s     reports/s  CPU/report    latency   to start    memory")
    for worker_count in args.workers:
        with tempfile.TemporaryDirectory() as directory:
            run_benchmark(Path(directory).resolve(), worker_count, args.seconds)


if __name__ == "__main__":
    main()
