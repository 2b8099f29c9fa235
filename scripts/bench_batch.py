#!/usr/bin/env python3
"""Time batches beside the original TRAAVIIS and Inspect AI, and kill a large one at random.

.venv/bin/python scripts/bench_batch.py --original PATH/TO/trvs --inspect PATH/TO/inspect
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench_trvs import CHECK as PYTHON_CHECK
from bench_trvs import PATCH, TRVS_EXECUTABLE, measure_command

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.batches import (
    CHECK_COMMAND,
    FIX_EVEN_TASKS_SCRIPT,
    FIX_SCRIPT,
    make_multi_task_package,
    strip_report_spend,
    write_candidate_set,
)
from support.cluster import start_dask_cluster

FILES = {f"src/module{n}.py": f"value = {n}\n" * 20 for n in range(5)}
# A child inherits its parent's peak RSS, so the measured command is started by a small process.
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print('{"kib": %d}' % resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
INSPECT_TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def agent():
    async def solve(state, generate):
        await sandbox().exec(["sh", "-c", {fix!r}], input=state.input_text)
        return state
    return solve

@scorer(metrics=[mean()])
def tests():
    async def score(state, target):
        return Score(value=int((await sandbox().exec(["sh", "-c", {check!r}])).success))
    return score

@task
def limits():
    samples = [Sample(f"Task {{n}}: raise the limit.", files={files!r}) for n in range({tasks})]
    return Task(samples, solver=agent(), scorer=tests(), sandbox="local")
"""


def print_with_load(text: str) -> None:
    print(f"{text} (load {os.getloadavg()[0]:.1f})", flush=True)


def require(condition: object, message: str) -> None:
    if not condition:
        raise SystemExit(message)


def compare_with_original(
    peer_executable: str, work_directory: Path, run_count: int, same_tests: bool
) -> None:
    """Time 30 tasks in both programs. With `same_tests`, they share one baseline run."""
    name = "classic" if same_tests else "varied"
    check = ["-c", PYTHON_CHECK, *([] if same_tests else ["{number}"])]
    package = make_multi_task_package(work_directory / name, 30, check, FILES)
    (work_directory / "candidate.patch").write_text(PATCH)
    agent, output = (
        [shutil.which("cp"), work_directory / "candidate.patch", "."],
        work_directory / "saved",
    )
    times: dict[str, list[float]] = {peer_executable: [], TRVS_EXECUTABLE: []}
    bundle_ids = set()
    for program in [*times] * run_count:
        argv = [program, "eval", package, "--split", "all", "--output", output, "--json"]
        seconds, _, report = measure_command([*argv, "--", *agent], output)
        require(report["totals"]["reward_mean"] == 1, f"{program} did not score the right answer 1")
        times[program].append(seconds)
        bundle_ids.add(tuple(episode["bundle"] for episode in report["episodes"]))
    require(len(bundle_ids) == 1, "the two programs saved different episodes")
    peer_seconds, travis_seconds = map(statistics.median, times.values())
    description = "the same" if same_tests else "different"
    print_with_load(
        f"30 saved tasks, {description} tests: original {peer_seconds:.2f} s, "
        f"ours {travis_seconds:.2f} s, {peer_seconds / travis_seconds:.1f}x"
    )


def time_inspect(peer_executable: str, work_directory: Path, task_count: int) -> float:
    shutil.rmtree(work_directory / "logs", ignore_errors=True)
    argv = [peer_executable, "eval", "limits.py", "--model=mockllm/model", "--display=none"]
    start_time = time.perf_counter()
    subprocess.run(
        [*argv, "--log-dir=logs"], cwd=work_directory, check=True, stdout=subprocess.DEVNULL
    )
    seconds = time.perf_counter() - start_time
    dump_argv = [
        peer_executable,
        "log",
        "dump",
        "--header-only",
        *(work_directory / "logs").glob("*.eval"),
    ]
    (score,) = json.loads(subprocess.check_output(dump_argv))["results"]["scores"]
    require(
        (score["scored_samples"], score["metrics"]["mean"]["value"]) == (task_count, 1),
        f"Inspect did not score all {task_count} samples 1",
    )
    return seconds


def compare_with_inspect(
    peer_executable: str, work_directory: Path, task_count: int, run_count: int
) -> None:
    package, output = (
        make_multi_task_package(work_directory / "strict", task_count, files=FILES),
        work_directory / "saved",
    )
    files = {"limit.cfg": "1\n", **FILES}
    source = INSPECT_TASK.format(fix=FIX_SCRIPT, check=CHECK_COMMAND, files=files, tasks=task_count)
    (work_directory / "limits.py").write_text(source)
    argv = [TRVS_EXECUTABLE, "eval", package, "--no-sandbox", "--output", output, "--json"]
    times = []
    for _ in range(run_count):
        peer_seconds = time_inspect(peer_executable, work_directory, task_count)
        travis_seconds, _, report = measure_command([*argv, "--", "sh", "-c", FIX_SCRIPT], output)
        require(report["totals"]["reward_sum"] == task_count, "we did not score the right answer 1")
        times.append((peer_seconds, travis_seconds))
    peer_seconds, travis_seconds = map(statistics.median, zip(*times, strict=True))
    print_with_load(
        f"{task_count} episodes: Inspect {peer_seconds:.1f} s, ours {travis_seconds:.1f} s, "
        f"{peer_seconds / travis_seconds:.1f}x"
    )


class LargeBatch:
    """Two candidates on many tasks. Each episode has a distinct id, and so its own archive."""

    def __init__(self, work_directory: Path, episode_count: int) -> None:
        self.work_directory, self.episode_count = work_directory, episode_count
        self.start_log = work_directory / f"starts{episode_count}"
        log_command = f"echo >> {self.start_log}; "
        candidates = write_candidate_set(
            work_directory / f"{episode_count}.json",
            all=log_command + FIX_SCRIPT,
            even=log_command + FIX_EVEN_TASKS_SCRIPT,
        )
        package = make_multi_task_package(
            work_directory / f"large{episode_count}", episode_count // 2, files=FILES
        )
        self.argv = [
            TRVS_EXECUTABLE,
            "batch",
            package,
            "all",
            "--candidates",
            candidates,
            "--no-sandbox",
        ]
        output = work_directory / "uninterrupted"
        argv = [sys.executable, "-Sc", PEAK_MEMORY_SCRIPT, *self.build_command(output)]
        self.seconds, _, memory_usage = measure_command(argv, output)
        self.peak_memory_mib = memory_usage["kib"] / 1024
        self.expected_report = strip_report_spend(json.loads((output / "batch.json").read_bytes()))

    def build_command(self, output: Path, *extra_args: str) -> list[str]:
        return list(map(str, [*self.argv, "--json", "--output", output, *extra_args]))

    def start(self, output: Path, *extra_args: str) -> subprocess.Popen[bytes]:
        devnull = subprocess.DEVNULL
        return subprocess.Popen(
            self.build_command(output, *extra_args), stdout=devnull, stderr=devnull
        )

    def wait_for_episodes(
        self, child: subprocess.Popen[bytes], output: Path, saved_count: int
    ) -> None:
        while (
            not (output / "episodes").exists() or len(os.listdir(output / "episodes")) < saved_count
        ):
            require(child.poll() is None, "the batch ended too soon")
            time.sleep(0.02)

    def verify_report(self, child: subprocess.Popen[bytes], output: Path, description: str) -> None:
        require(child.wait() == 0, f"{description}: the batch failed")
        report = strip_report_spend(json.loads((output / "batch.json").read_bytes()))
        require(
            report == self.expected_report,
            f"{description}: the results differ from the uninterrupted run's",
        )
        rerun_count = self.start_log.stat().st_size - self.episode_count
        print_with_load(
            f"{self.episode_count} episodes, {description}: the same results, "
            f"{rerun_count} interrupted and rerun"
        )

    def kill_at_random(self, kill_count: int, rng: random.Random) -> None:
        output = self.work_directory / "killed"
        self.start_log.write_bytes(b"")
        # The first two kills happen during startup, and the others at random points of an episode.
        for saved_count in [
            0,
            0,
            *sorted(rng.sample(range(self.episode_count * 9 // 10), kill_count - 2)),
        ]:
            child = self.start(output)
            self.wait_for_episodes(child, output, saved_count)
            time.sleep(rng.uniform(0, 0.05 if saved_count else 0.5))
            child.kill()
            require(child.wait() == -9, "the batch ended before it was killed")
        self.verify_report(self.start(output), output, f"killed {kill_count} times")

    def kill_cluster_worker(self, rng: random.Random) -> None:
        output = self.work_directory / "spread"
        self.start_log.write_bytes(b"")
        with start_dask_cluster(
            self.work_directory / "cluster",
        ) as cluster:
            machine = cluster.add_machines(killed={}, surviving={})["killed"]
            child = self.start(output, "--scheduler", cluster.address)
            self.wait_for_episodes(child, output, int(self.episode_count * rng.uniform(0.5, 0.9)))
            machine.kill()
            machine.wait()
            self.verify_report(child, output, "on two Dask workers, one killed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--original", help="the original's trvs executable")
    parser.add_argument("--inspect", help="Inspect AI's inspect executable")
    parser.add_argument("--runs", type=int, default=3, help="beside each peer")
    parser.add_argument("--episodes", type=int, default=1000, help="of the large batch; 0 skips it")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if 0 < args.episodes < 20 or args.episodes % 2:
        parser.error(f"--episodes is {args.episodes}; expected 0, or an even number from 20")
    os.umask(0o022)
    # Both sides run the tests with this interpreter, and not through a version manager's shim.
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    with tempfile.TemporaryDirectory() as temp_path:
        work_directory, rng = Path(temp_path), random.Random(args.seed)
        os.environ["HOME"] = os.environ["TMPDIR"] = temp_path
        if args.original:
            for same_tests in (True, False):
                compare_with_original(args.original, work_directory, args.runs, same_tests)
        if args.inspect:
            compare_with_inspect(os.path.abspath(args.inspect), work_directory, 300, args.runs)
        if args.episodes:
            for episode_count in (args.episodes // 10, args.episodes):
                large_batch = LargeBatch(work_directory, episode_count)
                print_with_load(
                    f"{episode_count} episodes: {large_batch.seconds:.1f} s, "
                    f"{large_batch.peak_memory_mib:.1f} MiB"
                )
            large_batch.kill_at_random(20, rng)
            large_batch.kill_cluster_worker(rng)


if __name__ == "__main__":
    main()
