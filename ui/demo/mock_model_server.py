"""A scripted OpenAI Chat Completions server on loopback, for the demo and the tests.

A script's next step depends only on the conversation that is sent, so it stays correct when a
worker is restarted.
"""

import socketserver
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from typing import Any

import msgspec

Json = dict[str, Any]


class MockToolCall:
    def __init__(self, tool: str, /, **arguments: Any) -> None:
        self.function = {"name": tool, "arguments": msgspec.json.encode(arguments).decode()}


class MockRequestHandler(BaseHTTPRequestHandler):
    """One request. A callable step receives it, and returns a step or sends the response."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: MockModelServer
    body: Json

    def handle(self) -> None:
        with suppress(OSError, msgspec.DecodeError):  # the client may be killed at any moment
            super().handle()

    def do_POST(self) -> None:
        self.body = msgspec.json.decode(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(self.body)
        step: ScriptStep | None = self.server.script
        while callable(step):
            step = step(self)
        if step is not None:
            self.send_body(
                _encode_event_stream(step if isinstance(step, list) else [step], self.body)
            )

    def send_body(self, body: bytes, status: int = 200, **headers: str) -> None:
        self.send_response(status)
        content_type = "text/event-stream" if status == 200 else "application/json"
        for name, value in {
            "content_type": content_type,
            "content_length": len(body),
            **headers,
        }.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args: object) -> None:
        pass


type ScriptStep = (
    str
    | MockToolCall
    | list[str | MockToolCall]
    | Callable[[MockRequestHandler], ScriptStep | None]
)


class MockModelServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, script: ScriptStep) -> None:
        super().__init__(("127.0.0.1", 0), MockRequestHandler)
        self.script = script
        self.requests: list[Json] = []
        self.url = f"http://127.0.0.1:{self.server_address[1]}/v1"


@contextmanager
def serve_mock_model(script: ScriptStep = "Done.") -> Iterator[MockModelServer]:
    with MockModelServer(script) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def reply_in_order(*steps: ScriptStep) -> ScriptStep:
    """Return a script that uses one of `steps` for each reply. The last step repeats."""

    def select_step(handler: MockRequestHandler) -> ScriptStep:
        reply_count = sum(message["role"] == "assistant" for message in handler.body["messages"])
        return steps[min(reply_count, len(steps) - 1)]

    return select_step


def reply_by_topic(scripts: Mapping[str, ScriptStep]) -> ScriptStep:
    """Return a script that runs the first of `scripts` whose key is in the first user message."""

    def select_step(handler: MockRequestHandler) -> ScriptStep:
        first_prompt = next(
            str(m["content"]) for m in handler.body["messages"] if m["role"] == "user"
        )
        return next(script for topic, script in scripts.items() if topic in first_prompt)

    return select_step


def _encode_event_stream(parts: Sequence[str | MockToolCall], request: Json) -> bytes:
    message_count = len(request["messages"])
    deltas = [
        {"content": part}
        if isinstance(part, str)
        else {
            "tool_calls": [
                {"index": index, "id": f"call_{message_count}_{index}", "function": part.function}
            ]
        }
        for index, part in enumerate(parts)
    ]
    # Estimate four bytes for each token.
    prompt_tokens, completion_tokens = (
        len(msgspec.json.encode(value)) // 4 for value in (request, deltas)
    )
    chunks = [
        *({"choices": [{"delta": delta}]} for delta in deltas),
        {"choices": [{"delta": {}, "finish_reason": "stop"}]},
        {
            "choices": [],
            "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens},
        },
    ]
    return b"".join(
        b"data: %b\n\n" % data for data in [*map(msgspec.json.encode, chunks), b"[DONE]"]
    )
