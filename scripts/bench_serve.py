#!/usr/bin/env python3
"""Time `trvs serve --ors` beside the original TRAAVIIS, on the same package and candidates.

.venv/bin/python scripts/bench_serve.py PATH/TO/ORIGINAL/trvs [--files 3 1000] [--candidates 16]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from bench_trvs import PATCH, TRVS_EXECUTABLE, write_environment

from travis.traaviis.pack import pack

CLIENT_COUNT = 4


def submit_candidate(client: httpx.Client, task_id: str, number: int) -> str:
    session_id = client.post("/sessions", json={"task_id": task_id}).json()["session_id"]
    submission = {"submission_version": "traaviis.remote-submission.v1", "patch": PATCH}
    body = {
        "tool": "submit_candidate",
        "arguments": {**submission, "finding": {"summary": str(number)}},
    }
    reply = client.post(f"/sessions/{session_id}/call_tool", json=body).json()
    if reply.get("reward") != 1:
        raise SystemExit(f"the right answer did not get a reward of 1: {reply}")
    return str(reply["metadata"]["episode_id"])


def measure_server(
    program: str, package: Path, candidate_count: int
) -> tuple[float, float, list[str]]:
    """Return (startup seconds, seconds to score all candidates, episode ids)."""
    output = tempfile.mkdtemp(dir=package.parent)
    argv = [program, "serve", package, "--ors", "--split", "all", "--port", "0", "--output", output]
    os.sync()
    start_time = time.perf_counter()
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            url = next(line for line in server.stdout or () if b"listening" in line).split()[1]
            startup_seconds = time.perf_counter() - start_time
            client = httpx.Client(base_url=url.decode(), timeout=600, trust_env=False)
            (task,) = client.get("/tasks").json()["tasks"]
            start_time = time.perf_counter()
            with ThreadPoolExecutor(CLIENT_COUNT) as pool:
                episodes = list(
                    pool.map(lambda n: submit_candidate(client, task, n), range(candidate_count))
                )
            return startup_seconds, time.perf_counter() - start_time, episodes
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="the original's trvs executable")
    parser.add_argument("--files", type=int, nargs="+", default=[3, 1000])
    parser.add_argument("--candidates", type=int, default=16)
    args = parser.parse_args()
    os.umask(0o022)
    os.environ["PYTHONUNBUFFERED"] = "1"
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    for file_count in args.files:
        with tempfile.TemporaryDirectory() as temp_directory:
            write_environment(Path(temp_directory, "env"), file_count, 4096, strict=False)
            pack(Path(temp_directory, "env"), package := Path(temp_directory, "package"))
            peer_result, travis_result = (
                measure_server(p, package, args.candidates) for p in (args.peer, TRVS_EXECUTABLE)
            )
        if peer_result[2] != travis_result[2]:
            raise SystemExit("the two programs gave different episodes")
        for job, peer_seconds, travis_seconds in zip(
            ("start", "scoring"), peer_result[:2], travis_result[:2], strict=True
        ):
            print(
                f"{file_count} files, {job}: original {peer_seconds:.2f} s; "
                f"ours {travis_seconds:.2f} s ({peer_seconds / travis_seconds:.1f}x)"
            )


if __name__ == "__main__":
    main()
