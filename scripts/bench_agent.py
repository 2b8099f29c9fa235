"""Time the agent loop and the short commands, compared with other coding agents.

    .venv/bin/python scripts/bench_agent.py [--travis234 FILE] [--pi FILE] [--codex FILE]

The model responds immediately, so only the agent is timed. The agents' runs are interleaved.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from travis.ui.demo.mock_model_server import (
    MockRequestHandler,
    MockToolCall,
    ScriptStep,
    serve_mock_model,
)

TRAVIS_EXECUTABLE = Path(sys.executable).with_name("travis234")
TOOL_OUTPUT = "".join(f"line {n} of what the tool prints\n" for n in range(64))
CHUNK_COUNT = 20_000


def build_command_line(name: str, home: Path, url: str) -> tuple[list[str], dict[str, str]]:
    if name == "codex":
        settings = {
            "model": '"scripted"',
            "model_provider": '"bench"',
            "model_context_window": 4_000_000,
            "model_providers.bench": f'{{name="bench", base_url="{url}", wire_api="responses"}}',
            "check_for_update_on_startup": "false",
            "analytics.enabled": "false",
            **{f"features.{key}": "false" for key in ("plugins", "apps", "daemon_auto_start")},
        }
        flags = [f"--config={key}={value}" for key, value in settings.items()]
        flags += ["--skip-git-repo-check", "--sandbox=danger-full-access"]
        return ["exec", *flags, "Go."], {"CODEX_HOME": str(home)}
    provider = {"baseUrl": url, "api": "openai-completions", "apiKey": "placeholder"}
    models = [{"id": "scripted", "contextWindow": 4_000_000}]
    (state_directory := home / ".travis234/agent").mkdir(parents=True, exist_ok=True)
    document = {"providers": {"bench": provider | {"models": models}}}
    (state_directory / "models.json").write_text(json.dumps(document))
    print_flags = ["--print"] if name == "pi" else ["--mode", "print"]
    env = {"PI_CODING_AGENT_DIR": str(state_directory), "PI_TELEMETRY": "0"}
    return ["--offline", "--model", "bench/scripted", *print_flags, "Go."], env


def encode_responses_stream(request_number: int, command: str | None, chunks: list[str]) -> bytes:
    """Return the reply as a Responses API stream, the only API that Codex supports."""
    output_item: dict[str, object] = {"type": "message", "id": "reply", "role": "assistant"}
    events: list[tuple[str, dict[str, object]]] = []
    if command:
        arguments = json.dumps({"cmd": command, "login": False})
        output_item = {
            "type": "function_call",
            "name": "exec_command",
            "call_id": f"call_{request_number}",
        }
        output_item["arguments"] = arguments
    else:
        events.append(("output_item.added", {"item": output_item | {"content": []}}))
        events += [("output_text.delta", {"delta": chunk}) for chunk in chunks]
        output_item["content"] = [{"type": "output_text", "text": "".join(chunks)}]
    events += [
        ("output_item.done", {"item": output_item}),
        ("completed", {"response": {"id": "r"}}),
    ]
    lines = (json.dumps({"type": f"response.{kind}"} | body) for kind, body in events)
    return "".join(f"data: {line}\n\n" for line in lines).encode()


def measure_agent(
    name: str, program: Path, home: Path, rounds: int, chunk_count: int
) -> dict[str, float]:
    request_times: list[float] = []
    response_times: list[float] = []
    metrics: dict[str, float] = {}
    chunks = ["chunk "] * chunk_count

    def handle_request(exchange: MockRequestHandler) -> ScriptStep | None:
        request_times.append(time.perf_counter())
        request_number = len(request_times)
        metrics.setdefault("prompt_kb", int(exchange.headers["content-length"]) / 1024)
        command = f"cat output.txt # {request_number}" if request_number <= rounds else None
        if not command:
            metrics["results"] = str(exchange.body).count("line 63 of")
            process_tree = [
                root_process := psutil.Process(agent.pid),
                *root_process.children(recursive=True),
            ]
            metrics["memory_mb"] = (
                sum(process.memory_info().rss for process in process_tree) / 2**20
            )
        model.requests.clear()

        def send_timed_response(body: bytes) -> None:
            response_times.append(time.perf_counter())  # excludes the time to build the reply
            MockRequestHandler.send_body(exchange, body)

        if name == "codex":
            return send_timed_response(encode_responses_stream(request_number, command, chunks))
        exchange.send_body = send_timed_response
        return MockToolCall("bash", command=command) if command else [*chunks]

    with serve_mock_model(handle_request) as model:
        flags, env = build_command_line(name, home, model.url)
        start_time = time.perf_counter()
        agent = subprocess.Popen(
            [program, *flags],
            cwd=home / "work",
            env=env | {"HOME": str(home), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        output = agent.communicate()[0]
        end_time = time.perf_counter()
    if agent.returncode or output.count(b"chunk") < chunk_count or metrics.pop("results") != rounds:
        raise SystemExit(f"{name} failed: {output[-1000:]!r}")
    if not rounds:
        return {"stream_ms": (end_time - response_times[0]) * 1000}
    round_times_ms = [
        (request_time - response_time) * 1000
        for response_time, request_time in zip(response_times, request_times[1:], strict=False)
    ]
    final_round_times_ms = round_times_ms[-max(1, rounds // 10) :]
    startup_ms = (request_times[0] - start_time) * 1000
    return {
        "start_ms": startup_ms,
        "round_ms": median(round_times_ms),
        "late_ms": median(final_round_times_ms),
    } | metrics


def time_commands(home: Path) -> None:
    def measure_ms(*argv: str | Path) -> float:
        start_time, env = time.perf_counter(), {"HOME": str(home), "PATH": os.environ["PATH"]}
        subprocess.run(argv, cwd=home, env=env, check=True, stdout=subprocess.DEVNULL)
        return (time.perf_counter() - start_time) * 1000

    for arg in ("--version", "--help", "status"):
        pairs = [
            (measure_ms(TRAVIS_EXECUTABLE, arg), measure_ms(sys.executable, "-c", ""))
            for _ in range(9)
        ]
        overhead_ms = median(travis_ms - baseline_ms for travis_ms, baseline_ms in pairs)
        print(f"{arg}: {overhead_ms:.0f} ms over a bare Python")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for peer in (peers := ("travis234", "pi", "codex")):
        parser.add_argument(f"--{peer}", type=Path, metavar="FILE")
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--runs", type=int, default=3)
    args = vars(parser.parse_args())
    programs = {"ours": TRAVIS_EXECUTABLE} | {
        peer: args[peer].absolute() for peer in peers if args[peer]
    }
    results: dict[str, list[dict[str, float]]] = {name: [] for name in programs}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temp_directory:
        for index, name in enumerate([*programs] * (1 + args["runs"])):
            job = name, programs[name], Path(temp_directory, name)
            if index < len(programs):
                (work_directory := Path(temp_directory, name, "work")).mkdir(parents=True)
                (work_directory / "output.txt").write_text(TOOL_OUTPUT)
                measure_agent(*job, 1, 1)  # warms the caches
            else:
                results[name].append(
                    measure_agent(*job, args["rounds"], 1) | measure_agent(*job, 0, CHUNK_COUNT)
                )
        for name, runs in results.items():
            metrics = (f"{key} {median(sample[key] for sample in runs):7.1f}" for key in runs[0])
            print(f"{name:<10}", *metrics, sep="  ")
        time_commands(Path(temp_directory, "ours"))


if __name__ == "__main__":
    main()
