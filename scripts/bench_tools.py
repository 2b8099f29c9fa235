"""Time long output and subagents, beside Travis234.

    .venv/bin/python scripts/bench_tools.py PATH/TO/ITS/travis234

Each run is one process in print mode, with a new HOME and a model that responds immediately.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from travis.ui.demo.mock_model_server import (
    MockModelServer,
    MockToolCall,
    ScriptStep,
    reply_by_topic,
    reply_in_order,
    serve_mock_model,
)

TRAVIS_EXECUTABLE = Path(sys.executable).with_name("travis234")


def build_output_script(size_bytes: int) -> ScriptStep:
    command = f"seq 1000000000 | head -c {size_bytes}"
    return reply_in_order(
        MockToolCall("bash", command=command, timeout=600, yield_time_ms=30_000), "Done."
    )


def build_subagent_script() -> ScriptStep:
    spawns: list[str | MockToolCall] = [
        MockToolCall("spawn_subagent", role="worker", goal=f"Part {n}") for n in range(3)
    ]
    return reply_by_topic(
        {"Part": reply_in_order(MockToolCall("ls"), "Done."), "": reply_in_order(spawns, "Done.")}
    )


def measure_program(
    program: Path, model: MockModelServer, expected_text: str
) -> tuple[float, float]:
    """Run `program`, and return (seconds, peak memory in MB)."""
    settings = {"PROVIDER": "openrouter", "MODEL": "example/model", "API_KEY": "none"}
    env = {f"TRAVIS234_WORKER_LLM_{k}": v for k, v in (settings | {"BASE_URL": model.url}).items()}
    with tempfile.TemporaryDirectory() as home:
        # Checkpoints are disabled in the home directory, so use a subdirectory.
        (work_directory := Path(home, "work")).mkdir()
        start_time = time.perf_counter()
        child = subprocess.Popen(
            [program, "--offline", "Use subagents if they help."],
            cwd=work_directory,
            env=env | {"HOME": home, "PATH": os.environ["PATH"]},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
        _, child.returncode, resource_usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start_time
    last_message = model.requests[-1]["messages"][-1] if model.requests else None
    if child.returncode or expected_text not in str(last_message):
        raise SystemExit(f"{program} did not do the work: {str(last_message)[-500:]}")
    return seconds, resource_usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    executables = (TRAVIS_EXECUTABLE, args.peer.absolute())
    jobs = {
        "1 MB of output": (build_output_script(10**6), "artifact-", executables),
        "10 MB of output": (build_output_script(10**7), "artifact-", executables),
        "1 GB of output": (
            build_output_script(10**9),
            "artifact-",
            executables[:1],
        ),  # exceeds the peer's limit
        "three subagents": (build_subagent_script(), "completed", executables),
    }
    with serve_mock_model() as model:
        for job, (model.script, expected_text, programs) in jobs.items():
            columns = []
            for program in programs:
                runs = [measure_program(program, model, expected_text) for _ in range(args.runs)]
                columns.append([statistics.median(values) for values in zip(*runs, strict=True)])
            metrics_text = "  peer ".join(
                f"{seconds:6.2f} s {mb:3.0f} MB" for seconds, mb in columns
            )
            ratio = "".join(f"  {peer[0] / columns[0][0]:.1f}x" for peer in columns[1:])
            print(f"{job:<18}{metrics_text}{ratio}", flush=True)


if __name__ == "__main__":
    main()
