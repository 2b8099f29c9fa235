"""Runs the installed commands against a mock model. It imports nothing from Travis."""

import json
import os
import subprocess
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

TIMEOUT_SECONDS = 120


def make_tool_call(name, /, prompt_tokens=100, **arguments):
    """Return a mock reply that calls tool `name` and reports `prompt_tokens` as its usage."""
    function = {"name": name, "arguments": json.dumps(arguments)}
    tool_call = {"index": 0, "id": f"call_{os.urandom(4).hex()}", "function": function}
    return {"delta": {"tool_calls": [tool_call]}, "prompt_tokens": prompt_tokens}


def make_text_reply(text):
    return {"delta": {"content": text}, "prompt_tokens": 100}


class MockModelHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(request)
        reply = self.server.replies.popleft() if self.server.replies else make_text_reply("Done.")
        usage = {"prompt_tokens": reply["prompt_tokens"], "completion_tokens": 10}
        chunks = [
            {"choices": [{"delta": reply["delta"]}]},
            {"choices": [{"delta": {}, "finish_reason": "stop"}]},
            {"choices": [], "usage": usage},
        ]
        body = "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


class MockModel(ThreadingHTTPServer):
    """A chat completions server on loopback that sends `replies` in order."""

    def __init__(self, replies):
        super().__init__(("127.0.0.1", 0), MockModelHandler)
        self.replies = deque(replies)
        self.requests = []

    def get_tool_results(self):
        """Return the content of each tool result in the last request."""
        return [m["content"] for m in self.requests[-1]["messages"] if m["role"] == "tool"]


class Installation:
    """The commands in `bin_directory`, with HOME, repositories and eval data under `root`."""

    def __init__(self, root, bin_directory, search_path):
        self.root = root
        self.bin_directory = bin_directory
        self.project = root / "project"
        self.evals = root / "evals"
        self.agent_directory = root / "home/.travis234/agent"
        self.environment = {
            "HOME": str(root / "home"),
            "PATH": f"{root / 'bin'}{os.pathsep}{search_path}",
            "LANG": "C.UTF-8",
            "GIT_CONFIG_NOSYSTEM": "1",
        }

    def build_argv(self, program, *arguments):
        return [program, *arguments]

    def run_process(self, *argv, cwd=None, exit_code=0):
        """Assert that `argv` exits with `exit_code`, and return its stdout."""
        result = subprocess.run(
            list(map(str, self.build_argv(*argv))),
            cwd=cwd or self.project,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        details = f"{argv} exited with {result.returncode}:\n{result.stdout}\n{result.stderr}"
        assert result.returncode == exit_code, details
        assert "Traceback (most recent call last)" not in result.stderr, details
        return result.stdout

    def run_git(self, *arguments, cwd=None):
        return self.run_process("git", *arguments, cwd=cwd).strip()

    def run_travis(self, *arguments, **options):
        return self.run_process(self.bin_directory / "travis234", *arguments, **options)

    def run_travis_json(self, *arguments, **options):
        return json.loads(self.run_travis(*arguments, "--json", **options))

    def run_trvs_json(self, command, *arguments, **options):
        argv = [self.bin_directory / "trvs", command, "--json", *arguments]
        return json.loads(self.run_process(*argv, cwd=self.evals, **options))

    @contextmanager
    def serve_model(self, *replies):
        """Configure a mock model. Outside this context no model is set, so no worker can start."""
        original_environment = self.environment
        with MockModel(replies) as model:
            threading.Thread(target=model.serve_forever, args=(0.02,), daemon=True).start()
            self.environment = original_environment | {
                "TRAVIS234_WORKER_LLM_BASE_URL": f"http://127.0.0.1:{model.server_port}/v1",
                "TRAVIS234_WORKER_LLM_MODEL": "scripted",
                "TRAVIS234_WORKER_LLM_CONTEXT_WINDOW": "128000",
            }
            try:
                yield model
            finally:
                self.environment = original_environment
                model.shutdown()

    @contextmanager
    def open_rpc(self, *arguments):
        """Start `travis234 --mode rpc`, and yield a function that returns a method's result."""
        with subprocess.Popen(
            [self.bin_directory / "travis234", "--mode", "rpc", *arguments],
            cwd=self.project,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:

            def call_method(method, **params):
                request = {"id": 1, "method": method, "params": params}
                print(json.dumps(request), file=process.stdin, flush=True)
                response = next(f for f in map(json.loads, process.stdout) if "event" not in f)
                assert "result" in response, response
                return response["result"]

            yield call_method
            process.communicate(timeout=TIMEOUT_SECONDS)
        assert process.returncode == 0

    def find_processes(self):
        """Return the processes that inherited this installation's HOME."""
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("HOME") == self.environment["HOME"]:
                    processes.append(process)
        return processes

    def kill_processes(self):
        """Suspend all before killing any, since workers and conductors restart each other."""
        while processes := self.find_processes():
            for send_signal in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with suppress(psutil.Error):
                        send_signal(process)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"condition was false for {TIMEOUT_SECONDS} s"
        time.sleep(0.05)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_subset(expected, actual, ignored_keys=(), path="$"):
    """Assert that `actual` equals `expected`, apart from added keys and `ignored_keys`."""
    if isinstance(expected, dict):
        for key in expected.keys() - set(ignored_keys):
            assert key in actual, f"{path}.{key} is missing"
            assert_subset(expected[key], actual[key], ignored_keys, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"{path} is {actual!r}, expected {expected!r}"
        for index, item in enumerate(expected):
            assert_subset(item, actual[index], ignored_keys, f"{path}[{index}]")
    else:
        assert actual == expected, f"{path} is {actual!r}, expected {expected!r}"
