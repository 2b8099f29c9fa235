"""Time what a handoff or a plan costs around the model's work, as ratios in one run.

    .venv/bin/python scripts/bench_handoff.py [--release BIN_DIRECTORY] [--codex FILE] [PART ...]

`--release` names the bin directory of another Travis release. The model responds immediately.
"""

import argparse
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from statistics import median

from bench_agent import TOOL_OUTPUT, measure_agent
from bench_workers import (
    BIN_DIRECTORY,
    WORKER_SCRIPT,
    Metrics,
    create_isolated_repository,
    list_benchmark_processes,
    run_plan,
    run_selected_parts,
    run_timed,
    write_plan,
)

from travis.mailbox.records import Worker
from travis.ui.demo.mock_model_server import MockRequestHandler, ScriptStep
from travis.workers import api
from travis.workers.lifecycle.fork_server import PROCESS_NAMES

IDLE_SECONDS = 8


def compare_with_release(
    args: argparse.Namespace, measure: Callable[[Path], float], sample_count: int
) -> Metrics:
    """Alternate between this version and the release, and return the medians of `measure`."""
    directories = {"ms": BIN_DIRECTORY} | ({"release_ms": args.release} if args.release else {})
    rows = [[measure(path) for path in directories.values()] for _ in range(sample_count)]
    metrics = dict(zip(directories, map(median, zip(*rows, strict=True)), strict=True))
    return metrics | ({"ratio": metrics["ms"] / metrics["release_ms"]} if args.release else {})


def measure_trivial_handoff(args: argparse.Namespace) -> Metrics:
    """Time a handoff from the command to its exit, with no process of an earlier one running."""

    def measure(bin_directory: Path) -> float:
        argv = [bin_directory / "travis234", "handoff", "x", "--check", "test -f made", "--json"]
        with create_isolated_repository(WORKER_SCRIPT, bin_directory) as repo:
            run_timed(argv, repo)  # creates the store
            while list_benchmark_processes():
                time.sleep(0.05)
            return run_timed(argv, repo)[1]

    return compare_with_release(args, measure, 7)


def measure_plan(args: argparse.Namespace) -> Metrics:
    def measure(bin_directory: Path) -> float:
        return run_plan(WORKER_SCRIPT, args.plan_tasks, 8, bin_directory)["seconds"] * 1000

    return compare_with_release(args, measure, 1)


def measure_next_worker(args: argparse.Namespace) -> Metrics:
    """Time from a worker's record until its first request, in a plan that runs one at a time."""
    request_times = []

    def record_request(exchange: MockRequestHandler) -> ScriptStep:
        request_times.append(time.time())
        return WORKER_SCRIPT

    with create_isolated_repository(record_request) as repo:
        run_timed([*write_plan(repo, 12), "--jobs", "1"], repo)
        workers = api.open_store().find(Worker)
    start_times = [datetime.fromisoformat(worker.created_at).timestamp() for worker in workers]
    delays = [end - start for start, end in zip(start_times, request_times, strict=True)]
    metrics = {"ms": median(delays[1:]) * 1000}
    if args.codex:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
            Path(home, "work").mkdir()
            Path(home, "work/output.txt").write_text(TOOL_OUTPUT)
            samples = [measure_agent("codex", args.codex, Path(home), 1, 1) for _ in range(7)]
        metrics["codex_ms"] = median(sample["start_ms"] for sample in samples)
        metrics["ratio"] = metrics["ms"] / metrics["codex_ms"]
    return metrics


@contextmanager
def hold_workers(task_count: int, jobs: int) -> Iterator[None]:
    """Run the block while `jobs` workers of a plan wait for the model's first reply."""
    request_counter, release_event = threading.Semaphore(0), threading.Event()

    def block_request(exchange: MockRequestHandler) -> ScriptStep:
        request_counter.release()
        release_event.wait()
        return WORKER_SCRIPT

    with create_isolated_repository(block_request) as repo:
        argv = [*write_plan(repo, task_count), "--jobs", str(jobs), "--detach"]
        subprocess.run(argv, cwd=repo, capture_output=True, check=True)
        if not all(request_counter.acquire(timeout=120) for _ in range(jobs)):
            raise SystemExit(f"fewer than {jobs} workers sent a request")
        processes = None
        while processes != (processes := list_benchmark_processes()):  # until the baselines end
            time.sleep(2)
        yield
    release_event.set()


def measure_memory(args: argparse.Namespace) -> Metrics:
    """Return the proportional memory of every process of a run, divided among its 32 workers."""
    with hold_workers(32, 32):
        total_bytes = sum(process.memory_full_info().pss for process in list_benchmark_processes())
    return {"mb_per_worker": total_bytes / 32 / 2**20}


def measure_idle_conductor(args: argparse.Namespace) -> Metrics:
    """Return the CPU time of a conductor whose one worker waits, with 30 and with 300 tasks."""
    metrics = {}
    for task_count in (30, 300):
        with hold_workers(task_count, 1):
            name = PROCESS_NAMES["conductor"]
            (conductor,) = (p for p in list_benchmark_processes() if p.name() == name)
            start_ns = read_cpu_nanoseconds(conductor.pid)
            time.sleep(IDLE_SECONDS)
            cpu_ms = (read_cpu_nanoseconds(conductor.pid) - start_ns) / 1e6
        metrics[f"cpu_ms_per_second_{task_count}"] = cpu_ms / IDLE_SECONDS
    small, large = metrics.values()
    return metrics | {"ratio": large / small}


def read_cpu_nanoseconds(pid: int) -> int:
    """Read the process's CPU clock, since psutil's times have a resolution of 10 ms."""
    return time.clock_gettime_ns((~pid << 3) | 2)  # Linux's id of that clock


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--release", type=Path, metavar="BIN_DIRECTORY")
    parser.add_argument("--codex", type=Path, metavar="FILE")
    parser.add_argument("--plan-tasks", type=int, default=100, metavar="N")
    benchmarks = {
        "trivial": measure_trivial_handoff,
        "plan": measure_plan,
        "next_worker": measure_next_worker,
        "memory": measure_memory,
        "idle_conductor": measure_idle_conductor,
    }
    run_selected_parts(parser, benchmarks)


if __name__ == "__main__":
    main()
