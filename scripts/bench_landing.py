"""Time `land` of 12 independent tasks over 3, and `clean` with 3,000 old tasks over 300.

    .venv/bin/python scripts/bench_landing.py [--files N] [--runs N]

Each task adds one file, and all have the same instant check, so the time is Travis's own. The old
tasks have landed and been cleaned, and their records are still retained. Each `clean` also removes
one task that has just landed.
"""

import argparse
import json
import os
import resource
import statistics
import time
from pathlib import Path

from mock_environment import create_temporary_home

from support import make_repo, run_git
from support.finished_tasks import add_finished_task
from support.handoffs import run_travis_json
from support.record_builders import TaskBuilder, add_run
from travis.mailbox.records import LaunchConfig, get_timestamp
from travis.mailbox.store import Store

type Sample = dict[str, float]


def time_command(repo: Path, *args: str) -> Sample:
    """Return the wall and CPU seconds of `travis234 *args`."""

    def get_cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start_time, start_cpu_seconds = time.perf_counter(), get_cpu_seconds()
    run_travis_json(repo, *args)
    wall_seconds = time.perf_counter() - start_time
    return {"seconds": wall_seconds, "cpu_seconds": get_cpu_seconds() - start_cpu_seconds}


def print_ratios(name: str, samples_by_size: dict[int, list[Sample]]) -> None:
    result = {}
    for unit in ("seconds", "cpu_seconds"):
        medians = {
            size: statistics.median(sample[unit] for sample in samples)
            for size, samples in samples_by_size.items()
        }
        result |= {f"{unit}_{size}": round(median, 3) for size, median in medians.items()}
        result[f"{unit}_ratio"] = round(medians[max(medians)] / medians[min(medians)], 2)
    print(json.dumps({name: result, "load": round(os.getloadavg()[0], 2)}), flush=True)


def measure_land(store: Store, home: Path, file_count: int, run_count: int) -> None:
    files = {f"src/{index // 50}/{index}.txt": f"{index}\n" for index in range(file_count)}
    repo = make_repo(home / "land" / "project", files)
    base, run_ids = run_git(repo, "rev-parse", "HEAD"), {}
    for task_count in (3, 12):
        run_ids[task_count] = run_id = add_run(store, repository=str(repo), jobs=1).id
        for index in range(task_count):
            name = f"new-{task_count}-{index}"
            add_finished_task(store, repo, name, {name: name}, run=run_id, checks=["test -d src"])
    samples: dict[int, list[Sample]] = {task_count: [] for task_count in run_ids}
    for task_count in [3, *[*run_ids for _ in range(run_count)]]:
        samples[task_count].append(time_command(repo, "land", run_ids[task_count]))
        if len(list(repo.glob("new-*"))) != task_count:
            raise SystemExit(f"`land` did not add {task_count} files.")
        run_git(repo, "reset", "--quiet", "--hard", base)
    del samples[3][0]  # it created the gate's checkout
    print_ratios("land", samples)


def add_old_tasks(store: Store, repo: Path, task_count: int) -> None:
    with store.write_transaction():
        for _ in range(task_count):
            run = add_run(store, repository=str(repo), status="completed", jobs=1)
            builder = TaskBuilder(store, "old", run).end()
            launch = LaunchConfig(repository=str(repo), branch=f"travis234/{builder.id}/old")
            store.update(builder.worker, launch=launch)
            store.update(builder.task, landed_at=get_timestamp())


def measure_clean(store: Store, home: Path, run_count: int) -> None:
    repo = make_repo(home / "clean" / "project", {"README": ""})
    samples: dict[int, list[Sample]] = {}
    for task_count in (300, 3000):
        add_old_tasks(store, repo, task_count - max(samples, default=0))
        samples[task_count] = []
        for index in range(run_count):
            task = add_finished_task(store, repo, "new", {f"new-{task_count}-{index}": ""})
            run_git(repo, "merge", "--quiet", task.branch)
            samples[task_count].append(time_command(repo, "clean"))
            if Path(task.worktree).exists():
                raise SystemExit(f"`clean` did not remove {task.worktree}.")
    print_ratios("clean", samples)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--files", type=int, default=2000, metavar="N", help="default: 2000")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="default: 3")
    args = parser.parse_args()
    if min(args.files, args.runs) < 1:
        parser.error("--files and --runs must be at least 1")
    with create_temporary_home("Unused.", 1) as (store, home):
        measure_land(store, home, args.files, args.runs)
        measure_clean(store, home, args.runs)


if __name__ == "__main__":
    main()
