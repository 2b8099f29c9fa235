"""Time the installed dashboard on a pseudo-terminal, over real workers and a large store.

A key is timed from its write to the bytes that show its effect. A packet is timed from the moment
that the worker composed it, so its signing and its commit count too.

  .venv/bin/python scripts/bench_dashboard.py [--workers 32] [--stored 10000] [--per-run 10]
"""

import argparse
import itertools
import os
import random
import re
import statistics
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import psutil
from mock_environment import MODEL_CHOICE, create_temporary_home

from support import BIN_DIRECTORY, make_repo, wait_until
from support.record_builders import TaskBuilder, add_run
from travis.mailbox.records import Message, Worker
from travis.mailbox.store import Store
from travis.ui.demo.mock_model_server import MockRequestHandler, MockToolCall
from travis.workers import api

KEYPRESS_COUNT, PACKET_COUNT, IDLE_SECONDS = 100, 20, 20


class BusyModelScript:
    """Keeps each worker reading a file about once a second, or asking one of `questions`."""

    def __init__(self) -> None:
        self.questions: list[str] = []
        self._step_counter = itertools.count()

    def __call__(self, exchange: MockRequestHandler) -> MockToolCall:
        exchange.server.requests.clear()
        time.sleep(random.uniform(0.5, 1.5))
        with suppress(IndexError):
            return MockToolCall("ask", question=self.questions.pop())
        return MockToolCall("read", path=f"{next(self._step_counter) % 50}.txt")


class PtyObserver:
    def __init__(self, pty: int, pid: int) -> None:
        self._pty, self._process = pty, psutil.Process(pid)
        self._expected_text, self._output, self._match_time = b"", b"", 0.0
        self._match_event = threading.Event()

    def read_output(self) -> None:
        with suppress(OSError):
            while chunk := os.read(self._pty, 65536):
                arrival_time, self._output = time.time(), self._output[-4000:] + chunk
                text = re.sub(rb"\x1b\[[0-9;?]*[a-zA-Z]|\x1b\(B|\x0f", b"", self._output)
                # A worker's activity shows its `ask` call before the packet is committed.
                text = text.replace(b"ask " + self._expected_text, b"")
                if self._expected_text and self._expected_text in text:
                    self._expected_text, self._match_time = b"", arrival_time
                    self._match_event.set()

    def expect(self, text: str) -> None:
        self._match_event.clear()
        self._output, self._expected_text = b"", text.encode()

    def wait_for_match(self) -> float:
        assert self._match_event.wait(60), f"{self._expected_text!r} was never shown"
        return self._match_time

    def time_key(self, key: str, expected_text: str) -> float:
        self.expect(expected_text)
        start_time = time.time()
        os.write(self._pty, key.encode())
        return self.wait_for_match() - start_time

    def report_cpu(self, label: str, seconds: float) -> None:
        time.sleep(2)
        initial_cpu_seconds = sum(self._process.cpu_times()[:4])
        time.sleep(seconds)
        cpu_percent = 100 * (sum(self._process.cpu_times()[:4]) - initial_cpu_seconds) / seconds
        print_metric(
            label, f"{cpu_percent:.2f}% of a core, {self._process.memory_info().rss / 2**20:.0f} MB"
        )


@contextmanager
def start_dashboard(repo: Path) -> Iterator[PtyObserver]:
    master_fd, slave_fd = os.openpty()
    termios.tcsetwinsize(slave_fd, (50, 160))
    start_time, env = time.time(), {**os.environ, "TERM": "xterm-256color"}
    options = {"stdin": slave_fd, "stdout": slave_fd, "stderr": slave_fd}
    # In a session of its own, as under a terminal: Linux schedules CPU time by session.
    options["start_new_session"] = True
    with subprocess.Popen(
        [BIN_DIRECTORY / "travis234", "dashboard"], cwd=repo, env=env, **options
    ) as process:
        try:
            observer = PtyObserver(master_fd, process.pid)
            observer.expect("quit")
            threading.Thread(target=observer.read_output, daemon=True).start()
            print_metric("First screen", f"{observer.wait_for_match() - start_time:.2f} s")
            yield observer
        finally:
            process.terminate()


def print_metric(label: str, value: str) -> None:
    print(f"{label:<32}{value}  (load {os.getloadavg()[0]:.1f})", flush=True)


def print_latencies(label: str, seconds: list[float]) -> None:
    times = sorted(1000 * value for value in seconds)
    median_ms, p95_ms = statistics.median(times), times[int(0.95 * (len(times) - 1))]
    print_metric(label, f"median {median_ms:.0f} ms, 95% {p95_ms:.0f} ms, worst {times[-1]:.0f} ms")


def populate_store(store: Store, repo: Path, task_count: int, tasks_per_run: int) -> None:
    with store.write_transaction():
        for number in range(task_count):
            if number % tasks_per_run == 0:
                run = add_run(store, f"plan-{number}.toml", str(repo), status="completed")
            TaskBuilder(store, f"old-{number}", run).end()


def time_keys(observer: PtyObserver, names: list[str]) -> list[float]:
    observer.time_key("g", "─ busy.toml ")
    observer.time_key("j", f"─ {names[0]} ")
    times, index = [], 0
    for _ in range(KEYPRESS_COUNT):
        time.sleep(random.uniform(0.03, 0.1))
        step = 1 if index == 0 else -1 if index == len(names) - 1 else random.choice((1, -1))
        index += step
        times.append(observer.time_key("j" if step > 0 else "k", f"─ {names[index]} "))
    return times


def time_packet(observer: PtyObserver, store: Store, model: BusyModelScript, text: str) -> float:
    observer.expect(text)
    model.questions.append(text)
    display_time, question = (
        observer.wait_for_match(),
        store.find_last(Message, kind="question"),
    )
    assert question and question.payload["text"] == text, f"expected {text!r}, got {question}"
    api.reply_to_task(store, question.task_id, "Go on.")
    time.sleep(random.uniform(0.2, 0.5))
    return display_time - datetime.fromisoformat(question.created_at).timestamp()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--workers", 32), ("--stored", 10_000), ("--per-run", 10)):
        parser.add_argument(flag, type=int, default=default)
    sys.setswitchinterval(0.0005)  # so that the model's threads do not delay the timing thread
    args, model = parser.parse_args(), BusyModelScript()
    names = [f"busy-{number}" for number in range(args.workers)]
    with create_temporary_home(model, args.workers) as (store, home):
        repo = make_repo(home / "project", {f"{n}.txt": f"{n}\n" for n in range(50)})
        populate_store(store, repo, args.stored, args.per_run)
        with start_dashboard(repo) as observer:
            observer.report_cpu("Idle", IDLE_SECONDS)
            task_specs = [
                api.parse_task_spec({"name": n, "prompt": "Read.", "rounds": 12}) for n in names
            ]
            api.start_run(
                store,
                task_specs,
                api.RunOptions(working_directory=repo, choice=MODEL_CHOICE, objective="busy.toml"),
            )
            wait_until(lambda: len(store.find(Worker, status="busy")) == args.workers, 600)
            observer.report_cpu("Busy", 5)
            print_latencies("Key", time_keys(observer, names))
            # Each answer uses one of a task's 12 prompts, and the last phase needs one more.
            packet_count = min(PACKET_COUNT, 5 * args.workers)
            packets = [
                time_packet(observer, store, model, f"Question {n}?") for n in range(packet_count)
            ]
            print_latencies("Packet", packets)
            observer.time_key("2", "$ read")
            print_latencies("Key, with the transcript open", time_keys(observer, names))
            observer.time_key("1", "Objective")
            model.questions += ["May I rest?"] * args.workers
            wait_until(lambda: not store.find_last(Worker, status="busy"), 600)
            observer.report_cpu("Idle, with every worker waiting", IDLE_SECONDS)


if __name__ == "__main__":
    main()
