"""Time the chat: the rendering of one delta, then the installed command on a pseudo-terminal.

.venv/bin/python scripts/bench_chat.py [--travis234 EXECUTABLE] [--pi EXECUTABLE]
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import termios
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import trio
from bench_dashboard import PtyObserver, print_latencies, print_metric
from mock_environment import create_temporary_home

from support import BIN_DIRECTORY
from support.agents import open_test_agent
from travis.actors.providers.response_builder import ResponseBuilder
from travis.ui.chat.controller import ChatController
from travis.ui.chat.fullscreen import FullScreen
from travis.ui.demo.mock_model_server import MockRequestHandler
from travis.ui.terminal.markdown.renderer import render_markdown
from travis.ui.terminal.terminal_io import Terminal

DELTA_COUNT, WINDOW_SIZE, START_COUNT, KEYPRESS_COUNT, IDLE_SECONDS = 20_000, 2000, 7, 50, 20
COLUMNS, ROWS = 120, 40
PROSE = "Page % is **off by one**, since `items // size` rounds down. "
CODE = "def page_%(items):  # rounds up\n    return -(-items // %)\n"
TABLE_ROW = "| % | `page_%` | rounds **up** |\n"
TABLE_HEADER = "| n | name | note |\n|---|---|---|\n"
# (prefix, chunk) by name. The chunk repeats, with a new number in place of each %.
DOCUMENT_TEMPLATES = {
    "mixed": (
        "",
        f"## Part %\n\n{PROSE * 4}\n\n- {PROSE}\n\n```py\n{CODE}```\n\n"
        f"{TABLE_HEADER}{TABLE_ROW * 3}\n",
    ),
    "one paragraph": ("", PROSE),
    "one code block": ("```python\n", CODE),
    "one table": (TABLE_HEADER, TABLE_ROW),
}


def generate_deltas(template_name: str) -> list[str]:
    prefix, chunk_template = DOCUMENT_TEMPLATES[template_name]
    chunks = (chunk_template.replace("%", str(n)) for n in itertools.count(10_000))
    text = itertools.chain(prefix, itertools.chain.from_iterable(chunks))
    return ["".join(itertools.islice(text, 4)) for _ in range(DELTA_COUNT)]


def time_deltas(work_directory: Path) -> None:
    """Time a full frame after every delta. The chat itself draws at most 60 frames a second."""

    async def measure_frames(template_name: str) -> list[int]:
        async with open_test_agent(work_directory) as agent, trio.open_nursery() as nursery:
            display = FullScreen(work_directory, Terminal())
            display.use_color = True
            display.apply_theme(display.ansi_renderer.theme)
            display.tty.is_suspended = True  # frames are rendered but not written
            nursery.start_soon(display.attach_controller, ChatController(agent, display))
            await trio.sleep(0.1)
            response_builder, durations_ns = (
                ResponseBuilder(agent.session_state.route.model, display.transcript.on_event),
                [],
            )
            for delta in generate_deltas(template_name):
                start_time = time.thread_time_ns()
                response_builder.append_delta(0, "text", delta)
                display.render_frame(COLUMNS, ROWS)
                durations_ns.append(time.thread_time_ns() - start_time)
            nursery.cancel_scope.cancel()
        return durations_ns

    os.dup2(os.openpty()[1], 0)
    render_markdown(DOCUMENT_TEMPLATES["mixed"][1], COLUMNS)  # loads the lexer before timing
    for template_name in DOCUMENT_TEMPLATES:
        durations_ns = trio.run(measure_frames, template_name)
        first, last = (
            statistics.mean(part) / 1000
            for part in (durations_ns[:WINDOW_SIZE], durations_ns[-WINDOW_SIZE:])
        )
        print_metric(
            f"A delta of {template_name}",
            f"first {first:.0f} µs, last {last:.0f} µs: {last / first:.2f}",
        )


def stream_response(exchange: MockRequestHandler) -> None:
    """Stream the `mixed` document at 2,000 deltas a second."""
    exchange.send_response(200)
    exchange.send_header("content-type", "text/event-stream")
    exchange.send_header("connection", "close")
    exchange.end_headers()
    choices = [
        {"delta": {"content": delta}} for delta in [*generate_deltas("mixed"), "\n\nTHE-END\n"]
    ]
    for index, choice in enumerate([*choices, {"delta": {}, "finish_reason": "stop"}]):
        exchange.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
        time.sleep(0.01 if index % 20 == 0 else 0)
    exchange.wfile.write(b"data: [DONE]\n\n")


@contextmanager
def start_in_pty(
    argv: list[str], work_directory: Path
) -> Iterator[tuple[PtyObserver, psutil.Process, float]]:
    """Yield (observer, process, seconds until the footer shows the model)."""
    master_fd, slave_fd = os.openpty()
    termios.tcsetwinsize(slave_fd, (ROWS, COLUMNS))
    options = {"stdin": slave_fd, "stdout": slave_fd, "stderr": slave_fd, "start_new_session": True}
    start_time = time.time()
    with subprocess.Popen(argv, cwd=work_directory, **options) as process:
        try:
            observer = PtyObserver(master_fd, process.pid)
            observer.expect("scripted")
            threading.Thread(target=observer.read_output, daemon=True).start()
            yield observer, psutil.Process(process.pid), observer.wait_for_match() - start_time
        finally:
            process.kill()
            os.close(slave_fd)


def time_command(name: str, argv: list[str], work_directory: Path) -> None:
    startup_times = []
    for _ in range(START_COUNT):
        with start_in_pty(argv, work_directory) as (_, _, seconds):
            startup_times.append(seconds)
    print_latencies(f"{name}: start", startup_times[1:])
    with start_in_pty(argv, work_directory) as (observer, process, _):
        observer.report_cpu(f"{name}: idle", IDLE_SECONDS)
        times = []
        for number in range(1, KEYPRESS_COUNT + 1):
            time.sleep(0.1)
            times.append(observer.time_key("q", "q" * number))
        print_latencies(f"{name}: a key", times)
        initial_cpu_seconds = sum(process.cpu_times()[:2])
        seconds = observer.time_key("\r", "THE-END")
        cpu_seconds = sum(process.cpu_times()[:2]) - initial_cpu_seconds
        print_metric(
            f"{name}: {DELTA_COUNT:,} deltas", f"{seconds:.1f} s, with {cpu_seconds:.1f} s of CPU"
        )
        observer.report_cpu(f"{name}: idle afterwards", IDLE_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--travis234", metavar="EXECUTABLE", help="the original")
    parser.add_argument("--pi", metavar="EXECUTABLE")
    args = parser.parse_args()
    with create_temporary_home(stream_response, max_workers=1) as (store, home):
        (work_directory := home / "work").mkdir()
        provider = json.loads((store.directory.parent / "models.json").read_text())["providers"][
            "local"
        ]
        provider |= {"api": "openai-completions", "apiKey": "placeholder"}
        provider["models"] = [{"id": "scripted", "contextWindow": 4_000_000}]
        (store.directory.parent / "models.json").write_text(
            json.dumps({"providers": {"bench": provider}})
        )
        os.environ.update(TERM="xterm-256color", PI_TELEMETRY="0")
        os.environ["PI_CODING_AGENT_DIR"] = str(store.directory.parent)
        time_deltas(work_directory)
        programs = {
            "Travis": BIN_DIRECTORY / "travis234",
            "Travis234": args.travis234,
            "pi": args.pi,
        }
        for name, program in programs.items():
            if program:
                time_command(
                    name, [str(program), "--offline", "--model", "bench/scripted"], work_directory
                )


if __name__ == "__main__":
    main()
