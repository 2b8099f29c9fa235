#!/usr/bin/env python3
"""Time `trvs` beside the original TRAAVIIS on the same subjects, through both command lines.

.venv/bin/python scripts/bench_trvs.py PATH/TO/ORIGINAL/trvs [--files 5000] [--runs 5]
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

from travis.traaviis.authoring.scaffolds import build_repository_scaffold

TRVS_EXECUTABLE = str(Path(sys.executable).with_name("trvs"))
PATCH = "--- a/limit.cfg\n+++ b/limit.cfg\n@@ -1 +1 @@\n-1\n+10\n"
CHECK = "raise SystemExit(open('limit.cfg').read() != '10\\n')"


def write_environment(
    environment_directory: Path, file_count: int, file_size: int, strict: bool
) -> None:
    rng = random.Random(0)
    names = [f"pkg{n % 20}/part{n % 7}/module{n}.py" for n in range(file_count)]
    documents = build_repository_scaffold(
        "bench",
        "A benchmark.",
        include=[*names, "limit.cfg"],
        objective="Raise the limit to 10.",
        tests={"command": f'python3 -c "{CHECK}"'},
        weights={"patch": 0.5, "tests": 0.5},
    )
    if not strict:
        task = json.loads(documents["task.json"])
        task["agent_run_policy"] = {"timeout_seconds": 60}
        task["test_plan"] = {
            "test_plan_version": "traaviis.test-plan.v2",
            "toolchain_profile": "residency.python-host.v1",
            "commands": [
                {"tool": "python3", "args": ["-c", CHECK], "baseline": {"allowed_exit_codes": [1]}}
            ],
            "run_policy": {"runner_profile": "residency.trusted-local.v1"},
        }
        documents["task.json"] = json.dumps(task).encode()
    for name in ("limit.cfg", *names):
        path = environment_directory / "subject" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "w") as file:
            for _ in range(0 if name == "limit.cfg" else file_size // 64):
                file.write(f"value = 0x{rng.getrandbits(212):053x}\n")
    (environment_directory / "subject/limit.cfg").write_text("1\n")
    for name, data in documents.items():
        classic_data = data.replace(b"travis.repository.v2", b"residency.repository.v1")
        (environment_directory / name).write_bytes(data if strict else classic_data)


def measure_command(argv: list[object], output: Path) -> tuple[float, float, dict[str, object]]:
    """Remove `output`, run `argv`, and return (seconds, peak MiB, its JSON output)."""
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    with tempfile.TemporaryFile() as stdout_file:
        start_time = time.perf_counter()
        child = subprocess.Popen(
            list(map(str, argv)), stdout=stdout_file, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start_time
        if status:
            raise SystemExit(f"failed: {argv}")
        stdout_file.seek(0)
        return seconds, usage.ru_maxrss / 1024, json.load(stdout_file)


def compare_with_original(
    peer_executable: str, work_directory: Path, file_count: int, file_size: int, run_count: int
) -> None:
    (work_directory / "candidate.patch").write_text(PATCH)
    agents = {
        "classic": [shutil.which("cp"), work_directory / "candidate.patch", "."],
        "strict": ["sh", "-c", "echo 10 > limit.cfg"],
    }
    for kind in agents:
        write_environment(work_directory / kind, file_count, file_size, kind == "strict")
    variants = {
        "original": (peer_executable, "classic"),
        "ours": (TRVS_EXECUTABLE, "classic"),
        "strict": (TRVS_EXECUTABLE, "strict"),
    }
    results: dict[tuple[str, str], list[tuple[float, float, dict[str, object]]]] = {}
    for _ in range(run_count):
        for variant, (program, kind) in variants.items():
            package, output_directory = work_directory / "package", work_directory / "saved"
            pack_argv = [program, "pack", work_directory / kind, package, "--json"]
            eval_argv = [
                program,
                "eval-one",
                package,
                "--output",
                output_directory,
                "--json",
                "--",
                *agents[kind],
            ]
            results.setdefault(("pack", variant), []).append(measure_command(pack_argv, package))
            results.setdefault(("saved episode", variant), []).append(
                measure_command(eval_argv, output_directory)
            )
            if results["saved episode", variant][-1][2]["reward"] != 1:
                raise SystemExit(f"{variant} did not give the right answer a reward of 1")
    for job, key in (("pack", "env_id"), ("saved episode", "episode_id")):
        if results[job, "original"][0][2][key] != results[job, "ours"][0][2][key]:
            raise SystemExit(f"the two programs gave different values of {key}")
        median_seconds = {
            variant: statistics.median(r[0] for r in results[job, variant]) for variant in variants
        }
        cells = (
            f"{variant} {median_seconds[variant]:.2f} s"
            f" ({median_seconds['original'] / median_seconds[variant]:.1f}x),"
            f" {max(r[1] for r in results[job, variant]):.0f} MiB"
            for variant in variants
        )
        print(
            f"{file_count} files of {file_size // 1024} KiB, {job}: {'; '.join(cells)}", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="the original's trvs executable")
    parser.add_argument("--files", type=int, default=5000)
    parser.add_argument("--kib", type=int, default=4, help="the size of each file")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    os.umask(0o022)
    # Both sides run the tests with this interpreter, and not through a version manager's shim.
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    with tempfile.TemporaryDirectory() as work_directory:
        compare_with_original(
            args.peer, Path(work_directory), args.files, args.kib * 1024, args.runs
        )


if __name__ == "__main__":
    main()
