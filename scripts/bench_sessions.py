"""Time resuming a long session and listing many, beside Travis234.

    .venv/bin/python scripts/bench_sessions.py PATH/TO/ITS/travis234

Each program gets its own home and its own copy of the same files, and is timed from its launch
until it has answered. The first run, with no index or cache, is shown apart from the median of the
rest.
"""

import argparse
import os
import select
import statistics
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from travis.actors.sessions.log import encode_jsonl, generate_session_path, open_session_log
from travis.actors.types.messages import (
    AssistantMessage,
    Message,
    Text,
    ToolCall,
    ToolResultMessage,
    make_user_message,
)
from travis.ui.demo import mock_model_server

TRAVIS_EXECUTABLE = Path(sys.executable).with_name("travis234")


def generate_messages(topic: str) -> Iterator[Message]:
    model_fields = {"api": "openai-completions", "provider": "openrouter", "model": "example/model"}
    for n in range(10**9):
        yield make_user_message(f"{topic}, step {n}: read the module and say what it does.")
        call = ToolCall(f"call_{n}", "read", {"path": f"src/module_{n}.py"})
        yield AssistantMessage([call], **model_fields, stop_reason="toolUse")
        yield ToolResultMessage(call.id, "read", [Text(f"value_{n} = compute({n})\n" * 30)])
        yield AssistantMessage([Text(f"Module {n} computes a value. " * 8)], **model_fields)


def write_session(cwd: Path, topic: str, entry_count: int, compact_every: int) -> Path:
    log, source = open_session_log(None, cwd), generate_messages(topic)
    first_kept_id = ""
    while len(log.entries) < entry_count:
        first_kept_id = log.append_message(next(source))["id"]
        for _ in range(3):
            log.append_message(next(source))
        if len(log.entries) % compact_every < 4 < len(log.entries) < entry_count - 100:
            log.append(
                "compaction", summary="So far.", firstKeptEntryId=first_kept_id, tokensBefore=1
            )
    path = generate_session_path(cwd)
    path = path.with_name(f"{path.name.partition('_')[0]}_{log.id}.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_jsonl([log.header, *log.entries.values()]))
    return path


def time_until_output(argv: list[str], cwd: Path, input_bytes: bytes, expected: bytes) -> float:
    """Return the seconds from starting `argv` in a terminal until it prints `expected`."""
    master_fd, slave_fd = os.openpty()
    termios.tcsetwinsize(slave_fd, (50, 200))
    start_time, output = time.perf_counter(), b""
    with subprocess.Popen(argv, cwd=cwd, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd) as child:
        try:
            os.write(master_fd, input_bytes)
            while expected not in output:
                if not select.select([master_fd], [], [], 120)[0]:
                    raise SystemExit(f"{argv} never showed {expected!r}: {output[-500:]!r}")
                output += os.read(master_fd, 2**20)
            return time.perf_counter() - start_time
        finally:
            child.kill()
            os.close(master_fd)
            os.close(slave_fd)


def make_resume_benchmark(compact_every: int) -> Callable[[Path, Path], Callable[[], float]]:
    def prepare(program: Path, cwd: Path) -> Callable[[], float]:
        path = write_session(cwd, "Long", 20_000, compact_every)
        argv = [str(program), "--offline", "--session", str(path), "--mode", "rpc"]
        return lambda: time_until_output(
            argv, cwd, b'{"id":1,"method":"get_state"}\n', b"messageCount"
        )

    return prepare


def prepare_list_benchmark(program: Path, cwd: Path) -> Callable[[], float]:
    for n in range(2000):
        write_session(cwd, f"Topic {n}", 40, 10**9)
    return lambda: time_until_output([str(program), "--offline", "-r"], cwd, b"", b"Topic 1999")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    jobs = {
        "resume 20,000 entries": make_resume_benchmark(10**9),
        "the same, compacted every 400": make_resume_benchmark(400),
        "list 2,000 sessions": prepare_list_benchmark,
    }
    with mock_model_server.serve_mock_model() as model:
        settings = {"PROVIDER": "openrouter", "MODEL": "example/model", "API_KEY": "none"}
        for name, value in {**settings, "BASE_URL": model.url}.items():
            os.environ[f"TRAVIS234_WORKER_LLM_{name}"] = value
        for name in ("TRAVIS234_CODING_AGENT_DIR", "TRAVIS234_CODING_AGENT_SESSION_DIR"):
            os.environ.pop(name, None)
        for job, prepare in jobs.items():
            times = []
            for program in (TRAVIS_EXECUTABLE, args.peer.absolute()):
                with tempfile.TemporaryDirectory() as home:
                    os.environ["HOME"] = home
                    run = prepare(program, Path(home).resolve())
                    times.append((run(), statistics.median(run() for _ in range(args.runs))))
            for run_name, travis_seconds, peer_seconds in zip(
                ("first", "median"), *times, strict=True
            ):
                metrics_text = (
                    f"{travis_seconds * 1000:6.0f} ms  peer {peer_seconds * 1000:6.0f} ms"
                    f"  {peer_seconds / travis_seconds:.1f}x"
                )
                print(f"{job:<30} {run_name:<7} {metrics_text}", flush=True)


if __name__ == "__main__":
    main()
